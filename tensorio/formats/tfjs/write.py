"""A model as a JSON file and its shards, or in the form of local storage that it was read from."""

from __future__ import annotations

from tensorio import codecs
from tensorio.adapter import casting
from tensorio.adapter.format import Files, build
from tensorio.adapter.parsed import Changes
from tensorio.errors import Error
from tensorio.formats.tfjs import encoding, local_storage, shards
from tensorio.formats.tfjs.groups import ShardSet
from tensorio.formats.tfjs.options import WriteOptions
from tensorio.formats.tfjs.read import MODEL_KEYS, Fields, Tfjs
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor


def write(name: str, changes: Changes, base: Tfjs | None, options: WriteOptions) -> Files:
    spared = casting.kept(changes.tensors, options)
    if base is None:
        tensors = encoding.stored(casting.with_dtype(changes.tensors, options), options.quantize, spared=spared)
        manifest, files = shards.sharded(name, [ShardSet({"paths": []})], tensors, options.shard_size)
        bare = not changes.metadata and _names_manifest(name)
        return {name: _built(manifest if bare else {**changes.metadata, tfjs.MANIFEST: manifest}), **files}
    default = _quantization_for(options.dtype) or ("none" if options.dequantize else None)
    tensors = encoding.stored(changes.tensors, options.quantize, default, spared)
    groups = base.groups
    if tensors != base.tensors or options.shard_size is not None:  # further copies of the weights would be stale
        groups = [group.without_surplus() if group.copies > 1 else group for group in groups]
    foreign = () if changes.keeps_names(name) else base.files
    return rewritten(name, base, keys_of(changes, base), groups, tensors, options.shard_size, set(foreign))


def keys_of(changes: Changes, base: Tfjs) -> Fields:
    """The top-level keys with the changes to `metadata`."""
    if not changes.metadata_changed:
        return base.keys
    kept = {key: value for key, value in base.keys.items() if key in MODEL_KEYS or key in changes.metadata}
    return {**kept, **changes.metadata}


def rewritten(
    name: str,
    base: Tfjs,
    keys: Fields,
    groups: list[ShardSet],
    tensors: list[Tensor],
    shard_size: int | None,
    foreign: set[str],
) -> Files:
    """A model that was read, with the text of its JSON kept where that still holds."""
    keeps_form = name == base.files[0] or (base.prefix and name != "model.json" and not _names_manifest(name))
    if base.items and keeps_form and shard_size is None:
        return _as_local_storage(name, base, local_storage.written(keys, tensors, surplus_of(groups), base.items))
    if shard_size is not None or base.items or (tensors and not groups):
        groups = [_merged(groups)]
    manifest, files = shards.sharded(name, groups, tensors, shard_size, foreign)
    old = tfjs.Document(None) if base.items else base.container["document"]
    if not keys and (isinstance(old.value, list) or (base.items and _names_manifest(name))):
        root: object = manifest
    else:
        root = keys | {tfjs.MANIFEST: manifest} if manifest else keys
    return {name: _built(tfjs.Document(root, old.text)), **files}


def surplus_of(groups: list[ShardSet]) -> fields.Rope:
    return fields.Rope(group.surplus for group in groups)


def _merged(groups: list[ShardSet]) -> ShardSet:
    """One group, not yet cut, with the keys of all. A lone group's shards may keep their names."""
    others = {key: value for group in groups for key, value in group.stated.items() if key != "paths"}
    listed = groups[0].stated.get("paths", []) if len(groups) == 1 else []
    return ShardSet({"paths": listed, **others}, surplus=surplus_of(groups))


def _as_local_storage(name: str, base: Tfjs, items: dict[str, bytes]) -> Files:
    if not base.prefix:
        return {name: items[name], **items}
    texts = {base.prefix + item: text.decode(errors="surrogatepass") for item, text in items.items()}
    return {name: _built(base.container["document"].updated(texts))}


def _built(document: object) -> fields.Rope:
    return build(tfjs.File, {"document": document})


def _names_manifest(name: str) -> bool:
    return name.lower().endswith("manifest.json")


def _quantization_for(dtype: object) -> str | None:
    name = dtype if dtype is None or (isinstance(dtype, str) and dtype in codecs.BITS) else codecs.dtype_of(dtype).name
    if name not in (None, "float32", "float16"):
        raise Error(f"a TensorFlow.js model stores floats as float32 or float16, not {name}; for codes, use quantize")
    return "none" if name == "float32" else name
