"""`update`: writing new weights into a model, by name or by the recipes that its export followed."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any

import numpy as np

from tensorio.adapter.options import Patterns
from tensorio.errors import Error
from tensorio.files.saving import Progress, Target
from tensorio.files.source import SourceLike
from tensorio.model import Model
from tensorio.ops.diffing.sides import Side, Weights, sides_of
from tensorio.ops.opening import SOURCE_OPTIONS, using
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
        sides = sides_of(stack, [weights] if like is None else [weights, like], select, opening)
        if like is None:
            from tensorio.ops.updating.by_name import by_name

            by_name(store, sides[0], layout, include, exclude)
        else:
            from tensorio.ops.updating.by_recipe import by_recipe

            by_recipe(store, sides[0], sides[1], include, exclude, scaled)
        if dtype is not None and not store.has_blocks:
            options["dtype"] = dtype
        others = [side.model.binding.parsed for side in sides if side.model is not None]
        store.model.binding.save(store.model, path, options, overwrite, progress, *others)
        return store.changed
