"""Sparse tensors: from their levels to a codec, and from new values to levels."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorio.codecs import Array, Codec, DType
from tensorio.codecs.sparse import CompressedLevel, Levels, Sparse, any_bit
from tensorio.schemas import fields, flatbuffers

_DENSE, _COMPRESSED = 0, 1
_INDEX_TYPES: dict[int, DType] = {1: np.dtype("<i4"), 2: np.dtype("<u2"), 3: np.dtype("u1")}
"""By their numbers in the union."""
_ARRAYS = ("array_segments", "array_indices")


def codec_of(tensor: flatbuffers.Record, values: Codec) -> tuple[int, Codec]:
    """How many values a sparse tensor stores, and its codec. Only the lengths of its indexes are read now."""
    count = 1
    for level, size in zip(tensor["sparsity"]["dim_metadata"], _levels(tensor).sizes, strict=True):
        if level["format"] == _DENSE:
            count *= size
            continue
        segments, indices = (len(raw) // dtype.itemsize for raw, dtype in _arrays(level))
        if segments != count + 1 or indices > count * size:
            cause = f"has {segments:,} items and {indices:,} indexes, for {count:,} runs of at most {size:,}"
            raise level.fault("array_segments", cause)
        count = indices
    return count, Sparse(values, count, lambda: _places(tensor))


def _levels(tensor: flatbuffers.Record) -> Levels:
    shape, sparsity = tensor["shape"], tensor["sparsity"]
    order, blocked, levels = sparsity["traversal_order"], sparsity["block_map"], sparsity["dim_metadata"]
    rank = len(shape)
    if len(set(blocked)) < len(blocked) or not set(blocked) <= set(range(rank)):
        raise sparsity.fault("block_map", f"does not name different axes of the shape {list(shape)}")
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        cause = f"does not give one level to each of {rank} axes and {len(blocked)} block axes"
        raise sparsity.fault("traversal_order", cause)
    blocks = dict.fromkeys(range(rank), 1)
    for dimension, level in zip(order, levels, strict=True):
        if level["format"] not in (_DENSE, _COMPRESSED):
            raise level.fault("format", f"is {level['format']}, which is neither dense nor compressed")
        if dimension >= rank:
            axis, size = blocked[dimension - rank], level["dense_size"]
            if size < 1 or shape[axis] % size:
                raise level.fault("dense_size", f"is {size:,}, which does not divide the size {shape[axis]:,}")
            blocks[axis] = size
    axes = [dimension if dimension < rank else blocked[dimension - rank] for dimension in order]
    steps = [blocks.get(dimension, 1) for dimension in order]
    sizes = [shape[axis] // blocks[axis] if at < rank else blocks[axis] for at, axis in zip(order, axes, strict=True)]
    for level, size in zip(levels, sizes, strict=True):
        if level["format"] == _DENSE and level["dense_size"] != size:
            raise level.fault("dense_size", f"is {level['dense_size']:,}, but the shape {list(shape)} needs {size:,}")
    return Levels(axes, sizes, steps)


def _arrays(level: flatbuffers.Record) -> list[tuple[fields.Data, DType]]:
    """The segments and the indices of a compressed level, unread."""
    arrays = []
    for name in _ARRAYS:
        dtype = _INDEX_TYPES.get(level[f"{name}_type"])
        if dtype is None or level[name] is None or "values" not in level[name]:
            raise level.fault(name, "is missing, but a compressed level needs it")
        arrays.append((level[name].raw("values"), dtype))
    return arrays


def _places(tensor: flatbuffers.Record) -> Array:
    compressed = [
        CompressedLevel(*(np.frombuffer(fields.joined(raw), dtype) for raw, dtype in _arrays(level)))
        if level["format"] == _COMPRESSED
        else None
        for level in tensor["sparsity"]["dim_metadata"]
    ]
    return _levels(tensor).places(tensor["shape"], compressed)


def kept_values(tensor: flatbuffers.Record, dense: Array) -> Array:
    """The values to store for `dense`. If its old places do not cover them, `tensor` gets new indexes."""
    places, is_set = _places(tensor), any_bit(dense)
    if np.count_nonzero(is_set[places]) < np.count_nonzero(is_set):
        tables, levels = tensor["sparsity"]["dim_metadata"], _levels(tensor)
        fitted = levels.fitted(dense, [table["format"] == _COMPRESSED for table in tables])
        for table, level in zip(tables, fitted, strict=True):
            if level is not None:
                table.update(index_members(level))
        places = levels.places(dense.shape, fitted)
    values: Array = dense.reshape(math.prod(dense.shape))[places]
    return values


def index_members(level: CompressedLevel, least: int = 0) -> dict[str, Any]:
    """The members of a compressed level, each in the narrowest type that holds it, and the number `least`."""
    members: dict[str, Any] = {}
    for name, array in zip(_ARRAYS, level, strict=True):
        fitting = (number for number, dtype in _INDEX_TYPES.items() if array.max(initial=least) <= np.iinfo(dtype).max)
        members |= {f"{name}_type": max(fitting), name: {"values": array.tolist()}}
    return members
