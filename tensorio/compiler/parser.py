"""Schema to parser: one rule per construct class. A rule returns the variable with the value, or None to decline."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import construct

from tensorio import walk
from tensorio.compiler.generator import (
    Generator,
    Vectors,
    fixed_size,
    is_plain_bitwise,
    numeric,
    stops_early,
)
from tensorio.schemas import fields

Rule = Callable[["Parser", Any, str], "str | None"]
_RULES: dict[type, Rule] = {}
_TOKENS = "tokens"
_UNROLLED = 16


def _rule(*classes: type) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(classes, function))
        return function

    return register


class _Run:
    """Neighbouring fields that one `unpack_from` or one regular expression reads, in two lines set aside for it."""

    def __init__(self, kind: str, line: int) -> None:
        self.kind = kind
        self.line = line
        self.codes: list[Any] = []
        self.names: list[str] = []


class Parser(Generator):
    """Generates `parse(data, pos, stream, context) -> (value, pos)`."""

    verb = "parse"
    parameters = "data, pos, stream, context"

    def __init__(self, known: set[Any], nested: bool) -> None:
        super().__init__(known, nested)
        self.data = "data"
        self.bits = ""
        """Inside `Bitwise`: the integer that holds the bits, of which `bits_left` are unread."""
        self.bits_left = 0
        self._run: _Run | None = None

    def body(self, schema: Any) -> None:
        self.step(f"return {self.parse(schema, 'result')}, pos")

    def parse(self, field: Any, hint: str) -> str:
        rule = walk.rule_for(_RULES, field) if field.parsed is None else None
        if rule and self.too_deep and not self.bits:
            rule = _nested
        return (rule and rule(self, field, hint)) or self.observe(
            f"{self.constant(field, f'{hint}_field')}._parsereport({self.stream}, {self.context()}, '')", hint
        )

    def observe(self, call: str, hint: str) -> str:
        self.step(f"{self.stream}.position = pos")
        result = self.assign(hint, call)
        self.line(f"pos = {self.stream}.position")
        return result

    def merge(self, kind: str, code: Any, hint: str | None) -> str:
        """Add a field to the current run. `kind` is a byte order, `""` where any will do, or `_TOKENS`."""
        run = self._run
        if run and run.kind != kind and (_TOKENS in (run.kind, kind) or (run.kind and kind)):
            self.settle()
        if (run := self._run) is None:
            run = self._run = _Run(kind, len(self.lines))
            self.line("")
            self.line("")
        run.kind = run.kind or kind
        run.codes.append(code)
        if hint is None:
            return "None"
        run.names.append(self.fresh(hint))
        return run.names[-1]

    def settle(self) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        targets = ", ".join(run.names) + "," * (len(run.names) == 1) or "()"
        if run.kind == _TOKENS:  # atomic groups: a token never gives back what it matched, as when read alone
            regex = re.compile(b"".join(b"((?>%s))" % pattern for pattern in run.codes), re.DOTALL)
            match = self.fresh("matched")
            read = f"{targets} = ({match} := {self.constant(regex.match, 'match_tokens')}({self.data}, pos)).groups()"
            advance = f"pos = {match}.end()"
        else:
            unpack, size = self.packer((run.kind or "<") + "".join(run.codes), "unpack")
            read, advance = f"{targets} = {unpack}({self.data}, pos)", f"pos += {size}"
        self.lines[run.line] += read
        self.lines[run.line + 1] += advance

    def take(self, size: str, hint: str, suffix: str = "") -> str:
        """The next `size` bytes as a view, or as what `suffix` makes of one."""
        self.step(f"{(name := self.fresh(hint))} = {self.data}[pos:(pos := pos + {size})]{suffix}")
        self.refuse(f"len({name}) != {size}")
        return name

    def take_bits(self, width: int) -> str:
        self.bits_left -= width
        return f"{self.bits}{f' >> {self.bits_left}' if self.bits_left else ''} & {(1 << width) - 1}"

    def within(self, size: str, field: Any, hint: str) -> str:
        """Parse a field from the next `size` bytes alone."""
        if field is construct.GreedyBytes:
            return self.take(size, hint, ".tobytes()")
        if _strips_bytes(field):
            return self.assign(hint, f"{self.take(size, hint, '.tobytes()')}.rstrip({field.pad!r})")
        self.settle()
        stop = self.assign("stop", f"pos + {size}")
        self.refuse(f"{size} < 0 or {size} and {stop} > len({self.data})")
        outer = self.data, self.stream
        self.data = self.assign("window", f"{self.data}[:{stop}]")
        if self.scope.live:
            self.line(f"{self.stream}.position = {stop}")
            self.stream = self.assign("stream", f"Cursor({self.data}, pos)")
        value = self.parse(field, hint)
        self.step(f"pos = {stop}")
        self.data, self.stream = outer
        return value

    def array(self, count: str, invalid: str, field: Any, hint: str) -> str:
        """`count` items. `invalid` is the test that refuses a count other than 0."""
        items = self.assign(hint, "ListContainer()")
        with self.block(f"if {count}"):
            self.refuse(invalid)
            if (number := numeric(field)) and not self.scope.live:
                vectors = self.constant(Vectors(number), f"{hint}_vectors")
                self.line(f"{items} += {vectors}[{count}].unpack_from({self.data}, pos)")
                self.line(f"pos += {number.length} * {count}")
            else:
                with self.block(f"for {(index := self.fresh('index'))} in range({count})"):
                    self.append(items, index, field, hint)
        return items

    def append(self, items: str, index: str, field: Any, hint: str) -> str:
        self.publish("_index", index)
        item = self.parse(field, f"{hint}_item")
        self.line(f"{items}.append({item})")
        return item

    def members(self, field: Any) -> list[str]:
        with self.scoped(field):
            values = []
            for subcon in field.subcons:
                values.append(self.parse(subcon, subcon.name or "unnamed"))
                if subcon.name:
                    self.define(subcon.name, values[-1])
            return values

    @contextmanager
    def attempt(self, *otherwise: str) -> Iterator[None]:
        """A block whose failure rewinds and runs `otherwise`, as `Select` and `GreedyRange` do."""
        self.step(f"{(start := self.fresh('start'))} = pos")
        with self.block("try"):
            yield
        self.line("except ExplicitError: raise")
        with self.block("except Exception"):
            for line in (f"pos = {start}", *otherwise):
                self.line(line)


def _strips_bytes(field: Any) -> bool:
    return type(field) is construct.NullStripped and field.subcon is construct.GreedyBytes and len(field.pad) == 1


# Numbers and bytes


@_rule(construct.FormatField)
def _number(g: Parser, field: Any, hint: str) -> str:
    return g.merge(field.fmtstr[0] * (field.length > 1), field.fmtstr[1], hint)


@_rule(type(construct.Flag))
def _flag(g: Parser, field: Any, hint: str) -> str:
    return g.assign(hint, f"{g.take_bits(1)} == 1") if g.bits else g.merge("", "?", hint)


@_rule(construct.BytesInteger)
def _bytes_integer(g: Parser, field: Any, hint: str) -> str | None:
    if not fixed_size(field.length) or not field.length or callable(field.swapped):
        return None
    raw, order = g.merge("", f"{field.length}s", hint), "little" if field.swapped else "big"
    from_bytes = g.constant(int.from_bytes, "from_bytes")
    return g.assign(hint, f"{from_bytes}({raw}, {order!r}{', signed=True' * bool(field.signed)})")


@_rule(construct.BitsInteger)
def _bits_integer(g: Parser, field: Any, hint: str) -> str | None:
    if not g.bits:
        return None
    bits, sign = g.take_bits(field.length), 1 << field.length - 1
    return g.assign(hint, f"({bits} ^ {sign}) - {sign}" if field.signed else bits)


@_rule(construct.Transformed)
def _bitwise(g: Parser, field: Any, hint: str) -> str | None:
    if not is_plain_bitwise(field):
        return None
    size = field.decodeamount
    whole = construct.BytesInteger(size) if size > 1 else construct.Byte if size else construct.Pass
    g.bits, g.bits_left = g.parse(whole, "bits"), 8 * size
    value = g.parse(field.subcon, hint)
    g.bits = ""
    return value


@_rule(type(construct.VarInt))
def _varint(g: Parser, field: Any, hint: str) -> str:
    value, byte, shift = g.fresh(hint), g.fresh("byte"), g.fresh("shift")
    g.step(f"{value} = {byte} = {g.data}[pos]; pos += 1")
    with g.block(f"if {byte} > 127"):
        g.line(f"{value} &= 127; {shift} = 0")
        with g.block(f"while {byte} > 127"):
            g.line(f"{byte} = {g.data}[pos]; pos += 1; {shift} += 7")
            g.line(f"{value} |= ({byte} & 127) << {shift}")
    return value


@_rule(type(construct.ZigZag))
def _zigzag(g: Parser, field: Any, hint: str) -> str:
    folded = g.parse(construct.VarInt, hint)
    return g.assign(hint, f"{folded} >> 1 ^ -({folded} & 1)")


@_rule(construct.Bytes)
def _bytes(g: Parser, field: Any, hint: str) -> str:
    if fixed_size(field.length):
        return g.merge("", f"{field.length}s", hint)
    return g.take(g.evaluate(field.length, "size"), hint, ".tobytes()")


@_rule(type(construct.GreedyBytes))
def _greedy_bytes(g: Parser, field: Any, hint: str) -> str:
    g.settle()
    value = g.assign(hint, f"{g.data}[pos:].tobytes()")
    g.line(f"pos += len({value})")
    return value


@_rule(construct.NullTerminated)
def _null_terminated(g: Parser, field: Any, hint: str) -> str | None:
    unit = len(field.term)
    if field.subcon is not construct.GreedyBytes or field.include or not (field.consume and field.require and unit):
        return None
    term = re.escape(field.term)
    text = g.merge(_TOKENS, b"[^%s]*" % term if unit == 1 else b"(?:(?!%s).{%d})*" % (term, unit), hint)
    g.merge(_TOKENS, term, "terminator")
    return text


@_rule(fields.Field)
def _field(g: Parser, field: Any, hint: str) -> str:
    args = [g.evaluate(arg, f"{hint}_argument") for arg in field.args]
    if type(field).read is fields.View.read and args:
        return g.take(args[0], hint)
    if type(field).read is fields.Token.read:
        raw = g.merge(_TOKENS, field.pattern, hint)
        return g.assign(hint, f"{g.constant(field.decode, f'decode_{hint}')}({raw})") if field.decode else raw
    read, value = g.constant(field.read, f"read_{type(field).__name__}"), g.fresh(hint)
    g.step(f"{value}, pos = {read}({', '.join([g.data, 'pos', *args])})")
    return value


@_rule(fields.DotNetString)
def _dotnet_string(g: Parser, field: Any, hint: str) -> str:
    """ASCII inline, where a unit is a byte; anything else by the field's own `read`."""
    units, text = g.merge(field.prefix.format[0], field.prefix.format[1], "units"), g.fresh(hint)
    g.step(f"{text} = {g.data}[pos:pos + {units}].tobytes().decode('latin-1')")
    g.line(f"if len({text}) == {units} and {text}.isascii(): pos += {units}")
    g.line(f"else: {text}, pos = {g.constant(field.read, 'read_string')}({g.data}, pos - {field.prefix.size})")
    return text


# Fields without bytes


@_rule(type(construct.Pass))
def _pass(g: Parser, field: Any, hint: str) -> str:
    return "None"


@_rule(construct.Computed)
def _computed(g: Parser, field: Any, hint: str) -> str:
    return g.evaluate(field.func, hint)


@_rule(construct.Check, fields.Require)
def _check(g: Parser, field: Any, hint: str) -> str:
    g.refuse(f"not {g.evaluate(field.func, 'holds')}")
    return "None"


@_rule(type(construct.Error))
def _error(g: Parser, field: Any, hint: str) -> str:
    g.line("raise ExplicitError")
    return "None"


@_rule(type(construct.Tell))
def _tell(g: Parser, field: Any, hint: str) -> str:
    g.step(f"{(position := g.fresh(hint))} = pos")
    return position


@_rule(type(construct.Terminated))
def _terminated(g: Parser, field: Any, hint: str) -> str:
    g.settle()
    g.refuse(f"pos < len({g.data})")
    return "None"


# Wrappers


@_rule(construct.Subconstruct, construct.Renamed, construct.Rebuild, construct.Default)
def _transparent(g: Parser, field: Any, hint: str) -> str:
    return g.parse(field.subcon, hint)


@_rule(construct.Const)
def _const(g: Parser, field: Any, hint: str) -> str:
    value = g.parse(field.subcon, hint)
    g.refuse(f"not {value} == {g.constant(field.value, f'expected_{hint}')}")
    return value


@_rule(fields.Bounded)
def _bounded(g: Parser, field: Any, hint: str) -> str:
    value = g.parse(field.subcon, hint)
    g.refuse(f"not {field.low} <= {value} <= {field.high}")
    return value


@_rule(fields.Mapped)
def _mapped(g: Parser, field: Any, hint: str) -> str:
    return g.assign(hint, f"{g.constant(field.decode, f'decode_{hint}')}({g.parse(field.subcon, hint)})")


@_rule(construct.Adapter)
def _adapter(g: Parser, field: Any, hint: str) -> str:
    kind, raw = type(field), g.parse(field.subcon, hint)
    if kind is construct.StringEncoded:
        return g.assign(hint, f"{raw}.decode({g.constant(field.encoding)})")
    if kind is construct.Enum:
        labels = g.constant(field.decmapping, f"{hint}_labels")
        return g.assign(hint, f"{labels}[{raw}] if {raw} in {labels} else EnumInteger({raw})")
    if kind is construct.Mapping:
        return g.assign(hint, f"{g.constant(field.decmapping, f'{hint}_labels')}[{raw}]")
    if kind is construct.FlagsEnum:
        flags = [
            f", {g.constant(construct.core.BitwisableString(name), name)}: {raw} & {int(mask)} == {int(mask)}"
            for name, mask in field.flags.items()
        ]
        return g.assign(hint, f"Container({{'_flagsenum': True{''.join(flags)}}})")
    return g.observe(f"{g.constant(field._decode, f'decode_{hint}')}({raw}, {g.context()}, '')", hint)


@_rule(construct.Prefixed)
def _prefixed(g: Parser, field: Any, hint: str) -> str | None:
    if field.includelength and not numeric(field.lengthfield):
        return None
    size = g.parse(field.lengthfield, f"{hint}_size")
    if field.includelength:
        size = g.assign("size", f"{size} - {field.lengthfield.sizeof()}")
    return g.within(size, field.subcon, hint)


@_rule(construct.FixedSized)
def _fixed_sized(g: Parser, field: Any, hint: str) -> str:
    if fixed_size(field.length) and _strips_bytes(field.subcon):
        return g.assign(hint, f"{g.merge('', f'{field.length}s', hint)}.rstrip({field.subcon.pad!r})")
    return g.within(g.evaluate(field.length, "size"), field.subcon, hint)


@_rule(construct.Padded, construct.Aligned)
def _padded(g: Parser, field: Any, hint: str) -> str:
    aligned = isinstance(field, construct.Aligned)
    if g.bits:
        g.take_bits(field.length)
        return "None"
    if not aligned and field.subcon is construct.Pass and fixed_size(field.length):
        return g.merge("", f"{field.length}x", None)
    size = g.evaluate(field.modulus if aligned else field.length, "size")
    g.refuse(f"{size} < {2 if aligned else 0}")
    start = _tell(g, field, "start")
    value = g.parse(field.subcon, hint)
    g.settle()
    g.take(g.assign("gap", f"({start} - pos) % {size}" if aligned else f"{start} + {size} - pos"), "padding")
    return value


@_rule(construct.LazyBound, fields.Recursive)
def _nested(g: Parser, field: Any, hint: str) -> str:
    function, value = g.subroutine(field), g.fresh(hint)
    g.step(f"{value}, pos = {function}({g.data}, pos, {g.stream}, {g.context()})")
    return value


# Structures


@_rule(construct.Struct)
def _struct(g: Parser, field: Any, hint: str) -> str | None:
    if stops_early(field):
        return None
    values, container = g.members(field), g.assign(hint, "Container()")
    for subcon, value in zip(field.subcons, values, strict=True):
        if subcon.name:  # quicker than copying a dict literal
            g.line(f"{container}[{g.constant(subcon.name)}] = {value}")
    return container


@_rule(construct.Sequence)
def _sequence(g: Parser, field: Any, hint: str) -> str | None:
    return None if stops_early(field) else g.assign(hint, f"ListContainer([{', '.join(g.members(field))}])")


@_rule(construct.FocusedSeq)
def _focused(g: Parser, field: Any, hint: str) -> str | None:
    names = [subcon.name for subcon in field.subcons]
    if callable(field.parsebuildfrom) or names.count(field.parsebuildfrom) != 1:
        return None
    return g.members(field)[names.index(field.parsebuildfrom)]


@_rule(construct.IfThenElse, construct.Switch)
def _branch(g: Parser, field: Any, hint: str) -> str:
    value = g.fresh(hint)
    for subcon in g.branches(field):
        g.line(f"{value} = {g.parse(subcon, hint)}")
    return value


@_rule(construct.Select)
def _select(g: Parser, field: Any, hint: str) -> str:
    value = g.fresh(hint)
    with g.block("while True"):
        for subcon in field.subcons:
            with g.attempt():
                g.line(f"{value} = {g.parse(subcon, hint)}")
                g.step("break")
        g.line("raise Mismatch")
    return value


@_rule(fields.Trailing)
def _trailing(g: Parser, field: Any, hint: str) -> str:
    g.line(f"{(value := g.fresh(hint))} = None")
    strict = g.evaluate(fields.STRICT, "strict")
    with g.block(f"if pos < len({g.data})"), g.attempt(f"if {strict}: raise"):
        g.line(f"{value} = {g.parse(field.subcon, hint)}")
    return value


# Lists


@_rule(construct.Array)
def _array(g: Parser, field: Any, hint: str) -> str | None:
    if field.discard:
        return None
    if type(field.count) is int and 0 <= field.count <= _UNROLLED and numeric(field.subcon) and not g.scope.live:
        items = [g.parse(field.subcon, f"{hint}_item") for _ in range(field.count)]
        return g.assign(hint, f"ListContainer([{', '.join(items)}])")
    count = g.assign("count", f"as_index({g.evaluate(field.count, 'count')})")
    return g.array(count, f"{count} < 0", field.subcon, hint)


@_rule(fields.Counted)
def _counted(g: Parser, field: Any, hint: str) -> str:
    count = g.parse(field.countfield, f"{hint}_count")
    fits = "" if numeric(field.subcon) else f" or {count} > len({g.data}) - pos"
    return g.array(count, f"not 0 < {count} <= {field.limit}{fits}", field.subcon, hint)


@_rule(construct.GreedyRange)
def _greedy_range(g: Parser, field: Any, hint: str) -> str | None:
    if field.discard or stops_early(field):
        return None
    items = g.assign(hint, "ListContainer()")
    with g.block("while True"), g.attempt("break"):
        g.append(items, f"len({items})", field.subcon, hint)
    return items


@_rule(construct.RepeatUntil)
def _repeat_until(g: Parser, field: Any, hint: str) -> str | None:
    if field.discard or not callable(field.predicate):
        return None
    items = g.assign(hint, "ListContainer()")
    with g.block("while True"):
        item = g.append(items, f"len({items})", field.subcon, hint)
        g.step(f"if {g.is_last(field, item, items)}: break")
    return items


@_rule(fields.Repeat)
def _repeat(g: Parser, field: Any, hint: str) -> str:
    items = g.assign(hint, "ListContainer()")
    with g.block(f"while {g.constant(field.ahead.match, f'more_{hint}')}({g.data}, pos)"):
        start = _tell(g, field, "start")
        g.append(items, f"len({items})", field.subcon, hint)
        g.settle()
        g.refuse(f"pos <= {start} or len({items}) > {fields.MAX_COUNT}")
    return items


@_rule(fields.Each)
def _each(g: Parser, field: Any, hint: str) -> str:
    elements, items = g.evaluate(field.elements, "elements"), g.assign(hint, "ListContainer()")
    with g.scoped(field), g.block(f"for {(element := g.fresh('element'))} in {elements}"):
        g.define("item", element)
        g.append(items, f"len({items})", field.subcon, hint)
    return items
