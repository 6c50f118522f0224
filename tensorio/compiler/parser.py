"""The source of a parser, as the rules in `parse_rules` write it: the position, windows, lists and merged reads."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import construct

from tensorio.compiler.generator import Generator, Mismatch, Vectors
from tensorio.compiler.parse_rules import RULES, TOKENS, call_out
from tensorio.compiler.traits import numeric, strips_bytes
from tensorio.schemas import fields


class _Run:
    """Neighbouring fields that one `unpack_from` or one regular expression reads, in a line set aside for it."""

    def __init__(self, kind: str, line: int) -> None:
        self.kind = kind
        self.line = line
        self.codes: list[Any] = []
        self.names: list[str] = []


class Parser(Generator):
    """Generates `parse(data, pos, stream, context) -> (value, pos)`."""

    verb = "parse"
    parameters = "data, pos, stream, context"
    windowed = False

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
        self.jumped()
        return result

    def merge(self, kind: str, code: Any, hint: str | None) -> str:
        """Add a field to the current run. `kind` is a byte order, `""` where any will do, or `TOKENS`."""
        run = self._run
        if run and run.kind != kind and (TOKENS in (run.kind, kind) or (run.kind and kind)):
            self.settle()
        if (run := self._run) is None:
            run = self._run = _Run(kind, len(self.lines))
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
            lines = self.matching(targets, regex)
        else:
            unpack, size = self.packer((run.kind or "<") + "".join(run.codes), "unpack")
            lines = self.unpacking(f"{targets} =", unpack, str(size))
        indent = self.lines[run.line]
        self.lines[run.line] = "\n".join(indent + line for line in lines)

    # How bytes are reached. `WindowedParser` differs in these alone.

    def jumped(self) -> None:
        """Note that the position may have gone back, or that the data ends elsewhere."""

    def unpacking(self, targets: str, unpack: str, size: str) -> list[str]:
        return [f"{targets} {unpack}({self.data}, pos)", f"pos += {size}"]

    def matching(self, targets: str, regex: re.Pattern[bytes]) -> list[str]:
        match, matched = self.constant(regex.match, "match_tokens"), self.fresh("matched")
        return [f"{targets} = ({matched} := {match}({self.data}, pos)).groups()", f"pos = {matched}.end()"]

    def byte(self) -> str:
        """An expression for the next byte."""
        return f"{self.data}[pos]"

    def ahead(self, size: str) -> str:
        """An expression for a memoryview of the next `size` bytes, or of fewer."""
        return f"{self.data}[pos:pos + {size}]"

    def reader(self, field: Any) -> str:
        """The function that reads a `Field`."""
        return self.constant(field.read, f"read_{type(field).__name__}")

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
        with self.block(f"if len({name}) != {size}"):
            self.refuse(f"{size} < 0 or not {self.evaluate(fields.PARTIAL, 'partial')}")
        return name

    def skip(self, size: str) -> None:
        self.step(f"pos += {size}")
        self.refuse(f"{size} < 0 or {size} and pos > len({self.data})")

    def take_bits(self, width: int) -> str:
        self.bits_left -= width
        return f"{self.bits}{f' >> {self.bits_left}' if self.bits_left else ''} & {(1 << width) - 1}"

    def within(self, size: str, field: Any, hint: str) -> str:
        """Parse a field from the next `size` bytes alone."""
        if field is construct.GreedyBytes:
            return self.take(size, hint)
        if strips_bytes(field):
            return self.assign(hint, f"{self.take(size, hint)}.rstrip({field.pad!r})")
        self.settle()
        stop = self.assign("stop", f"pos + {size}")
        self.refuse(f"{size} < 0 or {size} and {stop} > len({self.data})")
        outer = self.data, self.stream
        self.data = self.assign("window", f"{self.data}[:{stop}]")
        self.jumped()
        if self.scope.live:
            self.line(f"{self.stream}.position = {stop}")
            self.stream = self.assign("stream", f"Cursor({self.data}, pos)")
        value = self.parse(field, hint)
        self.step(f"pos = {stop}")
        self.data, self.stream = outer
        self.jumped()
        return value

    def array(self, count: str, invalid: str, field: Any, hint: str) -> str:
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
            self.line(f"pos = {start}")
            self.jumped()
            for line in otherwise:
                self.line(line)


class WindowedParser(Parser):
    """The same parser for a `Rope`, such as a file that is not in memory.

    `buffer` holds the bytes from `first` to `edge`, and is replaced whenever a field would pass its edge.
    """

    windowed = True

    def __init__(self, known: set[Any], nested: bool) -> None:
        super().__init__(known, nested)
        self._uses.update(buffer=1, first=1, edge=1)

    def body(self, schema: Any) -> None:
        self.jumped()
        super().body(schema)

    def jumped(self) -> None:
        self.step("edge = -1")

    def _need(self, size: str) -> str:
        return f"if pos + {size} > edge: buffer, first, edge = {self.constant(_window, 'window_at')}({self.data}, pos, {size})"

    def unpacking(self, targets: str, unpack: str, size: str) -> list[str]:
        return [self._need(size), f"{targets} {unpack}(buffer, pos - first)", f"pos += {size}"]

    def matching(self, targets: str, regex: re.Pattern[bytes]) -> list[str]:
        read = self.constant(partial(fields.read_widening, partial(_tokens, regex)), "match_tokens")
        return [f"({targets}), pos = {read}({self.data}, pos)"]

    def byte(self) -> str:
        self.step(self._need("1"))
        return "buffer[pos - first]"

    def ahead(self, size: str) -> str:
        self.refuse(f"{size} < 0")
        self.step(self._need(size))
        return f"buffer[pos - first:pos - first + {size}]"

    def reader(self, field: Any) -> str:
        return self.constant(field.read_from, f"read_{type(field).__name__}")


def _window(data: fields.Rope, position: int, size: int) -> tuple[memoryview, int, int]:
    if size and position + size > len(data):  # before a damaged size has the rest of the file read
        raise Mismatch
    buffer, first = data.window(position, size)
    return buffer, first, first + len(buffer)


def _tokens(regex: re.Pattern[bytes], buffer: memoryview, start: int) -> tuple[tuple[bytes, ...], int]:
    match = regex.match(buffer, start)
    if match is None:
        raise fields.Malformed("the tokens do not match")
    return match.groups(), match.end()
