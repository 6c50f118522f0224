"""Whether the recipes that were learnt from old weights are the only ones that matter for new weights.

Values cannot tell equal tensors apart. That does no harm while they stay equal, or if names or the graph tell.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing import aside, stated
from tensorio.ops.diffing.gates import Gates
from tensorio.ops.diffing.ledger import Ledger
from tensorio.ops.diffing.proof import agreement
from tensorio.ops.diffing.recipes import Cut, Fold, Move, Read, Recipe, Take, norm_of, with_epsilon
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.values import Precision, Values, precision_of
from tensorio.ops.updating.refusals import listed

_HARMLESS, _QUANTIZED = 2e-5, 2e-3
"""The share by which a doubt may move a scale: in any model, and in one with weights of 8 bits."""
_ADVICE = "Export once more from weights in which these differ, and give those as `like=`"


class Doubts:
    """`read` gives the new values of a source."""

    def __init__(self, ledger: Ledger, read: Read, has_changed: Callable[[str], bool]) -> None:
        self._ledger, self._read, self._has_changed = ledger, read, has_changed
        self._old = ledger.first.weights
        self._twins: dict[str, list[Weight]] = {}
        self._rivals: set[str] = set()
        """The sources that were compared with one that a recipe reads."""

    def about(self, targets: Sequence[Weight]) -> list[str]:
        """A sentence for each thing that would have to be guessed."""
        doubts = [doubt for target in targets if (doubt := next(self._of_target(target), None))]
        if lost := self._lost():
            doubts.append(
                f"{listed(lost)} changed, but the model has no tensor for that: the exporter left it out "
                "or wrote it into the graph. "
                "Only if the model does not depend on it, name it in `exclude=`"
            )
        return [*doubts, _ADVICE] if doubts else []

    def _of_target(self, target: Weight) -> Iterator[str]:
        first, *others = (proof.recipe for proof in self._ledger.proofs[target])
        for recipe in (first, *others):
            for name in recipe.sources:
                for twin in self._unsettled_twins(target, recipe, self._old[name]):
                    if (self._has_changed(name) or self._has_changed(twin.name)) and not self._are_equal(
                        name, twin.name
                    ):
                        yield self._either(target, name, twin.name)
        for rival in (*others, *self._lookalikes(target, first)):
            if self._differ(target, first, rival):
                yield self._either(target, first.sources[0], rival.sources[0])
        if not any(map(self._has_changed, first.sources)):
            return
        if isinstance(first.of, Fold) and self._ledger.second.fill(target) == 0:
            yield f"{target.name!r} was all zeros, so nothing shows which weight was folded into it"
        if any(self._differ(target, first, rival) for rival in self._other_transforms(target, first)):
            yield f"{first.sources[0]!r} was too regular to show how it was rearranged into {target.name!r}"
        if any(self._differ(target, first, rival) for rival in self._other_pieces(target, first)):
            yield f"{first.sources[0]!r} had equal parts, so nothing shows which piece of it {target.name!r} is"
        if self._epsilon_matters(first) and any(self._differ(target, first, rival) for rival in _other_epsilons(first)):
            yield f"the old weights do not show which epsilon was folded into {target.name!r}"
        if self._may_be_constant(target, first) and self._differ_from_stored(target, first):
            yield f"{target.name!r} is {first.sources[0]!r} or a constant of the graph, or serves as both"

    def _either(self, target: Weight, one: str, other: str) -> str:
        return f"{target.name!r} could come from {one!r} or from {other!r}, which were alike and now differ"

    # Equal sources

    def _twins_of(self, source: Weight) -> list[Weight]:
        """The sources with the very values of one, itself included."""
        if source.name not in self._twins:
            first, found = self._ledger.first, [source]
            if self._sizes[source.size] > 1:
                values = first.values(source)
                for twins, change in self._ledger.index.candidates(values, source.size, None):
                    is_same = change.axes is None and (
                        source in twins or agreement(first.values(twins[0]).viewed(change), values)
                    )
                    found += [twin for twin in twins if is_same and twin is not source]
            self._twins |= dict.fromkeys((twin.name for twin in found), found)
        return self._twins[source.name]

    @cached_property
    def _sizes(self) -> Counter[int]:
        return Counter(source.size for source in self._old.values())

    def _unsettled_twins(self, target: Weight, recipe: Move, source: Weight) -> list[Weight]:
        twins = [twin for twin in self._twins_of(source) if twin is not source]
        if not twins:
            return []
        if self._is_settled(target, recipe, source):
            # The exporter may have stored one tensor for both, if the other has no place of its own.
            twins = [twin for twin in twins if twin.name not in self._ledger.used and self._is_in_model(twin)]
        else:
            twins = [twin for twin in twins if twin.name not in self._settled]
        self._rivals.update(twin.name for twin in twins)
        return twins

    @cached_property
    def _settled(self) -> set[str]:
        """The sources whose place names or the graph show."""
        return {
            name
            for target, proofs in self._ledger.proofs.items()
            for recipe, _ in proofs
            for name in recipe.sources
            if self._is_settled(target, recipe, self._old[name])
        }

    def _is_settled(self, target: Weight, recipe: Move, source: Weight) -> bool:
        """Whether a source is the only one of its twins that the target's name or its layer admits."""
        if source.name == target.name:
            return True
        ledger = self._ledger
        # Only what needs no settling itself may settle another.
        names = [name for other in (target, *ledger.second.partners(target)) for name in self._unique_sources(other)]
        families = {self._old[name].family for name in names} | set(ledger.families_named_like(target))
        families &= ledger.first.families.keys()
        within = [twin for twin in self._twins_of(source) if twin.family in families]
        if source not in within:
            return False
        if isinstance(recipe.of, Take):
            last = "." + target.name.rpartition(".")[2]
            within = [twin for twin in within if twin.name.endswith(last)] or within
        elif any(self._old[name].statistic for name in recipe.sources):  # names gave each its part in the batch norm
            within = [twin for twin in within if (twin.family, twin.statistic) == (source.family, source.statistic)]
        return within == [source]

    def _unique_sources(self, target: Weight) -> Iterator[str]:
        for recipe, _ in self._ledger.proofs.get(target, ()):
            for name in recipe.sources:
                if name == target.name or len(self._twins_of(self._old[name])) == 1:
                    yield name

    def _is_in_model(self, source: Weight) -> bool:
        """False for a tensor of a layer that the model does not have at all, such as a pooler or an optimizer's."""
        first, used = self._ledger.first, self._ledger.used
        layer = [other for other in first.kin(source) if not aside.is_counter(other)]
        if any(other.name in used for other in layer):
            return True
        return all(
            first.fill(other) is not None or any(twin.name in used for twin in self._twins_of(other)) for other in layer
        )

    def _are_equal(self, one: str, other: str) -> bool:
        a, b = (self._read(name).viewed(lambda array: array.reshape(-1)) for name in (one, other))
        return agreement(a, b) is not None

    # Other recipes that fit

    def _lookalikes(self, target: Weight, recipe: Move) -> Iterator[Move]:
        """Copies of other sources that the target's precision cannot tell from its own."""
        ledger = self._ledger
        if not isinstance(recipe.of, Take) or self._sizes[target.size] < 2 or ledger.namesake(target):
            return
        source = self._old[recipe.of.name]
        relatives = ledger.relatives(target) if self._is_anchored(target) else []
        for twins, change in ledger.index.candidates(ledger.second.values(target), target.size, None):
            for other in twins:
                is_rival = other not in self._twins_of(source) and (source not in relatives or other in relatives)
                move = Move(Take(other.name), change)
                if is_rival and other.name not in ledger.second.weights and ledger.gap(target, move) is not None:
                    self._rivals.add(other.name)
                    yield move

    def _is_anchored(self, target: Weight) -> bool:
        """Whether its name, or a partner that is no lookalike itself, shows a target's layer."""
        ledger = self._ledger
        partners = [partner for partner in ledger.second.partners(target) if partner in ledger.proofs]
        return bool(ledger.families_named_like(target)) or any(partner not in ledger.waiting for partner in partners)

    def _other_transforms(self, target: Weight, recipe: Move) -> Iterator[Move]:
        ledger, source = self._ledger, self._old[recipe.sources[0]]
        shape = stated.shape_before(source, recipe)
        is_untouched = source.name == target.name and recipe.transform == Transform()
        if shape is None or is_untouched or recipe.transform in (stated.transforms_for(ledger, target, recipe) or ()):
            return
        for move in ledger.moves(recipe.of, shape, target):
            if move != recipe and ledger.gap(target, move) is not None:
                yield move

    def _other_pieces(self, target: Weight, recipe: Move) -> Iterator[Move]:
        cut = recipe.of
        if not isinstance(cut, Cut) or target in self._ledger.waiting:  # then it was cut as its layer's weight was
            return
        length, extent = cut.stop - cut.start, self._old[cut.sources[0]].shape[cut.axis]
        for start in range(cut.start % length, extent - length + 1, length):
            move = Move(Cut(cut.of, cut.axis, start, start + length), recipe.transform)
            if start != cut.start and self._ledger.gap(target, move) is not None:
                yield move

    def _may_be_constant(self, target: Weight, recipe: Move) -> bool:
        """For a target that was one value throughout, as a graph's constants often are."""
        ledger, export = self._ledger, self._ledger.second
        fill = export.fill(target)
        if fill is None or not export.has_graph:
            return False
        if len(export.users.get(target.name, ())) > 1:  # exporters store equal constants once
            return True
        source = self._old[recipe.sources[0]]
        if not isinstance(recipe.of, Take | Cut | Gates) or self._is_settled(target, recipe, source):
            return False
        if target.size == 1 and not target.role:
            return True
        # The source may as well lie in an equal tensor that is unexplained, or that several layers share.
        others = (other for other in ledger.targets if other.size == target.size and export.fill(other) == fill)
        return any(other not in ledger.proofs or len(export.users.get(other.name, ())) > 1 for other in others)

    def _epsilon_matters(self, recipe: Move) -> bool:
        """Whether the epsilons that fit could move a new scale by more than the model's own rounding does."""
        norm = norm_of(recipe)
        if norm is None or norm.is_settled:
            return False
        least, most = (self._read(norm.variance).numbers().astype(np.float64) + epsilon for epsilon in norm.epsilons)
        return bool(np.sqrt(most / least).max() - 1 > self._rounding)

    @cached_property
    def _rounding(self) -> float:
        weights = [target for target in self._ledger.proofs if not target.is_vector]
        quantized = _QUANTIZED if any(weight.scaled for weight in weights) else 0
        return max(_HARMLESS, quantized, self._ledger.second.share(weights))

    def _differ(self, target: Weight, one: Recipe, other: Recipe) -> bool:
        """Whether two recipes give new values that the target could tell apart."""
        if not any(map(self._has_changed, (*one.sources, *other.sources))):
            return False
        a, b = one.make(self._read), other.make(self._read)
        stored = precision_of(target.tensor.codec)
        step = float(np.abs(target.scaled.step()).min()) / 4 if target.scaled else 2 * stored.tiny
        precision = Precision(step=step, relative=4 * max(stored.share, a.precision.share))
        return agreement(a, Values(b.array, precision, b.slack)) is None

    def _differ_from_stored(self, target: Weight, recipe: Recipe) -> bool:
        return agreement(recipe.make(self._read), self._ledger.second.values(target)) is None

    def _lost(self) -> list[str]:
        """The sources that changed and are in no recipe, though their layer is in the model."""
        first, used = self._ledger.first, self._ledger.used
        return [
            source.name
            for source in self._ledger.unused()
            if source.kind == "float" and source.name not in self._rivals
            if any(kin.name in used for kin in first.kin(source))
            or (first.fill(source) is not None and self._is_in_model(source))
            if self._has_changed(source.name)
        ]


def _other_epsilons(recipe: Move) -> list[Move]:
    """The recipe with the least and the greatest epsilon that fit."""
    norm = norm_of(recipe)
    return [with_epsilon(recipe, epsilon) for epsilon in norm.epsilons] if norm and not norm.is_settled else []
