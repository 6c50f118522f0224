"""What the description says of the model and of its constants."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorio.adapter.format import Operator, Scaled
from tensorio.codecs.linear import Linear
from tensorio.formats.flatbuffer_files import is_mask
from tensorio.formats.sentis import layers
from tensorio.formats.sentis.read import Layer, Sentis, Site, argument
from tensorio.schemas import flatbuffers, sentis
from tensorio.tensor import Role, Tensor

_KERNEL = ("kd", "kh", "kw")
_BY_CHANNEL = ("bias", "scale", "mean", "variance", "slope")
_NO_WEIGHTS = ("min", "max", "value", "sizes")
_TAKE_INFINITY = ("Add", "Where", "Clip", "Pad", "Max", "Min", "Equal", "Less", "LessOrEqual", "Greater")
_GROUPED_TRANSPOSE_VERSION = 6
_GROUP_ARGUMENT = 2


def describe(parsed: Sentis) -> dict[str, Any]:
    with parsed.description.reading():
        plan = parsed.plan
        return {
            "version": parsed.description.root["version"],
            "read_by": _readers(parsed.description.root["version"]),
            "producer": plan["name"],
            "inputs": [_port(plan, *port) for port in zip(plan["inputs_name"], plan["inputs"], strict=False)],
            "outputs": [_port(plan, *port) for port in zip(plan["outputs_name"], plan["outputs"], strict=False)],
            "operators": dict(sorted(Counter(layer.type for layer in parsed.layers).items())),
            "chunks": len(parsed.description.root["segments"]),
        }


def _readers(version: int) -> str:
    """Sentis upgrades a file of an earlier version as it loads it."""
    if version in sentis.RELEASES:
        return f"Sentis {sentis.RELEASES[version]} and later"
    return f"releases after Sentis {sentis.RELEASES[max(sentis.RELEASES)]}" if version else "no release"


def tensor_at(plan: flatbuffers.Record, index: int) -> flatbuffers.Record | None:
    value: flatbuffers.Record | None = plan["values"][index]["val"] if 0 <= index < len(plan["values"]) else None
    return value if value is not None and value.table is sentis.Tensor else None


def _port(plan: flatbuffers.Record, name: str, index: int) -> dict[str, Any]:
    """An input or output, with its type and shape if they are stated. A size that may change is a name or -1."""
    tensor = tensor_at(plan, index)
    if tensor is None or not (tensor["shape_dynamism"] or "fixed_sizes" in tensor):
        return {"name": name}
    port: dict[str, Any] = {"name": name, "dtype": dict(enumerate(sentis.DTYPES)).get(tensor["scalar_type"])}
    if not tensor["shape_dynamism"]:
        port["shape"] = tensor["fixed_sizes"]
    elif not tensor["has_dynamic_rank"]:
        port["shape"] = tuple(_size(plan, dimension["val"]) for dimension in tensor["dynamic_sizes"])
    return port


def _size(plan: flatbuffers.Record, size: flatbuffers.Record | None) -> int | str:
    if size is None or size.table not in (sentis.Int, sentis.Byte):
        return -1
    number: int = size["value"]
    symbols = plan["symbolic_dim_names"]
    return number if size.table is sentis.Int else symbols[number] if number < len(symbols) else f"d{number}"


def uses(parsed: Sentis) -> dict[str, list[tuple[Layer, int]]]:
    """For each constant, the layers that compute with it, and as which of their inputs."""
    names, found = parsed.names(), defaultdict(list)
    for layer in parsed.layers:
        if not layer.is_decoder:
            for number, index in layer.weights.items():
                found[names[index]].append((layer, number))
    return dict(found)


def roles(parsed: Sentis) -> dict[str, Role]:
    found = {}
    with parsed.description.reading():
        for name, readers in uses(parsed).items():
            shape = parsed.named[name].shape
            stated = {role for layer, number in readers if (role := _role(parsed, layer, number, shape))}
            if len(stated) == 1:
                found[name] = stated.pop()
    return found


def _role(parsed: Sentis, layer: Layer, number: int, shape: tuple[int, ...]) -> Role | None:
    """Weights keep ONNX's order of axes, except that the importer turns those of Gemm to in, out."""
    plan, what = parsed.plan, layers.input_name(layer.type, number)
    if layer.type == "LSTM":
        if what == "bias":
            return Role("recurrent", ("direction", "gates"), gates="iofgiofg")
        return Role("recurrent", ("direction", "gates", "in"), gates="iofg") if number in (1, 2) else None
    if what in _BY_CHANNEL and len(shape) == 1:
        return Role("other", ("out",))
    if what == "table":
        return Role("other", ("rows", "columns"))
    if what != "weight":
        return None
    kernel = _KERNEL[len(_KERNEL) + 2 - len(shape) :]
    if layer.type == "Conv":
        return Role("conv", ("out", "in", *kernel), argument(plan, layer.call, _GROUP_ARGUMENT, sentis.Int))
    if layer.type == "ConvTranspose":
        has_groups = parsed.description.root["version"] >= _GROUPED_TRANSPOSE_VERSION
        groups = argument(plan, layer.call, _GROUP_ARGUMENT, sentis.Int) if has_groups else 1
        return Role("transposed", ("in", "out", *kernel), groups)
    is_transposed = layer.type == "MatMul2D" and argument(plan, layer.call, 1, sentis.Bool)
    return Role("dense", ("out", "in") if is_transposed else ("in", "out"))


def operators(parsed: Sentis) -> Iterator[Operator]:
    """Only the model's inputs and outputs have names. Any other result is known by its index in `values`."""
    names = parsed.names()
    with parsed.description.reading():
        plan = parsed.plan
        ports = dict(zip(plan["inputs"], plan["inputs_name"], strict=False))
        ports |= zip(plan["outputs"], plan["outputs_name"], strict=False)
    for name, type, chain, _, weights, is_decoder in parsed.layers:
        read = [index for number, index in enumerate(chain["inputs"]) if index >= 0 and number not in weights]
        inputs, outputs = (
            [ports.get(index) or f"value_{index}" for index in side] for side in (read, chain["outputs"])
        )
        stored = [names[index] for index in weights.values()]
        yield Operator(f"{stored[0]}.{type}" if is_decoder else name, type, inputs, outputs, stored)


def constants(parsed: Sentis) -> list[str]:
    found = []
    for name, readers in uses(parsed).items():
        inputs = {layers.input_name(layer.type, number) for layer, number in readers}
        is_integer = parsed.named[name].codec.dtype_name == "int32"
        if (is_integer and "table" not in inputs) or inputs.issubset(_NO_WEIGHTS):
            found.append(name)
    return found


def bounds(parsed: Sentis) -> list[str]:
    """The constants that are only masks, fills and bounds, for which infinity is a usual value."""
    masked = (name for name, readers in uses(parsed).items() if all(use[0].type in _TAKE_INFINITY for use in readers))
    return [name for name in masked if is_mask(parsed.named[name].array())]


def linear_of(site: Site) -> Linear:
    return Linear(np.array(site.scale, np.float32), np.array(site.zero_point))


def scales(parsed: Sentis) -> dict[str, Scaled]:
    return {tensor.name: _scaled(tensor) for tensor in parsed.tensors if tensor.site.scale is not None}


def _scaled(tensor: Tensor) -> Scaled:
    linear = linear_of(tensor.site)
    values = Tensor.lazy(tensor.name, tensor.shape, np.dtype("float32"), lambda: linear.values(tensor.array()))
    return Scaled(values, lambda: np.abs(linear.scale))
