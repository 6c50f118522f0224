"""From a header's entries to tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod
from operator import attrgetter
from typing import Any

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.errors import FormatError
from tensorio.formats import hub_index
from tensorio.schemas import safetensors
from tensorio.tensor import Tensor

SIGNATURE = rb".{4}\0{4}\s*\{"
CODECS = {code: codecs.storage(name) for code, name in safetensors.DTYPES.items()}
BITS = {code: codec.size(8) for code, codec in CODECS.items()}
_NARROW = {code for code, bits in BITS.items() if bits < 8}
_EXTENT = attrgetter("start", "nbytes")


class Safetensors(Parsed):
    def __init__(
        self,
        container: Any,
        tensors: Sequence[Tensor],
        shards: dict[str, Any],
        untiled: set[str],
        index: hub_index.Sharded | None = None,
    ) -> None:
        super().__init__(container, tensors, index.files if index else ())
        self.index = index
        self.schema = safetensors.Index if index else safetensors.File
        self.untiled = untiled
        """The files whose tensors leave gaps or share bytes, which only a lenient reading accepts."""
        self._shards = shards

    @property
    def shards(self) -> dict[str, Any]:
        """What each `.safetensors` file parsed to, by name."""
        return self._shards if self.index else {self.files[0]: self.container}

    def fault(self, tensor: Tensor, cause: str) -> FormatError:
        return _fault(self.reader, tensor.file, tensor.name, cause)


def read(reader: Reader, options: object) -> Safetensors:
    source, shards, untiled = reader.source, dict[str, Any](), set[str]()

    def read_file(name: str) -> list[Tensor]:
        shards[name] = reader.parse(safetensors.File, name)
        tensors, are_in_order = _tensors(reader, name, shards[name])
        if not are_in_order:
            tensors.sort(key=_EXTENT)
            if not _are_tiled(reader, name, tensors):
                untiled.add(name)
        return tensors

    head = source.head()
    is_file = re.match(SIGNATURE, head, re.DOTALL)
    if not is_file and (hub_index.names_index(source.entry) or hub_index.first_shard(head, source) is not None):
        index = hub_index.read(reader, read_file)
        return Safetensors(index.container, index.tensors, shards, untiled, index)
    tensors = read_file(source.entry)
    return Safetensors(shards[source.entry], tensors, shards, untiled)


def _tensors(reader: Reader, name: str, file: Any) -> tuple[list[Tensor], bool]:
    """A file's tensors, and whether they simply follow one another."""
    storage = reader.storage(name, file["data_start"], safetensors.data_size(file["header"]))
    tensors, end, are_in_order = [], 0, True
    for key, entry in safetensors.entries_of(file["header"]).items():
        code, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if code in _NARROW and prod(shape) * BITS[code] % 8:
            raise _fault(reader, name, key, f"has {code} values of the shape {shape}, which fill no whole bytes")
        tensors.append(Tensor(key, tuple(shape), CODECS[code], storage, start, stop - start))
        are_in_order = are_in_order and start == end
        end = stop
    return tensors, are_in_order


def _are_tiled(reader: Reader, name: str, tensors: list[Tensor]) -> bool:
    """Whether sorted tensors cover their data exactly. A lenient reading allows gaps, and shared bytes."""
    misplaced = placing.first_misplaced(map(_EXTENT, tensors))
    if misplaced and (reader.strict or placing.overlapping(list(set(map(_EXTENT, tensors))))):
        cause = "overlaps the tensor before it, or leaves a gap after that one"
        raise _fault(reader, name, tensors[misplaced[0]].name, cause)
    return not misplaced


def _fault(reader: Reader, file: str | None, key: str, cause: str) -> FormatError:
    return reader.fault(("header", key), f"tensor {key!r} {cause}", file)


def metadata_of(file: Any) -> dict[str, Any]:
    return file["header"].value.get(safetensors.METADATA) or {}
