"""What is provably no weight, and so needs no match."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from tensorio.adapter.graph import NEUTRAL, moving
from tensorio.ops.diffing.sides import Side, Weight

_TRIVIAL = (0.0, 1.0)
_FINE = 2e-5
"""The relative precision of any type of 16 bits is worse."""
_LEAST_POSITIONS = 4
_LONGEST_SHAPE = 8
_LARGEST_GRID = 1 << 20
_CONSTANT = "a constant of the graph"
_WELL_KNOWN = (
    math.pi,
    2 * math.pi,
    math.pi / 2,
    math.sqrt(2 / math.pi),
    0.044715,
    1.702,
    255,
    math.log(2),
    math.log(10),
)
"""Angles, the terms of GELU's approximations, the range of a pixel, and changes of base."""


def of_target(side: Side, weight: Weight) -> str | None:
    """Why a tensor of a graph may be the exporter's own, or None if it must be a weight."""
    if weight.name in side.constants or weight in side.numbers:
        return _CONSTANT
    if side.graph is None:
        return None
    if not weight.size:
        return _CONSTANT
    fill = side.fill(weight)
    if weight.role is not None:
        if weight.gates:
            return _CONSTANT if fill == 0 and "in" not in weight.role.axes else None
        return _CONSTANT if fill in _TRIVIAL and weight.is_vector and not is_reversed(side, weight) else None
    if fill is not None:
        return _CONSTANT
    if _is_mask(side, weight):
        return "a mask"
    if _is_grid(side, weight):
        return "a grid of coordinates"
    return "an encoding of positions" if _encodes_positions(side, weight) else None


def reason(side: Side, weight: Weight, other: Side, spare: Sequence[Weight] = ()) -> str | None:
    """Why a tensor that nothing on the `other` side accounts for is no weight, or None if it may be one.

    `spare` are the constants there that nothing on this side accounts for.
    """
    if weight.name in side.scale_parameters or weight.name in other.scale_parameters:
        return "a scale or zero point"
    if weight.is_counter:
        return "a count of batches"
    if side.graph or weight.name in side.constants:
        return of_target(side, weight)
    if not other.graph or not weight.size or weight.kind in ("", "complex"):
        return None
    # An exporter works such buffers into the graph, or leaves them out. It does not put other values in their place.
    for told, is_such in (("positions", _is_range), ("a mask", _is_mask)):
        if is_such(side, weight):
            rivals = (it for it in spare if (it.size, it.kind) == (weight.size, weight.kind))
            return told if all(is_such(other, rival) for rival in rivals) else None
    return "changes nothing" if _changes_nothing(side, weight) else None


def is_reversed(side: Side, weight: Weight) -> bool:
    """Whether it is all zeros where ones would change nothing, or the reverse: a gain of zeros, or a bias of ones."""
    parameters = side.graph.parameters(weight.name) if side.graph else {weight.parameter}
    return weight.is_vector and any(1 - NEUTRAL[name] == side.fill(weight) for name in parameters & NEUTRAL.keys())


def is_shape(side: Side, weight: Weight) -> bool:
    """Whether a constant is a few integers that look nothing up, as the shapes and axes are that every graph has."""
    if weight.kind != "int" or weight.size > _LONGEST_SHAPE:
        return False
    return side.graph is None or not any(use.kind.parameters for use in side.graph.consumers(weight.name))


def is_loose(side: Side, weight: Weight) -> bool:
    """Whether a graph does more with a tensor than hand it to layers, as their weight, bias or initial state."""
    for use in side.graph.consumers(weight.name, moving) if side.graph else ():
        is_layer = any(parameter.name != "table" for parameter in use.kind.parameters.values())
        if not is_layer:
            return True
    return False


def may_be_result(side: Side, weight: Weight) -> bool:
    """Whether an exporter may have computed a tensor of a loose one, although it looks like a constant."""
    is_pattern = side.fill(weight) is None and (_is_grid(side, weight) or _encodes_positions(side, weight))
    return is_loose(side, weight) and not (is_pattern or is_shape(side, weight))


def is_operand(side: Side, weight: Weight) -> bool:
    """Whether a constant is one real number that the graph computes with, and no scale of a quantized result."""
    if side.graph is None or weight.kind != "float" or weight.role or side.fill(weight) is None:
        return False
    if weight in side.numbers:
        return not side.numbers[weight].weights  # a layer's numbers are its epsilon and its activation's
    if weight.scaled:
        return True
    return any(not use.kind.decodes and 0 not in use.kind.exact for use in side.graph.consumers(weight.name, moving))


def is_literal(weight: Weight) -> bool:
    """Whether its name is what PyTorch's exporters give a number of the model's code, and not a result."""
    return bool(re.search(r"\bConstant|^val_\d|^scalar_tensor", weight.name))


def is_round(side: Side, weight: Weight) -> bool:
    """False for a tensor of one value that no programmer would write: it was trained, or computed from weights."""
    # In 16 bits, one number in thirty is round by chance.
    is_result = side.share([weight]) > _FINE and side.is_named_by_torch and not is_literal(weight)
    return _is_extreme(side, weight) or (not is_result and looks_round(side, weight))


def _is_extreme(side: Side, weight: Weight) -> bool:
    """Whether it is an epsilon, or what masks a score."""
    return not 1e-4 < abs(side.fill(weight) or 0.0) < 1e4


def looks_round(side: Side, weight: Weight) -> bool:
    """As `is_round`, going by the value alone."""
    if _is_extreme(side, weight):
        return True
    size = abs(side.fill(weight) or 0.0)
    share = max(side.share([weight]) / 2, 6e-7 if weight.is_recomputed else 1.5e-7)
    is_coarse = side.share([weight]) > _FINE

    def is_near(number: float, wanted: float, times: float = 1) -> bool:
        return abs(number - wanted) <= number * share * times

    def is_size(number: float, times: float) -> bool:
        """In 16 bits every large number is near a whole one, so only what divides an axis of some tensor counts."""
        whole = round(number)
        if not (0 < whole <= 1 << 14 and is_near(number, whole, times)):
            return False
        return not is_coarse or any(extent % whole == 0 for extent in side.extents)

    for number in (size, 1 / size):
        shortened = float(f"{number:.{0 if is_coarse else 3}e}")
        if any(is_near(number, known) for known in (shortened, *_WELL_KNOWN)):
            return True
        if is_size(number, 1) or is_size(number**2, 2) or (number < 10 and is_size(math.exp(number), number)):
            return True
    # Attention may multiply its queries and its keys each by the root of its scale.
    return is_size(size**-4, 4)


def _is_range(side: Side, weight: Weight) -> bool:
    return (
        weight.kind != "float"
        and weight.size > 1
        and weight.is_vector
        and np.array_equal(side.values(weight).array.ravel(), np.arange(weight.size))
    )


def _is_mask(side: Side, weight: Weight) -> bool:
    """Whether each position may see just those before it, or those after."""
    if len(weight.shape) < 2 or weight.shape[-1] < 2 or weight.shape[-2] < 2 or weight.kind in ("", "complex"):
        return False
    if len(np.unique(side.head(weight, 32).numbers())) > 2:
        return False
    values = side.values(weight).numbers()
    below, above = values[..., -1, 0].flat[0], values[..., 0, -1].flat[0]
    rows, columns = weight.shape[-2:]
    patterns = (np.where(np.tri(rows, columns, diagonal, bool), below, above) for diagonal in (0, -1))
    return 0 in (below, above) and below != above and any((values == pattern).all() for pattern in patterns)


def _is_grid(side: Side, weight: Weight) -> bool:
    """Whether it has only whole and half numbers, as the anchors and strides of a detector do."""
    if weight.kind != "float" or not 16 <= weight.size <= _LARGEST_GRID:
        return False
    values = side.values(weight)
    numbers, error = values.numbers(), np.minimum(values.reach(), 1 / 8) if weight.scaled else 0
    return bool((np.abs(numbers - np.rint(numbers * 2) / 2) <= error).all() and np.abs(numbers).max() >= 2)


def _encodes_positions(side: Side, weight: Weight) -> bool:
    """Whether it has the sines and cosines of positions, a row for each, or else their falling frequencies."""
    sizes = [size for size in weight.shape if size > 1]
    if weight.kind != "float" or not 1 <= len(sizes) <= 2 or sizes[0] < _LEAST_POSITIONS:
        return False
    if side.head(weight, 1).numbers()[0] not in _TRIVIAL:
        return False
    table = side.values(weight).numbers().astype(np.float64).reshape(sizes)
    # Angles are computed in float32, so their error grows with the position.
    error = 4 * (side.share([weight]) + len(table) * 2.0**-23)
    if table.ndim == 1:
        ratios = table[1:] / table[:-1]
        return bool(0 < ratios[0] < 1 and (np.abs(ratios / ratios[0] - 1) <= error).all())
    # In any wave, the neighbours of each value add up to one multiple of it.
    middle, neighbours = table[1:-1], table[2:] + table[:-2]
    multiple = np.nan_to_num((neighbours * middle).sum(axis=0) / (middle * middle).sum(axis=0))
    is_bounded = np.isin(table[0], _TRIVIAL).all() and np.abs(table).max() <= 1
    return bool(is_bounded and np.abs(neighbours - multiple * middle).max() <= error)


def _changes_nothing(side: Side, weight: Weight) -> bool:
    """A layer's bias of zeros, or part of a norm as it is before training."""
    is_in_layer = any(not other.is_counter for other in side.siblings(weight))
    return bool(weight.parameter) and is_in_layer and side.fill(weight) == NEUTRAL[weight.parameter]
