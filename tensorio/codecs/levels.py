"""Sparse tensors as the TACO compiler stores them: a tree of levels, each dense or compressed, with optional blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorio.codecs.base import Array, bytes_of
from tensorio.schemas import fields


class Compressed(NamedTuple):
    """From the position p, this level leads to each k from `segments[p]` up to `segments[p + 1]`, at `indices[k]`."""

    segments: Array
    indices: Array


class Levels(NamedTuple):
    """How the values of a tensor are visited."""

    axes: Sequence[int]
    """For each level, the tensor's axis that it runs along."""
    sizes: Sequence[int]
    """How many coordinates it has."""
    steps: Sequence[int]
    """How far along its axis one coordinate leads: the size of a block for a level between blocks, else 1."""

    def _strides(self, shape: tuple[int, ...]) -> list[int]:
        return [step * math.prod(shape[axis + 1 :]) for axis, step in zip(self.axes, self.steps, strict=True)]

    def places(self, shape: tuple[int, ...], compressed: Sequence[Compressed | None]) -> Array:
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

    def fitted(self, dense: Array, is_compressed: Sequence[bool]) -> list[Compressed | None]:
        """The levels that lead to every value of `dense` that has any bit set, and to as few others as they can."""
        strides = self._strides(dense.shape)
        kept = np.lib.stride_tricks.as_strided(any_bit(dense), self.sizes, strides)[None]
        levels: list[Compressed | None] = []
        for depth, size in enumerate(self.sizes):
            below = self.sizes[depth + 1 :]
            if is_compressed[depth]:
                used: Array = np.asarray(kept.reshape(len(kept), size, math.prod(below)).any(axis=2))
                levels.append(Compressed(np.append(0, used.sum(axis=1).cumsum()), used.nonzero()[1]))
                kept = kept[used]
            else:
                levels.append(None)
                kept = kept.reshape(len(kept) * size, *below)
        return levels


def any_bit(array: Array) -> Array:
    """For each value in C order, whether any of its bits is set. So -0.0 counts."""
    bits: Array = np.frombuffer(bytes_of(array), np.uint8).reshape(array.size, array.itemsize)
    return np.asarray(bits.any(axis=1))
