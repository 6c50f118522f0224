"""Runs of zeros that a failed download left in a model's weights.

Sound models hold zeros too: biases, fresh LoRA matrices, padding rows, pruned channels. Those begin where a tensor or a
row does. A download stops anywhere, in the middle of values that were dense until then.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.adapter.parsed import Parsed
from tensorio.codecs import Array
from tensorio.codecs.strided import Fortran
from tensorio.errors import Finding, Note
from tensorio.ops.diagnosis.advice import advised
from tensorio.ops.diagnosis.zeros import CAUSE, LEAST_RUN, end_of_run, start_of_run
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_LEAST_ZERO_FILE = 1 << 16
_BEFORE = 256
"""How many bytes before a run must be dense."""
_MOST_PADDING = 0.3
"""The share of a model's last tensor that may be rows of padding."""
_MANY_MATRICES = 3
"""So many whole matrices of zeros in a row are no design, even if the run begins where one of them does."""
_BORN_AS_ZEROS = re.compile(r"lora|adapter|zero|bias|mask|exp_avg|moment|grad|optim|state|cache", re.IGNORECASE)
"""Parts of the names of matrices that training starts as zeros, or that hold no weights."""
_CHUNK = 1 << 20
_SHORTEST_ROW = 16
_COMPARED = 1 << 16
"""How many bytes before a run are searched for other zeros."""
_MOST_RUNS = 64
"""How many runs of one tensor are looked at. One with more is sparse by design."""


def may_hold_run(values: Array) -> bool:
    """A quick test of a flat block of values, which looks at one in every 512 bytes."""
    probes = values[:: max(512 // values.itemsize, 1)]
    return values.nbytes >= LEAST_RUN and probes.size - int(np.count_nonzero(probes)) >= LEAST_RUN // 512 - 1


def findings(parsed: Parsed, suspects: Collection[str]) -> Iterator[Finding]:
    """`suspects` names the tensors in which the scan met many zeros. The end of each file is looked at too."""
    source = parsed.reader.source
    companions = {name: source.read(name) for name in parsed.files[1:]}
    empty = [name for name, data in companions.items() if LEAST_RUN <= len(data) == end_of_run(data, 0)]
    if empty := [name for name in empty if _was_filled(parsed, name, is_alone=len(empty) == len(companions))]:
        cause = advised(f"holds nothing but zeros, {CAUSE}", "zero-filled")
        yield from (Finding("zero-filled", cause, source.label(name), 0) for name in empty)
        return
    # In the order of the files' bytes, which need not be that of the listing.
    order: dict[str | None, int] = {file: number for number, file in enumerate(parsed.files)}
    tensors = sorted(parsed.tensors, key=lambda tensor: (order.get(tensor.file, 0), tensor.offset or 0))
    lasts = {tensor.file: tensor for tensor in tensors if tensor.nbytes}
    tails = [tensor.name for tensor in lasts.values() if not any(bytes(tensor.payload[-64:]))]
    if not (tails or suspects):
        return
    weights = _Weights([tensor for tensor in tensors if tensor.nbytes and (tensor.codec.unit or tensor.is_view)])
    starts, reached = set(), len(weights.data) + 1
    for place in sorted((weights.places[name] for name in tails if name in weights.places), reverse=True):
        if weights.starts[place + 1] < reached:  # else it ends within the run that was just found
            starts.add(reached := start_of_run(weights.data, weights.starts[place + 1]))
    for name in suspects:
        starts.update(weights.runs_in(name) if name in weights.places else ())
    for start in sorted(starts):
        if run := weights.run_at(start):
            tensor, within = weights.tensor_at(start)
            cause = f"{run.size:,} bytes of weights are zeros, from tensor {tensor.name!r} on"
            offset = None if tensor.offset is None or not tensor.is_view else tensor.offset + within
            where = source.label(tensor.file or ""), offset, tensor.name, run.size
            if run.is_damage:
                yield Finding("zero-filled", advised(f"{cause}, {CAUSE}", "zero-filled"), *where)
                return
            yield Note("zero-filled", f"{cause}. They start on a row, as unused rows do", *where)


def _was_filled(parsed: Parsed, file: str, is_alone: bool) -> bool:
    """Whether a file of zeros cannot be meant so. A small one may hold biases, and arrays with no graph anything."""
    is_large = parsed.reader.source.file(file).size >= _LEAST_ZERO_FILE
    if is_large and not (is_alone and parsed.weights_only):
        return True
    matrices = sum(tensor.file == file and _is_trained_matrix(tensor) for tensor in parsed.tensors)
    return matrices >= _MANY_MATRICES and (is_large or not parsed.weights_only)


def _is_trained_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1 and not _BORN_AS_ZEROS.search(tensor.name)


class _ZeroRun(NamedTuple):
    size: int
    is_damage: bool
    """False if a sound model may have it too."""


class _Weights:
    """The stored bytes of all tensors end to end, so that a run is followed across headers and shards."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.data = fields.Rope(tensor.payload for tensor in tensors)
        self.starts = [0, *accumulate(tensor.nbytes for tensor in tensors)]
        self.places = {tensor.name: index for index, tensor in enumerate(tensors)}

    def tensor_at(self, position: int) -> tuple[Tensor, int]:
        index = bisect_right(self.starts, position) - 1
        return self.tensors[index], position - self.starts[index]

    def runs_in(self, name: str) -> Iterator[int]:
        """Where the runs begin that lie, at least in part, in a tensor."""
        index = self.places[name]
        position, stop, found = max(self.starts[index] - LEAST_RUN, 0), self.starts[index + 1], 0
        while position < stop and found < _MOST_RUNS:
            at = bytes(self.data[position : position + _CHUNK + LEAST_RUN]).find(bytes(LEAST_RUN))
            if at < 0:
                position += _CHUNK
            else:
                yield position + at
                position, found = end_of_run(self.data, position + at), found + 1

    def run_at(self, start: int) -> _ZeroRun | None:
        """The run that begins here, unless it is as common in sound models as a bias of zeros."""
        if not 0 < start < len(self.data):
            return None
        tensor, within = self.tensor_at(start)
        stop, row = end_of_run(self.data, start), _row_size(tensor)
        lost = self.tensors[bisect_left(self.starts, start) : bisect_right(self.starts, stop) - 1]
        matrices, is_tail = sum(map(_is_trained_matrix, lost)), stop == len(self.data)
        holds_weights = codecs.kind_of(tensor.codec.dtype_name) == "float" or len(tensor.shape) > 1
        follows_weights = tensor.shape and holds_weights and _is_dense(self.data[max(start - _BEFORE, 0) : start])
        if not follows_weights and not (is_tail and matrices >= _MANY_MATRICES):  # which may begin in a mask
            return None
        if matrices >= _MANY_MATRICES and stop - start >= _LEAST_ZERO_FILE:
            return _ZeroRun(stop - start, is_damage=True)
        if not within or stop - start < max(LEAST_RUN, 2 * row):
            return None
        if not _starts_on_a_row(tensor, within, row):
            return _ZeroRun(stop - start, is_damage=True)
        if matrices and tensor.nbytes - within >= row:  # unused rows do not go on through the last trained matrices
            return _ZeroRun(stop - start, is_damage=is_tail)
        is_long = len(tensor.shape) > 1 and within < (1 - _MOST_PADDING) * tensor.nbytes
        return _ZeroRun(stop - start, is_damage=False) if is_tail and is_long else None


def _is_dense(part: fields.Payload) -> bool:
    """Whether bytes are varied and few values zero. A float32 that was once a bfloat16 has two bytes of zero."""
    data = bytes(part)
    return 3 * data.count(bytes(3)) < len(data) // 4 and len(set(data)) >= len(data) // 6


def _row_size(tensor: Tensor) -> int:
    """In bytes. A convolution's last axes are so short that they count as one row with those before them."""
    axes = list(tensor.shape[::-1] if tensor.encoding == Fortran.name else tensor.shape)[1:]
    values = 1
    while axes and values < _SHORTEST_ROW:
        values *= axes.pop()
    return max(tensor.nbytes * values // tensor.size, 1)


def _starts_on_a_row(tensor: Tensor, within: int, row: int) -> bool:
    """Zeros seem to start early if the row before them ends in zeros. Then earlier rows have such zeros too."""
    early = -within % row
    if early <= (2 if tensor.codec.dtype_name != "float32" else 0):  # the high bytes of a small value
        return True
    return bytes(min(early, 16)) in bytes(tensor.payload[max(within - _COMPARED, 0) : within])
