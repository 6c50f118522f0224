"""One rule per construct class, which draws a value for a field of that class."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import construct

from tensorio.compiler import walk
from tensorio.fuzz.choices import LARGE
from tensorio.fuzz.coverage import Unsatisfied
from tensorio.fuzz.generation import SIZE_LIMITS, TRIES, Generation, Rule, Spot
from tensorio.fuzz.solver import Lazy, OpenList, OpenStruct, Pending, force, settled
from tensorio.schemas import fields

RULES: walk.Rules[object] = walk.Rules()


def evaluated(expression: object, spot: Spot) -> Any:
    return expression(spot.context) if callable(expression) else expression


# Leaves


def range_of(bits: int, signed: bool) -> tuple[int, int]:
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)


@RULES.register(construct.FormatField)
def _number(g: Generation, field: construct.FormatField[object, object], spot: Spot) -> object:
    code = field.fmtstr[1]
    if code == "?":
        return _flag(g, field, spot)
    if code not in "efd":
        return g.integer(*range_of(8 * field.length, code.islower()), spot)

    def free() -> object:
        value = g.draw.real()
        if g.draw.boolean() or (code == "e" and 65504 < abs(value) < math.inf):
            return struct.unpack(field.fmtstr, g.draw.binary(field.length))[0]
        return struct.unpack(field.fmtstr, struct.pack(field.fmtstr, value))[0]

    return Pending(g, lambda hints: [0.0, 1.0, -1.0, 0.5, 2.0, 100.0], free, complete=False)


@RULES.register(construct.BytesInteger, construct.BitsInteger)
def _wide_integer(g: Generation, field: construct.BytesInteger | construct.BitsInteger, spot: Spot) -> object:
    if not g.satisfy(lambda: evaluated(field.length, spot) > 0, 8):
        raise Unsatisfied(spot.path, "its width is not positive")
    bits = g.size(field.length, spot) * (8 if isinstance(field, construct.BytesInteger) else 1)
    return g.integer(*range_of(bits, field.signed), spot)


@RULES.register(type(construct.VarInt), type(construct.ZigZag))
def _varint(g: Generation, field: fields.Schema, spot: Spot) -> object:
    return g.integer(*range_of(64, field is construct.ZigZag), spot)


@RULES.register(type(construct.Flag))
def _flag(g: Generation, field: fields.Schema, spot: Spot) -> object:
    return Pending(g, lambda hints: [False, True], g.draw.boolean)


@RULES.register(construct.Bytes)
def _bytes(g: Generation, field: construct.Bytes, spot: Spot) -> object:
    return g.raw_bytes(spot, g.size(field.length, spot, kind="size"))


@RULES.register(type(construct.GreedyBytes))
def _greedy_bytes(g: Generation, field: fields.Schema, spot: Spot) -> object:
    return g.raw_bytes(spot, None)


@RULES.register(fields.Field, fields.View)
def _field(g: Generation, field: fields.Field, spot: Spot) -> object:
    if isinstance(field, fields.Token) and type(field).draw is fields.Token.draw:
        return Pending(g, lambda hints: list(field.examples), lambda: field.draw(g.draw))
    arguments = [g.size(arg, spot) for arg in field.args]
    with g.draw.at(spot.path, g.bound(spot)):
        return field.draw(g.draw, *arguments)


@RULES.register(type(construct.Pickled), type(construct.Numpy))
def _serialised(g: Generation, field: fields.Schema, spot: Spot) -> object:
    return g.draw.array("int32", g.draw.shape()) if field is construct.Numpy else g.draw.text()


# Fields without a value of their own


@RULES.register(type(construct.Pass), type(construct.Terminated), construct.Checksum, construct.RestreamData)
@RULES.register(fields.Block, fields.BlockNumber, fields.Checksum)
def _nothing(g: Generation, field: fields.Schema, spot: Spot) -> object:
    return None


@RULES.register(construct.Const)
def _const(g: Generation, field: construct.Const[object, object], spot: Spot) -> object:
    return field.value


@RULES.register(construct.Computed)
def _computed(g: Generation, field: construct.Computed[object], spot: Spot) -> object:
    return Lazy(lambda: evaluated(field.func, spot)) if g.satisfy(lambda: [evaluated(field.func, spot)]) else None


@RULES.register(construct.Rebuild)
def _rebuild(g: Generation, field: construct.Rebuild[object, object], spot: Spot) -> object:
    if g.possible(lambda: [evaluated(field.func, spot)]):
        return Lazy(lambda: evaluated(field.func, spot))
    return g.value(field.subcon, spot)  # it follows from later fields, which will be drawn to agree with it


@RULES.register(type(construct.Index))
def _index(g: Generation, field: fields.Schema, spot: Spot) -> object:
    return spot.context.get("_index")


@RULES.register(type(construct.Tell))
def _tell(g: Generation, field: fields.Schema, spot: Spot) -> object:
    return Lazy(lambda: g.freely(partial(g.position, spot)))


@RULES.register(construct.Check, fields.Require)
def _check(g: Generation, field: construct.Check | fields.Require, spot: Spot) -> None:
    if not g.satisfy(lambda: evaluated(field.func, spot)):
        raise Unsatisfied(spot.path, "no values were found that pass its check")


def either(
    g: Generation, condition: object, then: fields.Schema, otherwise: fields.Schema, spot: Spot
) -> fields.Schema:
    return g.branch(
        [(lambda: not evaluated(condition, spot), otherwise), (lambda: evaluated(condition, spot), then)], spot
    )


@RULES.register(construct.StopIf)
def _stop_if(g: Generation, field: construct.StopIf, spot: Spot) -> None:
    if either(g, field.condfunc, field, construct.Pass, spot) is field:
        raise construct.StopFieldError


@RULES.register(type(construct.Error))
def _error(g: Generation, field: fields.Schema, spot: Spot) -> object:
    raise Unsatisfied(spot.path, "it is always an error")


_MOST_DEPTH = 12
_AMPLE_ROOM = 1 << 15


def rule_for(field: fields.Schema) -> Rule:
    return RULES.of(field) or _by_trial


def _by_trial(g: Generation, field: fields.Schema, spot: Spot) -> object:
    """A class that parses or builds its own way. It may take what its base class does, or parse drawn bytes."""
    inherited = next((RULES.by_class[cls] for cls in type(field).__mro__ if cls in RULES.by_class), None)

    def attempt(number: int) -> object:
        if number % 3 == 0 and inherited:
            value = inherited(g, field, spot)
        elif number % 3 == 1:
            value = g.draw.choice([None, 0, 1, b"", "", "a", [], {}])
        else:
            raw = bytes(byte >> number // 3 for byte in g.draw.binary(64))
            value = field._parsereport(io.BytesIO(raw), spot.context, "")
        field._parsereport(io.BytesIO(g.built(field, value, spot.context)), spot.context, "")
        return value

    return g.retried(spot, attempt)


# Wrappers


@RULES.register(
    *(construct.Subconstruct, construct.Renamed, construct.Default, construct.Peek, construct.Lazy, construct.Tunnel),
    *(construct.Transformed, construct.Restreamed, construct.ProcessXor, construct.ProcessRotateLeft),
    *(construct.OffsettedEnd, construct.Rebuffered, fields.BlockItem),
)
def _transparent(g: Generation, field: construct.Subconstruct[object, object, object, object], spot: Spot) -> object:
    return g.value(field.subcon, spot)


@RULES.register(fields.Linked)
def _linked(g: Generation, field: fields.Linked, spot: Spot) -> object:
    with fields.linking():
        return settled(g.value(field.subcon, spot))


@RULES.register(fields.Bounded)
def _bounded(g: Generation, field: fields.Bounded, spot: Spot) -> object:
    # The bounds so far may only be a wish for a small number, and give way to the field's own.
    low, high = (min(max(bound, field.low), field.high) for bound in spot.bounds)
    also = [n for n in spot.also if field.low <= n <= field.high]
    return g.value(field.subcon, spot._replace(bounds=(low, high), also=also))


@RULES.register(fields.Marked)
def _marked(g: Generation, field: fields.Marked, spot: Spot) -> object:
    low, high = spot.bounds
    if field.mark == "dimension":  # quantized types may need whole blocks
        spot = spot._replace(also=[n for n in (16, 32, 64, 128, 256) if n in g.constants and low <= n <= high])
    if field.mark in ("count", "length", "dimension", "offset"):
        least = min(max(low, 0), high)
        spot = spot._replace(bounds=(least, min(least + 5, high)))
    return g.value(field.subcon, spot)


@RULES.register(construct.NullTerminated, construct.NullStripped)
def _delimited(
    g: Generation, field: construct.NullTerminated[object, object] | construct.NullStripped[object, object], spot: Spot
) -> object:
    return g.value(
        field.subcon, spot._replace(banned=field.term if isinstance(field, construct.NullTerminated) else field.pad)
    )


@RULES.register(construct.Prefixed)
def _prefixed(g: Generation, field: construct.Prefixed[object, object], spot: Spot) -> object:
    room = min(spot.room, _greatest(field.lengthfield))
    return g.value(field.subcon, spot.after(field.lengthfield, 0)._replace(room=room))


def _greatest(field: fields.Schema) -> int:
    """The greatest count or length that a field is sure to hold."""
    for inner in walk.descendants(field):
        if isinstance(inner, fields.Bounded):
            return min(inner.high, _greatest(inner.subcon))
        if isinstance(inner, construct.FormatField):
            return range_of(8 * inner.length, inner.fmtstr[1].islower())[1] - inner.length
    return 1 << 20 if field is construct.VarInt else 16


@RULES.register(construct.Aligned)
def _aligned(g: Generation, field: construct.Aligned[object, object], spot: Spot) -> object:
    g.satisfy(lambda: 2 <= evaluated(field.modulus, spot) <= 4096, 8)
    return g.value(field.subcon, spot)


@RULES.register(construct.FixedSized, construct.Padded)
def _sized(
    g: Generation, field: construct.FixedSized[object, object] | construct.Padded[object, object], spot: Spot
) -> object:
    inner = field.subcon.subcon if type(field.subcon) is construct.NullStripped else field.subcon
    if inner is construct.GreedyBytes or inner is construct.Pass:
        size = g.size(field.length, spot)
        return (
            g.raw_bytes(spot, size)
            if field.subcon is construct.GreedyBytes
            else g.value(field.subcon, spot._replace(room=size))
        )

    def holds(least: int, most: int) -> object:
        return least <= evaluated(field.length, spot) <= most

    def attempt(number: int) -> object:  # the content first, then a size to suit it
        value = g.value(field.subcon, spot._replace(room=16 >> number // 4))
        size = len(g.built(field.subcon, value, spot.context))
        hints = [*range(size, size + 65), size // 2, size // 4, size // 8, size * 8]
        for most in (size, SIZE_LIMITS[-2]):
            if g.satisfy(partial(holds, size, most), 1, hints):
                return value
        raise ValueError(f"{size} bytes do not fit")

    return g.retried(spot, attempt)


@RULES.register(construct.Pointer, construct.Seek)
def _elsewhere(g: Generation, field: construct.Pointer[object, object] | construct.Seek, spot: Spot) -> object:
    offset, start = vars(field).get("offset", vars(field).get("at")), g.unused_offset
    start = start or g.draw.choice([192, 1024, 8192])  # beyond the fields that follow, with luck
    hints = [start >> shift for shift in range(6)]
    if vars(field).get("whence") or not g.satisfy(lambda: start <= evaluated(offset, spot) <= 16 * start, 1, hints):
        g.satisfy(lambda: abs(evaluated(offset, spot)) <= SIZE_LIMITS[-2], 8)
        g.draw.overlapping = g.draw.overlapping or spot.path
    if abs(evaluated(offset, spot)) > SIZE_LIMITS[-1]:
        raise Unsatisfied(spot.path, "its offset is huge")
    g.unused_offset = max(start, evaluated(offset, spot)) + 64
    value = g.value(vars(field).get("subcon", construct.Pass), spot)
    if isinstance(field, construct.Pointer):
        g.unused_offset += len(g.built(field.subcon, value, spot.context)) // 64 * 64
    return value


@RULES.register(construct.RawCopy)
def _raw_copy(g: Generation, field: construct.RawCopy[object, object], spot: Spot) -> object:
    value = g.value(field.subcon, spot)
    data = Lazy(cache(lambda: g.built(field.subcon, value, spot.context)))
    return OpenStruct(value=value, data=data, length=Lazy(lambda: len(force(data))))


@RULES.register(construct.LazyBound, fields.Recursive)
def _recursive(g: Generation, field: construct.LazyBound[object, object] | fields.Recursive, spot: Spot) -> object:
    if g.draw.depth > _MOST_DEPTH:
        raise Unsatisfied(spot.path, "its recursion does not end")
    g.draw.depth += 1
    try:
        return g.value(field.subconfunc(), spot)
    finally:
        g.draw.depth -= 1


@RULES.register(fields.Trailing)
def _trailing(g: Generation, field: fields.Trailing, spot: Spot) -> object:
    if not g.draw.boolean():
        return None
    g.entering(field.subcon, spot)
    return g.value(field.subcon, spot)


@RULES.register(construct.Adapter, fields.Mapped)
def _adapter(
    g: Generation, field: construct.Adapter[object, object, object, object] | fields.Mapped, spot: Spot
) -> object:
    if isinstance(field, fields.Mapped) and field.draw:
        return field.draw(g.draw)
    if isinstance(field, construct.Mapping):
        return Pending(g, lambda hints: list(field.encmapping), lambda: g.draw.choice(list(field.encmapping)))
    # `Enum(..., default=Pass)` is from older releases of construct, and now makes a label that has no number.
    if isinstance(field, construct.Enum) and (codes := [code for code in field.decmapping if isinstance(code, int)]):
        unknown = [n for n in range(len(codes) + 1) if n not in codes and n.bit_length() <= max(codes).bit_length()]
        code = g.integer(min(codes), 1 << 64, spot, codes + unknown[: g.draw.unusual])
        return Lazy(lambda: field._decode(force(code), spot.context, ""))
    if isinstance(field, construct.StringEncoded):
        spot = spot._replace(encoding=field.encoding)
    return g.retried(spot, lambda number: _decoded(g, field, g.value(field.subcon, spot), spot))


def _decoded(g: Generation, field: Any, raw: object, spot: Spot) -> object:
    def decode(raw: object) -> object:
        return field.decode(raw) if isinstance(field, fields.Mapped) else field._decode(raw, spot.context, "")

    if isinstance(field, construct.StringEncoded | construct.FlagsEnum | construct.Hex | construct.HexDump):
        return Lazy(lambda: decode(force(raw)))
    if not isinstance(raw, Lazy):
        raw = settled(raw)
        return decode(construct.Container(raw, _io=None) if isinstance(raw, construct.Container) else raw)
    if isinstance(raw, Pending) and raw.narrowed is None and not isinstance(field, construct.Validator):
        raw.narrowed = [*raw.candidates(()), *(force(g.value(field.subcon, spot)) for _ in range(2))]
    if not g.satisfy(lambda: [decode(force(raw))]):
        decode(force(raw))
    return Lazy(lambda: decode(force(raw)))


# Structures


@RULES.register(construct.Struct, construct.LazyStruct)
def _struct(g: Generation, field: construct.Struct | construct.LazyStruct, spot: Spot) -> object:
    return OpenStruct((name, value) for name, value in g.members(field, spot) if name)


@RULES.register(construct.Sequence)
def _sequence(g: Generation, field: construct.Sequence, spot: Spot) -> object:
    return OpenList(value for _, value in g.members(field, spot))


@RULES.register(construct.FocusedSeq)
def _focused(g: Generation, field: construct.FocusedSeq, spot: Spot) -> object:
    return dict(g.members(field, spot))[evaluated(field.parsebuildfrom, spot)]


@RULES.register(construct.Union)
def _union(g: Generation, field: construct.Union, spot: Spot) -> object:
    first = field.subcons[0]  # the one that builds; the others are readings of its bytes
    inside = spot.inside(field)
    raw = g.built(first, g.member(field, first, inside), inside.context)
    return g.retried(spot, lambda number: field._parsereport(io.BytesIO(raw + bytes(64 * number)), spot.context, ""))


@RULES.register(construct.IfThenElse)
def _if(g: Generation, field: construct.IfThenElse[object, object], spot: Spot) -> object:
    return g.value(either(g, field.condfunc, field.thensubcon, field.elsesubcon, spot), spot)


@RULES.register(construct.Switch)
def _switch(g: Generation, field: construct.Switch[object, object], spot: Spot) -> object:
    def selects(subcon: fields.Schema) -> Callable[[], bool]:
        return lambda: field.cases.get(evaluated(field.keyfunc, spot), field.default) is subcon

    subcons = {id(subcon): subcon for subcon in (*field.cases.values(), field.default)}
    return g.value(g.branch([(selects(subcon), subcon) for subcon in subcons.values()], spot, field.default), spot)


@RULES.register(construct.Select)
def _select(g: Generation, field: construct.Select, spot: Spot) -> object:
    return g.value(g.branch([(lambda: True, subcon) for subcon in field.subcons], spot), spot)


# Lists


@RULES.register(construct.Array, construct.LazyArray)
def _array(
    g: Generation, field: construct.Array[object, object] | construct.LazyArray[object, object], spot: Spot
) -> object:
    return g.items(field.subcon, spot, g.size(field.count, spot, few=5, kind="count"))


@RULES.register(fields.Counted)
def _counted(g: Generation, field: fields.Counted, spot: Spot) -> object:
    most = min(_greatest(field.countfield), field.limit, spot.room)
    if vars(walk.unnamed(field.subcon)).get("mark") == "dimension":  # numpy has no arrays of hundreds of axes
        most = min(most, LARGE["count"][0])
    return g.items(field.subcon, spot.after(field.countfield, 0), most, exactly=False)


@RULES.register(construct.GreedyRange, fields.Repeat)
def _greedy_range(g: Generation, field: construct.GreedyRange[object, object] | fields.Repeat, spot: Spot) -> object:
    # Items have a byte or more. Where room is short, a few are tried, and drawn again if they do not fit.
    most = spot.room if spot.room >= _AMPLE_ROOM else min(4, spot.room)
    return g.items(field.subcon, spot, min(most, vars(field).get("limit", most)), exactly=False)


@RULES.register(construct.RepeatUntil)
def _repeat_until(g: Generation, field: construct.RepeatUntil[object, object], spot: Spot) -> object:
    items, wanted = OpenList(), g.draw.count(3)

    def is_last() -> object:
        return field.predicate(items[-1], items, spot.context) if callable(field.predicate) else field.predicate

    for _ in range(20 * TRIES):
        following = g.item(field.subcon, spot, items)
        if len(items) > wanted or not g.satisfy(lambda: not is_last()):
            if g.satisfy(is_last):
                return items
            if len(items) > wanted + TRIES:  # this one cannot end the list, which is long enough
                items.pop()
                continue
        spot = following
    raise Unsatisfied(spot.path, "no item was found that ends the list")


@RULES.register(fields.Each)
def _each(g: Generation, field: fields.Each, spot: Spot) -> object:
    elements, items, spot = field.elements(spot.context), OpenList(), spot.inside(field)
    for element in elements:
        spot.context["item"] = element
        spot = g.item(field.subcon, spot, items)
    return items
