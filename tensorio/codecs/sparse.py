"""Tensors of which only the values that are not zero are stored: by their places, or by levels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.schemas import fields


class Sparse(Codec):
    """The bytes are `count` values under another codec. `indices` gives their flat places, or their coordinates."""

    name = "sparse"

    def __init__(self, values: Codec, count: int, indices: Callable[[], Array]) -> None:
        self.dtype_name = values.dtype_name
        self._values = values
        self._count = count
        self._indices = indices

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        values, size = self._values.decode(raw, (self._count,)), math.prod(shape)
        dense = np.full(size, b"", object) if self.dtype.hasobject else np.zeros(size, self.dtype)
        if self._count:
            dense[_places(self._indices().astype(np.int64), shape)] = values
        return dense.reshape(shape)


def _places(indices: Array, shape: tuple[int, ...]) -> Array:
    if ((indices < 0) | (indices >= (shape if indices.ndim == 2 else math.prod(shape)))).any():
        raise fields.Malformed(f"has a sparse index outside the shape {list(shape)}")
    if indices.ndim == 2:
        indices = indices @ np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)
    if (np.diff(indices) <= 0).any() and len(np.unique(indices)) < len(indices):
        raise fields.Malformed("has a sparse index twice")
    return indices


def split(dense: Array, coordinates: bool) -> tuple[Array, Array]:
    """The values that have any bit set, and their int64 places or `coordinates`."""
    flat = dense.reshape(-1)
    kept = flat.astype(bool) if dense.dtype.hasobject else any_bit(flat)
    indices = np.argwhere(kept.reshape(dense.shape)) if coordinates else np.flatnonzero(kept)
    return flat[kept], indices.astype(np.int64)


class CompressedLevel(NamedTuple):
    """From the position p, this level leads to each k from `segments[p]` up to `segments[p + 1]`, at `indices[k]`."""

    segments: Array
    indices: Array


class Levels(NamedTuple):
    """How the values of a tensor are visited, as in the TACO compiler: a tree of dense or compressed levels."""

    axes: Sequence[int]
    """For each level, the tensor's axis that it runs along."""
    sizes: Sequence[int]
    """How many coordinates it has."""
    steps: Sequence[int]
    """How far along its axis one coordinate leads: the size of a block for a level between blocks, else 1."""

    def _strides(self, shape: tuple[int, ...]) -> list[int]:
        return [step * math.prod(shape[axis + 1 :]) for axis, step in zip(self.axes, self.steps, strict=True)]

    def places(self, shape: tuple[int, ...], compressed: Sequence[CompressedLevel | None]) -> Array:
        """Where in the flat tensor each stored value belongs. A dense level has None in `compressed`."""
        places = np.zeros(1, np.int64)
        for size, stride, level in zip(self.sizes, self._strides(shape), compressed, strict=True):
            if level is None:
                places = (places[:, None] + np.arange(size) * stride).reshape(-1)
                continue
            segments, indices = level.segments.astype(np.int64), level.indices.astype(np.int64)
            counts = np.diff(segments)
            if len(segments) != len(places) + 1 or segments[0] or segments[-1] != len(indices) or (counts < 0).any():
                raise fields.Malformed(f"has sparse segments that do not divide its {len(indices):,} indexes")
            if len(indices) and not 0 <= indices.min() <= indices.max() < size:
                raise fields.Malformed(f"has a sparse index outside the shape {list(shape)}")
            places = np.repeat(places, counts) + indices * stride
        return places

    def fitted(self, dense: Array, is_compressed: Sequence[bool]) -> list[CompressedLevel | None]:
        """The levels that lead to every value of `dense` that has any bit set, and to as few others as they can."""
        strides = self._strides(dense.shape)
        kept = np.lib.stride_tricks.as_strided(any_bit(dense), self.sizes, strides)[None]
        levels: list[CompressedLevel | None] = []
        for depth, size in enumerate(self.sizes):
            below = self.sizes[depth + 1 :]
            if is_compressed[depth]:
                used: Array = np.asarray(kept.reshape(len(kept), size, math.prod(below)).any(axis=2))
                levels.append(CompressedLevel(np.append(0, used.sum(axis=1).cumsum()), used.nonzero()[1]))
                kept = kept[used]
            else:
                levels.append(None)
                kept = kept.reshape(len(kept) * size, *below)
        return levels


def any_bit(array: Array) -> Array:
    """For each value in C order, whether any of its bits is set. So -0.0 counts."""
    bits: Array = np.frombuffer(bytes_of(array), np.uint8).reshape(array.size, array.itemsize)
    return np.asarray(bits.any(axis=1))
