"""Timing a job beside its peers."""

import gc
import mmap
import os
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

FLOOR = "bare mmap"


@dataclass
class Case:
    """One job. `peers` maps a tool's name to the same job done with it; `target` is the goal, in words."""

    name: str
    ours: Callable
    peers: dict = field(default_factory=dict)
    target: str = ""
    reset: Callable | None = None
    """Runs, untimed, before each call: to remove an output, say."""
    items: int = 0
    """How many things one call makes, if a rate is wanted."""


def touch(arrays):
    """Read every byte of some arrays, as cheaply as numpy can. A view that is not read is not a load."""
    for array in arrays:
        if array.nbytes < 1 << 14:  # a reduction takes some microseconds to start
            array.tobytes()
        elif array.dtype != object:
            np.maximum.reduce(array.ravel("K").view(np.uint8))


def evict(*paths):
    """Drop files from the page cache, so that they are next read from the disk."""
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bare_mmap(*paths):
    """The floor: map the files and read every byte."""
    for path in paths:
        with open(path, "rb") as file:
            touch([np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)])


def weights(shape, seed=0):
    """Normal float32 values. Large arrays repeat a block, which is quicker to make."""
    size = int(np.prod(shape))
    return np.resize(np.random.default_rng(seed).standard_normal(min(size, 1 << 20), np.float32), shape)


def real_models(format, names, pattern):
    """The entry files of some models in TENSORIO_CORPUS by name, or none if that is not set."""
    corpus = os.environ.get("TENSORIO_CORPUS")
    return {name: next(Path(corpus, format, name).glob(pattern)) for name in names if corpus}


def measure(case, seconds=1.5, memory=True):
    """The best time of each contender, taken in turns so that all see the same machine, and our peak allocation."""
    contenders = {"tensorio": case.ours, **case.peers}
    best = dict.fromkeys(contenders, float("inf"))
    started, rounds = time.perf_counter(), 0
    while rounds < 3 or (time.perf_counter() - started < seconds and rounds < 300):
        for name, job in contenders.items():
            if case.reset:
                case.reset()
            start = time.perf_counter()
            result = job()
            best[name] = min(best[name], time.perf_counter() - start)
            del result
        rounds += 1
    if not memory:
        return best, None
    if case.reset:
        case.reset()
    gc.collect()
    tracemalloc.start()
    case.ours()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return best, peak


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def print_row(cells, heading=False):
    print("|", " | ".join(cells), "|" + ("\n|" + "---|" * len(cells)) * heading, flush=True)
