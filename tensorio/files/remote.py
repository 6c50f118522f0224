"""Files for which each read is a request. What matters then is to ask seldom, and for several things at a time."""

from __future__ import annotations

import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import NamedTuple

from tensorio.files.ranges import Bytes, File
from tensorio.host import threads
from tensorio.schemas import fields

AT_ONCE = 16
"""How many small requests are under way at a time."""
_CHUNK = 1 << 23
"""The most bytes of one request."""
_AHEAD = 7 * _CHUNK
"""The bytes that are being fetched before they are needed."""
_MOST_HELD = _AHEAD + 7 * _CHUNK
"""Room for what is ahead, and for a turn that is still being read."""
_TURN = 4 * _CHUNK
"""Neighbours are fetched together only if a job needs them within so many bytes of each other."""
_GAP = 1 << 14
"""Ranges with no more between them are fetched as one."""
_SMALL = 1 << 16
_HEADER_SHARE = 0.018
"""Guessing where a header ends fetches no more than this share of the file, unless the header is larger."""
_START = itemgetter(0)


class Remote(File):
    is_remote = True
    least_window = 1 << 12
    most_kept = 1 << 26

    def __init__(
        self, label: str, size: int, fetch: Callable[[int, int], bytes | memoryview], first: int, tag: object = None
    ) -> None:
        super().__init__(label, size)
        self._tag = tag
        """What the server calls this version of the file."""
        self._fetch = fetch
        self._first = first
        self._guessed = 0
        self.schedule: Schedule | None = None

    @property
    def version(self) -> object:
        return self.size, self._tag

    def fetch(self, start: int, stop: int) -> memoryview:
        parts = []
        while start < stop:  # a server may send less than it is asked for
            parts.append(self._fetch(start, stop))
            if not 0 < len(parts[-1]) <= stop - start:
                raise self.changed()
            start += len(parts[-1])
        return memoryview(parts[0] if len(parts) == 1 else b"".join(parts))

    def fill(self, start: int, memory: Bytes) -> None:
        def fetch_part(first: int) -> None:
            part = self.fetch(start + first, start + min(first + _CHUNK, len(memory)))
            memory[first : first + len(part)] = part

        done, schedule = 0, self.schedule
        while schedule and done < len(memory) and (part := schedule.take(self, start + done, len(memory) - done)):
            memory[done : done + len(part)] = part
            done += len(part)
        threads.spread(fetch_part, range(done, len(memory), _CHUNK), _AHEAD // _CHUNK)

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
        if self.schedule and (left := self.schedule.left_at(self, start)):
            return min(left, 1 << 20)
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
        buffers = threads.spread(lambda extent: self.fetch(*extent), merged, AT_ONCE)
        for (start, _), buffer in zip(merged, buffers, strict=True):
            self.keep(start, buffer)


def _merged(extents: Iterable[tuple[int, int]], gap: int) -> list[tuple[int, int]]:
    """Sorted ranges, with neighbours joined and long ones cut, so that each suits one request."""
    runs: list[list[int]] = []
    for start, stop in extents:
        if runs and start <= runs[-1][1] + gap:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    return [(first, min(first + _CHUNK, stop)) for start, stop in runs for first in range(start, stop, _CHUNK)]


class _Wanted(NamedTuple):
    start: int
    stop: int
    number: int
    """Its place in the order of use."""
    turn: int


@dataclass(eq=False)
class _Chunk:
    file: Remote
    start: int
    stop: int
    number: int = sys.maxsize
    """Its place in the order of use."""
    unread: int = 0
    """How many of its wanted bytes have not been taken yet."""
    result: Future[memoryview] | None = None
    started: bool = False


def _pieces(file: Remote, wanted: list[_Wanted]) -> list[tuple[int, _Chunk]]:
    """Where each stretch of a file's wanted bytes starts, and the chunk that brings it, in the file's order."""
    turns: dict[int, list[_Wanted]] = {}
    reached = 0
    for each in sorted(wanted):
        if each.stop > reached:  # tensors may share their bytes
            turns.setdefault(each.turn, []).append(each._replace(start=reached) if each.start < reached else each)
            reached = each.stop
    pieces = []
    for group in turns.values():
        chunks = [_Chunk(file, *extent) for extent in _merged((each[:2] for each in group), _GAP)]
        starts = [chunk.start for chunk in chunks]
        for start, stop, number, _ in group:
            for chunk in chunks[bisect_right(starts, start) - 1 : bisect_right(starts, stop - 1)]:
                chunk.unread += min(stop, chunk.stop) - max(start, chunk.start)
                chunk.number = min(chunk.number, number)
                pieces.append((max(start, chunk.start), chunk))
    return sorted(pieces, key=_START)


class Schedule:
    """Fetches known ranges shortly before they are read, and drops each soon after it has been.

    They are expected roughly in the order given. One that is read far too late is fetched anew by its file.
    """

    def __init__(self, regions: Iterable[fields.Region], progress: Callable[[int, int], object] | None) -> None:
        by_file: dict[Remote, list[_Wanted]] = {}
        total = 0
        for number, region in enumerate(regions):
            assert isinstance(region.file, Remote)
            wanted = _Wanted(region.start, region.start + region.size, number, total // _TURN)
            by_file.setdefault(region.file, []).append(wanted)
            total += region.size
        self.files = {file: _pieces(file, wanted) for file, wanted in by_file.items()}
        chunks = {chunk for pieces in self.files.values() for _, chunk in pieces}
        self._chunks = sorted(chunks, key=lambda chunk: (chunk.number, chunk.start))
        for number, chunk in enumerate(self._chunks):
            chunk.number = number
        self._held: dict[_Chunk, None] = {}
        self._held_size = 0
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(AT_ONCE)
        self._progress, self._done, self._total = progress, 0, sum(chunk.unread for chunk in self._chunks)

    def _chunk_at(self, file: Remote, position: int) -> _Chunk | None:
        pieces = self.files.get(file, [])
        index = bisect_right(pieces, position, key=_START)
        if index and position < (chunk := pieces[index - 1][1]).stop and (chunk.result or not chunk.started):
            return chunk
        return None

    def left_at(self, file: Remote, position: int) -> int:
        chunk = self._chunk_at(file, position)
        return chunk.stop - position if chunk else 0

    def take(self, file: Remote, position: int, size: int) -> memoryview | None:
        """Up to `size` bytes from a position, or None if they are not scheduled, or no longer."""
        with self._lock:
            chunk = self._chunk_at(file, position)
            if chunk is None:
                return None
            self._start_from(chunk)
            result, size = chunk.result, min(size, chunk.stop - position)
            self._done += min(size, chunk.unread)
            chunk.unread -= min(size, chunk.unread)
        assert result is not None
        part = result.result()[position - chunk.start : position - chunk.start + size]
        if self._progress:
            self._progress(self._done, self._total)
        return part

    def _start_from(self, first: _Chunk) -> None:
        ahead = 0
        for chunk in self._chunks[first.number : first.number + AT_ONCE]:
            if not chunk.started:
                chunk.started, chunk.result = True, self._pool.submit(chunk.file.fetch, chunk.start, chunk.stop)
                self._held[chunk] = None
                self._held_size += chunk.stop - chunk.start
            ahead += chunk.stop - chunk.start
            if ahead > _AHEAD:
                break
        # What has been read goes first, but not at once: a checksum, or a neighbour's window, reads bytes twice.
        while self._held_size > _MOST_HELD:
            read = (chunk for chunk in self._held if not chunk.unread)
            dropped = next(chunk for chunk in chain(read, self._held) if chunk is not first)
            dropped.result = None
            del self._held[dropped]
            self._held_size -= dropped.stop - dropped.start

    def close(self) -> None:
        with self._lock:  # another thread may be reading the same model
            self.files = {}
        self._pool.shutdown(cancel_futures=True)
        self._held.clear()


@contextmanager
def scheduled(
    payloads: Iterable[fields.Payload], progress: Callable[[int, int], object] | None, small_first: bool
) -> Iterator[None]:
    """Have the remote parts of these payloads fetched ahead of their use."""
    parts = fields.Rope(payloads).parts
    regions = [part for part in parts if isinstance(part, fields.Region) and isinstance(part.file, Remote)]
    # What came with the header is not fetched again.
    regions = [r for r in regions if isinstance(r.file, Remote) and r.file.kept_at(r.start, r.size) is None]
    schedule = Schedule(sorted(regions, key=lambda r: r.size > _SMALL) if small_first else regions, progress)
    try:
        for file in schedule.files:
            file.schedule = schedule
        yield
    finally:
        for file in schedule.files:
            file.schedule = None
        schedule.close()
