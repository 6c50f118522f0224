"""Byte strings end to end, which decode to an object array of `bytes`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from tensorio.codecs.base import Array, Codec
from tensorio.schemas import fields


class Concatenated(Codec):
    """Strings of known lengths."""

    name = "strings"
    dtype_name = "object"

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        data, array = bytes(raw), np.empty(len(self._lengths), object)
        array[:] = [data[start:stop] for start, stop in pairwise(accumulate(self._lengths, initial=0))]
        return array.reshape(shape)

    def refit(self, array: Array) -> Codec:
        return Concatenated([len(item) for item in array.flat])

    def encode(self, array: Array) -> bytes | memoryview:
        return b"".join(array.flat)


_NUMBER = np.dtype("<i4")


class OffsetStrings(Codec):
    """An int32 count n, then n + 1 int32 offsets from the start of the count, then the strings."""

    name = "strings"
    dtype_name = "object"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        count = math.prod(shape)
        head = (count + 2) * _NUMBER.itemsize
        if len(raw) < head:
            raise fields.Malformed(f"has {len(raw):,} bytes, too few for the offsets of {count:,} strings")
        stated, *offsets = np.frombuffer(raw[:head], _NUMBER).tolist()
        if stated != count:
            raise fields.Malformed(f"has {stated:,} strings, but the shape {list(shape)} needs {count:,}")
        if not all(start <= stop for start, stop in pairwise([head, *offsets, len(raw)])):
            raise fields.Malformed(f"has offsets that do not ascend within its {len(raw):,} bytes", _NUMBER.itemsize)
        return Concatenated(np.diff(offsets).tolist()).decode(raw[offsets[0] : offsets[-1]], shape)

    def encode(self, array: Array) -> bytes | memoryview:
        strings = array.ravel().tolist()
        offsets = accumulate(map(len, strings), initial=(len(strings) + 2) * _NUMBER.itemsize)
        return b"".join([np.array([len(strings), *offsets], _NUMBER).tobytes(), *strings])
