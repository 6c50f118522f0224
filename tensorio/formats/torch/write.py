"""Writing checkpoints: new ones as torch.save would, and edited ones in the layout that they have."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tensorio import codecs
from tensorio.adapter import registry, shards
from tensorio.adapter.casting import with_dtype
from tensorio.adapter.format import Files, build
from tensorio.adapter.parsed import Changes
from tensorio.codecs import zipped
from tensorio.errors import Error
from tensorio.formats import hub_index
from tensorio.formats.archive.write import Item, Style, laid_out, rewritten
from tensorio.formats.torch import calls, describe
from tensorio.formats.torch.building import Builder, plain_value
from tensorio.formats.torch.editing import edited
from tensorio.formats.torch.emitter import Emitted, emit
from tensorio.formats.torch.layouts import MAIN, Layout, Streamed, Zipped, storages_of
from tensorio.formats.torch.objects import dictionary
from tensorio.formats.torch.options import WriteOptions
from tensorio.formats.torch.read import Checkpoint
from tensorio.schemas import fields, torch
from tensorio.schemas import zip as pkzip
from tensorio.tensor import Tensor

FOLDER, VERSION = "archive/", b"3\n"
SHARD_SUFFIX = ".bin"
_Changed = Mapping[str, Mapping[int, Tensor | None]]
"""By the stem of a pickle and `Site.number`: a new tensor, or None for one that was removed."""


def stored(tensor: Tensor, old: Tensor | None, dtype: codecs.DType | None) -> Tensor:
    """Floats for a quantized tensor are quantized with its scales, as the module that loads it needs integers."""
    if old is None or old.site is None:
        return tensor
    if old.site.linear is None:
        return tensor if dtype is None else _with_values(old, codecs.cast(tensor.array(), dtype, old.name))
    if tensor.shape != old.shape:
        raise Error(
            f"tensor {old.name!r} is quantized, and its scales are for the shape {old.shape}; got {tensor.shape}"
        )
    array = tensor.array()
    if codecs.kind_of(tensor.codec.dtype_name) == "float":
        array = old.site.linear().codes(array, old.dtype, old.name)
    return _with_values(old, codecs.cast(array, old.dtype, old.name))


def _with_values(old: Tensor, array: codecs.Array) -> Tensor:
    codec = codecs.plain(array.dtype)
    return old.replaced(codec, codec.encode(array))


def write(name: str, changes: Changes, base: Checkpoint | None, options: WriteOptions) -> Files:
    tensors = with_dtype(changes.tensors, options)
    if base is None:
        return _created(name, tensors, changes.metadata, options.shard_size)
    if options.dtype is not None:  # another integer type would leave a quantized tensor without its scales
        pairs = zip(changes.tensors, tensors, strict=True)
        tensors = [old if old.site and old.site.linear else new for old, new in pairs]
    if options.shard_size is not None or (bool(base.index) != hub_index.names_index(name) and name != base.files[0]):
        _require_only_weights(base)
        return _created(name, tensors, {}, options.shard_size)
    files, homes = _edited_files(tensors, base)
    if base.index is None:
        return {name: files[base.files[0]]}
    anew = options.dtype is not None or changes.restructured
    index, named = hub_index.updated(
        name, files, changes, base, SHARD_SUFFIX, homes if anew else None, total_size(tensors)
    )
    return {name: index, **named}


def _require_only_weights(base: Checkpoint) -> None:
    """Cutting into shards, or joining them, writes flat dicts of plain tensors."""
    if any(tensor.site.linear for tensor in base.tensors):
        raise Error("the scales of quantized tensors would be lost in other shards; pass `dequantize=True`")
    if not base.index and (others := list(describe.metadata(base))):
        raise Error(f"shards hold only tensors, so {others[0]!r} would be lost; choose the weights with `select=`")


def _created(name: str, tensors: list[Tensor], metadata: Mapping[str, Any], shard_size: int | None) -> Files:
    if not hub_index.names_index(name):
        if shard_size is not None:
            raise Error(f"to write shards, name the output {registry.stem(name) + '.bin.index.json'!r}")
        return {name: _flat(tensors, metadata)}
    size = hub_index.DEFAULT_SHARD_SIZE if shard_size is None else shards.checked_size(shard_size)
    groups = shards.cut(tensors, lambda tensor: total_size([tensor]), size)
    named = dict(zip(hub_index.shard_names(name, len(groups), SHARD_SUFFIX), groups, strict=True))
    return {
        name: hub_index.built(named, metadata, total_size(tensors)),
        **{shard: _flat(g, {}) for shard, g in named.items()},
    }


def total_size(tensors: list[Tensor]) -> int:
    return sum(codecs.plain(t.codec.dtype_name).size(t.size) for t in tensors if codecs.kind_of(t.codec.dtype_name))


def _flat(tensors: list[Tensor], metadata: Mapping[str, Any]) -> fields.Rope:
    """One dict of the tensors, and of the metadata beside them."""
    builder = Builder()
    entries = [(tensor.name, builder.tensor(tensor)) for tensor in tensors]
    if twice := next((tensor.name for tensor in tensors if tensor.name in metadata), None):
        raise Error(f"{twice!r} names both a tensor and a value of the metadata, which share one dict in a checkpoint")
    entries += plain_value(metadata).entries()
    return new_archive(emit(dictionary(entries)), builder.storages)


def new_archive(
    emitted: Emitted, storages: Mapping[str, fields.Payload], style: Style | None = None, deflate: bool = False
) -> fields.Rope:
    files = {f"{MAIN}.pkl": emitted.program.encoded(), "byteorder": b"little"}
    members = {**files, **{f"{MAIN}/{key}": data for key, data in storages.items()}, "version": VERSION}
    packed = zipped.pack([(data, deflate) for data in members.values()])  # type: ignore[misc]
    return laid_out([Item(FOLDER + name, data) for name, data in zip(members, packed, strict=True)], style=style)


def new_stream(
    head: Mapping[str, Any], emitted: Emitted, storages: Mapping[str, fields.Payload], protocol: int
) -> fields.Rope:
    """`head` has the pickles before the object."""
    identities = storages_of(emitted.persistent)
    pickles = {"object": emitted.program, "storage_keys": emit(list(identities), protocol).program}
    return stream({**head, **pickles}, identities, storages)


def stream(
    head: Mapping[str, Any], identities: Mapping[str, calls.StorageId], storages: Mapping[str, fields.Payload]
) -> fields.Rope:
    widths = {key: calls.element_size(identity.dtype) for key, identity in identities.items()}
    records = [{"count": len(storages[key]) // width, "data": storages[key]} for key, width in widths.items()]
    body = build(torch.Storages, {"records": records}, element_sizes=list(widths.values()))
    return build(torch.Stream, {**head, "storages": body})


def _edited_files(tensors: list[Tensor], base: Checkpoint) -> tuple[dict[str, fields.Rope], dict[str, str]]:
    """Each file with its edits, and the file of each tensor. New tensors go into the last one."""
    changed: dict[str, dict[str, dict[int, Tensor | None]]] = defaultdict(lambda: defaultdict(dict))
    by_site = {tensor.site[:3]: tensor for tensor in tensors if tensor.site}
    for old in base.tensors:
        if (new := by_site.get(old.site[:3])) is not old:
            changed[old.site.file][old.site.stem][old.site.number] = new
    added = [tensor for tensor in tensors if tensor.site is None]
    if not base.layouts:
        if added:
            raise Error("this index has no shard to add a tensor to; give a `shard_size=`")
        return {}, {}
    last = list(base.layouts)[-1]
    files = {
        name: _edited_file(
            layout, layout.container if base.index else base.container, changed[name], added if name == last else []
        )
        for name, layout in base.layouts.items()
    }
    return files, {tensor.name: tensor.site.file if tensor.site else last for tensor in tensors}


def _edited_file(layout: Layout, container: Any, changed: _Changed, added: Sequence[Tensor]) -> fields.Rope:
    if not (changed or added):
        return build(layout.schema, container)
    if isinstance(layout, Zipped):
        return _edited_archive(layout, changed, added)
    assert isinstance(layout, Streamed)
    (pickled,) = layout.pickles
    builder, data = Builder(layout.storages, is_stream=True), layout.reader.source.read(layout.file)
    patches, emitted = edited(pickled, changed.get(MAIN, {}), added, builder)
    storages = dict(builder.storages)
    for key, identity in layout.storages.items():
        start, size, _ = layout.place(pickled, identity)
        storages[key] = fields.patched(data[start : start + size], patches.get(key, ()))
    if emitted:
        return new_stream(container, emitted, storages, pickled.loaded.protocol)
    return fields.Rope([stream(container, layout.storages, storages), layout.surplus])


def _edited_archive(layout: Zipped, changed: _Changed, added: Sequence[Tensor]) -> fields.Rope:
    files: dict[str, fields.Payload] = {}
    dropped: set[str] = set()
    for pickled in layout.pickles:
        folder, new = f"{pickled.stem}/", added if pickled.stem == MAIN else ()
        if not (new or pickled.stem in changed):
            continue
        if pickled.stem != MAIN and "bytecode.pkl" in layout.members:
            raise Error(
                "the constants of a model for PyTorch Mobile cannot be changed, since its bytecode repeats them"
            )
        taken = {name.removeprefix(folder) for name in layout.members}
        builder = Builder(taken, is_script=layout.is_script, is_big_endian=layout.is_big_endian)
        patches, emitted = edited(pickled, changed.get(pickled.stem, {}), new, builder)
        for key, over in patches.items():
            member = layout.members[folder + key]
            # Bytes that stay are checked, or the new CRC would vouch for damaged ones.
            is_whole = len(over[0][1]) == member.packed.size
            files[folder + key] = over[0][1] if is_whole else fields.patched(layout.archive.contents(member), over)
        if emitted:
            assert pickled.member
            layout.archive.contents(pickled.member)  # likewise
            files[f"{pickled.stem}.pkl"] = emitted.program.encoded()
            used = storages_of(emitted.persistent)
            files |= {folder + key: data for key, data in builder.storages.items() if key in used}
            dropped |= {folder + key for key in storages_of(pickled.loaded.persistent) if key not in used}
            dropped.add(".format_version")  # it promises an order and a padding that no longer hold
    return _with_members(layout, files, dropped)


def _with_members(layout: Zipped, files: Mapping[str, fields.Payload], dropped: set[str]) -> fields.Rope:
    old = {name: layout.members[name] for name in files if name in layout.members}
    deflates = [name in old and old[name].packed.method != pkzip.STORED for name in files]
    packed = dict(zip(files, zipped.pack(list(zip(files.values(), deflates, strict=True))), strict=True))
    renewed = {member: packed[name] for name, member in old.items()}
    gone = {layout.members.get(name) for name in dropped}
    items = [Item(m.name, renewed.get(m, m.packed), m) for m in layout.archive.members if m not in gone]
    items += [Item(layout.folder + name, data) for name, data in packed.items() if name not in old]
    return rewritten(items, layout.archive)
