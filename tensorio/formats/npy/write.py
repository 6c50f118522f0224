"""A tensor as a .npy file: under its old header where that suits it, and otherwise as numpy writes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter.casting import with_dtype
from tensorio.adapter.format import Files, build
from tensorio.adapter.options import CastOptions
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.codecs.strided import Fortran
from tensorio.errors import BuildError, Error
from tensorio.formats.npy.read import codec_of
from tensorio.schemas import fields, npy
from tensorio.tensor import Tensor


def write(name: str, changes: Changes, base: Parsed | None, options: CastOptions) -> Files:
    if len(changes.tensors) != 1:
        count = len(changes.tensors)
        raise Error(f"a .npy file holds exactly one tensor, not {count:,}; save as .npz or .safetensors")
    (tensor,) = with_dtype(changes.tensors, options)
    if base is None:
        refuse_metadata(changes.metadata)
        return {name: file_of(tensor)}
    return {name: build(npy.File, base.container) if tensor is base.tensors[0] else file_of(tensor, base.container)}


def file_of(tensor: Tensor, old: Mapping[str, Any] | None = None) -> fields.Rope:
    """A tensor as a .npy file. The `old` file's header, byte order and element order are kept if they suit it."""
    if old and old["header"]["shape"] == tensor.shape:
        codec = codec_of(old["header"])
        if tensor.dtype == codec.dtype or (not codec.dtype.names and tensor.dtype == codec.dtype.newbyteorder()):
            data = tensor.encoded(codec).payload if codec.unit else codec.encode(tensor.array())
            return build(npy.File, {**old, "data": _scrubbed(data, codec.dtype)})
    fortran = isinstance(tensor.codec, Fortran)
    if tensor.codec.dtype_name in codecs.BITS or not (head := _head(tensor.dtype, fortran, tensor.shape)):
        raise _unnameable(tensor)
    data = tensor.payload if fortran else tensor.encoded(codecs.plain(tensor.dtype)).payload
    return fields.Rope([head, _scrubbed(data, tensor.dtype)])


def refuse_metadata(metadata: Mapping[str, Any]) -> None:
    if metadata:
        raise Error("npy and npz have no place for metadata; store it as an array, or save as .safetensors")


def preamble_of(header: Mapping[str, Any]) -> dict[str, Any]:
    """A value of `npy.Preamble` in the lowest version that holds the header, as numpy chooses."""
    for major in (1, 2):
        try:
            build(npy.Preamble, preamble := {"major": major, "header": header})
            return preamble
        except BuildError:  # too long, or not Latin-1
            pass
    return {"major": 3, "header": header}


@lru_cache(maxsize=256)
def _head(dtype: codecs.DType, fortran: bool, shape: tuple[int, ...]) -> bytes | None:
    """All that precedes the data, if a header can name the dtype. The layers of a model repeat a few shapes."""
    try:
        descr = dtype.str if dtype.names is None else np.lib.format.drop_metadata(dtype).descr
        if dtype.hasobject or npy.element_type(descr) != dtype:
            return None
    except (ValueError, fields.Malformed):
        return None
    return bytes(build(npy.Preamble, preamble_of({"descr": descr, "fortran_order": fortran, "shape": shape})))


def _scrubbed(data: fields.Payload, dtype: codecs.DType) -> fields.Payload:
    """Records with zeros as their padding. numpy's copies leave there whatever the process had in that memory."""
    if not (dtype.names and dtype.itemsize) or (used := _used_bytes(dtype)).all():
        return data

    def masked(part: fields.Payload | fields.Deferred) -> memoryview:
        records = np.frombuffer(fields.joined(fields.Rope([part])), np.uint8).reshape(-1, dtype.itemsize)
        return codecs.bytes_of(records * used)

    return fields.Rope(fields.Deferred(len(part), partial(masked, part)) for part in fields.Rope([data]).parts)


def _used_bytes(dtype: codecs.DType) -> codecs.Array:
    used = np.full(dtype.base.itemsize, dtype.base.fields is None)
    for member, offset, *_ in (dtype.base.fields or {}).values():
        used[offset : offset + member.itemsize] = _used_bytes(member)
    return np.tile(used, math.prod(dtype.shape))


def _unnameable(tensor: Tensor) -> Error:
    name = tensor.codec.dtype_name
    if name in codecs.BITS:
        wider = "int8" if codecs.kind_of(name) == "int" else "float32"
        way_out = f"pass dtype={wider!r} (--dtype {wider}), which is exact, or save as .safetensors"
    elif tensor.dtype.hasobject:
        way_out = "that would take a pickle. Give strings a fixed width first, as `array.astype('S')` does"
    else:
        name, way_out = "these records'", "give every field one of numpy's own types, and lay the fields out in order"
    return Error(f"tensor {tensor.name!r}: npy cannot hold {name} values; {way_out}")
