"""Finding the few tensors that some values could be. Nothing here proves a match; it only rules out the rest."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.ops.diffing.proof import as_text
from tensorio.ops.diffing.sides import SMALL, Side, Weight
from tensorio.ops.diffing.transforms import Shape, moved, transforms
from tensorio.ops.diffing.values import Values

HEAD = 32
"""How many of a tensor's first values are compared before it is read."""
_FEW = 4
"""If more tensors than this start alike, their extremes are compared too."""

Twins = deque[Weight]
"""Tensors that are alike in every way but their name."""


class Candidate(NamedTuple):
    twins: Twins
    transform: Transform


class Index:
    """Some tensors of a side by their values. None is read before values of its size are looked up."""

    def __init__(self, side: Side, weights: Iterable[Weight], atol: float) -> None:
        self._side, self._atol = side, atol
        self._by_size: dict[int, list[Weight]] = defaultdict(list)
        self._groups: dict[tuple[int, bool], list[_Group]] = {}
        for weight in weights:
            self._by_size[weight.size].append(weight)

    def has_size(self, size: int) -> bool:
        return size in self._by_size

    def candidates(self, values: Values, size: int, most: int | None = 128) -> list[Candidate]:
        """The tensors that could be made into `values`: the nearest first, and among those the least moved.

        Of small tensors that all fit on every value, only the nearest `most` are given.
        """
        key = size, bool(values.kind)
        if key not in self._groups:
            by_shape = defaultdict(list)
            for weight in self._by_size.get(size, ()):
                if bool(weight.kind) == bool(values.kind):
                    by_shape[weight.shape].append(weight)
            self._groups[key] = [_Group(self._side, weights) for weights in by_shape.values()]
        found = [item for group in self._groups[key] for item in group.near(values, self._atol, most)]
        found.sort(key=lambda item: (item[0], item[1].transform != Transform()))
        return [candidate for _, candidate in found]


class Marks(NamedTuple):
    """A few values of each of many tensors, and how far off each may be."""

    values: Array
    reach: Array

    @classmethod
    def of(cls, values: Values) -> Marks:
        numbers, reach = values.middles()
        if np.isfinite(numbers).all():
            return cls(numbers, reach)
        return cls(np.nan_to_num(numbers, posinf=0, neginf=0), np.nan_to_num(reach, posinf=0))

    @classmethod
    def stacked(cls, rows: Iterable[Marks]) -> Marks:
        values, reach = zip(*rows, strict=True)
        return cls(np.array(values), np.array(reach))

    def of_rows(self, rows: Array | slice | int) -> Marks:
        return Marks(self.values[rows], self.reach[rows])

    def fit(self, other: Marks, atol: float) -> Array:
        fit: Array = np.abs(self.values - other.values) <= self.reach + other.reach + atol
        return fit


class _Group:
    """Tensors of one shape, in the order of that one of their first values which tells most of them apart."""

    def __init__(self, side: Side, weights: list[Weight]) -> None:
        self._side, self._shape = side, weights[0].shape
        side.fetch_heads(weights, HEAD)
        alike: dict[Hashable, Twins] = defaultdict(deque)
        for weight in weights:
            alike[_identity(side, weight)].append(weight)
        self._twins = list(alike.values())
        self._plans: dict[Shape, tuple[list[Transform], Array]] = {}
        self._whole: Marks | None = None
        self._extremes: tuple[Array, Marks] | None = None
        if not (weights[0].kind and weights[0].size):
            return
        heads = Marks.stacked(Marks.of(side.head(twins[0], HEAD)) for twins in self._twins)
        self._column = int(np.count_nonzero(np.diff(np.sort(heads.values, 0), axis=0), axis=0).argmax())
        order = np.argsort(heads.values[:, self._column], kind="stable")
        self._twins, self._heads = [self._twins[row] for row in order], heads.of_rows(order)
        self._keys = self._heads.values[:, self._column].copy()
        self._longest_reach = float(heads.reach[:, self._column].max())

    def near(self, values: Values, atol: float, most: int | None) -> Iterator[tuple[float, Candidate]]:
        if not (values.kind and values.array.size):
            changes = transforms(self._shape, values.array.shape) if values.array.shape else [Transform()]
            yield from ((0.0, Candidate(twins, change)) for change in changes for twins in self._twins)
            return
        changes, positions = self._plan(values.array.shape)
        found = Marks.of(values.at(positions))
        keys, radii = found.values[:, self._column], found.reach[:, self._column] + (self._longest_reach + atol)
        starts, stops = self._keys.searchsorted(keys - radii), self._keys.searchsorted(keys + radii, "right")
        for number in np.flatnonzero(stops > starts).tolist():
            change, head = changes[number], found.of_rows(number)
            rows = np.arange(starts[number], stops[number])
            if len(rows) > 128 and self._extremes:  # two values of each are quicker to compare than a head
                rows = self._with_extremes(rows, values, change, atol)
            rows = rows[self._heads.of_rows(rows).fit(head, atol).all(axis=1)]
            if len(rows) > _FEW:
                rows = self._with_extremes(rows, values, change, atol)
            distances = np.abs(self._heads.values[rows] - head.values).sum(axis=1)
            if len(rows) > _FEW and values.array.size <= SMALL:
                rows, distances = self._with_all_values(rows, values.viewed(change.inverse(self._shape)), atol, most)
            yield from zip(distances.tolist(), (Candidate(self._twins[row], change) for row in rows), strict=True)

    def _with_all_values(self, rows: Array, values: Values, atol: float, most: int | None) -> tuple[Array, Array]:
        """The rows that fit throughout and their distances, the nearest first."""
        if self._whole is None:
            self._whole = Marks.stacked(Marks.of(self._side.values(twins[0]).viewed(np.ravel)) for twins in self._twins)
        found = Marks.of(values.viewed(np.ravel))
        rows = rows[self._whole.of_rows(rows).fit(found, atol).all(axis=1)]
        distances = np.abs(self._whole.values[rows] - values.numbers().ravel()).sum(axis=1)
        order = np.argsort(distances, kind="stable")[:most]
        return rows[order], distances[order]

    def _plan(self, shape: Shape) -> tuple[list[Transform], Array]:
        """Each transform to a shape, and where it puts the first values."""
        if shape not in self._plans:
            changes, head = transforms(self._shape, shape), np.arange(self._heads.values.shape[1])
            self._plans[shape] = changes, np.array([moved(head, self._shape, change) for change in changes])
        return self._plans[shape]

    def _with_extremes(self, rows: Array, values: Values, change: Transform, atol: float) -> Array:
        """Masks and norms start alike, but have their least and greatest values in different places."""
        if self._extremes is None:
            places, marks = [], []
            for twins in self._twins:
                whole = self._side.values(twins[0])
                numbers = whole.numbers()
                places.append(np.array([numbers.argmin(), numbers.argmax()]))
                marks.append(Marks.of(whole.at(places[-1])))
            self._extremes = np.array(places), Marks.stacked(marks)
        positions, extremes = self._extremes
        found = Marks.of(values.at(moved(positions[rows], self._shape, change)))
        left: Array = rows[extremes.of_rows(rows).fit(found, atol).all(axis=1)]
        return left


def _identity(side: Side, weight: Weight) -> Hashable:
    """Equal for small tensors that are stored alike. Large ones are not read for this."""
    if weight.size > SMALL:
        return weight
    values = side.values(weight)
    if values.storage is None:
        return weight
    array = values.array
    return array.dtype, values.storage, repr(as_text(array)) if array.dtype.hasobject else array.tobytes()
