"""The options of opening and saving GGUF."""

from __future__ import annotations

from dataclasses import dataclass

from tensorio.adapter.options import Quantize, QuantizeOptions, option, quantize_option
from tensorio.codecs.ggml import QUANTIZABLE


@dataclass
class ReadOptions:
    block_order: str | None = option(
        "the byte order of quantized and BF16 tensors in a big-endian file", choices=("little", "big")
    )


@dataclass
class WriteOptions(QuantizeOptions):
    quantize: Quantize = quantize_option(QUANTIZABLE)
