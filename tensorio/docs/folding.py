"""Cutting the long lists of an explanation short, so that a view of it stays small."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import groupby, islice

from tensorio.docs.spans import STEP, Span, below
from tensorio.docs.tiling import Explanation
from tensorio.host.collector import Paused

_KEPT = (3000, 1000, 300, 100, 30, 10, 5, 2)
"""How many items of each list to try keeping."""
_LARGEST_STRUCT = 24
"""Named siblings are taken for the fields of a struct, and never folded, up to this many."""


def outline(explanation: Explanation, most_spans: int, most_files: int) -> dict[str, list[Span]]:
    """The spans to show of the first files and of any with a fault. The entry gets the largest share."""
    files = [
        (name, spans)
        for index, (name, spans) in enumerate(explanation.by_file().items())
        if index < most_files or any(span.kind == "fault" for span in spans)
    ]
    share = most_spans // len(files)
    with Paused():
        return {name: _shortened(spans, share if n else most_spans) for n, (name, spans) in enumerate(files)}


def _shortened(spans: list[Span], most: int) -> list[Span]:
    if len(spans) <= most:
        return spans
    paths = [f"{span.within}[{span.path!r}]" if span.kind == "tensor" else span.path for span in spans]
    root = _Branch("", "", spans, paths)
    for keep in _KEPT[:-1]:
        if len(kept := list(islice(root.folded(keep), most + 1))) <= most:
            return kept
    return list(root.folded(_KEPT[-1]))


class _Branch:
    """Neighbouring spans whose paths start with `path`. They are split further only if they are shown."""

    def __init__(self, parent: str, step: str, spans: list[Span], paths: list[str]) -> None:
        self.path = parent + step
        self.step = step
        self.spans = spans
        self.paths = paths

    @cached_property
    def children(self) -> list[_Branch]:
        children, start, depth = [], 0, len(self.path)
        for step, run in groupby([found[0] if (found := STEP.match(path, depth)) else "" for path in self.paths]):
            stop = start + len(list(run))
            children.append(_Branch(self.path, step, self.spans[start:stop], self.paths[start:stop]))
            start = stop
        return children

    @cached_property
    def items(self) -> list[int]:
        """Which children are items or fields, and not what separates them."""
        return [n for n, child in enumerate(self.children) if child.step and not child.is_filler]

    @cached_property
    def faults(self) -> list[int]:
        return [n for n, child in enumerate(self.children) for span in child.spans if span.kind == "fault"]

    @property
    def is_filler(self) -> bool:
        return len(self.spans) == 1 and self.spans[0].kind == "filler"

    def folded(self, keep: int) -> Iterator[Span]:
        """The spans, with one in place of the items of each list after the first `keep`. A fault is always kept."""
        if len(self.spans) <= _LARGEST_STRUCT:
            yield from self.spans
            return
        children, items = self.children, self.items
        is_list = all(children[n].step[1:-1].isdigit() for n in items[1:_LARGEST_STRUCT])
        keep_here = keep + (is_list and bool(items) and children[items[0]].step != "[0]")  # after the list's count
        is_long = len(items) > max(keep_here + 1, 0 if is_list else _LARGEST_STRUCT)
        position = items[keep_here] if is_long else len(children)
        for child in children[:position]:
            yield from child.folded(keep) if child.step else child.spans
        for index in [*(n for n in self.faults if n >= position), len(children)]:
            if position < index:
                first, last = children[position].spans[0], children[index - 1].spans[-1]
                text = f"{sum(position <= n < index for n in items):,} not shown"
                yield Span(first.file, first.start, last.stop, below(self.path, "(more)"), text, "folded")
            for child in children[index : (position := index + 1)]:
                yield from child.folded(keep) if child.step else child.spans
