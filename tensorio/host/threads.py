"""Spread work over the cores. numpy and file writes release the GIL, so plain threads do."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")
R = TypeVar("R")

CORES = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_NAME = "tensorio-worker"
_POLL = 0.05
"""The seconds of one wait. On Windows, Ctrl-C is noticed only between two."""
_GIVEN_UP: ContextVar[tuple[threading.Event, ...]] = ContextVar("given_up", default=())
"""An event for each caller that this thread works for, which is set once it no longer wants the result."""


def spread(work: Callable[[T], R], jobs: Sequence[T], workers: int = CORES) -> list[R]:
    """The result of `work` for every job, in order. Raises the error of the earliest job that failed.

    Threads live only for the call, which makes this safe across `fork`. A call from inside a job starts none.
    """
    if len(jobs) < 2 or workers < 2 or threading.current_thread().name.startswith(_NAME):
        return [work(job) for job in jobs]
    from concurrent.futures import ThreadPoolExecutor

    given_up = threading.Event()
    events = (*_GIVEN_UP.get(), given_up)
    with ThreadPoolExecutor(min(workers, len(jobs)), _NAME, _GIVEN_UP.set, (events,)) as pool, ExitStack() as stack:
        stack.callback(given_up.set)  # or after Ctrl-C the pool would wait for workers that wait for a server
        if len(jobs) <= workers:  # the caller takes one job, which for a short one is as quick as waiting for a thread
            others = pool.map(work, jobs[1:])
            return [work(jobs[0]), *others]
        return list(pool.map(work, jobs))  # an error cancels the jobs that have not started


def started(work: Callable[[], R]) -> Future[R]:
    """Run `work` on a thread that the process does not wait for. Cancelling the future ends any `wait` in it."""
    from concurrent.futures import Future, InvalidStateError

    future: Future[R] = Future()
    given_up = threading.Event()
    future.add_done_callback(lambda _: given_up.set())

    def run() -> None:
        _GIVEN_UP.set((given_up,))
        with suppress(InvalidStateError):  # it was cancelled
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wait(future: Future[R]) -> None:
    """Wait until a future is done. Raises `CancelledError` if the caller that this thread works for gives up first."""
    from concurrent import futures

    while not future.done():
        if any(event.is_set() for event in _GIVEN_UP.get()):
            raise futures.CancelledError
        futures.wait([future], _POLL)


def results(futures: Sequence[Future[R]]) -> list[R]:
    """The result of each future. After an error or an interruption, the others are cancelled."""
    found = []
    try:
        for future in futures:
            wait(future)
            found.append(future.result())
    finally:
        for future in futures:
            future.cancel()
    return found


def batches(items: Sequence[T], size: Callable[[T], int], target: int) -> Iterator[Sequence[T]]:
    """Runs of neighbouring items whose sizes add up to about `target`, so that a job is worth handing over."""
    start = total = 0
    for stop, item_size in enumerate(map(size, items), 1):
        total += item_size
        if total >= target or stop == len(items):
            yield items[start:stop]
            start, total = stop, 0
