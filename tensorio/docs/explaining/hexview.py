"""An explanation as lines of offset, hex, characters and field: for a terminal, and for a page's worked example."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from tensorio.docs.explaining import folding, paths
from tensorio.docs.explaining.spans import Span
from tensorio.docs.explaining.tiling import Tiling
from tensorio.docs.explaining.values import value_text
from tensorio.errors import printable
from tensorio.model import counted
from tensorio.schemas import fields

Line = list[tuple[str, str]]
"""Pieces of text, each after its style: a span's kind, `heading` or nothing."""

WIDTH = 16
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


def lines(tiling: Tiling, everything: bool = False) -> Iterator[Line]:
    faulty = tiling.fault.span.file if tiling.fault else None
    names = [name for index, name in enumerate(tiling.files) if everything or index < _MOST_FILES or name == faulty]
    for index, name in enumerate(names):
        data, spans = tiling.files[name], tiling.spans[name]
        if not everything:  # the entry gets the largest share
            spans = folding.shortened(spans, _MOST_SPANS // len(names) if index else _MOST_SPANS)
        shown = (span for span in spans if span.kind != "folded")
        tiling.prefetch(name, ((span.start, min(span.stop, span.start + _ROWS_OF_A_FIELD * WIDTH)) for span in shown))
        if index:
            yield []
        yield [("heading", f"{printable(name)}: {counted(len(data), 'byte')}")]
        for group, main in _grouped(spans):
            if tiling.fault and main.kind == "fault":
                main = main._replace(value=tiling.fault.brief)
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
