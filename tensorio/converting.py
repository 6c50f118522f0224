"""Writing tensors as a new file, and one model as another."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorio import registry
from tensorio.errors import Error
from tensorio.files.saving import Progress, Target
from tensorio.files.source import PathLike, SourceLike
from tensorio.model import Model, bulk_allocation, call_with, entry_name
from tensorio.opening import open
from tensorio.tensor import Tensor, with_dtype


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
    origin = tensors if isinstance(tensors, Model) else None
    with bulk_allocation():
        listed = [Tensor.of(*item) for item in tensors.items()] if origin is None else list(origin._tensors.values())
    _create(
        path, _target_format(path, format), with_dtype(listed, dtype), metadata, options, overwrite, progress, origin
    )


def convert(
    source: SourceLike | Model,
    path: Target,
    dtype: Any = None,
    *,
    format: str | None = None,
    strict: bool = True,
    root: PathLike | None = None,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> None:
    """Write a model under a new name, in the format that the name or `format` says.

    Within one format everything is kept. Between formats only the weights are, so the target must be a format that
    needs no graph. Values are streamed. `strict` and `root` are as in `open`; the rest is as in `save`.
    """
    model = source if isinstance(source, Model) else open(source, strict=strict, root=root)
    target = _target_format(path, format)
    if target == model.format:
        files = model.render(entry_name(path), dtype=dtype, **options)
        model.write_files(path, files, overwrite, progress, model)
    else:
        tensors = with_dtype(list(model._tensors.values()), dtype)
        _create(path, target, tensors, None, options, overwrite, progress, model)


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
    metadata: Any,
    options: dict[str, Any],
    overwrite: bool | None,
    progress: Progress | None,
    origin: Model | None,
) -> None:
    adapter: type[Model] = registry.adapter(format)
    name = entry_name(path) or "model" + "".join(registry.suffixes(format)[:1])
    with bulk_allocation():
        files = call_with(adapter._create, f"saving {format}", options, name, tensors, metadata)
    adapter.write_files(path, files, overwrite, progress, origin)
