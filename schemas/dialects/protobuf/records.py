"""The value of a protobuf message: decoded as it is used, and rebuilt from its own bytes wherever it is unchanged."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from ...fields.base import Malformed
from ...fields.rope import Payload, Rope, joined
from .origin import Origin
from .wire import DELIMITED, Extent, Framed, check_depth, concatenated, varint

if TYPE_CHECKING:
    from .messages import Message, MessageField

_Splice = tuple[int, int, Payload]


class Record:
    """A message's fields, as attributes or items.

    A field that is absent reads as its default: 0, "", an empty list, or None for a message. `in` tells them apart,
    and `del` removes a field. Lists can be changed in place, and a dict can stand for a new message.
    """

    __slots__ = ("_extents", "_frames", "_origin", "_read", "_values")
    _message: Message

    def __init__(self, origin: Origin, extents: list[Extent]) -> None:
        self._origin = origin
        self._extents = extents
        """More than one if the message came in parts, which are merged."""
        self._frames: dict[str, list[Framed]] | None = None
        self._values: dict[str, Any] = {}
        """The fields that have been set, and the lists and messages that have been handed out."""
        self._read: dict[str, list[Any]] = {}
        """The lists of scalars as they were read."""

    @classmethod
    def subclass(cls, message: Message) -> type[Record]:
        """The class of one message's records, with a property for each field."""

        def access(name: str) -> property:
            return property(
                itemgetter(name), lambda r, value: r.__setitem__(name, value), lambda r: r.__delitem__(name)
            )

        fields = {name: access(name) for name in message.members}
        return type(message.title, (cls,), {"__slots__": (), "_message": message, **fields})

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def _index(self) -> dict[str, list[Framed]]:
        if (index := self._frames) is None:
            index, by_key, origin = {}, self._message.by_key, self._origin
            try:
                for start, stop in self._extents:
                    for field in origin.frames(start, stop):
                        if member := by_key.get(field[0]):
                            index.setdefault(member.name, []).append(field)
            except Malformed as error:
                raise origin.fault(error) from None
            self._frames = index
        return index

    def _decode(self, member: MessageField) -> Any:
        found, origin, scalar = self._index().get(member.name, ()), self._origin, member.scalar
        if not scalar:
            record = member.message.record
            if member.repeated:
                return [record(origin, [field[2:]]) for field in found]
            return record(origin, [field[2:] for field in found]) if found else None
        if not member.repeated:
            return scalar.decode(origin.read(*found[-1][2:])) if found else scalar.default
        items = []
        try:
            for key, _, first, last in found:
                raw = origin.read(first, last)
                if key == member.key:
                    items.append(scalar.decode(raw))
                else:
                    items += [scalar.decode(number) for _, number in scalar.items(raw, first)]
        except Malformed as error:
            raise origin.fault(error) from None
        return list(self._read.setdefault(member.name, items))

    def __getitem__(self, name: str) -> Any:
        if name in self._values:
            value = self._values[name]
            if value is None and (scalar := self._message.members[name].scalar):
                return scalar.default
            return value
        value = self._decode(member := self._message.members[name])
        return self._values.setdefault(name, value) if member.repeated or not member.scalar else value

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = [] if self._message.members[name].repeated and value is None else value

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def __contains__(self, name: str) -> bool:
        if name not in self._values:
            return name in self._index()
        value = self._values[name]
        return len(value) > 0 if self._message.members[name].repeated else value is not None

    def keys(self) -> list[str]:
        """The fields that are present."""
        return [name for name in self._message.members if name in self]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __eq__(self, other: object) -> bool:
        message = self._message
        return isinstance(other, Record | Mapping) and joined(encoded(message, self)) == joined(encoded(message, other))

    def __deepcopy__(self, memo: Any) -> Record:
        return _parsed(self._message, bytes(encoded(self._message, self)))

    def __repr__(self) -> str:
        return f"<{self._message.title} of {', '.join(self) or 'nothing'}>"

    def _bodies(self, depth: int) -> list[Payload] | None:
        """The bytes that now stand for each extent, or None if nothing has changed."""
        if not self._values:
            return None
        check_depth(depth, None)
        members = self._message.members
        names = sorted(self._values, key=lambda name: members[name].number)
        splices = [splice for name in names for splice in self._splices(members[name], depth)]
        if not splices:
            return None
        splices.sort(key=lambda splice: splice[:2])
        piece, bodies, done = self._origin.piece, [], 0
        for position, stop in self._extents:
            parts: list[Payload] = []
            while done < len(splices) and splices[done][1] <= stop:
                start, end, new = splices[done]
                parts += piece(position, start), new
                position, done = end, done + 1
            bodies.append(concatenated([*parts, piece(position, stop)]))
        return bodies

    def _splices(self, member: MessageField, depth: int) -> list[_Splice]:
        """What to put in place of which bytes. A changed field stays where it was; a new one goes in number order."""
        value, index = self._values[member.name], self._index()
        found = index.get(member.name, [])
        items = value if member.repeated else [] if value is None else [value]
        if member.scalar:
            read = self._read.get(member.name)
            if isinstance(value, list) and read is not None and list(map(id, read)) == list(map(id, value)):
                return []
        elif self._holds_in_place(items, found):
            starts = {field[2]: field[1] for field in found}
            return [
                (starts[first], last, _delimited(member.key, body))
                for item in items
                if (bodies := item._bodies(depth + 1))
                for (first, last), body in zip(item._extents, bodies, strict=True)
            ]
        new = _field(member, value, depth)
        if found:
            return [(found[0][1], found[0][3], new), *[(field[1], field[3], b"") for field in found[1:]]]
        later = [fields[0][1] for fields in index.values() if fields[0][0] >> 3 > member.number]
        position = min(later, default=self._extents[-1][1])
        return [(position, position, new)] if len(new) else []

    def _holds_in_place(self, items: Sequence[Any], found: list[Framed]) -> bool:
        if not all(isinstance(item, Record) and item._origin is self._origin for item in items):
            return False
        return [extent for item in items for extent in item._extents] == [field[2:] for field in found]


def _parsed(message: Message, data: bytes) -> Record:
    origin = Origin(message, memoryview(data))
    return message.record(origin, origin.root)


def copied(message: Message, value: Any) -> Record:
    """A record that can be changed without changing `value`, a record or a dict. Inner messages are shared."""
    if not isinstance(value, Record):
        copy = _parsed(message, b"")
        for name, item in value.items():
            copy[name] = item
        return copy
    copy = message.record(value._origin, value._extents)
    copy._frames = value._frames
    copy._values.update(value._values)
    copy._read.update(value._read)
    return copy


def as_read(record: Record, surplus: bool = True) -> Record:
    """A record of the same bytes that has none of this one's changes and, if so wished, not the `surplus` after it."""
    return type(record)(record._origin, record._extents if surplus else list(record._extents))


def origin_of(record: Record) -> Origin:
    return record._origin


def position(value: Any, root: Record) -> int | None:
    """Where a message started in the bytes that `root` was parsed from, if it comes from there."""
    return value._extents[0][0] if isinstance(value, Record) and value._origin is root._origin else None


def is_changed(record: Record) -> bool:
    return record._bodies(0) is not None


def encoded(message: Message, value: Any, depth: int = 0) -> Payload:
    """The bytes of a record, or those that the reference writer gives for a dict."""
    if isinstance(value, Record) and value._message.title == message.title:
        origin = value._origin
        bodies = value._bodies(depth) or [origin.piece(start, stop) for start, stop in value._extents]
        if value._extents is origin.root and origin.surplus:
            bodies.append(origin.surplus)
        return bodies[0] if len(bodies) == 1 else concatenated(bodies)
    check_depth(depth, None)
    if not isinstance(value, (dict, Mapping)):
        raise Malformed(f"a {message.title} cannot be made of {value!r:.60}")
    if not value.keys() <= message.members.keys():
        raise Malformed(f"{message.title} has no field {min(map(str, value.keys() - message.members.keys()))!r}")
    return concatenated(
        [_field(member, value[name], depth) for name, member in message.members.items() if name in value]
    )


def _delimited(key: int, body: Payload) -> Payload:
    head = varint(key) + varint(len(body))
    return head + body if isinstance(body, bytes) else concatenated([head, body])


def _field(member: MessageField, value: Any, depth: int) -> Payload:
    scalar, key = member.scalar, member.key
    if value is None:
        return b""
    try:
        if scalar and not member.repeated:
            body = scalar.encode(value)
            return _delimited(key, body) if scalar.form == DELIMITED else varint(key) + bytes(body)
        if scalar and member.rule == "packed":
            run = value if isinstance(value, bytes | memoryview | Rope) else b"".join(map(scalar.encode, value))  # type: ignore[arg-type]
            return _delimited(member.run_key, run) if len(run) else b""
        if member.repeated and isinstance(value, (str, bytes, dict)):
            raise TypeError("it needs a list")
        items = value if member.repeated else [value]
        if not scalar:
            parts = [_delimited(key, encoded(member.message, item, depth + 1)) for item in items]
        elif scalar.form == DELIMITED:
            parts = [_delimited(key, scalar.encode(item)) for item in items]
        else:
            parts = [varint(key) + bytes(scalar.encode(item)) for item in items]
    except (TypeError, ValueError, OverflowError, struct.error) as error:
        raise Malformed(f"the {member.type} field {member.name} cannot hold {value!r:.60}: {error}") from None
    return parts[0] if len(parts) == 1 else concatenated(parts)
