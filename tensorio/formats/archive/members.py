"""The members that a directory lists, and where their contents can be taken to start."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from tensorio.codecs.zipped import Packed
from tensorio.compiler import compile
from tensorio.schemas import fields
from tensorio.schemas import zip as pkzip

UNREADABLE = "is encrypted, or compressed by another method than deflate, bzip2 or LZMA"


class Member:
    """A file in an archive. Its header lies at `offset` of the whole file, and the next thing at `stop`."""

    __slots__ = ("entry", "index", "name", "offset", "packed", "record", "start", "stop", "stored_size")

    def __init__(self, entry: Mapping[str, Any], origin: int) -> None:
        """`origin` is where the entry's offset counts from. Raises `Malformed` for sizes that cannot be."""
        size, stored_size, offset, method = entry["size"], entry["compressed_size"], entry["offset"], entry["method"]
        if pkzip.IN_ZIP64 in (size, stored_size, offset):
            size, stored_size, offset = pkzip.extras.widened(entry["extra"], size, stored_size, offset)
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


class Sizes(NamedTuple):
    """The bytes that a member has before and after its contents, besides its name and its `extra`."""

    before: int
    after: int


@cache
def sizes(descriptor: bool = False, wide: bool = False) -> Sizes:
    """Measured on a blank member. A descriptor is `wide` if the member has a zip64 record."""
    numbers = {field.name: 0 for field in pkzip.PROPERTIES if not field.flagbuildnone}
    extra, flags = _zip64_extra() if wide else b"", pkzip.STREAMED if descriptor else 0
    blank = {**numbers, "flags": flags, "name": b"", "extra": extra, "contents": b"", "descriptor": numbers}
    header = len(compile(pkzip.Header).build(blank))
    return Sizes(header - len(extra), len(compile(pkzip.Member).build(blank)) - header)


def _zip64_extra() -> bytes:
    return pkzip.extras.extra_of(pkzip.extras.zip64_record([0, 0]))


def predicted_starts(members: Sequence[Member], alignment: int) -> list[int] | None:
    """Where the contents start if each member ends where the next thing starts, which the directory alone tells.

    None unless that leaves every header an `extra` that writers are known for: the entry's, a zip64 record, or just
    enough to align the contents.
    """
    (header, plain), zip64 = sizes(), len(_zip64_extra())
    most_padding = alignment + len(pkzip.extras.padding(0, 1))
    starts = []
    for member in members:
        entry, after = member.entry, plain
        if entry["flags"] & pkzip.STREAMED:
            after = sizes(True, pkzip.extras.ZIP64 in pkzip.extras.records(entry["extra"])).after
        start = member.stop - after - member.stored_size
        extra, stated = start - member.offset - header - len(entry["name"]), len(entry["extra"])
        if extra != stated and extra != zip64 and (start % alignment or not 0 <= extra < stated + most_padding):
            return None
        starts.append(start)
    return starts
