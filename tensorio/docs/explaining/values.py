"""A span's value in words."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice

import construct
import numpy as np

from tensorio.codecs import zipped
from tensorio.docs.explaining.spans import Span
from tensorio.errors import Error, FormatError, printable
from tensorio.model import counted
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_SHOWN_VALUES = 4
_SHOWN_ITEMS = 8
_SHOWN_CHARACTERS = 120
_SMALL = 4096
"""A tensor of no more values and no more bytes is decoded whole to show its first values."""


def value_text(span: Span) -> str:
    """A span's value on one short line that cannot steer a terminal."""
    value = span.value
    if span.kind == "tensor":
        is_piece = span.size < value.nbytes
        piece = (
            f", bytes {span.before:,} to {span.before + span.size - 1:,} of its {value.nbytes:,}" if is_piece else ""
        )
        return form_text(value) + piece + ("" if span.before else first_values(value))
    if span.kind == "folded":
        return f"{counted(span.size, 'byte')} not shown" + (f", with {counted(value, 'tensor')}" if value else "")
    if is_opaque(span):
        return counted(span.size, "byte")
    if span.kind == "fault":
        return printable(value.cause if isinstance(value, FormatError) else value)
    return _shortened(_text(value))


def is_opaque(span: Span) -> bool:
    """Whether all that is said of a span's value is its size."""
    return span.kind == "filler" or (span.kind == "data" and not _is_legible(span.value))


def whole_text(value: object) -> str:
    """All the text in a value, unescaped and uncut, for searching."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bytes | memoryview | fields.Rope):
        return bytes(value).decode(errors="replace")
    if isinstance(value, Mapping):
        value = [part for member in value.items() if not str(member[0]).startswith("_") for part in member]
    if isinstance(value, list | tuple):
        return " ".join(filter(None, (whole_text(item) for item in value if not isinstance(item, int | float))))
    return ""


def _is_legible(payload: object) -> bool:
    """Whether a payload is numbers that its field has decoded, or a few characters, such as an archive's version."""
    if isinstance(payload, bytes | memoryview | fields.Rope):
        return len(payload) <= _SHOWN_CHARACTERS and re.fullmatch(rb"[ -~\s]+", bytes(payload)) is not None
    return isinstance(payload, list | np.ndarray)


def form_text(tensor: Tensor) -> str:
    encoding = "" if tensor.encoding == "raw" else f" ({tensor.encoding})"
    return _shortened(f"{tensor.codec.dtype_name} {list(tensor.shape)}{encoding}")


def first_values(tensor: Tensor) -> str:
    """A colon and the first few values, if they can be had without reading or decoding much."""
    if isinstance(tensor.codec, zipped.Stored):  # its checksum would have the whole member read
        tensor = Tensor(tensor.name, tensor.shape, tensor.codec.inner, tensor.storage, tensor.start, tensor.nbytes)
    size, unit = tensor.size, tensor.codec.unit
    with suppress(Error, fields.Malformed):  # a damaged model's tensor may have no values
        if unit and size > max(unit[0], _SHOWN_ITEMS):
            values = tensor.part(0, -(-_SHOWN_ITEMS // unit[0]) * unit[0])
        elif 0 < size <= _SMALL and tensor.nbytes <= _SMALL:
            values = tensor.array().reshape(-1)
        else:
            return ""
        more = ", ..." if size > _SHOWN_VALUES else ""
        return _shortened(f": {', '.join(map(_text, values[:_SHOWN_VALUES].tolist()))}{more}")
    return ""


def _shortened(text: str) -> str:
    return printable(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def _text(value: object) -> str:
    if type(value) is int:
        # Python refuses to print a number of thousands of digits, and a file may hold one.
        return str(value) if value.bit_length() < 1024 else f"a number of {value.bit_length():,} bits"
    if isinstance(value, construct.EnumIntegerString):
        return f"{value!s} ({int(value)})"
    if isinstance(value, str):
        return repr(value[:_SHOWN_CHARACTERS])
    if isinstance(value, float | complex):
        return f"{value:.7g}"
    if isinstance(value, bytes | memoryview | fields.Rope):
        head = bytes(value[:_SHOWN_CHARACTERS])
        return counted(len(value), "byte") if len(head) > 8 and b"\0" in head else repr(head)[1:]
    if isinstance(value, Mapping):
        members = ((key, item) for key, item in value.items() if not str(key).startswith("_"))
        return "{" + ", ".join(f"{key}: {_text(item)}" for key, item in islice(members, _SHOWN_ITEMS)) + "}"
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return _text(value.item())
    if isinstance(value, Sequence | np.ndarray):
        more = f", ... {len(value):,} in all" if len(value) > _SHOWN_ITEMS else ""
        return f"[{', '.join(map(_text, value[:_SHOWN_ITEMS]))}{more}]"
    return "null" if value is None else str(value)
