"""What `numpy.load` makes of an archive that parses."""

from __future__ import annotations

from collections.abc import Iterator

from tensorio.errors import Finding, Note
from tensorio.formats.archive import rules as archive_rules
from tensorio.formats.npy import rules as npy_rules
from tensorio.formats.npz.read import Npz
from tensorio.schemas import zip as pkzip


def findings(parsed: Npz) -> Iterator[Finding]:
    """The CRC of a tensor is checked when it is read, so only those of the other members are checked here."""
    source = parsed.reader.source
    yield from archive_rules.findings(parsed.archive, parsed.others())
    yield from archive_rules.lead_findings(parsed.archive, "numpy.load")
    label = source.label(source.entry)
    if any(record["disk"] or record["disks"] > 1 for record in parsed.container["end64"]):
        message = "claims to be split over several disks, so `numpy.load` refuses it"
        yield Finding("runtime-rule", message, label, parsed.archive.stop)
    for member in parsed.archive.members:
        if (version := member.entry["version_needed"] & 0xFF) > pkzip.NEWEST_VERSION:
            message = f"{member.name!r} claims to need ZIP version {version / 10}, so `numpy.load` refuses the archive"
            yield Finding("runtime-rule", message, label, member.offset)
    for tensor in parsed.tensors:
        yield from npy_rules.findings(parsed.heads[tensor.site].preamble, tensor, source)
    for member in filter(parsed.hidden().__contains__, parsed.archive.members):
        message = f"the member {member.name!r} is hidden by a later one of that name, here as in `numpy.load`"
        yield Note("stale-copy", message, label, member.offset)
