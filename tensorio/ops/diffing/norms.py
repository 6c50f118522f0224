"""The batch norm that an exporter folded: which tensors it had, and which epsilon."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tensorio.codecs import Array
from tensorio.ops.diffing.pair import NEAR, Pair
from tensorio.ops.diffing.recipes import FoldedBias, Norm, reshaped
from tensorio.ops.diffing.sides import Weight

_USUAL_EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6, 1e-8, 0.0, 1e-2)
_LARGEST_EPSILON = 0.1
_ANY_EPSILON = 2e-3
"""Above this an epsilon must be a round number. Otherwise a variance that is off by a constant would pass for one."""
_SAMPLE = 16
"""How many channels are compared to rank candidates."""
_MOST_TRIED = 8
_MOST_UNNAMED = 128
"""Among how many vectors of one size a batch norm is sought if no names show one."""


def nearest(table: Array, wanted: Array) -> list[int]:
    """The rows of a table that are typically near some values: the nearest, and those that are about as near."""
    wanted = wanted[..., : table.shape[1]]
    gaps = np.abs(table - wanted) / np.fmax(np.abs(wanted), np.abs(table))
    distances = np.median(np.where(table == wanted, 0, np.nan_to_num(gaps, nan=1)), axis=1)
    rows = np.flatnonzero(distances <= min(3 * distances.min(initial=1) + 1e-3, NEAR))
    return [int(row) for row in rows[np.argsort(distances[rows], kind="stable")][:_MOST_TRIED]]


class Norms:
    """The vectors of the first side. Where names show which form a batch norm, only those are tried together."""

    def __init__(self, pair: Pair, spare: Sequence[Weight]) -> None:
        self._pair, self._first = pair, pair.first
        self._spare: dict[int, list[Weight]] = defaultdict(list)
        self._variances: dict[int, list[Weight]] = defaultdict(list)
        self._tables: dict[int, Array] = {}
        self._named: dict[tuple[int, float], tuple[list[Norm], Array]] = {}
        self._distinct: dict[int, list[int]] = {}
        for source in spare:
            if source.kind == "float" and source.size and source.is_vector:
                self._spare[source.size].append(source)
        for source in pair.sources:
            if source.statistic == "var" and source.kind == "float" and source.size and source.is_vector:
                self._variances[source.size].append(source)

    def has_size(self, size: int) -> bool:
        return size in self._spare or size in self._variances

    def vectors_near(self, wanted: Array) -> list[Weight]:
        """The spare vectors that could be some values, other than those of batch norms."""
        size = len(wanted)
        near = [self._spare[size][row] for row in nearest(self._table(size), wanted)] if size in self._spare else []
        return [it for it in near if not any(other.statistic for other in (it, *self._first.siblings(it)))]

    def _table(self, size: int) -> Array:
        if size not in self._tables:
            self._tables[size] = np.array([self._first.values(it).vector()[:_SAMPLE] for it in self._spare[size]])
        return self._tables[size]

    # Which tensors

    def near(self, scale: Array, biases: Sequence[Weight], families: frozenset[str]) -> list[Norm]:
        """The norms that could multiply by about `scale`. One of the targets `biases` may be what the norm adds."""
        if not self._variances:
            return list(self._unnamed(scale, biases))
        # Where variances are small, the epsilon decides the scale.
        return next(filter(None, (self._named_near(scale, families, it) for it in _USUAL_EPSILONS[:2])), [])

    def _named_near(self, scale: Array, families: frozenset[str], epsilon: float) -> list[Norm]:
        norms, table = self.named(len(scale), epsilon)
        rows = [row for row, norm in enumerate(norms) if self._first.weights[norm.variance].family in families]
        if own := [norms[rows[row]] for row in nearest(table[rows], scale)]:
            return own
        # Untrained norms are all alike, and one stands for the others.
        rows = self._distinct_rows(len(scale))
        return [norms[rows[row]] for row in nearest(table[rows], scale)]

    def _distinct_rows(self, size: int) -> list[int]:
        if size not in self._distinct:
            rows: dict[tuple[Weight, ...], int] = {}
            for row, norm in enumerate(self.named(size)[0]):
                names = FoldedBias(None, norm).sources
                rows.setdefault(tuple(self._pair.index.equals(self._first.weights[name])[0] for name in names), row)
            self._distinct[size] = list(rows.values())
        return self._distinct[size]

    def named(self, size: int, epsilon: float = _USUAL_EPSILONS[0]) -> tuple[list[Norm], Array]:
        """The norms of a size that names show, and the first values of their scales."""
        if (size, epsilon) not in self._named:
            variances = self._variances.get(size, ())
            norms = [replace(norm, epsilon=epsilon) for it in variances for norm in self._with_variance(it)]
            table = np.array([norm.make(self._first.named).array[:_SAMPLE] for norm in norms])
            self._named[size, epsilon] = norms, table.reshape(len(norms), min(size, _SAMPLE))
        return self._named[size, epsilon]

    def _with_variance(self, variance: Weight) -> Iterator[Norm]:
        parts = [it for it in self._first.siblings(variance) if it.size == variance.size and it.kind == "float"]
        others: list[str | None] = [part.name for part in parts if not (part.statistic or part.is_bias)]
        shifts = [part.name for part in parts if part.is_bias]
        for mean in (part.name for part in parts if part.statistic == "mean"):
            if shifts or len(others) < 2:
                yield Norm(others[0] if others else None, shifts[0] if shifts else None, mean, variance.name)
            else:  # the names do not tell the gain from the shift
                yield Norm(others[0], others[1], mean, variance.name)
                yield Norm(others[1], others[0], mean, variance.name)

    def _unnamed(self, scale: Array, biases: Sequence[Weight]) -> Iterator[Norm]:
        size = len(scale)
        vectors = self._spare.get(size, [])
        if not 2 <= len(vectors) <= _MOST_UNNAMED or size < 2:
            return
        table, scale = self._table(size), scale[:_SAMPLE]
        gains, names = np.vstack([table, np.ones(len(scale))]), [*(vector.name for vector in vectors), None]
        # A vector of ones would pass for a variance, and so turn any small factor into a batch norm.
        variances = np.flatnonzero((table.min(axis=1) >= 0) & (np.ptp(table, axis=1) > 0))
        products = gains[:, None] / np.sqrt(table[variances] + _USUAL_EPSILONS[0])
        for row in nearest(products.reshape(-1, len(scale)), scale)[:2]:
            gain, variance = row // len(variances), variances[row % len(variances)]
            for target in biases[:_MOST_TRIED]:
                mean, shift = _mean_and_shift(table, scale, self._pair.second.values(target).vector())
                yield Norm(names[gain], names[shift], vectors[mean].name, vectors[variance].name)

    def layer_biases(self, weight: Weight | None, norm: Norm) -> list[str | None]:
        """What could be the bias of the layer before a norm. `weight` is that layer's, if there is a layer."""
        size = self._first.weights[norm.variance].size
        if weight is None:
            return [None]
        is_named = weight.family in self._first.families and self._variances
        near = self._first.siblings(weight) if is_named else self._spare.get(size, [])[:_MOST_UNNAMED]
        taken = FoldedBias(None, norm).sources
        biases = [it.name for it in near if it.shape == (size,) and it.kind == "float" and it.name not in taken]
        return [*biases, None]

    # Which epsilon

    def with_epsilons(self, norm: Norm, scale: Array, weight: Weight | None, biases: Sequence[Weight]) -> list[Norm]:
        """A norm with each epsilon that is worth a proof. A bias tells best, as it is small and seldom rounded."""
        usual, solved = self._candidates(norm, scale, np.ones(len(scale)))
        for target in biases:
            if fitting := self.biases_giving(norm, scale, weight, target):
                closest = min(usual, key=lambda it: np.abs(it.make(self._first.named).array - scale).sum())
                norms = [bias.norm for bias in fitting]
                # Large variances hide the epsilon. The least and the greatest show what is at stake.
                ends = [pick(norms, key=lambda it: it.epsilon) for pick in (min, max)]
                likely = [it for it in norms if it.epsilon in _USUAL_EPSILONS[:2]]
                return list(dict.fromkeys([*likely, *ends, *([closest] if closest not in norms else [])]))
        return usual + solved

    def biases_giving(self, norm: Norm, scale: Array, weight: Weight | None, target: Weight) -> list[FoldedBias]:
        """The recipes by which a norm that multiplies by about `scale` gives a target as its bias."""

        def fitting(bias: str | None, norms: list[Norm]) -> list[FoldedBias]:
            recipes = (FoldedBias(bias, it) for it in norms)
            return [it for it in recipes if self._pair.gap(target, reshaped(it, (target.size,), target.shape))]

        found, mean, shift = self._pair.second.values(target), self._vector(norm.mean), self._vector(norm.shift)
        added = found.vector() - shift
        doubt = (found.reach().ravel() + np.abs(shift) * 2.0**-23) / np.abs(added)
        for bias in self.layer_biases(weight, norm):
            centred = self._vector(bias) - mean
            if np.median(np.abs(added - centred * scale) - NEAR * np.abs(added) - found.reach().ravel()) <= 0:
                usual, solved = self._candidates(norm, added / centred, doubt)
                if recipes := fitting(bias, usual) or fitting(bias, solved)[:1]:
                    return recipes
        return []

    def _candidates(self, norm: Norm, scale: Array, doubt: Array) -> tuple[list[Norm], list[Norm]]:
        """A norm with the usual epsilons, and with roundings of the one that gives `scale`, known to a `doubt`."""
        sums = (self._vector(norm.gain, 1.0) / scale) ** 2
        weights = np.nan_to_num((sums * doubt) ** -2, posinf=0)
        epsilon = float(
            np.nansum(np.where(weights > 0, (sums - self._vector(norm.variance)) * weights, 0)) / weights.sum()
        )
        roundings = dict.fromkeys(
            float(f"{epsilon:.{digits}e}") for digits in range(5 if epsilon < _ANY_EPSILON else 1)
        )
        solved = [it for it in roundings if 0 < it <= _LARGEST_EPSILON and it not in _USUAL_EPSILONS]
        return [replace(norm, epsilon=it) for it in _USUAL_EPSILONS], [replace(norm, epsilon=it) for it in solved]

    def _vector(self, name: str | None, absent: float = 0.0) -> Array:
        return np.array([absent]) if name is None else self._first.named(name).vector()


def _mean_and_shift(table: Array, scale: Array, found: Array) -> tuple[int, int]:
    """The rows of a table for which `(bias - mean) * scale + shift` is nearest to `found`. One past them is none."""
    few = slice(4)
    options = np.vstack([table[:, few], np.zeros_like(scale[few])])
    partial = options - table[:, None, few] * scale[few] - found[few]
    # The layer's own bias is mostly absent, and among many vectors it would take too long to find.
    biases = options if len(table) <= _MOST_UNNAMED // 2 else options[-1:]
    errors = np.min([np.abs(partial + bias * scale[few]).sum(axis=-1) for bias in biases], axis=0)
    mean, shift = np.unravel_index(np.nan_to_num(errors, nan=np.inf).argmin(), errors.shape)
    return int(mean), int(shift)
