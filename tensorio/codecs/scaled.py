"""Integers that are divided by a scale per row, group or block."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array, regrouped


def divided(values: Array, scales: Array) -> Array:
    """`values / scales` as float32, with broadcasting. A scale of 0 gives 0."""
    with np.errstate(all="ignore"):
        quotients: Array = np.divide(values, np.where(scales == 0, np.float32(np.inf), scales), dtype=np.float32)
    return quotients


def unpacked(rows: Array, bits: int, columns: int) -> Array:
    """The first `columns` two's-complement numbers of 4, 6 or 8 bits in each row of bytes, lowest bit first."""
    # Three bytes hold a whole number of values at each of these widths.
    whole = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 3)])
    numbers = regrouped(whole.reshape(-1), 3, 8, 24 // bits, bits).reshape(len(rows), -1)[:, :columns]
    signed: Array = (numbers << 8 - bits).view(np.int8) >> 8 - bits
    return signed
