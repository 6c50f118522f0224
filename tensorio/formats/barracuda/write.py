"""A Barracuda model with its edits: over the old bytes where they fit, or else laid out as Unity's writer does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tensorio import codecs
from tensorio.adapter import casting, placing
from tensorio.adapter.format import Files, build, needs_graph
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Changes
from tensorio.errors import CastError, Error
from tensorio.formats.barracuda import graph
from tensorio.formats.barracuda.layers import LAST_4D_VERSION, axis_in_8d
from tensorio.formats.barracuda.read import HALF, SINGLE, Barracuda, Record, dataset_of, datasets
from tensorio.schemas import barracuda, fields
from tensorio.tensor import Tensor


def write(name: str, changes: Changes, base: Barracuda | None, options: CastOptions) -> Files:
    if base is None:
        raise needs_graph("barracuda")
    file, edited = base.container, dict(changes.edits)
    tensors = [edited.get(tensor, tensor) for _, group in base.by_layer() for tensor in group]
    codec = None if options.dtype is None else block_codec(options.dtype)
    if codec and (file["unit"] != codec.size(1) or any(tensor.codec is not codec for tensor in tensors)):
        file = recoded(file, tensors, codec, options)
    elif _must_move(file, bool(edited)):
        file = laid_out(file, tensors)
    else:
        patches = [(dataset_of(old)["offset"] * file["unit"], new.payload) for old, new in changes.edits]
        file = {**file, "weights": fields.patched(file["weights"], patches)}
    return {name: build(barracuda.File, file)}


def _must_move(file: Record, has_edits: bool) -> bool:
    """Whether datasets were added or removed, or an edit might reach a tensor that shares its bytes."""
    if barracuda.total_length(file["layers"]) * file["unit"] != len(file["weights"]):
        return True
    return has_edits and bool(placing.overlapping([(item["offset"], item["length"]) for item in datasets(file)]))


def block_codec(dtype: DTypeLike) -> codecs.Codec:
    codec = codecs.plain(codecs.name_of(codecs.dtype_of(dtype)))
    if codec not in (SINGLE, HALF):
        raise Error(f"Barracuda stores float32 or float16, not {codec.dtype_name}")
    return codec


def recoded(file: Record, tensors: list[Tensor], codec: codecs.Codec, options: CastOptions) -> Record:
    """The file with all its weights of one type."""
    kept = casting.kept(tensors, options)
    if mixed := [tensor.name for tensor in tensors if tensor.name in kept and tensor.codec is not codec]:
        raise Error(f"Barracuda holds all weights in one type, so {mixed[0]!r} cannot keep its precision")
    if codec is HALF:
        require_exact_integers(tensors)
        file = {**as_newest(file), "weight_type": barracuda.FLOAT16}
    else:
        file = {**file, "weight_type": barracuda.FLOAT32}
    return laid_out(file, casting.with_dtype(tensors, CastOptions(codec.dtype_name)))


def require_exact_integers(tensors: Sequence[Tensor]) -> None:
    """Refuse float16 for indices, sizes and counts that it would round. Barracuda holds those as floats too."""
    layers: list[Record] = next((tensor.site[0] for tensor in tensors if tensor.site), [])
    uses, faults = graph.integer_uses(layers), []
    for tensor in tensors:
        if tensor.site and (use := uses.get(id(dataset_of(tensor)))):
            values = tensor.array()
            with np.errstate(over="ignore"):
                halved = values.astype(np.float16)
            changed = (values == np.trunc(values)) & (halved != values)
            if changed.any():
                before, after = values[changed][0], halved[changed][0]
                faults.append(
                    f"tensor {tensor.name!r} holds integers for {use}, and {before:.0f} would become {after:.0f}"
                )
    if faults:
        raise CastError(f"{'; '.join(faults)}. Barracuda holds all weights in one type, so this model needs float32")


def as_newest(file: Record) -> Record:
    """The same graph in the newest version, the only one that can say float16."""
    layers, trailer = file["layers"], file["trailer"]
    if file["version"] <= LAST_4D_VERSION:
        layers = [{**layer, "axis": axis_in_8d(layer["type"], layer["axis"])} for layer in layers]
    return {
        **file,
        "magic": barracuda.VERSIONS[-1],
        "layers": layers,
        "weight_type": file["weight_type"] or barracuda.FLOAT32,
        "trailer": trailer and {**trailer, "metadata": trailer["metadata"] or []},
    }


def laid_out(file: Record, tensors: Sequence[Tensor]) -> Record:
    """The file with these tensors as its datasets' values, end to end, and the offsets and lengths to match."""
    unit = barracuda.unit_of(file["weight_type"])
    offsets, weights = placing.end_to_end([tensor.payload for tensor in tensors], unit, pad_last=True)
    places = (
        {
            "offset": offset // unit,
            "item_size": 2 if tensor.codec is HALF and unit == 4 else 4,
            "length": placing.aligned(tensor.nbytes, unit) // unit,
        }
        for tensor, offset in zip(tensors, offsets, strict=True)
    )
    layers = [{**layer, "datasets": [{**old, **next(places)} for old in layer["datasets"]]} for layer in file["layers"]]
    return {**file, "layers": layers, "weights": weights}
