"""`diff`: whether two sources hold the same weights, whatever their names, shapes and precision."""

from __future__ import annotations

from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.host.collector import Paused
from tensorio.ops.diffing.candidates import MOST_CANDIDATES, Index
from tensorio.ops.diffing.proof import Values, agreement, largest_error
from tensorio.ops.opening import Weights, tensors_of
from tensorio.tensor import Tensor


class Match(NamedTuple):
    """Two tensors that agree on every value: `transform(a)` is `b`, to within `error`."""

    a: str
    b: str
    transform: Transform
    error: float


class Unexplained(NamedTuple):
    """A tensor on one side only, the other name being None, or two of the same name that differ."""

    a: str | None
    b: str | None
    reason: str
    error: float | None = None
    """The largest difference, if the two can be compared value by value."""


class Difference(NamedTuple):
    """What `diff` found."""

    matches: list[Match]
    unexplained: list[Unexplained]

    @property
    def same(self) -> bool:
        """Whether each tensor has its match."""
        return not self.unexplained


def diff(a: Weights, b: Weights, *, atol: float = 0.0, **options: Any) -> Difference:
    """Pair the tensors of two sources, models or mappings of arrays: by name, and the rest by value.

    A pair may differ by a reshape, a permutation of axes, the precision of its coarser side, and `atol`.
    `options` are those of `open`.
    """
    left, right = tensors_of(a, **options), {tensor.name: tensor for tensor in tensors_of(b, **options)}
    with Paused(), np.errstate(all="ignore"):
        results = {t.name: _by_name(t, right.pop(t.name), atol) for t in left if t.name in right}
        renamed = [tensor for tensor in left if tensor.name not in results]
        results |= {match.a: match for match in _by_value(renamed, right, atol)}
    ordered = [results.get(t.name) or Unexplained(t.name, None, "only in the first") for t in left]
    ordered += [Unexplained(None, name, "only in the second") for name in right]
    return Difference(
        [item for item in ordered if isinstance(item, Match)], [item for item in ordered if not isinstance(item, Match)]
    )


def _by_name(a: Tensor, b: Tensor, atol: float) -> Match | Unexplained:
    if a.size != b.size:
        return Unexplained(a.name, b.name, f"the shapes {a.shape} and {b.shape} differ")
    one, other = Values(a), Values(b)
    if found := agreement(one, other, atol):
        return Match(a.name, b.name, *found)
    if one.opaque or other.opaque:
        return Unexplained(a.name, b.name, "the stored bytes differ, and cannot be decoded")
    return Unexplained(a.name, b.name, "the values differ", largest_error(one, other))


def _by_value(left: list[Tensor], right: dict[str, Tensor], atol: float) -> list[Match]:
    """Pair tensors one to one, and remove from `right` those that were used."""
    sizes = {tensor.size for tensor in left} & {tensor.size for tensor in right.values()}
    index = Index([tensor for tensor in right.values() if tensor.size in sizes])
    waiting, matches = [tensor for tensor in left if tensor.size in sizes], []
    # Exact copies go first, so that a coarse tensor cannot take a partner that another one equals.
    for search in (index.copies, index.lookalikes):
        unmatched = []
        for tensor in waiting:
            values = Values(tensor)
            for queue in islice(search(values, atol), MOST_CANDIDATES):
                if found := agreement(values, Values(queue[0]), atol):
                    matches.append(Match(tensor.name, right.pop(queue.popleft().name).name, *found))
                    break
            else:
                unmatched.append(tensor)
        waiting = unmatched
    return matches
