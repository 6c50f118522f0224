"""The rules that LiteRT has for how operators and tensors are connected."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorio.errors import Finding
from tensorio.formats.tflite import graph
from tensorio.formats.tflite.constants import Part
from tensorio.formats.tflite.graph import Step
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import flatbuffers

CONVERT_AGAIN = "convert the model again"

_OMITTED = -1
_SHAPE_ONLY = ("SHAPE", "RANK", "ZEROS_LIKE")
_WEIGHTED = {
    "CONV_2D": (4, 0, 2),
    "DEPTHWISE_CONV_2D": (4, 3, 2),
    "TRANSPOSE_CONV": (4, 0, 3),
    "FULLY_CONNECTED": (2, 0, 2),
}
"""The rank of the weights, their axis of output channels, and which input is the bias."""
_CALLERS = ("IF", "WHILE", "CALL_ONCE", "STABLEHLO_COMPOSITE")
_STRIDED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "AVERAGE_POOL_2D", "MAX_POOL_2D")
_STRIDES = slice(1, 3)
"""The members that are the strides, in the options of each of those."""
_BINARY = ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE")
_INPUT_COUNTS = {
    **dict.fromkeys(["DEPTHWISE_CONV_2D", "FULLY_CONNECTED"], (2, 3)),
    **dict.fromkeys([*_BINARY, "GATHER", "TRANSPOSE", "MEAN", "PRELU", "BATCH_MATMUL"], (2,)),
    **dict.fromkeys(["DEQUANTIZE", "DENSIFY", "QUANTIZE", "RELU", "RELU6", "TANH", "LOGISTIC", "SOFTMAX"], (1,)),
    **dict.fromkeys(["AVERAGE_POOL_2D", "MAX_POOL_2D", "HARD_SWISH", "CAST"], (1,)),
    "CONV_2D": (3,),
    "TRANSPOSE_CONV": (3, 4),
    "RESHAPE": (1, 2),
}


def findings(parsed: TFLite, part: Part) -> Iterator[Finding]:
    steps: list[list[Step]] = [[] for _ in part.root["subgraphs"]]
    for step in graph.steps(parsed, [part]):
        steps[step.subgraph].append(step)
    for subgraph, operators in zip(part.root["subgraphs"], steps, strict=True):
        if wrong := list(_indexes(part, subgraph)):
            yield from wrong
            continue
        yield from _edges(part, subgraph, operators)
        fed = set(subgraph["inputs"])
        for step in operators:
            yield from _options(step)
            if cause := _operands(step, subgraph["tensors"], fed):
                yield part.finding(step.table, "inputs", f"{step.type} {cause}; {CONVERT_AGAIN}")


def _indexes(part: Part, subgraph: flatbuffers.Record) -> Iterator[Finding]:
    count = len(subgraph["tensors"])
    for table in (subgraph, *subgraph["operators"]):
        for side in ("inputs", "outputs"):
            least = 0 if table is subgraph else _OMITTED
            if wrong := [index for index in table[side] if not least <= index < count]:
                cause = f"has the index {wrong[0]:,}, but there are {count:,} tensors; {CONVERT_AGAIN}"
                yield part.finding(table, side, cause)


def _edges(part: Part, subgraph: flatbuffers.Record, steps: list[Step]) -> Iterator[Finding]:
    tensors, ready = subgraph["tensors"], {_OMITTED, *subgraph["inputs"]}
    for step in steps:
        inputs, outputs = step.table["inputs"], step.table["outputs"]
        # A custom operator may use a tensor as scratch space, as the Ethos-U's does.
        if not step.type.startswith(graph.CUSTOM) and step.type not in _SHAPE_ONLY:
            if both := set(inputs).intersection(outputs) - {_OMITTED}:
                yield part.finding(
                    step.table, "outputs", f"has tensor {min(both)}, which is an input too; {CONVERT_AGAIN}"
                )
            for index in inputs:
                if index not in ready and not _needs_no_writer(part, tensors[index]):
                    name = graph.tensor_name(part, step.subgraph, index)
                    cause = f"has {name!r:.80}, which holds no data and which no earlier operator writes"
                    yield part.finding(step.table, "inputs", f"{cause}; {CONVERT_AGAIN}")
        ready.update(inputs, outputs)


def _options(step: Step) -> Iterator[Finding]:
    part, member = step.part, "builtin_options_2" if step.type == "STABLEHLO_COMPOSITE" else "builtin_options"
    options, count = step.table[member], len(part.root["subgraphs"])
    names = [] if options is None else list(options.table.members)
    if step.type in _STRIDED and (len(names[_STRIDES]) < 2 or min(options[name] for name in names[_STRIDES]) < 1):
        yield part.finding(step.table, member, f"{step.type} needs strides of 1 or more; {CONVERT_AGAIN}")
    for name in names if step.type in _CALLERS else ():
        if name.endswith("_subgraph_index") and not 0 <= options[name] < count:
            yield part.finding(options, name, f"is {options[name]:,}, of {count:,} subgraphs; {CONVERT_AGAIN}")


def _needs_no_writer(part: Part, tensor: flatbuffers.Record) -> bool:
    return bool(
        part.extents[tensor["buffer"]] or tensor["is_variable"] or tensor["external_buffer"] or 0 in tensor["shape"]
    )


def _operands(step: Step, tensors: list[flatbuffers.Record], fed: set[int]) -> str | None:
    """Why one of the commonest kernels would refuse its operands.

    Kernels work out the types and shapes of their results anew, so only constants and the `fed` inputs are as stated.
    """
    inputs, counts = step.table["inputs"], _INPUT_COUNTS.get(step.type)
    if counts is None:
        return None
    if len(inputs) not in counts or _OMITTED in (*inputs[: counts[0]], *step.table["outputs"]):
        return f"takes {' or '.join(map(str, counts))} tensors, not {list(inputs)!s:.80}"
    if len(step.table["outputs"]) != 1 and step.type != "FULLY_CONNECTED":
        return f"has one result, not {len(step.table['outputs'])}"
    stated = [tensors[index] for number, index in enumerate(inputs) if index in fed or number in step.weights]
    if step.type in _BINARY and len({tensor["type"] for tensor in stated}) > 1:
        return "has operands of different types"
    if step.type not in _WEIGHTED or 1 not in step.weights:
        return None
    (rank, axis, bias), shape = _WEIGHTED[step.type], tensors[inputs[1]]["shape"]
    if len(shape) != rank:
        return f"needs weights of {rank} axes, not {list(shape)!s:.80}"
    if step.type == "CONV_2D" and inputs[0] in fed:
        image = tensors[inputs[0]]["shape"]
        if len(image) != rank or image[-1] % shape[-1]:
            return f"has weights for {shape[-1]:,} channels, but the input {list(image)!s:.80}"
    if bias in step.weights and (size := math.prod(tensors[inputs[bias]]["shape"])) != shape[axis]:
        return f"has {shape[axis]:,} output channels, but a bias of {size:,}"
    return None
