"""Unity Sentis, also called Inference Engine."""

from __future__ import annotations

import re

from tensorio.adapter.format import GraphFormat
from tensorio.adapter.options import CastOptions
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.sentis import example, graph, metadata, precision, read, repair, rules, scales, write
from tensorio.formats.sentis.read import Sentis
from tensorio.schemas import sentis
from tensorio.tensor import Tensor


@register
class SentisFormat(GraphFormat[Sentis]):
    """A constant is named for the layer that reads it, such as `Conv_0.weight`."""

    name = "sentis"
    schema = sentis.File
    suffixes = SUFFIXES[name]
    WriteOptions = CastOptions
    quantizer = "`ModelQuantizer.QuantizeWeights` in Unity"

    describe = staticmethod(metadata.describe)
    graph = staticmethod(graph.graph)
    scales = staticmethod(scales.scales)
    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    castable = staticmethod(precision.castable)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def recognises(self, head: bytes, names: Source) -> bool:
        return re.match(read.LEGACY, head, re.DOTALL) is not None or read.starts_with_program(head)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        assert old is not None
        return write.stored(tensor, old)
