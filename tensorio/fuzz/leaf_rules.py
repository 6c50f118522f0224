"""The rules that draw a value for a field with no other field inside it."""

from __future__ import annotations

import io
import math
import struct
from functools import cache
from typing import Any

import construct

from tensorio.compiler import walk
from tensorio.fuzz.generation import Generation
from tensorio.fuzz.site import Site, Unsatisfied
from tensorio.fuzz.solver import Lazy, Pending, settled
from tensorio.schemas import fields

RULES: walk.Rules[object] = walk.Rules()


def evaluated(expression: object, site: Site) -> Any:
    return expression(site.context) if callable(expression) else expression


# Leaves


def range_of(bits: int, signed: bool) -> tuple[int, int]:
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)


@RULES.register(construct.FormatField)
def _number(g: Generation, field: construct.FormatField[object, object], site: Site) -> object:
    code = field.fmtstr[1]
    if code == "?":
        return _flag(g, field, site)
    if code not in "efd":
        return g.integer(*range_of(8 * field.length, code.islower()), site)

    def free() -> object:
        value = g.draw.real()
        if g.draw.boolean() or (code == "e" and 65504 < abs(value) < math.inf):
            return struct.unpack(field.fmtstr, g.draw.binary(field.length))[0]
        return struct.unpack(field.fmtstr, struct.pack(field.fmtstr, value))[0]

    return Pending(g, lambda hints: [0.0, 1.0, -1.0, 0.5, 2.0, 100.0], free, complete=False)


@RULES.register(construct.BytesInteger, construct.BitsInteger)
def _wide_integer(g: Generation, field: construct.BytesInteger | construct.BitsInteger, site: Site) -> object:
    if not g.satisfy(lambda: evaluated(field.length, site) > 0, 8):
        raise Unsatisfied(site.path, "its width is not positive")
    bits = g.size(field.length, site) * (8 if isinstance(field, construct.BytesInteger) else 1)
    return g.integer(*range_of(bits, field.signed), site)


@RULES.register(type(construct.VarInt), type(construct.ZigZag))
def _varint(g: Generation, field: fields.Schema, site: Site) -> object:
    return g.integer(*range_of(64, field is construct.ZigZag), site)


@RULES.register(type(construct.Flag))
def _flag(g: Generation, field: fields.Schema, site: Site) -> object:
    return Pending(g, lambda hints: [False, True], g.draw.boolean)


@RULES.register(construct.Bytes)
def _bytes(g: Generation, field: construct.Bytes, site: Site) -> object:
    return g.octets(site, g.size(field.length, site, kind="size"))


@RULES.register(type(construct.GreedyBytes))
def _greedy_bytes(g: Generation, field: fields.Schema, site: Site) -> object:
    return g.octets(site, None)


@RULES.register(fields.Field, fields.View)
def _field(g: Generation, field: fields.Field, site: Site) -> object:
    if isinstance(field, fields.Token) and type(field).draw is fields.Token.draw:
        return Pending(g, lambda hints: list(field.examples), lambda: field.draw(g.draw))
    arguments = [g.size(arg, site) for arg in field.args]
    with g.draw.at(site.path, g.bound(site)):
        return field.draw(g.draw, *arguments)


@RULES.register(type(construct.Pickled), type(construct.Numpy))
def _serialised(g: Generation, field: fields.Schema, site: Site) -> object:
    return g.draw.array("int32", g.draw.shape()) if field is construct.Numpy else g.draw.text()


# Fields without a value of their own


@RULES.register(type(construct.Pass), type(construct.Terminated), construct.Checksum, construct.RestreamData)
def _nothing(g: Generation, field: fields.Schema, site: Site) -> object:
    return None


@RULES.register(construct.Const)
def _const(g: Generation, field: construct.Const[object, object], site: Site) -> object:
    return field.value


@RULES.register(construct.Computed)
def _computed(g: Generation, field: construct.Computed[object], site: Site) -> object:
    return Lazy(lambda: evaluated(field.func, site)) if g.satisfy(lambda: [evaluated(field.func, site)]) else None


@RULES.register(construct.Rebuild)
def _rebuild(g: Generation, field: construct.Rebuild[object, object], site: Site) -> object:
    if g.possible(lambda: [evaluated(field.func, site)]):
        return Lazy(lambda: evaluated(field.func, site))
    return g.value(field.subcon, site)  # it follows from later fields, which will be drawn to agree with it


@RULES.register(type(construct.Index))
def _index(g: Generation, field: fields.Schema, site: Site) -> object:
    return site.context.get("_index")


@RULES.register(type(construct.Tell))
def _tell(g: Generation, field: fields.Schema, site: Site) -> object:
    @cache
    def position() -> int:
        written, before = [], site.before
        while before:
            before, *entry = before
            written.append(entry)
        stream = io.BytesIO()
        for earlier, value, context in reversed(written):
            earlier._build(settled(value), stream, context, "")
        return stream.tell()

    return Lazy(lambda: g.freely(position))


@RULES.register(construct.Check, fields.Require)
def _check(g: Generation, field: construct.Check | fields.Require, site: Site) -> None:
    if not g.satisfy(lambda: evaluated(field.func, site)):
        raise Unsatisfied(site.path, "no values were found that pass its check")


def either(
    g: Generation, condition: object, then: fields.Schema, otherwise: fields.Schema, site: Site
) -> fields.Schema:
    return g.branch(
        [(lambda: not evaluated(condition, site), otherwise), (lambda: evaluated(condition, site), then)], site
    )


@RULES.register(construct.StopIf)
def _stop_if(g: Generation, field: construct.StopIf, site: Site) -> None:
    if either(g, field.condfunc, field, construct.Pass, site) is field:
        raise construct.StopFieldError


@RULES.register(type(construct.Error))
def _error(g: Generation, field: fields.Schema, site: Site) -> object:
    raise Unsatisfied(site.path, "it is always an error")
