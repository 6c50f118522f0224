"""The ZIP container: matching members with the directory, and laying them out anew."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tensorio.codecs.zipped import Packed
from tensorio.compiler import compile
from tensorio.errors import Error, FormatError
from tensorio.files.source import Source
from tensorio.schemas import fields, npy, npz

_END_SEARCH = 1 << 17
_MOST_16 = 0xFFFF
_VERSION_NEEDED = {npz.BZIP2: 46, npz.LZMA: 63}
_NEW_ENTRY: dict[str, Any] = {
    "version_made_by": 3 << 8 | 45,
    **dict.fromkeys(["flags", "time", "disk", "internal_attributes"], 0),
    "date": 33,
    "external_attributes": 0o100644 << 16,
    **dict.fromkeys(["name", "extra", "comment"], b""),
}


class Item(NamedTuple):
    """A file in an archive, with the `member` and `entry` that it was read from, if it was."""

    name: str
    packed: Packed
    member: Any = None
    entry: Any = None


def read(source: Source, strict: bool, header_only: bool) -> tuple[Any, list[Item]]:
    """The parsed archive, and its files in the directory's order."""
    stated: dict[int, int] = {}

    def stated_sizes() -> dict[int, int]:
        if not stated:
            stated.update(_stated_sizes(source.data) or {-1: 0})
        return stated

    try:
        file = source.parse(npz.File, strict=strict, stated_sizes=stated_sizes)
    except FormatError as error:
        if not (header_only and error.kind == "truncated"):
            raise
        file = source.parse(npz.Beginning, partial=True)
        return file, [_item(member, member["descriptor"] or member, member["extra"]) for member in file["members"]]
    _check_totals(source, file)
    members, items = {member["start"]: member for member in file["members"]}, []
    for number, entry in enumerate(file["directory"]):
        try:
            items.append(_matched(entry, members))
        except fields.Malformed as error:
            raise source.field_error(str(error), f"directory[{number}]{error.field}") from None
    _check_inflation(source, items)
    return file, items


def unlisted(source: Source, file: Any, items: list[Item]) -> Iterator[FormatError]:
    """The members that no reader sees. A tool that deletes by rewriting only the directory leaves them."""
    listed = {item.member["start"] for item in items}
    for member in file["members"]:
        if member["start"] not in listed:
            cause = f"the member {_name(member)!r} is not in the directory, so it is not read"
            yield source.error(cause, offset=member["start"], field="members", kind="surplus-bytes")


def _check_inflation(source: Source, items: list[Item]) -> None:
    strong = [item.packed for item in items if item.packed.method in (npz.BZIP2, npz.LZMA)]
    size = sum(packed.size for packed in strong)
    if size > (limit := npz.MAX_EXCESS + npz.MAX_RATIO * sum(len(packed.contents) for packed in strong)):
        cause = f"its bzip2 and LZMA members inflate to {size:,} bytes; the limit for their size is {limit:,}"
        raise source.error(cause, offset=0, field="members")


def _stated_sizes(data: memoryview) -> dict[int, int]:
    """The directory's compressed sizes by member offset, found from the end; none if that fails."""
    tail = bytes(data[-_END_SEARCH:])
    with suppress(FormatError, fields.Malformed):
        start = compile(npz.End).parse(tail[tail.rfind(npz.END) :])["directory_offset"]
        if start == npz.IN_ZIP64:
            start = compile(npz.End64).parse(tail[tail.rfind(npz.END64) :])["totals"]["directory_offset"]
        return {offset: size for _, size, offset in map(_numbers, compile(npz.Directory).parse(data[start:]))}
    return {}


def _check_totals(source: Source, file: Any) -> None:
    totals, path = (file["end64"][0]["totals"], "end64[0].totals") if file["end64"] else (file["end"], "end")
    start, stop = file["directory_start"], file["directory_stop"]
    for key, found in (
        ("entries", len(file["directory"])),
        ("directory_offset", start),
        ("directory_size", stop - start),
    ):
        if totals[key] != found:
            raise source.field_error(f"is {totals[key]:,}, but the directory makes it {found:,}", f"{path}.{key}")


def _numbers(entry: Any) -> tuple[int, ...]:
    return npz.widened(entry["extra"], entry["size"], entry["compressed_size"], entry["offset"])


def _name(header: Any) -> str:
    name: bytes = header["name"]
    return name.decode("utf-8" if name.isascii() or header["flags"] & npz.UTF8 else "cp437", "surrogateescape")


def _item(member: Any, sizes: Any, extra: bytes) -> Item:
    """A member as its own header or descriptor describes it, for want of a directory."""
    size = npz.widened(extra, sizes["size"], sizes["compressed_size"])[0]
    return Item(_name(member), Packed(member["contents"], member["method"], sizes["crc"], size), member)


def _matched(entry: Any, unclaimed: dict[int, Any]) -> Item:
    size, compressed_size, offset = _numbers(entry)
    if (member := unclaimed.pop(offset, None)) is None:
        raise fields.Malformed(f"no member starts at {offset:,}, or another entry has claimed it", field=".offset")
    for key in "name", "method":
        if entry[key] != member[key]:
            raise fields.Malformed(f"is {entry[key]!r:.80}, but the member says {member[key]!r:.80}", field=f".{key}")
    contents, method = member["contents"], entry["method"]
    if compressed_size != (found := len(contents)):
        raise fields.Malformed(f"is {compressed_size:,}, but the member has {found:,}", field=".compressed_size")
    impossible = size != found if method == npz.STORED else method == npz.DEFLATED and size > npz.MAX_RATIO * found
    if impossible and is_readable(member):
        raise fields.Malformed(f"is {size:,}, which {found:,} bytes in the archive cannot give", field=".size")
    return Item(_name(entry), Packed(contents, method, entry["crc"], size), member, entry)


def is_readable(member: Any) -> bool:
    return member["method"] in npz.METHODS and not member["flags"] & npz.ENCRYPTED


def laid_out(items: Sequence[Item], comment: bytes = b"", wide: int = npz.IN_ZIP64) -> dict[str, Any]:
    """A value of `npz.File`. A member that keeps its name, place and size keeps its headers, but for the CRC.

    Sizes and offsets from `wide` on go into zip64 records.
    """
    members, directory, offset = [], [], 0
    for item in items:
        member, entry = _kept(item) if _stays(item, offset) else _headers(item, offset, wide)
        members.append(member)
        directory.append(entry)
        offset += npz.MEMBER_BYTES + len(member["name"]) + len(member["extra"]) + len(member["contents"])
        if member["flags"] & npz.STREAMED:
            offset += npz.Descriptor.sizeof(extra=member["extra"], contents=member["contents"])
    size = sum([npz.ENTRY_BYTES + len(e["name"]) + len(e["extra"]) + len(e["comment"]) for e in directory])
    counts = {"disk": 0, "directory_disk": 0, "entries_here": len(items), "entries": len(items)}
    places = {"directory_size": size, "directory_offset": offset}
    end = {key: min(n, _MOST_16) for key, n in counts.items()}
    end |= {key: min(n, npz.IN_ZIP64) for key, n in places.items()}
    end64 = []
    if len(items) >= _MOST_16 or (items and max(size, offset) >= wide):
        totals = {"version_made_by": 45, "version_needed": 45, **counts, **places, "extensions": b""}
        end64.append({"totals": totals, "disk": 0, "offset": offset + size, "disks": 1})
    return {"members": members, "directory": directory, "end64": end64, "end": {**end, "comment": comment}}


def _stays(item: Item, offset: int) -> bool:
    entry, packed = item.entry, item.packed
    same = entry and _numbers(entry) == (packed.size, len(packed.contents), offset) and _name(entry) == item.name
    return bool(same) and packed.method == entry["method"]


def _kept(item: Item) -> tuple[Any, Any]:
    member, crc = {**item.member, "contents": item.packed.contents}, {"crc": item.packed.crc}
    changed = {"descriptor": {**member["descriptor"], **crc}} if member["descriptor"] else crc
    return member | changed, {**item.entry, **crc}


def _headers(item: Item, offset: int, wide: int) -> tuple[Any, Any]:
    """A member and its entry. Dates, attributes, comments and foreign extra records carry over."""
    old, (contents, method, crc, size) = item.entry or _NEW_ENTRY, item.packed
    name, flags = old["name"], old["flags"]
    if not item.entry or _name(old) != item.name:
        name = _spelled(item.name)
        flags |= 0 if name.isascii() else npz.UTF8
    sizes = [size, len(contents)] if max(size, len(contents)) >= wide else []
    far = [offset] if offset >= wide else []
    shared = {
        **old,
        "signature": None,
        "version_needed": _VERSION_NEEDED.get(method, 45 if sizes or far else 20),
        "flags": flags & ~npz.STREAMED,
        "method": method,
        "crc": crc,
        "compressed_size": npz.IN_ZIP64 if sizes else len(contents),
        "size": npz.IN_ZIP64 if sizes else size,
        "name": name,
        "offset": npz.IN_ZIP64 if far else offset,
    }
    extra, descriptor = _extra(item.member["extra"] if item.member else b"", sizes), None
    if item.member and not is_readable(item.member):  # its bytes may depend on all of these
        shared |= {key: old[key] for key in ("version_needed", "flags")}
        descriptor = item.member["descriptor"]
        extra = item.member["extra"]
    elif method == npz.STORED and (gap := -(offset + npz.MEMBER_BYTES + len(name) + len(extra)) % npy.ALIGNMENT):
        extra += npz.padding(gap, npy.ALIGNMENT)
    member = {**shared, "extra": extra, "contents": contents, "descriptor": descriptor}
    return member, shared | {"extra": _extra(old["extra"], sizes + far)}


def _spelled(name: str) -> bytes:
    raw = name.encode("utf-8", "replace")
    if b"\0" in raw or len(raw) > _MOST_16 or raw.decode() != name:
        raise Error(f"{name!r:.80} cannot name a ZIP member: it must be UTF-8 text with no NUL, of up to 65,535 bytes")
    return raw


def _extra(old: bytes, wide: list[int]) -> bytes:
    if not (old or wide):
        return b""
    zip64 = npz.zip64_record(wide) if wide else {}
    return npz.extra_of(
        zip64 | {key: body for key, body in npz.records(old).items() if key not in (npz.ZIP64, npz.PADDING)}
    )
