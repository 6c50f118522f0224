"""Copying a model's values into arrays of their own: all at once, or in slices of time."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from tensorio import threads
from tensorio.codecs import Array, Plain
from tensorio.collector import Paused
from tensorio.errors import Error
from tensorio.files.source import SourceLike
from tensorio.model import Model
from tensorio.opening import open
from tensorio.registry import ONE_ARRAY
from tensorio.tensor import PART, Tensor

_SMALL = 1 << 16
"""Tensors of fewer bytes are not worth a thread."""
_STEP = 1 << 16
"""Values per step of `load_steps`: a fraction of a millisecond for any codec."""


class Progress(NamedTuple):
    """How far `load_steps` has come, in stored bytes. `total` is 0 until the header has been read."""

    done: int
    total: int
    tensors: dict[str, Array] | None = None
    """The result, in the last step only."""

    @property
    def fraction(self) -> float:
        return 1.0 if self.tensors is not None else self.done / max(self.total, 1)


def load(source: SourceLike | Model, *, layout: str | None = None, **options: Any) -> dict[str, Array]:
    """Every tensor as a writable, aligned array that does not depend on the file.

    With `layout="torch"`, weights whose role the model states come in PyTorch's axis order. The rest is as in `open`.
    """
    if not (layout or options) and isinstance(source, str | os.PathLike) and os.fspath(source).endswith(ONE_ARRAY):
        return _taken(_tensors(source, in_memory=True))
    with Paused():
        return copies(_tensors(source, layout, **options))


def _taken(tensors: list[Tensor]) -> dict[str, Array]:
    """`copies` for a file that was read for this call alone: a lone tensor keeps the memory that it was read into."""
    if len(tensors) == 1 and (tensor := tensors[0]).is_view and isinstance(memory := tensor.payload.obj, ndarray):
        array = tensor.replaced(tensor.codec, memory.data[tensor.offset :][: tensor.nbytes]).array()
        if array.flags.writeable and array.flags.aligned:
            return {tensor.name: array}
    return copies(tensors)


def copies(tensors: Iterable[Tensor]) -> dict[str, Array]:
    """The values of tensors as arrays of their own. Large ones are copied or decoded on all cores."""
    arrays: dict[str, Any] = {}
    jobs: list[tuple[int, Callable[[], object]]] = []
    for tensor in tensors:
        if tensor.nbytes >= _SMALL:
            jobs += _jobs(tensor, arrays, PART)
        elif type(codec := tensor.codec) is Plain and type(raw := tensor.payload) is memoryview:
            arrays[tensor.name] = ndarray(tensor.shape, codec.dtype, bytearray(raw))  # twice as fast as view and copy
        else:
            arrays[tensor.name] = _copy(tensor)
    if jobs:
        batches = list(threads.batches(jobs, lambda job: job[0], PART))
        threads.spread(lambda batch: [job() for _, job in batch], batches)
    return arrays


def load_steps(
    source: SourceLike | Model, budget: float = 0.01, **options: Any
) -> Generator[Progress, None, dict[str, Array]]:
    """`load` for a game loop: each `next` works for about `budget` seconds. The last `Progress` has the tensors.

    Work that cannot be divided, such as parsing the header, runs on a thread; a step waits for it within its budget.
    """
    tensors = yield from _waiting(partial(_tensors, source, **options), budget, Progress(0, 0))
    arrays: dict[str, Any] = {}
    done, total, deadline = 0, sum(tensor.nbytes for tensor in tensors), time.perf_counter()
    for tensor in tensors:
        jobs = _jobs(tensor, arrays, _STEP)
        for number, (count, job) in enumerate(jobs):
            progress = Progress(done + tensor.nbytes * number // len(jobs), total)
            if count > _STEP or time.perf_counter() >= deadline:
                yield progress
                deadline = time.perf_counter() + budget
            if count > _STEP:
                yield from _waiting(job, budget, progress)
            else:
                job()
        done += tensor.nbytes
    yield Progress(total, total, arrays)
    return arrays


async def load_async(
    source: SourceLike | Model,
    budget: float = 0.01,
    progress: Callable[[Progress], object] | None = None,
    **options: Any,
) -> dict[str, Array]:
    """`load_steps` as a coroutine: other tasks run between the steps, and cancelling it stops the work."""
    import asyncio

    for step in load_steps(source, budget, **options):
        if progress:
            progress(step)
        await asyncio.sleep(0)
    assert step.tensors is not None
    return step.tensors


def _tensors(source: SourceLike | Model, layout: str | None = None, **options: Any) -> list[Tensor]:
    if not isinstance(source, Model):
        with open(source, **options) as model:
            return _tensors(model, layout)
    if options:
        raise Error(f"{', '.join(options)} is for opening, and this model is open already")
    if layout is None:
        return list(source._tensors.values())
    from tensorio.layout import arranged

    return arranged(source, layout)


def _copy(tensor: Tensor) -> Array:
    array = tensor.array()
    return array.copy("K") if tensor.codec.is_view or not (array.flags.writeable and array.flags.aligned) else array


def _jobs(tensor: Tensor, arrays: dict[str, Any], step: int) -> list[tuple[int, Callable[[], object]]]:
    """Reserve a tensor's place in `arrays`. Returns the jobs that fill it, each with its number of values."""
    parts = tensor.parts(step)
    if len(parts) < 2:
        arrays[tensor.name] = None
        return [(tensor.size, lambda: arrays.__setitem__(tensor.name, _copy(tensor)))]
    arrays[tensor.name] = array = np.empty(tensor.shape, tensor.dtype)
    flat, stride = array.reshape(-1), parts[0][0]

    def fill(start: int, values: Callable[[], Array]) -> None:
        flat[start : start + stride] = values()

    return [(count, partial(fill, number * stride, values)) for number, (count, values) in enumerate(parts)]


def _waiting(work: Callable[[], Any], budget: float, progress: Progress) -> Generator[Progress, None, Any]:
    """Run `work` on a thread, yielding `progress` each time that `budget` passes without it finishing."""
    from concurrent.futures import Future

    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    while True:
        thread.join(min(budget, threading.TIMEOUT_MAX))
        if not thread.is_alive():
            return outcome.result()
        yield progress
