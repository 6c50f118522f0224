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

from typing import Any

from construct import Const, Int8ul, Int16ul, Int32ul, Prefixed, Struct, Switch, Tell, this

from ..fields import Bounded, Call, Marked, Require, Surplus, View
from .header import ALIGNMENT as ALIGNMENT
from .header import Dictionary
from .header import data_size as data_size
from .header import element_type as element_type

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 1 << 18
"""The longest header text. numpy itself reads 10,000 characters by default."""
PICKLED = "holds Python objects, which are stored as a pickle; tensorio never loads one, since that runs code"

_LongLength = Bounded(Int32ul, 0, MAX_HEADER_BYTES)
_TEXTS = {1: Dictionary("Latin-1", 10), 2: Dictionary("Latin-1", 12), 3: Dictionary("UTF-8", 12)}
_Text = Switch(this.major, {n: Prefixed(Int16ul if n == 1 else _LongLength, text) for n, text in _TEXTS.items()})


def lowest_version(header: Any) -> int:
    if isinstance(header["descr"], str):
        return 1
    if max(repr(header["descr"])) > "\xff":
        return 3
    return 1 if len(_TEXTS[1].write(header)) < 1 << 16 else 2


def holds_values(header: Any) -> bool:
    return not element_type(header["descr"]).hasobject


Preamble = Struct(
    "magic" / Const(MAGIC) * "Identifies the format.",
    "major" / Marked("tag", Bounded(Int8ul, 1, 3)) * "The version.",
    "minor" / Const(0, Int8ul) * "Zero in every version so far.",
    "header" / _Text * "The array's type, order and shape.",
    "data_start" / Tell * "The offset reached so far.",
)

_holds_values = Call("`descr` has no `O`", holds_values, this.header)

Header = Preamble + Struct(Require(_holds_values, f"the array {PICKLED}", kind="unsupported-format"))

File = Header + Struct(
    "data" / View(Call("the product of `shape` x the element size", data_size, this.header)) * "The elements.",
    "surplus" / Surplus() * "numpy ignores further bytes, though they mean that the shape or the data is wrong.",
)
