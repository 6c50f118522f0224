"""The bytes behind a tree of records. They may be a file that is read a window at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ...fields.base import Malformed, short
from ...fields.rope import Data, Payload, joined, window_of
from .wire import DELIMITED, MAX_DEPTH, MAX_VARINT_BYTES, SMALL, Extent, Framed, frame

if TYPE_CHECKING:
    from .messages import Message


class Origin:
    """What a `message` was parsed from. With `partial`, the data may be cut off. Positions count from its start."""

    def __init__(self, message: Message, data: Data, start: int = 0, partial: bool = False) -> None:
        self.message = message
        self.data = data
        self.size = len(data)
        self.partial = partial
        self.root: list[Extent] = [(start, self.size)]
        self.surplus: Payload = b""
        self.translate: Callable[[Malformed], Exception] = lambda error: error
        """Turns damage that is found after parsing into the error that its owner raises."""
        self._window = memoryview(b""), 0

    def window(self, start: int, least: int) -> tuple[memoryview, int]:
        """As `Rope.window`. The last one is kept, since the next field is likely in it."""
        buffer, base = self._window
        if not base <= start <= base + len(buffer) - least:
            buffer, base = self._window = window_of(self.data, start, least)
        return buffer, base

    def piece(self, start: int, stop: int) -> Data:
        """Some of the bytes: read if they are few, and otherwise left where they are."""
        if stop - start >= SMALL:
            return self.data[start:stop]
        buffer, base = self.window(start, stop - start)
        return buffer[start - base : stop - base]

    def read(self, start: int, stop: int) -> memoryview:
        return joined(self.piece(start, stop))

    def frame(self, start: int, stop: int) -> Framed:
        """As `wire.frame`. Of a value that has a length, nothing is read."""
        least, stop = 2 * MAX_VARINT_BYTES, min(stop, self.size)
        while True:
            buffer, base = self.window(start, least)
            edge = base + len(buffer)
            try:
                key, _, first, last = frame(buffer, start - base, min(stop, edge) - base)
                return key, start, base + first, base + last
            except Malformed as error:
                if not error.missing or edge >= stop:
                    error.offset = base + (error.offset or 0)
                    raise
            least = 4 * (edge - start)  # a group, whose end is found only by reading all of it

    def frames(self, start: int, stop: int) -> Iterator[Framed]:
        """The fields of the message from `start` to `stop`, which may lie past the end of cut-off data."""
        cut = self.partial and stop > self.size
        stop, edge = min(stop, self.size), 0
        try:
            while start < stop:
                if start + 2 > edge:
                    buffer, base = self.window(start, 2)
                    edge = base + len(buffer)
                key = buffer[start - base]
                # The commonest field has a key of one byte and a length of one.
                if key & 0x87 == DELIMITED and key > 7 and start + 1 < stop and buffer[start + 1 - base] < 128:
                    field = key, start, start + 2, start + 2 + buffer[start + 1 - base]
                else:
                    field = self.frame(start, stop)
                if field[3] > stop and not (cut and field[0] & 7 == DELIMITED):
                    raise short(field[3] - field[2], stop - field[2], start)
                yield field
                start = field[3]
        except Malformed as error:
            if not (cut and error.missing):
                raise

    def fault(self, error: Malformed) -> Exception:
        """The exception for an error within the outermost message, which was whole: so nothing was truncated."""
        kind = "malformed" if error.missing else error.kind
        return self.translate(Malformed(str(error), error.offset, field=self.path_to(error.offset or 0), kind=kind))

    def path_to(self, offset: int) -> str:
        """The path of the innermost known field that starts at or holds an offset."""
        message, (start, stop), steps = self.message, self.root[0], list[str]()
        counts: Counter[int] = Counter()
        with suppress(Malformed):
            while start <= offset and len(steps) <= MAX_DEPTH:
                key, _, first, last = self.frame(start, stop)
                if last <= offset:
                    start = last
                    counts[key] += 1
                    continue
                if not (member := message.by_key.get(key)):
                    break
                steps.append(f".{member.name}[{counts[key]}]" if member.rule == "repeated" else f".{member.name}")
                if member.scalar:
                    break
                message, start, stop, counts = member.message, first, last, Counter()
        return "".join(steps)
