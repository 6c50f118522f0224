"""Writing tensors from any source into a model that has a graph."""

from __future__ import annotations

from typing import Any

from tensorio import codecs
from tensorio.adapter.names import branch, selected
from tensorio.adapter.options import Patterns
from tensorio.adapter.roles import Transform, transform, with_roles
from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.files.saving import Progress, Target
from tensorio.files.source import PathLike, SourceLike
from tensorio.model import Model
from tensorio.ops.converting import private
from tensorio.ops.opening import Weights, tensors_of
from tensorio.tensor import Tensor


def update(
    model: SourceLike | Model,
    weights: Weights,
    path: Target,
    *,
    layout: str | None = None,
    select: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    strict: bool = True,
    root: PathLike | None = None,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[str]:
    """Save `model` as `path`, with the tensors of `weights` in place of those of the same names.

    `weights` is a source or a mapping of arrays, in `layout` if that is given. Each tensor must have the model's shape,
    and takes the model's dtype and encoding, except that GGUF blocks become float32. If any does not fit, nothing is
    written. Returns the names of the tensors whose values changed.
    `include` and `exclude` choose among `weights`; the rest is as in `convert`.
    """
    target = private(model, strict=strict, root=root)
    with_roles(target, layout)
    given = selected(branch(tensors_of(weights, strict=strict, root=root), select), include, exclude)
    plans = [(new, target.current()[new.name], _undoing(target, new, layout)) for new in given]
    changed = []
    for new, old, undo in plans:
        values = codecs.cast(undo(new.array()), old.dtype, old.name)
        if not _holds(old, values):  # encoding the same values again could move a quantization's grid
            target[old.name] = values
            changed.append(old.name)
    target.save(path, overwrite=overwrite, progress=progress, **options)
    return changed


def _undoing(model: Model, new: Tensor, layout: str | None) -> Transform:
    old = model.current()[new.name]
    change = transform(old, layout) or Transform()
    needed = old.shape if change.after is None else change.after
    if new.shape != needed:
        where = f" in the {layout} layout" if layout else ""
        hint = _hint(model.tensors[old.name], new)
        raise Error(f"tensor {old.name!r} needs the shape {needed}{where}; got {new.shape}{hint}")
    return change.inverse(old.shape)


def _hint(old: Tensor, new: Tensor) -> str:
    if new.shape == old.shape:
        return ", which is how the model stores it: leave out the layout"
    if (change := transform(old, "torch")) and change.after == new.shape:
        return ', which is PyTorch\'s order: give `--layout torch` (`layout="torch"`)'
    return ""


def _holds(old: Tensor, values: Array) -> bool:
    try:
        stored = old.array()
    except Error:  # a tensor that cannot be read can still be replaced
        return False
    return stored.tolist() == values.tolist() if stored.dtype.hasobject else stored.tobytes() == values.tobytes()
