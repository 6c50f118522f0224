"""Finding the few tensors that a renamed one could be. Nothing here proves a match; it only rules out the rest."""

from __future__ import annotations

import zlib
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from tensorio.codecs import Array
from tensorio.ops.diffing.proof import Values, as_text, transforms
from tensorio.tensor import PART, Tensor

MOST_CANDIDATES = 32
"""How many look-alikes are tried for one renamed tensor. This is what keeps the work near-linear."""

Queue = deque[Tensor]
"""Tensors that are alike in every way but their name, in file order."""


class Index:
    """Tensors by their values."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._copies: dict[Hashable, dict[Hashable, Queue]] = defaultdict(lambda: defaultdict(deque))
        self._by_size: dict[int, list[Queue]] = defaultdict(list)
        self._sorted: dict[int, _Sorted] = {}
        self._shapes: dict[int, dict[tuple[int, ...], None]] = defaultdict(dict)
        for tensor in tensors:
            values = Values(tensor)
            self._shapes[tensor.size][tensor.shape] = None
            by_storage = self._copies[_digest(values.array, values.kind)]
            queue = by_storage[tensor.shape, tensor.codec.dtype_name, values.precision]
            if not queue:
                self._by_size[tensor.size].append(queue)
            queue.append(tensor)

    def copies(self, values: Values, atol: float) -> Iterator[Queue]:
        """The tensors that seem to have exactly these values in this order, those of the same shape first."""
        return iter(
            sorted(self._equal(values.array, values.kind), key=lambda queue: queue[0].shape != values.tensor.shape)
        )

    def lookalikes(self, values: Values, atol: float) -> Iterator[Queue]:
        """The tensors whose landmarks are within reach of those of `values`, nearest first."""
        size = values.tensor.size
        if size not in self._sorted:
            self._sorted[size] = _Sorted(list(filter(None, self._by_size[size])))
        nearest = list(islice(filter(None, self._sorted[size].near(values, atol)), MOST_CANDIDATES + 1))
        if len(nearest) > MOST_CANDIDATES:  # as among masks, which landmarks hardly tell apart
            for change in (change for shape in self._shapes[size] for change in transforms(values.array.shape, shape)):
                yield from self._equal(change(values.array), values.kind)
        yield from nearest

    def _equal(self, array: Array, kind: str) -> Iterator[Queue]:
        return filter(None, self._copies.get(_digest(array, kind), {}).values())


class _Sorted:
    """Tensors of one size, in the order of the landmark that tells most of them apart."""

    def __init__(self, queues: list[Queue]) -> None:
        table = np.array([_landmarks(Values(queue[0])) for queue in queues]).reshape(-1, 7)
        self._column = max(range(6), key=lambda column: len(set(table[:, column].tolist())))
        order = np.argsort(table[:, self._column], kind="stable")
        self._queues = [queues[index] for index in order]
        self._marks, self._reach = table[order, :-1], table[order, -1]
        self._keys = self._marks[:, self._column].copy()

    @cached_property
    def _longest_reach(self) -> float:
        return float(self._reach.max(initial=0))

    def near(self, values: Values, atol: float) -> Iterator[Queue]:
        *marks, reach = _landmarks(values)
        key, radius = marks[self._column], reach + atol + self._longest_reach
        start, stop = self._keys.searchsorted(key - radius), self._keys.searchsorted(key + radius, "right")
        distances = np.abs(self._marks[start:stop] - marks).max(axis=1)
        (close,) = np.nonzero(distances <= self._reach[start:stop] + (reach + atol))
        return (self._queues[start + index] for index in close[distances[close].argsort(kind="stable")])


def _digest(array: Array, kind: str) -> Hashable:
    """Equal for equal values in the same order, whatever their shape and dtype."""
    if not kind:
        return array.size, hash(repr(as_text(array))) if array.dtype.kind in "OSU" else array.dtype.kind
    checksum = 0
    for part in _parts(array):
        checksum = zlib.crc32(part.astype(np.float32, order="C").data, checksum)
    return array.size, checksum


def _landmarks(values: Values) -> list[float]:
    """Six figures that no reshape or permutation of axes changes, then how far rounding may have moved any of them.

    The first and last value stay in place under every permutation, and so does the set of mirrored pairs.
    """
    if not (values.kind and values.array.size):
        return [0.0] * 7
    low, high, total, mirrored = np.inf, -np.inf, 0.0, 0.0
    for part, opposite in zip(_parts(values.array), _parts(values.array, -1), strict=True):
        front, back = _finite(part), _finite(opposite)
        low, high = min(low, float(front.min())), max(high, float(front.max()))
        total += float(front.sum())
        mirrored += float(np.maximum(front, back, out=back).sum())
    size, largest = values.array.size, max(-low, high)
    relative, tiny, step, block, _ = values.precision
    ends = _finite(values.array.flat[[0, -1]].real).tolist()
    reach = (relative + 1e-12) * largest + tiny + step / 2 * (largest if block else 1)
    return [*ends, low, high, total / size, mirrored / size, reach]


def _parts(array: Array, direction: int = 1) -> Iterator[Array]:
    flat = array.reshape(-1).real[::direction]
    return (flat[start : start + PART] for start in range(0, flat.size, PART))


def _finite(values: Array) -> Array:
    """As float64, with NaN as 0 and the rest clipped so that sums stay finite."""
    wide = values.astype(np.float64)
    return wide if abs(wide).max() < 1e200 else np.nan_to_num(wide, posinf=0, neginf=0).clip(-1e200, 1e200)
