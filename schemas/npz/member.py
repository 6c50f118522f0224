"""The parts of a ZIP archive whose sizes are stated in one of several places."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from ..fields import Draw, Malformed, Payload, Span, View

ZIP64, PADDING = 1, 0xD935
IN_ZIP64 = 0xFFFFFFFF
STREAMED = 1 << 3
DESCRIPTOR = b"PK\7\x08"
_NPY_LENGTH = rb"\x93NUMPY(?:\x01\0(..)|[\2\3]\0(....))"


def records(extra: bytes) -> dict[int, bytes]:
    """The records of an `extra` field by id."""
    found, position = {}, 0
    while position + 4 <= len(extra):
        stop = position + 4 + int.from_bytes(extra[position + 2 : position + 4], "little")
        found[int.from_bytes(extra[position : position + 2], "little")] = extra[position + 4 : stop]
        position = stop
    return found


def extra_of(found: Mapping[int, bytes]) -> bytes:
    """The inverse of `records`."""
    return b"".join([(key | len(body) << 16).to_bytes(4, "little") + body for key, body in found.items()])


def zip64_record(numbers: Iterable[int]) -> dict[int, bytes]:
    """The record that `widened` takes these numbers from."""
    return {ZIP64: b"".join(number.to_bytes(8, "little") for number in numbers)}


@lru_cache(maxsize=256)
def padding(gap: int, alignment: int) -> bytes:
    """An `extra` that moves what follows it by `gap` bytes, or by a multiple of `alignment` more."""
    stated = alignment.to_bytes(2, "little")
    return extra_of({PADDING: stated + bytes((gap - len(extra_of({PADDING: stated}))) % alignment)})


def widened(extra: bytes, *numbers: int) -> tuple[int, ...]:
    """`size`, `compressed_size` and perhaps `offset`, each taken from the zip64 record if it says so."""
    return _from_record(extra, numbers) if IN_ZIP64 in numbers else numbers


@lru_cache(maxsize=256)  # numpy gives every member a record, and a model's layers repeat a few sizes
def _from_record(extra: bytes, numbers: tuple[int, ...]) -> tuple[int, ...]:
    record = records(extra).get(ZIP64, b"")
    if len(record) < 8 * numbers.count(IN_ZIP64):
        raise Malformed("a size or offset is left to a zip64 record, which does not hold it")
    wide = (int.from_bytes(record[at : at + 8], "little") for at in range(0, len(record), 8))
    return tuple([next(wide) if number == IN_ZIP64 else number for number in numbers])


class Contents(View):
    """A member's bytes: as many as its header says or, if it was streamed, those up to the descriptor that counts them.

    Takes the member's flags, two sizes, extra field and offset, and the `stated_sizes` and `partial` options.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__()
        self.args = args

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        flags, compressed_size, size, extra, offset, stated_sizes, partial = args
        if not flags & STREAMED:
            size = widened(extra, size, compressed_size)[1]
            return super().read(data, start, min(size, len(data) - start) if partial else size)
        stated = stated_sizes().get(offset, 0) if stated_sizes else 0  # which spares a search through the weights
        for match in re.compile(DESCRIPTOR + b"(?=.{4}(.{4}))", re.DOTALL).finditer(data, start + stated):
            if int.from_bytes(match[1], "little") == (match.start() - start) & IN_ZIP64:
                return data[start : match.start()], match.start()
        raise Malformed("the descriptor that ends this member is missing", kind="truncated", missing=1)

    def write(self, value: Any, /, *args: Any) -> Payload:
        flags, compressed_size, size, extra = args[:4]
        return super().write(value, *([] if flags & STREAMED else widened(extra, size, compressed_size)[1:]))

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return draw.binary(args[1])

    def describe(self) -> str:
        return "{1} bytes, or with bit 3 of {0} as many as the directory says"

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        contents, stop = self.read(data, start, *args)
        if match := re.match(_NPY_LENGTH, contents, re.DOTALL):
            size = match.end() + int.from_bytes(match[1] or match[2], "little")
            yield Span(start, min(start + size, stop), ".header", bytes(contents[match.end() : size]).rstrip())
            if start + size < stop:
                yield Span(start + size, stop, "", contents[size:], "payload")
