"""dtypes by name. `ml_dtypes` is slow to import, so it is loaded only when values of its types are touched."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tensorio.errors import Error

DType: TypeAlias = np.dtype[Any]

BITS = {
    "bfloat16": 16,
    **dict.fromkeys(["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"], 8),
    **dict.fromkeys(["float6_e2m3fn", "float6_e3m2fn"], 6),
    **dict.fromkeys(["float4_e2m1fn", "int4", "uint4"], 4),
    **dict.fromkeys(["int2", "uint2"], 2),
}
"""The types that come from `ml_dtypes`, with the bits that one value takes in a file."""


def dtype_of(spec: Any) -> DType:
    """`np.dtype(spec)`, also for the names in `BITS`."""
    if isinstance(spec, str) and spec in BITS:
        import ml_dtypes

        spec = getattr(ml_dtypes, spec)
    try:
        return np.dtype(spec)  # type: ignore[no-any-return]
    except (TypeError, ValueError):
        raise Error(f"{spec!r} is not a dtype") from None


@lru_cache(maxsize=256)
def name_of(dtype: DType) -> str:
    """`dtype.name`, which numpy is slow to work out."""
    return dtype.name


def kind_of(name: str) -> str:
    """ "float", "int", "complex" or "bool" for a dtype name; "" for text, records and the rest."""
    name = name.removeprefix("u").replace("bfloat", "float")
    return next((kind for kind in ("float", "int", "complex", "bool") if name.startswith(kind)), "")
