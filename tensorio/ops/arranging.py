"""A model's tensors as `load` and `convert` are asked for them: dequantized, in a layout, one branch."""

from __future__ import annotations

import copy

from tensorio.adapter import roles
from tensorio.adapter.binding import reread
from tensorio.adapter.format import Scaled
from tensorio.adapter.names import branch, selected
from tensorio.adapter.options import Patterns
from tensorio.errors import Error
from tensorio.model import Model, counted
from tensorio.tensor import Tensor


def arranged(
    model: Model,
    layout: str | None,
    select: str | None,
    dequantize: bool,
    include: Patterns = (),
    exclude: Patterns = (),
) -> list[Tensor]:
    """Values are moved and decoded when they are used."""
    scaled = quantized_in(model) if dequantize else {}
    tensors = _dequantized(model, layout, scaled) if scaled else roles.arranged(model, layout)
    tensors = selected(branch(tensors, select), include, exclude)
    names = (stored_name(tensor, select) for tensor in tensors)
    if refused := [name for name in names if name in scaled and scaled[name].refusal]:
        first, *rest = refused
        others = f". Nor can {counted(len(rest), 'other tensor')}, such as {rest[0]!r}" if rest else ""
        raise Error(f"tensor {first!r} cannot be dequantized: {scaled[first].refusal}{others}")
    return tensors


def stored_name(tensor: Tensor, select: str | None) -> str:
    """The name that a tensor of the branch `select` has in its model."""
    return tensor.name if select is None else f"{select.removesuffix('.')}.{tensor.name}"


def _dequantized(model: Model, layout: str | None, scaled: dict[str, Scaled]) -> list[Tensor]:
    scaled = {name: item for name, item in scaled.items() if not item.refusal}
    with copy.copy(model) as floats:
        for name, old in list((floats.tensors if layout else floats.current()).items()):
            if name in scaled:
                new = scaled[name].values.renamed(name)
                new.role = old.role
                floats.put(new)
        tensors = roles.arranged(floats, layout)
    if not model.binding.parsed.weights_only:  # a graph names the scales too
        return tensors
    parameters = {name for item in scaled.values() for name in item.parameters}
    return [
        t.renamed(scaled[t.name].values.name) if t.name in scaled else t for t in tensors if t.name not in parameters
    ]


def scales_of(model: Model) -> dict[str, Scaled]:
    """What the model's quantized tensors stand for, as far as that can be known."""
    return {name: item for name, item in quantized_in(model).items() if not item.refusal}


def quantized_in(model: Model) -> dict[str, Scaled]:
    """The model's quantized tensors, its edits included."""
    binding = model.binding
    found = dict(binding.format.scales(binding.parsed))
    if not found or model.unedited_rows():
        return found
    return dict(binding.format.scales(reread(binding, model.render()).binding.parsed))
