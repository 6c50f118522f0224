"""One building rule per construct class.

A rule returns the variable with what the interpreter's `_build` would return, or None to decline. Later fields can
refer to that result; unless it is `wanted`, a rule need not make it.
"""

from __future__ import annotations

import construct

from tensorio.compiler import walk
from tensorio.compiler.builder import Builder
from tensorio.compiler.traits import encoding_of, fixed_size, numeric, plain_bitwise_size, stops_early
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


# Wrappers


@RULES.register(construct.Subconstruct, construct.Renamed, construct.NullStripped)
def _transparent(
    g: Builder, field: construct.Subconstruct[object, object, object, object], value: str, wanted: bool
) -> str:
    return g.build(field.subcon, value, wanted)


@RULES.register(construct.Rebuild)
def _rebuild(g: Builder, field: construct.Rebuild[object, object], value: str, wanted: bool) -> str:
    return g.build(field.subcon, g.evaluate(field.func, value), wanted)


@RULES.register(construct.Default)
def _default(g: Builder, field: construct.Default[object, object], value: str, wanted: bool) -> str:
    chosen = g.fresh(value)
    g.line(f"{chosen} = {value}")
    if callable(field.value):
        with g.block(f"if {chosen} is None"):
            g.line(f"{chosen} = {g.evaluate(field.value, 'default')}")
    else:
        g.line(f"if {chosen} is None: {chosen} = {g.constant(field.value, 'default')}")
    return g.build(field.subcon, chosen, wanted)


@RULES.register(construct.Const)
def _const(g: Builder, field: construct.Const[object, object], value: str, wanted: bool) -> str:
    expected = g.assign("expected", g.constant(field.value, "expected"))
    g.refuse(f"{value} not in (None, {expected})")
    return g.build(field.subcon, expected, wanted)


@RULES.register(fields.Bounded)
def _bounded(g: Builder, field: fields.Bounded, value: str, wanted: bool) -> str:
    result = g.build(field.subcon, value, True)
    g.refuse(f"not {field.low} <= {result} <= {field.high}")
    return result


@RULES.register(fields.Mapped)
def _mapped(g: Builder, field: fields.Mapped, value: str, wanted: bool) -> str:
    g.build(field.subcon, g.assign(value, f"{g.constant(field.encode, f'encode_{value}')}({value})"))
    return value


@RULES.register(construct.Adapter)
def _adapter(g: Builder, field: construct.Adapter[object, object, object, object], value: str, wanted: bool) -> str:
    if encoding := encoding_of(field):
        raw = f"str.encode({value}, {g.constant(encoding)}) if {value} != '' else b''"
    elif type(field) is construct.Enum:
        raw = f"{value} if isinstance({value}, int) else {g.constant(field.encmapping, f'{value}_codes')}[{value}]"
    elif type(field) is construct.Mapping:
        raw = f"{g.constant(field.encmapping, f'{value}_codes')}[{value}]"
    elif type(field) is construct.FlagsEnum:  # inline for the form that parsing gives
        keys = g.constant(["_flagsenum", *field.flags], "flag_names")
        bits = " | ".join(f"({int(mask)} if {value}[{name!r}] else 0)" for name, mask in field.flags.items())
        raw = f"{g.constant(field._encode, f'encode_{value}')}({value}, None, '')"
        if bits and not any(name.startswith("_") for name in field.flags):
            raw = f"{bits} if type({value}) is Container and [*{value}] == {keys} else {raw}"
    elif type(field) in (construct.Hex, construct.HexDump):
        raw = value
    else:
        raw = g.observe(f"{g.constant(field._encode, f'encode_{value}')}({value}, {g.context()}, '')", value)
    g.build(field.subcon, g.assign(value, raw))
    return value


@RULES.register(construct.Prefixed)
def _prefixed(g: Builder, field: construct.Prefixed[object, object], value: str, wanted: bool) -> str | None:
    if field.includelength and not numeric(field.lengthfield):
        return None
    raw, result = g.apart(field.subcon, value, wanted)
    own = f" + {field.lengthfield.sizeof()}" if field.includelength else ""
    g.build(field.lengthfield, g.assign("size", f"len({raw}){own}"))
    g.write(raw)
    return result


@RULES.register(construct.FixedSized)
def _fixed_sized(g: Builder, field: construct.FixedSized[object, object], value: str, wanted: bool) -> str:
    size = g.evaluate(field.length, "size")
    raw, result = g.apart(field.subcon, value, wanted)
    g.refuse(f"len({raw}) > {size}")
    if fixed_size(field.length):
        g.merge("", f"{field.length}s", raw)
    else:
        g.write(f"{raw}.ljust({size}, b'\\0')")
    return result


@RULES.register(construct.Padded)
def _padded(g: Builder, field: construct.Padded[object, object], value: str, wanted: bool) -> str:
    if field.subcon is construct.Pass and fixed_size(field.length) and field.pattern == b"\0":
        if g.bits is None:
            g.merge("", f"{field.length}x", None)
        else:
            g.bits.append(("0", field.length))
        return value
    size, start = g.evaluate(field.length, "size"), g.tell()
    result = g.build(field.subcon, value, wanted)
    gap = g.assign("gap", f"{start} + {size} - {g.tell()}")
    g.refuse(f"{size} < 0 or {gap} < 0")
    g.write(f"{field.pattern!r} * {gap}")
    return result


@RULES.register(construct.Aligned)
def _aligned(g: Builder, field: construct.Aligned[object, object], value: str, wanted: bool) -> str:
    modulus, start = g.evaluate(field.modulus, "modulus"), g.tell()
    g.refuse(f"{modulus} < 2")
    result = g.build(field.subcon, value, wanted)
    g.write(f"{field.pattern!r} * (({start} - {g.tell()}) % {modulus})")
    return result


@RULES.register(construct.LazyBound, fields.Recursive)
def _recursive(
    g: Builder, field: construct.LazyBound[object, object] | fields.Recursive, value: str, wanted: bool
) -> str:
    return g.call_out(field, value)


# Structures


@RULES.register(construct.Struct)
def _struct(g: Builder, field: construct.Struct, value: str, wanted: bool) -> str | None:
    if stops_early(field):
        return None
    if field.flagbuildnone:
        value = g.assign(value, f"{{}} if {value} is None else {value}")
    changed = {}
    with g.scoped(field, value) as scope:
        if scope.live:
            g.line(f"dict.update({scope.context}, {value})")
        for subcon in field.subcons:
            key = g.constant(subcon.name)
            fetch = f"{value}.get({key})" if subcon.flagbuildnone else f"{value}[{key}]"
            given = "None" if subcon.flagbuildnone and not subcon.name else g.assign(subcon.name, fetch)
            if subcon.name:
                g.define(subcon.name, given)
            result = g.member(subcon, given, wanted)
            if subcon.name and (result != given or subcon.flagbuildnone or key in changed):
                changed[key] = result
    if scope.live or not wanted:
        return scope.context or "None"
    built = g.assign(value, f"Container({value})")
    for key, result in changed.items():
        g.line(f"{built}[{key}] = {result}")
    return built


@RULES.register(construct.Sequence)
def _sequence(g: Builder, field: construct.Sequence, value: str, wanted: bool) -> str | None:
    if stops_early(field) or field.flagbuildnone:
        return None
    given, results = [g.fresh(subcon.name or "part") for subcon in field.subcons], []
    # The interpreter takes the first items of any iterable.
    g.hand_over(f"not isinstance({value}, (list, tuple)) or len({value}) > {len(given)}")
    g.line(f"{', '.join(given)}, = {value}")
    with g.scoped(field):
        for subcon, part in zip(field.subcons, given, strict=True):
            if subcon.name:
                g.define(subcon.name, part)
            results.append(g.member(subcon, part, wanted))
    return g.assign(value, f"ListContainer([{', '.join(results)}])") if wanted else "None"


@RULES.register(construct.FocusedSeq)
def _focused(g: Builder, field: construct.FocusedSeq, value: str, wanted: bool) -> str | None:
    focus, names = field.parsebuildfrom, [subcon.name for subcon in field.subcons]
    if callable(focus) or names.count(focus) != 1:
        return None
    with g.scoped(field) as scope:
        g.define(focus, value)
        for subcon in field.subcons:
            g.member(subcon, value if subcon.name == focus else "None", wanted and subcon.name == focus)
    return scope.locals[focus]


@RULES.register(construct.IfThenElse, construct.Switch)
def _branch(
    g: Builder, field: construct.IfThenElse[object, object] | construct.Switch[object, object], value: str, wanted: bool
) -> str:
    result = g.fresh(value) if wanted else "None"
    for subcon in g.branches(field):
        built = g.build(subcon, value, wanted)
        if wanted:
            g.line(f"{result} = {built}")
    return result


@RULES.register(fields.Trailing)
def _trailing(g: Builder, field: fields.Trailing, value: str, wanted: bool) -> str:
    g.line(f"{(result := g.fresh(value))} = {value}")
    with g.block(f"if {result} is not None"):
        g.line(f"{result} = {g.build(field.subcon, value, wanted)}")
    return result


# Lists


@RULES.register(construct.Array)
def _array(g: Builder, field: construct.Array[object, object], value: str, wanted: bool) -> str | None:
    if field.discard:
        return None
    g.refuse(f"len({value}) != {g.evaluate(field.count, 'count')}")
    return g.items(field.subcon, value, wanted)


@RULES.register(fields.Counted)
def _counted(g: Builder, field: fields.Counted, value: str, wanted: bool) -> str:
    count = g.assign(f"{value}_count", f"len({value})")
    g.refuse(f"{count} > {field.limit}")
    g.build(field.countfield, count)
    return g.items(field.subcon, value, wanted)


@RULES.register(construct.GreedyRange, fields.Repeat)
def _greedy_range(
    g: Builder, field: construct.GreedyRange[object, object] | fields.Repeat, value: str, wanted: bool
) -> str | None:
    if vars(field).get("discard") or stops_early(field):
        return None
    return g.items(field.subcon, value, wanted, counted=False)


@RULES.register(construct.RepeatUntil)
def _repeat_until(g: Builder, field: construct.RepeatUntil[object, object], value: str, wanted: bool) -> str | None:
    if field.discard or not callable(field.predicate):
        return None
    built = g.results(True)
    with g.loop(value) as item:
        g.collect(built, field.subcon, item)
        g.step(f"if {g.is_last(field, item, built)}: break")
    g.line("else: raise Mismatch")
    return built


@RULES.register(fields.Each)
def _each(g: Builder, field: fields.Each, value: str, wanted: bool) -> str:
    pairs = g.assign("pairs", f"zip({g.evaluate(field.elements, 'elements')}, {value}, strict=True)")
    built, element, item = g.results(wanted), g.fresh("element"), g.fresh(f"{value}_item")
    with g.scoped(field), g.loop(pairs) as pair:
        g.line(f"{element}, {item} = {pair}")
        g.define("item", element)
        g.collect(built, field.subcon, item)
    return built
