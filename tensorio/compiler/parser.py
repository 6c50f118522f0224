"""The source of a parser, as the rules in `parse_rules` write it: the position, windows, lists and merged reads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import construct

from tensorio.compiler.generator import Generator, Vectors
from tensorio.compiler.parse_rules import RULES, TOKENS, call_out
from tensorio.compiler.traits import numeric, strips_bytes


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
        rule = RULES.of(field) if field.parsed is None else None
        if rule and self.too_deep and not self.bits:
            rule = call_out
        return (rule and rule(self, field, hint)) or self.observe(
            f"{self.constant(field, f'{hint}_field')}._parsereport({self.stream}, {self.context()}, '')", hint
        )

    def observe(self, call: str, hint: str) -> str:
        self.step(f"{self.stream}.position = pos")
        result = self.assign(hint, call)
        self.line(f"pos = {self.stream}.position")
        return result

    def merge(self, kind: str, code: Any, hint: str | None) -> str:
        """Add a field to the current run. `kind` is a byte order, `""` where any will do, or `TOKENS`."""
        run = self._run
        if run and run.kind != kind and (TOKENS in (run.kind, kind) or (run.kind and kind)):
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
        if run.kind == TOKENS:  # atomic groups: a token never gives back what it matched, as when read alone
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
        if strips_bytes(field):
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
