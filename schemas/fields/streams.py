"""Streams for construct that leave payloads where they lie."""

from __future__ import annotations

import io
from typing import Any
from weakref import WeakKeyDictionary

from .rope import Payload, Rope

_WORTH_DEFERRING = 4096
_contents: WeakKeyDictionary[Any, memoryview] = WeakKeyDictionary()


class Cursor:
    """A read-only stream over `data[start:]` whose positions count from the start of `data`."""

    __slots__ = ("data", "position", "start")

    def __init__(self, data: memoryview | Rope, start: int = 0) -> None:
        self.data = data
        self.start = self.position = start

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self.data[self.position : None if size < 0 else self.position + size])
        self.position += len(chunk)
        return chunk

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET and offset < self.start:
            raise ValueError(f"cannot seek to {offset}")
        self.position = max(self.start, offset + (0, self.position, len(self.data))[whence])
        return self.position


class Continuation(io.BytesIO):
    """Collects the bytes that will follow `start` others, so that `Tell` gives their true places."""

    def __init__(self, start: int = 0) -> None:
        super().__init__()
        self._start = start

    def tell(self) -> int:
        return self._start + super().tell()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._start + super().seek(offset - self._start if whence == io.SEEK_SET else offset, whence)


class Sink(Continuation):
    """An output stream that keeps large payloads by reference instead of copying them."""

    def __init__(self) -> None:
        super().__init__()
        self._parts: list[Payload] = []

    def refer(self, payload: Payload) -> None:
        self._parts += self.getvalue(), payload
        self._start = self.tell() + len(payload)
        self.seek(self._start)
        self.truncate()

    def rope(self) -> Rope:
        return Rope([*self._parts, self.getvalue()])


def put(stream: Any, payload: Payload) -> None:
    """Write a payload, by reference where the stream can."""
    if isinstance(payload, Rope):
        if isinstance(stream, Sink):
            stream.refer(payload)
        else:
            stream.writelines(payload)
    elif len(payload) >= _WORTH_DEFERRING and isinstance(stream, Sink):
        stream.refer(payload)
    else:
        stream.write(payload)


def window(stream: Any) -> tuple[Any, int]:
    """All the bytes behind an input stream, and the stream position of the first of them."""
    if isinstance(stream, Cursor):
        return stream.data, 0
    if isinstance(stream, io.BytesIO):  # getvalue() shares the bytes that the stream was made from
        return memoryview(stream.getvalue()), getattr(stream, "parent_stream_offset", 0)
    if not isinstance(stream, io.IOBase):  # an mmap
        return memoryview(stream), 0
    if stream not in _contents:
        position = stream.tell()
        stream.seek(0)
        _contents[stream] = memoryview(stream.read())
        stream.seek(position)
    return _contents[stream], 0


def remaining(stream: Any) -> int:
    data, base = window(stream)
    return max(int(base + len(data) - stream.tell()), 0)
