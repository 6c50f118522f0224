"""Where the bytes of tensors lie, and in which fields."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from tensorio.docs.explaining import paths
from tensorio.docs.explaining.spans import Span, outermost, overlaid
from tensorio.files.source import Source
from tensorio.schemas import fields
from tensorio.tensor import Tensor


def pieces(tensors: Sequence[Tensor], source: Source) -> Iterator[Span]:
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


def with_tensors(spans: list[Span], tensors: list[Span], is_complete: bool) -> list[Span]:
    """A file's fields, with its tensors in place of those that hold them. Shared bytes go to the first tensor."""
    if not tensors:
        return spans
    starts = [span.start for span in spans]
    placed: list[Span] = []
    for file, start, stop, name, tensor, kind, _, before in outermost(tensors):
        index = bisect_right(starts, start) - 1
        within = holder_of(spans[index])
        if spans[index].stop < stop:
            within = paths.common(within, holder_of(spans[bisect_left(starts, stop) - 1]))
        if placed and placed[-1].value is tensor:
            # A further run of a repeated field. The tensor goes on, if only that field's own tags lie between.
            owner = paths.parent(within) if within.endswith("]") else within
            if all(paths.holds(owner, span.path) for span in spans[bisect_left(starts, placed[-1].stop) : index]):
                previous = placed.pop()
                start, before, within = previous.start, previous.before, owner
        placed.append(Span(file, start, stop, name, tensor, kind, within, before))
    # The rest of a payload is known to be unused only if no tensor or field has been left out.
    holders = {span.within for span in placed if is_complete}
    return [
        span._replace(path=paths.below(span.path, paths.UNUSED), value=None, kind="filler")
        if span.kind == "data" and span.path in holders
        else span
        for span in overlaid(spans, placed)
    ]


def holder_of(span: Span) -> str:
    """The field in which a span's bytes lie. A gap is no field."""
    return paths.parent(span.path) if span.value is None and span.path.endswith(")") else span.path
