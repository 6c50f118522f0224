"""The notation in which a layer's params and blobs are declared.

An expression is integer arithmetic in Python's spelling, with comparisons, `and`, `or`, `in` and `if`/`else`. It
refers to a param by its name, or as `pN` by its id. Only the values of params come from a file, never an expression.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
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

    @cached_property
    def _expression(self) -> str:
        """All that `slots` needs: each blob's stated size and shape, or 0 for its absence."""
        rows = [f"({blob.when or 1}) and ({blob.size or None}, {_as_tuple(blob.shape)})" for blob in self.blobs]
        return f"({self.requires or 1}) and ({''.join(row + ', ' for row in rows)}0,)"

    def value(self, expression: str, values: Values) -> Any:
        """What an expression comes to for a layer with these params. Raises `Malformed`."""
        try:
            return _function(self.params, self.terms, expression)(values.get)
        except ZeroDivisionError:
            raise Malformed("has a size of 0 in its params, or lacks one") from None
        except (SyntaxError, NameError, TypeError, ValueError) as error:
            raise Malformed(f"has a layout that is not valid notation: {error}") from None

    def slots(self, values: Values) -> list[Slot]:
        """The blobs that a layer with these params reads. Raises `Malformed`."""
        if not (rows := self.value(self._expression, values)):
            raise Malformed(f"has params that break the rule `{self.requires}`")
        slots = {}
        for blob, row in zip(self.blobs, rows, strict=False):
            if row:
                stated, shape = row
                if blob.member in slots or {*map(type, shape)} != {int}:
                    raise Malformed(f"has a layout that gives {blob.member} twice, or a shape that is not of integers")
                size = math.prod(shape)
                if stated is not None and stated != size:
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


@lru_cache(maxsize=1024)
def _function(declarations: str, terms: str, expression: str) -> Callable[[Callable[[int], object]], Any]:
    """An expression as a function of `values.get`. As in ncnn, a param of the wrong kind counts as absent."""
    if foreign := re.search(r"[^\w\s:;,()<>=!%*/+-]", f"{declarations} {terms} {expression}"):
        raise SyntaxError(f"{foreign[0]!r} is not allowed")
    params = {param.name: (id, param) for id, param in declared(declarations).items()}
    defined = definitions(terms)
    lines: dict[str, str] = {}

    def define(name: str) -> None:
        """Add the line that gives a name its value, after the lines that it needs."""
        if by_id := re.fullmatch(r"p(\d+)", name):
            id, param = int(by_id[1]), Param(name, default=defined.pop(name, "0"))
        elif name in params:
            id, param = params.pop(name)
        else:
            if name in defined:
                lines[name] = needing(defined.pop(name))
            return
        wanted = "_tuple" if param.kind in ARRAY_KINDS else "_str" if param.kind == "text" else "_int"
        default = needing(param.default) if wanted == "_int" else f"{wanted}()"
        lines[name] = f"_given if _type(_given := _get({id})) is {wanted} else {default}"

    def needing(source: str) -> str:
        for name in names_in(source):
            if name not in lines:
                define(name)
        return f"({source})"

    result = needing(expression)
    namespace: dict[str, Any] = {f"_{kind.__name__}": kind for kind in (type, int, str, tuple)}
    namespace["__builtins__"] = {function.__name__: function for function in (len, min, max, all)}
    body = [f"{name} = {source}" for name, source in lines.items()]
    exec("\n ".join(["def evaluate(_get):", *body, f"return {result}"]), namespace)
    function: Callable[[Callable[[int], object]], Any] = namespace["evaluate"]
    return function
