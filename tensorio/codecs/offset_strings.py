"""Byte strings behind a table of offsets."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise

import numpy as np

from tensorio.codecs.base import Array, Codec
from tensorio.schemas import fields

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
        strings, data = np.empty(count, object), bytes(raw)
        strings[:] = [data[start:stop] for start, stop in pairwise(offsets)]
        return strings.reshape(shape)

    def encode(self, array: Array) -> bytes | memoryview:
        strings = array.ravel().tolist()
        offsets = accumulate(map(len, strings), initial=(len(strings) + 2) * _NUMBER.itemsize)
        return b"".join([np.array([len(strings), *offsets], _NUMBER).tobytes(), *strings])
