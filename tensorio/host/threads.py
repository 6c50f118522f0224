"""Spread work over the cores. numpy and file writes release the GIL, so plain threads do."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CORES = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_NAME = "tensorio-worker"


def spread(work: Callable[[T], R], jobs: Sequence[T], workers: int = CORES) -> list[R]:
    """The result of `work` for every job, in order. Raises the error of the earliest job that failed.

    Threads live only for the call, which makes this safe across `fork`. A call from inside a job starts none.
    """
    if len(jobs) < 2 or workers < 2 or threading.current_thread().name.startswith(_NAME):
        return [work(job) for job in jobs]
    from concurrent.futures import ThreadPoolExecutor

    if len(jobs) <= workers:  # the caller takes one job, which for a short one is as quick as waiting for a thread
        with ThreadPoolExecutor(len(jobs) - 1, _NAME) as pool:
            others = pool.map(work, jobs[1:])
            return [work(jobs[0]), *others]
    with ThreadPoolExecutor(workers, _NAME) as pool:
        return list(pool.map(work, jobs))  # an error cancels the jobs that have not started


def batches(items: Sequence[T], size: Callable[[T], int], target: int) -> Iterator[Sequence[T]]:
    """Runs of neighbouring items whose sizes add up to about `target`, so that a job is worth handing over."""
    start = total = 0
    for stop, item_size in enumerate(map(size, items), 1):
        total += item_size
        if total >= target or stop == len(items):
            yield items[start:stop]
            start, total = stop, 0
