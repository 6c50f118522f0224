"""The source of a builder, as the rules in `build_rules` write it: streams, loops and merged writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import construct

from tensorio.compiler import walk
from tensorio.compiler.generator import Generator, Need
from tensorio.compiler.runtime import Vectors
from tensorio.compiler.traits import echoes, numeric
from tensorio.schemas import fields


class Builder(Generator):
    """Generates `build(value, stream, context) -> result`."""

    verb = "build"
    parameters = "value, stream, context"

    def __init__(self, rules: walk.Rules[str | None], known: set[Need], nested: bool) -> None:
        super().__init__(rules, known, nested)
        self.writer = "write"
        self.bits: list[tuple[str, int]] | None = None
        """Inside `Bitwise`: each value so far, with its width."""
        self._order = ""
        self._run: list[tuple[str, str | None]] = []

    def body(self, schema: fields.Schema) -> None:
        self.line("write = stream.write")
        self.step(f"return {self.build(schema, 'value', self.nested)}")

    def build(self, field: fields.Schema, value: str, wanted: bool = False) -> str:
        """Emit the code for a field. Returns the variable with its result, if that is `wanted`."""
        rule = self.rules.of(field)
        if rule and self.too_deep and self.bits is None:
            return self.call_out(field, value)
        with self.inside(field):
            if rule and (result := rule(self, field, value, wanted)):
                return result
            call = f"{self.interpreter_of(field, value)}._build({value}, {self.stream}, {self.context()}, '')"
            return self.observe(call, value)

    def call_out(self, field: fields.Schema, value: str) -> str:
        """Build a field in a function of its own."""
        return self.observe(f"{self.subroutine(field)}({value}, {self.stream}, {self.context()})", value)

    def observe(self, call: str, hint: str) -> str:
        self.settle()
        return self.assign(hint, call)

    def merge(self, order: str, code: str, value: str | None) -> None:
        """Add a value to those that one `pack` writes. `order` is `""` where any byte order will do."""
        if order and self._order not in ("", order):
            self.settle()
        self._order = self._order or order
        self._run.append((code, value))

    def settle(self) -> None:
        if self._run:
            pack, _ = self.packer((self._order or "<") + "".join(code for code, _ in self._run), "pack")
            values = ", ".join(value for _, value in self._run if value)
            self.line(f"{self.writer}({pack}({values}))")
            self._order, self._run = "", []

    def write(self, value: str) -> None:
        self.step(f"{self.writer}({value})")

    def tell(self) -> str:
        return self.observe(f"{self.stream}.tell()", "position")

    def apart(self, field: fields.Schema, value: str, wanted: bool) -> tuple[str, str]:
        """Build a field into bytes of its own. Returns those and the result."""
        if type(field) is construct.NullStripped:
            field = field.subcon
        if field is construct.GreedyBytes:
            self.hand_over(f"type({value}) is not bytes")
            return value, value
        self.settle()
        outer = self.stream, self.writer
        self.stream = self.assign("stream", "BytesIO()")
        self.writer = self.assign("write", f"{self.stream}.write")
        result = self.build(field, value, wanted)
        raw = self.observe(f"{self.stream}.getvalue()", "raw")
        self.stream, self.writer = outer
        return raw, result

    @contextmanager
    def loop(self, items: str) -> Iterator[str]:
        item = self.fresh(f"{items}_item")
        target = f"{self.scope.context}['_index'], {item} in enumerate({items})"
        with self.block(f"for {target if self.scope.live else f'{item} in {items}'}"):
            yield item

    def items(self, field: fields.Schema, items: str, wanted: bool, counted: bool = True) -> str:
        if (number := numeric(field)) and not self.scope.live:
            if not counted:
                self.hand_over(f"not hasattr({items}, '__len__')")
            vectors = self.constant(Vectors(number), f"{items}_vectors")
            self.step(f"if len({items}): {self.writer}({vectors}[len({items})].pack(*{items}))")
            return self.assign(items, f"ListContainer({items})") if wanted else "None"
        built = self.results(wanted)
        with self.loop(items) as item:
            self.collect(built, field, item)
        return built

    def results(self, wanted: bool) -> str:
        return self.assign("built", "ListContainer()") if wanted else "None"

    def collect(self, built: str, field: fields.Schema, item: str) -> None:
        result = self.build(field, item, built != "None")
        if built != "None":
            self.line(f"{built}.append({result})")

    def member(self, field: fields.Schema, value: str, wanted: bool) -> str:
        """Build a member of the current scope and make its result visible to the members after it."""
        scope = self.scope
        referred = (scope.number, field.name) in self.known
        if referred and not (wanted or scope.live) and echoes(field):
            self.build(field, value)
            result = value
        else:
            result = self.build(field, value, wanted or scope.live or referred)
        if field.name:
            self.define(field.name, result)
        return result
