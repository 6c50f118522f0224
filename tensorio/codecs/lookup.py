"""Values that are stored as indexes into a table."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array
from tensorio.codecs.blocks import in_blocks


def look_up(table: Array, indexes: Array) -> Array:
    """`table[indexes]` as a new array, for flat unsigned indexes and a table that has an entry for each."""
    result = np.empty(indexes.shape, table.dtype)
    in_blocks(indexes.size, lambda cut: table.take(indexes[cut], out=result[cut], mode="wrap"))
    return result
