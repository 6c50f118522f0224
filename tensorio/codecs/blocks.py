"""Running a numeric kernel in blocks that stay in the cache, on all cores when there are many."""

from __future__ import annotations

import threading
from collections.abc import Callable

import numpy as np

from tensorio.codecs.base import Array
from tensorio.host import threads

BLOCK = 1 << 16
_RUN = 16
"""Blocks per job. Less work than that does not pay for starting a thread."""


class _Scratch(threading.local):
    """A block of 8-byte values for each thread. A new temporary of that size would be paged in on every call."""

    def __init__(self) -> None:
        self.doubles: Array = np.empty(BLOCK, np.float64)
        self.indexes: Array = self.doubles.view(np.intp)
        self.words: Array = self.doubles.view(np.uint32).reshape(2, BLOCK)


scratch = _Scratch()

# Until glibc has freed something large, it hands a kernel's temporaries back to the system after each block and pages
# them in again for the next, which doubles a job's time. See M_MMAP_THRESHOLD in mallopt(3).
np.empty(8 << 20, np.uint8)


def in_blocks(count: int, kernel: Callable[[slice], object], block: int = BLOCK) -> None:
    """Call `kernel` with slices that cover `range(count)`. Calls may run at the same time."""

    def run(starts: range) -> None:
        for start in starts:
            kernel(slice(start, start + block))

    starts = range(0, count, block)
    jobs = [starts[first : first + _RUN] for first in range(0, len(starts), _RUN)]
    threads.spread(run, jobs, threads.CORES if len(starts) >= 2 * _RUN else 1)
