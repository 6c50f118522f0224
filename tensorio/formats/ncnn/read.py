"""From a graph and its weights to tensors."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

from tensorio import codecs
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.codecs import Codec
from tensorio.codecs.lookup import Codebook
from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.files import paths, places
from tensorio.files.source import UNNAMED, Source, SourceLike
from tensorio.formats.ncnn import misfits, names
from tensorio.formats.ncnn.layers import Layer, Record, edges_written, layers_of
from tensorio.formats.ncnn.options import ReadOptions
from tensorio.formats.ncnn.plan import BadLayer, Plan, layouts_with
from tensorio.host.collector import Paused
from tensorio.schemas import fields, ncnn
from tensorio.tensor import Storage, Tensor

_TEXT_START = rb"(?:\xef\xbb\xbf)?\s*+%d\s" % ncnn.text.MAGIC
_BINARY_START = ncnn.text.MAGIC.to_bytes(4, "little")
SIGNATURE = b"%s|%s" % (_TEXT_START, re.escape(_BINARY_START))

SINGLE = codecs.plain("float32")
_CODECS: dict[object, Codec] = {
    key: codecs.plain(dtype) for table in (ncnn.weights.DTYPES, ncnn.weights.UNTAGGED) for key, dtype in table.items()
}
"""By a blob's tag or, if it has none, by its storage."""


class _Unknown(Codec):
    """A tagged blob whose tag is not there to be read."""

    name = "unknown"
    dtype_name = "float32"


class Ncnn(Parsed):
    """`container` is the graph, and each tensor's `site` its blob."""

    schema: fields.Schema
    plan: Plan
    weights: Record
    """What the `.bin` parsed to."""
    weights_have_no_path: bool
    """Whether the user gave them as a buffer, a stream or a URL."""

    def layers(self) -> list[Layer]:
        """The graph in the container, which may have been edited, with the tensors that were read."""
        try:
            with Paused():
                pairs = zip(layers_of(self.container), self.plan.layers, strict=True)
                return [layer._replace(tensors=tuple(planned.tensors.values())) for layer, planned in pairs]
        except (fields.Malformed, ValueError) as error:
            raise Error(f"`container` no longer holds the layers that were read: {error}") from None

    def reopening(self, options: dict[str, Any], files: Mapping[str, object] | None) -> dict[str, Any]:
        source = self.reader.source
        if files is not None:  # the weights are among these, wherever they came from
            return options | {"weights": next(iter(list(files)[1:]), None)}
        if self.weights_have_no_path:
            return options | {"weights": bytes(source.read(self.files[1]))}
        if len(self.files) > 1 and source.folder is not None and options.get("weights") is not None:
            return options | {"weights": os.path.join(source.folder, self.files[1])}
        return options


def read(reader: Reader, options: ReadOptions) -> Ncnn:
    source, weights = reader.source, options.weights
    if names.kind_of(source.entry) == names.WEIGHTS and not re.match(SIGNATURE, source.head()):
        if weights is not None or (entry := names.graph_beside(source)) is None:
            cause = "is no ncnn graph. If it is ncnn weights, open their .param, and name them with `weights=`"
            raise source.error(cause, offset=0, kind="missing-file")
        weights = source.entry
        source.reenter(entry)
        name: str | None = weights
    else:
        name = None if weights is None else _adopted(reader, weights)
    head = source.head()
    if head.startswith(_BINARY_START) or (
        names.kind_of(source.entry) == names.BINARY and not re.match(_TEXT_START, head)
    ):
        parsed = _read_as(ncnn.BinaryFile, reader, options, name, reader.strict)
    else:
        parsed = _read_text(reader, options, name)
    if reader.strict:
        _refuse_old_spelling(reader, parsed)
        if (edges := edges_written(parsed.container)) > (stated := parsed.container["edge_count"]):
            raise reader.fault(
                ("edge_count",), f"is {stated:,}, but the layers use {edges:,} edges", kind="wrong-count"
            )
    return parsed


def _path_of(given: SourceLike) -> str | None:
    path = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    return None if path is None or places.is_url(path) else path


def _adopted(reader: Reader, given: SourceLike) -> str:
    """Make the weights that the user gave one of the source's files, and return their name there."""
    source = reader.source
    if (stated := _path_of(given)) is None:
        name = names.weights_to_write(source.entry)
        if name not in source.files:  # a stream can be read only once
            other = Source(given, access=source.access)
            source.files[name] = other.files[other.entry]
            source.stamps |= other.stamps
        return name
    if source.folder is None and stated in source:
        return paths.normal(stated)
    name = path = os.path.abspath(stated)
    with suppress(ValueError):  # no relative name leads to another drive
        name = os.path.relpath(path, source.folder or os.path.dirname(path))
    name = paths.normal(name.replace(os.sep, "/"))
    if name not in source.files and (not reader.header_only or os.path.exists(path)):
        source.files[name] = source.trusted(stated)
    return name


def _read_text(reader: Reader, options: ReadOptions, weights: str | None) -> Ncnn:
    """A text graph as ncnn reads it, unless its layer count is wrong."""
    try:
        parsed = _read_as(ncnn.File, reader, options, weights, reader.strict)
    except FormatError as error:
        if error.kind == "missing-file" or (recounted := _recounted(reader, options, weights)) is None:
            raise
        if not reader.strict:
            return recounted
        stated, found = recounted.container["layer_count"], len(recounted.plan.steps)
        cause = f"is {stated:,}, but the graph has {found:,} layers, and ends with {recounted.plan.layers[-1]}"
        raise reader.fault(("layer_count",), cause, kind="wrong-count") from None
    if not reader.strict and ncnn.text.starts_with_layer(parsed.container["rest"]):
        return _recounted(reader, options, weights) or parsed
    return parsed


def _recounted(reader: Reader, options: ReadOptions, weights: str | None) -> Ncnn | None:
    """The model of all the graph's layers, if `layer_count` says otherwise and they fit the weights exactly."""
    earlier, reader.readings = reader.readings, []
    with suppress(FormatError):
        parsed = _read_as(ncnn.MiscountedFile, reader, options, weights, strict=True)
        file, layers = parsed.container, parsed.container["layers"]
        if layers and len(layers) != file["layer_count"]:
            # A graph that stops within a line, and has fewer edges than it announces too, was cut.
            ends_well = (layers[-1]["end"] and not file["rest"]) or edges_written(file) >= file["edge_count"]
            if ends_well or len(layers) > file["layer_count"]:
                return parsed
    reader.readings = earlier
    return None


def _refuse_old_spelling(reader: Reader, parsed: Ncnn) -> None:
    if (word := parsed.plan.old_spelling) is not None:
        index = next(n for n, layer in enumerate(parsed.container["layers"]) if word in layer["params"].split())
        cause = (
            f"{parsed.plan.layers[index]} has the param {word[:60].decode('ascii', 'replace')!r}. Older releases of "
            "ncnn took a float with a suffix, but current ones refuse it. `strict=False` opens the model"
        )
        raise reader.fault(("layers", index, "params"), cause, kind="runtime-rule")


def _read_as(schema: fields.Schema, reader: Reader, options: ReadOptions, name: str | None, strict: bool) -> Ncnn:
    """`name` is that of the weights, if the user chose them. With `strict`, they must have no surplus."""
    file = reader.parse(schema, partial=False, strict=strict)
    try:
        plan = Plan.of(file, layouts_with(options.custom))
    except BadLayer as error:
        raise reader.fault(("layers", error.index, "params"), str(error)) from None
    name = name or _weights_beside(reader.source, needed=bool(plan.slots))
    weights: Record = {"blobs": [], "surplus": b""}
    if name is not None and not (reader.header_only and name not in reader.source):
        weights = _read_weights(reader, name, plan, strict and not reader.header_only, bool(file.get("rest")))
    parsed = Ncnn(file, _tensors(reader, name, plan, weights["blobs"]) if name else [], [name] if name else [])
    parsed.schema, parsed.plan, parsed.weights = schema, plan, weights
    parsed.weights_have_no_path = options.weights is not None and _path_of(options.weights) is None
    return parsed


def _weights_beside(source: Source, needed: bool) -> str | None:
    candidates = names.weights_for(source.entry)
    if needed and not candidates:
        raise source.error("is named like its own weights; name those with `weights=`", kind="missing-file")
    return next((name for name in candidates if name in source), candidates[0] if needed else None)


def _read_weights(reader: Reader, name: str, plan: Plan, strict: bool, has_rest: bool) -> Record:
    source = reader.source
    try:
        file = source.file(name)
    except MissingFileError as error:
        if source.entry != UNNAMED:
            error.cause += "; if the weights have another name, give it as `weights=`"
        raise
    file.prefetch(_likely_tags(plan, file.size))
    try:
        weights: Record = reader.parse(ncnn.Weights, name, slots=plan.slots, strict=strict)
    except FormatError as error:
        if error.kind in ("truncated", "surplus-bytes"):
            misfits.reword(error, plan, file.data, has_rest)
        raise
    return weights


def _likely_tags(plan: Plan, size: int) -> Iterator[tuple[int, int]]:
    """Where the tags lie if all are the same, which the file's size shows. Only a remote file asks for them."""
    for dtype in ncnn.weights.TAGS:
        *starts, end = accumulate((ncnn.weights.whole_size(slot, dtype) for slot in plan.slots), initial=0)
        if end == size:
            yield from ((start, start + 4) for start, slot in zip(starts, plan.slots, strict=True) if slot.tagged)
            return


def _tensors(reader: Reader, name: str, plan: Plan, blobs: list[Record]) -> list[Tensor]:
    """One tensor per slot. For a header alone, those that are not in the file have no offset."""
    size = blobs[-1]["offset"] + blobs[-1]["size"] if blobs else 0
    storage = reader.storage(name, 0, size)
    if reader.header_only and blobs:
        end = len(reader.source.read(name))
        blobs = [blob for blob in blobs if blob["offset"] < end]
    tensors: list[Tensor] = []
    for key, (declared, shape, _, tagged), blob in zip(plan.names, plan.slots, blobs, strict=False):
        codec = _CODECS.get(blob["tag"] if tagged else declared.storage) or _codebook(blob)
        tensors.append(Tensor(key, shape, codec, storage, blob["offset"], blob["size"], blob))
    for key, slot in zip(plan.names[len(blobs) :], plan.slots[len(blobs) :], strict=True):
        codec = _Unknown() if slot.tagged else _CODECS[slot.blob.storage]
        size = slot.values * codec.dtype.itemsize
        tensors.append(Tensor(key, slot.shape, codec, Storage(None, name, size=size), 0, size, None))
    return tensors


def _codebook(blob: Record) -> Codec:
    return Codebook(fields.joined(blob["codebook"]))
