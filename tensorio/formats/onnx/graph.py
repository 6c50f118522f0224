"""What an ONNX graph says: the model's metadata, and what its weights are for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorio.schemas import onnx
from tensorio.schemas.fields.protobuf_records import Record, origin_of
from tensorio.schemas.fields.protobuf_search import Search, Trail
from tensorio.schemas.fields.protobuf_wire import text
from tensorio.tensor import Role, Tensor

_NODES = Search(
    onnx.ModelProto,
    onnx.NodeProto,
    {onnx.NodeProto: ["input", "op_type", "domain", "attribute"], onnx.AttributeProto: ["name", "i"]},
)
_KERNEL = ("kd", "kh", "kw")
_BIAS = Role("other", ("out",))


def described(model: Record) -> dict[str, Any]:
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer} if model.ir_version < 4 else ()
    plain = ("ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string")
    return {
        **{name: model[name] for name in plain},
        "opsets": {entry.domain or "ai.onnx": entry.version for entry in model.opset_import},
        "graph_name": graph.name,
        "inputs": [{"name": value.name, **_type(value.type)} for value in graph.input if value.name not in constants],
        "outputs": [{"name": value.name, **_type(value.type)} for value in graph.output],
        "properties": {entry.key: entry.value for entry in model.metadata_props},
    }


def _type(proto: Record | None) -> dict[str, Any]:
    """For a tensor its dtype and shape, where None is an unknown length or rank. For other values, their kind."""
    kinds = [name for name in proto or () if name.endswith("_type")]
    if proto is None or not kinds:
        return {}
    if "tensor" not in kinds[0]:
        return {"type": kinds[0].removesuffix("_type")}
    tensor = proto[kinds[0]]
    shape = tensor.shape and [
        dim.dim_value if "dim_value" in dim else dim.dim_param or None for dim in tensor.shape.dim
    ]
    return {"dtype": onnx.DATA_TYPES.get(tensor.elem_type, (None, None))[1], "shape": shape}


def roles(model: Record, tensors: Mapping[str, Tensor]) -> dict[str, Role]:
    """The weights and biases of convolutions and `Gemm`s. One that is used in two ways, or named twice, has no role."""
    data, found = origin_of(model).data, dict[str, set[Role]]()
    for node, trail, _, _ in _NODES.find(model):
        operator = data[slice(*node.get("op_type", (0, 0)))]
        if operator not in (b"Conv", b"ConvTranspose", b"Gemm") or _in_function(trail):
            continue
        inputs = [text(data[start:stop]) for start, stop in node.get("input", ())][1:]
        if data[slice(*node.get("domain", (0, 0)))] not in (b"", b"ai.onnx") or not inputs or inputs[0] not in tensors:
            continue
        numbers = {text(data[slice(*a.get("name", (0, 0)))]): a.get("i", 0) for a in node.get("attribute", ())}
        kernel, groups = _KERNEL[max(5 - len(tensors[inputs[0]].shape), 0) :], numbers.get("group", 1)
        if operator == b"Gemm":
            role = Role("dense", ("out", "in") if numbers.get("transB") else ("in", "out"))
        elif operator == b"Conv":
            role = Role("conv", ("out", "in", *kernel), groups)
        else:
            role = Role("transposed", ("in", "out", *kernel), groups)
        for name, use in zip(inputs, (role, _BIAS), strict=False):
            found.setdefault(name, set()).add(use)
    return {name: uses.pop() for name, uses in found.items() if len(uses) == 1 and f"{name}#2" not in tensors}


def _in_function(trail: Trail) -> bool:
    """A function has names of its own, so its nodes say nothing of the model's tensors."""
    while trail[2]:
        trail = trail[2]
    return trail[0] == "functions"
