"""Targets that are a piece of a source, or several sources joined, as q, k and v often are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing.index import Index, Marks
from tensorio.ops.diffing.pair import NEAR, Pair
from tensorio.ops.diffing.proof import agreement, remoteness
from tensorio.ops.diffing.recipes import Cut, Join, Move, Take, along, moves
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.transforms import Shape
from tensorio.ops.diffing.values import Values

_MOST_TRIED = 64
"""For one target: how many pieces are compared with it in full."""
_MOST_PIECES = 1024
"""How many sources may be joined."""
_FEW_VALUES, _ROOM = 16, 64
"""A piece of fewer values, n, is sought among 64n places. Among more, some would fit it by chance."""


class _Edges:
    """The first and last value of every slice along one axis of some sources, all of one shape.

    No transform moves the first or the last value of a piece, so these two find it.
    """

    def __init__(self, pair: Pair, sources: list[Weight], axis: int) -> None:
        self._sources, self._extent, self._atol = sources, sources[0].shape[axis], pair.atol
        firsts = np.arange(self._extent) * math.prod(sources[0].shape[axis + 1 :])
        positions = np.array([firsts, firsts + (sources[0].size - 1 - firsts[-1])])
        marks = Marks.stacked(Marks.of(pair.first.values(source).at(positions)) for source in sources)
        self._ends = [Marks(marks.values[:, end].ravel(), marks.reach[:, end].ravel()) for end in (0, 1)]
        self._orders = [np.argsort(end.values) for end in self._ends]
        self._keys = [end.values[order] for end, order in zip(self._ends, self._orders, strict=True)]
        self._longest_reach = float(marks.reach.max())

    def starts(self, ends: Marks, length: int) -> Iterator[tuple[bool, Weight, int]]:
        """Where a piece with these ends could start, and whether both fit there. One will do for a near miss."""
        found = []
        for end in (0, 1):
            mark, keys = ends.at(end), self._keys[end]
            radius = mark.reach + self._longest_reach + self._atol
            low, high = keys.searchsorted(mark.values - radius), keys.searchsorted(mark.values + radius, "right")
            rows = self._orders[end][low:high]
            found.append(rows[self._ends[end].at(rows).fit(mark, self._atol)] - end * (length - 1))
        rows, counts = np.unique(np.concatenate(found), return_counts=True)
        numbers, starts = np.divmod(rows, self._extent)
        is_aligned = starts % length == 0
        likely = np.flatnonzero((rows >= 0) & (starts + length <= self._extent) & ((counts == 2) | is_aligned))
        for row in likely[np.lexsort((~is_aligned[likely], -counts[likely]))][:_MOST_TRIED]:
            yield bool(counts[row] == 2), self._sources[numbers[row]], int(starts[row])


class Pieces:
    """Searches among the `spare` sources, which no target is a copy of."""

    def __init__(self, pair: Pair, spare: Iterable[Weight]) -> None:
        self._pair = pair
        sources = [source for source in spare if source.kind == "float" and source.size > 1]
        self._by_shape: dict[Shape, list[Weight]] = defaultdict(list)
        self._by_size: dict[int, list[Weight]] = defaultdict(list)
        for source in sources:
            self._by_shape[source.shape].append(source)
            self._by_size[source.size].append(source)
        self._edges: dict[tuple[Shape, int], _Edges] = {}
        self._index = Index(pair.first, sources, pair.atol)

    def split(self, values: Values, first_axis: int = 0) -> list[Move]:
        """The pieces of sources that could give some values, the likeliest first."""
        wanted, found = values.array.shape, []
        for shape, axis, piece in self._cuts(wanted, first_axis):
            if (shape, axis) not in self._edges:
                self._edges[shape, axis] = _Edges(self._pair, self._by_shape[shape], axis)
            length, ends = piece[axis], Marks.of(values.at(np.array([0, values.array.size - 1])))
            for both, source, start in self._edges[shape, axis].starts(ends, length):
                found.append(
                    (not both, bool(start % length), Cut(Take(source.name), axis, start, start + length), piece)
                )
        found.sort(key=lambda item: item[:2])
        return [move for *_, cut, piece in found[:_MOST_TRIED] for move in moves(cut, piece, wanted)]

    def equal_parts(self, wanted: Shape) -> Iterator[Move]:
        """The halves or thirds of each source, such as its q, which may have been scaled and so cannot be looked up."""
        for shape, axis, piece in self._cuts(wanted, 0):
            length = piece[axis]
            for source in self._by_shape[shape][:_MOST_TRIED] if shape[axis] <= 3 * length else ():
                for start in range(0, shape[axis] - length + 1, length):
                    yield from moves(Cut(Take(source.name), axis, start, start + length), piece, wanted)

    def _cuts(self, wanted: Shape, first_axis: int) -> Iterator[tuple[Shape, int, Shape]]:
        """Each shape of sources with an axis along which a piece has as many values as `wanted`, and that piece."""
        count = math.prod(wanted)
        most = count**2 * _ROOM if count < _FEW_VALUES else math.inf
        for shape in self._by_shape:
            size = math.prod(shape)
            for axis in range(first_axis, len(shape)) if count < size <= most else ():
                length, rest = divmod(count * shape[axis], size)
                piece = (*shape[:axis], length, *shape[axis + 1 :])
                # A vector is cut from a vector or a row.
                if not rest and (max(piece) == count or max(wanted, default=1) < count):
                    yield shape, axis, piece

    def join(self, values: Values) -> Iterator[Move]:
        """Sources that could lie side by side in some values, along each axis."""
        shape, size = values.array.shape, values.array.size
        for axis, extent in enumerate(shape):
            each = size // extent
            lengths = sorted(part // each for part in self._by_size if part % each == 0 and part < size)
            parts: list[Move] = []
            done = misses = 0
            while lengths and done < extent and len(parts) < _MOST_PIECES:
                pieces = [values.viewed(along(axis, done, done + n)) for n in lengths if done + n <= extent]
                found = self._copy(pieces)
                if found is None and not misses:  # one part may be spoiled
                    found, misses = self._resembling(pieces), 1
                if found is None:
                    break
                parts.append(found[0])
                done += found[1].array.shape[axis]
            # One source over and over is no join: zeros would be made of any shorter zeros.
            if done == extent and len({part.sources for part in parts}) > 1:
                yield Move(Join(tuple(parts), axis), shape, Transform())

    def _copy(self, pieces: list[Values]) -> tuple[Move, Values] | None:
        pair = self._pair
        for piece in pieces:
            for move in self._index.copies(piece, piece.array.size):
                if agreement(move.make(pair.first.named), piece, pair.atol):
                    return move, piece
        return None

    def _resembling(self, pieces: list[Values]) -> tuple[Move, Values] | None:
        pairs = (
            (move, piece)
            for piece in pieces
            for source in self._by_size[piece.array.size]
            if len(self._by_size[source.size]) <= _MOST_TRIED
            for move in moves(Take(source.name), source.shape, piece.array.shape)[:2]
        )
        read = self._pair.first.named
        near = (pair for pair in islice(pairs, _MOST_TRIED) if remoteness(pair[0].make(read), pair[1]) < NEAR / 10)
        return next(near, None)
