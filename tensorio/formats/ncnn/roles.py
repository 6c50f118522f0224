"""What an ncnn graph says of itself, and of what its tensors are for."""

from __future__ import annotations

from typing import Any

from tensorio.formats.ncnn import graph
from tensorio.formats.ncnn.plan import Step
from tensorio.formats.ncnn.read import Ncnn
from tensorio.schemas import ncnn
from tensorio.tensor import Role

_SHAPE_READERS = ("Reshape", "Crop", "Interp")
"""Layers that take only sizes from any input after their first."""


def described(parsed: Ncnn) -> dict[str, Any]:
    layers = parsed.layers()
    consumed = {edge for layer in layers for edge in layer.inputs}
    return {
        "form": "binary" if graph.is_binary(parsed.container) else "text",
        "layers": len(layers),
        "edges": int(parsed.container["edge_count"]),
        "inputs": [edge for layer in layers if layer.type == "Input" for edge in layer.outputs],
        "outputs": [edge for layer in layers for edge in layer.outputs if edge not in consumed],
        "custom_layers": parsed.plan.custom_types(),
    }


def roles(parsed: Ncnn) -> dict[str, Role]:
    """A packed weight has its role only once it is unpacked."""
    blobs = [(name, blob, layer.step) for layer in parsed.plan.layers for name, blob in layer.blobs()]
    return {name: role_of(blob, step) for name, blob, step in blobs if blob.role and not blob.columns}


def role_of(blob: ncnn.notation.Blob, step: Step) -> Role:
    kind, *axes = blob.role.split()
    return Role(kind, tuple(axes), step.value(blob.groups), blob.gates)


def weight_scales(parsed: Ncnn) -> set[str]:
    layers = parsed.plan.layers
    return {layer.tensors[blob.scales] for layer in layers for _, blob in layer.blobs() if blob.scales in layer.tensors}


def result_scales(parsed: Ncnn) -> set[str]:
    """The scales with which layers turn what they read or write into int8. Calibration found them, not training."""
    return {name for layer in parsed.plan.layers for name, blob in layer.blobs() if blob.scales_results}


def indices(parsed: Ncnn) -> set[str]:
    """The `MemoryData` that is read only for its shape, or as the int32 indices of an `Embed`."""
    if not any(step.type == "MemoryData" for _, step in parsed.plan.steps):
        return set()
    origins: dict[str, str] = {}
    as_indices, as_values = set[str](), set[str]()
    for layer in parsed.layers():
        if layer.type == "MemoryData" and layer.tensors:
            origins |= dict.fromkeys(layer.outputs, layer.tensors[0])
        for position, edge in enumerate(layer.inputs):
            if edge not in origins:
                continue
            if layer.type == "Split":
                origins |= dict.fromkeys(layer.outputs, origins[edge])
            elif layer.type == "Embed" or (position and layer.type in _SHAPE_READERS):
                as_indices.add(origins[edge])
            else:
                as_values.add(origins[edge])
    return as_indices - as_values
