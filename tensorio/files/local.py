"""Files on disk. They are read, not mapped, so another program can change them without crashing this one."""

from __future__ import annotations

import io
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import IO, Any, NamedTuple

from tensorio.errors import FormatError
from tensorio.files import paths, ranges
from tensorio.files.ranges import Buffer, Bytes, File, Snapshot

_MOST_AT_ONCE = 1 << 30
"""macOS refuses a read of 2 GB."""
_MAPS_HOLD_DESCRIPTORS = sys.platform != "win32" and sys.version_info < (3, 13)
_ATTRIBUTES = attrgetter("st_nlink", "st_mode", "st_uid", "st_gid")
_MOST_HELD = 1024
_held: set[int] = set()
"""The descriptors of the files that stay open between reads."""


class Access(NamedTuple):
    """The options of `open` that say how files are reached."""

    in_memory: bool = False
    mmap: bool = False
    storage_options: Mapping[str, Any] | None = None
    everything: bool = False
    """Whether all values are about to be read."""


class Stamp(NamedTuple):
    """What tells one state of a file from another. The change time is left out, since renaming alters it."""

    device: int
    inode: int
    size: int
    modified: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)


class Descriptor:
    """An open file that closes with its last reference, so a read on one thread outlasts `close` on another."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._seeking = threading.Lock()

    def read_into(self, memory: memoryview, start: int) -> int:
        if sys.platform != "win32":
            return os.preadv(self.number, [memory], start)
        with self._seeking, io.FileIO(self.number, closefd=False) as file:
            file.seek(start)
            return file.readinto(memory) or 0

    def __del__(self, close: Callable[[int], None] = os.close, held: set[int] = _held) -> None:
        # Both are bound now, as this module may be gone when Python exits.
        held.discard(self.number)
        close(self.number)

    def hold(self) -> bool:
        """Count this file among those that stay open, unless that would leave too few descriptors to the host."""
        most = _MOST_HELD
        if sys.platform != "win32":
            import resource

            limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            most = most if limit == resource.RLIM_INFINITY else min(limit // 4, most)
        if len(_held) < most:
            _held.add(self.number)
        return self.number in _held


def open_for_reading(path: str) -> Descriptor:
    if sys.platform != "win32":
        return Descriptor(os.open(path, os.O_RDONLY))
    import _winapi
    import msvcrt

    # `os.open` would forbid everyone, tensorio included, to rename or delete the file.
    share_all = 7
    handle = _winapi.CreateFile(path, _winapi.GENERIC_READ, share_all, 0, _winapi.OPEN_EXISTING, 0, 0)
    return Descriptor(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT))


class Local(File):
    """A large regular file. It stays open if descriptors can be spared, and is otherwise opened for each read."""

    def __init__(self, label: str, path: str | None, descriptor: Descriptor, status: os.stat_result) -> None:
        super().__init__(label, status.st_size)
        self.stamp = Stamp.of(status)
        self.status: os.stat_result | None = status
        """As it was last seen. None if tensorio itself has moved the file since."""
        self._path = path
        self._descriptor = descriptor if path is None or descriptor.hold() else None

    def close(self) -> None:
        super().close()
        if self._path is not None:  # a file with no name could not be opened again, and nobody else can want it
            self._descriptor = None

    def fill(self, start: int, memory: Bytes) -> None:
        descriptor, view, done = self._descriptor or self._reopened(), memory.data, 0
        try:
            # On one thread: the caller's core then has the bytes in its cache, and the system reads ahead.
            while done < len(view):
                count = descriptor.read_into(view[done : done + _MOST_AT_ONCE], start + done)
                if not count:
                    raise self.changed()
                done += count
            # Afterwards, since a write sets the time before it changes a byte.
            status = os.fstat(descriptor.number)
        except OSError as error:
            raise FormatError(f"cannot be read: {error.strerror}", self.label, start, kind="unreadable") from error
        self._require_same(status)

    def _require_same(self, status: os.stat_result) -> None:
        # An open file stays itself, even where renaming changes the numbers that identify it.
        if (status.st_size, status.st_mtime_ns) != (self.stamp.size, self.stamp.modified):
            raise self.changed()
        last = self.status
        if last is not None and status.st_ctime_ns != last.st_ctime_ns and self._path is not None:
            # `cp -p` puts the date back, but cannot hide from the change time. That also moves for harmless reasons.
            is_as_it_was = _ATTRIBUTES(status) == _ATTRIBUTES(last) and paths.identity(self._path) == self.stamp[:2]
            if is_as_it_was:
                raise self.changed()
        self.status = status

    def _reopened(self) -> Descriptor:
        assert self._path is not None
        try:
            descriptor = open_for_reading(self._path)
        except FileNotFoundError:
            raise FormatError("was moved or deleted after it was opened", self.label, kind="changed") from None
        if Stamp.of(os.fstat(descriptor.number)) != self.stamp:
            raise self.changed()
        return descriptor


class Mapped(Local):
    """A file whose pages arrays view. tensorio itself still reads it, so saving ignores what was written to them."""

    def __init__(self, label: str, path: str | None, descriptor: Descriptor, status: os.stat_result) -> None:
        super().__init__(label, path, descriptor, status)
        self._pages: memoryview | None = None

    def close(self) -> None:
        super().close()
        self._pages = None

    def lend(self, start: int, size: int) -> tuple[memoryview, int]:
        if self._descriptor is None and _MAPS_HOLD_DESCRIPTORS:  # and none can be spared
            return super().lend(start, size)
        with self._lock:
            pages = self._pages = self._pages or self._map()
        return pages, start

    def _map(self) -> memoryview:
        import mmap

        descriptor = self._descriptor or self._reopened()
        self._require_same(os.fstat(descriptor.number))
        # Copy on write, since writing through a view of read-only pages would kill the process.
        if sys.platform == "win32":
            return ranges.pinned(mmap.mmap(descriptor.number, 0, access=mmap.ACCESS_COPY))
        # Without this flag, which Python names only from 3.13 on, Linux refuses a private map that exceeds its memory.
        no_reserve = 0x4000 if sys.platform == "linux" else 0
        options: dict[str, Any] = {"trackfd": False} if sys.version_info >= (3, 13) else {}
        return ranges.pinned(mmap.mmap(descriptor.number, 0, mmap.MAP_PRIVATE | no_reserve, **options))


def opened(label: str, path: str | None, descriptor: Descriptor, access: Access) -> tuple[File, Stamp]:
    """The file behind a descriptor, and its state at this moment. Pipes and small files are read at once."""
    status = os.fstat(descriptor.number)
    if status.st_size < ranges.SMALL_FILE or not stat.S_ISREG(status.st_mode):
        contents = io.FileIO(descriptor.number, closefd=False).readall()
        return Snapshot(label, contents), Stamp.of(status)
    stamp = Stamp.of(status)
    _outwait(max(status.st_mtime_ns, status.st_ctime_ns))
    file = (Mapped if access.mmap else Local)(label, path, descriptor, status)
    file.will_be_read = access.everything
    return Buffer(label, ranges.whole(file)) if access.in_memory else file, stamp


def unnamed(label: str, file: IO[bytes]) -> File:
    """A temporary file that has just been written. It stays readable after `file` is closed."""
    file.flush()
    descriptor = Descriptor(os.dup(file.fileno()))
    return Local(label, None, descriptor, os.fstat(descriptor.number))


def _outwait(modified: int) -> None:
    """Let the clock that dates files move on from a write just made, or the next write would leave no trace."""
    coarse_clock = 5
    tick = time.clock_getres(coarse_clock) if sys.platform == "linux" else 0.016
    age = (time.time_ns() - modified) / 1e9
    if -tick < age < tick:
        time.sleep(tick - age)
