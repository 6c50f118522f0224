"""What each layer's datasets are for, as Barracuda's reference backend indexes them. No kernel is stored flipped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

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


def roles(layer_type: str | int, tensors: Sequence[Tensor]) -> Iterator[tuple[str, Role]]:
    """The roles of one layer's tensors, for those whose shape is one that the layer can use."""
    known = _DATASETS.get(layer_type, ())
    for tensor, (kind, listing) in zip(tensors, known, strict=True) if len(tensors) == len(known) else ():
        names = listing.split()
        axes = tuple(names[place] for place in _PLACES.get(len(tensor.shape), ()))
        if {*axes, "1"} == {*names} and all(n == 1 for n, axis in zip(tensor.shape, axes, strict=True) if axis == "1"):
            yield tensor.name, Role(kind, axes)
