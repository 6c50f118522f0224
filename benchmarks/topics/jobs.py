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
    yield from _hard_diffs()
    yield from _large_diff(folder)


def _hard_diffs():
    """Ten times the tensors should take ten times as long, also where values hardly tell them apart or none fits."""
    for count in (100, 1_000):
        a = {f"a{n}": weights((64, 128), 0) * (1 + 1e-5 * weights((64, 128), n + 1)) for n in range(count)}
        b = {f"b{name}": np.ascontiguousarray(array.T, np.float16) for name, array in a.items()}
        yield Case(f"diff of {count:,} look-alike experts", partial(tensorio.diff, a, b), target="near-linear")
    for count in (1_000, 10_000):
        a = {f"a{number}": weights((8, 16), number) for number in range(count)}
        b = {f"b{n}": array + 0.02 * weights((8, 16), count + n) for n, array in enumerate(a.values())}
        yield Case(f"diff of {count:,} renamed, fine-tuned tensors", partial(tensorio.diff, a, b), target="near-linear")


def _large_diff(folder):
    """A third of GPT-2's tensors, against a renamed, transposed float16 copy."""
    layer = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), *[(768,)] * 5]
    shapes = [(16752, 768), (341, 768), *layer * 4]
    # Trained weights are small, so that float16 has some of them below its least normal value.
    a = {f"a{number}": weights(shape, number) * np.float32(0.1) for number, shape in enumerate(shapes)}
    one, other = folder / "diff-a.safetensors", folder / "diff-b.safetensors"
    tensorio.save(one, a)
    tensorio.save(other, {f"b{name}": array.T for name, array in a.items()}, dtype="float16")
    del a
    peers = {"numpy, told the pairs": partial(_numpy_diff, one, other)}
    yield Case("diff of 166 MB: renamed, transposed and float16", partial(tensorio.diff, one, other), peers, "10x")
    one.unlink()
    other.unlink()


def _numpy_diff(one, other):
    from safetensors.numpy import load_file

    a, b = load_file(one), load_file(other)
    assert all(np.allclose(array, b[f"b{name}"].T, rtol=1e-3, atol=1e-7) for name, array in a.items())
