"""One rule per construct class, which draws a value for a field of that class. The leaves are in `leaf_rules`."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import construct

from tensorio.compiler import walk
from tensorio.fuzz.generation import Generation, Rule
from tensorio.fuzz.leaf_rules import RULES, either, evaluated, range_of
from tensorio.fuzz.site import SIZE_LIMITS, TRIES, Site, Unsatisfied
from tensorio.fuzz.solver import Fields, Items, Lazy, Pending, force, settled
from tensorio.schemas import fields

_MOST_DEPTH = 12
_AMPLE_ROOM = 1 << 15


def rule_for(field: fields.Schema) -> Rule:
    return RULES.of(field) or _by_trial


def _by_trial(g: Generation, field: fields.Schema, site: Site) -> object:
    """A class that parses or builds its own way. It may take what its base class does, or parse drawn bytes."""
    inherited = next((RULES.by_class[cls] for cls in type(field).__mro__ if cls in RULES.by_class), None)

    def attempt(number: int) -> object:
        if number % 3 == 0 and inherited:
            value = inherited(g, field, site)
        elif number % 3 == 1:
            value = g.draw.choice([None, 0, 1, b"", "", "a", [], {}])
        else:
            raw = bytes(byte >> number // 3 for byte in g.draw.binary(64))
            value = field._parsereport(io.BytesIO(raw), site.context, "")
        field._parsereport(io.BytesIO(g.built(field, value, site.context)), site.context, "")
        return value

    return g.retried(site, attempt)


# Wrappers


@RULES.register(
    *(construct.Subconstruct, construct.Renamed, construct.Default, construct.Peek, construct.Lazy, construct.Tunnel),
    *(construct.Transformed, construct.Restreamed, construct.ProcessXor, construct.ProcessRotateLeft),
    *(construct.OffsettedEnd, construct.Rebuffered),
)
def _transparent(g: Generation, field: construct.Subconstruct[object, object, object, object], site: Site) -> object:
    return g.value(field.subcon, site)


@RULES.register(fields.Bounded)
def _bounded(g: Generation, field: fields.Bounded, site: Site) -> object:
    return g.value(
        field.subcon, site._replace(bounds=(max(field.low, site.bounds[0]), min(field.high, site.bounds[1])))
    )


@RULES.register(fields.Marked)
def _marked(g: Generation, field: fields.Marked, site: Site) -> object:
    small = field.mark in ("count", "length", "dimension", "offset")
    return g.value(field.subcon, site._replace(bounds=(0, 5)) if small else site)


@RULES.register(construct.NullTerminated, construct.NullStripped)
def _delimited(
    g: Generation, field: construct.NullTerminated[object, object] | construct.NullStripped[object, object], site: Site
) -> object:
    return g.value(
        field.subcon, site._replace(banned=field.term if isinstance(field, construct.NullTerminated) else field.pad)
    )


@RULES.register(construct.Prefixed)
def _prefixed(g: Generation, field: construct.Prefixed[object, object], site: Site) -> object:
    room = min(site.room, _greatest(field.lengthfield))
    return g.value(field.subcon, site.after(field.lengthfield, 0)._replace(room=room))


def _greatest(field: fields.Schema) -> int:
    """The greatest count or length that a field is sure to hold."""
    for inner in walk.descendants(field):
        if isinstance(inner, fields.Bounded):
            return min(inner.high, _greatest(inner.subcon))
        if isinstance(inner, construct.FormatField):
            return range_of(8 * inner.length, inner.fmtstr[1].islower())[1] - inner.length
    return 1 << 20 if field is construct.VarInt else 16


@RULES.register(construct.Aligned)
def _aligned(g: Generation, field: construct.Aligned[object, object], site: Site) -> object:
    g.satisfy(lambda: 2 <= evaluated(field.modulus, site) <= 4096, 8)
    return g.value(field.subcon, site)


@RULES.register(construct.FixedSized, construct.Padded)
def _sized(
    g: Generation, field: construct.FixedSized[object, object] | construct.Padded[object, object], site: Site
) -> object:
    inner = field.subcon.subcon if type(field.subcon) is construct.NullStripped else field.subcon
    if inner is construct.GreedyBytes or inner is construct.Pass:
        size = g.size(field.length, site)
        return (
            g.octets(site, size)
            if field.subcon is construct.GreedyBytes
            else g.value(field.subcon, site._replace(room=size))
        )

    def holds(least: int, most: int) -> object:
        return least <= evaluated(field.length, site) <= most

    def attempt(number: int) -> object:  # the content first, then a size to suit it
        value = g.value(field.subcon, site._replace(room=16 >> number // 4))
        size = len(g.built(field.subcon, value, site.context))
        hints = [*range(size, size + 65), size // 2, size // 4, size // 8, size * 8]
        for most in (size, SIZE_LIMITS[-2]):
            if g.satisfy(partial(holds, size, most), 1, hints):
                return value
        raise ValueError(f"{size} bytes do not fit")

    return g.retried(site, attempt)


@RULES.register(construct.Pointer, construct.Seek)
def _elsewhere(g: Generation, field: construct.Pointer[object, object] | construct.Seek, site: Site) -> object:
    offset, start = vars(field).get("offset", vars(field).get("at")), g.unused_offset
    start = start or g.draw.choice([192, 1024, 8192])  # beyond the fields that follow, with luck
    hints = [start >> shift for shift in range(6)]
    if vars(field).get("whence") or not g.satisfy(lambda: start <= evaluated(offset, site) <= 16 * start, 1, hints):
        g.satisfy(lambda: abs(evaluated(offset, site)) <= SIZE_LIMITS[-2], 8)
    if abs(evaluated(offset, site)) > SIZE_LIMITS[-1]:
        raise Unsatisfied(site.path, "its offset is huge")
    g.unused_offset = max(start, evaluated(offset, site)) + 64
    value = g.value(vars(field).get("subcon", construct.Pass), site)
    if isinstance(field, construct.Pointer):
        g.unused_offset += len(g.built(field.subcon, value, site.context)) // 64 * 64
    return value


@RULES.register(construct.RawCopy)
def _raw_copy(g: Generation, field: construct.RawCopy[object, object], site: Site) -> object:
    value = g.value(field.subcon, site)
    data = Lazy(cache(lambda: g.built(field.subcon, value, site.context)))
    return Fields(value=value, data=data, length=Lazy(lambda: len(force(data))))


@RULES.register(construct.LazyBound, fields.Recursive)
def _recursive(g: Generation, field: construct.LazyBound[object, object] | fields.Recursive, site: Site) -> object:
    if g.draw.depth > _MOST_DEPTH:
        raise Unsatisfied(site.path, "its recursion does not end")
    g.draw.depth += 1
    try:
        return g.value(field.subconfunc(), site)
    finally:
        g.draw.depth -= 1


@RULES.register(fields.Trailing)
def _trailing(g: Generation, field: fields.Trailing, site: Site) -> object:
    if not g.draw.boolean():
        return None
    g.entering(field.subcon, site)
    return g.value(field.subcon, site)


@RULES.register(construct.Adapter, fields.Mapped)
def _adapter(
    g: Generation, field: construct.Adapter[object, object, object, object] | fields.Mapped, site: Site
) -> object:
    if isinstance(field, fields.Mapped) and field.draw:
        return field.draw(g.draw)
    if isinstance(field, construct.Mapping):
        return Pending(g, lambda hints: list(field.encmapping), lambda: g.draw.choice(list(field.encmapping)))
    if isinstance(field, construct.Enum) and field.decmapping:
        codes = list(field.decmapping)
        unknown = [n for n in range(len(codes) + 1) if n not in codes and n.bit_length() <= max(codes).bit_length()]
        code = g.integer(min(codes), 1 << 64, site, codes + unknown[: g.draw.unusual])
        return Lazy(lambda: field._decode(force(code), site.context, ""))
    if isinstance(field, construct.StringEncoded):
        site = site._replace(encoding=field.encoding)
    return g.retried(site, lambda number: _decoded(g, field, g.value(field.subcon, site), site))


def _decoded(g: Generation, field: Any, raw: object, site: Site) -> object:
    def decode(raw: object) -> object:
        return field.decode(raw) if isinstance(field, fields.Mapped) else field._decode(raw, site.context, "")

    if isinstance(field, construct.StringEncoded | construct.FlagsEnum | construct.Hex | construct.HexDump):
        return Lazy(lambda: decode(force(raw)))
    if not isinstance(raw, Lazy):
        raw = settled(raw)
        return decode(construct.Container(raw, _io=None) if isinstance(raw, construct.Container) else raw)
    if isinstance(raw, Pending) and raw.narrowed is None and not isinstance(field, construct.Validator):
        raw.narrowed = [*raw.candidates(()), *(force(g.value(field.subcon, site)) for _ in range(2))]
    if not g.satisfy(lambda: [decode(force(raw))]):
        decode(force(raw))
    return Lazy(lambda: decode(force(raw)))


# Structures


@RULES.register(construct.Struct, construct.LazyStruct)
def _struct(g: Generation, field: construct.Struct | construct.LazyStruct, site: Site) -> object:
    return Fields((name, value) for name, value in g.members(field, site) if name)


@RULES.register(construct.Sequence)
def _sequence(g: Generation, field: construct.Sequence, site: Site) -> object:
    return Items(value for _, value in g.members(field, site))


@RULES.register(construct.FocusedSeq)
def _focused(g: Generation, field: construct.FocusedSeq, site: Site) -> object:
    return dict(g.members(field, site))[evaluated(field.parsebuildfrom, site)]


@RULES.register(construct.Union)
def _union(g: Generation, field: construct.Union, site: Site) -> object:
    first = field.subcons[0]  # the one that builds; the others are readings of its bytes
    inside = site.inside(field)
    raw = g.built(first, g.member(field, first, inside), inside.context)
    return g.retried(site, lambda number: field._parsereport(io.BytesIO(raw + bytes(64 * number)), site.context, ""))


@RULES.register(construct.IfThenElse)
def _if(g: Generation, field: construct.IfThenElse[object, object], site: Site) -> object:
    return g.value(either(g, field.condfunc, field.thensubcon, field.elsesubcon, site), site)


@RULES.register(construct.Switch)
def _switch(g: Generation, field: construct.Switch[object, object], site: Site) -> object:
    def selects(subcon: fields.Schema) -> Callable[[], bool]:
        return lambda: field.cases.get(evaluated(field.keyfunc, site), field.default) is subcon

    subcons = {id(subcon): subcon for subcon in (*field.cases.values(), field.default)}
    return g.value(g.branch([(selects(subcon), subcon) for subcon in subcons.values()], site, field.default), site)


@RULES.register(construct.Select)
def _select(g: Generation, field: construct.Select, site: Site) -> object:
    return g.value(g.branch([(lambda: True, subcon) for subcon in field.subcons], site), site)


# Lists


@RULES.register(construct.Array, construct.LazyArray)
def _array(
    g: Generation, field: construct.Array[object, object] | construct.LazyArray[object, object], site: Site
) -> object:
    return g.items(field.subcon, site, g.size(field.count, site, few=5, kind="count"))


@RULES.register(fields.Counted)
def _counted(g: Generation, field: fields.Counted, site: Site) -> object:
    return g.items(
        field.subcon,
        site.after(field.countfield, 0),
        min(_greatest(field.countfield), field.limit, site.room),
        exactly=False,
    )


@RULES.register(construct.GreedyRange, fields.Repeat)
def _greedy_range(g: Generation, field: construct.GreedyRange[object, object] | fields.Repeat, site: Site) -> object:
    # Items have a byte or more. Where room is short, a few are tried, and drawn again if they do not fit.
    most = site.room if site.room >= _AMPLE_ROOM else min(4, site.room)
    return g.items(field.subcon, site, min(most, vars(field).get("limit", most)), exactly=False)


@RULES.register(construct.RepeatUntil)
def _repeat_until(g: Generation, field: construct.RepeatUntil[object, object], site: Site) -> object:
    items, wanted = Items(), g.draw.count(3)

    def is_last() -> object:
        return field.predicate(items[-1], items, site.context) if callable(field.predicate) else field.predicate

    for _ in range(20 * TRIES):
        following = g.item(field.subcon, site, items)
        if len(items) > wanted or not g.satisfy(lambda: not is_last()):
            if g.satisfy(is_last):
                return items
            if len(items) > wanted + TRIES:  # this one cannot end the list, which is long enough
                items.pop()
                continue
        site = following
    raise Unsatisfied(site.path, "no item was found that ends the list")


@RULES.register(fields.Each)
def _each(g: Generation, field: fields.Each, site: Site) -> object:
    elements, items, site = field.elements(site.context), Items(), site.inside(field)
    for element in elements:
        site.context["item"] = element
        site = g.item(field.subcon, site, items)
    return items
