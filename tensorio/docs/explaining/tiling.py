"""`Tiling`: a model's fields, its tensors and its fault, put together so that every byte has one span."""

from __future__ import annotations

from collections.abc import Iterable

from tensorio.docs.explaining import faults, places
from tensorio.docs.explaining.naming import Fields, Focus
from tensorio.docs.explaining.opened import Opened
from tensorio.docs.explaining.spans import Span, overlaid
from tensorio.host.collector import Paused

_BLOCK = 512
"""Enough bytes to decode a tensor's first values, even if they are stored in blocks."""


class Tiling:
    """What the `focus` leaves of each long list is a span of the kind `folded`. No tensor is left out."""

    def __init__(self, opened: Opened, focus: Focus) -> None:
        self.opened = opened
        self.files = opened.files
        self.fault: faults.Fault | None = None
        with Paused():
            tensors: dict[str, list[Span]] = {name: [] for name in self.files}
            for piece in places.pieces(opened.tensors, opened.source):
                tensors[piece.file].append(piece)
            # In an archive a header lies before each tensor, and the tracer would ask for them one after another.
            for name in {name for reading in opened.readings if reading.within for name in reading.names}:
                starts = (piece.start for piece in tensors[name][: focus.most])
                self.prefetch(name, ((max(start - _BLOCK, 0), start + 2 * _BLOCK) for start in starts))
            named = Fields(opened, focus)
            self.spans: dict[str, list[Span]] = {}
            for name in self.files:
                is_complete = opened.error is None and name not in named.shortened
                self.spans[name] = places.with_tensors(named.of(name), tensors[name], is_complete)
        self.meanings = named.meanings
        self.is_whole = not named.shortened
        if opened.error and (file := opened.faulty_file):
            self.fault = faults.marked(file, self.spans[file], opened.error, opened, named.broken)
            if self.fault:
                self.spans[file] = list(overlaid(self.spans[file], [self.fault.span]))

    @property
    def complaint(self) -> str:
        """The error, at the place of its mark."""
        return str(self.fault or self.opened.error or "")

    def prefetch(self, file: str, ranges: Iterable[tuple[int, int]]) -> None:
        """Say which bytes a view is about to show, so that a distant file is not asked for them one by one."""
        self.opened.source.files[file].prefetch((start, max(stop, start + _BLOCK)) for start, stop in ranges)
