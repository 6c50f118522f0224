"""What the reference reader makes of a file that parses, and mending what it refuses."""

from __future__ import annotations

from collections.abc import Iterator

from tensorio.adapter.format import Repaired
from tensorio.adapter.parsed import Changes
from tensorio.errors import Finding
from tensorio.formats import hub_index
from tensorio.formats.safetensors import write
from tensorio.formats.safetensors.options import WriteOptions
from tensorio.formats.safetensors.read import Safetensors


def findings(parsed: Safetensors) -> Iterator[Finding]:
    if parsed.index:
        yield from hub_index.notes(parsed.reader.source, parsed.index)


def repaired(name: str, parsed: Safetensors) -> Repaired:
    return Repaired(write.write(name, Changes(parsed.tensors, base=parsed), parsed, WriteOptions()), [])
