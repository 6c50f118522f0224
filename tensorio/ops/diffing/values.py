"""Values together with how far their storage, or the arithmetic that made them, may have moved them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter.roles import Transform
from tensorio.codecs import Array, Codec
from tensorio.tensor import PART

ARITHMETIC = 8 * 2.0**-24
"""The relative error of the few float32 operations with which an exporter folds a weight, in any order."""
BELOW = 1 - 2.0**-16
"""Times this, a 16-bit float has the unit of its neighbour towards zero, which is half its own at a power of two."""
_EXPONENT: dict[int, np.unsignedinteger[Any]] = {4: np.uint32(0xFF << 23), 8: np.uint64(0x7FF << 52)}
_STEP_SLACK = 17 / 16
"""Quantizers that compute in float32 miss the nearest of 65,536 levels by a few hundredths of a step."""
_FLUSHED_BELOW = 1e-4
"""Only types that reach below this are flushed to zero by their writers."""


class Precision(NamedTuple):
    """How far a value may lie from the one that it was made of."""

    unit: float = 0.0
    """A float type's unit in the last place of 1."""
    tiny: float = 0.0
    """The least normal magnitude. Below it precision is absolute."""
    truncated: bool = False
    """Whether writers may truncate, which loses up to a whole unit in the last place, but only towards zero."""
    step: float = 0.0
    """Between the levels of a uniform quantization."""
    relative: float = 0.0
    """What arithmetic has added."""

    @property
    def share(self) -> float:
        """The error of a normal value at most, as a share of its magnitude."""
        return (self.unit if self.truncated else self.unit / 2) + self.relative

    def units(self, sizes: Array) -> Array:
        """The unit in the last place of some magnitudes."""
        return power_of_two(np.fmax(sizes, self.tiny)) * self.unit


class Values:
    """An array and its precision. `slack` is a further absolute error, in a shape that broadcasts to the array's.

    `storage` names the encoding for as long as the values are only moved: one encoding of equal values is equal.
    """

    def __init__(self, array: Array, precision: Precision, slack: Array | None = None, storage: object = None) -> None:
        self.array = array
        self.precision = precision
        self.slack = None if slack is None else np.broadcast_to(slack, array.shape)
        self.storage = storage
        self.is_part = False
        """Whether the tensor has more values than these."""

    @classmethod
    def stored(cls, array: Array, codec: Codec, step: Array | None = None) -> Values:
        """Values as `codec` decoded them. `step` is given for integers that were multiplied by a scale."""
        precision = precision_of(codec)
        if step is not None:
            # Quantizers often start from a float16 copy, which at the last of 127 levels is an eighth of a step off.
            slack = np.abs(step) * (_STEP_SLACK / 2)
            slack = slack + np.minimum(np.abs(array) / 1024, slack / 4) + _clipping(array, step)
            return cls(array, precision._replace(relative=ARITHMETIC), slack, np.unique(step).tobytes())
        count, size = codec.unit or (1, 0)
        bits = math.ceil(8 * size / count) - 1  # the rest of a block is its scales
        if count < 16 or bits < 2 or not precision.unit:
            return cls(array, precision, None, precision)
        largest = np.abs(array).reshape(-1, count).max(axis=1)
        return cls(array, precision, np.repeat(largest * (2.2 / 2**bits), count).reshape(array.shape), codec.name)

    @property
    def kind(self) -> str:
        """As `codecs.kind_of`: empty for what is not numbers."""
        return _kind_of(self.array.dtype)

    def viewed(self, view: Callable[[Array], Array] | Transform) -> Values:
        """Some of the values, or all in another order."""
        viewed = Values(
            view(self.array), self.precision, None if self.slack is None else view(self.slack), self.storage
        )
        viewed.is_part = self.is_part
        return viewed

    def at(self, positions: Array) -> Values:
        """The values at some positions, which count in C order."""
        return self.viewed(lambda array: array.flat[positions])

    def numbers(self) -> Array:
        """The values in a type that numpy computes in quickly, and that holds them. Of complex ones, the real part."""
        return widened(self.array.real if self.array.dtype.kind == "c" else self.array)

    def vector(self) -> Array:
        """The numbers, flat and as float64."""
        return self.numbers().astype(np.float64).ravel()

    def reach(self) -> Array:
        """For each value, a distance that its original lies within. Searches use it; a proof is stricter."""
        precision, size = self.precision, np.abs(self.numbers())
        reach: Array = size * precision.share + (precision.step / 2 + 2 * precision.tiny * precision.unit)
        if precision.tiny < _FLUSHED_BELOW and not size.all():
            reach = np.where(size == 0, reach + precision.tiny, reach)
        return reach if self.slack is None else reach + self.slack

    def middles(self) -> tuple[Array, Array]:
        """For each value, the middle and half the width of the range in which its original lies."""
        numbers, reach, precision = self.numbers().astype(np.float64), self.reach(), self.precision
        if not precision.truncated or self.slack is not None or precision.relative:
            return numbers, reach
        size = np.abs(numbers)
        outwards, inwards = precision.units(size), precision.units(size * BELOW) / 2
        is_normal = size >= precision.tiny
        shift = np.sign(numbers) * is_normal * (outwards - inwards) / 2
        return numbers + shift, np.where(is_normal, (outwards + inwards) / 2 + precision.step / 2, reach)

    @cached_property
    def flushed(self) -> bool:
        """Whether the zeros may have been values below `tiny`. Not if such a value is left, or nothing else is."""
        flat, least = self.array.ravel("K"), math.inf
        for start in range(0, flat.size, PART):
            size = np.abs(widened(flat[start : start + PART]))
            least = min(least, float(size.min(where=size > 0, initial=np.inf)))
        return (
            self.precision.tiny < _FLUSHED_BELOW and self.precision.tiny <= least and (self.is_part or least < math.inf)
        )


def _clipping(array: Array, step: Array) -> Array | float:
    """Symmetric blocks of 4 bits give their largest magnitude the code -8, so the opposite value is clipped to 7."""
    if not (step < 0).any():  # the sign of the scale is what puts the largest magnitude on the negative side
        return 0.0
    codes = np.nan_to_num(np.rint(array / step))
    return np.where(codes == -codes.min() - 1, np.abs(step) / 2, 0)


def power_of_two(values: Array) -> Array:
    """The largest power of two that each magnitude reaches."""
    mask = _EXPONENT[values.itemsize]
    powers: Array = (values.view(mask.dtype) & mask).view(values.dtype)
    return powers


def widened(array: Array) -> Array:
    """Real numbers as float32 if that holds them, and otherwise as float64."""
    if array.dtype == np.float16:
        return codecs.cast(array, np.dtype(np.float32), "")
    is_narrow = array.itemsize < 4 or (array.itemsize == 4 and array.dtype.kind == "f")
    return array.astype(np.float32 if is_narrow else np.float64, copy=False)


@lru_cache(maxsize=256)
def precision_of(codec: Codec) -> Precision:
    name = codec.name if codec.name in ("float16", "bfloat16") else codec.dtype_name
    kind = codecs.kind_of(name)
    step = codec.step * _STEP_SLACK + (kind == "int") if codec.step else 0.0  # an integer was rounded once more
    if kind not in ("float", "complex"):
        return Precision(step=step)
    finfo: Any = np.finfo
    if name in codecs.BITS:
        from ml_dtypes import finfo
    info = finfo(codecs.dtype_of(name))
    return Precision(float(info.eps), float(info.smallest_normal), info.bits == 16, step)


@lru_cache(maxsize=64)
def _kind_of(dtype: codecs.DType) -> str:
    return codecs.kind_of(codecs.name_of(dtype))
