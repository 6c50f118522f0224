"""Proving that a large tensor is a plain copy of another, a band of rows at a time."""

from __future__ import annotations

import math

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.host import threads
from tensorio.ops.diffing.proof import Gap, agreement
from tensorio.ops.diffing.recipes import along
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.values import Values

_BAND = 1 << 19
"""Memory for so many values is used again and again, which is far quicker than getting new memory for a tensor."""
_LEAST_ROWS = 64
"""In a transposed copy, a narrower band would use only part of each line of the cache."""


def can_stream(source: Weight, change: Transform) -> bool:
    if change.axes is not None and (source.tensor.codec.unit or (0,))[0] != 1:  # rows may end within a block
        return False
    return source.size > _BAND and source.reads_parts


def copy_gap(source: Weight, target: Weight | Values, change: Transform, atol: float = 0.0) -> Gap | None:
    """As `agreement`, of a source after a transform. A target that is a `Weight` must be in the source's order."""
    row = 1 if change.axes is None else math.prod(source.shape[1:])
    step = _BAND if change.axes is None else max(_BAND // row, _LEAST_ROWS) * row
    if isinstance(target, Values):
        target = target.viewed(np.ravel if change.axes is None else change.inverse(source.shape))
    failed: list[int] = []

    def compare(start: int) -> Gap:
        if failed:
            return Gap()
        ours = source.read_part(start, step)
        if isinstance(target, Values):
            theirs = target.viewed(along(0, start // row, (start + step) // row))
        else:
            theirs = target.read_part(start, step)
        ours = ours.viewed(lambda array: array.reshape(theirs.array.shape))
        ours.is_part = theirs.is_part = True
        with np.errstate(all="ignore"):  # each thread has its own setting
            gap = agreement(ours, theirs, atol)
        if gap is None:
            failed.append(start)
        return gap or Gap()

    gaps = threads.spread(compare, range(0, source.size, step))
    return None if failed else Gap(*map(max, zip(*gaps, strict=True)))
