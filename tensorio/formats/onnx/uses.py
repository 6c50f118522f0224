"""What the graph's nodes say of the tensors that they read: their roles, and which are no weights at all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Operator
from tensorio.codecs import Array
from tensorio.formats.onnx.graph import Graph, Node, Value, held_tensors
from tensorio.schemas import protobuf
from tensorio.tensor import FEW, Role, Tensor

RECODING = {"Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear"}
RECODING |= {"com.microsoft:QuantizeLinear", "com.microsoft:DequantizeLinear"}
"""Operators whose result is their first input in another encoding."""
MOVING = {"Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Expand", "Tile", "Concat"}
MOVING |= {"Gather", "GatherElements", "GatherND", "Trilu"}
"""Operators whose result has values of their first input (for `Concat`, of any), in other places."""


class Weighted(NamedTuple):
    """The kind of an operator that has weights, and which of its inputs are its weight and its bias."""

    kind: str
    weight: int
    bias: int | None = None


WEIGHTED = {
    "Conv": Weighted("conv", 1, 2),
    "ConvInteger": Weighted("conv", 1),
    "QLinearConv": Weighted("conv", 3, 8),
    "com.microsoft:FusedConv": Weighted("conv", 1, 2),
    "ConvTranspose": Weighted("transposed", 1, 2),
    "Gemm": Weighted("dense", 1, 2),
    "MatMul": Weighted("dense", 1),
    "MatMulInteger": Weighted("dense", 1),
    "QLinearMatMul": Weighted("dense", 3),
}
_NORMS = {"BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization", "RMSNormalization"}
_GATES = {"LSTM": "iofg", "GRU": "zrn", "RNN": "h"}
"""The recurrent operators, and the order of their gates in PyTorch's letters."""
_RECURRENT_BIAS = 3
_RECURRENT_WEIGHTS = (1, 2, _RECURRENT_BIAS, 7)
_SETTINGS = {"Resize", "Upsample", "Pad", "Clip", "Range", "OneHot", "Dropout", "NonMaxSuppression", "Pow", "CastLike"}
"""Operators whose inputs after the first say how to work, as attributes would."""
_COMPARING = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where", "Min", "Max", "Clip", "Pad"}
_SHAPING = {"If": (0,), "ConstantOfShape": (0,), "Range": (0, 1, 2), "Slice": (1, 2, 3, 4), "Resize": (2, 3)}
_SHAPING |= dict.fromkeys(["Reshape", "Expand", "Squeeze", "Unsqueeze", "Pad", "Tile", "TopK", "Split", "OneHot"], (1,))
_SHAPING |= {f"Reduce{name}": (1,) for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2")}
"""The inputs on whose values the shape of a result, or the choice of a branch, depends."""
_KERNEL = ("kd", "kh", "kw")
_VECTOR = Role("other", ("out",))
_MASKED = -1e4
"""Added to a score, this or anything lower takes it out of a softmax."""
_FARTHEST = 64
"""How many values a tensor is followed through. It bounds the time that a hostile graph can take."""


def final_readers(graph: Graph, value: Value, through: Collection[str]) -> Iterator[tuple[Node, int]]:
    """The nodes that read a value, or what the operators `through` make of it, and as which of their inputs."""
    reached = [value]
    for current in reached:
        for node, slot in graph.readers(current):
            passes = slot == 0 or (node.op in ("Concat", "Mul", "MatMul", "Einsum") and slot < _FARTHEST)
            if node.op in through and passes and len(reached) < _FARTHEST:
                reached += [result for result in node.outputs[:_FARTHEST] if result and result not in reached]
            else:
                yield node, slot


def source_of(graph: Graph, value: Value | None) -> Tensor | None:
    """The tensor that a value is, in the same or another encoding."""
    for _ in range(_FARTHEST):
        node = graph.maker(value)
        if node is None or node.op not in RECODING:
            break
        value = node.input(0)
    return value.tensor if value else None


def operators(graph: Graph) -> Iterator[Operator]:
    """The nodes of all scopes, but for those that only hold a tensor. A weight behind a `Cast` counts as a weight."""
    for node in graph.nodes:
        held = [tensor.name for tensor in held_tensors(node)]
        if node.op == "Constant" and held:
            continue
        inputs, weights = [], []
        for name, value in zip(node.outline.get("input", ()), node.inputs, strict=True):
            if tensor := source_of(graph, value):
                weights.append(tensor.name)
            elif name:
                inputs.append(protobuf.text(name))
        outputs = [protobuf.text(value.name) for value in node.outputs if value]
        yield Operator(node.name, node.op.rpartition(":")[2], inputs, outputs, weights + held, module=node.module)


def roles(graph: Graph) -> dict[str, Role]:
    """The weights and biases of convolutions, matrix products and norms. One that is used in two ways has no role."""
    found = {}
    for value in graph.stored:
        if (
            value.readers
            and value.tensor
            and len(uses := set(_roles(graph, value, len(value.tensor.shape)))) == 1
            and (role := uses.pop())
        ):
            found[value.tensor.name] = role
    return found


def _roles(graph: Graph, value: Value, rank: int) -> Iterator[Role | None]:
    for node, slot in final_readers(graph, value, RECODING):
        if node.op != "Transpose":
            yield from _role(graph, node, slot, rank)
            continue
        order = node.attribute(b"perm").get("ints", range(rank)[::-1])
        for result in filter(None, node.outputs):
            for reader, inner_slot in final_readers(graph, result, RECODING):
                for role in _role(graph, reader, inner_slot, rank):
                    fits = role and len(role.axes) == rank and sorted(order) == list(range(rank))
                    yield (
                        role._replace(axes=tuple(role.axes[order.index(n)] for n in range(rank)))
                        if role and fits
                        else None
                    )


def _role(graph: Graph, node: Node, slot: int, rank: int) -> Iterator[Role | None]:
    """What one use says: a role, None for a use that contradicts any role, or nothing."""
    weighted = WEIGHTED.get(node.op)
    if weighted and slot == weighted.weight:
        if weighted.kind == "dense":
            yield Role("dense", ("out", "in") if node.number(b"transB") else ("in", "out"))
        else:
            channels = ("out", "in") if weighted.kind == "conv" else ("in", "out")
            yield Role(weighted.kind, (*channels, *_KERNEL[max(5 - rank, 0) :]), node.number(b"group", 1))
    elif node.op in _GATES and slot in (1, 2):
        yield Role("recurrent", ("direction", "gates", "in"), gates=_GATES[node.op])
    elif node.op in _GATES and slot == _RECURRENT_BIAS:
        yield Role("recurrent", ("direction", "gates"), gates=_GATES[node.op] * 2)
    elif node.op == "PRelu" and slot:
        yield Role("other", ("out", *["1"] * (rank - 1)))
    elif _is_bias(graph, node, slot) or (node.op in _NORMS and slot):
        yield _VECTOR
    elif weighted or node.op == "Gather":  # an embedding that a product uses too is no dense layer's weight alone
        yield None


def _is_bias(graph: Graph, node: Node, slot: int) -> bool:
    if node.op in WEIGHTED:
        return slot == WEIGHTED[node.op].bias
    if node.op != "Add" or slot > 1:
        return False
    product = graph.maker(node.input(1 - slot))
    weighted = WEIGHTED.get(product.op) if product else None
    return bool(product and weighted and source_of(graph, product.input(weighted.weight)))


def _is_weight(graph: Graph, node: Node, slot: int) -> bool:
    """Whether an input of a node is one that training sets."""
    if node.op in _GATES:
        return slot in _RECURRENT_WEIGHTS
    if node.op in WEIGHTED:
        return slot in (0, *WEIGHTED[node.op][1:])
    return node.op in _NORMS or node.op in ("PRelu", "Einsum") or _is_bias(graph, node, slot)


def constants(graph: Graph) -> set[str]:
    """Shapes, indices and axes, the settings of operators, scalars, masks, and fills that change nothing."""
    found = {tensor.name for node in graph.nodes if node.op == "ConstantOfShape" for tensor in held_tensors(node)}
    return found | {
        value.tensor.name for value in graph.stored if value.tensor and _is_constant(graph, value, value.tensor)
    }


def _is_constant(graph: Graph, value: Value, tensor: Tensor) -> bool:
    uses = list(final_readers(graph, value, RECODING | MOVING))
    if not tensor.size:
        return True
    if weight_uses := [use for use in uses if _is_weight(graph, *use)]:
        # Exporters spell out a bias or a norm's scale that the layer does not have.
        neutral, *others = {_neutral(graph, *use) for use in weight_uses}
        return neutral is not None and not others and has_only(tensor, lambda values: np.equal(values, neutral))
    if not tensor.shape or (uses and tensor.codec.dtype_name in ("int64", "int32", "bool")):
        return True
    if uses and all(_is_setting(graph, *use) for use in uses):
        return True
    if not uses or codecs.kind_of(tensor.codec.dtype_name) != "float":
        return False
    first = (tensor.part(0, 1) if tensor.codec.unit else tensor.array()).flat[0]
    is_table = any(node.op == "Gather" for node, _ in graph.readers(value))
    return not is_table and (has_only(tensor, lambda values: values == first) or is_mask(tensor))


def _neutral(graph: Graph, node: Node, slot: int) -> int | None:
    """The value with which an input has no effect, if there is one."""
    if node.op in _NORMS:
        return {1: 1, 2: 0}.get(slot)
    return 0 if _is_bias(graph, node, slot) or (node.op in _GATES and slot == _RECURRENT_BIAS) else None


def _is_setting(graph: Graph, node: Node, slot: int) -> bool:
    if node.op in RECODING:  # the scale of a weight is a part of that weight
        return source_of(graph, node.input(0)) is None or node.op == "CastLike"
    return slot > 0 and (node.op in _SETTINGS or node.op in MOVING)


def is_mask(tensor: Tensor) -> bool:
    return has_only(tensor, lambda values: (values == 0) | (values <= _MASKED))


def has_only(tensor: Tensor, test: Callable[[Array], Array]) -> bool:
    """Whether all values pass a test. Of a real weight only the first few are read."""
    if tensor.codec.dtype_name == "object":
        return False
    parts = tensor.parts()
    if tensor.codec.unit and tensor.size > FEW:
        parts.insert(0, (FEW, lambda: tensor.part(0, FEW)))
    with np.errstate(all="ignore"):
        return all(test(values()).all() for _, values in parts)


def non_finite(graph: Graph) -> set[str]:
    """The tensors in which infinity or NaN is meant: masks, bounds, fills, and the thresholds of trees."""
    holders = (node for node in graph.nodes if node.op == "ConstantOfShape" or node.domain == "ai.onnx.ml")
    found = {tensor.name for node in holders for tensor in held_tensors(node)}
    for value in graph.stored:
        uses = list(final_readers(graph, value, RECODING | MOVING))
        if not uses or value.tensor is None or codecs.kind_of(value.tensor.codec.dtype_name) != "float":
            continue
        if all(node.op in _COMPARING for node, _ in uses) or _masks(graph, value.tensor, uses):
            found.add(value.tensor.name)
    return found


def _masks(graph: Graph, tensor: Tensor, uses: list[tuple[Node, int]]) -> bool:
    """Whether a tensor takes scores out with -inf. One that reaches a softmax may also bias those that stay."""
    if any(node.op != "Add" and _is_weight(graph, node, slot) for node, slot in uses):
        return False
    sums = [result for node, _ in uses for result in node.outputs if result]
    after = [node.op for result in sums for node, _ in final_readers(graph, result, RECODING | MOVING | {"Add"})]
    is_for_scores = any("Softmax" in op for op in after) or any("Attention" in node.op for node, _ in uses)
    is_bias = tensor.size in tensor.shape and any(_is_bias(graph, *use) for use in uses)
    return has_only(tensor, lambda values: values < np.inf) if is_for_scores and not is_bias else is_mask(tensor)


def needed_for_shapes(graph: Graph) -> list[Tensor]:
    """The tensors whose values onnxruntime reads to infer shapes, which it does before it opens external data."""
    return [
        value.tensor
        for node in graph.nodes
        for slot in _SHAPING.get(node.op, ())
        if (value := node.input(slot)) and value.tensor
    ]
