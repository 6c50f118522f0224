"""`Columns`: reading one member of many tables at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ...fields.base import Malformed, Path
from .declarations import Bytes, Member, Scalar, Table, Vector
from .records import Record, absent_value, leaf_reader, placed
from .wire import COUNT, REFERENCE, Wire

T = TypeVar("T")


class Columns:
    """Many tables of one type, as they are stored. Reading a member of all is several times as fast as by `Record`."""

    def __init__(
        self,
        wire: Wire,
        table: Table,
        positions: list[int],
        path_of: Callable[[int], Path],
        slots: list[tuple[int, ...]] | None = None,
    ) -> None:
        self._wire = wire
        self._table = table
        self._positions = positions
        self._path_of = path_of
        self._slots = self._read_slots() if slots is None else slots

    @classmethod
    def of(cls, record: Record, name: str) -> Columns:
        """The vector of tables that a record stores as a member."""
        type, path = record.table.members[name].type, (*record.path, name)
        assert isinstance(type, Vector) and isinstance(type.item, Table)
        try:
            vector = record.target(name)
            positions = [] if vector is None else record.wire.targets(vector)
        except Malformed as error:
            raise placed(error, path) from None
        return cls(record.wire, type.item, positions, lambda index: (*path, index))

    def _read_slots(self) -> list[tuple[int, ...]]:
        wire, width, positions = self._wire, self._table.width, self._positions
        wire.approach(positions)
        return self._each(lambda position: wire.slots(position, width), positions)

    def _each(self, read: Callable[[int], T], arguments: Iterable[int], *name: str) -> list[T]:
        values: list[T] = []
        try:
            values.extend(map(read, arguments))
        except Malformed as error:
            raise placed(error, (*self._path_of(len(values)), *name)) from None
        return values

    def __len__(self) -> int:
        return len(self._positions)

    def _places(self, member: Member) -> list[int]:
        """Where each table has a member; 0 if it has not."""
        id = member.id
        return [slots[id] and start + slots[id] for start, slots in zip(self._positions, self._slots, strict=True)]

    def __getitem__(self, name: str) -> list[Any]:
        """A member of each table. A payload is given as its start and size, or as None if it is absent."""
        wire, member = self._wire, self._table.members[name]
        places, unpack, follow = self._places(member), wire.unpack, wire.follow
        absent = None if isinstance(member.type, Bytes) else absent_value(member)
        if not any(places):
            return [absent] * len(places)
        if isinstance(member.type, Scalar):
            layout = member.type.layout
            return self._each(lambda place: unpack(layout, place)[0] if place else absent, places, name)
        read = leaf_reader(wire, member.type)
        return self._each(lambda place: read(follow(place)) if place else absent, places, name)

    def having(self, name: str) -> list[int]:
        """The indexes of the tables in which a member is stored."""
        id = self._table.members[name].id
        return [index for index, slots in enumerate(self._slots) if slots[id]]

    def subset(self, indexes: Sequence[int]) -> Columns:
        positions, slots = [self._positions[i] for i in indexes], [self._slots[i] for i in indexes]
        path_of = self._path_of
        return Columns(self._wire, self._table, positions, lambda index: path_of(indexes[index]), slots)

    def inner(self, name: str, table: Table) -> Columns:
        """The `table` that each of these has as a member."""
        places, path_of = self._places(self._table.members[name]), self._path_of
        if 0 in places:
            raise self.record(places.index(0)).fault(name, "is missing")
        return Columns(self._wire, table, self._each(self._wire.follow, places, name), lambda i: (*path_of(i), name))

    def first(self, name: str) -> Columns:
        """The first item of a vector of tables that each of these has as a member."""
        member, wire, path_of = self._table.members[name], self._wire, self._path_of
        assert isinstance(member.type, Vector) and isinstance(member.type.item, Table)
        vectors = self._each(lambda place: place and wire.follow(place), self._places(member), name)
        counts = self._each(lambda vector: vector and wire.count(vector, REFERENCE.size), vectors, name)
        if 0 in counts:
            raise self.record(counts.index(0)).fault(name, "is empty")
        positions = self._each(lambda vector: wire.follow(vector + COUNT.size), vectors, name)
        return Columns(wire, member.type.item, positions, lambda index: (*path_of(index), name, 0))

    def records(self, *names: str) -> list[Record]:
        """A record for each table, with these members read already."""
        records = list(map(self.record, range(len(self))))
        for name in names:
            for record, value in zip(records, self[name], strict=True):
                record.known[name] = value
        return records

    def record(self, index: int) -> Record:
        return Record(self._wire, self._table, self._positions[index], self._path_of(index))
