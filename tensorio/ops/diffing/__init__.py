"""`diff`: whether two sources hold the same weights, whatever an exporter did to them.

A match is a recipe (`recipes`). The `search` proposes recipes by looking at few values, layer by layer (`layers`), and
keeps each one that gives every value of its tensor (`pair`, `proof`). `results` accounts for both sides' tensors.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorio.adapter.names import matching
from tensorio.adapter.options import Patterns
from tensorio.adapter.roles import Transform
from tensorio.errors import Error
from tensorio.host.collector import Paused
from tensorio.ops.arranging import Adjustments, require_values
from tensorio.ops.diffing.pair import Pair
from tensorio.ops.diffing.results import Difference, Match, SetAside, Unexplained, collected, in_order_of
from tensorio.ops.diffing.search import search
from tensorio.ops.diffing.sides import Listing, Side, Weights, listings_of
from tensorio.ops.lora import Adapters
from tensorio.ops.renaming import Rules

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
    scaled: Patterns | None = None,
    shapes: bool = False,
    rename: Rules | None = None,
    lora: Adapters | None = None,
    lora_scale: float | Sequence[float] | None = None,
    **options: Any,
) -> Difference:
    """Find how each tensor of `b` is made of tensors of `a`. Each is a source, a model, or names with arrays.

    A match may differ by the precision of its coarser side, by the arithmetic of its recipe, and by `atol`.
    With `subset`, `a` may hold more. `select` takes one branch of a checkpoint. `include` and `exclude` choose, by
    their names on either side, the tensors that the verdict is about. `scaled` names those that the model's code
    multiplies by a constant. With `shapes`, only headers are read, and names and shapes must agree, as for
    `load_state_dict`. `rename` and `lora` are as in `load`, and apply to `a`. `options` are those of `open`.
    """
    if not atol >= 0:
        raise Error(f"atol must be 0 or more, not {atol!r}")
    if shapes and (atol or scaled):
        raise Error("`shapes=True` compares no values, so leave out `atol=` and `scaled=`")
    options = {**options, "header_only": True} if shapes else options
    with ExitStack() as stack, Paused(), np.errstate(all="ignore"):
        listings = listings_of(stack, [a, b], select, options, Adjustments(rename, lora, lora_scale))
        if shapes:
            names = dict.fromkeys(tensor.name for listing in listings for tensor in listing.tensors)
            return _Choice(names, include, exclude, listings).of(_by_shapes(listings[0], listings[1], subset))
        first, second = (Side(*listing) for listing in listings)
        names = dict.fromkeys([*first.weights, *second.weights])
        choice, factors = _Choice(names, include, exclude, listings), matching(names, scaled or ())

        def compared(sources: Side, targets: Side) -> Difference:
            pair = Pair(sources, targets, atol, factors, choice.same_on(sources, targets))
            return choice.of(collected(pair, search(pair), subset))

        # Recipes lead from a checkpoint to its export, whichever was named first.
        if first.graph and not second.graph and not subset:
            return _misfits_first(_mirrored(compared(second, first), first, second))
        result = compared(first, second)
        if not (result.same or subset) and first.differs_in_graph(second):  # the first may be the one that folded more
            other_way = compared(second, first)
            result = _mirrored(other_way, first, second) if other_way.same else result
        return _misfits_first(result)


def _by_shapes(checkpoint: Listing, model: Listing, subset: bool) -> Difference:
    for opened in checkpoint.model, model.model:
        if opened is not None and opened.binding.parsed.weights_only:
            # Only a shard's own header lists its tensors, so one that is missing must be an error.
            for file in opened.files:
                opened.binding.source.file(file)
    given, needed = ({tensor.name: tensor.shape for tensor in side.tensors} for side in (checkpoint, model))
    result = Difference([], [], [])
    for name in needed | given:
        if name not in given:
            result.unexplained.append(Unexplained(None, name, "missing: only in the second", layer=name))
        elif name not in needed and subset:
            result.set_aside.append(SetAside(name, None, "not in the second"))
        elif name not in needed:
            result.unexplained.append(Unexplained(name, None, "unexpected: only in the first", layer=name))
        elif given[name] != needed[name]:
            reason = f"the shapes {given[name]} and {needed[name]} differ"
            result.unexplained.append(Unexplained(name, name, reason, layer=name))
        else:
            result.matches.append(Match(name, name, Transform(), 0.0, sources=(name,)))
    return result


def is_misfit(item: Unexplained) -> bool:
    """Whether a tensor is missing, unexpected or of another shape. That matters more than any value."""
    return item.a is None or item.b is None or item.reason.startswith("the shapes")


def _misfits_first(result: Difference) -> Difference:
    result.unexplained.sort(key=is_misfit, reverse=True)
    return result


class _Choice:
    def __init__(
        self, names: Collection[str], include: Patterns | None, exclude: Patterns | None, listings: list[Listing]
    ) -> None:
        self._included = matching(names, include) if include else None
        self._excluded = matching(names, exclude or ())
        if names and not any(map(self.takes, names)):
            raise Error("`exclude=` leaves no tensor to compare")
        require_values([tensor for listing in listings for tensor in listing.tensors if self.takes(tensor.name)])

    def takes(self, *names: str | None) -> bool:
        return self._excluded.isdisjoint(names) and (self._included is None or not self._included.isdisjoint(names))

    def same_on(self, first: Side, second: Side) -> set[str] | None:
        """The chosen names, if both sides have just those. Then the other tensors need not be read."""
        ours, theirs = (set(filter(self.takes, side.weights)) for side in (first, second))
        return ours if ours == theirs and not first.differs_in_graph(second) else None

    def of(self, result: Difference) -> Difference:
        if self._included is None and not self._excluded:
            return result
        return Difference(
            [match for match in result.matches if self.takes(match.b, *match.sources)],
            [item for item in result.unexplained if self.takes(item.a, item.b)],
            [item for item in result.set_aside if self.takes(item.a, item.b)],
        )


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
