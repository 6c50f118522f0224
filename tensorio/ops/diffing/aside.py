"""What is provably no weight, and so needs no match."""

from __future__ import annotations

import math

import numpy as np

from tensorio.ops.diffing.sides import Side, Weight

_NEUTRAL = (0.0, 1.0)
_LEAST_POSITIONS = 4
_PRINTED = 2e-6
"""The precision of a number that a graph holds as text of seven digits."""


def is_counter(weight: Weight) -> bool:
    return weight.size == 1 and weight.name.endswith("num_batches_tracked")


def reason(side: Side, weight: Weight, other: Side) -> str | None:
    """Why a tensor that nothing on the `other` side accounts for is no weight, or None if it may be one."""
    if weight.name in side.scale_parameters or weight.name in other.scale_parameters:
        return "a scale or zero point"
    if is_counter(weight):
        return "a count of batches"
    if side.has_graph or weight.name in side.constants:
        return _in_graph(side, weight)
    if not other.has_graph or not weight.size or weight.kind in ("", "complex"):
        return None
    # An exporter works such buffers into the graph, or leaves them out.
    if weight.kind != "float" and _is_range(side, weight):
        return "positions"
    if _is_mask(side, weight):
        return "a mask"
    if weight.size == 1 and _is_a_setting(side.fill(weight), other):
        return "written into the graph"
    if _changes_nothing(side, weight):
        return "changes nothing"
    return None


def _in_graph(side: Side, weight: Weight) -> str | None:
    if weight.name in side.constants or not weight.size:
        return "a constant of the graph"
    fill = side.fill(weight)
    is_gate_bias = fill == 0 and weight.role is not None and bool(weight.gates) and "in" not in weight.role.axes
    if fill is not None and (
        weight.role is None or is_gate_bias or (fill in _NEUTRAL and weight.is_vector and not weight.gates)
    ):
        return "a constant of the graph"
    if weight.role is not None:
        return None
    if _is_mask(side, weight):
        return "a mask"
    return "an encoding of positions" if _encodes_positions(side, weight) else None


def _is_a_setting(value: float | None, graph: Side) -> bool:
    numbers = (number for operator in graph.operators for number in operator.numbers)
    return value is not None and any(math.isclose(value, number, rel_tol=_PRINTED) for number in numbers)


def _is_range(side: Side, weight: Weight) -> bool:
    return (
        weight.size > 1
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


def _encodes_positions(side: Side, weight: Weight) -> bool:
    """Whether it has the sines and cosines of positions, a row for each, or else their falling frequencies."""
    sizes = [size for size in weight.shape if size > 1]
    if weight.kind != "float" or not 1 <= len(sizes) <= 2 or sizes[0] < _LEAST_POSITIONS:
        return False
    if side.head(weight, 1).numbers()[0] not in _NEUTRAL:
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
    is_bounded = np.isin(table[0], _NEUTRAL).all() and np.abs(table).max() <= 1
    return bool(is_bounded and np.abs(neighbours - multiple * middle).max() <= error)


def _changes_nothing(side: Side, weight: Weight) -> bool:
    """A layer's bias of zeros, or part of a batch norm as it is before training."""
    if not weight.is_vector or side.fill(weight) not in _NEUTRAL:
        return False
    layer = [other for other in (weight, *side.kin(weight)) if not is_counter(other)]
    if any(other.statistic == "var" for other in layer) and side.fill(weight) == 1:
        return all(
            side.fill(other) == (other.statistic == "var" or other.name.endswith(("weight", "gamma")))
            for other in layer
        )
    return (
        side.fill(weight) == 0
        and weight.statistic != "var"
        and not weight.name.endswith(("weight", "gamma"))
        and len(layer) > 1
    )
