"""The `extra` field of a member or an entry: a series of records, each with an id."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import lru_cache

from construct import GreedyBytes, GreedyRange, Int16ul, Int64ul, Prefixed, Struct

from ..fields import Malformed

ZIP64, PADDING, TORCH_PADDING = 1, 0xD935, 0x4246
IN_ZIP64 = 0xFFFFFFFF
"""What stands for a size or an offset that is in the zip64 record."""

Extra = GreedyRange(
    Struct(
        "id" / Int16ul * "1 for zip64. `0xD935` (a uint16 alignment, then zeros) and PyTorch's `0x4246` are padding.",
        "body"
        / Prefixed(Int16ul, GreedyBytes)
        * "For zip64, a uint64 for each of `size`, `compressed_size` and `offset` that is `0xFFFFFFFF`, in that order.",
    )
)
_Numbers = GreedyRange(Int64ul)


@lru_cache(maxsize=256)  # the members of one archive repeat a few
def records(extra: bytes) -> Mapping[int, bytes]:
    """The records of an `extra` by id. Bytes that make no whole record are left out."""
    return {record["id"]: record["body"] for record in Extra.parse(extra)} if extra else {}


def extra_of(found: Mapping[int, bytes]) -> bytes:
    """The inverse of `records`."""
    return bytes(Extra.build([{"id": key, "body": body} for key, body in found.items()])) if found else b""


def zip64_record(numbers: Iterable[int]) -> dict[int, bytes]:
    """The record that `widened` takes these numbers from."""
    return {ZIP64: _Numbers.build(list(numbers))}


@lru_cache(maxsize=256)
def padding(gap: int, alignment: int) -> bytes:
    """An `extra` that moves what follows it by `gap` bytes, or by a multiple of `alignment` more."""
    stated = Int16ul.build(alignment)
    return extra_of({PADDING: stated + bytes((gap - len(extra_of({PADDING: stated}))) % alignment)})


def widened(extra: bytes, *numbers: int) -> tuple[int, ...]:
    """`size`, `compressed_size` and perhaps `offset`, each taken from the zip64 record if it says so."""
    if IN_ZIP64 not in numbers:
        return numbers
    wide = list(_Numbers.parse(records(extra).get(ZIP64, b"")))
    if len(wide) < numbers.count(IN_ZIP64):
        raise Malformed("a size or offset is left to a zip64 record, which does not hold it")
    return tuple([wide.pop(0) if number == IN_ZIP64 else number for number in numbers])
