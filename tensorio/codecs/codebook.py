"""Values that are stored as one-byte indexes into 256 float32."""

from __future__ import annotations

import numpy as np

from tensorio.codecs.base import Array, Codec
from tensorio.codecs.lookup import look_up


class Codebook(Codec):
    name = "codebook"
    dtype_name = "float32"
    unit = (1, 1)

    def __init__(self, table: memoryview) -> None:
        self._table = table

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return look_up(np.frombuffer(self._table, "<f4"), np.frombuffer(raw, np.uint8)).reshape(shape)
