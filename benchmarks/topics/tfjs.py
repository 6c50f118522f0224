"""TensorFlow.js.

The peer is a node process, which needs @tensorflow/tfjs-core and tfjs-backend-cpu on NODE_PATH. Its time includes one
exchange over a pipe. It is warmed up, except in "first load": there each side is a new process, imports done.
With TENSORIO_CORPUS set, real quantized models are timed too.
"""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import tensorio
from benchmarks.harness import Case, real_models, weights

NODE = "node readFileSync + decodeWeights"
REAL = ["faceapi-tiny-detector", "faceapi-expression", "human-face-detection-short", "human-facemesh"]
SERVE = """
import os, sys, tensorio.formats.tfjs, tensorio.ops.loading
os.write(1, b"0")
for line in sys.stdin:
    tensors = tensorio.load(line.rstrip())
    os.write(1, b"%d" % len(tensors))
"""


def convolutions(widths):
    """A network's usual mix: each large kernel comes with a small bias."""
    tensors = {}
    for number, width in enumerate(widths):
        tensors[f"conv{number}/kernel"] = weights((3, 3, width, width), number) / 20
        tensors[f"conv{number}/bias"] = weights(width, number)
    return tensors


class Loader:
    """A process that says when it is ready, then loads each model that it is sent."""

    def __init__(self, *command):
        self.command, self.process = command, None

    def __enter__(self):
        self.restart()
        return self

    def __exit__(self, *exception):
        self.stop()

    def restart(self):
        self.stop()
        self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        int(self.process.stdout.read(64))

    def stop(self):
        if self.process:
            self.process.communicate()
            self.process = None

    def load(self, path):
        self.process.stdin.write(f"{path}\n".encode())
        return int(self.process.stdout.read(64))


def node_loader():
    return Loader("node", Path(__file__).parent.parent / "tfjs_peer.js")


def made_models(folder):
    models = {
        "5.6M values": (convolutions([64] * 8 + [128] * 12 + [256] * 6), ["uint8", "float16"]),
        "24M values": (convolutions([512] * 10), ["none"]),
    }
    for number, (label, (tensors, kinds)) in enumerate(models.items()):
        for kind in kinds:
            path = folder / f"{number}-{kind}" / "model.json"
            tensorio.save(path, tensors, quantize=kind)
            yield f"{label}, {'float32' if kind == 'none' else kind}", path


def cases(folder):
    made, real = dict(made_models(folder)), real_models("tfjs", REAL, "*.json")
    with node_loader() as node, Loader(sys.executable, "-c", SERVE) as python:
        for label, path in (real | made).items():
            yield Case(f"load, {label}", partial(tensorio.load, path), {NODE: partial(node.load, path)}, "2x")
        label, path = next(iter((real | made).items()))
        ours, theirs = (partial(loader.load, path) for loader in (python, node))
        yield Case(f"first load, {label}", ours, {NODE: theirs}, "2x", lambda: (node.restart(), python.restart()))

    path, out = made["24M values, float32"], folder / "out" / "model.json"
    clear = partial(shutil.rmtree, out.parent, ignore_errors=True)
    copy = {"copying the files": partial(shutil.copytree, path.parent, out.parent)}
    for label, options in {"reshard": {"shard_size": 1 << 20}, "quantize to uint8": {"quantize": "uint8"}}.items():
        yield Case(f"{label}, 24M values", partial(tensorio.convert, path, out, **options), copy, reset=clear)
