"""Unity Barracuda: `.nn` and `.bc`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from tensorio.adapter.format import Example, Files, Format, Operator, Repaired
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.errors import Finding
from tensorio.formats import SUFFIXES
from tensorio.formats.barracuda import read, roles, write
from tensorio.formats.barracuda.graph import Layer
from tensorio.formats.barracuda.model import BarracudaModel, build
from tensorio.formats.barracuda.read import Barracuda
from tensorio.schemas import barracuda, fields
from tensorio.tensor import Role, Tensor

__all__ = ["BarracudaModel", "Layer", "build"]


@register
class BarracudaFormat(Format[Barracuda]):
    """Each dataset is a tensor, with its stored shape."""

    name = "barracuda"
    schema = barracuda.File
    suffixes = SUFFIXES[name]
    signature = rb"[\x10-\x14]\0{7}"
    WriteOptions = CastOptions
    model = BarracudaModel

    def read(self, reader: Reader, options: object) -> Barracuda:
        return read.read(reader)

    def describe(self, parsed: Barracuda) -> dict[str, Any]:
        return read.described(parsed.container)

    def roles(self, parsed: Barracuda) -> Mapping[str, Role]:
        return dict(pair for layer, tensors in parsed.by_layer() for pair in roles.of_layer(layer["type"], tensors))

    def operators(self, parsed: Barracuda) -> Iterable[Operator]:
        return roles.operators(parsed)

    def constants(self, parsed: Barracuda) -> Collection[str]:
        return roles.integers(parsed)

    def verify(self, parsed: Barracuda) -> Iterator[Finding]:
        from tensorio.formats.barracuda import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Barracuda) -> Repaired:
        from tensorio.formats.barracuda import repair

        return repair.repaired(name, parsed)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        if old is not None and old.codec is read.HALF:
            write.require_exact_integers([tensor])
        return super().store(tensor, old, dtype)

    def write(self, name: str, changes: Changes, base: Barracuda | None, options: CastOptions) -> Files:
        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.barracuda import example

        return example.example(draw)
