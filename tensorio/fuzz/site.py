"""Where in a schema a value is being drawn, and the error for when none can be."""

from __future__ import annotations

import math
from typing import IO, Any, NamedTuple, cast

from tensorio.errors import Error
from tensorio.fuzz.solver import Fields
from tensorio.schemas import fields

TRIES = 24
"""How often a value that can only be checked is drawn."""
SIZE_LIMITS = (64, 4096, 1 << 20, 1 << 24)
"""A size is kept within the first of these that its expression allows."""


class Unsatisfied(Error):
    """No valid value was found for a field."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"cannot generate {f'the field {self.path!r}' if self.path else 'a value'}: {self.cause}"


class Site(NamedTuple):
    """Where a field stands, and what the fields around it ask of it."""

    context: Any
    path: str = ""
    before: tuple[Any, ...] = ()
    """The fields written before this one, as nested `(earlier, field, value, context)`."""
    room: int = 1 << 20
    encoding: str = ""
    banned: bytes = b""
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def after(self, field: fields.Schema, value: object) -> Site:
        return self._replace(before=(self.before, field, value, self.context))

    def inside(self, field: fields.Schema) -> Site:
        no_stream = cast(IO[bytes], None)  # nothing has been written yet
        context = Fields(fields.enter(self.context, no_stream, vars(field).get("_subcons")))
        dict.update(context, _root=dict.get(self.context, "_root", context))
        return Site(context, self.path, self.before, self.room)
