"""A model's tensors as `load` and `convert` are asked for them: dequantized, in a layout, one branch, adjusted."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorio import codecs
from tensorio.adapter import hub_config, roles
from tensorio.adapter.format import Format, Scaled, codes_and_scales
from tensorio.adapter.names import branch, prefix_of, selected
from tensorio.adapter.options import Patterns
from tensorio.adapter.refusals import patterns_for
from tensorio.errors import Error
from tensorio.model import Model, counted, reread
from tensorio.ops import lora
from tensorio.ops.renaming import Rules, new_names, renamed
from tensorio.tensor import Storage, Tensor

_NO_VALUES = Storage(b"")
_RECORD = "tensorio.layout"
"""The key of the metadata that says in which layout a file was written."""


class Adjustments(NamedTuple):
    """What `load`, `convert`, `diff` and `update` do to a checkpoint first."""

    rename: Rules | None = None
    lora: lora.Adapters | None = None
    lora_scale: float | Sequence[float] | None = None
    widens: bool = False
    """Whether merged weights stay in float32, and are not rounded to the base's dtype."""

    @property
    def are_asked(self) -> bool:
        return bool(self.rename) or self.lora is not None


UNADJUSTED = Adjustments()


def placeholders(valueless: Sequence[str]) -> list[Tensor]:
    """Stand-ins for tensors that were saved without values, so that they can be renamed and excluded like others."""
    return [Tensor(name, (0,), codecs.plain("float32"), _NO_VALUES) for name in valueless]


def require_values(tensors: Sequence[Tensor]) -> None:
    if lost := [tensor.name for tensor in tensors if tensor.storage is _NO_VALUES]:
        raise Error(
            f"tensor {lost[0]!r} is on the meta device, so it has no values. "
            f"To go on without it, pass `exclude={patterns_for(lost)!r}`"
        )


def arranged(
    model: Model,
    layout: str | None,
    select: str | None,
    dequantize: bool,
    include: Patterns = (),
    exclude: Patterns = (),
    adjustments: Adjustments = UNADJUSTED,
    valueless: Sequence[str] = (),
) -> list[Tensor]:
    """Values are moved, decoded and merged when they are used. `include` and `exclude` see the new names.

    `valueless` are the names of tensors that were saved without values, and must not be among those chosen.
    """
    scaled = quantized_in(model) if dequantize else {}
    tensors = _dequantized(model, layout, scaled) if scaled else _in_layout(model, layout)
    tensors += placeholders(valueless)
    tensors = adjusted(branch(tensors, select), model, adjustments, dequantize)
    tensors, scaled = selected(tensors, include, exclude), as_named(scaled, select, adjustments.rename)
    require_values(tensors)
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
    merged = partial(lora.merged, adapters=adapters, dequantize=dequantize, widens=adjustments.widens)
    try:
        return renamed(merged(tensors), names)
    except lora.NoPlaceError:
        if not names:
            raise
    return merged(renamed(tensors, names))  # the adapter goes by the new names


def _names_in_branch(names: Iterable[str], select: str | None, rules: Rules | None) -> dict[str, str]:
    """What those of a model's names that lie in the branch `select` are called there, after renaming."""
    prefix = prefix_of(select)
    inside = {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    new = new_names(inside.values(), rules, every_rule=False)
    return {name: new.get(short, short) for name, short in inside.items()}


def as_named(scaled: dict[str, Scaled], select: str | None, rules: Rules | None) -> dict[str, Scaled]:
    """The quantized tensors of the branch `select`, and their parameters, by their names there after renaming."""
    names = _names_in_branch(codes_and_scales(scaled), select, rules)
    return {
        names[name]: item._replace(parameters=[names.get(other, other) for other in item.parameters])
        for name, item in scaled.items()
        if name in names
    }


def require_scales_along(
    model: Model, written: Iterable[Tensor], is_new: bool, select: str | None = None, rules: Rules | None = None
) -> None:
    """Refuse to write codes without what decodes them. `is_new`: the new file gets nothing but these tensors."""
    scaled = quantized_in(model) if model.binding.parsed.weights_only else {}
    present, unrenamed = {tensor.name for tensor in written}, _names_in_branch(scaled, select, None)
    names = _names_in_branch(codes_and_scales(scaled), select, rules)
    for codes, item in scaled.items():
        if names.get(codes) not in present:
            continue
        own = [name for name in item.parameters if not hub_config.ACTIVATION_SCALE.fullmatch(name)]
        listed = [name for name in own if name in model]
        lost = [repr(name) for name in listed if names.get(name) not in present]
        # What decodes a tensor may lie in a pickle or in metadata, which no other name or file takes along.
        if is_new or names[codes] != unrenamed[codes]:
            lost += [repr(name) for name in own if name not in model] if own or item.refusal else ["its scale"]
        if lost:
            way = "" if item.refusal else "; `dequantize=True` makes floats of it"
            raise Error(f"the quantized tensor {codes!r} would lose {lost[0]}, and be decoded wrongly{way}")
        if rules and len(layer := [codes, *listed]) > 1 and _endings(layer) != _endings([names[it] for it in layer]):
            raise Error(
                f"renaming would part the quantized tensor {codes!r} from {listed[0]!r}, which is found by its name. "
                "Rename the whole layer, or pass `dequantize=True`"
            )


def _endings(names: list[str]) -> list[str]:
    start = len(os.path.commonprefix(names))  # noqa: RUF071 - these are no paths
    return [name[start:] for name in names]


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
