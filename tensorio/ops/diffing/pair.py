"""The two sides of a comparison. Searches propose recipes, and only here are they proved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing.index import HEAD, Index, Marks
from tensorio.ops.diffing.layers import Layer, Names, head_size, layers_of
from tensorio.ops.diffing.proof import Gap, agreement, remoteness
from tensorio.ops.diffing.recipes import Move, Recipe, Take, Times, moves
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.streaming import can_stream, copy_gap
from tensorio.ops.diffing.transforms import moved

NEAR = 0.3
"""A recipe whose `remoteness` from a tensor is less is a near miss, and no coincidence."""
_UNRELATED = 0.7
"""Beyond this remoteness no recipe is nearer than another."""
_MOST_RIVALS = 4
"""How many sets of sources that all fit one target are kept."""


class Proof(NamedTuple):
    """A recipe that gives every value of a target."""

    recipe: Move
    gap: Gap
    is_oriented: bool = False
    """Whether the order of its axes is the one that the two sides state."""
    is_duplicate: bool = False
    """Whether it was found only because no other target reads its source."""


class Miss(NamedTuple):
    """The recipe that should have given a target, but does not."""

    remoteness: float
    recipe: Move
    objection: str = ""
    """Why it is no match although the values fit."""


class Found(NamedTuple):
    """What was found for one target, as one layer reads it."""

    layer: Layer
    target: Weight
    proofs: tuple[Proof, ...] = ()
    """Every recipe that fits, the nearest first."""
    miss: Miss | None = None
    is_crowded: bool = False
    """Whether still more recipes fit."""
    families: frozenset[str] = frozenset()
    """The modules of the first side that the layer is known to come from, by a name or by a value."""
    may_be_constant: bool = False
    """Whether the exporter could have written these values on its own, as it does a bias of zeros."""

    @property
    def sources(self) -> set[str]:
        return {name for proof in self.proofs for name in proof.recipe.sources}

    def or_else(self, other: Found) -> Found:
        """This if it has a proof. Otherwise the other's proofs, or the nearer miss."""
        if self.proofs:
            return self
        misses = [miss for miss in (self.miss, other.miss) if miss and not other.proofs]
        nearest = min(misses, key=lambda miss: miss.remoteness, default=None)
        return self._replace(proofs=other.proofs, is_crowded=other.is_crowded, miss=nearest)


class Pair:
    """Sources are the tensors of the first side, and targets those of the second, or `only` some of them.

    `scaled` has the names, on either side, of the tensors that may have been multiplied by any constant.
    """

    def __init__(
        self,
        first: Side,
        second: Side,
        atol: float = 0.0,
        scaled: Collection[str] = (),
        only: Collection[str] | None = None,
    ) -> None:
        self.first, self.second, self.atol, self._scaled = first, second, atol, scaled
        first.keep_integers(second)
        second.keep_integers(first)
        self.sources = first.compared_with(second)
        self.layers = layers_of(second, second.compared_with(first))
        self.layers += [Layer((number,), operator) for number, operator in second.numbers.items()]
        self.names = Names(first, second, self.layers)
        self.uses = Counter(weight for layer in self.layers for weight in layer.weights)
        """How many layers read each target."""
        if only is not None:
            self.layers = [layer for layer in self.layers if any(weight.name in only for weight in layer.weights)]
        if first.differs_in_graph(second):
            for layer in (layer for layer in self.layers if layer.weights[0].outputs):
                for weight in layer.weights:
                    weight.is_recomputed = weight.kind == "float"
        self.index = Index(first, self.sources, atol)
        self._gaps: dict[tuple[Weight, Move], Gap | None] = {}

    def gap(self, target: Weight, recipe: Move) -> Gap | None:
        """How closely a recipe gives a target, or None if it does not."""
        key = target, recipe
        if key not in self._gaps:
            self._gaps[key] = self._gap(target, recipe)
        return self._gaps[key]

    def _gap(self, target: Weight, recipe: Move) -> Gap | None:
        source, change = self.first.weights[recipe.sources[0]], recipe.transform
        if recipe.is_copy and can_stream(source, change):
            if source is self.names.source(target) and change.axes is None and target.reads_parts:
                return copy_gap(source, target, change, self.atol)
            if not self.first.is_remote:  # where each band would be a request
                return copy_gap(source, self.second.values(target), change, self.atol)
        return agreement(recipe.make(self.first.named), self.second.values(target), self.atol)

    def tried(self, layer: Layer, target: Weight, recipes: Iterable[Move], within: float = NEAR) -> Found:
        """All of some recipes that give a target. If none does, the nearest `within` a remoteness is the miss."""
        named = self.names.source(target) if self.uses[target] == 1 else None
        proofs, failures, misses, rivals = [], [], [], set()
        for recipe in recipes:
            if named and named.name not in recipe.sources:
                continue
            if (gap := self.gap(target, recipe)) is None:
                failures.append(recipe)
            elif objection := self._objection(layer, target, recipe):
                misses.append(Miss(0.0, recipe, objection))
            else:
                proofs.append(Proof(recipe, gap))
                rivals.add(recipe.sources)
                if len(rivals) > _MOST_RIVALS:
                    break
        if proofs:
            proofs.sort(key=lambda proof: proof.gap.error if proof.recipe.is_copy else 0)
            return Found(layer, target, tuple(proofs), is_crowded=len(rivals) > _MOST_RIVALS)
        for recipe in failures if within and not misses else ():
            distance = remoteness(recipe.make(self.first.named), self.second.values(target))
            if distance <= within:
                # Of two recipes that are about as near, the one that accounts for more tensors is the likelier.
                misses.append(Miss(distance / len(recipe.sources) if distance < _UNRELATED else _UNRELATED, recipe))
        return Found(layer, target, miss=min(misses, key=lambda miss: miss.remoteness, default=None))

    def copies(self, source: Weight, target: Weight) -> list[Move]:
        """The ways to rearrange a source into a target that fit its first values, or else the likeliest few."""
        if source.size != target.size or not keeps_gates(source, target):
            return []
        options = moves(Take(source.name), source.shape, target.shape)
        if not (source.tensor.codec.decodable and target.tensor.codec.decodable):
            return [Move(Take(source.name), source.shape, Transform())]
        if len(options) == 1 or not (source.kind and target.kind):
            return options
        # A tensor that kept its name and its values was left alone, and need not be read whole.
        if source is self.names.source(target) and source.shape == target.shape and self.gap(target, options[0]):
            return options[:1]
        head = Marks.of(self.first.head(source, HEAD))
        places = np.array([moved(np.arange(len(head.values)), source.shape, move.transform) for move in options])
        fits = Marks.of(self.second.values(target).at(places)).fit(head, self.atol).all(axis=1)
        self._gaps.update({(target, options[row]): None for row in np.flatnonzero(np.logical_not(fits))})
        return [options[row] for row in np.flatnonzero(fits)] or options[:4]

    def are_equal(self, one: Weight, other: Weight) -> bool:
        return agreement(self.first.values(one), self.first.values(other)) is not None

    def is_scaled(self, target: Weight, recipe: Recipe) -> bool:
        """Whether the user says that the exporter multiplied a tensor by a constant."""
        return target.name in self._scaled or recipe.sources[0] in self._scaled

    def _objection(self, layer: Layer, target: Weight, recipe: Move) -> str:
        """What speaks against a recipe whose values fit."""
        for source in map(self.first.weights.__getitem__, recipe.sources):
            own = self.names.displaced(layer, source)
            if own is None or own.name in recipe.sources or (self.is_kept(target, source) and own in self.names.named):
                continue
            if not self.are_equal(own, source):
                return f"the graph uses {source.name} where {own.name} belongs"
        times = recipe.find(Times)
        if times and not (self.is_scaled(target, recipe) or self._scales_attention(layer, times.factor)):
            return (
                f"the values are {times.factor:.7g} times as large. "
                f"Only if the model's code has that constant, give --scaled '{recipe.sources[0]}'"
            )
        return ""

    def is_kept(self, target: Weight, source: Weight) -> bool:
        """Whether a target has the name of a source, and is not one that the exporter stored for several layers."""
        return self.uses[target] == 1 and self.names.source(target) is source

    def _scales_attention(self, layer: Layer, factor: float) -> bool:
        """Whether a factor is the one by which attention divides its scores: the root of the size of a head."""
        weight = layer.weights[0]
        if weight.is_vector or not 1e-3 < factor < 1:
            return False
        size = round(factor**-2)
        return factor == size**-0.5 and head_size(self.second, layer, size, weight.outputs or weight.shape[0])


def keeps_gates(source: Weight, target: Weight) -> bool:
    """Whether a plain copy could be right. For a recurrent weight, the source must be held as the target is."""
    if source.gates and target.gates:
        return source.gates == target.gates
    return len(set(target.gates)) < 2 or source.shape == target.shape
