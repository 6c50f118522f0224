"""From a header to its tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorio import codecs
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.codecs.strided import Fortran
from tensorio.schemas import npy
from tensorio.tensor import Tensor

NAME = "array"


def read(reader: Reader, options: object) -> Parsed:
    file = reader.parse(npy.File)
    header = file["header"]
    storage = reader.storage(None, file["data_start"], npy.data_size(header))
    return Parsed(file, [Tensor(NAME, header["shape"], codec_of(header), storage)])


def codec_of(header: Mapping[str, Any]) -> codecs.Codec:
    dtype = npy.element_type(header["descr"])
    return Fortran(dtype) if header["fortran_order"] and len(header["shape"]) > 1 else codecs.plain(dtype)
