"""The weights, `.bin`. Parse and build it with `slots=`: the blobs that the graph's layers read, in order."""

from __future__ import annotations

from operator import attrgetter

from construct import Computed, If, Int32ul, Struct, Tell, this

from ..fields import ITEM, Call, Each, Filler, Mapped, Marked, Surplus, Table, View, option
from .notation import PACKED, RAW, TAGGED, Slot

TAGS = {"float32": 0, "float16": 0x01306B47, "bfloat16": 0x01348B83, "int8": 0x000D4B38}
"""The tag to write for each dtype."""
DTYPES = {tag: dtype for dtype, tag in TAGS.items()} | {0x0002C056: "float32"}
"""What each tag is read as. Any other tag announces a codebook."""
CODEBOOK_TAG = 1
"""The tag that ncnn's converters gave a codebook."""
HALF_PADDING = b"\x83\x22"
"""What pnnx puts after an odd number of float16 values."""
UNTAGGED = {RAW: "float32", PACKED: "uint8"}

_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 1, "uint8": 1}
_WIDTHS: dict[int | str, int] = {key: _BYTES[dtype] for table in (DTYPES, UNTAGGED) for key, dtype in table.items()}


def size_of(slot: Slot, tag: int | None) -> int:
    """The bytes that a blob's values take."""
    return slot.values * _WIDTHS.get(slot.blob.storage if tag is None else tag, 1)


def has_codebook(tag: int | None) -> bool:
    return tag is not None and tag not in DTYPES


_Tag = Mapped(Int32ul, int, int, "uint32, little-endian", lambda draw: draw.choice([*DTYPES, CODEBOOK_TAG]))
_is_tagged = Call("the blob's storage is tagged", attrgetter("tagged"), ITEM)
_has_codebook = Call('{0} is there and is none of those in "Storage tags"', has_codebook, this.tag)
_size = Call("the number of values x the bytes per value", size_of, ITEM, this.tag)

StoredBlob = Struct(
    "tag" / If(_is_tagged, Marked("tag", _Tag)) * 'How the values are stored: see "Storage tags".',
    "codebook" / If(_has_codebook, View(1024)) * "256 float32. Each value is then a uint8 index into them.",
    "offset" / Tell * "Where the values start, always a multiple of 4.",
    "size" / Computed(_size) * "In bytes.",
    "data" / View(this.size) * "The values in C order.",
    "padding" / If(this.size % 4, Filler(-this.size % 4)) * "To a multiple of 4, after the last blob too. Any bytes.",
)

Weights = Struct(
    "blobs" / Each(option("slots", ()), StoredBlob, 'blob of each layer: see "Blobs by layer"') * "In layer order.",
    "surplus" / Surplus() * "ncnn ignores what follows, though it means that the files do not match.",
)


def whole_size(slot: Slot, dtype: str) -> int:
    """The bytes of a blob with its tag and padding. If it has a tag, that says `dtype`."""
    size = size_of(slot, TAGS[dtype] if slot.tagged else None)
    return slot.tagged * _Tag.sizeof() + size + -size % 4


def tag_table() -> Table:
    rows = [
        *[[storage, "none", dtype, str(_BYTES[dtype])] for storage, dtype in UNTAGGED.items()],
        *[[TAGGED, f"`0x{tag:08X}`", dtype, str(_BYTES[dtype])] for tag, dtype in DTYPES.items()],
        [TAGGED, "any other", "uint8 index into `codebook`", "1"],
    ]
    text = (
        "The layer decides a blob's storage. Each tagged blob has a tag of its own, so types mix in one file. "
        "float16 is IEEE's, and bfloat16 is the upper half of a float32. "
        f"ncnn's converters give a codebook the tag {CODEBOOK_TAG}; another unknown tag suggests a misread file."
    )
    return Table("Storage tags", text, ["Storage", "Tag", "Values", "Bytes per value"], rows)
