"""Storing float32 weights as float16 or int8 behind a DEQUANTIZE, as TensorFlow's converter does, and undoing that.

Inputs, outputs and arithmetic stay float32.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from tensorio import codecs
from tensorio.adapter import casting, quantizing
from tensorio.adapter.format import needs_integers
from tensorio.adapter.graph import Use
from tensorio.adapter.quantizing import Quantized
from tensorio.errors import Error
from tensorio.formats.flatbuffer_files import float_castable, float_casts, has_private_decoders
from tensorio.formats.tflite import scales
from tensorio.formats.tflite.constants import ConstantSite, unnamed
from tensorio.formats.tflite.draft import Draft
from tensorio.formats.tflite.options import QUANTIZATIONS, WriteOptions
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import flatbuffers, tflite
from tensorio.tensor import Tensor

_DEQUANTIZE = tflite.OPERATORS.index("DEQUANTIZE")
_VERSIONS = {"float16": 3, "int8": 5}
"""The version of DEQUANTIZE that takes each type, int8 with a scale for each channel."""
_FLOAT32 = tflite.DTYPES.index("float32")
_HYBRID = {"FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL", "EMBEDDING_LOOKUP"}
_HYBRID |= {"LSTM", "RNN", "UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"}
"""The operators to which dynamic-range quantization gives int8 weights beside float inputs."""
_WORTH_CASTING = 1024
"""A constant with fewer values and no role may be a bound or an epsilon, and is left exact."""


class Change(NamedTuple):
    """How a constant is to be stored."""

    stored: Tensor
    quantized: Quantized | None = None


def castable(parsed: TFLite, dtype: str) -> list[str]:
    graph = parsed.graph

    def is_worth_narrowing(tensor: Tensor) -> bool:
        uses = graph.uses(tensor.name)
        return bool(uses) and (tensor.size >= _WORTH_CASTING or all(map(graph.parameter, uses)))

    return [name for name in float_castable(graph, dtype, is_worth_narrowing) if _can_be_retyped(parsed, name)]


def _can_be_retyped(parsed: TFLite, name: str) -> bool:
    """A sparse constant cannot, nor one in another file."""
    return bool(parsed.named[name].codec.unit) and parsed.named[name].file == parsed.files[0]


def planned(parsed: TFLite, tensors: list[Tensor], options: WriteOptions) -> dict[str, Change]:
    """The constants that the options give another type, by name."""
    cast = float_casts(tensors, options, "tflite", lambda dtype: castable(parsed, dtype))
    changes, spared = {name: Change(tensor) for name, tensor in cast.items()}, casting.kept(tensors, options)
    if options.dequantize:
        changes |= _dequantized(parsed, tensors, spared, options.dtype or "float32")
    if options.quantize:
        widened = set(castable(parsed, "float32"))

        def computes_in(tensor: Tensor) -> str | None:
            is_single = tensor.codec.dtype_name == "float32" and _can_be_retyped(parsed, tensor.name)
            return "float32" if is_single or tensor.name in widened else None

        plan = quantizing.planned(parsed.graph, tensors, options, QUANTIZATIONS, computes_in)
        changes |= {name: Change(quantized.codes, quantized) for name, quantized in plan.items()}
    return changes


def _dequantized(parsed: TFLite, tensors: list[Tensor], spared: Collection[str], dtype: object) -> dict[str, Change]:
    graph, scaled, found = parsed.graph, scales.scales(parsed), {}
    if scaled and any(parsed.named[tensor.name] is not tensor for tensor in tensors):
        raise Error("edits cannot be saved along with dequantizing; save them first")
    for name in filter(lambda name: name not in spared, scaled):
        uses, is_public = graph.uses(name), name in graph.inputs or name in graph.outputs
        is_decoded = all(use.kind.action == "widen" for use in uses) and has_private_decoders(graph, name)
        if is_public or not _can_be_retyped(parsed, name) or not (is_decoded or all(map(_is_hybrid, uses))):
            raise needs_integers("tflite")
        found[name] = Change(scaled[name].values.encoded(codecs.plain(codecs.name_of(codecs.dtype_of(dtype)))))
    return found


def _is_hybrid(use: Use) -> bool:
    """Whether an operator takes quantized weights but reads and gives floats. It then takes float weights too."""
    part, subgraph, table = use.operator.site
    tensors = part.root["subgraphs"][subgraph]["tensors"]
    if use.operator.type not in _HYBRID or use.slot not in use.kind.parameters:
        return False
    with part.reading():
        return all(0 <= index < len(tensors) and tensors[index]["type"] == _FLOAT32 for index in table["outputs"])


def rewire(draft: Draft, changes: list[tuple[ConstantSite, Change]]) -> None:
    """Give constants their new type, and their consumers float32."""
    by_subgraph: dict[int, dict[int, str]] = defaultdict(dict)
    for site, (stored, quantized) in changes:
        table = draft.table(site)
        table["type"] = tflite.DTYPES.index(stored.codec.dtype_name)
        if quantized:
            steps = quantized.scales.array().tolist()
            zeros = [0] * len(steps)
            table["quantization"] = {"scale": steps, "zero_point": zeros, "quantized_dimension": quantized.axis}
        elif table["quantization"] is not None and (table["quantization"]["scale"] or table["quantization"]["details"]):
            del table["quantization"]
        by_subgraph[site.subgraph][site.number] = stored.codec.dtype_name
    for number, dtypes in by_subgraph.items():
        subgraph = draft.root["subgraphs"][number]
        _drop_decoders(draft.root, subgraph, dtypes)
        codes = {dtype: _dequantize_code(draft.root, dtype) for dtype in _VERSIONS if dtype in dtypes.values()}
        _add_decoders(subgraph, number, {index: codes[dtype] for index, dtype in dtypes.items() if dtype in codes})


def _dequantize_code(root: flatbuffers.Values, dtype: str) -> int:
    """The index of the operator code for DEQUANTIZE of a dtype, which is added if need be."""
    wanted = {"deprecated_builtin_code": _DEQUANTIZE, "version": _VERSIONS[dtype], "builtin_code": _DEQUANTIZE}
    if wanted not in root["operator_codes"]:
        root["operator_codes"].append(wanted)
    index: int = root["operator_codes"].index(wanted)
    return index


def _add_decoders(subgraph: flatbuffers.Values, number: int, codes: dict[int, int]) -> None:
    """`codes` has the operator code for each constant."""
    tensors, decoded, operators = subgraph["tensors"], dict[int, int](), list[flatbuffers.Values]()
    for operator in subgraph["operators"]:
        for index in operator["inputs"]:
            if index in codes and index not in decoded:
                decoded[index] = len(tensors)
                name = tensors[index]["name"] or unnamed(number, index)
                tensors.append({"shape": tensors[index]["shape"], "name": f"{name}_dequantize", "has_rank": True})
                operators.append({"opcode_index": codes[index], "inputs": [index], "outputs": [decoded[index]]})
        operator["inputs"] = [decoded.get(index, index) for index in operator["inputs"]]
        operators.append(operator)
    subgraph["operators"] = operators


def _drop_decoders(root: flatbuffers.Values, subgraph: flatbuffers.Values, constants: Collection[int]) -> None:
    """Their results stay as unused tensors, so that all others keep their indexes."""
    source: dict[int, int] = {}
    operators = []
    for operator in subgraph["operators"]:
        code = root["operator_codes"][operator["opcode_index"]]
        is_decoder = _DEQUANTIZE in (code["deprecated_builtin_code"], code["builtin_code"])
        if (
            is_decoder
            and len(operator["inputs"]) == len(operator["outputs"]) == 1
            and operator["inputs"][0] in constants
        ):
            source[operator["outputs"][0]] = operator["inputs"][0]
        else:
            operator["inputs"] = [source.get(index, index) for index in operator["inputs"]]
            operators.append(operator)
    subgraph["operators"] = operators
