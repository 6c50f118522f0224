"""Values that are stored as protobuf varints, one after another."""

from __future__ import annotations

import math

import numpy as np

from tensorio.codecs.base import Array, Codec, bytes_of, plain, storage
from tensorio.codecs.dtypes import BITS
from tensorio.schemas import fields, protobuf

_BLOCK = 1 << 16


class Varints(Codec):
    """The low bits of each number are those of a value. For 2-bit and 4-bit types they are a byte of packed values."""

    name = "varints"

    def __init__(self, dtype_name: str) -> None:
        self.dtype_name = dtype_name
        self._bits = BITS.get(dtype_name, 8)
        self._inner = plain(dtype_name) if self._bits == 6 else storage(dtype_name)
        self._unsigned = np.dtype(f"<u{self._inner.size(1)}")

    def entries(self, count: int) -> int:
        """How many numbers hold `count` values."""
        return self._inner.size(count) // self._unsigned.itemsize

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        numbers, needed = decode(raw, self._unsigned), self.entries(math.prod(shape))
        if len(numbers) != needed:
            raise fields.Malformed(f"has {len(numbers):,} numbers, but the shape {list(shape)} needs {needed:,}")
        if self.dtype_name == "bool":
            return numbers.astype(bool).reshape(shape)
        if self._bits == 6:
            numbers &= 63
        if self._inner.is_view:
            return numbers.view(self.dtype).reshape(shape)
        return self._inner.decode(bytes_of(numbers), shape)

    def numbers(self, array: Array) -> Array:
        """The numbers that stand for some values: integers as they are, and the bits of anything else."""
        if array.dtype.kind in "iu":
            return array.ravel()
        return np.frombuffer(self._inner.encode(array), self._unsigned)

    def encode(self, array: Array) -> bytes | memoryview:
        numbers = self.numbers(array)
        return b"".join([_encode(numbers[start : start + _BLOCK]) for start in range(0, len(numbers), _BLOCK)])


def _encode(numbers: Array) -> bytes:
    """The shortest varint for each integer. A negative one takes ten bytes."""
    unsigned = numbers.astype(np.uint64)
    widest = max(-(-int(unsigned.max()).bit_length() // 7), 1)
    rests = unsigned[:, None] >> np.arange(0, 7 * widest, 7, dtype=np.uint64)
    written = rests > 0
    written[:, 0] = True
    groups = rests.astype(np.uint8) & 127 | (rests > 127).view(np.uint8) << 7
    return bytes(groups[written])


def decode(raw: memoryview, dtype: np.dtype[np.unsignedinteger]) -> Array:
    """The low bits of each varint, as a new array of an unsigned dtype."""
    stored = np.frombuffer(raw, np.uint8)
    blocks, start = [np.empty(0, dtype)], 0
    while start < len(stored):
        block = stored[start : start + _BLOCK]
        edges = np.flatnonzero(np.concatenate([[True], block < 128]))
        starts, widths = edges[:-1], np.diff(edges)
        if not len(starts) or (widest := int(widths.max())) > protobuf.MAX_VARINT_BYTES:
            bad = start + (int(starts[widths.argmax()]) if len(starts) else 0)
            protobuf.read_varint(raw, bad, len(raw))  # raises
        values, widths = (block.take(starts, mode="clip") & 127).astype(dtype), widths.astype(np.uint8)
        for index in range(1, min(widest, -(-8 * dtype.itemsize // 7))):
            bits = (block[index:].take(starts, mode="clip") & 127) * (widths > index).view(np.uint8)
            values |= bits.astype(dtype, copy=False) * dtype.type(1 << 7 * index)
        blocks.append(values)
        start += int(edges[-1])
    return np.concatenate(blocks)
