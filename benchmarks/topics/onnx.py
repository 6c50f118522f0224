"""ONNX."""

import shutil
from functools import partial

import onnx
from onnx import helper, numpy_helper

import tensorio
from benchmarks.harness import FLOOR, Case, bare_mmap, touch, weights

PEER = "onnx.load + to_array"


def write(path, arrays, **options):
    initializers = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(helper.make_model(helper.make_graph([], "g", [], [], initializers)), path, **options)
    return str(path)


def collect(graph):
    """Every tensor of a graph, as the `onnx` package gives them."""
    arrays = []
    for node in graph.node:
        for attribute in node.attribute:
            if (kind := attribute.type) == 4:
                arrays.append(numpy_helper.to_array(attribute.t))
            elif kind == 5:
                arrays += collect(attribute.g)
    return arrays + [numpy_helper.to_array(tensor) for tensor in graph.initializer]


def reading(name, path, use, target="", floor=()):
    peers = {PEER: lambda: use(collect(onnx.load(path).graph))}
    if floor:
        peers[FLOOR] = partial(bare_mmap, *floor)
    return Case(name, lambda: use(tensorio.open(path).values()), peers, target)


def downloaded(repository, file):
    """A real export, if it can be had."""
    try:
        from huggingface_hub import hf_hub_download

        return hf_hub_download(repository, file)
    except (ImportError, OSError):
        return None


def halving(path, out):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    def with_onnxruntime():
        onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), out)

    ours, peers = partial(tensorio.convert, path, out, "float16"), {"onnxruntime's converter": with_onnxruntime}
    return Case("all-MiniLM-L6-v2: to float16", ours, peers, "5x", reset=partial(out.unlink, missing_ok=True))


def cases(folder):
    if real := downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"):
        yield reading("all-MiniLM-L6-v2: open and read every byte", real, touch, "2x onnx", [real])
        yield halving(real, folder / "half.onnx")
    if real := downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"):
        yield reading("Piper, 6,400 nodes and 3,000 tensors: open and read every byte", real, touch, "1x onnx")
    arrays = {f"layers.{n}.weight": weights((1024, 2048), n) for n in range(60)}
    large = write(folder / "large.onnx", arrays=arrays)
    apart = write(folder / "apart.onnx", arrays=arrays, save_as_external_data=True, location="apart.data")
    yield reading("500 MB external: open and read every byte", apart, touch, floor=[folder / "apart.data"])
    out = folder / "out/model.onnx"

    def reset():
        shutil.rmtree(out.parent, ignore_errors=True)
        out.parent.mkdir()

    def move_with_onnx():
        onnx.save(onnx.load(large), out, save_as_external_data=True, location="model.onnx.data")

    ours = partial(tensorio.convert, large, out, external="one")
    yield Case("500 MB: move to external data", ours, {"onnx": move_with_onnx}, reset=reset)
