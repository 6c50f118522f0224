"""Files on disk. They are read, not mapped, so another program can change them without crashing this one."""

from __future__ import annotations

import io
import os
import stat
import sys
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import IO, Any, NamedTuple

from tensorio.errors import FormatError
from tensorio.files import paths, ranges
from tensorio.files.ranges import Buffer, Bytes, File, Snapshot

_MOST_AT_ONCE = 1 << 30
"""macOS refuses a read of 2 GB."""
_COPIED_AT_ONCE = 1 << 24
_MAPS_HOLD_DESCRIPTORS = sys.platform != "win32" and sys.version_info < (3, 13)
_SAMPLES, _SAMPLE_SIZE = 8, 128
_MOST_HELD = 1024
_held: set[int] = set()
"""The descriptors of the files that stay open between reads."""


class Access(NamedTuple):
    """The options of `open` that say how files are reached."""

    in_memory: bool = False
    mmap: bool = False
    storage_options: Mapping[str, Any] | None = None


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


if sys.platform == "win32":

    def open_for_reading(path: str) -> Descriptor:
        """`os.open` would forbid everyone, tensorio included, to rename or delete the file."""
        share_all, open_existing = 7, 3
        return Descriptor(_create_file(path, share_all, open_existing, 0))

    def open_exclusive(path: str) -> int:
        """Open or make a file that nobody else can open, and that is deleted when it is closed."""
        open_always, delete_on_close = 4, 0x04000000
        return _create_file(path, 0, open_always, delete_on_close)

    def _create_file(path: str, sharing: int, disposition: int, flags: int) -> int:
        """Not `_winapi.CreateFile`: before Python 3.11.8 and 3.12.2, that garbles names outside ASCII."""
        import ctypes
        import msvcrt
        from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

        if "\0" in path:
            raise ValueError("embedded null character")
        signature = ctypes.WINFUNCTYPE(HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE, use_last_error=True)
        create, generic_read = signature(("CreateFileW", ctypes.windll.kernel32)), 0x80000000
        handle = create(path, generic_read, sharing, None, disposition, flags, None)
        if handle == HANDLE(-1).value:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

else:

    def open_for_reading(path: str) -> Descriptor:
        return Descriptor(os.open(path, os.O_RDONLY))


class Local(File):
    """A large regular file. It stays open if descriptors can be spared, and is otherwise opened for each read."""

    def __init__(self, label: str, path: str | None, descriptor: Descriptor, status: os.stat_result) -> None:
        super().__init__(label, status.st_size)
        self.stamp = Stamp.of(status)
        self.path = path
        self._change_time = status.st_ctime_ns
        self._descriptor = descriptor if path is None or descriptor.hold() else None
        self._copy: tuple[File, int] | None = None
        """After `detach`: the file that has these bytes now, and where they start in it."""
        self._samples = self._sampled(descriptor)

    @property
    def version(self) -> object:
        return self.size, self.path and self.stamp.modified, self._samples

    @property
    def needs_its_name(self) -> bool:
        return self._descriptor is None and self._copy is None

    def close(self) -> None:
        super().close()
        if self.path is not None:  # a file with no name could not be opened again, and nobody else can want it
            self._descriptor = self._copy = None

    def fill(self, start: int, memory: Bytes) -> None:
        if copy := self._copy:
            return copy[0].fill(copy[1] + start, memory)
        descriptor, view, done = self._descriptor or self._reopened(), memory.data, 0
        try:
            # On one thread: the caller's core then has the bytes in its cache, and the system reads ahead.
            while done < len(view):
                count = descriptor.read_into(view[done : done + _MOST_AT_ONCE], start + done)
                if not count:
                    raise self.changed()
                done += count
            self._require_same(descriptor)  # afterwards, since a write sets the time before it changes a byte
        except OSError as error:
            raise FormatError(f"cannot be read: {error.strerror}", self.label, start, kind="unreadable") from error

    def _require_same(self, descriptor: Descriptor) -> None:
        status = os.fstat(descriptor.number)
        # An open file stays itself, even where renaming changes the numbers that identify it.
        if (status.st_size, status.st_mtime_ns) != (self.stamp.size, self.stamp.modified):
            raise self.changed()
        # `cp -p` may put the same date back. That moves the change time, but so do `chmod` and `mv`: only bytes tell.
        if status.st_ctime_ns != self._change_time and self._sampled(descriptor) != self._samples:
            raise self.changed()
        self._change_time = status.st_ctime_ns

    def _sampled(self, descriptor: Descriptor) -> int:
        """A checksum of a few bytes from each of several places, from the file's start to its end."""
        samples, last = [bytearray(_SAMPLE_SIZE) for _ in range(_SAMPLES)], max(self.size - _SAMPLE_SIZE, 0)
        for number, sample in enumerate(samples):
            descriptor.read_into(memoryview(sample), last * number // (_SAMPLES - 1))
        return zlib.crc32(b"".join(samples))

    def _reopened(self) -> Descriptor:
        assert self.path is not None
        try:
            descriptor = open_for_reading(self.path)
        except FileNotFoundError:
            raise FormatError("was moved or deleted after it was opened", self.label, kind="changed") from None
        if Stamp.of(os.fstat(descriptor.number)) != self.stamp:
            raise self.changed()
        return descriptor


class MappedFile(Local):
    """A file whose pages arrays view. tensorio itself still reads it, so saving ignores what was written to them."""

    def __init__(self, label: str, path: str | None, descriptor: Descriptor, status: os.stat_result) -> None:
        super().__init__(label, path, descriptor, status)
        self._pages: memoryview | None = None

    def close(self) -> None:
        super().close()
        self._pages = None

    def lend(self, start: int, size: int) -> tuple[memoryview, int]:
        if self._copy or (self._descriptor is None and _MAPS_HOLD_DESCRIPTORS):  # no descriptor can be spared
            return super().lend(start, size)
        with self._lock:
            pages = self._pages = self._pages or self._map()
        return pages, start

    def _map(self) -> memoryview:
        import mmap

        descriptor = self._descriptor or self._reopened()
        self._require_same(descriptor)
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
    file = (MappedFile if access.mmap else Local)(label, path, descriptor, status)
    return Buffer(label, ranges.whole(file)) if access.in_memory else file, stamp


def unnamed(label: str, file: IO[bytes]) -> File:
    """A temporary file that has just been written. It stays readable after `file` is closed."""
    file.flush()
    descriptor = Descriptor(os.dup(file.fileno()))
    return Local(label, None, descriptor, os.fstat(descriptor.number))


def detach(files: Sequence[Local], folder: str) -> None:
    """Keep files readable that are not held open and are about to be replaced: one unnamed file gets a copy of all."""
    import tempfile

    with tempfile.TemporaryFile(prefix=paths.TEMPORARY, dir=folder) as temporary:
        for file in files:
            for start in range(0, file.size, _COPIED_AT_ONCE):
                temporary.write(file.read(start, min(start + _COPIED_AT_ONCE, file.size)))
        copy = unnamed(files[0].label, temporary)
    for file, start in zip(files, accumulate((file.size for file in files), initial=0), strict=False):
        file._copy = copy, start


def _outwait(modified: int) -> None:
    """Let the clock that dates files move on from a write just made, or the next write would leave no trace."""
    coarse_clock = 5
    tick = time.clock_getres(coarse_clock) if sys.platform == "linux" else 0.016
    age = (time.time_ns() - modified) / 1e9
    if -tick < age < tick:
        time.sleep(tick - age)
