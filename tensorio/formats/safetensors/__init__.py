"""safetensors: one file, or an index and its shards."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorio.adapter.format import Format, Scaled
from tensorio.adapter.options import ShardOptions
from tensorio.adapter.registry import register
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES, hub_index, hub_quantization
from tensorio.formats.safetensors import example, read, repair, rules, write
from tensorio.formats.safetensors.read import Safetensors
from tensorio.schemas import safetensors


@register
class SafetensorsFormat(Format[Safetensors]):
    """`metadata` is the header's `__metadata__`, or the index's `metadata`."""

    name = "safetensors"
    schema = safetensors.File
    suffixes = SUFFIXES[name]
    signature = read.SIGNATURE
    WriteOptions = ShardOptions
    weights_only = True
    metadata_editable = True

    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def recognises(self, head: bytes, names: Source) -> bool:
        if super().recognises(head, names):
            return True
        shard = hub_index.first_shard(head, names)
        return shard is not None and not shard.lower().endswith((b".bin", b".pt", b".pth"))

    def describe(self, parsed: Safetensors) -> dict[str, Any]:
        if parsed.index:
            return dict(parsed.container["index"].value.get("metadata", {}))
        return dict(read.metadata_of(parsed.container))

    def scales(self, parsed: Safetensors) -> Mapping[str, Scaled]:
        notes = hub_quantization.comfy_notes(self.describe(parsed))
        return hub_quantization.scales(notes | parsed.named, parsed.reader.source)
