"""Tensors that are computed a few rows at a time, so that they stream like those that lie in a file."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.codecs.blocks import in_blocks
from tensorio.files.ranges import Bytes, File
from tensorio.tensor import Storage, Tensor

_STEP = 1 << 19
"""The bytes that are computed at a time: few enough to stay in the cache."""
_FLOAT32 = np.dtype(np.float32)


def by_rows(name: str, shape: tuple[int, ...], width: int, compute: Callable[[int, Array], object]) -> Tensor:
    """A float32 tensor whose values, in C order, are rows of `width`. The last row may pass the tensor's end.

    `compute(first, out)` fills the matrix `out` with the rows from number `first` on. Any thread may call it.
    """
    file = _Rows(name, math.prod(shape) * _FLOAT32.itemsize, width, compute)
    return Tensor(name, shape, codecs.plain(_FLOAT32), Storage(file.data))


class _Rows(File):
    def __init__(self, label: str, size: int, width: int, compute: Callable[[int, Array], object]) -> None:
        super().__init__(label, size)
        self._width = width
        self._row_size = width * _FLOAT32.itemsize
        self._compute = compute

    def fill(self, start: int, memory: Bytes) -> None:
        # Whole rows are computed in place. The range may also cut a row at either end.
        head = min(-start % self._row_size, len(memory))
        count = (len(memory) - head) // self._row_size
        tail = head + count * self._row_size
        self._fill_within_row(start, memory[:head])
        self._fill_within_row(start + tail, memory[tail:])
        first, rows = (start + head) // self._row_size, memory[head:tail].view(_FLOAT32).reshape(count, self._width)
        in_blocks(count, lambda cut: self._compute(first + cut.start, rows[cut]), max(_STEP // self._row_size, 1))

    def _fill_within_row(self, start: int, memory: Bytes) -> None:
        if len(memory):
            number, offset = divmod(start, self._row_size)
            row = np.empty((1, self._width), _FLOAT32)
            self._compute(number, row)
            memory[:] = row.view(np.uint8)[0, offset : offset + len(memory)]
