"""An explanation as lines of offset, hex, characters and field: for a terminal, and for a page's worked example."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby

from tensorio.docs.explaining import paths
from tensorio.docs.explaining.spans import Span
from tensorio.docs.explaining.tiling import Tiling
from tensorio.docs.explaining.values import value_text
from tensorio.errors import printable
from tensorio.model import counted
from tensorio.schemas import fields

Line = list[tuple[str, str]]
"""Pieces of text, each after its style: a span's kind, `heading` or nothing."""

WIDTH = 16
LABEL_COLUMN = 4 * WIDTH + 9
"""Where the labels start, in a file of under 64 KiB."""
_MOST_SPANS = 800
_MOST_FILES = 12
_ROWS_OF_A_FIELD = 4
_SHORT_LIST = 8
_LONGEST_PATH = 200
_CHARACTERS = bytes(code if 32 <= code < 127 else ord(".") for code in range(256))
_ANSI = {
    "tensor": "35",
    "data": "34",
    "text": "32",
    "size": "33",
    "value": "36",
    "filler": "2",
    "folded": "2",
    "fault": "1;31",
    "heading": "1",
}
_LARGEST_STRUCT = 24
"""Named siblings are taken for the fields of a structure, and never folded, up to this many."""
_MOST_VALUES = 8
"""Of a list of plain values, such as a vocabulary."""
_LEAST_KEPT = 2
_NEVER = 1 << 62


def lines(tiling: Tiling, everything: bool = False) -> Iterator[Line]:
    faulty = tiling.mark.span.file if tiling.mark else None
    names = [name for index, name in enumerate(tiling.files) if everything or index < _MOST_FILES or name == faulty]
    for index, name in enumerate(names):
        data, spans = tiling.files[name], tiling.spans[name]
        if not everything:  # the entry gets the largest share
            spans = _shortened(spans, _MOST_SPANS // len(names) if index else _MOST_SPANS)
        shown = (span for span in spans if span.kind != "folded")
        tiling.prefetch(name, ((span.start, min(span.stop, span.start + _ROWS_OF_A_FIELD * WIDTH)) for span in shown))
        if index:
            yield []
        yield [("heading", f"{printable(name)}: {counted(len(data), 'byte')}")]
        for group, main in _grouped(spans):
            if tiling.mark and main.kind == "fault":
                main = main._replace(value=tiling.mark.brief)
            yield from field_lines(data, group, main)
    if hidden := len(tiling.files) - len(names):
        yield from ([], [("folded", f"{counted(hidden, 'more file')} not shown")])
    if tiling.complaint:
        yield from ([], [("fault", f"error: {tiling.complaint}")])


def _grouped(spans: Sequence[Span]) -> Iterator[tuple[list[Span], Span]]:
    """The spans of each line, and the one that labels it. A short list of numbers is one line."""
    for owner, run in groupby(_with_leads(spans), lambda pair: _list_of(pair[1])):
        pairs = list(run)
        items = [main for _, main in pairs if main.path.endswith("]")]
        is_whole = all(item.path == f"{owner}[{n}]" for n, item in enumerate(items))
        if is_whole and len(pairs) > 1 and 0 < len(items) <= _SHORT_LIST:
            yield (
                [span for group, _ in pairs for span in group],
                pairs[-1][1]._replace(path=owner, value=[item.value for item in items]),
            )
        else:
            yield from pairs


def _list_of(span: Span) -> str:
    """The list of which a number is the count or an item."""
    found = re.fullmatch(r"(.+)(\.count|\[\d+\])", span.path) if isinstance(span.value, int | float) else None
    return found[1] if found else ""


def _with_leads(spans: Sequence[Span]) -> Iterator[tuple[list[Span], Span]]:
    """Each field after what merely leads up to it: punctuation or spacing, its key, tag or length."""
    groups: list[tuple[list[Span], Span]] = []
    for span in reversed(spans):
        if groups and _leads_to(span, groups[-1][1]):
            groups[-1][0].insert(0, span)
        else:
            groups.append(([span], span))
    yield from reversed(groups)


def _leads_to(lead: Span, span: Span) -> bool:
    if {lead.kind, span.kind} & {"tensor", "data", "fault", "folded"} or span.kind == "filler":
        return False
    if lead.kind == "filler":
        return lead.size <= 2 * WIDTH and (lead.path.endswith(paths.SYNTAX) or isinstance(lead.value, bytes))
    owner = paths.parent(lead.path)
    firsts = {".(key)": "[0]", ".tag": ".length"}
    return span.path in (owner, owner + firsts.get(lead.path[len(owner) :], ""))


def field_lines(data: fields.Data, group: Sequence[Span], main: Span) -> Iterator[Line]:
    """The lines of spans that follow each other, labelled by `main`."""
    start, stop, digits = group[0].start, group[-1].stop, max(4, len(f"{len(data):x}"))
    rows = 1 if main.kind in ("tensor", "data", "filler", "fault") and main.size > 2 * WIDTH else _ROWS_OF_A_FIELD
    end = start if main.kind == "folded" else min(stop, start + rows * WIDTH)
    for first in range(start, max(end, start + 1), WIDTH):
        last = min(first + WIDTH, end)
        cuts = [(span.kind, bytes(data[max(span.start, first) : min(span.stop, last)])) for span in group]
        line = [("filler", f"{first:0{digits}x}  ")]
        line += [(kind, raw.hex(" ") + " ") for kind, raw in cuts if raw]
        line.append(("", "   " * (first + WIDTH - last) + " "))
        line += [(kind, raw.translate(_CHARACTERS).decode()) for kind, raw in cuts if raw]
        yield [*line, ("", " " * (first + WIDTH - last + 2)), *_label(main)] if first == start else line
    if end < stop and main.kind != "folded":
        yield [("filler", f"{'':{digits}}  ... {counted(stop - end, 'more byte')}")]


def _label(span: Span) -> Line:
    path = printable(span.path[:_LONGEST_PATH]) + ("..." if len(span.path) > _LONGEST_PATH else "")
    if span.kind == "fault":
        return [(span.kind, f"{path} <-- FAULT: {value_text(span)}")]
    if span.kind in ("filler", "folded"):
        return [(span.kind, f"{path}: {value_text(span)}")]
    return [("", f"tensor {path} = " if span.kind == "tensor" else f"{path} = "), (span.kind, value_text(span))]


def as_text(lines: Iterable[Line], colour: bool = False) -> str:
    def styled(style: str, text: str) -> str:
        return f"\x1b[{_ANSI[style]}m{text}\x1b[0m" if colour and style else text

    return "".join("".join(styled(*piece) for piece in line).rstrip() + "\n" for line in lines)


def _shortened(spans: list[Span], most: int) -> list[Span]:
    """About `most` spans: as many of the first items of every list as fit, the fault, and a span for each rest."""
    if len(spans) <= most:
        return spans
    ranks = _ranks(spans)
    counts = sorted(Counter(ranks).items())
    totals = accumulate(count for _, count in counts)
    too_many = (rank for (rank, _), total in zip(counts, totals, strict=True) if total > most)
    keep = max(next(too_many, _NEVER), _LEAST_KEPT)
    kept: list[Span] = []
    for is_kept, run in groupby(zip(ranks, spans, strict=True), lambda pair: pair[0] < keep):
        group = [span for _, span in run]
        kept += group if is_kept else [_folded(group)]
    return kept


def _ranks(spans: list[Span]) -> list[int]:
    """For each span, how many items of every list must be kept before it is."""
    known = {"": 0}
    siblings: Counter[str] = Counter()

    def rank_of(path: str) -> int:
        if path not in known:
            parent = paths.parent(path)
            own = paths.index_of(path[len(parent) :])
            if own is None:
                siblings[parent] += 1
                own = siblings[parent] if siblings[parent] > _LARGEST_STRUCT else 0
            known[path] = max(own, rank_of(parent))
        return known[path]

    ranks: list[int] = []
    tensors = 0
    for span in spans:
        if span.kind == "tensor":
            ranks.append(tensors)
            tensors += 1
        elif span.kind == "filler" and ranks:  # it goes with what it follows
            ranks.append(ranks[-1])
        elif span.kind == "fault":
            ranks.append(0)
        elif span.kind == "folded" or (paths.index_of(span.path[span.path.rfind("[") :]) or 0) >= _MOST_VALUES:
            ranks.append(_NEVER)
        else:
            ranks.append(rank_of(span.path))
    return ranks


def _folded(spans: list[Span]) -> Span:
    """One span for many. Its value is the number of tensors that start in them."""
    first, last = spans[0], next((span for span in reversed(spans) if span.kind != "filler"), spans[-1])
    owner = paths.common(first.field, last.field).removesuffix(paths.MORE).removesuffix(".")
    tensors = sum(span.kind == "tensor" and not span.before for span in spans)
    return Span(first.file, first.start, spans[-1].stop, paths.below(owner, paths.MORE), tensors, "folded")
