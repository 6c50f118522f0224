"""ncnn, beside its own `load_param` and `load_model`.

ncnn also lays weights out for its kernels as it loads them.
"""

from functools import partial
from itertools import pairwise

import ncnn
import numpy as np

import tensorio
from benchmarks.harness import Case, weights
from tensorio.formats.ncnn import Layer, build


def write(path, widths, kernel):
    """A chain of convolutions with these numbers of channels, each followed by a ReLU."""
    layers, arrays = [Layer("Input", "in0", [], ["0"])], {}
    for n, (inputs, outputs) in enumerate(pairwise(widths)):
        arrays[f"conv{n}.weight_data"] = values = weights((outputs, inputs, kernel, kernel), n)
        arrays[f"conv{n}.bias_data"] = weights((outputs,), n)
        params = {0: outputs, 1: kernel, 11: kernel, 2: 1, 12: 1, 3: 1, 13: 1, 4: 0, 14: 0, 5: 1, 6: values.size}
        layers.append(Layer("Convolution", f"conv{n}", [str(n)], [f"c{n}"], params))
        layers.append(Layer("ReLU", f"relu{n}", [f"c{n}"], [str(n + 1)]))
    build(layers, arrays).save(path)
    return path


def with_ncnn(path, threads=None):
    net = ncnn.Net()
    net.opt.num_threads = threads or net.opt.num_threads
    assert net.load_param(str(path)) == net.load_model(str(path.with_suffix(".bin"))) == 0
    return net


def reading(name, path, target):
    peers = {
        "ncnn": partial(with_ncnn, path),
        "ncnn on 1 thread": partial(with_ncnn, path, 1),  # the faster of the two when the cores are busy
    }
    return Case(f"Load, {name}", partial(tensorio.load, path), peers, target)


def cases(folder):
    large = write(folder / "large.param", [1024] * 33, 1)
    yield reading("128 MB", large, "2x ncnn")

    def clear():
        for path in folder.glob("out.*"):
            path.unlink()

    def with_numpy():
        np.fromfile(large.with_suffix(".bin"), np.float32).astype(np.float16).tofile(folder / "out.bin")

    for rounding in "nearest", "pnnx":
        convert = partial(tensorio.convert, large, folder / "out.param", "float16", rounding=rounding)
        yield Case(f"To float16, 128 MB, {rounding}", convert, {"numpy": with_numpy}, reset=clear)
