"""An ONNX model and its external data as Unreal's NNE importer bundles them, and back."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorio.adapter import registry, replacing
from tensorio.adapter.format import build
from tensorio.adapter.reader import Reader
from tensorio.errors import Error, FormatError
from tensorio.files import paths, ranges
from tensorio.files.saving import Progress
from tensorio.files.source import UNNAMED, PathLike, Source, SourceLike
from tensorio.formats.onnx import OnnxModel
from tensorio.formats.onnx.write import as_it_stands
from tensorio.model import Model, model_of
from tensorio.ops.opening import open as open_model
from tensorio.schemas import fields, unreal

DESCRIPTOR = "OnnxExternalDataDescriptor"
BYTES = "OnnxExternalDataBytes"


class Bundle(NamedTuple):
    """What `UNNEModelData` holds. Bytes may be a `Rope` of views: iterate over that, or take `bytes` of it.

    `buffers` is empty, or has `OnnxExternalDataDescriptor` and `OnnxExternalDataBytes`.
    """

    file_type: str
    file_data: fields.Payload
    buffers: Mapping[str, fields.Payload]
    stem: str = "model"
    """The model's file name without its extension, for saving. Unreal does not keep it here."""

    @property
    def size(self) -> int:
        """The model's size as the importer reports it, which leaves the descriptor out."""
        return len(self.file_data) + len(self.buffers.get(BYTES, b""))

    @property
    def name(self) -> str:
        name = f"{self.stem}.{self.file_type}"
        if not paths.stays_inside(name) or "/" in name or "\\" in name:
            raise Error(f"{name!r} is not the name of a file")
        return name

    def files(self) -> dict[str, fields.Payload]:
        """The model's files by name, the entry first, as views of the buffers."""
        given = {key: _flat(self.buffers[key]) for key in (DESCRIPTOR, BYTES) if key in self.buffers}
        files = {self.name: _flat(self.file_data)}
        if len(given) == 1:
            raise FormatError("the bundle has only one of its two buffers", next(iter(given)), kind="missing-file")
        if not given:
            return files
        entries = Reader(Source({DESCRIPTOR: fields.joined(given[DESCRIPTOR])})).parse(unreal.Descriptor)["entries"]
        _check_names([entry["path"] for entry in entries], self.name)
        data, start = given[BYTES], 0
        if missing := (total := sum(entry["size"] for entry in entries)) - len(data):
            cause = f"has {len(data):,} bytes, but the sizes in the descriptor add up to {total:,}"
            kind = "truncated" if missing > 0 else "surplus-bytes"
            raise FormatError(cause, BYTES, min(total, len(data)), kind=kind, missing=max(missing, 0))
        for entry in entries:
            part = data[start : (start := start + entry["size"])]
            if (other := files.setdefault(paths.normal(entry["path"]), part)) is not part and other != part:
                raise FormatError(f"holds {entry['path']!r} twice, with different bytes", BYTES, start - len(part))
        return files

    def open(self, **options: Any) -> Model:
        """The model, whose arrays are views of the buffers. Takes `strict`, `header_only` and ONNX's options."""
        files = {name: _file(name, data) for name, data in self.files().items()}
        source = Source(dict.fromkeys(files, b"")).variant(files)
        strict, header_only = options.pop("strict", True), options.pop("header_only", False)
        return model_of(registry.get("onnx"), source, strict, header_only, options)

    def unpack(self, folder: PathLike, *, overwrite: bool | None = None, progress: Progress | None = None) -> str:
        """Write the model and its external files into a folder. Returns the model's path."""
        path = os.path.join(folder, self.name)
        self.open().close()  # refuses a model that lacks a file or a byte
        replacing.write(path, self.files(), overwrite, progress)
        return path

    def save(self, folder: PathLike, *, overwrite: bool | None = None, progress: Progress | None = None) -> None:
        """Write the ONNX bytes and each buffer as a file of that name in a folder."""
        for key in {DESCRIPTOR, BYTES} - self.buffers.keys():
            if os.path.lexists(other := os.path.join(folder, key)):
                raise Error(f"{other!r} belongs to another bundle, and this one has no such buffer to replace it")
        files = {self.name: self.file_data, **self.buffers}
        path = os.path.join(folder, self.name)
        # The buffers beside a model that is replaced are a part of it, although it does not name them.
        is_replacing = overwrite is None and os.path.isfile(path)
        # The ONNX bytes still name their external files, so any that lie there must stay.
        replacing.write(path, files, True if is_replacing else overwrite, progress, is_whole=False)


def bundle(source: SourceLike | Model, **options: Any) -> Bundle:
    """Bundle an ONNX model, with its edits if it is open. No file is copied. Takes the options of `tensorio.open`."""
    model = source if isinstance(source, Model) else open_model(source, **options)
    if not isinstance(model, OnnxModel) or model.header_only:
        raise Error(f"only a whole ONNX model can be bundled for Unreal, and this is {model!r}")
    name = "model.onnx" if model.files[0] == UNNAMED else model.files[0]
    stem, _, file_type = name.rpartition(".")
    if "." not in name or not file_type:
        raise Error(f"{name!r} has no extension, which Unreal takes the file type from")
    _check_names(model.locations, name)  # as the model has them: saving would replace some by names of its own
    files, locations = as_it_stands(name, model.binding.changes(), model.parsed)
    parts = [files[paths.normal(location)] for location in locations]
    entries = [{"path": location, "size": len(part)} for location, part in zip(locations, parts, strict=True)]
    _check_names(locations, name)
    descriptor = bytes(build(unreal.Descriptor, {"entries": entries}))
    return Bundle(file_type, files[name], {DESCRIPTOR: descriptor, BYTES: fields.Rope(parts)} if parts else {}, stem)


def read(path: PathLike) -> Bundle:
    """A bundle that `Bundle.save` wrote, by its folder or its model's file. Large files are read when used."""
    path = os.fspath(path)
    if os.path.isdir(path):
        names = [name for name in os.listdir(path) if name not in (DESCRIPTOR, BYTES) and not name.startswith(".")]
        names = [name for name in names if name.lower().endswith(".onnx")] or names
        if len(names) != 1:
            raise Error(f"the folder {path!r} does not hold exactly one model; name the model's file")
        path = os.path.join(path, names[0])
    source = Source(path)
    stem, dot, file_type = source.entry.rpartition(".")
    buffers = {key: source.read(key) for key in (DESCRIPTOR, BYTES) if key in source}
    return Bundle(file_type, source.data, buffers, stem) if dot else Bundle("onnx", source.data, buffers, file_type)


def _flat(payload: Any) -> fields.Payload:
    return payload if isinstance(payload, fields.Rope) else ranges.pinned(payload)


def _file(name: str, data: fields.Payload) -> ranges.File:
    return ranges.Composed(name, data) if isinstance(data, fields.Rope) else ranges.Buffer(name, data)


def _check_names(names: list[str], entry: str) -> None:
    """Unreal keeps the names in a map that ignores case, and later writes the files into one folder."""
    spellings, files = dict[str, str](), {entry.lower(): ""}
    for name in names:
        normal = paths.normal(name)
        if not paths.stays_inside(name) or name[1:2] == ":":
            raise FormatError(f"the name {name!r} leaves the model's folder", DESCRIPTOR)
        if name.lower() in spellings or files.setdefault(normal.lower(), normal) != normal:
            other = spellings.get(name.lower()) or files[normal.lower()] or entry
            raise FormatError(
                f"the names {other!r} and {name!r} are the same to Unreal, which ignores case", DESCRIPTOR
            )
        spellings[name.lower()] = name
    for name in files:
        steps = name.split("/")
        if any("/".join(steps[:count]) in files for count in range(1, len(steps))):
            raise FormatError(f"the name {files[name]!r} uses another file as a folder", DESCRIPTOR)
