"""Files of external data: finding them, which of their bytes are used, and their checksums."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tensorio.adapter.reader import Reader
from tensorio.errors import FormatError
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.formats.onnx.options import MAX_SHARING
from tensorio.schemas import fields, protobuf
from tensorio.tensor import Storage

KEYS = {"location", "offset", "length", "checksum"}
"""The keys of `external_data` that onnxruntime accepts."""
_MOST_DIGITS = 20
_DEEPEST = 16
"""How many of the last folders of another machine's path are looked for in the model's folder."""


class Link(NamedTuple):
    """A tensor in an external file."""

    name: str
    site: int
    file: str
    offset: int
    size: int
    location: str
    """The file's name as the model spells it."""
    checksum: str | None
    has_odd_keys: bool
    """Whether a key is repeated, or is none of `KEYS`."""


class ExternalFile(NamedTuple):
    """`unused` has the ranges of bytes that no tensor uses: padding, or what an earlier save left behind."""

    size: int
    unused: list[range]


class Linker:
    """Gives external tensors their storages. `fault` makes the error for a tensor's name, a cause and its site."""

    def __init__(self, reader: Reader, fault: Callable[[str, str, int], FormatError]) -> None:
        self.links: list[Link] = []
        self._reader = reader
        self._fault = fault
        self._storages: dict[str, Storage] = {}

    def linked(self, name: str, entries: list[protobuf.Record], size: int, site: int) -> tuple[Storage, int]:
        """The storage of a tensor of `size` bytes with these `external_data` entries, and its offset there."""
        pairs = {entry.key: entry.value for entry in entries}
        location, offset, length = pairs.get("location", ""), pairs.get("offset", "0"), pairs.get("length", "0")
        if not location:
            raise self._fault(name, "is external but has no location", site)
        for number in offset, length:
            if not (number.isascii() and number.isdigit()) or len(number) > _MOST_DIGITS:
                raise self._fault(name, f"has the external offset or length {number!r:.40}", site)
        if int(length) not in (0, size):
            cause = f"has the external length {int(length):,}, but its shape and type need {size:,} bytes"
            raise self._fault(name, cause, site)
        if location not in self._storages:
            self._storages[location] = self._storage(name, location, site)
        storage, is_odd = self._storages[location], len(pairs) < len(entries) or not KEYS.issuperset(pairs)
        self.links.append(
            Link(name, site, storage.file or "", int(offset), size, location, pairs.get("checksum"), is_odd)
        )
        return storage, int(offset)

    def _storage(self, name: str, location: str, site: int) -> Storage:
        reader, source = self._reader, self._reader.source
        file = paths.normal(location.replace(os.sep, "/"))
        if reader.header_only:  # the file may be missing, so it is taken to hold whatever is named
            return reader.storage(file, 0, 2 * 10**_MOST_DIGITS)
        try:
            size = len(source.read(file))
        except FormatError as error:
            meant = _meant(source, location)
            if meant is None and error.kind != "malformed":
                raise
            if meant is None:
                raise self._fault(name, error.cause, site) from None
            if reader.strict:
                fault = self._fault(name, f"{unportable(location)}; it should be {meant!r}", site)
                fault.kind = "runtime-rule"
                raise fault from None
            file, size = meant, len(source.read(meant))
        return reader.storage(file, 0, size)

    def check_sizes(self, shared_limit: int) -> None:
        """Tensors must lie within their files. They may share bytes, but not so often that copies fill the memory."""
        sizes = {storage.file: storage.size for storage in self._storages.values()}
        if lost := [link for link in self.links if link.offset + link.size > sizes[link.file]]:
            file, size = lost[0].file, sizes[lost[0].file]
            ends = {link.offset + link.size: link for link in reversed(lost) if link.file == file}
            first, missing = ends[min(ends)], max(ends) - size
            cause = f"has {size:,} bytes but its tensors need {max(ends):,} ({missing:,} short)"
            raise self._reader.source.error(cause, file, first.offset, first.name, kind="truncated", missing=missing)
        named, stored = sum(link.size for link in self.links), sum(sizes.values())
        if named > max(shared_limit, MAX_SHARING * stored):
            cause = f"and others name {named:,} bytes in external files of {stored:,}"
            raise self._fault(
                self.links[-1].name, f"{cause}; to allow that, raise `shared_limit=`", self.links[-1].site
            )


def unportable(location: str) -> str | None:
    """Why onnxruntime refuses a location, on one system or on all."""
    if _is_absolute(location):
        return f"has the absolute location {location!r}, which onnxruntime refuses"
    if "\\" in location:
        return f"has a backslash in its location {location!r}, which works on Windows alone"
    if not paths.stays_inside(location):
        return f"has the location {location!r}, which onnxruntime refuses as it leaves the model's folder"
    return None


def _is_absolute(location: str) -> bool:
    return re.match(r"([A-Za-z]:)?[/\\]", location) is not None


def _meant(source: Source, location: str) -> str | None:
    """The one file in the model's folder that an absolute or backslashed location stands for."""
    steps = location.replace("\\", "/").split("/")
    if _is_absolute(location):
        names = {paths.normal("/".join(steps[-count:])) for count in range(1, min(len(steps), _DEEPEST))}
    else:
        names = {paths.normal("/".join(steps))} if "\\" in location else set()
    found = [name for name in names if paths.stays_inside(name) and name != source.entry and name in source]
    return found[0] if len(found) == 1 else None


def usage(source: Source, links: Iterable[Link]) -> dict[str, ExternalFile]:
    extents: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for link in links:
        extents[link.file] += [(link.offset, link.offset + link.size)] if link.size else []
    files = {}
    for name, used in extents.items():
        size, unused, reached = len(source.read(name)), [], 0
        for start, stop in [*sorted(used), (size, size)]:
            unused.append(range(reached, min(start, size)))
            reached = max(reached, stop)
        files[name] = ExternalFile(size, list(filter(None, unused)))
    return files


def checksum(payload: fields.Payload) -> str:
    import hashlib

    digest = hashlib.sha1(usedforsecurity=False)
    for part in fields.Rope([payload]):
        digest.update(part)
    return digest.hexdigest()


def wrong_checksums(source: Source, links: Iterable[Link]) -> Iterator[FormatError]:
    stated: dict[str, set[str]] = defaultdict(set)
    for link in links:
        if link.checksum:
            stated[link.file].add(link.checksum.lower())
    for file, sums in stated.items():
        actual = checksum(source.read(file))
        if wrong := sums - {actual}:
            cause = f"has the SHA-1 {actual}, but the model states {min(wrong):.40}"
            yield source.error(cause, file, 0, kind="checksum")
