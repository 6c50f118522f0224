"""Checking and comparing."""

import numpy as np
import onnx
from safetensors.numpy import load_file

import tensorio
from benchmarks.harness import FLOOR, Case, bare_mmap, weights

SIZES = {"tiny": (4, (16, 16)), "10,000 tensors": (10_000, (16, 16)), "500 MB": (30, (2048, 2048))}


def scan(arrays):
    return [np.isfinite(array).all() for array in arrays]


def write_onnx(path, arrays):
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], tensors)), path)


def read_onnx(path):
    return map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)


def read_gguf(path):
    import gguf

    return (tensor.data for tensor in gguf.GGUFReader(path).tensors)


FORMATS = {
    "safetensors": (tensorio.save, lambda path: load_file(path).values()),
    "onnx": (write_onnx, read_onnx),
    "npz": (tensorio.save, lambda path: np.load(path).values()),
    "gguf": (tensorio.save, read_gguf),
}


def cases(folder):
    for label, (count, shape) in SIZES.items():
        arrays = dict.fromkeys((f"layer.{number}.weight" for number in range(count)), weights(shape))
        for format, (write, read) in FORMATS.items():
            write(path := folder / f"model.{format}", arrays)
            peers = {
                "reference + isfinite": lambda path=path, read=read: scan(read(path)),
                FLOOR: lambda path=path: bare_mmap(path),
            }
            yield Case(f"check {format}, {label}", lambda path=path: tensorio.check(path), peers, "2x the reference")
            path.unlink()
    for count, shape in ((1_000, (8, 16)), (10_000, (8, 16)), (40, (384, 1536))):
        a = {f"a{number}": weights(shape, number) for number in range(count)}
        b = {f"b{number}": np.ascontiguousarray(array.T, np.float16) for number, array in enumerate(a.values())}
        name = f"diff of {count:,} tensors of {shape[0]}x{shape[1]}: renamed, transposed and float16"
        yield Case(name, lambda a=a, b=b: tensorio.diff(a, b), target="near-linear")
