"""The options of opening and saving ncnn models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorio.adapter.options import CastOptions, option
from tensorio.files.source import SourceLike
from tensorio.schemas import ncnn


@dataclass
class ReadOptions:
    weights: SourceLike | None = option("the .bin, if it is not named like the .param", metavar="FILE")
    custom: Mapping[str, ncnn.notation.Layout] | None = option("the blobs of custom layers, by type", parse=None)


@dataclass
class WriteOptions(CastOptions):
    rounding: str = option("how float16 is rounded", "nearest", choices=("nearest", "pnnx", "truncate"))
    dequantize: bool = option("turn int8 and block-quantized layers into float ones", False, parse=bool)
