"""Affine quantization: a value is `code * scale + minimum`, worked out in float64 and rounded once."""

from __future__ import annotations

import numpy as np

from tensorio.codecs import denormals
from tensorio.codecs.base import Array, Codec, bytes_of
from tensorio.codecs.blocks import in_blocks, scratch
from tensorio.codecs.dtypes import DType

_SINGLE, _DOUBLE = np.dtype("float32"), np.dtype("float64")
_FEW = 1 << 13
"""The bytes of codes up to which fewer calls gain more than the scratch memory would."""
_VALUES: dict[str, DType] = {"float32": _SINGLE, "int32": np.dtype("int32")}
_CODES: dict[str, tuple[str, DType, tuple[int, int]]] = {
    "uint8": ("affine uint8", np.dtype("u1"), (1, 1)),
    "uint16": ("affine uint16", np.dtype("<u2"), (1, 2)),
}


class Affine(Codec):
    """float32 or int32 values as `stored` codes, uint8 or uint16. Integers are rounded as JavaScript rounds them."""

    def __init__(self, stored: str, dtype_name: str, minimum: float, scale: float) -> None:
        self.stored = stored
        self.dtype_name = dtype_name
        self.dtype = _VALUES[dtype_name]
        self.minimum = float(minimum)
        self.scale = float(scale)
        self.name, self._codes, self.unit = _CODES[stored]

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
        # Within these bounds no result is denormal or overflows.
        scale, minimum = self.scale, self.minimum
        tame = self.dtype is _SINGLE and 1e-20 < abs(scale) < 1e30 and (1e-20 < abs(minimum) < 1e30 or not minimum)
        if tame and len(raw) <= _FEW:
            values = np.ndarray(shape, self._codes, raw).astype(_DOUBLE)
            values *= scale
            values += minimum
            return values.astype(_SINGLE)
        codes, result = np.frombuffer(raw, self._codes), np.empty(shape, self.dtype)
        convert, flat = self._exact if tame else self._rounded, result.reshape(-1)
        in_blocks(codes.size, lambda cut: flat.__setitem__(cut, convert(codes[cut])))
        return result

    def _exact(self, codes: Array) -> Array:
        values = scratch.doubles[: len(codes)]
        values[...] = codes
        values *= self.scale
        values += self.minimum
        return values

    def _rounded(self, codes: Array) -> Array:
        with np.errstate(all="ignore"):
            values = self._exact(codes)
            if self.dtype_name == "float32":
                return denormals.to_single(values)
            whole = np.floor(values)
            whole += values - whole >= 0.5
            return np.nan_to_num(np.fmod(whole, 2.0**32)).astype(np.int64).astype(np.int32)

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
