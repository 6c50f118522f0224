"""GGUF: one file, or the parts of a split model."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from tensorio import codecs
from tensorio.adapter.format import Format
from tensorio.adapter.registry import register
from tensorio.formats import SUFFIXES
from tensorio.formats.gguf import example, metadata, options, precision, read, repair, rules, write
from tensorio.formats.gguf.read import Gguf
from tensorio.model import Model
from tensorio.schemas import gguf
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

    exported_shapes = staticmethod(read.comfy_shapes)
    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def describe(self, parsed: Gguf) -> dict[str, Any]:
        return metadata.values_of(parsed.entries, parsed.orders.plain)

    def castable(self, parsed: Gguf, dtype: str) -> Collection[str]:
        plan = precision.planned(parsed.tensors, parsed.entries, options.WriteOptions(dtype))
        return {name for name, planned in zip(parsed.named, plan, strict=True) if planned == dtype}
