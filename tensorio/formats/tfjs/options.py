"""The options of opening and saving TensorFlow.js models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tensorio.adapter.options import CastOptions, option, size


def _by_pattern(flags: list[str]) -> dict[str, str]:
    """`--quantize uint8 --quantize '*/bias=none'` as a mapping."""
    rules = [flag.rpartition("=") for flag in flags]
    return {pattern or "*": kind for pattern, _, kind in rules}


@dataclass
class ReadOptions:
    name: str | None = option("which model of a browser's local storage to open")


@dataclass
class WriteOptions(CastOptions):
    shard_size: int | None = option("bytes per file", parse=size, metavar="SIZE")
    quantize: str | Mapping[str, str] | None = option(
        "uint8, uint16, float16 or none, for all tensors or those whose names match; may be repeated",
        metavar="[PATTERN=]TYPE",
        gather=_by_pattern,
    )
    dequantize: bool = option("store quantized tensors as floats", False, parse=bool)
