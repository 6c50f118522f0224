"""Everything that tensorio raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Self

from construct import ConstructError


class Error(Exception):
    """A refusal: the job was not done, and the message says why."""


class FormatError(Error, ConstructError):
    """Bad input.

    `file`, `offset` and `field` say where, as far as is known. `kind` is a finding kind of `tensorio.check`.
    For truncated data, `missing` is the least number of bytes that it lacks.
    """

    tensor: str | None = None
    """The tensor that is hit; for a truncated file, the first one lost."""
    format: str | None = None
    """The format that refused the file, if one was tried."""

    def __init__(
        self,
        cause: str,
        file: str | None = None,
        offset: int | None = None,
        field: str | None = None,
        kind: str = "malformed",
        missing: int = 0,
    ) -> None:
        Exception.__init__(self, cause)
        self.cause = cause
        self.file = file
        self.offset = offset
        self.field = field
        self.kind = kind
        self.missing = missing

    def __str__(self) -> str:
        place = [self.file, None if self.offset is None else f"offset {self.offset}", self.field]
        return printable(": ".join(filter(None, [", ".join(filter(None, place)), self.cause])))


class MissingFileError(FormatError, FileNotFoundError):
    """The source, or a file that it names, does not exist."""

    def __init__(self, cause: str, file: str | None = None) -> None:
        super().__init__(cause, file, kind="missing-file")


class BuildError(Error, ConstructError):
    """A value that its schema cannot write."""


class CastError(Error, ValueError):
    """A change of dtype that would destroy values."""


class UnknownTensorError(Error, KeyError):
    """No tensor has this name. The message suggests the nearest names, worked out only if it is shown."""

    def __init__(self, name: object, known: Iterable[str] = ()) -> None:
        super().__init__(name)
        self._known = known

    def __str__(self) -> str:
        from difflib import get_close_matches

        nearest = get_close_matches(str(self.args[0]), list(self._known), cutoff=0.5)
        hint = f"; did you mean {', '.join(map(repr, nearest))}?" if nearest else ""
        return f"no tensor is named {self.args[0]!r}{hint}"

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.args[0], list(self._known))


class Finding(NamedTuple):
    """One fault that `check` reports. `message` says what happened and what to do."""

    kind: str
    message: str
    file: str | None = None
    offset: int | None = None
    tensor: str | None = None
    """The tensor that is hit; for a truncated file, the first one lost."""
    amount: int = 0
    """How many values are hit; for a truncated file, the least number of bytes that it lacks."""

    @classmethod
    def of(cls, error: FormatError) -> Self:
        message = f"{error.field}: {error.cause}" if error.field else error.cause
        return cls(error.kind, message, error.file, error.offset, error.tensor, error.missing)

    def __str__(self) -> str:
        return str(FormatError(f"{self.kind}: {self.message}", self.file, self.offset))


class Note(Finding):
    """Something that `check` says of a model but that is no fault of it."""

    __slots__ = ()


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that nothing from a file can steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
