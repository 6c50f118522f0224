"""Dequantizing each ggml type. A kernel takes a record array of blocks and fills one float32 row for each.

numpy is quick only along long contiguous runs, and a block's fields are short. So bytes are moved a run at a time,
and scales are repeated instead of broadcast. The float operations are ggml's, in its order.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from tensorio.codecs.base import Array

_IQ4 = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_FP4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


def _gathered(field: Array) -> Array:
    """A field of bytes as a contiguous array."""
    return field.view(f"V{field.shape[1]}").copy().view(field.dtype)


def _interleaved(planes: list[Array], run: int) -> Array:
    """Rows made of `run` bytes from each plane in turn."""
    rows, width = planes[0].shape
    result = np.empty((rows * width // run, len(planes)), f"V{run}" if run > 1 else np.uint8)
    for index, plane in enumerate(planes):
        result[:, index] = plane.reshape(-1).view(result.dtype)
    return result.view(np.uint8).reshape(rows, -1)


def _unpacked(field: Array, bits: int, run: int, shift: int = 0) -> Array:
    """Numbers of `bits` bits, moved up by `shift`. `run` bytes hold as many in their lowest bits, and so on up."""
    words = _gathered(field).view(np.uint32)  # four bytes at once; the mask drops what crosses between them
    mask = ((1 << bits) - 1 << shift) * 0x01010101
    moved = (words >> low - shift if low >= shift else words << shift - low for low in range(0, 8, bits))
    return _interleaved([(plane & mask).view(np.uint8) for plane in moved], run)


def _column(field: Array) -> Array:
    return field.astype(np.float32)[:, None]


def _centred(numbers: Array, zero: int) -> Array:
    signed = numbers.view(np.int8)
    signed -= zero
    return signed


def _per_value(factors: Array, out: Array) -> Array:
    return factors.repeat(out.size // factors.size).reshape(out.shape)


def _scale(out: Array, numbers: Array, scales: Array) -> None:
    """Fill `out` with `numbers`, each group of them times its scale."""
    out[...] = numbers
    out *= _per_value(scales, out)


def _q8(blocks: Array, out: Array) -> None:
    _scale(out, _gathered(blocks["qs"]), _column(blocks["d"]))


def _symmetric(bits: int, run: int, zero: int, blocks: Array, out: Array) -> None:
    _scale(out, _centred(_unpacked(blocks["qs"], bits, run), zero), _column(blocks["d"]))


def _q1_0(blocks: Array, out: Array) -> None:
    bits = np.unpackbits(_gathered(blocks["qs"]), bitorder="little").reshape(out.shape)
    _scale(out, _centred(bits + bits, 1), _column(blocks["d"]))


def _q4_1(blocks: Array, out: Array) -> None:
    _scale(out, _unpacked(blocks["qs"], 4, 16), _column(blocks["d"]))
    out += _per_value(_column(blocks["m"]), out)


def _five_bits(blocks: Array) -> Array:
    numbers = _unpacked(blocks["qs"], 4, 16)
    high = np.unpackbits(blocks["qh"].astype("<u4").view(np.uint8), bitorder="little")
    numbers |= high.reshape(numbers.shape) * np.uint8(16)
    return numbers


def _q5_0(blocks: Array, out: Array) -> None:
    _scale(out, _centred(_five_bits(blocks), 16), _column(blocks["d"]))


def _q5_1(blocks: Array, out: Array) -> None:
    _scale(out, _five_bits(blocks), _column(blocks["d"]))
    out += _per_value(_column(blocks["m"]), out)


def _with_minimums(blocks: Array, out: Array, numbers: Array, scales: Array, minimums: Array) -> None:
    _scale(out, numbers, _column(blocks["d"]) * scales)
    out -= _per_value(_column(blocks["dmin"]) * minimums, out)


def _q2_k(blocks: Array, out: Array) -> None:
    both = _gathered(blocks["scales"])
    _with_minimums(blocks, out, _unpacked(blocks["qs"], 2, 32), both & 15, both >> 4)


def _q3_k(blocks: Array, out: Array) -> None:
    scales = _unpacked(blocks["scales_l"], 4, 8) | _unpacked(blocks["scales_h"], 2, 4, shift=4)
    numbers = _unpacked(blocks["qs"], 2, 32) | _unpacked(blocks["hmask"], 1, 32, shift=2)
    _scale(out, _centred(numbers, 4), _column(blocks["d"]) * _centred(scales, 32))


def _six_bit_scales(blocks: Array) -> tuple[Array, Array]:
    """The 8 scales and 8 minimums of Q4_K and Q5_K, worked out four at a time."""
    scales, minimums, rest = blocks["scales"].view(np.uint32).T

    def eight(first: Array, low: Array) -> Array:
        words = np.empty((len(first), 2), np.uint32)
        words[:, 0] = first & 0x3F3F3F3F
        words[:, 1] = low & 0x0F0F0F0F | first >> 2 & 0x30303030
        return words.view(np.uint8)

    return eight(scales, rest), eight(minimums, rest >> 4)


def _q4_k(blocks: Array, out: Array) -> None:
    _with_minimums(blocks, out, _unpacked(blocks["qs"], 4, 32), *_six_bit_scales(blocks))


def _q5_k(blocks: Array, out: Array) -> None:
    numbers = _unpacked(blocks["qs"], 4, 32) | _unpacked(blocks["qh"], 1, 32, shift=4)
    _with_minimums(blocks, out, numbers, *_six_bit_scales(blocks))


def _q6_k(blocks: Array, out: Array) -> None:
    numbers = _unpacked(blocks["ql"], 4, 64)
    numbers |= _unpacked(blocks["qh"], 2, 32, shift=4)
    _scale(out, _centred(numbers, 32), _column(blocks["d"]) * _gathered(blocks["scales"]))


def _trits(field: Array, count: int) -> Array:
    packed = _gathered(field)
    moved = (packed * np.uint8(3**place) for place in range(count))
    return _interleaved([(byte > 85).view(np.uint8) + (byte > 170).view(np.uint8) for byte in moved], field.shape[1])


def _tq1_0(blocks: Array, out: Array) -> None:
    digits = [_trits(blocks["qs"][:, :32], 5), _trits(blocks["qs"][:, 32:], 5), _trits(blocks["qh"], 4)]
    _scale(out, _centred(np.concatenate(digits, axis=1), 1), _column(blocks["d"]))


@cache
def _pairs(table: bytes) -> Array:
    """A table of 16 bytes as one that looks up two indexes at once."""
    indexes = np.arange(1 << 12, dtype=np.uint16).view(np.uint8) & 15
    return np.frombuffer(indexes.tobytes().translate(table.ljust(256)), np.uint16)


def _looked_up(table: Array, field: Array, run: int) -> Array:
    pairs: Array = _pairs(table.tobytes()).take(_unpacked(field, 4, run).view(np.uint16), mode="wrap")
    return pairs.view(np.int8)


def _iq4_nl(blocks: Array, out: Array) -> None:
    _scale(out, _looked_up(_IQ4, blocks["qs"], 16), _column(blocks["d"]))


def _iq4_xs(blocks: Array, out: Array) -> None:
    high = blocks["scales_h"][:, None] >> np.arange(0, 16, 2, dtype=np.uint16) & 3
    scales = _unpacked(blocks["scales_l"], 4, 1) | high.astype(np.uint8) << 4
    _scale(out, _looked_up(_IQ4, blocks["qs"], 16), _column(blocks["d"]) * _centred(scales, 32))


@cache
def _halved_e8m0() -> Array:
    return np.ldexp(np.ones(256, np.float32), np.arange(-128, 128, dtype=np.int32))


def _mxfp4(blocks: Array, out: Array) -> None:
    _scale(out, _looked_up(_FP4, blocks["qs"], 16), _halved_e8m0().take(blocks["e"]))


@cache
def _halved_e4m3() -> Array:
    exponents, fractions = np.divmod(np.arange(256, dtype=np.int32) & 127, 8)
    table: Array = np.ldexp((fractions + 8 * (exponents > 0)).astype(np.float32), exponents.clip(1) - 11)
    table[127] = 0
    return table


def _nvfp4(blocks: Array, out: Array) -> None:
    _scale(out, _looked_up(_FP4, blocks["qs"], 8), _halved_e4m3().take(_gathered(blocks["d"])))


KERNELS: dict[str, Callable[[Array, Array], None]] = {
    "Q1_0": _q1_0,
    "Q2_0": partial(_symmetric, 2, 1, 1),
    "Q4_0": partial(_symmetric, 4, 16, 8),
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8,
    "Q8_1": _q8,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "Q8_K": _q8,
    "TQ1_0": _tq1_0,
    "TQ2_0": partial(_symmetric, 2, 32, 1),
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
