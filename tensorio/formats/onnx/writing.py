"""Putting edits into an ONNX model, and moving its values between the model and external files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

from tensorio import codecs
from tensorio.codecs.varints import Varints
from tensorio.errors import BuildError, Error
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.formats.onnx import external
from tensorio.formats.onnx.external import DataFile
from tensorio.formats.onnx.reading import Reader
from tensorio.model import Files, build
from tensorio.schemas import fields, onnx
from tensorio.schemas.dialects import protobuf
from tensorio.tensor import Tensor

_ALIGNMENT = 4096

_CODES = {name: code for code, (_, name, _) in onnx.DATA_TYPES.items()}
# The `onnx` package leaves external tensors in these places unloaded, so values move there only if they must.
_OVERLOOKED = ({"training_info"}, {"attribute_proto"}, {"values"}, {"indices"}, {"functions", "initializer"})


class Saved(NamedTuple):
    files: Files
    locations: list[str]
    """The external files as the model spells them, in order of first use."""


class Layout(NamedTuple):
    """The options of a save that moves values."""

    external: str = "one"
    shard_size: int | None = None
    alignment: int = _ALIGNMENT
    threshold: int = 1024
    """Smaller tensors stay in the model: runtimes need shapes and axes before they read external data."""

    def check(self) -> None:
        if self.external not in ("inline", "one", "per-tensor"):
            raise Error(f"external must be 'inline', 'one' or 'per-tensor', not {self.external!r}")
        for option in "shard_size", "alignment", "threshold":
            if not isinstance(size := getattr(self, option), Integral | None):
                raise Error(f"{option} must be a whole number of bytes, not {size!r}")
        if self.shard_size is not None and (self.external != "one" or self.shard_size < 1):
            raise Error("shard_size must be positive, and goes only with external='one'")
        if not 1 <= self.alignment <= 1 << 30:
            raise Error(f"the alignment must be from 1 byte to 1 GiB, not {self.alignment:,}")


class _Slot(NamedTuple):
    """A `TensorProto` to be written, with the tensor that it states and the tensor that it is to hold."""

    record: protobuf.Record
    path: tuple[str, ...]
    old: Tensor
    new: Tensor

    @property
    def is_external(self) -> bool:
        return bool(self.record.data_location == onnx.EXTERNAL)


class Writer:
    """One save. It works on a copy of `container`, of which it opens the tensors in `parts` and any that were changed.

    `parts` and `edits` are keyed by where a tensor's message starts in `parsed`, the container as it was read.
    """

    def __init__(
        self,
        source: Source,
        container: Any,
        parsed: protobuf.Record,
        parts: Mapping[int, Tensor],
        edits: Mapping[int, list[Tensor]],
    ) -> None:
        self._source = source
        self._model = protobuf.copied(onnx.ModelProto, container)
        if "graph" not in self._model:
            raise BuildError("cannot build the model: it has no graph")
        self._slots: list[_Slot] = []
        self._links: list[tuple[_Slot, DataFile, int | None]] = []
        self.rewritten: set[str | None] = set()
        """The external files whose bytes are altered or moved, so that their stated checksums are lost."""
        new = {part.site: part for edit in edits.values() for part in edit}
        unplaced = dict[int | None, Tensor](new)
        for record, parent, path in list(onnx.TENSORS.opened(self._model, parsed, sorted(parts))):
            start = protobuf.position(record, parsed)
            unplaced.pop(start, None)
            if start is None or protobuf.is_changed(record):
                old = self._reread(record)
            elif start in parts:
                old = parts[start]
            else:
                continue
            self._slots.append(slot := _Slot(record, path, old, old if start is None else new.get(start, old)))
            if path[-1] == "values" and start in edits and "indices" not in parent:
                parent.indices = indices = protobuf.copied(onnx.TensorProto, {})
                self._slots.append(_Slot(indices, path, slot.old, edits[start or 0][1]))
        unplaced.pop(None, None)  # new indices, which had no message
        for tensor in unplaced.values():
            raise Error(f"tensor {tensor.name!r} was assigned, but its message was then taken out of `container`")

    def _reread(self, record: protobuf.Record) -> Tensor:
        """The tensor of a message that was changed or added through `container`."""
        parsed = onnx.TensorProto.parse(onnx.TensorProto.build(record))
        return Reader(self._source, parsed, strict=True).tensors()[0]

    def in_place(self, name: str, keep_names: bool) -> Saved:
        """Every tensor stays where it is. An external one that cannot be overwritten goes to the end of its file."""
        by_file: dict[str, list[_Slot]] = {}
        for slot in self._slots:
            if slot.is_external and (slot.new.nbytes or slot.new is slot.old):
                by_file.setdefault(slot.old.file or "", []).append(slot)
            elif slot.new is not slot.old:
                _inline(slot)
        keep_names = keep_names and name not in by_file and all(map(paths.stays_inside, by_file))
        for number, (old_name, slots) in enumerate(by_file.items(), 1):
            file = DataFile(_ALIGNMENT, self._source.read(old_name))
            file.name = old_name if keep_names else _data_name(name, number, len(by_file))
            shared = external.sharing(slot.old for slot in slots)
            offsets: list[int | None] = [None] * len(slots)
            for index, slot in enumerate(slots):
                if slot.new is not slot.old:
                    self.rewritten.add(old_name)
                    _restate(slot)
                    if id(slot.old) in shared or slot.new.nbytes != slot.old.nbytes:
                        offsets[index] = file.append(_raw(slot.new))
                    else:
                        file.patches.append((slot.old.offset or 0, _raw(slot.new)))
            for slot, offset in zip(slots, offsets, strict=True):
                # To some readers a tensor with no length reaches to the end of its file.
                self._links.append((slot, file, slot.old.offset if offset is None and file.has_grown else offset))
        return self._finish(name)

    def laid_out(self, name: str, layout: Layout, must: bool) -> Saved:
        """The values go inline, into one file or shards, or into a file each. Unused bytes are left behind.

        With `must`, values move out even from places where the `onnx` package overlooks them.
        """
        where, shard_size, alignment, threshold = layout
        files: list[DataFile] = []
        placed: dict[Any, tuple[DataFile, int]] = {}
        for slot in self._slots:
            tensor, was_external = slot.new, slot.is_external
            if was_external:
                self.rewritten.add(slot.old.file)
            movable = must or was_external or not any(steps.issubset(slot.path) for steps in _OVERLOOKED)
            size = 0 if where == "inline" or not movable or _is_text(tensor) else _raw_size(tensor)
            if size < max(threshold, 1):
                if was_external or tensor is not slot.old:
                    _inline(slot)
                continue
            place = (tensor.file, tensor.offset, size) if was_external and tensor is slot.old else id(slot)
            if place not in placed:
                if not files or where == "per-tensor" or (shard_size and files[-1].next_offset + size > shard_size):
                    files.append(DataFile(alignment))
                    files[-1].name = re.sub(r"[^A-Za-z0-9_]+", "-", tensor.name).strip("-")[-64:]
                placed[place] = files[-1], files[-1].append(_raw(tensor))
            _restate(slot)
            _clear(slot.record, "raw_data", *onnx.TYPED_FIELDS)
            if not was_external:
                slot.record.data_location, slot.record.external_data = onnx.EXTERNAL, []
            self._links.append((slot, *placed[place]))
        for number, file in enumerate(files, 1):
            labelled = where == "per-tensor"
            file.name = f"{name}.{number}-{file.name}.data" if labelled else _data_name(name, number, len(files))
        return self._finish(name)

    def _finish(self, name: str) -> Saved:
        contents = {file: file.content() for file in dict.fromkeys(file for _, file, _ in self._links)}
        sums: dict[DataFile, str] = {}
        locations: dict[str, None] = {}
        for slot, file, offset in self._links:
            pairs = {pair["key"]: pair["value"] for pair in slot.record.external_data}
            new = {} if paths.normal(pairs.get("location", "")) == file.name else {"location": file.name}
            if offset is not None:
                new |= {"offset": str(offset), "length": str(_raw_size(slot.new))}
            if "checksum" in pairs and slot.old.file in self.rewritten:
                new["checksum"] = sums[file] = sums.get(file) or external.checksum(contents[file])
            if not new.items() <= pairs.items():
                pairs |= new
                slot.record.external_data = [{"key": key, "value": value} for key, value in pairs.items()]
            locations[pairs["location"]] = None
        companions = {file.name: content for file, content in contents.items()}
        return Saved({name: build(onnx.File, self._model), **companions}, list(locations))


def _data_name(name: str, number: int, count: int) -> str:
    return f"{name}.data" if count == 1 else f"{name}.{number:05}-of-{count:05}.data"


def _is_text(tensor: Tensor) -> bool:
    return tensor.codec.dtype_name == "object"


def _raw_size(tensor: Tensor) -> int:
    return codecs.storage(tensor.codec.dtype_name).size(tensor.size)


def _raw(tensor: Tensor) -> fields.Payload:
    payload: fields.Payload = tensor.encoded(codecs.storage(tensor.codec.dtype_name)).payload
    return payload


def _clear(record: protobuf.Record, *names: str) -> None:
    for name in names:
        if name in record:
            del record[name]


def _restate(slot: _Slot) -> None:
    """The parts of an edited sparse tensor change their shape, and the indices perhaps their type."""
    record, tensor = slot.record, slot.new
    if tensor is not slot.old and tuple(record.dims) != tensor.shape:
        record.dims = list(tensor.shape)
    if tensor is not slot.old and record.data_type != _CODES[tensor.codec.dtype_name]:
        record.data_type = _CODES[tensor.codec.dtype_name]


def _inline(slot: _Slot) -> None:
    """Put a tensor's values into its message: in the typed field if they were there, else as raw data."""
    record, tensor = slot.record, slot.new
    _restate(slot)
    field = onnx.DATA_TYPES[record.data_type][2]
    if _is_text(tensor):
        record.string_data = tensor.array().ravel().tolist()
        return
    if slot.is_external or "raw_data" in record:
        field = "raw_data"
    if slot.is_external:
        _clear(record, "data_location", "external_data")
    _clear(record, *onnx.TYPED_FIELDS)
    if field in ("raw_data", "float_data", "double_data"):
        record[field] = _raw(tensor)
    else:
        record[field] = Varints(tensor.codec.dtype_name).encode(tensor.array())
