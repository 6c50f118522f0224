"""Values that are stored as indexes into a table."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array, Codec
from tensorio.codecs.blocks import in_blocks, scratch


def look_up(table: Array, indexes: Array) -> Array:
    """`table[indexes]` as a new array, for flat unsigned indexes and a table that has an entry for each."""
    result = np.empty(indexes.shape, table.dtype)

    def look_up_block(cut: slice) -> None:
        out = result[cut]
        wide = scratch.indexes[: len(out)]
        wide[...] = indexes[cut]
        table.take(wide, out=out, mode="wrap")

    in_blocks(indexes.size, look_up_block)
    return result


class Codebook(Codec):
    name = "codebook"
    dtype_name = "float32"
    unit = (1, 1)

    def __init__(self, table: memoryview) -> None:
        self._table = table

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return look_up(np.frombuffer(self._table, "<f4"), np.frombuffer(raw, np.uint8)).reshape(shape)
