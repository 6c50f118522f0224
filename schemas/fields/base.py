"""`Field`: a construct that tells the compiler, the fuzzer and the docs all they need to know of it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import construct
from construct import ConstructError

from .draw import Draw as Draw
from .rope import Data, Payload, Rope
from .streams import put, window

T = TypeVar("T")

_LOOKAHEAD = 64
"""How far past its own end a leaf may look, to see that it has ended."""
_PATIENCE = 1 << 20
"""A leaf that fails on a window of this size, and not for want of bytes, is taken to be wrong."""

if TYPE_CHECKING:  # construct's classes are generic in its stubs only
    Schema: TypeAlias = construct.Construct[Any, Any]
    Wrapper: TypeAlias = construct.Subconstruct[Any, Any, Any, Any]
    Context: TypeAlias = construct.core.Context
else:
    Schema = construct.Construct
    Wrapper = construct.Subconstruct
    Context = construct.Container
Stream: TypeAlias = IO[bytes]


class Malformed(ConstructError):
    """Why bytes or a value do not fit a field.

    `offset` and `field` (a suffix for the field's path) say where, if a field knows better than "at my start".
    `kind` is a finding kind of `tensorio.check`, and `missing` the least number of bytes that the data lacks.
    """

    def __init__(
        self, cause: str, offset: int | None = None, *, field: str = "", kind: str = "malformed", missing: int = 0
    ) -> None:
        super().__init__(cause)
        self.offset = offset
        self.field = field
        self.kind = kind
        self.missing = missing


class PastLimit(Malformed):
    """A list with too many items. Its kind spares it the trials of a diagnosis, each of which would read it again."""

    def __init__(self, limit: int, items: str = "records", offset: int | None = None) -> None:
        super().__init__(f"has more {items} in one list than the limit of {limit:,}", offset, kind="limit")
        self.is_long = limit > 1 << 16
        """Whether reading the list a second time, to name its field, would take seconds."""


def short(needed: int, left: int, offset: int | None = None) -> Malformed:
    """The error for data that ends too early."""
    cause = f"needs {needed:,} bytes but {left:,} remain ({needed - left:,} short)"
    return Malformed(cause, offset, kind="truncated", missing=needed - left)


def read_widening(read: Callable[..., tuple[T, int]], data: Rope, start: int, *args: Any) -> tuple[T, int]:
    """Call a `read` that needs a real buffer on a window of `data`, widened until the window's end plays no part."""
    least, left = 2 * _LOOKAHEAD, len(data) - start
    while True:
        buffer, first = data.window(start, least)
        seen = first + len(buffer) - start
        least = 4 * seen
        try:
            value, stop = read(buffer, start - first, *args)
            if seen >= left or stop + _LOOKAHEAD <= len(buffer):
                return value, first + stop
        except Malformed as error:
            if error.offset is not None:
                error.offset += first
            if seen >= left or (not error.missing and seen >= _PATIENCE):
                raise
            if seen + error.missing > left:  # not even the rest of the file would do, so it is not read
                raise short(seen + error.missing, left) from None
            least = max(least, seen + error.missing + _LOOKAHEAD)


def key_step(key: str | int) -> str:
    """How a field path spells a step to a key or an index: `.shape`, `[2]`, `['conv/kernel']`."""
    return f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"


Path: TypeAlias = tuple[str | int, ...]
"""The way to a field, as names and indexes: `("layers", 3, "offset")`."""


def spelled(path: Path) -> str:
    """A path as messages show it: `layers[3].offset`."""
    return "".join(map(key_step, path)).removeprefix(".")


class Span(NamedTuple):
    """A run of bytes with one meaning."""

    start: int
    stop: int
    path: str
    """From `Field.spans`, a suffix for the field's own path, such as `.graph.node[2].name`."""
    value: Any
    mark: str = ""
    """What the fuzzer may damage here: count, length, dimension, offset, tag, text or payload."""
    encode: Callable[[int], bytes] | None = None
    """For a number: the bytes that would stand here for another number."""
    covers: tuple[int, int] | None = None
    """For a length: the range of bytes that it measures."""
    docs: str = ""
    """What it means, where no member of a record type says so."""


class Detail(NamedTuple):
    """Which items of a list to give the parts of: the first `most`, and the one that holds the byte at `offset`."""

    most: int = sys.maxsize
    offset: int = -1

    def wants(self, index: int, start: int, stop: int) -> bool:
        return index < self.most or start <= self.offset < stop


FOLDED = "folded"
"""The mark of a span that stands for items which a `Detail` does not want. Its path is the list's."""


class Table(NamedTuple):
    """A table for a format's reference page. Text between backticks is code."""

    title: str
    text: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


class Limit(NamedTuple):
    """A limit for a format's reference page: the greatest value of something, and what that is."""

    value: int
    text: str


class Field(Schema):
    """A leaf of a schema that works on a buffer instead of a stream.

    `args` are constants or `this` expressions. Their values are passed to `read`, `write`, `draw` and `spans`.
    The interpreter and compiled code call the same `read` and `write`.
    """

    mark = ""
    """As `Span.mark`, for the field as a whole."""
    takes_rope = False
    """Whether `read` and `spans` accept a `Rope`, such as a file that is not in memory.

    If not, they are given a window of it, so the value must hold no position and no more than it needs of the data.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__()
        self.args = args

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        """The value at `data[start:]` and the position after it. Raises `Malformed`."""
        raise NotImplementedError

    def write(self, value: Any, /, *args: Any) -> Payload:
        """The inverse of `read`."""
        raise NotImplementedError

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        """A value that `write` accepts."""
        raise NotImplementedError

    def describe(self) -> str:
        """The type in a few words, for the docs. `{0}`, `{1}` stand for `args`."""
        raise NotImplementedError

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        """The parts of the field in file order, if it has any. On bad data, yields what it can and then raises."""
        return ()

    def tables(self) -> Iterable[Table]:
        """The field's inner grammar for the docs, if it has one."""
        return ()

    def limits(self) -> Iterable[Limit]:
        """The limits that the field sets, for the docs."""
        return ()

    def read_from(self, data: Data, start: int, /, *args: Any) -> tuple[Any, int]:
        """`read`, for data of any kind."""
        if isinstance(data, Rope) and not self.takes_rope:
            return read_widening(self.read, data, start, *args)
        return self.read(data, start, *args)  # type: ignore[arg-type]

    def outline(self, data: Data, start: int, stop: int, detail: Detail, /, *args: Any) -> Iterable[Span]:
        """`spans`, for data of any kind, of a field that came as far as `stop`.

        A field that can hold long lists gives this in place of `spans`, to pass quickly over unwanted items.
        """
        if not isinstance(data, Rope) or self.takes_rope:
            yield from self.spans(data, start, *args)  # type: ignore[arg-type]
            return
        buffer, first = data.window(start, stop - start + _LOOKAHEAD)
        for span in self.spans(buffer, start - first, *args):
            covers = span.covers and (span.covers[0] + first, span.covers[1] + first)
            yield span._replace(start=span.start + first, stop=span.stop + first, covers=covers)

    def arguments(self, context: Context) -> list[Any]:
        return [arg(context) if callable(arg) else arg for arg in self.args]

    def _parse(self, stream: Stream, context: Context, path: str) -> Any:
        data, base = window(stream)
        try:
            value, stop = self.read_from(data, stream.tell() - base, *self.arguments(context))
        except Malformed as error:
            if error.offset is not None:
                error.offset += base
            raise
        stream.seek(base + stop)
        return value

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        put(stream, self.write(obj, *self.arguments(context)))
        return obj

    def _sizeof(self, context: Context, path: str) -> int:
        raise construct.SizeofError(path=path)
