"""Files for which each read is a request. What matters then is to ask seldom, and for several things at a time."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from tensorio.files.ranges import Bytes, File
from tensorio.host import threads
from tensorio.schemas import fields

AT_ONCE = 16
"""How many small requests are under way at a time."""
_CHUNK = 1 << 23
"""The most bytes of one request."""
_AHEAD = 5 * _CHUNK
"""The bytes that are being fetched before they are needed."""
_MOST_HELD = 12 * _CHUNK
_GAP = 1 << 14
"""Ranges with no more between them are fetched as one."""
_SMALL = 1 << 16
_HEADER_SHARE = 0.018
"""Guessing where a header ends fetches no more than this share of the file, unless the header is larger."""


class Remote(File):
    distant = True
    least_window = 1 << 12
    most_kept = 1 << 26

    def __init__(self, label: str, size: int, fetch: Callable[[int, int], bytes], first: int) -> None:
        super().__init__(label, size)
        self._fetch = fetch
        self._first = first
        self._guessed = 0
        self.schedule: Schedule | None = None

    def fetch(self, start: int, stop: int) -> memoryview:
        parts = []
        while start < stop:  # a server may send less than it is asked for
            parts.append(self._fetch(start, stop))
            if not 0 < len(parts[-1]) <= stop - start:
                raise self.changed()
            start += len(parts[-1])
        return memoryview(b"".join(parts))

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

    def _read_ahead(self, start: int) -> int:
        if self.schedule and (left := self.schedule.left_at(self, start)):
            return min(left, 1 << 20)
        last = self._last_read
        if not last:
            return self._first
        if not last.start <= start <= last.stop + self.small:
            return self.least_window
        allowed = int(_HEADER_SHARE * self.size) - self._guessed
        # Beyond its share, a header in one piece is fetched in few requests, and any other with little waste.
        in_one_piece = self._guessed >= last.stop
        ahead = (
            min(3 * len(last), allowed)
            if allowed >= self.least_window
            else len(last) * (12 if in_one_piece else 5) // 4
        )
        return min(ahead, 2 * _CHUNK)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        wanted = sorted((start, min(stop, self.size)) for start, stop in ranges if 0 <= start < min(stop, self.size))
        missing = [(start, stop) for start, stop in wanted if self.kept_at(start, stop - start) is None]
        # Gaps are bridged only as far as the share for headers allows.
        spare = max(int(_HEADER_SHARE * self.size) - self._guessed, 0) // max(len(missing), 1)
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


@dataclass(eq=False)
class _Chunk:
    file: Remote
    start: int
    stop: int
    unread: int
    """How many of its wanted bytes have not been taken yet."""
    number: int = 0
    result: Future[memoryview] | None = None
    started: bool = False


class Schedule:
    """Fetches known ranges shortly before they are read, and drops each once it has been.

    They are expected roughly in order. One that is read again, or far too late, is fetched anew by its file.
    """

    def __init__(self, groups: list[list[fields.Region]], progress: Callable[[int, int], object] | None) -> None:
        self._chunks: list[_Chunk] = []
        self._by_file: list[dict[Remote, list[_Chunk]]] = []
        for regions in groups:
            by_file: dict[Remote, list[tuple[int, int]]] = {}
            for region in regions:
                assert isinstance(region.file, Remote)
                by_file.setdefault(region.file, []).append((region.start, region.start + region.size))
            self._by_file.append({file: self._add(file, sorted(extents)) for file, extents in by_file.items()})
        self.files = {chunk.file for chunk in self._chunks}
        self._held: dict[_Chunk, None] = {}
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(AT_ONCE)
        self._progress, self._done, self._total = progress, 0, sum(chunk.unread for chunk in self._chunks)

    def _add(self, file: Remote, extents: list[tuple[int, int]]) -> list[_Chunk]:
        chunks = [_Chunk(file, start, stop, 0) for start, stop in _merged(extents, _GAP)]
        starts = [chunk.start for chunk in chunks]
        for start, stop in _merged(extents, 0):
            for chunk in chunks[bisect_right(starts, start) - 1 : bisect_right(starts, stop - 1)]:
                chunk.unread += min(stop, chunk.stop) - max(start, chunk.start)
        for chunk in chunks:
            chunk.number = len(self._chunks)
            self._chunks.append(chunk)
        return chunks

    def _chunk_at(self, file: Remote, position: int) -> _Chunk | None:
        for by_file in self._by_file:
            chunks = by_file.get(file, [])
            index = bisect_right(chunks, position, key=lambda chunk: chunk.start)
            if index and position < (chunk := chunks[index - 1]).stop and (chunk.result or not chunk.started):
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
            if not chunk.unread:
                self._drop(chunk)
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
            ahead += chunk.stop - chunk.start
            if ahead > _AHEAD:
                break
        while sum(chunk.stop - chunk.start for chunk in self._held) > _MOST_HELD:
            self._drop(next(chunk for chunk in self._held if chunk is not first))

    def _drop(self, chunk: _Chunk) -> None:
        chunk.result = None
        del self._held[chunk]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._held.clear()


@contextmanager
def scheduled(
    payloads: Iterable[fields.Payload], progress: Callable[[int, int], object] | None, small_first: bool
) -> Iterator[None]:
    """Have the distant parts of these payloads fetched ahead of their use."""
    parts = fields.Rope(payloads).parts
    regions = [part for part in parts if isinstance(part, fields.Region) and isinstance(part.file, Remote)]
    # What came with the header is not fetched again.
    regions = [r for r in regions if isinstance(r.file, Remote) and r.file.kept_at(r.start, r.size) is None]
    limit = _SMALL if small_first else 0
    schedule = Schedule([[r for r in regions if r.size <= limit], [r for r in regions if r.size > limit]], progress)
    try:
        for file in schedule.files:
            file.schedule = schedule
        yield
    finally:
        for file in schedule.files:
            file.schedule = None
        schedule.close()
