"""The notation in which a layer's blobs are declared.

An expression is integer arithmetic in Python's spelling, with comparisons, `and`, `or`, `in` and `if`/`else`.
`pN` is the param with id N. Only the values of params come from a file, never an expression.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ..fields import MAX_RANK, Malformed

RAW, TAGGED, PACKED = STORAGES = "raw", "tagged", "packed"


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
    scales: str = ""
    """The member with its scales, for when it is quantized."""
    by_column: bool = False
    """Whether int8 scales apply to columns instead of rows."""
    columns: str = ""
    """If packed: the numbers in a row."""
    input_scales: str = ""
    """If packed: the member that may hold a factor for each column."""
    groups: str = "1"
    """For a convolution's weight: the number of groups."""


class Slot(NamedTuple):
    """A blob of one layer, with that layer's params applied."""

    blob: Blob
    shape: tuple[int, ...]
    values: int
    tagged: bool


class Layout:
    """The blobs of a layer type, in file order.

    `terms` are definitions between semicolons, for the other expressions to use. One such as `p11 = p1` gives a
    param's default, which is otherwise 0. `requires` is a condition that the params must meet.
    `samples` tells the fuzzer what to choose from, where small numbers will not do: `p0 = 1, 2; p6 = p0, 3 * p0`.
    """

    def __init__(self, *blobs: Blob, terms: str = "", requires: str = "", samples: str = "") -> None:
        for blob in blobs:
            if blob.storage not in STORAGES:
                raise ValueError(f"the storage of {blob.member!r} must be one of {', '.join(STORAGES)}")
        self.blobs = blobs
        self.terms = terms
        self.requires = requires
        self.samples = samples

    @cached_property
    def expression(self) -> str:
        """All that `slots` needs: each blob's stated size and shape, or 0 for its absence."""
        rows = [f"({blob.when or 1}) and ({blob.size or None}, {_as_tuple(blob.shape)})" for blob in self.blobs]
        return f"({self.requires or 1}) and ({''.join(row + ', ' for row in rows)}0,)"

    def value(self, expression: str, params: Mapping[int, Any]) -> Any:
        """What an expression comes to for a layer with these params. Raises `Malformed`."""
        try:
            return _function(self.terms, expression)(params.get)
        except ZeroDivisionError:
            raise Malformed("has a size of 0 in its params, or lacks one") from None
        except (SyntaxError, NameError, TypeError, ValueError) as error:
            raise Malformed(f"has a layout that is not valid notation: {error}") from None

    def slots(self, params: Mapping[int, Any]) -> list[Slot]:
        """The blobs that a layer with these params reads. Raises `Malformed`."""
        if not (rows := self.value(self.expression, params)):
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
                if min(shape) < 1 or size >= 1 << 31 or len(shape) > MAX_RANK:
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


def ids_in(text: str) -> list[int]:
    """The params that some notation mentions."""
    return sorted(set(map(int, re.findall(r"\bp(\d+)\b", text))))


@lru_cache(maxsize=1024)
def _function(terms: str, expression: str) -> Callable[[Any], Any]:
    """An expression as a function of `params.get`. As in ncnn, a param that is not an integer counts as absent."""
    if foreign := re.search(r"[^\w ;,()<>=!%*/+-]", f"{terms} {expression}"):
        raise SyntaxError(f"{foreign[0]!r} is not allowed")
    defined = definitions(terms)
    zeros = {f"p{id}": "0" for id in ids_in(f"{terms} {expression}") if f"p{id}" not in defined}
    lines = []
    for name, value in (zeros | defined).items():
        if ids_in(name):
            lines.append(f"{name} = _given if _type(_given := _get({name[1:]})) is _int else ({value})")
        else:
            lines.append(f"{name} = ({value})")
    namespace: dict[str, Any] = {"__builtins__": {}, "_type": type, "_int": int}
    exec("\n ".join(["def evaluate(_get):", *lines, f"return {expression}"]), namespace)
    function: Callable[[Any], Any] = namespace["evaluate"]
    return function
