"""NumPy archive (`.npz`)

A ZIP archive with one `<name>.npy` member per array, stored (`numpy.savez`) or deflated (`numpy.savez_compressed`).

## Reading

The directory near the end is the authority on which members there are, in what order, and on their sizes and CRCs.
A member's bytes follow its own header, whose `extra` often differs from the directory's. They are a `.npy` file, after
inflating them if `method` is not 0. A member that does not start as one does is some other file, and no tensor. One
that the directory does not list has been deleted.

Nothing needs to be aligned, and numpy aligns nothing. tensorio pads `extra` so that the elements of the stored members
that it writes start at a multiple of 64.

## Extra records

An `extra` is a series of records: a uint16 id, a uint16 size and that many bytes. Id `0xD935` is padding: a uint16
alignment, then zeros. Id 1 is zip64: it holds a uint64 for each of `size`, `compressed_size` and `offset` that is
`0xFFFFFFFF`, in that order. In a member's own header it holds both sizes, and numpy writes it whether needed or not.

## Source

`APPNOTE.TXT` of PKWARE, <https://pkware.cachefly.net/webdocs/casestudies/APPNOTE.TXT>, and `numpy/lib/_npyio_impl.py`
in <https://github.com/numpy/numpy>.
"""

from typing import Any

from construct import (
    Bytes,
    Const,
    GreedyBytes,
    GreedyRange,
    If,
    IfThenElse,
    Int16ul,
    Int32ul,
    Int64ul,
    Prefixed,
    Rebuild,
    Struct,
    Tell,
    len_,
    this,
)

from ..fields import PARTIAL, Call, Marked, Repeat, Surplus, Token, option
from .member import DESCRIPTOR, Contents
from .member import IN_ZIP64 as IN_ZIP64
from .member import PADDING as PADDING
from .member import STREAMED as STREAMED
from .member import ZIP64 as ZIP64
from .member import extra_of as extra_of
from .member import padding as padding
from .member import records as records
from .member import widened as widened
from .member import zip64_record as zip64_record

STORED, DEFLATED, BZIP2, LZMA = 0, 8, 12, 14
METHODS = {STORED: "stored", DEFLATED: "deflate", BZIP2: "bzip2", LZMA: "LZMA"}
MAX_RATIO = 1032
"""How many times its size a member may inflate to. Deflate can do no better."""
MAX_EXCESS = 1 << 30
"""The bytes by which all bzip2 and LZMA members together may go beyond that ratio."""
ENCRYPTED, UTF8 = 1, 1 << 11
MEMBER, ENTRY, END64, END = b"PK\3\4", b"PK\1\2", b"PK\6\6", b"PK\5\6"


def has_wide_sizes(extra: bytes, contents: Any) -> bool:
    return ZIP64 in records(extra) or len(contents) >= IN_ZIP64


_Size = Marked("length", Int32ul)
_WIDE = Call("`extra` has a zip64 record or `contents` is 4 GiB or more", has_wide_sizes, this._.extra, this._.contents)

_Properties = Struct(
    "version_needed" / Int16ul * "Ten times the ZIP version that can extract it: 20, or 45 for zip64.",
    "flags" / Int16ul * "Bit 0: encrypted, which is refused. Bit 3: a descriptor follows. Bit 11: `name` is UTF-8.",
    "method" / Int16ul * "0 for stored, 8 for raw deflate; from other zippers, 12 for bzip2 and 14 for LZMA.",
    "time" / Int16ul * "Of the last change, as in MS-DOS.",
    "date" / Int16ul * "numpy writes 33, which is 1980-01-01.",
    "crc" / Int32ul * "CRC-32 of the member before compression.",
    "compressed_size" / _Size * "Bytes in the archive, or `0xFFFFFFFF` for the zip64 record's value.",
    "size" / _Size * "Bytes before compression, or `0xFFFFFFFF` for the zip64 record's value.",
    "name_size" / Rebuild(Marked("length", Int16ul), len_(this.name)) * "In bytes.",
    "extra_size" / Rebuild(Marked("length", Int16ul), len_(this.extra)) * "In bytes.",
)

_Names = Struct(
    "name" / Bytes(this.name_size) * "The tensor's name and `.npy`, in UTF-8 or code page 437. It may hold `/`.",
    "extra" / Bytes(this.extra_size) * "Extra records.",
)

Descriptor = Struct(
    "signature" / Const(DESCRIPTOR) * "Starts a descriptor.",
    "crc" / Int32ul * "As in the directory.",
    "compressed_size" / IfThenElse(_WIDE, Int64ul, Int32ul) * "The size of `contents`.",
    "size" / IfThenElse(_WIDE, Int64ul, Int32ul) * "Bytes before compression.",
)

# Two keywords of `parse` help with large and damaged files: `stated_sizes`, a function that gives the directory's
# compressed sizes by member offset, and `partial`, which lets the last member be cut short.
_Contents = Contents(
    this.flags,
    this.compressed_size,
    this.size,
    this.extra,
    this.start,
    option("stated_sizes", None),
    PARTIAL,
)

Member = Struct(
    "start" / Tell * "The offset that the directory gives for this member.",
    "signature" / Const(MEMBER) * "Starts a member.",
    *_Properties.subcons,
    *_Names.subcons,
    "contents_start" / Tell * "The offset reached so far.",
    "contents" / _Contents * "The `.npy` file, compressed as `method` says.",
    "descriptor"
    / If(this.flags & STREAMED, Descriptor)
    * "From a writer that could not seek, and so left the CRC and sizes above as zero.",
)

Entry = Struct(
    "signature" / Const(ENTRY) * "Starts an entry of the directory.",
    "version_made_by" / Int16ul * "The writer's ZIP version; the high byte is its system, 3 for Unix.",
    *_Properties.subcons,
    "comment_size" / Rebuild(Marked("length", Int16ul), len_(this.comment)) * "In bytes.",
    "disk" / Int16ul * "Where the member starts, in an archive split over disks; else 0.",
    "internal_attributes" / Int16ul * "Bit 0: the member is text.",
    "external_attributes" / Int32ul * "From Unix, the high half is the file mode.",
    "offset" / Marked("offset", Int32ul) * "Where the member starts, or `0xFFFFFFFF` for the zip64 record's value.",
    *_Names.subcons,
    "comment" / Bytes(this.comment_size) * "Free text.",
)

MEMBER_BYTES = len(MEMBER) + _Properties.sizeof()
"""The size of a member up to its name."""
ENTRY_BYTES = sum(field.sizeof() for field in Entry.subcons if field.name not in ("name", "extra", "comment"))
"""The size of an entry up to its name."""


def _totals(disk: Any, count: Any, size: Any) -> list[Any]:
    return [
        "disk" / disk * "0, unless the archive is split over disks.",
        "directory_disk" / disk * "Likewise 0.",
        "entries_here" / count * "The entries on this disk.",
        "entries" / Marked("count", count) * "The entries in the directory.",
        "directory_size" / Marked("length", size) * "In bytes.",
        "directory_offset" / Marked("offset", size) * "Where the directory starts.",
    ]


Totals64 = Struct(
    "version_made_by" / Int16ul * "As in an entry.",
    "version_needed" / Int16ul * "45.",
    *_totals(Int32ul, Int64ul, Int64ul),
    "extensions" / GreedyBytes * "Normally empty.",
)

End64 = Struct(
    "signature" / Const(END64) * "Starts the zip64 end record.",
    "totals" / Prefixed(Int64ul, Totals64) * "These take the place of those in `end`.",
    "locator" / Const(b"PK\6\7") * "Starts the pointer to this record.",
    "disk" / Int32ul * "0.",
    "offset" / Int64ul * "Where this record starts.",
    "disks" / Int32ul * "1.",
)

End = Struct(
    "signature" / Const(END) * "Starts the end record. An empty archive is this record alone.",
    *_totals(Int16ul, Int16ul, Int32ul),
    "comment" / Prefixed(Int16ul, GreedyBytes) * "Free text.",
)

Directory = Repeat(Entry, ENTRY, "while an entry's signature follows")

File = Struct(
    "members" / Repeat(Member, MEMBER, "while a member's signature follows") * "The files in the archive.",
    "directory_start" / Tell * "The offset reached so far.",
    "directory" / Directory * "One entry per member.",
    "directory_stop" / Tell * "The offset reached so far.",
    "end64" / Repeat(End64, END64, "if its signature follows") * "Once, if a total does not fit `end`; else absent.",
    "end" / End * "Readers find it by searching backwards. A total that does not fit has all its bits set.",
    "padding" / Token(rb"\0*+", "zeros, if any", [b""], b"") * "From a writer that fills whole blocks, as bsdtar does.",
    "surplus" / Surplus() * "Nothing else follows the comment.",
)

Beginning = Struct(
    "members" / GreedyRange(Member) * "The members whose headers an archive that is cut short still has."
)
