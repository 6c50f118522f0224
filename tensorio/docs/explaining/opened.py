"""Opening a model for `explain`: once, and keeping what was learnt on the way to a fault."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tensorio.adapter import registry
from tensorio.adapter.binding import Binding
from tensorio.adapter.format import parse
from tensorio.adapter.reader import Reader, Reading
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.files.source import Source
from tensorio.model import Model
from tensorio.ops import opening
from tensorio.ops.diagnosis import Diagnosis
from tensorio.schemas import fields
from tensorio.tensor import Storage, Tensor, end_of


class Opened(NamedTuple):
    format: str
    source: Source
    readings: Sequence[Reading]
    error: FormatError | None = None
    tensors: Sequence[Tensor] = ()
    """Of a damaged model, those that its headers list."""
    model: Model | None = None

    @property
    def files(self) -> dict[str, fields.Data]:
        """In the model's order, which is not always that in which they were read."""
        opened = self.source.files
        listed = [name for name in (self.model.files if self.model is not None else ()) if name in opened]
        return {name: opened[name].data for name in [*listed, *opened]}


def by_schema(source: Source, schema: fields.Schema, strict: bool, keywords: Mapping[str, object]) -> Opened:
    # A keyword may have any name, so none is passed to `Reader.parse`, which has some of its own.
    reading = Reading(schema, [source.entry], {"strict": strict, "partial": False, **keywords})
    try:
        compile(schema).parse(source.data, **reading.params)
    except FormatError as error:
        error.file = error.file or source.label(source.entry)
        return Opened("file", source, [reading], error.with_traceback(None))
    return Opened("file", source, [reading])


def by_format(source: Source, name: str | None, strict: bool, options: Mapping[str, object]) -> Opened:
    format = registry.get(name) if name else _recognised(source)
    readers: list[Reader] = []

    def opener(files: Source, strict: bool, header_only: bool) -> Model:
        reader = Reader(files, strict, header_only)
        if files is source:  # and not a copy on which the diagnosis tries a mend
            readers.append(reader)
        return format.model(Binding(format, parse(format, reader, options=options), options))

    try:
        model = opening.diagnosed(source, opener, strict)
    except FormatError as fault:
        error = fault.with_traceback(None)
    else:
        _open_companions(model, source)
        return Opened(format.name, source, readers[0].readings, None, model.binding.parsed.tensors, model)

    # A lenient reading may come further, and place the tensors.
    for header_only in (False, True):
        with suppress(FormatError):
            model = opener(source, False, header_only)
            _open_companions(model, source)
            tensors = [_with_values(tensor, source) for tensor in model.binding.parsed.tensors]
            return Opened(format.name, source, _furthest(readers[0], readers[-1], error), error, tensors, model)
    return Opened(format.name, source, _furthest(readers[0], readers[-1], error), error)


def _recognised(source: Source) -> registry.AnyFormat:
    try:
        return opening.recognise(source)
    except FormatError as symptom:
        raise Diagnosis(source, opening.opener_for(None, {})).of_failure(symptom) from None


def _open_companions(model: Model, source: Source) -> None:
    for name in model.files:
        with suppress(FormatError):  # one that is missing has no bytes to explain
            source.file(name)


def _furthest(strict: Reader, lenient: Reader, error: FormatError) -> list[Reading]:
    """The readings of both. Where both read the same bytes, only a cut is better shown by the lenient one."""
    readings = [*lenient.readings, *strict.readings]
    if error.kind == "truncated":
        readings = [*strict.readings, *lenient.readings]
    return list({(id(each.schema), *each.names, each.start): each for each in readings}.values())


def _with_values(tensor: Tensor, source: Source) -> Tensor:
    """A tensor that only a header gave, with its bytes if they are all there."""
    file = source.files.get(tensor.file or "")
    if tensor.storage.data is not None or file is None or tensor.offset is None or end_of(tensor) > file.size:
        return tensor
    storage = Storage(file.data[tensor.offset : end_of(tensor)], tensor.file, tensor.offset, origin=file)
    return Tensor(tensor.name, tensor.shape, tensor.codec, storage)
