"""A model's tensors as `load` and `convert` are asked for them: dequantized, in a layout, one branch, adjusted."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorio.adapter import roles
from tensorio.adapter.format import Format, Scaled, codes_and_scales
from tensorio.adapter.names import branch, selected
from tensorio.adapter.options import Patterns
from tensorio.errors import Error
from tensorio.model import Model, counted, reread
from tensorio.ops import lora
from tensorio.ops.renaming import Rules, new_names, renamed
from tensorio.tensor import Tensor

_RECORD = "tensorio.layout"
"""The key of the metadata that says in which layout a file was written."""


class Adjustments(NamedTuple):
    """What `load`, `convert`, `diff` and `update` do to a checkpoint first."""

    rename: Rules | None = None
    lora: lora.Adapters | None = None
    lora_scale: float | Sequence[float] | None = None

    @property
    def are_asked(self) -> bool:
        return bool(self.rename) or self.lora is not None


UNADJUSTED = Adjustments()


def arranged(
    model: Model,
    layout: str | None,
    select: str | None,
    dequantize: bool,
    include: Patterns = (),
    exclude: Patterns = (),
    adjustments: Adjustments = UNADJUSTED,
) -> list[Tensor]:
    """Values are moved, decoded and merged when they are used. `include` and `exclude` see the new names."""
    scaled = quantized_in(model) if dequantize else {}
    tensors = _dequantized(model, layout, scaled) if scaled else _in_layout(model, layout)
    tensors = adjusted(branch(tensors, select), model, adjustments, dequantize)
    tensors, scaled = selected(tensors, include, exclude), as_named(scaled, select, adjustments.rename)
    if refused := [tensor.name for tensor in tensors if tensor.name in scaled and scaled[tensor.name].refusal]:
        first, *rest = refused
        others = f". Nor can {counted(len(rest), 'other tensor')}, such as {rest[0]!r}" if rest else ""
        raise Error(f"tensor {first!r} cannot be dequantized: {scaled[first].refusal}{others}")
    return tensors


def adjusted(
    tensors: list[Tensor],
    model: Model | None,
    adjustments: Adjustments,
    dequantize: bool = False,
    every_rule: bool = True,
) -> list[Tensor]:
    """Tensors, of `model` unless they are plain arrays, renamed and merged."""
    if adjustments.are_asked and model is not None and not model.binding.parsed.weights_only:
        raise Error(
            f"`rename=` and `lora=` are for models that hold only weights, and this {model.format} model has a graph. "
            "Convert it to .safetensors first, or write a checkpoint into it with `tensorio.update`"
        )
    names = new_names((tensor.name for tensor in tensors), adjustments.rename, every_rule)
    adapters = lora.adapters_of(adjustments.lora, adjustments.lora_scale)
    if not adapters:
        return renamed(tensors, names)
    if model is not None and not dequantize and (quantized := quantized_in(model)):
        raise lora.needs_floats(next(iter(quantized)))
    try:
        return renamed(lora.merged(tensors, adapters, dequantize), names)
    except lora.NoPlaceError:
        if not names:
            raise
    return lora.merged(renamed(tensors, names), adapters, dequantize)  # the adapter goes by the new names


def as_named(scaled: dict[str, Scaled], select: str | None, rules: Rules | None) -> dict[str, Scaled]:
    """The quantized tensors of the branch `select`, and their parameters, by their names there after renaming."""
    prefix = "" if select is None else select.removesuffix(".") + "."
    names = new_names((name.removeprefix(prefix) for name in codes_and_scales(scaled)), rules, every_rule=False)

    def called(name: str) -> str:
        name = name.removeprefix(prefix)
        return names.get(name, name)

    return {
        called(name): item._replace(parameters=list(map(called, item.parameters)))
        for name, item in scaled.items()
        if name.startswith(prefix)
    }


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
        tensors = _in_layout(floats, layout)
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
    if not found or not model.is_edited:
        return found
    return dict(binding.format.scales(reread(binding, model.render()).binding.parsed))


def recorded_layout(model: Model) -> str | None:
    """The layout that `layout_record` wrote into a model, if any."""
    return "torch" if _metadata(model).get(_RECORD) == "torch" else None


def comes_from_torch(model: Model) -> bool:
    """Whether the tensors are as PyTorch's modules held them. A module may hold a matrix either way round."""
    return model.binding.format.layout == "torch" or _metadata(model).get("format") == "pt"


def _metadata(model: Model) -> dict[str, Any]:
    return model.metadata if model.binding.parsed.weights_only and model.binding.format.metadata_editable else {}


def layout_record(format: Format[Any], layout: str | None, from_torch: bool = False) -> dict[str, str]:
    """The metadata that tells later readers the layout of a new file. transformers refuses one without `format`."""
    if layout is None:
        return {"format": "pt"} if from_torch and format.name == "safetensors" else {}
    if format.layout or not format.metadata_editable:
        return {}
    return {"format": "pt", _RECORD: layout}


def _in_layout(model: Model, layout: str | None) -> list[Tensor]:
    roles.require_known(layout)
    if not layout:
        return list(model.current().values())
    return [roles.transformed(tensor, roles.transform(tensor, layout)) for tensor in model.tensors.values()]


def unarranged(model: Model, names: Iterable[str] | None = None) -> list[str]:
    """Those of `names`, by default of all tensors, that a layout leaves as stored because their role is unknown."""
    if model.binding.format.layout == "torch":
        return []
    tensors = model.tensors
    return [name for name in (tensors if names is None else names) if roles.transform(tensors[name], "torch") is None]
