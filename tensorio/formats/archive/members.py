"""The members that a directory lists, and where their contents can be taken to start."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tensorio.codecs.zipped import Packed
from tensorio.compiler import compile
from tensorio.schemas import fields
from tensorio.schemas import zip as pkzip
from tensorio.schemas.zip import extras
from tensorio.schemas.zip.extras import IN_ZIP64

UNREADABLE = "is encrypted, or compressed by another method than deflate, bzip2 or LZMA"


class Member:
    """A file in an archive. Its header lies at `offset` of the whole file, and the next thing at `stop`."""

    __slots__ = ("entry", "index", "name", "offset", "packed", "record", "start", "stop", "stored_size")

    def __init__(self, entry: Mapping[str, Any], origin: int) -> None:
        """`origin` is where the entry's offset counts from. Raises `Malformed` for sizes that cannot be."""
        size, stored_size, offset, method = entry["size"], entry["compressed_size"], entry["offset"], entry["method"]
        if size == IN_ZIP64 or stored_size == IN_ZIP64 or offset == IN_ZIP64:
            size, stored_size, offset = extras.widened(entry["extra"], size, stored_size, offset)
        self.name = name_of(entry)
        self.entry = entry
        """A value of `Entry`. In an archive that is cut off, what the member says of itself."""
        self.offset: int = origin + offset
        self.stored_size: int = stored_size
        self.index = self.stop = 0
        """`index` is its place in the order of the file."""
        self.start = 0
        """Where its contents start. Like `packed.data`, it is set once the archive has found out."""
        self.packed = Packed(b"", method, entry["crc"], size)
        self.record: Any = None
        """A value of the schema's `Member`, once the archive has been located."""
        is_too_large = method == pkzip.DEFLATED and size > pkzip.MAX_RATIO * stored_size
        if (size != stored_size if method == pkzip.STORED else is_too_large) and self.is_readable:
            cause = f"is {size:,}, which {stored_size:,} bytes in the archive cannot give"
            raise fields.Malformed(cause, field="size")

    @property
    def path(self) -> fields.Path:
        """What `explain` calls its contents."""
        return "members", self.index, "contents"

    @property
    def is_readable(self) -> bool:
        return self.packed.method in pkzip.METHODS and not self.entry["flags"] & pkzip.ENCRYPTED


def name_of(header: Mapping[str, Any]) -> str:
    name: bytes = header["name"]
    return name.decode("utf-8" if name.isascii() or header["flags"] & pkzip.UTF8 else "cp437", "surrogateescape")


@cache
def blank_size(descriptor: bool = False, wide: bool = False) -> int:
    """The size of a member with no name or contents. If `wide`, it has a zip64 record, and otherwise no `extra`."""
    numbers = {field.name: 0 for field in pkzip.PROPERTIES if not field.flagbuildnone}
    extra = extras.extra_of(extras.zip64_record([0, 0])) if wide else b""
    blank = {**numbers, "name": b"", "extra": extra, "contents": b"", "descriptor": numbers}
    return len(compile(pkzip.Member).build(blank | {"flags": pkzip.STREAMED if descriptor else 0}))


def predicted_starts(members: Sequence[Member], alignment: int) -> list[int] | None:
    """Where the contents start if each member ends where the next thing starts, which the directory alone tells.

    None unless that leaves every header an `extra` that writers are known for: the entry's, a zip64 record, or just
    enough to align the contents.
    """
    header, zip64 = blank_size(), blank_size(wide=True) - blank_size()
    descriptors = blank_size(True) - header, blank_size(True, True) - header - zip64
    most_padding = alignment + len(extras.padding(0, 1))
    starts = []
    for member in members:
        entry, start = member.entry, member.stop - member.stored_size
        if entry["flags"] & pkzip.STREAMED:
            start -= descriptors[extras.ZIP64 in extras.records(entry["extra"])]
        extra, stated = start - member.offset - header - len(entry["name"]), len(entry["extra"])
        if extra != stated and extra != zip64 and (start % alignment or not 0 <= extra < stated + most_padding):
            return None
        starts.append(start)
    return starts
