"""Drives onnxruntime in the child process of `verify`, where tensorio may be missing and Python as old as 3.7."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import numpy as np


def start() -> str:
    return f"onnxruntime {import_module('onnxruntime').__version__}"


def load(paths: list[str], names: dict[str, list[str]]) -> Any:
    onnxruntime = import_module("onnxruntime")
    onnxruntime.set_default_logger_severity(4)  # its exceptions say the same
    session = onnxruntime.InferenceSession(paths[0], providers=["CPUExecutionProvider"])

    def run(inputs: list[Any]) -> list[Any]:
        feed = {name: inputs[number] for number, name in enumerate(names["inputs"])}
        return [_as_array(value) for value in session.run(names["outputs"], feed)]

    return run


def _as_array(value: Any) -> Any:
    """A sequence is joined, and a map, such as a classifier's probabilities, gives its values."""
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)])
    if value is None or isinstance(value, list):
        return np.concatenate([_as_array(item).ravel() for item in value or [np.zeros(0)]])
    return value
