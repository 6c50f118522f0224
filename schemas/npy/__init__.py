"""NumPy array (`.npy`)

One array: a short text header, then the elements with no padding between them.

## Versions

1.0 has a 16-bit header length, 2.0 a 32-bit one, and 3.0 is 2.0 with the header in UTF-8 instead of Latin-1. numpy
writes the lowest version that holds the header, and pads it so that the data starts at a multiple of 64. Old files
align to 16; only the length field says where the data starts.

## Element types

A plain `descr` is a byte order (`<` little, `>` big, `|` none), a kind and a size in bytes:

| Kind | Elements |
|---|---|
| `b` | booleans, one byte each |
| `i`, `u`, `f`, `c` | signed, unsigned, IEEE float, complex. `f16` is the writing machine's long double |
| `S`, `V` | bytes padded with NUL; opaque bytes |
| `U` | UTF-32 text. The size counts characters: `<U3` takes 12 bytes |
| `M`, `m` | dates and durations as int64, with a unit: `<M8[D]` |
| `O` | Python objects. The data is then a pickle, which runs code when loaded, and is refused |

A record type is a list of `(name, descr)` or `(name, descr, shape)`, which may nest. Its fields lie end to end; one
with an empty name and the kind `V` is padding. A name may be `(title, name)`. bfloat16 and float8 have no name.

## Source

`numpy/lib/_format_impl.py` in <https://github.com/numpy/numpy>.
"""

import math
from collections.abc import Mapping
from typing import Any

from construct import Const, Int8ul, Int16ul, Int32ul, Prefixed, Struct, Switch, Tell, this

from ..fields import MAX_COUNT, MAX_RANK, Bounded, Call, Draw, Limit, Marked, Require, Surplus, View
from .elements import EXAMPLES
from .elements import element_type as element_type
from .literal import Key, Literal

MAGIC = b"\x93NUMPY"
ALIGNMENT = 64
MAX_HEADER_BYTES = 1 << 18
PICKLED = "holds Python objects, which are stored as a pickle; tensorio never loads one, since that runs code"
_GROWTH_DIGITS = 21
"""numpy leaves room for the slowest axis to grow to so many digits."""


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(type(size) is int and size >= 0 for size in value)


def _drawn_descr(draw: Draw) -> Any:
    descr = draw.variant("dtype", EXAMPLES, lambda descr: element_type(descr).name)
    can_be_swapped = isinstance(descr, str) and descr.startswith("<")
    is_big = draw.variant("byte_order", ["little"] * 3 + ["big"] * can_be_swapped) == "big"
    return ">" + descr[1:] if is_big else descr


KEYS = [
    Key(
        "descr",
        "a str or a list",
        "The element type.",
        accepts=lambda value: element_type(value) is not None,
        draw=_drawn_descr,
    ),
    Key(
        "fortran_order",
        "True or False",
        "Whether the first index varies fastest, not the last.",
        accepts=lambda value: isinstance(value, bool),
        draw=lambda draw: draw.variant("order", [False, True], lambda fortran: "Fortran" if fortran else "C"),
        given=bool,
    ),
    Key(
        "shape",
        "a tuple of sizes",
        "The logical shape, whatever the order. `()` is one element.",
        accepts=_is_shape,
        draw=lambda draw: draw.shape(),
        given=lambda sizes: tuple(map(int, sizes)),
    ),
]


def _padded(text: bytes, header: Mapping[str, Any], start: int) -> bytes:
    if shape := header["shape"]:
        text += b" " * (_GROWTH_DIGITS - len(str(shape[-1 if header["fortran_order"] else 0])))
    return text + b" " * (ALIGNMENT - (start + len(text) + 1) % ALIGNMENT) + b"\n"


def _text(length: Any, encoding: str) -> Any:
    return Prefixed(length, Literal(KEYS, encoding, this.header_start + length.sizeof(), _padded))


def data_size(header: Mapping[str, Any]) -> int:
    return int(math.prod(header["shape"]) * element_type(header["descr"]).itemsize)


def _rank(header: Mapping[str, Any]) -> int:
    return len(header["shape"])


def _fits_an_array(header: Mapping[str, Any]) -> bool:
    count, itemsize = math.prod(filter(None, header["shape"])), element_type(header["descr"]).itemsize
    return not count * itemsize >> 63 if itemsize else count <= MAX_COUNT


def _holds_values(header: Mapping[str, Any]) -> bool:
    return not element_type(header["descr"]).hasobject


_LongLength = Bounded(Int32ul, 0, MAX_HEADER_BYTES)
_VERSIONS = {1: _text(Int16ul, "Latin-1"), 2: _text(_LongLength, "Latin-1"), 3: _text(_LongLength, "UTF-8")}
_RANK = Call("the rank of `shape`", _rank, this.header)

Preamble = Struct(
    "magic" / Const(MAGIC) * "Identifies the format.",
    "major" / Marked("tag", Bounded(Int8ul, 1, 3)) * "The version.",
    "minor" / Const(0, Int8ul) * "Zero in every version so far.",
    "header_start" / Tell * "The offset reached so far.",
    "header" / Switch(this.major, _VERSIONS) * "The array's type, order and shape.",
    Require(_RANK <= MAX_RANK, f"the shape has {{0:,}} dimensions; the limit is {MAX_RANK}", _RANK),
    Require(
        Call("`shape` is one that an array can have", _fits_an_array, this.header),
        "the shape has more elements than an array can hold",
    ),
    "data_start" / Tell * "The offset reached so far.",
)

File = Preamble + Struct(
    Require(Call("`descr` has no `O`", _holds_values, this.header), f"the array {PICKLED}", kind="unsupported-format"),
    "data" / View(Call("the product of `shape` x the element size", data_size, this.header)) * "The elements.",
    "surplus" / Surplus() * "numpy ignores further bytes, though they mean that the shape or the data is wrong.",
)

FILES = {"The file": File}
LIMITS = [
    Limit(MAX_HEADER_BYTES, "The longest header text. numpy itself reads 10,000 characters by default."),
    Limit(MAX_RANK, "The most dimensions of an array."),
]
