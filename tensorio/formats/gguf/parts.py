"""The names and the keys that tie the parts of a split model together."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorio.adapter import shards
from tensorio.formats.gguf.metadata import Entry, integer

NUMBER, COUNT, TOTAL = "split.no", "split.count", "split.tensors.count"
KEY_TYPES = {NUMBER: "uint16", COUNT: "uint16", TOTAL: "int32"}
_PART = r"(?is)(.*-)([0-9]{5})(-of-([0-9]{5})\.gguf)"


def names_of_all(name: str) -> list[str]:
    """The names of all parts, if this is the name of one; else just `name`."""
    match = re.fullmatch(_PART, name)
    if not match or not 1 <= int(match[2]) <= int(match[4]):
        return [name]
    return shards.numbered("{before}{number:05}{after}", int(match[4]), before=match[1], after=match[3])


def count_in(entries: Sequence[Entry]) -> int:
    """How many parts a file says that its model has. `gguf-split --merge` leaves a count of 0."""
    return max(integer(entries, COUNT) or 0, 1)
