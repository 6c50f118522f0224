"""An explanation as a page. What comes from the files is JSON, which `viewer.js` only ever sets as text."""

from __future__ import annotations

import base64
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tensorio.docs import hexview, webpage
from tensorio.docs.folding import outline
from tensorio.docs.spans import Span, common, top, value_text
from tensorio.docs.tiling import Explanation
from tensorio.errors import printable
from tensorio.model import byte_size, counted

_MOST_SPANS = 12_000
_MOST_FILES = 64
_MOST_SEGMENTS = 250
_LONGEST_STEP = 200
_WHOLE_FILE = 4096
"""A file up to this size has all its bytes in the page."""
_SHOWN_BYTES = {"tensor": 64, "data": 64, "folded": 16}
_SHOWN_OTHERWISE = 256
_APART = ("tensor", "data", "fault")
"""The kinds of span that get a segment of the map to themselves."""

_BODY = """<header>
<h1></h1><p id="totals"></p><p id="error" role="alert" hidden></p>
<div id="map" aria-label="Where the bytes go"></div><ul id="legend"></ul>
</header>
<main><ul id="tree" role="tree" aria-label="Fields" tabindex="0"></ul><div id="hex"><div id="rows"></div></div></main>
<footer aria-live="polite"><b id="path"></b> <span id="value"></span><p id="place"></p><p id="meaning"></p></footer>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="model">{}</script>"""


def page(explanation: Explanation) -> str:
    every, meanings = explanation.by_file(), {"": 0}
    files = [
        {
            "name": printable(name),
            "size": len(explanation.files[name]),
            "segments": list(_segments(every[name])),
            "spans": list(_records(explanation, spans, meanings)),
            "runs": list(_runs(explanation.files[name], spans)),
        }
        for name, spans in outline(explanation, _MOST_SPANS, _MOST_FILES).items()
    ]
    sizes: Counter[str] = Counter()
    for span in explanation:
        sizes[span.kind] += span.size
    tensors = {span.path for span in explanation if span.kind == "tensor"}
    totals = [explanation.format, counted(len(tensors), "tensor"), byte_size(sizes.total())]
    if len(every) > 1:
        totals.append(counted(len(every), "file") + f", of which {len(files)} are shown" * (len(files) < len(every)))
    model = {
        "totals": " \N{MIDDLE DOT} ".join(totals),
        "error": explanation.error and str(explanation.error),
        "legend": [(kind, byte_size(size), size / sizes.total()) for kind, size in sizes.most_common() if size],
        "meanings": list(meanings),
        "files": files,
    }
    data = json.dumps(model, separators=(",", ":")).replace("<", "\\u003c")
    title = printable(next(iter(every)))
    return webpage.document(title, _BODY.format(data), "viewer.css", webpage.resource("viewer.js"))


def _records(explanation: Explanation, spans: list[Span], meanings: dict[str, int]) -> Iterator[list[Any]]:
    """Each span's size, kind, value, how many steps it shares with the one before, and its others with meanings."""
    before: list[str] = []
    for span in spans:
        steps = span.steps
        shared = len(common(before, steps))
        own = [
            (printable(step[:_LONGEST_STEP]), meanings.setdefault(explanation.meaning(span, depth), len(meanings)))
            for depth, step in enumerate(steps[shared:], shared + 1)
        ]
        yield [span.size, span.kind, value_text(span), shared, own]
        before = steps


def _segments(spans: list[Span]) -> Iterator[tuple[int, int, str, str]]:
    """The map of a file as start, size, kind and label. Spans too small to see are joined."""
    least = (spans[-1].stop if spans else 0) / _MOST_SEGMENTS
    run: list[Span] = []
    for span, following in zip(spans, [*spans[1:], None], strict=False):
        run.append(span)
        if following is None or _is_edge(span, following, span.stop - run[0].start >= least, least):
            largest = max(run, key=lambda span: span.size)
            label = largest.path if largest.kind == "tensor" else top(largest)
            is_mixed = len(run) > 1 and largest.kind != "tensor"
            yield run[0].start, span.stop - run[0].start, "value" if is_mixed else largest.kind, printable(label[:80])
            run = []


def _is_edge(span: Span, following: Span, is_visible: bool, least: float) -> bool:
    """Whether a segment of the map ends between two spans."""
    if span.kind not in _APART and following.kind not in _APART:
        return is_visible and top(span) != top(following)
    sizes = [other.size for other in (span, following) if other.kind in _APART]
    return is_visible or max(sizes) >= least or "fault" in (span.kind, following.kind)


def _runs(data: memoryview, spans: list[Span]) -> Iterator[tuple[int, str]]:
    """The stretches of whole hex rows that the page holds: the start of every span, and the end of the file."""
    wanted = [(span.start, min(span.size, _SHOWN_BYTES.get(span.kind, _SHOWN_OTHERWISE))) for span in spans]
    wanted = [(0, len(data))] if len(data) <= _WHOLE_FILE else [*wanted, (len(data) - 1, 1)]
    ranges: list[list[int]] = []
    for start, size in wanted:
        first, last = start - start % hexview.WIDTH, start + size + -(start + size) % hexview.WIDTH
        if ranges and first <= ranges[-1][1] + hexview.WIDTH:
            ranges[-1][1] = max(last, ranges[-1][1])
        else:
            ranges.append([first, last])
    return ((first, base64.b64encode(data[first:last]).decode()) for first, last in ranges)
