"""Where examples get their randomness: a sequence of small integers, in which 0 is always the simplest option."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence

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
