"""`update`: writing new weights into a model, by name or by the recipes that its export followed."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorio.adapter.options import Patterns
from tensorio.errors import Error
from tensorio.files.saving import Progress, Target
from tensorio.files.source import SourceLike
from tensorio.model import Model, write_model
from tensorio.ops.arranging import Adjustments
from tensorio.ops.diffing.sides import Side, Weights, listings_of
from tensorio.ops.lora import Adapters
from tensorio.ops.opening import SOURCE_OPTIONS, using
from tensorio.ops.renaming import Rules, prefix_rule, suggestion
from tensorio.ops.updating.refusals import UnknownTensorsError
from tensorio.ops.updating.storing import Changed, Store


def update(
    model: SourceLike | Model,
    weights: Weights,
    path: Target,
    *,
    like: Weights | None = None,
    layout: str | None = None,
    select: str | None = None,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    scaled: Patterns | None = None,
    rename: Rules | None = None,
    lora: Adapters | None = None,
    lora_scale: float | Sequence[float] | None = None,
    dtype: Any = None,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Changed:
    """Save `model` as `path`, with `weights` in place of its own. Returns the names of the tensors that changed.

    `weights` is a source, or names with arrays. Each replaces the tensor of its name, and must have its shape, in
    `layout` if that is given or recorded. Or else `like` is what the model was exported from: then `weights` has the
    names and shapes of that, and gets folded, split and joined in the same way. `scaled` is as in `diff`.
    A tensor keeps its dtype and encoding. `dtype` is the plain type for changed ones that were stored in blocks.
    `select`, `include` and `exclude` choose among `weights`. If anything does not fit, nothing is written.
    `lora` is merged into `weights`, as in `load`. `rename` applies to whichever of `weights` and `like` it matches.
    The other options are those of `open` and of `Model.save`.
    """
    opening = {name: options.pop(name) for name in SOURCE_OPTIONS if name in options}
    if like is not None and layout is not None:
        raise Error("`like=` finds the layout by itself; leave out `layout=`")
    if like is None and scaled:
        raise Error("`scaled=` is about how the model was exported, so it needs `like=`")
    with ExitStack() as stack, np.errstate(all="ignore"):
        original = stack.enter_context(using(model, **opening))
        target = Side(list(original.tensors.values()), original)
        store = Store(stack.enter_context(copy.copy(original)), target, dtype)
        sources = [weights] if like is None else [weights, like]
        adjustments = Adjustments(rename, lora, lora_scale, widens=True)  # the model's own dtype does the rounding
        sides = [Side(*listing) for listing in listings_of(stack, sources, select, opening, adjustments, True)]
        _require_no_prefix(sides[0], target if like is None else sides[1], like is not None)
        if like is None:
            from tensorio.ops.updating.by_name import by_name

            by_name(store, sides[0], layout, include, exclude)
        else:
            from tensorio.ops.updating.by_recipe import by_recipe

            by_recipe(store, sides[0], sides[1], include, exclude, scaled)
        store.require_unclipped()
        if dtype is not None and not store.has_blocks:
            options["dtype"] = dtype
        others = [side.model.binding.parsed for side in sides if side.model is not None]
        store.model.binding.require_fitting_name(path)
        write_model(store.model, path, options, overwrite, progress, *others)
        return store.changed


def _require_no_prefix(new: Side, old: Side, can_rename_old: bool) -> None:
    if new.weights.keys().isdisjoint(old.weights) and (rule := prefix_rule(new.weights, old.weights)):
        # A rule that adds a prefix would match the old names too.
        rule = rule[::-1] if can_rename_old and len(rule[0]) < len(rule[1]) else rule
        raise UnknownTensorsError(list(new.weights), old.weights, f"The {suggestion(*rule)}")
