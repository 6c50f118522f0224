"""safetensors: one file, or an index and its shards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from tensorio.adapter.format import Example, Files, Format, Repaired, Scaled
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.errors import Finding
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES, hub_index
from tensorio.formats.safetensors import options, read
from tensorio.formats.safetensors.read import Safetensors
from tensorio.schemas import fields, safetensors


@register
class SafetensorsFormat(Format[Safetensors]):
    """`metadata` is the header's `__metadata__`, or the index's `metadata`."""

    name = "safetensors"
    schema = safetensors.File
    suffixes = SUFFIXES[name]
    signature = read.SIGNATURE
    WriteOptions = options.WriteOptions
    weights_only = True
    metadata_editable = True

    def recognises(self, head: bytes, names: Source) -> bool:
        if super().recognises(head, names):
            return True
        shard = hub_index.first_shard(head, names)
        return shard is not None and not shard.lower().endswith((b".bin", b".pt", b".pth"))

    def read(self, reader: Reader, options: object) -> Safetensors:
        return read.read(reader)

    def describe(self, parsed: Safetensors) -> dict[str, Any]:
        if parsed.index:
            return dict(parsed.container["index"].value.get("metadata", {}))
        return dict(read.metadata_of(parsed.container))

    def scales(self, parsed: Safetensors) -> Mapping[str, Scaled]:
        from tensorio.formats import hub_quantization

        return hub_quantization.scales(parsed.named, parsed.reader.source)

    def verify(self, parsed: Safetensors) -> Iterator[Finding]:
        from tensorio.formats.safetensors import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Safetensors) -> Repaired:
        from tensorio.formats.safetensors import repair

        return repair.repaired(name, parsed)

    def write(self, name: str, changes: Changes, base: Safetensors | None, options: options.WriteOptions) -> Files:
        from tensorio.formats.safetensors import write

        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.safetensors import example

        return example.example(draw)
