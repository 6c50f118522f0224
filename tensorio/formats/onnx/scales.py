"""Tensors that are stored as integers, or narrow floats, beside the scale that a node applies to them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorio.adapter.format import Scaled
from tensorio.codecs import Array
from tensorio.codecs.base import regrouped
from tensorio.formats.onnx.graph import Graph, Node, Value
from tensorio.formats.onnx.uses import MOVING, final_readers, source_of
from tensorio.tensor import Tensor

_INPUTS = {
    "DequantizeLinear": (0, 1, 2),
    "QLinearConv": (3, 4, 5),
    "QLinearMatMul": (3, 4, 5),
    "com.microsoft:DequantizeLinear": (0, 1, 2),
    "com.microsoft:DynamicQuantizeMatMul": (1, 2, 3),
    "com.microsoft:GatherBlockQuantized": (0, 2, 3),
    "com.microsoft:MatMulIntegerToFloat": (1, 3, 5),
    "com.microsoft:MatMulNBits": (1, 2, 3),
    "com.microsoft:QAttention": (1, 4, 7),
    "com.microsoft:QGemm": (3, 4, 5),
}
"""Which inputs of an operator are its integers, their scale and their zero point."""
_GROUP_INDICES = 4
"""The input with which `MatMulNBits` deals its columns out to blocks in another order."""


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


class Packing(NamedTuple):
    """`MatMulNBits`: each row of weights is blocks of packed numbers, with a scale and a zero point for each block."""

    scale: Tensor
    zero: Tensor | None
    rows: int
    columns: int
    bits: int
    block: int

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.bits not in (2, 4, 8) or min(self.rows, self.columns, self.block) < 1:
            return False
        blocks, zero = -(-self.columns // self.block), self.zero
        zeros = -(-blocks * self.bits // 8) if zero and zero.codec.dtype_name == "uint8" else blocks
        are_numbers = all(tensor.codec.dtype_name != "object" for tensor in (self.scale, zero or self.scale))
        sizes = 8 * math.prod(shape), self.scale.size, zero.size if zero else self.rows * zeros
        return are_numbers and sizes == tuple(self.rows * n for n in (blocks * self.block * self.bits, blocks, zeros))

    def _numbers(self, tensor: Tensor) -> Array:
        """A row of float32 for each row of weights. Bytes are packed numbers, the first in the lowest bits."""
        values = tensor.array().reshape(self.rows, -1)
        if values.dtype == np.uint8:
            values = regrouped(values.reshape(-1), 1, 8, 8 // self.bits, self.bits)
        return values.reshape(self.rows, -1).astype(np.float32)

    def spread(self, parameter: Tensor, shape: tuple[int, ...]) -> Array:
        return self._numbers(parameter).take(np.arange(self.columns) // self.block, 1)

    def values(self, tensor: Tensor) -> Array:
        zero = self.spread(self.zero, tensor.shape) if self.zero else 2 ** (self.bits - 1)
        values: Array = (self._numbers(tensor)[:, : self.columns] - zero) * self.spread(self.scale, tensor.shape)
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
            shape = (scaling.rows, scaling.columns) if isinstance(scaling, Packing) else tensor.shape
            values = Tensor.lazy(tensor.name, shape, np.dtype(np.float32), partial(scaling.values, tensor))
            step = partial(scaling.spread, scaling.scale, tensor.shape)
            found[tensor.name] = Scaled(values, step, [part.name for part in (scaling.scale, scaling.zero) if part])
    return found


def _scalings(graph: Graph, value: Value) -> Iterator[Scaling | Packing | None]:
    direct = set(final_readers(graph, value, {"Identity"}))
    for node, slot in final_readers(graph, value, MOVING | {"Identity"}):
        scaling = _scaling(graph, node, slot)
        # Once values have moved, as the rows of an embedding do, an axis no longer means the same.
        if (node, slot) in direct or (isinstance(scaling, Scaling) and scaling.scale.size == 1):
            yield scaling
        elif node.op != "Shape":
            yield None


def _scaling(graph: Graph, node: Node, slot: int) -> Scaling | Packing | None:
    if node.op in _INPUTS and slot == _INPUTS[node.op][0]:
        scale, zero = map(node.input, _INPUTS[node.op][1:])
    elif node.op in ("ConvInteger", "MatMulInteger") and slot == 1:
        scale, zero = _dynamic_scale(graph, node), node.input(3)
    else:
        return None
    if not (scale and scale.tensor) or (zero and not zero.tensor):
        return None
    parameters, block = (scale.tensor, zero.tensor if zero else None), node.number(b"block_size")
    match node.op.rpartition(":")[2]:
        case "DequantizeLinear":
            return Scaling(*parameters, node.number(b"axis", 1), block)
        case "MatMulNBits":
            packing = Packing(*parameters, node.number(b"N"), node.number(b"K"), node.number(b"bits", 4), block)
            return None if node.input(_GROUP_INDICES) or node.number(b"weight_prepacked") else packing
        case "GatherBlockQuantized":
            table = source_of(graph, node.input(0))
            is_packed = table is None or table.codec.dtype_name == "uint8"
            return None if is_packed else Scaling(*parameters, node.number(b"quantize_axis", 1), block or 128)
    return Scaling(*parameters, 0 if "Conv" in node.op or node.number(b"transB") else -1)


def _dynamic_scale(graph: Graph, product: Node) -> Value | None:
    """Dynamic quantization casts an integer product, bias added, and multiplies it by the product of two scales."""
    uses = [use for result in product.outputs if result for use in final_readers(graph, result, {"Add", "Cast"})]
    if len(uses) != 1 or uses[0][0].op != "Mul" or uses[0][1] > 1:
        return None
    both = graph.maker(uses[0][0].input(1 - uses[0][1]))
    stored = [value for value in both.inputs if source_of(graph, value)] if both and both.op == "Mul" else []
    return stored[0] if len(stored) == 1 else None
