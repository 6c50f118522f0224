"""Changing dtype without destroying values."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from tensorio.codecs import half
from tensorio.codecs.base import Array
from tensorio.codecs.dtypes import BITS, DType, kind_of, name_of
from tensorio.errors import CastError


def cast(array: Array, dtype: DType, name: str) -> Array:
    """`array` as `dtype`, rounded to nearest even; the same array if it has that dtype already.

    Raises `CastError`, naming the tensor, for a finite value that would overflow, a NaN or infinity that the dtype
    lacks, and any value that an integer or bool dtype does not hold exactly.
    """
    if array.dtype == dtype and dtype.kind != "O":
        return array
    source, target = name_of(array.dtype), name_of(dtype)
    if dtype.kind == "O":
        return _as_bytes(array, name)
    if array.dtype == np.float16 and dtype == np.float32:
        return half.widen(array)
    if array.dtype == np.float32 and dtype == np.float16 and (narrowed := half.narrow(array)) is not None:
        return narrowed
    if not (kind_of(source) and kind_of(target)):
        if kind_of(source) or kind_of(target) or not np.can_cast(array.dtype, dtype):
            raise CastError(f"tensor {name!r}: {source} values cannot become {target}")
        return array.astype(dtype)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        values = array.astype(np.float32) if source in BITS else array  # exact, and all of numpy works on it
        result = values.astype(dtype)
        lost = _lost(values, result.astype(np.float32) if target in BITS else result, target)
    if lost.any():
        raise CastError(f"tensor {name!r}: {target} cannot hold the value {values[lost].flat[0]}")
    return result


def _lost(values: Array, result: Array, target: str) -> Any:
    if kind_of(target) in ("int", "bool"):
        return (result != values) | (result.astype(values.dtype) != values)
    finite = np.isfinite(values)
    lost = finite != np.isfinite(result)
    if not finite.all():
        lost |= np.isnan(values) != np.isnan(result)
    if BITS.get(target, 8) < 8:  # these have no infinity and saturate instead
        import ml_dtypes

        lost |= np.abs(values) > float(ml_dtypes.finfo(target).max)  # type: ignore[no-untyped-call]
    return lost | (values.imag != 0) if values.dtype.kind == "c" and result.dtype.kind != "c" else lost


def _as_bytes(array: Array, name: str) -> Array:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise CastError(f"tensor {name!r}: only str and bytes can be stored as strings")
    result = np.empty(len(items), object)
    result[:] = [item.encode() if isinstance(item, str) else item for item in items]
    return result.reshape(array.shape)
