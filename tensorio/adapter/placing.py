"""Where payloads lie: putting them end to end, finding those that collide, and laying edits over old bytes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tensorio.adapter.parsed import Changes, Parsed
from tensorio.errors import Error
from tensorio.schemas import fields
from tensorio.tensor import Tensor

Extent = tuple[int, int]
"""A start and a size."""


class Placed(NamedTuple):
    offsets: list[int]
    data: fields.Rope


def aligned(offset: int, alignment: int) -> int:
    return offset + -offset % alignment


def end_to_end(
    payloads: Iterable[fields.Payload], alignment: int = 1, *, start: int = 0, pad_last: bool = False
) -> Placed:
    """Payloads one after another from the offset `start`, with zeros before each up to a multiple of `alignment`."""
    offsets: list[int] = []
    parts: list[fields.Payload] = []
    position = start
    for payload in payloads:
        if gap := -position % alignment:
            parts.append(bytes(gap))
        offsets.append(position + gap)
        parts.append(payload)
        position += gap + len(payload)
    if pad_last:
        parts.append(bytes(-position % alignment))
    return Placed(offsets, fields.Rope(parts))


def first_misplaced(extents: Iterable[Extent], alignment: int = 1, start: int = 0) -> tuple[int, int] | None:
    """The index of the first extent that is not where `end_to_end` would put it, and the offset where it would."""
    position = start
    for index, (offset, size) in enumerate(extents):
        position += -position % alignment
        if offset != position:
            return index, position
        position += size
    return None


def overlapping(extents: Sequence[Extent]) -> set[int]:
    """The indexes of the extents that share a byte with another."""
    found: set[int] = set()
    furthest, end = -1, 0
    for index in sorted(range(len(extents)), key=extents.__getitem__):
        start, size = extents[index]
        if size and furthest >= 0 and start < end:
            found.update((furthest, index))
        if size and start + size > end:
            furthest, end = index, start + size
    return found


def shared(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors whose stored bytes are, in part, another's too."""
    by_file: dict[str | None, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.offset is not None:
            by_file[tensor.file].append(tensor)
    found: set[Tensor] = set()
    for members in by_file.values():
        extents = [(tensor.offset or 0, tensor.nbytes) for tensor in members]
        found.update(members[index] for index in overlapping(extents))
    return found


def overlaid(
    files: Mapping[str, fields.Payload], changes: Changes, base: Parsed, starts: Mapping[str, int] | None = None
) -> dict[str, fields.Payload]:
    """The bytes of each file with every edit in the place of what it replaces, which it must fill exactly.

    If the payloads are only a part of each file, `starts` says where they begin. An edit of shared bytes is refused.
    """
    in_common = shared(base.tensors) if changes.edits else set()
    patches: dict[str | None, list[tuple[int, fields.Payload]]] = defaultdict(list)
    for old, new in changes.edits:
        if old in in_common:
            raise Error(f"tensor {old.name!r} shares its bytes with another, so it cannot be changed alone")
        payload = (new.encoded(old.codec) if old.codec.unit else new).payload
        if len(payload) != old.nbytes or old.offset is None:
            raise Error(f"the new values of tensor {old.name!r} do not fit in the place of the old ones")
        patches[old.file].append((old.offset - (starts[old.file or ""] if starts else 0), payload))
    return {name: fields.patched(data, patches[name]) if name in patches else data for name, data in files.items()}
