"""NumPy's .npy: one array. The functions here also serve the members of an .npz."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter import registry
from tensorio.adapter.casting import with_dtype
from tensorio.codecs import Array, Codec
from tensorio.codecs.strided import Fortran
from tensorio.errors import Error
from tensorio.model import Example, Files, Model, build
from tensorio.schemas import fields, npy
from tensorio.tensor import Tensor

NAME = "array"


@registry.register
class NpyModel(Model):
    """The one tensor is called `array`. `metadata` has the header's `version`, `descr` and `fortran_order`."""

    format = "npy"
    schema = npy.File
    signature = npy.MAGIC
    weights_only = True

    def _read(self) -> list[Tensor]:
        source = self.source
        self.container = file = source.parse(npy.Header if self.header_only else npy.File, strict=self.strict)
        header, data = file["header"], file.get("data")
        size = npy.data_size(header) if data is None else len(data)
        return [Tensor(NAME, header["shape"], codec_of(header), data, source.entry, file["data_start"], None, size)]

    def _describe(self) -> dict[str, Any]:
        header, version = self.container["header"], f"{self.container['major']}.{self.container['minor']}"
        return {"version": version, "descr": header["descr"], "fortran_order": header["fortran_order"]}

    def _write(self, name: str, *, dtype: Any = None) -> Files:
        tensor = _only(with_dtype(list(self._tensors.values()), dtype))
        return {name: self._built() if tensor is self._stored[0] else file_of(tensor, self.container)}

    @classmethod
    def _create(cls, name: str, tensors: list[Tensor], metadata: Any) -> Files:
        refuse_metadata(metadata)
        return {name: file_of(_only(tensors))}

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        data, array = example(draw)
        return Example({"model.npy": data}, {NAME: array})


def codec_of(header: Any) -> Codec:
    dtype = npy.element_type(header["descr"])
    return Fortran(dtype) if header["fortran_order"] and len(header["shape"]) > 1 else codecs.plain(dtype)


def file_of(tensor: Tensor, old: Any = None) -> fields.Rope:
    """A tensor as a .npy file. The `old` file's header, byte order and element order are kept if they suit it."""
    if old and old["header"]["shape"] == tensor.shape:
        codec = codec_of(old["header"])
        if tensor.dtype == codec.dtype or (not codec.dtype.names and tensor.dtype == codec.dtype.newbyteorder()):
            data = tensor.encoded(codec).payload if codec.unit else codec.encode(tensor.array())
            return build(npy.File, {**old, "data": _scrubbed(data, codec.dtype)})
    fortran = isinstance(tensor.codec, Fortran)
    if tensor.codec.dtype_name in codecs.BITS or not (head := _head(tensor.dtype, fortran, tensor.shape)):
        raise _unnameable(tensor)
    data = tensor.raw if fortran else tensor.encoded(codecs.plain(tensor.dtype)).payload
    return fields.Rope([head, _scrubbed(data, tensor.dtype)])


def example(draw: fields.Draw) -> tuple[bytes, Array]:
    """A file and its array."""
    file = draw.value(npy.Preamble)
    codec = codec_of(file["header"])
    array = codec.decode(memoryview(draw.binary(npy.data_size(file["header"]))), file["header"]["shape"])
    if codecs.kind_of(codec.dtype_name):
        array = draw.array(codec.dtype.newbyteorder("="), array.shape).astype(codec.dtype)
    return bytes(build(npy.File, {**file, "data": codec.encode(array)})), array


def refuse_metadata(metadata: Any) -> None:
    if metadata:
        raise Error("npy and npz have no place for metadata; store it as an array, or save as .safetensors")


def _scrubbed(data: fields.Payload, dtype: codecs.DType) -> fields.Payload:
    """Records with zeros as their padding. numpy's copies leave there whatever the process had in that memory."""
    if not (dtype.names and dtype.itemsize) or (used := _used_bytes(dtype)).all():
        return data

    def masked(part: bytes | memoryview | fields.Deferred) -> memoryview:
        records = np.frombuffer(fields.joined(fields.Rope([part])), np.uint8).reshape(-1, dtype.itemsize)
        return codecs.bytes_of(records * used)

    return fields.Rope(fields.Deferred(len(part), partial(masked, part)) for part in fields.Rope([data]).parts)


def _used_bytes(dtype: codecs.DType) -> Array:
    used = np.full(dtype.base.itemsize, dtype.base.fields is None)
    for member, offset, *_ in (dtype.base.fields or {}).values():
        used[offset : offset + member.itemsize] = _used_bytes(member)
    return np.tile(used, math.prod(dtype.shape))


def _only(tensors: list[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise Error(f"a .npy file holds exactly one tensor, not {len(tensors):,}; save as .npz or .safetensors")
    return tensors[0]


@lru_cache(maxsize=256)
def _head(dtype: codecs.DType, fortran: bool, shape: tuple[int, ...]) -> bytes | None:
    """All that precedes the data, if a header can name the dtype. The layers of a model repeat a few shapes."""
    try:
        descr = dtype.str if dtype.names is None else np.lib.format.drop_metadata(dtype).descr
        if dtype.hasobject or npy.element_type(descr) != dtype:
            return None
    except (ValueError, fields.Malformed):
        return None
    header = {"descr": descr, "fortran_order": fortran, "shape": shape}
    return bytes(build(npy.Header, {"major": npy.lowest_version(header), "header": header}))


def _unnameable(tensor: Tensor) -> Error:
    name = tensor.codec.dtype_name
    if name in codecs.BITS:
        wider = "int8" if codecs.kind_of(name) == "int" else "float32"
        way_out = f"pass dtype={wider!r} (--dtype {wider}), which is exact, or save as .safetensors"
    elif tensor.dtype.hasobject:
        way_out = "that would take a pickle. Give strings a fixed width first, as `array.astype('S')` does"
    else:
        way_out = "give every field one of numpy's own types, and lay the fields out in order"
    return Error(f"tensor {tensor.name!r}: npy cannot hold {name} values; {way_out}")
