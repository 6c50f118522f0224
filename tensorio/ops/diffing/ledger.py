"""What a comparison has found so far. Every search proposes recipes here, and only here are they proved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from tensorio.ops.diffing.candidates import Index
from tensorio.ops.diffing.proof import Gap, agreement, remoteness
from tensorio.ops.diffing.recipes import Move, Recipe, Take
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.streaming import can_stream, copy_gap
from tensorio.ops.diffing.transforms import Shape, transforms

NEAR = 0.3
"""A recipe whose `remoteness` from a tensor is less is a near miss, and no coincidence."""


class Proof(NamedTuple):
    recipe: Move
    gap: Gap


class Miss(NamedTuple):
    """The recipe that should have given a tensor, but does not."""

    remoteness: float
    recipe: Move
    reason: str = "the values differ"


class Ledger:
    """Sources are the tensors of the first side, and targets those of the second."""

    def __init__(self, first: Side, second: Side, atol: float) -> None:
        self.first, self.second, self.atol = first, second, atol
        first.keep_integers(second)
        second.keep_integers(first)
        self.proofs: dict[Weight, list[Proof]] = {}
        """By target. One that an exporter stored once for several layers may have a proof for each."""
        self.misses: dict[Weight, Miss] = {}
        self.used: set[str] = set()
        """The sources that some proved recipe reads."""
        self.waiting: dict[Weight, None] = {}
        """The targets that several sources fit, or that may be no weights. They are matched last."""
        self.sources = [weight for weight in first.weights.values() if weight.name not in first.scale_parameters]
        self.targets = [weight for weight in second.weights.values() if weight.name not in second.scale_parameters]
        self._other_graph = are_other_graphs(first, second)
        if self._other_graph:
            for layer in (target for target in self.targets if target.role and "out" in target.role.axes):
                for target in (layer, *second.biases.get(layer, ())):
                    target.refolded = target.kind == "float"

    @cached_property
    def index(self) -> Index:
        return Index(self.first, self.sources, self.atol)

    def namesake(self, target: Weight) -> Weight | None:
        """The source of the same name, without which no recipe gives the target."""
        if self._other_graph and target.name in self.second.constants:  # exporters number their constants
            return None
        return self.first.weights.get(target.name)

    def unused(self) -> list[Weight]:
        return [source for source in self.sources if source.name not in self.used]

    def shaped(self, shape: Shape) -> list[Weight]:
        """The sources of a shape that hold real numbers."""
        return self._by_shape.get(shape, [])

    @cached_property
    def _by_shape(self) -> dict[Shape, list[Weight]]:
        found = defaultdict(list)
        for source in self.sources:
            if source.kind == "float":
                found[source.shape].append(source)
        return found

    def gap(self, target: Weight, recipe: Move) -> Gap | None:
        """How closely a recipe gives a target, or None if it does not."""
        if self.namesake(target) and target.name not in recipe.sources:
            return None
        if isinstance(recipe.of, Take) and can_stream(source := self.first.weights[recipe.of.name], recipe.transform):
            if source.name == target.name and recipe.transform.axes is None and target.reads_parts:
                return copy_gap(source, target, recipe.transform, self.atol)
            if not self.first.is_distant:  # where each band would be a request
                return copy_gap(source, self.second.values(target), recipe.transform, self.atol)
        return agreement(recipe.make(self.first.named), self.second.values(target), self.atol)

    def prove(self, target: Weight, recipe: Move) -> bool:
        """Record a recipe if it gives the target on every value."""
        gap = self.gap(target, recipe)
        if gap is not None:
            self.record(target, Proof(recipe, gap))
        return gap is not None

    def record(self, target: Weight, proof: Proof) -> None:
        self.proofs.setdefault(target, []).append(proof)
        self.used.update(proof.recipe.sources)
        self.second.release(target)
        if isinstance(proof.recipe.of, Take):
            self.first.release(self.first.weights[proof.recipe.of.name])

    def attempt(self, target: Weight, recipe: Move) -> bool:
        """`prove`, and note a recipe that fails but comes near."""
        if self.prove(target, recipe):
            return True
        self.consider(target, recipe)
        return False

    def consider(self, target: Weight, recipe: Move, within: float = NEAR, reason: str = "the values differ") -> None:
        """Note a recipe as the one that a target misses, if it is `within` a remoteness and the nearest so far."""
        if self.namesake(target) and target.name not in recipe.sources:
            return
        miss = Miss(remoteness(recipe.make(self.first.named), self.second.values(target)), recipe, reason)
        if miss.remoteness <= within and (
            target not in self.misses or miss.remoteness < self.misses[target].remoteness
        ):
            self.misses[target] = miss

    def moves(self, recipe: Recipe, shape: Shape, target: Weight) -> list[Move]:
        """A recipe that gives `shape`, followed by each transform to the target's shape."""
        return [Move(recipe, change) for change in transforms(shape, target.shape)]

    def relatives(self, target: Weight) -> list[Weight]:
        """The sources of the layer to which a target belongs, as far as its name or its partners tell."""
        families = self.families_named_like(target)
        for partner in self.second.partners(target):
            for proof in self.proofs.get(partner, ()):
                families += [self.first.weights[name].family for name in proof.recipe.sources]
        return [weight for family in dict.fromkeys(families) for weight in self.first.families.get(family, ())]

    def families_named_like(self, target: Weight) -> list[str]:
        return [self._families_by_end[end] for end in _ends(target.family) if end in self._families_by_end][:1]

    @cached_property
    def _families_by_end(self) -> dict[str, str]:
        """The families of sources, also by what is left when the names of outer modules are dropped, if that tells."""
        found = defaultdict(list)
        for family in self.first.families:
            for end in _ends(family):
                found[end].append(family)
        whole = {family: family for family in self.first.families}
        targets = self.second.families
        return {end: names[0] for end, names in found.items() if len(names) == 1 and end in targets} | whole


def are_other_graphs(first: Side, second: Side) -> bool:
    """Whether both sides have graphs and those differ, as two exporters' do. A change of precision only adds casts."""
    one, other = ([op[:2] for op in side.operators if "cast" not in op.type.lower()] for side in (first, second))
    return first.has_graph and second.has_graph and one != other


def _ends(family: str) -> Iterable[str]:
    """A family's name, then that without its first part, and so on. A bare number names no layer."""
    parts = family.split(".")
    ends = [".".join(parts[start:]) for start in range(len(parts))]
    return [end for end in ends if end == family or not end.isdigit()]
