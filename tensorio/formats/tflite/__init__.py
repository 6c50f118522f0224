"""TensorFlow Lite: one model, or a MediaPipe bundle of them."""

from __future__ import annotations

from collections.abc import Collection

from tensorio.adapter.format import GraphFormat
from tensorio.adapter.graph import Graph
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.tflite import (
    example,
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
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import tflite
from tensorio.tensor import Tensor


@register
class TFLiteFormat(GraphFormat[TFLite]):
    """`metadata` has the inputs, outputs, signatures, operators and associated files."""

    name = "tflite"
    schema = tflite.File
    suffixes = SUFFIXES[name]
    signature = read.SIGNATURE
    WriteOptions = options.WriteOptions

    describe = staticmethod(metadata.describe)
    scales = staticmethod(scales.scales)
    runtime = staticmethod(runtime.runtime)
    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    castable = staticmethod(precision.castable)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def recognises(self, head: bytes, names: Source) -> bool:
        return super().recognises(head, names) or read.is_bundle(head, names.entry)

    def graph(self, parsed: TFLite) -> Graph:
        return graph.graph(parsed, parsed.parts)

    def constants(self, parsed: TFLite) -> Collection[str]:
        """Integers that have a scale are no shapes or indexes."""
        scaled = self.scales(parsed)
        return {name for name in parsed.graph.constants() if name not in scaled or parsed.named[name].size == 1}

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        assert old is not None
        return scales.stored(tensor, old)
