"""Byte strings of known lengths, end to end."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from tensorio.codecs.base import Array, Codec


class Pieces(Codec):
    """Decodes to an object array of `bytes`."""

    name = "strings"
    dtype_name = "object"

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        data, array = bytes(raw), np.empty(len(self._lengths), object)
        array[:] = [data[start:stop] for start, stop in pairwise(accumulate(self._lengths, initial=0))]
        return array.reshape(shape)

    def refit(self, array: Array) -> Codec:
        return Pieces([len(item) for item in array.flat])

    def encode(self, array: Array) -> bytes | memoryview:
        return b"".join(array.flat)
