"""Byte strings that are never joined: views of several files, and bytes that are computed when written."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import TypeAlias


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
        self.parts: list[bytes | memoryview | Deferred] = []
        for part in parts:
            if isinstance(part, Rope):
                self.parts += part.parts
            elif len(part):
                self.parts.append(part)
        self.ends = [0, *accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return self.ends[-1]

    def __getitem__(self, cut: slice) -> memoryview | Rope:
        """A view if the range lies within one stored part, else a shorter rope."""
        ends = self.ends
        start, stop, _ = cut.indices(ends[-1])
        if start >= stop:
            return memoryview(b"")
        parts = [
            (part if isinstance(part := self.parts[n], Deferred) else memoryview(part))[
                max(start - ends[n], 0) : stop - ends[n]
            ]
            for n in range(bisect_right(ends, start) - 1, bisect_left(ends, stop))
        ]
        return parts[0] if len(parts) == 1 and isinstance(parts[0], memoryview) else Rope(parts)

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for part in self.parts:
            if isinstance(part, Deferred):
                made = part.make()
                if len(made) != part.size:
                    raise ValueError(f"{part.size} bytes were promised and {len(made)} were made")
                yield from made if isinstance(made, Rope) else (made,)
            else:
                yield part

    def __bytes__(self) -> bytes:
        return b"".join(iter(self))  # given the rope itself, `join` would reserve an item per byte

    def __eq__(self, other: object) -> bool:
        return isinstance(other, bytes | memoryview | Rope) and joined(self) == joined(other)

    def __repr__(self) -> str:
        return f"<{len(self)} bytes in {len(self.parts)} parts>"


Payload: TypeAlias = bytes | memoryview | Rope
"""Bytes in any form. A memoryview is flat with one-byte items, so `len` is the size."""


def joined(payload: Payload) -> memoryview:
    """The payload as one buffer. Only a rope is copied."""
    return memoryview(bytes(payload) if isinstance(payload, Rope) else payload)


def patched(base: Payload, patches: Iterable[tuple[int, Payload]]) -> Rope:
    """`base` with each `(offset, bytes)` laid over it. Patches must not overlap."""
    whole = Rope([base])
    parts: list[Payload] = []
    position = 0
    for offset, patch in sorted(patches, key=lambda pair: pair[0]):
        if len(patch):
            parts += whole[position:offset], patch
            position = offset + len(patch)
    return Rope([*parts, whole[position:]])
