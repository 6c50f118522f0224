"""Whole values of a schema, which it is sure to build and parse back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import construct

from tensorio.compiler import top_context, walk
from tensorio.compiler.failures import build_error
from tensorio.compiler.trace import trace
from tensorio.errors import Error
from tensorio.fuzz import rules
from tensorio.fuzz.choices import Drawing, Pick, Stretch, Subset, Tape
from tensorio.fuzz.coverage import Coverage, Unsatisfied
from tensorio.fuzz.generation import Generation, Spot
from tensorio.fuzz.solver import settled
from tensorio.schemas import dialects, fields


class SchemaDrawing(Drawing):
    """The whole of `fields.Draw`, which formats and fields are given."""

    def value(self, schema: fields.Schema, overrides: Mapping[str, object] | None = None, **params: object) -> Any:
        given = {_checked(schema, path): value for path, value in (overrides or {}).items()}
        generation = Generation(self, schema, given, rules.rule_for)
        outer, self.schema = self.schema, schema
        try:
            with self.at("", {}):
                return settled(generation.named(schema, Spot(top_context(params, parsing=True)), ""))
        finally:
            self.schema = outer


Keywords = Mapping[str, object]
_ATTEMPTS = 200
_PROBES = 600
_ADVICE = "give it a strategy in `overrides`"


def draw_value(
    pick: Pick,
    schema: fields.Schema,
    overrides: Keywords,
    subset: Subset,
    params: Keywords,
    stretch: Stretch | None = None,
) -> tuple[object, SchemaDrawing]:
    """A value in the form that parsing gives, so that `parse(build(value)) == value`, and what drew it.

    Almost always the first attempt is valid. What no rule can foresee, such as a list that swallows the field after it,
    is caught by building and parsing, and drawn again.
    """
    failures: Counter[str] = Counter()
    seed = None
    for attempt in range(_ATTEMPTS):
        if attempt == 2:  # one pick stands for all later attempts, which keeps the sequence short
            seed = pick(1 << 32)
        # A large value may be what does not fit, so it is given up sooner than the rest.
        draw = SchemaDrawing(pick if seed is None else Tape(seed + attempt), subset, None if attempt else stretch)
        try:
            return _attempt(draw, schema, overrides, params)[0], draw
        except Unsatisfied as failure:
            failures[str(failure)] += 1
    raise Error(f"{failures.most_common(1)[0][0]}; {_ADVICE}")


def probe(schema: fields.Schema, overrides: Keywords, subset: Subset, params: Keywords, allow_gaps: bool) -> None:
    """Raise if no value can be drawn or, unless `allow_gaps`, if some branch or item would never be in one."""
    draw_value(Tape(0), schema, overrides, subset, params)
    coverage = Coverage()
    for seed in range(0 if allow_gaps else _PROBES):
        draw = SchemaDrawing(Tape(seed), subset)
        draw.coverage = coverage
        try:
            coverage.finish(_attempt(draw, schema, overrides, params)[1])
        except Unsatisfied as failure:
            coverage.finish(failure)
        if coverage.settled:
            break
    if gap := coverage.gap():
        raise Error(f"{gap}; {_ADVICE}, or pass `allow_gaps=True` to go without it")


def _attempt(
    draw: SchemaDrawing, schema: fields.Schema, overrides: Keywords, params: Keywords
) -> tuple[object, Unsatisfied | None]:
    """A valid value and, if parsing dropped a part of what was drawn, why."""
    value = None
    try:
        value = draw.value(schema, overrides, **params)
        return _as_parsed(schema, value, params)
    except Unsatisfied:
        if value is not None and draw.overlapping:  # the field that does not parse was only overwritten
            raise Unsatisfied(draw.overlapping, "its offset leads to the bytes of other fields") from None
        raise
    except Error:
        raise
    except Exception as error:
        field, _, cause = str(build_error(error)).removeprefix("cannot build ").partition(": ")
        raise Unsatisfied("" if field == "the value" else field, cause) from error


def _as_parsed(schema: fields.Schema, value: object, params: Keywords) -> tuple[object, Unsatisfied | None]:
    data, loss = schema.build(value, **params), None
    for _ in range(2):
        try:
            parsed = settled(schema.parse(data, **params))
        except Exception as error:
            traced = trace(schema, memoryview(data), **params)
            field = traced.failure().field if traced.error else ""
            raise Unsatisfied(field or "", f"what was built does not parse ({type(error).__name__})") from error
        try:
            rebuilt = schema.build(parsed, **params)
        except Exception:  # the schema parses to another form than it builds from
            return value, loss
        if rebuilt == data:
            return parsed, loss
        if len(rebuilt) < len(data):  # as when `GreedyRange` takes an item that does not parse for its end
            loss = Unsatisfied("", "what is built for it does not parse back")
        value, data = parsed, rebuilt
    raise Unsatisfied("", "what the schema builds does not parse back to the same value")


# The paths by which a caller overrides fields


_RECORDS = construct.Struct, construct.LazyStruct, construct.Sequence, construct.FocusedSeq, construct.Union
_LISTS = (
    *(construct.Array, construct.LazyArray, construct.GreedyRange, construct.RepeatUntil),
    *(fields.Counted, fields.Repeat, fields.Each),
)


@lru_cache(maxsize=1024)
def _checked(schema: fields.Schema, path: str) -> str:
    """The path as a generation spells it: `items[].x` is `items.x`. One that leads to no field is refused."""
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
