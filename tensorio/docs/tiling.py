"""`explain`: repeat an adapter's parsing under the tracer, and give every byte of every file one span."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from tensorio.adapter import registry
from tensorio.adapter.format import parse
from tensorio.adapter.reader import Reader, Reading
from tensorio.compiler.trace import Node, trace
from tensorio.docs.spans import Span, below, common, disjoint, overlaid, split, uncovered
from tensorio.errors import Error, FormatError
from tensorio.files.local import Access
from tensorio.files.source import PathLike, Source, SourceLike
from tensorio.host.collector import Paused
from tensorio.ops import opening
from tensorio.ops.diagnosis import Diagnosis
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_KINDS = {"payload": "data", "text": "text"} | dict.fromkeys(["count", "length", "offset", "dimension"], "size")


class Explanation(list[Span]):
    """Spans that cover each of `files` exactly once, file by file and in order."""

    def __init__(self, format: str, files: dict[str, memoryview], error: FormatError | None) -> None:
        self.format = format
        self.files = files
        """The bytes of each file by relative name, the entry first."""
        self.error = error
        """Why the model does not open, if it does not. The span at that place has the kind `fault`."""
        self._nodes: dict[str, dict[str, Node]] = {name: {} for name in files}

    def by_file(self) -> dict[str, list[Span]]:
        spans = {name: list(group) for name, group in groupby(self, lambda span: span.file)}
        return {name: spans.get(name, []) for name in self.files}

    def at(self, offset: int, file: str | None = None) -> Span:
        """The span that holds a byte of the entry, or of another of the model's files."""
        name = next(iter(self.files)) if file is None else file
        if name not in self.files:
            raise Error(f"the model has no file {name!r}; its files are {', '.join(list(self.files)[:8])}")
        if not 0 <= offset < len(self.files[name]):
            raise Error(f"{name!r} has {len(self.files[name]):,} bytes, so none at offset {offset:,}")
        return next(span for span in self if span.start <= offset < span.stop and span.file == name)

    def meaning(self, span: Span, depth: int | None = None) -> str:
        """What the schema says of the span's field, or of the nearest field around it, in Markdown.

        With `depth`, the field is that of the path's first so many steps.
        """
        steps, nodes = split(span.within if span.kind == "tensor" else span.path)[:depth], self._nodes[span.file]
        for known in range(len(steps), -1, -1):
            if node := nodes.get("".join(steps[:known])):
                inner = _inner_meaning(node.inner[0], steps[known:]) if node.inner else ""
                if docs := inner or next((field.docs for field in node.constructs if field.docs), ""):
                    return docs
        return ""

    def text(self, colour: bool = False, everything: bool = False) -> str:
        """A hex view with one field to a line. Long lists are cut short unless `everything` is asked for."""
        from tensorio.docs import hexview

        return hexview.as_text(hexview.lines(self, everything), colour)

    def html(self) -> str:
        """A self-contained page with a map of the bytes, a field tree and a hex view."""
        from tensorio.docs import viewer

        return viewer.page(self)


def explain(
    source: SourceLike,
    *,
    format: str | None = None,
    schema: fields.Schema | None = None,
    strict: bool = True,
    root: PathLike | None = None,
    **options: Any,
) -> Explanation:
    """Name every byte of a model. A damaged model is explained as far as it goes, and `error` says what is wrong.

    The arguments are those of `tensorio.open`. With a `schema`, the source is one file of that layout instead.
    """
    files = opening.source_of(source, root, Access(in_memory=True))
    error = None
    tensors: list[Tensor] = []
    if schema is not None:
        format = "file"
        try:
            (reader := Reader(files, strict)).parse(schema, **options)
        except FormatError as fault:
            error = fault
        readings = reader.readings
    else:
        format = format or _recognised(files)
        tensors, readings, error = _opened(format, options, files, strict)
    explanation = Explanation(format, {name: fields.joined(file.data) for name, file in files.files.items()}, error)
    with Paused():
        _tile(explanation, files, readings, tensors)
    return explanation


def _recognised(source: Source) -> str:
    try:
        return opening.recognise(source).name
    except FormatError as symptom:
        raise Diagnosis(source, opening.opener_for(None, {})).of_failure(symptom) from None


def _opened(
    format: str, options: dict[str, Any], source: Source, strict: bool
) -> tuple[list[Tensor], list[Reading], FormatError | None]:
    """The tensors, how the files were parsed, and the fault. A damaged model's header may still place its tensors."""
    model, error = None, None
    opener, reader = opening.opener_for(format, options), Reader(source, strict)
    with suppress(FormatError):
        parse(registry.get(format), reader, options=options)
    readings = reader.readings
    try:
        opening.opened(source, opener, strict)  # for its diagnosis, which may parse more
    except FormatError as fault:
        error = fault
    for header_only in (False, True):
        if model is None:
            with suppress(FormatError):
                model = opener(source, False, header_only)
    if model is None:
        return [], readings, error
    for name in model.files:
        with suppress(FormatError):
            source.read(name)
    source.files = {name: source.files[name] for name in model.files if name in source.files} | source.files
    return list(model.tensors.values()), readings, error


def _tile(explanation: Explanation, source: Source, readings: list[Reading], tensors: list[Tensor]) -> None:
    files, error = explanation.files, explanation.error
    named: dict[str, list[Span]] = {name: [] for name in files}
    groups: dict[str | None, _Group] = {}
    for schema, names, params, _, _ in readings:
        group, data = _Group(files, names), source.joined(names)
        root = trace(schema, data, **params)
        nodes = {node.path: node for node in reversed(list(root.walk()))}
        for name, leaves in groupby(group.cut(_leaves(root, data)), lambda span: span.file):
            named[name] = overlaid(named[name], list(leaves))
        for name in names:
            groups[name] = group
            explanation._nodes[name] = explanation._nodes[name] | nodes if explanation._nodes[name] else nodes
    payloads: dict[str, list[Span]] = {name: [] for name in files}
    for tensor in tensors:
        if tensor.file in files:
            group = groups.get(tensor.file) or _Group(files, [tensor.file])
            places = _places(tensor, files[tensor.file], group)
            for span in group.cut(Span("", start, stop, tensor.name, tensor, "tensor") for start, stop in places):
                payloads[span.file].append(span)
    for name, data in files.items():
        spans = _with_tensors(named[name], disjoint(payloads[name]))
        rest = Span(name, 0, len(data), "(not read)" if error else "(unused)", None, "filler")
        spans = overlaid([rest], spans)
        if error and error.offset is not None and error.file == source.label(name):
            spans = _with_fault(spans, rest._replace(start=min(error.offset, len(data))), error)
        explanation += spans


class _Group:
    """Files that are parsed end to end."""

    def __init__(self, files: dict[str, memoryview], names: Sequence[str]) -> None:
        self.names = names
        self.ends = [0, *accumulate(len(files[name]) for name in names)]
        self.start_of = dict(zip(names, self.ends, strict=False))

    def cut(self, spans: Iterable[Span]) -> Iterator[Span]:
        """Spans of the whole as spans of its files."""
        for _, start, stop, *rest in spans:
            while start < min(stop, self.ends[-1]):
                index = bisect_right(self.ends, start) - 1
                first, end = self.ends[index], min(stop, self.ends[index + 1])
                yield Span(self.names[index], start - first, end - first, *rest)
                start = end


def _places(tensor: Tensor, data: memoryview, group: _Group) -> list[tuple[int, int]]:
    """Where in its group a tensor's bytes are, if they are all there. Other fields may lie between runs of them."""
    if tensor.file is None or tensor.offset is None:
        return []
    if isinstance(tensor.payload, fields.Rope) and len(group.names) == 1:
        base = _address(data)
        runs = [(first := _address(part) - base, first + len(part)) for part in tensor.payload]
        if all(first >= 0 and last <= len(data) for first, last in runs):
            return runs
    start = group.start_of[tensor.file] + tensor.offset
    return [(start, start + tensor.nbytes)] if start + tensor.nbytes <= group.ends[-1] else []


def _address(buffer: bytes | memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


def _leaves(root: Node, data: Any) -> list[Span]:
    """The fields of one reading, and the punctuation between the parts of a field that has a grammar of its own."""
    parsed = [Span("", s.start, s.stop, s.path or "(unnamed)", s.value, _kind(s)) for s in root.spans(data)]
    leaves = disjoint(reversed(parsed))  # of two fields at one place, the first was only a look ahead
    end = leaves[-1].stop if leaves else 0
    inner = [(node.inner[1], end if node.error else node.stop, node.path) for node in root.walk() if node.inner]
    spans = overlaid(disjoint(Span("", *place, None, "syntax") for place in inner), leaves)
    for index, span in enumerate(spans):
        if span.kind == "syntax":
            around = [other.steps for other in spans[max(index - 1, 0) : index + 2 : 2]]
            path = max(span.path, "".join(common(*around)) if len(around) > 1 else "", key=len)
            spans[index] = span._replace(path=below(path, "(syntax)"), kind="filler")
    return spans


def _kind(span: fields.Span) -> str:
    value = span.value
    if span.mark in _KINDS:
        return _KINDS[span.mark]
    if value is None or isinstance(value, memoryview) or (isinstance(value, bytes) and value.isspace()):
        return "filler"
    return "text" if type(value) is str else "value"


def _with_tensors(spans: list[Span], tensors: list[Span]) -> list[Span]:
    """Each tensor in place of the fields that hold it. What no tensor uses of such a field is named so."""
    if not spans:
        return tensors
    starts = [span.start for span in spans]
    placed: list[Span] = []
    for tensor in tensors:
        index = bisect_right(starts, tensor.start) - 1
        first, last = spans[index], spans[bisect_right(starts, tensor.stop - 1) - 1]
        if first.start <= tensor.start < first.stop:
            within = first.path if first is last else "".join(common(first.steps, last.steps))
            if placed and placed[-1].value is tensor.value:  # a further run, as of a repeated field
                field = re.sub(r"\[\d+\]$", "", within)
                if all(span.path.startswith(field) for span in spans[bisect_left(starts, placed[-1].stop) : index]):
                    tensor, within = placed.pop()._replace(stop=tensor.stop), field
            tensor = tensor._replace(within=within)
        placed.append(tensor)
    holders = {tensor.within for tensor in placed}
    rest = [
        span._replace(path=below(span.path, "(unused)"), value=None, kind="filler")
        if span.kind == "data" and span.path in holders
        else span
        for span in uncovered(spans, placed)
    ]
    return overlaid(rest, placed)


def _with_fault(spans: list[Span], rest: Span, error: FormatError) -> list[Span]:
    """Mark the field at the error's offset, where `rest` starts, or else the first bytes from there that have none."""
    later = (span for span in spans if span.stop > rest.start and (span.kind != "tensor" or error.kind != "truncated"))
    found = next(later, None)
    if found is None:  # the data ends just where more is needed
        return [*spans, Span(rest.file, rest.stop, rest.stop, error.field or "(end)", error, "fault")]
    if found.path == rest.path:
        found = found._replace(start=max(found.start, rest.start), path=error.field or "(fault)")
    elif found.kind == "tensor":
        found = found._replace(path=(found.within + fields.key_step(found.path)).removeprefix("."), within="")
    return overlaid(spans, [found._replace(value=error, kind="fault")])


@lru_cache(maxsize=64)
def _tables(field: fields.Field) -> dict[str, fields.Table]:
    return {f"`{table.title}`": table for table in field.tables()}


def _inner_meaning(field: fields.Field, steps: list[str]) -> str:
    """Follow a path through the tables of a field that has a grammar of its own, such as JSON."""
    tables, meaning = _tables(field), ""
    table = next(iter(tables.values()), None)
    for step in steps:
        if table and table.columns[-1] == "Meaning" and not re.fullmatch(r"\[\d+\]|\.\(.*", step):
            rows = (row for row in table.rows if f"`{step.lstrip('.')}`" in row[:2] or row[0] == "any other")
            *cells, docs = next(rows, [""])
            meaning = docs or meaning
            table = next((tables[name] for name in re.findall("`[^`]+`", " ".join(cells)) if name in tables), None)
    return meaning
