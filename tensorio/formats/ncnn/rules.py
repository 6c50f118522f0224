"""What ncnn refuses or misreads in a model that parses. The sources are its `net.cpp` and its layers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from tensorio.errors import Finding, Note
from tensorio.formats.ncnn import conditions, graph, write
from tensorio.formats.ncnn.layers import Layer, Record, Value, edges_written, is_binary, numbered_edges
from tensorio.formats.ncnn.read import Ncnn
from tensorio.schemas import fields, ncnn

_MOST = 10
"""How many faults of one sort are reported. Finding each one's offset means parsing the graph again."""
_NOT_BUILT = ("ArgMax", "SPP")
_LEFTOVER = re.compile(
    r"(pnnx|torch|torchvision|torchaudio|nn|F|Tensor|tf)\..*|\w+::.*"
    # ONNX operators that onnx2ncnn reports as unsupported and then writes all the same.
    r"|And|ArgMin|Constant|ConstantOfShape|CumSum|Equal|Expand|Gather|GatherElements|GatherND|Greater|GreaterOrEqual"
    r"|Identity|If|Less|LessOrEqual|LogSoftmax|Loop|Mod|NonMaxSuppression|NonZero|Not|OneHot|Or|Range|Resize|Round"
    r"|ScatterElements|ScatterND|Shape|Sign|Size|TopK|Trilu|Unsqueeze|Where|(De)?[Qq]uantizeLinear"
)


class _Flaw(NamedTuple):
    message: str
    path: fields.Path
    kind: str = "runtime-rule"
    is_note: bool = False


def findings(parsed: Ncnn) -> Iterator[Finding]:
    reader, layers = parsed.reader, parsed.layers()
    for faults in (
        _header(parsed, layers),
        _types(parsed),
        _dangling(parsed, layers),
        _shared_edges(layers),
        _params(layers, parsed),
    ):
        for fault in islice(faults, _MOST):
            place = reader.source.label(reader.entry), reader.offset_of(fault.path)
            yield (Note if fault.is_note else Finding)(fault.kind, fault.message, *place)
    if not reader.header_only:
        yield from _values(parsed)


def _header(parsed: Ncnn, layers: Sequence[Layer]) -> Iterator[_Flaw]:
    file = parsed.container
    if not is_binary(file):
        if file["lead"].strip():
            yield _Flaw("ncnn refuses a graph that starts with a UTF-8 byte order mark; save it without", ("lead",))
        if file["layer_count"] != len(layers):
            message = f"the layer count is {file['layer_count']:,}, but the graph has {len(layers):,} layers"
            yield _Flaw(message, ("layer_count",), "wrong-count")
        elif ncnn.text.starts_with_layer(file["rest"]):
            message = f"the layer count is {len(layers):,}, but more layers follow, which ncnn leaves out"
            yield _Flaw(message, ("layer_count",), "wrong-count")
        if parsed.plan.old_spelling:
            yield _Flaw("current releases of ncnn refuse a float with a suffix, such as 2.f", ("layers",))
    if (needed := edges_needed(parsed.container, layers)) > file["edge_count"]:
        message = f"the edge count is {file['edge_count']:,}, but the layers name {needed:,} edges"
        yield _Flaw(message, ("edge_count",), "wrong-count")


def edges_needed(file: Record, layers: Sequence[Layer]) -> int:
    """Without `Input` layers, the edges that the application sets need a number too."""
    if is_binary(file) or any(layer.type == "Input" for layer in layers):
        return edges_written(file)
    return numbered_edges(layers)[1]


def _types(parsed: Ncnn) -> Iterator[_Flaw]:
    """One fault for each type that ncnn lacks, at its first layer. Notes come last."""
    first = {step.type: index for index, (_, step) in reversed(list(enumerate(parsed.plan.steps)))}
    spellings = {type.lower(): type for type in ncnn.types.TYPES}
    faults = []
    for type, index in sorted(first.items(), key=lambda item: item[1]):
        lacks, is_note = f"ncnn has no layer type {type!r}", False
        if type in _NOT_BUILT:
            advice = f"unless it is built with WITH_LAYER_{type.lower()}; do that, or end the graph before this layer"
        elif type in ncnn.types.INDEXES or type in parsed.plan.layouts:
            continue
        elif _LEFTOVER.fullmatch(type):
            advice = "which the converter left over; replace that operation in the source model and convert it again"
        elif type.lower() in spellings:
            advice = f"but has {spellings[type.lower()]!r}; correct the spelling"
        elif is_binary(parsed.container) and parsed.container["layers"][index]["type"] < ncnn.types.FIRST_CUSTOM:
            advice = "and that is no index of a custom type; the graph is damaged, or is for a newer ncnn"
        else:
            advice, is_note = "so the application must register it as a custom layer", True
        faults.append(_Flaw(f"{lacks}, {advice}", ("layers", index, "type"), "unknown-layer", is_note))
    return iter(sorted(faults, key=lambda fault: fault.is_note))


def _dangling(parsed: Ncnn, layers: Sequence[Layer]) -> Iterator[_Flaw]:
    has_inputs = any(layer.type == "Input" for layer in layers)
    first_reads: dict[str, int] = {}
    for operator, slot in parsed.graph.dangling(in_order=True):
        if slot < len(inputs := layers[operator.site].inputs):
            first_reads.setdefault(inputs[slot], operator.site)
    for edge, index in first_reads.items():
        # A graph may do without `Input` layers, and leave it to the application to set its first edges.
        is_fed = not has_inputs and index == 0
        advice = "the application must set it" if is_fed else "ncnn cannot run it; correct the edge's name"
        message = f"layer {layers[index].name!r} reads the edge {edge!r}, which no layer before it writes, so {advice}"
        yield _Flaw(message, ("layers", index, "edges"), "dangling-edge", is_fed)


def _shared_edges(layers: Sequence[Layer]) -> Iterator[_Flaw]:
    """Only the first is noted."""
    consumers: dict[str, Layer] = {}
    for index, layer in enumerate(layers):
        for edge in layer.inputs:
            if consumers.setdefault(edge, layer) is not layer:
                message = (
                    f"layers {consumers[edge].name!r} and {layer.name!r} both read the edge {edge!r}. In its default "
                    "light mode ncnn frees an edge after one use, and may crash if both run; put a Split between"
                )
                yield _Flaw(message, ("layers", index, "edges"), is_note=True)
                return


def _params(layers: Sequence[Layer], parsed: Ncnn) -> Iterator[_Flaw]:
    for index, (layer, (_, step)) in enumerate(zip(layers, parsed.plan.steps, strict=True)):
        is_built_in = layer.type in ncnn.types.INDEXES and step.layout is ncnn.LAYOUTS.get(layer.type)
        if is_built_in and (cause := _refusal(layer, is_binary(parsed.container))):
            yield _Flaw(f"ncnn refuses layer {layer.name!r} ({layer.type}): {cause}", ("layers", index, "params"))


def _refusal(layer: Layer, is_binary: bool) -> str | None:
    """Why ncnn's `load_param` fails on a built-in layer, if it does."""
    known = ncnn.types.params_of(layer.type)
    for id, value in layer.params.items():
        if id in known and not _fits(known[id], value, is_binary):
            wanted = {"int": "an integer", "ints": "an array of integers"}.get(known[id].kind, "an array")
            return f"its param {id} ({known[id].name}) must be {wanted}"
    layout = ncnn.LAYOUTS.get(layer.type) or ncnn.notation.Layout(params=ncnn.types.PARAMS.get(layer.type, ""))
    if layout.value(conditions.TOO_OLD.get(layer.type, "0"), layer.params):
        return "its param is too old, from before ncnn changed how axes are counted; convert the model again"
    for condition in conditions.of(layer.type):
        if not layout.value(condition, layer.params):
            return f"its params must meet `{condition}`"
    if layer.type == "Einsum":
        equation = "".join(chr(code) if 0 < code < 128 else "?" for code in layout.value("equation", layer.params))
        if not re.fullmatch(conditions.EQUATION, equation):
            return f"its equation {equation[:60]!r} must have the letters i to x, and end in i, ij, ijk or ijkl"
    if layer.type == "Reshape" and (text := layout.value("shape_expr", layer.params)).count("(") != text.count(")"):
        return f"the brackets of its shape {text!r} do not pair up"
    counts = len(layer.inputs), len(layer.outputs)
    if counts != (1, 1) and layout.value(conditions.SINGLE.get(layer.type, "0"), layer.params):
        return f"with these params it takes one input and gives one output, but it has {counts[0]} and {counts[1]}"
    if not _are_shapes(layer.params.get(30, ()), counts[1]):
        return "its param 30 does not hold a shape for each output; remove it"
    return None


def _fits(param: ncnn.notation.Param, value: Value, is_binary: bool) -> bool:
    """A number of the wrong kind only gives the default, but an array and the feature mask are checked."""
    if param.kind in ncnn.notation.ARRAY_KINDS:
        return isinstance(value, tuple) and (param.kind != "ints" or is_binary or float not in map(type, value))
    return param.name != "featmask" or isinstance(value, int)


def _are_shapes(hints: Sequence[int], outputs: int) -> bool:
    """Each output has its rank and then three or four sizes."""
    if not (hints and outputs):
        return True
    if len(hints) not in (4 * outputs, 5 * outputs):
        return False
    step = len(hints) // outputs
    for start in range(0, len(hints), step):
        rank, *sizes = hints[start : start + step]
        used = [*sizes[:2], sizes[-1]][:rank] if rank < 4 else sizes
        if not 0 <= rank < step or min(used, default=0) < 0:
            return False
    return True


def _values(parsed: Ncnn) -> Iterator[Finding]:
    result_scales, weight_scales = graph.result_scales(parsed), graph.weight_scales(parsed)
    for tensor, slot in zip(parsed.tensors, parsed.plan.slots, strict=True):
        name, kind, message = tensor.name, "non-finite", None
        if name in result_scales and not np.isfinite(tensor.array()).all():
            message = (
                f"the int8 scale {name!r} is infinite or NaN, so its layer's results no longer depend on the input; "
                "calibrate with data that reaches this layer, or leave the layer out of the table"
            )
        elif name in weight_scales and np.isnan(tensor.array()).any():  # infinity is what a row of zeros gets
            message = f"the int8 scales {name!r} hold NaN; quantize the model again"
        elif tensor.codec.dtype_name not in write.storable(slot, parsed.plan.owners[name]):
            kind = "runtime-rule"
            message = f"{name!r} is int8, but its layer has no scales for it; the two files may not belong together"
        if message:
            yield Finding(kind, message, parsed.reader.source.label(parsed.files[1]), tensor.offset, name)
