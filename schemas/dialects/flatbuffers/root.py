"""`Root`: the field that parses, builds, draws and explains a FlatBuffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ...fields.base import Detail, Limit, Malformed, Span, short
from ...fields.draw import Draw
from ...fields.expressions import PARTIAL
from ...fields.rope import Data, Payload
from .. import Dialect, Member, RecordType
from . import declarations
from .building import FlatBufferBuilder
from .declarations import Scalar, Table, Union, tables_of
from .editing import edited
from .examples import drawn
from .records import Record, placed
from .survey import REFERENCE_LABEL, Survey
from .wire import MAX_SHARING, MAX_SIZE, REFERENCE, SIZE_PREFIX, Wire

EXPANSION = Limit(1024, "How many times a model's size its tensors may come to, through shared or sparse values.")
_SIZE = "The bytes of the FlatBuffer that follows."
_IDENTIFIER = "Says which schema the FlatBuffer has."


class Root(Dialect):
    """A FlatBuffer whose root is `table`. It takes all remaining bytes or, if `prefixed`, as many as its size says.

    It parses to a `Record`, which builds to the same bytes plus its edits. A dict is laid out afresh.
    """

    mark = "payload"  # so that a list of these may be cut short when only a header is wanted
    takes_rope = True

    def __init__(self, table: Table, identifier: bytes = b"", prefixed: bool = False) -> None:
        super().__init__(PARTIAL)
        self.table = table
        self.identifier = identifier
        self.prefixed = prefixed
        self._reference = SIZE_PREFIX.size if prefixed else 0
        """The position of the reference to the root table."""

    def read(self, data: Data, start: int, /, *args: Any) -> tuple[Any, int]:
        wire = Wire(data[start:] if start else data, start, bool(args[0]))
        if self.prefixed:
            wire = self._measured(wire)
        return self._root(wire), start + wire.size

    def _measured(self, rest: Wire) -> Wire:
        """The part of `rest` that its size prefix claims."""
        size, left = rest.unpack(SIZE_PREFIX, 0)[0], rest.size - SIZE_PREFIX.size
        if size < REFERENCE.size:
            raise rest.fault(f"has the size {size:,}, which no FlatBuffer has", 0)
        if size <= left:
            return Wire(rest.data[: SIZE_PREFIX.size + size], rest.base)
        if rest.partial:
            return rest
        try:
            survey = Survey(self._root(rest))
        except Malformed:
            raise short(size, left, rest.base) from None
        only_padding_is_lost = 0 < SIZE_PREFIX.size + size - survey.end <= -survey.end % REFERENCE.size
        if survey.faults or only_padding_is_lost:
            raise short(size, left, rest.base)
        raise rest.fault(f"has the size {size:,}, but is whole in the {left:,} bytes that remain", 0)

    def _root(self, wire: Wire) -> Record:
        start = self._reference + REFERENCE.size
        try:
            wire.require(0, start + len(self.identifier), 0)
            found = bytes(wire.data[start : start + len(self.identifier)])
            if found != self.identifier:
                raise Malformed(f"is {found!r}, not {self.identifier!r}", wire.base + start, field=".identifier")
            position = wire.follow(self._reference)
        except Malformed as error:
            raise placed(error, ("reference",)) from None
        try:
            wire.slots(position, self.table.width)
        except Malformed as error:
            raise placed(error, ("vtable",)) from None
        return Record(wire, self.table, position)

    def write(self, value: Any, /, *args: Any) -> Payload:
        if isinstance(value, Record) and not value.path:
            return edited(value, self.identifier, self.prefixed).data
        builder = FlatBufferBuilder()
        return builder.finish(builder.add(self.table, value), self.identifier, self.prefixed)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return self.read(memoryview(bytes(self.write(drawn(draw, self.table)))), 0, False)[0]

    def describe(self) -> str:
        identifier = f" and the identifier `{self.identifier.decode()}`" if self.identifier else ""
        flatbuffer = f"a FlatBuffer with the root table `{self.table.title}`{identifier}"
        return f"an int32 size, then {flatbuffer}" if self.prefixed else f"{flatbuffer}, to the end"

    def outline(self, data: Data, start: int, stop: int, detail: Detail, /, *args: Any) -> Iterator[Span]:
        wire, first = Wire(data[start:], start), start + self._reference
        if self.prefixed:
            size = wire.unpack(SIZE_PREFIX, 0)[0]
            yield Span(start, first, ".length", size, "length", SIZE_PREFIX.pack, (first, first + size), _SIZE)
            wire = Wire(data[start : first + max(size, 0)], start)
        after = first + REFERENCE.size
        distance = wire.unpack(REFERENCE, self._reference)[0]
        yield Span(first, after, ".reference", distance, "offset", REFERENCE.pack, docs=REFERENCE_LABEL.doc)
        root = self._root(wire)
        if self.identifier:
            yield Span(after, after + len(self.identifier), ".identifier", self.identifier, "tag", docs=_IDENTIFIER)
        survey = Survey(root, detail)
        yield from survey.spans
        if survey.faults:
            raise survey.faults[0]

    def record_types(self) -> Iterable[RecordType]:
        for table in self.table.reachable():
            yield RecordType(table.title, table.doc, [_documented(member) for member in table.members.values()])

    def limits(self) -> Iterable[Limit]:
        yield Limit(MAX_SIZE, "The bytes of one FlatBuffer.")
        yield Limit(
            MAX_SHARING, "How many times its size a FlatBuffer may come to, with a shared object counted at each use."
        )


def _documented(member: declarations.TableField) -> Member:
    type, tables = member.type, tables_of(member.type)
    text = type.title
    if isinstance(type, Union):
        text = "union: " + ", ".join(f"{number} `{table.title}`" for number, table in type.tables.items() if table.doc)
    elif tables:
        text = text.removesuffix(tables[0].title) + f"`{tables[0].title}`"
    default = str(member.default) if isinstance(type, Scalar) else ""
    cells = {"Id": str(member.id), "Field": f"`{member.name}`", "Type": text, "Default": default}
    return Member(member.name, member.doc, cells, tuple(table.title for table in tables))
