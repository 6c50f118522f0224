"""What users hold of an ncnn model, and making a new one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorio import codecs
from tensorio.adapter import format
from tensorio.adapter.options import made
from tensorio.codecs import Array
from tensorio.errors import BuildError, Error
from tensorio.formats.ncnn import scales, write
from tensorio.formats.ncnn.layers import Layer, text_file
from tensorio.formats.ncnn.options import WriteOptions
from tensorio.formats.ncnn.plan import BadLayer, Layouts, Plan, layouts_with
from tensorio.formats.ncnn.read import SINGLE, Ncnn
from tensorio.model import Model, model_in_memory
from tensorio.schemas import ncnn
from tensorio.tensor import Tensor


class NcnnModel(Model):
    @property
    def parsed(self) -> Ncnn:
        return cast(Ncnn, self.binding.parsed)

    @property
    def layers(self) -> list[Layer]:
        """The graph, as a copy. `build` makes a model of a changed one."""
        return self.parsed.layers()

    def dequantized(self, name: str) -> Array:
        """A tensor as a new float32 array. int8 and block-quantized weights have their scales applied."""
        tensor = self.current()[name]
        if tensor.dtype.kind not in "iu":
            return np.array(codecs.cast(tensor.array(), SINGLE.dtype, name))
        scaled = scales.of_layer(self.parsed.plan.owners[name], self.current())
        if name not in scaled:
            raise Error(f"tensor {name!r} is stored as {tensor.dtype}, but its layer has no scales for it")
        return scaled[name].values.array()


def build(
    layers: Iterable[Layer],
    tensors: Mapping[str, ArrayLike],
    *,
    dtype: DTypeLike | None = None,
    rounding: str | None = None,
    custom: Layouts | None = None,
) -> NcnnModel:
    """A new model in memory, as pnnx would write it.

    `tensors` has an array of the right shape for each `<layer>.<member>` that the params call for. An array keeps its
    dtype if ncnn can use it there, else it becomes float32. `dtype` and `rounding` are as in `save`.
    """
    file, options = text_file(list(layers)), made(WriteOptions, {"dtype": dtype, "rounding": rounding}, "build")
    try:
        plan = Plan.of(file, layouts_with(custom))
    except BadLayer as error:
        raise BuildError(str(error)) from None
    weights = write.weights_of(plan, _tensors_for(plan, tensors), options)
    files = {"model.param": format.build(ncnn.File, file), "model.bin": weights}
    return cast(NcnnModel, model_in_memory("ncnn", files, custom=custom))


def _tensors_for(plan: Plan, arrays: Mapping[str, ArrayLike]) -> list[Tensor]:
    """A tensor for each slot, in a type that the slot can store."""
    if odd := sorted(arrays.keys() ^ plan.names, key=str):
        cause = "is read by no layer with these params" if odd[0] in arrays else "is missing"
        raise Error(f"tensor {odd[0]!r} {cause}")
    tensors = []
    for name, slot in zip(plan.names, plan.slots, strict=True):
        tensor, dtypes = Tensor.of(name, arrays[name]), write.storable(slot, plan.owners[name])
        if tensor.shape != slot.shape:
            raise Error(f"tensor {name!r} has the shape {tensor.shape}, but its layer's params make it {slot.shape}")
        dtype = tensor.codec.dtype_name
        tensors.append(tensor.encoded(codecs.plain(dtype if dtype in dtypes else dtypes[0])))
    return tensors
