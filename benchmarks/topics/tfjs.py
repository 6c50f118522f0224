"""TensorFlow.js.

The peer is one warmed-up node process, which needs @tensorflow/tfjs-core and tfjs-backend-cpu on NODE_PATH.
Its time includes one exchange over a pipe.
"""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import tensorio
from benchmarks.harness import FLOOR, Case, bare_mmap, touch, weights

NODE = "node readFileSync + decodeWeights"


def convolutions(widths):
    """A network's usual mix: each large kernel comes with a small bias."""
    tensors = {}
    for number, width in enumerate(widths):
        tensors[f"conv{number}/kernel"] = weights((3, 3, width, width), number) / 20
        tensors[f"conv{number}/bias"] = weights(width, number)
    return tensors


def read_all(path):
    with tensorio.open(path) as model:
        touch(model.values())


def cases(folder):
    script = Path(__file__).parent.parent / "tfjs_peer.js"
    if not shutil.which("node"):
        print("node is not installed, so the TensorFlow.js cases are skipped", file=sys.stderr)
        return
    with subprocess.Popen(["node", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as node:

        def peer(path):
            node.stdin.write(f"{path}\n".encode())
            return int(node.stdout.read(64))

        yield from _cases(folder, peer)


def _cases(folder, peer):
    large = convolutions([512] * 10)
    models = {
        "0.2M values": (convolutions([16, 32, 32, 48, 64, 64, 96]), ["uint8", "float16"]),
        "5.6M values": (convolutions([64] * 8 + [128] * 12 + [256] * 6), ["uint8", "uint16", "float16"]),
        "24M values": (large, ["uint8", "none"]),
        "10,000 tensors": ({f"t{number}": weights(64, number) for number in range(10_000)}, ["uint8", "none"]),
    }
    for number, (label, (tensors, kinds)) in enumerate(models.items()):
        for kind in kinds:
            path = folder / f"{number}-{kind}" / "model.json"
            tensorio.save(path, tensors, quantize=kind)
            name = f"{label}, {'float32' if kind == 'none' else kind}"
            yield Case(f"load, {name}", partial(tensorio.load, path), {NODE: partial(peer, path)}, "2x")

    path, out = folder / "2-none" / "model.json", folder / "out" / "model.json"
    floor = partial(bare_mmap, *path.parent.glob("*.bin"))
    yield Case("read all, 24M values, float32", partial(read_all, path), {FLOOR: floor})
    clear = partial(shutil.rmtree, out.parent, ignore_errors=True)
    copy = {"copying the files": partial(shutil.copytree, path.parent, out.parent)}
    yield Case("save, 24M values", partial(tensorio.save, out, large), copy, reset=clear)
    for label, options in {"reshard": {"shard_size": 1 << 20}, "quantize to uint8": {"quantize": "uint8"}}.items():
        yield Case(f"{label}, 24M values", partial(tensorio.convert, path, out, **options), copy, reset=clear)
