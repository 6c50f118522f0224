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
from tensorio.ops.diffing.transforms import Shape, moved, transforms
from tensorio.ops.diffing.values import Values

HEAD = 32
"""How many of a tensor's first values are compared before it is read."""
_FEW = 4
"""If more tensors than this start alike, the values in which each stands out are compared too."""
_OUTLIERS = 8
_MOST_COMPARED = 256
"""Among more tensors than this that look alike in all those values, the search keeps to the nearest in one value."""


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

    def at(self, index: Array | int | tuple[Array | slice, int]) -> Marks:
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
            if len(rows) <= _MOST_COMPARED:
                rows = rows[self._heads.at(rows).fit(head, atol).all(axis=1)]
            if len(rows) > _FEW:
                rows = self._with_outliers(rows, values.viewed(change.inverse(self._shape)), atol)
                rows = rows[np.argsort(np.abs(self._keys[rows] - keys[number]), kind="stable")[:_MOST_COMPARED]]
                rows = rows[self._heads.at(rows).fit(head, atol).all(axis=1)]
            distances = np.abs(self._heads.values[rows] - head.values).sum(axis=1).tolist()
            yield from ((distance, self._weights[row], change) for distance, row in zip(distances, rows, strict=True))

    def _plan(self, shape: Shape) -> tuple[list[Transform], Array]:
        """Each transform to a shape, and where it puts the first values."""
        if shape not in self._plans:
            changes, head = transforms(self._shape, shape), np.arange(self._heads.values.shape[1])
            self._plans[shape] = changes, np.array([moved(head, self._shape, change) for change in changes])
        return self._plans[shape]

    def _with_outliers(self, rows: Array, values: Values, atol: float) -> Array:
        positions, marks = self._outliers
        # Few values are quicker to look up if their ranges are worked out once.
        whole = Marks.of(values.viewed(np.ravel)) if values.array.size <= 4 * len(rows) else None
        for column in range(positions.shape[1]):
            wanted = positions[:, column][rows]
            left = rows[
                marks.at((slice(None), column))
                .at(rows)
                .fit(whole.at(wanted) if whole else Marks.of(values.at(wanted)), atol)
            ]
            if len(left) in (0, 1, len(rows)):
                return left
            rows = left
        return rows

    @cached_property
    def _outliers(self) -> tuple[Array, Marks]:
        """Where each tensor lies farthest from a typical one, and its values there.

        Masks start alike, and so do norms and the experts that were trained from one layer.
        """
        typical = np.median([self._side.values(weight).numbers().ravel() for weight in self._weights[:3]], axis=0)
        places, marks = [], []
        for weight in self._weights:
            values = self._side.values(weight)
            closeness = -np.abs(values.numbers().ravel() - typical)
            farthest = np.argpartition(closeness, min(_OUTLIERS, weight.size) - 1)[:_OUTLIERS]
            places.append(farthest[np.argsort(closeness[farthest])])
            marks.append(Marks.of(values.at(places[-1])))
        return np.array(places), Marks.stacked(marks)


def _identity(values: Values) -> Hashable:
    array = values.array
    content = repr(as_text(array)).encode() if array.dtype.hasobject else array.tobytes()
    return array.dtype, values.storage, hashlib.sha256(content).digest()
