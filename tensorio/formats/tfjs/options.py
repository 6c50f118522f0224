"""The options of opening and saving TensorFlow.js models."""

from __future__ import annotations

from dataclasses import dataclass

from tensorio.adapter.options import Quantize, QuantizeOptions, option, quantize_option, size


@dataclass
class ReadOptions:
    name: str | None = option("which model of a browser's local storage to open")


@dataclass
class WriteOptions(QuantizeOptions):
    shard_size: int | None = option("bytes per file", parse=size, metavar="SIZE")
    quantize: Quantize = quantize_option(("uint8", "uint16", "float16"))
