"""The field that parses, builds and explains a protobuf message."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ...fields.base import FOLDED, Detail, Draw, Limit, Malformed, Span
from ...fields.control import MAX_REPEATS
from ...fields.expressions import PARTIAL, STRICT
from ...fields.rope import Data, Payload
from .. import Dialect, RecordType
from .declarations import MessageField, MessageType
from .examples import drawn, spelled
from .records import Origin, encoded, record_class
from .wire import DELIMITED, MAX_DEPTH, MAX_VARINT_BYTES, VARINT, check_depth, read_varint, varint


class Package(dict[str, "Message"]):
    """Messages that can name each other."""

    def message(self, name: str, doc: str, *members: MessageField) -> Message:
        for member in members:
            member.package = self
        self[name] = Message(name, doc, members)
        return self[name]


class Message(MessageType, Dialect):
    """A message that takes all remaining bytes. Parsing checks its own fields; inner messages wait until used."""

    takes_rope = True

    def __init__(self, title: str, doc: str, members: Iterable[MessageField]) -> None:
        Dialect.__init__(self, STRICT, PARTIAL)
        MessageType.__init__(self, title, doc, members)

    def read(self, data: Data, start: int, /, *args: Any) -> tuple[Any, int]:
        strict, partial = args
        origin = Origin(self, data, start, partial)
        lacking = {member.key: name for name, member in self.members.items() if member.rule == "required"}
        position, stop = start, len(data) + partial
        try:
            while position < len(data) and (field := origin.field(position, stop)):
                key, _, _, position = field
                lacking.pop(key, None)
        except Malformed as error:
            error.field = origin.path_to(position)
            if lacking or error.field:
                raise
            if strict:
                cause = f"the last {len(data) - position:,} bytes are no field of {self.title}: it {error}"
                raise Malformed(cause, position, kind="surplus-bytes") from None
            stop, origin.surplus = position, data[position:]
        for name in lacking.values():
            cause = f"has no {name}, which every {self.title} needs" if len(data) > start else "is empty"
            raise Malformed(cause, len(data), kind="truncated", missing=1)
        origin.root = [(start, max(stop, position))]
        return record_class(self)(origin, origin.root), len(data)

    def write(self, value: Any, /, *args: Any) -> Payload:
        return encoded(self, value)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return self.parse(spelled(draw, self, drawn(draw, self)))

    def describe(self) -> str:
        return f"the protobuf message `{self.title}`, to the end"

    def outline(self, data: Data, start: int, stop: int, detail: Detail, /, *args: Any) -> Iterable[Span]:
        return _Spans(Origin(self, data, start), detail).of(self, start, len(data))

    def record_types(self) -> Iterator[RecordType]:
        for message in self.reachable():
            yield RecordType(message.title, message.doc, [field.described() for field in message.members.values()])

    def limits(self) -> Iterator[Limit]:
        yield Limit(MAX_DEPTH, "messages within one another")
        yield Limit(MAX_VARINT_BYTES, "bytes in a varint")
        yield Limit(MAX_REPEATS, "messages in one repeated field, such as a graph's nodes")


class _Spans:
    """What each byte means. On bad data it yields all that comes before the fault, and then raises."""

    def __init__(self, origin: Origin, detail: Detail) -> None:
        self._origin = origin
        self._detail = detail
        self._counts: Counter[str] = Counter()
        """The items so far of each list, by its path. A message that comes in parts goes on counting."""

    def of(self, message: MessageType, start: int, stop: int, prefix: str = "", depth: int = 0) -> Iterator[Span]:
        origin = self._origin
        check_depth(depth, start)
        while start < stop:
            key, _, first, last = origin.frame(start, stop)
            member = message.by_key.get(key)
            path = name = f"{prefix}.{member.name if member else f'unknown_{key >> 3}'}"
            if member and member.rule == "repeated" and key == member.key:
                path = self._next_item(name)
                if last <= stop and not self._detail.wants(self._counts[name] - 1, start, last):
                    yield Span(start, last, name, None, FOLDED)
                    start = last
                    continue
            after_key = start + read_varint(origin.read(start, first), 0, first - start)[1]
            yield Span(start, after_key, f"{path}.tag", key)
            if key & 7 == DELIMITED:
                yield Span(after_key, first, f"{path}.length", last - first, "length", varint, (first, last))
            if last <= stop:
                yield from self._value(member, key, first, last, path, depth)
            else:
                if member and (not member.scalar or member.mark == "payload"):
                    with suppress(Malformed):  # the cut is this field's fault, not an inner one's
                        yield from self._value(member, key, first, stop, path, depth)
                origin.field(start, stop)  # raises
            start = last

    def _next_item(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}[{self._counts[name] - 1}]"

    def _value(
        self, member: MessageField | None, key: int, first: int, last: int, path: str, depth: int
    ) -> Iterator[Span]:
        if member and not member.scalar:
            yield from self.of(member.message, first, last, path, depth + 1)
        elif first == last:
            return
        elif not (member and member.scalar) or member.is_payload:
            yield Span(first, last, path, self._origin.piece(first, last), member.mark if member else "")
        else:
            scalar, raw, is_run = member.scalar, self._origin.read(first, last), key != member.key
            encode = varint if scalar.form == VARINT else None
            for begin, item in scalar.items(raw, first) if is_run else [(first, raw)]:
                item_path = self._next_item(path) if is_run else path
                yield Span(begin, begin + len(item), item_path, scalar.decode(item), member.mark, encode)
