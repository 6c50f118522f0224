"""A schema as tables that link to each other. A layout that is used twice, or in two byte orders, has one table."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tensorio.compiler import walk
from tensorio.docs import phrases
from tensorio.docs.expressions import code
from tensorio.schemas import fields

LINK = re.compile("\0(\\d+)\0")
"""In a cell, the table with this index."""

_NUMBER = re.compile(r"\b(?:u?int|float)\d+(?:le|be)?\b|\b(?:little|big)-endian\b")
_WORTH_A_NAME = 48
"""A named type whose phrase is longer than this, and is needed twice, is spelled out once."""

Change = tuple[str, str, str]
"""A field, a number type in it, and the type that stands there in a variant."""


class Layout:
    """Implements `phrases.Writer`. `files` has the phrase of each top-level schema."""

    def __init__(self, files: Mapping[str, Any], names: Mapping[int, str], extra: Iterable[fields.Table]) -> None:
        self.unit = "byte"
        self.tables: dict[int, fields.Table] = {}
        self.types: dict[str, str] = {}
        """The named types that are spelled out once."""
        self._names = dict(names)
        self._index: dict[Any, int] = {}
        self._bound: dict[Any, Any] = {}
        self._open: set[int] = set()
        self._owner, self._title, self._named = "", "", set[int]()
        parents = {id(field): field for schema in files.values() for field in walk.descendants(schema)}
        self._uses = Counter(id(child) for field in parents.values() for child in walk.children(field))
        self.files = {title: self(schema, title.replace("`", "")) for title, schema in files.items()}
        self.extra = {self._add(table) for table in extra}
        """Which tables are the module's own, not a field's."""
        self._merge_variants()
        self._link_titles()

    def __call__(self, field: Any, name: str | None = None) -> str:
        outer, own = self._title, self._names.get(id(field))
        if own or name:
            self._title = own or ".".join(filter(None, [self._owner, name]))
        text = phrases.phrase(self, field)
        self._title = outer
        if isinstance(field, fields.Field):
            indexes = [self._add(table) for table in field.tables()]
            if indexes and not any(code(self.tables[index].title) in text for index in indexes):
                text += f": see \0{indexes[0]}\0"
        if own and self._uses[id(field)] > 1 and len(text) > _WORTH_A_NAME and not LINK.search(text):
            self.types[own] = text
            return f"[{own}](#named-types)"
        return text

    def bound(self, field: Any) -> str:
        bind = field.subconfunc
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

    def table(self, field: Any, fill: Callable[[phrases.Writer, Any], fields.Table]) -> str:
        if id(field) not in self._index:
            index = self._index[id(field)] = len(self.tables)
            outer, title = self._owner, self._title
            self.tables[index], self._owner = fields.Table(title, "", (), ()), title
            if title in self._names.values():
                self._named.add(index)
            self._title = f"{title}.item"
            self.tables[index] = fill(self, field)._replace(title=title)
            self._owner, self._title = outer, title
        return f"\0{self._index[id(field)]}\0"

    def _add(self, table: fields.Table) -> int:
        key = (table.title, *map(tuple, table.rows))
        if key not in self._index:
            self._index[key] = len(self.tables)
            self._named.add(len(self.tables))
            self.tables[len(self.tables)] = table
        return self._index[key]

    def _merge_variants(self) -> None:
        """Replace each unnamed table that is another one again, but for its number types, by a link and a note."""
        notes: dict[str, str] = {}
        for index in [index for index in self.tables if index not in self._named]:
            for base in [*sorted(self._named), *range(index)]:
                pairs: set[tuple[int, int]] = set()
                changes = None if {str(base), str(index)} & notes.keys() else self._changes(base, index, pairs)
                if changes is not None and (not changes or any(row[-1] for row in self.tables[index].rows)):
                    for old, new in sorted(pairs):
                        if new not in self._named and str(old) not in notes:
                            notes.setdefault(str(new), f"\0{old}\0{_note(self._changes(old, new, set()) or [])}")
        self.tables = {index: table for index, table in self.tables.items() if str(index) not in notes}

        def resolved(cell: str) -> str:
            return LINK.sub(lambda link: resolved(notes[link[1]]) if link[1] in notes else link[0], cell)

        self._rewrite(resolved)

    def _changes(self, first: int, second: int, seen: set[tuple[int, int]]) -> list[Change] | None:
        """How two tables and those under them differ, or None if in more than number types."""
        if first == second or (first, second) in seen:
            return []
        seen.add((first, second))
        old, new = self.tables[first], self.tables[second]
        if (old.text, old.columns, len(old.rows)) != (new.text, new.columns, len(new.rows)):
            return None
        changes: list[Change] = []
        for rows in zip(old.rows, new.rows, strict=True):
            left, right = ("\n".join(row[2 * (old.columns[0] == "Offset") :]) for row in rows)
            if _NUMBER.sub("", LINK.sub("", left)) != _NUMBER.sub("", LINK.sub("", right)):
                return None
            pairs = zip(_NUMBER.findall(left), _NUMBER.findall(right), strict=False)
            changes += [(left.partition("\n")[0], *pair) for pair in pairs if pair[0] != pair[1]]
            for links in zip(LINK.findall(left), LINK.findall(right), strict=False):
                if (inner := self._changes(int(links[0]), int(links[1]), seen)) is None:
                    return None
                changes += inner
        return changes

    def _link_titles(self) -> None:
        """A field's own tables name each other between backticks."""
        titled = {code(self.tables[index].title): f"\0{index}\0" for index in self._named}
        self._rewrite(lambda cell: re.sub("`[^`]+`", lambda name: titled.get(name[0], name[0]), cell))

    def _rewrite(self, change: Callable[[str], str]) -> None:
        """Change every cell that can hold a type."""
        self.files = {title: change(text) for title, text in self.files.items()}
        for index, table in self.tables.items():
            keep = [n == 0 or column in ("Meaning", "Field", "Name") for n, column in enumerate(table.columns)]
            rows = [
                [cell if kept else change(cell) for cell, kept in zip(row, keep, strict=True)] for row in table.rows
            ]
            self.tables[index] = table._replace(rows=rows)


def _note(changes: list[Change]) -> str:
    for order, words in (("be", "big-endian"), ("le", "little-endian")):
        if changes and all(new == words or new == old[:-2] + order for _, old, new in changes):
            return f", but {words} throughout"
    places: dict[tuple[str, str], dict[str, None]] = {}
    for name, *types in changes:
        old, new = (re.sub("[lb]e$", "", type) for type in types) if types[0][-2:] == types[1][-2:] else types
        places.setdefault((old, new), {})[name] = None
    parts = [f"{new} for {old} in {', '.join(names)}" for (old, new), names in places.items()]
    return f", but with {'; '.join(parts)}" * bool(parts)
