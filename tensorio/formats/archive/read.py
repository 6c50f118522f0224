"""Reading an archive from its directory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from tensorio.adapter.reader import Reader
from tensorio.codecs.zipped import Packed
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.schemas import fields
from tensorio.schemas import zip as pkzip
from tensorio.schemas.zip import extras
from tensorio.schemas.zip.extras import widened

UNREADABLE = "is encrypted, or compressed by another method than deflate, bzip2 or LZMA"
_PADDING_HEAD = len(extras.padding(0, 1))
_AROUND_HEADER = 32, 480
"""What is fetched before and after the start of a member: a descriptor, and a header with the start of the contents."""


class Member:
    """A file in an archive. `offset` (its header) and `start` (its contents) count from the start of the whole file."""

    __slots__ = ("entry", "index", "name", "offset", "packed", "record", "start", "stored_size")

    def __init__(self, entry: Any, offset: int, stored_size: int, size: int) -> None:
        self.name = name_of(entry)
        self.entry = entry
        """A value of `Entry`. In an archive that is cut off, what the member says of itself."""
        self.offset = offset
        self.stored_size = stored_size
        self.packed = Packed(b"", entry["method"], entry["crc"], size)
        """Has its `data` once the member has been located, as it has `start` and `record`."""
        self.start = self.index = 0
        """`index` is its place in the order of the file."""
        self.record: Any = None
        """A value of the schema's `Member`."""

    @property
    def path(self) -> fields.Path:
        """What `explain` calls its contents."""
        return "members", self.index, "contents"

    @property
    def is_readable(self) -> bool:
        return self.packed.method in pkzip.METHODS and not self.entry["flags"] & pkzip.ENCRYPTED


class Archive:
    """The archive that ends where the window `start` to `stop` of a file does. Other bytes may precede its members.

    Only the directory is read at first. `locate` reads the members' own headers.
    """

    def __init__(self, reader: Reader, file: str | None = None, start: int = 0, stop: int | None = None) -> None:
        self.reader = reader
        self.file = reader.entry if file is None else file
        self.members: list[Member] = []
        """In the directory's order."""
        self.is_cut = False
        """Whether there is no directory, and `members` are those before the cut. Only for a header-only reading."""
        self.origin = self.start = self.stop = start
        """Where the stated offsets count from, where the first member starts, and where the directory does."""
        self.container: Any = self._parsed(start, stop)
        """A value of the schema's `File`."""
        self._is_located = self.is_cut
        if not self.is_cut:
            self._list(start)

    def _parsed(self, start: int, stop: int | None) -> Any:
        data = self.reader.source.read(self.file)[start:stop]
        directory_start = pkzip.find_directory(data)
        if directory_start is None:
            if zeros := len(head := bytes(data[:8])) - len(head.lstrip(b"\0")):  # they align the first member
                start += zeros
            try:
                found = self.reader.parse(pkzip.FrontToBack, self.file, start, stop, partial=False)
            except FormatError as error:
                if not (self.reader.header_only and error.kind == "truncated"):
                    raise
                self.reader.readings.pop()
                return self._listed_to_the_cut(start, stop, len(data) - zeros)
            self.reader.readings.pop()
            start, directory_start = start - zeros, found["directory_start"] + zeros
        return self.reader.parse(pkzip.File, self.file, start, stop, directory_start=directory_start)

    def _listed_to_the_cut(self, start: int, stop: int | None, size: int) -> Any:
        self.is_cut = True
        records = self.reader.parse(pkzip.Members, self.file, start, stop, within=("members",), cut_at=size)
        for index, record in enumerate(records):
            entry = {**record, **(record["descriptor"] or {})}
            size, stored_size = widened(record["extra"], entry["size"], entry["compressed_size"])
            self.members.append(member := Member(entry, start + record["start"], stored_size, size))
            member.record, member.index, member.start = record, index, start + record["contents_start"]
            member.packed.data = record["contents"]
        return {"members": records}

    def _list(self, start: int) -> None:
        file = self.container
        path: fields.Path = ("end64", 0, "totals") if file["end64"] else ("end",)
        totals = file["end64"][0]["totals"] if file["end64"] else file["end"]
        if totals["entries"] != (count := len(file["directory"])):
            raise self._fault((*path, "entries"), f"is {totals['entries']:,}, but the directory makes it {count:,}")
        if totals["directory_size"] != (size := file["directory_stop"] - file["directory_start"]):
            cause = f"is {totals['directory_size']:,}, but the directory makes it {size:,}"
            raise self._fault((*path, "directory_size"), cause)
        if len(file["end64"]) > 1:
            raise self._fault(("end64", 1), "is a second zip64 end record")
        self.stop = start + file["directory_start"]
        self.origin = self.stop - totals["directory_offset"]
        for number, entry in enumerate(file["directory"]):
            try:
                self.members.append(self._member(entry, start))
            except fields.Malformed as error:
                raise self._fault(("directory", number, error.field or "extra"), str(error)) from None
        offsets = {member.offset: member for member in self.members}
        if len(offsets) < len(self.members):
            number = next(n for n, member in enumerate(self.members) if offsets[member.offset] is not member)
            raise self._fault(("directory", number, "offset"), "another entry has claimed the member that starts there")
        for index, offset in enumerate(sorted(offsets)):
            offsets[offset].index = index
        self.start = min(offsets, default=self.stop)
        self._check_inflation()

    def _member(self, entry: Any, least: int) -> Member:
        size, stored_size, offset = widened(entry["extra"], entry["size"], entry["compressed_size"], entry["offset"])
        member = Member(entry, self.origin + offset, stored_size, size)
        if not least <= member.offset < self.stop:
            raise fields.Malformed(f"is {offset:,}, where no member can start", field="offset")
        if size != stored_size and member.is_readable:
            method = member.packed.method
            if method == pkzip.STORED or (method == pkzip.DEFLATED and size > pkzip.MAX_RATIO * stored_size):
                raise fields.Malformed(
                    f"is {size:,}, which {stored_size:,} bytes in the archive cannot give", field="size"
                )
        return member

    def _check_inflation(self) -> None:
        strong = [member for member in self.members if member.packed.method in (pkzip.BZIP2, pkzip.LZMA)]
        size = sum(member.packed.size for member in strong)
        if size > (limit := pkzip.MAX_EXCESS + pkzip.MAX_RATIO * sum(member.stored_size for member in strong)):
            cause = f"its bzip2 and LZMA members inflate to {size:,} bytes; the limit for their size is {limit:,}"
            raise self._fault(("directory",), cause)

    def extents(self) -> Iterator[tuple[Member, int]]:
        """The members in file order, each with the offset at which the next one, or the directory, starts."""
        ordered = sorted(self.members, key=lambda member: member.offset)
        stops = [stop for _, stop in pairwise([*(member.offset for member in ordered), self.stop])]
        return zip(ordered, stops, strict=True)

    def locate(self) -> None:
        """Read each member's own header, which says where its contents start, and match it with the directory."""
        if self._is_located or not self.members:
            return
        first, (before, after) = self.start, _AROUND_HEADER
        slots = {member.offset - first: (member.stored_size, stop - first) for member, stop in self.extents()}
        places = [*(member.offset for member in self.members), self.stop]
        self.reader.source.file(self.file).prefetch((max(place - before, 0), place + after) for place in places)
        found = self.reader.parse(
            pkzip.Members, self.file, first, self.stop, within=("members",), slots=slots, partial=False
        )
        records = {first + record["start"]: record for record in found}
        for number, member in enumerate(self.members):
            entry, record = member.entry, records.get(member.offset)
            if record is None:
                # The list of members ends at the first that is missing, so that is the one to blame.
                lost = min(self.members, key=lambda member: (member.offset in records, member.offset))
                raise self.error(lost, fields.Malformed("no member starts where the directory says"), lost.offset)
            if entry["name"] != record["name"] or entry["method"] != record["method"]:
                key = "name" if entry["name"] != record["name"] else "method"
                cause = f"is {entry[key]!r:.80}, but the member says {record[key]!r:.80}"
                raise self._fault(("directory", number, key), cause)
            member.record, member.start = record, first + record["contents_start"]
            member.packed.data = record["contents"]
        self._is_located = True

    def predict(self, alignment: int) -> bool:
        """Work out where the contents start from the directory alone, which spares a request for each member.

        Contents end where the next member starts. That is taken as true only if it leaves each header no `extra`, the
        directory's, or just enough of one to align the contents. Returns whether it did.
        """
        data, starts = self.reader.source.read(self.file), {}
        for member, stop in self.extents():
            entry, sizes = member.entry, {"crc": 0, "compressed_size": 0, "size": 0}
            if entry["flags"] & pkzip.STREAMED:
                stop -= len(compile(pkzip.Descriptor).build(sizes, extra=entry["extra"], contents=b""))
            starts[member] = start = stop - member.stored_size
            extra = start - member.offset - blank_size() - len(entry["name"])
            is_padding = start % alignment == 0 and 0 <= extra < alignment + len(entry["extra"]) + _PADDING_HEAD
            if not (is_padding or extra in (0, len(entry["extra"]))):
                return False
        for member, start in starts.items():
            member.start, member.packed.data = start, data[start : start + member.stored_size]
        return True

    def contents(self, member: Member) -> fields.Data:
        """A member's bytes before compression, checked. Those of a stored one are still the file's own."""
        try:
            if not member.is_readable:
                raise fields.Malformed(UNREADABLE)
            if member.packed.method != pkzip.STORED:
                return member.packed.unpacked()
            member.packed.check()
        except fields.Malformed as error:
            raise self.error(member, error) from None
        return self.reader.source.read(self.file)[member.start : member.start + member.stored_size]

    def error(self, member: Member, error: fields.Malformed | FormatError, offset: int | None = None) -> FormatError:
        """An error within a member, whose offset counts from the start of its contents."""
        if isinstance(error, FormatError) and error.file:  # it has its place in the file already
            if error.kind not in ("truncated", "malformed", "surplus-bytes") or error.offset is None:
                return error
            offset = error.offset
        cause = f"{error.field or ''}: {error.cause}".lstrip(": ") if isinstance(error, FormatError) else str(error)
        if offset is None:
            offset = member.start + (error.offset or 0 if member.packed.method == pkzip.STORED else 0)
        # The member is whole if the directory is, so what it lacks is not a matter of downloading it again.
        kind = "malformed" if error.kind == "truncated" and not self.is_cut else error.kind
        return self.reader.source.error(
            cause, self.file, offset, member.name, kind=kind, missing=int(kind == "truncated")
        )

    def explained(self, member: Member, error: fields.Malformed | FormatError) -> FormatError:
        """As `error`, or else the damage that explains it."""
        if error.kind != "checksum" and member.is_readable and not self.is_cut:
            try:
                member.packed.check()
            except fields.Malformed as damage:
                error = damage
        return self.error(member, error)

    def _fault(self, path: fields.Path, cause: str) -> FormatError:
        return self.reader.fault(path, cause, self.file)


def read(reader: Reader, file: str | None = None, start: int = 0, stop: int | None = None) -> Archive:
    """An archive with its members located."""
    archive = Archive(reader, file, start, stop)
    archive.locate()
    return archive


@cache
def blank_size() -> int:
    """The size of a member with no name, extra or contents."""
    numbers = {field.name: 0 for field in pkzip.PROPERTIES if not field.flagbuildnone}
    return len(compile(pkzip.Member).build({**numbers, "name": b"", "extra": b"", "contents": b"", "descriptor": None}))


def name_of(header: Any) -> str:
    name: bytes = header["name"]
    return name.decode("utf-8" if name.isascii() or header["flags"] & pkzip.UTF8 else "cp437", "surrogateescape")
