"""Laying tensors out as groups, and cutting groups into shards."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise

from tensorio.adapter import registry, shards
from tensorio.adapter.format import build
from tensorio.errors import Error
from tensorio.files import paths
from tensorio.formats.tfjs.entries import STRINGS, Entry, entry_of
from tensorio.formats.tfjs.groups import ShardSet
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor

SHARD_SIZE = 4 << 20
MAX_SHARDS = 1 << 20


def laid_out(tensors: list[Tensor], surplus: fields.Payload = b"") -> tuple[list[Entry], fields.Rope]:
    """The entries and the bytes of one group."""
    entries = [entry_of(tensor) for tensor in tensors]
    prefix = tfjs.StringValues.prefix
    values = [fields.StringTable(t.payload, t.size, prefix) if t.codec is STRINGS else t.payload for t in tensors]
    return entries, build(tfjs.Weights, {"weights": values, "surplus": surplus}, entries=entries)


def sharded(
    entry: str, groups: list[ShardSet], tensors: list[Tensor], shard_size: int | None, foreign: Collection[str] = ()
) -> tuple[list[dict[str, object]], dict[str, fields.Payload]]:
    """A manifest and its shards. Tensors go into the groups that they came from, new ones into the last.

    A group keeps its cuts if its size is the same, and its file names too unless they are `foreign`: another entry's.
    """
    members = _members(groups, tensors)
    contents = [laid_out(listed, group.surplus) for group, listed in zip(groups, members, strict=True)]
    cuts = [_shard_sizes(group, len(data), shard_size) for group, (_, data) in zip(groups, contents, strict=True)]
    if first_misread(list(chain(*cuts)), list(chain(*members))):
        last = max(number for number, sizes in enumerate(cuts) if sizes)
        cuts[last] = _equal_sizes(sum(cuts[last]), max(len(cuts[last]), 2))
    manifest, files = [], dict[str, fields.Payload]()
    taken = {*foreign, *(file for group in groups for file in group.files)}
    for number, (group, (entries, data), sizes) in enumerate(zip(groups, contents, cuts, strict=True)):
        stated = group.stated["paths"]
        if foreign or len(sizes) != len(stated):
            stated = _names(entry, number, len(sizes), taken)
        manifest.append(group.stated | {"paths": stated, "weights": entries})
        files |= zip(map(paths.normal, stated), _cut(data, sizes), strict=True)
    return manifest, files


def first_misread(sizes: list[int], tensors: list[Tensor]) -> Tensor | None:
    """The first tensor that TensorFlow.js reads as zeros from shards of these sizes, those of all groups.

    If all but the last are of one size, its `CompositeArrayBuffer` finds a tensor's shard by dividing by that size.
    In a longer last shard, it then looks for a shard that does not exist.
    """
    if len(sizes) < 2 or len(set(sizes[:-1])) > 1:
        return None
    beyond, position = len(sizes) * sizes[0], 0
    for tensor in tensors:
        # Each string is looked up on its own.
        last_lookup = position + tensor.nbytes - 1 if tensor.codec is STRINGS else position
        if tensor.nbytes and last_lookup >= beyond:
            return tensor
        position += tensor.nbytes
    return None


def _members(groups: list[ShardSet], tensors: list[Tensor]) -> list[list[Tensor]]:
    if len(groups) == 1:  # which may be new, and have no entries yet
        return [tensors]
    homes = {id(entry): number for number, group in enumerate(groups) for entry in group.entries}
    members: list[list[Tensor]] = [[] for _ in groups]
    for tensor in tensors:
        members[homes.get(id(tensor.site), -1)].append(tensor)
    return members


def _shard_sizes(group: ShardSet, total: int, shard_size: int | None) -> list[int]:
    if shard_size is None and total == sum(group.sizes):
        return group.sizes
    if shard_size is None:
        shard_size = (max(group.sizes) if len(group.sizes) > 1 else max([*group.sizes, SHARD_SIZE])) or SHARD_SIZE
    size = shards.checked_size(shard_size)
    if total > MAX_SHARDS * size:
        raise Error(f"a shard_size of {size:,} gives more shards than the limit of {MAX_SHARDS:,}")
    return [min(size, total - start) for start in range(0, max(total, 1), size)]


def _equal_sizes(total: int, count: int) -> list[int]:
    """`count` sizes of which none is larger than the one before it."""
    size = -(-total // count)
    return [max(min(size, total - number * size), 0) for number in range(count)]


def _names(entry: str, group: int, count: int, taken: Collection[str]) -> list[str]:
    """The converter's names, beside a `model.json`. Beside any other entry, or if one is `taken`, the stem leads."""
    names = shards.numbered("group{group}-shard{number}of{count}.bin", count, group=group + 1)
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
