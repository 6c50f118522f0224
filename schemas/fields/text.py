"""Tokens of text formats. They keep their spelling, so a rebuild is exact."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from .base import Draw, Field, Malformed
from .rope import Payload


class Token(Field):
    """The bytes that a regular expression matches here.

    `pattern` has no capturing groups, and `.` matches any byte. `text` names the token in errors and docs.
    The fuzzer picks from `examples`. A token with a `default` can be left out when building.
    """

    decode: Callable[[bytes], Any] | None = None
    """What a subclass makes of the matched bytes; `encode` is its inverse."""

    def __init__(self, pattern: bytes, text: str, examples: Sequence[Any], default: Any = None) -> None:
        super().__init__()
        self.pattern = pattern
        self.text = text
        self.examples = examples
        self.default = default
        self.flagbuildnone = default is not None

    @cached_property
    def regex(self) -> re.Pattern[bytes]:
        return re.compile(self.pattern, re.DOTALL)

    def encode(self, value: Any) -> bytes:
        return b"" + value  # type: ignore[no-any-return]

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        match = self.regex.match(data, start)
        if match is None:
            if start >= len(data):
                raise Malformed(f"expected {self.text} but the data ends", kind="truncated", missing=1)
            raise Malformed(f"expected {self.text} but found {bytes(data[start : start + 24])!r}")
        return self.decode(match[0]) if self.decode else match[0], match.end()

    def write(self, value: Any, /, *args: Any) -> Payload:
        raw = self.encode(self.default if value is None else value)
        if not self.regex.fullmatch(raw):
            raise Malformed(f"{value!r} is not {self.text}")
        return raw

    def draw(self, draw: Draw, /, *args: Any) -> object:
        return draw.choice(self.examples)

    def describe(self) -> str:
        return self.text


def text_of(raw: bytes | memoryview) -> str:
    """Text is meant to be UTF-8, but loaders take any bytes. Each invalid one survives as a lone surrogate."""
    return str(raw, "utf-8", "surrogateescape")


def utf8(text: str) -> bytes:
    """The inverse of `text_of`."""
    return str.encode(text, "utf-8", "surrogateescape")


class Word(Token):
    """A token as `str`. Bytes that are not UTF-8 survive as lone surrogates."""

    mark = "text"
    decode = staticmethod(text_of)

    def encode(self, value: Any) -> bytes:
        return utf8(value)


class _Spelled(int):
    """An integer that was not written the shortest way, such as `007` or `+7`."""

    spelling = b""


@lru_cache(maxsize=1024)
def _integer(raw: bytes) -> int:
    value = int(raw)
    if b"%d" % value != raw:
        value = _Spelled(value)
        value.spelling = raw
    return value


class Decimal(Token):
    """A token as `int`."""

    decode = staticmethod(_integer)

    def __init__(
        self, pattern: bytes = rb"[0-9]{1,20}", text: str = "a decimal integer", examples: Sequence[int] = range(10)
    ) -> None:
        super().__init__(pattern, text, examples)

    def encode(self, value: Any) -> bytes:
        return value.spelling if isinstance(value, _Spelled) else b"%d" % value.__index__()
