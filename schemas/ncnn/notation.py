"""The notation in which a layer's params and blobs are declared.

An expression is integer arithmetic in Python's spelling, with comparisons, `and`, `or`, `in` and `if`/`else`. It
refers to a param by its name, or as `pN` by its id. It is interpreted here, never run as Python.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from ..fields import MAX_RANK, Malformed

Number: TypeAlias = int | float
Value: TypeAlias = Number | str | tuple[Number, ...]
Values: TypeAlias = Mapping[int, Value]
"""A layer's params by id."""

RAW, TAGGED, PACKED = STORAGES = "raw", "tagged", "packed"
ARRAY_KINDS = ("ints", "floats", "bits")
MAX_VALUES = 2**31 - 1
"""The most values in a blob."""


class Param(NamedTuple):
    """What a layer calls one of its params, and how it reads it."""

    name: str
    kind: str = "int"
    """int, float, text, or one of `ARRAY_KINDS`."""
    default: str = "0"
    """For an int, an expression."""


def declared(declarations: str) -> dict[int, Param]:
    """Params by id, from words such as `1:kernel_w`, `11:kernel_h=kernel_w` (a default) and `2:eps:float` (a kind)."""
    params = {}
    for word in declarations.split():
        described, _, default = word.partition("=")
        id, name, *kind = described.split(":")
        params[int(id)] = Param(name, kind[0] if kind else "int", default or "0")
    return params


class Blob(NamedTuple):
    """One array that a layer reads from the `.bin`."""

    member: str
    storage: str
    """raw (float32), tagged (a tag says the type) or packed (bytes)."""
    shape: str
    """Expressions between commas, outermost first; in square brackets or not."""
    when: str = ""
    """The condition under which it is there; by default always."""
    size: str = ""
    """The number of values, if a param states it. The shape must then hold exactly that many."""
    role: str = ""
    """What it is for, if PyTorch has the like: a kind of `Role`, then the names of the axes."""
    groups: str = "1"
    """For a convolution's weight: the number of groups."""
    gates: str = ""
    """For a recurrent layer's: PyTorch's letter for each gate, in the stored order."""
    scales: str = ""
    """The member with its scales, for when it is quantized."""
    by_column: bool = False
    """Whether int8 scales apply to columns instead of rows."""
    columns: str = ""
    """If packed: the numbers in a row."""
    input_scales: str = ""
    """If packed: the member that may hold a factor for each column."""
    scales_results: bool = False
    """Whether it scales what the layer reads or writes, to or from int8."""


class Slot(NamedTuple):
    """A blob of one layer, with that layer's params applied."""

    blob: Blob
    shape: tuple[int, ...]
    values: int
    tagged: bool


class Layout:
    """The blobs of a layer type, in file order.

    `params` names the params, as `declared` reads them. `terms` are definitions between semicolons, for the other
    expressions to use; one such as `p11 = p1` gives a default. `requires` is a condition that the params must meet.
    """

    def __init__(self, *blobs: Blob, params: str = "", terms: str = "", requires: str = "") -> None:
        for blob in blobs:
            if blob.storage not in STORAGES:
                raise ValueError(f"the storage of {blob.member!r} must be one of {', '.join(STORAGES)}")
        self.blobs = blobs
        self.params = params
        self.terms = terms
        self.requires = requires

    def value(self, expression: str, values: Values) -> Any:
        """What an expression comes to for a layer with these params. Raises `Malformed`."""
        return _Terms(self, values).value(expression)

    def slots(self, values: Values) -> list[Slot]:
        """The blobs that a layer with these params reads. Raises `Malformed`."""
        value = _Terms(self, values).value
        if not value(self.requires or "1"):
            raise Malformed(f"has params that break the rule `{self.requires}`")
        slots = {}
        for blob in self.blobs:
            if not value(blob.when or "1"):
                continue
            shape = value(_as_tuple(blob.shape))
            if blob.member in slots or {*map(type, shape)} != {int}:
                raise Malformed(f"has a layout that gives {blob.member} twice, or a shape that is not of integers")
            size = math.prod(shape)
            if blob.size and (stated := value(blob.size)) != size:
                raise Malformed(f"has {stated:,} values in {blob.member}, which do not fill a shape {list(shape)}")
            if min(shape) < 1 or size > MAX_VALUES or len(shape) > MAX_RANK:
                raise Malformed(f"gives {blob.member} the shape {list(shape)}; a blob has 1 to 2**31 - 1 values")
            slots[blob.member] = Slot(blob, shape, size, blob.storage == TAGGED)
        return list(slots.values())


def _as_tuple(shape: object) -> str:
    """The source of a tuple, for a shape given as `"p0, 3"`, `"[p0, 3]"` or `("p0", 3)`."""
    text = ", ".join(map(str, shape)) if isinstance(shape, tuple | list) else str(shape)
    return f"({text.strip('[], ')},)"


def definitions(text: str) -> dict[str, str]:
    """`"a = 1; b = a"` as `{"a": "1", "b": "a"}`."""
    pairs = [item.partition("=") for item in text.split(";") if item.strip()]
    return {name.strip(): expression.strip() for name, _, expression in pairs}


def names_in(expression: str) -> list[str]:
    return re.findall(r"[A-Za-z_]\w*", expression)


@lru_cache(maxsize=256)
def _vocabulary(params: str, terms: str) -> tuple[dict[str, tuple[int, Param]], dict[str, str]]:
    """A layout's params with their ids, and its terms, both by name."""
    return {param.name: (id, param) for id, param in declared(params).items()}, definitions(terms)


class _Terms(dict[str, Any]):
    """What each name stands for in one layer, worked out when it is first used."""

    def __init__(self, layout: Layout, values: Values) -> None:
        self._layout = layout
        self._values = values

    def value(self, expression: str) -> Any:
        try:
            return _parsed(expression)(self)
        except ZeroDivisionError:
            raise Malformed("has a size of 0 in its params, or lacks one") from None
        except (SyntaxError, NameError, TypeError, ValueError, RecursionError) as error:
            raise Malformed(f"has a layout that is not valid notation: {error}") from None

    def __missing__(self, name: str) -> Any:
        params, terms = _vocabulary(self._layout.params, self._layout.terms)
        if name in params:
            self[name] = self._param(*params[name])
        elif name[0] == "p" and name[1:].isdigit():
            self[name] = self._param(int(name[1:]), Param(name, default=terms.get(name, "0")))
        elif name in terms:
            self[name] = self.value(terms[name])
        else:
            raise NameError(f"{name!r} is no param or term")
        return self[name]

    def _param(self, id: int, param: Param) -> Any:
        """As in ncnn, a param of the wrong kind counts as absent."""
        wanted = tuple if param.kind in ARRAY_KINDS else str if param.kind == "text" else int
        if type(given := self._values.get(id)) is wanted:
            return given
        return self.value(param.default) if wanted is int else wanted()

    def plus(self, name: str, value: Any) -> _Terms:
        names = _Terms(self._layout, self._values)
        names.update(self | {name: value})
        return names


_Expression: TypeAlias = Callable[[_Terms], Any]
_FUNCTIONS: dict[str, Callable[..., Any]] = {"len": len, "min": min, "max": max, "all": all}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}


@lru_cache(maxsize=1024)
def _parsed(expression: str) -> _Expression:
    return _function(ast.parse(f"({expression})", mode="eval").body)


def _function(node: ast.expr) -> _Expression:
    """A syntax tree as a function of a layer's names. What is not listed here is no part of the notation."""
    match node:
        case ast.Constant(int(number)):
            return lambda names: number
        case ast.Name(name):
            return operator.itemgetter(name)
        case ast.Tuple(items):
            parts = [_function(item) for item in items]
            return lambda names: tuple([part(names) for part in parts])
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            apply, first = _OPERATORS[type(op)], _function(operand)
            return lambda names: apply(first(names))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            apply, first, second = _OPERATORS[type(op)], _function(left), _function(right)
            return lambda names: apply(first(names), second(names))
        case ast.Compare(left, [op, *ops], [middle, *rest]) if ops:  # a < b < c is a < b and b < c
            halves: list[ast.expr] = [ast.Compare(left, [op], [middle]), ast.Compare(middle, ops, rest)]
            return _function(ast.BoolOp(ast.And(), halves))
        case ast.BoolOp(op, [left, *rest]):
            first, second = _function(left), _function(ast.BoolOp(op, rest) if rest[1:] else rest[0])
            if isinstance(op, ast.And):
                return lambda names: first(names) and second(names)
            return lambda names: first(names) or second(names)
        case ast.IfExp(test, body, otherwise):
            condition, first, second = _function(test), _function(body), _function(otherwise)
            return lambda names: first(names) if condition(names) else second(names)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            apply, first = _FUNCTIONS[name], _function(ast.Tuple(arguments))
            return lambda names: apply(*first(names))
        case ast.GeneratorExp(item, [ast.comprehension(ast.Name(name), source, [])]):
            each, array = _function(item), _function(source)
            return lambda names: [each(names.plus(name, value)) for value in array(names)]
    raise SyntaxError(f"`{ast.unparse(node)}` is not allowed")
