"""Reading one group of a manifest from its shards."""

from __future__ import annotations

import re
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from tensorio.adapter.reader import Reader
from tensorio.codecs import Codec
from tensorio.errors import FormatError
from tensorio.formats.tfjs import entries, misfits
from tensorio.formats.tfjs.entries import STRINGS, Entry
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Storage, Tensor


@dataclass
class ShardSet:
    stated: dict[str, Any]
    """Its object in the manifest."""
    files: list[str] = field(default_factory=list)
    number: int = 0
    path: fields.Path = ()
    """The field that lists its entries."""
    sizes: list[int] = field(default_factory=list)
    """Of its shards, once they have been read."""
    surplus: fields.Payload = b""
    copies: int = 1
    """How many times over the shards hold the weights. The further copies are the `surplus`."""

    @property
    def entries(self) -> list[Entry]:
        listed: list[Entry] = self.stated["weights"]
        return listed

    def without_surplus(self) -> ShardSet:
        return replace(self, surplus=b"", copies=1)

    def codecs(self, reader: Reader, file: str | None = None) -> list[Codec]:
        """The codec of each entry. The entries were read from `file`, by default the model's entry."""
        found: list[Codec] = []
        try:
            for entry in self.entries:
                found.append(entries.codec_of(entry, reader.strict))
        except fields.Malformed as error:
            raise reader.fault((*self.path, len(found), error.field), str(error), file) from None
        return found


def read(reader: Reader, group: ShardSet, codecs: list[Codec], is_last: bool) -> list[Tensor]:
    """A group's tensors. Sets what `group` says of its shards. `is_last` tells that no later group has any."""
    source, files = reader.source, group.files
    sizes = [tfjs.stored_size(entry) for entry in group.entries]
    if reader.header_only and not all(file in source for file in files):
        return _unread_tensors(reader, group, codecs, sizes)
    group.sizes = [len(source.read(file)) for file in files]
    try:
        parsed = reader.parse(tfjs.Weights, files, entries=group.entries, strict=False, partial=False)
    except FormatError as error:
        if error.kind != "truncated":
            raise
        if reader.header_only:
            return _unread_tensors(reader, group, codecs, sizes)
        raise _too_short(reader, group, sizes, error) from None
    sizes = [len(getattr(values, "raw", values)) for values in parsed["weights"]]
    group.surplus = parsed["surplus"]
    if len(group.surplus) and not reader.header_only:
        # Surplus in an earlier group shifts the later ones, since TensorFlow.js joins them all.
        group.copies = misfits.copies(source.joined(files), sum(sizes)) if is_last else 1
        if reader.strict and group.copies == 1:
            raise too_long(reader, group)
    if reader.strict and not reader.header_only and (short := misfits.displaced(files, group.sizes)) is not None:
        cause = "is the one short shard of its group but not the last, so shard files were probably swapped"
        raise source.error(f"{cause}; if the order is right, pass `strict=False`", files[short], 0, kind="shard-order")
    shards = [reader.storage(file, 0, size) for file, size in zip(files, group.sizes, strict=True)]
    return _tensors(group, codecs, sizes, shards or [reader.storage(None, 0, 0)])


def _tensors(group: ShardSet, codecs: list[Codec], sizes: list[int], shards: list[Storage]) -> list[Tensor]:
    """A tensor is a window on its shard. One that goes on into the next has a storage of its own."""
    bounds = [0, *accumulate(shard.size for shard in shards)]
    tensors, position = [], 0
    for entry, codec, size in zip(group.entries, codecs, sizes, strict=True):
        number = min(bisect_right(bounds, position), len(shards)) - 1
        storage, start = shards[number], position - bounds[number]
        position += size
        if position > bounds[number + 1]:
            storage, start = _straddling(shards[number : bisect_right(bounds, position - 1)], start, size), 0
        shape = tuple(map(int, entry["shape"]))  # to JavaScript, 3.0 is 3
        tensors.append(Tensor(entry["name"], shape, codec, storage, start, size, entry))
    return tensors


def _straddling(shards: list[Storage], start: int, size: int) -> Storage:
    if shards[0].data is None:
        return Storage(None, shards[0].file, start, size=size)
    whole = fields.Rope(shard.data or b"" for shard in shards)
    return Storage(whole[start : start + size], shards[0].file, start)


def _unread_tensors(reader: Reader, group: ShardSet, codecs: list[Codec], sizes: list[int]) -> list[Tensor]:
    """For shards that are missing or cut. If a whole shard's size is known, tensors before any strings are placed."""
    source, files, total = reader.source, group.files, sum(sizes)
    whole = max((len(source.read(file)) for file in files if file in source), default=0)
    is_known = len(files) == 1 or (len(files) - 1) * whole < total <= len(files) * whole
    shard_sizes = [whole] * (len(files) - 1) + [total] if is_known else [total]
    shards = [Storage(None, file, 0, size=size) for file, size in zip(files, shard_sizes, strict=False)]
    tensors = _tensors(group, codecs, sizes, shards or [Storage(None, size=total)])
    strings = (index for index, codec in enumerate(codecs) if codec is STRINGS and sizes[index])
    placed = 1 + (next(strings, len(tensors)) if is_known else 0)
    nowhere = Storage(None, size=total)
    for tensor in tensors[placed:]:
        tensor.storage, tensor.start = nowhere, 0
    return tensors


def _too_short(reader: Reader, group: ShardSet, least_sizes: list[int], error: FormatError) -> FormatError:
    first = int(re.findall(r"\d+", error.field or "0")[0])
    missing = error.missing + sum(least_sizes[first + 1 :])
    at_least = "at least " if any(entry["dtype"] == "string" for entry in group.entries[first:]) else ""
    lost = f"; tensor {group.entries[first]['name']!r} and those after it do not fit"
    fault = _misfit(reader, group, sum(group.sizes) + missing, f"{at_least}{missing:,} bytes too short", lost)
    fault.field, fault.kind, fault.missing = error.field, "truncated", missing
    return fault


def too_long(reader: Reader, group: ShardSet) -> FormatError:
    fault = _misfit(reader, group, sum(group.sizes) - len(group.surplus), f"{len(group.surplus):,} bytes too long")
    fault.field, fault.kind = "surplus", "surplus-bytes"
    return fault


def _misfit(reader: Reader, group: ShardSet, needed: int, amount: str, lost: str = "") -> FormatError:
    files, sizes, found = group.files, group.sizes, sum(group.sizes)
    shard, sentence = misfits.evidence(files, sizes, needed)
    cause = f"group {group.number + 1} is {amount}: its shards hold {found:,} bytes and its tensors take {needed:,}"
    cause += f"{lost}. {sentence}" if sentence else lost
    offset = max(min(sizes[shard], sizes[shard] + needed - found), 0) if files else 0
    return reader.source.error(cause, files[shard] if files else None, offset)
