"""Unity Barracuda: `.nn` and `.bc`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorio.adapter.format import Example, Files, GraphFormat, Repaired
from tensorio.adapter.graph import Graph
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.errors import Finding
from tensorio.formats import SUFFIXES
from tensorio.formats.barracuda import graph, read, write
from tensorio.formats.barracuda.layers import Layer
from tensorio.formats.barracuda.model import BarracudaModel, build
from tensorio.formats.barracuda.read import Barracuda
from tensorio.schemas import barracuda, fields
from tensorio.tensor import Tensor

__all__ = ["BarracudaModel", "Layer", "build"]


@register
class BarracudaFormat(GraphFormat[Barracuda]):
    """Each dataset is a tensor, with its stored shape."""

    name = "barracuda"
    schema = barracuda.File
    suffixes = SUFFIXES[name]
    signature = rb"[\x10-\x14]\0{7}"
    WriteOptions = CastOptions
    quantizer = "`dtype='float16'`, as Barracuda has no integer weights"
    model = BarracudaModel

    def read(self, reader: Reader, options: object) -> Barracuda:
        return read.read(reader)

    def describe(self, parsed: Barracuda) -> dict[str, Any]:
        return read.described(parsed.container)

    def graph(self, parsed: Barracuda) -> Graph:
        return graph.graph(parsed)

    def verify(self, parsed: Barracuda) -> Iterator[Finding]:
        from tensorio.formats.barracuda import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Barracuda) -> Repaired:
        from tensorio.formats.barracuda import repair

        return repair.repaired(name, parsed)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        if old is not None and old.codec is read.HALF:
            write.require_exact_integers([tensor])
        return super().store(tensor, old, dtype)

    def write(self, name: str, changes: Changes, base: Barracuda | None, options: CastOptions) -> Files:
        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.barracuda import example

        return example.example(draw)
