"""`Drawing`: the choices of `fields.Draw`, made from picks."""

from __future__ import annotations

import math
import random
import struct
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.fuzz.coverage import Coverage
from tensorio.fuzz.scope import EVERYTHING, OutOfScope, Scope
from tensorio.fuzz.tape import Pick, Tape
from tensorio.schemas import fields

T = TypeVar("T")

_BUDGET = 400
"""After this many picks an example stops growing."""
_BUDGET_PER_ITEM = 60
"""What each item of a large list adds to that."""
_MOST_PICKS = 900
"""Beyond this many picks, one more stands for all the rest, since hypothesis allows only so many."""
_DEEP = 3
_ALPHABET = "abcxyz019_./-: é層😀\"'<>&\\"
_REALS = (0.0, 1.0, -1.0, 0.5, -0.0, 2.0**-149, 2.0**-126, 65504.0, 3.4028234663852886e38, -3.4028234663852886e38)
_SIZES = tuple(2**power + step for power in (6, 8, 12, 16) for step in (-1, 0, 1, 40))
LARGE = {"count": (33, 64, 65, 129, 256, 257, 300), "size": _SIZES, "text": _SIZES, "rank": (5, 8, 9, 16, 17, 32)}
"""For each kind of quantity, the values that fill or overflow the arrays and integers that loaders keep it in."""


class Quantity(NamedTuple):
    """Something that can be made large: a kind from `LARGE`, and its field or else the line that draws it."""

    kind: str
    path: str
    schema: fields.Schema | None
    """Where the path starts."""


class Stretch(NamedTuple):
    """What makes an example large: the `instance`th draw of each quantity gives `value`, or the most that it may."""

    quantities: tuple[Quantity, ...]
    instance: int
    value: int

    @property
    def kind(self) -> str:
        return self.quantities[0].kind


class Drawing:
    """Implements `fields.Draw`, all but `value`."""

    def __init__(self, pick: Pick, scope: Scope = EVERYTHING, stretch: Stretch | None = None) -> None:
        self._pick = pick
        self._stretch = stretch
        self.spent = 0
        self._budget = _BUDGET
        self.scope = scope
        self.unusual, self.ascii = scope.unusual, scope.ascii
        self.asked_runnable = False
        self.depth = 0
        """How many recursive fields enclose the one being drawn."""
        self.schema: fields.Schema | None = None
        self.path = ""
        """The field of `schema` that is being drawn."""
        self.overridden: Mapping[str, Callable[[], object]] = {}
        """For a dialect's members, by path, what stands in for drawing them."""
        self.tags: dict[str, set[str]] = {}
        """The labels of the variants that were drawn, by axis."""
        self.offered: dict[str, set[str]] = {}
        """Those that could have been."""
        self.coverage: Coverage | None = None
        self.quantities: Counter[Quantity] = Counter()
        """How often each thing that could have been large was drawn."""

    @property
    def runnable(self) -> bool:
        self.asked_runnable = True
        return self.scope.runnable

    def pick(self, options: int) -> int:
        if options < 2:
            return 0
        self.spent += 1
        if self.spent == _MOST_PICKS:
            self._pick = Tape(self._pick(1 << 16) or None)
        return self._pick(options)

    def listed(self, item: Callable[[], object], count: Callable[[], int]) -> None:
        """Make `count()` items, noting on a tape where each lies, so that a shrinker can take it out."""
        tape = self._pick if isinstance(self._pick, Tape) else Tape()
        counted_at = len(tape.picks)
        for _ in range(count()):
            start = len(tape.picks)
            item()
            tape.items.append((counted_at, start, len(tape.picks)))

    @property
    def exhausted(self) -> bool:
        return self.spent > self._budget or self.depth > _DEEP

    def large(self, kind: str, most: int | None, least: int = 0) -> int | None:
        """The value of this quantity, if it is the one that makes the example large."""
        if most is not None and most < LARGE[kind][0]:
            return None
        quantity, stretch = Quantity(kind, self.path or _caller(), self.schema), self._stretch
        self.quantities[quantity] += 1
        if not stretch or quantity not in stretch.quantities or stretch.instance != self.quantities[quantity] - 1:
            return None
        if kind == "count":
            self._budget = self.spent + _BUDGET + _BUDGET_PER_ITEM * stretch.value
        return max(least, stretch.value if most is None else min(most, stretch.value))

    def _few(self, least: int, most: int | None, usual: int) -> int:
        """From `least` to `most` if that is small, else to about `usual`."""
        top = most if most is not None and most <= 16 else max(usual, least)
        return least + self.pick(top - least + 1)

    def integer(self, low: int, high: int) -> int:
        nearest = min(max(low, 0), high)
        style = 0 if high - low <= 32 else self.pick(4)
        if style == 2:
            edges = [edge + step for edge in (1 << 7, 1 << 8, 1 << 15, 1 << 16, 1 << 31, 1 << 32) for step in (-1, 0)]
            return self.choice([n for n in (high, low, -1, high - 1, low + 1, *edges) if low <= n <= high])
        if style < 2:
            low, high = max(low, nearest - 16 * (2 - style)), min(high, nearest + 16 * (2 - style))
        step = self.pick(high - low + 1)
        return nearest + step if step <= high - nearest else high - step

    def boolean(self) -> bool:
        return bool(self.pick(2))

    def choice(self, options: Sequence[T]) -> T:
        return options[self.pick(len(options))]

    def variant(self, axis: str, options: Sequence[T], label: Callable[[T], object] = str) -> T:
        labels = [str(label(option)) for option in options]
        self.offered.setdefault(axis, set()).update(labels)
        allowed = [option for option, text in zip(options, labels, strict=True) if self.scope.allows(axis, text)]
        if not allowed:
            raise OutOfScope(axis)
        option = self.choice(allowed)
        self.tags.setdefault(axis, set()).add(str(label(option)))
        return option

    def count(self, most: int | None = None, least: int = 0) -> int:
        usual = least if self.exhausted else self._few(least, most, 4)
        return self.large("count", most, least) or usual

    def size(self, most: int | None = None, least: int = 1) -> int:
        usual = self._few(least, most, 5)
        return self.large("size", most, least) or usual

    def real(self, finite: bool = False) -> float:
        if self.boolean():
            value: float = struct.unpack("<f", self.binary(4))[0]
            if math.isfinite(value):
                return value
        return self.choice(_REALS if finite else (*_REALS, math.inf, -math.inf, math.nan))

    def binary(self, size: int) -> bytes:
        if size <= 2:
            return self.pick(1 << 8 * size).to_bytes(size)
        seed = self.pick(1 << 16)
        return bytes([(0, 255)[seed]]) * size if seed < 2 else random.Random(seed).randbytes(size)

    def _letters(self, alphabet: str | None) -> str:
        letters = alphabet or _ALPHABET
        return "".join(filter(str.isascii, letters)) if self.ascii else letters

    def text(self, alphabet: str | None = None, least: int = 0, most: int | None = None) -> str:
        letters, length = self._letters(alphabet), self._few(least, most, 8)
        number = self.pick(len(letters) ** length)
        text = "".join(letters[number // len(letters) ** place % len(letters)] for place in range(length))
        if size := self.large("text", most, least):
            text += letters[0] * (size - len(text.encode()))
        if most is not None:
            text = text.encode()[:most].decode(errors="ignore").ljust(least, letters[0])
        return text

    def names(self, count: int, alphabet: str | None = None, most: int | None = None) -> list[str]:
        names: dict[str, None] = {}
        narrow = [letter for letter in self._letters(alphabet) if letter.isascii()]
        for _ in range(count):
            name = self.text(alphabet, 1, most)
            # Counting in the alphabet always reaches a free name, whatever the picks are.
            number = 0
            while name in names:
                name, number = _numeral(number, narrow), number + 1
            names[name] = None
        return list(names)

    def shape(self, least_rank: int = 0, most_rank: int | None = None, least: int = 0) -> tuple[int, ...]:
        rank = self._few(least_rank, 4 if most_rank is None else min(most_rank, max(4, least_rank)), 4)
        shape: list[int] = []
        for _ in range(self.large("rank", most_rank, least_rank) or rank):
            sizes = (1, 2, 3, 4, 5, 2, 3, 7, 0) if math.prod(filter(None, shape)) < 24 else (1,)
            shape.append(max(self.choice(sizes), least))
        if shape and (size := self.large("size", None)):
            shape = [max(1, least)] * len(shape)
            shape[self.pick(len(shape))] = size
        return tuple(shape)

    def array(self, dtype: DTypeLike, shape: Sequence[int], finite: bool = False) -> Array:
        dtype, size = codecs.dtype_of(dtype), math.prod(shape)
        if dtype.kind in "OU":
            tape = Drawing(Tape(self.pick(1 << 16) or None), self.scope)
            texts = [tape.text() for _ in range(size)]  # numpy cuts each to the width of a `U` dtype
            return np.array(texts if dtype.kind == "U" else [text.encode() for text in texts], dtype).reshape(shape)
        name = codecs.name_of(dtype)
        raw = np.frombuffer(self.binary(size * dtype.itemsize), np.uint8)
        bits = 1 if name == "bool" else min(codecs.BITS.get(name, 8), 8)
        array: Array = np.ndarray(shape, dtype, raw & (1 << bits) - 1)
        if codecs.kind_of(name) in ("float", "complex"):
            with np.errstate(all="ignore"):
                if self.boolean():  # values of an ordinary size; random bits are mostly huge or tiny
                    array[...] = (np.frombuffer(self.binary(size), np.int8) / 32).astype(dtype).reshape(shape)
                if finite:
                    array[~np.isfinite(array)] = 1
        return array

    @contextmanager
    def at(self, path: str, overridden: Mapping[str, Callable[[], object]] | None = None) -> Iterator[None]:
        """Draw for the field at `path`."""
        outer = self.path, self.overridden
        self.path, self.overridden = path, self.overridden if overridden is None else overridden
        try:
            yield
        finally:
            self.path, self.overridden = outer

    def member(self, name: str, make: Callable[[], T]) -> T:
        path = f"{self.path}.{name}".removeprefix(".")
        override = self.overridden.get(path)
        # An override may draw a dialect's values itself, and must not meet itself there.
        with self.at(path, {} if override else None):
            return cast(T, override()) if override else make()

    def value(self, schema: fields.Schema, overrides: Mapping[str, object] | None = None, **params: object) -> object:
        """`values.SchemaDrawing` has it, since the rules that it needs are built on this class."""
        raise NotImplementedError


def _caller() -> str:
    """The line outside this module that is drawing. It tells a format's own draws apart, as paths do for fields."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    return f"{frame.f_code.co_name}:{frame.f_lineno}"


def _numeral(number: int, digits: Sequence[str]) -> str:
    higher, digit = divmod(number, len(digits))
    return (_numeral(higher - 1, digits) if higher else "") + digits[digit]
