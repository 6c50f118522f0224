"""The names and the keys that tie the parts of a split model together."""

from __future__ import annotations

from collections.abc import Sequence

from tensorio.adapter import shards
from tensorio.formats.gguf.metadata import Entry, integer

NUMBER, COUNT, TOTAL = "split.no", "split.count", "split.tensors.count"
KEY_TYPES = {NUMBER: "uint16", COUNT: "uint16", TOTAL: "int32"}


def names_of_all(name: str) -> list[str]:
    """The names of all parts, if this is the name of one; else just `name`."""
    names = shards.numbered_like(name)
    return names if name in names and name.lower().endswith(".gguf") else [name]


def count_in(entries: Sequence[Entry]) -> int:
    """How many parts a file says that its model has. `gguf-split --merge` leaves a count of 0."""
    return max(integer(entries, COUNT) or 0, 1)
