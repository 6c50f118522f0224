"""Bytes that are not one buffer: parts end to end, ranges of a file not yet read, and bytes yet to be computed."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Protocol, TypeAlias

_WINDOW = 1 << 12
"""The least that a rope joins for a parser."""
_CHUNK = 1 << 20
"""How much of a region is in memory at a time while it is streamed. So much stays in the processor's cache."""


class Deferred:
    """`size` bytes that `make` computes each time they are needed."""

    __slots__ = ("make", "size")

    def __init__(self, size: int, make: Callable[[], Payload]) -> None:
        self.size = size
        self.make = make

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, cut: slice) -> Deferred:
        size = len(range(self.size)[cut])
        return self if size == self.size else Deferred(size, lambda: joined(self.make())[cut])


class Rope:
    """Parts end to end. It slices like a memoryview; iterating gives one buffer after another."""

    __slots__ = ("ends", "parts")

    def __init__(self, parts: Iterable[Payload | Deferred] = ()) -> None:
        self.parts: list[bytes | memoryview | Deferred | Region] = []
        for part in parts:
            if type(part) is Rope:
                self.parts += part.parts
            elif len(part):
                self.parts.append(part)  # type: ignore[arg-type]
        self.ends = [0, *accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self.ends[-1]

    def __getitem__(self, cut: slice) -> memoryview | Rope:
        """A view or a region if the range lies within one such part, else a shorter rope."""
        ends = self.ends
        start, stop, _ = cut.indices(ends[-1])
        if start >= stop:
            return memoryview(b"")
        parts = []
        for number in range(bisect_right(ends, start) - 1, bisect_left(ends, stop)):
            part = self.parts[number]
            sliceable = memoryview(part) if isinstance(part, bytes) else part
            parts.append(sliceable[max(start - ends[number], 0) : stop - ends[number]])
        if len(parts) == 1 and not isinstance(parts[0], Deferred):
            return parts[0]
        return Rope(parts)

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for part in self.parts:
            if isinstance(part, Deferred):
                made = part.make()
                if len(made) != part.size:
                    raise ValueError(f"{part.size} bytes were promised and {len(made)} were made")
                yield from made if isinstance(made, Rope) else (made,)
            elif isinstance(part, Rope):
                yield from part
            else:
                yield part

    def window(self, start: int, least: int) -> tuple[memoryview, int]:
        """A buffer for a parser, and the position of its first byte. It has `least` bytes from `start`, or all left."""
        return joined(self[start : start + max(least, _WINDOW)]), start

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Say which small ranges, as starts and stops, are about to be read. A remote file fetches them together."""

    def joined(self) -> memoryview:
        """All the bytes as one read-only buffer."""
        return memoryview(b"".join(iter(self)))  # given the rope itself, `join` would reserve an item per byte

    def tobytes(self) -> bytes:
        return b"".join(iter(self))

    def __bytes__(self) -> bytes:
        return self.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, bytes | memoryview | Rope) and joined(self) == joined(other)

    def __repr__(self) -> str:
        return f"<{len(self)} bytes in {len(self.parts)} parts>"


class Readable(Protocol):
    """What a `Region` needs of its file."""

    def read(self, start: int, stop: int) -> memoryview:
        """Exactly these bytes."""

    def window(self, start: int, least: int) -> tuple[memoryview, int]:
        """As `Rope.window`."""

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        """As `Rope.prefetch`."""


class Region(Rope):
    """`size` bytes of a file, from `start`. Slicing reads nothing, which is how a parser skips a payload."""

    __slots__ = ("file", "size", "start")

    def __init__(self, file: Readable, start: int, size: int) -> None:
        self.file = file
        self.start = start
        self.size = size

    @property
    def parts(self) -> list[Region]:  # type: ignore[override]
        return [self] if self.size else []

    @property
    def ends(self) -> list[int]:  # type: ignore[override]
        return [0, self.size] if self.size else [0]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, cut: slice) -> memoryview | Rope:
        start, stop, _ = cut.indices(self.size)
        if start >= stop:
            return memoryview(b"")  # unlike a region, it does not keep the file open
        return Region(self.file, self.start + start, stop - start)

    def __iter__(self) -> Iterator[bytes | memoryview]:
        stop = self.start + self.size
        for start in range(self.start, stop, _CHUNK):
            yield self.file.read(start, min(start + _CHUNK, stop))

    def window(self, start: int, least: int) -> tuple[memoryview, int]:
        if start >= self.size:
            return memoryview(b""), start
        buffer, first = self.file.window(self.start + start, min(least, self.size - start))
        first -= self.start
        return buffer[max(-first, 0) : self.size - first], max(first, 0)

    def prefetch(self, ranges: Iterable[tuple[int, int]]) -> None:
        self.file.prefetch((self.start + start, self.start + min(stop, self.size)) for start, stop in ranges)

    def joined(self) -> memoryview:
        return self.file.read(self.start, self.start + self.size)

    def tobytes(self) -> bytes:
        return self.joined().tobytes()

    def __repr__(self) -> str:
        return f"<{self.size} bytes of a file, from {self.start}>"


Data: TypeAlias = memoryview | Rope
"""What a schema parses: a buffer, or bytes that are read as they are needed."""
Payload: TypeAlias = bytes | memoryview | Rope
"""Bytes in any form. A memoryview is flat with one-byte items, so `len` is the size."""


def joined(payload: Payload) -> memoryview:
    """The payload as one buffer. Only a rope is read or copied."""
    return payload.joined() if isinstance(payload, Rope) else memoryview(payload)


def window_of(data: Data, start: int, least: int) -> tuple[memoryview, int]:
    """`Rope.window` for data of any kind. A buffer is its own window."""
    return data.window(start, least) if isinstance(data, Rope) else (data, 0)


def gathered(data: Data, start: int, stop: int) -> memoryview:
    """Part of a header as one buffer. Unlike `joined`, it uses the parser's windows, so nothing is read twice."""
    pieces = []
    while start < stop:
        buffer, first = window_of(data, start, 1)
        pieces.append(buffer[start - first : stop - first])
        start += len(pieces[-1])
    return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))


def patched(base: Payload, patches: Iterable[tuple[int, Payload]]) -> Rope:
    """`base` with each `(offset, bytes)` laid over it. Raises `ValueError` for patches that overlap or stick out."""
    whole = Rope([base])
    parts: list[Payload] = []
    position = 0
    for offset, patch in sorted(patches, key=lambda pair: pair[0]):
        if not len(patch):
            continue
        if offset < position or offset + len(patch) > len(whole):
            raise ValueError(f"the patch at {offset:,} overlaps the one before it, or passes the end of the data")
        parts += whole[position:offset], patch
        position = offset + len(patch)
    return Rope([*parts, whole[position:]])
