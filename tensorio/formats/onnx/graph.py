"""A model's nodes as a `Graph`, and the facts about ONNX's operators."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from tensorio.adapter import graph as facts
from tensorio.adapter.graph import AFTER_FIRST, BIAS, EVERY_SLOT, NORM, Graph, Operator, OperatorKind, Parameter
from tensorio.formats.onnx.read import Onnx
from tensorio.formats.onnx.scopes import Node
from tensorio.schemas import onnx
from tensorio.tensor import Role, Tensor

_KERNEL = ("kd", "kh", "kw")


def _convolution(operator: Operator, rank: int) -> Role:
    kind, channels = ("transposed", ("in", "out")) if operator.type == "ConvTranspose" else ("conv", ("out", "in"))
    return Role(kind, (*channels, *_KERNEL[max(5 - rank, 0) :]), operator.site.integer("group", 1))


def _dense(operator: Operator, rank: int) -> Role:
    return Role("dense", ("out", "in") if operator.attributes.get("transB") else ("in", "out"))


def _slope(operator: Operator, rank: int) -> Role:
    return Role("other", ("out", *["1"] * (rank - 1)))


def _recurrent(gates: str, axes: tuple[str, ...] = ("direction", "gates", "in")) -> OperatorKind:
    """`gates` has their order, in PyTorch's letters."""
    matrix = Parameter("recurrent", Role("recurrent", axes, gates=gates))
    bias = Parameter("bias", Role("recurrent", ("direction", "gates"), gates=gates * 2))
    return OperatorKind({1: matrix, 2: matrix, 3: bias, 7: _FACTOR})


_CONV, _DENSE = Parameter("weight", _convolution), Parameter("weight", _dense)
_FACTOR = Parameter("weight")
"""A weight whose axes the operator does not tell, as on the left of a product."""
_ROWS = {
    "Conv ConvTranspose com.microsoft:FusedConv": OperatorKind({0: _FACTOR, 1: _CONV, 2: BIAS}),
    "ConvInteger": OperatorKind({0: _FACTOR, 1: _CONV}),
    "QLinearConv": OperatorKind({0: _FACTOR, 3: _CONV, 8: BIAS}),
    "Gemm": OperatorKind({0: _FACTOR, 1: _DENSE, 2: BIAS}),
    "MatMul MatMulInteger": OperatorKind({0: _FACTOR, 1: _DENSE}, "product"),
    "QLinearMatMul": OperatorKind({0: _FACTOR, 3: _DENSE}, "product"),
    "com.microsoft:QGemm": OperatorKind({0: _FACTOR, 3: _DENSE, 6: BIAS}),
    "Einsum": OperatorKind(dict.fromkeys(range(8), _FACTOR), "product"),
    "BatchNormalization InstanceNormalization LayerNormalization": OperatorKind(NORM),
    "GroupNormalization RMSNormalization": OperatorKind(NORM),
    "PRelu": OperatorKind({1: Parameter("slope", _slope)}),
    "LSTM": _recurrent("iofg"),
    "com.microsoft:DynamicQuantizeLSTM": _recurrent("iofg", ("direction", "in", "gates")),
    "GRU": _recurrent("zrn"),
    "RNN": _recurrent("h"),
    "Identity Cast QuantizeLinear DequantizeLinear": facts.DECODES,
    "com.microsoft:QuantizeLinear com.microsoft:DequantizeLinear": facts.DECODES,
    "CastLike": OperatorKind(decodes=True, settings=AFTER_FIRST),
    "Reshape Flatten Squeeze Unsqueeze Slice Split Expand Tile Trilu": facts.MOVES,
    "Transpose": facts.MOVES._replace(action="transpose"),
    "Gather GatherElements GatherND": facts.MOVES._replace(parameters={0: Parameter("table")}),
    "Concat": facts.JOINS,
    "Add com.microsoft:QLinearAdd": facts.ADDS,
    "Mul": facts.MULTIPLIES,
    "Sin Cos": facts.PERIODIC,
    "Resize Upsample Dropout Pow": OperatorKind(settings=AFTER_FIRST),
    "Range OneHot NonMaxSuppression": OperatorKind(settings=AFTER_FIRST, exact=EVERY_SLOT),
    "Clip Pad": facts.BOUNDS,
    "ConstantOfShape": OperatorKind(settings=EVERY_SLOT, takes_infinity=True),
    "Where Min Max": facts.SELECTS,
    "Equal Less LessOrEqual Greater GreaterOrEqual": facts.COMPARES,
    "Floor Ceil Round Mod Tan Log Reciprocal BitCast": facts.ROUNDS,
    "Div GridSample RoiAlign MaxRoiPool": OperatorKind(exact=AFTER_FIRST),
}
_KINDS = facts.kinds(_ROWS)
_QUANTIZED = ("Quant", "quant", "QLinear", ":Q", "Integer", "NBits", "Bnb4")
"""Parts of the names of operators on quantized values. Their float inputs are scales, or must fall on the same step."""

_SHAPING = {"If": (0,), "ConstantOfShape": (0,), "Range": (0, 1, 2), "Slice": (1, 2, 3, 4), "Resize": (2, 3)}
_SHAPING |= dict.fromkeys(["Reshape", "Expand", "Squeeze", "Unsqueeze", "Pad", "Tile", "TopK", "Split", "OneHot"], (1,))
_SHAPING |= {f"Reduce{name}": (1,) for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2")}
"""The inputs on whose values the shape of a result, or the choice of a branch, depends."""


def graph(parsed: Onnx) -> Graph:
    """The nodes of all scopes, but for those that only hold a tensor. The `site` of each is its `Node`."""
    values = [value for scope in parsed.scopes.scopes for value in scope.values.values()]
    # Until IR version 4 every initializer was listed as an input. Since then one that is can be set by the caller.
    are_listed = parsed.as_read.ir_version < 4
    inputs = [it.edge for it in values if it.is_input and not (are_listed and it.tensor and it.scope == 0)]
    outputs = [value.edge for value in values if value.is_output]
    return Graph(_operators(parsed.scopes.nodes), parsed.named, inputs, outputs)


def _operators(nodes: list[Node]) -> Iterator[Operator]:
    for node in nodes:
        if node.op == "Constant" and node.held:
            continue
        # A name that nothing defines stays as it is.
        pairs = zip(node.inputs, node.record.input, strict=True)
        operands = [value.edge if value else name or None for value, name in pairs]
        module, call = node.origin
        yield Operator.of(
            node.name,
            node.op.rpartition(":")[2],
            operands + [tensor.name for tensor in node.held],
            [value.edge for value in node.outputs if value],
            module=module,
            call=call,
            attributes=_Attributes(node),
            kind=_cast_kind(node.integer("to")) if node.op == "Cast" else _kind(node.op),
            site=node,
        )


class _Attributes(Mapping[str, Any]):
    """The attributes of a node, decoded when they are used."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __getitem__(self, name: str) -> Any:
        attribute = self._node.attribute(name)
        if attribute is None:
            raise KeyError(name)
        # Old files state no type, and some writers leave out a value of zero.
        stated = (field for field, code in onnx.ATTRIBUTE_TYPES.items() if code == attribute.type or field in attribute)
        return attribute[next(stated, "i")]

    def __iter__(self) -> Iterator[str]:
        return (attribute.name for attribute in self._node.record.attribute)

    def __len__(self) -> int:
        return len(self._node.record.attribute)


def _cast_kind(code: int) -> OperatorKind:
    dtype = onnx.DATA_TYPES[code][1] if code in onnx.DATA_TYPES else ""
    # What becomes an integer may be an index that is kept as a float.
    exact = () if "float" in dtype else EVERY_SLOT
    return OperatorKind(action="widen" if dtype == "float32" else "", decodes=True, exact=exact)


@cache
def _kind(op: str) -> OperatorKind:
    kind = _KINDS.get(op, facts.UNKNOWN)
    if any(part in op for part in _QUANTIZED):
        return kind._replace(exact=EVERY_SLOT)
    if op.startswith("ai.onnx.ml:"):  # the thresholds of trees
        return facts.SELECTS
    if "Softmax" in op or "Attention" in op:
        return OperatorKind(action="softmax" if "Softmax" in op else "attention")
    return kind


def needed_for_shapes(graph: Graph) -> list[Tensor]:
    """The tensors whose values onnxruntime reads to infer shapes, which it does before it opens external data."""
    return [
        value.tensor
        for operator in graph.operators
        for slot in _SHAPING.get(operator.site.op, ())
        if (value := operator.site.input(slot)) and value.tensor
    ]
