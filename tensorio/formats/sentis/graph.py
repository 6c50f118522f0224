"""A model's layers as a `Graph`, and the facts about them.

Weights keep ONNX's order of axes, except that the importer turns those of Gemm to in, out.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from tensorio.adapter import graph as facts
from tensorio.adapter.graph import (
    AFTER_FIRST,
    BIAS,
    MATRIX,
    NORM,
    TABLE,
    VECTOR,
    Graph,
    Operator,
    OperatorKind,
    Parameter,
)
from tensorio.formats.flatbuffer_files import FlatBuffer
from tensorio.formats.sentis import layers
from tensorio.formats.sentis.read import Sentis, SentisLayer, argument
from tensorio.schemas import sentis
from tensorio.tensor import Role

_KERNEL = ("kd", "kh", "kw")
_GROUPED_TRANSPOSE_VERSION = 6
_GROUP_ARGUMENT = 2
_GATES = Parameter("recurrent", Role("recurrent", ("direction", "gates", "in"), gates="iofg"))
_GATE_BIASES = Parameter("bias", Role("recurrent", ("direction", "gates"), gates="iofgiofg"))

_ROWS = {
    "Conv ConvTranspose Dense DenseBatched": OperatorKind({2: BIAS}),
    "MatMul MatMul2D": OperatorKind({0: Parameter("weight")}, "product"),
    "ScaleBias BatchNormalization InstanceNormalization LayerNormalization RMSNormalization": OperatorKind(NORM),
    "PRelu": OperatorKind({1: Parameter("slope", VECTOR)}),
    "LSTM": OperatorKind({1: _GATES, 2: _GATES, 3: _GATE_BIASES}),
    "Gather GatherElements GatherND": facts.MOVES._replace(parameters={0: Parameter("table", TABLE)}),
    "Reshape Transpose Flatten Squeeze Unsqueeze Slice Split Expand Tile Trilu": facts.MOVES,
    "Concat": facts.JOINS,
    "Add": facts.ADDS,
    "Mul": facts.MULTIPLIES,
    "Softmax LogSoftmax": facts.SOFTMAX,
    "Sin Cos": facts.PERIODIC,
    "Cast Floor Ceil Round": facts.ROUNDS,
    "Resize": OperatorKind(settings=AFTER_FIRST),
    "Clip Pad": facts.BOUNDS,
    "Where Max Min": facts.SELECTS,
    "Equal NotEqual Less LessOrEqual Greater GreaterOrEqual": facts.COMPARES,
}
_KINDS = facts.kinds(_ROWS)


def graph(parsed: Sentis) -> Graph:
    """Only the model's inputs and outputs have names. Any other result is known by its index in `values`."""
    description, plan = parsed.description, parsed.plan
    # The role of a layer's weight depends on its arguments, which are read only if it is asked for.
    weight = {1: Parameter("weight", partial(_weight_role, description))}
    kinds = dict(_KINDS)
    for type in layers.WEIGHTED:
        kinds[type] = kinds[type]._replace(parameters={**kinds[type].parameters, **weight})
    with description.reading():
        ports = dict(zip(plan["inputs"], plan["inputs_name"], strict=False))
        ports |= zip(plan["outputs"], plan["outputs_name"], strict=False)
        lists = [layer.chain[side] for layer in parsed.layers for side in ("inputs", "outputs")]
        indexes = [index for listed in (plan["inputs"], plan["outputs"], *lists) for index in listed]
        stored = parsed.names()
        results = {index: ports.get(index) or f"value_{index}" for index in indexes if index not in stored}
        names = stored | facts.edge_names(results, parsed.named)
        operators = [_operator(parsed, layer, names, kinds.get(layer.type, facts.UNKNOWN)) for layer in parsed.layers]
        inputs, outputs = ([names[index] for index in plan[side]] for side in ("inputs", "outputs"))
    return Graph(operators, parsed.named, inputs, outputs)


def _operator(parsed: Sentis, layer: SentisLayer, names: Mapping[int, str], kind: OperatorKind) -> Operator:
    name = layer.name
    operands = [None if index == -1 else names[index] for index in layer.chain["inputs"]]
    if layer.is_decoder:
        widens = layer.type == layers.CAST and argument(parsed.plan, layer.call, 0, sentis.Int) == layers.FLOAT32
        name, kind = f"{operands[0]}.{layer.type}", OperatorKind(action="widen" if widens else "", decodes=True)
    outputs = [names[index] for index in layer.chain["outputs"]]
    return Operator.of(name, layer.type, operands, outputs, kind=kind, site=layer)


def _weight_role(description: FlatBuffer, operator: Operator, rank: int) -> Role:
    kernel, call = _KERNEL[len(_KERNEL) + 2 - rank :], operator.site.call
    with description.reading():
        plan = description.root["execution_plan"]
        if operator.type == "Conv":
            return Role("conv", ("out", "in", *kernel), argument(plan, call, _GROUP_ARGUMENT, sentis.Int))
        if operator.type == "ConvTranspose":
            has_groups = description.root["version"] >= _GROUPED_TRANSPOSE_VERSION
            groups = argument(plan, call, _GROUP_ARGUMENT, sentis.Int) if has_groups else 1
            return Role("transposed", ("in", "out", *kernel), groups)
        is_transposed = operator.type == "MatMul2D" and argument(plan, call, 1, sentis.Bool)
    return MATRIX if is_transposed else Role("dense", ("in", "out"))
