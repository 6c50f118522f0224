"""Integers that are divided by a scale per row, group or block."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array, regrouped


def divided(values: Array, scales: Array) -> Array:
    """`values / scales` as float32, with broadcasting. A scale of 0 gives 0."""
    with np.errstate(all="ignore"):
        quotients: Array = np.divide(values, np.where(scales == 0, np.float32(np.inf), scales), dtype=np.float32)
    return quotients


def from_blocks(rows: Array, scales: Array, bits: int, block: int, columns: int) -> Array:
    """Rows of packed two's-complement numbers, lowest bit first, with one scale for each `block` of a row."""
    width = scales.shape[1] * block
    whole = np.zeros((len(rows), width * bits // 8), np.uint8)
    whole[:, : rows.shape[1]] = rows
    numbers = regrouped(whole.reshape(-1), 3, 8, 24 // bits, bits)[: len(rows) * width]
    signed = (numbers << 8 - bits).view(np.int8) >> 8 - bits
    values = divided(signed.reshape(*scales.shape, block), scales[..., None])
    return np.ascontiguousarray(values.reshape(-1, width)[:, :columns])
