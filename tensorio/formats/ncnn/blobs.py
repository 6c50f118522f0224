"""Blobs as tensors, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array, Codec
from tensorio.errors import Error
from tensorio.formats.ncnn.plan import Plan
from tensorio.schemas import fields, ncnn
from tensorio.tensor import Tensor

SINGLE = codecs.plain("float32")
_CODECS: dict[Any, Codec] = {
    key: codecs.plain(dtype) for table in (ncnn.weights.DTYPES, ncnn.weights.UNTAGGED) for key, dtype in table.items()
}
_FLOATS = ("float32", "float16", "bfloat16")
_ROUNDINGS = ("nearest", "pnnx", "truncate")


class _Unknown(Codec):
    """A tagged blob whose tag is not there to be read."""

    name = "unknown"
    dtype_name = "float32"


def tensors_of(plan: Plan, blobs: Sequence[Any], file: str) -> list[Tensor]:
    """One tensor per slot. Those beyond `blobs` have no values and no offset."""
    tensors = []
    for name, (blob, shape, _, tagged), stored in zip(plan.names, plan.slots, blobs, strict=False):
        codec = _CODECS.get(stored["tag"] if tagged else blob.storage) or _codebook(stored)
        tensors.append(Tensor(name, shape, codec, stored["data"], file, stored["offset"], stored, stored["size"]))
    for name, slot in zip(plan.names[len(blobs) :], plan.slots[len(blobs) :], strict=True):
        codec = _Unknown() if slot.tagged else _CODECS[slot.blob.storage]
        size = ncnn.weights.size_of(slot, ncnn.weights.TAGS["float32"] if slot.tagged else None)
        tensors.append(Tensor(name, slot.shape, codec, None, file, nbytes=size))
    return tensors


def _codebook(stored: Any) -> Codec:
    from tensorio.codecs.codebook import Codebook

    return Codebook(stored["codebook"])


def from_arrays(plan: Plan, arrays: Mapping[str, Any]) -> list[Tensor]:
    """A tensor for each slot, in a type that the slot can store."""
    for name in sorted(arrays.keys() ^ plan.names, key=str):
        raise Error(f"tensor {name!r} " + ("is read by no layer with these params" if name in arrays else "is missing"))
    tensors = []
    for name, slot in zip(plan.names, plan.slots, strict=True):
        tensor = Tensor.of(name, arrays[name])
        if tensor.shape != slot.shape:
            raise Error(f"tensor {name!r} has the shape {tensor.shape}, but its layer's params make it {slot.shape}")
        dtype = tensor.codec.dtype_name
        kept = dtype if dtype in storable(slot, plan.owners[name].members) else storable(slot, {})[0]
        tensors.append(tensor.encoded(codecs.plain(kept)))
    return tensors


def storable(slot: ncnn.notation.Slot, members: Mapping[str, Any]) -> tuple[str, ...]:
    """The dtypes that a layer with these members can use in a slot, the usual one first."""
    if not slot.tagged:
        return (ncnn.weights.UNTAGGED[slot.blob.storage],)
    return (*_FLOATS, "int8") if slot.blob.scales in members else _FLOATS


def stored_blobs(plan: Plan, tensors: Sequence[Tensor], dtype: Any = None, rounding: str | None = None) -> list[Any]:
    """The containers for these tensors, the tagged float ones as `dtype`. What need not change keeps its bytes."""
    wanted = None if dtype is None else codecs.name_of(codecs.dtype_of(dtype))
    if wanted not in (None, *_FLOATS):
        raise Error(f"ncnn's float weights can be {', '.join(_FLOATS)}, not {wanted}")
    if rounding not in (None, *_ROUNDINGS) or (rounding not in (None, "nearest") and wanted != "float16"):
        raise Error(f"`rounding` is one of {', '.join(_ROUNDINGS)}, and applies to the dtype float16")
    target: Codec = codecs.plain(wanted or "float32")
    if rounding not in (None, "nearest"):
        from tensorio.codecs.pnnx import PnnxHalf

        target = PnnxHalf(truncating=rounding == "truncate")
    blobs = []
    for slot, tensor in zip(plan.slots, tensors, strict=True):
        old, name = tensor.site, tensor.codec.dtype_name
        if wanted and slot.tagged and name in _FLOATS and tensor.codec is not codecs.plain(wanted):
            blobs.append(_blob(slot, wanted, tensor.encoded(target).payload))
        elif old is not None and old["size"] == tensor.nbytes:
            blobs.append({**old, "data": tensor.payload})
        else:
            blobs.append(_blob(slot, name, tensor.payload))
    return blobs


def _blob(slot: ncnn.notation.Slot, dtype: str, data: fields.Payload) -> dict[str, Any]:
    tag = ncnn.weights.TAGS[dtype] if slot.tagged else None
    padding = ncnn.weights.HALF_PADDING if dtype == "float16" else None
    return {"tag": tag, "codebook": None, "data": data, "padding": padding}


def dequantized(plan: Plan, model: Mapping[str, Array], name: str) -> Array:
    from tensorio.codecs import scaled

    values = model[name]
    _, step, members = plan.owners[name]
    blob = next(slot.blob for other, slot in members.values() if other == name)
    if values.dtype.kind not in "iu":
        return np.array(codecs.cast(values, SINGLE.dtype, name))
    if blob.scales not in members:
        raise Error(f"tensor {name!r} is stored as {values.dtype}, but its layer has no scales for it")
    scales = model[members[blob.scales][0]]
    if blob.columns:
        weights = scaled.from_blocks(values, scales, *step.value(f"bits, block, {blob.columns}"))
        return weights * model[members[blob.input_scales][0]] if blob.input_scales in members else weights
    if blob.by_column:
        return scaled.divided(values, scales)
    return scaled.divided(values.reshape(scales.size, -1), scales.reshape(-1, 1)).reshape(values.shape)
