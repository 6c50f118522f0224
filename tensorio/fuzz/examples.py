"""Whole examples: a value that a schema is sure to build and parse back, or a model of a format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from tensorio.adapter import registry
from tensorio.adapter.format import Example
from tensorio.compiler.failures import build_error
from tensorio.compiler.trace import trace
from tensorio.errors import Error
from tensorio.fuzz.choices import LARGE, Drawing, Stretch
from tensorio.fuzz.scope import OutOfScope, Scope
from tensorio.fuzz.site import Unsatisfied
from tensorio.fuzz.solver import settled
from tensorio.fuzz.tape import Pick, Tape
from tensorio.fuzz.values import SchemaDrawing
from tensorio.schemas import fields

_ATTEMPTS = 200


def draw_value(
    pick: Pick, schema: fields.Schema, overrides: Mapping[str, Any], unusual: bool, params: Mapping[str, Any]
) -> Any:
    """A value in the form that parsing gives, so that `parse(build(value)) == value`.

    Almost always the first attempt is valid. What no rule can foresee, such as a list that swallows the field after it,
    is caught by building and parsing, and drawn again.
    """
    failures: Counter[str] = Counter()
    seed = None
    for attempt in range(_ATTEMPTS):
        if attempt == 2:  # one pick stands for all later attempts, which keeps the sequence short
            seed = pick(1 << 32)
        draw = SchemaDrawing(pick if seed is None else Tape(seed + attempt), Scope(unusual))
        try:
            return _as_parsed(schema, draw.value(schema, overrides, **params), params)
        except Unsatisfied as failure:
            failures[str(failure)] += 1
        except Error:
            raise
        except Exception as error:
            failures[str(build_error(error)).replace("cannot build", "cannot generate")] += 1
    raise Error(failures.most_common(1)[0][0] + "; give it a strategy in `overrides`")


def _as_parsed(schema: Any, value: Any, params: Mapping[str, Any]) -> Any:
    data = schema.build(value, **params)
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
            return value
        if rebuilt == data:
            return parsed
        value, data = parsed, rebuilt
    raise Unsatisfied("", "what the schema builds does not parse back to the same value")


def draw_model(pick: Pick, format: str, unusual: bool) -> Example:
    return registry.get(format).example(SchemaDrawing(pick, Scope(unusual)))


def sample(schema: fields.Schema, seed: int = 0, *, unusual: bool = False, **params: Any) -> Any:
    """One value of a schema. The same seed gives the same value. Needs no hypothesis."""
    return draw_value(Tape(seed), schema, {}, unusual, params)


def example(
    format: str,
    seed: int = 0,
    *,
    large: bool = False,
    unusual: bool = False,
    runnable: bool = False,
    ascii: bool = False,
    **only: str | list[str],
) -> Example:
    """One model of a format. The same seed gives the same model. Needs no hypothesis."""
    scope = Scope(unusual, runnable, ascii, {k: {v} if isinstance(v, str) else set(v) for k, v in only.items()})
    make = registry.get(format).example
    for attempt in range(_ATTEMPTS):
        tape = f"{seed}/{attempt}" if attempt else seed
        try:
            made = make(draw := SchemaDrawing(Tape(tape), scope))
            if large and draw.quantities:
                other = Drawing(Tape(f"{seed}/large"))
                quantity = other.choice(list(draw.quantities))
                stretch = Stretch(quantity, other.pick(draw.quantities[quantity]), other.choice(LARGE[quantity.kind]))
                made = make(SchemaDrawing(Tape(tape), scope, stretch))
            return made
        except OutOfScope:
            continue
    raise Error(f"no {format} model lies in this subset")
