"""A page's worked example: the fuzzer's builder, given plain names and small numbers."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tensorio import codecs
from tensorio.adapter import registry
from tensorio.docs.explaining import hexview
from tensorio.docs.explaining.explanation import Explanation, explain
from tensorio.docs.explaining.spans import Span
from tensorio.fuzz.choices import Tape
from tensorio.fuzz.values import SchemaDrawing
from tensorio.schemas import fields

T = TypeVar("T")

_SEEDS = 14
_MOST_LINES = 60
_LONGEST_WORD = 16
_WORDS = ("alpha", "beta", "gamma", "delta", "kappa", "sigma", "theta", "omega")


class _ReadableChoices(SchemaDrawing):
    """Choices that are easy to find again in hex."""

    def __init__(self, tape: Tape, renamed: Mapping[str, str]) -> None:
        super().__init__(tape)
        self._words = (word + str(turn or "") for turn in count() for word in _WORDS)
        self._renamed = renamed
        self._turns = count()

    def pick(self, options: int) -> int:
        """Half of the choices are the simplest, which keeps an example short."""
        return 0 if super().pick(2) else super().pick(options)

    def variant(self, axis: str, options: Sequence[T], label: Callable[[T], object] = str) -> T:
        plain = [option for option in options if axis == "dtype" and str(label(option)) in ("float32", "uint8")]
        return super().variant(axis, plain or options, label)

    def integer(self, low: int, high: int) -> int:
        return super().integer(low, high) if high - low <= 32 else min(max(low, 0) + self.pick(4), high)

    def count(self, most: int | None = None, least: int = 0) -> int:
        return least if most == least or self.exhausted else max(least, 1 - super().pick(2))

    def size(self, most: int | None = None, least: int = 1) -> int:
        return max(least, 2 if most is None else min(most, 2))

    def real(self, finite: bool = False) -> float:
        return self.choice([1.0, 0.5])

    def binary(self, size: int) -> bytes:
        return bytes(index % 256 for index in range(size))

    def text(self, alphabet: str | None = None, least: int = 0, most: int | None = None) -> str:
        word, most = next(self._words), _LONGEST_WORD if most is None else most
        for text in (self._renamed.get(word, word), word):
            if least <= len(text) <= most and set(text) <= set(alphabet or text):
                return text
        letters = [letter for letter in alphabet or word if letter.isascii() and letter.isalnum()] or alphabet or word
        return letters[next(self._turns) % len(letters)] * max(least, min(most, 1))

    def shape(self, least_rank: int = 0, most_rank: int | None = None, least: int = 0) -> tuple[int, ...]:
        rank = max(least_rank, 2 if most_rank is None else min(most_rank, 2))
        return tuple(max(size, least) for size in (*[1] * rank, 2, 2))[2:]

    def array(self, dtype: DTypeLike, shape: Sequence[int], finite: bool = False) -> codecs.Array:
        dtype = codecs.dtype_of(dtype)
        if dtype.kind not in "iuf":
            return super().array(dtype, shape, finite=True)
        return np.arange(1, math.prod(shape) + 1).astype(dtype).reshape(shape)


class _Candidate(NamedTuple):
    merit: tuple[int, ...]
    lines: list[hexview.Line]
    picks: list[int]
    spans: Sequence[Span] = ()


def example(format: str | None, schema: fields.Schema) -> list[hexview.Line]:
    """The annotated hex of a small model of a format, or else of a value of the schema; nothing if none can be made.

    It is the best of the simplest choices and a few seeds.
    """
    tapes = [Tape(), *map(Tape, range(_SEEDS))]
    best = max((_candidate(format, schema, tape) for tape in tapes), key=lambda made: made.merit)
    lines = _candidate(format, schema, Tape(picks=best.picks), _names_by_field(best.spans)).lines or best.lines
    return lines if len(lines) <= 4 * _MOST_LINES else []


def _names_by_field(spans: Sequence[Span]) -> dict[str, str]:
    """For each drawn word, one that says where it ended up: `layers[0].name` becomes "layer"."""
    names = {span.path: "weight" for span in spans if span.kind == "tensor"}
    for span in spans:
        if span.kind == "text" and isinstance(span.value, str):
            words = [word for word in re.findall("[a-z]+", span.path) if word != "name"]
            names.setdefault(span.value, words[-1].removesuffix("s") if words else "name")
    uses = Counter[str]()
    for drawn, name in names.items():
        uses[name] += 1
        names[drawn] = name if uses[name] == 1 else f"{name}{uses[name]}"
    return names


def _candidate(
    format: str | None, schema: fields.Schema, tape: Tape, renamed: Mapping[str, str] | None = None
) -> _Candidate:
    draw = _ReadableChoices(tape, renamed or {})
    with suppress(Exception):  # a schema's own functions may refuse a drawn value in any way
        if format:
            spans = explain(registry.get(format).example(draw).files, format=format)
        else:
            spans = explain({"example": schema.build(draw.value(schema))}, schema=schema)
        if spans and not spans.error:
            lines = list(spans.lines(everything=True))
            return _Candidate(_merit(lines, spans), lines, tape.picks, spans)
    return _Candidate((), [], [])


def _merit(lines: list[hexview.Line], spans: Explanation) -> tuple[int, ...]:
    """Best is an example that has a tensor, is short, holds ordinary numbers, and shows many fields in few bytes."""
    tensors = [span.value for span in spans if span.kind == "tensor" and span.value.size > 3]
    ordinary = [tensor.encoding == "raw" and tensor.dtype in (np.float32, np.uint8) for tensor in tensors]
    names = {step for span in spans if span.kind != "tensor" for step in span.steps if step[-1] not in "])"}
    size = sum(map(len, spans.files.values()))
    return (
        bool(tensors),
        -max(len(lines), _MOST_LINES),
        any(ordinary) + all(ordinary),
        3 * len(names) - len(lines),
        -size,
    )
