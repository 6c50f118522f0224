"""NumPy's .npz: `archive` is the ZIP container, and `adapter` the arrays in it."""

from tensorio.formats.npz.adapter import NpzModel

__all__ = ["NpzModel"]
