"""The ways in which an exporter may have rearranged a tensor."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, permutations
from operator import mul

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array

MOST_AXES = 6
"""Tensors with more axes longer than 1 are not permuted."""
Shape = tuple[int, ...]


@lru_cache(maxsize=1024)
def transforms(a: Shape, b: Shape) -> list[Transform]:
    """The ways from one shape to another, simplest first: a reshape, or a permutation with axes merged or split."""
    found = [Transform(after=None if a == b else b)]
    if 0 in a:
        return found
    if len(a) > 2 and a[2:] == b[2:] and 1 < b[1] < a[0] and a[1] > 1 and a[0] % b[1] == 0:
        # A grouped transposed convolution: inputs and outputs swap within each group.
        found.append(Transform((a[0] // b[1], b[1], *a[1:]), (0, 2, 1, *range(3, len(a) + 1)), b))
    if sum(size > 1 for size in a) >= sum(size > 1 for size in b):
        found += _permutations(a, b)
    else:
        found += [change.inverse(b) for change in _permutations(b, a)]
    # Where a permutation alone gives the shape, it is likelier than a reshape that scrambles the axes.
    return sorted(found, key=lambda change: (change.before, change.after) != (None, None))


def _permutations(fine: Shape, coarse: Shape) -> Iterator[Transform]:
    """Each reordering of the axes of `fine` after which merging neighbours gives `coarse`."""
    long = [axis for axis, size in enumerate(fine) if size > 1]
    short = [axis for axis, size in enumerate(fine) if size == 1]
    cuts = set(accumulate(coarse, mul)) - {1}
    for order in permutations(long) if len(long) <= MOST_AXES else ():
        sizes = [fine[axis] for axis in order]
        if list(order) == long or not cuts <= set(accumulate(sizes, mul)):
            continue
        if len(fine) == len(coarse) and sizes == [size for size in coarse if size > 1]:
            longs, shorts = iter(order), iter(short)
            yield Transform(axes=tuple(next(longs if size > 1 else shorts) for size in coarse))
        else:
            yield Transform(axes=(*order, *short), after=coarse)


def moved(positions: Array, shape: Shape, change: Transform) -> Array:
    """Where some values of an array of `shape` lie after a transform. Positions count in C order."""
    if change.axes is None:
        return positions
    split = change.before or shape
    index = np.unravel_index(positions, split)
    return np.asarray(np.ravel_multi_index([index[n] for n in change.axes], [split[n] for n in change.axes]))


def spaced(size: int, count: int) -> Array:
    """`count` positions below `size`, from 0 on, that follow no stride which an axis could have."""
    if size <= count:
        return np.arange(count) % size
    golden_ratio = 0.6180339887498949
    return (np.arange(count) * golden_ratio % 1 * size).astype(np.intp)
