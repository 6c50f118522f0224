"""`Reader`: what a format reads its files with."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.schemas import fields
from tensorio.tensor import Storage


class Reading(NamedTuple):
    """One use of a schema on a model's bytes. `explain` and the fuzzer repeat these under the tracer."""

    schema: fields.Schema
    names: Sequence[str]
    """The files whose bytes, end to end, were parsed."""
    params: dict[str, Any]
    start: int = 0
    stop: int | None = None
    """The window of those bytes that the schema saw. Its positions count from `start`."""
    within: fields.Path = ()
    """What `explain` calls the window, such as `("members", 3)`. The paths of its fields go on from there."""
    is_optional: bool = False
    """Whether the model loads even if these bytes are damaged."""

    def data(self, source: Source) -> fields.Data:
        whole = source.joined(self.names)
        return whole if self.start == 0 and self.stop is None else whole[self.start : self.stop]


class Reader:
    """Parses windows of a model's files, hands out storages, and places faults."""

    def __init__(self, source: Source, strict: bool = True, header_only: bool = False) -> None:
        self.source = source
        self.strict = strict
        self.header_only = header_only
        self.readings: list[Reading] = []

    @property
    def entry(self) -> str:
        return self.source.entry

    def parse(
        self,
        schema: fields.Schema,
        file: str | Sequence[str] | None = None,
        start: int = 0,
        stop: int | None = None,
        *,
        within: fields.Path = (),
        **params: Any,
    ) -> Any:
        """Parse the entry, another file, or several end to end. Only what the schema looks at is read.

        Payloads (`fields.View`) are slices of `source.read(file)`. For a header alone, they may be cut short and
        surplus is allowed. An error names the file that it is in, and its offset there.
        """
        given = [self.source.entry] if file is None else [file] if isinstance(file, str) else file
        names = [name if name in self.source.files else paths.normal(name) for name in given]
        params = {"strict": self.strict and not self.header_only, "partial": self.header_only} | params
        reading = Reading(schema, names, params, start, stop, within)
        data = reading.data(self.source)
        self.readings.append(reading)
        try:
            return compile(schema).parse(data, **params)
        except FormatError as error:
            if error.file is None:
                name, error.offset = self._place(names, start + (error.offset or 0))
                error.file = self.source.label(name)
            raise

    def _place(self, names: Sequence[str], offset: int) -> tuple[str, int]:
        """The file and the offset in it of a position in several files end to end."""
        starts = [0, *accumulate(len(self.source.read(name)) for name in names[:-1])]
        index = bisect_right(starts, offset) - 1
        return names[index] if names else self.entry, offset - starts[index]

    def storage(self, file: str | None, start: int, size: int, *, whole: bool = False) -> Storage:
        """`size` bytes of a file (None is the entry), unread. They must exist, unless only the header is wanted.

        With `whole`, tensors that are different windows on it share memory, at the price of reading all of it.
        """
        name = self.source.entry if file is None else file
        if start < 0 or size < 0:
            raise self.source.error(f"has data at the offset {start:,}, of the size {size:,}", name, max(start, 0))
        if self.header_only:
            return Storage(None, name, start, size=size)
        origin = self.source.file(name)
        if start + size > origin.size:
            cut = (
                fields.short(size, origin.size - start)
                if start <= origin.size
                else fields.short(start + size, origin.size)
            )
            raise self.source.error(str(cut), name, min(start, origin.size), kind=cut.kind, missing=cut.missing)
        return Storage(origin.data[start : start + size], name, start, origin=origin, whole=whole)

    def fault(
        self, path: fields.Path, cause: str, file: str | None = None, *, kind: str = "malformed", missing: int = 0
    ) -> FormatError:
        """An error at a field that parsed but does not agree with the rest, in the entry or in `file`."""
        name = self.entry if file is None else file
        offset = self.offset_of(path, name)
        return self.source.error(cause, name, offset, fields.spelled(path), kind=kind, missing=missing)

    def offset_of(self, path: fields.Path, file: str | None = None) -> int | None:
        """Where a field starts, in the latest reading of the file that has it. Slow: the file is parsed again."""
        from tensorio.compiler.trace import trace

        field = fields.spelled(path)
        inside = f"{field}.", f"{field}["
        for reading in reversed(self.readings):
            if list(reading.names[:1]) != [self.entry if file is None else file]:
                continue
            data = reading.data(self.source)
            root = trace(reading.schema, data, **reading.params)
            # A field of no bytes has no span, and a dialect's member has no node.
            places: Iterable[Any] = chain(root.walk(), root.spans(data))
            for place in places:
                if place.path == field or place.path.startswith(inside):
                    return int(reading.start + place.start)
        return None
