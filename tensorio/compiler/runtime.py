"""A generated function, and what it uses while it runs."""

from __future__ import annotations

import io
import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import construct

from tensorio.schemas import fields


class Mismatch(Exception):
    """Generated code found something wrong. The interpreter says what, and it is a bug if that finds nothing."""


class HandOver(BaseException):
    """A value has a form that only the interpreter builds from, such as a number for `Bytes`.

    Not an `Exception`, so that an interpreted `Select` around the field cannot take it for a failure.
    """


class Generated(NamedTuple):
    """A generated function, and the source that tracebacks and debuggers show for it."""

    function: Callable[..., Any]
    source: str
    interpreted: list[str]
    """The paths of the fields that it leaves to the interpreter."""
    subroutines: list[tuple[str, object, Callable[[], Generated]]]
    """For each function that it calls: the field's path, what identifies the function, and what generates it."""

    def all_interpreted(self) -> Iterator[str]:
        """`interpreted`, with those of the subroutines, each under the first path that reaches it."""
        pending, seen = [("", self)], set()
        for prefix, generated in pending:
            yield from (f"{prefix}.{path}".strip(".") for path in generated.interpreted)
            for path, key, generate in generated.subroutines:
                if key not in seen:
                    seen.add(key)
                    pending.append((f"{prefix}.{path}".strip("."), generate()))


class Vectors(dict[int, struct.Struct]):
    """`struct` formats for any number of values of one numeric field."""

    def __init__(self, field: construct.FormatField[object, object]) -> None:
        self.format = "{}%d{}".format(*field.fmtstr)

    def __missing__(self, length: int) -> struct.Struct:
        vector = struct.Struct(self.format % length)
        return self.setdefault(length, vector) if length <= 64 else vector


RUNTIME = {
    "BytesIO": io.BytesIO,
    "Container": construct.Container,
    "Cursor": fields.Cursor,
    "EnumInteger": construct.core.EnumInteger,
    "ExplicitError": construct.ExplicitError,
    "HandOver": HandOver,
    "ListContainer": construct.ListContainer,
    "Mismatch": Mismatch,
    "PastLimit": fields.PastLimit,
    "as_index": operator.index,
    "enter": fields.enter,
    "put": fields.put,
}
