"""Comparing two tensors on all their values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import accumulate, permutations
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.tensor import Tensor

MOST_AXES = 6
"""Tensors with more axes longer than 1 are not permuted."""
_CHUNK = 1 << 14
_FLUSHED_BELOW = 1e-4
"""Only types that reach below this are flushed to zero by their writers."""
_STEP_SLACK = 17 / 16
"""Quantizers that compute in float32 miss the nearest of 65,536 levels by a few hundredths of a step."""
Shape = tuple[int, ...]


class Precision(NamedTuple):
    """How far a stored value may lie from the one that it was made of."""

    relative: float = 0.0
    tiny: float = 0.0
    """The least normal magnitude. Below it precision is absolute."""
    step: float = 0.0
    """Between the levels of a quantization."""
    block: int = 0
    """If not 0, each run of so many values has its own step: `step` times its largest magnitude."""
    truncated: bool = False
    """Whether writers may truncate, which loses up to a whole unit in the last place, but only towards zero."""


class Values:
    """A tensor's values, held while they are compared. One that cannot be decoded is `opaque`, and gives its bytes."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.opaque = tensor, not tensor.codec.decodable
        self.array: Array = np.frombuffer(tensor.raw, np.uint8) if self.opaque else tensor.array()
        self.kind = "" if self.opaque else codecs.kind_of(codecs.name_of(self.array.dtype))

    @cached_property
    def precision(self) -> Precision:
        codec = self.tensor.codec
        if not self.kind:
            return Precision()
        own = _of_dtype(codec.name if codec.name in ("float16", "bfloat16") else codec.dtype_name)
        if codec.step:  # an integer was rounded once more
            return own._replace(step=codec.step * _STEP_SLACK + (self.kind == "int"))
        count, size = codec.unit or (1, 0)
        bits = math.ceil(8 * size / count) - 1  # the rest of a block is its scales
        return own._replace(step=4.4 / 2**bits, block=count) if count >= 16 and bits > 1 else own

    @cached_property
    def flushed(self) -> bool:
        """Whether the zeros may have been values below `tiny`. Not if such a value is left, or nothing else is."""
        sizes = (np.abs(chunk) for chunk in _chunks(self.array))
        least = min(float(size.min(where=size > 0, initial=np.inf)) for size in sizes)
        return self.precision.tiny < _FLUSHED_BELOW and self.precision.tiny <= least < math.inf

    def rounding(self, stored: Array, other: Array) -> Array:
        """How far some of the `stored` values may lie from the `other` ones, if they were made of those."""
        precision, size = self.precision, np.abs(stored)
        scale = np.fmax(size, precision.tiny)
        allowed: Array = scale * precision.relative
        if precision.truncated:
            unit = np.ldexp(precision.relative, np.frexp(scale)[1] - 1)
            allowed = np.where(np.abs(other) > size, unit, unit / 2)
        return np.where(size == 0, precision.tiny, allowed) if not size.all() and self.flushed else allowed

    def half_steps(self) -> Array:
        """What quantization in blocks may have moved each value by."""
        step, block = self.precision.step, self.precision.block
        largest = np.abs(self.array).reshape(-1, block).max(axis=1)
        return np.repeat(largest * (step / 2), block).reshape(self.array.shape)


@lru_cache(maxsize=64)
def _of_dtype(name: str) -> Precision:
    if codecs.kind_of(name) not in ("float", "complex"):
        return Precision()
    finfo: Any = np.finfo
    if name in codecs.BITS:
        from ml_dtypes import finfo
    info = finfo(codecs.dtype_of(name))
    unit, tiny = float(info.eps), float(info.smallest_normal)
    return Precision(unit, tiny, truncated=True) if info.bits == 16 else Precision(unit / 2, tiny)


def agreement(a: Values, b: Values, atol: float) -> tuple[Transform, float] | None:
    """The simplest transform under which `a` agrees with `b` on every value, and the largest error."""
    if a.array.size != b.array.size or bool(a.kind) != bool(b.kind) or a.opaque != b.opaque:
        return None
    if a.opaque and (a.tensor.encoding, a.tensor.shape) != (b.tensor.encoding, b.tensor.shape):
        return None
    for change in transforms(a.array.shape, b.array.shape):
        if (error := _error(a, b, change, atol)) is not None:
            return change, error
    return None


def largest_error(a: Values, b: Values) -> float | None:
    """How far apart two tensors of numbers are, under the transform that their shapes suggest and that suits best."""
    if not (a.kind and b.kind):
        return None
    changes = transforms(a.array.shape, b.array.shape)
    likely = [change for change in changes if change.before is None and change.after is None] or changes
    tried = likely[: 1 if a.array.shape == b.array.shape else 4]
    pairs = (_aligned(change, a.array, b.array) for change in tried)
    return min(max(float(_gaps(x, y).max()) for x, y in _chunks(*pair)) for pair in pairs)


@lru_cache(maxsize=1024)
def transforms(a: Shape, b: Shape) -> list[Transform]:
    """The ways from one shape to another, simplest first: a reshape, or a permutation with axes merged or split."""
    found = [Transform(after=None if a == b else b)]
    if 0 in a:
        return found
    if len(a) > 2 and a[2:] == b[2:] and 1 < b[1] < a[0] and a[1] > 1 and a[0] % b[1] == 0:
        # A grouped transposed convolution: inputs and outputs swap within each group.
        found.append(Transform((a[0] // b[1], b[1], *a[1:]), (0, 2, 1, *range(3, len(a) + 1)), b))
    if sum(size > 1 for size in a) >= sum(size > 1 for size in b):
        found += _permutations(a, b)
    else:
        found += [change.inverse(b) for change in _permutations(b, a)]
    # Where a permutation alone gives the shape, it is likelier than a reshape that scrambles the axes.
    return sorted(found, key=lambda change: (change.before, change.after) != (None, None))


def _permutations(fine: Shape, coarse: Shape) -> Iterator[Transform]:
    """Each reordering of the axes of `fine` after which merging neighbours gives `coarse`."""
    long = [axis for axis, size in enumerate(fine) if size > 1]
    short = [axis for axis, size in enumerate(fine) if size == 1]
    cuts = set(accumulate(coarse, mul)) - {1}
    for order in permutations(long) if len(long) <= MOST_AXES else ():
        sizes = [fine[axis] for axis in order]
        if list(order) == long or not cuts <= set(accumulate(sizes, mul)):
            continue
        if len(fine) == len(coarse) and sizes == [size for size in coarse if size > 1]:
            longs, shorts = iter(order), iter(short)
            yield Transform(axes=tuple(next(longs if size > 1 else shorts) for size in coarse))
        else:
            yield Transform(axes=(*order, *short), after=coarse)


def _aligned(change: Transform, a: Array, b: Array) -> tuple[Array, Array]:
    """Two arrays as views of one shape, in which values that belong together have the same index."""
    a = change._replace(after=None)(a) if change.axes else a
    return a, b.reshape(a.shape)


def _chunks(*arrays: Any) -> Any:
    wide = np.complex128 if any(array.dtype.kind == "c" for array in arrays) else np.float64
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    return np.nditer(arrays, flags, op_dtypes=[wide] * len(arrays), casting="unsafe", buffersize=_CHUNK)


def _gaps(x: Array, y: Array) -> Array:
    """The distances between values. NaN is at no distance from NaN, and infinitely far from anything else."""
    gaps: Array = np.abs(x - y)
    if np.isnan(gaps.max()):
        gaps[np.isnan(gaps)] = np.inf
        gaps[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
    return gaps


def _error(a: Values, b: Values, change: Transform, atol: float) -> float | None:
    """The largest difference, if none exceeds what is allowed."""
    x, y = _aligned(change, a.array, b.array)
    if x.dtype == y.dtype and not x.dtype.hasobject and x.size <= _CHUNK and x.tobytes() == y.tobytes():
        return 0.0
    if not a.kind:
        return 0.0 if _identical(x, y) else None
    p, q = a.precision, b.precision
    if p == q == Precision() and not atol and x.dtype.kind in "iu" and y.dtype.kind in "iu":
        return 0.0 if np.array_equal(x, y) else None  # float64 cannot tell large integers apart
    alike = p == q and not (p.block and a.tensor.encoding != b.tensor.encoding)
    if alike:  # equal inputs would have been stored as equal values
        p = q = Precision()
    steps = [_aligned(change, a.half_steps(), b.array)[0]] if p.block else []
    steps += [b.half_steps().reshape(x.shape)] if q.block else []
    fixed = atol + sum(side.step / 2 for side in (p, q) if not side.block)
    worst = 0.0
    for u, v, *slack in _chunks(x, y, *steps):
        gaps = _gaps(u, v)
        if (largest := float(gaps.max())) > fixed:
            if alike or largest == math.inf:
                return None
            if (gaps > fixed + sum(part.real for part in slack) + a.rounding(u, v) + b.rounding(v, u)).any():
                return None
        worst = max(worst, largest)
    return worst


def _identical(x: Array, y: Array) -> bool:
    """Equality for what is not numbers: text, dates and records."""
    if x.dtype.kind != y.dtype.kind and {x.dtype.kind, y.dtype.kind} - {"O", "S", "U"}:
        return False
    if x.dtype.kind in "OSU":
        return as_text(x) == as_text(y)
    return bool(np.can_cast(x.dtype, y.dtype, "equiv")) and x.astype(y.dtype).tobytes() == y.tobytes()


def as_text(array: Array) -> list[Any]:
    """The items of an array of strings, as bytes."""
    return [item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in array.ravel().tolist()]
