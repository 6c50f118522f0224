"""Laying an archive out. Members keep their headers where those still hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tensorio.adapter.format import build
from tensorio.codecs.zipped import Packed
from tensorio.errors import Error
from tensorio.formats.archive.read import Archive, Archived, sizes
from tensorio.schemas import fields
from tensorio.schemas import zip as pkzip

_MOST_16 = 0xFFFF
NEW_ENTRY: Mapping[str, Any] = {
    "version_made_by": 3 << 8 | pkzip.ZIP64_VERSION,
    **dict.fromkeys(["flags", "time", "disk", "internal_attributes"], 0),
    "date": 33,
    "external_attributes": 0o100644 << 16,
    **dict.fromkeys(["name", "extra", "comment"], b""),
}


class Item(NamedTuple):
    """A file to put in an archive, and the member whose place it takes, if any."""

    name: str
    packed: Packed
    old: Archived | None = None

    @classmethod
    def of(cls, member: Archived) -> Item:
        """A member as it is."""
        return cls(member.name, member.packed, member)


class Style(NamedTuple):
    """How new headers are written."""

    alignment: int = 64
    """Stored contents start at a multiple of this."""
    wide: int = pkzip.IN_ZIP64
    """Sizes and offsets from this on go into zip64 records."""
    streamed: bool = False
    """Whether sizes and CRCs follow the contents, as when writing to a pipe."""
    comment: bytes = b""
    template: Mapping[str, Any] = NEW_ENTRY
    """The values of the fields that nothing else decides."""


def laid_out(
    items: Sequence[Item], old: Archive | None = None, start: int = 0, style: Style | None = None
) -> fields.Rope:
    """An archive, from its first member on, which is said to lie at the offset `start`.

    The comment and the last bytes of the `old` archive are kept. So are its gaps and its order of members in the file,
    if every member keeps its place: the result then differs from the old bytes only in contents and CRCs.
    """
    style = style or Style()
    if old is not None:
        old.locate()
        if start == old.start - old.origin and _fills_the_old_places(items, old):
            return _overlaid(items, old)
    records, directory, offset = [], [], start
    for item in items:
        record, entry = _headers(item, offset, style)
        records.append(record)
        directory.append(entry)
        around = sizes(bool(record["descriptor"]), pkzip.extras.ZIP64 in pkzip.extras.records(record["extra"]))
        offset += sum(around) + len(record["name"]) + len(record["extra"]) + len(record["contents"])
    ending = _ending(directory, offset, old.container if old else {}, style)
    return build(pkzip.File, ending | {"body": build(pkzip.Members, records)})


def rewritten(items: Sequence[Item], old: Archive, style: Style | None = None) -> fields.Rope:
    """A whole file in the place of an archive. What precedes the members stays if they keep their places."""
    old.locate()
    if not _fills_the_old_places(items, old):
        return laid_out(items, old, 0, style)
    return fields.Rope([old.container["body"][: old.start], _overlaid(items, old)])


def with_last_member(old: Archive, packed: Packed) -> fields.Rope:
    """An archive from its last member on, with other contents in that."""
    old.locate()
    last, style = old.in_order[-1], Style()
    record, entry = _headers(Item(last.name, packed, last), offset := last.offset - old.origin, style)
    body = build(pkzip.Members, [record])
    directory = [entry if member is last else {**member.entry} for member in old.members]
    return build(pkzip.File, _ending(directory, offset + len(body), old.container, style) | {"body": body})


def _fills_the_old_places(items: Sequence[Item], old: Archive) -> bool:
    return len(items) == len(old.members) and all(
        item.old is member
        and (item.name, item.packed.method, item.packed.size) == (member.name, member.packed.method, member.packed.size)
        and len(item.packed.data) == member.stored_size
        for item, member in zip(items, old.members, strict=True)
    )


def _overlaid(items: Sequence[Item], old: Archive) -> fields.Rope:
    """Entries come from the container, since the user may have edited it."""
    records, directory = [], []
    for item, member, entry in zip(items, old.members, old.container["directory"], strict=True):
        record = member.record
        if item.packed is not member.packed:
            crc = {"crc": item.packed.crc}
            changed = {"descriptor": {**record["descriptor"], **crc}} if record["descriptor"] else crc
            record, entry = {**record, **changed, "contents": item.packed.data}, {**entry, **crc}
        records.append(record)
        directory.append(entry)
    body = build(pkzip.Members, sorted(records, key=lambda record: record["start"]))
    return build(pkzip.File, {**old.container, "body": body, "directory": directory})


def _headers(item: Item, offset: int, style: Style) -> tuple[dict[str, Any], dict[str, Any]]:
    """A member and its entry. Dates, attributes, comments and foreign extra records carry over."""
    old, packed = item.old, item.packed
    entry = old.entry if old else style.template
    name, flags = entry["name"], entry["flags"]
    if not old or old.name != item.name:
        name = _spelled(item.name)
        flags |= 0 if name.isascii() else pkzip.UTF8
    stored_size = len(packed.data)
    large = [packed.size, stored_size] if max(packed.size, stored_size) >= style.wide else []
    far = [offset] if offset >= style.wide else []
    entry = {
        **entry,
        "signature": None,
        "version_needed": max(pkzip.VERSION_NEEDED.get(packed.method, 0), pkzip.ZIP64_VERSION if large or far else 0),
        "flags": flags & ~pkzip.STREAMED,
        "method": packed.method,
        "crc": entry["crc"] if packed.crc is None else packed.crc,
        "compressed_size": pkzip.IN_ZIP64 if large else stored_size,
        "size": pkzip.IN_ZIP64 if large else packed.size,
        "name": name,
        "offset": pkzip.IN_ZIP64 if far else offset,
        "extra": _extra(entry["extra"], large + far),
    }
    if old and not old.is_readable:  # its bytes may depend on all that its header says
        entry |= {key: old.entry[key] for key in ("version_needed", "flags")}
        descriptor = old.record["descriptor"] and {**old.record["descriptor"], "signature": None}
        return {**old.record, "descriptor": descriptor, "gap": None}, entry
    extra = _extra(old.record["extra"] if old else b"", large)
    if packed.method == pkzip.STORED and (gap := -(offset + sizes().before + len(name) + len(extra)) % style.alignment):
        extra += pkzip.extras.padding(gap, style.alignment)
    record = {**entry, "extra": extra, "contents": packed.data, "descriptor": None}
    if style.streamed:
        entry["flags"] |= pkzip.STREAMED
        descriptor = {"crc": entry["crc"], "compressed_size": stored_size, "size": packed.size}
        record |= {"flags": entry["flags"], "descriptor": descriptor, **dict.fromkeys(descriptor, 0)}
    return record, entry


def _ending(directory: list[dict[str, Any]], offset: int, old: Mapping[str, Any], style: Style) -> dict[str, Any]:
    """A value of `File` without its body, for a directory at `offset`."""
    texts = [len(entry["name"]) + len(entry["extra"]) + len(entry["comment"]) for entry in directory]
    count = len(directory)
    size = sum(texts) + count * (len(build(pkzip.Entry, directory[0])) - texts[0]) if directory else 0
    counts = {"disk": 0, "directory_disk": 0, "entries_here": count, "entries": count}
    places = {"directory_size": size, "directory_offset": offset}
    end = {key: min(number, _MOST_16) for key, number in counts.items()}
    end |= {key: min(number, pkzip.IN_ZIP64) for key, number in places.items()}
    end64 = []
    if count >= _MOST_16 or (count and max(size, offset) >= style.wide):
        versions = dict.fromkeys(["version_made_by", "version_needed"], pkzip.ZIP64_VERSION)
        totals = {**versions, **counts, **places, "extensions": b""}
        end64.append({"totals": totals, "disk": 0, "offset": offset + size, "disks": 1})
    comment = old["end"]["comment"] if old else style.comment
    return {"directory": directory, "end64": end64, "end": {**end, "comment": comment}, "surplus": old.get("surplus")}


def _spelled(name: str) -> bytes:
    raw = name.encode("utf-8", "replace")
    if b"\0" in raw or len(raw) > _MOST_16 or raw.decode() != name:
        raise Error(f"{name!r:.80} cannot name a ZIP member: it must be UTF-8 text with no NUL, of up to 65,535 bytes")
    return raw


def _extra(old: bytes, wide: list[int]) -> bytes:
    """The foreign records of an `extra`, after a zip64 record for these numbers, if there are any."""
    ours = pkzip.extras.ZIP64, pkzip.extras.PADDING, pkzip.extras.TORCH_PADDING
    foreign = {key: body for key, body in pkzip.extras.records(old).items() if key not in ours}
    return pkzip.extras.extra_of((pkzip.extras.zip64_record(wide) if wide else {}) | foreign)
