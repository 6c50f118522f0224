"""What the schemas say of each field of a file. No field is given the sentence of the structure around it."""

from __future__ import annotations

from functools import lru_cache
from typing import TypeAlias

from tensorio.docs.explaining import paths
from tensorio.schemas import dialects, fields

_ANY_OTHER = "*"
"""The name of the member that stands for all undeclared keys."""
_OF_ANY_FORMAT = {
    "count": "How many items follow.",
    "length": "The length of what follows.",
    "tag": "Says which field follows, and how it is stored.",
    "(key)": "The name of the value that follows.",
    paths.SYNTAX: "Punctuation or spacing.",
    paths.PADDING: "Zeros between fields.",
    paths.UNUSED: "No field or tensor uses these bytes.",
    paths.NOT_READ: "A fault kept these bytes from being parsed.",
    paths.REST: "Bytes of this field that lie in no tensor that could be read.",
    paths.MORE: "The rest of a long list. With `--all`, every field is named.",
}

_Types: TypeAlias = tuple[dialects.Dialect, list[dialects.RecordType]]
"""The dialect that a field lies in, and the record types that it may have there."""


class Meanings:
    def __init__(self) -> None:
        self.stated: dict[str, str] = {}
        """The sentence that a field was declared with, by its path."""
        self.in_dialect: dict[str, dialects.Dialect] = {}
        """The fields in which the members of record types have the sentences."""
        self._records: dict[str, _Types | None] = {}

    def of(self, path: str, is_value: bool = True) -> str:
        """A field's sentence in Markdown, or nothing. `is_value` is False for a structure."""
        if not path or path in self.stated:
            return self.stated.get(path, "")
        parent = paths.parent(path)
        step = path[len(parent) :].removeprefix(".")
        if paths.index_of(step) is not None:
            # What a list of plain values says is about those values.
            return self.of(parent) if is_value else _agreed([record.docs for record in self._records_at(path)])
        members = self._members(parent, step)
        return _agreed([member.docs for member in members]) if members else _OF_ANY_FORMAT.get(step, "")

    def is_member(self, path: str) -> bool:
        """Whether a field lies in a dialect, where all that has a name is a value."""
        return bool(self.in_dialect) and self._found_at(path) is not None

    def _members(self, parent: str, name: str) -> list[dialects.Member]:
        """What the field may be. There are several if its parent may have several types."""
        members = [member for record in self._records_at(parent) for member in record.members]
        named = [member for member in members if fields.spelled((member.name,)) == name]
        return named or [member for member in members if member.name == _ANY_OTHER and not name.startswith("(")]

    def _records_at(self, path: str) -> list[dialects.RecordType]:
        """The record types that a field, or each item of it, may have."""
        found = self._found_at(path)
        return found[1] if found else []

    def _found_at(self, path: str) -> _Types | None:
        if path in self._records:
            return self._records[path]
        found = None
        if dialect := self.in_dialect.get(path):
            found = dialect, list(_record_types(dialect).values())[:1]
        elif path and (found := self._found_at(parent := paths.parent(path))):
            step = path[len(parent) :].removeprefix(".")
            titled = _record_types(found[0])
            if (
                paths.index_of(step) is not None and parent in self.in_dialect
            ):  # a list in place of the outermost record
                found = found[0], list(titled.values())
            elif paths.index_of(step) is None:
                titles = (title for member in self._members(parent, step) for title in member.holds)
                found = found[0], [titled[title] for title in dict.fromkeys(titles) if title in titled]
        self._records[path] = found
        return found


@lru_cache(maxsize=64)
def _record_types(dialect: dialects.Dialect) -> dict[str, dialects.RecordType]:
    return {record.title: record for record in dialect.record_types()}


def _agreed(sentences: list[str]) -> str:
    return sentences[0] if len(set(sentences)) == 1 else ""
