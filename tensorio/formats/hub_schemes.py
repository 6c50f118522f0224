"""The ways in which libraries store a quantized weight among the named tensors of a checkpoint.

Each scheme is a row of `SCHEMES` and a function that checks one layer and says how its codes become values.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.codecs.grouped import Grouped, steps_of, unpacked
from tensorio.errors import Error
from tensorio.tensor import Tensor

_FLOATS = ("float32", "float16", "bfloat16", "float64")
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where in a word each of eight neighbouring outputs lies."""


class Undecodable(Exception):
    """Why a layer's values cannot be known."""


class CodedLayer:
    """The tensors around one tensor of codes. It notes which of them a scheme has asked for."""

    def __init__(self, codes: Tensor, stem: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
        self.codes = codes
        self.stem = stem
        """What the names of the layer's tensors start with."""
        self.settings = settings
        """The `quantization_config` of the model's `config.json`."""
        self.parameters: list[str] = []
        self._tensors = tensors

    def find(self, *suffixes: str) -> Tensor | None:
        for suffix in suffixes:
            if (tensor := self._tensors.get(self.stem + suffix)) is not None:
                self.parameters.append(tensor.name)
                return tensor
        return None

    def get(self, suffix: str, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Tensor:
        tensor = self.find(suffix)
        if tensor is None:
            raise Undecodable(f"there is no {self.stem + suffix!r}")
        return _checked(tensor, dtypes, shape)


class PackedWeight(NamedTuple):
    """A weight as a run of matrices, which hold its values in C order."""

    shape: tuple[int, ...]
    matrix: tuple[int, int]
    """The rows and columns of each."""
    load: Callable[[int], Grouped]
    """Reads what one matrix needs in memory, given its number."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Undecodable(reason)


def _checked(tensor: Tensor, dtypes: tuple[str, ...], shape: tuple[int, ...] | None = None) -> Tensor:
    dtype = tensor.codec.dtype_name
    _require(dtype in dtypes, f"{tensor.name!r} is {dtype}, not {' or '.join(dtypes[:2])}")
    _require(shape in (None, tensor.shape), f"{tensor.name!r} has the shape {tensor.shape}, not {shape}")
    return tensor


def _matrix(tensor: Tensor) -> tuple[int, int]:
    _require(len(tensor.shape) == 2 and tensor.size, f"{tensor.name!r} is no matrix")
    return tensor.shape[0], tensor.shape[1]


def _byte_rows(tensor: Tensor, width: int, skip: int = 0) -> Callable[[slice], Array]:
    """What reads the bytes of a tensor in rows of `width` values, from row `skip` on."""
    whole = None if type(tensor.codec) is codecs.Plain else _little(tensor.array()).reshape(-1)

    def read(rows: slice) -> Array:
        start, count = (skip + rows.start) * width, (rows.stop - rows.start) * width
        values = tensor.part(start, min(count, tensor.size - start)) if whole is None else whole[start : start + count]
        if len(values) < count:
            values = np.concatenate([values, np.zeros(count - len(values), values.dtype)])
        return _little(values).reshape(-1, width).view(np.uint8)

    return read


def _little(array: Array) -> Array:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<") if array.dtype.byteorder == ">" else None)


def _transposed(matrix: Array) -> Array:
    """A copy in C order, made in strips: numpy's own walks all of a large matrix for each row."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix), 64):
        result[:, start : start + 64] = matrix[start : start + 64].T
    return result


def _floats(tensor: Tensor) -> Array:
    return codecs.cast(tensor.array(), np.dtype(np.float32), tensor.name)


def _powers_of_two(exponents: Array) -> Array:
    return exponents.view(codecs.dtype_of("float8_e8m0fnu")).astype(np.float32)


def _groups(g_idx: Tensor, count: int, width: int) -> Array | None:
    """The group of each column, or None if they are in order."""
    groups = g_idx.array().astype(np.intp)
    if (groups == -1).all() or (groups == np.arange(len(groups)) // width).all():
        return None
    if groups.min() < 0 or groups.max() >= count:
        raise Error(f"tensor {g_idx.name!r} names a group that has no scale")
    return groups


def _block(layer: CodedLayer, size: tuple[int, int], grid: tuple[int, int]) -> tuple[int, int]:
    """How many rows and columns of a matrix share a scale, given how many scales there are each way."""
    stated = [layer.settings.get("weight_block_size")]
    for weights in _compressed_weights(layer):
        stated += [weights.get("block_structure"), [1, weights.get("group_size")]]
    fitting = {
        (min(block[0], size[0]), min(block[1], size[1]))
        for block in stated
        if isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
        if (-(-size[0] // block[0]), -(-size[1] // block[1])) == grid
    }
    if len(fitting) == 1:
        return fitting.pop()
    # Two scales for 192 rows may cover 96 each, or 128 and 64. Two for 256 rows leave no such doubt.
    (height, rest), (width, more) = divmod(size[0], grid[0]), divmod(size[1], grid[1])
    is_plain = all(count == 1 or side.bit_count() == 1 for count, side in zip(grid, (height, width), strict=True))
    _require(is_plain and not (rest or more), f"config.json states no block size that gives {size} {grid} scales")
    return height, width


def _compressed_weights(layer: CodedLayer) -> list[dict[str, Any]]:
    """compressed-tensors' settings for weights, one for each set of layers."""
    groups = layer.settings.get("config_groups")
    if not isinstance(groups, dict):
        return []
    found = [group.get("weights") for group in groups.values() if isinstance(group, dict)]
    return [weights for weights in found if isinstance(weights, dict)]


def _zero_points(layer: CodedLayer, name: str, bits: int) -> Tensor | None:
    """Early versions of compressed-tensors left them out even where the settings call for them."""
    symmetric = [w.get("symmetric", True) for w in _compressed_weights(layer) if w.get("num_bits") == bits]
    zero = layer.find(name)
    _require(zero or any(symmetric or [True]), "its zero points were not saved")
    return zero


def _scaled_bytes(layer: CodedLayer) -> PackedWeight:
    """One byte a value, and a scale for the tensor, each output or each block. Every spelling of it multiplies."""
    codes, leaf = layer.codes, layer.codes.name.removeprefix(layer.stem)
    scale = layer.find(f"{leaf}_scale_inv", f"{leaf}_scale", f"scale_{leaf}")
    zero = _zero_points(layer, f"{leaf}_zero_point", 8)
    assert scale is not None
    _checked(scale, (*_FLOATS, "float8_e8m0fnu"))
    _require(zero is None or zero.shape == scale.shape, "its zero points and scales differ in shape")
    if note := layer.find("comfy_quant"):
        stated = {key: value for key, value in _json(note).items() if key != "full_precision_matrix_mult"}
        _require(stated == {"format": codes.codec.dtype_name}, f"{note.name!r} names another scheme")
    shape = codes.shape
    _require(shape and codes.size and scale.size, "it is empty")
    if len(shape) == 3 and layer.settings.get("quant_method") == "fbgemm_fp8":
        # Experts have their inputs first, and a scale for each output. Those of `down_proj` are stored as a column.
        _require(scale.size == shape[0] * shape[2], f"{scale.name!r} has no scale for each output of {shape}")
        size, grid, block = (shape[1], shape[2]), (1, shape[2]), (shape[1], 1)
    elif scale.size == 1 or (scale.size == scale.shape[0] == shape[0]):
        size, grid = (codes.size // shape[-1], shape[-1]), (scale.size, 1)
        block = size[0] // scale.size, size[1]
    else:
        fits = len(shape) == len(scale.shape) > 1 and shape[:-2] == scale.shape[:-2]
        _require(fits, f"{scale.name!r} has the shape {scale.shape}, which does not fit {shape}")
        size, grid = (shape[-2], shape[-1]), (scale.shape[-2], scale.shape[-1])
        block = _block(layer, size, grid)

    def load(number: int) -> Grouped:
        table = np.arange(256, dtype=np.uint8).view(codes.dtype)
        scales, zeros = (None if t is None else _floats(t).reshape(-1, *grid)[number] for t in (scale, zero))
        assert scales is not None
        return Grouped(_byte_rows(codes, size[1], number * size[0]), table, block, scales, zeros)

    return PackedWeight(shape, size, load)


def _compressed_integers(layer: CodedLayer) -> PackedWeight:
    """Signed numbers, moved up by half their range and packed along each row. Zero points are packed down columns."""
    rows, words = _matrix(layer.codes)
    scale, stated = layer.get("weight_scale", _FLOATS), layer.get("weight_shape", ("int64", "int32"), (2,))
    height, columns = map(int, stated.array())
    weights = _compressed_weights(layer)
    widths = [bits for bits in (2, 4, 8) if not weights or any(w.get("num_bits") == bits for w in weights)]
    widths = [bits for bits in widths if -(-columns * bits // 32) == words]
    _require(height == rows and len(widths) == 1, f"{stated.name!r} does not fit codes of 2, 4 or 8 bits")
    bits = widths[0]
    zero, g_idx = _zero_points(layer, "weight_zero_point", bits), layer.find("weight_g_idx")
    grid = (1, 1) if scale.size == 1 else _matrix(scale)
    block = _block(layer, (rows, columns), grid)
    if zero and zero.codec.dtype_name == "int32":
        _checked(zero, ("int32",), (-(-grid[0] * bits // 32), grid[1]))
    elif zero:
        _checked(zero, ("int8",), scale.shape)
    if g_idx:
        _checked(g_idx, ("int32", "int64"), (columns,))

    def load(number: int) -> Grouped:
        table, zeros = np.arange(1 << bits) - (1 << bits - 1), zero.array() if zero else None
        if zeros is not None:
            zeros = table[unpacked(_little(zeros).T, bits)].T if zeros.itemsize == 4 else zeros.reshape(grid)
        groups = _groups(g_idx, grid[1], block[1]) if g_idx else None
        return Grouped(_byte_rows(layer.codes, words), table, block, _floats(scale).reshape(grid), zeros, None, groups)

    return PackedWeight((rows, columns), (rows, columns), load)


def _gptq(layer: CodedLayer) -> PackedWeight:
    """Inputs are packed down each column of `qweight`, and outputs along each row of `qzeros`."""
    settings, (words, outputs) = layer.settings, _matrix(layer.codes)
    form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    _require(form in ("gptq", "gptq_v2") and not settings.get("is_marlin_format"), f"its format is {form!r}")
    scales, zeros, g_idx = layer.get("scales", _FLOATS), layer.get("qzeros", ("int32",)), layer.find("g_idx")
    count, zero_words = _matrix(zeros)
    _checked(scales, _FLOATS, (count, outputs))
    # `dynamic` gives some layers settings of their own, which the shapes then show.
    bits = 32 * zero_words // outputs if settings.get("dynamic") else settings.get("bits")
    _require(type(bits) is int and bits in (2, 4, 8), f"it has {bits!r} bits, not 2, 4 or 8")
    assert isinstance(bits, int)
    _checked(zeros, ("int32",), (count, -(-outputs * bits // 32)))
    inputs, stated = words * 32 // bits, settings.get("group_size")
    if g_idx:
        _checked(g_idx, ("int32", "int64"), (inputs,))
        width = -(-inputs // count)
    else:
        width = inputs if stated == -1 else _positive(stated, "group_size")
        _require(-(-inputs // width) == count, "its group_size does not fit")
        _require(not settings.get("desc_act") or count == 1, "its inputs were reordered, but there is no g_idx")

    def load(number: int) -> Grouped:
        # The first format stores each zero point less one. GPTQModel subtracts from whole words, so a 0 borrows.
        stored, rise = _little(zeros.array()).view("<u4"), int(form == "gptq")
        if rise and "gptqmodel" in str(settings.get("meta")).lower():
            stored, rise = stored + np.uint32(0xFFFFFFFF // ((1 << bits) - 1)), 0
        points = (unpacked(stored, bits)[:, :outputs] + np.uint8(rise)) & ((1 << bits) - 1)
        data = _transposed(_little(layer.codes.array())).view(np.uint8)
        groups = _groups(g_idx, count, width) if g_idx else None
        parameters = _transposed(_floats(scales)), _transposed(points)
        return Grouped(data.__getitem__, np.arange(1 << bits), (1, width), *parameters, None, groups)

    return PackedWeight((outputs, inputs), (outputs, inputs), load)


def _awq(layer: CodedLayer) -> PackedWeight:
    """Outputs are packed along each row of both `qweight` and `qzeros`, the even ones of a word first."""
    settings, (inputs, words) = layer.settings, _matrix(layer.codes)
    form = str(settings.get("version") or settings.get("format") or "gemm").lower()
    _require(form == "gemm" and settings.get("bits", 4) == 4, "only AWQ's GEMM layout of 4 bits is known")
    count, outputs = _matrix(zeros := layer.get("qzeros", ("int32",)))[0], 8 * words
    scales = layer.get("scales", _FLOATS, (count, outputs))
    _require(zeros.shape[1] == words and inputs % count == 0, f"{zeros.name!r} does not fit its codes")

    def load(number: int) -> Grouped:
        data, shifts = _transposed(layer.codes.array()), 4 * np.array(_AWQ_ORDER, np.int32)

        def read(rows: slice) -> Array:
            word, place = np.divmod(np.arange(rows.start, rows.stop), 8)
            codes: Array = (data[word] >> shifts[place, None]).astype(np.uint8)
            return codes

        points = unpacked(_little(zeros.array()), 4).reshape(count, words, 8)[..., _AWQ_ORDER].reshape(count, outputs)
        return Grouped(read, np.arange(256) & 15, (1, inputs // count), _floats(scales).T, points.T)

    return PackedWeight((outputs, inputs), (outputs, inputs), load)


def _mxfp4(layer: CodedLayer) -> PackedWeight:
    """Experts' matrices as gpt-oss has them: 32 inputs in 16 bytes. transformers holds each with its inputs first."""
    shape = layer.codes.shape
    _require(len(shape) == 4 and shape[3] == 16 and layer.codes.size, "it is not in blocks of 16 bytes for each expert")
    scales = layer.get("_scales", ("uint8",), shape[:3])
    experts, outputs, inputs = shape[0], shape[1], 32 * shape[2]

    def load(number: int) -> Grouped:
        rows = slice(number * outputs, (number + 1) * outputs)
        data = _transposed(_byte_rows(layer.codes, inputs // 2)(rows))
        scale = _powers_of_two(_transposed(_byte_rows(scales, shape[2])(rows)))

        def read(rows: slice) -> Array:
            """With two outputs in a byte, rather than two inputs."""
            byte, half = np.divmod(np.arange(rows.start, rows.stop), 2)
            codes = np.zeros((len(byte), outputs + outputs % 2), np.uint8)
            np.right_shift(data[byte], (4 * half[:, None]).astype(np.uint8), out=codes[:, :outputs])
            pairs = codes.view("<u2") & 0x0F0F
            joined: Array = (pairs | pairs >> 4).astype(np.uint8)
            return joined

        return Grouped(read, _E2M1, (32, 1), scale)

    return PackedWeight((experts, inputs, outputs), (inputs, outputs), load)


def _json(tensor: Tensor) -> dict[str, Any]:
    try:
        return dict(json.loads(tensor.array().tobytes()))
    except (ValueError, TypeError, RecursionError):
        raise Undecodable(f"{tensor.name!r} holds no JSON object") from None


def _positive(value: object, what: str) -> int:
    _require(type(value) is int and value > 0, f"its {what} is {value!r:.40}")
    assert isinstance(value, int)
    return value


def _bitsandbytes_4bit(layer: CodedLayer) -> PackedWeight:
    """Blocks run on from row to row. With nested scales, the blocks' scales are codes of 8 bits themselves."""
    note = layer.find(".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
    assert note is not None
    state, codes = _json(note), layer.codes
    _require(isinstance(state.get("shape"), list), f"{note.name!r} states no shape")
    shape = tuple(_positive(size, "shape") for size in state["shape"])
    width, size, itemsize = _positive(state.get("blocksize"), "blocksize"), math.prod(shape), codes.dtype.itemsize
    fits = codes.size * itemsize == -(-size // 2) and width % (2 * itemsize) == 0 and width <= 1 << 16
    _require(fits, f"its bytes do not fit the shape {shape}")
    count, table = -(-size // width), layer.get(".quant_map", _FLOATS, (16,))
    nested_width = _positive(state["nested_blocksize"], "nested_blocksize") if "nested_blocksize" in state else None
    absmax = layer.get(".absmax", ("uint8",) if nested_width else _FLOATS, (count,))
    if nested_width:
        nested_table = layer.get(".nested_quant_map", _FLOATS, (256,))
        nested_absmax = layer.get(".nested_absmax", _FLOATS, (-(-count // nested_width),))
        _require(isinstance(state.get("nested_offset"), float | int), f"{note.name!r} states no nested_offset")

    def load(number: int) -> Grouped:
        scale, step = absmax.array().reshape(-1, 1), None
        if nested_width:
            levels, largest = _floats(nested_table), _floats(nested_absmax)[np.arange(count) // nested_width, None]
            scale, step = (
                levels[scale] * largest + np.float32(state["nested_offset"]),
                steps_of(levels)[scale] * largest,
            )
        read = _byte_rows(codes, width // 2 // itemsize)
        return Grouped(read, _floats(table), (1, width), scale, high_bits_first=True, scale_step=step)

    return PackedWeight(shape, (count, width), load)


def _bitsandbytes_int8(layer: CodedLayer) -> PackedWeight:
    """`SCB` is the largest magnitude in each row."""
    rows, columns = _matrix(layer.codes)
    largest, order = layer.get("SCB", _FLOATS, (rows,)), layer.find("weight_format")
    _require(order is None or not order.array().any(), "it is tiled for one kind of GPU")

    def load(number: int) -> Grouped:
        table = np.arange(256, dtype=np.uint8).view(np.int8)
        return Grouped(_byte_rows(layer.codes, columns), table, (1, columns), _floats(largest)[:, None] / 127)

    return PackedWeight((rows, columns), (rows, columns), load)


def _mlx(layer: CodedLayer) -> PackedWeight:
    """Codes are packed along the last axis. A layer may have settings of its own, under its name."""
    own = layer.settings.get(layer.stem.removesuffix("."))
    settings, codes = own if isinstance(own, dict) else layer.settings, layer.codes
    mode = settings.get("mode", "affine")
    _require(mode in ("affine", "mxfp4"), f"its mode is {mode!r}")
    bits, width = _positive(settings.get("bits"), "bits"), _positive(settings.get("group_size"), "group_size")
    _require(codes.shape and codes.size and bits <= 8 and (mode == "affine" or bits == 4), f"it has {bits} bits")
    count, rest = divmod(codes.shape[-1] * 32, bits * width)
    _require(not rest, f"its rows are not groups of {width} codes of {bits} bits")
    grid = (*codes.shape[:-1], count)
    scales = layer.get("scales", _FLOATS if mode == "affine" else ("uint8",), grid)
    biases = layer.get("biases", _FLOATS, grid) if mode == "affine" else None

    def load(number: int) -> Grouped:
        read, scale = _byte_rows(codes, codes.shape[-1]), scales.array().reshape(-1, count)
        if biases is None:
            return Grouped(read, _E2M1, (1, width), _powers_of_two(scale))
        # MLX changes each scale so that 0 is a level, which may clip the far end of the group by a whole step.
        bias, step = biases.array().reshape(-1, count), np.abs(scale) / ((1 << bits) - 1)
        return Grouped(read, np.arange(1 << bits), (1, width), scale, bias=bias, scale_step=step)

    return PackedWeight((*grid[:-1], count * width), (math.prod(grid[:-1]), count * width), load)


class Scheme(NamedTuple):
    name: str
    codes: str
    """A regular expression for the name of the codes. Its first group is the layer's stem."""
    dtypes: tuple[str, ...] | None
    companions: tuple[str, ...]
    """After the stem, the names of which one must be there. `*` is the rest of the codes' name."""
    methods: tuple[str | None, ...]
    """The values of `quant_method` that allow it. None, for a model that states none, if no other scheme is like it."""
    weight: str | None
    """After the stem, the weight's name in the unquantized model. None if it is that of the codes."""
    decode: Callable[[CodedLayer], PackedWeight]


_MODULE = r"((?:.*\.)?)"
_COMPRESSED = "compressed-tensors"
_FP8_METHODS = (None, "fp8", "fbgemm_fp8", "modelopt", "quark", _COMPRESSED)
_BITSANDBYTES = (None, "bitsandbytes")
_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")

SCHEMES = (
    Scheme(
        "FP8", _MODULE + r"[^.]+", _FLOAT8, ("*_scale_inv", "*_scale", "scale_*"), _FP8_METHODS, None, _scaled_bytes
    ),
    Scheme("int8", _MODULE + "weight", ("int8",), ("weight_scale",), (_COMPRESSED,), None, _scaled_bytes),
    Scheme(
        _COMPRESSED,
        _MODULE + "weight_packed",
        ("int32",),
        ("weight_shape",),
        (None, _COMPRESSED),
        "weight",
        _compressed_integers,
    ),
    Scheme("GPTQ", _MODULE + "qweight", ("int32",), ("scales",), ("gptq",), "weight", _gptq),
    Scheme("AWQ", _MODULE + "qweight", ("int32",), ("scales",), ("awq",), "weight", _awq),
    Scheme("MXFP4", "(.+)_blocks", ("uint8",), ("_scales",), (None, "mxfp4"), "", _mxfp4),
    Scheme("bitsandbytes 4-bit", "(.+)", None, _STATES, _BITSANDBYTES, None, _bitsandbytes_4bit),
    Scheme("bitsandbytes int8", _MODULE + "weight", ("int8",), ("SCB",), _BITSANDBYTES, None, _bitsandbytes_int8),
    Scheme("MLX", _MODULE + "weight", ("uint32",), ("scales",), ("mlx",), None, _mlx),
)
