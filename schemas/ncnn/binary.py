"""The binary graph, `.param.bin`."""

from __future__ import annotations

import re
import struct
from typing import Any

from construct import Array, Bytes, Const, Int32sl, Struct, Switch, this

from ..fields import Bounded, Call, Counted, Filler, Malformed, Mapped, Marked, Repeat, Schema, Surplus
from .params import ARRAY_KEY, IDS, MAX_TEXT
from .text import MAGIC, MAX_ITEMS
from .types import FIRST_CUSTOM

STRING_KEY = -23400
_END = -233
_SINGLE, _WORD = struct.Struct("<f"), struct.Struct("<i")
_BASES = {"number": 0, "array": ARRAY_KEY, "string": STRING_KEY}
_FORMS = {base - id if base else id: form for form, base in _BASES.items() for id in IDS}


def id_of(key: int) -> int:
    return abs(_BASES[_FORMS[key]] - key)


def as_float(word: int) -> Any:
    """The float32 that has the bits of a param's int32."""
    return _SINGLE.unpack(_WORD.pack(word))[0]


def as_word(value: float) -> Any:
    """The inverse of `as_float`."""
    return _WORD.unpack(_SINGLE.pack(value))[0]


def _known(key: int) -> int:
    if key not in _FORMS:
        raise Malformed(f"is {key}, which is no key of a param with an id from 0 to {IDS[-1]}")
    return key


def _count(least: int, most: int = MAX_ITEMS) -> Schema:
    return Marked("count", Bounded(Int32sl, least, most))


_Key = Marked("tag", Mapped(Int32sl, _known, _known, "int32, little-endian", lambda draw: draw.choice(list(_FORMS))))
_Edge = Bounded(Int32sl, 0, MAX_ITEMS - 1)

BinaryString = Struct(
    "length" / Marked("length", Bounded(Int32sl, 0, MAX_TEXT)) * "In bytes.",
    "text" / Bytes(this.length) * "No terminator.",
    "padding" / Filler(-this.length % 4) * "Zeros, to a multiple of 4.",
)

_Value = Switch(
    Call("the form that {0} stands for", _FORMS.get, this.key),
    {"number": Int32sl, "array": Counted(Int32sl, Int32sl), "string": BinaryString},
)

BinaryParam = Struct(
    "key" / _Key * f"For a number, its id (0 to {IDS[-1]}); an array, {ARRAY_KEY} - id; a string, {STRING_KEY} - id.",
    "value" / _Value * 'A number may be the bits of a float32: see "Layer types".',
)

_Params = Repeat(BinaryParam, b"(?!%s)" % re.escape(Int32sl.build(_END)), f"until the next int32 is {_END}")

BinaryLayer = Struct(
    "type" / Bounded(Int32sl, 0, 2 * FIRST_CUSTOM - 1) * 'An index: see "Layer types".',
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
