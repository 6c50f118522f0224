"""`Survey`: a visit to every object of a FlatBuffer, to verify it, to find what is shared, or to name its bytes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from ...fields.base import FOLDED, Detail, Malformed, Path, Span, key_step
from .declarations import (
    ANY_NUMBER,
    INT32,
    UINT8,
    UINT16,
    UINT32,
    Bytes,
    Scalar,
    String,
    Table,
    TableField,
    Type,
    Union,
    Vector,
)
from .records import Record, placed
from .wire import COUNT, REFERENCE, VTABLE_DISTANCE, VTABLE_HEAD, Wire

_MOST_FAULTS = 1000
_MOST_NAMED = 64
"""The items of a longer vector of numbers get one span for all."""
_MOST_PADDING = 16


class Label(NamedTuple):
    """What a span says of bytes that are no member."""

    mark: str
    doc: str


_About = Label | TableField
REFERENCE_LABEL = Label("offset", "How far after this number the object starts.")
_VTABLE = Label("offset", "Starts a table: how far before it its vtable lies, which says where its fields are.")
_VTABLE_LENGTH = Label("length", "The bytes of this vtable, which other tables may share.")
_TABLE_LENGTH = Label("", "The bytes of a table that has this vtable.")
_SLOT = Label("offset", "For the field with this id, its offset in the table; 0 if it is absent.")
_LENGTH = Label("length", "How many items follow, or for a string how many bytes.")
_END = Label("", "A NUL, which the length does not count.")
_UNDECLARED = Label("", "A field that the schema does not declare. It is kept as it is.")


class Survey:
    """What was found below a record, as it is stored. An object is visited once, however often it is shared.

    With a `detail`, it also makes `spans`, and passes over the items of long vectors that are not wanted.
    """

    def __init__(self, root: Record, detail: Detail | None = None) -> None:
        self.faults: list[Malformed] = []
        """What cannot be read. The rest is visited all the same."""
        self.flaws: list[Malformed] = []
        """What can be read, but is refused by the reference's verifier: misalignment, and a string without its NUL."""
        self.uses = Counter([root.position])
        """How many references lead to each position."""
        self.end = 0
        """Where the last object stops."""
        self.spans: list[Span] = []
        self._detail = detail or Detail()
        self._names_bytes = detail is not None
        self._wire = Wire(root.wire.data, root.wire.base)
        self._seen: set[tuple[int, object]] = set()
        try:
            self._table(root.table, root.position, root.path)
        except Malformed as error:
            self.faults.append(placed(error, root.path))
        self.spans.sort(key=lambda span: span.start)

    def _found(self, start: int, size: int, alignment: int, path: Path) -> None:
        self.end = max(self.end, start + size)
        if start % alignment:
            self.flaws.append(placed(self._wire.fault(f"is not aligned to {alignment} bytes", start), path))

    def _name(self, start: int, size: int, path: Path, value: Any, about: _About, type: Scalar | None = None) -> None:
        if self._names_bytes and size:
            encode: Callable[[int], bytes] | None = type.layout.pack if type and type.code not in "f?" else None
            start, field = self._wire.base + start, "".join(map(key_step, path))
            self.spans.append(Span(start, start + size, field, value, about.mark, encode, docs=about.doc))

    def _number(self, type: Scalar, position: int, path: Path, about: _About) -> Any:
        value = self._wire.unpack(type.layout, position)[0]
        self._found(position, type.size, type.size, path)
        self._name(position, type.size, path, value, about, type)
        return value

    def _is_new(self, position: int, kind: object) -> bool:
        if (position, kind) in self._seen:
            return False
        self._seen.add((position, kind))
        return True

    def _table(self, table: Table, position: int, path: Path) -> None:
        wire = self._wire
        vtable = position - self._number(INT32, position, (*path, "vtable"), _VTABLE)
        slots = wire.slots(position, table.width)
        if self._is_new(vtable, VTABLE_DISTANCE):
            self._vtable(vtable, (*path, "vtable"))
        for name, member in table.members.items():
            if slot := slots[member.id]:
                try:
                    self._member(member, position, slot, slots, (*path, name))
                except Malformed as error:
                    self._note(placed(error, (*path, name)))
        if self._names_bytes:
            for id, slot in enumerate(slots):
                if slot and id not in table.ids and position + slot < wire.size:
                    self._any_number(position, slot, (*path, f"unknown_{id}"))

    def _note(self, fault: Malformed) -> None:
        if len(self.faults) >= _MOST_FAULTS:
            raise fault
        self.faults.append(fault)

    def _vtable(self, vtable: int, path: Path) -> None:
        size = self._number(UINT16, vtable, (*path, "length"), _VTABLE_LENGTH)
        self._found(vtable, size, 1, path)
        if self._names_bytes:
            self._number(UINT16, vtable + UINT16.size, (*path, "table_length"), _TABLE_LENGTH)
            for id, place in enumerate(range(vtable + VTABLE_HEAD.size, vtable + size, UINT16.size)):
                self._number(UINT16, place, (*path, "slots", id), _SLOT)

    def _any_number(self, table: int, slot: int, path: Path) -> None:
        value, size = self._wire.any_number(table, table + slot)
        self._found(table + slot, size, 1, path)
        self._name(table + slot, size, path, value, _UNDECLARED)

    def _member(self, member: TableField, table: int, slot: int, slots: tuple[int, ...], path: Path) -> None:
        type = member.type
        if type is ANY_NUMBER:
            self._any_number(table, slot, path)
        elif isinstance(type, Scalar):
            self._number(type, table + slot, path, member)
        elif not isinstance(type, Union):
            self._reference(type, table + slot, path, member)
        elif (selector := slots[member.id - 1]) and (number := self._wire.unpack(UINT8.layout, table + selector)[0]):
            self._reference(type[number], table + slot, path, member)

    def _reference(self, type: Type, place: int, path: Path, member: TableField) -> None:
        self._number(UINT32, place, (*path, "reference"), REFERENCE_LABEL)
        target = self._wire.follow(place)
        self.uses[target] += 1
        if not self._is_new(target, type):
            return
        if isinstance(type, Table):
            self._table(type, target, path)
            return
        count = self._number(UINT32, target, (*path, "length"), _LENGTH)
        if isinstance(type, Vector):
            self._vector(type, target, path, member)
            return
        wire, start = self._wire, target + COUNT.size
        wire.count(target, 1)
        self._found(start, count, 1, path)
        if isinstance(type, Bytes):
            self._name(start, count, path, wire.data[start : start + count], Label("payload", member.doc))
        elif isinstance(type, String):
            self._name(start, count, path, self._names_bytes and wire.string(target), Label("text", member.doc))
            if self._number(UINT8, start + count, (*path, "end"), _END):
                self.flaws.append(placed(wire.fault("does not end with a NUL", start + count), path))

    def _vector(self, type: Vector, vector: int, path: Path, member: TableField) -> None:
        wire, item, start = self._wire, type.item, vector + COUNT.size
        if not isinstance(item, Scalar):
            count = wire.count(vector, REFERENCE.size)
            wire.spend_on_tables(count, vector)
            if count <= self._detail.most:
                with suppress(Malformed):  # the item at fault is named below
                    wire.approach(wire.targets(vector))
            for index in self._wanted(vector, count, path):
                try:
                    self._reference(item, start + index * REFERENCE.size, (*path, index), member)
                except Malformed as error:
                    self._note(placed(error, (*path, index)))
            return
        count = wire.count(vector, item.size)
        self._found(start, count * item.size, 1, path)
        if self._names_bytes:
            values = wire.scalars(item, vector)
            if not member.mark or count > _MOST_NAMED:
                self._name(start, count * item.size, path, values, Label("", member.doc))
                return
            for index, value in enumerate(values):
                self._name(start + index * item.size, item.size, (*path, index), value, member, item)

    def _wanted(self, vector: int, count: int, path: Path) -> Iterable[int]:
        """The items of a vector of references to visit. The others get one span for their references."""
        (most, offset), start = self._detail, vector + COUNT.size
        if count <= most:
            return range(count)
        wanted = list(range(most))
        if offset >= 0:
            # An item has no one range of bytes. Writers put what a table holds right after it.
            offset -= self._wire.base
            before = []
            with suppress(Malformed):  # a reference is bad, and is named if it is wanted
                before = [(at, index) for index, at in enumerate(self._wire.targets(vector)) if at <= offset]
            near = {(offset - start) // REFERENCE.size, max(before, default=(0, 0))[1]}
            wanted += sorted(index for index in near if most <= index < count)
        for first, last in pairwise([most - 1, *wanted[most:], count]):
            self._name(
                start + (first + 1) * REFERENCE.size, (last - first - 1) * REFERENCE.size, path, None, Label(FOLDED, "")
            )
        return wanted


def true_cause(error: Malformed, root: Record) -> Malformed:
    """Tell a FlatBuffer that was cut from one with a wrong number, which also leads past the end.

    Nothing records the length. But a cut takes the last objects, while a wrong number leaves all the others whole.
    """
    if error.kind != "truncated":
        return error
    survey = Survey(root)
    beyond = [fault for fault in survey.faults if fault.kind == "truncated"]
    if not beyond:  # it is about bytes outside the FlatBuffer
        return error
    unexplained = root.wire.base + survey.end - (error.offset or 0)
    # Either the last object starts in the file and ends beyond it, or all of it is lost.
    is_last = unexplained <= _MOST_PADDING or error.missing <= _MOST_PADDING
    if len(beyond) > 1 or is_last:
        error.missing = max(fault.missing for fault in beyond)
        return error
    return Malformed(f"{error}; the rest is whole, so this number is wrong", error.offset, field=error.field)
