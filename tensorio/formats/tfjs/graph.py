"""A graph model's topology: a TensorFlow `GraphDef` as JSON. A weight has the name of its `Const` node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple, TypeGuard

from tensorio.adapter.format import Operator
from tensorio.formats.tfjs.layers import BIAS, CHANNELS, CONV, DENSE, DEPTHWISE, TRANSPOSED, Config
from tensorio.tensor import Role

_DENSE_BY_ROWS = Role("dense", ("out", "in"))
_ROLES: dict[str, dict[int, Role]] = {
    **{f"Conv{rank}D": {1: role} for rank, role in CONV.items()},
    **{name: {1: DENSE} for name in ("MatMul", "BatchMatMul", "BatchMatMulV2")},
    **{f"FusedBatchNorm{version}": dict.fromkeys(range(1, 5), CHANNELS) for version in ("", "V2", "V3")},
    "_FusedConv2D": {1: CONV[2], 2: BIAS},
    "_FusedMatMul": {1: DENSE, 2: BIAS},
    "DepthwiseConv2d": {1: DEPTHWISE[2]},
    "DepthwiseConv2dNative": {1: DEPTHWISE[2]},
    "FusedDepthwiseConv2dNative": {1: DEPTHWISE[2], 2: BIAS},
    "Conv2DBackpropInput": {1: TRANSPOSED[2]},
    "BiasAdd": {1: BIAS},
}
"""By operation, then by the index of the input."""
_TAKE_INFINITY = {"ClipByValue", "Fill", "Maximum", "Minimum", "PadV2", "Select", "SelectV2"} | {
    *("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual", "LowerBound", "UpperBound")
}
"""Operations to which infinity or NaN is a bound or a filler."""


class Node(NamedTuple):
    name: str
    op: str
    inputs: list[str]
    """As TensorFlow spells them: `node`, `node:1` for a further output, or `^node` for one that must only run first."""
    attributes: object


def is_graph(topology: object) -> TypeGuard[Config]:
    return isinstance(topology, dict) and isinstance(topology.get("node"), list)


def nodes_of(topology: Config) -> Iterator[Node]:
    """Whatever in the topology is no node is passed over."""
    for node in topology["node"]:
        match node:
            case {"op": str(op)}:
                given = node["input"] if isinstance(node.get("input"), list) else []
                inputs = [str(name).removesuffix(":0") for name in given]
                yield Node(str(node.get("name", "")), op, inputs, node.get("attr"))


def _resolved(topology: Config, weights: Collection[str]) -> list[Node]:
    """The nodes that compute. Where `Identity` nodes only pass a weight on, its readers name the weight itself."""
    nodes = list(nodes_of(topology))
    passing = defaultdict(list)
    for node in nodes:
        if node.op == "Identity" and node.inputs:
            passing[node.inputs[0]].append(node.name)
    origins = {name: name for name in weights}
    pending = list(weights)
    while pending:
        name = pending.pop()
        for alias in passing.pop(name, ()):
            origins.setdefault(alias, origins[name])
            pending.append(alias)
    return [
        node._replace(inputs=[origins.get(name, name) for name in node.inputs if not name.startswith("^")])
        for node in nodes
        if not (node.op in ("Const", "Identity") and node.name in origins)
    ]


def operators(topology: Config, weights: Collection[str]) -> Iterator[Operator]:
    for name, op, inputs, _ in _resolved(topology, weights):
        results = [given for given in inputs if given not in weights]
        yield Operator(name, op, results, [name], [given for given in inputs if given in weights])


def _uses(topology: Config, weights: Collection[str]) -> dict[str, list[tuple[Node, int]]]:
    """For each weight that is read, the nodes that read it, and as which of their inputs."""
    uses = defaultdict(list)
    for node in _resolved(topology, weights):
        for index, name in enumerate(node.inputs):
            if name in weights:
                uses[name].append((node, index))
    return uses


def roles(topology: Config, weights: Collection[str]) -> dict[str, Role]:
    """The role of each weight that is used in exactly one known way."""
    found = {name: {_role(*use) for use in uses} for name, uses in _uses(topology, weights).items()}
    return {name: role for name, possible in found.items() if len(possible) == 1 and (role := possible.pop())}


def _role(node: Node, index: int) -> Role | None:
    role = _ROLES.get(node.op, {}).get(index)
    match node.attributes:
        case {"transpose_b": {"b": True}} | {"adj_y": {"b": True}} if role is DENSE:
            return _DENSE_BY_ROWS
    return role


def bounds(topology: Config, weights: Collection[str]) -> set[str]:
    """The weights that are only compared with, or filled in."""
    uses = _uses(topology, weights)
    return {name for name in uses if all(node.op in _TAKE_INFINITY for node, _ in uses[name])}
