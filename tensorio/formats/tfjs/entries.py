"""Between a manifest's entries and codecs."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array, Codec, half
from tensorio.codecs.affine import Affine
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor

Entry: TypeAlias = dict[str, Any]
"""An item of a group's `weights`."""


class _StringCodec(Codec):
    name = "length-prefixed"
    dtype_name = "object"

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        values = np.empty(math.prod(shape), object)
        values[:] = list(tfjs.StringValues.read(raw, 0, values.size)[0])
        return values.reshape(shape)

    def encode(self, array: Array) -> bytes | memoryview:
        return fields.joined(tfjs.StringValues.write(array.ravel().tolist(), array.size))


class _Halves(Codec):
    """float32 values that are stored as float16."""

    name = "float16"
    dtype_name = "float32"
    unit = (1, 2)

    def decode(self, raw: memoryview, shape: tuple[int, ...]) -> Array:
        return half.widen(np.ndarray(shape, np.float16, raw))


STRINGS, HALVES = _StringCodec(), _Halves()
UNQUANTIZED = {name: STRINGS if name == "string" else codecs.plain(name) for name in tfjs.DTYPES}


def codec_of(entry: Entry, strict: bool = False) -> Codec:
    """Raises `Malformed`, with the key at fault as its `field`, for an entry that TensorFlow.js refuses.

    Unless `strict`, one whose values are plain all the same is accepted.
    """
    dtype, quantization = entry["dtype"], entry.get("quantization")
    if quantization is None:
        if strict and (dtype not in UNQUANTIZED or "quantization" in entry):
            raise refusal(entry)
        return UNQUANTIZED.get(dtype) or codecs.plain(dtype)
    stored = quantization["dtype"]
    if dtype not in tfjs.DECODES_TO[stored]:
        cause = f"is {dtype}, which cannot be quantized as {stored}"
    elif stored == "float16":
        return HALVES
    elif "min" in quantization and "scale" in quantization:
        return Affine(stored, dtype, quantization["min"], quantization["scale"])
    else:
        cause = f"is quantized as {stored}, which needs `min` and `scale`"
    raise fields.Malformed(f"tensor {entry['name']!r} {cause}", field="quantization")


def is_foreign(entry: Entry) -> bool:
    """Whether TensorFlow.js refuses an entry although its values are plain."""
    return entry["dtype"] not in UNQUANTIZED or entry.get("quantization", {}) is None


def refusal(entry: Entry) -> fields.Malformed:
    """Why TensorFlow.js refuses an entry that `is_foreign`."""
    key = "quantization" if entry["dtype"] in UNQUANTIZED else "dtype"
    cause = f"tensor {entry['name']!r} has the {key} {entry[key] or 'null'}, which TensorFlow.js refuses"
    return fields.Malformed(cause, field=key)


def quantization_of(codec: Codec) -> str:
    return codec.stored if isinstance(codec, Affine) else "float16" if codec is HALVES else "none"


def entry_of(tensor: Tensor) -> Entry:
    """The entry for a tensor that has one of these codecs. If it was read, its name and other keys are kept."""
    codec = tensor.codec
    old: Entry = tensor.site or {"name": tensor.name, "shape": list(tensor.shape)}
    dtype = "string" if codec is STRINGS else codec.dtype_name
    stated: dict[str, object] = {}
    if isinstance(codec, Affine):
        stated = {"dtype": codec.stored, "min": codec.minimum, "scale": codec.scale}
    elif codec is HALVES:
        stated = {"dtype": "float16"}
    before = old.get("quantization") or {}
    if old.get("dtype") == dtype and (stated.items() <= before.items() if stated else not before):
        return old
    entry = old | {"dtype": dtype}
    if stated:
        others = {key: value for key, value in before.items() if key not in ("min", "scale")}
        entry["quantization"] = stated | (others or {"original_dtype": dtype}) | stated
    else:
        entry.pop("quantization", None)
    return entry
