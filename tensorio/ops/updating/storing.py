"""Putting new values into a model in the encodings that it has."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.codecs.codebook import Codebook
from tensorio.errors import CastError, Error
from tensorio.model import Model
from tensorio.ops.diffing.layers import Layer, layers_of
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.schemas import fields
from tensorio.tensor import PART, Tensor

_MOST_HELD = 1 << 27
"""The bytes of changed tensors that wait in memory. Any more are made a second time, as they are written."""


class Changed(list[str]):
    """The names of the tensors whose stored bytes changed."""

    notes: tuple[str, ...] = ()
    """What else the user should know of the result."""


class Store:
    """`model` takes the changes, and `side` shows it as it was. `dtype` is for changed tensors that were in blocks."""

    def __init__(self, model: Model, side: Side, dtype: Any) -> None:
        self.model, self.side = model, side
        self.changed = Changed()
        self.has_blocks = any(_is_in_blocks(weight.stored) for weight in side.weights.values())
        self._format = model.binding.format
        self._dtype = None if dtype is None else codecs.dtype_of(dtype)
        self._held = 0

    @cached_property
    def layers(self) -> list[Layer]:
        return layers_of(
            self.side, [it for it in self.side.weights.values() if it.name not in self.side.scale_parameters]
        )

    @cached_property
    def uses(self) -> Counter[Weight]:
        return Counter(weight for layer in self.layers for weight in layer.weights)

    def put(self, target: Weight, make: Callable[[], Array]) -> None:
        """Replace a tensor. For one that has a scale, these are the real values."""
        values = make()
        self._require_finite(target, values)
        if target.scaled and target.scaled.parameters and codecs.kind_of(codecs.name_of(values.dtype)) == "float":
            self.model.put(self._encoded(target.stored, self._codes(target, values)))
        else:
            new = self._encoded(target.stored, values)
            if self._held + new.nbytes > _MOST_HELD and new.codec.unit and new.nbytes >= PART:
                again = fields.Deferred(new.nbytes, lambda: self._encoded(target.stored, make()).payload)
                new = new.replaced(new.codec, fields.Rope([again]))
            else:
                self._held += new.nbytes
            self.model.put(new)
        self.changed.append(target.name)

    def _encoded(self, old: Tensor, values: Array) -> Tensor:
        if self._dtype is not None and _is_in_blocks(old):
            return self._format.store(Tensor.of(old.name, codecs.cast(values, self._dtype, old.name)), None, None)
        is_quantized = self.side.weights[old.name].scaled is not None
        new = Tensor.of(old.name, values if is_quantized else codecs.cast(values, old.dtype, old.name))
        new.site = old.site
        if _is_in_blocks(old):
            try:
                return self._format.store(new, old, old.dtype)
            except Error as error:
                raise _needs_plain_type(old, str(error)) from None
        new = self._format.store(new, old, None if self.model.binding.parsed.weights_only else old.dtype)
        is_widened = new.codec.dtype_name != old.codec.dtype_name or isinstance(old.codec, Codebook)
        if is_widened and self._dtype is None:
            raise _needs_plain_type(old, "tensorio does not quantize to that")
        return new

    def _require_finite(self, target: Weight, values: Array) -> None:
        if codecs.kind_of(codecs.name_of(values.dtype)) not in ("float", "complex"):
            return
        bad = ~np.isfinite(values)
        if not bad.any() or target.name in self._format.expects_non_finite(self.model.binding.parsed):
            return
        if target.kind in ("float", "complex"):  # a mask keeps its infinities
            old, new = target.tensor.array()[bad], values[bad]
            bad[bad] = (old != new) & ~(np.isnan(old) & np.isnan(new))
        if bad.any():
            place = [int(index) for index in np.argwhere(bad)[0]]
            raise Error(f"tensor {target.name!r} would get NaN or infinity: {values[bad].flat[0]} at {place}")

    def _codes(self, target: Weight, values: Array) -> Array:
        """The integers for real values. The tensor of scales is enlarged where they need that."""
        assert target.scaled
        stored, step = target.stored, np.asarray(target.scaled.step(), np.float64)
        if codecs.kind_of(stored.codec.dtype_name) != "int" or stored.shape != target.shape or not (step >= 0).all():
            raise CastError(f"tensor {target.name!r} has changed, and tensorio cannot quantize it again; export anew")
        codes = stored.array().astype(np.float64)
        # A channel that was all zeros may have a step of 0.
        zero = np.nan_to_num(np.rint(codes - target.tensor.array() / step))
        bits = codecs.BITS.get(stored.codec.dtype_name) or 8 * stored.dtype.itemsize
        is_signed = not stored.codec.dtype_name.startswith("u")
        high = 2.0 ** (bits - is_signed) - 1
        low = -high - (codes.min() < -high) if is_signed else 0.0  # symmetric weights leave out the least code
        wanted = np.where(values == 0, 0, values.astype(np.float64) / step)
        growth = np.nan_to_num(np.where(wanted > 0, wanted / (high - zero + 0.5), wanted / (low - zero - 0.5)))
        if growth.max() > 1:
            exact = np.where(wanted > 0, wanted / (high - zero), wanted / (low - zero))
            step_shape = (1,) * (wanted.ndim - step.ndim) + step.shape
            axes = tuple(axis for axis, size in enumerate(step_shape) if size == 1)
            wanted /= self._enlarged(target, step, np.fmax(np.fmax.reduce(exact, axes, keepdims=True), 1))
        return np.asarray(np.clip(np.rint(wanted) + zero, low, high), np.int64)

    def _enlarged(self, target: Weight, step: Array, factors: Array) -> Array:
        """Make the step of a quantized tensor so many times larger, if nothing else depends on it."""
        assert target.scaled
        scale = self.side.weights[target.scaled.parameters[0]]
        others = [weight for weight in self.side.weights.values() if weight.scaled and weight is not target]
        # The scale of a 32-bit bias is a product with the weight's.
        is_shared = any(
            other.stored.dtype.itemsize == 4 or scale.name in other.scaled.parameters
            for other in others
            if other.scaled
        )
        if not is_shared and scale.size == step.size and np.isfinite(factors).all():
            stored = scale.stored.array().astype(np.float64).ravel()
            for power in (1, -1):  # some runtimes multiply by the scale and others divide
                if np.allclose(stored**power, step.ravel(), rtol=1e-5, atol=0):
                    new = self._encoded(scale.stored, (stored * factors.ravel() ** power).reshape(scale.shape))
                    self.model.put(new)
                    self.changed.append(scale.name)
                    return np.reshape(np.nan_to_num(new.array().ravel() / stored, nan=1) ** power, factors.shape)
        raise CastError(f"tensor {target.name!r} has outgrown the scale that it is quantized with; export anew")


def _needs_plain_type(old: Tensor, cause: str) -> Error:
    return Error(
        f"tensor {old.name!r} has changed, and cannot stay {old.encoding} {old.codec.dtype_name}: {cause}. "
        "To store such tensors in a plain type, give `dtype='float16'` or `dtype='float32'`"
    )


def _is_in_blocks(tensor: Tensor) -> bool:
    return (tensor.codec.unit or (1,))[0] >= 16
