"""The samples of Netpbm images: binary, as text, and as rows of bits."""

from __future__ import annotations

import math
import re
from itertools import islice

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.codecs.blocks import in_blocks
from tensorio.schemas import fields

_WHITESPACE = b" \t\n\v\f\r"
_LINE = 70
_MAX_DIGITS = 16
_BLOCK = 1 << 17


class _Samples(Codec):
    """Integers from 0 to `maxval`. Unless `strict`, faults that leave the values readable are let through."""

    def __init__(self, maxval: int, strict: bool = True) -> None:
        self.maxval = maxval
        self.strict = strict
        self.dtype_name = "uint8" if maxval < 256 else "uint16"

    def _above(self, value: object, offset: int) -> fields.Malformed:
        return fields.Malformed(f"has the sample {value}, above its maxval of {self.maxval}", offset)


class Binary(_Samples):
    name = "raw"
    is_view = True

    def __init__(self, maxval: int, strict: bool = True) -> None:
        super().__init__(maxval, strict)
        self.dtype = np.dtype("u1" if maxval < 256 else ">u2")
        self.unit = 1, self.dtype.itemsize

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        array: Array = np.ndarray(shape, self.dtype, raw)
        if self.strict and self.maxval not in (255, 65535) and array.max() > self.maxval:
            index = int(array.argmax())
            raise self._above(array.flat[index], index * array.itemsize)
        return array

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(array.astype(self.dtype, copy=False))


class BitRows(_Samples):
    name = "packed 1-bit"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.unpackbits(np.frombuffer(raw, np.uint8).reshape(shape[0], -1), axis=1, count=shape[1])

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(np.packbits(array, axis=1))


class DecimalSamples(_Samples):
    """Decimal numbers, each followed by whitespace."""

    name = "text"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        text = _uncommented(raw)
        values, count = _numbers(text), math.prod(shape)
        _check_count(len(values), count, self.strict, text, rb"[0-9]+")
        if values[:count].max() > (self.maxval if self.strict else np.iinfo(self.dtype).max):
            number = _nth(text, rb"[0-9]+", int(values[:count].argmax()))
            raise self._above(number[0][:24].decode(), number.start())
        if self.strict and text[-1:].isdigit() and 10 * int(values[-1]) <= self.maxval:
            cause = "ends within a number, which may be cut short; if it is whole, add a newline or pass strict=False"
            raise fields.Malformed(cause, len(text), kind="truncated", missing=1)
        return values[:count].astype(self.dtype, copy=False).reshape(shape)

    def encode(self, array: Array) -> bytes | memoryview:
        """In columns. Each row starts a line, and no line is longer than Netpbm advises."""
        width = len(str(self.maxval)) + 1
        cells = np.array([b"%*d " % (width - 1, number) for number in range(int(array.max()) + 1)])
        text = cells.take(array.reshape(len(array), -1)).view(np.uint8)
        line = _LINE // width * width
        text[:, line - 1 :: line] = text[:, -1] = ord("\n")
        return bytes_of(text)


class Digits(DecimalSamples):
    """One `0` or `1` per sample, with or without whitespace. Other text may follow the last, after whitespace."""

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        text, count = _uncommented(raw), math.prod(shape)
        digits = text.translate(None, _WHITESPACE)
        if stray := digits.translate(None, b"01"):
            first = text.index(stray[:1])
            if digits.index(stray[:1]) < count or not text[first - 1 : first].isspace():
                raise _stray(text, first)
            digits = digits[: digits.index(stray[:1])]
        _check_count(len(digits), count, self.strict, text, rb"[01]")
        return (np.frombuffer(digits, np.uint8, count) & 1).reshape(shape)


def _uncommented(raw: memoryview) -> bytes:
    """The text with spaces in the place of comments, so that offsets hold."""
    text = bytes(raw)
    return re.sub(rb"#[^\r\n]*", lambda comment: b" " * len(comment[0]), text) if b"#" in text else text


def _numbers(text: bytes) -> Array:
    """The numbers in a text of digits and whitespace."""
    octets, found = np.frombuffer(text, np.uint8), {}

    def kernel(cut: slice) -> None:
        first = max(cut.start - _MAX_DIGITS, 0)
        window = octets[first : cut.stop + 1]
        value = window - ord("0")
        digit = value < 10
        if not (known := digit | (window == ord(" ")) | (window - ord("\t") < 5)).all():
            raise _stray(text, first + int(known.argmin()))
        # At each byte, `value` is what the digits among the last `width` make, and `full` says if all are digits.
        value *= digit
        full, width = digit, 1
        while (longer := full[width:] & digit[:-width]).any():
            if width == _MAX_DIGITS:
                raise fields.Malformed(f"has a number of over {width} digits", first + int(longer.argmax()))
            value = value.astype(f"u{width}", copy=False)
            value[width:] += value[:-width] * longer * 10**width
            full, width = np.concatenate([np.zeros(width, bool), full[width:] & full[:-width]]), 2 * width
        last = digit > np.append(digit[1:], False)
        found[cut.start] = value[cut.start - first :].take(np.flatnonzero(last[cut.start - first : cut.stop - first]))

    in_blocks(len(octets), kernel, _BLOCK)
    return np.concatenate([found[start] for start in sorted(found)])


def _stray(text: bytes, offset: int) -> fields.Malformed:
    return fields.Malformed(f"expected a sample but found {text[offset : offset + 12]!r}", offset)


def _nth(text: bytes, sample: bytes, index: int) -> re.Match[bytes]:
    return next(islice(re.finditer(sample, text), index, None))


def _check_count(found: int, count: int, strict: bool, text: bytes, sample: bytes) -> None:
    cause = f"has {found:,} samples, but its header says {count:,}"
    if found < count:
        raise fields.Malformed(cause, len(text), kind="truncated", missing=count - found)
    if found > count and strict:
        raise fields.Malformed(cause, _nth(text, sample, count).start(), kind="surplus-bytes")
