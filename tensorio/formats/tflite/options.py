"""The options of saving TensorFlow Lite."""

from __future__ import annotations

from dataclasses import dataclass

from tensorio.adapter.options import Quantize, QuantizeOptions, quantize_option

QUANTIZATIONS = ("int8",)


@dataclass
class WriteOptions(QuantizeOptions):
    quantize: Quantize = quantize_option(QUANTIZATIONS)
