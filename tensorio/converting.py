"""Writing tensors as a new file, and one model as another."""

from __future__ import annotations

import copy
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from tensorio import registry
from tensorio.collector import Paused
from tensorio.errors import Error, UnknownTensorError
from tensorio.files.saving import Progress, Target
from tensorio.files.source import PathLike, SourceLike
from tensorio.layout import arranged, unarranged
from tensorio.model import Model, call_with, entry_name
from tensorio.opening import open, open_taking
from tensorio.tensor import Tensor

Patterns: TypeAlias = str | Iterable[str]
"""Tensor names, or patterns with `*`, `?` and `[...]`."""


def save(
    path: Target,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, Any] | None = None,
    *,
    format: str | None = None,
    dtype: Any = None,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> None:
    """Write arrays as a new file. The format follows the name, or `format`.

    `tensors` maps names to arrays, or is a `Model`. `dtype` casts the tensors of its kind (float or integer).
    `overwrite` and `progress` are as in `Model.save`. The other options depend on the format.
    """
    if not isinstance(tensors, Mapping):
        raise Error("`tensors` must map names to arrays, as in {'array': values}")
    origin = tensors if isinstance(tensors, Model) else None
    with Paused():
        listed = [Tensor.of(*item) for item in tensors.items()] if origin is None else list(origin._tensors.values())
    _create(path, _target_format(path, format), listed, dtype, metadata, options, overwrite, progress, origin)


def convert(
    source: SourceLike | Model,
    path: Target,
    dtype: Any = None,
    *,
    format: str | None = None,
    layout: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    strict: bool = True,
    root: PathLike | None = None,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[str]:
    """Write a model under a new name, in the format that the name or `format` says.

    Within one format everything is kept. Between formats only the weights are, so the target must be a format that
    needs no graph. Values are streamed. `layout="torch"` writes them in PyTorch's order. `include` and `exclude`
    choose tensors by name or pattern. `strict`, `root` and the options of the source's format are as in `open`;
    the rest is as in `save`.
    Returns the names of the tensors that `layout` left as stored, because their role is unknown.
    """
    model = source if isinstance(source, Model) else open_taking(source, options, strict, root)
    target = _target_format(path, format)
    tensors = selected(arranged(model, layout), include, exclude)
    left = unarranged(model, [tensor.name for tensor in tensors]) if layout else []
    if target != model.format:
        _create(path, target, tensors, dtype, None, options, overwrite, progress, model)
        return left
    if not model.weights_only and (layout or len(tensors) < len(model)):
        raise Error(
            f"the graph of this {target} model needs all its tensors, in its own layout. "
            "Convert to a format that holds only weights, such as .safetensors"
        )
    if len(tensors) < len(model):
        model = private(model) if model is source else model
        for name in model.keys() - {tensor.name for tensor in tensors}:
            del model[name]
    model.write_files(path, model.render(entry_name(path), dtype=dtype, **options), overwrite, progress, model)
    return left


def private(source: SourceLike | Model, **options: Any) -> Model:
    """A model that can be edited without the caller's own changing. `options` are those of `open`."""
    return copy.copy(source) if isinstance(source, Model) else open(source, **options)


def selected(tensors: list[Tensor], include: Patterns, exclude: Patterns) -> list[Tensor]:
    """The tensors that match any of `include`, if given, and none of `exclude`. Each pattern must match something."""
    if not (include or exclude):
        return tensors
    names = dict.fromkeys(tensor.name for tensor in tensors)
    kept = (_matching(names, include) if include else names.keys()) - _matching(names, exclude)
    return [tensor for tensor in tensors if tensor.name in kept]


def _matching(names: Mapping[str, None], patterns: Patterns) -> set[str]:
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise UnknownTensorError(pattern, names)
        found.update(matches)
    return found


def _target_format(path: Target, format: str | None) -> str:
    name = entry_name(path)
    found = format or registry.by_suffix(name or "")[0]
    if found is None:
        known = ", ".join(sorted(registry.names()))
        raise Error(f"cannot tell the format from {repr(name) if name else 'a stream'}; give a format: {known}")
    return found


def _create(
    path: Target,
    format: str,
    tensors: list[Tensor],
    dtype: Any,
    metadata: Any,
    options: dict[str, Any],
    overwrite: bool | None,
    progress: Progress | None,
    origin: Model | None,
) -> None:
    adapter: type[Model] = registry.adapter(format)
    name = entry_name(path) or "model" + "".join(registry.suffixes(format)[:1])
    with Paused():
        tensors = tensors if dtype is None else adapter._cast(tensors, dtype, metadata)
        files = call_with(adapter._create, f"saving {format}", options, name, tensors, metadata)
    adapter.write_files(path, files, overwrite, progress, origin)
