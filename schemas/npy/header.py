"""The Python dict literal that heads a .npy file. It is read as data and never evaluated."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ..fields import MAX_COUNT, MAX_RANK, Draw, Field, Malformed, Payload, Span, Table

ALIGNMENT = 64
_KEYS = ("descr", "fortran_order", "shape")
_GROWTH_DIGITS = 21
_NUMBER = "(?:0|[1-9][0-9]{0,19})"
_AS_NUMPY_WRITES = re.compile(
    r"\{'descr': '([^'\\]+)', 'fortran_order': (False|True), "
    rf"'shape': \((|{_NUMBER},|{_NUMBER}(?:, {_NUMBER})+)\), \}} *\n"
)
_STRING_OR_LONG_SUFFIX = r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=[0-9])L"""
_EXAMPLES: list[Any] = [
    *["<f4", "<f2", "<f8", ">f4", "|b1", "|i1", "|u1", "<i2", ">u2", "<i4", "<u4", "<i8", ">u8", "<c8", "<c16"],
    *["|S3", "|V2", "<M8[D]", "<m8[s]", [("é", "<i2"), ("pair", [("x", ">f4", (2,)), ("tag", "|S1")])]],
]


@lru_cache(maxsize=256)
def _named_type(text: str) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>|=]?(?!a)[\w?]+(\[[0-9]*[A-Za-z]+\])?", text):
        raise ValueError("it is not a byte order, a kind and a size")
    return np.dtype(text)


def _record_type(descr: Any) -> np.dtype[Any]:
    if not isinstance(descr, list):
        return _named_type(descr)
    for member in descr:
        _record_type(member[1])
    return np.lib.format.descr_to_dtype(descr)


def element_type(descr: Any) -> np.dtype[Any]:
    """The dtype that a `descr` names."""
    try:
        return _named_type(descr) if type(descr) is str else _record_type(descr)
    except (TypeError, ValueError, LookupError, OverflowError) as error:
        raise Malformed(f"{descr!r:.80} is not a dtype: {error!s:.80}", field=".descr") from None


def data_size(header: Any) -> int:
    return int(math.prod(header["shape"]) * element_type(header["descr"]).itemsize)


def _literal(text: str) -> dict[str, Any]:
    import ast

    try:
        header = ast.literal_eval(re.sub(_STRING_OR_LONG_SUFFIX, r"\1", text))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise Malformed(f"is not a Python literal: {text.strip()!r:.100}") from None
    if not isinstance(header, dict) or header.keys() != set(_KEYS):
        raise Malformed(f"must be a dict with the keys {', '.join(_KEYS)} and no others")
    if not isinstance(header["fortran_order"], bool):
        raise Malformed("must be True or False", field=".fortran_order")
    if not isinstance(header["shape"], tuple) or any(type(size) is not int or size < 0 for size in header["shape"]):
        raise Malformed(f"must be a tuple of sizes, not {text.strip()!r:.100}", field=".shape")
    return header | {"text": text}


def _parsed(text: str) -> dict[str, Any]:
    header: dict[str, Any]
    if usual := _AS_NUMPY_WRITES.fullmatch(text):  # ten times as fast as the general way
        descr, order, sizes = usual.groups()
        shape = tuple(map(int, sizes.replace(",", "").split()))
        header = {"descr": descr, "fortran_order": order == "True", "shape": shape, "text": text}
    else:
        header = _literal(text)
    itemsize, count = element_type(header["descr"]).itemsize, math.prod(filter(None, header["shape"][:MAX_RANK]))
    if len(header["shape"]) > MAX_RANK:
        raise Malformed(f"has {len(header['shape']):,} dimensions; the limit is {MAX_RANK}", field=".shape")
    if count * itemsize >> 63 or (not itemsize and count > MAX_COUNT):
        raise Malformed("has more elements than an array can hold", field=".shape")
    return header


class Dictionary(Field):
    """All remaining bytes, as a dict of `descr`, `fortran_order`, `shape` and the `text` that spells them.

    `text` is written if it says what the other three do; else they are spelled as numpy does, for the file offset `at`.
    """

    mark = "text"

    def __init__(self, encoding: str, at: int) -> None:
        super().__init__()
        self.encoding = encoding
        self.at = at

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        try:
            return _parsed(str(data[start:], self.encoding)), len(data)
        except UnicodeDecodeError as error:
            raise Malformed("is not UTF-8", start + error.start) from None

    def write(self, value: Any, /, *args: Any) -> Payload:
        if (text := value.get("text")) and _parsed(text) == value:
            return str.encode(text, self.encoding)
        descr, fortran, shape = value["descr"], bool(value["fortran_order"]), tuple(map(int, value["shape"]))
        text = f"{{'descr': {descr!r}, 'fortran_order': {fortran}, 'shape': {shape}, }}"
        room = _GROWTH_DIGITS - len(str(shape[-fortran])) if shape else 0
        raw = text.encode(self.encoding) + b" " * room
        return raw + b" " * (ALIGNMENT - (self.at + len(raw) + 1) % ALIGNMENT) + b"\n"

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        header = {"descr": draw.choice(_EXAMPLES), "fortran_order": draw.boolean(), "shape": draw.shape()}
        text = str(bytes(self.write(header)), self.encoding)
        spellings = [text, repr(dict(reversed(header.items()))).replace("'", '"') + "\n"]
        if draw.unusual:
            spellings.append(re.sub(r"(?<=[0-9])(?=[,)])", "L", text))
        return header | {"text": draw.choice(spellings)}

    def describe(self) -> str:
        return f"a Python dict literal in {self.encoding}, padded with spaces and ended by LF"

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        yield Span(start, len(data), "", self.read(data, start)[0]["text"].rstrip(), "text")

    def tables(self) -> Iterable[Table]:
        rows = [
            ("`descr`", "str or list", "The element type."),
            ("`fortran_order`", "`True` or `False`", "Whether the first index varies fastest, not the last."),
            ("`shape`", "tuple of int", "The logical shape, whatever the order. `()` is one element."),
        ]
        text = "Exactly these keys, in any order. Python 2 may write an `L` after a number."
        yield Table("The header's keys", text, ("Key", "Type", "Meaning"), rows)
