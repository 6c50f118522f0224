"""An ncnn graph and its weights as one model."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any

from tensorio.adapter.registry import register
from tensorio.codecs import Array
from tensorio.compiler import compile
from tensorio.errors import BuildError, Error, FormatError, MissingFileError
from tensorio.files import paths
from tensorio.files.source import UNNAMED, PathLike, Source, SourceLike
from tensorio.formats.ncnn import blobs, graph, names
from tensorio.formats.ncnn.graph import Layer
from tensorio.formats.ncnn.plan import Plan, layouts_with
from tensorio.model import Example, Files, Model, entry_name
from tensorio.model import build as build_bytes
from tensorio.schemas import fields, ncnn
from tensorio.tensor import Role, Tensor

_BINARY_MAGIC = ncnn.text.MAGIC.to_bytes(4, "little")
_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*+%d\s" % ncnn.text.MAGIC


@register
class NcnnModel(Model):
    """Each blob is a tensor called `<layer>.<member>`, with its logical shape."""

    format = "ncnn"
    schema = ncnn.File
    signature = b"%s|%s" % (_TEXT_START, re.escape(_BINARY_MAGIC))

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return super().recognises(source) or names.graph_beside(source) is not None

    @property
    def layers(self) -> list[Layer]:
        """The graph, as a copy. `build` makes a model of a changed one."""
        self.source  # noqa: B018 - refuses a closed model
        owned = [tuple(name for name, _ in layer.members.values()) for layer in self._plan.layers()]
        try:
            return [it._replace(tensors=own) for it, own in zip(graph.layers_of(self.container), owned, strict=True)]
        except (fields.Malformed, ValueError) as error:
            raise Error(f"`container` no longer holds the layers that were read: {error}") from None

    def dequantized(self, name: str) -> Array:
        """A tensor as a new float32 array. int8 and block-quantized weights have their scales applied."""
        return blobs.dequantized(self._plan, self, name)

    def _read(self, *, weights: SourceLike | None = None, custom: Mapping[str, Any] | None = None) -> list[Tensor]:
        source = self.source
        if names.is_weights(source.entry) and not super().recognises(source):
            if weights is not None or (entry := names.graph_beside(source)) is None:
                cause = "is no ncnn graph. If it is ncnn weights, open their .param, and name them with `weights=`"
                raise source.error(cause, offset=0, kind="missing-file")
            weights = source.path or source.entry
            source.reenter(entry)
        self._layouts = layouts_with(custom)
        self._read_graph()
        name = self._weights_name(weights)
        self._weights: Any = self._read_weights(name) if name else {"blobs": [], "surplus": b""}
        self.files = [source.entry, *filter(None, [name])]
        return blobs.tensors_of(self._plan, self._weights["blobs"], name or "")

    def _read_graph(self) -> None:
        source = self.source
        named_binary = source.entry.lower().endswith(names.BINARY) and not re.match(_TEXT_START, source.data)
        binary = named_binary or source.data[:4] == _BINARY_MAGIC
        self.schema = ncnn.BinaryFile if binary else ncnn.File
        self.container = file = source.parse(self.schema, strict=self.strict)
        try:
            self._plan = Plan(file, self._layouts)
        except fields.Malformed as error:
            raise source.field_error(str(error), error.field) from None
        if binary:
            edges = 1 + max((edge for layer in file["layers"] for edge in layer["edges"]), default=0)
        else:
            edges = sum(map(itemgetter("output_count"), file["layers"]))
        if edges > file["edge_count"]:
            raise source.field_error(f"is {file['edge_count']:,}, but the layers use {edges:,} edges", "edge_count")

    def _weights_name(self, given: SourceLike | None) -> str | None:
        """The name under which the source reads the weights. None if there are none, and none are needed."""
        source = self.source
        if given is None:
            candidates = names.weights_for(source.entry)
            found = next(filter(source.exists, candidates), None)
            if self._plan.slots and not candidates:
                raise source.error("is named like its own weights; name those with `weights=`", kind="missing-file")
            return found or (candidates[0] if self._plan.slots else None)
        if not isinstance(given, str | os.PathLike):
            name = names.weights_to_write(source.entry)
            source.files[name] = self._options["weights"] = Source(given, in_memory=source.in_memory).data
            return name
        if source.folder is None and source.exists(os.fspath(given)):
            return paths.normal(os.fspath(given))
        self._options["weights"] = path = os.path.abspath(given)
        name = paths.normal(os.path.relpath(path, source.folder or os.path.dirname(path)).replace(os.sep, "/"))
        if not self.header_only or os.path.exists(path):
            source.files[name] = source.trusted(given)
        return name

    def _read_weights(self, name: str) -> Any:
        source, plan = self.source, self._plan
        if self.header_only and name not in source.files and not source.exists(name):
            return {"blobs": []}
        try:
            return source.parse(ncnn.Weights, name, slots=plan.slots, strict=self.strict and not self.header_only)
        except FormatError as error:
            if isinstance(error, MissingFileError) and source.entry != UNNAMED:
                error.cause += "; if the weights have another name, give it as `weights=`"
            if error.kind not in ("truncated", "surplus-bytes"):
                raise
            whole = plan.slots[: plan.blobs_before(error)]
            read = compile(ncnn.Weights).parse(source.read(name), slots=whole, strict=False)
            if self.header_only:
                return read
            plan.explain(error, read["blobs"], unread_text=bool(self.container.get("rest")))
            raise

    def _describe(self) -> dict[str, Any]:
        layers = self.layers
        consumed = {edge for layer in layers for edge in layer.inputs}
        return {
            "form": "binary" if self.schema is ncnn.BinaryFile else "text",
            "layers": len(layers),
            "edges": int(self.container["edge_count"]),
            "inputs": [edge for layer in layers if layer.type == "Input" for edge in layer.outputs],
            "outputs": [edge for layer in layers for edge in layer.outputs if edge not in consumed],
            "custom_layers": self._plan.custom_types(),
        }

    def _roles(self) -> Mapping[str, Role]:
        roles = {}
        for _, step, members in self._plan.layers():
            for name, slot in members.values():
                if slot.blob.role:
                    kind, *axes = slot.blob.role.split()
                    roles[name] = Role(kind, tuple(axes), step.value(slot.blob.groups))
        return roles

    def _divisors(self) -> set[str]:
        # ncnn2table gives a row of zeros the scale 127 / 0.
        layers = [layer.members for layer in self._plan.layers()]
        return {it[slot.blob.scales][0] for it in layers for _, slot in it.values() if slot.blob.scales in it}

    def _encode(self, old: Tensor, array: Array) -> Tensor:
        codec = old.codec if old.codec.is_view else blobs.SINGLE  # a codebook would round the new values
        return old.replaced(codec, codec.encode(array))

    def _write(self, name: str, *, dtype: Any = None, rounding: str | None = None) -> Files:
        if names.is_weights(name) and name != self.files[0]:
            raise Error(f"{name!r} is a name for ncnn weights; name the .param or .param.bin, and they go beside it")
        files: dict[str, fields.Payload] = {name: self._graph_as(name)}
        stored = blobs.stored_blobs(self._plan, list(self._tensors.values()), dtype, rounding)
        if len(self.files) > 1:
            companion = self.files[1] if self.files[1] in names.weights_for(name) else names.weights_to_write(name)
            files[companion] = build_bytes(ncnn.Weights, {**self._weights, "blobs": stored}, slots=self._plan.slots)
        return files

    @classmethod
    def write_files(
        cls, path: Any, files: Files, overwrite: bool | None, progress: Any, origin: Model | None = None
    ) -> None:
        """A copy's weights are named so that its graph finds them. Saving in place writes the files that were read."""
        if isinstance(origin, cls) and origin._is_at(path):
            files = dict(zip(origin.files, files.values(), strict=True))
        super().write_files(path, files, overwrite, progress, origin)

    def _is_at(self, path: PathLike) -> bool:
        if self.source.folder is None or not self._keeps_names(entry_name(path) or ""):
            return False
        return os.path.realpath(os.path.dirname(path)) == os.path.realpath(self.source.folder)

    def _graph_as(self, name: str) -> bytes:
        """The graph in the form that a file name asks for."""
        schema, data = self.schema, bytes(self._built())
        forms = {names.TEXT: (ncnn.File, graph.text_file), names.BINARY: (ncnn.BinaryFile, graph.binary_file)}
        try:
            for suffix, (other, convert) in forms.items():
                if name.lower().endswith(suffix) and other is not self.schema and name != self.files[0]:
                    schema, data = other, bytes(build_bytes(other, convert(graph.layers_of(self.container))))
            if data != self.source.data and self._replanned(schema, data).outline() != self._plan.outline():
                raise BuildError("the graph would read other weights than the model has; make a new one with `build`")
        except fields.Malformed as error:
            raise BuildError(str(error)) from None
        return data

    def _replanned(self, schema: fields.Schema, data: bytes) -> Plan:
        """The plan of a changed graph. A custom layer's type has a number in one form and a name in the other."""
        file, layouts = compile(schema).parse(data, strict=False), dict(self._layouts)
        if schema is not self.schema:
            for old, new in zip(graph.layers_of(self.container), graph.layers_of(file), strict=True):
                if old.type in self._layouts:
                    layouts[new.type] = self._layouts[old.type]
        return Plan(file, layouts)

    def close(self) -> None:
        super().close()
        self._weights = None

    def __reduce__(self) -> tuple[Any, ...]:
        reopen, (adapter, source, root, options) = super().__reduce__()
        if isinstance(source, dict):  # the weights are among these bytes, whatever path they came from
            options |= {"weights": next(iter(list(source)[1:]), None)}
        elif isinstance(options.get("weights"), memoryview):
            options |= {"weights": bytes(options["weights"])}
        return reopen, (adapter, source, root, options)

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        from tensorio.formats.ncnn.example import example

        return example(draw)


def build(
    layers: Iterable[Layer],
    tensors: Mapping[str, Any],
    *,
    dtype: Any = None,
    rounding: str | None = None,
    custom: Mapping[str, Any] | None = None,
) -> NcnnModel:
    """A new model in memory, as pnnx would write it.

    `tensors` has an array of the right shape for each `<layer>.<member>` that the params call for. An array keeps its
    dtype if ncnn can use it there, else it becomes float32. `dtype` and `rounding` are as in `save`.
    """
    file = graph.text_file(list(layers))
    try:
        plan = Plan(file, layouts_with(custom))
    except fields.Malformed as error:
        raise BuildError(str(error)) from None
    stored = blobs.stored_blobs(plan, blobs.from_arrays(plan, tensors), dtype, rounding)
    weights = build_bytes(ncnn.Weights, {"blobs": stored}, slots=plan.slots)
    return NcnnModel.from_files({"model.param": build_bytes(ncnn.File, file), "model.bin": weights}, custom=custom)
