"""What `torch.load` makes of a checkpoint that parses."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tensorio import codecs
from tensorio.errors import Finding, Note
from tensorio.formats import hub_index
from tensorio.formats.archive import rules as archive_rules
from tensorio.formats.archive.read import UNREADABLE
from tensorio.formats.torch import calls, describe, tree
from tensorio.formats.torch.layouts import CheckpointFile, Streamed, Zipped, storages_of
from tensorio.formats.torch.pickles import Record
from tensorio.formats.torch.read import Checkpoint
from tensorio.schemas import pickle, torch
from tensorio.schemas import zip as pkzip

_WAY_OUT = "`tensorio convert` takes the weights out without running it"


def findings(parsed: Checkpoint) -> Iterator[Finding]:
    if parsed.index:
        yield from hub_index.findings(parsed.reader.source, parsed.index)
    if shards := [tensor for tensor in parsed.tensors if tensor.name.endswith(describe.LOCAL_SHARD)]:
        message = f"tensor {shards[0].name!r} is only one rank's shard of a DTensor ({len(shards):,} in all)"
        yield Note("runtime-rule", message, shards[0].file, shards[0].offset, shards[0].name)
    for layout in parsed.layouts.values():
        label = parsed.reader.source.label(layout.file)
        yield from _pickle_findings(layout, label)
        yield from _machine_findings(layout, label)
        if layout.is_cut:
            yield Finding("truncated", "is cut off", label, layout.size)
        elif isinstance(layout, Zipped):
            yield from _archive_findings(layout, label)


def untrusted_opcodes(program: pickle.Program) -> list[str]:
    return sorted({pickle.BY_CODE[code].name for code in set(program.codes)} - torch.WEIGHTS_ONLY_OPCODES)


def _machine_findings(layout: CheckpointFile, label: str) -> Iterator[Finding]:
    """What loads on the machine that saved it, and not on every other."""
    main = layout.pickles[0]
    storages = filter(calls.is_storage, main.loaded.persistent)
    if devices := sorted(set(map(describe.device_of, storages)) - {"cpu"}):
        message = f"was saved on {', '.join(devices[:8])}, so without that device it loads only with `map_location`"
        way = "" if layout.is_script else "; `tensorio repair` gives a copy for the CPU"
        yield Note("runtime-rule", message + way, label, main.start)
    for path in sorted({name.path for name in layout.names if name.name in ("PosixPath", "WindowsPath")}):
        system = "only on Windows" if "Windows" in path else "on any system but Windows"
        yield Note(
            "runtime-rule",
            f"holds a {path}, which loads {system}; `tensorio repair` makes text of it",
            label,
            main.start,
        )


def _pickle_findings(layout: CheckpointFile, label: str) -> Iterator[Finding]:
    main = layout.pickles[0]
    if names := describe.imports(layout):
        message = f"names {', '.join(names)}. So torch.load refuses it unless told to trust it, and then runs those"
        yield Note(
            "pickle-imports",
            f"{message}; {_WAY_OUT}, and `tensorio repair` tries to make the rest plain",
            label,
            main.start,
            amount=len(names),
        )
    elif not layout.is_script and (unknown := untrusted_opcodes(main.program)):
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
        layout.restore_crcs()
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
        if member.entry["external_attributes"] & pkzip.IS_FOLDER and member.packed.size:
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
