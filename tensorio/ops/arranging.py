"""A model's tensors as `load` and `convert` are asked for them: dequantized, in a layout, one branch."""

from __future__ import annotations

import copy

from tensorio.adapter import roles
from tensorio.adapter.binding import reread
from tensorio.adapter.format import Scaled
from tensorio.adapter.names import branch
from tensorio.model import Model
from tensorio.tensor import Tensor


def arranged(model: Model, layout: str | None, select: str | None, dequantize: bool) -> list[Tensor]:
    """Values are moved and decoded when they are used."""
    if not dequantize or not (scaled := scales_of(model)):
        return branch(roles.arranged(model, layout), select)
    with copy.copy(model) as floats:
        for name, old in list((floats.tensors if layout else floats.current()).items()):
            if name in scaled:
                new = scaled[name].values.renamed(name)
                new.role = old.role
                floats.put(new)
        return branch(roles.arranged(floats, layout), select)


def scales_of(model: Model) -> dict[str, Scaled]:
    """What the model's quantized tensors stand for, its edits included."""
    binding = model.binding
    found = dict(binding.format.scales(binding.parsed))
    if not found or model.unedited_rows():
        return found
    return dict(binding.format.scales(reread(binding, model.render()).binding.parsed))
