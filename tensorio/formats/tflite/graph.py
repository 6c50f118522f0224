"""What the operators say about the constants that they read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorio import codecs
from tensorio.adapter.format import Operator
from tensorio.formats.flatbuffer_files import is_mask
from tensorio.formats.tflite.constants import Part, unnamed
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import flatbuffers, tflite
from tensorio.tensor import Role

CUSTOM = "CUSTOM"
_DECODERS = ("DEQUANTIZE", "DENSIFY")
"""Operators whose result is their input in another encoding."""

_BIAS = Role("other", ("out",))
_MATRIX = Role("dense", ("out", "in"))
_TABLE = Role("other", ("rows", "columns"))
_TRANSPOSED = Role("transposed", ("out", "kh", "kw", "in"))


def _lstm(first: int) -> dict[int, Role]:
    """From its input `first`: a matrix for each gate, a recurrent one for each, three peepholes, and the biases."""
    roles = {}
    for number, gate in enumerate("ifgo"):
        roles[first + number] = roles[first + 4 + number] = Role("recurrent", ("gates", "in"), gates=gate)
        roles[first + 11 + number] = Role("recurrent", ("gates",), gates=gate)
    return roles | {first + 15: _MATRIX, first + 16: _BIAS}  # the projection


def _rnn(first: int) -> dict[int, Role]:
    matrix = Role("recurrent", ("gates", "in"), gates="h")
    return {first: matrix, first + 1: matrix, first + 2: Role("recurrent", ("gates",), gates="h")}


ROLES: dict[str, dict[int, Role]] = {
    "CONV_2D": {1: Role("conv", ("out", "kh", "kw", "in")), 2: _BIAS},
    "DEPTHWISE_CONV_2D": {1: Role("depthwise", ("1", "kh", "kw", "out")), 2: _BIAS},
    "TRANSPOSE_CONV": {1: _TRANSPOSED, 3: _BIAS},
    "CUSTOM:Convolution2DTransposeBias": {1: _TRANSPOSED, 2: _BIAS},  # MediaPipe's
    "FULLY_CONNECTED": {1: _MATRIX, 2: _BIAS},
    "CONV_3D": {1: Role("conv", ("kd", "kh", "kw", "in", "out")), 2: _BIAS},
    "CONV_3D_TRANSPOSE": {1: Role("transposed", ("kd", "kh", "kw", "out", "in")), 3: _BIAS},
    "BATCH_MATMUL": {1: Role("dense", ("in", "out"))},
    "EMBEDDING_LOOKUP": {1: _TABLE},
    "GATHER": {0: _TABLE},
    "GATHER_ND": {0: _TABLE},
    "PRELU": {1: Role("other", ("1", "1", "out"))},
    "LSTM": _lstm(1),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm(1),
    "BIDIRECTIONAL_SEQUENCE_LSTM": _lstm(1) | _lstm(18),
    "RNN": _rnn(1),
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn(1),
    "BIDIRECTIONAL_SEQUENCE_RNN": _rnn(1) | _rnn(5),
}
"""By operator, and then by the number of the input."""
_BASIC_LSTM_INPUTS = 5
"""An LSTM with so few has all its gates in one matrix."""
_TAKE_INFINITY = ("ADD", "SELECT", "SELECT_V2", "PADV2", "FILL", "MAXIMUM", "MINIMUM", "EQUAL", "LESS", "GREATER")


class Step(NamedTuple):
    """An operator of a subgraph."""

    part: Part
    subgraph: int
    table: flatbuffers.Record
    type: str
    weights: dict[int, str]
    """The constants that it reads, directly or decoded, by the number of the input."""


def type_of(code: flatbuffers.Record) -> str:
    """The name of a kind of operator. A custom one is `CUSTOM:` and its own name."""
    number = max(code["deprecated_builtin_code"], code["builtin_code"])
    name = tflite.OPERATORS[number] if 0 <= number < len(tflite.OPERATORS) else f"UNKNOWN_{number}"
    return f"{CUSTOM}:{code['custom_code']}" if name == CUSTOM else name


def steps(parsed: TFLite, parts: Sequence[Part] | None = None) -> list[Step]:
    """The operators of every subgraph, in order."""
    found: list[Step] = []
    for part in parsed.parts if parts is None else parts:
        with part.reading():
            types = [type_of(code) for code in part.root["operator_codes"]]
            for subgraph in range(len(part.root["subgraphs"])):
                found += _steps_of(parsed, part, subgraph, types)
    return found


def _steps_of(parsed: TFLite, part: Part, subgraph: int, types: list[str]) -> Iterator[Step]:
    decoded: dict[int, str] = {}
    for table in part.root["subgraphs"][subgraph]["operators"]:
        if table["opcode_index"] >= len(types):
            raise table.fault("opcode_index", f"is {table['opcode_index']:,}, but there are {len(types):,} codes")
        type = types[table["opcode_index"]]
        names = (parsed.names.get((part, subgraph, index)) or decoded.get(index) for index in table["inputs"])
        weights = {number: name for number, name in enumerate(names) if name is not None}
        if type in _DECODERS and 0 in weights and table["outputs"]:
            decoded[table["outputs"][0]] = weights[0]
        yield Step(part, subgraph, table, type, weights)


def uses(parsed: TFLite) -> dict[str, list[tuple[Step, int]]]:
    """For each constant, the operators that compute with it, and as which of their inputs."""
    found = defaultdict(list)
    for step in steps(parsed):
        if step.type not in _DECODERS:
            for number, name in step.weights.items():
                found[name].append((step, number))
    return dict(found)


def role_in(step: Step, number: int) -> Role | None:
    role = ROLES.get(step.type, {}).get(number)
    if role is None or (step.type == "LSTM" and len(step.table["inputs"]) == _BASIC_LSTM_INPUTS):
        return None
    with step.part.reading():
        options = step.table["builtin_options"]
        if number == 1 and options is not None:
            if options.get("weights_format"):
                return None
            if options.get("adj_y"):
                return _MATRIX
    return role


def roles(parsed: TFLite) -> dict[str, Role]:
    found = {}
    for name, readers in uses(parsed).items():
        # A table that is also a layer's matrix, as tied embeddings are, lies the same way for both.
        stated = {role for step, number in readers if (role := role_in(step, number))}
        stated -= {_TABLE} if _MATRIX in stated else set()
        if len(stated) == 1:
            found[name] = stated.pop()
    return found


def tensor_name(part: Part, subgraph: int, index: int) -> str:
    """The name of an input or a result."""
    tensors = part.root["subgraphs"][subgraph]["tensors"]
    name: str = tensors[index]["name"] if 0 <= index < len(tensors) else ""
    return part.prefix + (name or unnamed(subgraph, index))


def operators(parsed: TFLite) -> Iterator[Operator]:
    """An operator has no name, so it takes that of its first result."""
    for part, subgraph, table, type, weights in steps(parsed):
        with part.reading():
            read = [index for number, index in enumerate(table["inputs"]) if index >= 0 and number not in weights]
            inputs = [tensor_name(part, subgraph, index) for index in read]
            outputs = [tensor_name(part, subgraph, index) for index in table["outputs"]]
        yield Operator(outputs[0] if outputs else type, type, inputs, outputs, list(weights.values()))


def constants(parsed: TFLite) -> list[str]:
    """Integers with no scale are shapes, axes and indexes, unless an operator takes them as its weights."""
    found = []
    for name, readers in uses(parsed).items():
        codec, site = parsed.named[name].codec, parsed.named[name].site
        if codec.dtype_name in ("int32", "int64") or codecs.kind_of(codec.dtype_name) == "bool":
            with site.part.reading():
                is_scaled = (quantization := site.table["quantization"]) is not None and any(quantization["scale"][:1])
            if not is_scaled and not any(role_in(*reader) for reader in readers):
                found.append(name)
    return found


def bounds(parsed: TFLite) -> list[str]:
    """The constants that are only masks, fills and bounds, for which infinity is a usual value."""
    masked = (name for name, readers in uses(parsed).items() if all(use[0].type in _TAKE_INFINITY for use in readers))
    floats = (parsed.named[name] for name in masked if codecs.kind_of(parsed.named[name].codec.dtype_name) == "float")
    return [tensor.name for tensor in floats if is_mask(tensor.array())]
