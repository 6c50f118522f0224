"""The faults of an archive that parses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

from tensorio.compiler import compile
from tensorio.errors import Finding, FormatError
from tensorio.formats.archive.read import Archive, Archived, name_of
from tensorio.schemas import fields
from tensorio.schemas import zip as pkzip


def findings(archive: Archive, unchecked: Iterable[Archived]) -> Iterator[Finding]:
    """The members that no reader sees, and wrong CRCs among the `unchecked`."""
    label = archive.reader.source.label(archive.file)
    for name, offset in unlisted(archive):
        message = f"the member {name!r} is not in the directory, so it is not read"
        yield Finding("surplus-bytes", message, label, offset)
    for member in unchecked:
        try:
            if member.is_readable:
                member.packed.check()
        except fields.Malformed as error:
            yield Finding.of(archive.error(member, error))


def lead_findings(archive: Archive, loader: str) -> Iterator[Finding]:
    """For a loader that knows an archive by its first bytes."""
    if not archive.reader.source.head(archive.file).startswith((pkzip.MEMBER, pkzip.END)):
        message = f"{archive.start:,} bytes precede the archive, so `{loader}` does not take it for one"
        yield Finding("surplus-bytes", message, archive.reader.source.label(archive.file), 0, amount=archive.start)


def unlisted(archive: Archive) -> Iterator[tuple[str, int]]:
    """The names and offsets of members in the gaps. A tool that deletes by rewriting only the directory leaves them."""
    archive.locate()
    data = archive.reader.source.read(archive.file)
    gaps = [(member.stop - len(member.record["gap"]), member.stop) for member in archive.in_order]
    for start, stop in [(max(archive.origin, 0), archive.start), *gaps]:
        if start < stop and bytes(data[start : start + len(pkzip.MEMBER)]) == pkzip.MEMBER:
            with suppress(FormatError):
                yield name_of(compile(pkzip.Header).parse(data[start:stop])), start
