"""Writing tensors as a new file, and one model as another."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from tensorio.adapter import registry, replacing, roles
from tensorio.adapter.binding import entry_name
from tensorio.adapter.names import branch, selected
from tensorio.adapter.options import Patterns, made
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.adapter.registry import AnyFormat
from tensorio.errors import Error
from tensorio.files.saving import Progress, Target
from tensorio.files.source import SourceLike
from tensorio.host.collector import Paused
from tensorio.model import Model
from tensorio.ops.opening import open, open_taking
from tensorio.tensor import Tensor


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

    `tensors` maps names to arrays, or is a `Model`, which keeps in its own format all that `convert` would.
    `dtype` casts the tensors of its kind (float or integer). `overwrite` and `progress` are as in `Model.save`.
    The other options depend on the format.
    """
    if not isinstance(tensors, Mapping):
        raise Error("`tensors` must map names to arrays, as in {'array': values}")
    options["dtype"] = dtype
    target = _target_format(path, format, tensors.format if isinstance(tensors, Model) else None)
    if not isinstance(tensors, Model):
        with Paused():
            listed = [Tensor.of(*item) for item in tensors.items()]
        _create(path, target, listed, metadata, options, overwrite, progress, [])
    elif target.name != tensors.format:
        listed = [tensor.renamed(tensor.name) for tensor in tensors.current().values()]
        _create(path, target, listed, metadata, options, overwrite, progress, [tensors.binding.parsed])
    else:
        with copy.copy(tensors) as model:
            if metadata is not None:
                model.metadata = dict(metadata)
            model.binding.write(model, path, options, overwrite, progress)


def convert(
    source: SourceLike | Model,
    path: Target,
    dtype: Any = None,
    *,
    format: str | None = None,
    layout: str | None = None,
    select: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    overwrite: bool | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> list[str]:
    """Write a model under a new name, in the format that the name or `format` says.

    Within one format everything is kept. Between formats only the weights are, so the target must be a format that
    needs no graph. Values are streamed. `layout="torch"` writes them in PyTorch's order. `include` and `exclude`
    choose tensors by name or pattern. The options of `open` apply to the source; the rest is as in `save`.
    Returns the names of the tensors that `layout` left as stored, because their role is unknown.
    """
    options["dtype"] = dtype
    with copy.copy(source) if isinstance(source, Model) else open_taking(source, options) as model:
        target = _target_format(path, format, model.format)
        tensors = selected(branch(roles.arranged(model, layout), select), include, exclude)
        left = roles.unarranged(model, [tensor.name for tensor in tensors]) if layout and not select else []
        if target.name != model.format or select:
            tensors = [tensor.renamed(tensor.name) for tensor in tensors]
            _create(path, target, tensors, None, options, overwrite, progress, [model.binding.parsed])
            return left
        if not target.weights_only and (layout or len(tensors) < len(model)):
            raise Error(
                f"the graph of this {target.name} model needs all its tensors, in its own layout. "
                "Convert to a format that holds only weights, such as .safetensors"
            )
        for name in model.keys() - {tensor.name for tensor in tensors}:
            del model[name]
        model.binding.write(model, path, options, overwrite, progress)
        return left


def private(source: SourceLike | Model, **options: Any) -> Model:
    """A model that can be edited and closed without the caller's own changing. `options` are those of `open`."""
    return copy.copy(source) if isinstance(source, Model) else open(source, **options)


def _target_format(path: Target, format: str | None, source_format: str | None) -> AnyFormat:
    if format:
        return registry.get(format)
    name = entry_name(path)
    suggested = registry.by_suffix(name or "")
    if not suggested:
        known = ", ".join(sorted(registry.names()))
        raise Error(f"cannot tell the format from {repr(name) if name else 'a stream'}; give a format: {known}")
    return registry.get(source_format if source_format is not None and source_format in suggested else suggested[0])


def _create(
    path: Target,
    format: AnyFormat,
    tensors: list[Tensor],
    metadata: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    overwrite: bool | None,
    progress: Progress | None,
    origins: list[Parsed],
) -> None:
    if not isinstance(metadata, Mapping | None):
        raise Error(f"metadata maps names to values, but this is {metadata!r:.60}")
    name = entry_name(path) or "model" + "".join(format.suffixes[:1])
    given: object = made(format.WriteOptions, options, f"saving {format.name}")
    with Paused():
        files = format.write(name, Changes(tensors, lambda: metadata or {}), None, given)
    replacing.write(path, files, overwrite, progress, origins)
