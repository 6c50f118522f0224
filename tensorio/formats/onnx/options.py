"""The options of opening and saving ONNX."""

from __future__ import annotations

from dataclasses import dataclass

from tensorio.adapter.options import Quantize, QuantizeOptions, option, quantize_option, size
from tensorio.errors import Error

QUANTIZATIONS = ("int8", "int4")
MAX_DENSE_BYTES = 1 << 30
"""How large the sparse tensors of one model may be in all, once they are dense."""
MAX_SHARED_BYTES = 1 << 28
"""How large a model's external tensors may be in all, if that is over `MAX_SHARING` times the size of their files."""
MAX_SHARING = 32


@dataclass
class ReadOptions:
    sparse_limit: int = option(
        "bytes that sparse tensors may take when dense", MAX_DENSE_BYTES, parse=size, metavar="SIZE"
    )
    shared_limit: int = option(
        "bytes that external tensors may take in all", MAX_SHARED_BYTES, parse=size, metavar="SIZE"
    )


@dataclass
class WriteOptions(QuantizeOptions):
    external: str | None = option(
        "where the weights go: into the model (inline), into one file, or into a file each (per-tensor)",
        metavar="inline|one|per-tensor",
    )
    shard_size: int | None = option("bytes per file", parse=size, metavar="SIZE")
    alignment: int | None = option("make external offsets multiples of this", parse=size, metavar="SIZE")
    threshold: int | None = option("tensors of fewer bytes stay in the model", parse=None)
    quantize: Quantize = quantize_option(QUANTIZATIONS)

    def __post_init__(self) -> None:
        if self.external == "inline" and (self.alignment, self.threshold) != (None, None):
            raise Error("`alignment=` and `threshold=` are for external data, not for `external='inline'`")
