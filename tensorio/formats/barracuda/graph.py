"""A model's layers as a `Graph`, and the facts about them, as Barracuda's reference backend indexes their datasets.

No kernel is stored flipped.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensorio.adapter import graph as facts
from tensorio.adapter.graph import Graph, Operator, OperatorKind, Parameter
from tensorio.formats.barracuda.read import Barracuda, Record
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

# Barracuda has no integer tensors. The floats in these `settings` are taken as integers.
_ROWS = {
    "Gather": OperatorKind({0: Parameter("table")}, rearranges=(0,), settings=(1,)),
    "Reshape Expand Tile": OperatorKind(rearranges=(0,), settings=(1,)),
    "ScatterND TopKIndices TopKValues Resample2D Upsample2D Upsample3D": OperatorKind(settings=(1,)),
    "OneHot ConstantOfShape": OperatorKind(settings=(0,)),
    "RoiAlign NonMaxSuppression": OperatorKind(settings=(2,)),
    "Range": OperatorKind(settings=(0, 1, 2)),
    "Equal": OperatorKind(settings=(0, 1), takes_infinity=True),
    "Flatten Transpose Squeeze Unsqueeze StridedSlice": OperatorKind(rearranges=(0,)),
    "Concat": facts.JOINS,
    "Add": facts.ADDS,
    "Mul": facts.MULTIPLIES,
    "MatMul": OperatorKind(dict.fromkeys((0, 1), Parameter("weight")), "product"),
    "Softmax LogSoftmax": facts.SOFTMAX,
    "Where Min Max": facts.SELECTS,
}
_KINDS = facts.kinds(_ROWS)
# The result of these is made of the values of their inputs, so if it stands for integers then they do too.
_CARRIERS = {
    *("Nop", "Activation", "Dropout", "Add", "Sub", "Mul", "Div", "Min", "Max", "Where", "ScaleBias", "Concat"),
    *("Flatten", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Gather", "Expand", "StridedSlice", "Tile"),
    *("ScatterND", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceSum"),
}


def graph(parsed: Barracuda) -> Graph:
    """The layers that compute. A layer's own datasets are its last operands, and a `Load` only names a tensor."""
    file, layers = parsed.container, list(parsed.by_layer())
    inputs = [item["name"] for item in file["inputs"]] + [memory["input"] for memory in file["memories"]]
    named = [name for layer, _ in layers for name in (*layer["inputs"], layer["name"])]
    edges = facts.edge_names({name: name for name in (*inputs, *named, *file["outputs"])}, parsed.named)
    computing = []
    for layer, tensors in layers:
        if layer["type"] == "Load" and tensors:
            edges |= {result: tensor.name for result, tensor in zip(load_results(layer), tensors, strict=True)}
        else:
            computing.append((layer, tensors))
    operators = []
    for layer, tensors in computing:
        type = str(layer["activation" if layer["type"] == "Activation" else "type"])
        kind = _KINDS.get(type, facts.UNKNOWN)
        if tensors:
            kind = kind._replace(parameters=dict(enumerate(_parameters(type, tensors), len(layer["inputs"]))))
        operands = [*map(edges.get, layer["inputs"]), *(tensor.name for tensor in tensors)]
        operators.append(Operator.of(layer["name"], type, operands, [edges[layer["name"]]], kind=kind, site=layer))
    tensors_by_name = {tensor.name: tensor for _, tensors in layers for tensor in tensors}
    return Graph(operators, tensors_by_name, [edges[it] for it in inputs], [edges[it] for it in file["outputs"]])


def _parameters(type: str, tensors: Sequence[Tensor]) -> list[Parameter]:
    known = _DATASETS.get(type, ())
    if len(tensors) != len(known):
        return [Parameter("weight")] * len(tensors)
    names = ("scale" if known[0] is _CHANNELS else "weight", "bias")
    return [Parameter(name, _role(it.shape, *form)) for name, it, form in zip(names, tensors, known, strict=True)]


def _role(shape: tuple[int, ...], kind: str, listing: str) -> Role | None:
    """None for a shape that the layer cannot use."""
    names = listing.split()
    axes = tuple(names[place] for place in _PLACES.get(len(shape), ()))
    fits = {*axes, "1"} == {*names} and all(n == 1 for n, axis in zip(shape, axes, strict=True) if axis == "1")
    return Role(kind, axes) if fits else None


def load_results(layer: Record) -> list[str]:
    """The names under which other layers read the datasets of a `Load` layer."""
    return [layer["name"]] if len(layer["datasets"]) == 1 else [dataset["name"] for dataset in layer["datasets"]]


def integer_uses(layers: Sequence[Record]) -> dict[int, str]:
    """The datasets that stand for integers, by their `id`, each with the layer that needs them so."""
    needed: dict[str, str] = {}
    uses: dict[int, str] = {}
    for layer in reversed(layers):  # a layer comes after those whose results it reads
        type, inputs = layer["type"], layer["inputs"]
        if type == "Load":
            pairs = zip(load_results(layer), layer["datasets"], strict=True)
            uses |= {id(dataset): needed[result] for result, dataset in pairs if result in needed}
        elif type in _CARRIERS and (use := needed.get(layer["name"])):
            needed |= dict.fromkeys(inputs, use)
            uses |= dict.fromkeys(map(id, layer["datasets"]), use)
        for slot, name in enumerate(inputs):
            if slot in _KINDS.get(type, facts.UNKNOWN).settings:
                needed[name] = f"the {type} layer {layer['name']!r}"
    return uses
