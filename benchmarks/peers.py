"""Everyday jobs as other tools do them. Each tool is imported when called, so a new process pays for its own alone.

As a command: python -m benchmarks.peers FORMAT TOOL JOB PATH OUT
"""

import sys

import numpy as np

from benchmarks.harness import touch


def _ncnn(path):
    import ncnn

    net = ncnn.Net()
    assert net.load_param(path) == net.load_model(path.removesuffix("param") + "bin") == 0
    return {}  # it holds the weights now, and shows none to Python


def _onnx(path):
    import onnx

    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def _resave_onnx(path, arrays, out):
    import onnx

    onnx.save(onnx.load(path), out)


def _opencv(path):
    import cv2

    return {"image": cv2.imread(path, cv2.IMREAD_UNCHANGED)}


def _save_opencv(path, arrays, out):
    import cv2

    cv2.imwrite(out, arrays["image"])


def _safetensors(path):
    from safetensors.numpy import load_file

    return load_file(path)


def _list_safetensors(path):
    from safetensors import safe_open

    return safe_open(path, "np").keys()


def _save_safetensors(path, arrays, out):
    from safetensors.numpy import save_file

    save_file(arrays, out)


def _gguf(path):
    import gguf

    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def _save_gguf(path, arrays, out):
    import gguf

    writer = gguf.GGUFWriter(out, "llama")
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def _torch(path):
    import torch

    return {name: tensor.numpy() for name, tensor in torch.load(path).items()}


def _save_torch(path, arrays, out):
    import torch

    torch.save({name: torch.from_numpy(array) for name, array in arrays.items()}, out)


def _tflite(path):
    import tflite

    with open(path, "rb") as file:
        model = tflite.Model.GetRootAs(file.read())
    graph, arrays = model.Subgraphs(0), {}
    for tensor in map(graph.Tensors, range(graph.TensorsLength())):
        if (buffer := model.Buffers(tensor.Buffer())).DataLength():
            arrays[tensor.Name().decode()] = buffer.DataAsNumpy().view(np.float32).reshape(tensor.ShapeAsNumpy())
    return arrays


def _ztensor(path):
    from ztensor.numpy import load_file

    return load_file(path)


def _list_ztensor(path):
    import ztensor

    return ztensor.open(path)


def _jobs(read, *, copies, open=None, save=None, shows_values=True):
    """A tool's jobs, each a function of the model's path, its arrays and a path to write."""

    def convert(path, arrays, out):
        _save_safetensors(path, {name: array.astype(np.float16) for name, array in read(path).items()}, out)

    jobs = {
        "open": lambda path, *_: (open or read)(path),
        "read all": lambda path, *_: touch(read(path).values()),
        "load": lambda path, *_: read(path) if copies else {name: np.array(a) for name, a in read(path).items()},
        "save": save,
        "convert": shows_values and convert,
        "check": shows_values and (lambda path, *_: [np.isfinite(array).all() for array in read(path).values()]),
    }
    return {name: job for name, job in jobs.items() if job}


_ZTENSOR = {"ztensor": _jobs(_ztensor, copies=False, open=_list_ztensor)}
PEERS = {
    "barracuda": {},
    "ncnn": {"ncnn": _jobs(_ncnn, copies=True, shows_values=False)},
    "tfjs": {},  # node, which the matrix keeps running
    "onnx": {"onnx": _jobs(_onnx, copies=False, save=_resave_onnx), **_ZTENSOR},
    "netpbm": {"OpenCV": _jobs(_opencv, copies=True, save=_save_opencv)},
    "npy": {
        "numpy": _jobs(lambda path: {"a": np.load(path)}, copies=True, save=lambda _, a, out: np.save(out, a["array"])),
        "numpy mmap": _jobs(lambda path: {"a": np.load(path, mmap_mode="r")}, copies=False),
    },
    "npz": {
        "numpy": _jobs(
            lambda path: dict(np.load(path)), copies=True, open=np.load, save=lambda _, a, out: np.savez(out, **a)
        ),
        **_ZTENSOR,
    },
    "safetensors": {
        "safetensors": _jobs(_safetensors, copies=True, open=_list_safetensors, save=_save_safetensors),
        **_ZTENSOR,
    },
    "gguf": {"gguf-py": _jobs(_gguf, copies=False, save=_save_gguf), **_ZTENSOR},
    "torch": {"torch": _jobs(_torch, copies=True, save=_save_torch), **_ZTENSOR},
    "tflite": {"tflite": _jobs(_tflite, copies=False)},
    "sentis": {},
}

if __name__ == "__main__":
    format, tool, job, path, out = sys.argv[1:]
    PEERS[format][tool][job](path, None, out)
