"""Whole values, which a schema is sure to build and parse back, and the parts of a schema that none of them reach."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from tensorio.compiler.failures import build_error
from tensorio.compiler.trace import trace
from tensorio.errors import Error
from tensorio.fuzz.choices import Stretch
from tensorio.fuzz.coverage import Coverage
from tensorio.fuzz.scope import Scope
from tensorio.fuzz.site import Unsatisfied
from tensorio.fuzz.solver import settled
from tensorio.fuzz.tape import Pick, Tape
from tensorio.fuzz.values import SchemaDrawing
from tensorio.schemas import fields

Keywords = Mapping[str, object]
_ATTEMPTS = 200
_PROBES = 600
_ADVICE = "give it a strategy in `overrides`"


def draw_value(
    pick: Pick,
    schema: fields.Schema,
    overrides: Keywords,
    scope: Scope,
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
        draw = SchemaDrawing(pick if seed is None else Tape(seed + attempt), scope, None if attempt else stretch)
        try:
            return _attempt(draw, schema, overrides, params)[0], draw
        except Unsatisfied as failure:
            failures[str(failure)] += 1
    raise Error(f"{failures.most_common(1)[0][0]}; {_ADVICE}")


def probe(schema: fields.Schema, overrides: Keywords, scope: Scope, params: Keywords, allow_gaps: bool) -> None:
    """Raise if no value can be drawn or, unless `allow_gaps`, if some branch or item would never be in one."""
    draw_value(Tape(0), schema, overrides, scope, params)
    coverage = Coverage()
    for seed in range(0 if allow_gaps else _PROBES):
        draw = SchemaDrawing(Tape(seed), scope)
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
    try:
        return _as_parsed(schema, draw.value(schema, overrides, **params), params)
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
