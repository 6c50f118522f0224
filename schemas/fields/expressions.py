"""Expressions that `this` cannot spell. Unlike a lambda, tools can look inside them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from construct import Computed, this
from construct.expr import ExprMixin

if TYPE_CHECKING:
    _Expression = ExprMixin[Any]
    _Computed = Computed[Any]
else:
    _Expression = ExprMixin
    _Computed = Computed


class Call(_Expression):
    """`function(*args)`, where each argument is a constant or an expression.

    `text` is how the docs print the call; `{0}`, `{1}` stand for the arguments.
    """

    def __init__(self, text: str, function: Callable[..., Any], *args: Any) -> None:
        self.text = text
        self.function = function
        self.args = args

    def __call__(self, context: Any, *_: Any) -> Any:
        return self.function(*[arg(context) if callable(arg) else arg for arg in self.args])

    def __repr__(self) -> str:
        return self.text.format(*self.args)


class Calculated(_Computed):
    """A `Computed` of a `Call`.

    construct's own `compile()` pastes an expression's `repr` into its source, but that of a `Call` is prose. For a
    field that declines to be written out, it calls the field instead.
    """

    def _emitparse(self, code: object) -> str:
        raise NotImplementedError

    _emitbuild = _emitparse


def option(name: str, default: Any) -> Call:
    """A keyword given to `parse` or `build`, or `default`."""
    return Call("the `{1}` option", dict.get, this._params, name, default)


def product(numbers: Any) -> Call:
    return Call("the product of {0}", math.prod, numbers)


STRICT = option("strict", True)
PARTIAL = option("partial", False)
"""Whether the data may have been cut off. A field that heeds this holds what lies before the cut."""
