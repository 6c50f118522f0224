"""Copying a model's values into arrays of their own: all at once, or in slices of time."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tensorio.codecs import Array, Plain
from tensorio.errors import Error
from tensorio.files import places, ranges
from tensorio.files.source import SourceLike
from tensorio.host import threads
from tensorio.host.collector import Paused
from tensorio.model import Model
from tensorio.ops.arranging import Adjustments, arranged
from tensorio.ops.lora import Adapters
from tensorio.ops.opening import using
from tensorio.ops.renaming import Rules
from tensorio.schemas import fields
from tensorio.tensor import PART, Tensor

_SMALL = 1 << 16
"""Tensors of fewer bytes are not worth a thread."""
_CACHED = 1 << 20
"""The bytes of one read: few enough that a checksum finds them in the cache."""
_STRETCH = 1 << 25
"""How many bytes of a remote model are taken before going on to the next ones."""
_STEP = 1 << 16
"""Values per step of `load_steps`: a fraction of a millisecond for any codec."""

_Allocate = Callable[[int], ranges.Bytes]
_Job = tuple[int, Callable[[], object]]
"""A piece of work, and the number of values that it covers."""


class Progress(NamedTuple):
    """How far `load_steps` has come, in stored bytes. `total` is 0 until the header has been read."""

    done: int
    total: int
    tensors: dict[str, Array] | None = None
    """The result, in the last step only."""

    @property
    def fraction(self) -> float:
        return 1.0 if self.tensors is not None else self.done / max(self.total, 1)


def load(
    source: SourceLike | Model,
    *,
    layout: str | None = None,
    select: str | None = None,
    dequantize: bool = False,
    rename: Rules | None = None,
    lora: Adapters | None = None,
    lora_scale: float | Sequence[float] | None = None,
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> dict[str, Array]:
    """Every tensor as a writable, aligned array that does not depend on the file.

    Arrays of under 4 MiB may lie side by side in a block of up to 12 MiB, which is freed with the last of them.

    layout: with "torch", weights whose role the model states come in PyTorch's axis order.
    select: one branch of a nested checkpoint, such as "state_dict", without that prefix.
    dequantize: integers that are stored beside a scale come as the float32 values that they stand for.
    rename: rules such as {"module.*": "*"}. The first that matches a name wins.
    lora: an adapter to merge, or a list of them. `lora_scale` multiplies what they add.
    progress: for a URL, called with the bytes fetched and the bytes in all.
    options: those of `open`.
    """
    # The pause lasts until the model is closed, so that the collector never walks its header.
    with nullcontext() if places.is_url(source) else Paused(), _model_of(source, options) as model:
        tensors = arranged(model, layout, select, dequantize, adjustments=Adjustments(rename, lora, lora_scale))
        files = model.binding.source
        if files.store is None:
            return _copies(tensors)
        # Remote bytes are taken in the order that they arrive, so that they need not wait in memory.
        with files.scheduled((tensor.payload for tensor in tensors), progress, small_first=False):
            stretches = threads.batches(tensors, lambda tensor: tensor.nbytes, _STRETCH)
            return {name: array for stretch in stretches for name, array in _copies(stretch).items()}


def _copies(tensors: Sequence[Tensor]) -> dict[str, Array]:
    """The values of tensors as arrays of their own. Large ones are read or decoded on all cores."""
    arrays: dict[str, Any] = {}
    large = []
    for tensor in tensors:
        if tensor.nbytes < _SMALL:
            arrays[tensor.name] = tensor.array(own=True)
        else:
            arrays[tensor.name] = None  # which keeps the order
            large.append(tensor)
    if large:
        allocate = ranges.Allocator(tensor.nbytes for tensor in large)
        jobs = [job for tensor in large for job in _jobs(tensor, arrays, PART, allocate)]
        batches = list(threads.batches(jobs, lambda job: job[0], PART))
        threads.spread(lambda batch: [job() for _, job in batch], batches)
    return arrays


def load_steps(
    source: SourceLike | Model,
    budget: float = 0.01,
    *,
    layout: str | None = None,
    select: str | None = None,
    dequantize: bool = False,
    rename: Rules | None = None,
    lora: Adapters | None = None,
    lora_scale: float | Sequence[float] | None = None,
    **options: Any,
) -> Generator[Progress, None, dict[str, Array]]:
    """`load` for a game loop: each `next` works for about `budget` seconds. The last `Progress` has the tensors.

    Work that cannot be divided, such as parsing the header, runs on a thread; a step waits for it within its budget.
    """
    models: list[Model] = []
    with ExitStack() as opened:

        def listed() -> list[Tensor]:
            models.append(opened.enter_context(_model_of(source, options)))
            return arranged(models[0], layout, select, dequantize, adjustments=Adjustments(rename, lora, lora_scale))

        tensors = yield from _waiting(listed, budget, Progress(0, 0))
        opened.enter_context(models[0].binding.source.scheduled((t.payload for t in tensors), small_first=False))
        arrays = yield from _in_steps(tensors, budget)
    total = sum(tensor.nbytes for tensor in tensors)
    yield Progress(total, total, arrays)
    return arrays


def _in_steps(tensors: list[Tensor], budget: float) -> Generator[Progress, None, dict[str, Array]]:
    arrays: dict[str, Any] = {}
    done, total, deadline = 0, sum(tensor.nbytes for tensor in tensors), time.perf_counter()
    for tensor in tensors:
        is_remote = tensor.storage.origin is not None and tensor.storage.origin.is_remote
        jobs = _jobs(tensor, arrays, PART if is_remote else _STEP, ranges.allocated)
        for number, (count, job) in enumerate(jobs):
            progress = Progress(done + tensor.nbytes * number // len(jobs), total)
            is_long = count > _STEP or is_remote
            if is_long or time.perf_counter() >= deadline:
                yield progress
                deadline = time.perf_counter() + budget
            if is_long:
                yield from _waiting(job, budget, progress)
            else:
                job()
        done += tensor.nbytes
    return arrays


async def load_async(
    source: SourceLike | Model,
    budget: float = 0.01,
    progress: Callable[[Progress], object] | None = None,
    **options: Any,
) -> dict[str, Array]:
    """`load_steps` as a coroutine: other tasks run between the steps, and cancelling it stops the work."""
    import asyncio

    with closing(load_steps(source, budget, **options)) as steps:
        for step in steps:
            if progress:
                progress(step)
            await asyncio.sleep(0)
    assert step.tensors is not None
    return step.tensors


def _model_of(source: SourceLike | Model, options: dict[str, Any]) -> AbstractContextManager[Model]:
    if options and isinstance(source, Model):
        raise Error(f"{', '.join(options)} is for opening, and this model is open already")
    return using(source, **options)


def _jobs(tensor: Tensor, arrays: dict[str, Any], step: int, allocate: _Allocate) -> list[_Job]:
    """Reserve a tensor's place in `arrays`. Returns the jobs that fill it, each with its number of values."""
    if tensor.nbytes and (direct := _direct_jobs(tensor, arrays, step, allocate)):
        return direct
    parts = tensor.parts(step)
    if len(parts) < 2:
        arrays[tensor.name] = None
        return [(tensor.size, lambda: arrays.__setitem__(tensor.name, tensor.array(own=True)))]
    arrays[tensor.name] = array = np.empty(tensor.shape, tensor.dtype)
    flat, stride = array.reshape(-1), parts[0][0]

    def fill(start: int, values: Callable[[], Array]) -> None:
        flat[start : start + stride] = values()

    return [(count, partial(fill, number * stride, values)) for number, (count, values) in enumerate(parts)]


def _direct_jobs(tensor: Tensor, arrays: dict[str, Any], step: int, allocate: _Allocate) -> list[_Job]:
    """Jobs that read plain values from their files straight into the array. There are none for any others."""
    add = tensor.tally()
    if type(tensor.codec) is not Plain and add is None:
        return []
    payload = fields.Rope([tensor.payload])
    regions = [part for part in payload.parts if isinstance(part, fields.Region)]
    if len(regions) < len(payload.parts):
        return []
    memory, width = allocate(tensor.nbytes), tensor.dtype.itemsize
    arrays[tensor.name] = ndarray(tensor.shape, tensor.dtype, memory)

    def read(file: ranges.File, offset: int, start: int, size: int) -> None:
        file.read_into(offset, piece := memory[start : start + size])
        if add:
            add(start, piece.data)

    jobs: list[_Job] = []
    stride = min(step * width, _CACHED)
    for first, region in zip(payload.ends, regions, strict=False):
        assert isinstance(region.file, ranges.File)
        for start in range(0, region.size, stride):
            size = min(stride, region.size - start)
            jobs.append((size // width, partial(read, region.file, region.start + start, first + start, size)))
    return jobs


def _waiting(work: Callable[[], Any], budget: float, progress: Progress) -> Generator[Progress, None, Any]:
    """Run `work` on a thread, yielding `progress` each time that `budget` passes without it finishing."""
    from concurrent.futures import wait

    outcome = threads.started(work)
    try:
        while not wait([outcome], min(budget, threading.TIMEOUT_MAX)).done:
            yield progress
        return outcome.result()
    finally:
        outcome.cancel()
