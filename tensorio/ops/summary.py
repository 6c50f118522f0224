"""A model as data, for `tensorio inspect`."""

from __future__ import annotations

from typing import Any

from tensorio.tensor import Tensor


def record(tensor: Tensor) -> dict[str, Any]:
    """A tensor as JSON data."""
    return {
        "name": tensor.name,
        "dtype": tensor.codec.dtype_name,
        "shape": list(tensor.shape),
        "nbytes": tensor.nbytes,
        "encoding": tensor.encoding,
        "axes": tensor.axes,
        "file": tensor.file,
        "offset": tensor.offset,
        "is_view": tensor.is_view,
    }
