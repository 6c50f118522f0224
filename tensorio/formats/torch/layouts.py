"""The two layouts of a checkpoint's file: where its pickles and its storages lie."""

from __future__ import annotations

import re
from itertools import accumulate
from typing import Any, NamedTuple

from tensorio.adapter.reader import Reader
from tensorio.codecs.zipped import Packed
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.formats.archive.read import UNREADABLE, Archive, Archived
from tensorio.formats.torch import calls, pickles
from tensorio.formats.torch.calls import StorageId
from tensorio.formats.torch.pickles import Global, Record, wrong
from tensorio.schemas import fields, pickle, torch
from tensorio.schemas import zip as pkzip

MAIN, CONSTANTS = "data", "constants"
"""The stems of an archive's pickles, which also name the folders of their storages."""
_FETCHED_AT_ONCE = 1 << 22


class Pickled(NamedTuple):
    """One pickle that holds tensors."""

    stem: str
    program: pickle.Program
    loaded: pickles.Loaded
    start: int
    """Where in the file it starts, or its compressed bytes do."""
    member: Archived | None = None

    @property
    def prefix(self) -> str:
        """What the names of its tensors start with."""
        return "" if self.stem == MAIN else f"{self.stem}."

    @property
    def is_compressed(self) -> bool:
        return self.member is not None and self.member.packed.method != pkzip.STORED


class StorageAt(NamedTuple):
    """Where a storage lies. `size` counts its bytes in the file."""

    start: int
    size: int
    packed: Packed | None = None
    is_lost: bool = False
    """Whether the file was cut before its end."""


class CheckpointFile:
    """One file of a checkpoint."""

    schema: fields.Schema
    container: Any
    pickles: list[Pickled]
    is_big_endian = False
    is_script = False
    is_cut = False

    def __init__(self, reader: Reader, file: str) -> None:
        self.reader = reader
        self.file = file
        self.size = len(reader.source.read(file))
        """The bytes that its values can come from."""
        self.names: list[Global] = []
        """The classes and functions that its pickles name."""

    def place(self, pickled: Pickled, storage: StorageId) -> StorageAt:
        """Raises `Malformed` if the storage is not there as the pickle says."""
        raise NotImplementedError

    def error(self, pickled: Pickled, error: fields.Malformed, tensor: str | None = None) -> FormatError:
        """A fault in what a pickle says, or in what it says of one tensor."""
        offset = pickled.start + (0 if pickled.is_compressed else error.offset or 0)
        field = (pickled.member.name if pickled.member else "object") + error.field
        cause = str(error) if tensor is None else f"tensor {tensor!r:.200} {error}"
        found = self.reader.source.error(cause, self.file, offset, field, kind=error.kind)
        found.tensor = tensor
        return found


class Zipped(CheckpointFile):
    schema = torch.File

    def __init__(self, reader: Reader, file: str) -> None:
        super().__init__(reader, file)
        self.archive = archive = Archive(reader, file, may_be_cut=not reader.strict)
        self.is_cut, self._file_size = archive.is_cut, self.size
        self.container = archive.container
        self.size += sum(member.packed.size for member in archive.members if member.packed.method != pkzip.STORED)
        self.folder = self._top_folder()
        """With its `/`."""
        self.members = {m.name.removeprefix(self.folder): m for m in archive.members if m.name.startswith(self.folder)}
        """By their names within `folder`."""
        self.is_script = f"{CONSTANTS}.pkl" in self.members
        self._lost: dict[str, StorageAt] = {}
        self._end = self.size
        stems = [MAIN, CONSTANTS] if self.is_script else [MAIN]
        self._locate([*(f"{stem}.pkl" for stem in stems), "byteorder"])
        self.pickles = [self._pickled(stem) for stem in stems]
        self.names = [name for pickled in self.pickles for name in pickled.loaded.names]
        self.is_big_endian = self._byte_order() == b"big"

    def _top_folder(self) -> str:
        names = [member.name for member in self.archive.members if f"/{member.name}".endswith(f"/{MAIN}.pkl")]
        if names:
            return min(names, key=lambda name: name.count("/")).removesuffix(f"{MAIN}.pkl")
        if self.archive.is_cut:
            raise self.reader.source.error(
                "ends before its data.pkl", self.file, self.size, kind="truncated", missing=1
            )
        cause = "is a ZIP archive with no data.pkl, so it is no checkpoint from torch.save or torch.jit.save"
        raise self.reader.source.error(cause, self.file, 0, kind="unknown-format")

    def _locate(self, needed: list[str]) -> None:
        archive, reader = self.archive, self.reader
        # A map is asked for so that pages are read only when they are touched, which a checksum would undo.
        unchecked = reader.source.access.mmap or (reader.header_only if self.is_cut else not reader.strict)
        for member in archive.members:
            if unchecked or not member.packed.crc:
                member.packed.crc, member.packed.is_checked = None, member.packed.method == pkzip.STORED
        archive.find_contents(torch.ALIGNMENT)
        members = [self.members[name] for name in needed if name in self.members]
        reader.source.file(self.file).prefetch(
            (m.start, m.start + min(m.stored_size, _FETCHED_AT_ONCE)) for m in members
        )

    def restore_crcs(self) -> None:
        """Have the CRCs checked after all that a lenient or a mapped reading leaves out."""
        for member in self.archive.members:
            member.packed.crc, member.packed.is_checked = member.entry["crc"] or None, False

    def _pickled(self, stem: str) -> Pickled:
        member = self.members[f"{stem}.pkl"]
        try:
            if member.packed.method == pkzip.STORED and member.is_readable:
                stop = member.start + len(member.packed.data)
                program = self.reader.parse(pickle.File, self.file, member.start, stop, within=member.path)["opcodes"]
            else:
                program = compile(pickle.File).parse(self.archive.contents(member))["opcodes"]
            if (
                program.skipped < len(member.packed.data) // 2
            ):  # or else it is mostly arrays, checked when they are read
                member.packed.check()
            return Pickled(stem, program, pickles.run(program), member.start, member)
        except (fields.Malformed, FormatError) as error:
            raise self.archive.explained(member, error) from None

    def _byte_order(self) -> bytes:
        order = self.text("byteorder") if self._is_whole(self.members.get("byteorder")) else None
        if order not in (None, b"little", b"big"):
            raise self.archive.error(
                self.members["byteorder"], fields.Malformed(f"is {order!r:.40}, not little or big")
            )
        return order or b"little"

    def _is_whole(self, member: Archived | None) -> bool:
        return member is not None and member.start + len(member.packed.data) < self._file_size

    def text(self, name: str) -> bytes | None:
        """The start of a short member, or None if it is absent."""
        return bytes(self.archive.contents(self.members[name])[:64]) if name in self.members else None

    def place(self, pickled: Pickled, storage: StorageId) -> StorageAt:
        member = self.members.get(name := f"{pickled.stem}/{storage.key}")
        if self.is_cut and not self._is_whole(member):
            return self._beyond_the_cut(name, member, storage.size)
        if member is None:
            raise wrong(f"its values in {self.folder + name!r:.200}, which is not in the archive")
        packed = member.packed
        if packed.size != storage.size and (packed.size < storage.size or self.reader.strict):
            cause = f"has a storage of {storage.size:,} bytes, but {member.name!r} has {packed.size:,}"
            raise fields.Malformed(cause, kind="surplus-bytes" if packed.size > storage.size else "malformed")
        if not member.is_readable:
            raise wrong(f"its values in {member.name!r}, which {UNREADABLE}")
        return StorageAt(member.start, member.stored_size, packed)

    def _beyond_the_cut(self, name: str, member: Archived | None, size: int) -> StorageAt:
        """The earliest place where a storage can have been."""
        if name not in self._lost:
            start = member.start if member else self._end
            self._lost[name], self._end = StorageAt(start, size, is_lost=True), max(self._end, start + size)
        return self._lost[name]


class Streamed(CheckpointFile):
    schema = torch.Stream

    def __init__(self, reader: Reader, file: str) -> None:
        super().__init__(reader, file)
        self.container = reader.parse(torch.Stream, file)
        for part, number in ("magic", torch.MAGIC_NUMBER), ("version", torch.STREAM_VERSION):
            if type(found := self._run(part).root) is not int or found != number:
                raise reader.fault((part,), f"is not the number {number}", file)
        self._run("system")
        main = Pickled(MAIN, self.container["object"], self._run("object"), self.container["object_start"])
        self.pickles = [main]
        try:
            self.storages = self._in_order(storages_of(main.loaded.persistent))
            """By key, in the order of the file."""
        except fields.Malformed as error:
            raise self.error(main, error) from None
        self.surplus: fields.Payload = b""
        self._places = dict(zip(self.storages, self._locate(), strict=True))

    def _run(self, part: str) -> pickles.Loaded:
        try:
            loaded = pickles.run(self.container[part])
        except fields.Malformed as error:
            offset = (self.reader.offset_of((part,), self.file) or 0) + (error.offset or 0)
            raise self.reader.source.error(str(error), self.file, offset, part + error.field) from None
        self.names += loaded.names
        return loaded

    def _in_order(self, storages: dict[str, StorageId]) -> dict[str, StorageId]:
        keys = self._run("storage_keys").root
        is_plain = type(keys) is list and all(isinstance(key, str | int) for key in keys)
        if not is_plain or len(keys) != len(storages) or set(map(str, keys)) != storages.keys():
            raise self.reader.fault(("storage_keys",), "does not list each storage of the object once", self.file)
        return {key: storages[key] for key in map(str, keys)}

    def _locate(self) -> list[StorageAt]:
        reader, first = self.reader, self.container["storages_start"]
        head = len(compile(torch.Storage).build({"count": 0, "data": b""}, item=1))
        sizes = [storage.size for storage in self.storages.values()]
        stops = list(accumulate((head + size for size in sizes), initial=first))
        widths = [calls.element_size(storage.dtype) for storage in self.storages.values()]
        self.is_cut = stops[-1] > self.size and not reader.strict
        if self.is_cut:
            self._check_counts(stops, widths)
        # Reading each count would be a request of its own, and it only repeats what the pickle says.
        elif not (reader.source.file(self.file).is_remote and stops[-1] == self.size):
            try:
                found = reader.parse(torch.Storages, self.file, first, within=("storages",), element_sizes=widths)
            except FormatError as error:
                self._check_counts(stops, widths)  # a wrong count is what makes the rest seem short or long
                raise error from None
            self.surplus = found["surplus"]
            if any(r["count"] * width != size for r, width, size in zip(found["records"], widths, sizes, strict=False)):
                self._check_counts(stops, widths)
        return [
            StorageAt(stop - size, size, None, stop > self.size) for stop, size in zip(stops[1:], sizes, strict=True)
        ]

    def _check_counts(self, starts: list[int], widths: list[int]) -> None:
        data = self.reader.source.read(self.file)
        for index, (storage, start, width) in enumerate(zip(self.storages.values(), starts, widths, strict=False)):
            try:
                count = compile(torch.Storage).parse(data[start:], item=0)["count"]
            except FormatError:
                return
            if count * width != storage.size:
                cause = f"is {count:,}, but the pickle gives the storage {storage.size // width:,} elements"
                raise self.reader.source.error(cause, self.file, start, f"storages.records[{index}].count")

    def place(self, pickled: Pickled, storage: StorageId) -> StorageAt:
        place = self._places[storage.key]
        if place.size != storage.size:
            raise wrong(f"a storage of {storage.size:,} bytes, which an earlier tensor gives {place.size:,}")
        return place


def storages_of(persistent: list[Record]) -> dict[str, StorageId]:
    """The storages among persistent ids, by key, each as its first mention has it."""
    storages: dict[str, StorageId] = {}
    for storage in map(calls.storage_id, filter(calls.is_storage, persistent)):
        storages.setdefault(storage.key, storage)
    return storages


def layout_of(reader: Reader, file: str) -> CheckpointFile:
    head = reader.source.head(file)
    if re.match(torch.TAR_SIGNATURE, head):
        cause = (
            "is in the tar layout of PyTorch 0.1, which tensorio does not read. "
            "If you trust it, load it with torch and save it again"
        )
        raise reader.source.error(cause, file, 0, kind="unsupported-format")
    if re.match(torch.STREAM_SIGNATURE, head) or (head and torch.STREAM_START.startswith(head)):
        return Streamed(reader, file)
    if head.startswith(pkzip.MEMBER[: len(head)]) or pkzip.find_directory(reader.source.read(file)) is not None:
        return Zipped(reader, file)
    is_pickle = re.match(pickle.START, head)
    what = (
        "a plain pickle, not written by torch.save"
        if is_pickle
        else "neither a ZIP archive nor torch's stream of pickles"
    )
    raise reader.source.error(f"is {what}", file, 0, kind="unsupported-format" if is_pickle else "unknown-format")
