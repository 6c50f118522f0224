"""Open, check, compare and update neural-network weight files with no framework installed."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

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
    from tensorio.adapter.format import Example as Example
    from tensorio.adapter.format import Format as Format
    from tensorio.adapter.format import Repaired as Repaired
    from tensorio.adapter.format import Scaled as Scaled
    from tensorio.adapter.graph import Operator as Operator
    from tensorio.adapter.parsed import Changes as Changes
    from tensorio.adapter.parsed import Parsed as Parsed
    from tensorio.adapter.registry import register as register
    from tensorio.compiler import compile as compile
    from tensorio.errors import BuildError as BuildError
    from tensorio.errors import CastError as CastError
    from tensorio.errors import Error as Error
    from tensorio.errors import Finding as Finding
    from tensorio.errors import FormatError as FormatError
    from tensorio.errors import Note as Note
    from tensorio.files.saving import recover as recover
    from tensorio.model import Model as Model
    from tensorio.ops.checking import check as check
    from tensorio.ops.converting import convert as convert
    from tensorio.ops.converting import save as save
    from tensorio.ops.diffing import diff as diff
    from tensorio.ops.loading import load as load
    from tensorio.ops.loading import load_async as load_async
    from tensorio.ops.loading import load_steps as load_steps
    from tensorio.ops.opening import open as open
    from tensorio.ops.repairing import repair as repair
    from tensorio.ops.updating import update as update
    from tensorio.tensor import Role as Role
    from tensorio.tensor import Storage as Storage
    from tensorio.tensor import Tensor as Tensor
    from tensorio.verifying import verify as verify

# Names are imported on first use, so a program pays only for the formats and jobs that it needs.
_HOMES = {
    "BuildError": "errors",
    "CastError": "errors",
    "Changes": "adapter.parsed",
    "Error": "errors",
    "Example": "adapter.format",
    "Finding": "errors",
    "Format": "adapter.format",
    "FormatError": "errors",
    "Model": "model",
    "Note": "errors",
    "Operator": "adapter.graph",
    "Parsed": "adapter.parsed",
    "Repaired": "adapter.format",
    "Role": "tensor",
    "Scaled": "adapter.format",
    "Storage": "tensor",
    "Tensor": "tensor",
    "check": "ops.checking",
    "compile": "compiler",
    "convert": "ops.converting",
    "diff": "ops.diffing",
    "load": "ops.loading",
    "load_async": "ops.loading",
    "load_steps": "ops.loading",
    "open": "ops.opening",
    "recover": "files.saving",
    "register": "adapter.registry",
    "repair": "ops.repairing",
    "save": "ops.converting",
    "update": "ops.updating",
    "verify": "verifying",
}
_MODULES = ("assets", "codecs", "docs", "formats", "fuzz", "layout", "schemas", "unreal")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(f"{__name__}.{_HOMES[name]}"), name))


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES, "__version__"])
