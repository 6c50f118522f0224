"""Integers that stand for `scale * (q - zero_point)`, with one pair for a tensor, a channel or a block."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tensorio.codecs.base import Array
from tensorio.codecs.dtypes import BITS, DType, name_of
from tensorio.errors import CastError

_EXACT_IN_SINGLE = 1 << 23


class Linear(NamedTuple):
    """`scale` and `zero_point` broadcast to the integers."""

    scale: Array
    zero_point: Array

    def values(self, codes: Array) -> Array:
        """The exact products, rounded to float32."""
        # If the differences are exact in float32, its product is rounded just once too.
        small = codes.itemsize <= 2 and np.abs(self.zero_point).max(initial=0) < _EXACT_IN_SINGLE
        values: Array = codes.astype(np.float32 if small else np.float64)
        with np.errstate(all="ignore"):
            if self.zero_point.any():
                values -= self.zero_point.astype(values.dtype)
            values *= self.scale
            return values.astype(np.float32, copy=False)

    def codes(self, values: Array, dtype: DType, name: str, least: int | None = None) -> Array:
        """The nearest integers, ties to even. Raises `CastError` for one beyond `dtype`, or below `least`."""
        low, high = limits(dtype)
        low = low if least is None else least
        exact = values.astype(np.float64)
        with np.errstate(all="ignore"):
            codes = np.rint(np.where(exact == 0, 0.0, exact / self.scale)) + self.zero_point
        lost = ~((codes >= low) & (codes < high + 1))
        if lost.any():
            place = np.unravel_index(lost.argmax(), lost.shape)
            scale, zero_point = (float(np.broadcast_to(array, lost.shape)[place]) for array in self)
            held = f"{scale * (low - zero_point):.6g} to {scale * (high - zero_point):.6g}"
            raise CastError(
                f"tensor {name!r}: {int(lost.sum()):,} of the new values do not fit its scales. "
                f"At {list(map(int, place))} it can hold {held}, not {exact[place]:.6g}"
            )
        return np.asarray(codes).astype(np.int8 if name_of(dtype) in BITS else dtype).astype(dtype, copy=False)


def limits(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype, also of one narrower than a byte."""
    name = name_of(dtype)
    count = 1 << BITS.get(name, 8 * dtype.itemsize)
    return (0, count - 1) if name.startswith("u") else (-count // 2, count // 2 - 1)


def spread(parameters: Array, block: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """One parameter for each block of an array, repeated until they broadcast to its `shape`."""
    for axis, (step, size) in enumerate(zip(block, shape, strict=True)):
        if 1 < step < size:
            parameters = parameters.take(np.arange(size) // step, axis)
    return parameters
