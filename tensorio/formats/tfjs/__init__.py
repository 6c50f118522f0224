"""TensorFlow.js: layers models, graph models, bare manifests and a browser's local storage."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from tensorio.adapter.format import GraphFormat, Repaired
from tensorio.adapter.graph import Graph, Operator
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.tfjs import encoding, example, graph, options, read, repair, rules, write
from tensorio.formats.tfjs.model import (
    TfjsModel,
    artifacts_info,
    decode_weights,
    encode_weights,
    from_local_storage,
    to_local_storage,
)
from tensorio.formats.tfjs.read import Tfjs
from tensorio.schemas import tfjs
from tensorio.tensor import Tensor

__all__ = ["TfjsModel", "artifacts_info", "decode_weights", "encode_weights", "from_local_storage", "to_local_storage"]

_MANIFEST = rb'\[\s*\{.*?"(paths|weights)"\s*:'
_OBJECT = rb'\{.*?"(weightsManifest"\s*:|modelTopology"\s*:|tensorflowjs_models\\?/)'


@register
class TfjsFormat(GraphFormat[Tfjs]):
    name = "tfjs"
    schema = tfjs.File
    suffixes = SUFFIXES[name]
    signature = rb"(\xef\xbb\xbf)?\s*(%s|%s)" % (_MANIFEST, _OBJECT)
    ReadOptions = options.ReadOptions
    WriteOptions = options.WriteOptions
    metadata_editable = True
    model = TfjsModel

    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def recognises(self, head: bytes, names: Source) -> bool:
        return read.is_storage_item(names) or super().recognises(head, names)

    def describe(self, parsed: Tfjs) -> dict[str, Any]:
        return {key: value for key, value in parsed.keys.items() if key not in read.MODEL_KEYS}

    def graph(self, parsed: Tfjs) -> Graph:
        return graph.graph(parsed.topology, parsed.named)

    def operators(self, parsed: Tfjs) -> Iterable[Operator]:
        """A frozen graph has an `Identity` after every weight. Those are left out."""
        return [operator for operator in parsed.graph.operators if not (operator.kind.decodes and operator.weights)]

    def constants(self, parsed: Tfjs) -> Collection[str]:
        # Integers may be stored quantized, and a graph model has no integer weights.
        tensors = parsed.tensors if graph.is_graph(parsed.topology) else ()
        return parsed.graph.constants() | {it.name for it in tensors if it.site["dtype"] in ("int32", "bool", "string")}

    def repair(self, name: str, parsed: Tfjs) -> Repaired:
        return repair.repaired(self, name, parsed)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        return encoding.assigned(tensor, old)
