"""NumPy's .npz: a ZIP archive of .npy files."""

from __future__ import annotations

from typing import Any

from tensorio.adapter.format import Files, Format, Scaled
from tensorio.adapter.parsed import Changes
from tensorio.adapter.registry import register
from tensorio.formats import SUFFIXES, hub_quantization
from tensorio.formats.npz import example, options, read, repair, rules, write
from tensorio.formats.npz.read import Npz
from tensorio.schemas import npz


@register
class NpzFormat(Format[Npz]):
    """Tensors are the members' names less `.npy`. `metadata` has the `comment` and the `other_members`, if any."""

    name = "npz"
    schema = npz.File
    suffixes = SUFFIXES[name]
    signature = rb"PK\x03\x04|PK\x05\x06"
    WriteOptions = options.WriteOptions
    weights_only = True

    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    inner_files = staticmethod(example.inner_files)
    example = staticmethod(example.example)

    def describe(self, parsed: Npz) -> dict[str, Any]:
        comment = b"" if parsed.archive.is_cut else parsed.container["end"]["comment"]
        facts = {"comment": comment.decode("utf-8", "replace"), "other_members": [m.name for m in parsed.others()]}
        return {key: value for key, value in facts.items() if value}

    def scales(self, parsed: Npz) -> dict[str, Scaled]:
        """Early MLX models are archives. Most others hold data, whose integers are no codes."""
        found = hub_quantization.scales(parsed.named, parsed.reader.source)
        return {name: item for name, item in found.items() if item.scheme or name.endswith("weight")}

    def write(self, name: str, changes: Changes, base: Npz | None, options: options.WriteOptions) -> Files:
        return {name: write.write(changes, base, options)}
