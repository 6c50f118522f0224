"""Exact results on a CPU that takes denormal numbers as zero.

That mode is set per thread, by `torch.set_flush_denormal` or by loading a library that was built with `-ffast-math`.
"""

from __future__ import annotations

import sys

import numpy as np

from tensorio.codecs.base import Array

_LEAST_NORMAL = 2.0**-126
_SPACING = 2.0**-149


def flushed() -> bool:
    """Whether this thread's arithmetic flushes denormals."""
    return sys.float_info.min / 2 * 2 == 0


def to_single(values: Array) -> Array:
    """float64 values rounded to float32, in either mode. What overflows becomes infinite."""
    with np.errstate(all="ignore"):
        result = values.astype(np.float32)
    if flushed():
        tiny = np.abs(values) < _LEAST_NORMAL
        bits = result.view(np.uint32)
        bits[tiny] |= np.rint(np.abs(values[tiny]) / _SPACING).astype(np.uint32)
    return result


def to_double(values: Array) -> Array:
    """float32 values as float64, in either mode."""
    with np.errstate(all="ignore"):
        result = values.astype(np.float64)
    if flushed():
        tiny = result == 0
        result[tiny] = np.copysign((values.view(np.uint32)[tiny] & 0x7FFFFF) * _SPACING, result[tiny])
    return result
