"""A schema's expressions and constants as Markdown: `this._.length * 4` becomes "`length` x 4"."""

from __future__ import annotations

import ast
import enum
import inspect
import linecache
import operator
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

from construct import expr

from tensorio.compiler import walk
from tensorio.errors import printable
from tensorio.schemas import fields

_Binary: Any = expr.BinExpr  # their stubs lack the attributes
_Unary: Any = expr.UniExpr

TIMES = "\N{MULTIPLICATION SIGN}"
_OR, _AND, _COMPARISON, _BITS, _SUM, _PRODUCT, _ATOM = range(1, 8)
_WORDS = 0
"""The rank of a phrase, which needs parentheses inside any arithmetic."""
_OPERATORS: dict[object, tuple[str, int]] = {
    operator.eq: ("is", _COMPARISON),
    operator.ne: ("is not", _COMPARISON),
    operator.gt: (">", _COMPARISON),
    operator.ge: (">=", _COMPARISON),
    operator.lt: ("<", _COMPARISON),
    operator.le: ("<=", _COMPARISON),
    operator.contains: ("contains", _COMPARISON),
    operator.and_: ("&", _BITS),
    operator.or_: ("|", _BITS),
    operator.xor: ("xor", _BITS),
    operator.lshift: ("<<", _BITS),
    operator.rshift: (">>", _BITS),
    operator.add: ("+", _SUM),
    operator.sub: ("-", _SUM),
    operator.mul: (TIMES, _PRODUCT),
    operator.truediv: ("/", _PRODUCT),
    operator.floordiv: ("div", _PRODUCT),
    operator.mod: ("mod", _PRODUCT),
    operator.pow: ("to the power of", _PRODUCT),
}
_LOGIC: dict[object, tuple[str, int]] = {operator.and_: ("and", _AND), operator.or_: ("or", _OR)}
_FUNCTIONS = {len: "length", sum: "sum", min: "smallest", max: "largest", abs: "magnitude"}
_SCOPES = ("_", "_root", "_params")
_LISTED = 32


def code(text: str) -> str:
    """`text` as a Markdown code span, whatever it holds."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {printable(text)} {fence}" if "`" in text else f"`{printable(text)}`"


def words(value: object) -> str:
    """An expression, a function of the context or a constant."""
    return _ranked(value)[0]


def operand(value: object) -> str:
    """As `words`, to stand before a noun or a multiplication sign."""
    is_product = isinstance(value, _Binary) and value.op is operator.mul
    return _above(value, _PRODUCT if is_product else _ATOM)


def condition(value: object) -> str:
    """As `words`, to stand after "if"."""
    return f"{words(value)} is not 0" if isinstance(value, _Binary) and not _is_truth(value) else words(value)


def filled(template: str, args: Collection[object]) -> str:
    """A text in which `{0}`, `{1}` stand for expressions. Between backticks, a constant stands bare."""

    def argument(match: re.Match[str]) -> str:
        value = list(args)[int(match[2])]
        if match[1] and match[3]:
            return words(value) if callable(value) else code(str(value))
        counts = re.match(r" (bytes|bits|strings|values|items|x )", template[match.end() :])
        return match[1] + (operand(value) if counts else words(value)) + match[3]

    text = re.sub(r"(`?)\{(\d+)[^{}]*\}(`?)", argument, template) if args else template
    return text.replace(" x ", f" {TIMES} ")


def _above(value: object, least: int) -> str:
    text, rank = _ranked(value)
    return text if rank >= least or (rank == _WORDS and least <= _COMPARISON and "," not in text) else f"({text})"


def _ranked(value: object) -> tuple[str, int]:
    if isinstance(value, fields.Call):
        text = filled(value.text, value.args)
        return text, _ATOM if re.fullmatch("`[^`]*`", text) else _WORDS
    if isinstance(value, _Binary):
        is_logic = value.op in _LOGIC and any(_is_truth(side) for side in (value.lhs, value.rhs))
        symbol, rank = (_LOGIC if is_logic else _OPERATORS)[value.op]
        left = _SUM if rank in (_BITS, _COMPARISON) else rank
        sides = [
            _above(side, _COMPARISON if rank == _COMPARISON and isinstance(side, fields.Call) else least)
            for side, least in ((value.lhs, left), (value.rhs, rank + (not is_logic)))
        ]
        return f" {symbol} ".join(sides), rank
    if isinstance(value, _Unary):
        sign = "not " if value.op is operator.not_ else "-" if value.op is operator.neg else ""
        return sign + _above(value.operand, _ATOM), _COMPARISON if sign == "not " else _BITS
    if isinstance(value, expr.Path):
        return _field(walk.path_keys(value)), _ATOM
    if isinstance(value, expr.Path2):
        return code(repr(value).replace("list_", "items")), _ATOM
    if isinstance(value, expr.FuncPath):
        return f"the {_FUNCTIONS[walk.private(value, 'func')]} of {words(walk.private(value, 'operand'))}", _WORDS
    return (_function(value) if callable(value) else _constant(value)), _ATOM


def _is_truth(value: object) -> bool:
    if isinstance(value, _Binary) and value.op in _LOGIC:
        return _is_truth(value.lhs) or _is_truth(value.rhs)
    return isinstance(value, (_Binary, _Unary)) and _ranked(value)[1] == _COMPARISON


def _field(keys: Sequence[str | int]) -> str:
    keys = [key for key in keys if not (isinstance(key, str) and key in _SCOPES)]
    if any(map(callable, keys)):
        return " at ".join(words(key) if callable(key) else code(str(key)) for key in keys)
    if keys == ["_index"]:
        return "the item's index"
    return code("".join(map(fields.key_step, keys)).removeprefix(".")) if keys else "the value"


def _constant(value: object) -> str:
    if isinstance(value, bool) or value is None:
        return {True: "true", False: "false", None: "nothing"}[value]
    if isinstance(value, int):
        return f"{value:d} ({value:#x})" if value > 0xFFFF and value % 1000 else f"{value:d}"
    if isinstance(value, enum.Enum):
        return code(value.name)
    if isinstance(value, float):
        return str(value)
    if isinstance(value, bytes):
        is_text = value.isascii() and value.decode().isprintable()
        return code(f'"{value.decode()}"' if is_text else value.hex(" "))
    if isinstance(value, str):
        return code(f'"{value}"')
    if isinstance(value, range) and value.step == 1:
        return f"{_constant(value.start)} to {_constant(value.stop - 1)}"
    if isinstance(value, Collection):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else islice(value, _LISTED)
        texts = [words(item) + (f": {words(value[item])}" if isinstance(value, Mapping) else "") for item in items]
        return f"[{', '.join(texts)}{', ...' if len(value) > len(texts) else ''}]"
    return f"a {code(type(value).__name__)}"


def _function(function: object) -> str:
    """The expression that a function returns, with the context left out; or else what is known of it."""
    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(function, FunctionType):
        return f"the result of {code(name)}"
    if body := _returned(function.__code__):
        return code(ast.unparse(_PlainNames(function).visit(body)))
    if name != "<lambda>":
        summary = (inspect.getdoc(function) or "").partition("\n")[0].rstrip(".")
        return f"the result of {code(name)}" + (f" ({summary})" if summary else "")
    used = [*function.__code__.co_names, *(item for item in function.__code__.co_consts if isinstance(item, str))]
    return "a function of " + (", ".join(code(item) for item in used if item not in _SCOPES) or "the context")


def _returned(compiled: CodeType) -> ast.expr | None:
    """From the source, if it is there: the body of a lambda, or of a function that only returns."""
    bodies: list[ast.expr] = []
    wanted = compiled.co_firstlineno, compiled.co_name
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(compiled.co_filename)))):
            if isinstance(node, ast.Lambda) and (node.lineno, "<lambda>") == wanted:
                bodies.append(node.body)
            elif isinstance(node, ast.FunctionDef) and (node.lineno, node.name) == wanted:
                bodies += [only.value for only in node.body[:1] if isinstance(only, ast.Return) and only.value]
    places = [(line, column) for line, _, column, end in compiled.co_positions() if line and column is not None and end]

    def holds_the_code(body: ast.expr) -> bool:
        first, last = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
        return any(first <= place < last for place in places)

    # Several lambdas may start on one line.
    return next(filter(holds_the_code, bodies), None) if len(bodies) > 1 else next(iter(bodies), None)


class _PlainNames(ast.NodeTransformer):
    """Rewrites `ctx._.count` and `ctx["count"]` as `count`, and a variable of a closure as its constant."""

    def __init__(self, function: FunctionType) -> None:
        compiled = function.__code__
        parameters = compiled.co_varnames[: compiled.co_argcount - len(function.__defaults__ or ())]
        self.context = parameters[-1] if parameters else None
        self.constants = inspect.getclosurevars(function).nonlocals

    def _member(self, node: ast.Attribute | ast.Subscript, name: object) -> ast.expr:
        node.value = self.visit(node.value)
        if isinstance(node.value, ast.Name) and node.value.id == self.context and isinstance(name, str):
            return node.value if name in _SCOPES else ast.Name(name)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        return self._member(node, node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        node.slice = self.visit(node.slice)
        return self._member(node, getattr(node.slice, "value", None))

    def visit_Name(self, node: ast.Name) -> ast.expr:
        value = self.constants.get(node.id)
        if isinstance(value, int | str | bytes | list | tuple | range | set | frozenset):
            return ast.Name(words(value).replace("`", ""))
        return node
