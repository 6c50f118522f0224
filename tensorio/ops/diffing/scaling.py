"""Targets that are a source with each channel multiplied: by a batch norm, weight norm, a mask or a constant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.ops.diffing import aside
from tensorio.ops.diffing.norms import Norms
from tensorio.ops.diffing.pair import Found, Pair
from tensorio.ops.diffing.recipes import (
    Channels,
    Fold,
    Move,
    Product,
    Recipe,
    Take,
    Times,
    WeightNorm,
    channel_lengths,
)
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.transforms import Shape, moved, spaced, transforms
from tensorio.ops.diffing.values import ARITHMETIC, Values

_SAMPLE = 12
"""How many channels are sampled, and how many values of each."""
_ALIKE = 0.6
"""The least mean squared cosine between the samples of a source and of a target that was made of it."""
_MOST_TRIED = 8
_WINDOW = 256
"""So many sources of one shape are scored: those whose first sampled channel points most like the target's."""


class Likeness(NamedTuple):
    """A recipe that gives a target but for a factor in each of some channels."""

    move: Move
    channels: Channels


class _Directions:
    """Which way a sample of each channel points, for some recipes that give one shape."""

    def __init__(self, recipes: Sequence[Recipe], samples: Array) -> None:
        table = _unit(samples)
        order = np.argsort(self._key(table), kind="stable")
        self.recipes, self._table = [recipes[row] for row in order], table[order]
        self._keys = self._key(self._table)

    @staticmethod
    def _key(directions: Array) -> Array:
        key: Array = np.abs(directions[..., 0, :].sum(axis=-1))
        return key

    def alike(self, directions: Array) -> Iterator[tuple[float, Recipe]]:
        """A channel that the target has all zeros for says nothing: trained networks have many such."""
        nearest = int(self._keys.searchsorted(self._key(directions)))
        start = max(min(nearest - _WINDOW // 2, len(self._keys) - _WINDOW), 0)
        table = self._table[start : start + _WINDOW]
        alive = np.count_nonzero(directions.any(axis=-1))
        cosines = np.einsum("scv,cv->sc", table, directions)
        scores = (cosines * cosines).sum(axis=1) / alive if alive else np.ones(len(table))
        rows = np.flatnonzero(scores >= _ALIKE)
        for row in rows[np.argsort(-scores[rows], kind="stable")[:_MOST_TRIED]]:
            yield float(scores[row]), self.recipes[start + row]


class ChannelFactors:
    """`spare` are the sources that no target is a copy of. None is read before a target of its size is looked up."""

    def __init__(self, pair: Pair, spare: Sequence[Weight], norms: Norms) -> None:
        self._pair, self._norms, self._spare = pair, norms, set(spare)
        self._pools: dict[tuple[int, bool], dict[Shape, list[Weight]]] = defaultdict(lambda: defaultdict(list))
        self._masks: dict[tuple[str, Shape], list[Weight]] = defaultdict(list)
        self._directions: dict[tuple[Shape, bool], dict[Channels, _Directions]] = {}
        for source in pair.sources:
            if source.kind == "float" and source.size > 1:
                self._pools[source.size, source in self._spare][source.shape].append(source)
            if source in self._spare and "mask" in source.name.lower() and source.kind not in ("", "complex"):
                self._masks[source.family, source.shape].append(source)

    # Which source

    def reparametrized(self, source: Weight) -> list[Recipe]:
        """What a module computes its weight as, going by the tensors beside it: pruned, or under weight norm."""
        take, whole = Take(source.name), Channels(1, 1, source.size, 1)
        families = dict.fromkeys([source.family, source.family.rpartition(".")[0]])
        masks = [mask for family in families for mask in self._masks.get((family, source.shape), ())]
        recipes: list[Recipe] = [Product(take, whole, mask.name) for mask in masks if mask is not source]
        for other in self._pair.first.siblings(source) if not source.is_vector else ():
            if other not in self._spare or other.kind != "float" or not other.is_vector or other.is_bias:
                continue
            if other.size == 1:
                recipes.append(WeightNorm(take, Channels.one(source.size), other.name))
            elif (
                len(other.shape) == len(source.shape)
                and source.shape[axis := other.shape.index(other.size)] == other.size
            ):
                recipes.append(WeightNorm(take, Channels.of_axis(source.shape, axis), other.name))
        return recipes

    def likenesses(self, target: Weight, sources: Iterable[Weight]) -> list[Likeness]:
        """Among some sources, those that a target is most like."""
        fitting = [source for source in sources if source.size == target.size and source.kind == "float"]
        return self._best(target, [(source.shape, self._sampled([source])) for source in fitting])

    def likenesses_anywhere(self, target: Weight, are_spare: bool) -> list[Likeness]:
        """A source that is not spare may be tied, or belong to a layer that runs twice."""
        pools = self._pools.get((target.size, are_spare), {})
        for shape, sources in pools.items():
            if (shape, are_spare) not in self._directions:
                distinct = {self._pair.index.equals(source)[0]: source for source in reversed(sources)}
                self._directions[shape, are_spare] = self._sampled(list(distinct.values()))
        return self._best(target, [(shape, self._directions[shape, are_spare]) for shape in pools])

    def _sampled(self, sources: list[Weight]) -> dict[Channels, _Directions]:
        views = list(dict.fromkeys(self._views(sources[0])))
        positions = np.array([_positions(channels) for channels in views])
        recipes = [recipe for source in sources for recipe in (Take(source.name), *self.reparametrized(source))]
        samples = np.array([recipe.make(self._pair.first.named).at(positions).numbers() for recipe in recipes])
        return {channels: _Directions(recipes, samples[:, number]) for number, channels in enumerate(views)}

    def _views(self, source: Weight) -> Iterator[Channels]:
        """The ways in which a source could be divided into channels that each have a factor."""
        shape, size, has_vector = source.shape, source.size, self._norms.has_size
        yield Channels.one(size)
        if len(shape) > 1:
            yield from (Channels.of_axis(shape, axis) for axis, extent in enumerate(shape) if has_vector(extent))
        if len(shape) > 2:
            # A grouped transposed convolution, and a depthwise one with its channels last.
            for groups in range(2, shape[0] + 1):
                if shape[0] % groups == 0 and shape[1] > 1 and has_vector(groups * shape[1]):
                    yield Channels(groups, shape[0] // groups, shape[1], size // shape[0] // shape[1])
            if has_vector(last_two := shape[-2] * shape[-1]) and last_two > shape[0] * shape[1]:
                yield Channels(1, size // last_two, last_two, 1)

    def _best(self, target: Weight, groups: list[tuple[Shape, dict[Channels, _Directions]]]) -> list[Likeness]:
        scored: list[tuple[float, Likeness]] = []
        for shape, views in groups:
            for channels, directions in views.items():
                changes, positions = _plan(channels, shape, target.shape)
                samples = _unit(self._pair.second.values(target).array.flat[positions])
                for change, sample in zip(changes, samples, strict=True):
                    found = directions.alike(sample)
                    scored += [(score, Likeness(Move(it, shape, change), channels)) for score, it in found]
        # With one value in each channel, anything is a multiple of anything.
        best = max((score for score, likeness in scored if likeness.channels.length > 1), default=0.0)
        scored.sort(key=lambda item: -round(item[0], 4))
        return [likeness for score, likeness in scored if 1 - score <= 4 * (1 - best) + 0.01][: 4 * _MOST_TRIED]

    # Which factors

    def recipes(self, found: Found, likenesses: Iterable[Likeness], biases: Sequence[Weight]) -> Iterator[Move]:
        """What could have scaled each likeness. One of the targets `biases` may be the layer's bias."""
        target = found.target
        for move, channels in likenesses:
            yield move
            source = self._pair.first.weights[move.sources[0]]
            values = move.of.make(self._pair.first.named)
            stored = self._pair.second.values(target).viewed(move.transform.inverse(move.shape))
            scale, is_exact = _factors(values, stored, channels, self._pair.atol)
            recipes: list[Recipe] = []
            if channels.total == 1 and is_exact:
                recipes += self.constant_factors(target, move)
            if self._norms.has_size(channels.total):
                gains = [gain for gain in self._norms.vectors_near(scale) if self._could_scale(gain, source)]
                recipes += [Product(move.of, channels, gain.name) for gain in gains]
            if move.is_copy and channels.total > 1 and channels.groups == 1 and channels.length > 1 and scale.any():
                lengths = self._norms.vectors_near(scale * channel_lengths(values, channels))
                recipes += [WeightNorm(move.of, channels, length.name) for length in lengths]
            if self._norms.has_size(channels.total) and _are_outputs(move, channels, target):
                fitting = [bias for bias in biases if bias.size == channels.total]
                for norm in self._norms.near(scale, fitting, found.families):
                    norms = self._norms.with_epsilons(norm, scale, source, fitting) if is_exact else [norm]
                    recipes += [Fold(move.of, channels, norm) for norm in norms]
            yield from (Move(recipe, move.shape, move.transform) for recipe in recipes)

    def _could_scale(self, gain: Weight, source: Weight) -> bool:
        """Ones change nothing, and a round number from some other module would explain a stray factor by chance."""
        first = self._pair.first
        is_stranger = not source.name.startswith(gain.family)
        if gain is source or first.fill(gain) in (0, 1):
            return False
        return not (is_stranger and first.fill(gain) is not None and aside.is_round(first, gain))

    def constant_factors(self, target: Weight, move: Move) -> list[Times]:
        """A recipe times the simplest constant that gives a target, and times an attention's scale if that does."""
        pair = self._pair
        sample = spaced(target.size, min(target.size, 4096))
        source, found = move.make(pair.first.named).at(sample), pair.second.values(target).at(sample)
        x, (y, reach) = source.vector(), found.middles()
        if np.count_nonzero(x) < 4 or not np.ptp(x) or pair.gap(target, move):  # few values are a multiple by chance
            return []
        ratios = (y / x)[x != 0]
        radii = ((reach + pair.atol + np.abs(y) * ARITHMETIC + source.reach() * np.abs(y / x)) / np.abs(x))[x != 0]
        low, high, estimate = (ratios - radii).max(), (ratios + radii).min(), float(x @ y / (x @ x))
        if not low <= high or low <= 0 <= high:
            return []
        estimate = min(max(estimate, low), high)
        numbers = [float(f"{estimate:.{digits}e}") for digits in range(9)]
        for number in (max(round(estimate**-2), 1) ** -0.5, *numbers, (low + high) / 2):
            recipe = Times(move.of, float(number))
            if low <= number <= high and pair.gap(target, Move(recipe, move.shape, move.transform)):
                return [recipe]
        return []


@lru_cache(maxsize=256)
def _positions(channels: Channels) -> Array:
    """Some values of some channels, a row for each channel."""
    within = spaced(channels.length, _SAMPLE * _SAMPLE if channels.total == 1 else _SAMPLE).reshape(-1, _SAMPLE)
    group, each = np.divmod(spaced(channels.total, _SAMPLE)[:, None], channels.each)
    outer, inner = np.divmod(within, channels.inner)
    return np.asarray(np.ravel_multi_index((group, outer, each, inner), channels))


@lru_cache(maxsize=256)
def _plan(channels: Channels, shape: Shape, wanted: Shape) -> tuple[list[Transform], Array]:
    """Each transform between two shapes, and where it puts the sampled values."""
    changes = transforms(shape, wanted)
    return changes, np.array([moved(_positions(channels), shape, change) for change in changes])


def _unit(samples: Array) -> Array:
    """Each channel's sample scaled to a length of 1, or zeros if it has none."""
    wide = samples.astype(np.float64)
    lengths = np.sqrt((wide * wide).sum(axis=-1, keepdims=True))
    return np.where((lengths > 0) & (lengths < np.inf), wide / lengths, 0)


def _factors(source: Values, found: Values, channels: Channels, atol: float) -> tuple[Array, bool]:
    """The best factor from `source` to `found` for each channel, and whether those explain most values."""
    rows, columns = (slice(None, None, max(extent // 256, 1)) for extent in (channels.outer, channels.inner))
    source, found = (
        side.viewed(lambda array: array.reshape(channels)[:, rows, :, columns]) for side in (source, found)
    )
    x, y = source.numbers().astype(np.float64), found.numbers().astype(np.float64)
    squares = (x * x).sum(axis=(1, 3), keepdims=True)
    factors = np.where(squares > 0, (x * y).sum(axis=(1, 3), keepdims=True) / squares, 0)
    reach = found.reach() + atol + np.abs(y) * ARITHMETIC + source.reach() * np.abs(factors)
    return factors.ravel(), bool(np.count_nonzero(np.abs(y - factors * x) <= 2 * reach) >= y.size / 2)


def _are_outputs(move: Move, channels: Channels, target: Weight) -> bool:
    """Whether the channels can be the target's outputs, which are what a batch norm scales."""
    if not (target.role and "out" in target.role.axes):
        return True
    outer, inner = np.divmod(spaced(channels.length, 64), channels.inner)
    first_channel = moved(outer * channels.each * channels.inner + inner, move.shape, move.transform)
    return not np.unravel_index(first_channel, target.shape)[target.role.axes.index("out")].any()
