"""`update(like=)`: learning how a model was exported from old weights, and doing the same to new ones.

Values cannot tell equal tensors apart, so several recipes may fit the old weights. That does no harm if they agree on
the new ones. If they do not, or if a changed value is in no recipe, the update is refused.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from tensorio.adapter.names import chosen_and_excluded, matching
from tensorio.adapter.options import Patterns
from tensorio.codecs import Array
from tensorio.ops.diffing import aside, results
from tensorio.ops.diffing.formulas import Formula
from tensorio.ops.diffing.pair import Found, Pair
from tensorio.ops.diffing.proof import agreement, is_rounding_of
from tensorio.ops.diffing.recipes import Cut, Fold, FoldedBias, Move, Norm
from tensorio.ops.diffing.search import search, with_duplicates
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.values import Precision, Values, precision_of
from tensorio.ops.updating import stale
from tensorio.ops.updating.refusals import EXPORT_ONCE_MORE, codes_for_values, listed, refuse
from tensorio.ops.updating.storing import Store
from tensorio.ops.updating.tuned import Tuned

_HARMLESS, _QUANTIZED = 2e-5, 2e-3
"""The share by which an unknown epsilon may move a tensor: in any model, and in one with weights of 8 bits."""


def by_recipe(
    store: Store, new: Side, old: Side, include: Patterns | None, exclude: Patterns | None, scaled: Patterns | None
) -> None:
    export = store.side
    # `exclude` may also name tensors of the export that are to stay, such as a table that the checkpoint lacks.
    names = dict.fromkeys([*new.weights, *old.weights, *export.weights, *(number.name for number in export.numbers)])
    chosen, excluded = chosen_and_excluded(new.weights, names, include, exclude)
    pair = Pair(old, export, scaled=matching(names, scaled or ()))
    founds = search(pair)
    read = results.sources_read(founds)
    unexplained = [item for item in results.unexplained_targets(pair, founds, read) if item.b not in excluded]
    refuse(_without_recipe(unexplained) + _misfits(pair, new, read, chosen, None if include else excluded))
    tuned = Tuned(old, new, chosen)
    # Any zeros equal any others, so an unread source that is a round number throughout is no rival.
    unread = (source for source in pair.sources if source.name not in read)
    founds = with_duplicates(pair, founds, [it for it in unread if old.fill(it) is None or not aside.is_round(old, it)])
    kept = [found for found in founds if found.target.name not in excluded]
    refuse(_Doubts(pair, kept, tuned).all() + _lost(pair, founds, tuned) + stale.faults(pair, kept, tuned, excluded))
    recipes = {found.target: found.proofs[0].recipe for found in reversed(kept) if found.proofs}
    for target in export.weights.values():
        if target in recipes and tuned.changes(recipes[target]):
            store.put(target, partial(_made, recipes[target], tuned))
    # A bias that followed its weight's scale would otherwise be rounded twice.
    for target in map(export.weights.__getitem__, store.changed):
        if target.scaled and target in recipes and not tuned.changes(recipes[target]):
            store.put(target, partial(_made, recipes[target], tuned))


def _made(recipe: Move, tuned: Tuned) -> Array:
    return recipe.make(tuned.read).array


def _without_recipe(unexplained: Sequence[results.Unexplained]) -> list[str]:
    if not unexplained:
        return []
    names = dict.fromkeys(item.b or "" for item in unexplained)
    factors = [f" For {item.b!r}, {item.reason}." for item in unexplained if "--scaled" in item.reason]
    return [
        f"no recipe makes {listed(names)} of the old weights.{''.join(factors[:1])} `tensorio.diff` shows how they "
        "differ. If the model was exported from just these, update it as it was before any optimizer, or export "
        "again. Only if a tensor does not depend on the weights, name it in `exclude=`"
    ]


def _misfits(pair: Pair, new: Side, read: set[str], chosen: set[str], optional: set[str] | None) -> list[str]:
    """What the new weights have that the old lack, or the reverse. All may be absent if `optional` is None."""
    old, export = pair.first, pair.second
    given = [weight for weight in new.weights.values() if weight.name in chosen]
    faults = codes_for_values(new, old, (weight.name for weight in given))
    if unknown := [it.name for it in given if it.name not in old.weights and not aside.reason(new, it, export)]:
        faults.append(
            f"the old weights have no {listed(unknown)}; leave out with `exclude=` what the model does not need"
        )
    needed = [] if optional is None else [it for it in pair.sources if it.name in read and it.name not in optional]
    if absent := [it.name for it in needed if it.name not in new.weights and not aside.reason(old, it, export)]:
        faults.append(f"the new weights lack {listed(absent)}; to change only some, name them with `include=`")
    for weight in given:
        if weight.name in read and weight.shape != old.weights[weight.name].shape:
            faults.append(
                f"tensor {weight.name!r} needs the shape {old.weights[weight.name].shape}; got {weight.shape}"
            )
    return faults


def _lost(pair: Pair, founds: Sequence[Found], tuned: Tuned) -> list[str]:
    """The changed values that would not reach the result."""
    old, numbers = pair.first, pair.second.numbers
    stored = [found for found in founds if found.target not in numbers]
    read = results.sources_read(stored)
    in_graph = results.sources_read([found for found in founds if found.target in numbers])
    lost = []
    for source in pair.sources:
        if source.is_counter or (source.name in read and source.name not in in_graph):
            continue
        if tuned.has_changed(source.name):
            stand_in = next((it for it in pair.index.equals(source) if it.name in read and it is not source), None)
            if source.name in in_graph or not (stand_in and tuned.are_equal(source, stand_in)):
                lost.append(source.name)
    for source, (axis, missing) in results.unread_parts(pair, stored).items():
        before, after = (
            read(source.name).viewed(partial(np.take, indices=missing, axis=axis)) for read in (old.named, tuned.read)
        )
        if source.name not in lost and not is_rounding_of(after, before):
            lost.append(source.name)
    lost += [name for name in _in_dropped_biases(stored) if name not in lost and tuned.has_changed(name)]
    if not lost:
        return []
    return [
        f"{listed(lost)} changed, but the model has no tensor for that: the exporter left it out or wrote it into "
        "the graph. Only if the model does not depend on it, name it in `exclude=`"
    ]


def _in_dropped_biases(founds: Sequence[Found]) -> list[str]:
    """The shifts and means of the norms that were folded into more weights than biases: exporters drop zeros."""

    def norms(found: Found, kind: type[Fold | FoldedBias]) -> set[tuple[str | None, str]]:
        steps = (proof.recipe.find(kind) for proof in found.proofs)
        return {(step.norm.shift, step.norm.mean) for step in steps if step}

    weights, biases = (Counter(it for found in founds for it in norms(found, kind)) for kind in (Fold, FoldedBias))
    return [name for names in weights - biases for name in names if name]


class _Doubts:
    """Finds the targets whose recipes disagree on the new weights."""

    def __init__(self, pair: Pair, founds: Sequence[Found], tuned: Tuned) -> None:
        self._pair, self._tuned = pair, tuned
        self._founds: dict[Weight, list[Found]] = defaultdict(list)
        self._by_layer: dict[int, list[Found]] = defaultdict(list)
        for found in founds:
            if found.target not in pair.second.numbers:
                self._founds[found.target].append(found)
                self._by_layer[id(found.layer)].append(found)
        self._odd_ones: dict[Weight, Weight | None] = {}

    def all(self) -> list[str]:
        doubts = [doubt for target in self._founds if (doubt := next(self._of_target(target), None))]
        return [*doubts, EXPORT_ONCE_MORE] if doubts else []

    def _of_target(self, target: Weight) -> Iterator[str]:
        founds, tuned = self._founds[target], self._tuned
        recipes = list(dict.fromkeys(proof.recipe for found in founds for proof in found.proofs))
        if not recipes:
            return
        first = recipes[0]
        for found in founds:
            for source in self._interchangeable(found):
                equal = self._pair.index.equals(source)[0]
                if odd := self._odd_one(equal):
                    yield _either(target, equal.name, odd.name)
        for rival in recipes[1:]:
            if tuned.changes(first, rival) and self._differ(target, first, rival):
                yield _disagreement(target, first, rival, tuned)
        if (
            any(found.is_crowded for found in founds)
            and self._pair.first.weights[first.sources[0]].size in self._changed_sizes
        ):
            yield f"{target.name!r} could come from {first.sources[0]!r} or from many others that were nearly the same"
        may_be_constant = any(found.may_be_constant for found in founds) and tuned.changes(first)
        if may_be_constant and agreement(first.make(tuned.read), self._pair.second.values(target)) is None:
            name = next(filter(tuned.has_changed, first.sources))
            yield f"{target.name!r} is {name!r} or a constant of the graph, or serves as both"

    @cached_property
    def _changed_sizes(self) -> set[int]:
        return {source.size for source in self._pair.sources if self._tuned.has_changed(source.name)}

    def _interchangeable(self, found: Found) -> list[Weight]:
        """The sources that were found by value alone, so that each stands for all that equal it."""
        pair = self._pair

        def by_value(found: Found) -> list[Weight]:
            sources = map(pair.first.weights.__getitem__, sorted(found.sources))
            return [
                it for it in sources if it is not pair.names.source(found.target) and it.family not in found.families
            ]

        if not (sources := by_value(found)):
            return []
        # A tensor that equals no other shows its module, as a trained variance does for a gain of ones.
        in_layer = (source for other in self._by_layer[id(found.layer)] for source in by_value(other))
        shown = {source.family for source in in_layer if len(pair.index.equals(source)) == 1}
        return [source for source in sources if not (source.family in shown and source.family in pair.first.families)]

    def _odd_one(self, source: Weight) -> Weight | None:
        """A tensor that was equal to a source, and is no longer."""
        if source not in self._odd_ones:
            others = (other for other in self._pair.index.equals(source) if other is not source)
            self._odd_ones[source] = next((other for other in others if not self._tuned.are_equal(source, other)), None)
        return self._odd_ones[source]

    def _differ(self, target: Weight, one: Move, other: Move) -> bool:
        """Whether two recipes give new values that the target could tell apart."""
        a, b = one.make(self._tuned.read), other.make(self._tuned.read)
        stored = precision_of(target.tensor.codec)
        step = float(np.abs(target.scaled.step()).min()) / 4 if target.scaled else 2 * stored.tiny
        if one.sources == other.sources and one.transform == other.transform and (one.find(Norm) or one.find(Formula)):
            step = max(step, 2 * self._rounding * float(np.abs(a.numbers()).max()))
        precision = Precision(step=step, relative=4 * max(stored.share, a.precision.share))
        return agreement(a, Values(b.array, precision, b.slack)) is None

    @cached_property
    def _rounding(self) -> float:
        """How coarsely the model holds its weights."""
        weights = [target for target in self._founds if not target.is_vector]
        quantized = _QUANTIZED if any(weight.scaled for weight in self._founds) else 0
        return max(_HARMLESS, 2 * quantized, 2 * self._pair.second.share(weights))


def _either(target: Weight, one: str, other: str) -> str:
    return f"{target.name!r} could come from {one!r} or from {other!r}, which were alike and now differ"


def _disagreement(target: Weight, one: Move, other: Move, tuned: Tuned) -> str:
    if set(one.sources) != set(other.sources):
        pairs = ((one, other), (other, one))
        own = ([name for name in a.sources if name not in b.sources] or [a.sources[0]] for a, b in pairs)
        return _either(target, *(max(names, key=tuned.has_changed) for names in own))
    name = max(one.sources, key=tuned.has_changed)
    if one.transform != other.transform:
        return f"{name!r} was too regular to show how it was rearranged into {target.name!r}"
    if one.find(Cut) != other.find(Cut):
        return f"{name!r} had equal parts, so nothing shows which piece of it {target.name!r} is"
    if one.find(Norm) != other.find(Norm):
        return f"the old weights do not show which epsilon was folded with {name!r} into {target.name!r}"
    return f"the old values of {name!r} do not show how {target.name!r} is made of it: {one}, or {other}"
