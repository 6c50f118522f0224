"""What each layer's datasets are for, as Barracuda's reference backend indexes them. No kernel is stored flipped."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tensorio.adapter.format import Operator
from tensorio.formats.barracuda.read import Barracuda, Record, dataset_of
from tensorio.tensor import Role, Tensor

# Axes in the order S, R, N, T, D, H, W, C. A shape of four entries has only N, H, W and C.
_BIAS = "other", "1 1 1 1 1 1 1 out"
_CHANNELS = "other", "1 1 1 1 1 1 1 channels"
_DENSE = "dense", "1 1 in 1 1 1 1 out"
_DATASETS: dict[str | int, tuple[tuple[str, str], ...]] = {
    "Dense": (_DENSE, _BIAS),
    "Dense3": (_DENSE, _BIAS),
    "Conv2D": (("conv", "1 1 kh 1 1 kw in out"), _BIAS),
    "DepthwiseConv2D": (("depthwise", "1 1 kh 1 1 kw 1 out"), _BIAS),
    "Conv2DTrans": (("transposed", "1 1 kh 1 1 kw in out"), _BIAS),
    "Conv3D": (("conv", "1 kd kh 1 1 kw in out"), _BIAS),
    "ScaleBias": (_CHANNELS, _CHANNELS),
    "Normalization": (_CHANNELS, _CHANNELS),
}
_PLACES = {4: (2, 5, 6, 7), 8: range(8)}

# Barracuda has no integer tensors. These layers take the floats of some inputs, by position, as integers.
_INTEGER_INPUTS: dict[str | int, tuple[int, ...]] = {
    **dict.fromkeys(["Gather", "ScatterND", "TopKIndices", "TopKValues", "Reshape", "Expand", "Tile"], (1,)),
    **dict.fromkeys(["Resample2D", "Upsample2D", "Upsample3D"], (1,)),
    **dict.fromkeys(["OneHot", "ConstantOfShape"], (0,)),
    **dict.fromkeys(["RoiAlign", "NonMaxSuppression"], (2,)),
    "Range": (0, 1, 2),
    "Equal": (0, 1),
}
# The result of these is made of the values of their inputs, so if it stands for integers then they do too.
_CARRIERS = {
    *("Nop", "Activation", "Dropout", "Add", "Sub", "Mul", "Div", "Min", "Max", "Where", "ScaleBias", "Concat"),
    *("Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Gather", "Expand", "StridedSlice", "Tile"),
    *("ScatterND", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
}


def of_layer(layer_type: str | int, tensors: Sequence[Tensor]) -> Iterator[tuple[str, Role]]:
    """The roles of one layer's tensors, for those whose shape is one that the layer can use."""
    known = _DATASETS.get(layer_type, ())
    for tensor, (kind, listing) in zip(tensors, known, strict=True) if len(tensors) == len(known) else ():
        names = listing.split()
        axes = tuple(names[place] for place in _PLACES.get(len(tensor.shape), ()))
        if {*axes, "1"} == {*names} and all(n == 1 for n, axis in zip(tensor.shape, axes, strict=True) if axis == "1"):
            yield tensor.name, Role(kind, axes)


def operators(parsed: Barracuda) -> Iterator[Operator]:
    """The layers that compute. A constant of a `Load` layer is a weight of each layer that reads it."""
    loaded: dict[str, str] = {}
    for layer, tensors in parsed.by_layer():
        if layer["type"] == "Load" and tensors:
            loaded |= {result: tensor.name for result, tensor in zip(load_results(layer), tensors, strict=True)}
            continue
        inputs = [name for name in layer["inputs"] if name not in loaded]
        weights = [tensor.name for tensor in tensors] + [loaded[name] for name in layer["inputs"] if name in loaded]
        type = layer["activation" if layer["type"] == "Activation" else "type"]
        yield Operator(layer["name"], str(type), inputs, [layer["name"]], weights)


def load_results(layer: Record) -> list[str]:
    """The names under which other layers read the datasets of a `Load` layer."""
    return [layer["name"]] if len(layer["datasets"]) == 1 else [dataset["name"] for dataset in layer["datasets"]]


def integer_uses(layers: Sequence[Record], carriers: Collection[str] = _CARRIERS) -> dict[int, str]:
    """The datasets that stand for integers, by their `id`, each with the layer that needs them so."""
    needed: dict[str, str] = {}
    uses: dict[int, str] = {}
    for layer in reversed(layers):  # a layer comes after those whose results it reads
        type, inputs = layer["type"], layer["inputs"]
        if type == "Load":
            pairs = zip(load_results(layer), layer["datasets"], strict=True)
            uses |= {id(dataset): needed[result] for result, dataset in pairs if result in needed}
        elif type in carriers and (use := needed.get(layer["name"])):
            needed |= dict.fromkeys(inputs, use)
            uses |= dict.fromkeys(map(id, layer["datasets"]), use)
        for index in _INTEGER_INPUTS.get(type, ()):
            if index < len(inputs):
                needed[inputs[index]] = f"the {type} layer {layer['name']!r}"
    return uses


def integers(parsed: Barracuda) -> set[str]:
    """The tensors that a layer reads, as they are, for indices, sizes or counts."""
    uses = integer_uses(parsed.container["layers"], carriers=())
    return {tensor.name for tensor in parsed.tensors if id(dataset_of(tensor)) in uses}
