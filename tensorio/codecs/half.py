"""float16 to float32 and back. numpy converts one value at a time; these few passes over the bits are vectorised."""

from __future__ import annotations

from functools import cache

import numpy as np

from tensorio.codecs import denormals
from tensorio.codecs.base import Array
from tensorio.codecs.blocks import BLOCK, in_blocks, scratch
from tensorio.codecs.lookup import look_up

_INFINITY = 0x7C00
_OVERFLOWS = 0x477FF000
"""The float32 bits of 65520, the least value that rounds to infinity."""
_SHIFT, _FIELDS, _REBIAS = np.int32(13), np.int32(~0x70000000), np.float32(2.0**112)


def widen(array: Array) -> Array:
    """Native float16 as a new float32 array, exactly: a NaN keeps its payload."""
    bits = array.ravel().view(np.uint16)
    result = np.empty(bits.size, np.float32)
    in_blocks(bits.size, lambda cut: _widen_block(bits[cut], result[cut]), 2 * BLOCK)
    return result.reshape(array.shape)


def _widen_block(bits: Array, out: Array) -> None:
    """With its fields moved to float32's places, a finite value is right but for the exponent's bias."""
    signed, words = bits.view(np.int16), out.view(np.int32)
    words[...] = signed
    if denormals.flushed() or np.maximum.reduce(signed) >= _INFINITY or np.maximum.reduce(bits) >= 0x8000 | _INFINITY:
        out[...] = look_up(_every_value(), bits)
    else:
        words <<= _SHIFT
        words &= _FIELDS
        out *= _REBIAS


@cache
def _every_value() -> Array:
    """The float32 of each float16 bit pattern."""
    table = np.empty((2, 1 << 15), np.uint32)
    positive = table[0]
    positive[:] = np.arange(1 << 15, dtype=np.uint32) << 13
    positive[:_INFINITY] += 112 << 23
    positive[_INFINITY:] |= 255 << 23
    positive.view(np.float32)[:1024] = np.arange(1024) * 2.0**-24
    table[1] = positive | 1 << 31
    return table.view(np.float32).reshape(-1)


def narrow(array: Array) -> Array | None:
    """Native float32 as a new float16 array, rounded to nearest even. None if any result would not be finite."""
    bits = array.ravel().view(np.uint32)
    result = np.empty(bits.size, np.uint16)
    finite: list[bool] = []
    in_blocks(bits.size, lambda cut: finite.append(_narrow_block(bits[cut], result[cut])))
    return result.view(np.float16).reshape(array.shape) if all(finite) else None


def _narrow_block(bits: Array, out: Array) -> bool:
    """Adding a number 2**13 times as large makes the CPU round a value to float16's 11 bits.

    They end up lowest in the sum. The large number's own low bits are chosen to be float16's exponent field.
    No operand that matters is denormal.
    """
    words, large = scratch.words[:, : bits.size]
    np.bitwise_and(bits, 0x7FFFFFFF, out=words)
    if np.maximum.reduce(words) >= _OVERFLOWS:
        return False
    np.right_shift(words, 23, out=large)
    np.maximum(large, _least_exponents()[: bits.size], out=large)
    large *= 1 << 23 | 1 << 10
    large += (13 << 23) - (113 << 10)
    total = words.view(np.float32)
    total += large.view(np.float32)
    np.right_shift(bits, 16, out=large)
    large &= 0x8000
    words |= large
    out[...] = words
    return True


@cache
def _least_exponents() -> Array:
    """float32's exponent for the least normal float16. `np.maximum` is vectorised for two arrays only."""
    return np.full(BLOCK, 113, np.uint32)
