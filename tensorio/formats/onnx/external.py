"""Files of external data: which of their bytes are used, their checksums, and laying new ones out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

from tensorio.errors import FormatError
from tensorio.files.source import Source
from tensorio.formats.onnx.reading import Link
from tensorio.schemas import fields
from tensorio.tensor import Tensor, end_of


class ExternalFile(NamedTuple):
    """`unused` has the ranges of bytes that no tensor uses: padding, or what an earlier save left behind."""

    size: int
    unused: list[range]


def usage(size: int, tensors: Iterable[Tensor]) -> ExternalFile:
    unused, reached = [], 0
    for start, stop in [*sorted((t.offset or 0, end_of(t)) for t in tensors if t.nbytes), (size, size)]:
        unused.append(range(reached, min(start, size)))
        reached = max(reached, stop)
    return ExternalFile(size, list(filter(None, unused)))


def sharing(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of those tensors of one file that have a byte in common with another."""
    ordered = sorted((tensor for tensor in tensors if tensor.nbytes), key=lambda tensor: tensor.offset or 0)
    shared, reached = set(), 0
    for tensor, following in pairwise(ordered):
        reached = max(reached, end_of(tensor))
        if (following.offset or 0) < reached:
            shared.add(id(following))
        if (following.offset or 0) < end_of(tensor):
            shared.add(id(tensor))
    return shared


def checksum(payload: fields.Payload) -> str:
    import hashlib

    digest = hashlib.sha1(usedforsecurity=False)
    for part in fields.Rope([payload]):
        digest.update(part)
    return digest.hexdigest()


def wrong_checksums(source: Source, links: Iterable[Link]) -> Iterator[FormatError]:
    stated: dict[str, set[str]] = {}
    for link in links:
        if link.checksum and link.tensor.file:
            stated.setdefault(link.tensor.file, set()).add(link.checksum.lower())
    for file, sums in stated.items():
        actual = checksum(source.read(file))
        for other in sorted(sums - {actual})[:1]:
            yield source.error(f"has the SHA-1 {actual}, but the model states {other:.40}", file, 0, kind="checksum")


class DataFile:
    """A file to be written: `base` with patches laid over it, then whatever is appended."""

    name = ""

    def __init__(self, alignment: int, base: fields.Payload = b"") -> None:
        self._alignment = alignment
        self._base = base
        self._appended: list[fields.Payload] = []
        self.patches: list[tuple[int, fields.Payload]] = []
        self.size = len(base)

    @property
    def has_grown(self) -> bool:
        return self.size > len(self._base)

    @property
    def next_offset(self) -> int:
        return self.size + -self.size % self._alignment

    def append(self, payload: fields.Payload) -> int:
        offset = self.next_offset
        self._appended += _zeros(offset - self.size), payload
        self.size = offset + len(payload)
        return offset

    def content(self) -> fields.Rope:
        return fields.Rope([fields.patched(self._base, self.patches), *self._appended])


_ZEROS = memoryview(bytes(1 << 16))


def _zeros(size: int) -> fields.Payload:
    whole, rest = divmod(size, len(_ZEROS))
    return fields.Rope([*[_ZEROS] * whole, _ZEROS[:rest]]) if whole else _ZEROS[:rest]
