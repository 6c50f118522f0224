"""The parts of a Netpbm image whose extent takes more than a pattern to find."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ..fields import PARTIAL, STRICT, Draw, Field, Malformed, Payload, Table, Token, View, short

MAGIC = rb"P[1-7fF]"
COMMENT = rb"#[^\r\n]*+"
MAX_DIMENSION = (1 << 31) - 1
"""The largest width, height or depth."""
MAX_MAXVAL = 65535
"""The largest maxval."""
MAX_PAM_LINES = 10_000
"""The most lines in a PAM header."""

_GLANCE = 1 << 14
_PAM_NUMBERS = {"width": MAX_DIMENSION, "height": MAX_DIMENSION, "depth": MAX_DIMENSION, "maxval": MAX_MAXVAL}


class Delimiter(Token):
    """The one whitespace byte that ends a header, perhaps after a comment.

    Writers that end the header with CRLF, or with a comment and then the whitespace, use one byte more. That byte is
    taken only if the raster's `size` then ends the image exactly. `crlf` is whether the header's other lines end so.
    """

    def __init__(self, size: Any, crlf: Any) -> None:
        super().__init__(rb"(?:%s)?\s" % COMMENT, "one whitespace byte", [b"\n", b" ", b"\t"], b"\n")
        self.args = size, crlf, STRICT

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        (size, crlf, strict), (text, stop) = args, super().read(data, start)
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
            raise Malformed(f"{cause} of the raster; was the file copied as text?", kind="line-endings")
        return longer if crlf else (text, stop)

    def write(self, value: Any, /, *args: Any) -> Payload:
        if value and re.fullmatch(rb"\r\n|%s[\r\n]\s" % COMMENT, value):
            return bytes(value)
        return super().write(value)

    def describe(self) -> str:
        return self.text


def _ends_image(data: memoryview, position: int) -> bool:
    return position == len(data) or re.match(MAGIC + rb"[\s#]", data[position : position + 3]) is not None


class Raster(View):
    """`size` bytes. When parsing with `partial=True`, as many of them as there are."""

    def __init__(self, size: Any) -> None:
        super().__init__(size)
        self.args = size, PARTIAL

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        return super().read(data, start, min(args[0], len(data) - start) if args[1] else args[0])


class TextRaster(View):
    """Everything up to the next image, as a view. It must be long enough for `count` samples, but they are not read."""

    def __init__(self, count: Any) -> None:
        super().__init__(count)
        self.args = count, PARTIAL

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        stop = len(data)
        if any(b"P" in bytes(data[at : at + _GLANCE]) for at in range(start, stop, _GLANCE)):  # far faster than `re`
            text = re.compile(rb"(?:[^#P]++|%s|(?!%s)P)*+" % (COMMENT, MAGIC)).match(data, start)
            stop = text.end() if text else stop
        if stop - start < args[0] and not args[1]:
            raise short(args[0], stop - start)
        return data[start:stop], stop

    def write(self, value: Any, /, *args: Any) -> Payload:
        return super().write(value)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return b"".join(b"%d\n" % (byte & 1) for byte in draw.binary(args[0]))

    def describe(self) -> str:
        return "{0} decimal numbers, with whitespace and comments"


class PamLines(Field):
    """The lines of a P7 header, as a dict of `width`, `height`, `depth`, `maxval`, `tupltype`, `comments` and `text`.

    `text` is written if it says what the others do.
    """

    mark = "text"

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        header: dict[str, Any] = {"comments": []}
        types, position, next_line = [], start, re.compile(rb"[^\S\n]*+(\S*+)([^\n]*+)\n").match
        for _ in range(MAX_PAM_LINES):
            if (line := next_line(data, position)) is None:
                raise Malformed("the header ends before its ENDHDR line", position, kind="truncated", missing=1)
            word, rest = line[1].decode("latin-1"), line[2].strip()
            if position == start and word:
                raise Malformed("text follows P7 on its line, as in an xv thumbnail, which is another format")
            if word == "ENDHDR":
                break
            if word.startswith("#"):
                header["comments"].append(line[0].strip()[1:].strip().decode("utf-8", "surrogateescape"))
            elif word == "TUPLTYPE":
                types.append(rest.decode("utf-8", "surrogateescape"))
            elif word.isupper() and (limit := _PAM_NUMBERS.get(word.lower())) and word.lower() not in header:
                if not (rest.isdigit() and len(rest) <= 20 and 1 <= int(rest) <= limit):
                    raise Malformed(f"{word} must be a number from 1 to {limit:,}, not {rest[:24]!r}", position)
                header[word.lower()] = int(rest)
            elif word:
                raise Malformed(f"the keyword {word[:24]!r} is unknown or repeated", position)
            position = line.end()
        else:
            raise Malformed(f"has more than the limit of {MAX_PAM_LINES:,} lines")
        if absent := [key.upper() for key in _PAM_NUMBERS if key not in header]:
            raise Malformed(f"has no {absent[0]} line")
        return header | {"tupltype": " ".join(types), "text": bytes(data[start : line.end()])}, line.end()

    def write(self, value: Any, /, *args: Any) -> Payload:
        if (text := value.get("text")) and self.read(memoryview(text), 0)[0] == value:
            return bytes(text)
        lines = ["", *(f"# {comment}" for comment in value.get("comments", ()))]
        lines += [f"{key.upper()} {value[key]:d}" for key in _PAM_NUMBERS]
        lines += [f"TUPLTYPE {value['tupltype']}"] if value.get("tupltype") else []
        if any("\n" in line for line in lines):
            raise Malformed("a comment or tuple type must be one line")
        raw = "\n".join([*lines, "ENDHDR\n"]).encode("utf-8", "surrogateescape")
        self.read(memoryview(raw), 0)
        return raw

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        numbers = {key: draw.integer(1, 5 if limit == MAX_DIMENSION else limit) for key, limit in _PAM_NUMBERS.items()}
        lines = bytes(self.write(numbers)).splitlines(keepends=True)[1:-1]
        lines += [draw.choice([b"\n", b"# a comment\n", b"TUPLTYPE  OWN\n"]) for _ in range(draw.count(2))]
        turn = draw.integer(0, 3)
        return self.read(memoryview(b"".join([b"\n", *lines[turn:], *lines[:turn], b"ENDHDR\n"])), 0)[0]

    def describe(self) -> str:
        return "LF, then lines that each end in LF"

    def tables(self) -> Iterable[Table]:
        rows = [
            ("`WIDTH n`, `HEIGHT n`", "once each", "In pixels."),
            ("`DEPTH n`", "once", "Samples per pixel. This alone decides the layout."),
            ("`MAXVAL n`", "once", "The largest sample, from 1 to 65535."),
            ("`TUPLTYPE text`", "any number", "What the samples mean, such as `RGB_ALPHA`. Joined with a space."),
            ("`# text`, or blank", "any number", "Ignored."),
            ("`ENDHDR`", "last", "The raster follows its LF at once."),
        ]
        yield Table("The lines of a PAM header", "They come in any order.", ("Line", "Occurs", "Meaning"), rows)
