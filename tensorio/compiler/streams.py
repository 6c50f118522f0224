"""A caller's open file, as generated code needs to see it."""

from __future__ import annotations

import io
from collections.abc import Iterable
from typing import IO

_WINDOW = 1 << 12


class StreamWindows:
    """A seekable stream as the file of a `fields.Region`. Reading leaves its position as it was."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._buffer, self._first = memoryview(b""), 0

    def read(self, start: int, stop: int) -> memoryview:
        if self._first <= start and stop <= self._first + len(self._buffer):
            return self._buffer[start - self._first : stop - self._first]
        position = self._stream.tell()
        self._stream.seek(start)
        data = self._stream.read(stop - start)
        self._stream.seek(position)
        return memoryview(data)

    def window(self, start: int, least: int) -> tuple[memoryview, int]:
        if not self._first <= start <= self._first + len(self._buffer) - least:
            self._buffer, self._first = self.read(start, start + max(least, _WINDOW)), start
        return self._buffer, self._first

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """A stream is read when its bytes are needed, since it has only one position."""


class Continuation(io.BytesIO):
    """Collects the bytes that will follow `start` others, so that `Tell` gives their true places."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._start + super().seek(offset - self._start if whence == io.SEEK_SET else offset, whence)
