"""Solving for the batch norm that an exporter folded: which tensors it had, and which epsilon."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from operator import eq
from typing import NamedTuple

import numpy as np

from tensorio.codecs import Array
from tensorio.ops.diffing.ledger import Ledger
from tensorio.ops.diffing.recipes import FoldedBias, Norm
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.values import ARITHMETIC, Values

LARGEST_EPSILON = 0.1
_ANY_EPSILON = 2e-3
"""Above this an epsilon must be a round number. Otherwise a variance that is off by a constant would pass for one."""
_USUAL_EPSILONS = (1e-5, 1e-3)
_MOST_TRIED = 32


class Bounds(NamedTuple):
    """For each channel, the least and the greatest factor that the values allow."""

    low: Array
    high: Array

    @classmethod
    def of_ratio(cls, found: Array, reach: Array, source: Array) -> Bounds:
        """What each value of `source` may have been multiplied by to come within `reach` of `found`."""
        middle, radius = found / source, reach / np.abs(source)
        low, high = middle - radius, middle + radius
        if not source.all():  # zero stays zero under any factor
            free = (source == 0) & (np.abs(found) <= reach)
            low = np.where(source == 0, np.where(free, -np.inf, np.inf), low)
            high = np.where(source == 0, np.where(free, np.inf, -np.inf), high)
        return cls(low, high)

    def widened(self, share: float) -> Bounds:
        return Bounds(
            self.low * np.where(self.low > 0, 1 - share, 1 + share),
            self.high * np.where(self.high > 0, 1 + share, 1 - share),
        )

    def within(self, other: Bounds) -> Bounds:
        return Bounds(np.fmax(self.low, other.low), np.fmin(self.high, other.high))

    def hold(self, factors: Array) -> bool:
        return bool(((self.low <= factors) & (factors <= self.high)).all())


class Solution(NamedTuple):
    """A batch norm's tensors, and the range of epsilons with which they fit."""

    gain: Weight | None
    variance: Weight
    least: float
    most: float

    def norms(self) -> Iterator[Norm]:
        """The recipe with each epsilon that is worth a proof, the likeliest first."""
        usual = [epsilon for epsilon in _USUAL_EPSILONS if self.least <= epsilon <= self.most]
        rounded = [
            epsilon
            for epsilon in round_numbers(self.least, self.most)
            if epsilon <= _ANY_EPSILON or epsilon == float(f"{epsilon:.0e}")
        ]
        for epsilon in dict.fromkeys([*usual, *rounded[:4]]):
            yield self.norm(epsilon)

    def norm(self, epsilon: float) -> Norm:
        return Norm(self.gain.name if self.gain else None, self.variance.name, epsilon, (self.least, self.most))


def round_numbers(low: float, high: float, near: float | None = None) -> list[float]:
    """Numbers of a range, those with the fewest digits first. Of each length, the nearest to `near` or the middle."""
    near = (low + high) / 2 if near is None else near
    numbers = [10.0 ** round(math.log10(near))] if near > 0 else []
    numbers += [0.0, *(float(f"{near:.{digits}e}") for digits in range(9))]
    return [number for number in dict.fromkeys(numbers) if low <= number <= high]


class Norms:
    """The vectors of the first side. Where names show which form a batch norm, only those are tried together."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_size: dict[int, list[Weight]] = defaultdict(list)
        self._named: dict[int, list[Weight]] = defaultdict(list)
        self._vectors: dict[Weight, Array] = {}
        self._tables: dict[int, Array] = {}
        self._variances: dict[int, Array] = {}
        for source in ledger.sources:
            if source.kind == "float" and source.size and source.is_vector:
                self._by_size[source.size].append(source)
                if source.statistic == "var" and any(kin.statistic == "mean" for kin in ledger.first.kin(source)):
                    self._named[source.size].append(source)

    def of_size(self, size: int) -> list[Weight]:
        """The vectors of a size, the unused first."""
        return sorted(self._by_size.get(size, ()), key=lambda source: source.name in self._ledger.used)

    def table(self, size: int) -> Array:
        """The values of the vectors of a size, a row for each."""
        if size not in self._tables:
            self._tables[size] = np.array([self.vector(source) for source in self._by_size[size]])
        return self._tables[size]

    def within(self, bounds: Bounds) -> list[Weight]:
        """The vectors whose every value lies within bounds."""
        size = len(bounds.low)
        if size not in self._by_size:
            return []
        table = self.table(size)
        rows = np.flatnonzero((bounds.low[0] <= table[:, 0]) & (table[:, 0] <= bounds.high[0]))
        return [self._by_size[size][row] for row in rows if bounds.hold(table[row])]

    @cached_property
    def coarsest(self) -> float:
        """The relative error that any two of the vectors could bring into a factor."""
        return self._share([source for sources in self._by_size.values() for source in sources])

    @property
    def is_named(self) -> bool:
        """Whether names show which vectors form batch norms."""
        return bool(self._named)

    def has_size(self, size: int) -> bool:
        return size in self._by_size

    def vector(self, source: Weight | None, absent: float = 0.0) -> Array:
        if source is None:
            return np.array([absent])
        if source not in self._vectors:
            self._vectors[source] = self._ledger.first.values(source).numbers().astype(np.float64).ravel()
        return self._vectors[source]

    def _parameters(self, variance: Weight) -> list[Weight]:
        """The gain and the shift of a named batch norm, in the order that frameworks' names for them suggest."""
        kin = [
            other for other in self._ledger.first.kin(variance) if other.size == variance.size and other.kind == "float"
        ]
        found = [other for other in kin if not other.statistic]
        return sorted(found, key=lambda other: other.name.endswith(("bias", "beta")))

    # The scale

    def solve(self, bounds: Bounds, layer: str) -> Iterator[Solution]:
        """The batch norms whose scale can lie within the bounds. Those named most like `layer` come first."""
        size = len(bounds.low)
        pairs = self._named_pairs(size, layer) if self._named else self._any_pairs(bounds)
        return islice(filter(None, (self.fitted(gain, variance, bounds) for gain, variance in pairs)), _MOST_TRIED)

    def _named_pairs(self, size: int, layer: str = "") -> Iterator[tuple[Weight | None, Weight]]:
        def rank(variance: Weight) -> tuple[bool, int]:
            return variance.name in self._ledger.used, -sum(takewhile(bool, map(eq, variance.name, layer)))

        for variance in sorted(self._named.get(size, ()), key=rank):
            parameters = self._parameters(variance)
            # Of two, the names say which is the gain. A lone one may be either.
            gains = parameters[:1] if parameters and parameters[-1].name.endswith(("bias", "beta")) else parameters
            yield from ((gain, variance) for gain in gains)
            if len(parameters) < 2:
                yield None, variance

    def _any_pairs(self, bounds: Bounds) -> list[tuple[Weight | None, Weight]]:
        """The difference between two channels' variances does not depend on the epsilon, so it can be looked up."""
        size = len(bounds.low)
        if size < 2 or size not in self._by_size:
            return []
        vectors, table = self._by_size[size], self.table(size)
        if size not in self._variances:
            # A vector of ones would pass for a variance, and so turn any small factor into a batch norm.
            self._variances[size] = np.flatnonzero((table.min(axis=1) >= 0) & (np.ptp(table, axis=1) > 0))
        tightest = np.argsort((bounds.high - bounds.low) / np.abs(bounds.high + bounds.low))[:8]
        few = Bounds(bounds.low[tightest], bounds.high[tightest]).widened(self.coarsest)
        gains = np.vstack([table[:, tightest], np.ones(len(tightest))])
        rows = self._variances[size]
        keys = table[rows, tightest[0]] - table[rows, tightest[1]]
        order = np.argsort(keys)
        least, most = _sums(gains, few)
        starts = keys[order].searchsorted(least[:, 0] - most[:, 1])
        stops = keys[order].searchsorted(most[:, 0] - least[:, 1], "right")
        pairs: list[tuple[Weight | None, Weight]] = []
        for number in np.flatnonzero((stops > starts) & np.isfinite(least).all(axis=1)):
            near = rows[order[starts[number] : stops[number]]]
            low, high = _epsilons(gains[number], table[near][:, tightest], few)
            gain = vectors[number] if number < len(vectors) else None
            pairs += [(gain, vectors[row]) for row in near[low <= high] if row != number]
        used = self._ledger.used
        return sorted(pairs, key=lambda pair: (pair[1].name in used, pair[0] is None or pair[0].name in used))

    def fitted(self, gain: Weight | None, variance: Weight, bounds: Bounds) -> Solution | None:
        wide = bounds.widened(self._share([gain, variance]))
        least, most = _epsilons(self.vector(gain, 1.0), self.vector(variance), wide)
        return Solution(gain, variance, float(least), float(most)) if least <= most else None

    def nearest(self, scale: Array) -> Solution | None:
        """For a scale that no batch norm gives: the unused one that comes nearest, if names show any."""
        pairs = [pair for pair in self._named_pairs(len(scale)) if pair[1].name not in self._ledger.used]
        solutions = [Solution(gain, variance, 1e-5, 1e-5) for gain, variance in pairs]
        return min(solutions, key=lambda item: np.median(np.abs(self.scale(item, 1e-5) - scale)), default=None)

    def scale(self, solution: Solution, epsilon: float) -> Array:
        scale: Array = self.vector(solution.gain, 1.0) / np.sqrt(self.vector(solution.variance) + epsilon)
        return scale

    def _share(self, sources: Sequence[Weight | None]) -> float:
        return ARITHMETIC + 2 * self._ledger.first.share([source for source in sources if source])

    # The bias

    def terms(self, solution: Solution, weight: Weight | None) -> list[list[Weight | None]]:
        """What could be the layer's bias, the mean and the shift. `weight` is the layer's, if there is a layer."""
        size, first = solution.variance.size, self._ledger.first
        if not self._named:
            others = [source for source in self.of_size(size) if source not in solution[:2]]
            free = [source for source in others if source.name not in self._ledger.used or first.fill(source) == 0]
            return [[None, *free] if weight else [None], [*free], [*free, None]]
        norm = [solution.variance, *first.kin(solution.variance)]
        near = first.kin(weight) if weight and weight.family in first.families else self.of_size(size) if weight else []
        biases = [other for other in near if other.shape == (size,) and other not in norm and not other.statistic]
        shifts = [other for other in self._parameters(solution.variance) if other is not solution.gain]
        return [
            [*biases, None],
            [other for other in norm if other.statistic == "mean" and other.size == size],
            [*shifts] or [None],
        ]

    def biases(
        self, solution: Solution, bounds: Bounds, weight: Weight | None, targets: Sequence[tuple[Weight, Values]]
    ) -> Iterator[tuple[Weight, FoldedBias]]:
        """The recipes that could give one of some targets as the bias of a solution, each with its target."""
        biases, means, shifts = self.terms(solution, weight)
        if not (means and targets):
            return
        size = solution.variance.size
        share = 2 * self._share([*solution[:2], *means, *shifts])
        ends = self.scale(solution, solution.least), self.scale(solution, solution.most)
        known = Bounds(np.fmin(*ends), np.fmax(*ends)).widened(share)
        few = np.argsort(known.high - known.low)[:4]

        def table(sources: list[Weight | None]) -> Array:
            return np.array([np.broadcast_to(self.vector(source), size)[few] for source in sources])

        scale, radius = (known.high + known.low)[few] / 2, (known.high - known.low)[few] / 2
        mean_table, shift_table = table(means)[:, None], table(shifts)
        for bias in biases:
            centred = table([bias]) - mean_table
            expected = centred * scale + shift_table
            slack = np.abs(centred) * radius + share * (
                np.abs(mean_table * scale) + np.abs(shift_table) + np.abs(expected)
            )
            for target, values in targets:
                found, reach = values.numbers().ravel(), values.reach().ravel() + self._ledger.atol
                fits = (np.abs(expected - found[few]) <= slack + reach[few]).all(axis=-1)
                for row, column in np.argwhere(fits)[:_MOST_TRIED]:
                    mean, shift = means[row], shifts[column]
                    if mean is None or len({bias, mean, shift} - {None}) < 1 + bool(bias) + bool(shift):
                        continue
                    # A bias that is stored more exactly than its weight tells more of the epsilon.
                    b, m, s = self.vector(bias), self.vector(mean), self.vector(shift)
                    terms = (np.abs(b) + np.abs(m)) * np.abs(ends[0]) + np.abs(s)
                    both = bounds.within(Bounds.of_ratio(found - s, reach + terms * share / 2, b - m))
                    tighter = self.fitted(solution.gain, solution.variance, both)
                    for norm in tighter.norms() if tighter else ():
                        yield (
                            target,
                            FoldedBias(bias.name if bias else None, mean.name, shift.name if shift else None, norm),
                        )


def _sums(gain: Array, bounds: Bounds) -> tuple[Array, Array]:
    """For each channel, the range of `variance + epsilon` for which `gain / sqrt(that)` is within the bounds."""
    low = np.maximum(np.where(gain < 0, -bounds.high, bounds.low), 0)
    high = np.where(gain < 0, -bounds.low, bounds.high)
    least, most = np.where(high > 0, (gain / high) ** 2, np.inf), (gain / low) ** 2
    # A gain of zero gives zero, whatever the rest.
    is_zero, allows_zero = gain == 0, (bounds.low <= 0) & (bounds.high >= 0)
    return np.where(is_zero, np.where(allows_zero, 0, np.inf), least), np.where(is_zero, np.inf, most)


def _epsilons(gain: Array, variance: Array, bounds: Bounds) -> tuple[Array, Array]:
    """The range of epsilons that suit every channel."""
    least, most = _sums(gain, bounds)
    return np.maximum((least - variance).max(axis=-1), 0), np.minimum((most - variance).min(axis=-1), LARGEST_EPSILON)
