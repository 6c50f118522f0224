"""The parsing rules for fields with no other field inside them. See `parse_rules`."""

from __future__ import annotations

import re

import construct

from tensorio.compiler import walk
from tensorio.compiler.parser import Parser
from tensorio.compiler.traits import fixed_size, plain_bitwise_size
from tensorio.schemas import fields

RULES: walk.Rules[str | None] = walk.Rules()


# Numbers and bytes


@RULES.register(construct.FormatField)
def _number(g: Parser, field: construct.FormatField[object, object], hint: str) -> str:
    return g.merge(field.fmtstr[0] * (field.length > 1), field.fmtstr[1], hint)


@RULES.register(type(construct.Flag))
def _flag(g: Parser, field: fields.Schema, hint: str) -> str:
    return g.assign(hint, f"{g.take_bits(1)} == 1") if g.bits else g.merge("", "?", hint)


@RULES.register(construct.BytesInteger)
def _bytes_integer(g: Parser, field: construct.BytesInteger, hint: str) -> str | None:
    if not fixed_size(field.length) or callable(field.swapped):
        return None
    raw, order = g.merge("", f"{field.length}s", hint), "little" if field.swapped else "big"
    from_bytes = g.constant(int.from_bytes, "from_bytes")
    return g.assign(hint, f"{from_bytes}({raw}, {order!r}{', signed=True' * bool(field.signed)})")


@RULES.register(construct.BitsInteger)
def _bits_integer(g: Parser, field: construct.BitsInteger, hint: str) -> str | None:
    if not (g.bits and fixed_size(field.length)):
        return None
    bits, sign = g.take_bits(field.length), 1 << field.length - 1
    return g.assign(hint, f"({bits} ^ {sign}) - {sign}" if field.signed else bits)


@RULES.register(construct.Transformed)
def _bitwise(g: Parser, field: construct.Transformed[object, object], hint: str) -> str | None:
    if not (size := plain_bitwise_size(field)):
        return None
    whole = construct.BytesInteger(size) if size > 1 else construct.Byte
    g.bits, g.bits_left = g.parse(whole, "bits"), 8 * size
    value = g.parse(field.subcon, hint)
    g.bits = ""
    return value


@RULES.register(type(construct.VarInt))
def _varint(g: Parser, field: fields.Schema, hint: str) -> str:
    value, byte, shift = g.fresh(hint), g.fresh("byte"), g.fresh("shift")
    g.step(f"{value} = {byte} = {g.byte()}; pos += 1")
    with g.block(f"if {byte} > 127"):
        g.line(f"{value} &= 127; {shift} = 0")
        with g.block(f"while {byte} > 127"):
            g.line(f"{byte} = {g.byte()}; pos += 1; {shift} += 7")
            g.line(f"{value} |= ({byte} & 127) << {shift}")
    return value


@RULES.register(type(construct.ZigZag))
def _zigzag(g: Parser, field: fields.Schema, hint: str) -> str:
    folded = g.parse(construct.VarInt, hint)
    return g.assign(hint, f"{folded} >> 1 ^ -({folded} & 1)")


@RULES.register(construct.Bytes)
def _bytes(g: Parser, field: construct.Bytes, hint: str) -> str:
    if fixed_size(field.length):
        return g.merge("", f"{field.length}s", hint)
    return g.take(g.evaluate(field.length, "size"), hint)


@RULES.register(type(construct.GreedyBytes))
def _greedy_bytes(g: Parser, field: fields.Schema, hint: str) -> str:
    g.settle()
    value = g.assign(hint, f"{g.data}[pos:].tobytes()")
    g.line(f"pos += len({value})")
    return value


@RULES.register(construct.NullTerminated)
def _null_terminated(g: Parser, field: construct.NullTerminated[object, object], hint: str) -> str | None:
    unit = len(field.term)
    if field.subcon is not construct.GreedyBytes or field.include or not (field.consume and field.require and unit):
        return None
    term = re.escape(field.term)
    text = g.token(b"[^%s]*" % term if unit == 1 else b"(?:(?!%s).{%d})*" % (term, unit), hint)
    g.token(term, "terminator")
    return text


@RULES.register(fields.Field, fields.View)
def _field(g: Parser, field: fields.Field, hint: str) -> str:
    args = [g.evaluate(arg, f"{hint}_argument") for arg in field.args]
    if type(field).read is fields.View.read and args:
        return g.view(args[0], hint)
    if isinstance(field, fields.Token) and type(field).read is fields.Token.read:
        raw = g.token(field.pattern, hint)
        return g.assign(hint, f"{g.constant(field.decode, f'decode_{hint}')}({raw})") if field.decode else raw
    return g.field(field, args, hint)


@RULES.register(fields.CountedText)
def _counted_text(g: Parser, field: fields.CountedText, hint: str) -> str:
    """ASCII inline, where a unit is a byte; anything else by the field's own `read`."""
    units, text = g.merge(field.prefix.format[0], field.prefix.format[1], "units"), g.fresh(hint)
    g.settle()
    g.line(f"{text} = {g.ahead(units)}.tobytes().decode('latin-1')")
    g.line(f"if len({text}) == {units} and {text}.isascii(): pos += {units}")
    g.line(f"else: {text}, pos = {g.reading(field, f'pos - {field.prefix.size}', [])}")
    return text


# Fields without bytes


@RULES.register(type(construct.Pass))
def _pass(g: Parser, field: fields.Schema, hint: str) -> str:
    return "None"


@RULES.register(construct.Computed)
def _computed(g: Parser, field: construct.Computed[object], hint: str) -> str:
    return g.evaluate(field.func, hint)


@RULES.register(construct.Check, fields.Require)
def _check(g: Parser, field: construct.Check | fields.Require, hint: str) -> str:
    g.refuse(f"not {g.evaluate(field.func, 'holds')}")
    return "None"


@RULES.register(type(construct.Error))
def _error(g: Parser, field: fields.Schema, hint: str) -> str:
    g.line("raise ExplicitError")
    return "None"


@RULES.register(type(construct.Tell))
def _tell(g: Parser, field: fields.Schema, hint: str) -> str:
    return g.position(hint)


@RULES.register(type(construct.Terminated))
def _terminated(g: Parser, field: fields.Schema, hint: str) -> str:
    g.settle()
    g.refuse(f"pos < {g.end}")
    return "None"
