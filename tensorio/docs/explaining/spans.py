"""`Span`, and how spans that overlap become spans that do not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tensorio.docs.explaining import paths


class Span(NamedTuple):
    """The bytes `start:stop` of one file, which have one meaning."""

    file: str
    start: int
    stop: int
    path: str
    """A field such as `layers[2].name`, or a tensor's name. A last step in parentheses is not the schema's."""
    value: Any
    """What was parsed; for a tensor its `Tensor`, and for a fault the `FormatError`."""
    kind: str
    """tensor, data, text, size, value, filler or fault. In a shortened view, also folded."""
    within: str = ""
    """For a tensor, the field that holds it."""
    before: int = 0
    """For a piece of a tensor, how many of its bytes lie before this piece."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def field(self) -> str:
        """The path of the field that the span is, or that holds its tensor."""
        return self.within if self.kind == "tensor" else self.path

    @property
    def steps(self) -> list[str]:
        """The path in parts, such as `layers`, `[2]`, `.name`. A tensor's name is one step below `within`."""
        return [*paths.split(self.within), self.path] if self.kind == "tensor" else paths.split(self.path)

    def cut(self, start: int, stop: int) -> Span:
        """The piece of the span from `start` to `stop`."""
        file, first, last, path, value, kind, within, before = self
        if start == first and stop == last:
            return self
        return Span(file, start, stop, path, value, kind, within, before + start - first if kind == "tensor" else 0)


def innermost(spans: list[Span]) -> Iterator[Span]:
    """For each byte, the span that starts last of those that hold it. Of two with one range, the later one wins."""
    spans.sort(key=lambda span: (span.start, -span.stop))
    around: list[Span] = []
    position = 0
    for span in spans:
        while around and position < span.start:
            outer = around[-1]
            if outer.stop <= span.start:
                around.pop()
            if position < (stop := min(outer.stop, span.start)):
                yield outer.cut(position, stop)
                position = stop
        position = span.start
        around.append(span)
    for outer in reversed(around):
        if position < outer.stop:
            yield outer.cut(position, outer.stop)
            position = outer.stop


def outermost(spans: list[Span]) -> Iterator[Span]:
    """For each byte, the span that starts first of those that hold it. Of two with one range, the earlier one wins."""
    spans.sort(key=lambda span: (span.start, -span.stop))
    position = 0
    for span in spans:
        if span.stop > position:
            yield span.cut(max(span.start, position), span.stop)
            position = span.stop


def overlaid(spans: Iterable[Span], cover: list[Span]) -> Iterator[Span]:
    """`spans`, which leave no gap, with `cover` in place of the bytes that it has. Both are in order."""
    index = position = 0
    for span in spans:
        while index < len(cover) and (top := cover[index]).start < span.stop:
            if position < top.start:
                yield span.cut(position, top.start)
            yield top
            index, position = index + 1, top.stop
        if position < span.stop:
            yield span.cut(position, span.stop)
            position = span.stop
    yield from cover[index:]  # an empty span at the very end
