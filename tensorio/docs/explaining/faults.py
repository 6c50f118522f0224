"""Which bytes are marked for an error, and the sentence that goes with the mark."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from tensorio.docs.explaining import paths
from tensorio.docs.explaining.opened import Opened
from tensorio.docs.explaining.places import holder_of
from tensorio.docs.explaining.spans import Span
from tensorio.errors import FormatError, printable
from tensorio.model import counted
from tensorio.schemas import fields
from tensorio.tensor import Tensor


class Fault(NamedTuple):
    span: Span
    """Its value is the error."""
    remark: str = ""
    """What is wrong with the marked bytes, if the error speaks of a larger field."""

    @property
    def brief(self) -> str:
        """What to say beside the mark."""
        return printable(self.remark or self.span.value.cause)

    def __str__(self) -> str:
        span, error = self.span, self.span.value
        # A cause reads on from the name of its field.
        cause = f"{error.field}: {error.cause}" if error.field and error.field != span.path else error.cause
        return str(FormatError(f"{self.remark}; {cause}" if self.remark else cause, span.file, span.start, span.path))


def marked(file: str, spans: list[Span], error: FormatError, opened: Opened, broken: Span | None) -> Fault | None:
    """The mark in a file whose `spans` cover it. `broken` is where parsing failed, if it did."""
    size = spans[-1].stop if spans else 0
    if error.kind == "truncated":
        return _cut(file, spans, size, error, opened)
    if error.offset is None:
        return None
    start, path = min(error.offset, size), error.field or "(fault)"
    if broken and broken.file == file and start < broken.start <= size:
        # The error is that of a whole optional structure, of which the first fields were sound.
        start, path = broken.start, broken.path
    if start == size:
        return Fault(Span(file, size, size, path, error, "fault"))
    hit = _at(spans, start)
    if hit.kind == "tensor":
        path = _path_of(hit.value, hit.within)
    elif not _is_gap(hit):
        path = hit.path
    return Fault(Span(file, start, hit.stop, path, error, "fault"))


def _cut(file: str, spans: list[Span], size: int, error: FormatError, opened: Opened) -> Fault:
    """What is left of the tensor or field in which the file ends. That is nothing if it ends between two."""
    starts = opened.starts_around_fault()
    # A tensor that begins in an earlier shard has a negative start.
    places = [
        (starts[tensor.file] + tensor.offset - starts[file], tensor)
        for tensor in opened.tensors
        if tensor.file in starts and tensor.offset is not None
    ]
    hits = [(start, tensor) for start, tensor in places if start <= size < start + tensor.nbytes]
    if hits:
        start, tensor = min(hits, key=lambda hit: hit[0])
        left = f"the file ends after {size - start:,} of this tensor's {counted(tensor.nbytes, 'byte')}"
        start = max(start, 0)
        path = _path_of(tensor, holder_of(_at(spans, start)) if start < size else error.field or "")
        return Fault(Span(file, start, size, path, error, "fault"), left)
    last, start, path = spans[-1] if spans else None, size, error.field or "(end)"
    if last and _is_gap(last):
        start = max(last.start, min(error.offset or 0, size))
    elif last and last.kind == "data" and (error.offset == last.start or last.path == error.field):
        start, path = last.start, last.path
    return Fault(Span(file, start, size, path, error, "fault"))


def _at(spans: list[Span], offset: int) -> Span:
    return spans[bisect_right(spans, offset, key=lambda span: span.start) - 1]


def _is_gap(span: Span) -> bool:
    return span.kind != "tensor" and span.path.endswith((paths.NOT_READ, paths.MORE))


def _path_of(tensor: Tensor, within: str) -> str:
    return (within + fields.key_step(tensor.name)).removeprefix(".")
