"""An explanation as a page. What comes from the files is JSON, which the scripts only ever set as text."""

from __future__ import annotations

import base64
import json
from collections import Counter
from collections.abc import Iterator, Sequence

from tensorio.docs import webpage
from tensorio.docs.explaining import hexview, paths, values
from tensorio.docs.explaining.naming import Meanings
from tensorio.docs.explaining.spans import Span
from tensorio.docs.explaining.tiling import Tiling
from tensorio.errors import printable
from tensorio.host.collector import Paused
from tensorio.model import byte_size, counted
from tensorio.tensor import Tensor

_SCRIPTS = ("model", "scroller", "tree", "hex", "map", "viewer")
_WHOLE_FILES = 1 << 16
"""A model of up to this size has all its bytes in the page."""
_SHOWN_BYTES = {"tensor": 64, "data": 64, "fault": 64}
_SHOWN_OTHERWISE = 256
_MOST_READ = 5000
"""Unless everything is asked for, only so many tensors have their first bytes and values in the page."""
_MOST_SEARCHED = 20_000
"""Likewise, the characters of one value."""

_BODY = """<header>
<h1></h1><p id="totals"></p><p id="error" role="alert" hidden></p>
<div id="map" aria-label="Where the bytes go"></div>
<div id="tools"><ul id="legend"></ul>
<input id="search" type="search" placeholder="Search" aria-label="Search names and values">
<input id="goto" placeholder="Go to offset" aria-label="Go to offset" autocomplete="off">
<label id="in" hidden>in <select id="file"></select></label>
<label id="order"><input id="largest" type="checkbox"> Largest tensors first</label></div>
<p id="notice" role="status"></p>
</header>
<main><div id="tree" role="tree" aria-label="Fields" tabindex="0"><ul role="none"></ul></div>
<footer aria-live="polite"><b id="path"></b> <span id="value"></span><p id="place"></p><p id="meaning"></p></footer>
<div id="hex" aria-label="Bytes" tabindex="0"><div id="rows"></div></div></main>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="model">{}</script>"""


class _Texts(dict[str, int]):
    """The page holds each text once, and refers to it by number."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def page(tiling: Tiling, named: str, everything: bool) -> str:
    with Paused():
        data = json.dumps(_model(tiling, named, everything), separators=(",", ":")).replace("<", "\\u003c")
    script = "".join(webpage.resource(f"explaining/page/{name}.js") for name in _SCRIPTS)
    title = printable(next(iter(tiling.files)))
    return webpage.document(title, _BODY.format(data), "explaining/page/viewer.css", f'"use strict";\n{script}')


def _model(tiling: Tiling, named: str, everything: bool) -> dict[str, object]:
    """What `model.js` reads."""
    tensors, texts = tiling.opened.tensors, _Texts({"": 0})
    numbers = {tensor.name: number for number, tensor in enumerate(tensors)}
    read = {tensor.name for tensor in tensors[: None if everything else _MOST_READ]}
    sizes: Counter[str] = Counter()
    for spans in tiling.spans.values():
        for span in spans:
            sizes[_kind(span)] += span.stop - span.start
    total, files = sizes.total(), []
    for name, spans in tiling.spans.items():
        data, tree = tiling.files[name], _Tree(tiling.meanings[name], texts, spans)
        ranges = [(0, len(data))] if total <= _WHOLE_FILES else _shown_ranges(spans, read)
        tiling.prefetch(name, ranges)
        files.append(
            {
                "name": printable(name),
                "size": len(data),
                "spans": list(_span_rows(spans, tree, texts, numbers, everything)),
                "fields": tree.rows,
                "runs": [(start, base64.b64encode(bytes(data[start:stop])).decode()) for start, stop in ranges],
            }
        )
    count = counted(len(tensors), "tensor") + (" found" if tiling.opened.error else "")  # a fault may hide others
    totals = [tiling.opened.format, count, byte_size(total)]
    if len(files) > 1:
        totals.append(counted(len(files), "file"))
    return {
        "totals": " \N{MIDDLE DOT} ".join(totals),
        "named": list(tiling.files).index(named),
        "error": tiling.complaint,
        "brief": tiling.mark.brief if tiling.mark else "",
        "isCut": tiling.opened.error is not None and tiling.opened.error.kind == "truncated",
        "legend": [(kind, byte_size(size), size / total) for kind, size in sizes.most_common() if size],
        "files": files,
        "tensors": list(_tensor_rows(tensors, list(tiling.files), texts, read)),
        "texts": list(texts),
    }


class _Tree:
    """A file's fields as rows of parent, step and meaning. A field's number is its row's, from 1; the file's is 0."""

    def __init__(self, meanings: Meanings, texts: _Texts, spans: list[Span]) -> None:
        self.rows: list[tuple[int, int, int]] = []
        self._numbers = {"": 0}
        self._meanings = meanings
        self._texts = texts
        self._values = {span.field for span in spans}

    def number(self, path: str) -> int:
        if path not in self._numbers:
            parent, texts = paths.parent(path), self._texts
            meaning = self._meanings.of(path, path in self._values)
            self.rows.append((self.number(parent), texts[printable(path[len(parent) :])], texts[meaning]))
            self._numbers[path] = len(self.rows)
        return self._numbers[path]


def _kind(span: Span) -> str:
    """The page has a colour and a line of its legend for bytes that a fault kept from being read."""
    return "unread" if span.kind == "filler" and span.path.endswith(paths.NOT_READ) else span.kind


def _span_rows(
    spans: list[Span], tree: _Tree, texts: _Texts, tensors: dict[str, int], everything: bool
) -> Iterator[tuple[int, ...]]:
    """Size, kind, field and value. For a tensor the value is its number, and `before` follows.

    Where the value does not show all the field's text, that text follows, and whether it too is cut short.
    """
    for span in spans:
        size, kind = span.stop - span.start, texts[_kind(span)]
        if span.kind == "tensor":
            yield size, kind, tree.number(span.within), tensors[span.path], span.before
        elif span.kind == "filler" and span.path.endswith(paths.SYNTAX):  # it gets no row of its own
            yield size, kind, tree.number(paths.parent(span.path))
        elif span.kind in ("folded", "fault") or values.is_opaque(span):  # the page adds up the field's pieces
            yield size, kind, tree.number(span.path), 0
        else:
            shown, whole = values.value_text(span), values.whole_text(span.value)
            kept = whole if everything else whole[:_MOST_SEARCHED]
            more = () if whole in shown else (texts[kept], int(kept != whole))
            yield size, kind, tree.number(span.path), texts[shown], *more


def _tensor_rows(
    tensors: Sequence[Tensor], files: list[str], texts: _Texts, read: set[str]
) -> Iterator[tuple[str, int, str, int | None, int | None, int]]:
    """Name, dtype and shape, first values, file, offset and size."""
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(files)}
    forms: dict[object, int] = {}
    for tensor in tensors:
        if (form := (tensor.codec, tensor.shape)) not in forms:
            forms[form] = texts[values.form_text(tensor)]
        first = values.first_values(tensor) if tensor.name in read else ""
        yield printable(tensor.name), forms[form], first, numbers.get(tensor.file), tensor.offset, tensor.nbytes


def _shown_ranges(spans: list[Span], read: set[str]) -> list[tuple[int, int]]:
    """The stretches of whole hex rows that the page holds: the start of each span, and the end of the file."""
    size, row = spans[-1].stop if spans else 0, hexview.WIDTH
    wanted = [
        (span.start, min(span.stop, span.start + _SHOWN_BYTES.get(span.kind, _SHOWN_OTHERWISE)))
        for span in spans
        if span.kind != "folded" and (span.kind != "tensor" or span.path in read)
    ]
    ranges: list[tuple[int, int]] = []
    for start, stop in [*wanted, (max(size - row, 0), size)]:
        start, stop = start - start % row, min(stop + -stop % row, size)
        if ranges and start <= ranges[-1][1] + row:
            first, last = ranges.pop()
            start, stop = min(first, start), max(last, stop)
        ranges.append((start, stop))
    return ranges
