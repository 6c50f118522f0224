"""Valid files and labelled faults, made from the schemas alone. The strategies need hypothesis; the rest does not."""

from importlib import import_module
from typing import TYPE_CHECKING

from tensorio import formats as formats  # which makes the built-in ones known to the registry
from tensorio.adapter.format import Example
from tensorio.fuzz.damage import KINDS
from tensorio.fuzz.runner import run
from tensorio.fuzz.samples import Damaged, example, sample

if TYPE_CHECKING:
    from tensorio.fuzz.strategies import damaged, from_schema, models

__all__ = ["KINDS", "Damaged", "Example", "damaged", "example", "from_schema", "models", "run", "sample"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.strategies"), name)
