"""A safetensors model for the fuzzer: a drawn header, with offsets that agree with it."""

from __future__ import annotations

from tensorio.adapter.format import Example, build
from tensorio.formats.safetensors import write
from tensorio.formats.safetensors.read import BITS
from tensorio.schemas import fields, safetensors
from tensorio.tensor import Tensor


def example(draw: fields.Draw) -> Example:
    entry_suffix = draw.variant("entry", [".safetensors"] * 4 + [".safetensors.index.json"])
    rules = {
        "header.*.dtype": lambda _: draw.variant("dtype", list(safetensors.DTYPES), safetensors.DTYPES.__getitem__),
        "header.*.shape": lambda _: list(draw.shape(least=int(draw.integer(0, 7) < 7))),
        "data": b"",
    }
    drawn = draw.value(safetensors.File, rules)
    header = drawn["header"].value
    entries, metadata = safetensors.entries_of(header), header.get(safetensors.METADATA)
    arrays = {}
    for name, entry in entries.items():
        shape = (*entry["shape"], 4) if BITS[entry["dtype"]] < 8 else entry["shape"]  # which fills whole bytes
        arrays[name] = draw.array(safetensors.DTYPES[entry["dtype"]], shape)
    tensors = [Tensor.of(*item) for item in arrays.items()]
    if entry_suffix != ".safetensors":
        groups = [write.in_reference_order(group) for group in write.cut(tensors, draw.integer(1, 64))]
        files = write.sharded("model.safetensors.index.json", groups, {}, metadata, entries)
        tensors = [tensor for group in groups for tensor in group]
    else:
        file = {**drawn, **write.laid_out(tensors, metadata, entries)}
        file["header"] = safetensors.HeaderText.spelled(draw, file["header"])
        files = {"model.safetensors": build(safetensors.File, file)}
    return Example({name: bytes(data) for name, data in files.items()}, {t.name: arrays[t.name] for t in tensors})
