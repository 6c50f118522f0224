"""File layouts as plain `construct` schemas, one module per format. Nothing here opens a file."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """A schema module or a dialect, imported when it is first used."""
    for package in () if name.startswith("_") else (__name__, f"{__name__}.dialects"):
        if find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    from pkgutil import iter_modules

    return [module.name for module in iter_modules(__path__)]
