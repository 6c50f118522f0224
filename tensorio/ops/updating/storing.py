"""Putting new values into a model in the encodings that it has."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Format
from tensorio.adapter.graph import Use, decoding, moving
from tensorio.adapter.grid import Grid
from tensorio.codecs import Array
from tensorio.codecs.linear import Linear
from tensorio.codecs.lookup import Codebook
from tensorio.errors import CastError, Error
from tensorio.model import Model
from tensorio.ops.diffing.layers import Layer, layers_of
from tensorio.ops.diffing.proof import Gap, agreement
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.schemas import fields
from tensorio.tensor import PART, Tensor

_MOST_HELD = 1 << 27
"""The bytes of changed tensors that wait in memory. Any more are made a second time, as they are written."""
_MOST_CHANGE = 0.25
"""How far a weight of a statically quantized model may move, as a share of its spectral norm."""
_FEW_FLOATS = 4


class Changed(list[str]):
    """The names of the tensors whose stored values changed."""

    notes: tuple[str, ...] = ()
    """What else the user should know of the result."""


class Store:
    """`model` takes the changes, and `side` shows it as it was. `dtype` is for changed tensors that were in blocks."""

    def __init__(self, model: Model, side: Side, dtype: Any) -> None:
        self.model, self.side = model, side
        self._changed: dict[str, None] = {}
        self._biases: dict[Weight, tuple[Array, Array]] = {}
        """For each bias of 32 bits that was touched: its real values, and how much its weight's scale has grown."""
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
        are_real = codecs.kind_of(codecs.name_of(values.dtype)) == "float"
        if are_real and self._is_calibrated and target.name not in self.side.scale_parameters:
            _require_similar(target, values.astype(np.float32, copy=False), self._is_pinned(target))
        if target.scaled and are_real:
            if target.scaled.grid and target.size:
                return self._quantize(target, target.scaled.grid(), values.astype(np.float32, copy=False))
            if type(self._format).store is Format.store and target.stored.is_view and not target.scaled.scheme:
                values = _on_old_steps(target, values)
            elif target.scaled.parameters:
                raise CastError(
                    f"tensor {target.name!r} has changed, and tensorio cannot quantize it again; export anew"
                )
        new = self._encoded(target.stored, values)
        if _is_stored_alike(new, target.stored):
            return
        if self._held + new.nbytes > _MOST_HELD and new.codec.unit and new.nbytes >= PART:
            again = fields.Deferred(new.nbytes, lambda: self._encoded(target.stored, make()).payload)
            new = new.replaced(new.codec, fields.Rope([again]))
        else:
            self._held += new.nbytes
        self._replace(new)

    def _replace(self, new: Tensor) -> None:
        self.model.put(new)
        self._changed[new.name] = None

    @property
    def changed(self) -> Changed:
        changed = Changed(self._changed)
        if changed and self._is_calibrated:
            changed.notes = ("the scales of activations were kept, so check the result with `tensorio verify`",)
        return changed

    def _encoded(self, old: Tensor, values: Array) -> Tensor:
        if self._dtype is not None and _is_in_blocks(old):
            return self._format.store(Tensor.of(old.name, codecs.cast(values, self._dtype, old.name)), None, None)
        # The format quantizes real values itself. Anything else takes the stored dtype.
        are_real = self.side.weights[old.name].scaled and codecs.kind_of(codecs.name_of(values.dtype)) == "float"
        new = Tensor.of(old.name, values if are_real else codecs.cast(values, old.dtype, old.name))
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

    def require_unclipped(self) -> None:
        """A graph may quantize floats as it runs. Its scale is known to reach only as far as their old values."""
        if (graph := self.side.graph) is None:
            return
        for target in map(self.side.weights.__getitem__, self._changed):
            for use in () if target.scaled else graph.consumers(target.name, _converts):
                scale = graph.source(use.operator.operand(1)) if decoding(use) else None
                if scale and scale.name not in self._changed:
                    axis = use.operator.attributes.get("axis", 1)
                    if _exceeds(self.model.tensors[target.name].array(), target.tensor.array(), scale.array(), axis):
                        raise _outgrown(target)

    # Integers beside a scale

    def _quantize(self, target: Weight, grid: Grid, values: Array) -> None:
        if _is_wide(target):
            return self._quantize_bias(target, values=values)
        grid = grid.as_used(target.tensor.array())
        linear = grid.fitted(values)
        biases = self._wide_biases.get(target, [])
        self._write(target, grid, values, linear, [target, *biases])
        if not np.array_equal(linear.scale, grid.linear.scale):
            for bias in biases:
                # Among the matrices of a recurrent layer, nothing says which one a bias's scale goes with.
                if self._weights_by_bias[bias] > 1:
                    raise _outgrown(target)
                self._quantize_bias(bias, growth=np.nan_to_num(linear.scale / grid.linear.scale, nan=1).ravel())

    def _quantize_bias(self, bias: Weight, values: Array | None = None, growth: Array | None = None) -> None:
        """A bias of 32 bits is added to a product of integers, so its scale is a multiple of its weight's."""
        assert bias.scaled and bias.scaled.grid
        earlier = self._biases.get(bias) or (bias.tensor.array(), np.ones(1, np.float32))
        values, growth = earlier[0] if values is None else values, earlier[1] if growth is None else growth
        self._biases[bias], grid = (values, growth), bias.scaled.grid()
        if growth.size not in (1, grid.linear.scale.size):
            raise _outgrown(bias)
        scale = grid.linear.scale * growth.reshape(grid.linear.scale.shape if growth.size > 1 else ())
        self._write(bias, grid, values, grid.linear._replace(scale=scale), [bias])

    def _write(self, target: Weight, grid: Grid, values: Array, linear: Linear, owners: list[Weight]) -> None:
        """`owners` are the tensors whose scales may change along with the target's."""
        codes, (low, high) = grid.codes(values, linear), grid.limits
        if not (np.isfinite(linear.scale).all() and low - 1 <= codes.min() and codes.max() <= high + 1):
            raise _outgrown(target)
        for part in grid.tensors(np.clip(codes, low, high), linear):
            old = self.side.weights[part.name].stored
            new = part if part.site else self._encoded(old, part.array().reshape(old.shape))
            if part.name in self._changed or not _is_stored_alike(new, old):
                if any(owner not in owners for owner in self._scaled_by.get(part.name, ())):
                    raise _outgrown(target)
                self._replace(new)
                self._changed[target.name] = None  # a new scale alone changes its values too

    @cached_property
    def _scaled_by(self) -> dict[str, list[Weight]]:
        """For each tensor of scales or zero points, the weights that depend on it."""
        found = defaultdict(list)
        for weight in self.side.weights.values():
            for name in weight.scaled.parameters if weight.scaled else ():
                found[name].append(weight)
        return found

    @cached_property
    def _wide_biases(self) -> dict[Weight, list[Weight]]:
        """For each weight, the biases of 32 bits that its operators read."""
        by_operator: dict[int, list[Weight]] = defaultdict(list)
        for layer in self.layers:
            by_operator[id(layer.operator or layer)] += layer.weights
        found: dict[Weight, list[Weight]] = defaultdict(list)
        for weights in by_operator.values():
            for weight in (weight for weight in weights if weight.scaled and not _is_wide(weight)):
                found[weight] += filter(_is_wide, weights)
        return found

    @cached_property
    def _weights_by_bias(self) -> Counter[Weight]:
        return Counter(bias for biases in self._wide_biases.values() for bias in set(biases))

    @cached_property
    def _is_calibrated(self) -> bool:
        """Whether the model was quantized statically: with fixed scales for activations, which sample inputs gave."""
        graph, weights = self.side.graph, self.side.weights
        if graph is None or not any(weight.scaled for weight in weights.values()):
            return False
        # The scale of a looked-up row is that of its table, and so a weight's.
        scales = (name for it in graph.operators if it.kind.decodes and it.inputs for name in it.weights)
        return any(map(_is_wide, weights.values())) or any(name not in self._scaled_by for name in scales)

    def _is_pinned(self, target: Weight) -> bool:
        """Whether a scale was calibrated on just this tensor's old values, which leaves them no room to move.

        That is so for what the graph computes of weights alone, such as a norm, and for a few loose floats.
        """
        graph = self.side.graph
        assert graph
        if target.size <= _FEW_FLOATS and not (target.scaled or target.role):
            return True
        return any(graph.needs_no_input(use.operator) for use in graph.consumers(target.name, moving))


def _converts(use: Use) -> bool:
    """Whether an operator hands a tensor on with no scale, as a cast does."""
    return decoding(use) and (use.operator.operand(1) is None or 1 in use.kind.settings)


def _exceeds(new: Array, old: Array, scale: Array, axis: int) -> bool:
    """Whether a value lies more than a step beyond the old ones that share its scale: all, or an index of `axis`."""
    if scale.ndim > 1:  # of blocks, which are held to each value's own place
        axes: tuple[int, ...] = ()
    else:
        axes = tuple(other for other in range(old.ndim) if scale.size == 1 or other != axis % old.ndim)
    beyond = np.maximum(new - old.max(axes, keepdims=True), old.min(axes, keepdims=True) - new)
    return bool(beyond.max() > np.abs(scale).min())


def _is_wide(weight: Weight) -> bool:
    return bool(weight.scaled and weight.scaled.grid) and weight.stored.dtype.itemsize >= 4


def _is_stored_alike(new: Tensor, old: Tensor) -> bool:
    if new.dtype != old.dtype or (new.site and new.site != old.site and new.codec.name == old.codec.name):
        return False
    if new.codec.name != old.codec.name or not (new.codec.unit and old.codec.unit):
        return agreement(Weight(new).read(), Weight(old).read()) == Gap()
    return new.nbytes == old.nbytes and all(
        fields.joined(new.payload[start : start + PART]) == fields.joined(old.payload[start : start + PART])
        for start in range(0, old.nbytes, PART)
    )


def _require_similar(target: Weight, new: Array, is_pinned: bool) -> None:
    """Activations that outgrow their scales are clipped, and those that shrink lose their precision."""
    old = target.read().numbers()
    # A bias may start near zero, so it is measured against activations of an ordinary size.
    least = math.sqrt(target.size) / 4 if target.is_vector else 1e-30
    change = _spectral_norm(new - old) / max(_spectral_norm(old), least)
    if change > (0 if is_pinned else _MOST_CHANGE):
        raise CastError(
            f"tensor {target.name!r} has changed by {change:.0%}, too much for the scales of activations that the "
            "model was calibrated with. Update the model as it was before quantizing, and quantize that again"
        )


def _spectral_norm(weight: Array) -> float:
    """The most by which a weight stretches an input. Training moves all its values one way, which the L2 norm hides.

    By power iteration, since a decomposition of each matrix would take seconds.
    """
    if not weight.any():
        return 0.0
    matrix = weight.reshape(next((size for size in weight.shape if size > 1), 1), -1).astype(np.float64)
    direction = np.random.default_rng(0).standard_normal(matrix.shape[1])
    for _ in range(8):
        direction = matrix @ direction @ matrix
        direction /= np.linalg.norm(direction)
    return float(np.linalg.norm(matrix @ direction))


def _outgrown(target: Weight) -> CastError:
    return CastError(f"tensor {target.name!r} has outgrown the scale that it is quantized with; export anew")


def _needs_plain_type(old: Tensor, cause: str) -> Error:
    return Error(
        f"tensor {old.name!r} has changed, and cannot stay {old.encoding} {old.codec.dtype_name}: {cause}. "
        "To store such tensors in a plain type, give `dtype='float16'` or `dtype='float32'`"
    )


def _on_old_steps(target: Weight, values: Array) -> Array:
    """The codes for new values, where a format tells only the old values and their step."""
    assert target.scaled
    codes, step = target.stored.array(), np.asarray(target.scaled.step())
    with np.errstate(all="ignore"):
        zero_points = np.unique(np.rint(codes - target.tensor.array() / step))
    if len(zero_points) != 1:
        raise CastError(f"tensor {target.name!r} has changed, and its format does not say how to quantize it again")
    return Linear(step, zero_points[0]).codes(values, codes.dtype, target.name)


def _is_in_blocks(tensor: Tensor) -> bool:
    return (tensor.codec.unit or (1,))[0] >= 16
