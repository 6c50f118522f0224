"""Laying tensors out as groups, and cutting groups into shards."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

from tensorio.adapter import registry
from tensorio.errors import Error
from tensorio.files import paths
from tensorio.formats.tfjs.entries import STRINGS, entry_of
from tensorio.formats.tfjs.groups import Group
from tensorio.model import build
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor

SHARD_SIZE = 4 << 20
MAX_SHARDS = 1 << 20


def laid_out(tensors: list[Tensor], surplus: fields.Payload = b"") -> tuple[list[Any], fields.Rope]:
    """The entries and the bytes of one group."""
    entries = [entry_of(tensor) for tensor in tensors]
    prefix = tfjs.StringValues.prefix
    values = [fields.StringTable(t.payload, t.size, prefix) if t.codec is STRINGS else t.payload for t in tensors]
    return entries, build(tfjs.Weights, {"weights": values, "surplus": surplus}, entries=entries)


def sharded(
    entry: str, layout: list[Group], tensors: list[Tensor], shard_size: int | None, foreign: Collection[str] = ()
) -> tuple[list[Any], dict[str, fields.Payload]]:
    """A manifest and its shards. Tensors go into the groups of `layout` that they came from, new ones into the last.

    A group keeps its cuts if its size is the same, and its file names too unless they are `foreign`: another entry's.
    """
    members: list[list[Tensor]] = [[] for _ in layout]
    for tensor in tensors:
        members[tensor.site.group if tensor.site and len(layout) > 1 else -1].append(tensor)
    manifest: list[Any] = []
    files: dict[str, fields.Payload] = {}
    taken = {*foreign, *(file for group in layout for file in group.files)}
    for number, (group, listed) in enumerate(zip(layout, members, strict=True)):
        entries, data = laid_out(listed, group.surplus)
        sizes, stated = group.sizes, group.stated["paths"]
        if shard_size is not None:
            sizes = _even_sizes(len(data), shard_size)
        elif len(data) != sum(sizes):
            usual = max(sizes) if len(sizes) > 1 else max([*sizes, SHARD_SIZE])
            sizes = _even_sizes(len(data), usual or SHARD_SIZE)
        if foreign or len(sizes) != len(stated):
            stated = _names(entry, number, len(sizes), taken)
        manifest.append(group.stated | {"paths": stated, "weights": entries})
        files |= zip(map(paths.normal, stated), _cut(data, sizes), strict=True)
    return manifest, files


def _even_sizes(total: int, shard_size: int) -> list[int]:
    if not hasattr(shard_size, "__index__") or shard_size < 1:
        raise Error(f"shard_size must be a positive number of bytes, not {shard_size!r}")
    if total > MAX_SHARDS * int(shard_size):
        raise Error(f"a shard_size of {shard_size:,} gives more shards than the limit of {MAX_SHARDS:,}")
    return [min(shard_size, total - start) for start in range(0, max(total, 1), shard_size)]


def _names(entry: str, group: int, count: int, taken: Collection[str]) -> list[str]:
    """The converter's names, beside a `model.json`. Beside any other entry, or if one is `taken`, the stem leads."""
    names = [f"group{group + 1}-shard{number}of{count}.bin" for number in range(1, count + 1)]
    lead = entry != "model.json"
    while lead or any(name in taken for name in names):
        names, lead = [f"{registry.stem(entry)}.{name}" for name in names], False
    return names


def _cut(data: fields.Rope, sizes: Sequence[int]) -> list[fields.Payload]:
    """A computed part that several shards share is computed once, provided that they are written in order."""
    bounds = [0, *accumulate(sizes)]
    if len(sizes) > 1 and any(isinstance(part, fields.Deferred) for part in data.parts):
        made = lru_cache(maxsize=2)(lambda part: fields.joined(part.make()))
        data = fields.Rope(
            fields.Deferred(len(part), partial(made, part))
            if isinstance(part, fields.Deferred) and bounds[bisect_right(bounds, start)] < start + len(part)
            else part
            for part, start in zip(data.parts, data.ends, strict=False)
        )
    return [data[start:stop] for start, stop in pairwise(bounds)]
