"""A schema as tables that link to each other. A structure that is used twice has one table."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping

from tensorio.compiler import walk
from tensorio.docs.reference import phrases
from tensorio.docs.reference.expressions import code
from tensorio.schemas import fields

LINK = re.compile("\0(\\d+)\0")
"""In a cell, the table with this index. The page makes it a link once it knows the anchors."""

_WORTH_A_NAME = 48
"""A named type whose phrase is longer than this, and is needed twice, is spelled out once."""
_NO_TYPES = ("Meaning", "Field", "Name")
"""The columns in which a word between backticks is no structure's title, even if it is spelled like one."""


def link(index: int) -> str:
    return f"\0{index}\0"


class Tables:
    """All the tables of a page. It is the `phrases.Writer` that fills them."""

    def __init__(
        self, files: Mapping[str, fields.Schema], names: Mapping[int, str], stated: Iterable[fields.Table]
    ) -> None:
        self.unit = "byte"
        self.by_index: dict[int, fields.Table] = {}
        self.types: dict[str, str] = {}
        """The named types that are spelled out once."""
        self._names = names
        self._index: dict[Hashable, int] = {}
        """The table of each construct by its `id`, and of each finished table by its contents."""
        self._named: set[int] = set()
        self._bound: dict[Hashable, fields.Schema] = {}
        self._open: set[int] = set()
        self._owner = self._title = ""
        """The title of the table that is being filled, and the one that a table for the current field would get."""
        parents = {id(field): field for schema in files.values() for field in walk.descendants(schema)}
        self._uses = Counter(id(child) for field in parents.values() for child in walk.children(field))
        self.files = {title: self(schema, title.replace("`", "")) for title, schema in files.items()}
        """The phrase for each top-level schema."""
        self.stated = sorted({self._add(table) for table in stated})
        """Which tables are the module's own, not a field's."""
        self._link_titles()

    def __call__(self, field: fields.Schema, name: str | None = None) -> str:
        outer, own = self._title, self._names.get(id(field))
        if own or name:
            self._title = own or ".".join(filter(None, [self._owner, name]))
        text = phrases.phrase(self, field)
        self._title = outer
        if isinstance(field, fields.Field):
            indexes = [self._add(table) for table in field.tables()]
            if indexes and not any(code(self.by_index[index].title) in text for index in indexes):
                text += f": see {link(indexes[0])}"
        if own and self._uses[id(field)] > 1 and len(text) > _WORTH_A_NAME and not LINK.search(text):
            self.types[own] = text
            return f"[{own}](#named-types)"
        return text

    def bound(self, bind: Callable[[], fields.Schema]) -> str:
        # By code and closure, since a function may make a new schema at each call.
        cells = [id(cell.cell_contents) for cell in getattr(bind, "__closure__", None) or ()]
        key = (getattr(bind, "__code__", bind), *cells)
        if key not in self._bound:
            self._bound[key] = bind()
        schema = self._bound[key]
        if id(schema) in self._open and id(schema) not in self._index:
            return "the same again"
        self._open.add(id(schema))
        text = self(schema)
        self._open.discard(id(schema))
        return text

    def table(self, field: phrases.F, fill: Callable[[phrases.Writer, phrases.F], fields.Table]) -> str:
        if id(field) in self._index:
            return link(self._index[id(field)])
        # The index comes first, since the table's rows may lead back to it.
        index = self._index[id(field)] = len(self.by_index)
        outer, title = self._owner, self._title
        self.by_index[index] = fields.Table(title, "", (), ())
        self._owner, self._title = title, f"{title}.item"
        table = self.by_index[index] = fill(self, field)._replace(title=title)
        self._owner, self._title = outer, title
        first = self._index.setdefault((table.text, *map(tuple, table.rows)), index)
        if title in self._names.values():
            self._named.add(index)
        elif first != index == len(self.by_index) - 1:  # made twice, as by a function, and nothing links to it yet
            del self.by_index[index]
            self._index[id(field)] = first
        return link(self._index[id(field)])

    def _add(self, table: fields.Table) -> int:
        index = self._index.setdefault((table.title, *map(tuple, table.rows)), len(self.by_index))
        self.by_index.setdefault(index, table)
        self._named.add(index)
        return index

    def _link_titles(self) -> None:
        """Fields and stated tables name a table by its title between backticks."""
        links = {code(self.by_index[index].title): link(index) for index in sorted(self._named)}

        def linked(cell: str) -> str:
            return re.sub("`[^`]+`", lambda name: links.get(name[0], name[0]), cell)

        self.files = {title: linked(text) for title, text in self.files.items()}
        for index, table in self.by_index.items():
            has_types = [number > 0 and column not in _NO_TYPES for number, column in enumerate(table.columns)]
            rows = [
                [linked(cell) if is_type else cell for cell, is_type in zip(row, has_types, strict=True)]
                for row in table.rows
            ]
            self.by_index[index] = table._replace(rows=rows)
