"""Declaring tables, and the types of their members."""

from __future__ import annotations

import struct
from collections.abc import Mapping, MutableMapping
from functools import cache
from typing import Any, TypeAlias

from .. import Declared


class Scalar:
    """A little-endian number. `code` is its letter for `struct`."""

    def __init__(self, title: str, code: str) -> None:
        self.title = title
        self.code = code
        self.layout = struct.Struct(f"<{code}")
        self.size = self.layout.size


BOOL = Scalar("bool", "?")
INT8 = Scalar("int8", "b")
UINT8 = Scalar("uint8", "B")
UINT16 = Scalar("uint16", "H")
INT32 = Scalar("int32", "i")
UINT32 = Scalar("uint32", "I")
INT64 = Scalar("int64", "q")
UINT64 = Scalar("uint64", "Q")
FLOAT32 = Scalar("float32", "f")
ANY_NUMBER = Scalar("number", "Q")
"""The bits of a number of unknown width. Written as eight bytes, they read the same at any width."""


class String:
    """A byte count, UTF-8, and a NUL that is not counted."""

    title = "string"


STRING = String()


class Bytes:
    """A payload, which is neither read nor copied. A new one starts at a multiple of `alignment`."""

    title = "bytes"

    def __init__(self, alignment: int = 1) -> None:
        self.alignment = alignment


class Vector:
    """A count, then that many numbers, or references to strings or tables."""

    def __init__(self, item: Scalar | String | Table) -> None:
        self.item = item
        self.title = f"vector of {item.title}"


class Union:
    """One of several tables, by a number from 1 that the member before it holds. 0 stands for none."""

    title = "union"

    def __init__(self, tables: Mapping[int, Table]) -> None:
        self.tables = tables

    def __getitem__(self, number: int) -> Table:
        return self.tables.get(number, UNKNOWN)

    def number_of(self, table: Table) -> int:
        return next(number for number, other in self.tables.items() if other is table)


class TableField(Declared):
    """A field of a table. `mark` is as in `Span`."""

    def __init__(self, id: int, type: Type, default: float, mark: str) -> None:
        self.id = id
        self.type = type
        self.default = default
        self.mark = mark

    @property
    def selector(self) -> str:
        """For a union, the name of the member that says which table it holds."""
        return f"{self.name}_type"


def field(id: int, type: Type, default: float = 0, mark: str = "") -> TableField:
    """`default` is the value of a number that is absent. A union takes the ids `id - 1` and `id`."""
    return TableField(id, type, default, mark)


class Table:
    """A record whose members may each be absent. A file may hold further members, of which nothing is known."""

    def __init__(self, title: str, doc: str, *members: TableField) -> None:
        self.title = title
        self.doc = doc
        """Empty for a table that is not declared, but only passed through."""
        selectors = [
            member.selector / field(member.id - 1, UINT8, mark="tag") * f"Which table `{member.name}` is; 0 for none."
            for member in members
            if isinstance(member.type, Union)
        ]
        self.members = {member.name: member for member in sorted([*members, *selectors], key=lambda member: member.id)}
        self.ids = frozenset(member.id for member in self.members.values())
        self.width = max(self.ids, default=-1) + 1

    def reachable(self) -> list[Table]:
        """This table and all declared ones that it can hold, nearest first."""
        tables = [self]
        for table in tables:
            for member in table.members.values():
                tables += [other for other in tables_of(member.type) if other not in tables]
        return tables


Type: TypeAlias = Scalar | String | Bytes | Vector | Union | Table

Values: TypeAlias = MutableMapping[str, Any]
"""The members of one table by name: a dict, or a `Record`."""

UNKNOWN = Table("table", "")
"""What a union holds under a number that is not declared."""


@cache
def numbers(count: int) -> Table:
    """An undeclared table of which it is known that its first `count` members are numbers. So it can be moved."""
    return Table("table", "", *(f"field_{id}" / field(id, ANY_NUMBER, default=-1) for id in range(count)))


def tables_of(type: Type) -> list[Table]:
    """The declared tables that a value of this type, or each item of it, may be."""
    if isinstance(type, Vector):
        return tables_of(type.item)
    if isinstance(type, Union):
        return [table for table in type.tables.values() if table.doc]
    return [type] if isinstance(type, Table) else []
