"""Looking at every value of a model: in parts, on all cores, and never more than a part at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import NamedTuple, TypeVar

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array
from tensorio.errors import FormatError
from tensorio.host import threads
from tensorio.tensor import PART, Tensor

T = TypeVar("T")

_BLOCK = 1 << 18
"""Values per part. A second pass over so many finds them in the cache."""
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}


class Stats(NamedTuple):
    """Of a tensor's finite values, or their magnitudes if complex. NaN if there are none."""

    min: float = math.nan
    max: float = math.nan
    mean: float = math.nan
    std: float = math.nan
    finite: int = 0
    """How many values these figures cover."""


def measured(tensors: Sequence[Tensor], measure: Callable[[Array], T]) -> list[list[T] | FormatError]:
    """For each tensor, what `measure` gives for flat blocks of its values, or the error that decoding them raised.

    The blocks are in no particular order, but always in the same one.
    """
    jobs = [(*part, number) for number, tensor in enumerate(tensors) for part in _as_stored(tensor).parts(_BLOCK)]
    done: dict[int, list[T] | FormatError] = {}

    def work(batch: Sequence[int]) -> None:
        with np.errstate(all="ignore"):
            for job in batch:
                try:
                    values = jobs[job][1]()
                    done[job] = [measure(values[start : start + _BLOCK]) for start in range(0, values.size, _BLOCK)]
                except FormatError as error:
                    done[job] = error

    threads.spread(work, list(threads.batches(range(len(jobs)), lambda job: jobs[job][0], PART)))
    results: list[list[T] | FormatError] = [[] for _ in tensors]
    for job, (_, _, number) in enumerate(jobs):
        if isinstance(so_far := results[number], list):
            if isinstance(outcome := done[job], list):
                so_far += outcome
            else:
                results[number] = outcome
    return results


def _as_stored(tensor: Tensor) -> Tensor:
    """A view with other strides than C's would be copied whole. Its values in the order of memory are as good."""
    if tensor.codec.unit or not tensor.is_view or tensor.size <= _BLOCK:
        return tensor
    try:
        array = tensor.array()
    except FormatError:  # which its parts will raise again
        return tensor
    forwards = tuple(slice(None, None, -1 if step < 0 else 1) for step in array.strides)
    return Tensor.of(tensor.name, array[forwards].ravel("K"))


def all_finite(values: Array) -> bool:
    """Whether a flat array has no NaN or infinity."""
    if values.dtype.kind in "fc" and values.itemsize > 2:
        return bool(np.logical_and.reduce(np.isfinite(values)))
    name = codecs.name_of(values.dtype)
    if name in _INFINITY and values.dtype.isnative:
        # numpy has no vector loop for these. As integers, what is not finite is largest among the values of its sign.
        top = _INFINITY[name]
        return bool(values.view(np.int16).max() < top and values.view(np.uint16).max() < top | 0x8000)
    if values.itemsize == 1 and codecs.kind_of(name) == "float":
        codes = values.view(np.uint8)
        return not any((codes == code).any() for code in _not_finite(name))
    return codecs.kind_of(name) != "float" or bool(np.isfinite(values).all())


@cache
def _not_finite(name: str) -> list[int]:
    codes = np.arange(1 << codecs.BITS[name], dtype=np.uint8)
    return list(codes[~np.isfinite(codes.view(codecs.dtype_of(name)).astype(np.float32))])


def statistics(tensors: Sequence[Tensor]) -> dict[str, Stats]:
    """The statistics of those tensors that hold numbers and can be decoded."""
    numeric = [tensor for tensor in tensors if tensor.codec.decodable and codecs.kind_of(tensor.codec.dtype_name)]
    found = {}
    for tensor, parts in zip(numeric, measured(numeric, _of_part), strict=True):
        if isinstance(parts, FormatError):
            raise parts
        found[tensor.name] = reduce(_merged, parts, Stats())
    return found


def _of_part(values: Array) -> Stats:
    if values.dtype.kind == "c":
        values = np.abs(values)
    elif values.itemsize <= 2:  # numpy has no vector loops for the narrow floats
        values = codecs.cast(values, np.dtype(np.float32), "")
    low, high = float(values.min()), float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = values[np.isfinite(values)]
        return _of_part(finite) if finite.size else Stats()
    wide, scale = values.astype(np.float64), 1.0
    if max(-low, high) > 1e100:  # their squares could overflow
        scale = max(-low, high)
        wide /= scale
    mean = float(wide.sum()) / wide.size
    wide -= mean
    return Stats(low, high, mean * scale, math.sqrt(np.einsum("i,i", wide, wide) / wide.size) * scale, wide.size)


def _merged(a: Stats, b: Stats) -> Stats:
    if not (a.finite and b.finite):
        return a if a.finite else b
    count = a.finite + b.finite
    p, q = a.finite / count, b.finite / count
    std = math.hypot(a.std * p**0.5, b.std * q**0.5, (a.mean - b.mean) * (p * q) ** 0.5)
    return Stats(min(a.min, b.min), max(a.max, b.max), a.mean * p + b.mean * q, std, count)
