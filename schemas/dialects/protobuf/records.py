"""The value of a protobuf message: decoded as it is used, and rebuilt from its own bytes wherever it is unchanged."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any

from ...fields.base import Malformed, short
from ...fields.control import MAX_REPEATS
from ...fields.rope import Data, Payload, Rope, joined, window_of
from .declarations import MessageField, MessageType
from .wire import (
    DELIMITED,
    LONG,
    MAX_DEPTH,
    MAX_VARINT_BYTES,
    SMALL,
    Extent,
    Framed,
    check_depth,
    concatenated,
    frame,
    pattern_of,
    varint,
)

UNKNOWN = ""
"""What the fields that a message does not declare are listed under."""

MAX_LOCATED = 1 << 20
"""In how many fields the values of one payload may come."""

_ROW = 0
"""In an index, the key of a row of one scalar's fields. A tree ensemble has millions, which are framed only if used."""
_FEW = 64
_Splice = tuple[int, int, Payload]
_HEAD = 4
"""The bytes that a short key and a short length take."""


class Origin:
    """The bytes behind a tree of records, which may be a file that is read a window at a time.

    With `partial`, the data may be cut off. Positions count from its start.
    """

    def __init__(self, message: MessageType, data: Data, start: int = 0, partial: bool = False) -> None:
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
        buffer, base = self._window
        if base <= start and stop - base <= len(buffer):
            return buffer[start - base : stop - base]
        return joined(self.piece(start, stop))

    def frame(self, start: int, stop: int) -> Framed:
        """As `wire.frame`. Of a value that has a length, nothing is read."""
        least, stop = 2 * MAX_VARINT_BYTES, min(stop, self.size)
        while True:
            buffer, base = self.window(start, least)
            edge = base + len(buffer)
            try:
                key, _, first, last = frame(buffer, start - base, (stop if stop < edge else edge) - base)
                return key, start, base + first, base + last
            except Malformed as error:
                if not error.missing or edge >= stop:
                    error.offset = base + (error.offset or 0)
                    raise
            least = 4 * (edge - start)  # a group, whose end is found only by reading all of it

    def field(self, start: int, stop: int) -> Framed | None:
        """The field at `start` of a message that ends at `stop`.

        Where the data was cut off, a field that has a length may pass the end, and any other is None.
        """
        is_cut = self.partial and stop > self.size
        stop = min(stop, self.size)
        try:
            key, _, first, last = self.frame(start, stop)
            if last > stop and not (is_cut and key & 7 == DELIMITED):
                raise short(last - first, stop - first, start)
        except Malformed as error:
            if is_cut and error.missing:
                return None
            raise
        return key, start, first, last

    def index(self, message: MessageType, extents: list[Extent]) -> dict[str, list[Framed]]:
        """The fields of a message by name, in file order. Those that it does not declare are under `UNKNOWN`."""
        index: dict[str, list[Framed]] = {}
        short_keys = message.short_keys
        for start, end in extents:
            stop = end if end < self.size else self.size
            buffer, base = self._window
            edge = base + len(buffer) - _HEAD if base <= start else -1
            while start < stop:
                if start > edge:
                    buffer, base = self.window(start, _HEAD)
                    edge = base + len(buffer) - _HEAD
                # Nearly every field is declared, and has a key and then a length or a number of two bytes at most.
                name = None
                if start <= edge:
                    key, first = buffer[start - base], start + 1
                    if key > 127:
                        key, first = key - 128 + (buffer[first - base] << 7), first + 1
                    number, after = buffer[first - base], first + 1
                    if number > 127:
                        number, after = number - 128 + (buffer[after - base] << 7), after + 1
                    if number < LONG:
                        name = short_keys.get(key)
                        first, last = (after, after + number) if key & DELIMITED else (first, after)
                if name is None or last > stop:
                    if (field := self.field(start, end)) is None:
                        break
                    key, _, first, last = field
                    member = message.by_key.get(key)
                    if last > stop and member and member.scalar and not member.is_payload:
                        break  # of what is cut off, only a message can still be entered, and a payload located
                    name = member.name if member else UNKNOWN
                if name in index:
                    (found := index[name]).append((key, start, first, last))
                    if len(found) > MAX_REPEATS:
                        raise Malformed(f"is repeated more than the limit of {MAX_REPEATS:,} times", found[0][1])
                    if len(found) > _FEW and key in message.row_keys and (after := self._row(key, last, stop)) > last:
                        found.append((_ROW, last, last, after))
                        last = after
                else:
                    index[name] = [(key, start, first, last)]
                start = last
        return index

    def _row(self, key: int, start: int, stop: int) -> int:
        """The end of some of the fields with this key that follow each other from `start`."""
        if start >= stop:
            return start
        buffer, base = self.window(start, 1)
        match = pattern_of(key, is_row=True).match(buffer, start - base, stop - base)
        return base + match.end() if match else start

    def values(self, member: MessageField, found: Iterable[Framed]) -> Iterator[tuple[int, int, int]]:
        """The key of each field of an index, and where its value starts and stops."""
        for key, _, first, last in found:
            if key != _ROW:
                yield key, first, last
                continue
            for match in pattern_of(member.key, is_row=False).finditer(self.read(first, last)):
                yield member.key, first + match.start(match.lastindex or 0), first + match.end()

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


class Record:
    """A message's fields, as attributes or items.

    A field that is absent reads as its default: 0, "", an empty list, or None for a message. `in` tells them apart,
    and `del` removes a field. Lists can be changed in place, and a dict can stand for a new message.
    """

    __slots__ = ("_extents", "_frames", "_origin", "_read", "_values")
    _message: MessageType

    def __init__(self, origin: Origin, extents: list[Extent]) -> None:
        self._origin = origin
        self._extents = extents
        """More than one if the message came in parts, which are merged."""
        self._frames: dict[str, list[Framed]] | None = None
        self._values: dict[str, Any] = {}
        """The fields that have been set, and the lists and messages that have been handed out."""
        self._read: dict[str, list[Any]] = {}
        """The lists of scalars as they were read."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...

    def _index(self) -> dict[str, list[Framed]]:
        if self._frames is None:
            try:
                self._frames = self._origin.index(self._message, self._extents)
            except Malformed as error:
                raise self._origin.fault(error) from None
        return self._frames

    def _decode(self, member: MessageField) -> Any:
        found, origin, scalar = (self._frames or self._index()).get(member.name), self._origin, member.scalar
        if not found:
            return [] if member.repeated else None
        if not scalar:
            record = record_class(member.message)
            if member.repeated:
                return [record(origin, [field[2:]]) for field in found]
            return record(origin, [field[2:] for field in found])
        items = []
        try:
            for key, first, last in origin.values(member, found):
                raw = origin.read(first, last)
                if key == member.key:
                    items.append(scalar.decode(raw))
                else:
                    items += [scalar.decode(number) for _, number in scalar.items(raw, first)]
        except Malformed as error:
            raise origin.fault(error) from None
        return list(self._read.setdefault(member.name, items))

    def __getitem__(self, name: str) -> Any:
        return getattr(self, self._message.members[name].name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = [] if self._message.members[name].repeated and value is None else value

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def __contains__(self, name: str) -> bool:
        if name not in self._values:
            return name in (self._frames or self._index())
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
            read = self._read.get(member.name) if found else []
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
        later = [
            fields[0][1] for name, fields in index.items() if name != UNKNOWN and fields[0][0] >> 3 > member.number
        ]
        position = min(later, default=self._extents[-1][1])
        return [(position, position, new)] if len(new) else []

    def _holds_in_place(self, items: Sequence[Any], found: list[Framed]) -> bool:
        if not all(isinstance(item, Record) and item._origin is self._origin for item in items):
            return False
        return [extent for item in items for extent in item._extents] == [field[2:] for field in found]


@cache
def record_class(message: MessageType) -> type[Record]:
    """The class of one message's records, with a property for each field."""

    def access(name: str, member: MessageField) -> property:
        scalar = member.scalar

        def single(record: Record) -> Any:
            """A number or a string is decoded anew each time, as most are read once."""
            assert scalar
            if name in record._values:
                return scalar.default if record._values[name] is None else record._values[name]
            found = (record._frames or record._index()).get(name)
            return scalar.decode(record._origin.read(found[-1][2], found[-1][3])) if found else scalar.default

        def kept(record: Record) -> Any:
            """A list or a message may be changed in place."""
            values = record._values
            return values[name] if name in values else values.setdefault(name, record._decode(member))

        get = single if scalar and not member.repeated else kept
        return property(get, lambda r, value: r.__setitem__(name, value), lambda r: r.__delitem__(name))

    fields = {name: access(name, member) for name, member in message.members.items()}
    return type(message.title, (Record,), {"__slots__": (), "_message": message, **fields})


def _parsed(message: MessageType, data: bytes) -> Record:
    origin = Origin(message, memoryview(data))
    return record_class(message)(origin, origin.root)


def copied(message: MessageType, value: Any) -> Record:
    """A record that can be changed without changing `value`, a record or a dict. Inner messages are shared."""
    if not isinstance(value, Record):
        copy = _parsed(message, b"")
        for name, item in value.items():
            copy[name] = item
        return copy
    copy = record_class(message)(value._origin, value._extents)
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


def located(record: Record, name: str) -> list[Extent]:
    """Where the value of each occurrence of a field lies, as it was parsed. None of them is read."""
    values = record._origin.values(record._message.members[name], record._index().get(name, ()))
    extents = [value[1:] for value in islice(values, MAX_LOCATED + 1)]
    if len(extents) > MAX_LOCATED:
        raise record._origin.fault(
            Malformed(f"is repeated more than the limit of {MAX_LOCATED:,} times", extents[0][0])
        )
    return extents


def is_changed(record: Record) -> bool:
    return record._bodies(0) is not None


def encoded(message: MessageType, value: Any, depth: int = 0) -> Payload:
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
