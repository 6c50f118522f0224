"""Files for which each read is a request. What matters then is to ask seldom, and for several things at a time."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from tensorio.files.ranges import Bytes, File
from tensorio.host import threads
from tensorio.schemas import fields

AT_ONCE = 16
"""How many requests to one folder are under way at a time."""
_CHUNK = 1 << 23
"""The most bytes of one request."""
_BATCH = 2 * _CHUNK
"""A job's ranges are fetched in batches of about so many bytes. Neighbours within a batch share a request."""
_BATCHES_AHEAD, _BATCHES_HELD = 2, 6
_GAP = 1 << 14
"""Ranges with no more between them are fetched as one."""
_SMALL = 1 << 16
_HEADER_SHARE = 0.018
"""Guessing where a header ends fetches no more than this share of the file, unless the header is larger."""


class Remote(File):
    is_remote = True
    least_window = 1 << 12
    most_kept = 1 << 26

    def __init__(
        self, label: str, size: int, request: Callable[[int, memoryview], Future[None]], first: int, tag: object = None
    ) -> None:
        super().__init__(label, size)
        self._tag = tag
        """What the server calls this version of the file."""
        self.request = request
        """Starts to fill memory with the bytes at a position."""
        self._first = first
        self._guessed = 0
        self.schedule: Schedule | None = None

    @property
    def version(self) -> object:
        return self.size, self._tag

    def fill(self, start: int, memory: Bytes) -> None:
        done, schedule = 0, self.schedule
        while schedule and done < len(memory) and (part := schedule.take(self, start + done, len(memory) - done)):
            memory[done : done + len(part)] = part
            done += len(part)
        rest = range(done, len(memory), _CHUNK)
        threads.results([self.request(start + first, memory.data[first : first + _CHUNK]) for first in rest])

    def keep(self, start: int, buffer: memoryview) -> None:
        super().keep(start, buffer)
        self._guessed += len(buffer)

    def window(self, start: int, least: int) -> tuple[memoryview, int]:
        # A directory at the end of a file, and the tables of a FlatBuffer, are read from back to front.
        last = self._last_read
        if last and not (self.schedule or self.kept_at(start, least)):
            if start >= (tail := self.size - min(self._spare() // 2, _SMALL)):
                self.prefetch([(tail, self.size)])
            elif last.start - self.small <= start < last.start:
                stop = max(start + least, min(last.start + self.least_window, last.stop))
                self.prefetch([(max(min(start, last.start - self._grown(last)), 0), stop)])
        return super().window(start, least)

    def _spare(self) -> int:
        """What is left of the share for headers."""
        return max(int(_HEADER_SHARE * self.size) - self._guessed, 0)

    def _read_ahead(self, start: int) -> int:
        if self.schedule and (chunk := self.schedule.chunk_at(self, start)):
            return min(chunk.stop - start, 1 << 20)
        last = self._last_read
        if not last:
            return self._first
        if last.start <= start <= last.stop + self.small:
            return self._grown(last)
        # Small tensors and their headers tend to follow a large one, and skipping it has saved enough for them.
        return max(min((start - last.stop) // 100, _SMALL, self._spare()), self.least_window)

    def _grown(self, last: range) -> int:
        """The size of a window that goes on from the last one."""
        if (spare := self._spare()) >= self.least_window:
            return min(3 * len(last), spare, 2 * _CHUNK)
        # Beyond its share, a header in one piece is fetched in few requests, and any other with little waste.
        in_one_piece = self._guessed >= last.stop
        return min(len(last) * (12 if in_one_piece else 5) // 4, 2 * _CHUNK)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        wanted = sorted((start, min(stop, self.size)) for start, stop in ranges if 0 <= start < min(stop, self.size))
        missing = [(start, stop) for start, stop in wanted if self.kept_at(start, stop - start) is None]
        # Gaps are bridged only as far as the share for headers allows.
        spare = self._spare() // max(len(missing), 1)
        merged = _merged(missing, max(min(spare, _SMALL), 256))
        buffers = {start: np.empty(stop - start, np.uint8).data for start, stop in merged}
        threads.results([self.request(start, buffer) for start, buffer in buffers.items()])
        for start, buffer in buffers.items():
            self.keep(start, buffer.toreadonly())


def _merged(extents: Iterable[tuple[int, int]], gap: int) -> list[tuple[int, int]]:
    """Sorted ranges, with neighbours joined and long ones cut, so that each suits one request."""
    runs: list[list[int]] = []
    for start, stop in extents:
        if runs and start <= runs[-1][1] + gap:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    return [(first, min(first + _CHUNK, stop)) for start, stop in runs for first in range(start, stop, _CHUNK)]


@dataclass(eq=False)
class _Chunk:
    """The range of one request."""

    file: Remote
    start: int
    stop: int
    batch: int
    fetch: tuple[Future[None], memoryview] | None = None
    was_read: bool = False


class Schedule:
    """Fetches known ranges shortly before they are read, and holds only the latest few batches of them.

    They are expected roughly in the order given. One that is read far too late is fetched anew by its file.
    """

    def __init__(self, ranges: list[tuple[Remote, int, int]], progress: Callable[[int, int], object] | None) -> None:
        self.files: dict[Remote, list[tuple[int, _Chunk]]] = {}
        """Where each stretch of a file's wanted bytes starts, and the chunk that brings it, in the file's order."""
        self._waiting: dict[int, list[_Chunk]] = {}
        self._held: deque[list[_Chunk]] = deque()
        cut = [(file, *extent) for file, start, stop in ranges for extent in _merged([(start, stop)], 0)]
        for number, batch in enumerate(threads.batches(cut, lambda each: each[2] - each[1], _BATCH)):
            by_file: dict[Remote, list[tuple[int, int]]] = {}
            for file, start, stop in batch:
                by_file.setdefault(file, []).append((start, stop))
            for file, extents in by_file.items():
                self._add(file, sorted(extents), number)
        for stretches in self.files.values():
            stretches.sort(key=itemgetter(0))
        self._lock = threading.Lock()
        self._progress, self._done = progress, 0
        self._total = sum(chunk.stop - chunk.start for batch in self._waiting.values() for chunk in batch)

    def _add(self, file: Remote, extents: list[tuple[int, int]], batch: int) -> None:
        chunks = [_Chunk(file, start, stop, batch) for start, stop in _merged(extents, _GAP)]
        self._waiting.setdefault(batch, []).extend(chunks)
        # Each range has an entry of its own, since the gap before it may belong to another batch.
        starts = [chunk.start for chunk in chunks]
        entries = {*starts, *(start for start, _ in extents)}
        self.files.setdefault(file, []).extend((start, chunks[bisect_right(starts, start) - 1]) for start in entries)

    def chunk_at(self, file: Remote, position: int) -> _Chunk | None:
        stretches = self.files.get(file, [])
        index = bisect_right(stretches, position, key=itemgetter(0))
        if index and position < (chunk := stretches[index - 1][1]).stop:
            return chunk if chunk.fetch or chunk.batch in self._waiting else None
        return None

    def take(self, file: Remote, position: int, size: int) -> memoryview | None:
        """Up to `size` bytes from a position, or None if they are not scheduled, or no longer."""
        with self._lock:
            if (chunk := self.chunk_at(file, position)) is None:
                return None
            for number in range(chunk.batch, chunk.batch + _BATCHES_AHEAD + 1):
                self._start(self._waiting.pop(number, []))
            fetch = chunk.fetch
            self._done += 0 if chunk.was_read else chunk.stop - chunk.start
            chunk.was_read = True
            self._drop_beyond(_BATCHES_HELD)
        assert fetch is not None
        future, memory = fetch
        threads.wait(future)
        if future.cancelled():  # by another thread that reads the same model
            return None
        future.result()
        if self._progress:
            self._progress(self._done, self._total)
        return memory[position - chunk.start :][:size]

    def _start(self, batch: list[_Chunk]) -> None:
        for chunk in batch:
            memory = np.empty(chunk.stop - chunk.start, np.uint8).data
            chunk.fetch = chunk.file.request(chunk.start, memory), memory
        if batch:
            self._held.append(batch)

    def _drop_beyond(self, count: int) -> None:
        while len(self._held) > count:
            for chunk in self._held.popleft():
                if chunk.fetch:
                    chunk.fetch[0].cancel()
                chunk.fetch = None

    def close(self) -> None:
        with self._lock:
            self._waiting.clear()
            self._drop_beyond(0)


@contextmanager
def scheduled(
    payloads: Iterable[fields.Payload], progress: Callable[[int, int], object] | None, small_first: bool
) -> Iterator[None]:
    """Have the remote parts of these payloads fetched ahead of their use."""
    regions = [part for part in fields.Rope(payloads).parts if isinstance(part, fields.Region)]
    if small_first:
        regions.sort(key=lambda region: region.size > _SMALL)
    # What came with the header is not fetched again, and neither are the bytes that tied tensors share.
    ranges = dict.fromkeys(
        (region.file, region.start, region.start + region.size)
        for region in regions
        if isinstance(region.file, Remote) and region.file.kept_at(region.start, region.size) is None
    )
    schedule = Schedule(list(ranges), progress)
    try:
        for file in schedule.files:
            file.schedule = schedule
        yield
    finally:
        for file in schedule.files:
            file.schedule = None
        schedule.close()
