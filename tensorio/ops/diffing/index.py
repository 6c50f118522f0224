"""Finding the few tensors that some values could be a copy of. Nothing here proves a match; it rules out the rest."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.ops.diffing.proof import as_text
from tensorio.ops.diffing.recipes import Move, Take
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.transforms import Shape, moved, spaced, transforms
from tensorio.ops.diffing.values import Values

HEAD = 32
"""How many of a tensor's first values are compared before it is read."""
_FEW, _SAMPLE = 4, 4096
"""If more tensors than this start alike, a sample of so many of their values is compared too."""


class Marks(NamedTuple):
    """A few values of a tensor, or a row of them for each of many tensors, and how far off each may be."""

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

    def at(self, index: Array | int | tuple[Array, Array]) -> Marks:
        return Marks(self.values[index], self.reach[index])

    def fit(self, other: Marks, atol: float) -> Array:
        fit: Array = np.abs(self.values - other.values) <= self.reach + other.reach + atol
        return fit


class Index:
    """Some tensors of a side by their values. None is read before values of its size are looked up."""

    def __init__(self, side: Side, weights: Iterable[Weight], atol: float) -> None:
        self._side, self._atol = side, atol
        self._weights: dict[int, dict[tuple[Shape, bool], list[Weight]]] = defaultdict(lambda: defaultdict(list))
        self._groups: dict[tuple[Shape, bool], _Group] = {}
        for weight in weights:
            self._weights[weight.size][weight.shape, bool(weight.kind)].append(weight)

    def has_size(self, size: int) -> bool:
        return size in self._weights

    def copies(self, values: Values, size: int) -> Iterator[Move]:
        """The ways to rearrange a tensor that could give `values`, the nearest first. Of equal ones, the first."""
        keys = [key for key in self._weights.get(size, ()) if key[1] == bool(values.kind)]
        found = [item for key in keys for item in self._group(size, key).near(values, self._atol)]
        found.sort(key=lambda item: (item[0], item[2] != Transform()))
        return (Move(Take(weight.name), weight.shape, change) for _, weight, change in found)

    def equals(self, weight: Weight) -> list[Weight]:
        """The tensors that are stored just as one is, itself included. Equal tensors get the same list."""
        key = weight.shape, bool(weight.kind)
        return self._group(weight.size, key).equals[weight] if len(self._weights[weight.size][key]) > 1 else [weight]

    def _group(self, size: int, key: tuple[Shape, bool]) -> _Group:
        if key not in self._groups:
            self._groups[key] = _Group(self._side, self._weights[size][key])
        return self._groups[key]


class _Group:
    """Tensors of one shape, in the order of that one of their first values which tells most of them apart."""

    def __init__(self, side: Side, weights: list[Weight]) -> None:
        self._side, self._shape = side, weights[0].shape
        self._plans: dict[Shape, tuple[list[Transform], Array]] = {}
        side.fetch_heads(weights, HEAD)
        is_numeric = bool(weights[0].kind and weights[0].size)
        heads = {weight: side.head(weight, HEAD) for weight in weights if is_numeric}
        alike: dict[Hashable, list[Weight]] = defaultdict(list)
        for weight in weights:
            alike[heads[weight].array.tobytes() if is_numeric else None].append(weight)
        classes: dict[Hashable, list[Weight]] = defaultdict(list)
        for members in alike.values():
            for weight in members:
                classes[_identity(side.values(weight)) if len(members) > 1 else weight].append(weight)
        self.equals = {weight: members for members in classes.values() for weight in members}
        self._weights = [members[0] for members in classes.values()]
        if is_numeric:
            marks = Marks.stacked(Marks.of(heads[weight]) for weight in self._weights)
            self._column = int(np.count_nonzero(np.diff(np.sort(marks.values, 0), axis=0), axis=0).argmax())
            order = np.argsort(marks.values[:, self._column], kind="stable")
            self._weights, self._heads = [self._weights[row] for row in order], marks.at(order)
            self._keys = self._heads.values[:, self._column].copy()
            self._longest_reach = float(marks.reach[:, self._column].max())

    def near(self, values: Values, atol: float) -> Iterator[tuple[float, Weight, Transform]]:
        if not (values.kind and values.array.size):
            changes = transforms(self._shape, values.array.shape) if values.array.shape else [Transform()]
            yield from ((0.0, weight, change) for change in changes for weight in self._weights)
            return
        changes, positions = self._plan(values.array.shape)
        found = Marks.of(values.at(positions))
        keys, radii = found.values[:, self._column], found.reach[:, self._column] + (self._longest_reach + atol)
        starts, stops = self._keys.searchsorted(keys - radii), self._keys.searchsorted(keys + radii, "right")
        for number in np.flatnonzero(stops > starts).tolist():
            change, head = changes[number], found.at(number)
            rows = np.arange(starts[number], stops[number])
            if len(rows) <= _SAMPLE // HEAD:
                rows = rows[self._heads.at(rows).fit(head, atol).all(axis=1)]
            if len(rows) > _FEW:
                rows = self._crowd.fitting(rows, values.viewed(change.inverse(self._shape)), atol)
            distances = np.abs(self._heads.values[rows] - head.values).sum(axis=1).tolist()
            yield from ((distance, self._weights[row], change) for distance, row in zip(distances, rows, strict=True))

    def _plan(self, shape: Shape) -> tuple[list[Transform], Array]:
        """Each transform to a shape, and where it puts the first values."""
        if shape not in self._plans:
            changes, head = transforms(self._shape, shape), np.arange(self._heads.values.shape[1])
            self._plans[shape] = changes, np.array([moved(head, self._shape, change) for change in changes])
        return self._plans[shape]

    @cached_property
    def _crowd(self) -> _Crowd:
        return _Crowd(self._side, self._weights)


class _Crowd:
    """Tensors that start alike, as masks and norms do, and the experts that were trained from one layer."""

    def __init__(self, side: Side, weights: list[Weight]) -> None:
        size = weights[0].size
        self._positions = spaced(size, min(size, _SAMPLE))
        if size > _SAMPLE:  # each may stand out in just a few places
            typical = np.median([side.values(weight).vector() for weight in weights[:3]], axis=0)
            outliers = [np.abs(side.values(weight).vector() - typical).argmax() for weight in weights]
            self._positions = np.union1d(self._positions, outliers)
        marks = Marks.stacked(Marks.of(side.values(weight).at(self._positions)) for weight in weights)
        self._marks = Marks(marks.values.T.copy(), marks.reach.T.copy())
        self._typical = np.median(self._marks.values, axis=1)
        self._shared = (marks.values - marks.reach).max(axis=0), (marks.values + marks.reach).min(axis=0)

    def fitting(self, rows: Array, values: Values, atol: float) -> Array:
        """Rule out rows where they do not all fit, starting with the places where a typical tensor fits least."""
        found = Marks.of(values.at(self._positions))
        reach = found.reach + atol
        telling = np.flatnonzero((found.values + reach < self._shared[0]) | (found.values - reach > self._shared[1]))
        telling = telling[np.argsort((reach - np.abs(found.values - self._typical))[telling])]
        start = 0
        while len(rows) > 1 and start < len(telling):
            places = telling[start : 2 * start + 1, None]
            rows, start = rows[self._marks.at((places, rows)).fit(found.at(places), atol).all(axis=0)], 2 * start + 1
        return rows


def _identity(values: Values) -> Hashable:
    array = values.array
    content = repr(as_text(array)).encode() if array.dtype.hasobject else array.tobytes()
    return array.dtype, values.storage, hashlib.sha256(content).digest()
