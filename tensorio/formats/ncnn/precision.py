"""Turning the quantized layers of an ncnn model into float ones."""

from __future__ import annotations

from tensorio.adapter import casting
from tensorio.adapter.parsed import Changes
from tensorio.errors import Error
from tensorio.formats.ncnn import names, scales
from tensorio.formats.ncnn.layers import Record
from tensorio.formats.ncnn.options import WriteOptions
from tensorio.formats.ncnn.plan import Plan, Planned
from tensorio.formats.ncnn.read import SINGLE, Ncnn
from tensorio.schemas import ncnn
from tensorio.tensor import Tensor

_SWITCHES = ("int8_scale_term", "quantize_term")
"""The params that make a layer a quantized one."""
_CONVERTERS = ("Quantize", "Dequantize", "Requantize")


def dequantized(base: Ncnn, changes: Changes, options: WriteOptions) -> tuple[Record, Plan, list[Tensor]]:
    """The graph without quantization, its plan, and the tensors for that plan."""
    named, kept = {tensor.name: tensor for tensor in changes.tensors}, casting.kept(changes.tensors, options)
    switches = [_switch(layer) for layer in base.plan.layers]
    if all(switch is None for switch in switches):
        return base.container, base.plan, changes.tensors
    if converter := next((layer for layer in base.plan.layers if layer.step.type in _CONVERTERS), None):
        raise Error(f"cannot dequantize: {converter} passes integers between layers, which float layers would misread")
    if changes.in_place and (other := names.other_graph(base.reader.source)):
        raise Error(f"cannot dequantize in place: {other!r} reads the same weights; choose another name")
    file, records = base.container, []
    for stored, switch in zip(file["layers"], switches, strict=True):
        records.append(stored if switch is None else {**stored, "params": _without(stored["params"], switch)})
    file = {**file, "layers": records}
    plan, tensors = Plan.of(file, base.plan.layouts), []
    for old, new in zip(base.plan.layers, plan.layers, strict=True):
        real = scales.of_layer(old, named)
        if held := kept & real.keys():
            raise Error(
                f"cannot keep {min(held)!r} quantized: a layer may hand int8 to the next, so all change or none"
            )
        for member in new.tensors:
            name = old.tensors[member]
            tensors.append(real[name].values.encoded(SINGLE) if name in real else named[name])
    return file, plan, tensors


def _switch(layer: Planned) -> int | None:
    """The id of the param that makes this layer quantized, if it is."""
    layout = layer.step.layout
    for id, param in ncnn.types.params_of(layer.step.type).items():
        if param.name in _SWITCHES and layer.step.params.get(id) and layout is ncnn.LAYOUTS.get(layer.step.type):
            return id
    if any(blob.scales in layer.tensors for _, blob in layer.blobs()):
        raise Error(f"cannot dequantize {layer}: its layout is a custom one")
    return None


def _without(params: bytes | list[Record], id: int) -> bytes | list[Record]:
    if isinstance(params, bytes):
        return ncnn.params.without(params, id)
    return [entry for entry in params if ncnn.binary.id_of(entry["key"]) != id]
