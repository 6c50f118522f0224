"""Running a numeric kernel in blocks that stay in the cache, on all cores when there are many."""

from __future__ import annotations

from collections.abc import Callable

from tensorio import threads

BLOCK = 1 << 16
_WORTH_A_THREAD = 8


def in_blocks(count: int, kernel: Callable[[slice], object], block: int = BLOCK) -> None:
    """Call `kernel` with slices that cover `range(count)`. Calls may run at the same time."""
    cuts = [slice(start, start + block) for start in range(0, count, block)]
    runs = [cuts[start : start + _WORTH_A_THREAD] for start in range(0, len(cuts), _WORTH_A_THREAD)]
    threads.spread(lambda run: [kernel(cut) for cut in run], runs)
