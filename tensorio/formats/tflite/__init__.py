"""TensorFlow Lite: one model, or a MediaPipe bundle of them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorio.adapter.format import Example, Files, GraphFormat, Repaired, Scaled, needs_graph
from tensorio.adapter.graph import Graph
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.adapter.runtime import Runtime
from tensorio.codecs import DType
from tensorio.errors import Finding
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.tflite import graph, options, read
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import fields, tflite
from tensorio.tensor import Tensor


@register
class TFLiteFormat(GraphFormat[TFLite]):
    """`metadata` has the inputs, outputs, signatures, operators and associated files."""

    name = "tflite"
    schema = tflite.File
    suffixes = SUFFIXES[name]
    signature = read.SIGNATURE
    WriteOptions = options.WriteOptions

    def recognises(self, head: bytes, names: Source) -> bool:
        return super().recognises(head, names) or read.is_bundle(head, names.entry)

    def read(self, reader: Reader, options: object) -> TFLite:
        return read.read(reader)

    def describe(self, parsed: TFLite) -> dict[str, Any]:
        from tensorio.formats.tflite import metadata

        return metadata.describe(parsed)

    def graph(self, parsed: TFLite) -> Graph:
        return graph.graph(parsed, parsed.parts)

    def constants(self, parsed: TFLite) -> Collection[str]:
        """Integers that have a scale are no shapes or indexes."""
        scaled = self.scales(parsed)
        return {name for name in parsed.graph.constants() if name not in scaled or parsed.named[name].size == 1}

    def scales(self, parsed: TFLite) -> Mapping[str, Scaled]:
        from tensorio.formats.tflite import scales

        return scales.scales(parsed)

    def runtime(self, parsed: TFLite) -> Runtime:
        from tensorio.formats.tflite import runtime

        return runtime.runtime(parsed)

    def verify(self, parsed: TFLite) -> Iterator[Finding]:
        from tensorio.formats.tflite import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: TFLite) -> Repaired:
        from tensorio.formats.tflite import repair

        return repair.repaired(name, parsed)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        from tensorio.formats.tflite import scales

        assert old is not None
        return scales.stored(tensor, old)

    def castable(self, parsed: TFLite, dtype: str) -> Collection[str]:
        from tensorio.formats.tflite import precision

        return precision.castable(parsed, dtype)

    def write(self, name: str, changes: Changes, base: TFLite | None, options: options.WriteOptions) -> Files:
        from tensorio.formats.tflite import write

        if base is None:
            raise needs_graph(self.name)
        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.tflite import example

        return example.example(draw)
