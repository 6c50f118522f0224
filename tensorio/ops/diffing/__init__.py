"""`diff`: whether two sources hold the same weights, whatever an exporter did to them.

A match is a recipe (`recipes`). Searches (`search` runs them) propose recipes by looking at few values, and the
`ledger` accepts one only if it gives every value of its tensor (`proof`).
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorio.adapter.names import matching
from tensorio.adapter.options import Patterns
from tensorio.errors import Error
from tensorio.host.collector import Paused
from tensorio.ops.diffing import copies, search, stated
from tensorio.ops.diffing.ledger import Ledger, are_other_graphs
from tensorio.ops.diffing.results import Difference, Match, SetAside, Unexplained, collected, in_order_of
from tensorio.ops.diffing.sides import Side, Weights, sides_of

__all__ = ["Difference", "Match", "SetAside", "Unexplained", "diff"]


def diff(
    a: Weights,
    b: Weights,
    *,
    atol: float = 0.0,
    subset: bool = False,
    select: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    **options: Any,
) -> Difference:
    """Find how each tensor of `b` is made of tensors of `a`. Each is a source, a model, or names with arrays.

    A match may differ by the precision of its coarser side, by the arithmetic of its recipe, and by `atol`.
    With `subset`, `a` may hold more. `select` takes one branch of a checkpoint. `include` and `exclude` choose, by
    their names on either side, the tensors that the verdict is about. `options` are those of `open`.
    """
    if not atol >= 0:
        raise Error(f"atol must be 0 or more, not {atol!r}")
    with ExitStack() as stack, Paused(), np.errstate(all="ignore"):
        first, second = sides_of(stack, [a, b], select, options)
        choice = _Choice([*first.weights, *second.weights], include, exclude)
        # Recipes lead from a checkpoint to its export, whichever was named first.
        if first.has_graph and not second.has_graph and not subset:
            return _mirrored(choice.of(_compared(second, first, atol, subset, choice)), first, second)
        result = choice.of(_compared(first, second, atol, subset, choice))
        if not (result.same or subset) and are_other_graphs(first, second):  # the first may be the one that folded more
            other_way = choice.of(_compared(second, first, atol, subset, choice))
            return _mirrored(other_way, first, second) if other_way.same else result
        return result


class _Choice:
    def __init__(self, names: Collection[str], include: Patterns | None, exclude: Patterns | None) -> None:
        unique = dict.fromkeys(names)
        self._included = matching(unique, include) if include else None
        self._excluded = matching(unique, exclude or ())

    def takes(self, *names: str | None) -> bool:
        return self._excluded.isdisjoint(names) and (self._included is None or not self._included.isdisjoint(names))

    def of(self, result: Difference) -> Difference:
        if self._included is None and not self._excluded:
            return result
        return Difference(
            [match for match in result.matches if self.takes(match.b, *match.sources)],
            [item for item in result.unexplained if self.takes(item.a, item.b)],
            [item for item in result.set_aside if self.takes(item.a, item.b)],
        )


def _compared(first: Side, second: Side, atol: float, subset: bool, choice: _Choice) -> Difference:
    ledger = Ledger(first, second, atol)
    chosen = [target for target in ledger.targets if choice.takes(target.name)]
    search.namesakes(ledger, chosen)
    is_done = all(target in ledger.proofs for target in chosen)
    if not (is_done and all(source.name in ledger.used or not choice.takes(source.name) for source in ledger.sources)):
        search.namesakes(ledger, [target for target in ledger.targets if not choice.takes(target.name)])
        search.the_rest(ledger)
    else:
        ledger.targets = chosen
    stated.enforce(ledger)
    return collected(ledger, {} if subset else copies.stored_once(ledger), subset)


def _mirrored(result: Difference, first: Side, second: Side) -> Difference:
    """What comparing `second` with `first` gave, told the other way round."""

    def turned(match: Match) -> Match:
        if match.recipe != str(match.transform):
            return match._replace(a=match.b, b=match.a, recipe=f"undo: {match.recipe}")
        change = match.transform.inverse(second.weights[match.a].shape)
        return match._replace(a=match.b, b=match.a, transform=change, recipe=str(change), sources=(match.b,))

    def reason(text: str) -> str:
        sides = {"only in the first": "only in the second", "only in the second": "only in the first"}
        return next((text.removesuffix(one) + other for one, other in sides.items() if text.endswith(one)), text)

    mirror = Difference(
        [turned(match) for match in result.matches],
        [item._replace(a=item.b, b=item.a, reason=reason(item.reason)) for item in result.unexplained],
        [item._replace(a=item.b, b=item.a) for item in result.set_aside],
    )
    return in_order_of(first, mirror)
