"""The paths by which a caller overrides fields. One that leads nowhere is refused, as it would do nothing."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import construct

from tensorio.compiler import walk
from tensorio.errors import Error
from tensorio.schemas import fields

_RECORDS = construct.Struct, construct.LazyStruct, construct.Sequence, construct.FocusedSeq, construct.Union
_LISTS = (
    *(construct.Array, construct.LazyArray, construct.GreedyRange, construct.RepeatUntil),
    *(fields.Counted, fields.Repeat, fields.Each),
)


@lru_cache(maxsize=1024)
def checked(schema: Any, path: str) -> str:
    """The path as a generation spells it: `items[].x` is `items.x`."""
    spelled = path.replace("[].", ".").removeprefix(".")
    level, holder = _level([schema]), "the schema"
    for name in filter(None, spelled.removesuffix("[]").split(".")):
        members = [member for field in level for member in walk.children(field) if _step(field, member)]
        if not (found := [member for member in members if member.name == name]):
            known = ", ".join(dict.fromkeys(member.name for member in members)) or "none"
            raise Error(f"cannot override {path!r}: {holder} has no field {name!r}; it has {known}")
        level, holder = _level(found), repr(name)
    if path.endswith("[]") and not any(isinstance(field, _LISTS) for field in level):
        raise Error(f"cannot override {path!r}: {holder} is not a list")
    return spelled


def _step(parent: Any, child: Any) -> str:
    return walk.member_name(parent, child) if isinstance(parent, _RECORDS) else ""


def _level(roots: list[Any]) -> list[Any]:
    """The constructs that have the same path as `roots`: what those wrap, choose among and list."""

    def unnamed_children(field: Any) -> Iterator[Any]:
        return (child for child in walk.children(field) if not _step(field, child))

    return [field for root in roots for field in walk.descendants(root, unnamed_children)]
