"""Netpbm: a file of one or more images."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorio.adapter.format import Example, Files, Format
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.errors import Finding
from tensorio.formats import SUFFIXES
from tensorio.formats.netpbm import options, read
from tensorio.schemas import fields, netpbm


@register
class NetpbmFormat(Format[Parsed]):
    """The tensor is `image`, or `image.0`, `image.1` and so on. `metadata["images"]` has what each header says."""

    name = "netpbm"
    schema = netpbm.File
    suffixes = SUFFIXES[name]
    signature = netpbm.MAGIC + rb"[\s#]"
    WriteOptions = options.WriteOptions
    weights_only = True

    def read(self, reader: Reader, options: object) -> Parsed:
        return read.read(reader)

    def describe(self, parsed: Parsed) -> dict[str, Any]:
        return {"images": [read.facts_of(image) for image in parsed.container["images"]]}

    def verify(self, parsed: Parsed) -> Iterator[Finding]:
        from tensorio.formats.netpbm import rules

        return rules.findings(parsed)

    def write(self, name: str, changes: Changes, base: Parsed | None, options: options.WriteOptions) -> Files:
        from tensorio.formats.netpbm import write

        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.netpbm import example

        return example.example(draw)
