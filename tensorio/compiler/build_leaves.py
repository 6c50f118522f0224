"""The building rules for fields with no other field inside them. See `build_rules`."""

from __future__ import annotations

import construct

from tensorio.compiler import walk
from tensorio.compiler.builder import Builder
from tensorio.compiler.traits import fixed_size, plain_bitwise_size
from tensorio.schemas import fields

RULES: walk.Rules[str | None] = walk.Rules()


# Numbers and bytes


@RULES.register(construct.FormatField)
def _number(g: Builder, field: construct.FormatField[object, object], value: str, wanted: bool) -> str:
    g.merge(field.fmtstr[0] * (field.length > 1), field.fmtstr[1], value)
    return value


@RULES.register(type(construct.Flag))
def _flag(g: Builder, field: fields.Schema, value: str, wanted: bool) -> str:
    if g.bits is None:
        g.merge("", "?", value)
    else:
        g.bits.append((f"(1 if {value} else 0)", 1))
    return value


@RULES.register(construct.BytesInteger)
def _bytes_integer(g: Builder, field: construct.BytesInteger, value: str, wanted: bool) -> str | None:
    if not fixed_size(field.length) or callable(field.swapped):
        return None
    order = "little" if field.swapped else "big"
    g.merge("", f"{field.length}s", f"int.to_bytes({value}, {field.length}, {order!r}, signed={bool(field.signed)})")
    return value


@RULES.register(construct.BitsInteger)
def _bits_integer(g: Builder, field: construct.BitsInteger, value: str, wanted: bool) -> str | None:
    if g.bits is None or not fixed_size(field.length):
        return None
    span = 1 << field.length
    low = -span // 2 if field.signed else 0
    g.refuse(f"not isinstance({value}, int) or not {low} <= {value} < {low + span}")
    g.bits.append((f"({value} & {span - 1})" if field.signed else value, field.length))
    return value


@RULES.register(construct.Transformed)
def _bitwise(g: Builder, field: construct.Transformed[object, object], value: str, wanted: bool) -> str | None:
    if not (size := plain_bitwise_size(field)):
        return None
    g.bits = []
    result = g.build(field.subcon, value, wanted)
    shift, terms = 8 * size, []
    for term, width in g.bits:
        shift -= width
        terms.append(f"{term} << {shift}")
    g.bits = None
    g.merge("", f"{size}s", f"({' | '.join(terms) or 0}).to_bytes({size})")
    return result


@RULES.register(type(construct.VarInt))
def _varint(g: Builder, field: fields.Schema, value: str, wanted: bool) -> str:
    g.refuse(f"not isinstance({value}, int) or {value} < 0")
    octets = g.constant([bytes([octet]) for octet in range(256)], "octets")
    g.step(f"{(rest := g.fresh('rest'))} = {value}")
    g.line(f"while {rest} > 127: {g.writer}({octets}[{rest} & 127 | 128]); {rest} >>= 7")
    g.write(f"{octets}[{rest}]")
    return value


@RULES.register(type(construct.ZigZag))
def _zigzag(g: Builder, field: fields.Schema, value: str, wanted: bool) -> str:
    g.build(construct.VarInt, g.assign("folded", f"2 * {value} if {value} >= 0 else -2 * {value} - 1"))
    return value


@RULES.register(construct.Bytes)
def _bytes(g: Builder, field: construct.Bytes, value: str, wanted: bool) -> str:
    g.hand_over(f"type({value}) is not bytes")
    g.refuse(f"len({value}) != {g.evaluate(field.length, 'size')}")
    if fixed_size(field.length):
        g.merge("", f"{field.length}s", value)
    else:
        g.write(value)
    return value


@RULES.register(type(construct.GreedyBytes))
def _greedy_bytes(g: Builder, field: fields.Schema, value: str, wanted: bool) -> str:
    g.write(g.apart(field, value, wanted)[0])
    return value


@RULES.register(construct.NullTerminated)
def _null_terminated(g: Builder, field: construct.NullTerminated[object, object], value: str, wanted: bool) -> str:
    result = g.build(field.subcon, value, wanted)
    g.merge("", f"{len(field.term)}s", g.constant(field.term))
    return result


@RULES.register(fields.Field, fields.View)
def _field(g: Builder, field: fields.Field, value: str, wanted: bool) -> str:
    args = [g.evaluate(arg, f"{value}_argument") for arg in field.args]
    write = g.constant(field.write, f"write_{type(field).__name__}")
    g.step(f"put({g.stream}, {write}({', '.join([value, *args])}))")
    return value


@RULES.register(fields.CountedText)
def _counted_text(g: Builder, field: fields.CountedText, value: str, wanted: bool) -> str:
    pack, _ = g.packer(field.prefix.format, "pack")
    general = f"{g.constant(field.write, 'write_string')}({value})"
    g.write(f"{pack}(len({value})) + {value}.encode() if {value}.isascii() else {general}")
    return value


# Fields without bytes


@RULES.register(type(construct.Pass), type(construct.Terminated), construct.Peek)
def _nothing(g: Builder, field: fields.Schema, value: str, wanted: bool) -> str:
    return value


@RULES.register(construct.Computed)
def _computed(g: Builder, field: construct.Computed[object], value: str, wanted: bool) -> str:
    return g.evaluate(field.func, value)


@RULES.register(construct.Check, fields.Require)
def _check(g: Builder, field: construct.Check | fields.Require, value: str, wanted: bool) -> str:
    g.refuse(f"not {g.evaluate(field.func, 'holds')}")
    return "None"


@RULES.register(type(construct.Error))
def _error(g: Builder, field: fields.Schema, value: str, wanted: bool) -> str:
    g.line("raise ExplicitError")
    return "None"


@RULES.register(type(construct.Tell))
def _tell(g: Builder, field: fields.Schema, value: str, wanted: bool) -> str:
    return g.tell()
