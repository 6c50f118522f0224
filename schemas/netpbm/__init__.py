"""Netpbm images (`.pbm`, `.pgm`, `.ppm`, `.pam`, `.pfm`, `.pnm`)

One or more images end to end, each a text header and a raster. The magic number decides the kind, not the suffix.

| Magic | Kind | Raster | Shape |
|---|---|---|---|
| `P1`, `P4` | PBM | text, packed bits | (height, width) |
| `P2`, `P5` | PGM | text, binary | (height, width) |
| `P3`, `P6` | PPM | text, binary | (height, width, 3): red, green, blue |
| `P7` | PAM | binary | (height, width, depth); (height, width) if depth is 1 |
| `Pf`, `PF` | PFM | float32 | (height, width), (height, width, 3) |

## Headers

Whitespace is space, tab, LF, VT, FF or CR. A comment runs from `#` up to the next CR or LF, may hold any other byte,
and ends a number. Exactly one whitespace byte ends the header: a binary raster may itself start with bytes that look
like whitespace or `#`.

So a header that ends in CRLF, read by the letter, moves every sample by one byte. Where the file's size shows that the
LF belongs to the header it is read that way, and where the size leaves doubt the file is refused.

## Rasters

Rows run from top to bottom, and the samples of a pixel lie together. A sample is from 0 to `maxval`, never rescaled.

- **Binary**: one byte per sample, or two, big-endian, if `maxval` is over 255.
- **Packed bits**: each row is padded to whole bytes, and the highest bit comes first. In PBM **1 is black**; in a PAM
  of type `BLACKANDWHITE`, 0 is.
- **Text**: decimal numbers, each followed by whitespace. In `P1` each sample is one digit and needs no whitespace, and
  other text may follow the last. Lines have no relation to rows.
- **PFM**: the **bottom row comes first**. The values are little-endian if `scale` is negative, else big-endian.

## Source

The pbm, pgm, ppm, pam and pfm manual pages of Netpbm, <https://netpbm.sourceforge.net/doc/>.
"""

import math
from typing import Any

from construct import If, IfThenElse, Struct, Switch, Tell, len_, this

from ..fields import Bounded, Call, Decimal, Limit, Marked, Repeat, Require, Surplus, Token, View, Word
from .leaves import COMMENT as COMMENT
from .leaves import MAGIC as MAGIC
from .leaves import MAX_DIMENSION, Delimiter, TextRaster
from .leaves import MAX_MAXVAL as MAX_MAXVAL
from .pam import MAX_LINES, Pam

PLAIN = ("P1", "P2", "P3")
COLOUR = ("P3", "P6", "PF")


def shape_of(magic: str, header: Any) -> tuple[int, ...]:
    depth = 3 if magic in COLOUR else header.get("depth", 1)
    return (header["height"], header["width"], depth)[: 2 if depth == 1 else 3]


def sample_count(magic: str, header: Any) -> int:
    return math.prod(shape_of(magic, header))


def raster_size(magic: str, header: Any) -> int | None:
    """The bytes of a binary raster; None for text."""
    if magic in PLAIN:
        return None
    if magic == "P4":
        return int(header["height"] * -(-header["width"] // 8))
    return sample_count(magic, header) * (4 if "scale" in header else 1 + (header["maxval"] > 255))


def uses_crlf(header: Any) -> bool:
    return any(b"\r\n" in (header.get(key) or b"") for key in ("before_width", "before_height", "before_last"))


def _gap(default: bytes) -> Token:
    examples = [default, b" ", b"\t\r", b"\r\n", b"\n# a comment\n", b" #\xa8 1\r "]
    return Token(rb"(?:\s++|%s)++" % COMMENT, "whitespace or comments", examples, default)


def _positive(most: int, examples: Any) -> Bounded:
    return Bounded(Decimal(examples=examples), 1, most)


_Dimension = Marked("dimension", _positive(MAX_DIMENSION, [1, 2, 3, 5, 8, 9]))
_Scale = Word(
    rb"[-+]?(?=[0.]*+[1-9])(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?",
    "a decimal number other than zero",
    ["-1.0", "1.0", "-1.000000", "1"],
)

Bitmap = Struct(
    "before_width" / _gap(b"\n") * "Usually LF.",
    "width" / _Dimension * "In pixels. Leading zeros are allowed, and no sign is.",
    "before_height" / _gap(b" ") * "Usually a space.",
    "height" / _Dimension * "In pixels.",
)

Pixmap = Bitmap + Struct(
    "before_last" / _gap(b"\n") * "Usually LF.",
    "maxval" / _positive(MAX_MAXVAL, [255, 1, 15, 256, 1000, MAX_MAXVAL]) * "The largest value that a sample may have.",
)

Floatmap = Bitmap + Struct(
    "before_last" / _gap(b"\n") * "Usually LF.",
    "scale" / _Scale * "Its sign gives the byte order. Its magnitude is a unit, which is not applied to the values.",
)

HEADERS: dict[str, Any] = {
    **dict.fromkeys(["P1", "P4"], Bitmap),
    **dict.fromkeys(["P2", "P3", "P5", "P6"], Pixmap),
    "P7": Pam,
    **dict.fromkeys(["Pf", "PF"], Floatmap),
}

_Magic = Word(MAGIC, "a magic number (P1 to P7, Pf or PF) with no byte-order mark before it", list(HEADERS))
_IS_TEXT = Call("{1} is `P1`, `P2` or `P3`", tuple.__contains__, PLAIN, this.magic)
_SIZE = Call("the size of the raster", raster_size, this.magic, this.header)
_Delimiter = Delimiter(_SIZE, Call("the header has CRLF", uses_crlf, this.header))
_Text = TextRaster(Call("width x height x depth", sample_count, this.magic, this.header))

Image = Struct(
    "magic" / Marked("tag", _Magic) * "The kind of image.",
    "header" / Switch(this.magic, HEADERS) * "Its size and range.",
    "delimiter" / If(this.magic != "P7", _Delimiter) * "Ends the header. A comment may come before it.",
    "raster_start" / Tell * "The offset reached so far.",
    "raster" / IfThenElse(_IS_TEXT, _Text, View(_SIZE)) * "The samples.",
    "gap" / Token(rb"\s*+", "whitespace, if any", [b"", b"\n"], b"") * "Netpbm's tools skip it. Empty after text.",
)

MAX_IMAGES = 1 << 17
_Images = Repeat(Image, rb"\A|P", "at the start, and while `P` follows", MAX_IMAGES)

File = Struct(
    "images" / _Images * "The images, of any kinds and sizes.",
    Require(len_(this.images) > 0, "a file needs at least one image"),
    "surplus" / Surplus() * "Further bytes mean that a header is wrong.",
)

FILES = {"The file": File}
LIMITS = [
    Limit(MAX_DIMENSION, "The largest width, height or depth."),
    Limit(MAX_MAXVAL, "The largest maxval."),
    Limit(MAX_IMAGES, "The most images in one file."),
    Limit(MAX_LINES, "The most lines in a PAM header."),
]
