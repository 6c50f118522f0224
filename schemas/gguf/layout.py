"""The container. Its contents are written once, and made for each byte order and width of sizes."""

from functools import cache, partial
from operator import methodcaller
from typing import Any, NamedTuple

from construct import (
    Array,
    Computed,
    Const,
    Enum,
    Error,
    FormatField,
    GreedyBytes,
    If,
    Int8ul,
    Int32ul,
    Prefixed,
    Rebuild,
    Struct,
    Switch,
    Tell,
    len_,
    this,
)

from ..fields import (
    MAX_RANK,
    Bounded,
    Calculated,
    Call,
    Counted,
    Filler,
    Limit,
    Mapped,
    Marked,
    Recursive,
    Require,
    Schema,
    Strings,
    Surplus,
    exact_float32,
    text_of,
    utf8,
)
from .blocks import TYPES, byte_size
from .leaves import Bools, Data, FinalPadding, Numbers, Variant

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 20
MAX_ELEMENTS = 1 << 30
MAX_NESTING = 8
MAX_ALIGNMENT = 1 << 24
LIMITS = [
    Limit(MAX_KEYS, "The most metadata keys."),
    Limit(MAX_TENSORS, "The most tensors in one file."),
    Limit(MAX_ELEMENTS, "The most elements in one array."),
    Limit(MAX_NESTING, "How many arrays may lie one inside another."),
    Limit(MAX_ALIGNMENT, "The largest `general.alignment`."),
    Limit(MAX_RANK, "The most dimensions of a tensor."),
]
DEFAULT_ALIGNMENT = 32
ALIGNMENT = "general.alignment"

BYTE_ORDERS = {1: "<", 2: "<", 3: "<", 2 << 24: ">", 3 << 24: ">"}
"""For each value of `version`."""

_CODES = {
    "uint8": "B",
    "int8": "b",
    "uint16": "H",
    "int16": "h",
    "uint32": "L",
    "int32": "l",
    "float32": "f",
    "bool": "",
    "string": "",
    "array": "",
    "uint64": "Q",
    "int64": "q",
    "float64": "d",
}
"""The value types in the order of their ids."""
NUMBERS: dict[str, Any] = {name: code for name, code in _CODES.items() if code}
"""The numeric value types, which have numpy's names, with their `struct` codes."""


def fits_key(key: str, type: str, value: Any) -> bool:
    return key != ALIGNMENT or ("int" in type and 0 < value <= MAX_ALIGNMENT and not value & value - 1)


def alignment_of(entries: Any) -> int:
    return next((entry["value"] for entry in entries if entry["key"] == ALIGNMENT), DEFAULT_ALIGNMENT)


def _data_size(tensors: Any) -> int | None:
    """None if the last tensor is of an unknown type."""
    end: int = max((tensor["offset"] + tensor["size"] for tensor in tensors if tensor["size"] is not None), default=0)
    return None if any(tensor["size"] is None and tensor["offset"] >= end for tensor in tensors) else end


def _count(number: Schema, limit: int, items: Any) -> Schema:
    return Marked("count", Rebuild(Bounded(number, 0, limit), len_(items)))


class _Schemas(NamedTuple):
    array: Schema
    entry: Schema
    tensor: Schema
    contents: Schema


@cache
def _layout(order: Any, size_code: Any) -> _Schemas:
    uint32, size = FormatField(order, "L"), FormatField(order, size_code)
    string_type = f"uint{8 * size.length} byte count, then UTF-8 text"
    string = Marked("text", Mapped(Prefixed(size, GreedyBytes), text_of, utf8, string_type, methodcaller("text")))
    value_type = Marked("tag", Enum(uint32, **{name: code for code, name in enumerate(_CODES)}))
    inner_array = Recursive(lambda: array, MAX_NESTING + 2)  # inside a file, its contents and an entry
    elements = {
        **{name: Numbers(this.count, order + code) for name, code in NUMBERS.items()},
        "bool": Bools(this.count),
        "string": Strings(this.count, size),
        "array": Array(this.count, inner_array),
    }
    array: Schema = Struct(
        "type" / value_type * "Of every element.",
        _KnownType,
        "count" / Marked("count", Bounded(size, 0, MAX_ELEMENTS)) * "Of elements, not bytes.",
        "elements" / Switch(this.type, elements, default=Error) * "End to end, each as an entry's `value` is.",
    )
    values = {
        **{name: FormatField(order, code) for name, code in NUMBERS.items()},
        "float32": exact_float32(order),
        "bool": Mapped(Int8ul, int, int, "uint8, 0 or 1", lambda draw: int(draw.boolean())),
        "string": string,
        "array": inner_array,
    }
    entry = Struct(
        "key" / string * "Unique in the file. By convention lower-case words joined by dots.",
        "type" / value_type * "Of the value. Loaders expect one particular type for each key that they know.",
        _KnownType,
        "value" / Switch(this.type, values, default=Error) * "As `type` says. A `bool` is true unless it is 0.",
        Require(_FITS_KEY, f"{ALIGNMENT} must be an integer and a power of two up to {MAX_ALIGNMENT:,}"),
    )
    tensor = Struct(
        "name" / string * "What the loader asks for.",
        "dimensions" / Counted(uint32, Marked("dimension", size), MAX_RANK) * "Fastest first; none for a scalar.",
        "type" / Enum(uint32, **{name: type.code for name, type in TYPES.items()}) * "ggml adds types over time.",
        "offset" / Marked("offset", FormatField(order, "Q")) * "From `data_start`. A multiple of the alignment.",
        "size" / Calculated(_SIZE) * "In bytes. A tensor of an unknown type reaches to the next, or to the file's end.",
    )
    contents = Struct(
        "tensor_count" / _count(size, MAX_TENSORS, this.tensors) * "In this file, if the model is split.",
        "entry_count" / _count(size, MAX_KEYS, this.entries) * "The number of keys.",
        "entries" / Array(this.entry_count, entry) * "The metadata: hyperparameters, vocabulary, chat template.",
        "tensors" / Array(this.tensor_count, tensor) * "In the order of their data.",
    )
    return _Schemas(array, entry, tensor, contents)


def _contents(order: str, size_code: str) -> Schema:
    return _layout(order, size_code).contents


_KnownType = Require(Call("{0} is listed", _CODES.__contains__, this.type), "has the unknown type {0}", this.type)
_FITS_KEY = Call(f"`{ALIGNMENT}` is a power of two", fits_key, this.key, this.type, this.value)
_SIZE = Call("the product of {1} / values a block x bytes a block", byte_size, this.type, this.dimensions)
_ALIGNMENT = Call(f"the value of `{ALIGNMENT}`, or {DEFAULT_ALIGNMENT}", alignment_of, this.contents.entries)
_DATA_SIZE = Call("the largest `offset` + `size`", _data_size, this.contents.tensors)
_KNOWN_VERSION = Call("{0} is 1, 2 or 3", BYTE_ORDERS.__contains__, this.version)
_TO_DATA = -this.contents_end % this.alignment

ValueArray, Entry, TensorInfo, Contents = _layout("<", "Q")

# The rare layouts are made and compiled only when a file has one.
_Narrow = Variant(partial(_contents, "<", "L"), "`Contents`, but with uint32 for each count, length and dimension")
_BigEndian = Variant(partial(_contents, ">", "Q"), "`Contents`, but big-endian throughout")
_VERSIONS = {1: _Narrow, 2: Contents, 3: Contents, 2 << 24: _BigEndian, 3 << 24: _BigEndian}

Head = Struct(
    "magic" / Const(b"GGUF") * "The same in both byte orders.",
    "version" / Marked("tag", Int32ul) * "Read as little-endian, so a big-endian file has 0x02000000 or 0x03000000.",
    Require(_KNOWN_VERSION, "the version {0} is not 1, 2 or 3", this.version),
    "contents" / Switch(this.version, _VERSIONS, default=Error) * "One layout, in the version's widths and byte order.",
    "contents_end" / Tell * "The offset reached so far.",
    "alignment" / Calculated(_ALIGNMENT) * "Of the data and of every tensor in it.",
    "data_start" / Computed(this.contents_end + _TO_DATA) * "The next multiple of the alignment.",
)

File = Head + Struct(
    "padding" / If(this.contents.tensor_count > 0, Filler(_TO_DATA)) * "Zeros.",
    "data" / Data(_DATA_SIZE) * "The tensors, with zeros between them up to the alignment.",
    "data_end" / Tell * "The offset reached so far.",
    "final_padding" / FinalPadding(-this.data_end % this.alignment) * "Zeros. MLX and vocabulary files leave it out.",
    "surplus" / Surplus() * "ggml ignores further bytes, but they mean that the file is damaged.",
)
