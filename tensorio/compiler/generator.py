"""What generating a parser and a builder have in common: source text, names, scopes and `this` expressions."""

from __future__ import annotations

import builtins
import keyword
import linecache
import operator
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import count
from types import FunctionType, MethodType
from typing import Any, ClassVar, TypeAlias

import construct
from construct import Container, expr, this

from tensorio.compiler import walk
from tensorio.compiler.runtime import RUNTIME, Generated
from tensorio.schemas import fields

_MAX_INDENT = 15  # CPython allows 20 nested blocks
_OPERATORS = {op: text for op, text in vars(expr)["opnames"].items() if op is not operator.contains}
_BY_SYMBOL = {text: op for op, text in _OPERATORS.items() if op not in (operator.neg, operator.pos)}
_serial = count(1)

Need: TypeAlias = int | tuple[int, str | None]
"""The number of a scope that must be live, or that and the name of a field which an expression refers to."""


class _Unresolvable(Exception):
    """An expression cannot be resolved to local variables."""


class StructScope:
    """The fields that a struct's expressions can see.

    They are local variables. Only if a lambda or the interpreter may look at them is the scope `live`: then it also
    has a context `Container`, as in the interpreter.
    """

    def __init__(self, parent: StructScope | None, number: int, context: str, live: bool, source: str = "") -> None:
        self.parent = parent
        self.number = number
        self.context = context
        self.live = live
        self.source = source
        """When building: the variable with the values given for this struct."""
        self.locals: dict[str | None, str] = {}


class Generator:
    """Writes one function for a schema.

    It takes two passes. The first notes in `needs` which scopes must be live and which fields are referred to;
    the second is given that as `known`.
    """

    verb: ClassVar[str]
    parameters: ClassVar[str]
    reserved: ClassVar[tuple[str, ...]] = ("write",)
    """Other variables that the function has."""

    def __init__(self, rules: walk.Rules[str | None], known: set[Need], nested: bool) -> None:
        self.rules = rules
        self.known = known
        self.needs: set[Need] = set()
        self.nested = nested
        self.lines: list[str] = []
        self.indent = 1
        self.namespace: dict[str, object] = dict(RUNTIME)
        self.scope = StructScope(None, 0, "context", 0 in known)
        self.stream = "stream"
        self.path: list[str] = []
        """The names that lead to the field at hand."""
        self._interpreted: list[str] = []
        self._subroutines: list[tuple[str, object, Callable[[], Generated]]] = []
        self._scopes = count(1)
        self._constants: dict[object, str] = {}
        self._packers: dict[str, object] = {}
        self._uses = dict.fromkeys([*RUNTIME, *self.parameters.split(", "), *self.reserved], 1)

    @classmethod
    def generate(cls, rules: walk.Rules[str | None], schema: fields.Schema, nested: bool = False) -> Generated:
        generator = cls(rules, set(), nested)
        generator.body(schema)
        if generator.needs:
            generator = cls(rules, generator.needs, nested)
            generator.body(schema)
        source = "\n".join([f"def {cls.verb}({cls.parameters}):", *generator.lines, ""])
        filename = f"<tensorio: {cls.verb} {schema.name or type(schema).__name__} #{next(_serial)}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), generator.namespace)
        function = generator.namespace[cls.verb]
        assert callable(function)
        return Generated(function, source, generator._interpreted, generator._subroutines)

    def body(self, schema: fields.Schema) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """End the current run of merged fields: what follows uses the position, or is a different block."""
        raise NotImplementedError

    def observe(self, call: str, hint: str) -> str:
        """Emit a call to foreign code, which may look at the stream. Returns the variable with its result."""
        raise NotImplementedError

    # Text and names

    def line(self, text: str) -> None:
        self.lines.append("    " * self.indent + text)

    def step(self, text: str) -> None:
        """A line that depends on the position."""
        self.settle()
        self.line(text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.step(header + ":")
        self.indent += 1
        before = len(self.lines)
        yield
        self.settle()
        if len(self.lines) == before:
            self.line("pass")
        self.indent -= 1

    def refuse(self, condition: str) -> None:
        self.line(f"if {condition}: raise Mismatch")

    def hand_over(self, condition: str) -> None:
        self.line(f"if {condition}: raise HandOver")

    def fresh(self, hint: object) -> str:
        name = re.sub(r"[^A-Za-z0-9]+", "_", str(hint))[:32].strip("_")
        if not name[:1].isalpha() or keyword.iskeyword(name) or hasattr(builtins, name):
            name = f"the_{name or 'value'}"
        unique = name
        while unique in self._uses:
            self._uses[name] += 1
            unique = f"{name}_{self._uses[name]}"
        self._uses[unique] = 1
        return unique

    def assign(self, hint: object, value: str) -> str:
        """A variable that holds `value`, which is evaluated here and once."""
        if value.isidentifier():
            return value
        self.line(f"{(name := self.fresh(hint))} = {value}")
        return name

    def packer(self, format: str, verb: str) -> tuple[str, int]:
        """The name of the function that packs or unpacks a `struct` format, and the format's size."""
        layout = struct.Struct(format)
        function = self._packers.setdefault(format, layout.pack if verb == "pack" else layout.unpack_from)
        return self.constant(function, f"{verb}_{format[1:]}"), layout.size

    def constant(self, value: object, hint: object = "constant") -> str:
        if value is None or (type(value) in (bool, int, str, bytes) and len(repr(value)) < 80):
            return f"({value})" if type(value) is int and value < 0 else repr(value)
        key = (id(value.__self__), value.__func__) if isinstance(value, MethodType) else id(value)
        if key not in self._constants:
            self._constants[key] = name = self.fresh(hint)
            self.namespace[name] = value
        return self._constants[key]

    # Scopes and expressions

    @contextmanager
    def scoped(self, field: fields.Schema, source: str = "") -> Iterator[StructScope]:
        parent, number = self.scope, next(self._scopes)
        live = number in self.known
        self.scope = StructScope(parent, number, self.fresh("context") if live else "", live, source)
        if live:
            subcons = self.constant(vars(field).get("_subcons"), "subcons")
            self.line(f"{self.scope.context} = enter({parent.context}, {self.stream}, {subcons})")
        yield self.scope
        self.scope = parent

    def define(self, name: str, value: str) -> None:
        self.scope.locals[name] = value
        self.publish(name, value)

    def publish(self, name: str, value: str) -> None:
        if self.scope.live:
            self.line(f"{self.scope.context}[{self.constant(name)}] = {value}")

    def context(self) -> str:
        """The variable with the current context. Asking for it makes this scope and all around it live."""
        scope: StructScope | None = self.scope
        while scope:
            self.needs.add(scope.number)
            scope = scope.parent
        return self.scope.context or "None"

    def evaluate(self, value: object, hint: str) -> str:
        """A variable for a constant, a `this` expression or a lambda."""
        try:
            return self.assign(hint, self._translate(value))
        except _Unresolvable:
            return self.observe(f"{self.constant(value, f'{hint}_of')}({self.context()})", hint)

    def is_last(self, field: construct.RepeatUntil[object, object], item: str, items: str) -> str:
        """The test that ends a `RepeatUntil`."""
        predicate = self.constant(field.predicate, "is_last")
        if isinstance(field.predicate, expr.ExprMixin):  # an expression sees only the item and the list
            return f"{predicate}({item}, {items}, None)"
        return self.observe(f"{predicate}({item}, {items}, {self.context()})", "last")

    def _translate(self, node: Any) -> str:
        kind = type(node)
        if not callable(node):
            return self.constant(node)
        if kind is expr.Path:
            return self._resolve(walk.path_keys(node))
        if kind is expr.BinExpr and node.op in _OPERATORS:
            return f"({self._translate(node.lhs)} {_OPERATORS[node.op]} {self._translate(node.rhs)})"
        if kind is expr.UniExpr and node.op in _OPERATORS:
            return f"({_OPERATORS[node.op]} {self._translate(node.operand)})"
        if kind is expr.FuncPath and (operand := walk.private(node, "operand")) is not None:
            function, args = walk.private(node, "func"), (operand,)
        elif kind is fields.Call:
            function, args = node.function, node.args
        else:
            if (expression := _as_expression(node)) is None:
                raise _Unresolvable
            return self._translate(expression)
        name = self.constant(function, getattr(function, "__name__", "function"))
        return f"{name}({', '.join(map(self._translate, args))})"

    def _resolve(self, keys: list[str]) -> str:
        scope = self.scope
        while scope.parent and keys[:1] in (["_"], ["_root"], ["_params"]):
            if keys[0] == "_root" and not scope.parent.parent and not self.nested:
                keys = keys[1:]
            else:
                scope, keys = scope.parent, keys[keys[0] == "_" :]
        if scope.parent is None and keys[:1] not in ([], ["_index"], ["_root"]):
            base = scope.context
        elif keys and keys[0] in scope.locals and not scope.live:
            self.needs.add((scope.number, keys[0]))
            base, keys = scope.locals[keys[0]], keys[1:]
        elif keys and scope.source and not scope.live and not str(keys[0]).startswith("_"):
            base = scope.source
        elif keys and scope.live and not str(keys[0]).startswith("_"):
            base = scope.context
        else:
            raise _Unresolvable
        return base + "".join(f"[{self.constant(key)}]" for key in keys)

    # Shared decisions

    @property
    def too_deep(self) -> bool:
        return self.indent > _MAX_INDENT

    @contextmanager
    def inside(self, field: fields.Schema) -> Iterator[None]:
        """Keep `path` up to date while a field is generated."""
        outer = self.path
        # `Renamed` repeats the name of a field that it only documents.
        if type(field) is construct.Renamed and field.name and field.subcon.name != field.name:
            self.path = [*outer, field.name]
        yield
        self.path = outer

    def interpreter_of(self, field: fields.Schema, hint: str) -> str:
        """The name of a field that has no rule, for the generated code to call."""
        self._interpreted.append(".".join(self.path))
        return self.constant(field, f"{hint}_field")

    def subroutine(self, field: fields.Schema) -> str:
        """A call that gives the function for a recursive or deeply nested field, generated when first reached."""
        bind, generator, rules = vars(field).get("subconfunc", lambda: field), type(self).generate, self.rules
        if isinstance(field, fields.Recursive):
            self.line(f"{self.constant(field.check_depth, 'check_depth')}({self.context()})")
        generate = cache(lambda: _nested(generator, rules, bind()))
        # By code, since a function may make a new schema at each call.
        key = getattr(bind, "__code__", bind) if "subconfunc" in vars(field) else field
        self._subroutines.append((".".join(self.path), key, generate))
        return f"{self.constant(generate, f'nested_{self.verb}')}().function"

    def branches(
        self, field: construct.IfThenElse[object, object] | construct.Switch[object, object]
    ) -> Iterator[fields.Schema]:
        """Open one block for each branch of an `IfThenElse` or a `Switch`, and yield the construct that goes in it."""
        if isinstance(field, construct.IfThenElse):
            tests, default = [(self.evaluate(field.condfunc, "condition"), field.thensubcon)], field.elsesubcon
        else:
            distinct = {id(subcon): subcon for subcon in field.cases.values()}
            numbers = {identity: number for number, identity in enumerate(distinct)}
            table = self.constant({key: numbers[id(subcon)] for key, subcon in field.cases.items()}, "cases")
            case = self.assign("branch", f"{table}.get({self.evaluate(field.keyfunc, 'key')})")
            tests, default = [(f"{case} == {n}", subcon) for n, subcon in enumerate(distinct.values())], field.default
        for number, (test, subcon) in enumerate(tests):
            with self.block(f"{'elif' if number else 'if'} {test}"):
                yield subcon
        with self.block("else" if tests else "if True"):
            yield default


@lru_cache(maxsize=256)
def _nested(generate: Callable[..., Generated], rules: walk.Rules[str | None], schema: fields.Schema) -> Generated:
    return generate(rules, schema, nested=True)


def _as_expression(function: object) -> object:
    """The `this` expression that equals a lambda such as `lambda context: context.width * 3`.

    None unless the function has only its context, constants and arithmetic.
    """
    if type(function) is not FunctionType or function.__code__.co_argcount != 1:
        return None
    import dis  # slow to import, and no built-in schema has a lambda

    stack: list[Any] = []
    for step in dis.get_instructions(function):
        name, symbol = step.opname, step.argrepr
        if name in ("LOAD_FAST", "LOAD_FAST_BORROW") and step.arg == 0:
            stack.append(this)
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(step.argval)
        elif name == "LOAD_ATTR" and symbol == step.argval and not hasattr(Container, symbol):
            owner = stack.pop()
            in_context = type(owner) is expr.Path and {*walk.path_keys(owner)} <= {"_", "_root", "_params"}
            stack.append(owner[symbol] if in_context else fields.Call("{0}.{1}", getattr, owner, symbol))
        elif name in ("BINARY_OP", "COMPARE_OP") and symbol in _BY_SYMBOL:
            stack[-2:] = [expr.BinExpr(_BY_SYMBOL[symbol], *stack[-2:])]
        elif name == "RETURN_VALUE":
            return stack.pop()
        elif name != "RESUME":
            break
    return None
