"""safetensors: one file, or an index and its shards."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from math import prod
from numbers import Real
from operator import attrgetter
from typing import Any

from tensorio import codecs, registry
from tensorio.casting import with_dtype
from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.model import Example, Files, Model, build
from tensorio.schemas import fields, safetensors
from tensorio.shards import grouped, patched
from tensorio.tensor import Tensor

_CODECS = {code: codecs.storage(name) for code, name in safetensors.DTYPES.items()}
_BITS = {code: codec.size(8) for code, codec in _CODECS.items()}
_CODES = {name: (rank, code) for rank, (code, name) in enumerate(safetensors.DTYPES.items())}
_SHARD_SIZE = 5_000_000_000
_ENTRY_KEYS = 3
"""dtype, shape and data_offsets. Readers ignore any others."""


@registry.register
class SafetensorsModel(Model):
    """`metadata` is the header's `__metadata__`, or the index's `metadata`."""

    format = "safetensors"
    schema = safetensors.File
    signature = rb".{4}\0{4}\s*\{"
    weights_only = True
    metadata_editable = True

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return super().recognises(source) or _is_index(source)

    def _read(self) -> list[Tensor]:
        source = self.source
        self._shards: dict[Any, Any] = {}
        if super().recognises(source) or not (_is_index(source) or _names_index(source.entry)):
            tensors = self._read_file(source.entry)
            self.container = self._shards[source.entry]
            return tensors
        self.schema, self.container = safetensors.Index, source.parse(safetensors.Index)
        homes = self.container["index"].value["weight_map"]
        normal = {shard: paths.normal(shard) for shard in set(homes.values())}
        self.files = sorted(set(normal.values()))
        tensors = [tensor for shard in self.files for tensor in self._read_shard(shard)]
        found = {(tensor.name, tensor.file) for tensor in tensors}
        for name, shard in homes.items():
            if (name, normal[shard]) not in found and normal[shard] in self._shards:
                home = next((file for other, file in found if other == name), None)
                hint = f"; it is in {home!r}" if home else ""
                cause = f"has no tensor {name!r}, though the index says so{hint}"
                raise source.error(cause, normal[shard], 0, "header", kind="shard-order" if home else "malformed")
        return tensors

    def _read_shard(self, name: str) -> list[Tensor]:
        try:
            return self._read_file(name)
        except MissingFileError:
            if self.header_only:
                return []
            raise

    def _read_file(self, name: str) -> list[Tensor]:
        schema = safetensors.Header if self.header_only else safetensors.File
        self._shards[name] = file = self.source.parse(schema, name, strict=self.strict)
        data, first = file.get("data", b""), file["data_start"]
        tensors, position, in_order = [], 0, True
        for key, entry in safetensors.entries_of(file["header"]).items():
            code, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
            if prod(shape) * _BITS[code] != 8 * (size := stop - start):
                raise self._fault(key, f"has {size:,} bytes, which is not {code} {list(shape)}")
            tensors.append(Tensor(key, shape, _CODECS[code], data[start:stop], name, first + start, None, size))
            in_order, position = in_order and start == position, stop
        if not in_order:
            tensors.sort(key=attrgetter("offset", "nbytes"))
            if misplaced := _first_gap(tensors, first):
                raise self._fault(misplaced.name, "overlaps the tensor before it, or leaves a gap after that one")
        return tensors

    def _fault(self, key: str, cause: str) -> FormatError:
        return self.source.field_error(f"tensor {key!r} {cause}", f"header{fields.key_step(key)}", -1)

    def _describe(self) -> dict[str, Any]:
        if self.schema is safetensors.Index:
            return dict(self.container["index"].value.get("metadata", {}))
        return dict(self.container["header"].value.get(safetensors.METADATA) or {})

    def _write(self, name: str, *, dtype: Any = None, shard_size: int | None = None) -> Files:
        sharded = self.schema is safetensors.Index
        anew = dtype is not None or self._restructured()
        other_form = sharded != _names_index(name) and name != self.files[0]
        if shard_size is not None or other_form or (anew and not self._shards):
            return self._resharded(name, with_dtype(list(self._tensors.values()), dtype), shard_size)
        files = self._laid_out_anew(dtype) if anew else patched(self._shards, self._edits())
        if sharded:
            return self._indexed(name, files, anew)
        (file,) = files.values()
        if not anew and self._metadata_changed():
            file["header"] = file["header"].updated({safetensors.METADATA: _checked(self.metadata)})
        return {name: self._built(file)}

    def _laid_out_anew(self, dtype: Any) -> dict[str, Any]:
        """Each file with a new header and data, and all else as it was. Added tensors go into the last one."""
        groups = grouped(list(self._shards), self._stored, with_dtype(list(self._tensors.values()), dtype))
        files = {}
        for shard, old in self._shards.items():
            metadata = _metadata_of(old) if self.schema is safetensors.Index else self.metadata
            files[shard] = {**old, **_laid_out(_sorted(groups[shard]), metadata)}
            header = files[shard]["header"]
            for key, entry in safetensors.entries_of(old["header"]).items():
                if len(entry) > _ENTRY_KEYS and key in header:
                    header[key] = entry | header[key]
        return files

    def _indexed(self, name: str, files: dict[str, Any], anew: bool) -> Files:
        """The shards, and the index brought up to date with them."""
        index, metadata = self.container["index"], self.metadata
        homes = index.value["weight_map"]
        if anew:
            found = {key: shard for shard, file in files.items() for key in safetensors.entries_of(file["header"])}
            homes = {key: found[key] for key in [*homes, *found] if key in found}
            files = {shard: file for shard, file in files.items() if safetensors.entries_of(file["header"])}
            metadata = metadata | {"total_size": _total_size(files)}
        if not self._keeps_names(name):
            names = dict(zip(files, _shard_names(name, len(files)), strict=True))
            homes = {key: names[paths.normal(shard)] for key, shard in homes.items()}
            files = {names[shard]: file for shard, file in files.items()}
        if homes != index.value["weight_map"]:
            index = index.updated({"weight_map": homes})
        if anew or self._metadata_changed():
            index = index.updated({"metadata": metadata})
        shards = {shard: build(safetensors.File, file) for shard, file in files.items()}
        return {name: self._built({"index": index}), **shards}

    def _resharded(self, name: str, tensors: list[Tensor], shard_size: int | None) -> Files:
        if self.schema is not safetensors.Index:
            return self._create(name, tensors, self.metadata, shard_size=shard_size)
        shared = {key: value for file in self._shards.values() for key, value in _metadata_of(file).items()}
        if _names_index(name):
            return _sharded(name, _cut(tensors, shard_size), self.metadata, shared)
        texts = {key: value for key, value in self.metadata.items() if isinstance(value, str)}
        return self._create(name, tensors, shared | texts, shard_size=shard_size)

    @classmethod
    def _create(cls, name: str, tensors: list[Tensor], metadata: Any, *, shard_size: int | None = None) -> Files:
        if _names_index(name):
            return _sharded(name, _cut(tensors, shard_size), metadata or {}, _checked(metadata))
        if shard_size is not None:
            raise Error(f"to write shards, name the output {registry.stem(name) + '.safetensors.index.json'!r}")
        return {name: build(safetensors.File, _laid_out(_sorted(tensors), metadata))}

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        header = safetensors.Entries.draw(draw)
        arrays = {}
        for name, entry in safetensors.entries_of(header).items():
            shape = (*entry["shape"], 4) if _BITS[entry["dtype"]] < 8 else entry["shape"]
            arrays[name] = draw.array(safetensors.DTYPES[entry["dtype"]], shape)
        tensors, metadata = [Tensor.of(*item) for item in arrays.items()], header.get(safetensors.METADATA)
        if draw.integer(0, 4) == 4:
            groups = [_sorted(group) for group in _cut(tensors, draw.integer(1, 64))]
            files = _sharded("model.safetensors.index.json", groups, {}, metadata)
            tensors = [tensor for group in groups for tensor in group]
        else:
            file = _laid_out(tensors, metadata)
            file["header"] = safetensors.HeaderText.spelled(draw, file["header"])
            files = {"model.safetensors": build(safetensors.File, file)}
        return Example({name: bytes(data) for name, data in files.items()}, {t.name: arrays[t.name] for t in tensors})


def _names_index(name: str) -> bool:
    return name.lower().endswith(".json")


def _is_index(source: Source) -> bool:
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*\{", source.data) and re.search(rb'"weight_map"\s*:', source.data))


def _metadata_of(file: Any) -> dict[str, str]:
    return file["header"].value.get(safetensors.METADATA) or {}


def _first_gap(tensors: list[Tensor], position: int) -> Tensor | None:
    for tensor in tensors:
        if tensor.offset != position:
            return tensor
        position += tensor.nbytes
    return None


def _checked(metadata: Mapping[str, Any] | None) -> dict[str, str]:
    if not isinstance(metadata, Mapping | None):
        raise Error(f"safetensors metadata maps str to str, but this is {metadata!r:.60}")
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


def _code(tensor: Tensor) -> tuple[int, str]:
    try:
        return _CODES[tensor.codec.dtype_name]
    except KeyError:
        raise Error(f"tensor {tensor.name!r}: safetensors cannot hold {tensor.codec.dtype_name} values") from None


def _sorted(tensors: list[Tensor]) -> list[Tensor]:
    """The reference writer's order: the widest dtypes first, which aligns every tensor."""
    return sorted(tensors, key=lambda tensor: (_code(tensor), tensor.name))


def _laid_out(tensors: list[Tensor], metadata: Mapping[str, Any] | None) -> dict[str, Any]:
    """A file with these tensors end to end."""
    header: dict[str, Any] = {safetensors.METADATA: _checked(metadata)} if metadata else {}
    payloads, offset = [], 0
    for tensor in tensors:
        code = _code(tensor)[1]
        if tensor.name == safetensors.METADATA or (_BITS[code] < 8 and tensor.size * _BITS[code] % 8):
            raise Error(f"tensor {tensor.name!r}: safetensors reserves the name, or needs values that fill whole bytes")
        payloads.append(payload := tensor.encoded(_CODECS[code]).payload)
        span = [offset, offset := offset + len(payload)]
        header[tensor.name] = {"dtype": code, "shape": list(tensor.shape), "data_offsets": span}
    _require_unicode(header)
    return {"header": header, "data": fields.Rope(payloads)}


def _cut(tensors: list[Tensor], shard_size: int | None) -> list[list[Tensor]]:
    """Runs of tensors of at most `shard_size` bytes. A larger tensor gets a shard of its own."""
    shard_size = _SHARD_SIZE if shard_size is None else shard_size
    if not isinstance(shard_size, Real) or shard_size < 1:
        raise Error(f"shard_size must be a positive number of bytes, not {shard_size!r}")
    groups: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        size = _CODECS[_code(tensor)[1]].size(tensor.size)
        if size > room or not groups:
            groups.append([])
            room = shard_size
        groups[-1].append(tensor)
        room -= size
    return groups


def _total_size(files: Mapping[str, Any]) -> int:
    return sum(len(file["data"]) for file in files.values())


def _shard_names(index_name: str, count: int) -> list[str]:
    return [f"{registry.stem(index_name)}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def _sharded(name: str, groups: list[list[Tensor]], metadata: Any, shard_metadata: Any) -> Files:
    named = dict(zip(_shard_names(name, len(groups)), groups, strict=True))
    files = {shard: _laid_out(_sorted(group), shard_metadata) for shard, group in named.items()}
    index = {
        "metadata": {**metadata, "total_size": _total_size(files)},
        "weight_map": {tensor.name: shard for shard, group in named.items() for tensor in group},
    }
    shards = {shard: build(safetensors.File, file) for shard, file in files.items()}
    return {name: build(safetensors.Index, {"index": index}), **shards}
