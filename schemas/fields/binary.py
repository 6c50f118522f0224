"""Binary leaves: payloads that are not copied, and values that stock construct does not rebuild exactly."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, overload

from construct import FormatField, SizeofError

from .base import FOLDED, Context, Detail, Draw, Field, Malformed, Schema, Span, Stream, short
from .control import Mapped
from .expressions import PARTIAL, STRICT
from .rope import Data, Payload, Rope, gathered, window_of
from .streams import window


def _payload(value: Any) -> Payload:
    return value if isinstance(value, bytes | Rope) else memoryview(value).cast("B")


class View(Field):
    """`size` bytes, or all that remain, as a slice of the input: they are neither read nor copied.

    Builds from any buffer or a `Rope`. When parsing with `partial=True`, it holds what there is before a cut.
    """

    mark = "payload"
    takes_rope = True

    def __init__(self, size: Any = None) -> None:
        super().__init__(*([] if size is None else [size]))

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        left = len(data) - start
        size = args[0] if args else left
        if size < 0:
            raise Malformed(f"has the negative size {size}")
        if size > left:
            raise short(size, left)
        return data[start : start + size], start + size

    def write(self, value: Any, /, *args: Any) -> Payload:
        payload = _payload(value)
        if args and len(payload) != args[0]:
            raise Malformed(f"must be {args[0]:,} bytes, not {len(payload):,}")
        return payload

    def draw(self, draw: Draw, /, *args: Any) -> object:
        return draw.binary(args[0] if args else draw.count(16))

    def describe(self) -> str:
        return "{0} bytes" if self.args else "bytes to the end"

    def _parse(self, stream: Stream, context: Context, path: str) -> Any:
        start = stream.tell()
        try:
            return super()._parse(stream, context, path)
        except Malformed as error:
            if not (error.missing and PARTIAL(context)):
                raise
        data, base = window(stream)
        stream.seek(start + self.arguments(context)[0])  # past the end, so that later fields tell their true places
        return data[start - base :]

    def _sizeof(self, context: Context, path: str) -> int:
        try:
            return int(self.arguments(context)[0])
        except LookupError:
            raise SizeofError(path=path) from None


class Filler(View):
    """`size` bytes that mean nothing and are kept. If none are given, or the size has changed, they are zeros."""

    mark = ""

    def __init__(self, size: Any) -> None:
        super().__init__(size)
        self.flagbuildnone = True

    def write(self, value: Any, /, *args: Any) -> Payload:
        size: int = args[0]
        return _payload(value) if value is not None and len(value) == size else bytes(max(size, 0))

    def draw(self, draw: Draw, /, *args: Any) -> object:
        return draw.binary(args[0]) if draw.unusual else self.write(None, *args)


class Surplus(Field):
    """The end of the data. Bytes beyond it are an error, or are kept when parsing with `strict=False`."""

    takes_rope = True

    def __init__(self) -> None:
        super().__init__(STRICT)
        self.flagbuildnone = True

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        if args[0] and start < len(data):
            raise Malformed(f"{len(data) - start:,} bytes follow the end of the data", kind="surplus-bytes")
        return data[start:], len(data)

    def write(self, value: Any, /, *args: Any) -> Payload:
        return b"" if value is None else _payload(value)

    def draw(self, draw: Draw, /, *args: Any) -> object:
        return b""

    def describe(self) -> str:
        return "end of file"


class StringTable(Sequence[bytes]):
    """Length-prefixed byte strings, split only when one is read."""

    def __init__(self, raw: Payload, length: int, prefix: struct.Struct) -> None:
        self.raw = raw
        self.prefix = prefix
        self._length = length

    @cached_property
    def _items(self) -> list[bytes]:
        raw, unpack, width = bytes(self.raw), self.prefix.unpack_from, self.prefix.size
        stop = 0
        return [raw[stop + width : (stop := stop + width + unpack(raw, stop)[0])] for _ in range(self._length)]

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> bytes: ...
    @overload
    def __getitem__(self, index: slice) -> list[bytes]: ...
    def __getitem__(self, index: int | slice) -> bytes | list[bytes]:
        return self._items[index]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._items == list(other)

    def __repr__(self) -> str:
        return f"<{self._length:,} strings>"


class Strings(Field):
    """`count` byte strings, each after its length, as a `StringTable`. `length` is an unsigned integer field."""

    takes_rope = True

    def __init__(self, count: Any, length: Any) -> None:
        super().__init__(count)
        self.prefix = struct.Struct(length.fmtstr)

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        count, width, unpack = args[0], self.prefix.size, self.prefix.unpack_from
        if count * width > len(data) - start:
            raise short(count * width, len(data) - start)
        position, left, reached = start, count, start
        while left and position + width <= len(data):
            # No gap is left between windows, since the strings are wanted too.
            resume = min(position, reached)
            buffer, first = window_of(data, resume, position + width - resume)
            reached = first + len(buffer)
            offset, done = position - first, 0
            try:
                for done in range(left):  # noqa: B007
                    offset += unpack(buffer, offset)[0] + width
                done = left
            except (struct.error, OverflowError):  # the end of this window
                pass
            position, left = first + offset, left - done
        if left or position > len(data):
            raise short(position + (width if left else 0) - start, len(data) - start)
        return StringTable(gathered(data, start, position), count, self.prefix), position

    def write(self, value: Any, /, *args: Any) -> Payload:
        if len(value) != args[0]:
            raise Malformed(f"must hold {args[0]:,} strings, not {len(value):,}")
        if isinstance(value, StringTable) and value.prefix.format == self.prefix.format:
            return value.raw
        return b"".join([self.prefix.pack(len(item)) + item for item in value])

    def draw(self, draw: Draw, /, *args: Any) -> object:
        return [draw.text().encode() for _ in range(args[0])]

    def describe(self) -> str:
        order = "big" if self.prefix.format[0] == ">" else "little"
        return f"{{0}} strings, each a uint{8 * self.prefix.size} ({order}-endian) byte count and then the bytes"

    def outline(self, data: Data, start: int, stop: int, detail: Detail, /, *args: Any) -> Iterator[Span]:
        """A span for each string with its length. A string that is cut off is a payload."""
        position = folded = start
        for index in range(args[0]):
            if position < stop and not detail.wants(index, position, stop):  # the list was read whole, up to `stop`
                yield Span(folded, stop, "", None, FOLDED)
                return
            first = end = position + self.prefix.size
            if first <= len(data):
                end += self.prefix.unpack(gathered(data, position, first))[0]
            if end > len(data) or detail.wants(index, position, end):
                if folded < position:
                    yield Span(folded, position, "", None, FOLDED)
                if end > len(data):
                    yield Span(position, len(data), f"[{index}]", data[position:], "payload")
                    raise short(end - position, len(data) - position)
                yield Span(position, end, f"[{index}]", str(gathered(data, first, end), "utf-8", "surrogateescape"))
                folded = end
            position = end
        if folded < position:
            yield Span(folded, position, "", None, FOLDED)


class DotNetString(Field):
    """UTF-8 text after its length in UTF-16 code units, as .NET's `BinaryWriter` writes a count and a `char[]`."""

    def __init__(self, length: Any) -> None:
        super().__init__()
        self.prefix = struct.Struct(length.fmtstr)

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        first = start + self.prefix.size
        try:
            (units,) = self.prefix.unpack_from(data, start)
        except struct.error:
            raise short(self.prefix.size, len(data) - start) from None
        raw = data[first : first + units].tobytes()
        if len(raw) == units and raw.isascii():
            return raw.decode(), first + units
        if units < 0:
            raise Malformed(f"has the negative length {units}")
        # A unit is at most three bytes. An invalid byte becomes one lone surrogate, so it counts 1 and survives.
        text = str(data[first : first + 3 * units + 1], "utf-8", "surrogateescape") if len(raw) == units else ""
        wide = text.encode("utf-16-le", "surrogatepass")[: 2 * units]
        if len(wide) < 2 * units:
            raise short(max(units, len(data) - first + 1), len(data) - first)
        whole = wide.decode("utf-16-le", "surrogatepass")
        if not text.startswith(whole):
            raise Malformed(f"has the length {units}, which ends inside a character")
        return whole, first + len(whole.encode("utf-8", "surrogateescape"))

    def write(self, value: Any, /, *args: Any) -> Payload:
        units = len(value) if value.isascii() else len(value.encode("utf-16-le", "surrogatepass")) // 2
        return self.prefix.pack(units) + str.encode(value, "utf-8", "surrogateescape")

    def draw(self, draw: Draw, /, *args: Any) -> object:
        return draw.text()

    def describe(self) -> str:
        count = f"int{8 * self.prefix.size}{'be' if self.prefix.format[0] == '>' else 'le'}"
        return f"{count} count of UTF-16 code units, then UTF-8 until the count is met (a 4-byte sequence counts 2)"

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        text, stop = self.read(data, start)
        first = start + self.prefix.size
        yield Span(start, first, ".length", self.prefix.unpack_from(data, start)[0], "length", self.prefix.pack)
        yield Span(first, stop, "", text, "text")


class _NaN(float):
    """A NaN that remembers its bits, which passing through a double can change."""

    bits = 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _NaN) and self.bits == other.bits

    __hash__ = float.__hash__


_SINGLE, _WORD = struct.Struct("<f"), struct.Struct("<I")


@lru_cache(maxsize=256)
def _from_bits(bits: int) -> float:
    value: float = _SINGLE.unpack(_WORD.pack(bits))[0]
    if value != value:
        value = _NaN(value)
        value.bits = bits
    return value


def _to_bits(value: float) -> Any:
    return value.bits if type(value) is _NaN else _WORD.unpack(_SINGLE.pack(value))[0]


def exact_float32(order: Any) -> Schema:
    """A float32 in byte order `<` or `>` that rebuilds every NaN bit for bit."""
    text = f"float32, {'little' if order == '<' else 'big'}-endian"
    return Mapped(FormatField(order, "L"), _from_bits, _to_bits, text, draw=lambda draw: draw.real())
