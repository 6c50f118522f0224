"""PyTorch checkpoints, read without torch and without running them.

`layouts` finds the pickles and the storages in a file, and `pickles` makes inert objects of a pickle. `tree` finds the
tensors among those, `calls` says what each is, and `read` where its bytes are.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorio.adapter.casting import cast_plan
from tensorio.adapter.format import Example, Files, Format, Repaired, Scaled
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Changes
from tensorio.adapter.reader import Reader
from tensorio.adapter.registry import register
from tensorio.codecs import DType
from tensorio.errors import Finding
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES
from tensorio.formats.torch import options, read
from tensorio.formats.torch.read import Checkpoint
from tensorio.schemas import fields, torch
from tensorio.tensor import Tensor


@register
class TorchFormat(Format[Checkpoint]):
    """A tensor's name is the way to it, joined by dots. `metadata` has the plain values, and the `pickle_imports`."""

    name = "torch"
    schema = torch.File
    suffixes = SUFFIXES[name]
    WriteOptions = options.WriteOptions
    weights_only = True
    layout = "torch"

    def recognises(self, head: bytes, names: Source) -> bool:
        return read.recognises(head, names)

    def read(self, reader: Reader, options: object) -> Checkpoint:
        return read.read(reader)

    def describe(self, parsed: Checkpoint) -> dict[str, Any]:
        from tensorio.formats.torch import describe

        return describe.metadata(parsed)

    def kind(self, parsed: Checkpoint) -> str:
        from tensorio.formats.torch import describe

        return describe.kind(parsed)

    def scales(self, parsed: Checkpoint) -> Mapping[str, Scaled]:
        from tensorio.formats import hub_quantization

        own = read.scales(parsed)
        others = {name: tensor for name, tensor in parsed.named.items() if name not in own}
        return own | hub_quantization.scales(others, parsed.reader.source)

    def verify(self, parsed: Checkpoint) -> Iterator[Finding]:
        from tensorio.formats.torch import rules

        return rules.findings(parsed)

    def repair(self, name: str, parsed: Checkpoint) -> Repaired:
        from tensorio.formats.torch import repair

        return repair.repaired(name, parsed)

    def store(self, tensor: Tensor, old: Tensor | None, dtype: DType | None) -> Tensor:
        from tensorio.formats.torch import write

        return write.stored(tensor, old, dtype)

    def castable(self, parsed: Checkpoint, dtype: str) -> Collection[str]:
        from tensorio.formats.torch import write

        plan = zip(parsed.tensors, cast_plan(parsed.tensors, CastOptions(dtype)), strict=True)
        return {tensor.name for tensor, planned in plan if planned == dtype and write.is_castable(tensor)}

    def extract(self, parsed: Checkpoint, prefix: str, left_out: Collection[str]) -> Files | None:
        from tensorio.formats.torch import copying

        layout = parsed.layouts.get(parsed.files[0])
        if layout is None or layout.is_script or not (prefix or layout.is_cut):
            return None
        wanted = (t.payload for t in parsed.tensors if t.name.startswith(prefix) and t.name not in left_out)
        with parsed.reader.source.scheduled(wanted):
            return {layout.file: copying.extracted(layout, prefix, left_out)}

    def write(self, name: str, changes: Changes, base: Checkpoint | None, options: options.WriteOptions) -> Files:
        from tensorio.formats.torch import write

        return write.write(name, changes, base, options)

    def example(self, draw: fields.Draw) -> Example:
        from tensorio.formats.torch import example

        return example.example(draw)
