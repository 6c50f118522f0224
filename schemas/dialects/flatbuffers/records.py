"""`Record`: one table of a file as a mapping, which remembers what is assigned to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from ...fields.base import Malformed, Path, key_step
from ...fields.rope import Data
from .declarations import ANY_NUMBER, Bytes, Scalar, String, Table, TableField, Union, Vector
from .wire import COUNT, Wire


def placed(error: Malformed, path: Path) -> Malformed:
    """`error`, with the field in which it arose if it names none yet."""
    error.field = error.field or "".join(map(key_step, path))
    return error


def _absent_value(member: TableField) -> Any:
    """What stands for a member that is not there."""
    type = member.type
    if isinstance(type, Scalar):
        return member.default
    if isinstance(type, Vector):
        return [] if isinstance(type.item, Table) else ()
    return "" if isinstance(type, String) else memoryview(b"") if isinstance(type, Bytes) else None


class Record(MutableMapping[str, Any]):
    """A table in a file. A member is read when it is first used, and raises `Malformed` then if it is damaged.

    An absent member is not `in` the record, but reads as its default, as something empty, or for a table as None.
    A vector of tables is a list, and any other vector a tuple. Assignments, also to those lists, are built.
    """

    __slots__ = ("_slots", "assigned", "known", "path", "position", "table", "wire")

    def __init__(self, wire: Wire, table: Table, position: int, path: Path = ()) -> None:
        self.wire = wire
        self.table = table
        self.position = position
        self.path = path
        self.known: dict[str, Any] = {}
        """The members that have been read."""
        self.assigned: dict[str, Any] = {}
        """The members that have been given a value; None for one that was deleted."""
        self._slots: tuple[int, ...] = ()

    def _read_slots(self) -> tuple[int, ...]:
        try:
            self._slots = self.wire.slots(self.position, self.table.width)
        except Malformed as error:
            raise placed(error, self.path) from None
        return self._slots

    def place(self, name: str) -> int | None:
        """Where in the table a member is stored, if it is."""
        slot = (self._slots or self._read_slots())[self.table.members[name].id]
        return self.position + slot if slot else None

    def target(self, name: str) -> int | None:
        """Where a member that is a reference leads, if it is stored."""
        place = self.place(name)
        return None if place is None else self.wire.follow(place)

    def unknown(self) -> dict[int, int]:
        """The position of each member that is not declared, by its id."""
        slots = enumerate(self._slots or self._read_slots())
        return {id: self.position + slot for id, slot in slots if slot and id not in self.table.ids}

    def fault(self, name: str, cause: str, *, kind: str = "malformed", missing: int = 0) -> Malformed:
        """The error for a member that can be read but does not agree with the rest."""
        error = Malformed(cause, self.wire.base + (self.place(name) or self.position), kind=kind, missing=missing)
        return placed(error, (*self.path, name))

    def __getitem__(self, name: str) -> Any:
        if name in self.assigned:
            value = self.assigned[name]
            return _absent_value(self.table.members[name]) if value is None else value
        return self.stored(name)

    def stored(self, name: str) -> Any:
        """A member as the file has it, whatever was assigned."""
        if name in self.known:
            return self.known[name]
        member, place = self.table.members[name], self.place(name)
        try:
            return self.known.setdefault(name, _absent_value(member) if place is None else self._read(member, place))
        except Malformed as error:
            raise placed(error, (*self.path, name)) from None

    def _read(self, member: TableField, place: int) -> Any:
        wire, type = self.wire, member.type
        if isinstance(type, Scalar):
            return (
                wire.any_number(self.position, place)[0] if type is ANY_NUMBER else wire.unpack(type.layout, place)[0]
            )
        path = (*self.path, member.name)
        if isinstance(type, Union):
            number = self.stored(member.selector)
            return Record(wire, type[number], wire.follow(place), path) if number else None
        target = wire.follow(place)
        if isinstance(type, Table):
            return Record(wire, type, target, path)
        if isinstance(type, Bytes):
            start, size = wire.extent(target)
            return wire.data[start : start + size]
        if isinstance(type, String):
            return wire.string(target)
        if isinstance(type.item, Scalar):
            return wire.scalars(type.item, target)
        items = wire.targets(target)
        if isinstance(type.item, String):
            return tuple(map(wire.string, items))
        wire.approach(items)
        return [Record(wire, type.item, item, (*path, index)) for index, item in enumerate(items)]

    def extent(self, name: str) -> tuple[int, int]:
        """Where a stored payload starts in what the schema parsed, and its size as stated."""
        try:
            vector = self.target(name)
            start, size = (self.position, 0) if vector is None else self.wire.extent(vector)
        except Malformed as error:
            raise placed(error, (*self.path, name)) from None
        return self.wire.base + start, size

    def raw(self, name: str) -> Data:
        """The stored bytes of a vector of numbers, not yet read."""
        type = self.table.members[name].type
        assert isinstance(type, Vector) and isinstance(type.item, Scalar)
        try:
            vector = self.target(name)
            size = 0 if vector is None else self.wire.count(vector, type.item.size) * type.item.size
        except Malformed as error:
            raise placed(error, (*self.path, name)) from None
        start = (vector or 0) + COUNT.size
        return self.wire.data[start : start + size]

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self.table.members:
            raise KeyError(f"{self.table.title} has no member {name!r}")
        self.assigned[name] = value

    def __delitem__(self, name: str) -> None:
        self[name] = None

    def __contains__(self, name: object) -> bool:
        if not isinstance(name, str) or name not in self.table.members:
            return False
        if name in self.assigned:
            return self.assigned[name] is not None
        known = self.known.get(name)
        return self.place(name) is not None or (isinstance(known, list) and bool(known))

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.table.members if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Record) and (self.table, self.position) == (other.table, other.position):
            same_bytes = self.wire.data is other.wire.data or self.wire.data == other.wire.data
            if same_bytes and not (self.is_edited() or other.is_edited()):
                return True
        return isinstance(other, Mapping) and dict(self) == dict(other)

    def __repr__(self) -> str:
        return f"<{self.table.title} at {self.wire.base + self.position}>"

    def is_edited(self) -> bool:
        """Whether anything was assigned to, in this table or below it."""
        if self.assigned:
            return True
        for name, value in list(self.known.items()):
            if isinstance(value, Record) and value.is_edited():
                return True
            if isinstance(value, list) and not self._is_as_stored(name, value):
                return True
        return False

    def _is_as_stored(self, name: str, items: list[Any]) -> bool:
        vector, path = self.target(name), (*self.path, name)
        return len(items) == (0 if vector is None else self.wire.count(vector, 0)) and all(
            isinstance(item, Record) and item.wire is self.wire and item.path == (*path, index) and not item.is_edited()
            for index, item in enumerate(items)
        )

    def copy(self, size: int | None = None) -> Record:
        """A record that can be edited apart from this one. With `size`, only so many bytes are its FlatBuffer."""
        old = self.wire
        record: Record = _copied(self, old, Wire(old.data if size is None else old.data[:size], old.base, old.partial))
        return record

    def plain(self) -> dict[str, Any]:
        """The table as dicts, lists and tuples, which build to a new layout. Undeclared members are refused."""
        refuse_unknown(self)
        return {name: _plain(self[name]) for name in self}


def _copied(value: Any, old: Wire, new: Wire) -> Any:
    if isinstance(value, Record) and value.wire is old:
        record = Record(new, value.table, value.position, value.path)
        record.known, record.assigned = _copied(value.known, old, new), _copied(value.assigned, old, new)
        return record
    if isinstance(value, dict):
        return {name: _copied(item, old, new) for name, item in list(value.items())}
    return [_copied(item, old, new) for item in value] if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.plain() if isinstance(value, Record) else value


def refuse_unknown(record: Record) -> None:
    """A member of unknown type may be a reference, which would lead astray from any other place."""
    for id, position in record.unknown().items():
        cause = f"has the field {id}, which tensorio does not know, so it cannot be moved"
        raise placed(Malformed(cause, record.wire.base + position, kind="unsupported-version"), record.path)
