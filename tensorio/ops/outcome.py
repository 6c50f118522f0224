"""What a conversion did to a model's size and values, in one line."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.host import threads
from tensorio.model import byte_size, counted
from tensorio.tensor import Tensor

_BLOCK = 1 << 18
"""Values per step of a comparison: few enough to stay in the cache, and a multiple of every block size."""


class Outcome(NamedTuple):
    size_before: int
    size_after: int
    tensors: int
    changed: int
    """How many tensors have another precision."""
    worst_error: float = 0.0
    """The largest change of a value, relative to the largest magnitude in its tensor."""
    worst_tensor: str | None = None
    reason: str = ""
    """Why tensors have the precision that they had, if that may surprise."""
    adjusted: str = ""
    """What was done besides, in words."""

    def __str__(self) -> str:
        text = f"{byte_size(self.size_before)} -> {byte_size(self.size_after)}; "
        if self.adjusted and not self.changed:
            return text + self.adjusted
        text += f"{self.adjusted}; then " if self.adjusted else ""
        if not self.changed:
            return text + f"no tensor changed: {self.reason}"
        text += f"{self.changed:,} of {counted(self.tensors, 'tensor')} changed; "
        text += (
            f"worst relative error {self.worst_error:.2g} in {self.worst_tensor!r}" if self.worst_error else "exactly"
        )
        return text + (f"; {self.reason}" if self.reason else "")


def precision(tensor: Tensor) -> tuple[str, object]:
    """What is the same for two tensors unless one was cast or quantized. Compression and order play no part."""
    codec = tensor.codec
    is_lossy = codec.unit and codec.dtype_name == "float32" and codec.unit != (1, 4)
    return codec.dtype_name, codec.name if is_lossy else None


def worst_error(pairs: Sequence[tuple[Tensor, Tensor]]) -> tuple[float, str | None]:
    """Of tensors before and after, the greatest error relative to a tensor's largest value, and that tensor."""
    jobs = [(number, start) for number, (old, new) in enumerate(pairs) for start in _starts(old, new)]

    def compare(job: tuple[int, int | None]) -> tuple[float, float]:
        (old, new), start = pairs[job[0]], job[1]
        if start is None:
            return _errors(old.array().reshape(-1), new.array().reshape(-1))
        count = min(_BLOCK, old.size - start)
        return _errors(old.part(start, count), new.part(start, count))

    batches = list(threads.batches(jobs, lambda job: min(pairs[job[0]][0].size, _BLOCK), 8 * _BLOCK))
    results = [result for batch in threads.spread(lambda batch: list(map(compare, batch)), batches) for result in batch]
    errors, largest = [0.0] * len(pairs), [0.0] * len(pairs)
    for (number, _), (error, size) in zip(jobs, results, strict=True):
        errors[number], largest[number] = max(errors[number], error), max(largest[number], size)
    relative = [(error / size, new.name) for error, size, (_, new) in zip(errors, largest, pairs, strict=True) if size]
    return max(relative, default=(0.0, None))


def _starts(old: Tensor, new: Tensor) -> Iterator[int | None]:
    """Where each part to compare begins; None for the whole."""
    if (
        old.size == new.size
        and old.size
        and all(t.codec.decodable and codecs.kind_of(t.codec.dtype_name) for t in (old, new))
    ):
        in_parts = all(t.codec.unit and _BLOCK % t.codec.unit[0] == 0 for t in (old, new))
        yield from range(0, old.size, _BLOCK) if in_parts else [None]


def _errors(old: Array, new: Array) -> tuple[float, float]:
    """The largest difference of finite values, and the largest of them."""
    with np.errstate(all="ignore"):
        old, new = _widened(old), _widened(new)
        difference = np.abs(new - old)
        error, size = float(difference.max()), float(np.abs(old).max())
        if math.isfinite(error + size):
            return error, size
        finite = np.isfinite(difference)
        return float(difference.max(where=finite, initial=0)), float(np.abs(old).max(where=finite, initial=0))


def _widened(values: Array) -> Array:
    if values.dtype.kind in "biu":
        return values.astype(np.float64)
    return values if values.itemsize > 2 else codecs.cast(values, np.dtype(np.float32), "")
