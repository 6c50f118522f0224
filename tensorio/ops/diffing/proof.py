"""Comparing two arrays of one shape on all their values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorio.codecs import Array
from tensorio.host import threads
from tensorio.ops.diffing.transforms import spaced
from tensorio.ops.diffing.values import BELOW, Precision, Values, power_of_two, widened

_TILE = 1 << 17
"""How many values are compared at a time: few enough to stay in the cache, even if one side is transposed."""
Tile = tuple[slice, ...]


class Gap(NamedTuple):
    """The largest difference between two arrays, and the largest magnitude in the first."""

    error: float = 0.0
    largest: float = 0.0

    @property
    def relative(self) -> float:
        if not self.error:
            return 0.0
        return self.error / self.largest if self.largest else math.inf


class Worst(NamedTuple):
    """Where two arrays differ most, and their values there."""

    gap: Gap
    at: tuple[int, ...]
    expected: float
    found: float


def agreement(a: Values, b: Values, atol: float = 0.0) -> Gap | None:
    """How far apart two sets of values are, if no pair differs by more than their precision and `atol` allow."""
    x, y = a.array, b.array
    if x.shape != y.shape or bool(a.kind) != bool(b.kind):
        return None
    if not a.kind:
        return Gap() if _identical(x, y) else None
    if not x.size or (x.dtype == y.dtype and _have_same_bits(x, y)):
        return Gap()
    if not (atol or a.precision.step or b.precision.step) and x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return Gap() if np.array_equal(x, y) else None  # float64 cannot tell large integers apart
    if "complex" in (a.kind, b.kind):
        real = agreement(a.viewed(np.real), b.viewed(np.real), atol)
        imaginary = real and agreement(_imaginary(a), _imaginary(b), atol)
        return real and imaginary and max(real, imaginary)
    gap = _Proof(a, b, atol).run()
    return None if gap and gap.error > atol and (_is_stretched(a, b) or _is_stretched(b, a)) else gap


def is_rounding_of(new: Values, old: Values) -> bool:
    """Whether `new` values are the `old` ones, exactly or as a narrower float type holds them."""
    precision = Precision(new.precision.unit, new.precision.tiny, new.precision.truncated)
    is_narrower = new.kind == old.kind == "float" and new.array.itemsize < old.array.itemsize
    is_wider = new.kind == old.kind == "float" and new.array.itemsize > old.array.itemsize >= 4
    exact = Values(old.array, Precision(unit=old.precision.unit, tiny=old.precision.tiny) if is_wider else Precision())
    return agreement(Values(new.array, precision if is_narrower else Precision()), exact) is not None


def worst(a: Values, b: Values) -> Worst | None:
    """The pair of values that differ most. None unless both sides are numbers."""
    if not (a.kind and b.kind and a.array.size):
        return None
    error, at, largest = -1.0, [0], 0.0
    for tile in _tiles(tuple(slice(0, size) for size in a.array.shape)):
        x, y = (np.asarray(side.array[tile], complex if "complex" in (a.kind, b.kind) else float) for side in (a, b))
        gaps = _gaps(x.ravel(), y.ravel())
        largest = max(largest, _largest(x))
        if gaps.max() > error:
            index = np.unravel_index(gaps.argmax(), x.shape)
            error, at = float(gaps.max()), [cut.start + int(n) for cut, n in zip(tile, index, strict=True)]
    place = tuple(at)
    return Worst(Gap(error, largest), place, float(a.array[place].real), float(b.array[place].real))


def remoteness(a: Values, b: Values) -> float:
    """How unlike two sets of values typically are: near 0 if only a few differ, and about 1 if they are unrelated."""
    if not (a.kind and b.kind and a.array.size):
        return math.inf
    positions = spaced(a.array.size, 128)
    x, y = a.at(positions).numbers(), b.at(positions).numbers()
    typical = float(np.nanmedian(np.concatenate([np.abs(y), [0]])))
    return Gap(float(np.median(_gaps(x, y))), typical).relative


class _Proof:
    def __init__(self, a: Values, b: Values, atol: float) -> None:
        # The wider side is walked in the order of its memory, so that it is the narrower one that gets transposed.
        wider = max(a.array, b.array, key=lambda array: array.itemsize)
        if (a.array.flags.c_contiguous and b.array.flags.c_contiguous and a.slack is b.slack is None) or not wider.ndim:
            a, b = a.viewed(np.ravel), b.viewed(np.ravel)
        elif wider.size > _TILE:
            order = np.argsort(wider.strides)[::-1]
            a, b = (side.viewed(lambda array: array.transpose(order)) for side in (a, b))
        self._a, self._b = a, b
        self._exact = a.storage is not None and a.storage == b.storage
        self._fixed = atol if self._exact else atol + (a.precision.step + b.precision.step) / 2
        self._failed = False

    def run(self) -> Gap | None:
        first, *others = _tiles(tuple(slice(0, size) for size in self._a.array.shape))
        results = [self._compare([first])]
        if others and not self._failed:
            workers = min(threads.CORES, len(others) // 4 + 1)
            results += threads.spread(self._compare, [others[start::workers] for start in range(workers)])
        return None if self._failed else Gap(*map(max, zip(*results, strict=True)))

    def _compare(self, tiles: list[Tile]) -> tuple[float, float]:
        """The largest difference in some tiles, and the largest magnitude."""
        error = largest = 0.0
        with np.errstate(all="ignore"):  # each thread has its own setting
            for tile in tiles:
                if self._failed:
                    break
                x, y = widened(self._a.array[tile]), widened(self._b.array[tile])
                gaps = np.subtract(x, y, order="C")
                gap = float(np.abs(gaps, out=gaps).max())
                if math.isnan(gap):
                    gaps = _gaps(x, y)
                    gap = float(gaps.max())
                if gap > self._fixed and (self._exact or gap == math.inf or not self._allows(tile, x, y, gaps)):
                    self._failed = True
                error, largest = max(error, gap), max(largest, _largest(x))
        return error, largest

    def _allows(self, tile: Tile, x: Array, y: Array, gaps: Array) -> bool:
        a, b = self._a, self._b
        # Nearly always, rounding to the coarser type explains everything, and that takes few passes to show.
        coarser, stored = (a, x) if a.precision.unit > b.precision.unit else (b, y)
        allowed = power_of_two(stored)
        allowed *= coarser.precision.unit / 2
        if fixed := self._fixed:
            allowed += fixed
        beyond = gaps > allowed
        beyond &= gaps > coarser.precision.tiny * coarser.precision.unit / 2
        if not beyond.any():
            return True
        index = np.unravel_index(np.flatnonzero(beyond), beyond.shape)
        x, y = x[index].astype(np.float64), y[index].astype(np.float64)
        allowed = fixed + _rounding(a, x, y) + _rounding(b, y, x)
        for slack in (a.slack, b.slack):
            if slack is not None:
                allowed += slack[tile][index]
        return bool((gaps[index] <= allowed).all())


def _rounding(side: Values, stored: Array, other: Array) -> Array:
    """How far some `stored` values of a side may lie from the `other` ones, if they were made of those."""
    precision, size = side.precision, np.abs(stored)
    unit = precision.units(size)
    allowed = unit / 2
    if precision.truncated:
        # onnxruntime's converters lift what would become zero to one of the two least values of the type.
        lifted = (size <= 2 * unit) & (stored * other > 0)
        allowed = np.where(np.abs(other) > size, unit, np.where(lifted, size, precision.units(size * BELOW) / 2))
    zeros = (size == 0) & (np.abs(other) > allowed)
    if zeros.any() and side.flushed:
        allowed = np.where(zeros, precision.tiny, allowed)
    result: Array = allowed + size * precision.relative
    return result


def _tiles(whole: Tile) -> Iterator[Tile]:
    sizes = [cut.stop - cut.start for cut in whole]
    if math.prod(sizes) <= _TILE:
        yield whole
        return
    axis = sizes.index(max(sizes))
    start, stop = whole[axis].start, whole[axis].stop
    for half in (slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)):
        yield from _tiles((*whole[:axis], half, *whole[axis + 1 :]))


def _gaps(x: Array, y: Array) -> Array:
    """The distances between values. NaN is at no distance from NaN, and infinitely far from anything else."""
    gaps: Array = np.abs(x - y)
    gaps[np.isnan(gaps)] = np.inf
    gaps[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
    return gaps


def _largest(values: Array) -> float:
    """The largest finite magnitude."""
    largest = math.nan if values.dtype.kind == "c" else max(float(values.max()), -float(values.min()))
    return largest if math.isfinite(largest) else float(np.abs(values).max(where=np.isfinite(values), initial=0))


def _is_stretched(blocks: Values, other: Values) -> bool:
    """Whether values in blocks are a multiple of the others. With such coarse steps each could still fit."""
    if not isinstance(blocks.storage, str) or blocks.slack is None:
        return False
    sample = spaced(blocks.array.size, 1 << 14)[: blocks.array.size]
    x, y = (side.at(sample).numbers().astype(np.float64) for side in (blocks, other))
    if not x @ y > 0:
        return False
    # Noise on either side flattens the slope towards that side, so the true factor lies between the two slopes.
    least, most = x @ y / (y @ y), x @ x / (x @ y)
    margin = blocks.slack.max() / np.abs(blocks.array).max() / 4 + 4 * math.sqrt(abs(most - least) / len(x))
    return bool(least - margin > 1 or most + margin < 1)


def _have_same_bits(x: Array, y: Array) -> bool:
    """A quick test for the commonest case. It may miss large arrays."""
    if x.size <= 1 << 12:
        return x.tobytes() == y.tobytes()
    if x.size > 4 * _TILE or x.itemsize > 8 or not (x.flags.c_contiguous and y.flags.c_contiguous):
        return False
    return np.array_equal(x.view(f"u{x.itemsize}"), y.view(f"u{x.itemsize}"))


def _imaginary(values: Values) -> Values:
    return Values(values.array.imag, values.precision, values.slack, values.storage)


def _identical(x: Array, y: Array) -> bool:
    """Equality for what is not numbers: text, dates and records."""
    if x.dtype.kind != y.dtype.kind and {x.dtype.kind, y.dtype.kind} - {"O", "S", "U"}:
        return False
    if x.dtype.kind in "OSU":
        return as_text(x) == as_text(y)
    if not np.can_cast(x.dtype, y.dtype, "equiv"):
        return False
    if x.dtype.names:  # the padding between fields may hold anything
        return all(_identical(x[name], y[name]) for name in x.dtype.names)
    return x.astype(y.dtype).tobytes() == y.tobytes()


def as_text(array: Array) -> list[Any]:
    """The items of an array of strings, as bytes."""
    return [item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in array.ravel().tolist()]
