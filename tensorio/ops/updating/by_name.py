"""Plain `update`: each tensor replaces the one of its name."""

from __future__ import annotations

from collections.abc import Set
from functools import partial

import numpy as np

from tensorio.adapter import roles
from tensorio.adapter.format import Scaled
from tensorio.adapter.names import chosen_and_excluded
from tensorio.adapter.options import Patterns
from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.ops.arranging import scales_of
from tensorio.ops.diffing.proof import is_rounding_of
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.updating import folded, shared
from tensorio.ops.updating.refusals import UnknownTensorsError, codes_for_values, listed, refuse
from tensorio.ops.updating.storing import Store
from tensorio.tensor import PART


def by_name(store: Store, new: Side, layout: str | None, include: Patterns | None, exclude: Patterns | None) -> None:
    roles.require_known(layout)
    targets = store.side.weights
    # `exclude` may also name tensors of the model that are to stay.
    chosen, excluded = chosen_and_excluded(new.weights, targets, include, exclude)
    sources = [source for source in new.weights.values() if source.name in chosen]
    refuse(codes_for_values(new, store.side, (source.name for source in sources)))
    layout = layout or _stated_layout(store, new, [source for source in sources if source.name in targets])
    unknown = [source.name for source in sources if source.name not in targets and not source.is_counter]
    given = {source.name for source in sources}
    pairs = [_pair(source, targets[source.name], new, given) for source in sources if source.name in targets]
    pairs += [_pair(source, targets[name], new, given) for name, source in _tied_to(store, sources).items()]
    undoings = {source: _undoing(source, target, layout) for source, target in pairs}
    fitting = [(source, target, undo) for source, target in pairs if isinstance(undo := undoings[source], Transform)]
    faults = [fault for fault in undoings.values() if isinstance(fault, str)]
    if suspects := folded.suspects(new, store, fitting):
        faults.append(
            f"the model has a batch norm folded into {listed(suspects)}, and the new weights have it apart, so writing "
            "them would ruin the model. Give the weights that it was exported from as `like=`"
        )
    if unknown and not faults:
        raise UnknownTensorsError(unknown, targets)
    refuse([*faults, str(UnknownTensorsError(unknown, targets))] if unknown else faults)
    with new.reading(source for source, _ in pairs):
        refuse(_rescaled(fitting))
        for source, target, undo in fitting:
            if not _is_held(source, target, undo):
                store.put(target, partial(_values, source, undo))
    if suspects := folded.recorded(new, store):
        raise Error(
            f"the model may have a batch norm folded into {listed(suspects)}. Give the weights that it was exported "
            "from as `like=`, or the model itself if the new values have that norm folded in too"
        )
    refuse(shared.faults(store, new, excluded) + _misread(store, sources))


def _misread(store: Store, sources: list[Weight]) -> list[str]:
    """Codes that were copied must mean the same in the model: with its scales, and under its `config.json`."""
    coded = [it for it in sources if it.scaled and it.scaled.scheme and it.name in store.side.weights]
    copied = [it for it in coded if (scaled := store.side.weights[it.name].scaled) and scaled.scheme]
    result = scales_of(store.model) if copied else {}
    return [
        f"the codes of {it.name!r} would stand for other values in this model: they need their own scales, "
        "and the same settings in config.json"
        for it in copied
        if it.name not in result or not np.array_equal(result[it.name].values.array(), it.tensor.array(), True)
    ]


def _tied_to(store: Store, sources: list[Weight]) -> dict[str, Weight]:
    """The names that were not given but are tied to one that was, each with the source that it follows.

    `named_parameters()` lists a tied weight once. Left alone, its other name would load the old values over the new.
    """
    given = {source.name: source for source in sources}
    followers: dict[str, Weight] = {}
    for names in store.model.binding.parsed.tied():
        leaders = [given[name] for name in names if name in given]
        others = [name for name in names if name not in given and name in store.side.weights]
        if not (leaders and others):
            continue
        if not all(np.array_equal(leaders[0].tensor.array(), leader.tensor.array()) for leader in leaders[1:]):
            raise Error(
                f"{listed([leader.name for leader in leaders])} are tied and are given different values, "
                f"so {listed(others)}, tied to them, must be given too"
            )
        followers |= dict.fromkeys(others, leaders[0])
    return followers


def _rescaled(fitting: list[tuple[Weight, Weight, Transform]]) -> list[str]:
    """Real values are quantized with the model's scale, so a new scale beside them would change them again."""
    given = {target.name: (source, target, undo) for source, target, undo in fitting}
    return [
        f"{target.name!r} is given as real values, and {name!r}, which it is quantized with, has changed too. "
        "Leave that out with `exclude=`, or give the integers"
        for source, target, _ in fitting
        if target.scaled and source.kind == "float"
        for name in target.scaled.parameters
        if name in given and not _is_held(*given[name])
    ]


def _pair(source: Weight, target: Weight, new: Side, given: Set[str] = frozenset()) -> tuple[Weight, Weight]:
    """Quantized tensors stand for their real values, unless it is their integers that are given."""
    if target.scaled and source.stored.size == target.stored.size:
        if source.scaled:
            brings_scales = _brings_scales(source.scaled, target.scaled, given)
            return (Weight(source.stored), Weight(target.stored)) if brings_scales else (source, target)
        if source.kind != "float" or source.stored.codec.dtype_name == target.stored.codec.dtype_name:
            return source, Weight(target.stored)
        if _resemble_codes(new.values(source).numbers(), target):
            raise Error(
                f"tensor {target.name!r} is quantized, so floats for it are real values, but these are whole numbers "
                f"that look like its codes. If they are codes, give them as {target.stored.codec.dtype_name}"
            )
    if source.scaled and target.kind == "int":
        return Weight(source.stored), target
    return source, target


def _brings_scales(source: Scaled, target: Scaled, given: Set[str]) -> bool:
    """Whether codes keep their meaning if they are copied, along with the `given` tensors."""
    if not set(source.parameters) == set(target.parameters) != set():
        return False
    if source.scheme and target.scheme:  # these depend on config.json too, so `_misread` judges the result
        return True
    if not given >= set(source.parameters):
        return False
    if not (source.grid and target.grid):
        return True
    new, old = source.grid(), target.grid()
    # A lone parameter is the scale, so the zero point is not copied.
    same_zero = len(source.parameters) > 1 or np.array_equal(new.linear.zero_point, old.linear.zero_point)
    return new.block == old.block and same_zero


def _resemble_codes(values: Array, target: Weight) -> bool:
    """Whether floats are whole numbers that lie nearer to the codes of a tensor than to its real values."""
    if not (values.any() and (values == np.rint(values)).all()):
        return False
    # Sorted, since the layout may differ.
    given, codes, real = (
        np.sort(array, None).astype(np.float64) for array in (values, target.stored.array(), target.tensor.array())
    )
    return given.size == real.size and bool(np.abs(given - codes).sum() < np.abs(given - real).sum())


def _is_held(source: Weight, target: Weight, undo: Transform) -> bool:
    """Whether the model has these very values. Encoding them again could only move a quantization's grid."""
    if undo.axes is None and source.reads_parts and target.reads_parts:
        parts = (
            (source.read_part(start, PART), target.read_part(start, PART)) for start in range(0, source.size, PART)
        )
        return all(is_rounding_of(new, old) for new, old in parts)
    try:
        values = source.read()
        return is_rounding_of(values.viewed(undo) if source.tensor.codec.decodable else values, target.read())
    except Error:  # a tensor that cannot be read can still be replaced
        return False


def _values(source: Weight, undo: Transform) -> Array:
    return undo(source.tensor.array())


def _undoing(source: Weight, target: Weight, layout: str | None) -> Transform | str:
    """From a source's layout to the stored one, or else what is wrong with its shape."""
    change = roles.transform(target.tensor, layout) or Transform()
    needed = target.shape if change.after is None else change.after
    if source.shape == needed:
        return change.inverse(target.shape)
    where, hint = f" in the {layout} layout" if layout else "", ""
    if source.shape == target.shape:
        hint = ", which is how the model stores it: leave out the layout"
    elif (to_torch := roles.transform(target.tensor, "torch")) and to_torch.after == source.shape:
        hint = ', which is PyTorch\'s order: give `--layout torch` (`layout="torch"`)'
    return f"tensor {target.name!r} needs the shape {needed}{where}; got {source.shape}{hint}"


def _stated_layout(store: Store, new: Side, sources: list[Weight]) -> str | None:
    if new.layout == "torch":
        return "torch"
    if new.model is None or new.model.binding.format.layout is None:
        return None
    # A checkpoint is in PyTorch's layout, but a module may hold its matrices the other way round, as the model does.
    targets = store.side.weights
    undoings = {source: _undoing(source, targets[source.name], "torch") for source in sources}
    square = []
    for source, undo in undoings.items():
        is_as_stored = source.shape == targets[source.name].shape
        if isinstance(undo, Transform) != is_as_stored:
            return None if is_as_stored else "torch"
        if isinstance(undo, Transform) and undo.axes is not None:
            square.append((source, undo))
    layouts = {_layout_by_values(*_pair(source, targets[source.name], new), undo) for source, undo in square} - {""}
    if square and len(layouts) != 1:
        raise Error(
            f"neither shapes nor values show whether {listed([source.name for source, _ in square])} must be "
            "transposed. If so, give `layout='torch'`; if not, give the weights as arrays or as a .safetensors file"
        )
    return "torch" if layouts == {"torch"} else None


def _layout_by_values(source: Weight, target: Weight, undo: Transform) -> str:
    """The order in which new values resemble the old: "torch", "stored", or "" if that is not clear."""
    values, old = source.read(), target.read().numbers().ravel().astype(np.float64)
    old -= old.mean()  # an offset, as unsigned codes have, would resemble itself in any order
    moved, unmoved = (abs(side.numbers().ravel() @ old) for side in (values.viewed(undo), values))
    by_chance = np.std(values.numbers()) * np.sqrt(old.size) * np.linalg.norm(old) * min(4 / np.sqrt(old.size), 0.9)
    if max(moved, unmoved) < by_chance or moved == unmoved:
        return ""
    return "torch" if moved > unmoved else "stored"
