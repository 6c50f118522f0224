"""Where examples get their randomness: a sequence of small integers, in which 0 is always the simplest option."""

from __future__ import annotations

import math
import random
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.fuzz import values
from tensorio.schemas import fields

T = TypeVar("T")
Pick = Callable[[int], int]
"""Given n, a number from 0 to n - 1."""

_LARGE = 400
"""After this many picks an example stops growing."""
_MOST_PICKS = 900
"""Beyond this many picks, one more stands for all the rest, since hypothesis allows only so many."""
_DEEP = 3
_ALPHABET = "abcxyz019_./-: é層😀\"'<>&\\"
_REALS = (0.0, 1.0, -1.0, 0.5, -0.0, 2.0**-149, 2.0**-126, 65504.0, 3.4028234663852886e38, -3.4028234663852886e38)


class Tape:
    """Picks that are recorded. They come from a seed, or replay `picks` and go on with zeros."""

    def __init__(self, seed: int | str | None = None, picks: Sequence[int] = ()) -> None:
        self._random = None if seed is None else random.Random(seed)
        self._replayed = iter(picks)
        self.picks: list[int] = []
        self.items: list[tuple[int, int, int]] = []
        """For items of lists, as positions in `picks`: the list's count, the item's start and the item's end."""

    def __call__(self, options: int) -> int:
        if self._random:  # not randrange, whose sequence may change between Python versions
            pick = self._random.getrandbits(options.bit_length() + 16) % options
        else:
            pick = min(next(self._replayed, 0), options - 1)
        self.picks.append(pick)
        return pick


class Drawing:
    """Implements `fields.Draw` on top of a `Pick`."""

    def __init__(self, pick: Pick, unusual: bool = False) -> None:
        self._pick = pick
        self.unusual = unusual
        self.spent = 0
        self.depth = 0
        """How many recursive fields enclose the one being drawn."""

    def pick(self, options: int) -> int:
        if options < 2:
            return 0
        self.spent += 1
        if self.spent == _MOST_PICKS:
            self._pick = Tape(self._pick(1 << 16) or None)
        return self._pick(options)

    def listed(self, item: Callable[[], object], most: int) -> None:
        """Make up to `most` items, noting on a tape where each lies, so that a shrinker can take it out."""
        tape = self._pick if isinstance(self._pick, Tape) else Tape()
        counted_at = len(tape.picks)
        for _ in range(self.count(most)):
            start = len(tape.picks)
            item()
            tape.items.append((counted_at, start, len(tape.picks)))

    @property
    def exhausted(self) -> bool:
        return self.spent > _LARGE or self.depth > _DEEP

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

    def count(self, most: int = 4, least: int = 0) -> int:
        return least if self.exhausted else least + self.pick(most - least + 1)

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

    def text(self, alphabet: str | None = None, least: int = 0, most: int = 8) -> str:
        letters = alphabet or _ALPHABET
        length = least + self.pick(most - least + 1)
        number = self.pick(len(letters) ** length)
        return "".join(letters[number // len(letters) ** place % len(letters)] for place in range(length))

    def names(self, count: int, alphabet: str | None = None) -> list[str]:
        names: dict[str, None] = {}
        for _ in range(count):
            name = self.text(alphabet, least=1)
            while name in names:
                name += (alphabet or _ALPHABET)[0]
            names[name] = None
        return list(names)

    def shape(self, least_rank: int = 0, most_rank: int = 4, least: int = 0) -> tuple[int, ...]:
        shape: list[int] = []
        for _ in range(least_rank + self.pick(most_rank - least_rank + 1)):
            sizes = (1, 2, 3, 4, 5, 2, 3, 7, 0) if math.prod(shape) < 24 else (1,)
            shape.append(max(self.choice(sizes), least))
        return tuple(shape)

    def array(self, dtype: Any, shape: Sequence[int], finite: bool = False) -> Array:
        dtype, size = codecs.dtype_of(dtype), math.prod(shape)
        if dtype.kind in "OU":
            tape = Drawing(Tape(self.pick(1 << 16) or None))
            texts = [tape.text(most=dtype.itemsize // 4 if dtype.kind == "U" else 8) for _ in range(size)]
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

    def member(self, name: str, make: Callable[[], T]) -> T:
        return make()

    def value(self, schema: fields.Schema, overrides: Mapping[str, Any] | None = None, **params: Any) -> Any:
        return values.generate(self, schema, overrides or {}, params)
