"""Writing tensors as a new file, and one model as another."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from tensorio.adapter import casting, registry, roles, writing
from tensorio.adapter.binding import Binding, entry_name, reread
from tensorio.adapter.format import Files, Scaled, codes_and_scales, needs_integers
from tensorio.adapter.options import Patterns, names_of
from tensorio.adapter.parsed import Changes
from tensorio.adapter.registry import AnyFormat
from tensorio.errors import Error
from tensorio.files.saving import Progress, Target
from tensorio.files.source import Source, SourceLike
from tensorio.host.collector import Paused
from tensorio.model import Model, counted
from tensorio.ops.arranging import arranged, quantized_in, stored_name
from tensorio.ops.opening import as_mapping, open_taking
from tensorio.tensor import Tensor

if TYPE_CHECKING:
    from tensorio.ops.outcome import Outcome


def save(
    path: Target,
    tensors: Mapping[str, Any] | Iterable[tuple[str, Any]],
    metadata: Mapping[str, Any] | None = None,
    *,
    format: str | None = None,
    dtype: Any = None,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> None:
    """Write arrays as a new file. The format follows the name, or `format`.

    `tensors` maps names to arrays or lists them in pairs. A `Model` keeps, in its own format, all that `convert` would.
    `dtype` casts the tensors of its kind (float or integer). `overwrite` and `progress` are as in `Model.save`.
    The other options depend on the format.
    """
    tensors = as_mapping(tensors)
    options["dtype"] = dtype
    output = writing.Output(path, overwrite, progress)
    target = _target_format(path, format, tensors.format if isinstance(tensors, Model) else None)
    if not isinstance(tensors, Model):
        with Paused():
            listed = [Tensor.of(*item) for item in tensors.items()]
        _create(output, target, listed, metadata, options, None)
    elif target.name != tensors.format:
        listed = _exported(tensors, list(tensors.current().values()))
        options = _sparing(options, listed, None, {} if dtype is None else quantized_in(tensors))
        _create(output, target, listed, metadata, options, tensors)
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
    dequantize: bool = False,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    outcome: Callable[[Outcome], object] | None = None,
    **options: Any,
) -> list[str]:
    """Write a model under a new name, in the format that the name or `format` says.

    Within one format everything is kept. Between formats only the weights are, so the target must be a format that
    needs no graph. Values are streamed. `layout`, `select` and `dequantize` are as in `load`. `include` and `exclude`
    choose tensors by name or pattern. `outcome` is called with the sizes and the worst error, after a second pass.
    The options of `open` apply to the source; the rest is as in `save`.
    Returns the names of the tensors that `layout` left as stored, because their role is unknown.
    """
    options["dtype"] = dtype
    output = writing.Output(path, overwrite, progress)
    with copy.copy(source) if isinstance(source, Model) else open_taking(source, options) as model:
        target = _target_format(path, format, model.format)
        tensors = arranged(model, layout, select, dequantize, include, exclude)
        left = roles.unarranged(model, [tensor.name for tensor in tensors]) if layout and not select else []
        scaled = quantized_in(model) if dtype is not None and not dequantize else {}
        origin: Binding | AnyFormat
        if target.name != model.format or select:
            options = _sparing(options, tensors, select, scaled)
            tensors = _exported(model, tensors)
            origin, files = (
                target,
                _create(output, target, tensors, roles.layout_record(target, layout), options, model),
            )
        else:
            _narrow(model, tensors, layout, dequantize, options)
            origin, files = model.binding, model.binding.write(model, path, options, overwrite, progress)
        if outcome:
            quantized = sum(stored_name(tensor, select) in scaled for tensor in tensors)
            outcome(_outcome(model, tensors, origin, files, path, options, dequantize, quantized))
        return left


def _sparing(
    options: dict[str, Any], tensors: list[Tensor], select: str | None, scaled: Mapping[str, Scaled]
) -> dict[str, Any]:
    """Options under which a cast leaves codes and their scales as they are."""
    spared = codes_and_scales(scaled)
    names = [tensor.name for tensor in tensors if stored_name(tensor, select) in spared]
    return casting.sparing(options, names) if names else options


def _exported(model: Model, tensors: list[Tensor]) -> list[Tensor]:
    """Tensors with their true shapes, and without their notes of a place in this model."""
    shapes = model.binding.format.exported_shapes(model.binding.parsed)
    exported = []
    for tensor in tensors:
        shape = shapes.get(tensor.name, tensor.shape)
        exported.append(tensor.renamed(tensor.name, shape if math.prod(shape) == tensor.size else None))
    return exported


def _narrow(model: Model, tensors: list[Tensor], layout: str | None, dequantize: bool, options: dict[str, Any]) -> None:
    """Edit a model so that it holds `tensors`, for saving in its own format."""
    format = model.binding.format
    if not format.weights_only and (layout or len(tensors) < len(model)):
        raise Error(
            f"the graph of this {format.name} model needs all its tensors, in its own layout. "
            "Convert to a format that holds only weights, such as .safetensors"
        )
    if dequantize and "dequantize" in names_of(format.WriteOptions):
        options["dequantize"] = True
    elif dequantize:
        current = model.current()
        floats = [tensor for tensor in tensors if tensor is not current.get(tensor.name)]
        if floats and not format.weights_only:
            raise needs_integers(format.name)
        for tensor in floats:
            tensor.site = current[tensor.name].site if tensor.name in current else None
            model.put(tensor)
    for name in model.keys() - {tensor.name for tensor in tensors}:
        del model[name]


def _outcome(
    model: Model,
    tensors: list[Tensor],
    origin: Binding | AnyFormat,
    files: Files,
    path: Target,
    options: Mapping[str, Any],
    dequantize: bool,
    quantized: int,
) -> Outcome:
    from tensorio.ops.outcome import Outcome, precision, worst_error

    sizes = sum(file.size for file in model.binding.source.files.values()), sum(map(len, files.values()))
    if not dequantize and all(value is None for name, value in options.items() if name != "keep"):
        return Outcome(*sizes, len(tensors), 0, reason="no other precision was asked for")
    if isinstance(path, str | os.PathLike) and os.path.isfile(path):  # reading is quicker than casting again
        written = Source(path)
        folder = os.path.dirname(path)
        files = {
            name: (written.trusted(os.path.join(folder, name)).data if number else written.data)
            for number, name in enumerate(files)
        }
    after = reread(origin, files).current()
    # A file of one array has a name of its own for it.
    new = list(after.values()) if len(after) == len(tensors) == 1 else [after.get(tensor.name) for tensor in tensors]
    stored = model.binding.parsed.named
    if dequantize:
        scaled = model.binding.format.scales(model.binding.parsed)
        stored = stored | {item.values.name: stored[name] for name, item in scaled.items()}
    pairs = [(old, now) for old, now in zip(tensors, new, strict=True) if now is not None]
    changed = [(old, now) for old, now in pairs if precision(stored.get(old.name, old)) != precision(now)]
    quantized += sum(precision(now)[1] is not None for old, now in pairs if precision(old) == precision(now))
    if quantized and options.get("dtype") is not None:
        reason = f"{counted(quantized, 'quantized tensor')} stayed so"
        if not dequantize and (not isinstance(origin, Binding) or _can_hold_floats(model)):
            reason += "; `dequantize=True` makes floats of them"
    elif changed:
        reason = ""
    elif options.get("dtype") is None:
        reason = "none is quantized" if dequantize else "each is stored at that precision or a lower one already"
    else:
        reason = "each has that dtype already, or is kept, or must stay as it is for the runtime"
    with model.binding.source.scheduled(old.payload for old, _ in changed):
        return Outcome(*sizes, len(tensors), len(changed), *worst_error(changed), reason)


def _can_hold_floats(model: Model) -> bool:
    """Whether a model can be saved in its own format with its weights dequantized."""
    if model.binding.format.weights_only:
        return True
    try:
        return bool(model.render(dequantize=True))
    except Error:
        return False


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
    output: writing.Output,
    format: AnyFormat,
    tensors: list[Tensor],
    metadata: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    origin: Model | None,
) -> Files:
    """Write a new model of tensors, which may come from the model `origin`."""
    if not isinstance(metadata, Mapping | None):
        raise Error(f"metadata maps names to values, but this is {metadata!r:.60}")
    name = entry_name(output.path) or "model" + "".join(format.suffixes[:1])
    fetching = nullcontext() if origin is None else origin.binding.source.scheduled(t.payload for t in tensors)
    changes, origins = Changes(tensors, lambda: metadata or {}), [] if origin is None else [origin.binding.parsed]
    with fetching:
        return writing.save(format, name, changes, None, options, output, origins)
