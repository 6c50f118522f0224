"""A matrix of narrow codes whose groups share a scale: what every scheme for quantized checkpoints comes down to."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from tensorio.codecs.base import Array


def unpacked(data: Array, bits: int) -> Array:
    """Each row of a matrix of words as numbers of up to 8 bits, lowest bits first. Leftover bits are dropped."""
    stream = np.unpackbits(np.ascontiguousarray(data).view(np.uint8), axis=1, bitorder="little")
    digits = stream[:, : stream.shape[1] // bits * bits].reshape(len(data), -1, bits)
    numbers: Array = digits @ (1 << np.arange(bits)).astype(np.uint8)
    return numbers


def steps_of(table: Array) -> Array:
    """The distance from each entry to the farther of its two neighbours in value."""
    levels = np.unique(np.where(np.isfinite(table), table, 0))
    gaps = np.diff(levels, prepend=levels[:1], append=levels[-1:])
    steps: Array = np.maximum(gaps[:-1], gaps[1:])[np.searchsorted(levels, table).clip(max=len(levels) - 1)]
    return steps


class Grouped:
    """Values that are `(table[code] - zero) * scale + bias`.

    `read` gives the bytes of a slice of the rows. `table` has a value for each code, so its length tells their width.
    `scale`, `zero` and `bias` have one number for each `block` of rows and columns. If columns are not grouped in
    order, `groups` has the group of each. `scale_step` is how far a scale may be from the one that fitted.
    """

    def __init__(
        self,
        read: Callable[[slice], Array],
        table: Array,
        block: tuple[int, int],
        scale: Array,
        zero: Array | None = None,
        bias: Array | None = None,
        groups: Array | None = None,
        high_bits_first: bool = False,
        scale_step: Array | None = None,
    ) -> None:
        self._read = read
        self._table = table.astype(np.float32)
        self._bits = len(table).bit_length() - 1
        self._block = block
        self._scale, self._zero, self._bias = scale, zero, bias
        self._scale_step = scale_step
        self._groups = groups
        self._high_bits_first = high_bits_first

    def values(self, first: int, out: Array) -> None:
        """Fill `out` with the rows from `first` on."""
        self._look_up(self._values_by_byte, first, out)
        with np.errstate(all="ignore"):
            for operation, parameters in (np.subtract, self._zero), (np.multiply, self._scale), (np.add, self._bias):
                if parameters is not None:
                    self._apply(operation, parameters, first, out)

    def steps(self, first: int, out: Array) -> None:
        """As `values`, but the distance from each value to those that neighbouring codes would give."""
        self._look_up(self._steps_by_byte, first, out)
        with np.errstate(all="ignore"):
            self._apply(np.multiply, self._scale, first, out)
        np.abs(out, out=out)
        if self._scale_step is not None:
            self._apply(np.add, self._scale_step * np.abs(self._table).max(), first, out)

    @cached_property
    def _values_by_byte(self) -> Array:
        return self._by_byte(self._table)

    @cached_property
    def _steps_by_byte(self) -> Array:
        return self._by_byte(steps_of(self._table))

    def _by_byte(self, table: Array) -> Array:
        """A row for each byte, with the entries of the codes in it. One look-up then serves them all."""
        if 8 % self._bits:
            return table[:, None]
        codes = unpacked(np.arange(256, dtype=np.uint8)[:, None], self._bits)
        return np.ascontiguousarray(table[codes[:, ::-1] if self._high_bits_first else codes])

    def _look_up(self, table: Array, first: int, out: Array) -> None:
        data = self._read(slice(first, first + len(out)))
        indexes = unpacked(data, self._bits) if 8 % self._bits else data
        if indexes.shape[1] * table.shape[1] == out.shape[1]:
            table.take(indexes, axis=0, out=out.reshape(*indexes.shape, -1), mode="clip")
        else:  # rows are padded to whole words
            out[...] = table.take(indexes, axis=0).reshape(len(out), -1)[:, : out.shape[1]]

    def _apply(self, operation: np.ufunc, parameters: Array, first: int, out: Array) -> None:
        (height, width), (rows, columns) = self._block, out.shape
        per_row = parameters[np.arange(first, first + rows) // height].astype(np.float32, copy=False)
        if self._groups is not None:
            per_row = per_row.take(self._groups, axis=1)
        elif 1 < width < columns:  # quicker than broadcasting over short runs
            per_row = per_row.repeat(width, axis=1)[:, :columns]
        operation(out, per_row, out=out)
