"""`Wire`: the bytes of one FlatBuffer, of which every read is checked."""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

from ...fields import text_of
from ...fields.base import Malformed, short
from ...fields.rope import Data, Rope
from .declarations import INT32, UINT8, UINT16, UINT32, UINT64, Scalar

REFERENCE = COUNT = UINT32.layout
VTABLE_DISTANCE = SIZE_PREFIX = INT32.layout
VTABLE_HEAD = struct.Struct("<HH")
"""The size of the vtable, and that of its table."""

_UNSIGNED = [type.layout for type in (UINT64, UINT32, UINT16, UINT8)]

MAX_SIZE = 2**31 - 1
MAX_SHARING = 16
"""How many times its own size a FlatBuffer may come to, with each object counted as often as it is referred to."""
_ALLOWANCE = 1 << 16
_TABLE_COST = 24
"""What a table counts for. It may take 4 bytes in a file, but takes far more to read."""
_BEFORE, _AFTER = 32, 96
"""The bytes around a table's start in which writers put its vtable, its members and the count of its first vector."""


@lru_cache(maxsize=256)
def run_of(code: str, count: int) -> struct.Struct:
    return struct.Struct(f"<{count}{code}")


class Wire:
    """Positions count from the start of `data`. `base` is where that lies in what the schema parsed.

    With `partial`, a payload may be cut short.
    """

    def __init__(self, data: Data, base: int = 0, partial: bool = False) -> None:
        self.data = data
        self.size = len(data)
        self.base = base
        self.partial = partial
        # One tuple, so that threads never see the buffer of one window with the bounds of another.
        self._window = (memoryview(b""), 0, 0) if isinstance(data, Rope) else (data, 0, self.size)
        self._vtables: dict[int, tuple[int, ...]] = {}
        self._budget = MAX_SHARING * self.size + _ALLOWANCE

    def fault(self, cause: str, position: int) -> Malformed:
        return Malformed(cause, self.base + position)

    def unpack(self, layout: struct.Struct, position: int) -> tuple[Any, ...]:
        buffer, first, last = self._window
        if not first <= position <= last - layout.size:
            buffer, first = self._move(position, layout.size)
        return layout.unpack_from(buffer, position - first)

    def _move(self, position: int, size: int) -> tuple[memoryview, int]:
        self.require(position, size, min(position, self.size))
        assert isinstance(self.data, Rope)
        buffer, first = self.data.window(position, size)
        self._window = buffer, first, first + len(buffer)
        return buffer, first

    def approach(self, tables: list[int]) -> None:
        """Read the surroundings of tables that are about to be used, in as few reads as may be.

        Writers lay tables out from last to first, while a file's windows serve best from first to last.
        """
        if not isinstance(self.data, Rope) or self._window[1:] == (0, self.size):
            return
        ranges = [(max(start - _BEFORE, 0), min(start + _AFTER, self.size)) for start in sorted(tables)]
        self.data.prefetch(ranges)
        for start, stop in ranges:
            if not self._window[1] <= start < stop <= self._window[2]:
                self._move(start, stop - start)

    def require(self, position: int, size: int, blamed: int) -> None:
        """Refuse a range that passes the end, as a fault of the number at `blamed`."""
        if position + size <= self.size:
            return
        if position <= self.size:
            raise short(size, self.size - position, self.base + blamed)
        cause = f"refers to offset {self.base + position:,}, past the end at {self.base + self.size:,}"
        raise Malformed(cause, self.base + blamed, kind="truncated", missing=position + size - self.size)

    def _spend(self, cost: int, position: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            cause = f"refers to the same objects so often that they pass the limit of {MAX_SHARING} times its size"
            raise self.fault(cause, position)

    def spend_on_tables(self, count: int, position: int) -> None:
        self._spend(count * _TABLE_COST, position)

    def follow(self, position: int) -> int:
        """Where the reference at `position` leads."""
        distance: int = self.unpack(REFERENCE, position)[0]
        if not 0 < distance <= MAX_SIZE:
            raise self.fault(f"is the reference {distance:,}, outside the limits 1 to {MAX_SIZE:,}", position)
        self.require(position + distance, COUNT.size, position)
        return position + distance

    def slots(self, table: int, width: int) -> tuple[int, ...]:
        """How far from a table's start each member lies, by id, for at least `width` ids. 0 means absent."""
        vtable = table - self.unpack(VTABLE_DISTANCE, table)[0]
        slots = self._vtables.get(vtable)
        if slots is None or len(slots) < width:
            slots = self._read_vtable(vtable, table)
            slots = self._vtables[vtable] = slots + (0,) * (width - len(slots))
        return slots

    def _read_vtable(self, vtable: int, table: int) -> tuple[int, ...]:
        if vtable < 0:
            raise self.fault(f"has its vtable {-vtable:,} bytes before the start", table)
        self.require(vtable, VTABLE_HEAD.size, table)
        size = self.unpack(VTABLE_HEAD, vtable)[0]
        if size < VTABLE_HEAD.size or size % UINT16.size:
            raise self.fault(f"has a vtable of {size:,} bytes, which no table has", vtable)
        self._spend(size, vtable)
        return self.unpack(run_of(UINT16.code, (size - VTABLE_HEAD.size) // UINT16.size), vtable + VTABLE_HEAD.size)

    def any_number(self, table: int, position: int) -> tuple[int, int]:
        """A member of unknown width, and the most bytes that it can have by its alignment and by what follows it."""
        slots, slot = self.slots(table, 0), position - table
        self._spend(len(slots), table)
        self.require(position, 1, table)
        size = self.unpack(VTABLE_HEAD, table - self.unpack(VTABLE_DISTANCE, table)[0])[1]
        following = min([other for other in (*slots, size) if other > slot], default=slot + 1)
        room = min(following - slot, self.size - position)
        layout = next(layout for layout in _UNSIGNED if layout.size <= room and not position % layout.size)
        return self.unpack(layout, position)[0], layout.size

    # Each of these takes the position of a vector, where its count lies.

    def count(self, vector: int, item_size: int) -> int:
        count: int = self.unpack(COUNT, vector)[0]
        self.require(vector + COUNT.size, count * item_size, vector)
        return count

    def extent(self, vector: int) -> tuple[int, int]:
        """The start and the size of a payload."""
        return vector + COUNT.size, self.unpack(COUNT, vector)[0] if self.partial else self.count(vector, 1)

    def scalars(self, item: Scalar, vector: int) -> tuple[Any, ...]:
        count = self.count(vector, item.size)
        self._spend(count * item.size, vector)
        return self.unpack(run_of(item.code, count), vector + COUNT.size)

    def string(self, vector: int) -> str:
        count = self.count(vector, 1)
        self._spend(count, vector)
        return text_of(self.unpack(run_of("s", count), vector + COUNT.size)[0])

    def targets(self, vector: int) -> list[int]:
        """Where the references of a vector lead."""
        count, start = self.count(vector, REFERENCE.size), vector + COUNT.size
        self.spend_on_tables(count, vector)
        return [self.follow(start + index * REFERENCE.size) for index in range(count)]
