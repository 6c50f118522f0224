"""The parts of a Netpbm image whose extent takes more than a pattern to find."""

from __future__ import annotations

import re
from typing import Any

from ..fields import (
    PARTIAL,
    STRICT,
    Draw,
    Malformed,
    Payload,
    Rope,
    Token,
    View,
    joined,
    read_widening,
    short,
)

MAGIC = rb"P[1-7fF]"
COMMENT = rb"#[^\r\n]*+"
MAX_DIMENSION = (1 << 31) - 1
MAX_MAXVAL = 65535

_GLANCE = 1 << 16


class Delimiter(Token):
    """The one whitespace byte that ends a header, perhaps after a comment.

    Writers that end the header with CRLF, or with a comment and then the whitespace, use one byte more. That byte is
    taken only if the raster's `size` then ends the image exactly. `crlf` is whether the header's other lines end so.
    """

    takes_rope = True

    def __init__(self, size: Any, crlf: Any) -> None:
        super().__init__(rb"(?:%s)?\s" % COMMENT, "one whitespace byte", [b"\n", b" ", b"\t"], b"\n")
        self.args = size, crlf, STRICT

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        size, crlf, strict = args
        text, stop = read_widening(super().read, data, start) if isinstance(data, Rope) else super().read(data, start)
        following = bytes(data[stop : stop + 1])
        split = text[-1:] + following == b"\r\n"
        if size is None or not (split or (len(text) > 1 and following.isspace())):
            return text, stop
        longer = text + following, stop + 1
        if _ends_image(data, stop + size + 1):
            if split and strict and not crlf and bytes(data[stop + size : stop + size + 1]).isspace():
                cause = "the header ends in CRLF, or else the first sample is 10 and whitespace follows the last"
                raise Malformed(f"{cause}; end the header with LF alone", kind="line-endings")
            return longer
        if not split or (not crlf and _ends_image(data, stop + size)):
            return text, stop
        if strict and len(data) > stop + size:
            cause = f"the header ends in CRLF, and the {len(data) - stop - 1:,} bytes after it are not the {size:,}"
            raise Malformed(
                f"{cause} of the raster; perhaps a text-mode transfer turned LF into CRLF", kind="line-endings"
            )
        return longer if crlf else (text, stop)

    def write(self, value: Any, /, *args: Any) -> Payload:
        if value and re.fullmatch(rb"\r\n|%s[\r\n]\s" % COMMENT, value):
            return bytes(value)
        return super().write(value)


def _ends_image(data: memoryview, position: int) -> bool:
    return position == len(data) or re.match(MAGIC + rb"[\s#]", bytes(data[position : position + 3])) is not None


class TextRaster(View):
    """Everything up to the next image, as a view. It must be long enough for `count` samples, but they are not read."""

    def __init__(self, count: Any) -> None:
        super().__init__(count)
        self.args = count, PARTIAL

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        stop = len(data)
        if any(b"P" in bytes(data[at : at + _GLANCE]) for at in range(start, stop, _GLANCE)):  # far faster than `re`
            text = re.compile(rb"(?:[^#P]++|%s|(?!%s)P)*+" % (COMMENT, MAGIC)).match(joined(data[start:]))
            stop = start + text.end() if text else stop
        if stop - start < args[0] and not args[1]:
            raise short(args[0], stop - start)
        return data[start:stop], stop

    def write(self, value: Any, /, *args: Any) -> Payload:
        return super().write(value)

    def draw(self, draw: Draw, /, *args: Any) -> object:
        return b"".join(b"%d\n" % (byte & 1) for byte in draw.binary(args[0]))

    def describe(self) -> str:
        return "{0} decimal numbers, with whitespace and comments"
