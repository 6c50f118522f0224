"""What `torch.load` makes of a checkpoint that parses, and mending what it refuses."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tensorio import codecs
from tensorio.adapter.format import Repaired, build
from tensorio.adapter.parsed import Changes
from tensorio.codecs import zipped
from tensorio.errors import Finding, Note
from tensorio.formats import hub_index
from tensorio.formats.archive import rules as archive_rules
from tensorio.formats.archive.members import UNREADABLE
from tensorio.formats.archive.write import Item
from tensorio.formats.torch import calls, describe, tree, write
from tensorio.formats.torch.layouts import Layout, Streamed, Zipped, storages_of
from tensorio.formats.torch.pickles import Record
from tensorio.formats.torch.read import Checkpoint
from tensorio.schemas import fields, pickle, torch
from tensorio.schemas import zip as pkzip

_IS_FOLDER = 0x10
"""The attribute of MS-DOS."""
_WAY_OUT = "`tensorio convert` takes the weights out without running it"


def findings(parsed: Checkpoint) -> Iterator[Finding]:
    if parsed.index:
        yield from hub_index.findings(parsed.reader.source, parsed.index)
    for layout in parsed.layouts.values():
        label = parsed.reader.source.label(layout.file)
        yield from _pickle_findings(layout, label)
        if isinstance(layout, Zipped):
            yield from _archive_findings(layout, label)


def _pickle_findings(layout: Layout, label: str) -> Iterator[Finding]:
    main = layout.pickles[0]
    used = {pickle.BY_CODE[code].name for code in set(main.program.codes)}
    if names := describe.imports(layout):
        message = f"names {', '.join(names)}. So torch.load refuses it unless told to trust it, and then runs those"
        yield Note("pickle-imports", f"{message}; {_WAY_OUT}", label, main.start, amount=len(names))
    elif not layout.is_script and (unknown := sorted(used - torch.WEIGHTS_ONLY_OPCODES)):
        message = f"is a pickle of protocol {main.loaded.protocol} with the opcodes {', '.join(unknown)}"
        yield Note("runtime-rule", f"{message}, so torch.load refuses it unless told to trust it", label, main.start)
    if layout.is_script:
        yield Note("runtime-rule", "is TorchScript, which needs torch.jit.load and holds code to run", label, 0)
    if isinstance(layout, Streamed) and any(name.path == torch.UNTYPED for name in layout.names):
        message = "has float8 or wide unsigned tensors, which torch writes in the stream layout but cannot load from it"
        yield Finding("runtime-rule", f"{message}; {_WAY_OUT}", label, main.start)
    if any(name.path == torch.META for name in layout.names):
        yield Note("not-decoded", "has tensors on the meta device, which were saved without values", label, main.start)
    for name, record, _ in tree.walk(main.loaded.root, main.program).found:
        what = calls.described(record)
        if type(what) is calls.Window and codecs.kind_of(what.dtype) in ("int", "bool") and _requires_grad(record):
            message = f"tensor {name!r} is {what.dtype} but requires a gradient, which torch.load refuses"
            yield Finding("runtime-rule", message, label, main.start, name)


def _requires_grad(record: Record) -> bool:
    place = {torch.PARAMETER: 1, torch.PARAMETER_WITH_STATE: 1, torch.TENSOR_V2: 4, torch.TENSOR_V3: 4}.get(record.path)
    return place is not None and len(record.arguments) > place and record.arguments[place] is True


def _archive_findings(layout: Zipped, label: str) -> Iterator[Finding]:
    archive = layout.archive
    # The CRC of a storage is checked when its values are read.
    storages = {f"{p.stem}/{key}" for p in layout.pickles for key in storages_of(p.loaded.persistent)}
    of_tensors = {layout.members.get(name) for name in storages}
    unchecked = [member for member in archive.members if member not in of_tensors]
    if layout.reader.source.access.mmap and layout.reader.strict:  # but not through a map
        unchecked = archive.members
        for member in unchecked:
            member.packed.crc, member.packed.is_checked = member.entry["crc"] or None, False
    yield from archive_rules.findings(archive, unchecked)
    yield from archive_rules.lead_findings(archive, "torch.load")
    for cause in _header_fault(layout), _folder_fault(layout), _version_fault(layout), _alignment_fault(layout):
        if cause:
            yield Finding("runtime-rule", f"{cause}, so torch.load refuses it", label, archive.stop)
    if strong := [member for member in archive.members if member.packed.method in (pkzip.BZIP2, pkzip.LZMA)]:
        message = f"{strong[0].name!r} is compressed with {pkzip.METHODS[strong[0].packed.method]}"
        yield Finding("runtime-rule", f"{message}, and torch.load reads only deflate", label, strong[0].offset)
    elif any(member and member.packed.method != pkzip.STORED for member in of_tensors):
        message = (
            "was zipped again with compression, so torch.load must not be asked to map it: the values would be wrong"
        )
        yield Note("runtime-rule", message, label, 0)


def _header_fault(layout: Zipped) -> str | None:
    """What torch's own ZIP reader does not take, though the members can be found all the same."""
    file, archive = layout.container, layout.archive
    end64 = file["end64"][0] if file["end64"] else None
    totals = end64["totals"] if end64 else file["end"]
    disks = {totals["disk"], totals["directory_disk"], *(member.entry["disk"] for member in archive.members)}
    if disks - {0, 1} or totals["disk"] != totals["directory_disk"] or totals["entries_here"] != totals["entries"]:
        return "it claims to be split over several disks"
    if end64 and (end64["disks"] != 1 or archive.origin + end64["offset"] != file["directory_stop"]):
        return "the pointer to its zip64 end record is wrong"
    for member in archive.members:
        if not member.is_readable:
            return f"{member.name!r} {UNREADABLE}"
        if member.entry["external_attributes"] & _IS_FOLDER and member.packed.size:
            return f"{member.name!r} is marked as a folder"
    return None


def _folder_fault(layout: Zipped) -> str | None:
    if not layout.folder:
        return "its members lie in no folder"
    if layout.folder.count("/") > 1:
        return f"its members lie in {layout.folder!r}, and not in one top folder"
    stray = next((m.name for m in layout.archive.members if not m.name.startswith(layout.folder)), None)
    return None if stray is None else f"the member {stray!r} lies outside the folder {layout.folder!r}"


def _version_fault(layout: Zipped) -> str | None:
    text = layout.text(".data/version") or layout.text("version")
    if text is None:
        return "it has no member `version`"
    if not (number := re.match(rb"\s*\+?([0-9]+)", text)) or int(number[1]) not in torch.ARCHIVE_VERSIONS:
        return f"its version is {text!r:.40}, and not from 1 to {torch.ARCHIVE_VERSIONS[-1]}"
    return None


def _alignment_fault(layout: Zipped) -> str | None:
    text = layout.text(".storage_alignment")
    return None if text is None or text.strip().isdigit() else f"its .storage_alignment is {text!r:.40}, and no number"


def repaired(name: str, parsed: Checkpoint) -> Repaired:
    files, actions = {}, []
    for file, layout in parsed.layouts.items():
        files[file], done = _mended_archive(layout) if isinstance(layout, Zipped) else _mended_stream(layout)
        actions += [f"{file}: {action}" if parsed.index else action for action in done]
    if parsed.index is None:
        return Repaired({name: files[parsed.files[0]]}, actions)
    absent = parsed.index.absent
    actions += [f"took {key!r} out of the index, since no shard has it" for key in absent]
    homes = {tensor.name: tensor.site.file for tensor in parsed.tensors} if absent else None
    changes, size = Changes(parsed.tensors, base=parsed), write.total_size(parsed.tensors)
    index, named = hub_index.updated(name, files, changes, parsed, write.SHARD_SUFFIX, homes, size)
    return Repaired({name: index, **named}, actions)


def _mended_stream(layout: Layout) -> tuple[fields.Rope, list[str]]:
    assert isinstance(layout, Streamed)
    body, surplus = layout.container["storages"], len(layout.surplus)
    data = build(torch.Stream, {**layout.container, "storages": body[: len(body) - surplus]})
    return data, [f"dropped the {surplus:,} bytes after the last storage"] if surplus else []


def _mended_archive(layout: Zipped) -> tuple[fields.Rope, list[str]]:
    archive, actions = layout.archive, []
    folder = layout.folder if layout.folder.count("/") == 1 else write.FOLDER
    if folder != layout.folder:
        actions.append(f"moved the members into the folder {folder!r}")
    actions += [f"dropped the member {m.name!r}" for m in archive.members if not m.name.startswith(layout.folder)]
    items = {}
    for name, member in layout.members.items():
        items[name] = Item(folder + name, member.packed, member)
        if member.packed.method in (pkzip.BZIP2, pkzip.LZMA):
            member.packed.crc = member.entry["crc"] or None  # a lenient reading leaves it out
            items[name] = items[name]._replace(packed=zipped.pack([(archive.contents(member), False)])[0])
            actions.append(f"decompressed {member.name!r}")
    # Only TorchScript's operators differ between versions.
    if not (layout.is_script or items.keys() & {"version", ".data/version"}):
        items["version"] = Item(f"{folder}version", zipped.pack([(write.VERSION, False)])[0])
        actions.append("added the member `version`")
    if actions or archive_rules.strays(archive):
        items.pop(".format_version", None)  # its promise about offsets no longer holds
    data, dropped = archive_rules.mended(list(items.values()), archive)
    return data, actions + dropped
