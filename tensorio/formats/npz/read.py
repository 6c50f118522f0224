"""From the members of an archive to tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader, Reading
from tensorio.codecs import Array, Codec, zipped
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.formats.archive import read as archives
from tensorio.formats.archive.read import Archive, Member
from tensorio.formats.npy.read import codec_of
from tensorio.schemas import fields, npy, npz
from tensorio.schemas import zip as pkzip
from tensorio.tensor import Row, Storage

_USUAL_HEADER = 128


class Head(NamedTuple):
    """What the start of a member's .npy file says."""

    preamble: Any
    shape: tuple[int, ...]
    codec: Codec
    data_start: int
    data_size: int
    crc: int
    """Of the bytes before the data."""


class _Pickled(Codec):
    """An object array is listed and kept, so that its neighbours can be used, but is never read."""

    name = "pickle"
    dtype_name = "object"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        raise fields.Malformed(npy.PICKLED, kind="unsupported-format")


class Npz(Parsed):
    """A tensor's `site` is its member."""

    def __init__(self, archive: Archive, rows: list[Row], heads: dict[Member, Head]) -> None:
        super().__init__(archive.container, rows)
        self.archive = archive
        self.heads = heads

    def others(self) -> list[Member]:
        """The members that are no arrays."""
        return [member for member in self.archive.members if member not in self.heads]


def read(reader: Reader) -> Npz:
    archive = archives.read(reader)
    whole = reader.storage(None, 0, len(reader.source.data))
    rows: list[Row] = []
    heads: dict[Member, Head] = {}
    known: dict[bytes, Head] = {}
    for member in archive.members:
        try:
            if head := _head_of(member, known):
                rows.append(_row(reader, whole, member, head))
                heads[member] = head
        except (fields.Malformed, FormatError) as error:
            if not archive.is_cut:
                raise archive.explained(member, error) from None
    if archive.members and not (rows or archive.is_cut or reader.entry.lower().endswith(".npz")):
        raise reader.source.error("is a ZIP archive with no .npy member", offset=0, kind="unknown-format")
    return Npz(archive, rows, heads)


def _row(reader: Reader, whole: Storage, member: Member, head: Head) -> Row:
    _, shape, codec, skip, needed, head_crc = head
    packed, start, size = member.packed, member.start, member.stored_size
    if codec.dtype.hasobject:
        codec = _Pickled()
    elif needed > packed.size - skip and packed.size:  # a streamed member that is cut off states no size
        raise fields.short(needed, packed.size - skip)
    elif needed < packed.size - skip and reader.strict:
        raise fields.Malformed(
            f"{packed.size - skip - needed:,} bytes follow the end of the data", kind="surplus-bytes"
        )
    elif packed.method == pkzip.STORED:
        window = Reading(npy.Preamble, [reader.entry], {}, start, start + skip, member.path)
        reader.readings.append(window)
        codec, start, size = zipped.Stored(codec, packed, skip, head_crc), start + skip, needed
    else:
        codec = zipped.Compressed(codec, packed, skip, needed)
    if start + size > whole.size:
        whole = reader.storage(None, 0, start + size)
    return member.name.removesuffix(npz.SUFFIX), shape, codec, whole, start, size, member


def _head_of(member: Member, known: dict[bytes, Head]) -> Head | None:
    """None if a member is no .npy file. Layers repeat a few shapes, so `known` keeps headers of the usual size."""
    if not member.is_readable:
        if member.name.endswith(npz.SUFFIX):
            raise fields.Malformed(archives.UNREADABLE)
        return None
    start = member.packed.head(_USUAL_HEADER)
    if head := known.get(start):
        return head
    if not start.startswith(npy.MAGIC):
        if member.name.endswith(npz.SUFFIX):
            member.packed.check()  # damage must not turn a tensor into some other file
        return None
    try:
        head = known[start] = _parsed_head(start)
    except FormatError as error:
        if error.kind != "truncated":
            raise
        head = _parsed_head(member.packed.head(len(start) + error.missing))
    return head


def _parsed_head(start: bytes) -> Head:
    preamble = compile(npy.Preamble).parse(start)
    header, skip = preamble["header"], preamble["data_start"]
    return Head(preamble, header["shape"], codec_of(header), skip, npy.data_size(header), zipped.crc32(start[:skip]))
