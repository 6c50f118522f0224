"""The paths by which a caller overrides fields. One that leads nowhere is refused, as it would do nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

import construct

from tensorio.compiler import walk
from tensorio.errors import Error
from tensorio.schemas import dialects, fields

_RECORDS = construct.Struct, construct.LazyStruct, construct.Sequence, construct.FocusedSeq, construct.Union
_LISTS = (
    *(construct.Array, construct.LazyArray, construct.GreedyRange, construct.RepeatUntil),
    *(fields.Counted, fields.Repeat, fields.Each),
)


@lru_cache(maxsize=1024)
def checked(schema: fields.Schema, path: str) -> str:
    """The path as a generation spells it: `items[].x` is `items.x`."""
    spelled = path.replace("[].", ".").removeprefix(".")
    level, holder = _level([schema]), "the schema"
    names = list(filter(None, spelled.removesuffix("[]").split(".")))
    for step, name in enumerate(names):
        inner = [field for field in level if isinstance(field, dialects.Dialect)]
        members = [member for field in level for member in walk.children(field) if _step(field, member)]
        if not (found := [member for member in members if member.name == name]):
            if not inner:
                raise _unknown(path, holder, name, [member.name or "" for member in members])
            _check_members(inner, names[step:], path, holder)
            return spelled
        level, holder = _level(found), repr(name)
    if path.endswith("[]") and not any(isinstance(field, _LISTS) for field in level):
        raise Error(f"cannot override {path!r}: {holder} is not a list")
    return spelled


def _check_members(inner: list[dialects.Dialect], names: list[str], path: str, holder: str) -> None:
    """Follow the rest of a path through the record types of the dialects that a field may be."""
    if path.endswith("[]"):
        raise Error(f"cannot override {path!r}: inside {holder}, override the whole list or a member of its items")
    records = {record.title: record for dialect in inner for record in dialect.record_types()}
    held = {title for record in records.values() for member in record.members for title in member.holds}
    # JSON can start with any of several records, which nothing holds.
    titles = [*list(records)[:1], *(title for title in records if title not in held)]
    for name in names:
        members = [member for title in titles for member in records[title].members]
        if name not in (known := [member.name for member in members]):
            raise _unknown(path, holder, name, known)
        titles, holder = [title for member in members if member.name == name for title in member.holds], repr(name)


def _unknown(path: str, holder: str, name: str, known: list[str]) -> Error:
    names = ", ".join(dict.fromkeys(known)) or "none"
    return Error(f"cannot override {path!r}: {holder} has no field {name!r}; it has {names}")


def _step(parent: fields.Schema, child: fields.Schema) -> str:
    return walk.member_name(parent, child) if isinstance(parent, _RECORDS) else ""


def _level(roots: list[fields.Schema]) -> list[fields.Schema]:
    """The constructs that have the same path as `roots`: what those wrap, choose among and list."""

    def unnamed_children(field: fields.Schema) -> Iterator[fields.Schema]:
        return (child for child in walk.children(field) if not _step(field, child))

    return [field for root in roots for field in walk.descendants(root, unnamed_children)]
