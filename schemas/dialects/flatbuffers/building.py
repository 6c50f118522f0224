"""Laying objects out from last to first, as the reference does, since a reference can only lead forward."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from ...fields.base import Malformed
from ...fields.rope import Payload, Rope
from .declarations import UINT16, Bytes, Scalar, String, Table, TableField, Type, Union, Vector
from .records import Record, refuse_unknown
from .wire import COUNT, MAX_SIZE, REFERENCE, SIZE_PREFIX, VTABLE_DISTANCE, VTABLE_HEAD, run_of

_MAX_SLOT = 2**16 - 1


def is_leaf(type: Type) -> bool:
    """Whether objects of this type hold no reference."""
    return isinstance(type, String | Bytes) or (isinstance(type, Vector) and isinstance(type.item, Scalar))


def leaf_bytes(type: Type, value: Any) -> tuple[Payload, Payload, int]:
    """The count and the items of a leaf, and the alignment that the items need."""
    if isinstance(type, String):
        text = value.encode("utf-8", "surrogateescape")
        return COUNT.pack(len(text)), text + b"\0", COUNT.size
    if isinstance(type, Bytes):
        payload = value if isinstance(value, bytes | Rope) else memoryview(value).cast("B")
        if len(payload) > MAX_SIZE:
            raise Malformed(f"has {len(payload):,} bytes, over the limit of {MAX_SIZE:,} for a FlatBuffer")
        return COUNT.pack(len(payload)), payload, max(type.alignment, COUNT.size)
    assert isinstance(type, Vector) and isinstance(type.item, Scalar)
    return COUNT.pack(len(value)), run_of(type.item.code, len(value)).pack(*value), max(type.item.size, COUNT.size)


def type_in(member: TableField, values: Mapping[str, Any]) -> Type:
    """The type of a member among `values`, which for a union is the table that they select."""
    return member.type[values.get(member.selector) or 0] if isinstance(member.type, Union) else member.type


class FlatBufferBuilder:
    """Positions count from the end of what is built, so they are negative. Other bytes may follow it."""

    def __init__(self, alignment: int = 1) -> None:
        self.head = 0
        """The position of what was put last."""
        self._alignment = alignment
        self._parts: list[Payload] = []
        self._vtables: dict[bytes, int] = {}

    def _put(self, payload: Payload) -> int:
        self._parts.append(payload)
        self.head -= len(payload)
        return self.head

    def _align(self, alignment: int, size: int = 0) -> None:
        """Pad, so that `size` more bytes will start at a multiple of `alignment`."""
        self._alignment = max(self._alignment, alignment)
        if gap := (self.head - size) % alignment:
            self._put(bytes(gap))

    def add(self, type: Type, value: Any) -> int:
        """Lay out a plain value and all that it holds. Returns its position."""
        if isinstance(type, Table):
            return self._add_table(type, value)
        if not is_leaf(type):
            assert isinstance(type, Vector)
            return self.references([self.add(type.item, item) for item in value])
        count, items, alignment = leaf_bytes(type, value)
        self._align(alignment, len(items))
        self._put(items)
        return self._put(count)

    def _add_table(self, table: Table, values: Mapping[str, Any]) -> int:
        if isinstance(values, Record):
            refuse_unknown(values)
        contents: dict[TableField, Any] = {}
        for name in values:
            if name not in table.members:
                raise Malformed(f"{table.title} has no member {name!r}")
        for name, member in table.members.items():
            value = values[name] if name in values else None  # noqa: SIM401 - a record has a default for all
            if value is not None:
                is_number = isinstance(member.type, Scalar)
                contents[member] = value if is_number else self.add(type_in(member, values), value)
        return self.table(contents)

    def references(self, targets: Sequence[int]) -> int:
        self._align(REFERENCE.size)
        start = self.head - len(targets) * REFERENCE.size
        distances = [target - start - index * REFERENCE.size for index, target in enumerate(targets)]
        self._put(run_of("I", len(targets)).pack(*distances))
        return self._put(COUNT.pack(len(targets)))

    def table(self, contents: Mapping[TableField, Any], elsewhere: Mapping[int, int] | None = None) -> int:
        """A table of numbers, and of the positions to refer to. `elsewhere` are members that lie in place, by id."""
        places, end = dict(elsewhere or {}), self.head
        for member, value in contents.items():
            if not isinstance(member.type, Scalar):
                self._align(REFERENCE.size)
                places[member.id] = self._put(REFERENCE.pack(value - self.head + REFERENCE.size))
            elif value != member.default:
                self._align(member.type.size)
                places[member.id] = self._put(packed(member, value))
        self._align(VTABLE_DISTANCE.size)
        start = self.head - VTABLE_DISTANCE.size
        slots = [places[id] - start if id in places else 0 for id in range(max(places, default=-1) + 1)]
        size = max([end, *(place + 1 for place in places.values())]) - start
        if size > _MAX_SLOT:
            raise Malformed("cannot be changed so without moving a field that tensorio does not know")
        vtable = VTABLE_HEAD.pack(VTABLE_HEAD.size + len(slots) * UINT16.size, size)
        vtable += run_of(UINT16.code, len(slots)).pack(*slots)
        is_new = vtable not in self._vtables
        self._put(VTABLE_DISTANCE.pack(start - self._vtables.setdefault(vtable, start - len(vtable))))
        if is_new:
            self._put(vtable)
        return start

    def finish(self, root: int, identifier: bytes, prefixed: bool, following: int = 0) -> Rope:
        """All that was put, after a header. A size prefix also counts the `following` bytes."""
        self._align(
            max(self._alignment, REFERENCE.size), SIZE_PREFIX.size * prefixed + REFERENCE.size + len(identifier)
        )
        self._put(identifier)
        self._put(REFERENCE.pack(root - self.head + REFERENCE.size))
        if -self.head > MAX_SIZE:
            raise Malformed(f"has {-self.head:,} bytes, over the limit of {MAX_SIZE:,} for a FlatBuffer")
        if prefixed:
            self._put(SIZE_PREFIX.pack(following - self.head))
        return Rope(reversed(self._parts))


def packed(member: TableField, value: Any) -> bytes:
    assert isinstance(member.type, Scalar)
    try:
        return member.type.layout.pack(value)
    except (struct.error, OverflowError):
        raise Malformed(f"{member.name} is {value!r}, which is no {member.type.title}") from None
