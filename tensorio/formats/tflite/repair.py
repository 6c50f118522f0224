"""Repairing a TensorFlow Lite model."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tensorio.adapter.format import Repaired
from tensorio.formats.tflite import scales, write
from tensorio.formats.tflite.draft import Draft
from tensorio.formats.tflite.read import TFLite
from tensorio.schemas import fields, flatbuffers
from tensorio.tensor import Tensor


def repaired(name: str, parsed: TFLite) -> Repaired:
    actions: list[str] = []
    entry = write.assembled(name, parsed, partial(_repaired_part, parsed, actions))
    return Repaired({name: entry, **{file: parsed.reader.source.read(file) for file in parsed.files[1:]}}, actions)


def _repaired_part(parsed: TFLite, actions: list[str], draft: Draft) -> fields.Payload:
    part = draft.part
    with part.reading():
        tensors = [tensor for tensor in parsed.tensors if tensor.site.part is part]
        actions += _bias_axes(draft, tensors)
        if any("aligned" in str(flaw) for flaw in flatbuffers.Survey(part.root).flaws):
            actions.append("laid the model out afresh, with every number aligned")
            return draft.afresh()
        return draft.patched()


def _bias_axes(draft: Draft, tensors: list[Tensor]) -> Iterator[str]:
    """A vector has only one axis that its scales can run along."""
    for tensor in tensors:
        table = draft.table(tensor.site)["quantization"]
        is_misplaced = table is not None and len(tensor.shape) == 1 and table["quantized_dimension"]
        if is_misplaced and scales.scale_counts(table)[0] in (1, *tensor.shape):
            yield f"moved the scales of {tensor.name!r} from axis {table['quantized_dimension']} to its only one"
            table["quantized_dimension"] = 0
