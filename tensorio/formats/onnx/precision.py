"""Storing float32 weights in 16 bits, each behind a `Cast`, and undoing that. What the model computes in stays.

A tensor keeps its name. It is the `Cast`'s result that gets a new one, which the tensor's readers are given.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from tensorio import codecs
from tensorio.adapter import casting
from tensorio.adapter.format import needs_integers
from tensorio.adapter.names import unique_names
from tensorio.errors import Error
from tensorio.formats.onnx import scales
from tensorio.formats.onnx.moving import CODES, Edits
from tensorio.formats.onnx.options import WriteOptions
from tensorio.formats.onnx.read import Onnx, SparseSite
from tensorio.formats.onnx.scopes import Node, Scope, Value
from tensorio.schemas import onnx, protobuf
from tensorio.tensor import Tensor

_FIRST_OPSET = {"float16": 6, "bfloat16": 13}
"""The narrow types, and the first operator set whose `Cast` takes each."""
_LEAST_VALUES = 256
"""A smaller tensor would save little more than its `Cast` takes."""
_FLOAT = CODES["float32"]
_TO = {"name": "to", "i": _FLOAT, "type": onnx.ATTRIBUTE_TYPES["i"]}


def castable(parsed: Onnx, dtype: str) -> dict[str, Value]:
    """The weights that a request for `dtype` changes, by name."""
    # Dynamic quantization applies its scales with a plain `Mul`.
    parameters = {name for scaled in scales.scales(parsed.graph).values() for name in scaled.parameters}
    names = casting.castable(parsed.graph, dtype, lambda it: it.size >= _LEAST_VALUES and it.name not in parameters)
    dense = _dense_values(parsed)
    return {name: dense[name] for name in names if name in dense}


def _dense_values(parsed: Onnx) -> dict[str, Value]:
    """The tensors that an edge names, but for the sparse ones."""
    return {it.edge: it for it in parsed.scopes.stored if it.tensor and not isinstance(it.tensor.site, SparseSite)}


def _dequantized(parsed: Onnx, tensors: list[Tensor], spared: Collection[str]) -> dict[Value, Tensor]:
    """The floats for each quantized weight. Only `DequantizeLinear` can do without the integers."""
    graph, scaled, found = parsed.graph, scales.scales(parsed.graph), {}
    if scaled and any(parsed.named[tensor.name] is not tensor for tensor in tensors):
        raise Error("edits cannot be saved along with dequantizing; save them first")
    for value in parsed.scopes.stored:
        if (tensor := value.tensor) is None or tensor.name not in scaled or tensor.name in spared:
            continue
        gives_floats = all(
            operator.type == "DequantizeLinear"
            and operator.site.integer("output_dtype") in (0, _FLOAT)
            and (scale := graph.source(operator.operand(1)))
            and scale.codec.dtype_name == "float32"
            for operator, _ in graph.uses(value.edge)
        )
        if not gives_floats or isinstance(tensor.site, SparseSite) or value.edge in graph.inputs | graph.outputs:
            raise needs_integers("onnx")
        found[value] = scaled[tensor.name].values
        found[value].site = tensor.site
    return found


def recast(parsed: Onnx, tensors: list[Tensor], options: WriteOptions) -> tuple[protobuf.Record, Edits]:
    """A new `ModelProto` with the `Cast`s that the options need, and the edits that go with it."""
    dtype = "float32" if options.dtype is None else codecs.name_of(codecs.dtype_of(options.dtype))
    if dtype != "float32" and dtype not in _FIRST_OPSET:
        raise Error(
            f"an ONNX model's weights can be stored as float16, bfloat16 or float32, but not as {dtype}. "
            "To cast the weights alone, convert to .safetensors or .npz"
        )
    spared = casting.kept(tensors, options)
    asked = {} if options.dtype is None else castable(parsed, dtype)
    chosen = {name: value for name, value in asked.items() if name not in spared}
    floats = _dequantized(parsed, tensors, spared) if options.dequantize else {}
    chosen |= {tensor.name: value for value, tensor in floats.items()}
    model = protobuf.as_read(parsed.as_read)
    if chosen:
        _check_support(model, dtype)
        rewiring = _Rewiring(parsed, model)
        rewiring.cast_instead(floats)
        if dtype == "float32":
            rewiring.remove_casts(chosen.values())
        else:
            rewiring.add_casts([v for name, v in chosen.items() if parsed.named[name].codec.dtype_name == "float32"])
        rewiring.finish(dict.fromkeys(chosen.values(), CODES[dtype]))
    storage = codecs.storage(dtype)
    new = [floats.get(chosen[old.name], old).encoded(storage) if old.name in chosen else old for old in tensors]
    return model, [(parsed.named[tensor.name], tensor) for tensor in new if parsed.named[tensor.name] is not tensor]


def _check_support(model: protobuf.Record, dtype: str) -> None:
    if "training_info" in model:
        raise Error("the precision of a model with training steps cannot be changed, as they write to its weights")
    if dtype == "bfloat16" and model.ir_version < 4:
        raise Error(f"bfloat16 needs IR version 4, and this model has {model.ir_version}")
    version = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    if version < _FIRST_OPSET.get(dtype, 0):
        has = f"has operator set {version}" if version else "does not use the standard operators"
        raise Error(f"a Cast from {dtype} needs operator set {_FIRST_OPSET[dtype]}, and this model {has}")


class _Rewiring:
    """Changes to the nodes of `model`, a fresh record of the bytes that `graph` describes."""

    def __init__(self, parsed: Onnx, model: protobuf.Record) -> None:
        self._graph, self._scopes = parsed.graph, parsed.scopes
        self._records = [scope.record(model) for scope in self._scopes.scopes]
        self._added: dict[int, dict[int, list[object]]] = defaultdict(lambda: defaultdict(list))
        """For each scope, the new nodes that go before the node of each index."""
        self._removed: dict[int, set[int]] = defaultdict(set)
        self._gone: set[Value] = set()

    def _uses(self, value: Value) -> list[tuple[Node, int]]:
        return [(operator.site, slot) for operator, slot in self._graph.uses(value.edge)]

    def add_casts(self, weights: list[Value]) -> None:
        taken = list({name for scope in self._scopes.scopes for name in scope.values})
        names = unique_names([*taken, *(f"{value.name}_float32" for value in weights)])
        for value, name in zip(weights, names[len(taken) :], strict=True):
            cast = {"input": [value.name], "output": [name], "op_type": "Cast", "attribute": [_TO]}
            self._added[value.scope][self._first_use(value)].append(cast)
            self._rename_uses(value, name)

    def cast_instead(self, weights: Iterable[Value]) -> None:
        """Turn the nodes that dequantize these weights into `Cast`s."""
        for node, _ in (reader for value in weights for reader in self._uses(value)):
            record = self._records[node.scope].node[node.index]
            record.op_type, record.domain, record.input, record.attribute = "Cast", "", [record.input[0]], [_TO]

    def _first_use(self, value: Value) -> int:
        """The index of the first node of a value's scope that reads it, itself or in a subgraph."""
        indexes = [self._scopes.enclosing(node, value.scope).index for node, _ in self._uses(value)]
        return min(indexes, default=len(self._records[value.scope].node))

    def remove_casts(self, weights: Iterable[Value]) -> None:
        for value in weights:
            for cast, _ in self._uses(value):
                results = [result for result in cast.outputs if result]
                readers = [node for result in results for node, _ in self._uses(result)]
                is_hidden = any(self._scopes.scopes[node.scope].find(value.name) is not value for node in readers)
                if is_hidden or any(result.is_output for result in results):
                    continue  # its result's name is needed, and a cast from float32 to float32 does no harm
                self._removed[cast.scope].add(cast.index)
                self._gone.update(results)
                for result in results:
                    self._rename_uses(result, value.name)

    def _rename_uses(self, value: Value, name: str) -> None:
        for node, slot in self._uses(value):
            self._records[node.scope].node[node.index].input[slot] = name

    def finish(self, types: Mapping[Value, int]) -> None:
        """Put the nodes in place, and have every description of these values state their new `types`."""
        for number, (scope, record) in enumerate(zip(self._scopes.scopes, self._records, strict=True)):
            added, removed = self._added[number], self._removed[number]
            if added or removed:
                nodes: list[object] = []
                for index, node in enumerate(record.node):
                    nodes += added.get(index, ())
                    if index not in removed:
                        nodes.append(node)
                record.node = nodes + added[len(record.node)]
            for info in [*record.input, *record.value_info] if number == 0 else record.value_info:
                if (value := _described(scope, info)) and value in types and info.type and info.type.tensor_type:
                    info.type.tensor_type.elem_type = types[value]
            if self._gone:
                record.value_info = [info for info in record.value_info if _described(scope, info) not in self._gone]


def _described(scope: Scope, info: protobuf.Record) -> Value | None:
    return scope.find(info.name)
