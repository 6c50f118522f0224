"""Drives LiteRT in the child process of `verify`, where tensorio may be missing and Python as old as 3.7."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from typing import Any


def _package() -> str:
    return "tflite_runtime" if find_spec("tflite_runtime") and not find_spec("ai_edge_litert") else "ai_edge_litert"


def start() -> str:
    import_module(_package() + ".interpreter")
    return f"{_package()} {import_module(_package()).__version__}"


def load(paths: list[str], indices: dict[str, list[int]]) -> Any:
    with open(paths[0], "rb") as file:  # on Windows, the runtime itself opens only ASCII paths
        interpreter = import_module(_package() + ".interpreter").Interpreter(model_content=file.read())
    ports = {port["index"]: port for port in interpreter.get_input_details()}
    # This finds missing operators. It must wait if sizes may change, since the stored 1s may be too small.
    if all(-1 not in port.get("shape_signature", ())[1:] for port in ports.values()):
        interpreter.allocate_tensors()

    def run(inputs: list[Any]) -> list[Any]:
        for number, index in enumerate(indices["inputs"]):
            if inputs[number].shape != tuple(ports[index]["shape"]):
                interpreter.resize_tensor_input(index, inputs[number].shape)
        interpreter.allocate_tensors()
        for number, index in enumerate(indices["inputs"]):
            interpreter.set_tensor(index, inputs[number])
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in indices["outputs"]]

    return run
