"""The runs of bytes in a GGUF file that a plain `View` does not describe."""

from __future__ import annotations

from typing import Any

from ..fields import STRICT, Draw, Filler, Malformed, Payload, View


class Bools(View):
    """`size` truth values, a byte each."""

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
        elif left < size and any(data[start:]):
            raise Malformed(f"{left:,} bytes that are not padding follow the end of the data", kind="surplus-bytes")
        return super().read(data, start, size)

    def write(self, value: Any, /, *args: Any) -> Payload:
        return b"" if value == b"" else super().write(value, *args)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return b"" if draw.boolean() else super().draw(draw, *args)

    def describe(self) -> str:
        return "{0} bytes, or none"
