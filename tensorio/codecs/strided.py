"""Plain values that lie in another order than C's. They are views too, with other strides."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.codecs.dtypes import DType, name_of


class _Strided(Codec):
    is_view = True

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.dtype_name = name_of(dtype)


class Fortran(_Strided):
    """The first index varies fastest."""

    name = "Fortran order"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, self.dtype, raw, order="F")

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(array.astype(self.dtype, copy=False).T)


class BottomUp(_Strided):
    """The last row comes first."""

    name = "bottom row first"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, self.dtype, raw)[::-1]

    def encode(self, array: Array) -> bytes | memoryview:
        return bytes_of(array[::-1].astype(self.dtype, "C"))
