"""Protocol Buffers on the wire: varints, the framing of fields, and scalar types."""

from __future__ import annotations

import operator
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from ...fields.base import Malformed, short
from ...fields.rope import Payload, Rope
from ...fields.text import text_of, utf8

VARINT, EIGHT_BYTES, DELIMITED, GROUP, END_GROUP, FOUR_BYTES = range(6)
MAX_DEPTH = 100
"""How deep messages and groups may nest, as in the reference parser."""
MAX_VARINT_BYTES = 10
"""The longest varint, which holds 64 bits."""
LONG = 1 << 14
"""The least number whose varint has over two bytes."""
SMALL = 4096
"""Fewer bytes are copied, and more are left where they lie."""

_BUFFERS = {bytes, memoryview}
_MASK = (1 << 64) - 1

Extent = tuple[int, int]
"""Where some bytes start and stop."""
Framed = tuple[int, int, int, int]
"""A field's key, its start, and where its value starts and stops."""


def read_varint(data: bytes | memoryview, start: int, stop: int) -> tuple[int, int]:
    """The unsigned number at `start`, and the position after it. Bits beyond 64 are dropped."""
    value = shift = 0
    position = start
    while position < stop:
        byte = data[position]
        position += 1
        if byte < 128:
            return (value | byte << shift) & _MASK, position
        value |= (byte - 128) << shift
        shift += 7
        if shift == 7 * MAX_VARINT_BYTES:
            raise Malformed(f"has a varint of more than {MAX_VARINT_BYTES} bytes", start)
    raise short(stop - start + 1, stop - start, start)


def varint(number: int) -> bytes:
    """The shortest varint for a number. A negative one takes ten bytes."""
    number &= _MASK
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def too_deep(offset: int | None) -> Malformed:
    return Malformed(f"is nested deeper than the limit of {MAX_DEPTH} messages", offset)


def check_depth(depth: int, offset: int | None) -> None:
    if depth > MAX_DEPTH:
        raise too_deep(offset)


def frame(data: bytes | memoryview, start: int, stop: int, depth: int = 0) -> Framed:
    """The field at `start`. Its value may pass `stop`: that is for the caller to check."""
    key, first = read_varint(data, start, stop)
    form = key & 7
    if not 8 <= key < 1 << 32:
        raise Malformed(f"has the field number {key >> 3}, which no field can have", start)
    if form == DELIMITED:
        size, first = read_varint(data, first, stop)
        return key, start, first, first + size
    if form == VARINT:
        return key, start, first, read_varint(data, first, stop)[1]
    if form in (FOUR_BYTES, EIGHT_BYTES):
        return key, start, first, first + (4 if form == FOUR_BYTES else 8)
    if form != GROUP:
        raise Malformed(f"has the wire type {form}, which starts no field", start)
    check_depth(depth + 1, start)
    position = first
    while (inner := read_varint(data, min(position, stop), stop))[0] != key - GROUP + END_GROUP:
        position = frame(data, position, stop, depth + 1)[3]
    return key, start, first, inner[1]


@cache
def pattern_of(key: int, is_row: bool) -> re.Pattern[bytes]:
    """What matches one scalar field with this key, its value being the last group; or else a row of such fields.

    Strings whose length takes over a byte do not match.
    """
    group = b"(?:" if is_row else b"("
    value = {
        VARINT: rb"%s[\x80-\xff]{0,9}[\x00-\x7f])" % group,
        FOUR_BYTES: b"%s.{4})" % group,
        EIGHT_BYTES: b"%s.{8})" % group,
        DELIMITED: b"|".join(rb"\x%02x%s.{%d})" % (size, group, size) for size in range(128)),
    }[key & 7]
    field = b"%s(?:%s)" % (re.escape(varint(key)), value)
    # The matcher needs memory for each repetition.
    return re.compile(b"(?:%s){1,4096}" % field if is_row else field, re.DOTALL)


def concatenated(parts: Sequence[Payload]) -> Payload:
    """Parts end to end: joined if they are small, else left where they are."""
    if sum(map(len, parts)) < SMALL and _BUFFERS.issuperset(map(type, parts)):
        return b"".join(parts)  # type: ignore[arg-type]
    return Rope(parts)


class ScalarType(NamedTuple):
    """A type that is not a message."""

    form: int
    """The wire type."""
    default: Any
    decode: Callable[[memoryview], Any]
    encode: Callable[[Any], Payload]

    def items(self, run: memoryview, base: int) -> Iterator[tuple[int, memoryview]]:
        """The position and the bytes of each number of a packed run, which lies at `base`."""
        start, width = 0, 4 if self.form == FOUR_BYTES else 8
        while start < len(run):
            try:
                after = read_varint(run, start, len(run))[1] if self.form == VARINT else start + width
            except Malformed as error:
                error.offset = base + start
                raise
            if after > len(run):
                raise Malformed(f"has packed numbers that do not end on a multiple of {width} bytes", base + start)
            yield base + start, run[start:after]
            start = after


def _integer(bits: int, is_signed: bool) -> ScalarType:
    low = -(1 << bits - 1) if is_signed else 0

    def decode(raw: memoryview) -> int:
        if len(raw) == 1:
            return raw[0]
        return (read_varint(raw, 0, len(raw))[0] - low) % (1 << bits) + low

    def encode(value: Any) -> bytes:
        if not 0 <= (number := operator.index(value)) - low < 1 << bits:
            raise ValueError(f"{number} does not fit {bits} bits")
        return varint(number)

    return ScalarType(VARINT, 0, decode, encode)


def _real(form: int, layout: struct.Struct) -> ScalarType:
    return ScalarType(form, 0.0, lambda raw: layout.unpack(raw)[0], layout.pack)


SCALARS = {
    "int32": _integer(32, is_signed=True),
    "int64": _integer(64, is_signed=True),
    "uint64": _integer(64, is_signed=False),
    "float": _real(FOUR_BYTES, struct.Struct("<f")),
    "double": _real(EIGHT_BYTES, struct.Struct("<d")),
    "string": ScalarType(DELIMITED, "", text_of, utf8),
    "bytes": ScalarType(
        DELIMITED, b"", lambda raw: raw, lambda value: value if isinstance(value, Rope) else memoryview(value).cast("B")
    ),
}
