"""`Codec`, and the two that most formats use: plain arrays and values narrower than a byte."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from numpy import ndarray  # `np.ndarray` is slow to look up, as numpy's module has a `__getattr__`

from tensorio.codecs.dtypes import BITS, DType, dtype_of, name_of
from tensorio.errors import Error

Array: TypeAlias = npt.NDArray[Any]


class Codec:
    """One way of storing values. An instance is immutable and may be shared by many tensors."""

    name: str
    """What `Tensor.encoding` shows."""
    dtype_name: str
    """The dtype of the decoded values."""
    is_view = False
    """Whether `decode` returns a view of the bytes."""
    unit: tuple[int, int] | None = None
    """`(values, bytes)` if the bytes are such units in C order, each decodable alone. Large tensors then stream."""
    decodable = True
    """False if the bytes can only be copied. `decode` then raises `Malformed` of the kind `undecodable`."""
    step = 0.0
    """For a uniform quantization, the distance between neighbouring values."""

    @cached_property
    def dtype(self) -> DType:
        return dtype_of(self.dtype_name)

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        """The values. Unless `is_view`, a new array. Raises `Malformed` with an offset into `raw`."""
        raise NotImplementedError

    def encode(self, array: Array) -> bytes | memoryview:
        """The bytes for an array of this codec's dtype. They may share its memory."""
        raise Error(f"tensorio does not write {self.name} data")

    def refit(self, array: Array) -> Codec:
        """The codec of this kind that suits new values, for those with parameters such as a range."""
        return self

    def tally(self, size: int) -> Callable[[int, memoryview], None] | None:
        """If `size` stored bytes are plain values that only need checking, as by a CRC: what checks them in pieces.

        It takes each piece's start and bytes, in any order and from any thread, and raises `Malformed` at the last.
        """
        return None

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The bytes from one value to the next along each axis, if `is_view`."""
        if not self.is_view:
            return None
        return tuple(math.prod(shape[axis + 1 :]) * self.dtype.itemsize for axis in range(len(shape)))

    def size(self, count: int) -> int:
        """The bytes that `count` values take. Needs `unit`."""
        assert self.unit
        return -(-count * self.unit[1] // self.unit[0])


class Plain(Codec):
    """Values as numpy holds them, in C order. Get instances from `plain`."""

    name = "raw"
    is_view = True

    def __init__(self, dtype: str | DType) -> None:
        if isinstance(dtype, str):
            self.dtype_name, self.unit = dtype, (1, -(-BITS[dtype] // 8))
        else:
            self.dtype, self.dtype_name, self.unit = dtype, name_of(dtype), (1, dtype.itemsize)

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        # Twice as fast as frombuffer and reshape. `files.ranges.pinned` is what keeps a caller's memory alive.
        return ndarray(shape, self.dtype, raw)

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(array.astype(self.dtype, copy=False))


class BitPacked(Codec):
    """Values of 2, 4 or 6 bits in one stream, lowest bits first. They decode to one value per byte."""

    def __init__(self, dtype_name: str) -> None:
        self.bits = BITS[dtype_name]
        self.dtype_name = dtype_name
        self.name = f"packed {self.bits}-bit"
        self._values = 8 // math.gcd(8, self.bits)
        self._bytes = self._values * self.bits // 8
        self.unit = self._values, self._bytes

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        values = regrouped(np.frombuffer(raw, np.uint8), self._bytes, 8, self._values, self.bits)
        return values[: math.prod(shape)].view(self.dtype).reshape(shape)

    def encode(self, array: Array) -> bytes | memoryview:
        values = np.frombuffer(bytes_of(array), np.uint8) & (1 << self.bits) - 1
        return bytes_of(regrouped(values, self._values, self.bits, self._bytes, 8)[: self.size(array.size)])


def regrouped(source: Array, count: int, bits: int, new_count: int, new_bits: int) -> Array:
    """Cut each group of `count` numbers of `bits` bits into `new_count` numbers of `new_bits` bits."""
    groups = (np.pad(source, (0, -source.size % count)) if source.size % count else source).reshape(-1, count)
    words: Array = groups[:, 0].astype(np.uint8 if count * bits == 8 else np.uint32)
    for index in range(1, count):
        words |= groups[:, index].astype(words.dtype, copy=False) << index * bits
    result = np.empty((len(words), new_count), np.uint8)
    for index in range(new_count):
        result[:, index] = words >> index * new_bits & (1 << new_bits) - 1
    return result.reshape(-1)


def bytes_of(array: Array) -> memoryview:
    """An array's bytes in C order. Copies only if they do not lie that way."""
    return array.ravel().view(np.uint8).data if array.nbytes else memoryview(b"")


@lru_cache(maxsize=256)
def plain(dtype: str | DType) -> Plain:
    """The codec for a dtype or its name. Equal dtypes give the same object."""
    name = dtype if isinstance(dtype, str) else name_of(dtype)
    canonical = name if name in BITS else dtype_of(dtype)
    return Plain(dtype) if isinstance(dtype, str) == isinstance(canonical, str) else plain(canonical)


@lru_cache(maxsize=64)
def storage(dtype_name: str) -> Codec:
    """How most formats store a dtype: little-endian, and packed if it is narrower than a byte."""
    return BitPacked(dtype_name) if BITS.get(dtype_name, 8) < 8 else plain(dtype_name)
