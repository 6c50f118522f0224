"""Storing float32 weights as float16 behind a DEQUANTIZE, as TensorFlow's converter does, and undoing that.

Inputs, outputs and arithmetic stay float32.
"""

from __future__ import annotations

from collections import defaultdict

from tensorio.formats.flatbuffer_files import float_castable
from tensorio.formats.tflite.constants import Site, unnamed
from tensorio.formats.tflite.draft import Draft
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import flatbuffers, tflite
from tensorio.tensor import Tensor

_DEQUANTIZE = "DEQUANTIZE"
_FLOAT16_VERSION = 3
"""The version of DEQUANTIZE that takes float16."""
_WORTH_CASTING = 1024
"""A constant with fewer values and no role may be a bound or an epsilon, and is left exact."""


def castable(parsed: TFLite, dtype: str) -> list[str]:
    graph = parsed.graph

    def is_worth_narrowing(tensor: Tensor) -> bool:
        uses = graph.uses(tensor.name)
        return bool(uses) and (tensor.size >= _WORTH_CASTING or all(map(graph.parameter, uses)))

    names = float_castable(graph, dtype, is_worth_narrowing)
    return [name for name in names if graph.tensors[name].codec.unit and graph.tensors[name].file == parsed.files[0]]


def rewire(draft: Draft, retyped: list[tuple[Site, str]]) -> None:
    """Give constants their new dtype, and their consumers the float32 that they had."""
    by_subgraph: dict[int, set[int]] = defaultdict(set)
    for site, dtype in retyped:
        draft.table(site)["type"] = tflite.DTYPES.index(dtype)
        by_subgraph[site.subgraph].add(site.number)
    for number, constants in by_subgraph.items():
        subgraph = draft.root["subgraphs"][number]
        if retyped[0][1] == "float16":
            _add_decoders(subgraph, number, constants, _dequantize_code(draft.root))
        else:
            _drop_decoders(subgraph, constants)


def _dequantize_code(root: flatbuffers.Values) -> int:
    """The index of the operator code for DEQUANTIZE of float16, which is added if need be."""
    code = tflite.OPERATORS.index(_DEQUANTIZE)
    wanted = {"deprecated_builtin_code": code, "version": _FLOAT16_VERSION, "builtin_code": code}
    if wanted not in root["operator_codes"]:
        root["operator_codes"].append(wanted)
    index: int = root["operator_codes"].index(wanted)
    return index


def _add_decoders(subgraph: flatbuffers.Values, number: int, constants: set[int], code: int) -> None:
    tensors, decoded, operators = subgraph["tensors"], dict[int, int](), list[flatbuffers.Values]()
    for operator in subgraph["operators"]:
        for index in operator["inputs"]:
            if index in constants and index not in decoded:
                decoded[index] = len(tensors)
                name = tensors[index]["name"] or unnamed(number, index)
                tensors.append({"shape": tensors[index]["shape"], "name": f"{name}_dequantize", "has_rank": True})
                operators.append({"opcode_index": code, "inputs": [index], "outputs": [decoded[index]]})
        operator["inputs"] = [decoded.get(index, index) for index in operator["inputs"]]
        operators.append(operator)
    subgraph["operators"] = operators


def _drop_decoders(subgraph: flatbuffers.Values, constants: set[int]) -> None:
    """Their results stay as unused tensors, so that all others keep their indexes."""
    source: dict[int, int] = {}
    operators = []
    for operator in subgraph["operators"]:
        if read := constants.intersection(operator["inputs"]):
            source[operator["outputs"][0]] = read.pop()
        else:
            operator["inputs"] = [source.get(index, index) for index in operator["inputs"]]
            operators.append(operator)
    subgraph["operators"] = operators
