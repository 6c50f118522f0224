"""The parser for a `Rope`, such as a file that is not in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tensorio.compiler.parser import Parser
from tensorio.compiler.runtime import Mismatch
from tensorio.schemas import fields

_EMPTY = memoryview(b"")
_MARGIN = 256
"""A leaf that ends this far before the edge of the buffer cannot have depended on that edge."""


class WindowedParser(Parser):
    """`buffer` holds the bytes from `first` to `edge`, and is replaced whenever a field would pass its edge.

    `first <= pos` always holds, and `edge` is never beyond the end of the data that the current field may see.
    """

    reserved = (*Parser.reserved, "buffer", "first", "edge", "end")

    def body(self, schema: fields.Schema) -> None:
        self.end = "end"
        self.line("end = len(data)")
        self.line(self._forget())
        super().body(schema)

    def jumped(self) -> None:
        self.step(f"if pos < first: {self._forget()}")

    def _forget(self) -> str:
        """Nothing is read until a field needs it, since a schema may be all payload."""
        return f"buffer, first, edge = {self.constant(_EMPTY, 'no_bytes')}, pos, pos"

    def _refill(self, size: str) -> str:
        return f"buffer, first, edge = {self.constant(_window, 'window_at')}({self.data}, pos, {size})"

    def _need(self, size: str) -> str:
        return f"if pos + {size} > edge: {self._refill(size)}"

    def _need_margin(self) -> str:
        return f"if pos + {2 * _MARGIN} > edge < {self.end}: {self._refill('0')}"

    @contextmanager
    def narrowed(self, stop: str) -> Iterator[None]:
        saved, outer_end = self.assign("outer", "buffer, first, edge"), self.end
        self.line(f"if edge > {stop}: buffer, edge = buffer[:{stop} - first], {stop}")
        self.end = stop
        yield
        self.end = outer_end
        self.step(f"buffer, first, edge = {saved}")

    def unpacking(self, targets: str, unpack: str, size: str) -> list[str]:
        return [self._need(size), f"{targets} {unpack}(buffer, pos - first)", f"pos += {size}"]

    def byte(self) -> str:
        self.step(self._need("1"))
        return "buffer[pos - first]"

    def ahead(self, size: str) -> str:
        self.refuse(f"{size} < 0")
        self.step(self._need(size))
        return f"buffer[pos - first:pos - first + {size}]"

    def goes_on(self, field: fields.Repeat, hint: str) -> str:
        near, far = self.constant(field.ahead.match, f"more_{hint}"), self.constant(field.goes_on, f"more_{hint}")
        # The byte before the position must be in sight, or `\A` would match at the start of every buffer.
        return f"{near}(buffer, pos - first) if first < pos <= edge - {_MARGIN} else {far}({self.data}, pos)"

    def reading(self, field: fields.Field, args: Sequence[str]) -> str:
        if field.takes_rope:
            return super().reading(field, args)
        read = self.constant(partial(_read_near, field), f"read_{type(field).__name__}")
        return f"{read}({', '.join(['buffer', 'first', f'edge == {self.end}', self.data, 'pos', *args])})"

    def field(self, field: fields.Field, args: Sequence[str], hint: str) -> str:
        if not field.takes_rope:
            self.step(self._need_margin())
        return super().field(field, args, hint)


def _window(data: fields.Data, position: int, size: int) -> tuple[memoryview, int, int]:
    """At least `size` bytes. With a size of 0, enough for a few small fields, if there are any."""
    if size and position + size > len(data):  # before a damaged size has the rest of the file read
        raise Mismatch
    buffer, first = fields.window_of(data, position, size or 2 * _MARGIN)
    return buffer, first, first + len(buffer)


def _read_near(
    field: fields.Field, buffer: memoryview, first: int, whole: bool, data: fields.Data, start: int, *args: object
) -> tuple[object, int]:
    """Read a leaf from the buffer at hand if it lies well within it, or if the buffer has the `whole` rest."""
    if first <= start < first + len(buffer):
        try:
            value, stop = field.read(buffer, start - first, *args)
            if whole or stop + _MARGIN <= len(buffer):
                return value, first + stop
        except fields.Malformed:
            pass
    return field.read_from(data, start, *args)
