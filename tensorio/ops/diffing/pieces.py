"""Targets that are a piece of a source, or several sources joined, as q, k and v often are."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing.candidates import Index, Marks
from tensorio.ops.diffing.ledger import NEAR, Ledger
from tensorio.ops.diffing.proof import agreement, remoteness
from tensorio.ops.diffing.recipes import Cut, Join, Move, Repeat, Take, along
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.transforms import Shape, transforms
from tensorio.ops.diffing.values import Values

_MOST_TRIED = 16
"""For one target: how many pieces are compared with it in full."""
_MOST_PIECES = 1024
"""A piece is at least this share of the whole."""


class _Edges:
    """The first and last value of every slice along one axis of some sources, all of one shape.

    No transform moves the first or the last value of a piece, so these two find it.
    """

    def __init__(self, ledger: Ledger, sources: list[Weight], axis: int) -> None:
        self.sources, self.axis, self.shape = sources, axis, sources[0].shape
        inner = math.prod(self.shape[axis + 1 :])
        firsts = np.arange(self.shape[axis]) * inner
        positions = np.array([firsts, firsts + (sources[0].size - 1 - firsts[-1])])
        marks = Marks.stacked(Marks.of(ledger.first.values(source).at(positions)) for source in sources)
        self._ends = [Marks(marks.values[:, end].ravel(), marks.reach[:, end].ravel()) for end in (0, 1)]
        self._orders = [np.argsort(end.values) for end in self._ends]
        self._keys = [end.values[order] for end, order in zip(self._ends, self._orders, strict=True)]
        self._longest_reach = float(marks.reach.max())

    def starts(self, ends: Marks, length: int, atol: float) -> Iterator[tuple[bool, Weight, int]]:
        """Where a piece with these ends could start, and whether both fit there. One will do for a near miss."""
        found = []
        for end in (0, 1):
            mark = ends.of_rows(end)
            radius = mark.reach + self._longest_reach + atol
            keys = self._keys[end]
            rows = self._orders[end][
                keys.searchsorted(mark.values - radius) : keys.searchsorted(mark.values + radius, "right")
            ]
            found.append(rows[self._ends[end].of_rows(rows).fit(mark, atol)] - end * (length - 1))
        rows, counts = np.unique(np.concatenate(found), return_counts=True)
        numbers, starts = np.divmod(rows, self.shape[self.axis])
        likely = (rows >= 0) & (starts + length <= self.shape[self.axis]) & ((counts == 2) | (starts % length == 0))
        for row in np.flatnonzero(likely)[np.argsort(-counts[likely], kind="stable")][:_MOST_TRIED]:
            yield bool(counts[row] == 2), self.sources[numbers[row]], int(starts[row])


class Pieces:
    """Searches among the sources that were unused when it was made."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_shape: dict[Shape, list[Weight]] = defaultdict(list)
        self._by_size: dict[int, list[Weight]] = defaultdict(list)
        for source in ledger.unused():
            if source.kind == "float" and source.size > 1:
                self._by_shape[source.shape].append(source)
                self._by_size[source.size].append(source)
        self._edges: dict[tuple[Shape, int], _Edges] = {}
        self._index = Index(ledger.first, (item for items in self._by_size.values() for item in items), ledger.atol)

    def split(self, target: Weight) -> bool:
        if target.size < 2 or self._ledger.namesake(target):
            return False
        # Which of PyTorch's gates a tensor must hold is for the search for gates to say.
        moves = self._pieces(self._ledger.second.values(target), first_axis=1 if target.gates else 0)
        return any(self._ledger.attempt(target, move) for move in moves)

    def repeat(self, target: Weight) -> bool:
        """For a constant of a graph: whether it is one row, or one source, over and over."""
        ledger = self._ledger
        if not ledger.second.has_graph or target.is_vector or target.role or ledger.namesake(target):
            return False
        once = ledger.second.values(target)
        for axis in range(len(target.shape)):
            if (once.array == along(axis, 0, 1)(once.array)).all():
                once = once.viewed(along(axis, 0, 1))
        if once.array.size == target.size:
            return False
        moves = [Move(Take(twins[0].name), change) for twins, change in ledger.index.candidates(once, once.array.size)]
        moves += self._pieces(once)
        return any(ledger.attempt(target, Move(Repeat(move, target.shape), Transform())) for move in moves)

    def _pieces(self, values: Values, first_axis: int = 0) -> list[Move]:
        """The pieces of sources that could give some values, the likeliest first."""
        ledger, wanted = self._ledger, values.array.shape
        ends = Marks.of(values.at(np.array([0, values.array.size - 1])))
        found = []
        for shape, axis, piece in self._cuts(wanted, first_axis):
            if (shape, axis) not in self._edges:
                self._edges[shape, axis] = _Edges(ledger, self._by_shape[shape], axis)
            length = piece[axis]
            for both, source, start in self._edges[shape, axis].starts(ends, length, ledger.atol):
                cut = Cut(Take(source.name), axis, start, start + length)
                found.append((not both, bool(start % length), cut, piece))
        found.sort(key=lambda item: item[:2])
        return [Move(cut, change) for *_, cut, piece in found[:_MOST_TRIED] for change in transforms(piece, wanted)]

    def left_over(self, target: Weight) -> list[Move]:
        """The pieces of a target's size that lie beside those which other targets took, such as a scaled q."""
        taken: dict[tuple[str, int], set[tuple[int, int]]] = defaultdict(set)
        for proofs in self._ledger.proofs.values():
            if isinstance(cut := proofs[0].recipe.of, Cut):
                taken[cut.sources[0], cut.axis].add((cut.start, cut.stop))
        moves = []
        for shape, axis, piece in self._cuts(target.shape, 0):
            for source in self._by_shape[shape]:
                ranges = taken.get((source.name, axis), set())
                for start in ({0} | {stop for _, stop in ranges}) - {start for start, _ in ranges} if ranges else ():
                    if start + piece[axis] <= shape[axis]:
                        cut = Cut(Take(source.name), axis, start, start + piece[axis])
                        moves += self._ledger.moves(cut, piece, target)
        return moves

    def _cuts(self, wanted: Shape, first_axis: int) -> Iterator[tuple[Shape, int, Shape]]:
        """Each shape of sources with an axis along which a piece has as many values as `wanted`, and that piece."""
        count = math.prod(wanted)
        for shape in self._by_shape:
            size = math.prod(shape)
            for axis in range(first_axis, len(shape)) if count < size <= count * _MOST_PIECES else ():
                length, rest = divmod(count * shape[axis], size)
                piece = (*shape[:axis], length, *shape[axis + 1 :])
                if not rest and (max(piece) == count or max(wanted) < count):  # a vector is cut from a vector or a row
                    yield shape, axis, piece

    def join(self, target: Weight) -> bool:
        if target.gates or not any(size < target.size for size in self._by_size):
            return False
        values = self._ledger.second.values(target)
        for axis, extent in enumerate(target.shape):
            each = target.size // extent
            lengths = [size // each for size in self._by_size if size % each == 0 and size < target.size]
            parts: list[Move] = []
            done = misses = 0
            while done < extent and len(parts) < _MOST_PIECES:
                pieces = [values.viewed(along(axis, done, done + n)) for n in sorted(lengths) if done + n <= extent]
                taken = {part.sources[0] for part in parts}
                found = self._copy(pieces, taken)
                if found is None and not misses:  # one part may be spoiled
                    found, misses = self._resembling(pieces, taken), 1
                if found is None:
                    break
                parts.append(found[0])
                done += found[1].array.shape[axis]
            if done == extent and self._ledger.attempt(target, Move(Join(tuple(parts), axis), Transform())):
                return True
        return False

    def _copy(self, pieces: list[Values], taken: set[str]) -> tuple[Move, Values] | None:
        ledger = self._ledger
        for piece in pieces:
            for twins, change in self._index.candidates(piece, piece.array.size):
                source = min(twins, key=lambda twin: (twin.name in taken, twin.name in ledger.used))
                move = Move(Take(source.name), change)
                if source.name not in taken and agreement(move.make(ledger.first.named), piece, ledger.atol):
                    return move, piece
        return None

    def _resembling(self, pieces: list[Values], taken: set[str]) -> tuple[Move, Values] | None:
        ledger = self._ledger
        if sum(len(self._by_size[piece.array.size]) for piece in pieces) > _MOST_PIECES:
            return None
        pairs = [
            (Move(Take(source.name), change), piece)
            for piece in pieces
            for source in self._by_size[piece.array.size]
            if source.name not in taken and source.name not in ledger.used
            for change in transforms(source.shape, piece.array.shape)[:2]
        ]
        near = (
            pair
            for pair in pairs[: 4 * _MOST_TRIED]
            if remoteness(pair[0].make(ledger.first.named), pair[1]) < NEAR / 10
        )
        return next(near, None)
