"""Unity Barracuda: `.nn` and `.bc`."""

from tensorio.formats.barracuda.adapter import BarracudaModel, build
from tensorio.formats.barracuda.graph import Layer

__all__ = ["BarracudaModel", "Layer", "build"]
