"""Storing weights in fewer bits, each behind a `Cast` or a `DequantizeLinear`, and undoing that.

What the model computes in stays. A tensor keeps its name: it is the decoder's result that gets a new one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from itertools import count
from typing import Any, NamedTuple

from tensorio import codecs
from tensorio.adapter import casting, quantizing
from tensorio.adapter.format import needs_integers
from tensorio.adapter.quantizing import Quantized
from tensorio.errors import Error
from tensorio.formats.onnx import opsets, scales
from tensorio.formats.onnx.moving import CODES, Edits
from tensorio.formats.onnx.options import QUANTIZATIONS, WriteOptions
from tensorio.formats.onnx.read import Onnx, SparseSite
from tensorio.formats.onnx.scopes import Node, Value
from tensorio.schemas import onnx, protobuf
from tensorio.tensor import Tensor

_FIRST_OPSET = {"float16": 6, "bfloat16": 13}
"""The narrow types, and the first operator set whose `Cast` takes each."""
_LEAST_VALUES = 256
"""A smaller tensor would save little more than its `Cast` takes."""


class _WeightChange(NamedTuple):
    """How a weight is to be stored, and the dtype in which the graph computes with it."""

    stored: Tensor
    computed: str = "float32"
    quantized: Quantized | None = None


def castable(parsed: Onnx, dtype: str) -> list[str]:
    """The weights that a request for `dtype` changes."""
    # Dynamic quantization applies its scales with a plain `Mul`.
    parameters = {name for scaled in scales.scales(parsed.graph).values() for name in scaled.parameters}
    names = casting.castable(parsed.graph, dtype, lambda it: it.size >= _LEAST_VALUES and it.name not in parameters)
    dense = _dense_values(parsed)
    return [name for name in names if name in dense]


def _dense_values(parsed: Onnx) -> dict[str, Value]:
    """The tensors that an edge names, but for the sparse ones."""
    return {it.edge: it for it in parsed.scopes.stored if it.tensor and not isinstance(it.tensor.site, SparseSite)}


def recast(parsed: Onnx, tensors: list[Tensor], options: WriteOptions) -> tuple[protobuf.Record, Edits]:
    """A new `ModelProto` with the decoders that the options need, and the edits that go with it."""
    dtype = "float32" if options.dtype is None else codecs.name_of(codecs.dtype_of(options.dtype))
    if dtype != "float32" and dtype not in _FIRST_OPSET:
        hint = f"For integers beside a scale, pass `quantize={dtype!r}`. " if dtype in QUANTIZATIONS else ""
        raise Error(
            f"an ONNX model's weights can be stored as float16, bfloat16 or float32, but not as {dtype} alone. "
            f"{hint}To cast the weights alone, convert to .safetensors or .npz"
        )
    named, spared = {tensor.name: tensor for tensor in tensors}, casting.kept(tensors, options)
    asked = [] if options.dtype is None else castable(parsed, dtype)
    changes = {name: _WeightChange(named[name].encoded(codecs.storage(dtype))) for name in asked if name not in spared}
    if options.dequantize:
        changes |= _dequantized(parsed, tensors, spared, dtype)
    changes |= _quantized(parsed, tensors, options)
    model = protobuf.as_read(parsed.as_read)
    if changes:
        _Rewiring(parsed, model).apply(changes)
    named |= {name: change.stored for name, change in changes.items()}
    return model, [(parsed.named[name], new) for name, new in named.items() if parsed.named[name] is not new]


def _dequantized(parsed: Onnx, tensors: list[Tensor], spared: Collection[str], dtype: str) -> dict[str, _WeightChange]:
    """The floats for each quantized weight. Only `DequantizeLinear` can do without the integers."""
    graph, scaled, dense, found = parsed.graph, scales.scales(parsed.graph), _dense_values(parsed), {}
    if scaled and any(parsed.named[tensor.name] is not tensor for tensor in tensors):
        raise Error("edits cannot be saved along with dequantizing; save them first")
    for name in filter(lambda name: name not in spared, scaled):
        computed = graph.tensors[scaled[name].parameters[0]].codec.dtype_name  # that of the scale
        gives_floats = all(
            operator.type == "DequantizeLinear" and operator.site.integer("output_dtype") in (0, CODES[computed])
            for operator, _ in graph.uses(name)
        )
        is_private = name in dense and name not in graph.inputs and name not in graph.outputs
        if not (gives_floats and is_private and computed in ("float32", *_FIRST_OPSET)):
            raise needs_integers("onnx")
        stored = scaled[name].values.encoded(codecs.storage(dtype if computed == "float32" else computed))
        stored.site = graph.tensors[name].site
        found[name] = _WeightChange(stored, computed)
    return found


def _quantized(parsed: Onnx, tensors: list[Tensor], options: WriteOptions) -> dict[str, _WeightChange]:
    dense = _dense_values(parsed)

    def computes_in(tensor: Tensor) -> str | None:
        dtype = "float32" if _is_widened(parsed, tensor) else tensor.codec.dtype_name
        return dtype if tensor.name in dense and dtype in ("float32", "float16") else None

    plan = quantizing.planned(parsed.graph, tensors, options, QUANTIZATIONS, computes_in)
    return {name: _WeightChange(it.codes, it.scales.codec.dtype_name, it) for name, it in plan.items()}


def _is_widened(parsed: Onnx, tensor: Tensor) -> bool:
    """Whether a tensor is stored in 16 bits, and only `Cast`s to float32 read it."""
    actions = {use.kind.action for use in parsed.graph.uses(tensor.name)}
    return tensor.codec.dtype_name in _FIRST_OPSET and actions == {"widen"}


def _require_cast(model: protobuf.Record, dtype: str, version: int) -> None:
    if dtype == "bfloat16" and model.ir_version < 4:
        raise Error(f"bfloat16 needs IR version 4, and this model has {model.ir_version}")
    if version < _FIRST_OPSET.get(dtype, 0):
        has = f"has operator set {version}" if version else "does not use the standard operators"
        raise Error(f"a Cast from {dtype} needs operator set {_FIRST_OPSET[dtype]}, and this model {has}")


def _first_opset(change: _WeightChange) -> int:
    """Of a `DequantizeLinear` with such scales: for channels, in float16, or for blocks."""
    if change.quantized is None:
        return 0
    return 21 if change.quantized.block else 19 if change.computed == "float16" else 13


class _Rewiring:
    """Changes to the nodes of `model`, a fresh record of the bytes that were parsed."""

    def __init__(self, parsed: Onnx, model: protobuf.Record) -> None:
        self._parsed, self._model, self._scopes = parsed, model, parsed.scopes
        self._records = [scope.record(model) for scope in self._scopes.scopes]
        self._taken = {name for scope in self._scopes.scopes for name in scope.values}
        self._added: dict[int, dict[int, list[object]]] = defaultdict(lambda: defaultdict(list))
        """For each scope, the new nodes that go before the node of each index."""
        self._initializers: dict[int, list[object]] = defaultdict(list)
        """For each scope, the new ones."""
        self._removed: set[Node] = set()
        self._replaced: set[Node] = set()
        """The decoders that no longer read their scales."""
        self._gone: set[Value | None] = set()

    def apply(self, changes: dict[str, _WeightChange]) -> None:
        parsed, values = self._parsed, _dense_values(self._parsed)
        if "training_info" in self._model:
            raise Error("the precision of a model with training steps cannot be changed, as they write to its weights")
        version, needed = opsets.version_of(self._model), max(map(_first_opset, changes.values()))
        for dtype in {change.stored.codec.dtype_name for change in changes.values()}:
            _require_cast(self._model, dtype, max(version, needed))
        for name, change in changes.items():
            old = parsed.named[name]
            # Any other tensor that changes is read by decoders alone.
            if old.codec.dtype_name == change.computed:
                self._add_decoder(values[name], change)
            else:
                self._replace_decoders(values[name], change)
        if needed and (needed > version or self._model.ir_version < 4):
            nodes = [(node, self._record(node)) for node in self._scopes.nodes if node not in self._replaced]
            opsets.raise_to(needed, parsed, self._model, nodes, self._add_before)
        self._drop_unused_scales()
        self._finish({values[name]: CODES[change.stored.codec.dtype_name] for name, change in changes.items()})

    def _record(self, node: Node) -> protobuf.Record:
        record: protobuf.Record = self._records[node.scope].node[node.index]
        return record

    def _uses(self, value: Value) -> list[tuple[Node, int]]:
        return [(operator.site, slot) for operator, slot in self._parsed.graph.uses(value.edge)]

    def _new_name(self, wish: str) -> str:
        names = (f"{wish}#{number}" if number > 1 else wish for number in count(1))
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def _add_before(self, node: Node, type: str, inputs: list[str], attributes: list[object]) -> str:
        name = self._new_name(f"{node.name}_{type}")
        added = {"input": inputs, "output": [name], "op_type": type, "attribute": attributes}
        self._added[node.scope][node.index].append(added)
        return name

    def _add_at_first_use(self, value: Value, node: dict[str, Any]) -> None:
        """Put a node before the first of a value's scope that reads the value, itself or in a subgraph."""
        indexes = [self._scopes.enclosing(consumer, value.scope).index for consumer, _ in self._uses(value)]
        self._added[value.scope][min(indexes, default=len(self._records[value.scope].node))].append(node)

    def _decoder(self, value: Value, change: _WeightChange) -> dict[str, Any]:
        """The fields of the node that decodes a weight. Its scales are added to the model."""
        if change.quantized is None:
            return {
                "input": [value.name],
                "op_type": "Cast",
                "attribute": [opsets.integer("to", CODES[change.computed])],
            }
        _, scales, axis, block = change.quantized
        name = self._new_name(f"{value.name}_scale")
        message = {"dims": scales.shape, "data_type": CODES[change.computed], "name": name, "raw_data": scales.payload}
        if value.producer is None:
            self._initializers[value.scope].append(message)
        else:  # a function can have no initializer
            attribute = {"name": "value", "t": message, "type": onnx.ATTRIBUTE_TYPES["t"]}
            self._add_at_first_use(value, {"output": [name], "op_type": "Constant", "attribute": [attribute]})
        attributes = [opsets.integer("axis", axis), *([opsets.integer("block_size", block)] if block else [])]
        return {"input": [value.name, name], "op_type": "DequantizeLinear", "attribute": attributes}

    def _add_decoder(self, value: Value, change: _WeightChange) -> None:
        name = self._new_name(f"{value.name}_{change.computed}")
        self._add_at_first_use(value, self._decoder(value, change) | {"output": [name]})
        self._rename_uses(value, name)

    def _replace_decoders(self, value: Value, change: _WeightChange) -> None:
        decoder = self._decoder(value, change)
        for node, _ in self._uses(value):
            self._replaced.add(node)
            results = [result for result in node.outputs if result]
            consumers = [consumer for result in results for consumer, _ in self._uses(result)]
            is_hidden = any(self._scopes.scopes[it.scope].find(value.name) is not value for it in consumers)
            # Where its result's name is needed, a `Cast` to the same type does no harm.
            is_needed = is_hidden or any(result.is_output for result in results)
            if change.stored.codec.dtype_name == change.computed and not is_needed:
                self._removed.add(node)
                self._gone.update(results)
                for result in results:
                    self._rename_uses(result, value.name)
            else:
                record = self._record(node)
                del record.domain
                record.op_type, record.input, record.attribute = (
                    decoder[it] for it in ("op_type", "input", "attribute")
                )

    def _rename_uses(self, value: Value, name: str) -> None:
        for node, slot in self._uses(value):
            self._record(node).input[slot] = name

    def _drop_unused_scales(self) -> None:
        graph = self._parsed.graph
        for value in {value for node in self._replaced for value in node.inputs[1:] if value and value.tensor}:
            is_public = value.is_input or value.is_output
            if not is_public and all(use.operator.site in self._replaced for use in graph.uses(value.edge)):
                self._gone.add(value)
                if value.producer is not None:
                    self._removed.add(self._scopes.nodes[value.producer])

    def _finish(self, types: dict[Value, int]) -> None:
        """Put the nodes in place, and have every description of these values state their new `types`."""
        for number, (scope, record) in enumerate(zip(self._scopes.scopes, self._records, strict=True)):
            added = self._added[number]
            if added or not self._removed.isdisjoint(scope.nodes):
                nodes: list[object] = []
                for node in scope.nodes:
                    nodes += added.get(node.index, ())
                    if node not in self._removed:
                        nodes.append(self._record(node))
                record.node = nodes + added[len(scope.nodes)]
            for info in [*record.input, *record.value_info] if number == 0 else record.value_info:
                if (value := scope.find(info.name)) in types and info.type and info.type.tensor_type:
                    info.type.tensor_type.elem_type = types[value]
            for field in ("value_info", "initializer") if self._gone else ():
                if field in record:
                    record[field] = [item for item in record[field] if scope.find(item.name) not in self._gone]
            if self._initializers[number]:
                record.initializer = [*record.initializer, *self._initializers[number]]
