"""Declaring messages, as a `.proto` file does."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property

from .. import Declared, Member
from .wire import DELIMITED, LONG, SCALARS, VARINT


class MessageField(Declared):
    """A field of a message. `type` names a scalar type or a message of the same package."""

    package: Mapping[str, MessageType]

    def __init__(self, type: str, number: int, rule: str, mark: str) -> None:
        self.type = type
        self.number = number
        self.rule = rule
        self.repeated = rule in ("repeated", "packed")
        self.mark = mark or ("payload" if rule == "packed" else "text" if type == "string" else "")
        self.is_payload = rule == "packed" or type == "bytes"
        self.scalar = SCALARS.get(type)
        self.key = number << 3 | (self.scalar.form if self.scalar else DELIMITED)
        self.run_key = number << 3 | DELIMITED if self.repeated else self.key
        """The key of a packed run, which any repeated number may come in."""

    @cached_property
    def message(self) -> MessageType:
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


class MessageType:
    """The fields that a message may have."""

    def __init__(self, title: str, doc: str, members: Iterable[MessageField]) -> None:
        self.title = title
        self.doc = doc
        self.members = {member.name: member for member in sorted(members, key=lambda member: member.number)}
        self.by_key = {key: member for member in self.members.values() for key in (member.key, member.run_key)}
        """A known number with another wire type is an unknown field."""
        self.short_keys = {
            key: member.name for key, member in self.by_key.items() if key < LONG and key & 7 in (VARINT, DELIMITED)
        }
        """The name for each key that has two bytes at most, and a varint after it."""
        self.row_keys = {member.key for member in self.members.values() if member.scalar and member.repeated}
        """The keys of the lists that can have a field for each number or string."""

    def reachable(self) -> list[MessageType]:
        """This message and all that it can hold, nearest first."""
        messages = [self]
        for message in messages:
            inner = dict.fromkeys(member.message for member in message.members.values() if not member.scalar)
            messages += [other for other in inner if other not in messages]
        return messages
