"""The binary graph, `.param.bin`."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from typing import Any

from construct import Array, Bytes, Const, Int32sl, Struct, Switch, this

from ..fields import (
    Bounded,
    Call,
    Counted,
    Draw,
    Field,
    Filler,
    Malformed,
    Marked,
    Payload,
    Repeat,
    Schema,
    Span,
    Surplus,
    exact_float32,
    short,
)
from . import params, types
from .params import ARRAY_KEY, IDS, MAX_TEXT
from .text import MAGIC, MAX_ITEMS

STRING_KEY = -23400
_END = -233
_SINGLE, _WORD = struct.Struct("<f"), struct.Struct("<i")
_BASES = {"number": 0, "array": ARRAY_KEY, "string": STRING_KEY}
_FORMS = {base - id if base else id: form for form, base in _BASES.items() for id in IDS}


def id_of(key: int) -> int:
    return abs(_BASES[_FORMS[key]] - key)


def as_float(word: int) -> float:
    """The float32 that has the bits of an int32."""
    return float(_SINGLE.unpack(_WORD.pack(word))[0])


def as_word(value: float) -> int:
    """The inverse of `as_float`."""
    return int(_WORD.unpack(_SINGLE.pack(value))[0])


class _Key(Field):
    """The key of a param, in a layer whose type has the index that is given."""

    mark = "tag"

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[int, int]:
        if len(data) - start < _WORD.size:
            raise short(_WORD.size, len(data) - start)
        return self._checked(_WORD.unpack_from(data, start)[0]), start + _WORD.size

    def write(self, value: int, /, *args: Any) -> Payload:
        return _WORD.pack(self._checked(value))

    def _checked(self, key: int) -> int:
        if key not in _FORMS:
            raise Malformed(f"is {key}, which is no key of a param with an id from 0 to {IDS[-1]}")
        return key

    def draw(self, draw: Draw, /, *args: Any) -> int:
        return draw.choice(list(_FORMS))

    def describe(self) -> str:
        return "int32, little-endian"

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        key, stop = self.read(data, start)
        yield Span(start, stop, "", params.ParamKey.of(key, id_of(key), types.name_of(args[0])), self.mark, _WORD.pack)


def _form_of(key: int, type_index: int) -> str:
    form = _FORMS[key]
    if form == "string":
        return form
    kind = "float" if types.reads_floats(types.name_of(type_index), id_of(key)) else "int"
    return kind if form == "number" else f"{kind}s"


def _count(least: int, most: int = MAX_ITEMS) -> Schema:
    return Marked("count", Bounded(Int32sl, least, most))


_Edge = Marked("offset", Bounded(Int32sl, 0, MAX_ITEMS - 1))
_Float = exact_float32("<")

BinaryString = Struct(
    "length" / Marked("length", Bounded(Int32sl, 0, MAX_TEXT)) * "In bytes.",
    "text" / Bytes(this.length) * "No terminator.",
    "padding" / Filler(-this.length % 4) * "Zeros, to a multiple of 4.",
)

_Value = Switch(
    Call('the form that {0} stands for, of floats if "Layer types" says so for {1}', _form_of, this.key, this._.type),
    {
        "int": Marked("dimension", Int32sl),
        "float": _Float,
        "ints": Counted(Int32sl, Int32sl),
        "floats": Counted(Int32sl, _Float),
        "string": BinaryString,
    },
)

_KEY_TEXT = f"For a number, its id (0 to {IDS[-1]}); an array, {ARRAY_KEY} - id; a string, {STRING_KEY} - id."
BinaryParam = Struct(
    "key" / _Key(this._.type) * _KEY_TEXT,
    "value" / _Value * "Nothing marks a float, so those of a custom layer read as the integers with the same bits.",
)

_Params = Repeat(BinaryParam, b"(?!%s)" % re.escape(Int32sl.build(_END)), f"until the next int32 is {_END}")

BinaryLayer = Struct(
    "type" / Marked("tag", Bounded(Int32sl, 0, 2 * types.FIRST_CUSTOM - 1)) * 'An index: see "Layer types".',
    "input_count" / _count(0) * "Edges that the layer reads.",
    "output_count" / _count(0) * "Edges that the layer makes.",
    "edges" / Array(this.input_count + this.output_count, _Edge) * "Indexes of the inputs, then of the outputs.",
    "params" / _Params * "The last use of an id counts. An id that is absent has the layer's default.",
    "end" / Const(_END, Int32sl) * "Ends the params.",
)

BinaryFile = Struct(
    "magic" / Const(MAGIC, Int32sl) * "The number that starts a text graph too.",
    "layer_count" / _count(1) * "Layers in the graph.",
    "edge_count" / _count(1) * "More than any edge's index.",
    "layers" / Array(this.layer_count, BinaryLayer) * "In the order that they run and read their weights.",
    "surplus" / Surplus() * "ncnn ignores what follows.",
)
