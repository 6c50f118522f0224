"""`Span`, and how lists of spans are laid over each other and put into words."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from typing import Any, NamedTuple

import construct

from tensorio.errors import Error, FormatError, printable
from tensorio.model import counted
from tensorio.schemas import fields
from tensorio.tensor import Tensor

STEP = re.compile(r"""\[(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\]]*)\]|\.?[^.\[]+""")
"""One step of a field's path."""
_SHOWN_VALUES = 4
_SHOWN_CHARACTERS = 120


class Span(NamedTuple):
    """The bytes `start:stop` of one file, which have one meaning."""

    file: str
    start: int
    stop: int
    path: str
    """A field such as `layers[2].name`, or a tensor's name. A last step in parentheses is not the schema's."""
    value: Any
    """What was parsed; for a tensor its `Tensor`, and for a fault the `FormatError`."""
    kind: str
    """tensor, data, text, size, value, filler or fault. In a shortened list, also folded."""
    within: str = ""
    """For a tensor, the field that holds it."""

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def steps(self) -> list[str]:
        """The path in parts, such as `layers`, `[2]`, `.name`. A tensor's name is one step below `within`."""
        return [*split(self.within), self.path] if self.kind == "tensor" else split(self.path)


def top(span: Span) -> str:
    """The first of the span's steps."""
    found = STEP.match(span.within if span.kind == "tensor" else span.path)
    return found[0] if found else span.path


def split(path: str) -> list[str]:
    return STEP.findall(path)


def common(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """The steps that two paths start with."""
    return [step for step, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def below(path: str, step: str) -> str:
    return f"{path}.{step}" if path else step


def disjoint(spans: Iterable[Span]) -> list[Span]:
    """Spans in file order, less the bytes that an earlier one has."""
    kept, position = [], 0
    for span in sorted(spans, key=lambda span: span.start):
        if span.stop > max(span.start, position):
            kept.append(span if span.start >= position else span._replace(start=position))
            position = span.stop
    return kept


def uncovered(spans: list[Span], cover: list[Span]) -> Iterator[Span]:
    """The parts of `spans` that lie outside `cover`. Both lists are disjoint and in order."""
    index = 0
    for span in spans:
        position = span.start
        while index < len(cover) and cover[index].start < span.stop:
            if cover[index].start > position:
                yield span._replace(start=position, stop=cover[index].start)
            position = max(position, cover[index].stop)
            if position > span.stop:
                break
            index += 1
        if position < span.stop:
            yield span if position == span.start else span._replace(start=position)


def overlaid(spans: list[Span], cover: list[Span]) -> list[Span]:
    return sorted([*uncovered(spans, cover), *cover], key=lambda span: span.start)


def value_text(span: Span) -> str:
    """A span's value on one short line that cannot steer a terminal."""
    if span.kind in ("filler", "data"):
        return counted(span.size, "byte")
    if isinstance(span.value, FormatError):
        return printable(span.value.cause)
    text = span.value if span.kind == "folded" else _text(span.value)
    return printable(text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "...")


def _text(value: Any) -> str:
    if isinstance(value, Tensor):
        encoding = "" if value.encoding == "raw" else f" ({value.encoding})"
        return f"{value.codec.dtype_name} {list(value.shape)}{encoding}{_first_values(value)}"
    if isinstance(value, construct.EnumIntegerString):
        return f"{value!s} ({int(value)})"
    if isinstance(value, bytes | memoryview | fields.Rope):
        head = bytes(value[:_SHOWN_CHARACTERS])
        return counted(len(value), "byte") if len(head) > 8 and b"\0" in head else repr(head)[1:]
    if isinstance(value, str):
        return repr(value[:_SHOWN_CHARACTERS])
    if isinstance(value, float | complex):
        return f"{value:.7g}"
    if isinstance(value, fields.StringTable):
        return counted(len(value), "string")
    if isinstance(value, Mapping):
        members = ((key, item) for key, item in value.items() if not str(key).startswith("_"))
        return "{" + ", ".join(f"{key}: {_text(item)}" for key, item in islice(members, _SHOWN_CHARACTERS)) + "}"
    if isinstance(value, Sequence) or getattr(value, "ndim", False):
        more = f", ... {len(value):,} in all" if len(value) > 2 * _SHOWN_VALUES else ""
        return f"[{', '.join(map(_text, value[: 2 * _SHOWN_VALUES]))}{more}]"
    if hasattr(value, "item"):
        return _text(value.item())
    return "" if value is None else str(value)


def _first_values(tensor: Tensor) -> str:
    """The first few values, if they can be had without decoding much."""
    codec = tensor.codec
    with suppress(Error, fields.Malformed):
        if tensor.size <= 256:
            values = tensor.array().reshape(-1)
        elif codec.unit and tensor.payload is not None:
            count = max(codec.unit[0], 8)
            values = codec.decode(fields.joined(tensor.payload[: codec.size(count)]), (count,))
        else:
            return ""
        more = ", ..." if tensor.size > _SHOWN_VALUES else ""
        return f": {', '.join(map(_text, values[:_SHOWN_VALUES].tolist()))}{more}"
    return ""
