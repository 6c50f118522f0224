"""Reading an archive from its directory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from tensorio.adapter.reader import Reader, Reading
from tensorio.codecs.zipped import Packed
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.schemas import fields
from tensorio.schemas import zip as pkzip

_AROUND_HEADER = 32, 992
"""What is fetched before and after the start of a member: a descriptor, and a header with the start of the contents."""
_LONGEST_HEADER = 1 << 18
UNREADABLE = "is encrypted, or compressed by another method than deflate, bzip2 or LZMA"


class Archived:
    """A file in an archive. Its header lies at `offset` of the whole file, and the next thing at `stop`."""

    __slots__ = ("entry", "index", "name", "offset", "packed", "record", "start", "stop", "stored_size")

    def __init__(self, entry: Mapping[str, Any], origin: int) -> None:
        """`origin` is where the entry's offset counts from. Raises `Malformed` for sizes that cannot be."""
        size, stored_size, offset, method = entry["size"], entry["compressed_size"], entry["offset"], entry["method"]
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
        """A value of the schema's `Archived`, once the archive has been located."""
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


def predicted_starts(members: Sequence[Archived], alignment: int) -> list[int] | None:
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


class Archive:
    """The archive that ends where the window `start` to `stop` of a file does. Other bytes may precede its members.

    Only the directory is read at first. `locate` or `find_contents` finds the members' contents.
    """

    def __init__(
        self, reader: Reader, file: str | None = None, start: int = 0, stop: int | None = None, may_be_cut: bool = False
    ) -> None:
        """With `may_be_cut`, or for a header-only reading, a file that is cut off gives the members before the cut."""
        self._may_be_cut = may_be_cut or reader.header_only
        self.reader = reader
        self.file = reader.entry if file is None else file
        self.members: list[Archived] = []
        """In the directory's order."""
        self.in_order: list[Archived] = []
        """In the order of the file."""
        self.is_cut = False
        """Whether there is no directory, and `members` are those before the cut."""
        self.origin = self.start = self.stop = start
        """Where the stated offsets count from, where the first member starts, and where the directory does."""
        self.container: Any = self._parsed(start, stop)
        """A value of the schema's `File`."""
        self._is_located, self._is_predicted = self.is_cut, False
        if not self.is_cut:
            self._list(start)

    def _parsed(self, start: int, stop: int | None) -> Any:
        data = self.reader.source.read(self.file)[start:stop]
        directory_start = pkzip.find_directory(data, compile)
        if directory_start is None:
            if zeros := len(head := bytes(data[:8])) - len(head.lstrip(b"\0")):  # they align the first member
                start += zeros
            if self._is_expensive_to_walk(data[zeros:]):
                if self._may_be_cut:
                    return self._listed_to_the_cut(start, stop, len(data) - zeros)
                cause, end = "ends before the archive's directory", start - zeros + len(data)
                raise self.reader.source.error(cause, self.file, end, kind="truncated", missing=1)
            try:
                found = self.reader.parse(pkzip.FrontToBack, self.file, start, stop, partial=False)
            except FormatError as error:
                if not (self._may_be_cut and error.kind == "truncated"):
                    raise
                self.reader.readings.pop()
                return self._listed_to_the_cut(start, stop, len(data) - zeros)
            self.reader.readings.pop()
            start, directory_start = start - zeros, found["directory_start"] + zeros
        with _known_to_be_whole():
            return self.reader.parse(pkzip.File, self.file, start, stop, directory_start=directory_start)

    def _is_expensive_to_walk(self, data: fields.Data) -> bool:
        """Whether it is remote and its members state no sizes, so that each pass over them downloads all of it."""
        if not self.reader.source.file(self.file).is_remote or bytes(data[: len(pkzip.MEMBER)]) != pkzip.MEMBER:
            return False
        return len(data) > _LONGEST_HEADER and bool(compile(pkzip.Header).parse(data)["flags"] & pkzip.STREAMED)

    def _listed_to_the_cut(self, start: int, stop: int | None, size: int) -> Any:
        self.is_cut = True
        records = self.reader.parse(
            pkzip.Members, self.file, start, stop, within=("members",), cut_at=size, partial=True
        )
        for index, record in enumerate(records):
            try:
                member = Archived({**record, **(record["descriptor"] or {}), "offset": record["start"]}, start)
            except fields.Malformed as error:
                raise self.reader.source.error(
                    str(error), self.file, start + record["start"], f"members[{index}]"
                ) from None
            member.record, member.index, member.start = record, index, start + record["contents_start"]
            member.packed.data = record["contents"]
            self.members.append(member)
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
        try:
            for entry in file["directory"]:
                self.members.append(Archived(entry, self.origin))
        except fields.Malformed as error:
            raise self._fault(("directory", len(self.members), error.field or "extra"), str(error)) from None
        self._put_in_order(start)
        self._refuse_earlier_archive(start)
        self._check_inflation()

    def _put_in_order(self, least: int) -> None:
        self.in_order = sorted(self.members, key=attrgetter("offset"))
        self.start = self.stop
        for index in reversed(range(len(self.in_order))):
            member = self.in_order[index]
            if not least <= member.offset < self.start:
                is_twice = member.offset == self.start < self.stop
                cause = "another entry has claimed the member there" if is_twice else "no member can start there"
                raise self._fault(("directory", self.members.index(member), "offset"), cause)
            member.index, member.stop, self.start = index, self.start, member.offset

    def _refuse_earlier_archive(self, start: int) -> None:
        """Readers of ZIP start at the end, so of several archives in one file they would show only the last."""
        before = self.reader.source.read(self.file)[start : self.start]
        if not len(before) or not bytes(before[:8]).lstrip(b"\0").startswith(pkzip.MEMBER):
            return
        if pkzip.find_directory(before, compile) is not None:
            cause = (
                "holds several ZIP archives end to end, as a file of torch.distributed.checkpoint does, and only the "
                "last would be read. torch's `dcp_to_torch_save` makes one file of a distributed checkpoint"
            )
            raise self.reader.source.error(cause, self.file, self.start, kind="unsupported-format")
        if self.origin > start:
            cause = "starts with an archive that has no directory, and ends with another"
            raise self.reader.source.error(cause, self.file, self.start, kind="truncated", missing=1)

    def _check_inflation(self) -> None:
        strong = [member for member in self.members if member.packed.method in (pkzip.BZIP2, pkzip.LZMA)]
        size = sum(member.packed.size for member in strong)
        if size > (limit := pkzip.MAX_EXCESS + pkzip.MAX_RATIO * sum(member.stored_size for member in strong)):
            cause = f"its bzip2 and LZMA members inflate to {size:,} bytes; the limit for their size is {limit:,}"
            raise self._fault(("directory",), cause)

    def _reading(self) -> Reading:
        slots = {m.offset - self.start: (m.stored_size, m.stop - self.start) for m in self.members}
        return Reading(pkzip.Members, [self.file], {"slots": slots}, self.start, self.stop, ("members",))

    def prefetch_headers(self) -> None:
        """Have the header of each member of a remote file fetched, with the start of its contents."""
        before, after = _AROUND_HEADER
        places = [*(member.offset for member in self.members), self.stop]
        self.reader.source.file(self.file).prefetch((max(place - before, 0), place + after) for place in places)

    def locate(self) -> None:
        """Read each member's own header, which says where its contents start, and match it with the directory."""
        if self._is_located or not self.members:
            return
        self.prefetch_headers()
        schema, names, params, first, stop, within, _ = self._reading()
        with _known_to_be_whole():
            found = self.reader.parse(schema, names, first, stop, within=within, partial=False, **params)
        if self._is_predicted:  # which has left this reading already
            self.reader.readings.pop()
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
            if self._is_predicted and member.start != first + record["contents_start"]:
                raise self.error(member, fields.Malformed("does not end where the next member starts"), member.offset)
            member.record, member.start = record, first + record["contents_start"]
            member.packed.data = record["contents"]
        self._is_located = True

    def find_contents(self, alignment: int) -> None:
        """As `locate`, but from the directory alone for a remote file, where each header would be a request.

        CRCs prove the result, and `check` and saving still read the headers. Writers pad to `alignment`.
        """
        file = self.reader.source.file(self.file)
        starts = predicted_starts(self.members, alignment) if file.is_remote and not self.is_cut else None
        if starts is None:
            self.locate()
            return
        self._is_predicted = True
        self.reader.readings.append(self._reading())
        for member, start in zip(self.members, starts, strict=True):
            member.start, member.packed.data = start, file.data[start : start + member.stored_size]

    def contents(self, member: Archived) -> fields.Data:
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

    def error(self, member: Archived, error: fields.Malformed | FormatError, offset: int | None = None) -> FormatError:
        """An error within a member, whose offset counts from the start of its contents."""
        if isinstance(error, FormatError) and error.file:  # it has its place in the file already
            if error.kind not in ("truncated", "malformed", "surplus-bytes") or error.offset is None:
                return error
            offset = error.offset
        cause = f"{error.field or ''}: {error.cause}".lstrip(": ") if isinstance(error, FormatError) else str(error)
        if offset is None:
            offset = member.start + (error.offset or 0 if member.packed.method == pkzip.STORED else 0)
        # The member is whole if the directory is, so downloading it again would not supply what it lacks.
        kind = "malformed" if error.kind == "truncated" and not self.is_cut else error.kind
        return self.reader.source.error(
            cause, self.file, offset, member.name, kind=kind, missing=int(kind == "truncated")
        )

    def explained(self, member: Archived, error: fields.Malformed | FormatError) -> FormatError:
        """As `error`, or else the damage that explains it."""
        if error.kind != "checksum" and member.is_readable and not self.is_cut:
            try:
                member.packed.check()
            except fields.Malformed as damage:
                error = damage
        return self.error(member, error)

    def _fault(self, path: fields.Path, cause: str) -> FormatError:
        return self.reader.fault(path, cause, self.file)


@contextmanager
def _known_to_be_whole() -> Iterator[None]:
    """An archive that has its end record is not cut off. If a field lacks bytes, a size before it is wrong."""
    try:
        yield
    except FormatError as error:
        if error.kind == "truncated":
            error.kind, error.missing = "malformed", 0
        raise


def read(reader: Reader, file: str | None = None, start: int = 0, stop: int | None = None) -> Archive:
    """An archive with its members located."""
    archive = Archive(reader, file, start, stop)
    archive.locate()
    return archive
