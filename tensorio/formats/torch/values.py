"""Values that are more than a view of their bytes: flagged, sparse, quantized, or of a type that numpy lacks."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array, Codec
from tensorio.schemas import fields


class Derived(Codec):
    """What `function` makes of the values that `inner` decodes in the shape `stored`. It must return a new array."""

    def __init__(
        self, name: str, dtype_name: str, inner: Codec, stored: tuple[int, ...], function: Callable[[Array], Array]
    ) -> None:
        self.name = name
        self.dtype_name = dtype_name
        self._inner = inner
        self._stored = stored
        self._function = function

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.asarray(self._function(self._inner.decode(raw, self._stored))).reshape(shape)


class InPickle(Codec):
    """The bytes of a numpy array that cannot be viewed where they lie. With `as_text`, each is a character in UTF-8."""

    name = "in the pickle"

    def __init__(self, inner: Codec, size: int, as_text: bool) -> None:
        self.dtype, self.dtype_name = inner.dtype, inner.dtype_name
        self._inner = inner
        self._size = size
        self._as_text = as_text

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        try:
            data = bytearray(str(raw, "utf-8"), "latin-1") if self._as_text else bytearray(raw)
        except UnicodeError:
            raise fields.Malformed("has bytes that are not spelled as Latin-1 text") from None
        if len(data) != self._size:
            raise fields.Malformed(f"has {len(data):,} bytes, but its shape needs {self._size:,}")
        return self._inner.decode(memoryview(data), shape)


class Undecoded(Codec):
    """A tensor that is listed and kept, but whose values are refused."""

    decodable = False

    def __init__(self, name: str, dtype_name: str, cause: str) -> None:
        self.name = name
        self.dtype_name = dtype_name
        self._cause = cause

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        raise fields.Malformed(self._cause, kind="undecodable")


class LostTensor(Codec):
    """A tensor whose storage lies past the end of a file that is cut off."""

    name = "lost"

    def __init__(self, dtype_name: str) -> None:
        self.dtype_name = dtype_name

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        cause = "lies past the place where the file is cut off. Choose the others with `select=` or `include=`"
        raise fields.Malformed(cause, kind="truncated", missing=1)


def flagged(conjugate: bool, negative: bool, values: Array) -> Array:
    if values.dtype.kind == "b":
        raise fields.Malformed("is a boolean tensor that is flagged as negated or conjugated")
    values = np.conjugate(values) if conjugate and values.dtype.kind == "c" else values.copy()
    return np.negative(values) if negative else values


def bfloat16_from_bits(bits: Array) -> Array:
    return bits.astype(np.uint16).view(codecs.dtype_of("bfloat16"))


def complex_from_halves(pairs: Array) -> Array:
    halves = np.ascontiguousarray(pairs).view(pairs.dtype.byteorder + "f2")
    return halves.astype(np.float32).view(np.complex64)


def float4_from_pairs(pairs: Array) -> Array:
    return codecs.storage("float4_e2m1fn").decode(codecs.bytes_of(pairs), (2 * pairs.size,))


def dense(layout: str, indices: list[Callable[[], Array]], shape: tuple[int, ...], values: Array) -> Array:
    """A sparse tensor with its zeros. The values of an index that is repeated add up, as in torch."""
    parts = [part().astype(np.int64) for part in indices]
    result = np.zeros(shape, values.dtype.newbyteorder("=") if values.dtype.byteorder == ">" else values.dtype)
    try:
        if any(part.size and part.min() < 0 for part in parts):
            raise IndexError("an index is negative")
        with np.errstate(all="ignore"):
            if layout == "coo":
                _add_coordinates(result, parts[0], values)
            else:
                _add_compressed(result, layout, parts[0], parts[1], values)
    except (IndexError, ValueError, TypeError, ZeroDivisionError) as error:
        raise fields.Malformed(f"has sparse indices or values that do not fit its shape: {error!s:.120}") from None
    return result


def _add_coordinates(result: Array, coordinates: Array, values: Array) -> None:
    rank, count = coordinates.shape
    if values.shape != (count, *result.shape[rank:]):
        raise ValueError(f"{count:,} indices have values of the shape {list(values.shape)}")
    np.add.at(result[None], (np.zeros(count, np.int64), *coordinates), values)


def _add_compressed(result: Array, layout: str, starts: Array, plain: Array, values: Array) -> None:
    """CSR and CSC are BSR and BSC with blocks of one value. Axes before the matrix are a batch."""
    batch_rank, count = starts.ndim - 1, plain.shape[-1]
    batch, (rows, columns, *inner) = math.prod(result.shape[:batch_rank]), result.shape[batch_rank:]
    high, wide = values.shape[batch_rank + 1 : batch_rank + 3] if layout[0] == "b" else (1, 1)
    blocks = result.reshape(batch, rows // high, high, columns // wide, wide, *inner).swapaxes(2, 3)
    blocks = blocks if layout[-1] == "r" else blocks.swapaxes(1, 2)
    starts = starts.reshape(batch, blocks.shape[1] + 1)
    lengths = np.diff(starts)
    if starts[:, 0].any() or (starts[:, -1] != count).any() or (lengths < 0).any():
        raise ValueError("the compressed indices do not rise from 0 to the number of values")
    matrix, line = np.divmod(np.repeat(np.arange(lengths.size), lengths.ravel()), max(lengths.shape[1], 1))
    np.add.at(blocks, (matrix, line, plain.reshape(batch * count)), values.reshape(batch * count, high, wide, *inner))
