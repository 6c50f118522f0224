"""From the members of an archive to tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader, Reading
from tensorio.codecs import Array, Codec, zipped
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.formats.archive.read import UNREADABLE, Archive, Archived
from tensorio.formats.npy.read import codec_of
from tensorio.schemas import fields, npy, npz
from tensorio.schemas import zip as pkzip
from tensorio.tensor import Storage, Tensor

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


class _ObjectArray(Codec):
    """An object array is listed and kept, so that its neighbours can be used, but is never read."""

    name = "pickle"
    dtype_name = "object"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        raise fields.Malformed(npy.PICKLED, kind="unsupported-format")


class Npz(Parsed):
    """A tensor's `site` is its member."""

    def __init__(self, archive: Archive, tensors: list[Tensor], heads: dict[Archived, Head]) -> None:
        super().__init__(archive.container, tensors)
        self.archive = archive
        self.heads = heads

    def others(self) -> list[Archived]:
        """The members that are no tensors."""
        return [member for member in self.archive.members if member not in self.heads]

    def hidden(self) -> set[Archived]:
        """The members that a later one of the same name hides."""
        last = {_key_of(member): member for member in self.archive.members}
        return set(self.archive.members).difference(last.values())


def read(reader: Reader, options: object) -> Npz:
    archive = Archive(reader)
    archive.prefetch_headers()
    archive.find_contents(npy.ALIGNMENT)
    # A member that is cut off ends beyond the file.
    size = max([len(reader.source.data), *(m.start + m.stored_size for m in archive.members[-1:])])
    file = reader.storage(None, 0, size)
    tensors: list[Tensor] = []
    heads: dict[Archived, Head] = {}
    for member in {_key_of(member): member for member in archive.members}.values():  # numpy gives the last of a name
        try:
            if (head := _head_of(reader, member)) is None:
                continue
            tensors.append(_tensor(reader, file, member, head))
        except (fields.Malformed, FormatError) as error:
            if archive.is_cut:
                continue
            raise archive.explained(member, error) from None
        heads[member] = head
    if archive.members and not (tensors or archive.is_cut or reader.entry.lower().endswith(".npz")):
        raise reader.source.error("is a ZIP archive with no .npy member", offset=0, kind="unknown-format")
    return Npz(archive, tensors, heads)


def _key_of(member: Archived) -> str:
    return member.name.removesuffix(npz.SUFFIX)


def _tensor(reader: Reader, file: Storage, member: Archived, head: Head) -> Tensor:
    _, shape, codec, skip, needed, head_crc = head
    packed, name = member.packed, _key_of(member)
    if type(codec) is _ObjectArray:
        return Tensor(name, shape, codec, file, member.start, member.stored_size, member)
    if needed != (room := packed.size - skip):
        if needed < room and reader.strict:
            raise fields.Malformed(f"{room - needed:,} bytes follow the end of the data", kind="surplus-bytes")
        if needed > room and packed.size:
            raise fields.short(needed, room)
        if needed > room:  # a streamed member that is cut off states no size
            file = reader.storage(None, 0, member.start + skip + needed)
    if packed.method != pkzip.STORED:
        codec = zipped.Compressed(codec, packed, skip, needed)
        return Tensor(name, shape, codec, file, member.start, member.stored_size, member)
    if not packed.is_checked:
        codec = zipped.Stored(codec, packed, skip, head_crc)
    return Tensor(name, shape, codec, file, member.start + skip, needed, member)


def _head_of(reader: Reader, member: Archived) -> Head | None:
    """None if a member is no .npy file."""
    if not member.is_readable:
        if member.name.endswith(npz.SUFFIX):
            raise fields.Malformed(UNREADABLE)
        return None
    start = member.packed.head(_USUAL_HEADER)
    if not start.startswith(npy.MAGIC):
        if member.name.endswith(npz.SUFFIX):
            member.packed.check()  # damage must not turn a tensor into some other file
        return None
    try:
        preamble = compile(npy.Preamble).parse(start)
    except FormatError as error:
        if error.kind != "truncated":
            raise
        preamble = compile(npy.Preamble).parse(start := member.packed.head(len(start) + error.missing))
    header, skip = preamble["header"], preamble["data_start"]
    if member.packed.method == pkzip.STORED:  # for `explain`
        reader.readings.append(
            Reading(npy.Preamble, [reader.entry], {}, member.start, member.start + skip, member.path)
        )
    codec = _ObjectArray() if npy.element_type(header["descr"]).hasobject else codec_of(header)
    return Head(preamble, header["shape"], codec, skip, npy.data_size(header), zipped.crc32(start[:skip]))
