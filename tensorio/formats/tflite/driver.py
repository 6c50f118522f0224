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


def load(paths: list[str], settings: dict[str, Any]) -> Any:
    with open(paths[0], "rb") as file:  # on Windows, the runtime itself opens only ASCII paths
        interpreter = import_module(_package() + ".interpreter").Interpreter(model_content=file.read())
    if "signatures" in settings:
        return lambda inputs: _run_each(interpreter, settings["signatures"], iter(inputs))
    ports = {port["index"]: port for port in interpreter.get_input_details()}
    # This finds missing operators. It must wait if sizes may change, since the stored 1s may be too small.
    if all(-1 not in port.get("shape_signature", ())[1:] for port in ports.values()):
        interpreter.allocate_tensors()

    def run(inputs: list[Any]) -> list[Any]:
        for number, index in enumerate(settings["inputs"]):
            if inputs[number].shape != tuple(ports[index]["shape"]):
                interpreter.resize_tensor_input(index, inputs[number].shape)
        interpreter.allocate_tensors()
        for number, index in enumerate(settings["inputs"]):
            interpreter.set_tensor(index, inputs[number])
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in settings["outputs"]]

    return run


def _run_each(interpreter: Any, signatures: dict[str, Any], inputs: Any) -> list[Any]:
    outputs = []
    for key, signature in signatures.items():
        results = interpreter.get_signature_runner(key)(**{name: next(inputs) for name in signature["inputs"]})
        outputs += [results[name] for name in signature["outputs"]]
    return outputs
