"""Plain values that lie in another order than C's. They are views too, with other strides."""

from __future__ import annotations

import math

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.codecs.dtypes import DType, dtype_of, name_of


class _StridedCodec(Codec):
    is_view = True

    def __init__(self, dtype: DType | str) -> None:
        self.dtype = dtype_of(dtype)
        self.dtype_name = name_of(self.dtype)


class Strided(_StridedCodec):
    """A window with strides of its own, in bytes and none negative. Values may repeat, or have gaps between them."""

    name = "strided"

    def __init__(self, dtype: DType | str, strides: tuple[int, ...]) -> None:
        super().__init__(dtype)
        self._strides = strides

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._strides

    def extent(self, shape: tuple[int, ...]) -> int:
        """The bytes from the first value to the end of the last."""
        if 0 in shape:
            return 0
        return sum((size - 1) * step for size, step in zip(shape, self._strides, strict=True)) + self.dtype.itemsize

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, self.dtype, raw, strides=self._strides)


class Fortran(_StridedCodec):
    """The first index varies fastest."""

    name = "Fortran order"

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(math.prod(shape[:axis]) * self.dtype.itemsize for axis in range(len(shape)))

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, self.dtype, raw, order="F")

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(array.astype(self.dtype, copy=False).T)


class BottomUp(_StridedCodec):
    """The last row comes first."""

    name = "bottom row first"

    def strides(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        row, *within = super().strides(shape) or ()
        return (-row, *within)

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, self.dtype, raw)[::-1]

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(array[::-1].astype(self.dtype, "C"))
