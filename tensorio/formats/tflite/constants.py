"""From the tables of one model to its constants."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.reader import Reader
from tensorio.codecs import Codec
from tensorio.codecs.strings import OffsetStrings
from tensorio.formats.archive.read import Archive
from tensorio.formats.flatbuffer_files import FlatBuffer
from tensorio.formats.tflite import sparsity
from tensorio.schemas import fields, flatbuffers, tflite
from tensorio.tensor import Storage, Tensor

Extents = list[placing.Extent | None]

_STRINGS = OffsetStrings()
_NO_VALUES = ("resource", "variant")
_PADDINGS = (4, 8, 16)
"""Writers pad a buffer to a multiple of one of these."""
_MOST_PADDING = 64
"""So many bytes after a model's last object are not worth a word."""


class Part(FlatBuffer):
    """One `.tflite` model: the whole file, or a member of a bundle, whose tensors' names start with `prefix`."""

    def __init__(
        self, reader: Reader, root: flatbuffers.Record, start: int = 0, within: fields.Path = (), prefix: str = ""
    ) -> None:
        super().__init__(reader.source, root, start, within)
        self.reader = reader
        self.container = root
        self.prefix = prefix
        self.archive: Archive | None = None
        """The ZIP archive of labels and other files that follows the model, if any."""

    @cached_property
    def extents(self) -> Extents:
        """Where the bytes of each buffer are, counted from the model's start. None if it has none."""
        extents = [self._extent(buffer) for buffer in self.root["buffers"]]
        return [None, *extents[1:]]  # the loader never looks into the first

    def _extent(self, buffer: flatbuffers.Record) -> placing.Extent | None:
        if "data" in buffer:
            return buffer.extent("data")
        if buffer["offset"] <= tflite.IN_FLATBUFFER:
            return None
        if not self.reader.header_only:
            require_inside(buffer, "offset", buffer["offset"], buffer["size"])
        return buffer["offset"], buffer["size"]

    @cached_property
    def slices(self) -> dict[int, flatbuffers.Record]:
        """The slices of other files, by their ids."""
        return {piece["id"]: piece for piece in self.root["external_buffers"]}

    @property
    def size(self) -> int:
        """The bytes of the model, without its archive."""
        return self.archive.start - self.start if self.archive else self.root.wire.size

    def trailing(self, end: int) -> fields.Data | None:
        """What follows the last bytes that the model names, given the `end` of its FlatBuffer, unless it is padding."""
        stops = [end, *(sum(extent) for extent in self.extents if extent)]
        for subgraph in self.root["subgraphs"]:
            for operator in subgraph["operators"]:
                offset, size = operator["large_custom_options_offset"], operator["large_custom_options_size"]
                if offset > tflite.IN_FLATBUFFER:
                    require_inside(operator, "large_custom_options_offset", offset, size)
                    stops.append(offset + size)
        rest = self.root.wire.data[max(stops) : self.size]
        return rest if len(rest) > _MOST_PADDING or starts_with_archive(rest) else None

    def table(self, subgraph: int, index: int) -> flatbuffers.Record:
        record: flatbuffers.Record = self.root["subgraphs"][subgraph]["tensors"][index]
        return record

    def constant(self, subgraph: int, index: int) -> Tensor | None:
        """A tensor as it was read, if it is a constant."""
        return self._by_place.get((subgraph, index))

    @cached_property
    def _by_place(self) -> dict[tuple[int, int], Tensor]:
        # Without their sites, which would make a cycle with this part.
        return {(tensor.site.subgraph, tensor.site.number): tensor.renamed(tensor.name) for tensor in tensors(self)}


class ConstantSite(NamedTuple):
    """Which tensor of which subgraph a constant is."""

    part: Part
    subgraph: int
    number: int
    scaled: bool = False
    """Whether it was assigned as floats, so that its integers hold only for the scales that were read."""
    scales: tuple[float, ...] = ()
    """The scales that are to replace those of its table."""

    @property
    def table(self) -> flatbuffers.Record:
        return self.part.table(self.subgraph, self.number)


def require_inside(table: flatbuffers.Record, member: str, offset: int, size: int) -> None:
    """Refuse bytes outside the FlatBuffer that also lie outside the model."""
    if (missing := offset + size - table.wire.size) > 0:
        cause = f"has {size:,} bytes at {offset:,}, but the model ends at {table.wire.size:,}"
        raise table.fault(member, cause, kind="truncated", missing=missing)


def starts_with_archive(data: fields.Data) -> bool:
    return bytes(data[:_MOST_PADDING]).lstrip(b"\0").startswith(b"PK")


def unnamed(subgraph: int, index: int) -> str:
    return f"subgraph_{subgraph}/tensor_{index}" if subgraph else f"tensor_{index}"


def tensors(part: Part) -> list[Tensor]:
    """The constants of every subgraph. Empty ones are left out."""
    with part.reading():
        root, extents = part.root, part.extents
        if root["version"] != tflite.VERSION:
            cause = f"is {root['version']:,}, but TensorFlow Lite has only ever loaded {tflite.VERSION}"
            raise root.fault("version", cause, kind="unsupported-version")
        if not root["subgraphs"]:
            raise root.fault("subgraphs", "is empty, but a model has at least one")
        # With only a header, the file may end before the bytes that it describes.
        stops = [sum(extent) for extent in extents if extent] if part.reader.header_only else []
        storage = part.reader.storage(None, part.start, max([root.wire.size, *stops]))
        return [
            tensor for number in range(len(root["subgraphs"])) for tensor in _subgraph_tensors(part, number, storage)
        ]


def _subgraph_tensors(part: Part, subgraph: int, storage: Storage) -> Iterator[Tensor]:
    for index, table in enumerate(part.root["subgraphs"][subgraph]["tensors"]):
        if table["buffer"] >= len(part.extents):
            raise table.fault("buffer", f"is {table['buffer']:,}, but there are {len(part.extents):,} buffers")
        extent = part.extents[table["buffer"]]
        if extent and extent[1]:
            holder, (start, size) = storage, extent
        elif external := _external(part, table):
            holder, start, size = external, 0, external.size
        elif extent and "sparsity" in table:  # a sparse tensor of only zeros stores nothing
            holder, (start, size) = storage, extent
        else:
            continue
        codec, size = _stored_form(table, size, part.reader.strict)
        if codec and 0 not in table["shape"]:
            name = part.prefix + (table["name"] or unnamed(subgraph, index))
            yield Tensor(name, table["shape"], codec, holder, start, size, ConstantSite(part, subgraph, index))


def _stored_form(table: flatbuffers.Record, size: int, strict: bool) -> tuple[Codec | None, int]:
    """The codec of a tensor that has `size` bytes, and how many of them it uses."""
    type, shape = table["type"], table["shape"]
    if not 0 <= type < len(tflite.DTYPES):
        raise table.fault("type", f"is {type}, which is no tensor type that tensorio knows")
    if len(shape) > fields.MAX_RANK or min(shape, default=0) < 0:
        raise table.fault(
            "shape", f"is {list(shape)!s:.80}, but a constant has up to {fields.MAX_RANK} sizes, none negative"
        )
    if tflite.DTYPES[type] in ("string", *_NO_VALUES):
        return _STRINGS if tflite.DTYPES[type] == "string" else None, size
    codec = codecs.storage(tflite.DTYPES[type])
    needed = codec.size(math.prod(shape))
    what = f"{codec.dtype_name} {list(shape)}"
    if "sparsity" in table:
        count, sparse = sparsity.codec_of(table, codec)
        what, needed, codec = f"its {count:,} {codec.dtype_name} values", codec.size(count), sparse
    if size < needed or (strict and not is_padded(size, needed)):
        cause = f"tensor {table['name']!r} has {size:,} bytes, but {what} would take {needed:,}"
        raise table.fault("buffer", cause, kind="malformed" if size < needed else "surplus-bytes")
    return codec, needed


def is_padded(size: int, needed: int) -> bool:
    """Whether `size` bytes are those `needed` and at most a writer's padding."""
    return size == needed or any(size == placing.aligned(needed, padding) for padding in _PADDINGS)


def _external(part: Part, table: flatbuffers.Record) -> Storage | None:
    """The storage of a tensor that lies in another file."""
    if not table["external_buffer"]:
        return None
    file, piece = slice_of(part, table)
    # Values that a delegate has rearranged mean nothing to us.
    is_plain = piece["packing"] in ("", "unpacked") and piece["length"]
    # An application may supply the file itself, so a lenient reading does without it.
    if is_plain and (part.reader.strict or file in part.source):
        return part.reader.storage(file, piece["offset"], piece["length"])
    return None


def slice_of(part: Part, table: flatbuffers.Record) -> tuple[str, flatbuffers.Record]:
    groups, piece = part.root["external_buffer_groups"], part.slices.get(table["external_buffer"])
    if piece is None:
        raise table.fault("external_buffer", f"is {table['external_buffer']:,}, the id of no external buffer")
    if piece["group"] >= len(groups):
        raise piece.fault("group", f"is {piece['group']:,}, but there are {len(groups):,} groups")
    return groups[piece["group"]]["name"], piece
