"""ncnn: a graph in `.param` or `.param.bin`, and its weights in `.bin`."""

from __future__ import annotations

import re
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
from tensorio.formats.ncnn import graph, names, options, read, write
from tensorio.formats.ncnn.layers import Layer
from tensorio.formats.ncnn.model import NcnnModel, build
from tensorio.formats.ncnn.read import Ncnn
from tensorio.formats.ncnn.script import inference_script
from tensorio.schemas import fields, ncnn
from tensorio.tensor import Tensor

Blob, Layout = ncnn.notation.Blob, ncnn.notation.Layout

__all__ = ["Blob", "Layer", "Layout", "NcnnModel", "build", "inference_script"]

_ZIP = b"PK\x03\x04"
"""How the `.bin` of PyTorch or pnnx starts."""


@register
class NcnnFormat(GraphFormat[Ncnn]):
    """Each blob is a tensor called `<layer>.<member>`, with its logical shape."""

    name = "ncnn"
    schema = ncnn.File
    suffixes = SUFFIXES[name]
    signature = read.SIGNATURE
    ReadOptions = options.ReadOptions
    WriteOptions = options.WriteOptions
    quantizer = "ncnn's `ncnn2table` and `ncnn2int8`"
    model = NcnnModel

    def recognises(self, head: bytes, files: Source) -> bool:
        if super().recognises(head, files):
            return True
        # Weights have no signature and other formats use their suffix, so only the graph beside them can tell.
        beside = None if head.startswith(_ZIP) else names.graph_beside(files)
        return beside is not None and re.match(read.SIGNATURE, files.head(beside)) is not None

    def read(self, reader: Reader, options: options.ReadOptions) -> Ncnn:
        return read.read(reader, options)

    def describe(self, parsed: Ncnn) -> dict[str, Any]:
        return graph.described(parsed)

    def graph(self, parsed: Ncnn) -> Graph:
        return graph.graph(parsed)

    def scales(self, parsed: Ncnn) -> Mapping[str, Scaled]:
        from tensorio.formats.ncnn import scales

        return scales.of_model(parsed.plan, parsed.named)

    def runtime(self, parsed: Ncnn) -> Runtime:
        from tensorio.formats.ncnn import runtime

        return runtime.runtime(parsed)

    def verify(self, parsed: Ncnn) -> Iterator[Finding]:
        from tensorio.formats.ncnn import rules

        return rules.findings(parsed)

    def expects_non_finite(self, parsed: Ncnn) -> Collection[str]:
        # The rules look at scales themselves, and a negative index has the bits of a NaN.
        settings = filter(parsed.graph.is_setting, parsed.named)
        return {*parsed.graph.non_finite(), *graph.weight_scales(parsed), *settings}

    def repair(self, name: str, parsed: Ncnn) -> Repaired:
        from tensorio.formats.ncnn import repair

        return repair.repaired(name, parsed)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        if old is not None and not old.codec.is_view:  # a codebook would round the new values
            return tensor.encoded(read.SINGLE)
        return super().store(tensor, old, dtype)

    def castable(self, parsed: Ncnn, dtype: str) -> Collection[str]:
        return {tensor.name for tensor in write.castable(parsed.plan, parsed.tensors)}

    def write(self, name: str, changes: Changes, base: Ncnn | None, options: options.WriteOptions) -> Files:
        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.ncnn import example

        return example.example(draw)
