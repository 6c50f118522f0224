"""Tensors that are stored as integers, or narrow floats, beside the scale that a node applies to them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Scaled
from tensorio.adapter.graph import Graph, Operator, Use
from tensorio.adapter.grid import Grid
from tensorio.adapter.quantizing import dequantized, rows_of
from tensorio.codecs import Array
from tensorio.codecs.base import regrouped
from tensorio.codecs.linear import Linear, limits
from tensorio.tensor import Tensor

_INPUTS = {
    "DequantizeLinear": [(0, 1, 2)],
    "QLinearConv": [(3, 4, 5)],
    "QLinearMatMul": [(0, 1, 2), (3, 4, 5)],
    "com.microsoft:DequantizeLinear": [(0, 1, 2)],
    "com.microsoft:DynamicQuantizeLSTM": [(1, 8, 9), (2, 10, 11)],
    "com.microsoft:DynamicQuantizeMatMul": [(1, 2, 3)],
    "com.microsoft:GatherBlockQuantized": [(0, 2, 3)],
    "com.microsoft:MatMulIntegerToFloat": [(1, 3, 5)],
    "com.microsoft:MatMulNBits": [(1, 2, 3)],
    "com.microsoft:QAttention": [(1, 4, 7)],
    "com.microsoft:QGemm": [(3, 4, 5)],
    "com.microsoft:QLinearAdd": [(0, 1, 2), (3, 4, 5)],
    "com.microsoft:QLinearMul": [(0, 1, 2), (3, 4, 5)],
}
"""Which inputs of an operator are integers, each with their scale and their zero point."""
_BIASES = {"QLinearConv": 8, "com.microsoft:QGemm": 6}
"""The input that is added to a product of integers. Its scale is that of the weight times that of the first input."""
_WEIGHT_SCALE, _INPUT_SCALE = 4, 1
_GROUP_INDICES = 4
"""The input with which `MatMulNBits` deals its columns out to blocks in another order."""


class Scaling(NamedTuple):
    """`(values - zero) * scale`, with one scale in all, or one for each index or `block` of indices along `axis`."""

    scale: Tensor
    zero: Tensor | None
    axis: int
    block: int = 0
    factor: Tensor | None = None
    """One number that the scale is multiplied by."""

    def fits(self, shape: tuple[int, ...]) -> bool:
        parameters = [self.scale, self.zero or self.scale]
        if any(tensor.codec.dtype_name == "object" for tensor in (*parameters, self.factor or self.scale)):
            return False
        if self.factor and self.factor.size != 1:
            return False
        if all(tensor.size == 1 for tensor in parameters):
            return True
        if not -len(shape) <= self.axis < len(shape) or self.block < 0:
            return False
        needed = list(shape) if self.block else [shape[self.axis]]
        if self.block:
            needed[self.axis] = -(-shape[self.axis] // self.block)
        return all(tensor.size == 1 or list(tensor.shape) == needed for tensor in parameters)

    def spread(self, parameter: Tensor, shape: tuple[int, ...], rows: range | None = None) -> Array:
        """The scale or the zero point as float32, in a shape that broadcasts to `shape`, or to some `rows` of it."""
        if parameter.size == 1:
            return parameter.array().astype(np.float32).reshape(())
        axis, rows = self.axis % len(shape), range(shape[0]) if rows is None else rows
        if not self.block:
            values = rows_of(parameter, rows) if axis == 0 else parameter.array()
            return values.astype(np.float32).reshape(-1, *[1] * (len(shape) - 1 - axis))
        blocks = np.asarray(rows if axis == 0 else range(shape[axis]), int) // self.block
        if axis == 0:
            rows = range(rows.start // self.block, -(-rows.stop // self.block))
            blocks -= rows.start
        taken: Array = np.take(rows_of(parameter, rows).astype(np.float32), blocks, axis)
        return taken

    def step(self, shape: tuple[int, ...], rows: range | None = None) -> Array:
        scale = self.spread(self.scale, shape, rows)
        return scale * self.spread(self.factor, shape) if self.factor else scale

    def values(self, tensor: Tensor) -> Tensor:
        def scaled(codes: Array, rows: range) -> Array:
            values = codes.astype(np.float32)
            if self.zero:
                values -= self.spread(self.zero, tensor.shape, rows)
            values *= self.step(tensor.shape, rows)
            return values

        return dequantized(tensor, scaled)

    def grid(self, tensor: Tensor) -> Grid:
        shape, axis = tensor.shape, self.axis % len(tensor.shape) if self.scale.size > 1 else None
        block = Grid.block_along(shape, axis)
        if self.block and axis is not None:
            block = tuple(self.block if other == axis else 1 for other in range(len(shape)))
        blocks = [-(-size // step) for size, step in zip(shape, block, strict=True)]
        scale = self.scale.array().reshape(blocks) * (self.factor.array().reshape(()) if self.factor else 1)
        is_per_block = self.zero is not None and self.zero.size == self.scale.size
        zero = (
            self.zero.array().astype(np.float32).reshape(blocks if is_per_block else ()) if self.zero else np.zeros(())
        )

        def tensors(codes: Array, linear: Linear) -> list[Tensor]:
            parts = [(tensor, codes), (None if self.factor else self.scale, linear.scale)]
            parts.append((self.zero if is_per_block else None, linear.zero_point))
            return [_like(old, values) for old, values in parts if old]

        return Grid(Linear(scale, zero), block, limits(tensor.dtype), tensors, is_per_block)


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

    def values(self, tensor: Tensor) -> Tensor:
        def scaled() -> Array:
            zero = self.spread(self.zero, tensor.shape) if self.zero else 2 ** (self.bits - 1)
            values: Array = (self._numbers(tensor)[:, : self.columns] - zero) * self.spread(self.scale, tensor.shape)
            return values

        return Tensor.lazy(tensor.name, (self.rows, self.columns), np.dtype(np.float32), scaled)

    def step(self, shape: tuple[int, ...]) -> Array:
        return self.spread(self.scale, shape)

    def grid(self, tensor: Tensor) -> Grid:
        scale, middle = self.scale.array().reshape(self.rows, -1), np.array(2.0 ** (self.bits - 1))
        zero = self._numbers(self.zero)[:, : scale.shape[1]] if self.zero else middle

        def packed(old: Tensor, numbers: Array) -> Tensor:
            if old.dtype != np.uint8:
                return _like(old, numbers)
            whole = self._numbers(old).astype(np.uint8)  # with what pads the last block
            whole[:, : numbers.shape[1]] = numbers
            return _like(old, regrouped(whole.reshape(-1), 8 // self.bits, self.bits, 1, 8))

        def tensors(codes: Array, linear: Linear) -> list[Tensor]:
            zeros = [packed(self.zero, linear.zero_point)] if self.zero else []
            return [packed(tensor, codes), _like(self.scale, linear.scale), *zeros]

        return Grid(Linear(scale, zero), (1, self.block), (0, 2**self.bits - 1), tensors, self.zero is not None)


def _like(old: Tensor, values: Array) -> Tensor:
    is_integer = codecs.kind_of(old.codec.dtype_name) == "int"
    return Tensor.of(old.name, np.asarray(values, np.int64 if is_integer else None).reshape(old.shape))


def scales(graph: Graph) -> dict[str, Scaled]:
    """The tensors that every consumer scales in the same way."""
    found = {}
    for tensor in graph.tensors.values():
        if tensor.codec.dtype_name in ("float32", "float16", "int64", "object"):
            continue
        scalings = set(_scalings(graph, tensor.name))
        if len(scalings) == 1 and (scaling := scalings.pop()) and scaling.fits(tensor.shape):
            parts = scaling.scale, scaling.zero, scaling.factor if isinstance(scaling, Scaling) else None
            grid = partial(scaling.grid, tensor) if codecs.kind_of(tensor.codec.dtype_name) == "int" else None
            step, names = partial(scaling.step, tensor.shape), [part.name for part in parts if part]
            found[tensor.name] = Scaled(scaling.values(tensor), step, names, grid=grid)
    return found


def _scalings(graph: Graph, name: str) -> Iterator[Scaling | Packing | None]:
    unmoved = {id(use) for use in graph.consumers(name, _copies)}
    for use in graph.consumers(name, lambda use: _copies(use) or use.slot in use.kind.rearranges):
        scaling = _scaling(graph, *use)
        # Once values have moved, as the rows of an embedding do, an axis no longer means the same.
        if id(use) in unmoved or (isinstance(scaling, Scaling) and scaling.scale.size == 1):
            yield scaling
        elif use.operator.type != "Shape":
            yield None


def _copies(use: Use) -> bool:
    return use.operator.type == "Identity"


def _scaling(graph: Graph, operator: Operator, slot: int) -> Scaling | Packing | None:
    op, attribute = operator.site.op, operator.site.integer
    if slot == _BIASES.get(op):
        own, factor = (graph.tensors.get(operator.operand(it) or "") for it in (_WEIGHT_SCALE, _INPUT_SCALE))
        return Scaling(own, None, -1, factor=factor) if own and factor else None
    if inputs := next((inputs for inputs in _INPUTS.get(op, ()) if inputs[0] == slot), None):
        scale, zero = map(operator.operand, inputs[1:])
    elif op in ("ConvInteger", "MatMulInteger") and slot == 1:
        scale, zero = _dynamic_scale(graph, operator), operator.operand(3)
    else:
        return None
    if scale is None or scale not in graph.tensors or (zero and zero not in graph.tensors):
        return None
    parameters, block = (graph.tensors[scale], graph.tensors[zero] if zero else None), attribute("block_size")
    match operator.type:
        case "DequantizeLinear":
            return Scaling(*parameters, attribute("axis", 1), block)
        case "DynamicQuantizeLSTM":  # a scale for each direction, or for each of its columns
            weight = graph.source(operator.operand(slot))
            if weight is None or (len(weight.shape), len(parameters[0].shape)) != (3, 2):
                return Scaling(*parameters, 0)
            directions, rows, columns = weight.shape
            own, zeros = (
                it and it.renamed(it.name, (directions, 1, it.size // (directions or 1))) for it in parameters
            )
            return Scaling(own, zeros, 1, rows) if own and own.size == directions * columns else None
        case "MatMulNBits":
            packing = Packing(*parameters, attribute("N"), attribute("K"), attribute("bits", 4), block)
            return None if operator.operand(_GROUP_INDICES) or attribute("weight_prepacked") else packing
        case "GatherBlockQuantized":
            table = graph.source(operator.operand(0))
            is_packed = table is None or table.codec.dtype_name == "uint8"
            return None if is_packed else Scaling(*parameters, attribute("quantize_axis", 1), block or 128)
    return Scaling(*parameters, -2 if slot == 0 else 0 if "Conv" in op or attribute("transB") else -1)


def _dynamic_scale(graph: Graph, product: Operator) -> str | None:
    """Dynamic quantization casts an integer product, bias added, and multiplies it by the product of two scales."""

    def through(use: Use) -> bool:
        return use.slot == 0 and use.operator.type in ("Add", "Cast")

    uses = [use for result in product.outputs for use in graph.consumers(result, through)]
    if len(uses) != 1 or uses[0].operator.type != "Mul" or uses[0].slot > 1:
        return None
    both = graph.producer(uses[0].operator.operand(1 - uses[0].slot))
    stored = [edge for edge in both.operands if graph.source(edge)] if both and both.type == "Mul" else []
    return stored[0] if len(stored) == 1 else None
