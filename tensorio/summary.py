"""A model in words and tables: `repr`, notebooks and `tensorio inspect`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from tensorio.errors import Error, printable
from tensorio.tensor import Tensor

if TYPE_CHECKING:
    from tensorio.model import Model

COLUMNS = ("name", "dtype", "shape", "size", "encoding")
_NOTEBOOK_ROWS = 200


def byte_size(count: float) -> str:
    unit = "B"
    for larger in ("kB", "MB", "GB", "TB"):
        if count >= 999.95:
            count, unit = count / 1000, larger
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def totals(model: Model) -> str:
    tensors = model.tensors.values()
    values, size = sum(tensor.size for tensor in tensors), sum(tensor.nbytes for tensor in tensors)
    return f"{counted(len(tensors), 'tensor')}, {counted(values, 'value')}, {byte_size(size)}"


def headline(model: Model) -> str:
    try:
        state = totals(model)
    except Error:
        state = "closed"
    return f"<{model.format} model {model.files[0]!r}: {state}>"


def row(tensor: Tensor) -> list[str]:
    """A tensor's cells under `COLUMNS`."""
    shape = "x".join(map(str, tensor.shape)) or "scalar"
    return [printable(tensor.name), tensor.codec.dtype_name, shape, byte_size(tensor.nbytes), tensor.encoding]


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


def html_table(model: Model) -> str:
    from html import escape

    def cells(tag: str, texts: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(text)}</{tag}>' for text in texts) + "</tr>"

    rows = [cells("td", row(tensor)) for tensor in islice(model.tensors.values(), _NOTEBOOK_ROWS)]
    if len(model) > len(rows):
        rows.append(cells("td", [f"and {len(model) - len(rows):,} more"]))
    return f"<table><caption>{escape(headline(model)[1:-1])}</caption>{cells('th', COLUMNS)}{''.join(rows)}</table>"
