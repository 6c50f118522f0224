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


def saved(path, arrays):
    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, path)
    return path


def cases(folder):
    layers = {f"{n}.{rows}": weights((rows, 768), n) for n in range(12) for rows in (1, 768, 2304, 3072, 3073)}
    path = saved(folder / "large.pt", layers | {"embedding": weights((50257, 768))})
    del layers
    yield Case("500 MB: load", partial(tensorio.load, path), {"torch.load": partial(torch.load, path)}, "2x")
    out = folder / "out.safetensors"
    ours, peer = python("-m", "tensorio", "convert", path, out), python("-c", SCRIPT, path, out)
    remove = partial(out.unlink, missing_ok=True)
    yield Case("500 MB, new process: to safetensors", ours, {"torch.load + save_file": peer}, "8x", remove)
