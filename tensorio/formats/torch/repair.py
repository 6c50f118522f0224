"""Repairing what `torch.load` refuses: the layout of the archive, and the objects in the pickle."""

from __future__ import annotations

from tensorio.adapter import padding
from tensorio.adapter.format import Repaired, build
from tensorio.adapter.parsed import Changes
from tensorio.codecs import zipped
from tensorio.errors import Error
from tensorio.formats import hub_index
from tensorio.formats.archive import repair as archive_repair
from tensorio.formats.archive.write import Item
from tensorio.formats.torch import describe, pickles, rules, tree, write
from tensorio.formats.torch.copying import Copier
from tensorio.formats.torch.layouts import CheckpointFile, Streamed, Zipped
from tensorio.formats.torch.read import Checkpoint
from tensorio.schemas import fields, torch
from tensorio.schemas import zip as pkzip
from tensorio.tensor import end_of


def repaired(name: str, parsed: Checkpoint) -> Repaired:
    hub_index.require_same_form(name, parsed, bool(parsed.index))
    files, actions = {}, []
    for file, layout in parsed.layouts.items():
        if layout.is_cut:
            raise Error(f"{file!r} is cut off, so it cannot be repaired")
        files[file], done = (
            _repaired_archive(layout) if isinstance(layout, Zipped) else _repaired_stream(layout, parsed)
        )
        if not layout.is_script and (plain := _made_plain(layout)):
            files[file], done = plain[0], done + plain[1]
        actions += [f"{file}: {action}" if parsed.index else action for action in done]
    if parsed.index is None:
        return Repaired({name: files[parsed.files[0]]}, actions)
    changes, size = Changes(parsed.tensors, base=parsed), write.total_size(parsed.tensors)
    actions += hub_index.absent_dropped(parsed.index, size)
    homes = {tensor.name: tensor.site.file for tensor in parsed.tensors} if parsed.index.absent else None
    index, named = hub_index.updated(name, files, changes, parsed, write.SHARD_SUFFIX, homes, size)
    return Repaired({name: index, **named}, actions)


def _repaired_stream(layout: CheckpointFile, parsed: Checkpoint) -> tuple[fields.Rope, list[str]]:
    assert isinstance(layout, Streamed)
    body, surplus = layout.container["storages"], len(layout.surplus)
    data = build(torch.Stream, {**layout.container, "storages": body[: len(body) - surplus]})
    before = sorted((tensor for tensor in parsed.tensors if tensor.site.file == layout.file), key=end_of)
    return data, [padding.dropped(layout.surplus, "after the last storage", before)] if surplus else []


def _repaired_archive(layout: Zipped) -> tuple[fields.Rope, list[str]]:
    layout.restore_crcs()  # or else new ones could vouch for damaged bytes
    archive, actions = layout.archive, []
    folder = layout.folder if layout.folder.count("/") == 1 else write.FOLDER
    if folder != layout.folder:
        actions.append(f"moved the members into the folder {folder!r}")
    actions += [f"dropped the member {m.name!r}" for m in archive.members if not m.name.startswith(layout.folder)]
    items = {}
    for name, member in layout.members.items():
        items[name] = Item(folder + name, member.packed, member)
        if member.packed.method in (pkzip.BZIP2, pkzip.LZMA):
            items[name] = items[name]._replace(packed=zipped.pack([(archive.contents(member), False)])[0])
            actions.append(f"decompressed {member.name!r}")
    # Only TorchScript's operators differ between versions.
    if not (layout.is_script or items.keys() & {"version", ".data/version"}):
        items["version"] = Item(f"{folder}version", zipped.pack([(write.VERSION, False)])[0])
        actions.append("added the member `version`")
    if actions or archive_repair.dropped(archive):
        items.pop(".format_version", None)  # its promise about offsets no longer holds
    data, dropped = archive_repair.repaired(list(items.values()), archive)
    return data, actions + dropped


def _made_plain(layout: CheckpointFile) -> tuple[fields.Rope, list[str]] | None:
    """A copy that `torch.load` takes with its defaults on any machine, unless the file is one already."""
    main, copier = layout.pickles[0], Copier(layout, simplify=True)
    root = copier.copy(main.loaded.root)
    if refused := [*copier.untrusted, *rules.untrusted_opcodes(pickles.emit(root).program)]:
        branches = tree.branches(main.loaded.root, main.program)
        way = f"with `select={branches[0]!r}`" if branches else "into a .safetensors file"
        raise Error(
            f"{layout.reader.source.label(layout.file)}: cannot be repaired, since it needs {', '.join(refused[:8])}, "
            f"which torch.load refuses by default. `tensorio convert` takes the weights out {way}"
        )
    changes = list(copier.changes)
    if rules.untrusted_opcodes(main.program):
        changes.append("wrote the pickle in protocol 2")
    elif not changes and describe.imports(layout):
        changes.append("wrote the pickle without the names that torch.load refuses")
    return (copier.archive(root), changes) if changes else None
