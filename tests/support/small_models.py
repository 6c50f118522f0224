"""The same three dense weights as a model of each format and file layout."""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tensorio
from tensorio.formats import barracuda
from tests.support import flat_models


def weights(side=24, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((side, side), np.float32) for name in ("a", "b", "c")}


def saved(entry, write):
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, entry))
        return {entry: b""} | {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def _barracuda(arrays, version):
    layers = [barracuda.Layer(name, "Load", tensors=[name]) for name in arrays]
    return barracuda.build(layers, arrays, inputs={}, outputs=[], version=version).to_bytes()


def _ncnn(arrays):
    lines = ["7767517", f"{len(arrays) + 1} {len(arrays) + 1}", "Input in 0 1 x0"]
    lines += [
        f"InnerProduct {name} 1 1 x{n} x{n + 1} 0={len(w)} 2={w.size}" for n, (name, w) in enumerate(arrays.items())
    ]
    blobs = b"".join(bytes(4) + array.tobytes() for array in arrays.values())
    return {"model.param": "\n".join([*lines, ""]).encode(), "model.bin": blobs}


def _tfjs(arrays, count):
    data = b"".join(array.tobytes() for array in arrays.values())
    size = len(data) // count + 100 * (count > 1)
    shards = {f"group1-shard{n + 1}of{count}.bin": data[n * size : (n + 1) * size] for n in range(count)}
    entries = [{"name": name, "shape": array.shape, "dtype": "float32"} for name, array in arrays.items()]
    manifest = {
        "format": "graph-model",
        "modelTopology": {},
        "weightsManifest": [{"paths": [*shards], "weights": entries}],
    }
    return {"model.json": json.dumps(manifest, indent=1).encode(), **shards}


def _onnx(arrays, **options):
    onnx = pytest.importorskip("onnx")
    graph = onnx.helper.make_graph(
        [], "g", [], [], [onnx.numpy_helper.from_array(w, name) for name, w in arrays.items()]
    )
    return saved("model.onnx", lambda path: onnx.save(onnx.helper.make_model(graph), path, **options))


def _numpy(name, save, *args, **named):
    save(stream := io.BytesIO(), *args, **named)
    return {name: stream.getvalue()}


def _stacked(arrays):
    return np.concatenate(list(arrays.values()))


def _netpbm(name, magic, last, raster):
    return {name: f"{magic}\n{raster.shape[1]} {len(raster)}\n{last}\n".encode() + raster.tobytes()}


def _ours(entry, arrays, **options):
    return saved(entry, lambda path: tensorio.save(path, arrays, **options))


FACTORIES = {
    "barracuda": lambda arrays: _barracuda(arrays, 20),
    "ncnn": _ncnn,
    "tfjs": lambda arrays: _tfjs(arrays, 1),
    "tfjs-sharded": lambda arrays: _tfjs(arrays, 4),
    "onnx": _onnx,
    "onnx-external": lambda arrays: _onnx(arrays, save_as_external_data=True, location="model.data", size_threshold=0),
    "pfm": lambda arrays: _netpbm("image.pfm", "Pf", "-1.0", _stacked(arrays)),
    "pgm": lambda arrays: _netpbm("image.pgm", "P5", 255, _stacked(arrays).view(np.uint8)),
    "npy": lambda arrays: _numpy("model.npy", np.save, _stacked(arrays)),
    "npz": lambda arrays: _numpy("model.npz", np.savez, **arrays),
    "npz-deflated": lambda arrays: _numpy("model.npz", np.savez_compressed, **arrays),
    "safetensors": lambda arrays: _ours("model.safetensors", arrays),
    "safetensors-sharded": lambda arrays: _ours("model.safetensors.index.json", arrays, shard_size=1),
    "gguf": lambda arrays: _ours("model.gguf", arrays),
    "torch": lambda arrays: _ours("model.pt", arrays),
    "tflite": flat_models.tflite_files,
    "sentis": flat_models.sentis_files,
}
SEVERAL_FILES = ["ncnn", "tfjs", "tfjs-sharded", "onnx-external", "safetensors-sharded"]
NAMED_TENSORS = [form for form in FACTORIES if form not in ("pfm", "pgm", "npy")]


def files_of(form, arrays=None):
    """The files by name: the entry first, and last the one that holds the last weight."""
    return FACTORIES[form](weights() if arrays is None else arrays)
