"""Files over 4 GB. Each test writes one, so they run only with TENSORIO_LARGE_FILES set."""

import os
import shutil

import numpy as np
import pytest

import tensorio
from tensorio.formats import barracuda, ncnn
from tests.support import flat_models
from tests.support.small_models import files_of

pytestmark = pytest.mark.skipif(not os.environ.get("TENSORIO_LARGE_FILES"), reason="TENSORIO_LARGE_FILES is not set")

ROWS, COLUMNS = 33_000, 32_768


def _barracuda(path, arrays):
    layers = [barracuda.Layer(name, "Load", tensors=[name]) for name in arrays]
    barracuda.build(layers, arrays, inputs={}, outputs=[]).save(path)


def _ncnn(path, arrays):
    layers = [ncnn.Layer("MemoryData", name, [], [name], {0: a.shape[1], 1: len(a)}) for name, a in arrays.items()]
    ncnn.build(layers, {f"{name}.data": array for name, array in arrays.items()}).save(path)


def _onnx(path, arrays):
    """Inline weights beyond protobuf's limit, which saving must move out."""
    model = tensorio.open(files_of("onnx", {name: np.ones((1, 1), np.float32) for name in arrays}))
    for tensor, array in zip(model.container.graph.initializer, arrays.values(), strict=True):
        tensor.dims, tensor.raw_data = list(array.shape), array.reshape(-1).view(np.uint8).data
    tensorio.open({"m.onnx": model.schema.build(model.container)}).save(path)


def _tflite(path, arrays):
    path.write_bytes(flat_models.tflite_files(arrays)["model.tflite"])


WRITERS = {"m.tflite": _tflite, "m.nn": _barracuda, "m.param": _ncnn, "m.onnx": _onnx}


@pytest.mark.parametrize("entry", [*WRITERS, "m.json", "m.npy", "m.npz", "m.pfm", "m.safetensors", "m.gguf", "m.pt"])
def test_values_beyond_4_gb_are_written_and_found(tmp_path, entry):
    large = np.zeros((ROWS, COLUMNS), np.float32)
    large[0, 0], large[-1, -1] = 1, 2
    arrays = {"large": large} | ({} if entry in ("m.npy", "m.pfm") else {"small": np.full((1, 3), 3, np.float32)})
    try:
        WRITERS.get(entry, tensorio.save)(tmp_path / entry, arrays)
        with tensorio.open(tmp_path / entry) as model:
            first, *rest = model.values()
            assert (first.nbytes > 1 << 32, first.size, first.flat[0], first.flat[-1]) == (True, large.size, 1, 2)
            assert [array.ravel().tolist() for array in rest] == [[3, 3, 3]] * (len(arrays) - 1)
    finally:
        shutil.rmtree(tmp_path)
