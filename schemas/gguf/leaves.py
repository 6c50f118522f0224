"""The runs of bytes in a GGUF file that a plain `View` does not describe."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import Any

from construct import LazyBound

from ..fields import STRICT, Draw, Filler, Malformed, Payload, Schema, Span, View, gathered


class Variant(LazyBound):  # type: ignore[type-arg]
    """A schema that is made only when a file needs it. `text` says how it differs from the usual one."""

    def __init__(self, make: Callable[[], Schema], text: str) -> None:
        super().__init__(make)
        self.text = text

    def describe(self) -> str:
        return self.text


class Numbers(View):
    """`count` numbers of the `struct` format `code`, as their bytes."""

    def __init__(self, count: Any, code: str) -> None:
        self.number = struct.Struct(code)
        super().__init__(count if self.number.size == 1 else count * self.number.size)

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        # They are read now: skipping them would cost a request later, and metadata must outlive the open file.
        _, stop = super().read(data, start, *args)
        return gathered(data, start, stop), stop

    def describe(self) -> str:
        return "{0} bytes of numbers"

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        raw, stop = self.read(data, start, *args)
        yield Span(start, stop, "", [number for (number,) in self.number.iter_unpack(bytes(raw))], self.mark)


class Bools(Numbers):
    """`count` truth values, a byte each."""

    def __init__(self, count: Any) -> None:
        super().__init__(count, "<?")

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return bytes(draw.boolean() for _ in range(args[0]))

    def describe(self) -> str:
        return "{0} bytes, each 0 or 1"


class Data(View):
    """A `View` of all that remains if its size turns out to be None."""

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        return super().read(data, start, *_known(args))

    def write(self, value: Any, /, *args: Any) -> Payload:
        return super().write(value, *_known(args))

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return super().draw(draw, *_known(args))


def _known(sizes: tuple[int | None, ...]) -> list[int]:
    return [size for size in sizes if size is not None]


class FinalPadding(Filler):
    """A `Filler` at the end of a file that may be left out, and is then empty.

    Part of it is an error: no writer makes that, but a transfer that adds or drops a few bytes of the weights does.
    """

    def __init__(self, size: Any) -> None:
        super().__init__(size)
        self.args = size, STRICT

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        size, strict = args
        left = len(data) - start
        if left < size and not (left and strict):
            size = 0
        elif left < size and any(bytes(data[start:])):
            raise Malformed(f"{left:,} bytes that are not padding follow the end of the data", kind="surplus-bytes")
        return super().read(data, start, size)

    def write(self, value: Any, /, *args: Any) -> Payload:
        return b"" if value == b"" else super().write(value, *args)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return b"" if draw.boolean() else super().draw(draw, *args)

    def describe(self) -> str:
        return "{0} bytes, or none"
