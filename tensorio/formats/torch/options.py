"""The options of saving a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass

from tensorio.adapter.options import CastOptions, option, size


@dataclass
class WriteOptions(CastOptions):
    shard_size: int | None = option("bytes per file", parse=size, metavar="SIZE")
