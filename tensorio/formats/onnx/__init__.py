"""ONNX: a protobuf message, and the files of external data that it names."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorio.adapter.format import Example, Files, GraphFormat, Repaired, Scaled
from tensorio.adapter.graph import Graph
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.adapter.runtime import Runtime
from tensorio.codecs import DType
from tensorio.errors import Finding
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.onnx import external, options, read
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

    def recognises(self, head: bytes, names: Source) -> bool:
        try:
            return super().recognises(head, names) or "ir_version" in onnx.File.read(names.data, 0, True, False)[0]
        except fields.Malformed:
            return False

    def read(self, reader: Reader, options: options.ReadOptions) -> Onnx:
        return read.read(reader, options)

    def describe(self, parsed: Onnx) -> dict[str, Any]:
        from tensorio.formats.onnx import metadata

        return metadata.described(parsed)

    def graph(self, parsed: Onnx) -> Graph:
        from tensorio.formats.onnx import graph

        return graph.graph(parsed)

    def scales(self, parsed: Onnx) -> Mapping[str, Scaled]:
        from tensorio.formats.onnx import scales

        return scales.scales(parsed.graph)

    def runtime(self, parsed: Onnx) -> Runtime:
        from tensorio.formats.onnx import runtime

        return runtime.runtime(parsed)

    def verify(self, parsed: Onnx) -> Iterator[Finding]:
        from tensorio.formats.onnx import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Onnx) -> Repaired:
        from tensorio.formats.onnx import repair

        return repair.repaired(name, parsed)

    def castable(self, parsed: Onnx, dtype: str) -> Collection[str]:
        from tensorio.formats.onnx import precision

        return precision.castable(parsed, dtype)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        from tensorio.formats.onnx import write

        return tensor if old is None else write.stored(tensor, old)

    def write(self, name: str, changes: Changes, base: Onnx | None, options: options.WriteOptions) -> Files:
        from tensorio.formats.onnx import write

        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.onnx import example

        return example.example(draw)
