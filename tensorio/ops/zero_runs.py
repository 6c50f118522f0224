"""Runs of zeros that a failed download left in a model's weights.

Sound models hold zeros too: biases, fresh LoRA matrices, padding rows, pruned channels. Those begin where a tensor or a
row does. A download stops anywhere, in the middle of values that were dense until then.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator
from itertools import accumulate

import numpy as np

from tensorio import codecs
from tensorio.adapter.parsed import Parsed
from tensorio.codecs import Array
from tensorio.errors import Finding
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
    rows = sorted(parsed.rows.values(), key=lambda row: (order.get(row[3].file, 0), (row[3].start or 0) + row[4]))
    lasts = {storage.file: name for name, _, _, storage, _, size, _ in rows if size}
    tails = [name for name in lasts.values() if not any(bytes(Tensor(*parsed.rows[name]).payload[-64:]))]
    if not (tails or suspects):
        return
    tensors = (parsed.named[row[0]] for row in rows)
    weights = _Weights([tensor for tensor in tensors if tensor.nbytes and (tensor.codec.unit or tensor.is_view)])
    starts, reached = set(), len(weights.data) + 1
    for place in sorted((weights.places[name] for name in tails if name in weights.places), reverse=True):
        if weights.starts[place + 1] < reached:  # else it ends within the run that was just found
            starts.add(reached := start_of_run(weights.data, weights.starts[place + 1]))
    for name in suspects:
        starts.update(weights.runs_in(name) if name in weights.places else ())
    for start in sorted(starts):
        if (size := weights.damage_at(start)) is not None:
            tensor, within = weights.tensor_at(start)
            cause = f"{size:,} bytes of weights are zeros, from tensor {tensor.name!r} on, {CAUSE}"
            offset = None if tensor.offset is None or not tensor.is_view else tensor.offset + within
            yield Finding(
                "zero-filled", advised(cause, "zero-filled"), source.label(tensor.file or ""), offset, tensor.name, size
            )
            return


def _was_filled(parsed: Parsed, file: str, is_alone: bool) -> bool:
    """Whether a file of zeros cannot be meant so. A small one may hold biases, and arrays with no graph anything."""
    is_large = parsed.reader.source.file(file).size >= _LEAST_ZERO_FILE
    if is_large and not (is_alone and parsed.weights_only):
        return True
    matrices = sum(tensor.file == file and _is_trained_matrix(tensor) for tensor in parsed.tensors)
    return matrices >= _MANY_MATRICES and (is_large or not parsed.weights_only)


def _is_trained_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1 and not _BORN_AS_ZEROS.search(tensor.name)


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

    def damage_at(self, start: int) -> int | None:
        """The length of the run that begins here, unless a sound model could have it."""
        if not 0 < start < len(self.data):
            return None
        tensor, within = self.tensor_at(start)
        before = bytes(self.data[max(start - _BEFORE, 0) : start])
        is_dense = before.count(0) < len(before) // 4 and len(set(before)) >= len(before) // 6
        holds_weights = codecs.kind_of(tensor.codec.dtype_name) == "float" or len(tensor.shape) > 1
        if not (tensor.shape and is_dense and holds_weights):
            return None
        stop = end_of_run(self.data, start)
        lost = self.tensors[bisect_left(self.starts, start) : bisect_right(self.starts, stop) - 1]
        matrices = sum(map(_is_trained_matrix, lost))
        # A last value may end in a zero byte or two, so the run seems to begin that much early.
        if not within or tensor.nbytes - within <= 2:
            return stop - start if matrices >= _MANY_MATRICES and stop - start >= _LEAST_ZERO_FILE else None
        row = max(tensor.nbytes * (tensor.shape[-1] if len(tensor.shape) > 1 else 1) // tensor.size, 1)
        if stop - start < max(LEAST_RUN, 2 * row):
            return None
        on_row = within % row == 0 or (tensor.codec.dtype_name != "float32" and -within % row <= 2)
        offset = tensor.offset or 0
        on_block = (offset + within) % LEAST_RUN == 0 and offset % LEAST_RUN != 0
        is_long_tail = stop == len(self.data) and len(tensor.shape) > 1 and within < (1 - _MOST_PADDING) * tensor.nbytes
        return stop - start if not on_row or matrices or on_block or (is_long_tail and not lost) else None
