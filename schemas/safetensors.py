"""safetensors (`.safetensors`, `.safetensors.index.json`)

A length, a JSON header, then the values of all tensors. There is no magic number and no version.

## Tensors

Values are little-endian and in C order. Sorted by `data_offsets`, the tensors must tile `data` exactly: no gap, no
overlap and no byte left over. The reference writer sorts them by dtype, in the order listed for `dtype`, then by name,
and pads the header with spaces to a multiple of 8 bytes, which aligns every tensor. Other writers do neither.

`F4` and `F6_*` values form one bit stream, lowest bits first, and must fill whole bytes.

## Shards

A large model is several such files beside an index, by a convention of the Hugging Face Hub:
`model.safetensors.index.json` with `model-00001-of-00003.safetensors` and so on.

## Source

`safetensors/src/tensor.rs` and the README in <https://github.com/huggingface/safetensors>.
"""

from typing import Any

from construct import Int64ul, Prefixed, Struct, Tell, this

from .dialects.json.shapes import Either, Items, Natural, Null, Object, Text
from .dialects.json.text import Document, Json
from .fields import MAX_RANK, Bounded, Call, Limit, Surplus, View

MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"

DTYPES = {
    "U64": "uint64",
    "I64": "int64",
    "F64": "float64",
    "C64": "complex64",
    "F32": "float32",
    "U32": "uint32",
    "I32": "int32",
    "BF16": "bfloat16",
    "F16": "float16",
    "U16": "uint16",
    "I16": "int16",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I8": "int8",
    "U8": "uint8",
    "F6_E3M2": "float6_e3m2fn",
    "F6_E2M3": "float6_e2m3fn",
    "F4": "float4_e2m1fn",
    "BOOL": "bool",
}
"""Each dtype's numpy or ml_dtypes name, in the order that the reference writer lays tensors out."""

Entry = Object(
    "Entry",
    "dtype" / Text(DTYPES) * "The number in the name is the bits per value. `BOOL` takes a byte.",
    "shape" / Items(Natural("dimension"), most=MAX_RANK) * "Outermost first; empty for a scalar.",
    "data_offsets" / Items(Natural("offset"), 2, 2) * "Where the values begin and end, from the start of `data`.",
    positional=True,
)

Metadata = Object("Metadata", others=Text() * "Free-form text.")

Entries = Object(
    "Entries",
    METADATA / Either(Metadata, Null()).optional() * "Properties of the whole file.",
    others=Entry * "A tensor, under its name.",
)


def entries_of(header: Any) -> dict[str, Any]:
    """The tensors' entries in a header, by name."""
    entries = dict(header.value if isinstance(header, Document) else header)
    entries.pop(METADATA, None)
    if list in map(type, entries.values()):
        return dict(zip(entries, Entry.keyed(entries.values()), strict=True))
    return entries


# Some writers put numbers in the metadata. The reference refuses that, but the weights are intact.
_AnyMetadata = Object("Entries", METADATA / Either(Object("Metadata"), Null()).optional(), others=Entry)
HeaderText = Json(Entries, multiple=8, embedded=True, lenient=_AnyMetadata)


def data_size(header: Any) -> int:
    return int(max([entry["data_offsets"][1] for entry in entries_of(header).values()], default=0))


File = Struct(
    "header" / Prefixed(Bounded(Int64ul, 0, MAX_HEADER_BYTES), HeaderText) * "Every tensor's type, shape and place.",
    "data_start" / Tell * "Where `data` starts.",
    "data" / View(Call("the largest end in `data_offsets`", data_size, this.header)) * "The values of all tensors.",
    "surplus" / Surplus() * "The reference refuses further bytes.",
)

Shards = Object(
    "Shards",
    "metadata" / Object("IndexMetadata").optional() * "`total_size` is the sum of the tensors' bytes.",
    "weight_map" / Object("WeightMap", others=Text() * "The file that holds this tensor.") * "Every tensor's shard.",
)

IndexText = Json(Shards, indent=2)

Index = Struct("index" / IndexText * "The whole file. File names in it are relative to its folder.")

FILES = {"The `.safetensors` file": File, "The index of a sharded model": Index}
LIMITS = [Limit(MAX_HEADER_BYTES, "The longest header, as in the reference.")]
