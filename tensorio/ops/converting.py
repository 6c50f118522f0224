"""Writing tensors as a new file, and one model as another."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from tensorio import codecs
from tensorio.adapter import casting, hub_config, registry, writing
from tensorio.adapter.binding import Binding, entry_name
from tensorio.adapter.format import Files, Scaled, codes_and_scales, needs_integers
from tensorio.adapter.names import prefix_of
from tensorio.adapter.options import CastOptions, Patterns, names_of
from tensorio.adapter.parsed import Changes
from tensorio.adapter.registry import AnyFormat
from tensorio.errors import Error
from tensorio.files.saving import Progress, Target
from tensorio.files.source import Source, SourceLike
from tensorio.host.collector import Paused
from tensorio.model import Model, counted, reread, write_model
from tensorio.ops import arranging
from tensorio.ops.arranging import Adjustments, arranged, as_named, quantized_in, require_scales_along
from tensorio.ops.lora import Adapters
from tensorio.ops.opening import as_mapping, open_taking
from tensorio.ops.outcome import Outcome, precision, worst_error
from tensorio.ops.renaming import Rules, fault_in
from tensorio.tensor import Tensor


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
        listed = arranged(tensors, None, None, False, valueless=tensors.binding.parsed.valueless())
        require_scales_along(tensors, listed, is_new=True)
        listed = _exported(tensors, listed)
        options = _sparing(options, listed, {} if dtype is None else quantized_in(tensors))
        _create(output, target, listed, metadata, options, tensors)
    else:
        with copy.copy(tensors) as model:
            if metadata is not None:
                model.metadata = dict(metadata)
            write_model(model, path, options, overwrite, progress)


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
    rename: Rules | None = None,
    lora: Adapters | None = None,
    lora_scale: float | Sequence[float] | None = None,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    outcome: Callable[[Outcome], object] | None = None,
    **options: Any,
) -> list[str]:
    """Write a model under a new name, in the format that the name or `format` says.

    Within one format everything is kept. Between formats only the weights are, so the target must be a format that
    needs no graph. Values are streamed. `layout`, `select`, `dequantize`, `rename` and `lora` are as in `load`.
    `include` and `exclude` choose tensors by their new names, or by patterns. `outcome` is called with the sizes and
    the worst error, after a second pass. The options of `open` apply to the source; the rest is as in `save`.
    Returns the names of the tensors that `layout` left as stored, because their role is unknown.
    """
    options["dtype"] = dtype
    output = writing.Output(path, overwrite, progress)
    with ExitStack() as stack:
        opened = copy.copy(source) if isinstance(source, Model) else open_taking(source, options)
        model = original = stack.enter_context(opened)
        target = _target_format(path, format, model.format)
        widens = dtype is not None and codecs.dtype_of(dtype).name in ("float32", "float64") and not options.get("keep")
        adjustments = Adjustments(rename, lora, lora_scale, widens)
        # Adjusting and dequantizing need all tensors, so the choice among them then comes afterwards.
        choice, everything = (include, exclude), ((), ())
        early, late = (everything, choice) if adjustments.are_asked or dequantize else (choice, everything)
        stored_under = select
        if target.name == model.format and (part := _extracted(model, select, *early)) is not None:
            model, select, choice = stack.enter_context(part), None, late
        is_new = target.name != model.format or bool(select)
        valueless = model.binding.parsed.valueless() if is_new else ()
        tensors = arranged(model, layout, select, dequantize, *choice, adjustments, valueless)
        if not dequantize and (is_new or rename or include or exclude or stored_under):
            require_scales_along(original, tensors, is_new, stored_under, rename)
        _require_use_for_keep(options, dequantize and not is_new and "dequantize" in names_of(target.WriteOptions))
        options = casting.keeping_by_module(options, tensors, model.binding.parsed)
        left = (
            arranging.unarranged(model, [t.name for t in tensors if t.name in model]) if layout and not select else []
        )
        scaled = quantized_in(model) if dtype is not None and not dequantize else {}
        scaled = as_named(scaled, select, rename)
        if is_new or rename:
            options = _sparing(options, tensors, scaled)
        origin: Binding | AnyFormat
        if is_new:
            tensors = _exported(model, tensors)
            metadata = arranging.layout_record(target, layout, arranging.comes_from_torch(model))
            origin, files = target, _create(output, target, tensors, metadata, options, model)
        else:
            if rename and (fault := fault_in(model.binding.parsed, rename)):
                raise Error(f"cannot rename: {fault}. Take a branch out with `select=`, or convert to .safetensors")
            if dequantize and model.format == "safetensors":
                model.metadata = {key: text for key, text in model.metadata.items() if key != hub_config.COMFY_LAYERS}
            if adjustments.are_asked:
                _adopt(model, tensors)
            _narrow(model, tensors, layout, dequantize, options)
            if dtype is not None:
                _require_cast(model, options, dequantize)
            origin = model.binding
            files = write_model(model, path, options, overwrite, progress, original.binding.parsed)
        if outcome:
            quantized = sum(tensor.name in scaled for tensor in tensors)
            result = _outcome(model, tensors, origin, files, path, options, dequantize, quantized, select)
            done = ["renamed"] * bool(rename) + ["LoRA merged"] * (lora is not None)
            outcome(result._replace(size_before=_size_of(original), adjusted=", ".join(done)))
        return left


def _extracted(model: Model, select: str | None, include: Patterns, exclude: Patterns) -> Model | None:
    """What is chosen of a model, as a model of its own, if the format has more to take along than tensors."""
    if model.strict and not select:  # then all of it can be saved as it is
        return None
    if select and model.is_edited:
        model = reread(model.binding, model.render())
    prefix = prefix_of(select)
    chosen = {prefix + tensor.name for tensor in arranged(model, None, select, False, include, exclude)}
    left_out = {name for name in model if name.startswith(prefix)} - chosen
    files = model.binding.format.extract(model.binding.parsed, prefix, left_out)
    return None if files is None else reread(model.binding, files)


def _require_use_for_keep(options: Mapping[str, Any], is_dequantized_in_place: bool) -> None:
    if options.get("keep") and options["dtype"] is None and not (options.get("quantize") or is_dequantized_in_place):
        raise Error("`keep=` spares tensors from a cast, and no `dtype=` is given")


def _lacking(tensors: list[Tensor], dtype: object) -> tuple[list[Tensor], list[Tensor]]:
    """Of the tensors that a dtype applies to: those that have another, and those that have it."""
    wanted, plan = codecs.name_of(codecs.dtype_of(dtype)), casting.cast_plan(tensors, CastOptions(dtype))
    meant = [tensor for tensor, planned in zip(tensors, plan, strict=True) if planned == wanted]
    return [t for t in meant if precision(t) != (wanted, None)], [t for t in meant if precision(t) == (wanted, None)]


def _require_cast(model: Model, options: Mapping[str, Any], dequantize: bool) -> None:
    """Refuse a dtype that no tensor of the result would have, unless all that it leaves alone are kept or quantized."""
    tensors, dtype = list(model.current().values()), options["dtype"]
    lacking, having = _lacking(tensors, dtype)
    if having or model.is_edited:  # `castable` knows only the tensors that were read
        return
    spared, scaled = casting.kept(tensors, CastOptions(keep=options.get("keep") or ())), quantized_in(model)
    quantized = {*scaled, *(tensor.name for tensor in tensors if precision(tensor)[1])} - spared
    names = {tensor.name for tensor in lacking}.difference(spared, quantized, codes_and_scales(scaled))
    if not names or (dequantize and quantized):
        return
    wanted = codecs.name_of(codecs.dtype_of(dtype))
    castable = model.binding.format.castable(model.binding.parsed, wanted)
    if castable is not None and spared.issuperset(castable):
        model.render(dtype=dtype)  # a format that lacks the dtype says so itself
        way = "; `dequantize=True` makes floats of the quantized ones" if quantized and _can_hold_floats(model) else ""
        raise Error(f"no tensor can become {wanted}: the runtime needs each as it is stored{way}")


def _why_not_cast(tensors: list[Tensor], options: Mapping[str, Any]) -> str:
    lacking, having = _lacking(tensors, options["dtype"])
    if not lacking:
        return "each has that dtype already" if having else "none holds numbers"
    spared = casting.kept(tensors, CastOptions(keep=options.get("keep") or ()))
    needed = sum(tensor.name not in spared for tensor in lacking)
    if not needed:
        return "each that has another dtype is kept"
    return f"the runtime needs the {counted(needed, 'tensor')} of another dtype as stored"


def _size_of(model: Model) -> int:
    return sum(file.size for file in model.binding.source.files.values())


def _sparing(options: dict[str, Any], tensors: list[Tensor], scaled: Mapping[str, Scaled]) -> dict[str, Any]:
    """Options under which a cast leaves codes and their scales as they are."""
    spared = codes_and_scales(scaled)
    names = [tensor.name for tensor in tensors if tensor.name in spared]
    return casting.sparing(options, names) if names else options


def _exported(model: Model, tensors: list[Tensor]) -> list[Tensor]:
    """Tensors with their true shapes, and without their notes of a place in this model."""
    shapes = model.binding.format.exported_shapes(model.binding.parsed)
    exported = []
    for tensor in tensors:
        shape = shapes.get(tensor.name, tensor.shape)
        exported.append(tensor.renamed(tensor.name, shape if math.prod(shape) == tensor.size else None))
    return exported


def _adopt(model: Model, tensors: list[Tensor]) -> None:
    """Put renamed, merged and dequantized tensors into a model, in their order."""
    stored = dict(model.current())
    model.current().clear()
    for tensor in tensors:
        tensor.site = stored[tensor.name].site if tensor.name in stored else None
        model.put(tensor)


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
    elif dequantize and any(tensor is not model.current().get(tensor.name) for tensor in tensors):
        if not format.weights_only:
            raise needs_integers(format.name)
        _adopt(model, tensors)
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
    select: str | None,
) -> Outcome:
    sizes = _size_of(model), sum(map(len, files.values()))
    if not dequantize and all(value is None for name, value in options.items() if name not in ("keep", "verify")):
        return Outcome(*sizes, len(tensors), 0, reason="no other precision was asked for")
    if isinstance(path, str | os.PathLike) and os.path.isfile(path):  # reading is quicker than casting again
        written = Source(path)
        folder = os.path.dirname(path)
        files = {
            name: (written.trusted(os.path.join(folder, name)).data if number else written.data)
            for number, name in enumerate(files)
        }
    result = reread(origin, files)
    after = result.current()
    # A file of one array has a name of its own for it.
    new = list(after.values()) if len(after) == len(tensors) == 1 else [after.get(tensor.name) for tensor in tensors]
    stored = model.binding.parsed.named
    if dequantize:
        scaled = model.binding.format.scales(model.binding.parsed)
        stored = stored | {item.values.name: stored[name] for name, item in scaled.items()}
    pairs = [(old, now) for old, now in zip(tensors, new, strict=True) if now is not None]
    prefix = prefix_of(select)
    changed = [
        (old, now) for old, now in pairs if _differ(old, now) or _differ(stored.get(prefix + old.name, old), now)
    ]
    quantized += sum(precision(now)[1] is not None for old, now in pairs if precision(old) == precision(now))
    if quantized and options.get("dtype") is not None:
        reason = f"{counted(quantized, 'quantized tensor')} stayed so"
        if not dequantize and (not isinstance(origin, Binding) or _can_hold_floats(model)):
            reason += "; `dequantize=True` makes floats of them"
    elif changed:
        reason = ""
    elif dequantize and len(pairs) < len(tensors):
        reason = "the scales are gone, with which the runtime quantized its weights as it loaded them"
    elif options.get("dtype") is not None:
        reason = _why_not_cast(tensors, options)
    elif options.get("quantize"):
        reason = "each has the quantization that was asked for"
    else:
        reason = "none is quantized" if dequantize else "no other precision was asked for"
    if options.get("quantize"):  # the error is that of the values that the codes stand for
        scaled = quantized_in(result)
        changed = [(old, scaled[now.name].values if now.name in scaled else now) for old, now in changed]
    with model.binding.source.scheduled(old.payload for old, _ in changed):
        return Outcome(*sizes, len(tensors), len(changed), *worst_error(changed), reason)


def _differ(stored: Tensor, written: Tensor) -> bool:
    """Packed codes may be declared in the very dtype that their values get."""
    return precision(stored) != precision(written) or stored.size < written.size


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
    if options.get("verify"):
        raise Error(f"`verify=` runs a model that keeps its graph, and this {format.name} file would hold only weights")
    name = entry_name(output.path) or "model" + "".join(format.suffixes[:1])
    fetching = nullcontext() if origin is None else origin.binding.source.scheduled(t.payload for t in tensors)
    changes, origins = Changes(tensors, lambda: metadata or {}), [] if origin is None else [origin.binding.parsed]
    with fetching:
        return writing.save(format, name, changes, None, options, output, origins)
