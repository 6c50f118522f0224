"""The choices that examples are made from.

Each comes from a pick: a small integer, of which 0 is always the simplest option.
"""

from __future__ import annotations

import math
import random
import struct
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.fuzz.coverage import Coverage
from tensorio.schemas import fields

Labels: TypeAlias = str | int | Iterable[object] | None
"""One label of a variant, several, or None for all."""
Pick = Callable[[int], int]
"""Given n, a number from 0 to n - 1."""


class Tape:
    """Picks that are recorded. They replay `picks`, and then come from the seed or else are zeros."""

    def __init__(self, seed: int | str | None = None, picks: Sequence[int] = ()) -> None:
        self._random = None if seed is None else random.Random(seed)
        self._replayed = iter(picks)
        self.picks: list[int] = []
        self.items: list[tuple[int, int, int]] = []
        """For items of lists, as positions in `picks`: the list's count, the item's start and the item's end."""

    def __call__(self, options: int) -> int:
        if (pick := next(self._replayed, None)) is not None:
            pick = min(pick, options - 1)
        else:  # not randrange, whose sequence may change between Python versions
            pick = self._random.getrandbits(options.bit_length() + 16) % options if self._random else 0
        self.picks.append(pick)
        return pick


class OutOfSubset(BaseException):
    """An example needs a variant that is ruled out. Not an `Exception`, so that no attempt on the way swallows it."""


class Subset(NamedTuple):
    """Which valid models to make: all that a format has, or the part that one loader supports."""

    unusual: bool = False
    ordinary: bool = False
    runnable: bool = False
    ascii: bool = False
    only: Mapping[str, Collection[str]] = {}
    """The labels that are allowed, for each axis of variants that is narrowed."""
    without: Mapping[str, Collection[str]] = {}
    """The labels that are left out, by axis."""

    @classmethod
    def of(cls, keywords: Mapping[str, Labels]) -> Self:
        """From the keywords that `fuzz.models` documents."""
        axes = {axis: labels for axis, labels in keywords.items() if labels is not None}
        flags = {name: bool(axes.pop(name, False)) for name in ("unusual", "ordinary", "runnable", "ascii")}
        if flags["unusual"] and flags["ordinary"]:
            raise Error("models cannot be both `ordinary` and `unusual`")
        without = labels_by_axis(labels_of(axes.pop("without", ())))
        only = {axis: labels_of(labels) for axis, labels in axes.items() if axis != "large" or labels is not True}
        if axes.get("large") is False:
            only["large"] = []
        return cls(**flags, only=only, without=without)

    def allows(self, axis: str, label: str) -> bool:
        return is_among(label, self.only.get(axis, [label])) and not is_among(label, self.without.get(axis, ()))

    def named(self) -> list[tuple[str, str]]:
        """Each axis and label that the user has named."""
        return [(axis, label) for axis, labels in [*self.only.items(), *self.without.items()] for label in labels]


def is_among(label: str, named: Collection[str]) -> bool:
    """Whether the user has named a label. A suffix may be named without its dot."""
    return label in named or label.removeprefix(".") in named


def labels_by_axis(settings: Iterable[str]) -> dict[str, list[str]]:
    """From settings such as `storage=raw,typed`."""
    found: dict[str, list[str]] = {}
    for setting in settings:
        axis, equals, labels = setting.partition("=")
        if not equals:
            raise Error(f"expected AXIS=LIST, such as storage=raw, not {setting!r}")
        found.setdefault(axis, []).extend(label.strip() for label in labels.split(","))
    return found


def labels_of(labels: object) -> list[str]:
    """Labels as text. A numpy dtype or scalar type stands for its name."""
    several = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    return [label.__name__ if isinstance(label, type) else str(label) for label in several]


EVERYTHING = Subset()

T = TypeVar("T")

_BUDGET = 400
"""After this many picks an example stops growing."""
_BUDGET_PER_ITEM = 60
"""What each item of a large list adds to that."""
_MOST_PICKS = 900
"""Beyond this many picks, one more stands for all the rest, since hypothesis allows only so many."""
_DEEP = 3
_ORDINARY_DTYPES = {"bool", *(f"{kind}{8 << n}" for kind in ("int", "uint") for n in range(4))}
_ORDINARY_DTYPES |= {"float16", "float32", "float64"}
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

    def __init__(self, pick: Pick, subset: Subset = EVERYTHING, stretch: Stretch | None = None) -> None:
        self._pick = pick
        self._stretch = stretch
        self.spent = 0
        self._budget = _BUDGET
        self.subset = subset
        self.unusual, self.ordinary = subset.unusual, subset.ordinary
        self.ascii = subset.ascii or not subset.allows("text", "unicode")
        self.asked_runnable = False
        self.depth = 0
        """How many recursive fields enclose the one being drawn."""
        self.schema: fields.Schema | None = None
        self.path = ""
        """The field of `schema` that is being drawn."""
        self.overridden: Mapping[str, Callable[[], object]] = {}
        """For a dialect's members, by path, what stands in for drawing them."""
        self.labels: dict[str, set[str]] = {}
        """The labels of the variants that were drawn, by axis."""
        self.offered: dict[str, set[str]] = {}
        """Those that could have been."""
        self.overlapping = ""
        """The first `Pointer` whose data could not be put clear of the other fields."""
        self.coverage: Coverage | None = None
        self.quantities: Counter[Quantity] = Counter()
        """How often each thing that could have been large was drawn."""

    @property
    def runnable(self) -> bool:
        self.asked_runnable = True
        return self.subset.runnable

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
        self.offered.setdefault("large", set()).add(kind)
        if not self.subset.allows("large", kind):
            return None
        quantity, stretch = Quantity(kind, self.path or _caller(), self.schema), self._stretch
        self.quantities[quantity] += 1
        if not stretch or quantity not in stretch.quantities or stretch.instance != self.quantities[quantity] - 1:
            return None
        self.labels.setdefault("large", set()).add(kind)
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
        allowed = [option for option, text in zip(options, labels, strict=True) if self.subset.allows(axis, text)]
        if not allowed:
            raise OutOfSubset(axis)
        if self.ordinary and axis not in self.subset.only:
            plain = [option for option in allowed if axis == "dtype" and label(option) in _ORDINARY_DTYPES]
            allowed = plain or allowed[:1]
        option = self.choice(allowed)
        self.labels.setdefault(axis, set()).add(str(label(option)))
        return option

    def feature(self, axis: str, one_in: int = 2) -> bool:
        return self.variant(axis, ["no"] * (one_in - 1) + ["yes"]) == "yes"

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
        if not text.isascii():
            self.labels["text"] = {"unicode"}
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
        # Whole models are checked against the subset too, but one with many tensors would seldom pass.
        if most_rank != 0 and not self.subset.allows("shape", "scalar"):
            least_rank = max(least_rank, 1)
        if not self.subset.allows("shape", "empty"):
            least = max(least, 1)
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
            apart = Drawing(Tape(self.pick(1 << 16) or None), self.subset)
            texts = [apart.text() for _ in range(size)]  # numpy cuts each to the width of a `U` dtype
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
