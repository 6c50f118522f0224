"""Writing checkpoints: new ones as torch.save would, and edited ones in the layout that they have.

An edit goes over the old bytes where no other name sees those, and otherwise on a new storage.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter import refusals, registry
from tensorio.adapter.casting import with_dtype
from tensorio.adapter.format import Files, build
from tensorio.adapter.options import ShardOptions
from tensorio.adapter.parsed import Changes
from tensorio.codecs import zipped
from tensorio.errors import CastError, Error
from tensorio.formats import hub_index
from tensorio.formats.archive.write import Item, Style, laid_out, rewritten
from tensorio.formats.torch import calls, describe, pickles, read, tree
from tensorio.formats.torch.building import CallWriter, can_be_sparse, plain_value
from tensorio.formats.torch.calls import SparseCall, Window
from tensorio.formats.torch.layouts import MAIN, CheckpointFile, Pickled, Streamed, Zipped, storages_of
from tensorio.formats.torch.pickles import Emitted, Record, dictionary, emit, is_dict
from tensorio.formats.torch.read import Checkpoint
from tensorio.formats.torch.tree import Leaf, TreeEditor
from tensorio.model import counted
from tensorio.schemas import fields, torch
from tensorio.schemas import zip as pkzip
from tensorio.tensor import Tensor

FOLDER, VERSION = "archive/", b"3\n"
SHARD_SUFFIX = ".bin"
_CONTAINERS = (
    *pickles.NAMESPACES,
    "builtins.set",
    ".restore_type_tag",
    ".build_tensorlist",
    torch.PARAMETER_WITH_STATE,
)
"""The ends of the names of calls that only hold what they are given."""
_STEP = re.compile(r"(?:.*\.)?state\.[^.]+\.step")
"""An optimizer's count of its steps. It goes on in the dtype that it is loaded with, and bfloat16 stops at 256."""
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


def write(name: str, changes: Changes, base: Checkpoint | None, options: ShardOptions) -> Files:
    tensors = with_dtype(changes.tensors, options)
    if base is None:
        return _created(name, tensors, changes.metadata, options.shard_size)
    if options.dtype is not None:
        tensors = [new if is_castable(old) else old for old, new in zip(changes.tensors, tensors, strict=True)]
        _require_float32_biases(tensors, set(changes.tensors))
    if options.shard_size is not None or (bool(base.index) != hub_index.names_index(name) and name != base.files[0]):
        _require_only_weights(base, tensors)
        return _created(name, tensors, {}, options.shard_size)
    files, homes = _edited_files(tensors, base)
    if base.index is None:
        return {name: files[base.files[0]]}
    anew = options.dtype is not None or changes.restructured
    index, named = hub_index.updated(
        name, files, changes, base, SHARD_SUFFIX, homes if anew else None, total_size(tensors)
    )
    return {name: index, **named}


def is_castable(tensor: Tensor) -> bool:
    """Another integer type would leave a quantized tensor without its scales."""
    return not _is_quantized(tensor) and not _STEP.fullmatch(tensor.name)


def _is_quantized(tensor: Tensor) -> bool:
    """A dequantized tensor keeps its site."""
    return bool(tensor.site and tensor.site.linear) and codecs.kind_of(tensor.codec.dtype_name) == "int"


def _require_float32_biases(tensors: list[Tensor], uncast: set[Tensor]) -> None:
    """A quantized layer packs its bias with its weight: as `weight` and `bias`, or as a pair."""
    layers = {tensor.name.rpartition(".")[0] for tensor in tensors if _is_quantized(tensor)}
    biases = {f"{layer}.{key}".lstrip(".") for layer in layers for key in ("bias", "1")}
    if names := [t.name for t in tensors if t.name in biases and t not in uncast and t.dtype != np.float32]:
        raise _not_rewritable(names, "is the bias of a quantized layer")


def _require_only_weights(base: Checkpoint, tensors: list[Tensor]) -> None:
    """Cutting into shards, or joining them, writes flat dicts of plain tensors."""
    if any(map(_is_quantized, tensors)):
        raise Error("the scales of quantized tensors would be lost in other shards; pass `dequantize=True`")
    if base.index:
        base.require_flat_shards()
    elif others := list(describe.metadata(base)):
        raise Error(f"shards hold only tensors, so {others[0]!r} would be lost; choose the weights with `select=`")


def _created(name: str, tensors: list[Tensor], metadata: Mapping[str, Any], shard_size: int | None) -> Files:
    if not hub_index.names_index(name):
        if shard_size is not None:
            raise Error(f"to write shards, name the output {registry.stem(name) + '.bin.index.json'!r}")
        return {name: _flat(tensors, metadata)}
    named = hub_index.named(name, hub_index.cut(tensors, lambda t: total_size([t]), shard_size), SHARD_SUFFIX)
    return {
        name: hub_index.built(named, metadata, total_size(tensors)),
        **{shard: _flat(g, {}) for shard, g in named.items()},
    }


def total_size(tensors: list[Tensor]) -> int:
    return sum(codecs.plain(t.codec.dtype_name).size(t.size) for t in tensors if codecs.kind_of(t.codec.dtype_name))


def _flat(tensors: list[Tensor], metadata: Mapping[str, Any]) -> fields.Rope:
    """One dict of the tensors, and of the metadata beside them."""
    builder = CallWriter()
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
    parts = {"object": emitted.program, "storage_keys": emit(list(identities), protocol).program}
    return stream({**head, **parts}, identities, storages)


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


def _edited_file(layout: CheckpointFile, container: Any, changed: _Changed, added: Sequence[Tensor]) -> fields.Rope:
    if not (changed or added):
        return (
            fields.Rope([layout.reader.source.read(layout.file)]) if layout.is_cut else build(layout.schema, container)
        )
    if layout.is_cut:
        raise Error("a checkpoint that is cut off cannot be changed; `tensorio.convert` copies what is whole")
    if isinstance(layout, Zipped):
        return _edited_archive(layout, changed, added)
    assert isinstance(layout, Streamed)
    (pickled,) = layout.pickles
    builder, data = CallWriter(layout.storages, is_stream=True), layout.reader.source.read(layout.file)
    patches, emitted = edited(pickled, changed.get(MAIN, {}), added, builder)
    storages = dict(builder.storages)
    for key, identity in layout.storages.items():
        start, size, *_ = layout.place(pickled, identity)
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
        builder = CallWriter(taken, is_script=layout.is_script, is_big_endian=layout.is_big_endian)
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


class Patched(NamedTuple):
    patches: Mapping[str, list[tuple[int, fields.Payload]]]
    """Bytes to lay over old storages, by key."""
    emitted: Emitted | None
    """The new pickle, if it has changed."""


def edited(
    pickled: Pickled, changed: Mapping[int, Tensor | None], added: Sequence[Tensor], builder: CallWriter
) -> Patched:
    """`changed` has, by `Site.number`, the new tensors, and None for those that were removed."""
    loaded = pickles.run(pickled.program)  # afresh, since it is about to be changed
    found, shared, _ = walk = tree.walk(loaded.root, pickled.program)
    described = [calls.described(entry.record) for entry in found]
    following = read.followers(found, described)
    changed = {**changed, **{number: changed[owner] for number, owner in following.items() if owner in changed}}
    # Names that were tied stay so if they are given the same values.
    tied: dict[object, list[int]] = defaultdict(list)
    for number, what in enumerate(described):
        tied[what[:-1] if type(what) is Window else id(found[number].record)].append(number)
    crowded = _crowded(described)
    patches: dict[str, list[tuple[int, fields.Payload]]] = defaultdict(list)
    replaced: dict[int, Tensor | None] = {}
    for numbers in tied.values():
        new = _merged({number: changed[number] for number in numbers if number in changed})
        what, values = described[numbers[0]], set(new.values())
        if len(new) == len(numbers) and len(values) == 1 and type(what) is Window:
            extent = read.extent_of(what)
            if (what.storage.key, extent) not in crowded and (fitted := _fitted(what, *values)):
                patches[what.storage.key].append((extent[0], builder.payload(fitted)))
                continue
        replaced |= new
    if not (replaced or added):
        return Patched(patches, None)
    editor = TreeEditor(loaded.root, shared)
    require_understood(editor, walk, replaced, pickled.prefix)
    _replace(editor, found, replaced, builder)
    _add(editor, found, added, builder)
    editor.remove([found[number].trail for number, new in replaced.items() if new is None])
    kept = [entry.name for number, entry in enumerate(found) if replaced.get(number, entry) is not None]
    _require_names(editor, pickled, [*kept, *(tensor.name for tensor in added)])
    return Patched(patches, emit(editor.root, loaded.protocol, pickled.program))


def require_understood(
    editor: TreeEditor, walk: tree.TreeWalk, replaced: Mapping[int, Tensor | None], prefix: str
) -> None:
    """Refuse to replace or remove a tensor if what holds it may not work with the result."""
    numbers_of: dict[Record, list[int]] = defaultdict(list)
    for number, entry in enumerate(walk.found):
        numbers_of[entry.record].append(number)
    causes: dict[str, str] = {}
    for record in dict.fromkeys(walk.found[number].record for number in replaced):
        entries, (new, *others) = [walk.found[n] for n in numbers_of[record]], map(replaced.get, numbers_of[record])
        what = calls.described(record)
        cause = "is a key of a dict, as in a pickled optimizer" if id(record) in walk.keys else None
        if new and type(what) is SparseCall and not can_be_sparse(what):
            cause = "is sparse, and neither plain COO nor one CSR or CSC matrix"
        # New values alone, under all its names, change nothing that a holder could depend on.
        if not (new and _has_form(new, what) and all(other is new for other in others)):
            holders = (_unknown_holder(editor, entry.trail) for entry in entries)
            cause = cause or next((f"is part of a {holder}" for holder in holders if holder), None)
        if cause:
            causes |= {prefix + entry.name: cause for entry in entries if read.FLAT_WEIGHTS not in entry.name}
    if causes:
        raise _not_rewritable(list(causes), next(iter(causes.values())))


def _not_rewritable(names: list[str], cause: str) -> CastError:
    return CastError(
        f"tensor {names[0]!r} {cause}, which changing it could break. In a cast, leave "
        f"{counted(len(names), 'such tensor')} as stored with `keep={refusals.patterns_for(names)!r}`"
    )


def _has_form(new: Tensor, what: calls.Described) -> bool:
    dtype = str(what.values.dtype if isinstance(what, SparseCall) else what.dtype)
    return (new.shape, new.codec.dtype_name) == (what.shape, torch.STORED_AS.get(dtype, dtype))


def _unknown_holder(editor: TreeEditor, trail: tree.Trail) -> str | None:
    """The class of the first object on a trail that is more than a container, a module or a parameter."""
    for holder, (part, _) in zip(editor.way(trail), trail, strict=False):
        if part in ("arguments", "states") and not (holder.path.endswith(_CONTAINERS) or pickles.is_module(holder)):
            return describe.class_of(holder)
    return None


def _windows(what: calls.Described) -> Iterator[Window]:
    """Those that are a tensor's parts without being listed themselves."""
    if type(what) is SparseCall:
        yield from (*what.indices, what.values)
    elif type(what) is Window and what.quantizer:
        yield from (calls.window(part) for part in what.quantizer[:2] if type(part) is Record)


def _crowded(described: list[calls.Described]) -> set[tuple[str, tuple[int, int]]]:
    """The extents of storages that more than one tensor sees, tied names counting as one."""
    parts = [window for what in described for window in _windows(what)]
    listed = list({what[:-1]: what for what in described if type(what) is Window}.values())
    uses: dict[tuple[str, tuple[int, int]], int] = defaultdict(int)
    for window in *listed, *parts:
        uses[window.storage.key, read.extent_of(window)] += 1
    return read.overlapping([*listed, *parts]) | {extent for extent, count in uses.items() if count > 1}


def _merged(new: dict[int, Tensor | None]) -> dict[int, Tensor | None]:
    """The same, with the first tensor in the place of each that equals it."""
    first = next(iter(new.values()), None)
    return {
        number: first if first and tensor and _are_equal(first, tensor) else tensor for number, tensor in new.items()
    }


def _are_equal(a: Tensor, b: Tensor) -> bool:
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    first, second = a.parts(), b.parts()
    if [size for size, _ in first] != [size for size, _ in second]:
        first, second = [(0, a.array)], [(0, b.array)]
    return all(x().tobytes() == y().tobytes() for (_, x), (_, y) in zip(first, second, strict=True))


def _fitted(window: Window, new: Tensor | None) -> Tensor | None:
    """The new values with their axes in the order of the window's bytes, if they can just take the place of those."""
    if new is None or window.conjugate or window.negative or bool(window.quantizer) != bool(new.site.linear):
        return None
    stored_as = window.dtype.removeprefix("q") if window.quantizer else window.dtype
    if (new.shape, new.codec.dtype_name) != (window.shape, stored_as):
        return None
    if type(read.form_of(window.dtype, window.shape, window.strides, False).codec) is codecs.Plain:
        return new
    axes = sorted(range(len(window.shape)), key=lambda axis: -window.strides[axis])
    shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (window.shape, window.strides))
    if type(read.form_of(window.dtype, shape, strides, False).codec) is not codecs.Plain:
        return None
    return Tensor.lazy(new.name, shape, new.dtype, lambda: np.transpose(new.array(), axes))


def _replace(editor: TreeEditor, found: list[Leaf], replaced: Mapping[int, Tensor | None], builder: CallWriter) -> None:
    made: dict[tuple[Record, Tensor], Record] = {}
    # A tensor that is an attribute of another goes first, as the outer one then carries it along.
    for number in sorted(replaced, key=lambda number: -len(found[number].trail)):
        if (new := replaced[number]) is not None:
            old = editor.get(trail := found[number].trail)
            if (old, new) not in made:
                made[old, new] = builder.like(old, new)
            editor.put(trail, made[old, new])


def _add(editor: TreeEditor, found: list[Leaf], added: Sequence[Tensor], builder: CallWriter) -> None:
    """A new name goes into the dict whose tensors have the longest start in common with it."""
    homes: dict[str, tree.Trail] = {"": tree.ROOT} if is_dict(editor.root) else {}
    for name, _, trail in found if added else ():
        part, index = trail[-1]
        if part == "pairs" and type(key := editor.get(trail[:-1]).pairs[index - 1]) is str and name.endswith(key):
            homes.setdefault(name[: len(name) - len(key)], trail[:-1])
    for tensor in added:
        starts = [tensor.name[: stop + 1] for stop, letter in enumerate(tensor.name) if letter == "."]
        prefix = next((start for start in [*reversed(starts), ""] if start in homes), None)
        if prefix is None:
            raise Error(f"tensor {tensor.name!r} cannot be added: this checkpoint has no dict to put it in")
        home = editor.own(homes[prefix])
        home.pairs = home.pairs or []
        home.pairs += tensor.name.removeprefix(prefix), builder.tensor(tensor)  # type: ignore[operator]


def _require_names(editor: TreeEditor, pickled: Pickled, names: list[str]) -> None:
    """Copying a shared object that lies on a cycle leaves the old one within reach, under names of its own."""
    grown = torch.NAME_RATIO * sum(map(len, names))
    now = [entry.name for entry in tree.walk(editor.root, pickled.program, grown).found]
    if sorted(now) != sorted(names):
        odd = min(set(now) ^ set(names), key=len, default="")
        raise Error(
            f"these changes cannot be saved, since the objects around tensor {odd!r} refer to each other. "
            "Convert the checkpoint to a flat one first, with `select=` or through .safetensors"
        )
