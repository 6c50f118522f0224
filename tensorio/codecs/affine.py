"""Affine quantization: a value is `code * scale + minimum`, worked out in float64 and rounded once."""

from __future__ import annotations

import numpy as np

from tensorio.codecs import denormals
from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.codecs.blocks import in_blocks, scratch

_SINGLE = np.dtype("float32")


class Affine(Codec):
    """float32 or int32 values as `stored` codes, uint8 or uint16. Integers are rounded as JavaScript rounds them."""

    def __init__(self, stored: str, dtype_name: str, minimum: float, scale: float) -> None:
        self.stored = stored
        self.dtype_name = dtype_name
        self.name = f"affine {stored}"
        self.minimum = float(minimum)
        self.scale = float(scale)
        self._codes = np.dtype(stored)
        self.unit = 1, self._codes.itemsize

    @property
    def step(self) -> float:  # type: ignore[override]
        return 0.0 if self.scale == 1 else abs(self.scale)  # 1 is what writers put for a constant, which is exact

    @classmethod
    def fitted(cls, stored: str, low: float, high: float) -> Affine:
        """The codec for float32 values from `low` to `high`. If zero is among them, the range moves to hit it."""
        if low == high:
            return cls(stored, "float32", low, 1)
        scale = (high - low) / np.iinfo(stored).max
        return cls(stored, "float32", -float(np.rint((0 - low) / scale)) * scale if low <= 0 <= high else low, scale)

    @property
    def maximum(self) -> float:
        """What the last code stands for."""
        return np.iinfo(self.stored).max * self.scale + self.minimum

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        codes, result = np.frombuffer(raw, self._codes), np.empty(shape, self.dtype)
        flat = result.reshape(-1)
        in_blocks(codes.size, lambda cut: self._decode_block(codes[cut], flat[cut]))
        return result

    def _decode_block(self, codes: Array, out: Array) -> None:
        values = scratch.doubles[: len(codes)]
        values[...] = codes
        with np.errstate(all="ignore"):
            values *= self.scale
            values += self.minimum
            if self.dtype_name == "float32":
                out[...] = denormals.to_single(values)
            else:
                whole = np.floor(values)
                whole += values - whole >= 0.5
                out[...] = np.nan_to_num(np.fmod(whole, 2.0**32)).astype(np.int64)

    def encode(self, array: Array) -> bytes | memoryview:
        """The nearest codes, ties to even. The values must be finite."""
        flat, codes = array.ravel(), np.zeros(array.size, self._codes)
        low, high = sorted((self.minimum, self.maximum))

        def encode_block(cut: slice) -> None:
            values = denormals.to_double(flat[cut]) if flat.dtype == _SINGLE else flat[cut].astype(np.float64)
            values.clip(low, high, values)
            values -= self.minimum
            values /= self.scale
            codes[cut] = np.rint(values, out=values)

        if low < high:
            in_blocks(flat.size, encode_block)
        return bytes_of(codes)
