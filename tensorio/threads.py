"""Spread work over the cores. numpy and file writes release the GIL, so plain threads do."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

CORES = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_state = threading.local()


def spread(work: Callable[[T], object], jobs: Sequence[T]) -> None:
    """Call `work` on every job, the caller taking part. Raises the error of the earliest job that failed.

    Threads live only for the call, which makes this safe across `fork`. A call from inside a job starts none.
    """
    if len(jobs) < 2 or CORES < 2 or getattr(_state, "busy", False):
        for job in jobs:
            work(job)
        return
    queue = enumerate(jobs)
    errors: dict[int, BaseException] = {}

    def drain() -> None:
        _state.busy, number = True, -1
        try:
            for number, job in queue:  # noqa: B007
                if errors:
                    break
                work(job)
        except BaseException as error:
            errors[number] = error
        finally:
            _state.busy = False

    helpers = [threading.Thread(target=drain) for _ in range(min(CORES, len(jobs)) - 1)]
    for helper in helpers:
        helper.start()
    drain()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors[min(errors)]


def batches(items: Sequence[T], size: Callable[[T], int], target: int) -> Iterator[Sequence[T]]:
    """Runs of neighbouring items whose sizes add up to about `target`, so that a job is worth handing over."""
    start = total = 0
    for stop, item_size in enumerate(map(size, items), 1):
        total += item_size
        if total >= target or stop == len(items):
            yield items[start:stop]
            start, total = stop, 0
