"""PyTorch checkpoints, read without torch and without running them.

`layouts` finds the pickles and the storages in a file, and `pickles` makes inert objects of a pickle. `tree` finds the
tensors among those, `calls` says what each is, and `read` where its bytes are.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from tensorio.adapter.casting import cast_plan
from tensorio.adapter.format import Files, Format, Scaled
from tensorio.adapter.options import CastOptions, ShardOptions
from tensorio.adapter.registry import register
from tensorio.files.source import Source
from tensorio.formats import SUFFIXES, hub_quantization
from tensorio.formats.torch import copying, describe, example, read, repair, rules, write
from tensorio.formats.torch.read import Checkpoint
from tensorio.schemas import torch


@register
class TorchFormat(Format[Checkpoint]):
    """A tensor's name is the way to it, joined by dots. `metadata` has the plain values, and the `pickle_imports`."""

    name = "torch"
    schema = torch.File
    suffixes = SUFFIXES[name]
    WriteOptions = ShardOptions
    weights_only = True
    layout = "torch"

    kind = staticmethod(describe.kind)
    describe = staticmethod(describe.metadata)
    read = staticmethod(read.read)
    verify = staticmethod(rules.findings)
    repair = staticmethod(repair.repaired)
    store = staticmethod(write.stored)
    write = staticmethod(write.write)
    example = staticmethod(example.example)

    def recognises(self, head: bytes, names: Source) -> bool:
        return read.recognises(head, names)

    def scales(self, parsed: Checkpoint) -> Mapping[str, Scaled]:
        own = read.scales(parsed)
        others = {name: tensor for name, tensor in parsed.named.items() if name not in own}
        return own | hub_quantization.scales(others | describe.weight_formats(parsed), parsed.reader.source)

    def castable(self, parsed: Checkpoint, dtype: str) -> Collection[str]:
        plan = zip(parsed.tensors, cast_plan(parsed.tensors, CastOptions(dtype)), strict=True)
        return {tensor.name for tensor, planned in plan if planned == dtype and write.is_castable(tensor)}

    def extract(self, parsed: Checkpoint, prefix: str, left_out: Collection[str]) -> Files | None:
        layout = parsed.layouts.get(parsed.files[0])
        if parsed.index and prefix:
            parsed.require_flat_shards(prefix)
        if layout is None or layout.is_script or not (prefix or layout.is_cut):
            return None
        wanted = (t.payload for t in parsed.tensors if t.name.startswith(prefix) and t.name not in left_out)
        with parsed.reader.source.scheduled(wanted):
            return {layout.file: copying.extracted(layout, prefix, left_out)}
