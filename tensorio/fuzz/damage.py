"""One labelled fault in a valid file, placed by what the schema says each field means."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorio.adapter import registry
from tensorio.adapter.binding import model_of
from tensorio.adapter.format import Example, parse
from tensorio.adapter.reader import Reader
from tensorio.codecs import Array
from tensorio.compiler import compile
from tensorio.compiler.trace import trace
from tensorio.errors import Error
from tensorio.files.source import Source
from tensorio.fuzz import examples
from tensorio.fuzz.choices import Drawing
from tensorio.fuzz.tape import Pick
from tensorio.schemas import fields

Fault = tuple[str, str]
"""A kind of damage, and the `pattern_of` the field that it hits."""

_CUT_WEIGHTS = "truncated", "tensors"
_SIZES = ("count", "length", "dimension")
_LARGE = (2**63 - 1, 2**31 - 1, 2**15 - 1, 127)
_NUMBERS: dict[str, tuple[tuple[str, ...], Callable[[int], list[list[int]]]]] = {
    # kind: (the marks that it applies to, the variants of a value, each with fallbacks for narrower fields)
    "negative": ((*_SIZES, "offset"), lambda n: [[-1, 2**64 - 1, 2**32 - 1, 2**16 - 1, 255], [-(2**31), 2**63, 2**31]]),
    "huge": (_SIZES, lambda n: [[*_LARGE], [*_LARGE[1:]]]),
    "off-by-one": ((*_SIZES, "offset"), lambda n: [[n + 1], [n - 1]]),
    "overflowing-shape": (("dimension",), lambda n: [[n + 2**62, n + 2**30], [n + 2**32, n + 2**30]]),
    "offset-out-of-range": (("offset",), lambda n: [[n + 2**20, *_LARGE], [*_LARGE]]),
    "bad-tag": (("tag",), lambda n: [[0x7FFF, 127], [n + 101]]),
}
KINDS = ("truncated", *_NUMBERS, "bad-text", "missing-file")


class Damaged(NamedTuple):
    """A valid model with one fault."""

    files: dict[str, bytes]
    kind: str
    file: str
    offset: int
    field: str
    must_refuse: bool
    """Whether the result breaks a rule of the format. If not, a loader may accept or refuse it, but must not crash."""
    original: Example

    @property
    def tensors(self) -> dict[str, Array]:
        """What the model held before the damage."""
        return self.original.tensors

    @property
    def fault(self) -> Fault:
        return self.kind, pattern_of(self.field)


class Place(NamedTuple):
    file: str
    span: fields.Span


def pattern_of(path: str) -> str:
    """A field's path without indexes and keys, which is the same in every example."""
    return re.sub(r"\[.*?\]", "", path)


class Subject:
    """What is fuzzed: a format by name, or any schema."""

    def __init__(self, what: str | fields.Schema, unusual: bool = False) -> None:
        if isinstance(what, str):
            registry.get(what)  # refuses an unknown format
        self.what = what
        self.unusual = unusual

    def example(self, pick: Pick) -> Example:
        if isinstance(self.what, str):
            return examples.draw_model(pick, self.what, self.unusual)
        return Example({"case.bin": self.what.build(examples.draw_value(pick, self.what, {}, self.unusual, {}))}, {})

    def is_valid(self, files: dict[str, bytes]) -> bool:
        """Whether the files keep every rule that the schema and the adapter state."""
        try:
            if isinstance(self.what, str):
                list(model_of(registry.get(self.what), Source(files)).values())
            else:
                compile(self.what).parse(files["case.bin"])
        except Error:
            return False
        return True

    def places(self, files: dict[str, bytes]) -> Iterator[Place]:
        reader = Reader(source := Source(files))
        if isinstance(self.what, str):
            for tensor in parse(registry.get(self.what), reader).tensors:
                if tensor.nbytes and tensor.file and tensor.offset is not None:
                    stop = min(tensor.offset + tensor.nbytes, len(source.read(tensor.file)))
                    yield Place(tensor.file, fields.Span(tensor.offset, stop, f"tensors[{tensor.name!r}]", None))
        else:
            reader.parse(self.what)
        for reading in reader.readings:
            schema, names, params, start, _ = reading
            if len(names) == 1:
                for span in trace(schema, data := reading.data(source), **params).spans(data):
                    covers = span.covers and (start + span.covers[0], start + span.covers[1])
                    span = span._replace(start=start + span.start, stop=start + span.stop, covers=covers)
                    # A plain schema does not mark its sizes, so there any integer may be one.
                    guessed = span.encode and not span.mark and not isinstance(self.what, str)
                    yield Place(names[0], span._replace(mark="count") if guessed else span)

    def damaged(
        self, example: Example, pick: Pick, rank: Callable[[Fault], int | None] = lambda _: 0
    ) -> Damaged | None:
        """`example` with a drawn fault, of the lowest `rank` that it has a place for. A rank of None rules one out."""
        draw, places = Drawing(pick), list(self.places(example.files))
        variant, in_weights, first, instance = draw.pick(2), draw.pick(8) == 7, draw.pick(1 << 16), draw.pick(1 << 16)
        # First the kind and field, then which of its instances: a rare field is hit as often as a common one.
        faults = {("missing-file", ""): [Place(name, fields.Span(0, 0, "", None)) for name in list(example.files)[1:]]}
        for place in places:
            for kind in _kinds_for(place.span):
                faults.setdefault((kind, pattern_of(place.span.path)), []).append(place)
        ranks = {fault: value for fault in faults if faults[fault] and (value := rank(fault)) is not None}
        if in_weights and _CUT_WEIGHTS in ranks:  # most real cuts fall there
            ranks[_CUT_WEIGHTS] = -1
        order = list(ranks)
        first %= len(order) or 1
        for fault in sorted(order[first:] + order[:first], key=ranks.__getitem__):
            place = faults[fault][instance % len(faults[fault])]
            files, offset = _apply(fault[0], variant, place, places, example.files)
            if files != example.files:
                return Damaged(files, fault[0], place.file, offset, place.span.path, not self.is_valid(files), example)
        return None


def _kinds_for(span: fields.Span) -> list[str]:
    kinds = [kind for kind, (marks, _) in _NUMBERS.items() if span.mark in marks and (span.encode or kind == "bad-tag")]
    if span.mark == "text":
        kinds.append("bad-text")
    return ["truncated", *kinds] if span.start < span.stop else []


def _apply(
    kind: str, variant: int, place: Place, places: list[Place], files: dict[str, bytes]
) -> tuple[dict[str, bytes], int]:
    """The damaged files, and the offset of the damage."""
    span, data = place.span, files[place.file]
    middle = (span.start + span.stop) // 2
    if kind == "missing-file":
        return {name: files[name] for name in files if name != place.file}, 0
    if kind == "truncated":
        cut = (span.start, span.stop - 1)[variant]
        return files | {place.file: data[:cut]}, cut
    if kind == "bad-text" or span.encode is None:
        byte = b"\xff" if kind == "bad-text" else b"?" if data[middle : middle + 1] != b"?" else b"!"
        return files | {place.file: data[:middle] + byte + data[middle + 1 :]}, middle
    raw = _encoded(span, _NUMBERS[kind][1](_number(span))[variant]) or data[span.start : span.stop]
    data, offset = _spliced(data, span, raw, [other.span for other in places if other.file == place.file])
    return files | {place.file: data}, offset


def _number(span: fields.Span) -> int:
    return int(getattr(span.value, "intvalue", span.value if isinstance(span.value, int) else 0))


def _encoded(span: fields.Span, numbers: list[int]) -> bytes | None:
    """The bytes for the first of the numbers that the field can hold."""
    assert span.encode
    for number in numbers:
        try:
            return span.encode(number)
        except Exception:
            continue
    return None


def _spliced(data: bytes, span: fields.Span, raw: bytes, spans: list[fields.Span]) -> tuple[bytes, int]:
    """Put `raw` in a span's place and correct the lengths that enclose it, so that there is one fault only."""
    growth = len(raw) - (span.stop - span.start)
    offset, data = span.start, data[: span.start] + raw + data[span.stop :]
    enclosing = [outer for outer in spans if outer.covers and outer.covers[0] <= span.start < outer.covers[1]]
    for outer in sorted(enclosing, key=lambda outer: -outer.start):
        if growth and outer.encode and (length := _encoded(outer, [_number(outer) + growth])):
            data = data[: outer.start] + length + data[outer.stop :]
            widening = len(length) - (outer.stop - outer.start)
            growth, offset = growth + widening, offset + widening
    return data, offset
