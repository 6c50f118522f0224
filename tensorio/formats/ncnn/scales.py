"""What ncnn's int8 and block-quantized weights stand for."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tensorio.adapter.format import Scaled
from tensorio.adapter.grid import Grid
from tensorio.codecs import Array, scaled
from tensorio.codecs.linear import Linear
from tensorio.formats.ncnn.graph import role_of
from tensorio.formats.ncnn.plan import Plan, Planned
from tensorio.formats.ncnn.read import SINGLE
from tensorio.schemas import ncnn
from tensorio.tensor import Tensor


def of_model(plan: Plan, tensors: Mapping[str, Tensor]) -> dict[str, Scaled]:
    return {name: found for layer in plan.layers for name, found in of_layer(layer, tensors).items()}


def of_layer(layer: Planned, tensors: Mapping[str, Tensor]) -> dict[str, Scaled]:
    """A layer with scales may store floats too, which are then the real values."""
    return {
        name: _scaled(layer, blob, tensors)
        for name, blob in layer.blobs()
        if blob.scales in layer.tensors and tensors[name].dtype.kind in "iu"
    }


def _scaled(layer: Planned, blob: ncnn.notation.Blob, tensors: Mapping[str, Tensor]) -> Scaled:
    members = [member for member in (blob.member, blob.scales, blob.input_scales) if member in layer.tensors]
    stored, scales, *factors = (tensors[layer.tensors[member]] for member in members)
    bits, block, columns = layer.step.value(f"bits, block, {blob.columns}") if blob.columns else (8, 0, 0)
    shape = (stored.shape[0], columns) if blob.columns else stored.shape

    def divisors() -> Array:
        """The scales, in a shape that broadcasts to that of the values."""
        if blob.columns:
            return np.repeat(scales.array(), block, axis=1)[:, :columns]
        if blob.by_column or scales.size == 1:
            return scales.array().reshape(-1)
        # Each scale covers an equal run of the values, which is one or more whole rows.
        rows = shape[: len(scales.shape)]
        repeated = np.repeat(scales.array(), np.prod(rows) // scales.size)
        return repeated.reshape(rows + (1,) * (len(shape) - len(rows)))

    def applied(numbers: Array) -> Array:
        quotients = scaled.divided(numbers, divisors())
        with np.errstate(all="ignore"):  # `check` reports scales that give infinities
            return quotients * factors[0].array() if factors else quotients

    def values() -> Array:
        return applied(scaled.unpacked(stored.array(), bits, columns) if blob.columns else stored.array())

    def grid() -> Grid:
        steps = np.array(scaled.divided(np.ones(()), divisors()), ndmin=len(shape))

        def tensors(codes: Array, linear: Linear) -> list[Tensor]:
            inverses = np.where(linear.scale == steps, divisors(), 1 / linear.scale).reshape(scales.shape)
            return [Tensor.of(stored.name, codes.astype(np.int8)), Tensor.of(scales.name, inverses)]

        block = tuple(size // count for size, count in zip(shape, steps.shape, strict=True))
        return Grid(Linear(steps, np.zeros(())), block, (-127, 127), tensors)

    tensor = Tensor.lazy(stored.name, shape, SINGLE.dtype, values)
    tensor.role = role_of(blob, layer.step) if blob.role else None
    parameters = [it.name for it in (scales, *factors)]
    parameters += [name for name, other in layer.blobs() if other.scales_results]
    is_by_rows = blob.by_column or scales.size in (1, np.prod(shape[: len(scales.shape)]))
    has_grid = is_by_rows and not (blob.columns or factors)
    return Scaled(tensor, lambda: np.abs(applied(np.ones((), np.int8))), parameters, grid=grid if has_grid else None)
