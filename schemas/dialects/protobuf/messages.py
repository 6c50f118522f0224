"""Declaring messages, and the field that parses, builds and explains one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Self

from ...fields.base import Detail, Draw, Limit, Malformed, Span
from ...fields.expressions import PARTIAL, STRICT
from ...fields.rope import Data, Payload
from .. import Dialect, Member, RecordType
from .examples import drawn, spelled
from .origin import Origin
from .records import Record, encoded
from .spans import Spans
from .wire import DELIMITED, MAX_DEPTH, MAX_VARINT_BYTES, SCALARS


class MessageField:
    """A field of a message. `type` names a scalar type or a message of the same package."""

    name = doc = ""
    package: Package

    def __init__(self, type: str, number: int, rule: str, mark: str) -> None:
        self.type = type
        self.number = number
        self.rule = rule
        self.repeated = rule in ("repeated", "packed")
        self.mark = mark or ("payload" if rule == "packed" else "text" if type == "string" else "")
        self.scalar = SCALARS.get(type)
        self.key = number << 3 | (self.scalar.form if self.scalar else DELIMITED)
        self.run_key = number << 3 | DELIMITED if self.repeated else self.key
        """The key of a packed run, which any repeated number may come in."""

    def __rtruediv__(self, name: str) -> Self:
        self.name = name
        return self

    def __mul__(self, doc: str) -> Self:
        self.doc = doc
        return self

    @cached_property
    def message(self) -> Message:
        return self.package[self.type]

    def described(self) -> Member:
        cells = {"Number": str(self.number), "Field": f"`{self.name}`", "Type": f"{self.rule} `{self.type}`"}
        return Member(self.name, self.doc, cells, () if self.scalar else (self.type,))


def optional(type: str, number: int, mark: str = "") -> MessageField:
    return MessageField(type, number, "optional", mark)


def required(type: str, number: int) -> MessageField:
    """A field without which the outermost message is refused."""
    return MessageField(type, number, "required", "")


def repeated(type: str, number: int, mark: str = "") -> MessageField:
    return MessageField(type, number, "repeated", mark)


def packed(type: str, number: int) -> MessageField:
    """Repeated numbers that are written as one run. They build from a list, or from the bytes of such a run."""
    return MessageField(type, number, "packed", "")


class Package(dict[str, "Message"]):
    """Messages that can name each other."""

    def message(self, name: str, doc: str, *members: MessageField) -> Message:
        for member in members:
            member.package = self
        self[name] = Message(name, doc, members)
        return self[name]


class Message(Dialect):
    """A message that takes all remaining bytes. Parsing checks its own fields; inner messages wait until used."""

    takes_rope = True

    def __init__(self, title: str, doc: str, members: Iterable[MessageField]) -> None:
        super().__init__(STRICT, PARTIAL)
        self.title = title
        self.doc = doc
        self.members = {member.name: member for member in sorted(members, key=lambda member: member.number)}

    @cached_property
    def record(self) -> type[Record]:
        return Record.subclass(self)

    @cached_property
    def by_key(self) -> dict[int, MessageField]:
        """A known number with another wire type is an unknown field."""
        return {key: member for member in self.members.values() for key in (member.key, member.run_key)}

    def read(self, data: Data, start: int, /, *args: Any) -> tuple[Any, int]:
        strict, partial = args
        origin = Origin(self, data, start, partial)
        lacking = {member.key: name for name, member in self.members.items() if member.rule == "required"}
        position, stop = start, len(data) + partial
        try:
            for key, _, _, position in origin.frames(start, stop):  # noqa: B007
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
        return self.record(origin, origin.root), len(data)

    def write(self, value: Any, /, *args: Any) -> Payload:
        return encoded(self, value)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return self.parse(spelled(draw, self, drawn(draw, self)))

    def describe(self) -> str:
        return f"the protobuf message `{self.title}`, to the end"

    def spans(self, data: Data, start: int, /, *args: Any) -> Iterable[Span]:
        return self.outline(data, start, len(data), Detail())

    def outline(self, data: Data, start: int, stop: int, detail: Detail, /, *args: Any) -> Iterable[Span]:
        return Spans(Origin(self, data, start), detail).of(self, start, len(data))

    def reachable(self) -> list[Message]:
        """This message and all that it can hold, nearest first."""
        messages = [self]
        for message in messages:
            inner = dict.fromkeys(member.message for member in message.members.values() if not member.scalar)
            messages += [other for other in inner if other not in messages]
        return messages

    def record_types(self) -> Iterator[RecordType]:
        for message in self.reachable():
            yield RecordType(message.title, message.doc, [field.described() for field in message.members.values()])

    def limits(self) -> Iterator[Limit]:
        yield Limit(MAX_DEPTH, "messages within one another")
        yield Limit(MAX_VARINT_BYTES, "bytes in a varint")
