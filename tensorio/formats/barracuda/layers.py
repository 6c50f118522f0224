"""A model's layers as plain values, and what Unity's loader makes of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorio.errors import Error

LAST_4D_VERSION = 16
KERNELS_3D = ("Conv3D", "Conv3DTrans")

_AXIS_IN_8D = {0: 2, 1: 5, 2: 6, 3: 7}
# ReduceL1, ArgMax and ArgMin have an axis too, but Unity leaves theirs as it is.
_AXIS_CONVERTED = {
    *("ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd"),
    *("ReduceSum", "ReduceSumSquare", "Gather", "Concat"),
}
_FUSING_TYPES = {"Dense", "Conv2D", "DepthwiseConv2D", "Conv2DTrans", "Conv3D", "Normalization"}
_FUSABLE = {
    *("Relu", "Tanh", "Sigmoid", "Relu6", "Swish", "Softplus", "Neg", "Sqrt", "Exp", "Log"),
    *("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Erf"),
}
# Where the axes of a shorter shape go among S, R, N, T, D, H, W, C. A vector is taken as channels, as a bias is.
_PLACES = {0: (), 1: (7,), 2: (2, 7), 3: (2, 6, 7), 4: (2, 5, 6, 7), 5: (2, 4, 5, 6, 7), 8: tuple(range(8))}
_PLACES_OF_3D_KERNEL = (1, 2, 5, 6, 7)
LOADED_RANKS = _PLACES.keys()


class Layer(NamedTuple):
    """One layer. `type` and `activation` are Barracuda's names, or numbers where the code is unknown."""

    name: str
    type: str | int
    inputs: Sequence[str] = ()
    tensors: Sequence[str] = ()
    """The names of its datasets, as keys of the model."""
    activation: str | int = "None"
    pad: Sequence[int] = ()
    stride: Sequence[int] = ()
    pool: Sequence[int] = ()
    axis: int = -1
    alpha: float = 1.0
    beta: float = 0.0


def layer_of(stored: Mapping[str, Any], tensors: Sequence[str]) -> Layer:
    """A layer of the container in plain values."""
    values: dict[str, Any] = {name: stored[name] for name in Layer._fields if name in stored}
    values |= {name: tuple(stored[name]) for name in ("inputs", "pad", "stride", "pool")}
    values |= {name: _plain(stored[name]) for name in ("type", "activation")}
    return Layer(**values, tensors=tuple(tensors))


def _plain(code: str | int) -> str | int:
    """A member of an enum without construct's subclass."""
    return code[:] if isinstance(code, str) else int(code)


def axis_in_8d(type: str | int, axis: int) -> int:
    """The axis of a version 16 layer as later versions count it."""
    return _AXIS_IN_8D.get(axis, axis) if type in _AXIS_CONVERTED else axis


def patched(layer: Layer, dataset_names: Sequence[str]) -> Iterator[Layer]:
    """The layers that Unity's loader makes of one stored layer."""
    added = []
    if layer.type == "Load" and len(layer.tensors) > 1:
        added += [
            Layer(name, "Load", layer.inputs, (key,)) for name, key in zip(dataset_names, layer.tensors, strict=True)
        ]
        layer = layer._replace(name=f"{layer.name}_nop", type="Nop", tensors=())
    fuses = layer.type in _FUSING_TYPES and layer.activation in _FUSABLE
    if layer.type != "Activation" and layer.activation != "None" and not fuses:
        added.append(Layer(layer.name, "Activation", (f"{layer.name}_tmp",), activation=layer.activation))
        layer = layer._replace(name=f"{layer.name}_tmp", activation="None")
    yield layer._replace(type="Activation", activation="None") if layer.type == "Dropout" else layer
    yield from added


def stored_shape(shape: Sequence[int], version: int, name: str, is_3d_kernel: bool = False) -> list[int]:
    """A shape with the 4 or 8 entries that a writer of this version stores."""
    places = _PLACES_OF_3D_KERNEL if is_3d_kernel and len(shape) == 5 else _PLACES.get(len(shape))
    if places is None or (version <= LAST_4D_VERSION and len(shape) > 4) or min(shape, default=1) < 1:
        raise Error(f"{name!r} has the shape {tuple(shape)}, which Barracuda version {version} cannot hold")
    sizes = dict(zip(places, shape, strict=True))
    return [sizes.get(place, 1) for place in _PLACES[4 if version <= LAST_4D_VERSION else 8]]
