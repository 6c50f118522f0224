"""Putting edits into an ONNX model, and moving its values between the model and external files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

from tensorio import codecs
from tensorio.adapter import placing, shards
from tensorio.adapter.format import Files, build
from tensorio.adapter.reader import Reader
from tensorio.codecs.varints import Varints
from tensorio.errors import BuildError, Error
from tensorio.files import paths
from tensorio.formats.onnx import external
from tensorio.formats.onnx.options import ReadOptions, WriteOptions
from tensorio.formats.onnx.read import Lister, Onnx, parts_of
from tensorio.schemas import fields, onnx, protobuf
from tensorio.tensor import Storage, Tensor

Edits = Sequence[tuple[Tensor, Tensor]]
"""Tensors that were read, and what replaces them."""

CODES = {name: code for code, (_, name, _) in onnx.DATA_TYPES.items()}
_INITIALIZER, _CONSTANT = ("graph", "initializer"), ("graph", "node", "attribute", "t")
# The `onnx` package leaves external tensors in these places unloaded, so values move there only if they must.
_OVERLOOKED = ({"training_info"}, {"attribute_proto"}, {"values"}, {"indices"}, {"functions", "initializer"})


class Saved(NamedTuple):
    files: Files
    locations: list[str]
    """The external files as the model spells them, in order of first use."""


class ExternalOptions(NamedTuple):
    """The options of a save that moves values."""

    external: str = "one"
    shard_size: int | None = None
    alignment: int = 1
    """No padding by default: Unity's importer ignores `offset`, and reads the initializers one after another."""
    threshold: int = 1024
    """Smaller tensors stay in the model: runtimes need shapes and axes before they read external data."""
    staying: frozenset[Tensor] = frozenset()
    """Tensors that stay whatever their size."""

    @classmethod
    def of(cls, options: WriteOptions) -> Self | None:
        """The layout that a user asks for, if any."""
        given = {name: value for name in cls._fields if (value := getattr(options, name, None)) is not None}
        layout = cls(**given)
        if layout.external not in ("inline", "one", "per-tensor"):
            raise Error(f"external must be 'inline', 'one' or 'per-tensor', not {layout.external!r}")
        for option in "shard_size", "alignment", "threshold":
            if not isinstance(size := getattr(layout, option), Integral | None):
                raise Error(f"{option} must be a whole number of bytes, not {size!r}")
        if layout.shard_size is not None and (layout.external != "one" or layout.shard_size < 1):
            raise Error("`shard_size=` must be positive, and goes only with `external='one'`")
        if not 1 <= layout.alignment <= 1 << 30:
            raise Error(f"the alignment must be from 1 byte to 1 GiB, not {layout.alignment:,}")
        return layout if given else None


class _Outgoing(NamedTuple):
    """A `TensorProto` to be written, with the tensor that it states and the tensor that it is to hold."""

    record: protobuf.Record
    path: tuple[str, ...]
    old: Tensor
    new: Tensor

    @property
    def is_external(self) -> bool:
        return bool(self.record.data_location == onnx.EXTERNAL)

    @property
    def place(self) -> object:
        """What is the same for unedited tensors on the same external bytes, which go on sharing them."""
        is_kept = self.is_external and self.new is self.old
        return (self.old.file, self.old.offset, self.old.nbytes) if is_kept else id(self)


class Mover:
    """One attempt at a save. In a copy of `container`, it opens the messages of `parts` and any that were changed."""

    def __init__(self, base: Onnx, container: Any, parts: Iterable[Tensor], edits: Edits) -> None:
        self._source = base.reader.source
        self._model = protobuf.copied(onnx.ModelProto, container)
        if "graph" not in self._model:
            raise BuildError("cannot build the model: it has no graph")
        self._slots: list[_Outgoing] = []
        self._files: dict[str, fields.Payload] = {}
        self._links: dict[int, tuple[str, int | None]] = {}
        """For the `id` of each slot that ends up external: its file, and its offset if that must be stated anew."""
        self.rewritten: set[str | None] = set()
        """The external files whose bytes are altered or moved, so that their stated checksums are lost."""
        # All three are keyed by where a message started when it was read.
        stored = {part.site: part for part in parts}
        edited = {parts_of(old)[0].site: parts_of(new) for old, new in edits}
        unplaced = {part.site: part for new in edited.values() for part in new if part.site is not None}
        for record, parent, path in list(onnx.TENSORS.opened(self._model, base.as_read, sorted(stored))):
            start = protobuf.position(record, base.as_read)
            if start is None or protobuf.is_changed(record):
                old = self._reread(record, base.reader.strict)
            elif start in stored:
                old = stored[start]
            else:
                continue
            self._slots.append(_Outgoing(record, path, old, unplaced.pop(start, old)))
            if path[-1] == "values" and start in edited and "indices" not in parent:
                parent.indices = indices = protobuf.copied(onnx.TensorProto, {})
                self._slots.append(_Outgoing(indices, path, old, edited[start][1]))
        if unplaced:
            name = unplaced.popitem()[1].name
            raise Error(f"tensor {name!r} was assigned, but its message was then taken out of `container`")

    def _reread(self, record: protobuf.Record, strict: bool) -> Tensor:
        """The tensor of a message that was changed or added through `container`."""
        data = fields.Rope([protobuf.encoded(onnx.TensorProto, record)])[:]
        parsed = onnx.TensorProto.read(data, 0, True, False)[0]
        return Lister(Reader(self._source, strict), parsed, Storage(data), ReadOptions()).tensors()[0]

    def in_place(self, name: str, keep_names: bool, compact: bool) -> Saved:
        """Every tensor stays in its file. With `compact`, an external file that has edits is laid out anew."""
        by_file: dict[str, list[_Outgoing]] = {}
        for slot in self._slots:
            if slot.is_external and (slot.new.nbytes or slot.new is slot.old):
                by_file.setdefault(slot.old.file or "", []).append(slot)
            elif slot.new is not slot.old:
                _inline(slot)
        keep_names = keep_names and name not in by_file and all(map(paths.stays_inside, by_file))
        names = list(by_file) if keep_names else _data_names(name, len(by_file))
        for new_name, (old_name, slots) in zip(names, by_file.items(), strict=True):
            if edited := [slot for slot in slots if slot.new is not slot.old]:
                self.rewritten.add(old_name)
            if edited and compact:
                self._fill(new_name, _by_place(slots))
            else:
                self._patch(new_name, self._source.read(old_name), slots)
        return self._finish(name)

    def _patch(self, name: str, data: fields.Payload, slots: list[_Outgoing]) -> None:
        """Lay edits over a file. One that has another size, or whose old bytes are shared, goes to the file's end."""
        shared = placing.shared(slot.old for slot in slots)
        patches, moved = [], []
        for slot in slots:
            if slot.new is slot.old:
                continue
            if slot.old in shared or slot.new.nbytes != slot.old.nbytes:
                moved.append(slot)
            else:
                patches.append((slot.old.offset or 0, _raw(slot.new)))
        offsets, appended = placing.end_to_end([_raw(slot.new) for slot in moved], start=len(data))
        self._files[name] = fields.Rope([fields.patched(data, patches), appended])
        # To some readers a tensor with no length reaches to the end of its file, so one that grows needs them all.
        self._links |= {id(slot): (name, slot.old.offset if moved else None) for slot in slots}
        self._links |= {id(slot): (name, offset) for slot, offset in zip(moved, offsets, strict=True)}

    def _fill(self, name: str, groups: list[list[_Outgoing]], alignment: int = 1) -> None:
        """Make a new file. The slots of a group share their bytes."""
        offsets, self._files[name] = placing.end_to_end([_raw(group[0].new) for group in groups], alignment)
        for group, offset in zip(groups, offsets, strict=True):
            self._links |= {id(slot): (name, offset) for slot in group}

    def laid_out(self, name: str, layout: ExternalOptions, must: bool) -> Saved:
        """The values go inline, into one file or shards, or into a file each. Unused bytes are left behind.

        With `must`, values move out even from places where the `onnx` package overlooks them.
        """
        leaving = []
        for slot in self._slots:
            if slot.is_external:
                self.rewritten.add(slot.old.file)
            movable = must or slot.is_external or not any(steps.issubset(slot.path) for steps in _OVERLOOKED)
            stays = layout.external == "inline" or not movable or _is_text(slot.new) or slot.old in layout.staying
            if not stays and _raw_size(slot.new) >= max(layout.threshold, 1):
                leaving.append(slot)
            elif slot.is_external or slot.new is not slot.old:
                _inline(slot)
        # Unity reads the value of a Constant from the start of its file, which is where the initializers go.
        is_packed = layout.external == "one" and layout.alignment == 1
        if is_packed and not must and any(slot.path == _INITIALIZER for slot in leaving):
            for slot in leaving:
                if slot.path == _CONSTANT and (slot.is_external or slot.new is not slot.old):
                    _inline(slot)
            leaving = [slot for slot in leaving if slot.path != _CONSTANT]
        groups = _by_place(leaving)
        if layout.external == "per-tensor":
            files = [[group] for group in groups]
            names = [f"{name}.{number}-{_label(group[0].new)}.data" for number, group in enumerate(groups, 1)]
        else:
            files = shards.cut(
                groups, lambda group: _raw_size(group[0].new), layout.shard_size or 1 << 62, layout.alignment
            )
            names = _data_names(name, len(files))
        for file_name, members in zip(names, files, strict=True):
            self._fill(file_name, members, layout.alignment)
        for slot in leaving:
            _clear(slot.record, "raw_data", *onnx.TYPED_FIELDS)
            if not slot.is_external:
                slot.record.data_location, slot.record.external_data = onnx.EXTERNAL, []
        return self._finish(name)

    def _finish(self, name: str) -> Saved:
        """Have each external tensor's message say where its values now are."""
        sums: dict[str, str] = {}
        locations: dict[str, None] = {}
        for slot in self._slots:
            if id(slot) not in self._links:
                continue
            file, offset = self._links[id(slot)]
            _restate(slot)
            pairs = {pair["key"]: pair["value"] for pair in slot.record.external_data}
            new = {} if paths.normal(pairs.get("location", "")) == file else {"location": file}
            if offset is not None:
                new |= {"offset": str(offset), "length": str(_raw_size(slot.new))}
            if "checksum" in pairs and slot.old.file in self.rewritten:
                new["checksum"] = sums[file] = sums.get(file) or external.checksum(self._files[file])
            if not new.items() <= pairs.items():
                pairs |= new
                slot.record.external_data = [{"key": key, "value": value} for key, value in pairs.items()]
            locations[pairs["location"]] = None
        return Saved({name: build(onnx.File, self._model), **self._files}, list(locations))


def _by_place(slots: list[_Outgoing]) -> list[list[_Outgoing]]:
    """Slots that share their bytes, together. The main graph's initializers lead, as Unity expects them to."""
    groups: dict[object, list[_Outgoing]] = {}
    for slot in sorted(slots, key=lambda slot: slot.path != _INITIALIZER):
        groups.setdefault(slot.place, []).append(slot)
    return list(groups.values())


def _data_names(name: str, count: int) -> list[str]:
    return shards.numbered("{name}.data" if count == 1 else "{name}.{number:05}-of-{count:05}.data", count, name=name)


def _label(tensor: Tensor) -> str:
    """The end of a tensor's name, in characters that any file system takes."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", tensor.name).strip("-")[-64:]


def _is_text(tensor: Tensor) -> bool:
    return tensor.codec.dtype_name == "object"


def _raw_size(tensor: Tensor) -> int:
    return codecs.storage(tensor.codec.dtype_name).size(tensor.size)


def _raw(tensor: Tensor) -> fields.Payload:
    payload: fields.Payload = tensor.encoded(codecs.storage(tensor.codec.dtype_name)).payload
    return payload


def _clear(record: protobuf.Record, *names: str) -> None:
    for name in names:
        del record[name]


def _restate(slot: _Outgoing) -> None:
    """A cast changes the type, and an edit of a sparse tensor the shapes of its parts."""
    record, tensor = slot.record, slot.new
    if tensor is not slot.old and tuple(record.dims) != tensor.shape:
        record.dims = list(tensor.shape)
    if tensor is not slot.old and record.data_type != CODES[tensor.codec.dtype_name]:
        record.data_type = CODES[tensor.codec.dtype_name]


def _inline(slot: _Outgoing) -> None:
    """Put a tensor's values into its message: in the typed field if they were there, else as raw data."""
    record, tensor = slot.record, slot.new
    is_cast = "data_type" in record and record.data_type != CODES[tensor.codec.dtype_name]
    _restate(slot)
    field = onnx.DATA_TYPES[record.data_type][2]
    if _is_text(tensor):
        record.string_data = tensor.array().ravel().tolist()
        return
    if slot.is_external or is_cast or "raw_data" in record:  # as varints, float16 would take up to three bytes
        field = "raw_data"
    if slot.is_external:
        _clear(record, "data_location", "external_data")
    _clear(record, *onnx.TYPED_FIELDS)
    if field in ("raw_data", "float_data", "double_data"):
        record[field] = _raw(tensor)
    else:
        record[field] = Varints(tensor.codec.dtype_name).encode(tensor.array())
