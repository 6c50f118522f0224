"""Saving a model whose tensors lie in one or more files, each with its own header and one block of data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from tensorio.schemas import fields
from tensorio.tensor import Tensor


def patched(files: Mapping[str, Any], edits: Iterable[tuple[Tensor, Tensor]]) -> dict[str, Any]:
    """Containers that have `data` and `data_start`, with each edit laid over the bytes that it replaces."""
    patches: dict[Any, list[tuple[int, fields.Payload]]] = {name: [] for name in files}
    for old, new in edits:
        start = old.offset - files[old.file or ""]["data_start"]
        patches[old.file].append((start, new.encoded(old.codec).payload))
    return {name: {**file, "data": fields.patched(file["data"], patches[name])} for name, file in files.items()}


def grouped(files: list[str], stored: Iterable[Tensor], tensors: Iterable[Tensor]) -> dict[Any, list[Tensor]]:
    """The tensors of each file. One stays in the file that its name was `stored` in; new ones go into the last."""
    homes = {tensor.name: tensor.file for tensor in stored}
    groups: dict[Any, list[Tensor]] = {name: [] for name in files}
    for tensor in tensors:
        groups[homes.get(tensor.name, files[-1])].append(tensor)
    return groups
