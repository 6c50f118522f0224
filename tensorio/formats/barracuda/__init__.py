"""Unity Barracuda: `.nn` and `.bc`."""

from __future__ import annotations

from typing import Any

from tensorio.adapter.format import GraphFormat
from tensorio.adapter.options import CastOptions
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.formats import SUFFIXES
from tensorio.formats.barracuda import example, graph, read, repair, rules, write
from tensorio.formats.barracuda.layers import Layer
from tensorio.formats.barracuda.model import BarracudaModel, build
from tensorio.formats.barracuda.read import Barracuda
from tensorio.schemas import barracuda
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

    graph = staticmethod(graph.graph)
    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def describe(self, parsed: Barracuda) -> dict[str, Any]:
        return read.described(parsed.container)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        if old is not None and old.codec is read.HALF:
            write.require_exact_integers([tensor])
        return super().store(tensor, old, dtype)
