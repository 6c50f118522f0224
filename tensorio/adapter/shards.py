"""Cutting a model into files, and naming them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import TypeVar

from tensorio.errors import Error
from tensorio.tensor import Tensor

T = TypeVar("T")


def checked_size(shard_size: object) -> int:
    """A user's `shard_size`."""
    if not isinstance(shard_size, Real) or isinstance(shard_size, bool) or not float(shard_size) >= 1:
        raise Error(f"shard_size must be a positive number of bytes, not {shard_size!r}")
    return int(min(float(shard_size), 2.0**62))


def cut(items: Iterable[T], size_of: Callable[[T], int], shard_size: int, alignment: int = 1) -> list[list[T]]:
    """Runs of items of at most `shard_size` bytes, padding included. A larger item gets a shard of its own."""
    groups: list[list[T]] = []
    used = 0
    for item in items:
        size = size_of(item)
        used += -used % alignment + size
        if used > shard_size or not groups:
            groups.append([])
            used = size
        groups[-1].append(item)
    return groups


def numbered(pattern: str, count: int, **words: object) -> list[str]:
    """The names of `count` shards. In `pattern`, `{number}` counts from 1 to `{count}`, and `words` fill the rest."""
    return [pattern.format(number=number, count=count, **words) for number in range(1, count + 1)]


def numbered_like(name: str) -> list[str]:
    """All names of the series that a name such as `m-00002-of-00003.bin` speaks of. Empty for any other name."""
    match = re.fullmatch(r"(?is)(.*-)[0-9]{5}(-of-([0-9]{5})\.\w+)", name)
    return numbered("{before}{number:05}{after}", int(match[3]), before=match[1], after=match[2]) if match else []


def regrouped(files: Sequence[str], stored: Iterable[Tensor], tensors: Iterable[Tensor]) -> dict[str, list[Tensor]]:
    """The tensors of each file. One stays where its name or its bytes were `stored`; new ones go into the last."""
    homes = {tensor.name: tensor.file for tensor in stored}
    groups: dict[str, list[Tensor]] = {name: [] for name in files}
    for tensor in tensors:
        home = homes.get(tensor.name, tensor.file)
        groups[home if home and home in groups else files[-1]].append(tensor)
    return groups
