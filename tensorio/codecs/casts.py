"""Changing dtype without destroying values."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from tensorio.codecs import denormals, half
from tensorio.codecs.base import Array
from tensorio.codecs.blocks import in_blocks, scratch
from tensorio.codecs.dtypes import BITS, DType, kind_of, name_of
from tensorio.errors import CastError


def cast(array: Array, dtype: DType, name: str) -> Array:
    """`array` as `dtype`, rounded to nearest even; the same array if it has that dtype already.

    Raises `CastError`, naming the tensor, for a finite value that would overflow, a NaN or infinity that the dtype
    lacks, and any integer, or value for an integer or bool dtype, that is not held exactly.
    """
    if array.dtype == dtype and dtype.kind != "O":
        return array
    if dtype.kind == "O":
        return _as_bytes(array, name)
    if array.dtype == np.float16 and dtype == np.float32:
        return half.widen(array)
    if array.dtype == np.float32 and dtype == np.float16 and (narrowed := half.narrow(array)) is not None:
        return narrowed
    source, target = name_of(array.dtype), name_of(dtype)
    if not (kind_of(source) and kind_of(target)):
        if kind_of(source) or kind_of(target) or not np.can_cast(array.dtype, dtype):
            raise CastError(f"tensor {name!r}: {source} values cannot become {target}")
        return array.astype(dtype)
    if source == target:  # only the byte order differs
        return array.astype(dtype)
    # numpy calls int64 to float64 safe, although it rounds.
    rounds = array.itemsize == 8 and dtype.kind in "fc"
    if array.dtype.kind in "biu" and target not in BITS and np.can_cast(array.dtype, dtype) and not rounds:
        return array.astype(dtype)
    if source == "bfloat16" and target in ("float16", "float32"):
        return cast(array.astype(np.float32), dtype, name)
    if array.dtype == np.float16 and target == "bfloat16":
        return cast(half.widen(array), dtype, name)
    if array.dtype == np.float32 and target == "bfloat16" and array.size and _within(array, 3e38):
        return array.astype(dtype)
    if source in ("float32", "float16", "bfloat16") and target.startswith("float8_e") and "e8m0" not in target:
        singles = cast(array, np.dtype(np.float32), name)
        if array.size and _within(singles, _largest(target)):
            return _to_float8(singles, dtype)
    if kind_of(source) == "complex" and kind_of(target) != "complex":  # numpy would warn, and drop the imaginary part
        if (imaginary := array.imag != 0).any():
            raise CastError(f"tensor {name!r}: {target} cannot hold the value {array[imaginary].flat[0]}")
        return cast(array.real.copy(), dtype, name)
    with np.errstate(all="ignore"):
        values = array.astype(np.float32) if source in BITS else array  # exact, and all of numpy works on it
        result = _rounded(values, dtype, target)
        lost = _lost(values, result.astype(np.float32) if target in BITS else result, target)
    if lost.any():
        raise CastError(f"tensor {name!r}: {target} cannot hold the value {values[lost].flat[0]}")
    return result


def _rounded(values: Array, dtype: DType, target: str) -> Array:
    pair = name_of(values.dtype), target
    if pair == ("float64", "float32"):
        values = denormals.to_single(values)
    elif pair == ("float32", "float64"):
        values = denormals.to_double(values.astype(np.float32, copy=False))
    elif target in BITS and kind_of(target) == "float" and values.dtype.kind in "fiu" and pair[0] != "float32":
        values = _single_to_odd(values.astype(np.float64, copy=False))
    return values.astype(dtype, copy=False)


def _single_to_odd(values: Array) -> Array:
    """float32 values that round to any narrower type as `values` do. ml_dtypes alone would round twice."""
    single = denormals.to_single(values)
    back, bits = denormals.to_double(single), single.view(np.uint32)
    inexact = (back != values) & np.isfinite(values)
    bits -= inexact & (np.abs(back) > np.abs(values))
    bits |= inexact
    return single


def _to_float8(singles: Array, dtype: DType) -> Array:
    """By a table of the upper 16 bits, the last of which is set if any lower one is. That settles every rounding."""
    bits, table = singles.ravel().view(np.uint32), _float8_table(dtype)
    result = np.empty(bits.size, np.uint8)

    def look_up_block(cut: slice) -> None:
        upper = (bits[cut] & 0xFFFF) + 0xFFFF
        upper |= bits[cut]
        indexes = np.right_shift(upper, 16, out=scratch.indexes[: len(upper)], casting="unsafe")
        table.take(indexes, out=result[cut], mode="wrap")

    in_blocks(bits.size, look_up_block)
    return result.view(dtype).reshape(singles.shape)


@cache
def _float8_table(dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).astype(dtype).view(np.uint8)


def _largest(dtype_name: str) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype_name).max)  # type: ignore[no-untyped-call]


def _within(array: Array, bound: float) -> bool:
    with np.errstate(all="ignore"):
        return bool(-bound < array.min() and array.max() < bound)


def _lost(values: Array, result: Array, target: str) -> Any:
    if values.dtype.kind in "iu" and result.dtype.kind == "c":
        result = result.real
    if kind_of(target) in ("int", "bool") or values.dtype.kind in "iu":
        return (result != values) | (result.astype(values.dtype) != values)
    finite = np.isfinite(values)
    lost = finite != np.isfinite(result)
    if not finite.all():
        lost |= np.isnan(values) != np.isnan(result)
    if BITS.get(target, 8) < 8:  # these have no infinity and saturate instead
        lost |= np.abs(values) > _largest(target)
    return lost


def _as_bytes(array: Array, name: str) -> Array:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise CastError(f"tensor {name!r}: only str and bytes can be stored as strings")
    result = np.empty(len(items), object)
    try:
        result[:] = [item.encode() if isinstance(item, str) else item for item in items]
    except UnicodeEncodeError as error:
        raise CastError(f"tensor {name!r}: {error}") from None
    return result.reshape(array.shape)
