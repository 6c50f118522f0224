"""Bringing values into the types that TensorFlow.js stores, quantized or not."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from tensorio import codecs
from tensorio.adapter.options import Quantize
from tensorio.adapter.quantizing import requested
from tensorio.codecs import Array
from tensorio.codecs.affine import Affine
from tensorio.errors import CastError, Error
from tensorio.formats.tfjs.entries import HALVES, STRINGS, UNQUANTIZED, quantization_of
from tensorio.host import threads
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor

_DTYPE_OF_KIND = {"float": "float32", "int": "int32", "bool": "bool", "complex": "complex64"}
_SINGLE = UNQUANTIZED["float32"]
_OVERFLOWS = 2.0**128 - 2.0**103


def stored(
    tensors: list[Tensor], quantize: Quantize = None, default: str | None = None, spared: Collection[str] = ()
) -> list[Tensor]:
    """The tensors under TensorFlow.js's codecs. `default` is the quantization of those that `quantize` leaves out."""
    rules = requested(dict.fromkeys(tensor.name for tensor in tensors), quantize, tfjs.QUANTIZATIONS)

    def wanted(tensor: Tensor) -> str | None:
        if tensor.name in spared:
            return None
        rule = rules.get(tensor.name)
        # People quantize to shrink a model. Wider codes would not bring back what narrower ones have lost.
        if tfjs.QUANTIZATIONS.get(rule or "", 0) > tfjs.QUANTIZATIONS.get(quantization_of(tensor.codec), math.inf):
            return None
        return rule or default

    return [_stored(tensor, wanted(tensor)) for tensor in tensors]


def _stored(tensor: Tensor, wanted: str | None) -> Tensor:
    codec = tensor.codec
    dtype, now = codec.dtype_name, quantization_of(codec)
    if wanted in (None, now) and (now != "none" or codec is STRINGS or codec is UNQUANTIZED.get(dtype)):
        return tensor
    if not (target := _DTYPE_OF_KIND.get(codecs.kind_of(dtype))):
        if tensor.dtype.kind not in "OSUT":
            raise Error(f"tensor {tensor.name!r}: TensorFlow.js cannot hold {dtype} values")
        return tensor.replaced(STRINGS, STRINGS.encode(codecs.cast(tensor.array(), STRINGS.dtype, tensor.name)))
    if wanted in tfjs.QUANTIZATIONS and target == "float32":
        return _quantized(tensor, wanted)
    if wanted in tfjs.QUANTIZATIONS and now != "none":
        return tensor
    if wanted is None and dtype == "float16":
        return _quantized(tensor, "float16")
    if target in ("float32", "complex64") and tensor.dtype.itemsize > tfjs.DTYPES[target]:
        _require_exact(tensor, target)
    return tensor.encoded(UNQUANTIZED[target])


def _each_part(tensor: Tensor, work: Callable[[Array], object]) -> None:
    threads.spread(lambda part: work(part[1]()), tensor.parts())


def _require_exact(tensor: Tensor, target: str) -> None:
    def check(values: Array) -> None:
        if not np.array_equal(codecs.cast(values, np.dtype(target), tensor.name), values, equal_nan=True):
            cause = f"TensorFlow.js has no {tensor.codec.dtype_name}, and {target} would change its values"
            raise CastError(f"tensor {tensor.name!r}: {cause}; to round them, pass `dtype={target!r}`")

    _each_part(tensor, check)


def _quantized(tensor: Tensor, kind: str) -> Tensor:
    if kind == "float16":
        return tensor.replaced(HALVES, tensor.encoded(codecs.plain("float16")).payload)
    ends: list[float] = []

    def measure(values: Array) -> None:
        singles = codecs.cast(values, _SINGLE.dtype, tensor.name)
        ends.extend((float(singles.min()), float(singles.max())))

    _each_part(tensor, measure)
    if all(map(math.isfinite, ends)):
        codec = Affine.fitted(kind, min(ends, default=0.0), max(ends, default=0.0))
        if max(-codec.minimum, codec.maximum) < _OVERFLOWS:
            return tensor.encoded(codec)
    cause = f"{kind} codes cannot stand for NaN, infinity or a range that wide"
    raise CastError(f"tensor {tensor.name!r}: {cause}; quantize it as 'float16' or 'none'")


def assigned(new: Tensor, old: Tensor | None) -> Tensor:
    """How a new value is held. In place of `old` it keeps that one's shape, dtype and kind of quantization."""
    if old is None:
        new = _stored(new, None)
        return new.replaced(new.codec, fields.joined(new.payload))
    if new.shape != old.shape:
        raise Error(f"tensor {old.name!r} has the shape {old.shape}; got {new.shape}. To change that, delete it first")
    return _replacement(old, codecs.cast(new.array(), old.dtype, old.name))


def _replacement(old: Tensor, array: Array) -> Tensor:
    """`old` with new values, quantized as it was. Integers that its codes cannot hold exactly are stored plain."""
    codec, kind = old.codec, quantization_of(old.codec)
    if isinstance(codec, Affine) and np.isfinite(array).all():
        shifted = [Affine(kind, "int32", int(array.min()), 1)] if array.size and codec.dtype_name == "int32" else []
        for candidate in (codec, *shifted):
            raw = memoryview(candidate.encode(array))
            if np.array_equal(candidate.decode(raw, old.shape), array):
                return old.replaced(candidate, raw)
    new = _stored(Tensor.of(old.name, array), kind)
    return old.replaced(new.codec, fields.joined(new.payload))
