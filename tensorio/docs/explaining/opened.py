"""Opening a model for `explain`: once, and keeping what was learnt on the way to a fault."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from tensorio.adapter import checksums, registry
from tensorio.adapter.binding import Binding
from tensorio.adapter.format import parse
from tensorio.adapter.reader import Reader, Reading
from tensorio.compiler import compile
from tensorio.errors import FormatError
from tensorio.files.source import Source
from tensorio.model import Model
from tensorio.ops import opening
from tensorio.ops.diagnosis.causes import Diagnosis
from tensorio.schemas import fields
from tensorio.tensor import Storage, Tensor


class Opened(NamedTuple):
    format: str
    source: Source
    readings: Sequence[Reading]
    error: FormatError | None = None
    tensors: Sequence[Tensor] = ()
    """Of a damaged model, those that its headers list."""
    model: Model | None = None
    named: str = ""
    """The file that the user named, which may be a companion."""

    @property
    def files(self) -> dict[str, fields.Data]:
        """In the model's order, which is not always that in which they were read."""
        opened = self.source.files
        listed = [name for name in (self.model.files if self.model is not None else ()) if name in opened]
        return {name: opened[name].data for name in [*listed, *opened]}

    @property
    def faulty_file(self) -> str | None:
        """The file that the error is in. An error has the name that the user gave, which may start with a folder."""
        source, error = self.source, self.error
        return next((name for name in source.files if error and source.label(name) == error.file), None)

    def _joined_with_fault(self) -> tuple[Sequence[str], Sequence[str]]:
        """The files that are read end to end with the faulty one: those up to it, and those after it."""
        if (faulty := self.faulty_file) is None:
            return (), ()
        names = next((each.names for each in self.readings if len(each.names) > 1 and faulty in each.names), [faulty])
        return names[: names.index(faulty) + 1], names[names.index(faulty) + 1 :]

    def starts_around_fault(self) -> dict[str, int]:
        """Where the faulty file starts, and each that a tensor may run into it from, if they are put end to end."""
        names = self._joined_with_fault()[0]
        return dict(zip(names, accumulate((self.source.files[name].size for name in names), initial=0), strict=False))

    def shifted_files(self) -> set[str]:
        """The shards after one that is cut short. Read end to end, all their bytes would be misplaced."""
        return set(self._joined_with_fault()[1]) if self.error and self.error.kind == "truncated" else set()


def by_schema(source: Source, schema: fields.Schema, strict: bool, keywords: Mapping[str, object]) -> Opened:
    # A keyword may have any name, so none is passed to `Reader.parse`, which has some of its own.
    reading = Reading(schema, [source.entry], {"strict": strict, "partial": False, **keywords})
    try:
        compile(schema).parse(source.data, **reading.params)
    except FormatError as error:
        error.file = error.file or source.label(source.entry)
        return Opened("file", source, [reading], error.with_traceback(None))
    return Opened("file", source, [reading], checksums.first_wrong([reading], source))


def by_format(source: Source, name: str | None, strict: bool, options: Mapping[str, object]) -> Opened:
    format = registry.get(name) if name else _recognised(source)
    readers: list[Reader] = []

    def opener(files: Source, strict: bool, header_only: bool) -> Model:
        reader = Reader(files, strict, header_only)
        if files is source:  # and not a copy on which the diagnosis tries a repair
            readers.append(reader)
        return Model(Binding(parse(format, reader, options=options)))

    try:
        model = opening.diagnosed(source, opener, strict)
    except FormatError as fault:
        error = fault.with_traceback(None)
    else:
        _open_companions(model, source)
        wrong = checksums.first_wrong(readers[0].readings, source)
        return Opened(format.name, source, readers[0].readings, wrong, model.binding.parsed.tensors, model)

    if error.kind == "missing-file" and not readers[0].readings:
        raise error  # the file itself may be sound, and nothing says what its bytes are

    # A lenient reading may come further, and place the tensors.
    lenient = None
    for header_only in (False, True):
        if lenient is None:
            with suppress(FormatError):
                lenient = opener(source, False, header_only)
    # Where both have read the same bytes, it is the strict reading that shows the fault.
    both = {(id(each.schema), *each.names, each.start): each for each in [*readers[-1].readings, *readers[0].readings]}
    damaged = Opened(format.name, source, list(both.values()), error, (), lenient)
    if lenient is None:
        return damaged
    _open_companions(lenient, source)
    return damaged._replace(tensors=list(_with_values(lenient.binding.parsed.tensors, damaged)))


def _recognised(source: Source) -> registry.AnyFormat:
    try:
        return opening.recognise(source)
    except FormatError as symptom:
        raise Diagnosis(source, opening.opener_for(None, {})).of_failure(symptom) from None


def _open_companions(model: Model, source: Source) -> None:
    for name in model.files:
        with suppress(FormatError):  # one that is missing has no bytes to explain
            source.file(name)


def _with_values(tensors: Sequence[Tensor], damaged: Opened) -> Iterator[Tensor]:
    """Give the tensors that only a header listed their bytes, if those are all there."""
    files, shifted, starts = damaged.source.files, damaged.shifted_files(), damaged.starts_around_fault()
    shards = fields.Rope(files[name].data for name in starts)
    for tensor in tensors:
        name, offset, storage = tensor.file or "", tensor.offset, None
        if name in shifted:
            storage = Storage(None, size=tensor.nbytes)
        elif tensor.storage.data is None and name in files and offset is not None:
            data, start = (shards, starts[name] + offset) if name in starts else (files[name].data, offset)
            if start + tensor.nbytes <= len(data):
                storage = Storage(data[start : start + tensor.nbytes], name, offset)
        yield Tensor(tensor.name, tensor.shape, tensor.codec, storage) if storage else tensor
