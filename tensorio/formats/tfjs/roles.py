"""What a Keras layer or a graph's operation says that a weight is for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tensorio.tensor import Role

_SPACE = {1: ("kw",), 2: ("kh", "kw"), 3: ("kd", "kh", "kw")}
_CONV = {rank: Role("conv", (*axes, "in", "out")) for rank, axes in _SPACE.items()}
_TRANSPOSED = {rank: Role("transposed", (*axes, "out", "in")) for rank, axes in _SPACE.items()}
_DEPTHWISE = {rank: Role("depthwise", (*axes, "in", "multiplier")) for rank, axes in _SPACE.items()}
_DENSE, _DENSE_BY_ROWS = Role("dense", ("in", "out")), Role("dense", ("out", "in"))
_BIAS, _CHANNELS = Role("other", ("out",)), Role("other", ("channel",))

_NORMALIZATION = dict.fromkeys(["gamma", "beta", "moving_mean", "moving_variance"], _CHANNELS)
_LAYERS: dict[str, dict[str, Role]] = {
    "Dense": {"kernel": _DENSE, "bias": _BIAS},
    "Embedding": {"embeddings": Role("other", ("token", "feature"))},
    "BatchNormalization": _NORMALIZATION,
    "LayerNormalization": _NORMALIZATION,
    **{f"Conv{rank}D": {"kernel": _CONV[rank], "bias": _BIAS} for rank in _SPACE},
    **{f"Conv{rank}DTranspose": {"kernel": _TRANSPOSED[rank], "bias": _BIAS} for rank in _SPACE},
    **{
        f"DepthwiseConv{rank}D": {"depthwise_kernel": _DEPTHWISE[rank], "kernel": _DEPTHWISE[rank], "bias": _BIAS}
        for rank in (1, 2)
    },
    **{
        f"SeparableConv{rank}D": {"depthwise_kernel": _DEPTHWISE[rank], "pointwise_kernel": _CONV[rank], "bias": _BIAS}
        for rank in (1, 2)
    },
}
"""By class, then by the last part of the weight's name."""

_OPERATIONS: dict[str, dict[int, Role]] = {
    **{f"Conv{rank}D": {1: _CONV[rank]} for rank in _SPACE},
    **{name: {1: _DENSE} for name in ("MatMul", "BatchMatMul", "BatchMatMulV2")},
    **{f"FusedBatchNorm{version}": dict.fromkeys(range(1, 5), _CHANNELS) for version in ("", "V2", "V3")},
    "_FusedConv2D": {1: _CONV[2], 2: _BIAS},
    "_FusedMatMul": {1: _DENSE, 2: _BIAS},
    "DepthwiseConv2d": {1: _DEPTHWISE[2]},
    "DepthwiseConv2dNative": {1: _DEPTHWISE[2]},
    "FusedDepthwiseConv2dNative": {1: _DEPTHWISE[2], 2: _BIAS},
    "Conv2DBackpropInput": {1: _TRANSPOSED[2]},
    "BiasAdd": {1: _BIAS},
}
"""By operation, then by the index of the input."""


def roles(topology: Any, names: Iterable[str]) -> dict[str, Role]:
    """The role of each weight that the topology uses in exactly one known way. Any JSON value is accepted."""
    match topology:
        case {"node": list(nodes)}:
            uses = _graph_uses(nodes, names)
        case _:
            uses = _layer_uses(topology, names)
    return {name: role for name, found in uses if len(found) == 1 and (role := found.pop())}


def _layer_uses(topology: Any, names: Iterable[str]) -> Iterator[tuple[str, set[Role | None]]]:
    """A weight is named `layer/kernel`, perhaps after the names of the models around the layer."""
    layers = defaultdict(list)
    for layer, kind, config in _layers(topology):
        layers[layer].append((kind, config.get("groups")))
    longest = max(map(len, layers), default=0)
    for name in names:
        path, _, weight = name.removesuffix(":0").rpartition("/")
        path = path[-longest - 1 :]
        while path and path not in layers:
            path = path.partition("/")[2]
        yield name, {_grouped(_LAYERS.get(kind, {}).get(weight), groups) for kind, groups in layers.get(path, ())}


def _layers(topology: Any) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The name, class and configuration of each layer, however deeply models are nested."""
    pending = [topology]
    while pending:
        match pending.pop():
            case {"model_config": inner} | {"config": {"layers": inner}} | {"config": list(inner)}:
                pending.append(inner)
            case list(layers):
                pending += layers
            case {
                "class_name": "TimeDistributed",
                "config": {"name": str(name), "layer": {"class_name": str(kind), "config": dict(config)} as inner},
            }:
                yield name, kind, config
                pending.append(inner)
            case {"class_name": str(kind), "config": {"name": str(name)} as config}:
                yield name, kind, config


def _grouped(role: Role | None, groups: Any) -> Role | None:
    return role._replace(groups=groups) if role and role.kind == "conv" and type(groups) is int and groups > 1 else role


def _graph_uses(nodes: list[Any], names: Iterable[str]) -> Iterator[tuple[str, set[Role | None]]]:
    """A weight has the name of its `Const` node. `Identity` nodes pass it on."""
    uses: dict[str, set[Role | None]] = defaultdict(set)
    aliases = defaultdict(list)
    for node in nodes:
        match node:
            case {"op": "Identity", "name": str(name), "input": [str(given), *_]}:
                aliases[given.removesuffix(":0")].append(name)
            case {"op": str(operation), "input": list(inputs)}:
                for index, given in enumerate(inputs):
                    if isinstance(given, str):
                        role = _OPERATIONS.get(operation, {}).get(index)
                        uses[given.removesuffix(":0")].add(_oriented(node) if role is _DENSE else role)
    for name in names:
        found: set[Role | None] = set()
        pending = [name]
        while pending:
            found |= uses.get(alias := pending.pop(), set())
            pending += aliases.pop(alias, ())
        yield name, found


def _oriented(node: Any) -> Role:
    match node:
        case {"attr": {"transpose_b": {"b": True}} | {"adj_y": {"b": True}}}:
            return _DENSE_BY_ROWS
    return _DENSE
