"""PyTorch checkpoints, beside torch."""

import subprocess
import sys
from functools import partial

import torch

import tensorio
from benchmarks.harness import Case, weights

SCRIPT = "import sys, torch, safetensors.torch as st; st.save_file(torch.load(sys.argv[1]), sys.argv[2])"


def python(*words):
    return partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True)


def saved(path, arrays, **options):
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path, **options)
    return path


def cases(folder):
    layers = {f"{n}.{rows}": weights((rows, 768), n) for n in range(12) for rows in (1, 768, 2304, 3072, 3073)}
    many = {f"layer.{n}.weight": weights((4, n % 50 + 1), n) for n in range(10_000)}
    files = {
        "500 MB": saved(folder / "large.pt", layers | {"embedding": weights((50257, 768))}),
        "10,000 tensors": saved(folder / "many.pt", many),
        "10,000 tensors, stream layout": saved(folder / "stream.pt", many, _use_new_zipfile_serialization=False),
    }
    del layers
    for title, path in files.items():
        yield Case(f"{title}: load", partial(tensorio.load, path), {"torch.load": partial(torch.load, path)}, "2x")
    out = folder / "out.safetensors"
    ours, peer = python("-m", "tensorio", "convert", files["500 MB"], out), python("-c", SCRIPT, files["500 MB"], out)
    remove = partial(out.unlink, missing_ok=True)
    yield Case("500 MB, new process: to safetensors", ours, {"torch.load + save_file": peer}, "8x", remove)
