"""Running a model in onnxruntime."""

from __future__ import annotations

from typing import Any

from tensorio.adapter.runtime import Port, Runtime
from tensorio.formats.onnx import driver, metadata
from tensorio.formats.onnx.read import Onnx


def runtime(parsed: Onnx) -> Runtime:
    facts = metadata.described(parsed)
    have_defaults = {tensor.name for tensor in parsed.as_read.graph.initializer}
    inputs = [_port(value) for value in facts["inputs"] if value["name"] not in have_defaults]
    outputs = [_port(value) for value in facts["outputs"]]
    names = {"inputs": [port.name for port in inputs], "outputs": [port.name for port in outputs]}
    return Runtime(driver.__file__, "tensorio-formats[onnxruntime]", inputs, outputs, names)


def _port(value: dict[str, Any]) -> Port:
    shape = value.get("shape")
    # Paddle writes -1 or "?" for a size that may change.
    shape = shape and [None if size == "?" or (isinstance(size, int) and size < 0) else size for size in shape]
    return Port(value["name"], value.get("dtype"), shape)
