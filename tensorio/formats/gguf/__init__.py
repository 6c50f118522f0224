"""GGUF: one file, or the parts of a split model."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorio import codecs
from tensorio.adapter.format import Example, Files, Format, Repaired
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.errors import Finding
from tensorio.formats import SUFFIXES
from tensorio.formats.gguf import metadata, options, precision, read
from tensorio.formats.gguf.read import Gguf
from tensorio.model import Model
from tensorio.schemas import fields, gguf
from tensorio.tensor import as_array


class GgufModel(Model):
    """`metadata` has the keys of the file, or of a split model's first part."""

    def __setitem__(self, name: str, values: Any) -> None:
        # numpy promotes freely, as in `model[name] + np.zeros(3)`, and llama.cpp crashes on an unexpected type.
        old = self.current().get(name)
        if old is not None and precision.is_for_llama_cpp(self.container["contents"]["entries"]):
            values = codecs.cast(as_array(name, values), old.dtype, name)
        super().__setitem__(name, values)


@register
class GgufFormat(Format[Gguf]):
    name = "gguf"
    schema = gguf.File
    suffixes = SUFFIXES[name]
    signature = b"GGUF"
    ReadOptions = options.ReadOptions
    WriteOptions = options.WriteOptions
    weights_only = True
    metadata_editable = True
    model = GgufModel

    def read(self, reader: Reader, options: options.ReadOptions) -> Gguf:
        return read.read(reader, options)

    def describe(self, parsed: Gguf) -> dict[str, Any]:
        return metadata.values_of(parsed.entries, parsed.orders.plain)

    def exported_shapes(self, parsed: Gguf) -> Mapping[str, tuple[int, ...]]:
        return read.comfy_shapes(parsed)

    def verify(self, parsed: Gguf) -> Iterator[Finding]:
        from tensorio.formats.gguf import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Gguf) -> Repaired:
        from tensorio.formats.gguf import repair

        return repair.repaired(name, parsed)

    def castable(self, parsed: Gguf, dtype: str) -> Collection[str]:
        plan = precision.planned(parsed.tensors, parsed.entries, options.WriteOptions(dtype))
        return {name for name, planned in zip(parsed.named, plan, strict=True) if planned == dtype}

    def write(self, name: str, changes: Changes, base: Gguf | None, options: options.WriteOptions) -> Files:
        from tensorio.formats.gguf import write

        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.gguf import example

        return example.example(draw)
