"""One parsing rule per construct class. A rule returns the variable with the value, or None to decline."""

from __future__ import annotations

import re
from collections.abc import Callable

import construct

from tensorio.compiler import walk
from tensorio.compiler.parser import Parser
from tensorio.compiler.traits import encoding_of, fixed_size, numeric, plain_bitwise_size, stops_early, strips_bytes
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
    before = b"[^%s]*" % term if unit == 1 else b"(?:(?!%s).{%d})*" % (term, unit)
    text = g.field(fields.Token(before, "text", ()), [], hint)
    g.field(fields.Token(term, "a terminator", ()), [], "terminator")
    return text


@RULES.register(fields.Field, fields.View)
def _field(g: Parser, field: fields.Field, hint: str) -> str:
    args = [g.evaluate(arg, f"{hint}_argument") for arg in field.args]
    if type(field).read is fields.View.read and args:
        return g.view(args[0], hint)
    return g.field(field, args, hint)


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


# Wrappers


@RULES.register(construct.Subconstruct, construct.Renamed, construct.Rebuild, construct.Default)
def _transparent(g: Parser, field: construct.Subconstruct[object, object, object, object], hint: str) -> str:
    return g.parse(field.subcon, hint)


@RULES.register(construct.Const)
def _const(g: Parser, field: construct.Const[object, object], hint: str) -> str:
    value = g.parse(field.subcon, hint)
    g.refuse(f"not {value} == {g.constant(field.value, f'expected_{hint}')}")
    return value


@RULES.register(fields.Bounded)
def _bounded(g: Parser, field: fields.Bounded, hint: str) -> str:
    value = g.parse(field.subcon, hint)
    g.refuse(f"not {field.low} <= {value} <= {field.high}")
    return value


@RULES.register(fields.Mapped)
def _mapped(g: Parser, field: fields.Mapped, hint: str) -> str:
    return g.assign(hint, f"{g.constant(field.decode, f'decode_{hint}')}({g.parse(field.subcon, hint)})")


@RULES.register(construct.Adapter)
def _adapter(g: Parser, field: construct.Adapter[object, object, object, object], hint: str) -> str:
    raw = g.parse(field.subcon, hint)
    if encoding := encoding_of(field):
        return g.assign(hint, f"{raw}.decode({g.constant(encoding)})")
    if type(field) is construct.Enum:
        labels = g.constant(field.decmapping, f"{hint}_labels")
        return g.assign(hint, f"{labels}[{raw}] if {raw} in {labels} else EnumInteger({raw})")
    if type(field) is construct.Mapping:
        return g.assign(hint, f"{g.constant(field.decmapping, f'{hint}_labels')}[{raw}]")
    if type(field) is construct.FlagsEnum:
        flags = [
            f", {g.constant(construct.core.BitwisableString(name), name)}: {raw} & {int(mask)} == {int(mask)}"
            for name, mask in field.flags.items()
        ]
        return g.assign(hint, f"Container({{'_flagsenum': True{''.join(flags)}}})")
    return g.observe(f"{g.constant(field._decode, f'decode_{hint}')}({raw}, {g.context()}, '')", hint)


@RULES.register(construct.Prefixed)
def _prefixed(g: Parser, field: construct.Prefixed[object, object], hint: str) -> str | None:
    if field.includelength and not numeric(field.lengthfield):
        return None
    size = g.parse(field.lengthfield, f"{hint}_size")
    if field.includelength:
        size = g.assign("size", f"{size} - {field.lengthfield.sizeof()}")
    return g.within(size, field.subcon, hint)


@RULES.register(construct.FixedSized)
def _fixed_sized(g: Parser, field: construct.FixedSized[object, object], hint: str) -> str:
    if fixed_size(field.length) and strips_bytes(field.subcon):
        return g.assign(hint, f"{g.merge('', f'{field.length}s', hint)}.rstrip({field.subcon.pad!r})")
    return g.within(g.evaluate(field.length, "size"), field.subcon, hint)


@RULES.register(construct.Padded)
def _padded(g: Parser, field: construct.Padded[object, object], hint: str) -> str:
    if field.subcon is construct.Pass and fixed_size(field.length):
        if not g.bits:
            return g.merge("", f"{field.length}x", None)
        g.take_bits(field.length)
        return "None"
    size = g.evaluate(field.length, "size")
    g.refuse(f"{size} < 0")
    return _then_gap(g, field.subcon, hint, lambda start: f"{start} + {size} - pos")


@RULES.register(construct.Aligned)
def _aligned(g: Parser, field: construct.Aligned[object, object], hint: str) -> str:
    modulus = g.evaluate(field.modulus, "modulus")
    g.refuse(f"{modulus} < 2")
    return _then_gap(g, field.subcon, hint, lambda start: f"({start} - pos) % {modulus}")


def _then_gap(g: Parser, field: fields.Schema, hint: str, gap: Callable[[str], str]) -> str:
    start = g.position("start")
    value = g.parse(field, hint)
    g.settle()
    g.skip(g.assign("gap", gap(start)))
    return value


@RULES.register(construct.LazyBound, fields.Recursive)
def _recursive(g: Parser, field: construct.LazyBound[object, object] | fields.Recursive, hint: str) -> str:
    return g.call_out(field, hint)


# Structures


@RULES.register(construct.Struct)
def _struct(g: Parser, field: construct.Struct, hint: str) -> str | None:
    if stops_early(field):
        return None
    values, container = g.members(field), g.assign(hint, "Container()")
    for subcon, value in zip(field.subcons, values, strict=True):
        if subcon.name:  # quicker than copying a dict literal
            g.line(f"{container}[{g.constant(subcon.name)}] = {value}")
    return container


@RULES.register(construct.Sequence)
def _sequence(g: Parser, field: construct.Sequence, hint: str) -> str | None:
    return None if stops_early(field) else g.assign(hint, f"ListContainer([{', '.join(g.members(field))}])")


@RULES.register(construct.FocusedSeq)
def _focused(g: Parser, field: construct.FocusedSeq, hint: str) -> str | None:
    names = [subcon.name for subcon in field.subcons]
    if callable(field.parsebuildfrom) or names.count(field.parsebuildfrom) != 1:
        return None
    return g.members(field)[names.index(field.parsebuildfrom)]


@RULES.register(construct.IfThenElse, construct.Switch)
def _branch(
    g: Parser, field: construct.IfThenElse[object, object] | construct.Switch[object, object], hint: str
) -> str:
    value = g.fresh(hint)
    for subcon in g.branches(field):
        g.line(f"{value} = {g.parse(subcon, hint)}")
    return value


@RULES.register(construct.Select)
def _select(g: Parser, field: construct.Select, hint: str) -> str:
    value = g.fresh(hint)
    with g.block("while True"):
        for subcon in field.subcons:
            with g.attempt():
                g.line(f"{value} = {g.parse(subcon, hint)}")
                g.step("break")
        g.line("raise Mismatch")
    return value


@RULES.register(fields.Trailing)
def _trailing(g: Parser, field: fields.Trailing, hint: str) -> str:
    g.line(f"{(value := g.fresh(hint))} = None")
    strict = g.evaluate(fields.STRICT, "strict")
    with g.block(f"if pos < {g.end}"), g.attempt(f"if {strict}: raise"):
        g.line(f"{value} = {g.parse(field.subcon, hint)}")
    return value


# Lists


@RULES.register(construct.Array)
def _array(g: Parser, field: construct.Array[object, object], hint: str) -> str | None:
    if field.discard:
        return None
    count = g.assign("count", f"as_index({g.evaluate(field.count, 'count')})")
    return g.array(count, f"{count} < 0", field.subcon, hint)


@RULES.register(fields.Counted)
def _counted(g: Parser, field: fields.Counted, hint: str) -> str:
    count = g.parse(field.countfield, f"{hint}_count")
    fits = "" if numeric(field.subcon) else f" or {count} > {g.end} - pos"
    return g.array(count, f"not 0 < {count} <= {field.limit}{fits}", field.subcon, hint)


@RULES.register(construct.GreedyRange)
def _greedy_range(g: Parser, field: construct.GreedyRange[object, object], hint: str) -> str | None:
    if field.discard or stops_early(field):
        return None
    items = g.assign(hint, "ListContainer()")
    with g.block("while True"), g.attempt("break"):
        g.append(items, f"len({items})", field.subcon, hint)
    return items


@RULES.register(construct.RepeatUntil)
def _repeat_until(g: Parser, field: construct.RepeatUntil[object, object], hint: str) -> str | None:
    if field.discard or not callable(field.predicate):
        return None
    items = g.assign(hint, "ListContainer()")
    with g.block("while True"):
        item = g.append(items, f"len({items})", field.subcon, hint)
        g.step(f"if {g.is_last(field, item, items)}: break")
    return items


@RULES.register(fields.Repeat)
def _repeat(g: Parser, field: fields.Repeat, hint: str) -> str:
    items = g.assign(hint, "ListContainer()")
    with g.block(f"while {g.goes_on(field, hint)}"):
        start = g.position("start")
        g.append(items, f"len({items})", field.subcon, hint)
        g.settle()
        g.refuse(f"pos <= {start}")
        g.line(f"if len({items}) > {field.limit}: raise PastLimit({field.limit})")
    return items


@RULES.register(fields.Each)
def _each(g: Parser, field: fields.Each, hint: str) -> str:
    elements, items = g.evaluate(field.elements, "elements"), g.assign(hint, "ListContainer()")
    with g.scoped(field), g.block(f"for {(element := g.fresh('element'))} in {elements}"):
        g.define("item", element)
        g.append(items, f"len({items})", field.subcon, hint)
    return items
