"""What the integers of a quantized constant stand for, and turning assigned floats into them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Scaled
from tensorio.adapter.grid import Grid
from tensorio.adapter.quantizing import dequantized
from tensorio.codecs import Array
from tensorio.codecs.linear import Linear, limits, spread
from tensorio.formats.tflite.constants import ConstantSite
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import fields, flatbuffers
from tensorio.tensor import Tensor

BLOCKWISE, MULTI_AXIS = 2, 3
"""Their numbers in the union of details."""
_SCALE, _ZERO_POINT = np.dtype("<f4"), np.dtype("<i8")


class Scales(NamedTuple):
    """How a constant is quantized. Its parameters are read when `linear` is called."""

    linear: Callable[[], Linear]
    parameters: list[int]
    """The indexes of the tensors that hold them, if any do."""


def scheme_of(tensor: Tensor) -> Scales | None:
    site: ConstantSite = tensor.site
    with site.part.reading():
        table = site.table["quantization"]
        if table is None or codecs.kind_of(tensor.codec.dtype_name) != "int":
            return None
        if table["details_type"] in (BLOCKWISE, MULTI_AXIS):
            return _by_blocks(site, table, tensor.shape)
        return None if table["details_type"] else _by_axis(table, tensor.shape)


def channel_axis(table: flatbuffers.Record, shape: tuple[int, ...]) -> int:
    # TOCO gave a bias the axis of the weights that it belongs to.
    axis: int = 0 if len(shape) == 1 else table["quantized_dimension"]
    return axis


def scale_counts(table: flatbuffers.Record) -> tuple[int, int]:
    """How many scales there are, and how many zero points."""
    return len(table.raw("scale")) // _SCALE.itemsize, len(table.raw("zero_point")) // _ZERO_POINT.itemsize


def _by_axis(table: flatbuffers.Record, shape: tuple[int, ...]) -> Scales | None:
    (scales, zero_points), axis = scale_counts(table), channel_axis(table, shape)
    if not scales or (scales == 1 and not table["scale"][0]):  # TOCO left a scale of 0 on shapes and indexes
        return None
    if scales > 1 and not (0 <= axis < len(shape) and shape[axis] == scales):
        raise table.fault("scale", f"has {scales:,} items, which is not the size of axis {axis} in {list(shape)}")
    if zero_points not in (0, 1, scales):
        raise table.fault("zero_point", f"has {zero_points:,} items, but there are {scales:,} scales")

    def along_axis(member: str, dtype: codecs.DType) -> Array:
        values = np.frombuffer(fields.joined(table.raw(member)), dtype)
        if len(values) < 2:
            return np.asarray(values.sum())
        return values.reshape([-1 if other == axis else 1 for other in range(len(shape))])

    return Scales(lambda: Linear(along_axis("scale", _SCALE), along_axis("zero_point", _ZERO_POINT)), [])


def _by_blocks(site: ConstantSite, table: flatbuffers.Record, shape: tuple[int, ...]) -> Scales:
    details = table["details"]
    if details is None:
        raise table.fault("details", "is missing")
    block = _block(details, shape)
    grid = tuple(-(-size // step) for size, step in zip(shape, block, strict=True))
    # -1 means none. So does the default of 0, which ai-edge-quantizer 0.2 and 0.3 leave, and LiteRT does not read.
    members = ["scales", "zero_points"] if details["zero_points"] > 0 else ["scales"]
    holders = {}
    for member in members:
        holder = site.part.constant(site.subgraph, details[member])
        is_numeric = holder is not None and codecs.kind_of(holder.codec.dtype_name) in ("int", "float")
        if holder is None or not is_numeric or holder.size not in (1, math.prod(grid)):
            cause = f"is {details[member]:,}, which is no constant with a number for each of {list(grid)} blocks"
            raise details.fault(member, cause)
        holders[member] = holder

    def per_value(member: str) -> Array:
        if member not in holders:
            return np.zeros((), np.float32)
        values = holders[member].array().astype(np.float32)
        return values.reshape(()) if values.size == 1 else spread(values.reshape(grid), block, shape)

    return Scales(lambda: Linear(per_value("scales"), per_value("zero_points")), [details[name] for name in members])


def _block(details: flatbuffers.Record, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the values that share a scale."""
    block = list(details.get("block_shape") or [1] * len(shape))
    if "quantized_dimensions" in details.table.members:
        block = [1 if axis in details["quantized_dimensions"] else size for axis, size in enumerate(shape)]
    if block and not details.get("block_shape") and (details["block_size"] or "block_shape" in details.table.members):
        block[-1] = details["block_size"]
    if len(block) != len(shape) or min(block, default=1) < 1:
        raise details.fault("block_size", f"gives blocks of {block!s:.80} to the shape {list(shape)}")
    return tuple(block)


def scales(parsed: TFLite) -> dict[str, Scaled]:
    schemes = ((tensor, scheme_of(tensor)) for tensor in parsed.tensors)
    return {tensor.name: _scaled(parsed, tensor, scheme) for tensor, scheme in schemes if scheme}


def _scaled(parsed: TFLite, tensor: Tensor, scheme: Scales) -> Scaled:
    def scaled(codes: Array, rows: range) -> Array:
        linear = scheme.linear()
        if codes.shape != tensor.shape:
            linear = Linear(*(it[rows.start : rows.stop] if it.ndim and len(it) > 1 else it for it in linear))
        return linear.values(codes)

    if scheme.parameters:  # those of blocks are spread over the whole tensor at once
        values = Tensor.lazy(tensor.name, tensor.shape, _SCALE, lambda: scheme.linear().values(tensor.array()))
    else:
        values = dequantized(tensor, scaled)
    parameters = [parsed.names[tensor.site.part, tensor.site.subgraph, index] for index in scheme.parameters]
    holders = [parsed.named[name] for name in parameters]
    return Scaled(
        values, lambda: np.abs(scheme.linear().scale), parameters, grid=partial(_grid, tensor, scheme, holders)
    )


def _grid(tensor: Tensor, scheme: Scales, holders: list[Tensor]) -> Grid:
    """The scales are in the constant's table, or for blocks in the first of the `holders`."""
    linear, shape = scheme.linear(), tensor.shape
    scale = np.array(linear.scale, ndmin=len(shape))
    block = tuple(size // count for size, count in zip(shape, scale.shape, strict=True))
    if holders and holders[0].size > 1:
        block = _block(tensor.site.table["quantization"]["details"], shape)
        firsts = tuple(slice(None, None, step) for step in block)
        zero = linear.zero_point[firsts] if linear.zero_point.ndim else linear.zero_point
        scale, linear = scale[firsts].astype(holders[0].dtype), linear._replace(zero_point=zero)

    def tensors(codes: Array, new: Linear) -> list[Tensor]:
        encoded = stored(Tensor.of(tensor.name, codes.astype(np.int64)), tensor)
        if holders:
            return [encoded, Tensor.of(holders[0].name, new.scale.reshape(holders[0].shape))]
        if not np.array_equal(new.scale, scale):
            encoded.site = encoded.site._replace(scales=tuple(new.scale.ravel().tolist()))
        return [encoded]

    return Grid(linear._replace(scale=scale), block, limits(tensor.dtype), tensors)


def stored(tensor: Tensor, old: Tensor) -> Tensor:
    """An assigned value in the dtype of `old`. Floats for a quantized constant are quantized with its scales."""
    array, site = tensor.array(), old.site._replace(scaled=False)
    if codecs.kind_of(tensor.codec.dtype_name) == "float" and (scheme := scheme_of(old)):
        array, site = _quantized(array, old, scheme.linear()), site._replace(scaled=True)
    array = codecs.cast(array, old.dtype, old.name)
    # Which values of a sparse tensor are stored is decided when it is written.
    codec = codecs.storage(old.codec.dtype_name) if old.encoding == "sparse" else old.codec
    new = old.replaced(codec, codec.encode(array))
    new.site = site
    return new


def _quantized(values: Array, old: Tensor, linear: Linear) -> Array:
    codes = linear.codes(values, old.dtype, old.name)
    # Symmetric int8 weights leave out -128, on which the fast kernels overflow.
    if old.dtype == np.int8 and codes.min() == -128 and not linear.zero_point.any() and old.array().min() > -128:
        return linear.codes(values, old.dtype, old.name, least=-127)
    return codes
