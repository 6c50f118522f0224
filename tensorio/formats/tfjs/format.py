"""The `Format` of TensorFlow.js. It is not in `__init__`, since the package's public functions need it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any, cast

from tensorio.adapter.format import Example, Files, GraphFormat, Repaired
from tensorio.adapter.graph import Graph, Operator
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.errors import Finding
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.tfjs import options, read
from tensorio.formats.tfjs.read import Tfjs
from tensorio.model import Model
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor

_MANIFEST = rb'\[\s*\{.*?"(paths|weights)"\s*:'
_OBJECT = rb'\{.*?"(weightsManifest"\s*:|modelTopology"\s*:|tensorflowjs_models\\?/)'


class TfjsModel(Model):
    """`metadata` holds the keys of `model.json` other than the manifest and the `topology`.

    If there is no topology, tensors can be added and removed.
    """

    @property
    def topology(self) -> Any:
        """`modelTopology`, or None. Changes within it are saved."""
        return cast(Tfjs, self.binding.parsed).topology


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

    def recognises(self, head: bytes, names: Source) -> bool:
        return read.is_storage_item(names) or super().recognises(head, names)

    def read(self, reader: Reader, options: options.ReadOptions) -> Tfjs:
        return read.read(reader, options)

    def describe(self, parsed: Tfjs) -> dict[str, Any]:
        return {key: value for key, value in parsed.keys.items() if key not in read.MODEL_KEYS}

    def graph(self, parsed: Tfjs) -> Graph:
        from tensorio.formats.tfjs import graph

        return graph.graph(parsed.topology, parsed.named)

    def operators(self, parsed: Tfjs) -> Iterable[Operator]:
        """A frozen graph has an `Identity` after every weight. Those are left out."""
        return [operator for operator in parsed.graph.operators if not (operator.kind.decodes and operator.weights)]

    def constants(self, parsed: Tfjs) -> Collection[str]:
        from tensorio.formats.tfjs import graph

        # Integers may be stored quantized, and a graph model has no integer weights.
        tensors = parsed.tensors if graph.is_graph(parsed.topology) else ()
        return parsed.graph.constants() | {it.name for it in tensors if it.site["dtype"] in ("int32", "bool", "string")}

    def verify(self, parsed: Tfjs) -> Iterator[Finding]:
        from tensorio.formats.tfjs import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Tfjs) -> Repaired:
        from tensorio.formats.tfjs import repair

        return repair.repaired(self, name, parsed)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        from tensorio.formats.tfjs import encoding

        return encoding.assigned(tensor, old)

    def write(self, name: str, changes: Changes, base: Tfjs | None, options: options.WriteOptions) -> Files:
        from tensorio.formats.tfjs import write

        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.tfjs import example

        return example.example(draw)
