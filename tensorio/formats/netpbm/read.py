"""From the images of a file to tensors, and what their headers say."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.codecs import Codec, rasters
from tensorio.codecs.strided import BottomUp
from tensorio.schemas import netpbm
from tensorio.tensor import Tensor

_RASTERS = {"P1": rasters.Digits, "P2": rasters.DecimalSamples, "P3": rasters.DecimalSamples, "P4": rasters.BitRows}


def read(reader: Reader, options: object) -> Parsed:
    file = reader.parse(netpbm.File)
    tensors: list[Tensor] = []
    for number, (name, image) in enumerate(zip(names_of(len(file["images"])), file["images"], strict=True)):
        magic, header = image["magic"], image["header"]
        shape = tuple(map(int, netpbm.shape_of(magic, header)))
        size = netpbm.raster_size(magic, header) or len(image["raster"])
        storage = reader.storage(None, image["raster_start"], size)
        tensors.append(Tensor(name, shape, codec_of(magic, header, reader.strict), storage, 0, size, number))
    return Parsed(file, tensors)


def names_of(count: int) -> list[str]:
    return ["image"] if count == 1 else [f"image.{number}" for number in range(count)]


def codec_of(magic: str, header: Any, strict: bool = True) -> Codec:
    if "scale" in header:
        return BottomUp(np.dtype("<f4" if header["scale"].startswith("-") else ">f4"))
    return _RASTERS.get(magic, rasters.Binary)(header.get("maxval", 1), strict)


def facts_of(image: Any) -> dict[str, Any]:
    magic, header = image["magic"], image["header"]
    height, width, depth = (*map(int, netpbm.shape_of(magic, header)), 1)[:3]
    facts: dict[str, Any] = {"magic": magic, "width": width, "height": height, "depth": depth}
    facts |= {"scale": float(header["scale"])} if "scale" in header else {"maxval": int(header.get("maxval", 1))}
    if magic == "P7":
        return facts | {"tupltype": header["tupltype"], "comments": list(header["comments"])}
    gaps = b"\n".join(text for text in (*header.values(), image["delimiter"]) if isinstance(text, bytes))
    comments = [comment[1:].strip().decode("utf-8", "surrogateescape") for comment in re.findall(netpbm.COMMENT, gaps)]
    return facts | {"comments": comments}
