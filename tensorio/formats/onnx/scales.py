"""Tensors that are stored as integers, or narrow floats, beside the scale that a node applies to them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorio.adapter.format import Scaled
from tensorio.codecs import Array
from tensorio.formats.onnx.graph import Graph, Node, Value
from tensorio.formats.onnx.uses import MOVING, final_readers, source_of
from tensorio.tensor import Tensor

_DEQUANTIZING = ("DequantizeLinear", "com.microsoft:DequantizeLinear")


class Scaling(NamedTuple):
    """`(values - zero) * scale`, with one scale in all, or one for each index or `block` of indices along `axis`."""

    scale: Tensor
    zero: Tensor | None
    axis: int
    block: int = 0

    def fits(self, shape: tuple[int, ...]) -> bool:
        parameters = [self.scale, self.zero or self.scale]
        if any(tensor.codec.dtype_name == "object" for tensor in parameters):
            return False
        if all(tensor.size == 1 for tensor in parameters):
            return True
        if not -len(shape) <= self.axis < len(shape) or self.block < 0:
            return False
        needed = list(shape) if self.block else [shape[self.axis]]
        if self.block:
            needed[self.axis] = -(-shape[self.axis] // self.block)
        return all(tensor.size == 1 or list(tensor.shape) == needed for tensor in parameters)

    def spread(self, parameter: Tensor, shape: tuple[int, ...]) -> Array:
        """The scale or the zero point as float32, in a shape that broadcasts to `shape`."""
        values = parameter.array().astype(np.float32)
        if values.size == 1:
            return values.reshape(())
        if self.block:
            return values.take(np.arange(shape[self.axis]) // self.block, self.axis)
        return values.reshape(-1, *[1] * (len(shape) - 1 - self.axis % len(shape)))

    def values(self, tensor: Tensor) -> Array:
        values = tensor.array().astype(np.float32)
        if self.zero:
            values -= self.spread(self.zero, tensor.shape)
        values *= self.spread(self.scale, tensor.shape)
        return values


def scales(graph: Graph) -> dict[str, Scaled]:
    """The tensors that every reader scales in the same way."""
    found = {}
    for value in graph.stored:
        tensor = value.tensor
        if tensor is None or tensor.codec.dtype_name in ("float32", "float16", "int64", "object"):
            continue
        scalings = set(_scalings(graph, value))
        if len(scalings) == 1 and (scaling := scalings.pop()) and scaling.fits(tensor.shape):
            values = Tensor.lazy(tensor.name, tensor.shape, np.dtype(np.float32), partial(scaling.values, tensor))
            step = partial(scaling.spread, scaling.scale, tensor.shape)
            found[tensor.name] = Scaled(values, step, [part.name for part in (scaling.scale, scaling.zero) if part])
    return found


def _scalings(graph: Graph, value: Value) -> Iterator[Scaling | None]:
    direct = set(final_readers(graph, value, {"Identity"}))
    for node, slot in final_readers(graph, value, MOVING | {"Identity"}):
        scaling = _scaling(graph, node, slot)
        # Once values have moved, as the rows of an embedding do, an axis no longer means the same.
        if (node, slot) in direct or (scaling and scaling.scale.size == 1):
            yield scaling
        elif node.op != "Shape":
            yield None


def _scaling(graph: Graph, node: Node, slot: int) -> Scaling | None:
    axis, block = 0 if "Conv" in node.op else -1, 0
    if node.op in _DEQUANTIZING and slot == 0:
        scale, zero, axis, block = node.input(1), node.input(2), node.number(b"axis", 1), node.number(b"block_size")
    elif node.op in ("QLinearConv", "QLinearMatMul") and slot == 3:
        scale, zero = node.input(4), node.input(5)
    elif node.op in ("ConvInteger", "MatMulInteger") and slot == 1:
        scale, zero = _dynamic_scale(graph, node), node.input(3)
    else:
        return None
    if not (scale and scale.tensor) or (zero and not zero.tensor):
        return None
    return Scaling(scale.tensor, zero.tensor if zero else None, axis, block)


def _dynamic_scale(graph: Graph, product: Node) -> Value | None:
    """Dynamic quantization casts an integer product, bias added, and multiplies it by the product of two scales."""
    uses = [use for result in product.outputs if result for use in final_readers(graph, result, {"Add", "Cast"})]
    if len(uses) != 1 or uses[0][0].op != "Mul" or uses[0][1] > 1:
        return None
    both = graph.maker(uses[0][0].input(1 - uses[0][1]))
    stored = [value for value in both.inputs if source_of(graph, value)] if both and both.op == "Mul" else []
    return stored[0] if len(stored) == 1 else None
