"""From the tables of one model to its constants."""

from __future__ import annotations

import math
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.reader import Reader
from tensorio.codecs import Codec
from tensorio.codecs.offset_strings import OffsetStrings
from tensorio.formats.flatbuffer_files import FlatBuffer
from tensorio.schemas import fields, flatbuffers, tflite
from tensorio.tensor import Row, Storage, Tensor

if TYPE_CHECKING:
    from tensorio.formats.archive.read import Archive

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
        buffers = flatbuffers.Columns.of(self.root, "buffers")
        extents: Extents = buffers["data"]
        outside = buffers.having("offset")
        placed = buffers.subset(outside)
        for index, offset, size in zip(outside, placed["offset"], placed["size"], strict=True):
            if extents[index] is None and offset > tflite.IN_FLATBUFFER:
                extents[index] = offset, size
                if not self.reader.header_only:
                    require_inside(buffers.record(index), "offset", offset, size)
        return [None, *extents[1:]]  # the loader never looks into the first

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
        row = self._by_place.get((subgraph, index))
        return row and Tensor(*row)

    @cached_property
    def _by_place(self) -> dict[tuple[int, int], Row]:
        # Without their sites, which would make a cycle with this part.
        return {(row[6].subgraph, row[6].number): (*row[:6], None) for row in rows(self)}


class Site(NamedTuple):
    """Which tensor of which subgraph a constant is."""

    part: Part
    subgraph: int
    number: int
    scaled: bool = False
    """Whether it was assigned as floats, so that its integers hold only for the scales that were read."""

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


def rows(part: Part) -> list[Row]:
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
        return [row for number in range(len(root["subgraphs"])) for row in _subgraph_rows(part, number, storage)]


def _subgraph_rows(part: Part, subgraph: int, storage: Storage) -> list[Row]:
    tensors, extents = flatbuffers.Columns.of(part.root["subgraphs"][subgraph], "tensors"), part.extents
    buffers = tensors["buffer"]
    if max(buffers, default=0) >= len(extents):
        table = tensors.record(buffers.index(max(buffers)))
        raise table.fault("buffer", f"is {max(buffers):,}, but there are {len(extents):,} buffers")
    places = {index: extent for index, buffer in enumerate(buffers) if (extent := extents[buffer]) and extent[1]}
    storages, sparse = _external(part, tensors, places), set(tensors.having("sparsity"))
    # A sparse tensor of only zeros stores nothing.
    places |= {index: extent for index in sparse - places.keys() if (extent := extents[buffers[index]])}
    indexes = sorted(places)
    constants = tensors.subset(indexes)
    found: list[Row] = []
    for index, name, shape, type in zip(indexes, constants["name"], constants["shape"], constants["type"], strict=True):
        start, size = places[index]
        codec, needed = _form(type, shape)
        if needed != size or index in sparse:
            codec, size = _unusual_form(tensors.record(index), size, part.reader.strict)
        if codec and 0 not in shape:
            name, site = part.prefix + (name or unnamed(subgraph, index)), Site(part, subgraph, index)
            found.append((name, shape, codec, storages.get(index, storage), start, size, site))
    return found


@lru_cache(maxsize=1024)
def _form(type: int, shape: tuple[int, ...]) -> tuple[Codec | None, int | None]:
    """The codec of a tensor of numbers, and the bytes that it takes."""
    if not 0 <= type < len(tflite.DTYPES) or tflite.DTYPES[type] in ("string", *_NO_VALUES):
        return None, None
    codec = codecs.storage(tflite.DTYPES[type])
    is_shape = len(shape) <= fields.MAX_RANK and min(shape, default=0) >= 0
    return codec, codec.size(math.prod(shape)) if is_shape else None


def _unusual_form(table: flatbuffers.Record, size: int, strict: bool) -> tuple[Codec | None, int]:
    """The codec of a tensor whose `size` bytes are not simply its values, and how many of them it uses."""
    type, shape = table["type"], table["shape"]
    if not 0 <= type < len(tflite.DTYPES):
        raise table.fault("type", f"is {type}, which is no tensor type that tensorio knows")
    if len(shape) > fields.MAX_RANK or min(shape, default=0) < 0:
        raise table.fault(
            "shape", f"is {list(shape)!s:.80}, but a constant has up to {fields.MAX_RANK} sizes, none negative"
        )
    codec, needed = _form(type, shape)
    if codec is None or needed is None:
        return _STRINGS if tflite.DTYPES[type] == "string" else None, size
    what = f"{codec.dtype_name} {list(shape)}"
    if "sparsity" in table:
        from tensorio.formats.tflite import sparsity

        count, sparse = sparsity.codec_of(table, codec)
        what, needed, codec = f"its {count:,} {codec.dtype_name} values", codec.size(count), sparse
    cause = f"tensor {table['name']!r} has {size:,} bytes, but {what} would take {needed:,}"
    if size < needed:
        raise table.fault("buffer", cause)
    if strict and not is_padded(size, needed):
        raise table.fault("buffer", cause, kind="surplus-bytes")
    return codec, needed


def is_padded(size: int, needed: int) -> bool:
    """Whether `size` bytes are those `needed` and at most a writer's padding."""
    return size == needed or any(size == placing.aligned(needed, padding) for padding in _PADDINGS)


def _external(part: Part, tensors: flatbuffers.Columns, places: dict[int, placing.Extent]) -> dict[int, Storage]:
    """The storage of each tensor that lies in another file. Each is added to `places`."""
    storages: dict[int, Storage] = {}
    for index in tensors.having("external_buffer"):
        table = tensors.record(index)
        if table["external_buffer"] and index not in places:
            file, piece = slice_of(part, table)
            # Values that a delegate has rearranged mean nothing to us.
            is_plain = piece["packing"] in ("", "unpacked") and piece["length"]
            # An application may supply the file itself, so a lenient reading does without it.
            if is_plain and (part.reader.strict or file in part.source):
                storages[index] = part.reader.storage(file, piece["offset"], piece["length"])
                places[index] = 0, piece["length"]
    return storages


def slice_of(part: Part, table: flatbuffers.Record) -> tuple[str, flatbuffers.Record]:
    groups, piece = part.root["external_buffer_groups"], part.slices.get(table["external_buffer"])
    if piece is None:
        raise table.fault("external_buffer", f"is {table['external_buffer']:,}, the id of no external buffer")
    if piece["group"] >= len(groups):
        raise piece.fault("group", f"is {piece['group']:,}, but there are {len(groups):,} groups")
    return groups[piece["group"]]["name"], piece
