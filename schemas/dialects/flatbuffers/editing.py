"""Writing an edited record as its old bytes plus patches, so that whatever is not declared survives.

A value is overwritten where it fits and nothing else uses it. A new string or vector of numbers is appended. Any other
change needs a new table or vector, which must lie before the old objects that it refers to. So it is put in front of
the old bytes, and with it a new copy of each table on the way from the root.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from ...fields.rope import Payload, Rope, patched
from .building import FlatBufferBuilder, is_leaf, leaf_bytes, packed, type_in
from .declarations import ANY_NUMBER, Scalar, String, Table, TableField, Type, Vector
from .records import Record
from .survey import Survey
from .wire import COUNT, MAX_SIZE, REFERENCE, SIZE_PREFIX, Wire

_ALIGNMENT = 64
"""The old bytes move by a multiple of this, which keeps whatever alignment a writer gave them."""


class Edited(NamedTuple):
    data: Payload
    shift: int
    """How far the old bytes have moved. A member that holds a position in the file must be corrected by that."""


def edited(root: Record, identifier: bytes = b"", prefixed: bool = False) -> Edited:
    """The FlatBuffer of a root record, with all that was assigned to it."""
    if not root.is_edited():
        return Edited(root.wire.data, 0)
    editor = _Editor(root)
    position = editor.record(root, shared=False)
    size = editor.end
    if editor.front.head:
        front = editor.front.finish(position, identifier, prefixed, size)
    else:
        front = Rope()
        if prefixed:
            editor.patches.append((0, SIZE_PREFIX.pack(size - SIZE_PREFIX.size)))
    return Edited(Rope([front, patched(root.wire.data, editor.patches), *editor.appended]), len(front))


class _Editor:
    """Each method returns where an object lies after its edits. `shared` says that others reach it too."""

    def __init__(self, root: Record) -> None:
        survey = Survey(root)
        if survey.faults:
            raise survey.faults[0]
        self.front = FlatBufferBuilder(_ALIGNMENT)
        self.patches: list[tuple[int, Payload]] = []
        self.appended: list[Payload] = []
        self.end = root.wire.size
        self._owner = root.wire
        self._wire = Wire(root.wire.data, root.wire.base)
        self._uses = survey.uses

    def record(self, record: Record, shared: bool) -> int:
        if not record.is_edited():
            return record.position
        shared = shared or self._uses[record.position] > 1
        changes: dict[TableField, Any] = {}
        for name, member in record.table.members.items():
            if name in record.assigned or isinstance(record.known.get(name), Record | list):
                new = self._member(record, member, shared)
                if new != self._stored(record, member):
                    changes[member] = new
        if not changes:
            return record.position
        patches = [_patch(record, member, new) for member, new in changes.items()]
        if not shared and None not in patches:
            self.patches += filter(None, patches)
            return record.position
        contents = {member: self._stored(record, member) for member in record.table.members.values()} | changes
        return self.front.table({member: new for member, new in contents.items() if new is not None}, record.unknown())

    def _stored(self, record: Record, member: TableField) -> Any:
        """A member's number, or the position that it refers to."""
        return record.stored(member.name) if isinstance(member.type, Scalar) else record.target(member.name)

    def _member(self, record: Record, member: TableField, shared: bool) -> Any:
        """What `_stored` is to give after the edits."""
        if isinstance(member.type, Scalar):
            return record[member.name]
        if member.name not in record:
            return None
        return self._object(type_in(member, record), record[member.name], record.target(member.name), shared)

    def _object(self, type: Type, value: Any, old: int | None, shared: bool) -> int:
        """`old` is the position of what the value replaces."""
        if isinstance(value, Record) and value.wire is self._owner:
            return self.record(value, shared or value.position != old)
        shared = shared or old is None or self._uses[old] > 1
        if is_leaf(type):
            return self._leaf(type, value, None if shared else old)
        if isinstance(type, Vector) and isinstance(type.item, Table):
            return self._tables(type.item, value, old, shared)
        return self.front.add(type, value)

    def _tables(self, table: Table, items: list[Any], old: int | None, shared: bool) -> int:
        stored = [] if old is None else self._wire.targets(old)
        positions = [item.position if isinstance(item, Record) else None for item in items]
        # A table that was moved within its vector can be patched still, unless it is now in it twice.
        own = set(stored).intersection(position for position, count in Counter(positions).items() if count == 1)
        targets = [
            self._object(table, item, position if position in own else None, shared)
            for item, position in zip(items, positions, strict=True)
        ]
        return old if old is not None and targets == stored else self.front.references(targets)

    def _leaf(self, type: Type, value: Any, old: int | None) -> int:
        count, items, alignment = leaf_bytes(type, value)
        if old is not None and not isinstance(type, String) and count == COUNT.pack(self._wire.count(old, 0)):
            self.patches.append((old + COUNT.size, items))
            return old
        position = self.end + -(self.end + COUNT.size) % alignment
        stop = position + COUNT.size + len(items)
        if stop > MAX_SIZE:  # gigabytes of other data follow the FlatBuffer
            return self.front.add(type, value)
        self.appended += bytes(position - self.end), count, items, bytes(-stop % COUNT.size)
        self.end = stop + -stop % COUNT.size
        return position


def _patch(record: Record, member: TableField, new: Any) -> tuple[int, bytes] | None:
    """What sets a member in its table's own bytes, if anything can."""
    place = record.place(member.name)
    if place is None or new is None or member.type is ANY_NUMBER:
        return None
    if isinstance(member.type, Scalar):
        return place, packed(member, new)
    return (place, REFERENCE.pack(new - place)) if new > place else None
