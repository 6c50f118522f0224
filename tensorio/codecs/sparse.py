"""Tensors of which only the values that are not zero are stored."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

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
    kept: Any
    if dense.dtype.hasobject:
        kept = flat.astype(bool)
    else:
        kept = np.frombuffer(bytes_of(flat), np.uint8).reshape(flat.size, flat.itemsize).any(axis=1)
    indices = np.argwhere(kept.reshape(dense.shape)) if coordinates else np.flatnonzero(kept)
    return flat[kept], indices.astype(np.int64)
