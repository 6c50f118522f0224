"""The fields of each file and what each means, found by repeating a format's readings under the tracer."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from tensorio.adapter.reader import Reading
from tensorio.compiler.trace import TraceNode, trace
from tensorio.docs.explaining import paths
from tensorio.docs.explaining.opened import Opened
from tensorio.docs.explaining.spans import Span, innermost
from tensorio.schemas import dialects, fields

_KINDS = {"payload": "data", "text": "text", fields.FOLDED: "folded"}
_KINDS |= dict.fromkeys(["count", "length", "offset", "dimension"], "size")
_INSIDE, _OUTSIDE = "inside", "outside"
"""The kinds of a gap until it is labelled: in a field that has a grammar of its own, or in no field."""
_TEXT = bytes(range(32, 127)) + b"\t\r\n\v\f\xef\xbb\xbf"
_LOOKED_AT = 256
"""How many bytes of a gap tell what it is."""
_ENOUGH = 60_000
_FEW = 16
"""Once a shortened view has `_ENOUGH` spans, as after some of many shards, lists keep only this many items."""
_ANY_OTHER = "*"
"""The name of the member that stands for all undeclared keys."""
_OF_ANY_FORMAT = {
    "count": "How many items follow.",
    "length": "The length of what follows.",
    "tag": "Says which field follows, and how it is stored.",
    "(key)": "The name of the value that follows.",
    paths.SYNTAX: "Punctuation or spacing.",
    paths.PADDING: "Zeros between fields.",
    paths.UNUSED: "No field or tensor uses these bytes.",
    paths.NOT_READ: "A fault kept these bytes from being parsed.",
    paths.REST: "Bytes of this field that lie in no tensor that could be read.",
    paths.MORE: "The rest of a long list. With `--all`, every field is named.",
}

_Types: TypeAlias = tuple[dialects.Dialect, list[dialects.RecordType]]
"""The dialect that a field lies in, and the record types that it may have there."""


class Focus(NamedTuple):
    """What a shortened view names: the first `most` items of each list, and whatever holds one byte."""

    most: int
    file: str = ""
    offset: int = -1

    def may_lie_in(self, reading: Reading) -> bool:
        if self.file not in reading.names:
            return False
        return len(reading.names) > 1 or reading.start <= self.offset < (reading.stop or sys.maxsize)


EVERYTHING = Focus(sys.maxsize)


class Fields:
    """The fields of a model's files."""

    def __init__(self, opened: Opened, focus: Focus) -> None:
        self._opened = opened
        self._files = opened.files
        self._shifted = opened.shifted_files()
        self._found: dict[str, list[Span]] = {name: [] for name in self._files}
        self.meanings = {name: Meanings() for name in self._files}
        self.shortened: set[str] = set()
        """The files of which some fields were passed over."""
        self._unfinished: set[str] = set()
        self.broken: Span | None = None
        """The start and path of the field at which parsing failed, if it did."""
        turns: Counter[int] = Counter()
        total = 0
        for reading in opened.readings:
            most = _FEW if total > _ENOUGH and focus != EVERYTHING else focus.most
            # The readings with one schema, such as those of an archive's members, are a list too.
            turns[id(reading.schema)] += 1
            if turns[id(reading.schema)] > most and not focus.may_lie_in(reading):
                self.shortened.update(reading.names)
                continue
            window = _Window(self._files, reading)
            detail = fields.Detail(most, window.position(focus))
            root = trace(reading.schema, window.data, 0, detail, **reading.params)
            if opened.error or not root.error:  # else the format tried this schema, and went on with another
                total += self._add(reading, window, root)
            root.forget_errors()

    def _add(self, reading: Reading, window: _Window, root: TraceNode) -> int:
        """Take in the trace of one reading. Returns the number of its fields."""
        prefix = fields.spelled(reading.within) or (f"(at {reading.start})" if reading.start else "")
        meanings = self.meanings[reading.names[0]] if reading.names else Meanings()
        self.meanings |= dict.fromkeys(reading.names, meanings)
        spans: list[Span] = []
        divided = list(_noted(root, prefix, meanings))
        texts = [range(start, node.stop) for start, node in divided if _is_text_dialect(node)]
        for part in root.spans(window.data):
            if type(part.value) is bytes and not part.mark and any(part.start in text for text in texts):
                continue  # it is syntax, which is shown as a gap
            path = paths.joined(prefix, part.path) if prefix else part.path
            if part.mark == fields.FOLDED:
                self.shortened.update(reading.names)
                _fold(spans, Span(window.first, part.start, part.stop, paths.below(path, paths.MORE), None, "folded"))
                continue
            kind = _kind(part)
            if kind == "filler" and meanings.is_member(path):  # such as a null, or a string of bytes
                kind = "value"
            spans.append(Span(window.first, part.start, part.stop, path or "(unnamed)", part.value, kind))
            if part.docs:
                meanings.stated[path] = part.docs
        if root.error:
            node = root.broken()
            path = paths.joined(prefix, node.path) or "(unnamed)"
            self.broken = window.at(node.start, path)
            if node.mark == "payload" and not node.children:  # what there is of it may hold whole tensors
                spans.append(Span(window.first, node.start, len(window.data), path, window.data[node.start :], "data"))
        if any(node.unfinished for _, node in divided):
            self._unfinished.update(reading.names)
        # The extents come first, so that a field with the same bytes wins.
        reached = max((span.stop for span in spans), default=0)
        extents = []
        for start, node in divided:
            stop = reached if node.error else node.stop
            extents.append(Span(window.first, start, stop, paths.joined(prefix, node.path), None, _INSIDE))
        for span in window.placed([*extents, *spans]):
            if span.file not in self._shifted:
                self._found[span.file].append(span)
        return len(spans)

    def of(self, name: str) -> list[Span]:
        """Spans that cover a file exactly once. They can be taken only once."""
        whole = Span(name, 0, len(self._files[name]), "", None, _OUTSIDE)
        spans = list(innermost([whole, *self._found.pop(name)]))
        for index, span in enumerate(spans):
            if span.kind in (_INSIDE, _OUTSIDE):
                owner, step = span.path, self._step_for(span)
                if span.kind == _INSIDE and step != paths.NOT_READ and 0 < index < len(spans) - 1:
                    owner = max(owner, paths.common(spans[index - 1].path, spans[index + 1].path), key=len)
                kind = "folded" if step == paths.MORE else "filler"
                spans[index] = Span(name, span.start, span.stop, paths.below(owner, step), None, kind)
        return spans

    def _step_for(self, gap: Span) -> str:
        if gap.kind == _INSIDE:
            head = bytes(self._files[gap.file][gap.start : min(gap.stop, gap.start + _LOOKED_AT)])
            if not head.strip(_TEXT):
                return paths.SYNTAX
            if gap.size <= _LOOKED_AT and not any(head) and gap.file not in self._unfinished:
                return paths.PADDING
        elif self.broken and (self.broken.file, self.broken.start) == (gap.file, gap.start):
            return paths.NOT_READ
        if gap.file in self.shortened:
            return paths.MORE
        is_unread = gap.file in self._unfinished or (self._opened.error and gap.kind == _OUTSIDE)
        return paths.NOT_READ if is_unread else paths.UNUSED


def _fold(spans: list[Span], folded: Span) -> None:
    if spans and spans[-1].path == folded.path and spans[-1].stop == folded.start:
        folded = folded._replace(start=spans.pop().start)
    spans.append(folded)


def _kind(part: fields.Span) -> str:
    value = part.value
    if part.mark in _KINDS:
        return _KINDS[part.mark]
    if isinstance(value, memoryview | fields.Rope) or (isinstance(value, bytes) and value.isspace()):
        return "filler"
    return "filler" if value is None else "text" if type(value) is str else "value"


def _is_text_dialect(node: TraceNode) -> bool:
    return node.inner is not None and isinstance(node.inner.field, dialects.Dialect) and node.mark == "text"


def _noted(root: TraceNode, prefix: str, meanings: Meanings) -> Iterator[tuple[int, TraceNode]]:
    """Note every field's sentence. Yields the leaves that name their own parts, with their starts: these leave gaps."""
    seen = set()
    for node in root.walk():
        path = paths.joined(prefix, node.path)
        if path not in seen:  # a field without a name has its parent's path
            seen.add(path)
            for field in node.constructs:
                if field.docs:
                    meanings.stated.setdefault(path, field.docs)
                    break
        if node.inner and isinstance(node.inner.field, dialects.Dialect):
            meanings.in_dialect[path] = node.inner.field
        if node.inner:
            kind = type(node.inner.field)
            if kind.spans is not fields.Field.spans or kind.outline is not fields.Field.outline:
                yield node.inner.start, node


class _Window:
    """The bytes that one reading saw: a window on some files end to end."""

    def __init__(self, files: dict[str, fields.Data], reading: Reading) -> None:
        self._names = reading.names
        self._start = reading.start
        self._starts = [0, *accumulate(len(files[name]) for name in reading.names)]
        self.first = reading.names[0] if reading.names else ""
        whole = files[self.first] if len(reading.names) == 1 else fields.Rope(files[name] for name in reading.names)
        self.data = whole[reading.start : reading.stop]

    def position(self, focus: Focus) -> int:
        """Where in the window the focus is."""
        if focus.file not in self._names:
            return -1
        return self._starts[self._names.index(focus.file)] + focus.offset - self._start

    def at(self, position: int, path: str) -> Span | None:
        """An empty span at a position in the window."""
        if not self._names:
            return None
        index = min(bisect_right(self._starts, self._start + position), len(self._names)) - 1
        offset = self._start + position - self._starts[index]
        return Span(self._names[index], offset, offset, path, None, "fault")

    def placed(self, spans: list[Span]) -> Iterator[Span]:
        """Spans of the window as spans of its files. One that runs past the end, as in a cut file, stops there."""
        size, is_file = len(self.data), len(self._names) == 1 and not self._start
        for span in spans:
            if is_file and span.start < span.stop <= size:
                yield span
                continue
            start, stop = self._start + span.start, self._start + min(span.stop, size)
            while start < stop:
                index = bisect_right(self._starts, start) - 1
                first, end = self._starts[index], min(stop, self._starts[index + 1])
                yield Span(self._names[index], start - first, end - first, *span[3:])
                start = end


class Meanings:
    """What the schemas say of each field of a file. None is given the sentence of the structure around it."""

    def __init__(self) -> None:
        self.stated: dict[str, str] = {}
        """The sentence that a field was declared with, by its path."""
        self.in_dialect: dict[str, dialects.Dialect] = {}
        """The fields in which the members of record types have the sentences."""
        self._records: dict[str, _Types | None] = {}

    def of(self, path: str, is_value: bool = True) -> str:
        """A field's sentence in Markdown, or nothing. `is_value` is False for a structure."""
        if not path or path in self.stated:
            return self.stated.get(path, "")
        parent = paths.parent(path)
        step = path[len(parent) :].removeprefix(".")
        if paths.index_of(step) is not None:
            # What a list of plain values says is about those values.
            return self.of(parent) if is_value else _agreed([record.docs for record in self._records_at(path)])
        members = self._members(parent, step)
        return _agreed([member.docs for member in members]) if members else _OF_ANY_FORMAT.get(step, "")

    def is_member(self, path: str) -> bool:
        """Whether a field lies in a dialect, where all that has a name is a value."""
        return bool(self.in_dialect) and self._found_at(path) is not None

    def _members(self, parent: str, name: str) -> list[dialects.Member]:
        """What the field may be. There are several if its parent may have several types."""
        members = [member for record in self._records_at(parent) for member in record.members]
        named = [member for member in members if fields.spelled((member.name,)) == name]
        return named or [member for member in members if member.name == _ANY_OTHER and not name.startswith("(")]

    def _records_at(self, path: str) -> list[dialects.RecordType]:
        """The record types that a field, or each item of it, may have."""
        found = self._found_at(path)
        return found[1] if found else []

    def _found_at(self, path: str) -> _Types | None:
        if path in self._records:
            return self._records[path]
        found = None
        if dialect := self.in_dialect.get(path):
            found = dialect, list(_record_types(dialect).values())[:1]
        elif path and (found := self._found_at(parent := paths.parent(path))):
            step = path[len(parent) :].removeprefix(".")
            titled = _record_types(found[0])
            if (
                paths.index_of(step) is not None and parent in self.in_dialect
            ):  # a list in place of the outermost record
                found = found[0], list(titled.values())
            elif paths.index_of(step) is None:
                titles = (title for member in self._members(parent, step) for title in member.holds)
                found = found[0], [titled[title] for title in dict.fromkeys(titles) if title in titled]
        self._records[path] = found
        return found


@lru_cache(maxsize=64)
def _record_types(dialect: dialects.Dialect) -> dict[str, dialects.RecordType]:
    return {record.title: record for record in dialect.record_types()}


def _agreed(sentences: list[str]) -> str:
    return sentences[0] if len(set(sentences)) == 1 else ""
