"""File layouts as plain `construct` schemas, one module per format. Nothing here opens a file."""

from importlib import import_module
from types import ModuleType

__all__ = [
    "barracuda",
    "fields",
    "gguf",
    "ncnn",
    "netpbm",
    "npy",
    "npz",
    "onnx",
    "safetensors",
    "tfjs",
    "unreal",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
