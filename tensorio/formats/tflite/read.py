"""From a file to its models and their tensors."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from tensorio import schemas
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.errors import FormatError
from tensorio.formats import SUFFIXES
from tensorio.formats.archive import read as archives
from tensorio.formats.archive.read import Archive, Archived
from tensorio.formats.flatbuffer_files import refuse_expansion
from tensorio.formats.tflite import constants
from tensorio.formats.tflite.constants import Part
from tensorio.schemas import fields, tflite
from tensorio.tensor import Tensor

SIGNATURE = rb".{4}" + tflite.File.identifier
_BUNDLE = rb"\0{0,4}PK\x03\x04"
"""Zeros before the first header align its member."""
_TAIL = 512
"""How many of a model's last bytes are searched for the end of an archive."""
_READ_WHOLE = 1 << 20
"""Tables lie scattered among the weights, and one read of so many bytes takes less time than a read for each."""


class TaskBundle(NamedTuple):
    """A ZIP archive, and those of its members that are models or bundles."""

    archive: Archive
    models: dict[Archived, Part | TaskBundle]


def parts_of(item: Part | TaskBundle) -> list[Part]:
    return [item] if isinstance(item, Part) else [part for inner in item.models.values() for part in parts_of(inner)]


class TFLite(Parsed):
    def __init__(self, tensors: Sequence[Tensor], whole: Part | TaskBundle) -> None:
        super().__init__(whole.container if isinstance(whole, Part) else whole.archive.container, tensors)
        self.whole = whole
        self.parts = parts_of(whole)
        if isinstance(whole, TaskBundle):
            self.schema = schemas.zip.File

    @cached_property
    def names(self) -> dict[tuple[Part, int, int], str]:
        """The name of each constant, by its part, subgraph and index."""
        return {tensor.site[:3]: name for name, tensor in self.named.items()}

    def fault(self, tensor: Tensor, cause: str) -> FormatError:
        error: FormatError = tensor.site.part.error(tensor.site.table.fault("shape", f"tensor {tensor.name!r} {cause}"))
        return error


def is_bundle(head: bytes, name: str) -> bool:
    """Whether a file is a ZIP archive that holds models, as far as its name and its first member tell."""
    if not re.match(_BUNDLE, head):
        return False
    return head.startswith(b"\0") or name.lower().endswith(".task") or tflite.File.identifier in head[:_TAIL]


def read(reader: Reader, options: object) -> TFLite:
    source = reader.source
    if len(source.data) <= _READ_WHOLE:
        fields.window_of(source.data, 0, len(source.data))
    is_archive = not re.match(SIGNATURE, head := source.head(), re.DOTALL) and re.match(_BUNDLE, head)
    whole = _bundle(reader, 0, None, (), "") if is_archive else _part(reader, 0, None, (), "")
    if not (parts := parts_of(whole)) and not reader.header_only:
        raise source.error("is a ZIP archive that holds no TensorFlow Lite model", offset=0, kind="unknown-format")
    tensors = [tensor for part in parts for tensor in constants.tensors(part)]
    if not reader.header_only:
        decoded = (tensor.size * tensor.dtype.itemsize for tensor in tensors if not tensor.codec.unit)
        refuse_expansion(source, sum(tensor.nbytes for tensor in tensors) + sum(decoded))
    return TFLite(tensors, whole)


def _part(reader: Reader, start: int, stop: int | None, within: fields.Path, prefix: str) -> Part:
    # The archive comes first, so that `explain` lays the model's fields over what to the archive is only a lead-in.
    archive = _appended(reader, start, stop)
    part = Part(reader, reader.parse(tflite.File, None, start, stop, within=within), start, within, prefix)
    if archive:
        with part.reading():
            # An archive among the last weights is only their values.
            if start + max(sum(extent or ()) for extent in part.extents) <= archive.start:
                part.archive, part.is_whole = archive, True
    return part


def _appended(reader: Reader, start: int, stop: int | None) -> Archive | None:
    """The archive that a model ends in. LiteRT ignores a damaged one, so that is left to `check`."""
    data = reader.source.data[start:stop]
    if schemas.zip.END not in bytes(data[-_TAIL:]):
        return None
    readings = len(reader.readings)
    try:
        archive = None if schemas.zip.find_directory(data) is None else archives.read(reader, None, start, stop)
    except FormatError:
        del reader.readings[readings:]
        return None
    reader.readings[readings:] = [reading._replace(is_optional=True) for reading in reader.readings[readings:]]
    return archive


def _bundle(reader: Reader, start: int, stop: int | None, within: fields.Path, prefix: str) -> TaskBundle:
    archive = archives.read(reader, None, start, stop)
    models: dict[Archived, Part | TaskBundle] = {}
    for member in archive.members:
        is_stored = member.is_readable and member.packed.method == schemas.zip.STORED
        if not is_stored and member.name.lower().endswith(SUFFIXES["tflite"]):
            cause = "is compressed, but MediaPipe reads only stored members; pack the bundle with `zip -0`"
            raise archive.error(member, fields.Malformed(cause, kind="runtime-rule"), member.offset)
        head = bytes(member.packed.data[:_TAIL]) if is_stored else b""
        place = member.start, member.start + member.stored_size, (*within, member.name), f"{prefix}{member.name}/"
        if re.match(SIGNATURE, head, re.DOTALL) or member.name.lower().endswith(".tflite"):
            models[member] = _part(reader, *place)
        elif is_bundle(head, member.name):
            if len(within) >= tflite.MAX_NESTING:
                cause = f"is a bundle within more than the limit of {tflite.MAX_NESTING} others"
                raise archive.error(member, fields.Malformed(cause))
            models[member] = _bundle(reader, *place)
    return TaskBundle(archive, models)
