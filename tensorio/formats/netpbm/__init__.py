"""Netpbm: a file of one or more images."""

from __future__ import annotations

from typing import Any

from tensorio.adapter.format import Format
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.registry import register
from tensorio.formats import SUFFIXES
from tensorio.formats.netpbm import example, options, read, rules, write
from tensorio.schemas import netpbm


@register
class NetpbmFormat(Format[Parsed]):
    """The tensor is `image`, or `image.0`, `image.1` and so on. `metadata["images"]` has what each header says."""

    name = "netpbm"
    schema = netpbm.File
    suffixes = SUFFIXES[name]
    signature = netpbm.MAGIC + rb"[\s#]"
    WriteOptions = options.WriteOptions
    weights_only = True

    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def describe(self, parsed: Parsed) -> dict[str, Any]:
        return {"images": [read.facts_of(image) for image in parsed.container["images"]]}
