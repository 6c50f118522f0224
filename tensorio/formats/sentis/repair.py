"""Repairing a Sentis model."""

from __future__ import annotations

from tensorio.adapter import padding
from tensorio.adapter.format import Repaired, build
from tensorio.formats.sentis import write
from tensorio.formats.sentis.read import Sentis
from tensorio.schemas import sentis
from tensorio.tensor import end_of


def repaired(name: str, parsed: Sentis) -> Repaired:
    file, actions = write.editable(parsed), []
    if len(surplus := file.pop("surplus")):
        actions.append(padding.dropped(surplus, "after the last chunk", sorted(parsed.tensors, key=end_of)))
    with parsed.description.reading():
        return Repaired({name: build(sentis.File, file)}, actions)
