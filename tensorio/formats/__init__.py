"""One package per format, each with the same modules: `read`, `write`, `rules` and `example`."""

from functools import partial
from importlib import import_module
from types import ModuleType

from tensorio.adapter import registry

SUFFIXES: dict[str, tuple[str, ...]] = {
    "gguf": (".gguf",),
    "npy": (".npy",),
    "tflite": (".tflite", ".task"),
    "safetensors": (".safetensors", ".safetensors.index.json", ".index.json"),
    "torch": (".pt", ".pth", ".ckpt", ".pth.tar", ".jit", ".torchscript", ".bin.index.json", ".bin"),
    "npz": (".npz",),
    "sentis": (".sentis",),
    "barracuda": (".nn", ".bc"),
    "netpbm": (".pnm", ".pbm", ".pgm", ".ppm", ".pam", ".pfm"),
    "ncnn": (".param", ".param.bin", ".bin"),
    "tfjs": (".json",),
    "onnx": (".onnx",),
}
"""Stated here, so that a file's name leads to its format with no other one imported.

Content is tested in this order: formats with a weak signature come last.
"""
_WEAK_SIGNATURES = ("npz", "barracuda", "netpbm", "onnx")

for _name, _suffixes in SUFFIXES.items():
    registry.announce(_name, _suffixes, partial(import_module, f"{__name__}.{_name}"), _name not in _WEAK_SIGNATURES)


def __getattr__(name: str) -> ModuleType:
    if name not in SUFFIXES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
