"""The options of saving npz."""

from __future__ import annotations

from dataclasses import dataclass

from tensorio.adapter.options import CastOptions, option


@dataclass
class WriteOptions(CastOptions):
    compress: bool | None = option("deflate the members", parse=bool)
