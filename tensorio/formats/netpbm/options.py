"""The options of saving Netpbm images."""

from __future__ import annotations

from dataclasses import dataclass

from tensorio.adapter.options import CastOptions, option


@dataclass
class WriteOptions(CastOptions):
    plain: bool | None = option("write the samples as text", parse=bool)
    maxval: int | None = option("the largest value that a sample may have", parse=int, metavar="N")
