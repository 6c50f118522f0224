"""A file or a caller's buffer as read-only memory that lives as long as any view of it."""

from __future__ import annotations

import io
import mmap
import os
import stat
import sys
from functools import cache
from typing import Any

import numpy as np

from tensorio import threads

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_WORTH_MAPPING = 1 << 17
_WORTH_AN_ARRAY = 1 << 15
_READ = 1 << 25


def pinned(buffer: Any) -> memoryview:
    """A flat, read-only view of any buffer.

    numpy arrays that are made from a memoryview hold on to its owner but not to the export, so a closed mmap or a
    resized bytearray would leave them dangling. An array as the owner does hold the export.
    """
    array = np.frombuffer(buffer, np.uint8)
    array.flags.writeable = False
    return array.data


def map_path(path: str, in_memory: bool = False) -> tuple[memoryview, os.stat_result]:
    """A file's bytes, and its status at that moment."""
    descriptor = os.open(path, _READ_ONLY)
    try:
        status = os.fstat(descriptor)
        return map_descriptor(descriptor, status, in_memory), status
    finally:
        os.close(descriptor)


def map_descriptor(descriptor: int, status: os.stat_result, in_memory: bool = False) -> memoryview:
    """All of an open file. Pipes and small files are read. No descriptor stays open, so shards may be many."""
    if in_memory and status.st_size >= _WORTH_AN_ARRAY and stat.S_ISREG(status.st_mode) and hasattr(os, "preadv"):
        return _read_whole(descriptor, status.st_size)
    if in_memory or status.st_size < _WORTH_MAPPING or not stat.S_ISREG(status.st_mode):
        return memoryview(io.FileIO(descriptor, closefd=False).readall())
    if sys.platform == "win32":
        return pinned(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    elif sys.version_info >= (3, 13):
        return pinned(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ, trackfd=False))
    else:
        return np.asarray(_Pages(descriptor, status.st_size)).data


def _read_whole(descriptor: int, size: int) -> memoryview:
    """A file read on all cores into a writable array, which is the `obj` of the read-only result."""
    buffer = np.empty(size, np.uint8).data

    def read(start: int) -> None:
        stop = min(start + _READ, size)
        while start < stop:
            if not (count := os.preadv(descriptor, [buffer[start:stop]], start)):
                raise OSError(0, "it shrank while being read")
            start += count

    threads.spread(read, range(0, size, _READ))
    return buffer.toreadonly()


class _Pages:
    """A read-only map through the C library. Before Python 3.13, `mmap.mmap` keeps a descriptor open per map."""

    _address = 0

    def __init__(self, descriptor: int, size: int) -> None:
        self._libc, self._size = _libc(), size
        address = self._libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            import ctypes

            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._address = address
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": (address, True), "version": 3}

    def __del__(self) -> None:
        if self._address:
            self._libc.munmap(self._address, self._size)


@cache
def _libc() -> Any:
    from ctypes import CDLL, c_int, c_long, c_size_t, c_ssize_t, c_void_p

    libc = CDLL(None, use_errno=True)
    libc.mmap.restype, libc.mmap.argtypes = c_ssize_t, [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
    libc.munmap.argtypes = [c_void_p, c_size_t]
    return libc
