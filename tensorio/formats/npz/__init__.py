"""NumPy's .npz: a ZIP archive of .npy files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tensorio.adapter.format import Example, Files, Format, Inner, Repaired
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.errors import Finding
from tensorio.formats import SUFFIXES
from tensorio.formats.npz import options, read
from tensorio.formats.npz.read import Npz
from tensorio.schemas import fields, npz


@register
class NpzFormat(Format[Npz]):
    """Tensors are the members' names less `.npy`. `metadata` has the `comment` and the `other_members`, if any."""

    name = "npz"
    schema = npz.File
    suffixes = SUFFIXES[name]
    signature = rb"PK\x03\x04|PK\x05\x06"
    WriteOptions = options.WriteOptions
    weights_only = True

    def read(self, reader: Reader, options: object) -> Npz:
        return read.read(reader)

    def describe(self, parsed: Npz) -> dict[str, Any]:
        comment = b"" if parsed.archive.is_cut else parsed.container["end"]["comment"]
        facts = {"comment": comment.decode("utf-8", "replace"), "other_members": [m.name for m in parsed.others()]}
        return {key: value for key, value in facts.items() if value}

    def verify(self, parsed: Npz) -> Iterator[Finding]:
        from tensorio.formats.npz import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Npz) -> Repaired:
        from tensorio.formats.npz import repair

        return repair.repaired(name, parsed)

    def write(self, name: str, changes: Changes, base: Npz | None, options: options.WriteOptions) -> Files:
        from tensorio.formats.npz import write

        return {name: write.write(changes, base, options)}

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.npz import example

        return example.example(draw)

    def inner_files(self, parsed: Npz) -> Iterator[Inner]:
        from tensorio.formats.npz import example

        return example.inner_files(parsed)
