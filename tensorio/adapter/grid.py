"""The levels that a quantized tensor can hold, and fitting them to new values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorio.codecs import Array
from tensorio.codecs.linear import Linear, spread
from tensorio.tensor import Tensor


class Grid(NamedTuple):
    """How a format stores quantized values, so that `update` can store others."""

    linear: Linear
    """A scale and a zero point for each block, with as many axes as the values. The scale has its stored dtype."""
    block: tuple[int, ...]
    """The shape of the values that share a scale."""
    limits: tuple[int, int]
    """The least and the greatest code."""
    tensors: Callable[[Array, Linear], list[Tensor]]
    """The model's tensors that hold some codes with their scales and zero points."""
    stores_zero_points: bool = False

    @classmethod
    def block_along(cls, shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
        """The block for a scale at each index of an axis, or for a single one."""
        return tuple(1 if other == axis else max(size, 1) for other, size in enumerate(shape))

    def codes(self, values: Array, linear: Linear) -> Array:
        """The nearest codes, whether they are within the limits or not."""
        parts = (np.asarray(part, np.float32) for part in linear)
        scale, zero = (spread(part, self.block, values.shape) if part.ndim else part for part in parts)
        codes: Array = np.rint(np.where(values == 0, 0, values / scale)) + zero
        return codes

    def as_used(self, old: Array) -> Grid:
        """With the limits that the quantizer kept to, going by the `old` values, and its choice of zero points."""
        codes, (low, high) = self.codes(old, self.linear), self.limits
        middle = (low + high + 1) // 2
        is_symmetric = bool((self.linear.zero_point == middle).all())
        if high - low == 255 and max(codes.max(), -codes.min()) in ((0, 63, 64) if low else (127,)):  # 0 shows nothing
            low, high = low // 2, max(high // 2, int(codes.max()))  # 7 bits, since some processors overflow on 8
        elif low == -128 and is_symmetric and codes.min() > low:
            low += 1  # as do kernels for symmetric weights on -128
        return self._replace(limits=(low, high), stores_zero_points=self.stores_zero_points and not is_symmetric)

    def fitted(self, values: Array) -> Linear:
        """Levels for new values. A block keeps those that it has if they reach, unless all values have shrunk."""
        (low, high), (old, zero) = self.limits, self.linear
        least, most = self._extreme(np.minimum, values), self._extreme(np.maximum, values)
        ends = (low - zero) * old.astype(np.float64), (high - zero) * old.astype(np.float64)
        bottom, top, margin = np.minimum(*ends), np.maximum(*ends), np.abs(old) / 2
        stays = (least >= bottom - margin) & (most <= top + margin)
        if 0 < (most - least).max() < (top - bottom).max() / 4:
            stays = least == most
        if self.stores_zero_points:
            scale = (most - least) / (high - low)
            zero = np.where(stays, zero, np.clip(np.rint(low - least / scale), low, high))
        else:
            scale = np.fmax(np.abs(most / (high - zero)), np.abs(least / (low - zero)))
        stored = np.asarray(scale, old.dtype)
        stored = np.where(stored < scale, np.nextafter(stored, old.dtype.type(np.inf)), stored)
        return Linear(np.where(stays, old, stored), zero)

    def _extreme(self, pick: np.ufunc, values: Array) -> Array:
        """The least or the greatest value of each block, or 0, which must have a code too."""
        for axis, (step, size) in enumerate(zip(self.block, values.shape, strict=True)):
            if step >= size:
                values = pick.reduce(values, axis, keepdims=True)
            elif step > 1:
                values = pick.reduceat(values, np.arange(0, size, step), axis)
        return np.asarray(pick(values, 0), np.float64)
