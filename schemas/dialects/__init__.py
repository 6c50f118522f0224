"""Layouts that are no sequence of fields: JSON, protobuf and FlatBuffers.

Each is a `Dialect`, which is all that the compiler, the fuzzer, the docs and `explain` know of it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from ..fields import Field, Table


class Declared:
    """A member that is declared as in a schema: `"name" / member * "doc"`."""

    name = doc = ""

    def __rtruediv__(self, name: str) -> Self:
        self.name = name
        return self

    def __mul__(self, doc: str) -> Self:
        self.doc = doc
        return self


class Member(NamedTuple):
    """One named value of a record."""

    name: str
    """Its step in a field's path, and in an override's."""
    docs: str
    cells: Mapping[str, str]
    """What its row of the reference page says before the meaning, by column."""
    holds: tuple[str, ...] = ()
    """The titles of the record types that its value, or each item of it, may have."""


class RecordType(NamedTuple):
    """A declared group of members: a JSON object, a protobuf message, a FlatBuffers table."""

    title: str
    docs: str
    members: list[Member]


class Dialect(Field):
    """A field whose inside is declared as record types.

    Besides `record_types`, it gives `read`, `write`, `draw` and `outline` as any `Field`, all from those declarations.
    `draw` makes each member's value through `Draw.member`, so that overrides reach it.
    """

    def record_types(self) -> Iterable[RecordType]:
        """Every record type that the field can hold, once each, the outermost first."""
        raise NotImplementedError

    def tables(self) -> Iterator[Table]:
        for record in self.record_types():
            columns = [*(record.members[0].cells if record.members else ()), "Meaning"]
            rows = [[*member.cells.values(), member.docs] for member in record.members]
            yield Table(record.title, record.docs, columns, rows)
