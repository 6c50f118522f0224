"""A checkpoint: one file, or an index and its shards."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensorio.adapter import registry
from tensorio.adapter.format import Scaled
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.codecs import Array
from tensorio.files.source import Source
from tensorio.formats import hub_index
from tensorio.formats.torch.layouts import STREAM_SIGNATURE, Layout, is_tar, layout_of
from tensorio.formats.torch.rows import Lister
from tensorio.schemas import safetensors
from tensorio.schemas import zip as pkzip
from tensorio.tensor import Row, Tensor

_USUAL_FIRST_MEMBER = rb"PK\x03\x04.{26}[^/\0]*/(?:data\.pkl|data/\d|code/|version|byteorder)(?![^\0]{0,200}?\.npy)"
_USUAL_NAME = r"(?:diffusion_)?pytorch_model[\w.-]*\.bin"
_LEAST_END, _MOST_END = 1 << 12, 1 << 17
_MOST_SEARCHED = 1 << 22
"""How much of an archive's directory is searched for `data.pkl`."""


class Checkpoint(Parsed):
    """A tensor's `site` is a `rows.Site`."""

    def __init__(self, layouts: dict[str, Layout], rows: Sequence[Row], index: hub_index.Sharded | None = None) -> None:
        if index:
            super().__init__(index.container, rows, index.files)
            self.schema = safetensors.Index
        else:
            (layout,) = layouts.values()
            super().__init__(layout.container, rows)
            self.schema = layout.schema
        self.layouts = layouts
        """By file name."""
        self.index = index
        self.weights_only = not any(layout.is_script for layout in layouts.values())

    def tied(self) -> list[list[str]]:
        groups = defaultdict(list)
        for tensor in self.tensors:
            groups[tensor.site.file, tensor.site.stem, tensor.site.identity].append(tensor.name)
        return [names for names in groups.values() if len(names) > 1]


def recognises(head: bytes, source: Source) -> bool:
    if re.match(b"%s|%s" % (STREAM_SIGNATURE, _USUAL_FIRST_MEMBER), head, re.DOTALL) or is_tar(head):
        return True
    if head.startswith(pkzip.MEMBER) and b".npy" not in head[:256]:  # zipped again, in any order
        if registry.by_suffix(source.entry) == ["torch"]:
            return True
        start = pkzip.find_directory(source.data)
        return start is not None and b"data.pkl" in bytes(source.data[max(start, 0) : start + _MOST_SEARCHED])
    if re.fullmatch(_USUAL_NAME, source.entry):  # whatever has happened to it, unless it is some other model
        return not any(registry.get(name).recognises(head, source) for name in registry.built_in() if name != "torch")
    shard = hub_index.first_shard(head, source)
    return shard is not None and (shard or source.entry.encode()).lower().endswith(
        (b".bin", b".pt", b".pth", b".bin.index.json")
    )


def read(reader: Reader) -> Checkpoint:
    layouts: dict[str, Layout] = {}

    def read_file(name: str) -> list[Row]:
        layouts[name] = layout = layout_of(reader, name)
        lister = Lister(layout)
        return [row for pickled in layout.pickles for row in lister.rows(pickled)]

    head = reader.source.head()
    is_file = head.startswith((pkzip.MEMBER, b"\x80"))
    if not is_file and (hub_index.names_index(reader.entry) or hub_index.first_shard(head, reader.source) is not None):
        index = hub_index.read(reader, read_file, _ends)
        return Checkpoint(layouts, index.rows, index)
    return Checkpoint(layouts, read_file(reader.entry))


def _ends(size: int) -> list[tuple[int, int]]:
    """Where a file's pickle and directory are likely to lie, within the share of it that listing may fetch."""
    reach = min(max(size // 200, _LEAST_END), _MOST_END)
    return [(0, reach), (max(size - reach, 0), size)]


def scales(parsed: Checkpoint) -> dict[str, Scaled]:
    found = {}
    for name, row in parsed.rows.items():
        if row[-1].linear:
            tensor = Tensor(*row)
            values = Tensor.lazy(name, tensor.shape, np.dtype(np.float32), partial(_dequantized, tensor))
            found[name] = Scaled(values, partial(_step, tensor))
    return found


def _dequantized(tensor: Tensor) -> Array:
    """As torch does it: the difference is rounded to float32, and then the product."""
    scale, zero_point = tensor.site.linear()
    with np.errstate(all="ignore"):
        return np.asarray((tensor.array().real - zero_point).astype(np.float32) * scale)


def _step(tensor: Tensor) -> Array:
    return np.asarray(np.abs(tensor.site.linear().scale))
