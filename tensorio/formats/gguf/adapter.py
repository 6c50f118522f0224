"""Reading and saving GGUF models."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from tensorio.adapter import registry
from tensorio.adapter.shards import grouped, patched
from tensorio.codecs import ggml
from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.formats.gguf import metadata as values
from tensorio.formats.gguf import storage, writing
from tensorio.formats.gguf.retyping import retyped
from tensorio.model import Example, Files, Model
from tensorio.schemas import fields, gguf
from tensorio.tensor import Tensor

_BLOCK_ORDERS = {None: None, "little": "<", "big": ">"}
_BLOCKS = {name: type.values for name, type in gguf.TYPES.items() if not type.dtype}
_INFO = itemgetter("name", "dimensions", "type", "offset", "size")


@registry.register
class GgufModel(Model):
    """`metadata` has the keys of the file, or of a split model's first part."""

    format = "gguf"
    schema = gguf.File
    signature = b"GGUF"
    weights_only = True
    metadata_editable = True

    def _read(self, *, block_order: str | None = None) -> list[Tensor]:
        if block_order not in _BLOCK_ORDERS:
            raise Error(f"block_order is 'little' or 'big', not {block_order!r}")
        self._parts: dict[Any, Any] = {}
        self._infos: dict[str, list[Any]] = {}
        self._read_parts()
        self.container = self._parts[self.source.entry]
        self._file_type = writing.declared(self.container["contents"]["entries"], writing.FILE_TYPE)
        order = gguf.BYTE_ORDERS[self.container["version"]]
        self._orders = storage.Orders(order, order if order == "<" else _BLOCK_ORDERS[block_order])
        return [tensor for name in self.files if name in self._parts for tensor in self._listed(name)]

    def _parse(self, name: str) -> Any:
        file = self.source.parse(gguf.Head if self.header_only else gguf.File, name, strict=self.strict)
        self._parts[name], seen = file, set()
        for index, entry in enumerate(file["contents"]["entries"]):
            if entry["key"] in seen:
                raise self._fault(name, f"entries[{index}]", f"the key {entry['key']!r} is repeated")
            seen.add(entry["key"])
        return file

    def _fault(self, name: str, field: str, cause: str, **more: Any) -> FormatError:
        return self.source.field_error(cause, f"contents.{field}", list(self._parts).index(name), **more)

    def _read_parts(self) -> None:
        """Parse the entry and, if it is any part of a split model, the others."""
        opened = self.source.entry
        first = self._parse(opened)
        self.files = [opened]
        if (count := writing.declared(first["contents"]["entries"], writing.COUNT) or 0) < 2:
            return self._check_total()
        if len(names := writing.part_names(opened)) != count:
            if self.header_only:
                return
            cause = f"is one of {count} parts, which are found by names that end like '-00001-of-{count:05}.gguf'"
            raise self._fault(opened, "entries", cause, kind="missing-file")
        self.files = names
        for number, name in enumerate(names):
            try:
                part = first if name == opened else self._parse(name)
            except MissingFileError:
                if self.header_only:
                    continue
                raise
            place = [writing.declared(part["contents"]["entries"], key) for key in (writing.NUMBER, writing.COUNT)]
            if place != [number, count]:
                cause = f"has {writing.NUMBER} {place[0]} and {writing.COUNT} {place[1]}, not {number} and {count}"
                raise self._fault(name, "entries", cause, kind="shard-order")
            if gguf.BYTE_ORDERS[part["version"]] != gguf.BYTE_ORDERS[first["version"]]:
                raise self.source.error(f"has another byte order than {opened!r}", name, 4, "version")
        if names[0] in self._parts:
            self.source.reenter(names[0])
        if len(self._parts) == count:
            self._check_total()

    def _check_total(self) -> None:
        """Also for a lone file, which may be the first part of a model whose count of parts is damaged."""
        found = sum(len(part["contents"]["tensors"]) for part in self._parts.values())
        for name, part in self._parts.items():
            if (total := writing.declared(part["contents"]["entries"], writing.TOTAL)) not in (None, found):
                raise self._fault(name, "entries", f"has {writing.TOTAL} {total}, but the parts hold {found}")

    def _listed(self, name: str) -> list[Tensor]:
        file = self._parts[name]
        data, first, infos = file.get("data", b""), file["data_start"], file["contents"]["tensors"]
        types = {type: storage.codec_of(type, self._orders) for type in set(map(itemgetter("type"), infos))}
        tensors, end, in_order, mask = [], 0, True, file["alignment"] - 1
        self._infos[name] = list(map(_INFO, infos))
        for index, (label, dimensions, type, start, size) in enumerate(self._infos[name]):
            shape = tuple(dimensions)[::-1]
            if type in _BLOCKS and (shape[-1] if shape else 1) % _BLOCKS[type]:
                cause = (
                    f"tensor {label!r} has the shape {list(shape)}, but {type} rows are {_BLOCKS[type]}-value blocks"
                )
                raise self._fault(name, f"tensors[{index}].dimensions", cause)
            if start != (end + mask) & ~mask or size is None:
                in_order, size = False, size or 0
            end = start + size
            tensors.append(Tensor(label, shape, types[type], data[start:end], name, first + start, index, size))
        if not in_order:
            self._place(name, tensors)
        return tensors

    def _place(self, name: str, tensors: list[Tensor]) -> None:
        """Check tensors that do not simply follow one another, and give those of unknown types their extent."""
        file = self._parts[name]
        first, infos = file["data_start"], file["contents"]["tensors"]
        ordered = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size))
        starts = [infos[tensor.site]["offset"] for tensor in ordered] + [len(self.source.read(name)) - first]
        end, extents = 0, dict[Any, int]()
        for tensor, start, following in zip(ordered, starts, starts[1:], strict=False):
            field, expected = f"tensors[{tensor.site}].offset", end + -end % file["alignment"]
            if start < end or (self.strict and start != expected):
                cause = f"tensor {tensor.name!r} is at {start:,}, but the data before it ends at {expected:,}"
                raise self._fault(name, field, cause, kind="malformed" if start < expected else "surplus-bytes")
            if infos[tensor.site]["size"] is None:
                tensor.nbytes = max(following - start, 0)
                tensor.payload = file.get("data", b"")[start:following]
                least = -(-tensor.size // 8)  # no encoding takes less than a bit for a value
                twin = extents.setdefault((tensor.encoding, tensor.shape), tensor.nbytes)
                if self.strict:  # an earlier tensor of the same type and shape differs by its padding at most
                    least = max(least, twin - file["alignment"] + 1)
                if (missing := least - tensor.nbytes) > 0 and not self.header_only:
                    cause = f"tensor {tensor.name!r} has only {tensor.nbytes:,} bytes for {list(tensor.shape)} values"
                    raise self._fault(name, field, cause, kind="truncated", missing=missing)
            end = start + tensor.nbytes

    def _describe(self) -> dict[str, Any]:
        return values.values_of(self.container["contents"]["entries"], self._orders.plain)

    def _entries(self) -> list[Any]:
        """The first file's entries with the edits of `metadata`. Those that no edit touched are the parsed ones."""
        entries: list[Any] = self.container["contents"]["entries"]
        if not self._metadata_changed():
            return entries
        old, read = {entry["key"]: entry for entry in entries}, self._metadata_as_read
        edited = [
            old[key]
            if key in old and key in read and value is read[key]
            else values.entry_of(key, value, self._orders.plain, old.get(key))
            for key, value in self.metadata.items()
        ]
        for key in writing.SPLIT_KEYS if len(self.files) > 1 else ():
            if key not in self.metadata and key in old:
                edited.append(old[key])
            elif writing.declared(edited, key) != writing.declared(entries, key):
                raise Error(f"metadata {key!r} cannot be edited: the name that a model is saved under sets its parts")
        return edited

    def _write(self, name: str, *, dtype: Any = None, dequantize: bool = False) -> Files:
        names = self.files if name == self.files[0] else writing.new_names(name)
        entries = self._entries()
        tensors = retyped(list(self._tensors.values()), dtype, map(itemgetter("key"), entries), dequantize)
        if self._lies_as_read(len(names), entries, tensors):
            parts = {part: self._parts[part] for part in self.files} | {self.files[0]: self.container}
            files = list(patched(parts, self._edits()).values())
            files[0]["contents"] = {**files[0]["contents"], "entries": entries}
            return writing.built(names, files)
        if list(map(_INFO, self.container["contents"]["tensors"])) != self._infos[self.files[0]]:
            raise Error("changes to the tensors in `container` cannot be saved along with edits that move tensors")
        if writing.declared(entries, writing.FILE_TYPE) == self._file_type:  # one that the user set stays
            entries = writing.with_file_type(entries, self._stored, tensors)
        groups = self._groups(len(names), tensors)
        return writing.built(names, writing.laid_out(groups, entries, self.container["version"], self._orders))

    def _lies_as_read(self, count: int, entries: list[Any], tensors: list[Tensor]) -> bool:
        """Whether every tensor keeps its file, offset and type."""
        return (
            count == len(self.files)
            and (count > 1 or (writing.declared(entries, writing.COUNT) or 0) < 2)
            and gguf.alignment_of(entries) == self.container["alignment"]
            and tensors == list(self._tensors.values())
            and not self._restructured()
            and not any(isinstance(old.codec, ggml.Encoded) for old, _ in self._edits())
        )

    def _groups(self, count: int, tensors: list[Tensor]) -> list[list[Tensor]]:
        """The tensors of each part. If the parts are as many as before, a tensor stays in its own; new ones go last."""
        if count != len(self.files):
            return writing.cut(tensors, count)
        return list(grouped(self.files, self._stored, tensors).values())

    def close(self) -> None:
        super().close()
        self._parts, self._infos = {}, {}

    @classmethod
    def _cast(cls, tensors: list[Tensor], dtype: Any, metadata: Any) -> list[Tensor]:
        return retyped(tensors, dtype, metadata if isinstance(metadata, Mapping) else ())

    @classmethod
    def _create(cls, name: str, tensors: list[Tensor], metadata: Any) -> Files:
        names, entries = writing.new_names(name), values.entries_of(metadata or {}, "<")
        return writing.built(names, writing.laid_out(writing.cut(tensors, len(names)), entries, 3, storage.Orders()))

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        from tensorio.formats.gguf.examples import example

        return example(draw)
