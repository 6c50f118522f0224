"""Open, edit and rebuild neural-network weight files with no framework installed."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_checkout = os.path.dirname(os.path.dirname(__file__))
if not os.path.isdir(os.path.join(os.path.dirname(__file__), "schemas")):
    __path__.append(_checkout)  # in a clone, `tensorio.schemas` is the folder beside this package

if TYPE_CHECKING:
    from tensorio import assets as assets
    from tensorio import docs as docs
    from tensorio import formats as formats
    from tensorio import fuzz as fuzz
    from tensorio import schemas as schemas
    from tensorio import unreal as unreal
    from tensorio.checking import check as check
    from tensorio.compiler import compile as compile
    from tensorio.converting import convert as convert
    from tensorio.converting import save as save
    from tensorio.diffing import diff as diff
    from tensorio.errors import BuildError as BuildError
    from tensorio.errors import CastError as CastError
    from tensorio.errors import Error as Error
    from tensorio.errors import FormatError as FormatError
    from tensorio.files.saving import recover as recover
    from tensorio.loading import load as load
    from tensorio.loading import load_async as load_async
    from tensorio.loading import load_steps as load_steps
    from tensorio.model import Model as Model
    from tensorio.opening import open as open
    from tensorio.registry import register as register
    from tensorio.tensor import Tensor as Tensor
    from tensorio.updating import update as update

# Names are imported on first use, so a program pays only for the formats and jobs that it needs.
_HOMES = {
    "BuildError": "errors",
    "CastError": "errors",
    "Error": "errors",
    "FormatError": "errors",
    "Model": "model",
    "Tensor": "tensor",
    "check": "checking",
    "compile": "compiler",
    "convert": "converting",
    "diff": "diffing",
    "load": "loading",
    "load_async": "loading",
    "load_steps": "loading",
    "open": "opening",
    "recover": "files.saving",
    "register": "registry",
    "save": "converting",
    "update": "updating",
}
_MODULES = ("assets", "docs", "formats", "fuzz", "schemas", "unreal")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"{__name__}.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES, "__version__"])
