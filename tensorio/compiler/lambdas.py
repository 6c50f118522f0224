"""Reading a simple lambda, such as `lambda context: context.width * 3`, as the `this` expression that it equals."""

from __future__ import annotations

import operator
from types import FunctionType
from typing import Any

from construct import Container, expr, this

from tensorio.compiler import walk
from tensorio.schemas import fields

_OPERATORS = {text: op for op, text in vars(expr)["opnames"].items() if op not in (operator.neg, operator.pos)}


def as_expression(function: object) -> object:
    """The expression, if the function only reads its context, constants and arithmetic; else None."""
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
        elif name in ("BINARY_OP", "COMPARE_OP") and symbol in _OPERATORS:
            stack[-2:] = [expr.BinExpr(_OPERATORS[symbol], *stack[-2:])]
        elif name == "RETURN_VALUE":
            return stack.pop()
        elif name != "RESUME":
            break
    return None
