"""The source of a parser, as the rules in `parse_rules` write it: the position, windows, lists and merged reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import construct

from tensorio.compiler import walk
from tensorio.compiler.generator import Generator, Need
from tensorio.compiler.runtime import Vectors
from tensorio.compiler.traits import numeric, strips_bytes
from tensorio.schemas import fields


class _StructRun:
    """Neighbouring fields that one `unpack_from` reads, in a line set aside for it."""

    def __init__(self, order: str, line: int) -> None:
        self.order = order
        self.line = line
        self.codes: list[str] = []
        self.names: list[str] = []


class Parser(Generator):
    """Generates `parse(data, pos, stream, context) -> (value, pos)`."""

    verb = "parse"
    parameters = "data, pos, stream, context"

    def __init__(self, rules: walk.Rules[str | None], known: set[Need], nested: bool) -> None:
        super().__init__(rules, known, nested)
        self.data = "data"
        self.end = "len(data)"
        """The end of the data that the field at hand may see."""
        self.bits = ""
        """Inside `Bitwise`: the integer that holds the bits, of which `bits_left` are unread."""
        self.bits_left = 0
        self._run: _StructRun | None = None

    def body(self, schema: fields.Schema) -> None:
        self.step(f"return {self.parse(schema, 'result')}, pos")

    def parse(self, field: fields.Schema, hint: str) -> str:
        """Emit the code for a field. Returns the variable with its value."""
        rule = self.rules.of(field) if field.parsed is None else None
        if rule and self.too_deep and not self.bits:
            return self.call_out(field, hint)
        with self.inside(field):
            if rule and (value := rule(self, field, hint)):
                return value
            call = f"{self.interpreter_of(field, hint)}._parsereport({self.stream}, {self.context()}, '')"
            return self.observe(call, hint)

    def call_out(self, field: fields.Schema, hint: str) -> str:
        """Parse a field in a function of its own."""
        function, value = self.subroutine(field), self.fresh(hint)
        self.step(f"{value}, pos = {function}({self.data}, pos, {self.stream}, {self.context()})")
        self.jumped()
        return value

    def observe(self, call: str, hint: str) -> str:
        self.step(f"{self.stream}.position = pos")
        result = self.assign(hint, call)
        self.line(f"pos = {self.stream}.position")
        self.jumped()
        return result

    def merge(self, order: str, code: str, hint: str | None) -> str:
        """Add a field to the current run. `order` is `""` where any byte order will do."""
        run = self._run
        if run and order and run.order not in ("", order):
            self.settle()
        if (run := self._run) is None:
            run = self._run = _StructRun(order, len(self.lines))
            self.line("")
        run.order = run.order or order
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
        unpack, size = self.packer((run.order or "<") + "".join(run.codes), "unpack")
        lines = self.unpacking(f"{targets} =", unpack, str(size))
        indent = self.lines[run.line]
        self.lines[run.line] = "\n".join(indent + line for line in lines)

    # How bytes are reached. `WindowedParser` differs in these alone.

    def jumped(self) -> None:
        """Note that the position may have gone back."""

    @contextmanager
    def narrowed(self, stop: str) -> Iterator[None]:
        """The code in this block sees no byte from `stop` on."""
        outer, self.end = self.end, stop
        yield
        self.end = outer

    def unpacking(self, targets: str, unpack: str, size: str) -> list[str]:
        return [f"{targets} {unpack}({self.data}, pos)", f"pos += {size}"]

    def byte(self) -> str:
        """An expression for the next byte."""
        return f"{self.data}[pos]"

    def ahead(self, size: str) -> str:
        """An expression for a memoryview of the next `size` bytes, or of fewer."""
        return f"{self.data}[pos:pos + {size}]"

    def goes_on(self, field: fields.Repeat, hint: str) -> str:
        """The test that another item follows."""
        return f"{self.constant(field.ahead.match, f'more_{hint}')}({self.data}, pos)"

    def reading(self, field: fields.Field, args: Sequence[str]) -> str:
        """The call that gives a leaf's value and the position after it."""
        return f"{self.constant(field.read, f'read_{type(field).__name__}')}({', '.join([self.data, 'pos', *args])})"

    def field(self, field: fields.Field, args: Sequence[str], hint: str) -> str:
        self.step(f"{(value := self.fresh(hint))}, pos = {self.reading(field, args)}")
        return value

    # What several rules share

    def position(self, hint: str) -> str:
        self.step(f"{(name := self.fresh(hint))} = pos")
        return name

    def take(self, size: str, hint: str) -> str:
        """The next `size` bytes, as `bytes`."""
        self.settle()
        name = self.assign(hint, f"{self.ahead(size)}.tobytes()")
        self.refuse(f"len({name}) != {size}")
        self.line(f"pos += {size}")
        return name

    def view(self, size: str, hint: str) -> str:
        """The next `size` bytes, unread. With `partial=True`, those of them that there are."""
        self.step(f"{(name := self.fresh(hint))} = {self.data}[pos:(pos := pos + {size})]")
        with self.block(f"if {size} < 0 or pos > {self.end} and {size}"):
            self.refuse(f"{size} < 0 or not {self.evaluate(fields.PARTIAL, 'partial')}")
        return name

    def skip(self, size: str) -> None:
        self.step(f"pos += {size}")
        self.refuse(f"{size} < 0 or {size} and pos > {self.end}")

    def take_bits(self, width: int) -> str:
        self.bits_left -= width
        return f"{self.bits}{f' >> {self.bits_left}' if self.bits_left else ''} & {(1 << width) - 1}"

    def within(self, size: str, field: fields.Schema, hint: str) -> str:
        """Parse a field from the next `size` bytes alone."""
        if field is construct.GreedyBytes:
            return self.take(size, hint)
        if strips_bytes(field):
            return self.assign(hint, f"{self.take(size, hint)}.rstrip({field.pad!r})")
        self.settle()
        stop = self.assign("stop", f"pos + {size}")
        self.refuse(f"{size} < 0 or {size} and {stop} > {self.end}")
        outer = self.data, self.stream
        self.data = self.assign("window", f"{self.data}[:{stop}]")
        if self.scope.live:
            self.line(f"{self.stream}.position = {stop}")
            self.stream = self.assign("stream", f"Cursor({self.data}, pos)")
        with self.narrowed(stop):
            value = self.parse(field, hint)
            self.step(f"pos = {stop}")
        self.data, self.stream = outer
        return value

    def array(self, count: str, invalid: str, field: fields.Schema, hint: str) -> str:
        """`count` items. `invalid` is the test that refuses a count other than 0."""
        items = self.assign(hint, "ListContainer()")
        with self.block(f"if {count}"):
            self.refuse(invalid)
            if (number := numeric(field)) and not self.scope.live:
                vectors = self.constant(Vectors(number), f"{hint}_vectors")
                unpack = f"{vectors}[{count}].unpack_from"
                for line in self.unpacking(f"{items} +=", unpack, f"{number.length} * {count}"):
                    self.line(line)
            else:
                with self.block(f"for {(index := self.fresh('index'))} in range({count})"):
                    self.append(items, index, field, hint)
        return items

    def append(self, items: str, index: str, field: fields.Schema, hint: str) -> str:
        self.publish("_index", index)
        item = self.parse(field, f"{hint}_item")
        self.line(f"{items}.append({item})")
        return item

    def members(self, field: construct.Struct | construct.Sequence | construct.FocusedSeq) -> list[str]:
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
        start = self.position("start")
        with self.block("try"):
            yield
        self.line("except ExplicitError: raise")
        with self.block("except Exception"):
            self.line(f"pos = {start}")
            self.jumped()
            for line in otherwise:
                self.line(line)
