"""Between a manifest's entries and codecs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.codecs import Array, Codec, half
from tensorio.codecs.affine import Affine
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor

Entry = dict[str, Any]


class Site:
    """Where a tensor was read from, and the codec that its entry states."""

    __slots__ = ("codec", "entry", "group")

    def __init__(self, group: int, entry: Entry) -> None:
        self.group = group
        self.entry = entry
        self.codec = _codec_of(entry)


class _Strings(Codec):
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


STRINGS, HALVES = _Strings(), _Halves()
UNQUANTIZED = {name: STRINGS if name == "string" else codecs.plain(name) for name in tfjs.DTYPES}


def _codec_of(entry: Entry) -> Codec:
    """Raises `Malformed` for a quantization that TensorFlow.js refuses."""
    if "quantization" not in entry:
        return UNQUANTIZED[entry["dtype"]]
    dtype, quantization = entry["dtype"], entry["quantization"]
    stored = quantization["dtype"]
    if dtype not in tfjs.DECODES_TO[stored]:
        raise fields.Malformed(f"tensor {entry['name']!r} is {dtype}, which cannot be quantized as {stored}")
    if stored == "float16":
        return HALVES
    if "min" not in quantization or "scale" not in quantization:
        raise fields.Malformed(f"tensor {entry['name']!r} is quantized as {stored}, which needs `min` and `scale`")
    return Affine(stored, dtype, quantization["min"], quantization["scale"])


def quantization_of(codec: Codec) -> str:
    return codec.stored if isinstance(codec, Affine) else "float16" if codec is HALVES else "none"


def entry_of(tensor: Tensor) -> Entry:
    """The entry for a tensor that has one of these codecs. If it was read, its name and other keys are kept."""
    codec, site = tensor.codec, tensor.site
    if site and site.codec is codec:
        kept: Entry = site.entry
        return kept
    dtype = "string" if codec is STRINGS else codec.dtype_name
    entry: Entry = dict(site.entry) if site else {"name": tensor.name, "shape": list(tensor.shape), "dtype": dtype}
    if isinstance(codec, Affine):
        stated = {"dtype": codec.stored, "min": codec.minimum, "scale": codec.scale}
    elif codec is HALVES:
        stated = {"dtype": "float16"}
    else:
        entry.pop("quantization", None)
        return entry
    others = {key: value for key, value in entry.get("quantization", {}).items() if key not in ("min", "scale")}
    entry["quantization"] = stated | (others or {"original_dtype": dtype}) | stated
    return entry
