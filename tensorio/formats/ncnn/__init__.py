"""ncnn: a graph in `.param` or `.param.bin`, and its weights in `.bin`."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from tensorio.adapter.format import GraphFormat, Scaled
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.ncnn import example, graph, names, options, read, repair, rules, runtime, scales, write
from tensorio.formats.ncnn.layers import Layer
from tensorio.formats.ncnn.model import NcnnModel, build
from tensorio.formats.ncnn.read import Ncnn
from tensorio.formats.ncnn.script import inference_script
from tensorio.schemas import ncnn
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

    read = staticmethod(read.read)
    describe = staticmethod(graph.described)
    graph = staticmethod(graph.graph)
    runtime = staticmethod(runtime.runtime)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def recognises(self, head: bytes, files: Source) -> bool:
        if super().recognises(head, files):
            return True
        # Weights have no signature and other formats use their suffix, so only the graph beside them can tell.
        beside = None if head.startswith(_ZIP) else names.graph_beside(files)
        return beside is not None and re.match(read.SIGNATURE, files.head(beside)) is not None

    def scales(self, parsed: Ncnn) -> Mapping[str, Scaled]:
        return scales.of_model(parsed.plan, parsed.named)

    def expects_non_finite(self, parsed: Ncnn) -> Collection[str]:
        # The rules look at scales themselves, and a negative index has the bits of a NaN.
        settings = filter(parsed.graph.is_setting, parsed.named)
        return {*parsed.graph.non_finite(), *graph.weight_scales(parsed), *settings}

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        if old is not None and not old.codec.is_view:  # a codebook would round the new values
            return tensor.encoded(read.SINGLE)
        return super().store(tensor, old, dtype)

    def castable(self, parsed: Ncnn, dtype: str) -> Collection[str]:
        return {tensor.name for tensor in write.castable(parsed.plan, parsed.tensors)}
