"""float16 to float32 and back."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array


def widen(array: Array) -> Array:
    """Native float16 as a new float32 array, exactly."""
    return array.astype(np.float32)


def narrow(array: Array) -> Array | None:
    """Native float32 as a new float16 array, rounded to nearest even. None if any result is not finite."""
    with np.errstate(all="ignore"):
        result = array.astype(np.float16)
    return result if np.isfinite(result).all() else None
