"""The constructs that construct lacks. The JSON fields are modules of their own, loaded on demand."""

from .base import Draw, Field, Malformed, Schema, Span, Table, key_step, short
from .binary import DotNetString, Filler, Strings, StringTable, Surplus, View, exact_float32
from .control import (
    ITEM,
    MAX_COUNT,
    MAX_RANK,
    Bounded,
    Counted,
    Each,
    Mapped,
    Marked,
    Recursive,
    Repeat,
    Require,
    Trailing,
    enter,
)
from .expressions import STRICT, Call, option, product
from .rope import Deferred, Payload, Rope, joined, patched
from .streams import Cursor, Sink, put
from .text import Decimal, Token, Word

__all__ = [
    "ITEM",
    "MAX_COUNT",
    "MAX_RANK",
    "STRICT",
    "Bounded",
    "Call",
    "Counted",
    "Cursor",
    "Decimal",
    "Deferred",
    "DotNetString",
    "Draw",
    "Each",
    "Field",
    "Filler",
    "Malformed",
    "Mapped",
    "Marked",
    "Payload",
    "Recursive",
    "Repeat",
    "Require",
    "Rope",
    "Schema",
    "Sink",
    "Span",
    "StringTable",
    "Strings",
    "Surplus",
    "Table",
    "Token",
    "Trailing",
    "View",
    "Word",
    "enter",
    "exact_float32",
    "joined",
    "key_step",
    "option",
    "patched",
    "product",
    "put",
    "short",
]
