"""What `numpy.load` makes of an archive that parses, and mending what it refuses."""

from __future__ import annotations

from collections.abc import Iterator

from tensorio.adapter.format import Repaired, build
from tensorio.codecs import zipped
from tensorio.errors import Finding, Note
from tensorio.formats.archive import rules as archive_rules
from tensorio.formats.archive.write import Item
from tensorio.formats.npy import rules as npy_rules
from tensorio.formats.npz.read import Npz
from tensorio.schemas import npy, npz
from tensorio.schemas import zip as pkzip

_NEWEST_ZIP = 63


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
        if (version := member.entry["version_needed"] & 0xFF) > _NEWEST_ZIP:
            message = f"{member.name!r} claims to need ZIP version {version / 10}, so `numpy.load` refuses the archive"
            yield Finding("runtime-rule", message, label, member.offset)
    for tensor in parsed.tensors:
        yield from npy_rules.findings(parsed.heads[tensor.site].preamble, tensor, source)
        if (stem := tensor.site.name.removesuffix(npz.SUFFIX)) != tensor.name:
            message = f"the name {stem!r} is used again, for tensor {tensor.name!r}; `numpy.load` gives only the last"
            yield Note("stale-copy", message, label, tensor.offset, tensor.name)


def repaired(name: str, parsed: Npz) -> Repaired:
    items, actions = [], []
    for member in parsed.archive.members:
        item, head = Item.of(member), parsed.heads.get(member)
        if head and not head.codec.dtype.hasobject:
            contents, stop = parsed.archive.contents(member), head.data_start + head.data_size
            file = {**head.preamble, "data": contents[head.data_start : stop], "surplus": contents[stop:]}
            file, done = npy_rules.mended(file, member.name)
            if done:
                (packed,) = zipped.pack([(build(npy.File, file), member.packed.method != pkzip.STORED)])
                item = item._replace(packed=packed)
                actions += done
        items.append(item)
    data, done = archive_rules.mended(items, parsed.archive)
    return Repaired({name: data}, actions + done)
