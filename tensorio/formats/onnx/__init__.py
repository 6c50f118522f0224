"""ONNX: a protobuf message, and the files of external data that it names."""

from __future__ import annotations

from collections.abc import Mapping

from tensorio.adapter.format import GraphFormat, Scaled
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.onnx import (
    example,
    external,
    graph,
    metadata,
    options,
    precision,
    read,
    repair,
    rules,
    runtime,
    scales,
    write,
)
from tensorio.formats.onnx.read import Onnx
from tensorio.model import Model
from tensorio.schemas import fields, onnx
from tensorio.tensor import Tensor


class OnnxModel(Model):
    """`container` is the `ModelProto`. `metadata` has the producer, operator sets, inputs, outputs and properties."""

    @property
    def parsed(self) -> Onnx:
        assert isinstance(self.binding.parsed, Onnx)
        return self.binding.parsed

    @property
    def locations(self) -> list[str]:
        """The names of the external files as the model spells them, in order of first use."""
        return self.parsed.locations

    @property
    def external_files(self) -> dict[str, external.ExternalFile]:
        """Each file of external data, with its size and the ranges of it that no tensor uses."""
        return external.usage(self.binding.source, self.parsed.links)


@register
class OnnxFormat(GraphFormat[Onnx]):
    name = "onnx"
    schema = onnx.File
    suffixes = SUFFIXES[name]
    # `ir_version`, then the key of a field that writers put next. It is only a habit, but it outlasts truncation.
    signature = rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]"
    ReadOptions = options.ReadOptions
    WriteOptions = options.WriteOptions
    model = OnnxModel

    read = staticmethod(read.read)
    describe = staticmethod(metadata.described)
    graph = staticmethod(graph.graph)
    runtime = staticmethod(runtime.runtime)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    castable = staticmethod(precision.castable)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def recognises(self, head: bytes, names: Source) -> bool:
        try:
            return super().recognises(head, names) or "ir_version" in onnx.File.read(names.data, 0, True, False)[0]
        except fields.Malformed:
            return False

    def scales(self, parsed: Onnx) -> Mapping[str, Scaled]:
        return scales.scales(parsed.graph)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        return tensor if old is None else write.stored(tensor, old)
