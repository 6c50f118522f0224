"""A topology as a `Graph`, and the facts about TensorFlow's operations.

A graph model's topology is a `GraphDef` as JSON, in which a weight has the name of its `Const` node.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, TypeGuard

from tensorio.adapter import graph as facts
from tensorio.adapter.graph import BIAS, MATRIX, NORM, Graph, Operator, OperatorKind, Parameter
from tensorio.formats.tfjs import layers
from tensorio.formats.tfjs.layers import CHANNELS, CONV, DENSE, DEPTHWISE, TRANSPOSED, Config
from tensorio.tensor import Role, Tensor


def _dense(operator: Operator, rank: int) -> Role:
    match operator.attributes:
        case {"transpose_b": {"b": True}} | {"adj_y": {"b": True}}:
            return MATRIX
    return DENSE


_DENSE, _DEPTHWISE = Parameter("weight", _dense), Parameter("weight", DEPTHWISE[2])
_ROWS = {
    **{f"Conv{rank}D": OperatorKind({1: Parameter("weight", role)}) for rank, role in CONV.items()},
    "_FusedConv2D": OperatorKind({1: Parameter("weight", CONV[2]), 2: BIAS}),
    "Conv2DBackpropInput": OperatorKind({1: Parameter("weight", TRANSPOSED[2])}),
    "DepthwiseConv2d DepthwiseConv2dNative": OperatorKind({1: _DEPTHWISE}),
    "FusedDepthwiseConv2dNative": OperatorKind({1: _DEPTHWISE, 2: BIAS}),
    "MatMul BatchMatMul BatchMatMulV2": OperatorKind({0: Parameter("weight"), 1: _DENSE}, "product"),
    "_FusedMatMul": OperatorKind({0: Parameter("weight"), 1: _DENSE, 2: BIAS}),
    "BiasAdd": OperatorKind({1: BIAS}),
    "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": OperatorKind(
        {slot: parameter._replace(role=CHANNELS) for slot, parameter in NORM.items()}
    ),
    "Identity": facts.DECODES,
    "Reshape Transpose Squeeze ExpandDims Slice StridedSlice Tile": facts.MOVES,
    "Gather GatherV2": facts.MOVES._replace(parameters={0: Parameter("table")}),
    "Concat ConcatV2 Pack": facts.JOINS,
    "Add AddV2": facts.ADDS,
    "Mul": facts.MULTIPLIES,
    "Softmax LogSoftmax": facts.SOFTMAX,
    "ClipByValue Fill PadV2": facts.BOUNDS,
    "Maximum Minimum Select SelectV2": facts.SELECTS,
    "Equal NotEqual Greater GreaterEqual Less LessEqual LowerBound UpperBound": facts.COMPARES,
}
_KINDS = facts.kinds(_ROWS)
_PARAMETERS = {"bias": "bias", "beta": "bias", "gamma": "scale", "moving_mean": "mean", "moving_variance": "variance"}
_PARAMETERS |= {"embeddings": "table", "alpha": "slope"}
"""By the last step of a Keras weight's name."""


class GraphDefNode(NamedTuple):
    name: str
    op: str
    inputs: list[str]
    """As TensorFlow spells them: `node`, `node:1` for a further output, or `^node` for one that must only run first."""
    attributes: object


def is_graph(topology: object) -> TypeGuard[Config]:
    return isinstance(topology, dict) and isinstance(topology.get("node"), list)


def nodes_of(topology: Config) -> Iterator[GraphDefNode]:
    """Whatever in the topology is no node is passed over."""
    for node in topology["node"]:
        match node:
            case {"op": str(op)}:
                given = node["input"] if isinstance(node.get("input"), list) else []
                inputs = [str(name).removesuffix(":0") for name in given]
                yield GraphDefNode(str(node.get("name", "")), op, inputs, node.get("attr"))


def graph(topology: object, tensors: Mapping[str, Tensor]) -> Graph:
    if model := layers.model_in(topology):
        return Graph(_layers(model, tensors), tensors)
    return Graph(_nodes(topology) if is_graph(topology) else (), tensors)


def _nodes(topology: Config) -> Iterator[Operator]:
    for name, op, inputs, attributes in nodes_of(topology):
        if op != "Const":
            operands = [edge for edge in inputs if not edge.startswith("^")]
            attributes = attributes if isinstance(attributes, dict) else {}
            yield Operator.of(name, op, operands, [name], attributes=attributes, kind=_KINDS.get(op, facts.UNKNOWN))


def _layers(model: Config, weights: Collection[str]) -> Iterator[Operator]:
    """A layer's weights are its last operands, in Keras's order, such as gamma, beta, mean and variance."""
    listed = layers.layers_of(model)
    owners = layers.owners(listed, weights)
    by_slot: dict[str, list[str]] = defaultdict(list)
    for weight, (name, _) in owners.items():
        by_slot[name].append(weight)
    own: dict[str, dict[str, Parameter]] = defaultdict(dict)
    for name, slot in layers.slots_of(listed):
        is_recurrent = slot.role is not None and slot.role.kind == "recurrent"
        part = _PARAMETERS.get(name.rpartition("/")[2], "recurrent" if is_recurrent else "weight")
        own[slot.layer.name] |= dict.fromkeys(by_slot[name], Parameter(part, slot.role))
    for weight in weights:
        if weight not in owners:  # perhaps of a class that we do not know
            own[weight.rpartition("/")[0]][weight] = Parameter("weight")
    for name, type, config, inputs, _ in listed:
        kind = OperatorKind(dict(enumerate(own[name].values(), len(inputs))))
        yield Operator.of(name, type, [*inputs, *own[name]], [name], attributes=config, kind=kind)
