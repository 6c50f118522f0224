"""A model's operators as a `Graph`, and the facts about them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorio.adapter import graph as facts
from tensorio.adapter.graph import (
    AFTER_FIRST,
    BIAS,
    EVERY_SLOT,
    MATRIX,
    TABLE,
    Graph,
    Operator,
    OperatorKind,
    Parameter,
)
from tensorio.formats.tflite.constants import Part, unnamed
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import flatbuffers, tflite
from tensorio.tensor import Role

CUSTOM = "CUSTOM"
_TABLE = Parameter("table", TABLE)
_BASIC_LSTM_INPUTS = 5
"""An LSTM with so few has all its gates in one matrix."""


def _layer(kind: str, axes: str, bias: int = 2) -> OperatorKind:
    return OperatorKind({1: Parameter("weight", Role(kind, tuple(axes.split()))), bias: BIAS})


def _gate(gate: str) -> tuple[Parameter, Parameter]:
    """A matrix and a bias."""
    matrix, bias = Role("recurrent", ("gates", "in"), gates=gate), Role("recurrent", ("gates",), gates=gate)
    return Parameter("recurrent", matrix), Parameter("bias", bias)


def _lstm(first: int) -> dict[int, Parameter]:
    """From its input `first`: a matrix for each gate, a recurrent one for each, three peepholes, and the biases."""
    found: dict[int, Parameter] = {}
    for slot, gate in enumerate("ifgo", first):
        matrix, bias = _gate(gate)
        found |= {slot: matrix, slot + 4: matrix, slot + 11: bias}
    return found | {first + 15: Parameter("recurrent", MATRIX), first + 16: BIAS}  # the projection


def _rnn(first: int) -> dict[int, Parameter]:
    matrix, bias = _gate("h")
    return {first: matrix, first + 1: matrix, first + 2: bias}


_ROWS = {
    "CONV_2D": _layer("conv", "out kh kw in"),
    "DEPTHWISE_CONV_2D": _layer("depthwise", "1 kh kw out"),
    "TRANSPOSE_CONV": _layer("transposed", "out kh kw in", bias=3),
    "FULLY_CONNECTED": _layer("dense", "out in"),
    "CONV_3D": _layer("conv", "kd kh kw in out"),
    "CONV_3D_TRANSPOSE": _layer("transposed", "kd kh kw out in", bias=3),
    "CUSTOM:Convolution2DTransposeBias": _layer("transposed", "out kh kw in"),  # MediaPipe's
    "BATCH_MATMUL": _layer("dense", "in out")._replace(action="product"),
    "EMBEDDING_LOOKUP": OperatorKind({1: _TABLE}, rearranges=(1,), settings=(0,)),
    "GATHER GATHER_ND": facts.MOVES._replace(parameters={0: _TABLE}),
    "PRELU": OperatorKind({1: Parameter("slope", Role("other", ("1", "1", "out")))}),
    "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM": OperatorKind(_lstm(1)),
    "BIDIRECTIONAL_SEQUENCE_LSTM": OperatorKind(_lstm(1) | _lstm(18)),
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN": OperatorKind(_rnn(1)),
    "BIDIRECTIONAL_SEQUENCE_RNN": OperatorKind(_rnn(1) | _rnn(5)),
    "DEQUANTIZE": OperatorKind(action="widen", decodes=True),
    "DENSIFY": facts.DECODES,
    "RESHAPE TRANSPOSE SQUEEZE EXPAND_DIMS SLICE STRIDED_SLICE TILE BROADCAST_TO": facts.MOVES,
    "CONCATENATION PACK": facts.JOINS,
    "ADD": facts.ADDS,
    "MUL": facts.MULTIPLIES,
    "SOFTMAX LOG_SOFTMAX": facts.SOFTMAX,
    "SIN COS": facts.PERIODIC,
    "CAST QUANTIZE FLOOR CEIL ROUND FLOOR_DIV FLOOR_MOD LOG RANGE": facts.ROUNDS,
    "DIV POW": OperatorKind(exact=AFTER_FIRST),
    "PADV2 FILL": facts.BOUNDS,
    "SELECT SELECT_V2 MAXIMUM MINIMUM": facts.SELECTS,
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL": facts.COMPARES,
}
_KINDS = facts.kinds(_ROWS)
_CUSTOM_KIND = OperatorKind(exact=EVERY_SLOT)
"""A custom operator may need a constant, as the detectors' post-processing does its anchors."""


class OperatorSite(NamedTuple):
    """The `site` of an operator."""

    part: Part
    subgraph: int
    table: flatbuffers.Record


def type_of(code: flatbuffers.Record) -> str:
    """The name of a kind of operator. A custom one is `CUSTOM:` and its own name."""
    number = max(code["deprecated_builtin_code"], code["builtin_code"])
    name = tflite.OPERATORS[number] if 0 <= number < len(tflite.OPERATORS) else f"UNKNOWN_{number}"
    return f"{CUSTOM}:{code['custom_code']}" if name == CUSTOM else name


def types_in(part: Part) -> Iterator[tuple[str, OperatorSite]]:
    """The type of each operator of every subgraph, in order."""
    types = [type_of(code) for code in part.root["operator_codes"]]
    for number, subgraph in enumerate(part.root["subgraphs"]):
        for table in subgraph["operators"]:
            if table["opcode_index"] >= len(types):
                raise table.fault("opcode_index", f"is {table['opcode_index']:,}, but there are {len(types):,} codes")
            yield types[table["opcode_index"]], OperatorSite(part, number, table)


def graph(parsed: TFLite, parts: Sequence[Part]) -> Graph:
    """An operator has no name, so it takes that of its first result."""
    results: dict[tuple[Part, int, int], str] = {}
    for part in parts:
        with part.reading():
            for number, subgraph in enumerate(part.root["subgraphs"]):
                for index, table in enumerate(subgraph["tensors"]):
                    if (part, number, index) not in parsed.names:
                        results[part, number, index] = part.prefix + (table["name"] or unnamed(number, index))
    names = parsed.names | facts.edge_names(results, parsed.named)

    def edges(part: Part, subgraph: int, indexes: Sequence[int]) -> list[str]:
        return [names.get((part, subgraph, index)) or part.prefix + unnamed(subgraph, index) for index in indexes]

    operators, inputs, outputs = [], list[str](), list[str]()
    for part in parts:
        with part.reading():
            for number, subgraph in enumerate(part.root["subgraphs"]):
                inputs += edges(part, number, subgraph["inputs"])
                outputs += edges(part, number, subgraph["outputs"])
            for signature in part.root["signature_defs"]:
                indexes = [port["tensor_index"] for port in signature["outputs"]]
                outputs += edges(part, signature["subgraph_index"], indexes)
            for type, place in types_in(part):
                _, number, table = place
                pairs = zip(table["inputs"], edges(part, number, table["inputs"]), strict=True)
                operands = [None if index < 0 else edge for index, edge in pairs]
                written, options = edges(part, number, table["outputs"]), table["builtin_options"]
                attributes = {} if options is None else {name: options[name] for name in options.table.members}
                others = {"attributes": attributes, "kind": _kind(type, len(operands), attributes), "site": place}
                operators.append(Operator.of(written[0] if written else type, type, operands, written, **others))
    return Graph(operators, parsed.named, inputs, outputs)


def _kind(type: str, operands: int, attributes: Mapping[str, object]) -> OperatorKind:
    kind = _KINDS.get(type, _CUSTOM_KIND if type.startswith(CUSTOM) else facts.UNKNOWN)
    if type == "LSTM" and operands == _BASIC_LSTM_INPUTS:
        return OperatorKind({2: Parameter("recurrent"), 3: Parameter("bias")})
    if attributes.get("weights_format"):  # shuffled for one kernel
        return kind._replace(parameters={1: Parameter("weight"), 2: BIAS})
    return kind._replace(parameters={1: Parameter("weight", MATRIX)}) if attributes.get("adj_y") else kind
