"""Running a model in ncnn. Its graph need state nothing about an input, so the layers that read it are asked."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from tensorio.adapter.runtime import Port, Runtime
from tensorio.formats.ncnn import driver
from tensorio.formats.ncnn.layers import Layer, is_binary
from tensorio.formats.ncnn.read import Ncnn

_KEEP_CHANNELS = ("Split", "BatchNorm", "Scale", "Interp", "BinaryOp", "UnaryOp", "Clip")
_KEEP_VALUES = ("Split", "Reshape", "Crop", "Slice", "Squeeze", "ExpandDims", "Flatten", "Permute")
_SLIDING = re.compile(r"(?:Convolution|Deconvolution|Pooling)(?:DepthWise)?(?:([13])D)?")
"""The layers that need channels and a number of further axes, two unless the type says otherwise."""
_SIZE_PARAMS = (2, 11, 1, 0)
"""The ids of an Input layer's channels, depth, height and width."""


def runtime(parsed: Ncnn) -> Runtime:
    layers = parsed.layers()
    sources = {edge: layer for layer in layers if layer.type == "Input" for edge in layer.outputs}
    consumed = {edge for layer in layers for edge in layer.inputs}
    inputs = [_input(edge, sources[edge], layers, parsed) for edge in _in_order(list(sources))]
    results = [edge for layer in layers for edge in layer.outputs if edge not in consumed and edge not in sources]
    outputs = [Port(edge) for edge in _in_order(results)]
    binary = is_binary(parsed.container)
    settings = {
        "binary": binary,
        "inputs": [int(port.name) if binary else port.name for port in inputs],
        "outputs": [int(port.name) if binary else port.name for port in outputs],
        "batched": [number for number, port in enumerate(inputs) if port.shape],
    }
    return Runtime(driver.__file__, "tensorio-formats[ncnn]", inputs, outputs, settings, checks_shapes=False)


def _in_order(edges: list[str]) -> list[str]:
    """pnnx numbers the arguments and results of `forward`, but lists them as they are computed."""
    is_numbered = all(re.fullmatch(r"(in|out)[0-9]+", edge) for edge in edges)
    return sorted(edges, key=lambda edge: (len(edge), edge)) if is_numbered else edges


def _input(edge: str, source: Layer, layers: list[Layer], parsed: Ncnn) -> Port:
    is_index = any(layer.type == "Embed" for layer in _consumers(edge, layers, _KEEP_VALUES))
    shape: list[int | None] | None = None
    for layer in _consumers(edge, layers, _KEEP_CHANNELS):
        if (match := _SLIDING.fullmatch(layer.type)) and not (shape and shape[1]):
            is_plain = layer.tensors and layer.type in ("Convolution", "Convolution1D", "Convolution3D")
            channels = parsed.named[layer.tensors[0]].shape[1] if is_plain else None
            shape = [None, channels, *[None] * int(match[1] or 2)]
    sizes = [size for id in _SIZE_PARAMS if isinstance(size := source.params.get(id), int) and size > 0]
    # ncnn ignores these sizes, so some are wrong: old converters wrote them in another order.
    is_usable = sizes and (shape is None or (len(sizes) == len(shape) - 1 and shape[1] in (None, sizes[0])))
    return Port(edge, "int32" if is_index else "float32", shape, [1, *sizes] if is_usable else None)


def _consumers(edge: str, layers: list[Layer], through: Collection[str]) -> Iterator[Layer]:
    edges = {edge}
    for layer in layers:
        if edges.intersection(layer.inputs[:1]):
            yield layer
            edges.update(layer.outputs if layer.type in through and len(layer.inputs) == 1 else ())
