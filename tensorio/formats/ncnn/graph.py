"""A model's layers as a `Graph`, and the facts about ncnn's layers. Those about their blobs are in the layouts."""

from __future__ import annotations

from typing import Any

from tensorio.adapter import graph as facts
from tensorio.adapter.graph import AFTER_FIRST, Graph, Operator, OperatorKind, Parameter
from tensorio.formats.ncnn.layers import Layer, is_binary
from tensorio.formats.ncnn.plan import Stage
from tensorio.formats.ncnn.read import Ncnn
from tensorio.schemas import ncnn
from tensorio.tensor import Role

_ROWS = {
    "MemoryData Split Noop": facts.DECODES,
    "Reshape Crop Permute Flatten Squeeze ExpandDims Slice Tile": facts.MOVES,
    "Concat": facts.JOINS,
    "Interp": OperatorKind(settings=AFTER_FIRST),
    "Embed": OperatorKind(settings=(0,)),  # int32 indices, in the bytes of floats
    "MatMul": OperatorKind(action="product"),
    "Softmax": facts.SOFTMAX,
    "MultiHeadAttention SDPA": OperatorKind(action="attention"),
}
_KINDS = facts.kinds(_ROWS)
_BINARY_OPS = {0: facts.ADDS, 2: facts.MULTIPLIES, 4: facts.SELECTS, 5: facts.SELECTS}
"""By the param `op_type`."""
_PARAMETERS = {"gamma": "scale", "scale": "scale", "slope": "scale", "beta": "bias", "mean": "mean", "var": "variance"}
"""By the first word of a member's name."""


def graph(parsed: Ncnn) -> Graph:
    """A layer's own blobs are its last operands. The `site` of each operator is the index of its layer."""
    layers, operators = parsed.layers(), []
    edges = facts.edge_names({edge: edge for it in layers for edge in (*it.inputs, *it.outputs)}, parsed.named)
    for index, (layer, (_, step)) in enumerate(zip(layers, parsed.plan.steps, strict=True)):
        kind = _kind(layer, step)
        operands, outputs = [*map(edges.get, layer.inputs), *layer.tensors], [edges[it] for it in layer.outputs]
        others = {"numbers": layer.floats(), "attributes": _attributes(layer), "kind": kind, "site": index}
        operators.append(Operator.of(layer.name, layer.type, operands, outputs, **others))
    return Graph(operators, parsed.named)


def _attributes(layer: Layer) -> dict[str, Any]:
    """The params that the layer states, under ncnn's names for them."""
    known = ncnn.types.params_of(layer.type)
    return {known[id].name: value for id, value in layer.params.items() if id in known}


def _kind(layer: Layer, step: Stage) -> OperatorKind:
    if layer.type == "BinaryOp":
        return _BINARY_OPS.get(layer.params.get(0, 0), facts.UNKNOWN)
    kind = _KINDS.get(layer.type, facts.UNKNOWN)
    if layer.type == "MemoryData" or not step.slots:
        return kind
    blobs = dict(enumerate((slot.blob for slot in step.slots), len(layer.inputs)))
    # Calibration found the scales of results, not training.
    settings = [slot for slot, blob in blobs.items() if blob.scales_results]
    parameters = {slot: _parameter(blob, step) for slot, blob in blobs.items() if slot not in settings}
    settings += [slot for slot in range(len(layer.inputs)) if slot in kind.settings]
    return kind._replace(parameters=parameters, settings=settings)


def _parameter(blob: ncnn.notation.Blob, step: Stage) -> Parameter:
    """A packed weight has its role only once it is unpacked."""
    role = role_of(blob, step) if blob.role and not blob.columns else None
    if role and "bias" in blob.member:
        return Parameter("bias", role)
    if role and role.kind == "recurrent":
        return Parameter("recurrent", role)
    if role and step.type in ("Embed", "PReLU"):
        return Parameter("table" if step.type == "Embed" else "slope", role)
    return Parameter(_PARAMETERS.get(blob.member.partition("_")[0], "weight") if role else "weight", role)


def described(parsed: Ncnn) -> dict[str, Any]:
    layers = parsed.layers()
    consumed = {edge for layer in layers for edge in layer.inputs}
    return {
        "form": "binary" if is_binary(parsed.container) else "text",
        "layers": len(layers),
        "edges": int(parsed.container["edge_count"]),
        "inputs": [edge for layer in layers if layer.type == "Input" for edge in layer.outputs],
        "outputs": [edge for layer in layers for edge in layer.outputs if edge not in consumed],
        "custom_layers": parsed.plan.custom_types(),
    }


def role_of(blob: ncnn.notation.Blob, step: Stage) -> Role:
    kind, *axes = blob.role.split()
    return Role(kind, tuple(axes), step.value(blob.groups), blob.gates)


def weight_scales(parsed: Ncnn) -> set[str]:
    layers = parsed.plan.layers
    return {layer.tensors[blob.scales] for layer in layers for _, blob in layer.blobs() if blob.scales in layer.tensors}


def result_scales(parsed: Ncnn) -> set[str]:
    """The scales with which layers turn what they read or write into int8. Calibration found them, not training."""
    return {name for layer in parsed.plan.layers for name, blob in layer.blobs() if blob.scales_results}
