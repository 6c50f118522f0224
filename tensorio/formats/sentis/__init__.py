"""Unity Sentis, also called Inference Engine."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorio.adapter.format import Example, Files, GraphFormat, Repaired, Scaled, needs_graph
from tensorio.adapter.graph import Graph
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.errors import Finding
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.sentis import graph, metadata, read, scales
from tensorio.formats.sentis.read import Sentis
from tensorio.schemas import fields, sentis
from tensorio.tensor import Tensor


@register
class SentisFormat(GraphFormat[Sentis]):
    """A constant is named for the layer that reads it, such as `Conv_0.weight`."""

    name = "sentis"
    schema = sentis.File
    suffixes = SUFFIXES[name]
    WriteOptions = CastOptions
    quantizer = "`ModelQuantizer.QuantizeWeights` in Unity"

    def recognises(self, head: bytes, names: Source) -> bool:
        return re.match(read.LEGACY, head, re.DOTALL) is not None or read.starts_with_program(head)

    def read(self, reader: Reader, options: object) -> Sentis:
        return read.read(reader)

    def describe(self, parsed: Sentis) -> dict[str, Any]:
        return metadata.describe(parsed)

    def graph(self, parsed: Sentis) -> Graph:
        return graph.graph(parsed)

    def scales(self, parsed: Sentis) -> Mapping[str, Scaled]:
        return scales.scales(parsed)

    def verify(self, parsed: Sentis) -> Iterator[Finding]:
        from tensorio.formats.sentis import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Sentis) -> Repaired:
        from tensorio.formats.sentis import repair

        return repair.repaired(name, parsed)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        from tensorio.formats.sentis import write

        assert old is not None
        return write.stored(tensor, old)

    def castable(self, parsed: Sentis, dtype: str) -> Collection[str]:
        from tensorio.formats.sentis import precision

        return precision.castable(parsed, dtype)

    def write(self, name: str, changes: Changes, base: Sentis | None, options: CastOptions) -> Files:
        from tensorio.formats.sentis import write

        if base is None:
            raise needs_graph(self.name)
        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.sentis import example

        return example.example(draw)
