"""The members of a ZIP archive: each is a header, the contents and perhaps a descriptor."""

from __future__ import annotations

import re
from typing import Any

from construct import Bytes, Const, If, IfThenElse, Int16ul, Int32ul, Int64ul, Rebuild, Struct, Tell, len_, this

from ..fields import (
    PARTIAL,
    Call,
    Data,
    Draw,
    Malformed,
    Marked,
    Payload,
    Repeat,
    Token,
    View,
    option,
    window_of,
)
from .extras import IN_ZIP64, ZIP64, records, widened

MEMBER, DESCRIPTOR = b"PK\3\4", b"PK\7\x08"
_MOST_ALIGNING = 64
STREAMED, UTF8 = 1 << 3, 1 << 11
ENCRYPTED = 1 | 1 << 5 | 1 << 6 | 1 << 13
"""The flags for the kinds of encryption, and for contents that are only a patch."""
_SEARCHED = 1 << 20
"""How many bytes at a time are searched for a descriptor."""

_SLOTS = option("slots", None)
"""What the directory says of the member at each offset: the size of its contents, and where the next thing starts."""

_Size = Marked("length", Int32ul)

PROPERTIES = [
    "version_needed" / Int16ul * "Ten times the ZIP version that can extract it: 20, or 45 for zip64.",
    "flags" / Int16ul * "Bit 0: encrypted, which is refused. Bit 3: a descriptor follows. Bit 11: `name` is UTF-8.",
    "method" / Int16ul * "0 for stored, 8 for raw deflate, 12 for bzip2 and 14 for LZMA.",
    "time" / Int16ul * "Of the last change, as in MS-DOS.",
    "date" / Int16ul * "Likewise. 33 is 1980-01-01.",
    "crc" / Int32ul * "CRC-32 of the contents before compression.",
    "compressed_size" / _Size * "Bytes in the archive, or `0xFFFFFFFF` for the zip64 record's value.",
    "size" / _Size * "Bytes before compression, or `0xFFFFFFFF` for the zip64 record's value.",
    "name_size" / Rebuild(Marked("length", Int16ul), len_(this.name)) * "In bytes.",
    "extra_size" / Rebuild(Marked("length", Int16ul), len_(this.extra)) * "In bytes.",
]
"""What both a member and its entry in the directory state."""

NAMES = [
    "name" / Bytes(this.name_size) * "A path with `/`, in UTF-8 or code page 437.",
    "extra" / Bytes(this.extra_size) * "Extra records. A member's often differ from its entry's.",
]

Header = Struct(
    "start" / Tell * "The offset reached so far.",
    "signature" / Const(MEMBER) * "Starts a member.",
    *PROPERTIES,
    *NAMES,
    "contents_start" / Tell * "The offset reached so far.",
)


def _has_wide_sizes(extra: bytes, contents: Payload) -> bool:
    return ZIP64 in records(extra) or len(contents) >= IN_ZIP64


_WIDE = Call(
    "`extra` has a zip64 record or `contents` is 4 GiB or more", _has_wide_sizes, this._.extra, this._.contents
)

Descriptor = Struct(
    "signature" / Token(b"(?:%s)?" % DESCRIPTOR, "`PK\\7\\8`, or nothing", [DESCRIPTOR], DESCRIPTOR) * "Optional.",
    "crc" / Int32ul * "As in the directory.",
    "compressed_size" / IfThenElse(_WIDE, Int64ul, Int32ul) * "The size of `contents`.",
    "size" / IfThenElse(_WIDE, Int64ul, Int32ul) * "Bytes before compression.",
)


class Contents(View):
    """As many bytes as the directory says. With no directory: as the header says, or up to the descriptor."""

    def __init__(self) -> None:
        super().__init__()
        self.args = (_SLOTS, this.start, this.flags, this.extra, this.size, this.compressed_size, PARTIAL)

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        slots, offset, flags, extra, size, compressed_size, partial = args
        if slots:
            size, stop = slots[offset]
            if start + size > stop:
                raise Malformed(f"has {size:,} bytes by the directory, which run into what follows")
            return data[start : start + size], start + size
        if not flags & STREAMED:
            size = widened(extra, size, compressed_size)[1]
        elif (size := _streamed_size(data, start)) is None:
            if not partial:
                raise Malformed("the file ends within this member", kind="truncated", missing=1)
            size = len(data) - start
        return super().read(data, start, min(size, len(data) - start) if partial else size)

    def write(self, value: Any, /, *args: Any) -> Payload:
        return super().write(value)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return super().draw(draw)

    def describe(self) -> str:
        return "as many bytes as the directory's `compressed_size` says"


def _streamed_size(data: Data, start: int) -> int | None:
    """The distance to the first descriptor that states that distance."""
    pattern = re.compile(DESCRIPTOR + b"(?=.{4}(.{4}))", re.DOTALL)
    for position in range(start, len(data), _SEARCHED):
        buffer, first = window_of(data, position, 2 * _SEARCHED)
        for match in pattern.finditer(buffer, position - first, position - first + 2 * _SEARCHED):
            if Int32ul.parse(match[1]) == (size := first + match.start() - start) & IN_ZIP64:
                return size
    return None


class BetweenMembers(View):
    """The bytes up to the next thing that the directory knows of."""

    mark = ""

    def __init__(self) -> None:
        super().__init__()
        self.args = (_SLOTS, this.start)
        self.flagbuildnone = True

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        slots, offset = args
        if slots:
            stop = slots[offset][1]
        else:  # without a directory, only zeros are known for a gap: MediaPipe aligns each member with them
            following = bytes(data[start : start + _MOST_ALIGNING])
            rest = following.lstrip(b"\0")
            stop = start + (len(following) - len(rest) if rest else 0)
        if stop < start:
            raise Malformed("the member's descriptor runs into what follows")
        return (data[start:stop] if stop > start else b""), stop

    def write(self, value: Any, /, *args: Any) -> Payload:
        return super().write(value or b"")

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return b""

    def describe(self) -> str:
        return "bytes up to the next member or the directory"


def _is_described(flags: int, start: int, contents: Payload, size: int | None) -> bool:
    """A member that is cut off has no descriptor."""
    return bool(flags & STREAMED) and start + len(contents) != size


_DESCRIBED = Call(
    "bit 3 of `flags` is set", _is_described, this.flags, this.contents_start, this.contents, option("cut_at", None)
)

Member = Header + Struct(
    "contents" / Contents() * "The file, compressed as `method` says.",
    "descriptor"
    / If(_DESCRIBED, Descriptor)
    * "From a writer that could not seek, and so left the CRC and sizes above as zero.",
    "gap" / BetweenMembers() * "Normally empty. Padding, or a member that was deleted from the directory.",
)

Members = Repeat(Member, MEMBER, "while a member's signature follows")
"""Takes `slots`, without which the members are read front to back, and `cut_at`, the size of data that is cut off."""
