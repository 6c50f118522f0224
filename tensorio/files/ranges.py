"""One file of a model, as ranges of bytes that are read when they are asked for.

A file hands out bytes in two ways. `read` and `window` serve tensorio itself. `lend` serves the user's arrays, from
memory of its own: numpy and torch can write through a read-only array, and that must not change what is saved.
"""

from __future__ import annotations

import sys
import threading
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import IO, Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt

from tensorio.errors import FormatError
from tensorio.schemas import fields

Bytes: TypeAlias = npt.NDArray[np.uint8]

SMALL_FILE = 1 << 17
"""A smaller file is read whole when it is opened: one read costs less than two windows."""
_BLOCK = 1 << 16
"""Small tensors are lent from blocks of this size, since a read for each would cost more than their bytes."""
_PAGE = 4096
_HUGE_PAGE = 1 << 21
_LEAST_HUGE = 1 << 22
"""On Linux, numpy asks for huge pages for an array of this size or more."""
_LARGE = 6 * _HUGE_PAGE
"""From this size on, the room that it takes to start on a huge page is a small share."""
_NOTHING = memoryview(b""), -1


def pinned(buffer: Any) -> memoryview:
    """A flat, read-only view of any buffer.

    numpy arrays that are made from a memoryview hold on to its owner but not to the export, so a closed mmap or a
    resized bytearray would leave them dangling. An array as the owner does hold the export.
    """
    array = np.frombuffer(buffer, np.uint8)
    array.flags.writeable = False
    return array.data


def allocated(size: int) -> Bytes:
    """Memory to read into. Page faults cost more than the read itself, so a large piece starts on a huge page."""
    if size < _LARGE or sys.platform != "linux":
        return np.empty(size, np.uint8)
    memory = np.empty(size + _HUGE_PAGE, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :][:size]


class Allocator:
    """Memory for arrays of known sizes. Those too small for huge pages of their own share blocks of up to 12 MiB."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._wanted = sum(self._padded(size) for size in sizes if size < _LEAST_HUGE)
        self._rest = allocated(0)

    def __call__(self, size: int) -> Bytes:
        if len(self._rest) < size:
            if size >= _LEAST_HUGE or self._wanted < _LEAST_HUGE:
                return allocated(size)
            self._rest = allocated(min(self._wanted, _LARGE))
        memory, self._rest = self._rest[:size], self._rest[self._padded(size) :]
        self._wanted -= self._padded(size)
        return memory

    @staticmethod
    def _padded(size: int) -> int:
        return size + -size % 64  # so that the next array is aligned, whatever its dtype


class File:
    """A subclass says how to `fill` memory from the file."""

    is_remote = False
    """Whether each read is a request over a network."""
    small = 1 << 13
    """A range of no more bytes is taken from a larger read, which serves its neighbours too."""
    least_window = 1 << 9
    """What is read for a parser that has just skipped a payload."""
    most_kept = 1 << 24
    """The bytes of windows that one file keeps."""

    def __init__(self, label: str, size: int) -> None:
        self.label = label
        """The file's name in messages."""
        self.size = size
        self._lock = threading.RLock()
        self._starts: list[int] = []
        self._windows: list[memoryview] = []
        self._kept = 0
        self._last_read = range(0)
        self._lent: WeakValueDictionary[tuple[int, int], Bytes] | None = None
        self._latest = _NOTHING
        """The window that `read` last used, and its start."""
        self._block = _NOTHING
        """The block that was last lent from, and its start. It stays, as the next tensor is likely in it."""

    @property
    def data(self) -> fields.Data:
        """The whole file, for a schema to parse or for slicing. Nothing is read yet."""
        return fields.Region(self, 0, self.size)

    @property
    def version(self) -> object:
        """What differs for another version of the file, in any process."""
        return self.size

    def fill(self, start: int, memory: Bytes) -> None:
        """Read the bytes at `start` into all of `memory`. Raises `FormatError` if the file is no longer the same."""
        raise NotImplementedError

    def close(self) -> None:
        """Let go of the file and of what was read from it. What has been lent stays valid."""
        with self._lock:
            self._starts, self._windows, self._kept = [], [], 0
            self._latest = self._block = _NOTHING

    def changed(self) -> FormatError:
        return FormatError("has changed since it was opened; open it again", self.label, kind="changed")

    def read(self, start: int, stop: int) -> memoryview:
        if stop - start > self.small:
            return self._fresh(start, stop - start).data
        buffer, first = self._latest
        if start < first or stop - first > len(buffer):
            buffer, first = self._latest = self.window(start, stop - start)
        return buffer[start - first : stop - first]

    def window(self, start: int, least: int) -> tuple[memoryview, int]:
        with self._lock:
            if kept := self.kept_at(start, least):
                return kept
            stop = min(start + max(least, self._read_ahead(start)), self.size)
            buffer = self._fresh(start, stop - start).data
            self.keep(start, buffer)
            return buffer, start

    def kept_at(self, start: int, least: int) -> tuple[memoryview, int] | None:
        """A window that has been read already and has `least` bytes from `start`."""
        with self._lock:
            index = bisect_right(self._starts, start) - 1
            if index >= 0 and start + least <= self._starts[index] + len(self._windows[index]):
                return self._windows[index], self._starts[index]
            return None

    def keep(self, start: int, buffer: memoryview) -> None:
        """Hold a window for later reads. No window lies within another, so the last to start before a byte has it."""
        with self._lock:
            self._last_read = range(start, start + len(buffer))
            if self.kept_at(start, len(buffer)):
                return
            if self._kept + len(buffer) > self.most_kept:
                self._starts, self._windows, self._kept = [], [], 0
            first = last = bisect_left(self._starts, start)
            while last < len(self._starts) and self._starts[last] + len(self._windows[last]) <= self._last_read.stop:
                last += 1
            self._starts[first:last], self._windows[first:last] = [start], [buffer]
            self._kept += len(buffer)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Say which small ranges, as starts and stops, are about to be read. A remote file fetches them together."""

    def _read_ahead(self, start: int) -> int:
        """How much to read at `start`: more each time while reading goes straight on, and little after a jump."""
        last = self._last_read
        if not last:
            return _PAGE
        if last.start <= start <= last.stop + self.small:
            return min(len(last) + min(len(last), _BLOCK), 1 << 20)
        return self.least_window

    def lend(self, start: int, size: int) -> tuple[memoryview, int]:
        """Read-only memory with `size` bytes from `start`, and where in it they begin.

        Asking again gives the same memory for as long as an array has it as its base.
        """
        if size > self.small:
            return self._shared(start, size).data, 0
        block, first = self._block
        offset = start % _BLOCK
        if start - offset != first:
            first = start - offset
            block = self._shared(first, min(_BLOCK + self.small, self.size - first)).data
            self._block = block, first
        return block, offset

    def _shared(self, start: int, size: int) -> Bytes:
        with self._lock:
            if self._lent is None:
                self._lent = WeakValueDictionary()
            memory = self._lent.get((start, size))
        if memory is not None:
            return memory
        memory = self._fresh(start, size)  # outside the lock, so that threads read side by side
        with self._lock:
            return self._lent.setdefault((start, size), memory)

    def read_into(self, start: int, memory: Bytes) -> None:
        """`fill`, but what the windows hold of the first bytes is not read again."""
        done = 0
        while done < len(memory) and (kept := self.kept_at(start + done, 1)):
            part = kept[0][start + done - kept[1] :][: len(memory) - done]
            memory.data[done : done + len(part)] = part
            done += len(part)
        if done < len(memory):
            self.fill(start + done, memory[done:] if done else memory)

    def _fresh(self, start: int, size: int) -> Bytes:
        memory = allocated(size)
        self.read_into(start, memory)
        return np.frombuffer(memory.data.toreadonly(), np.uint8)


class Snapshot(File):
    """Bytes that tensorio holds in memory: a small file, a pipe's contents, an assigned tensor."""

    def __init__(self, label: str, contents: bytes | memoryview) -> None:
        self._contents = memoryview(contents).toreadonly()
        super().__init__(label, len(self._contents))

    @property
    def data(self) -> memoryview:
        return self._contents

    @property
    def version(self) -> object:
        return self.size, zlib.crc32(self._contents)

    def fill(self, start: int, memory: Bytes) -> None:
        memory.data[:] = self._contents[start : start + len(memory)]

    def read(self, start: int, stop: int) -> memoryview:
        return self._contents[start:stop]


class Buffer(Snapshot):
    """Memory that arrays are to view as it is: the caller's own, or a whole file that was asked to be `in_memory`."""

    def __init__(self, label: str, buffer: Any) -> None:
        super().__init__(label, pinned(buffer))

    def lend(self, start: int, size: int) -> tuple[memoryview, int]:
        return self._contents, start


class Composed(File):
    """A file that has been laid out but not written, so that it can be opened on trial."""

    def __init__(self, label: str, payload: fields.Payload) -> None:
        self._rope = fields.Rope([payload])
        super().__init__(label, len(self._rope))

    @property
    def data(self) -> fields.Data:
        return self._rope.joined() if self.size < SMALL_FILE else super().data

    def fill(self, start: int, memory: Bytes) -> None:
        position = 0
        for part in fields.Rope([self._rope[start : start + len(memory)]]):
            memory.data[position : position + len(part)] = part
            position += len(part)


class Stream(File):
    """A seekable file object, from its position on. It must stay open while the model is in use."""

    def __init__(self, label: str, stream: IO[bytes]) -> None:
        self._stream = stream
        self._origin = stream.tell()
        stream.seek(0, 2)
        super().__init__(label, max(stream.tell() - self._origin, 0))

    def fill(self, start: int, memory: Bytes) -> None:
        stream, rest = self._stream, memory.data
        with self._lock:
            if getattr(stream, "closed", False):
                cause = "was closed before its values were read; keep it open, or pass `in_memory=True`"
                raise FormatError(cause, self.label, kind="unreadable")
            stream.seek(self._origin + start)
            while rest and (chunk := stream.read(min(len(rest), 1 << 22))):
                rest[: len(chunk)] = chunk
                rest = rest[len(chunk) :]
            stream.seek(0, 2)
            if rest or stream.tell() != self._origin + self.size:
                raise self.changed()


def whole(file: File) -> Bytes:
    """All of a file, read now."""
    memory = np.empty(file.size, np.uint8)
    file.read_into(0, memory)
    return memory
