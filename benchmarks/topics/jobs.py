"""Checking and comparing."""

from functools import partial

import numpy as np

import tensorio
from benchmarks.harness import Case, weights
from benchmarks.peers import PEERS
from benchmarks.topics import matrix

REFERENCES = {"safetensors": "safetensors", "onnx": "onnx", "npz": "numpy", "gguf": "gguf-py"}


def cases(folder):
    for format, tool in REFERENCES.items():
        for size, (count, shape) in matrix.SIZES.items():
            with matrix.model(folder, format, count, shape) as arguments:
                ours, theirs = (
                    partial(jobs["check"], *arguments("check")) for jobs in (matrix.JOBS, PEERS[format][tool])
                )
                yield Case(f"check {format}, {size}", ours, {f"{tool} + isfinite": theirs}, "2x")
    for count, shape in ((1_000, (8, 16)), (10_000, (8, 16)), (40, (384, 1536))):
        a = {f"a{number}": weights(shape, number) for number in range(count)}
        b = {f"b{number}": np.ascontiguousarray(array.T, np.float16) for number, array in enumerate(a.values())}
        name = f"diff of {count:,} tensors of {shape[0]}x{shape[1]}: renamed, transposed and float16"
        yield Case(name, partial(tensorio.diff, a, b), target="near-linear")
