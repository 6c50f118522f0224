"""Targets that are a source times something: a folded batch norm, weight norm, or a constant factor."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.ops.diffing.ledger import NEAR, Ledger, Proof
from tensorio.ops.diffing.norms import Bounds, Norms, Solution, round_numbers
from tensorio.ops.diffing.proof import remoteness
from tensorio.ops.diffing.recipes import (
    Channels,
    Fold,
    FoldedBias,
    Move,
    Norm,
    Recipe,
    Take,
    Times,
    WeightNorm,
    norm_of,
    with_epsilon,
)
from tensorio.ops.diffing.resembling import Likeness, Resembling
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.transforms import moved, spaced
from tensorio.ops.diffing.values import ARITHMETIC, Values

_LEAST_CHANGE = 0.05
"""A factor that is nearer to 1 than this is a fault, and no exporter's doing."""
_LEAST_SCALED = 4
"""Fewer values than this are too easily a multiple of others by chance."""


class _Layer(NamedTuple):
    """A target that a batch norm's scale went into: with the weight that `of` gives, or else alone."""

    target: Weight
    of: Recipe | None
    channels: Channels
    transform: Transform

    def recipe(self, norm: Norm) -> Move:
        return Move(norm if self.of is None else Fold(self.of, self.channels, norm), self.transform)


class Scaling:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._norms = Norms(ledger)
        self._unused = Resembling(ledger, ledger.unused(), self._norms.has_size)
        self._used = Resembling(ledger, (s for s in ledger.sources if s.name in ledger.used), self._norms.has_size)
        self._unsolved: list[tuple[_Layer, Array]] = []
        self._vectors: dict[int, list[Weight]] = defaultdict(list)
        for target in ledger.targets:
            if target.is_vector and target.kind == "float" and target not in ledger.proofs:
                self._vectors[target.size].append(target)

    def find(self, target: Weight, source: Weight | None = None) -> bool:
        """`source` is the tensor that was scaled, if that is known."""
        ledger = self._ledger
        source = source or ledger.namesake(target)
        if not target.size or (source and (source.size != target.size or source.kind != "float")):
            return False
        # A source that is used already may be tied, or belong to a layer that runs twice.
        likenesses = self._unused.find(target, source) or ([] if source else self._used.find(target))
        if any(self._scaled(target, likeness) for likeness in likenesses):
            return True
        for likeness in likenesses:
            # Vectors of one sign all point much the same way, so for them likeness is not enough.
            sure = likeness.channels.outer * likeness.channels.inner > 8 and not target.is_vector
            ledger.consider(target, Move(Take(likeness.source.name), likeness.transform), math.inf if sure else NEAR)
        return False

    def find_alone(self, target: Weight) -> bool:
        """For a vector: whether it is the scale of a batch norm that became a scale and a bias."""
        values = self._ledger.second.values(target)
        found, reach = values.numbers().astype(np.float64).ravel(), values.reach().ravel() + self._ledger.atol
        layer = _Layer(target, None, Channels(1, 1, target.size, 1), _reshaping(target))
        if self._fold(layer, Bounds(found - reach, found + reach)):
            return True
        self._unsolved.append((layer, found))
        return False

    def find_silenced(self, target: Weight) -> bool:
        """For a weight of zeros: whether a batch norm with a gain of zero made it, as residual blocks start out."""
        if not self._norms.is_named:  # any vector of zeros would pass for the gain
            return False
        ledger = self._ledger
        namesake = ledger.namesake(target)
        for source in [namesake] if namesake else ledger.unused():
            if source.size != target.size or source.kind != "float" or source.is_vector:
                continue
            for likeness in self._unused.find(target, source):
                layer = _Layer(target, Take(source.name), likeness.channels, likeness.transform)
                zeros = np.zeros(likeness.channels.total)
                if _are_outputs(likeness, target) and self._fold(layer, Bounds(zeros, zeros)):
                    return True
        return False

    def finish(self) -> None:
        """Pair each layer whose batch norm was not found with the nearest that is left, to show as a near miss."""
        ledger = self._ledger
        for layer, scale in self._unsolved:
            if layer.target not in ledger.proofs and (solution := self._norms.nearest(scale)):
                recipe = layer.recipe(solution.norm(solution.least))
                if layer.of is None:
                    ledger.consider(layer.target, recipe)
                else:
                    ledger.misses.pop(layer.target, None)
                    ledger.consider(layer.target, recipe, math.inf)
                if layer.target in ledger.misses and ledger.misses[layer.target].recipe is recipe:
                    self._miss_bias(layer, solution)

    def share_epsilon(self) -> None:
        """Large variances hide the epsilon. If all the norms that show theirs have the same, the others get that."""
        ledger = self._ledger
        places = [
            (target, number, norm)
            for target, proofs in ledger.proofs.items()
            for number, proof in enumerate(proofs)
            if (norm := norm_of(proof.recipe))
        ]
        shown = {norm.epsilon for *_, norm in places if norm.is_settled}
        for target, number, norm in places if len(shown) == 1 else ():
            if not norm.is_settled and norm.epsilons[0] <= min(shown) <= norm.epsilons[1]:
                recipe = with_epsilon(ledger.proofs[target][number].recipe, min(shown))
                if (gap := ledger.gap(target, recipe)) is not None:
                    ledger.proofs[target][number] = Proof(recipe, gap)

    def _scaled(self, target: Weight, likeness: Likeness) -> bool:
        ledger = self._ledger
        source, channels, change = likeness
        found = ledger.second.values(target).viewed(change.inverse(source.shape))
        take = Take(source.name)
        bounds, estimate = _ratios(ledger.first.values(source), found, channels, ledger.atol)
        if self._weight_norm(target, likeness, bounds):
            return True
        if self._norms.has_size(channels.total) and _are_outputs(likeness, target):
            layer = _Layer(target, take, channels, change)
            if self._fold(layer, bounds):
                return True
            for normed in self._normed(source):
                inner = _ratios(normed.make(ledger.first.named), found, channels, ledger.atol)[0]
                if self._fold(layer._replace(of=normed), inner):
                    return True
            is_scaled = np.median(np.abs(estimate - 1)) > 2.0**-7
            if is_scaled and np.mean(bounds.low <= bounds.high) >= 0.5 and channels.outer * channels.inner > 1:
                self._unsolved.append((layer, estimate))
        # Weight norm of the whole tensor would pass for a constant factor.
        whole = Likeness(source, Channels(1, 1, 1, source.size), change)
        if self._weight_norm(target, whole, Bounds(bounds.low.max(keepdims=True), bounds.high.min(keepdims=True))):
            return True
        return self._factor(target, Move(take, change), bounds, estimate)

    def find_in_piece(self, target: Weight, piece: Move) -> bool:
        """Whether a target is a multiple of what a recipe gives."""
        ledger = self._ledger
        values, found = piece.make(ledger.first.named), ledger.second.values(target)
        return self._factor(target, piece, *_ratios(values, found, Channels(1, 1, 1, target.size), ledger.atol))

    def _factor(self, target: Weight, unscaled: Move, bounds: Bounds, estimate: Array) -> bool:
        ledger = self._ledger
        source, change = ledger.first.weights[unscaled.sources[0]], unscaled.transform
        factor = float(np.median(estimate))
        # Under one name, a multiple of a tensor is that tensor changed.
        if ledger.namesake(target) or target.size < _LEAST_SCALED or ledger.first.fill(source) is not None:
            return False
        coarsest = max(ledger.first.share([source]), ledger.second.share([target]))
        if factor <= 0 or abs(factor - 1) < max(_LEAST_CHANGE, 10 * coarsest):
            return False
        low, high = float(bounds.low.max()), float(bounds.high.min())
        if not 0 < low <= high < 1.5 * low:
            ledger.consider(target, Move(Times(unscaled.of, factor), change), NEAR / 10)
            return False
        factor = min(max(factor, low), high)
        width = (high - low) / 8  # the estimate is far better than the bounds, unless values were truncated
        numbers = [*round_numbers(max(low, factor - width), high, factor), factor, high]
        return any(ledger.prove(target, Move(Times(unscaled.of, number), change)) for number in numbers)

    # Weight norm

    def _weight_norm(self, target: Weight, likeness: Likeness, bounds: Bounds) -> bool:
        ledger, (source, channels, change) = self._ledger, likeness
        if not self._norms.has_size(channels.total) or channels.groups > 1 or channels.outer * channels.inner < 2:
            return False
        # With one length for the whole tensor, names must show that it is more than a constant factor.
        kin = [other for other in ledger.first.kin(source) if other.size == channels.total and other.kind == "float"]
        if channels.total == 1 and not kin:
            return False
        norms = WeightNorm.norms(ledger.first.values(source), channels)
        share = WeightNorm.share(channels) + self._norms.coarsest + ledger.first.share([source])
        fitting = self._norms.within(Bounds(bounds.low * norms, bounds.high * norms).widened(share))
        fitting.sort(key=lambda other: (other not in kin, other.name in ledger.used))
        for lengths in fitting if not kin else [other for other in fitting if other in kin]:
            if ledger.prove(target, Move(WeightNorm(Take(source.name), channels, lengths.name), change)):
                return True
        for normed in self._normed(source):
            ledger.consider(target, Move(normed, change), math.inf)
        return False

    def _normed(self, source: Weight) -> Iterator[WeightNorm]:
        """A source under weight norm with each tensor of its layer that has the shape for it."""
        for other in self._ledger.first.kin(source):
            if other.is_vector and other.size > 1 and len(other.shape) == len(source.shape) > 1:
                axis = other.shape.index(other.size)
                if source.shape[axis] == other.size:
                    yield WeightNorm(Take(source.name), Channels.of_axis(source.shape, axis), other.name)

    # Batch norm

    def _fold(self, layer: _Layer, bounds: Bounds) -> bool:
        ledger, target = self._ledger, layer.target
        sound = bounds.low <= bounds.high
        if np.mean(sound) < 0.5:
            return False
        # Channels that no factor explains are left out, so that the batch norm of a spoiled weight is still found.
        bounds = Bounds(np.where(sound, bounds.low, -np.inf), np.where(sound, bounds.high, np.inf))
        solutions = list(self._norms.solve(bounds, layer.of.sources[0] if layer.of else target.name))
        targets = [(other, ledger.second.values(other)) for other in self._biases_of(layer)] if solutions else []
        for solution in solutions:
            for other, bias in self._norms.biases(solution, bounds, self._weight_of(layer), targets):
                move = Move(bias, _reshaping(other))
                gap = ledger.gap(other, move)
                if gap is not None and (ledger.attempt(target, layer.recipe(bias.norm)) or not sound.all()):
                    ledger.record(other, Proof(move, gap))
                    return bool(sound.all())
        for solution in solutions:
            if any(ledger.attempt(target, layer.recipe(norm)) for norm in solution.norms()):
                self._miss_bias(layer, solution)
                return True
        return False

    def _weight_of(self, layer: _Layer) -> Weight | None:
        return None if layer.of is None else self._ledger.first.weights[layer.of.sources[0]]

    def _biases_of(self, layer: _Layer) -> list[Weight]:
        """The targets that could be a layer's bias: the one that the graph gives it, or any unexplained one."""
        ledger, size = self._ledger, layer.channels.total
        stated = [other for other in ledger.second.biases.get(layer.target, ()) if other.size == size]
        if stated:
            return stated
        others = [other for other in self._vectors[size] if other not in ledger.proofs and other is not layer.target]
        kin = [other for other in ledger.second.partners(layer.target) if other.size == size and other.is_vector]
        return list(dict.fromkeys([*kin, *others]))

    def _miss_bias(self, layer: _Layer, solution: Solution) -> None:
        ledger = self._ledger
        biases, means, shifts = self._norms.terms(solution, self._weight_of(layer))
        if len(means) != 1 or means[0] is None:
            return
        norm = next(solution.norms(), solution.norm(solution.least))
        bias, shift = (source.name if source else None for source in (biases[0], shifts[0]))
        recipe = FoldedBias(bias, means[0].name, shift, norm)
        made = recipe.make(ledger.first.named)
        others = [other for other in self._biases_of(layer) if other not in ledger.proofs]
        if others:
            nearest = min(others, key=lambda other: remoteness(made, ledger.second.values(other)))
            within = math.inf if nearest in ledger.second.partners(layer.target) else NEAR
            ledger.consider(nearest, Move(recipe, _reshaping(nearest)), within)


def _reshaping(vector: Weight) -> Transform:
    return Transform(after=None if len(vector.shape) == 1 else vector.shape)


def _ratios(source: Values, found: Values, channels: Channels, atol: float) -> tuple[Bounds, Array]:
    """For each channel, the bounds of the factor from `source` to `found`, and its best estimate.

    A sample of long channels does: bounds only say what is worth a proof.
    """
    step = max(channels.inner // 256, 1) if channels.total > 1 else max(channels.inner >> 16, 1)
    rows = slice(None, None, max(channels.outer // 256, 1))
    source, found = (side.viewed(lambda array: array.reshape(channels)[:, rows, :, ::step]) for side in (source, found))
    x, y = source.numbers().astype(np.float64), found.numbers().astype(np.float64)
    estimate = np.nan_to_num((x * y).sum(axis=(1, 3), keepdims=True) / (x * x).sum(axis=(1, 3), keepdims=True))
    floor = atol + float(np.finfo(np.float32).smallest_normal)
    reach = found.reach() + floor + np.abs(y) * (ARITHMETIC / 4) + source.reach() * np.abs(estimate)
    low, high = Bounds.of_ratio(y, reach, x)
    return Bounds(low.max(axis=(1, 3)).ravel(), high.min(axis=(1, 3)).ravel()), estimate.ravel()


def _are_outputs(likeness: Likeness, target: Weight) -> bool:
    """Whether the channels can be the target's outputs, which are what a batch norm scales."""
    source, channels, change = likeness
    if not (target.role and "out" in target.role.axes):
        return True
    outer, inner = np.divmod(spaced(channels.outer * channels.inner, 64), channels.inner)
    first_channel = moved(outer * channels.each * channels.inner + inner, source.shape, change)
    return not np.unravel_index(first_channel, target.shape)[target.role.axes.index("out")].any()
