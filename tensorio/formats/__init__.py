"""One thin adapter per format: from the parsed container to tensors, and edits back into the container."""

from importlib import import_module
from types import ModuleType

from tensorio.registry import BUILT_IN


def __getattr__(name: str) -> ModuleType:
    if name not in BUILT_IN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
