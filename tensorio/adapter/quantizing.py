"""What a request to quantize means for a model's weights, and their codes and scales. No calibration data is used."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter.casting import kept
from tensorio.adapter.computed import by_rows
from tensorio.adapter.graph import Graph, Use, is_mask, moving
from tensorio.adapter.names import matches
from tensorio.adapter.options import Quantize, QuantizeOptions
from tensorio.codecs import Array, DType
from tensorio.codecs.linear import spread
from tensorio.errors import CastError, Error
from tensorio.host import threads
from tensorio.schemas import fields
from tensorio.tensor import Role, Storage, Tensor

BLOCK = 32
"""How many values of an int4 weight share a scale."""
_CODES = {"int8": (-127, 127), "int4": (-8, 7)}
"""Kernels for symmetric int8 overflow on -128."""
_LEAST_VALUES = 1024
_LEAST_PER_SCALE = 16
"""With fewer values in a channel, as in a depthwise 3x3 kernel, its scale takes back much of what is saved."""
_SLAB = 1 << 18
"""About how many values are handled at a time."""
_SINGLE = np.dtype(np.float32)


class Quantized(NamedTuple):
    """`codes * scales`, with a scale for each index along `axis` or, if there is one, for each `block` along it."""

    codes: Tensor
    scales: Tensor
    axis: int
    block: int = 0


def requested(
    names: Collection[str],
    quantize: Quantize,
    types: Collection[str],
    eligible: Collection[str] | None = None,
    paths: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, str]:
    """The type, or "none", that is asked for each tensor that is `eligible`. The last pattern that matches wins."""
    spellings = {type.lower(): type for type in (*types, "none")}
    rules = quantize if isinstance(quantize, Mapping) else {"*": quantize} if quantize else {}
    wanted: dict[str, str] = {}
    for pattern, given in rules.items():
        if (type := spellings.get(str(given).lower())) is None:
            raise Error(f"{given!r} is not a quantization of this format; choose from {', '.join(spellings.values())}")
        matched = list(names) if pattern == "*" else matches(names, pattern, paths)
        if names and not matched:
            raise Error(f"the pattern {pattern!r} matches no tensor, so it would quantize nothing")
        if eligible is not None:
            matched = [name for name in matched if name in eligible]
            if not matched and type != "none":
                which = "tensor" if pattern == "*" else f"tensor that {pattern!r} matches"
                raise Error(
                    f"no {which} can be quantized to {type}. That takes a matrix or kernel of floats; "
                    "biases, norms, small tensors and those that the runtime needs exactly stay as they are"
                )
        wanted |= dict.fromkeys(matched, type)
    return wanted


def planned(
    graph: Graph,
    tensors: Sequence[Tensor],
    options: QuantizeOptions,
    types: Collection[str],
    computes_in: Callable[[Tensor], str | None],
) -> dict[str, Quantized]:
    """The weights that `quantize` changes. `computes_in` gives the dtype that one must decode to, if it can be had."""
    if not options.quantize:
        return {}
    if options.dequantize:
        raise Error("`dequantize=True` and `quantize=` are two conversions in this format; do one after the other")
    roles, named = graph.roles(), {tensor.name: tensor for tensor in tensors}
    dtypes = {
        name: dtype
        for name, tensor in graph.tensors.items()
        if _is_weight(graph, tensor, roles.get(name)) and (dtype := computes_in(tensor))
    }
    wanted = requested(named, options.quantize, types, dtypes, graph.module_paths())
    spared = kept(tensors, options)
    chosen = [name for name in named if wanted.get(name, "none") != "none" and name not in spared]

    def quantized(name: str) -> Quantized:
        return _quantized(named[name], wanted[name], roles.get(name), np.dtype(dtypes[name]))

    return dict(zip(chosen, threads.spread(quantized, chosen), strict=True))


def _is_weight(graph: Graph, tensor: Tensor, role: Role | None) -> bool:
    """Whether a tensor is a large matrix, kernel or embedding that can bear rounding."""
    name, shape = tensor.name, tensor.shape
    if len(shape) < 2 or tensor.size < _LEAST_VALUES or codecs.kind_of(tensor.codec.dtype_name) != "float":
        return False
    if name in graph.inputs or name in graph.outputs or tensor.size < _LEAST_PER_SCALE * shape[_axes(role, shape)[0]]:
        return False

    def passes(use: Use) -> bool:
        return moving(use) and graph.parameter(use) is None

    parameters = {found.name for use in graph.consumers(name, passes) if (found := graph.parameter(use))}
    is_matrix = bool(parameters) and parameters <= {"weight", "table", "recurrent"}
    return is_matrix and not graph.needs_exact(name) and not is_mask(tensor)


def _axes(role: Role | None, shape: tuple[int, ...]) -> tuple[int, int]:
    """The axis of a layer's results, and the one that it sums over. Without a role, each row is a result."""
    names = role.axes[-len(shape) :] if role else ()
    places = {name: place for place, name in enumerate(names, len(shape) - len(names))}  # after any batch axes
    return places.get("out", places.get("gates", 0)), places.get("in", len(shape) - 1)


def _quantized(tensor: Tensor, type: str, role: Role | None, dtype: DType) -> Quantized:
    out, summed = _axes(role, tensor.shape)
    if type == "int4" and tensor.shape[summed] >= BLOCK:
        return _in_blocks(tensor, summed, dtype)
    # With blocks that short, as in a depthwise kernel, int4 and its scales would take more than int8 does.
    return _by_channel(tensor, out, dtype)


def _by_channel(tensor: Tensor, axis: int, dtype: DType) -> Quantized:
    others = tuple(other for other in range(len(tensor.shape)) if other != axis)
    slabs = _slabs(tensor, 1)
    peaks = (np.abs(_floats(tensor, rows)).max(others, keepdims=True) for rows in slabs)
    largest = np.concatenate(list(peaks)) if axis == 0 else reduce(np.maximum, peaks)
    scales = _scales(tensor, largest / _CODES["int8"][1], dtype)

    def codes(rows: range) -> Array:
        return np.rint(_floats(tensor, rows) / (scales[rows.start : rows.stop] if axis == 0 else scales))

    return Quantized(_codes(tensor, "int8", slabs, codes), Tensor.of(f"{tensor.name}_scale", scales.ravel()), axis)


def _in_blocks(tensor: Tensor, axis: int, dtype: DType) -> Quantized:
    """The scales are too many to hold, so they are computed twice: for the codes, and when they are written."""
    block = tuple(BLOCK if other == axis else 1 for other in range(len(tensor.shape)))
    slabs = _slabs(tensor, max(block[0], 2))  # two codes share a byte
    low, high = _CODES["int4"]

    def grid(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))

    def scales(values: Array) -> Array:
        needed = np.maximum(values / high, values / low)
        needed = np.pad(needed, [(0, -size % step) for size, step in zip(values.shape, block, strict=True)])
        blocks = needed.reshape(*values.shape[:axis], -1, BLOCK, *values.shape[axis + 1 :])
        return _scales(tensor, blocks.max(axis + 1), dtype)

    def codes(rows: range) -> Array:
        values = _floats(tensor, rows)
        return np.rint(values / spread(scales(values), block, values.shape))

    def scale_bytes(rows: range) -> memoryview:
        return codecs.bytes_of(scales(_floats(tensor, rows)))

    sizes = (math.prod(grid((len(rows), *tensor.shape[1:]))) * dtype.itemsize for rows in slabs)
    parts = [fields.Deferred(size, partial(scale_bytes, rows)) for size, rows in zip(sizes, slabs, strict=True)]
    stored = Tensor(f"{tensor.name}_scale", grid(tensor.shape), codecs.plain(dtype), Storage(fields.Rope(parts)))
    return Quantized(_codes(tensor, "int4", slabs, codes), stored, axis, BLOCK)


def _scales(tensor: Tensor, least: Array, dtype: DType) -> Array:
    """Scales with which every value has a code. They are above 0, as runtimes demand even for a channel of zeros."""
    if not np.isfinite(least).all():
        cause = f"holds NaN or infinity, which no integer stands for. To leave it, pass `keep={[tensor.name]!r}`"
        raise CastError(f"tensor {tensor.name!r} {cause}")
    least = np.maximum(least, np.finfo(_SINGLE).smallest_normal)
    scales = least.astype(dtype)
    return np.where(scales < least, np.nextafter(scales, dtype.type(np.inf)), scales)


def _codes(tensor: Tensor, type: str, slabs: list[range], codes: Callable[[range], Array]) -> Tensor:
    codec, width = codecs.storage(type), tensor.size // tensor.shape[0]

    def encoded(rows: range) -> bytes | memoryview:
        return codec.encode(codes(rows).astype(np.int8))

    parts = [fields.Deferred(codec.size(len(rows) * width), partial(encoded, rows)) for rows in slabs]
    return tensor.replaced(codec, fields.Rope(parts))


def _slabs(tensor: Tensor, multiple: int) -> list[range]:
    """Runs of indexes along the first axis, each a `multiple` long but for the last."""
    count = tensor.shape[0]
    step = max(_SLAB * count // tensor.size // multiple, 1) * multiple if tensor.codec.unit else count
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def dequantized(codes: Tensor, values: Callable[[Array, range], Array]) -> Tensor:
    """The float32 tensor that `codes` stands for. `values` is given those at some indexes of the first axis."""
    name, shape = codes.name, codes.shape
    if len(shape) < 2 or codes.size <= _SLAB or not codes.codec.unit or codes.dtype.itemsize > 1:
        return Tensor.lazy(name, shape, _SINGLE, lambda: values(codes.array(), range(shape[0] if shape else 0)))

    def compute(first: int, out: Array) -> None:
        rows = range(first, first + len(out))
        out[...] = values(rows_of(codes, rows), rows).reshape(out.shape)

    return by_rows(name, shape, codes.size // shape[0], compute)


def rows_of(tensor: Tensor, rows: range) -> Array:
    """Some indexes of the first axis. If the encoding allows, only their bytes are read."""
    width, unit = math.prod(tensor.shape[1:]), tensor.codec.unit
    start, count = rows.start * width, len(rows) * width
    skipped = start % unit[0] if unit else start
    values = tensor.part(start - skipped, skipped + count) if unit else tensor.array().reshape(-1)
    return values[skipped : skipped + count].reshape(len(rows), *tensor.shape[1:])


def _floats(tensor: Tensor, rows: range) -> Array:
    return codecs.cast(rows_of(tensor, rows), _SINGLE, tensor.name)
