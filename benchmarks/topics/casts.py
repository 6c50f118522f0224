"""Casts, copies and statistics of a model shaped like GPT-2; the command's start, and every reference page."""

import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

import tensorio
from benchmarks.harness import Case, weights
from tensorio.ops.stats import statistics

LAYER = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), *[(768,)] * 5]
SHAPES = [(50257, 768), (1024, 768), *LAYER * 12]


def torch_cast(path, out, dtype):
    tensors = safetensors.torch.load_file(path)
    safetensors.torch.save_file({name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}, out)


def our_statistics(path):
    with tensorio.open(path) as model:
        return statistics(list(model.tensors.values()))


def numpy_statistics(path):
    return [(a.min(), a.max(), a.mean(), a.std()) for a in safetensors.numpy.load_file(path).values()]


def python(*words):
    return partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)


def cases(folder):
    path, out = folder / "m.safetensors", folder / "out"
    tensorio.save(path, {f"t{n}": weights(shape, n) * np.float32(0.1) for n, shape in enumerate(SHAPES)})

    def reset():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    for dtype, goal in ("float8_e4m3fn", "0.7x"), ("bfloat16", "1x"), ("float16", "1x"):
        ours, theirs = (partial(job, path, out / path.name, dtype) for job in (tensorio.convert, torch_cast))
        yield Case(f"500 MB to {dtype}", ours, {"torch": theirs}, goal, reset)
    copy = {"a copy": partial(shutil.copy, path, out)}
    yield Case("500 MB to TensorFlow.js", partial(tensorio.convert, path, out / "model.json"), copy, "0.7x", reset)
    yield Case("repair 500 MB", partial(tensorio.repair, path, out / path.name), copy, "0.7x", reset)
    yield Case("statistics of 500 MB", partial(our_statistics, path), {"numpy": partial(numpy_statistics, path)}, "2x")
    start = python("-m", "tensorio", "inspect", "samples/tiny.nn")
    yield Case("the command's start", start, {"import numpy": python("-c", "import numpy")}, "0.66x")
    pages = python("-m", "tensorio", "docs", "--all", "-o", out)
    yield Case("docs --all", pages, {}, "1 s", reset)
