"""The text graph, `.param`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from construct import Array, Struct, this

from ..fields import Bounded, Decimal, Draw, Field, Malformed, Marked, Payload, Repeat, Schema, Span, Token, Word
from .params import MAX_TEXT, Params

MAGIC = 7767517
MAX_ITEMS = 1_000_000
"""The most layers or edges in a graph, which is ncnn's own limit."""

NAME = rb"[^\s\0]{1,%d}+(?!\S)" % MAX_TEXT
_NAME_TEXT = f"1 to {MAX_TEXT} bytes without white space"
_NAMES = ["a", "conv/1:b=c", "42", "couche_é", "<b>"]


@lru_cache(maxsize=64)
def _names(count: int) -> re.Pattern[bytes]:
    return re.compile(rb"(?:\s++%s){%d}" % (NAME, count))


class Edges(Field):
    """`count` names, each after white space, as they are spelled: `split()` gives the names."""

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        if match := _names(args[0]).match(data, start):
            return match[0], match.end()
        cause = f"expected {args[0]:,} names of {_NAME_TEXT}"
        if len(bytes(data[start:]).split(None, args[0])) < args[0]:
            raise Malformed(f"{cause} but the data ends", kind="truncated", missing=1)
        raise Malformed(cause)

    def write(self, value: Any, /, *args: Any) -> Payload:
        if not _names(args[0]).fullmatch(value):
            raise Malformed(f"{value!r:.60} is not {args[0]:,} names of {_NAME_TEXT}")
        return bytes(value)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        names = [name for name in _NAMES if name.isascii() or not draw.ascii]
        return "".join(draw.choice([" ", "\t"]) + draw.choice(names) for _ in range(args[0])).encode()

    def describe(self) -> str:
        return f"{{0}} names of {_NAME_TEXT}, each after white space"

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        for index, match in enumerate(re.finditer(rb"\S+", self.read(data, start, *args)[0])):
            first, stop = start + match.start(), start + match.end()
            yield Span(first, stop, f"[{index}]", match[0].decode("utf-8", "surrogateescape"), "text")


def _count(least: int) -> Schema:
    return Marked("count", Bounded(Decimal(rb"\+?[0-9]{1,10}+(?!\S)"), least, MAX_ITEMS))


_Name = Word(NAME, _NAME_TEXT, _NAMES)
_Gap = Token(rb"\s+", "white space", [b" ", b"\t", b"      "], b" ")
_Break = Token(rb"\s+", "white space", [b"\n", b"\r\n", b" \n\n"], b"\n")
_LineEnd = Token(rb"[\r\n]\s*|\Z", "a line end and any white space, or the end of the file", [b"\n", b"\r\n"], b"\n")
_Lead = Token(rb"(?:\xef\xbb\xbf)?\s*", "an optional UTF-8 BOM and white space", [b"", b"\n", b"\xef\xbb\xbf"], b"")
_Magic = Token(rb"%d(?!\S)" % MAGIC, f"the magic number {MAGIC} in ASCII (not UTF-16)", [b"%d" % MAGIC], b"%d" % MAGIC)
_Rest = Token(rb".*", "any bytes", [b"", b"notes\n"], b"")

Layer = Struct(
    "type" / _Name * "A built-in type, case-sensitive, or one that the application registers.",
    "after_type" / _Gap * "pnnx pads the type to 24 columns.",
    "name" / _Name * "Should be unique, but ncnn loads duplicates.",
    "after_name" / _Gap * "pnnx pads the name to 24 columns.",
    "input_count" / _count(0) * "Edges that the layer reads.",
    "between_counts" / _Gap * "Usually one space.",
    "output_count" / _count(0) * "Edges that the layer makes.",
    "edges" / Edges(this.input_count + this.output_count) * 'The inputs, then the outputs. ncnn calls them "blobs".',
    "params" / Params(this.type) * "An id that is absent has the layer's default.",
    "end" / _LineEnd * "LF or CRLF.",
)

_LAYER_START = rb"\S+[ \t]+\S+[ \t]+\+?[0-9]+[ \t]+\+?[0-9]+\s"


def _graph(layers: Schema, least: int) -> Struct:
    return Struct(
        "lead" / _Lead * "Normally empty. ncnn itself refuses a BOM.",
        "magic" / Marked("tag", _Magic) * "Files from before October 2017 lack it, and no longer load.",
        "after_magic" / _Break * "Usually a line end.",
        "layer_count" / _count(least) * "Layers in the graph.",
        "between_counts" / _Gap * "Usually one space.",
        "edge_count" / _count(least) * "At least the number of outputs of all layers.",
        "after_counts" / _Break * "Usually a line end.",
        "layers" / layers * "In the order that they run and read their weights.",
        "rest" / _Rest * "Normally empty. ncnn ignores it.",
    )


File = _graph(Array(this.layer_count, Layer), least=1)
MiscountedFile = _graph(Repeat(Layer, _LAYER_START, "while a line starts like a layer", MAX_ITEMS), least=0)
"""A graph with the layers that it has, whatever `layer_count` says."""


def starts_with_layer(text: Payload) -> bool:
    return re.match(_LAYER_START, bytes(text[: 4 * MAX_TEXT])) is not None
