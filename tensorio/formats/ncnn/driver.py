"""Drives ncnn in the child process of `verify`, where tensorio may be missing and Python as old as 3.7."""

from __future__ import annotations

import shutil
from importlib import import_module
from typing import Any

import numpy as np


def start() -> str:
    return f"ncnn {import_module('ncnn').__version__}"


def load(paths: list[str], settings: dict[str, Any]) -> Any:
    ncnn = import_module("ncnn")
    net = ncnn.Net()
    for option in dir(net.opt):
        if option.startswith(("use_fp16", "use_bf16", "use_vulkan")):
            setattr(net.opt, option, False)
    # On Windows, ncnn opens only ASCII paths. The current folder is a temporary one.
    paths = [path if path.isascii() else shutil.copyfile(path, str(number)) for number, path in enumerate(paths)]
    _check((net.load_param_bin if settings["binary"] else net.load_param)(paths[0]), "loading the graph")
    _check(net.load_model(paths[-1]), "loading the weights")  # a graph without weights reads none from any file

    def run_one(inputs: list[Any]) -> list[Any]:
        extractor, outputs = net.create_extractor(), []
        for number, edge in enumerate(settings["inputs"]):
            array = np.ascontiguousarray(inputs[number])
            _check(extractor.input(edge, ncnn.Mat(array).clone()), f"setting {edge!r}")
        for edge in settings["outputs"]:
            status, mat = extractor.extract(edge)
            _check(status, f"computing {edge!r}")
            outputs.append(np.zeros(0, np.float32) if mat.empty() else np.array(mat))
        return outputs

    def run(inputs: list[Any]) -> list[Any]:
        """ncnn has no batch axis, so a batch is run sample by sample."""
        count = max((len(inputs[number]) for number in settings["batched"]), default=1)
        if count == 1:
            return run_one([_without_batch(array) for array in inputs])
        samples = [run_one([array[number] for array in inputs]) for number in range(count)]
        return [np.stack([sample[number] for sample in samples]) for number in range(len(samples[0]))]

    return run


def _without_batch(array: Any) -> Any:
    """A batch of one comes first, or second in the (time, batch, features) of a recurrent layer."""
    if array.ndim > 1 and array.shape[0] == 1:
        return array[0]
    return array[:, 0] if array.ndim == 3 and array.shape[1] == 1 else array


def _check(status: int, job: str) -> None:
    if status:
        raise RuntimeError(f"{job} gave the status {status}")
