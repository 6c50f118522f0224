"""What an ONNX graph says: the model's metadata, and what its weights are for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorio.schemas import onnx
from tensorio.schemas.dialects import protobuf
from tensorio.tensor import Role, Tensor

_NODES = protobuf.Search(
    onnx.ModelProto,
    onnx.NodeProto,
    {onnx.NodeProto: ["input", "op_type", "domain", "attribute"], onnx.AttributeProto: ["name", "i"]},
)
_OPERATORS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Gather"}
"""`Gather` gives no role, but takes it from an embedding that a product uses too."""
_KERNEL = ("kd", "kh", "kw")
_BIAS = Role("other", ("out",))


def described(model: protobuf.Record) -> dict[str, Any]:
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


def _type(proto: protobuf.Record | None) -> dict[str, Any]:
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


def roles(model: protobuf.Record, tensors: Mapping[str, Tensor]) -> dict[str, Role]:
    """The weights and biases of convolutions and matrix products. One used in two ways, or named twice, has no role."""
    data, found = protobuf.origin_of(model).data, dict[str, set[Role | None]]()

    def text(outline: protobuf.Outline, field: str) -> str:
        return protobuf.text(data[slice(*outline[field])]) if field in outline else ""

    for node, trail, _, _ in _NODES.find(model):
        operator = text(node, "op_type")
        if operator not in _OPERATORS or text(node, "domain") not in ("", "ai.onnx") or _in_function(trail):
            continue
        inputs = [protobuf.text(data[start:stop]) for start, stop in node.get("input", ())]
        numbers = {text(attribute, "name"): attribute.get("i", 0) for attribute in node.get("attribute", ())}
        rank = len(tensors[inputs[1]].shape) if inputs[1:] and inputs[1] in tensors else 0
        for name, role in zip(inputs, (None, _weight_role(operator, rank, numbers), _BIAS), strict=False):
            found.setdefault(name, set()).add(role)
    unique = {name: uses.pop() for name, uses in found.items() if len(uses) == 1 and f"{name}#2" not in tensors}
    return {name: role for name, role in unique.items() if role}


def _weight_role(operator: str, rank: int, numbers: Mapping[str, int]) -> Role | None:
    kernel, groups = _KERNEL[max(5 - rank, 0) :], numbers.get("group", 1)
    if operator == "Conv":
        return Role("conv", ("out", "in", *kernel), groups)
    if operator == "ConvTranspose":
        return Role("transposed", ("in", "out", *kernel), groups)
    return None if operator == "Gather" else Role("dense", ("out", "in") if numbers.get("transB") else ("in", "out"))


def _in_function(trail: protobuf.Trail) -> bool:
    """A function has names of its own, so its nodes say nothing of the model's tensors."""
    while trail[2]:
        trail = trail[2]
    return trail[0] == "functions"
