"""`Tiling`: a model's fields, its tensors and its fault, put together so that every byte has one span."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorio.docs.explaining import paths
from tensorio.docs.explaining.naming import Fields, Focus
from tensorio.docs.explaining.opened import Opened
from tensorio.docs.explaining.spans import Span, outermost, overlaid
from tensorio.errors import FormatError, printable
from tensorio.files.source import Source
from tensorio.host.collector import Paused
from tensorio.model import counted
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_BLOCK = 512
"""Enough bytes to decode a tensor's first values, even if they are stored in blocks."""


class Tiling:
    """What the `focus` leaves of each long list is a span of the kind `folded`. No tensor is left out."""

    def __init__(self, opened: Opened, focus: Focus) -> None:
        self.opened = opened
        self.files = opened.files
        self.mark: Mark | None = None
        with Paused():
            tensors: dict[str, list[Span]] = {name: [] for name in self.files}
            for piece in _pieces(opened.tensors, opened.source):
                tensors[piece.file].append(piece)
            # In an archive a header lies before each tensor, and the tracer would ask for them one after another.
            for name in {name for reading in opened.readings if reading.within for name in reading.names}:
                starts = (piece.start for piece in tensors[name][: focus.most])
                self.prefetch(name, ((max(start - _BLOCK, 0), start + 2 * _BLOCK) for start in starts))
            named = Fields(opened, focus)
            self.spans: dict[str, list[Span]] = {}
            for name in self.files:
                is_complete = opened.error is None and name not in named.shortened
                self.spans[name] = _with_tensors(named.of(name), tensors[name], is_complete)
        self.meanings = named.meanings
        self.is_whole = not named.shortened
        if opened.error and (file := opened.faulty_file):
            self.mark = _marked(file, self.spans[file], opened.error, opened, named.broken)
            if self.mark:
                self.spans[file] = list(overlaid(self.spans[file], [self.mark.span]))

    @property
    def complaint(self) -> str:
        """The error, at the place of its mark."""
        return str(self.mark or self.opened.error or "")

    def prefetch(self, file: str, ranges: Iterable[tuple[int, int]]) -> None:
        """Say which bytes a view is about to show, so that a remote file is not asked for them one by one."""
        self.opened.source.files[file].prefetch((start, max(stop, start + _BLOCK)) for start, stop in ranges)


def _pieces(tensors: Sequence[Tensor], source: Source) -> Iterator[Span]:
    """A span for each run of each tensor's bytes. Bytes that lie in no file as they are, as in base64, have none."""
    files = _Files(source)
    for tensor in tensors:
        storage, before = tensor.storage, 0
        if not tensor.nbytes or storage.data is None:
            continue
        if storage.file and storage.start is not None and storage.origin is source.files.get(storage.file, False):
            start = storage.start + tensor.start
            yield Span(storage.file, start, start + tensor.nbytes, tensor.name, tensor, "tensor")
            continue
        payload = tensor.payload
        for part in payload.parts if isinstance(payload, fields.Rope) else [payload]:
            if place := files.place_of(part):
                yield Span(place[0], place[1], place[1] + len(part), tensor.name, tensor, "tensor", before=before)
            before += len(part)


class _Files:
    """Tells of which file some bytes are a slice."""

    def __init__(self, source: Source) -> None:
        self._names = {id(file): name for name, file in source.files.items()}
        contents = {name: file.data for name, file in source.files.items() if file.size}
        self._buffers = sorted(
            (_address(data), len(data), name) for name, data in contents.items() if isinstance(data, memoryview)
        )

    def place_of(self, part: object) -> tuple[str, int] | None:
        if isinstance(part, fields.Region) and id(part.file) in self._names:
            return self._names[id(part.file)], part.start
        if isinstance(part, memoryview):
            address = _address(part)
            if index := bisect_right(self._buffers, address, key=lambda buffer: buffer[0]):
                first, size, name = self._buffers[index - 1]
                if address + len(part) <= first + size:
                    return name, address - first
        return None


def _address(buffer: memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


def _with_tensors(spans: list[Span], tensors: list[Span], is_complete: bool) -> list[Span]:
    """A file's fields, with its tensors in place of those that hold them. Shared bytes go to the first tensor."""
    if not tensors:
        return spans
    starts = [span.start for span in spans]
    placed: list[Span] = []
    for file, start, stop, name, tensor, kind, _, before in outermost(tensors):
        index = bisect_right(starts, start) - 1
        within = _holder_of(spans[index])
        if spans[index].stop < stop:
            within = paths.common(within, _holder_of(spans[bisect_left(starts, stop) - 1]))
        if placed and placed[-1].value is tensor:
            # A further run of a repeated field. The tensor goes on, if only that field's own tags lie between.
            owner = paths.parent(within) if within.endswith("]") else within
            if all(paths.holds(owner, span.path) for span in spans[bisect_left(starts, placed[-1].stop) : index]):
                previous = placed.pop()
                start, before, within = previous.start, previous.before, owner
        placed.append(Span(file, start, stop, name, tensor, kind, within, before))
    # The rest of a payload is known to be unused only if no tensor or field has been left out.
    step, kind = (paths.UNUSED, "filler") if is_complete else (paths.REST, "data")
    holders = {span.within for span in placed}
    return [
        span._replace(path=paths.below(span.path, step), value=None, kind=kind)
        if span.kind == "data" and span.path in holders
        else span
        for span in overlaid(spans, placed)
    ]


def _holder_of(span: Span) -> str:
    """The field in which a span's bytes lie. A gap is no field."""
    return paths.parent(span.path) if span.value is None and span.path.endswith(")") else span.path


class Mark(NamedTuple):
    """The bytes that are marked for an error."""

    span: Span
    """Its value is the error."""
    remark: str = ""
    """What is wrong with the marked bytes, if the error speaks of another place."""
    is_in_fold: bool = False
    """Whether it lies among fields that were passed over, so that naming them all could move it."""

    @property
    def brief(self) -> str:
        """What to say beside the mark."""
        return printable(self.remark or self.span.value.cause)

    def __str__(self) -> str:
        """The mark's place and what is wrong there. An error at another place follows, with its own offset."""
        span, error = self.span, self.span.value
        offset = None if error.offset == span.start else error.offset
        field = None if offset is None and error.field == span.path else error.field
        cause = str(FormatError(error.cause, None, offset, field))
        if self.remark:
            cause = f"{self.remark}; {'' if offset is None else 'reading stopped at '}{cause}"
        return str(FormatError(cause, span.file, span.start, span.path))


def _marked(file: str, spans: list[Span], error: FormatError, opened: Opened, broken: Span | None) -> Mark | None:
    """The mark in a file whose `spans` cover it. `broken` is where parsing failed, if it did."""
    size = spans[-1].stop if spans else 0
    if error.kind == "truncated":
        return _cut(file, spans, size, error, opened)
    if error.offset is None:
        return None
    start, path, remark = min(error.offset, size), error.field or "(fault)", ""
    if broken and broken.file == file and start < broken.start <= size:
        # The error is that of a whole optional structure, of which the first fields were sound.
        start, path, remark = broken.start, broken.path, "cannot be parsed"
    if start == size:
        return Mark(Span(file, size, size, path, error, "fault"), remark)
    hit = _at(spans, start)
    if hit.kind == "tensor":
        path = _path_of(hit.value, hit.within)
    elif not _is_gap(hit):
        path = hit.path
    return Mark(Span(file, start, hit.stop, path, error, "fault"), remark, hit.kind == "folded")


def _cut(file: str, spans: list[Span], size: int, error: FormatError, opened: Opened) -> Mark:
    """What is left of the tensor or field in which the file ends. That is nothing if no such field is known."""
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
        is_one_field = start < size and tensor.dtype != object  # each string is a field of its own
        path = _path_of(tensor, _holder_of(_at(spans, start)) if is_one_field else error.field or "")
        return Mark(Span(file, start, size, path, error, "fault"), left)
    last, start, path = spans[-1] if spans else None, size, error.field or "(end)"
    if last and _is_gap(last) and error.offset is not None and error.offset >= last.start:
        start = min(error.offset, size)
    elif last and last.kind == "data" and last.value is not None and _is_cut(last, error):
        start, path = last.start, last.path
    elif error.offset != size:
        path = "(end)"
    remark = f"the file ends {counted(size - start, 'byte')} further on" if start < size else "the file ends here"
    # What is left of a payload after its last named part may hold parts that were passed over.
    is_rest = last is not None and last.path == error.field and start != error.offset
    is_in_fold = any(span.kind == "folded" for span in (spans if is_rest else spans[-1:]))
    return Mark(Span(file, start, size, path, error, "fault"), "" if start == error.offset else remark, is_in_fold)


def _is_cut(last: Span, error: FormatError) -> bool:
    """Whether the payload at the end of a file is the field that an error speaks of, or an item of it."""
    return error.offset == last.start or error.field in (last.path, paths.parent(last.path))


def _at(spans: list[Span], offset: int) -> Span:
    return spans[bisect_right(spans, offset, key=lambda span: span.start) - 1]


def _is_gap(span: Span) -> bool:
    return span.kind != "tensor" and span.path.endswith((paths.NOT_READ, paths.MORE))


def _path_of(tensor: Tensor, within: str) -> str:
    return (within + fields.key_step(tensor.name)).removeprefix(".")
