"""Tensors as safetensors files: over the old bytes where they fit, and otherwise as the reference writer has them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensorio.adapter import placing, registry, shards
from tensorio.adapter.casting import with_dtype
from tensorio.adapter.format import Files, build
from tensorio.adapter.options import ShardOptions
from tensorio.adapter.parsed import Changes
from tensorio.errors import Error
from tensorio.formats import hub_index
from tensorio.formats.safetensors.read import BITS, CODECS, Safetensors, metadata_of
from tensorio.schemas import safetensors
from tensorio.tensor import Tensor

_CODES = {name: (rank, code) for rank, (code, name) in enumerate(safetensors.DTYPES.items())}
_SUFFIX = ".safetensors"


def write(name: str, changes: Changes, base: Safetensors | None, options: ShardOptions) -> Files:
    tensors = with_dtype(changes.tensors, options)
    if base is None:
        return _created(name, tensors, changes.metadata, options.shard_size)
    anew = options.dtype is not None or changes.restructured
    other_form = bool(base.index) != hub_index.names_index(name) and name != base.files[0]
    if options.shard_size is not None or other_form or (anew and not base.shards):
        return _resharded(name, tensors, changes.metadata, base, options.shard_size)
    files = _laid_out_anew(tensors, changes.metadata, base) if anew else _overlaid(changes, base)
    if base.index:
        return indexed(name, files, changes, base, anew)
    (file,) = files.values()
    if not anew and changes.metadata_changed:
        file["header"] = file["header"].updated({safetensors.METADATA: _checked(changes.metadata)})
    return {name: build(safetensors.File, file)}


def _overlaid(changes: Changes, base: Safetensors) -> dict[str, Any]:
    starts = {name: file["data_start"] for name, file in base.shards.items()}
    data = placing.overlaid({name: file["data"] for name, file in base.shards.items()}, changes, base, starts)
    return {name: {**file, "data": data[name]} for name, file in base.shards.items()}


def _laid_out_anew(tensors: list[Tensor], metadata: Mapping[str, Any], base: Safetensors) -> dict[str, Any]:
    """Each file with a new header and data, and all else as it was. Added tensors go into the last one."""
    groups = shards.regrouped(list(base.shards), base.tensors, tensors)
    files = {}
    for shard, old in base.shards.items():
        own = metadata_of(old) if base.index else metadata
        files[shard] = {
            **old,
            **laid_out(in_reference_order(groups[shard]), own, safetensors.entries_of(old["header"])),
        }
    return files


def indexed(name: str, files: dict[str, Any], changes: Changes, base: Safetensors, anew: bool) -> Files:
    """The shards, and the index brought up to date with them."""
    homes = None
    if anew:
        keys = {shard: safetensors.entries_of(file["header"]) for shard, file in files.items()}
        homes = {key: shard for shard in files for key in keys[shard]}
        # Of two copies of a tensor, the one that the index names still counts.
        stated = base.container["index"].value["weight_map"]
        homes |= {key: shard for key, shard in stated.items() if key in keys.get(shard, ())}
    index, files = hub_index.updated(name, files, changes, base, _SUFFIX, homes, _total_size(files))
    return {name: index, **_built(files)}


def _resharded(
    name: str, tensors: list[Tensor], metadata: Mapping[str, Any], base: Safetensors, shard_size: int | None
) -> Files:
    if not base.index:
        return _created(name, tensors, metadata, shard_size)
    of_shards = {key: value for file in base.shards.values() for key, value in metadata_of(file).items()}
    if hub_index.names_index(name):
        return sharded(name, cut(tensors, shard_size), metadata, of_shards)
    texts = {key: value for key, value in metadata.items() if isinstance(value, str)}
    return _created(name, tensors, of_shards | texts, shard_size)


def _created(name: str, tensors: list[Tensor], metadata: Mapping[str, Any], shard_size: int | None) -> Files:
    if hub_index.names_index(name):
        return sharded(name, cut(tensors, shard_size), metadata, _checked(metadata))
    if shard_size is not None:
        raise Error(f"to write shards, name the output {registry.stem(name) + '.safetensors.index.json'!r}")
    return {name: build(safetensors.File, laid_out(in_reference_order(tensors), metadata))}


def cut(tensors: list[Tensor], shard_size: int | None) -> list[list[Tensor]]:
    return hub_index.cut(tensors, lambda tensor: CODECS[_code(tensor)[1]].size(tensor.size), shard_size)


def sharded(
    name: str,
    groups: list[list[Tensor]],
    metadata: Mapping[str, Any],
    shard_metadata: Mapping[str, Any] | None,
    entries: Mapping[str, Any] | None = None,
) -> Files:
    named = hub_index.named(name, groups, _SUFFIX)
    files = {shard: laid_out(in_reference_order(group), shard_metadata, entries) for shard, group in named.items()}
    return {name: hub_index.built(named, metadata, _total_size(files)), **_built(files)}


def in_reference_order(tensors: list[Tensor]) -> list[Tensor]:
    """The widest dtypes first, which aligns every tensor."""
    return sorted(tensors, key=lambda tensor: (_code(tensor), tensor.name))


def laid_out(
    tensors: list[Tensor], metadata: Mapping[str, Any] | None, entries: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """A file with these tensors end to end. Any further keys of their earlier `entries` are kept."""
    header: dict[str, Any] = {safetensors.METADATA: _checked(metadata)} if metadata else {}
    codes = [_code(tensor)[1] for tensor in tensors]
    payloads = [tensor.encoded(CODECS[code]).payload for tensor, code in zip(tensors, codes, strict=True)]
    offsets, data = placing.end_to_end(payloads)
    for tensor, code, start, stop in zip(tensors, codes, offsets, [*offsets[1:], len(data)], strict=False):
        if tensor.name == safetensors.METADATA or (BITS[code] < 8 and tensor.size * BITS[code] % 8):
            raise Error(f"tensor {tensor.name!r}: safetensors reserves the name, or needs values that fill whole bytes")
        entry = {"dtype": code, "shape": list(tensor.shape), "data_offsets": [start, stop]}
        header[tensor.name] = entries.get(tensor.name, {}) | entry if entries else entry
    _require_unicode(header)
    return {"header": header, "data": data}


def _built(files: Mapping[str, Any]) -> Files:
    return {name: build(safetensors.File, file) for name, file in files.items()}


def _total_size(files: Mapping[str, Any]) -> int:
    return sum(len(file["data"]) for file in files.values())


def _code(tensor: Tensor) -> tuple[int, str]:
    """A tensor's rank in the reference writer's order, and its `dtype` in the header."""
    try:
        return _CODES[tensor.codec.dtype_name]
    except KeyError:
        raise Error(f"tensor {tensor.name!r}: safetensors cannot hold {tensor.codec.dtype_name} values") from None


def _checked(metadata: Mapping[str, Any] | None) -> dict[str, str]:
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise Error(f"safetensors metadata maps str to str, but {key!r} is {value!r:.60}")
        _require_unicode([key, value])
    return dict(metadata or {})


def _require_unicode(texts: Iterable[str]) -> None:
    """Names from other formats may stand for bytes that are not UTF-8, which the reference reader refuses."""
    try:
        "\n".join(texts).encode()
    except UnicodeEncodeError as error:
        nearby = error.object[max(0, error.start - 30) : error.end + 30]
        raise Error(f"safetensors needs UTF-8 text, which {nearby!r} is not") from None
