"""An ncnn model with its edits, in either form of the graph and at any precision."""

from __future__ import annotations

from collections.abc import Sequence

from tensorio import codecs
from tensorio.adapter import casting
from tensorio.adapter.format import Files, build, needs_graph
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Changes
from tensorio.codecs.pnnx import PnnxHalf
from tensorio.compiler import compile
from tensorio.errors import BuildError, Error
from tensorio.formats.ncnn import names, precision
from tensorio.formats.ncnn.layers import Record, binary_file, is_binary, layers_of, text_file
from tensorio.formats.ncnn.options import WriteOptions
from tensorio.formats.ncnn.plan import Plan, Planned, Slot
from tensorio.formats.ncnn.read import Ncnn
from tensorio.schemas import fields, ncnn
from tensorio.tensor import Tensor

FLOATS = ("float32", "float16", "bfloat16")


def write(name: str, changes: Changes, base: Ncnn | None, options: WriteOptions) -> Files:
    if base is None:
        raise needs_graph("ncnn")
    file, plan, tensors = base.container, base.plan, changes.tensors
    if options.dequantize:
        file, plan, tensors = precision.dequantized(base, changes, options)
    data = graph_as(name, base, file, plan)
    return files_of(name, base, data, weights_of(plan, tensors, options, base.weights), changes)


def files_of(name: str, base: Ncnn, graph: bytes, weights: fields.Payload, changes: Changes | None = None) -> Files:
    """A copy's weights are named so that its graph finds them. Saving in place writes the files that were read."""
    if names.kind_of(name) == names.WEIGHTS and name != base.files[0]:
        raise Error(f"{name!r} is a name for ncnn weights; name the .param or .param.bin, and they go beside it")
    if len(base.files) == 1:
        return {name: graph}
    in_place = changes is not None and changes.in_place and changes.keeps_names(name)
    usual = names.weights_to_write(name)
    keeps_name = in_place or (base.files[1] in names.weights_for(name) and base.files[1].lower() == usual.lower())
    return {name: graph, base.files[1] if keeps_name else usual: weights}


def graph_as(name: str, base: Ncnn, file: Record, plan: Plan) -> bytes:
    """A graph of the form of `base`, in the form that a file name asks for. It must read the blobs of `plan`."""
    schema, layouts = base.schema, dict(plan.layouts)
    asked = "" if name == base.files[0] else names.kind_of(name)
    try:
        if asked == (names.TEXT if is_binary(file) else names.BINARY):
            layers, to_text = layers_of(file), asked == names.TEXT
            schema, file = (ncnn.File, text_file(layers)) if to_text else (ncnn.BinaryFile, binary_file(layers))
            # A custom layer's type has a number in one form and a name in the other.
            for old, new in zip(layers, layers_of(file), strict=True):
                if old.type in plan.layouts:
                    layouts[new.type] = plan.layouts[old.type]
        data = bytes(build(schema, file))
        is_changed = data != base.reader.source.data
        if is_changed and Plan.of(compile(schema).parse(data, strict=False), layouts).outline() != plan.outline():
            raise BuildError("the graph would read other weights than the model has; make a new one with `build`")
    except fields.Malformed as error:
        raise BuildError(str(error)) from None
    return data


def storable(slot: Slot, layer: Planned) -> tuple[str, ...]:
    """The dtypes that a layer can use in a slot, the usual one first."""
    if not slot.tagged:
        return (ncnn.weights.UNTAGGED[slot.blob.storage],)
    return (*FLOATS, "int8") if slot.blob.scales in layer.tensors else FLOATS


def castable(plan: Plan, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Only a tag can say another type than float32, and int8 needs its layer changed too."""
    return [it for slot, it in zip(plan.slots, tensors, strict=True) if slot.tagged and it.codec.dtype_name in FLOATS]


def weights_of(plan: Plan, tensors: list[Tensor], options: WriteOptions, old: Record | None = None) -> fields.Rope:
    """The `.bin`. What need not change keeps its bytes, its tag and its padding."""
    cast = {tensor.name: tensor for tensor in _cast(plan, tensors, options)}
    blobs = [_blob(slot, cast.get(tensor.name, tensor)) for slot, tensor in zip(plan.slots, tensors, strict=True)]
    return build(ncnn.Weights, {**(old or {}), "blobs": blobs}, slots=plan.slots)


def _cast(plan: Plan, tensors: list[Tensor], options: WriteOptions) -> list[Tensor]:
    """The tensors that get another type."""
    wanted = None if options.dtype is None else codecs.name_of(codecs.dtype_of(options.dtype))
    if options.rounding != "nearest" and wanted != "float16":
        raise Error("`rounding=` applies to the dtype float16")
    if wanted is None:
        return []
    if wanted not in FLOATS:
        raise Error(f"ncnn's float weights can be {', '.join(FLOATS)}, not {wanted}")
    codec, kept = codecs.plain(wanted), casting.kept(tensors, options)
    chosen = [tensor for tensor in castable(plan, tensors) if tensor.codec is not codec and tensor.name not in kept]
    if options.rounding == "nearest":
        return [tensor.encoded(codec) for tensor in casting.with_dtype(chosen, CastOptions(wanted))]
    rounding = PnnxHalf(truncating=options.rounding == "truncate")
    return [tensor.replaced(codec, tensor.encoded(rounding).payload) for tensor in chosen]


def _blob(slot: Slot, tensor: Tensor) -> Record:
    old: Record = tensor.site or {}
    dtype, payload = tensor.codec.dtype_name, tensor.payload
    if old and (not tensor.codec.is_view or not slot.tagged or ncnn.weights.DTYPES.get(old["tag"]) == dtype):
        return {**old, "data": payload}
    tag = ncnn.weights.TAGS[dtype] if slot.tagged else None
    padding = ncnn.weights.HALF_PADDING if dtype == "float16" else None
    return {**old, "tag": tag, "codebook": None, "data": payload, "padding": padding}
