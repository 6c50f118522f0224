"""Declaring messages, and the field that parses, builds and explains one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

from ...fields.base import Draw, Field, Malformed, Span, Table
from ...fields.expressions import PARTIAL, STRICT
from ...fields.rope import Payload
from .examples import drawn, spelled
from .records import Origin, Record, encoded
from .wire import DELIMITED, SCALARS, VARINT, check_depth, frame, frames, read_varint, varint


class Member:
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


def optional(type: str, number: int, mark: str = "") -> Member:
    return Member(type, number, "optional", mark)


def required(type: str, number: int) -> Member:
    """A field without which the outermost message is refused."""
    return Member(type, number, "required", "")


def repeated(type: str, number: int, mark: str = "") -> Member:
    return Member(type, number, "repeated", mark)


def packed(type: str, number: int) -> Member:
    """Repeated numbers that are written as one run. They build from a list, or from the bytes of such a run."""
    return Member(type, number, "packed", "")


class Package(dict[str, "Message"]):
    """Messages that can name each other."""

    def message(self, name: str, doc: str, *members: Member) -> Message:
        for member in members:
            member.package = self
        self[name] = Message(name, doc, members)
        return self[name]


class Message(Field):
    """A message that takes all remaining bytes. Parsing checks its own fields; inner messages wait until used."""

    def __init__(self, title: str, doc: str, members: Iterable[Member]) -> None:
        super().__init__(STRICT, PARTIAL)
        self.title = title
        self.doc = doc
        self.members = {member.name: member for member in sorted(members, key=lambda member: member.number)}

    @cached_property
    def record(self) -> type[Record]:
        return Record.subclass(self)

    @cached_property
    def by_key(self) -> dict[int, Member]:
        """A known number with another wire type is an unknown field."""
        return {key: member for member in self.members.values() for key in (member.key, member.run_key)}

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        strict, partial = args
        origin = Origin(self, data, start, partial)
        lacking = {member.key: name for name, member in self.members.items() if member.rule == "required"}
        position, stop = start, len(data) + partial
        try:
            for key, _, _, position in frames(data, start, stop, partial):  # noqa: B007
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

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        return self._spans(data, start, len(data), "", {}, 0)

    def _spans(
        self, data: memoryview, start: int, stop: int, prefix: str, counts: dict[str, int], depth: int
    ) -> Iterator[Span]:
        check_depth(depth, start)
        while start < stop:
            key, _, first, last = frame(data, start, stop)
            member, after_key = self.by_key.get(key), read_varint(data, start, stop)[1]
            name = path = f"{prefix}.{member.name if member else f'unknown_{key >> 3}'}"
            is_run = member is not None and (member.rule == "packed" or key != member.key)
            if member and member.repeated and not is_run:
                path, counts[name] = f"{name}[{counts.get(name, 0)}]", counts.get(name, 0) + 1
            yield Span(start, after_key, f"{path}.tag", key)
            if key & 7 == DELIMITED:
                yield Span(after_key, first, f"{path}.length", last - first, "length", varint, (first, last))
            if member and not member.scalar:
                with suppress(Malformed if last > stop else ()):  # type: ignore[arg-type]
                    yield from member.message._spans(data, first, min(last, stop), path, counts, depth + 1)
            if last > stop:
                next(frames(data, start, stop))  # raises
            if not member or member.rule == "packed":
                if first < last:
                    yield Span(first, last, path, data[first:last], member.mark if member else "")
            elif scalar := member.scalar:
                for begin, end in scalar.items(data, first, last) if is_run else [(first, last)] * (first < last):
                    if is_run:
                        path, counts[name] = f"{name}[{counts.get(name, 0)}]", counts.get(name, 0) + 1
                    encode = varint if scalar.form == VARINT else None
                    yield Span(begin, end, path, scalar.decode(data[begin:end]), member.mark, encode)
            start = last

    def reachable(self) -> list[Message]:
        """This message and all that it can hold, nearest first."""
        messages = [self]
        for message in messages:
            inner = dict.fromkeys(member.message for member in message.members.values() if not member.scalar)
            messages += [other for other in inner if other not in messages]
        return messages

    def tables(self) -> Iterable[Table]:
        for message in self.reachable():
            rows = [
                (str(member.number), f"`{name}`", f"{member.rule} `{member.type}`", member.doc)
                for name, member in message.members.items()
            ]
            yield Table(message.title, message.doc, ("Number", "Field", "Type", "Meaning"), rows)
