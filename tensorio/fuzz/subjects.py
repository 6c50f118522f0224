"""What is fuzzed: a format, a schema of the user's, or a real model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from construct import Construct, ConstructError

from tensorio.adapter import checksums, registry
from tensorio.adapter.format import parse
from tensorio.adapter.reader import Reader, Reading
from tensorio.codecs import Array
from tensorio.errors import Error, FormatError
from tensorio.files import paths, ranges
from tensorio.files.source import UNNAMED, Source, SourceLike
from tensorio.fuzz import values
from tensorio.fuzz.choices import EVERYTHING, OutOfSubset, Pick, Quantity, Stretch, Subset, Tape, is_among
from tensorio.fuzz.damage import Fault, Files, Sort, Target, field_places, tensor_places
from tensorio.fuzz.values import SchemaDrawing
from tensorio.model import model_of
from tensorio.ops import opening
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_ATTEMPTS = 300
"""How many models are drawn before a subset is taken to be empty."""
_SCHEMA_FILE = "case.bin"


class Specimen(NamedTuple):
    """A valid model."""

    files: Files
    tensors: Mapping[str, Array]
    labels: Mapping[str, list[str]]
    """Its variants: the labels that it has on each axis."""
    quantities: Mapping[Quantity, int]
    """What a `Stretch` could make large in it."""
    effort: int
    """How many picks it took."""


class FuzzSubject:
    drawn = True
    """Whether its specimens differ, so that they can be made large and shrunk."""

    def specimen(self, pick: Pick, stretch: Stretch | None = None) -> Specimen:
        raise NotImplementedError

    def target(self, specimen: Specimen) -> Target:
        raise NotImplementedError

    def read(self, source: Source) -> None:
        """Raise `Error` if the files break a rule of the format."""
        raise NotImplementedError

    def fault(self, target: Target, pick: Pick, rank: Callable[[Sort], int | None]) -> Fault | None:
        """As `Target.fault`. Where the fault alone does not decide whether a rule is broken, our own reader does."""
        fault = target.fault(pick, rank)
        if fault is None or fault.rule:
            return fault
        try:
            self.read(_source_of(fault.applied(target.files)))
        except Error as error:
            return fault._replace(rule=error.cause if isinstance(error, FormatError) else str(error))
        return fault


class FormatSubject(FuzzSubject):
    def __init__(self, name: str, subset: Subset = EVERYTHING) -> None:
        self.format = registry.get(name)
        self.subset = subset
        if subset.named() or subset.runnable:
            self._check_subset()

    def specimen(self, pick: Pick, stretch: Stretch | None = None) -> Specimen:
        seed = None
        for attempt in range(_ATTEMPTS):
            if attempt == 1:  # one pick stands for all later attempts, which keeps the sequence short
                seed = pick(1 << 32)
            draw = SchemaDrawing(pick if seed is None else Tape(seed + attempt), self.subset, stretch)
            try:
                specimen = self._drawn(draw)
            except OutOfSubset:
                continue
            except (Error, ConstructError):
                if stretch is None:
                    raise
                stretch = None  # the format cannot hold so much, as when a long name outgrows an offset of 16 bits
                continue
            if all(self.subset.allows(axis, label) for axis, labels in specimen.labels.items() for label in labels):
                return specimen
        axes = ", ".join(dict(self.subset.named()))
        raise Error(f"no {self.format.name} model has all that was asked for of {axes}")

    def _drawn(self, draw: SchemaDrawing) -> Specimen:
        files, tensors = self.format.example(draw)
        entry = next(iter(files))
        # These can be told from any model, so a format need not label them.
        evident = {
            "entry": {registry.suffix_of(entry) or entry},
            "dtype": {"object" if array.dtype.hasobject else array.dtype.name for array in tensors.values()},
            "shape": {"empty" if not a.size else "regular" if a.ndim else "scalar" for a in tensors.values()},
        }
        labels = {axis: sorted(labels) for axis, labels in sorted((evident | draw.labels).items()) if labels}
        return Specimen(files, tensors, labels, draw.quantities, draw.spent)

    def _check_subset(self) -> None:
        """Refuse a label that the format does not have, since a misspelt one would narrow the subset unnoticed."""
        known: dict[str, set[str]] = {"text": {"unicode"}}
        for seed in range(_ATTEMPTS):
            draw = SchemaDrawing(Tape(seed), self.subset._replace(ordinary=False, only={}, without={}))
            for axis, labels in [*self._drawn(draw).labels.items(), *draw.offered.items()]:
                known.setdefault(axis, set()).update(labels)
            if self.subset.runnable and not draw.asked_runnable:
                raise Error(f"{self.format.name} models cannot be made runnable; leave out `runnable=True`")
            unknown = [
                (axis, named)
                for axis, named in self.subset.named()
                if not any(is_among(label, [named]) for label in known.get(axis, ()))
            ]
            if not unknown:
                return
        axis, label = min(unknown)
        if axis not in known:
            raise Error(f"{self.format.name} models have no {axis}; they vary in {', '.join(sorted(known))}")
        raise Error(f"no {self.format.name} model has the {axis} {label!r}; there are {', '.join(sorted(known[axis]))}")

    def target(self, specimen: Specimen) -> Target:
        parsed = parse(self.format, reader := Reader(source := _source_of(specimen.files)))
        target = _target_of(specimen.files, reader, parsed.tensors)
        for inner in self.format.inner_files(parsed):
            reading = Reading(inner.schema, [source.entry], {}, within=inner.path)
            target.include(inner, field_places(reading, Source({source.entry: inner.data})))
        return target

    def read(self, source: Source) -> None:
        model = model_of(self.format, source)
        checksums.verify(model.binding.parsed.reader)
        for _ in model.values():  # decoding finds faults too
            pass


class ModelSubject(FormatSubject):
    """A real model. Its weights are read only as they are written out."""

    drawn = False

    def __init__(self, source: SourceLike, format: str | None = None) -> None:
        self.model = opening.open(source, format=format)
        super().__init__(self.model.format)
        checksums.verify(self.model.binding.parsed.reader)  # it will be labelled as valid
        origin = self.model.binding.source
        if outside := [name for name in self.model.files if not paths.stays_inside(name)]:
            raise Error(f"the model's file {outside[0]!r} lies outside its folder, so it cannot be copied for a loader")
        self._files: dict[str, fields.Payload] = {name: origin.read(name) for name in self.model.files}
        if origin.entry == UNNAMED:  # a bare buffer has no name that could be written
            self._files = {"model" + "".join(self.format.suffixes[:1]): origin.data}

    def specimen(self, pick: Pick, stretch: Stretch | None = None) -> Specimen:
        return Specimen(self._files, self.model, {}, {}, 0)

    def target(self, specimen: Specimen) -> Target:
        return self._target

    @cached_property
    def _target(self) -> Target:
        return super().target(self.specimen(Tape()))

    def read(self, source: Source) -> None:
        if sum(map(len, self._files.values())) < ranges.SMALL_FILE:
            super().read(source)
        else:  # to decode all the weights after each fault would take far longer than the loader
            parse(self.format, source)


class SchemaSubject(FuzzSubject):
    def __init__(self, schema: fields.Schema, subset: Subset = EVERYTHING, allow_gaps: bool = False) -> None:
        if subset.named() or subset.runnable:
            raise Error("a subset needs a format; narrow a schema by `overrides` in `fuzz.from_schema`")
        self.schema = schema
        self.subset = subset
        values.probe(schema, {}, subset, {}, allow_gaps)

    def specimen(self, pick: Pick, stretch: Stretch | None = None) -> Specimen:
        value, draw = values.draw_value(pick, self.schema, {}, self.subset, {}, stretch)
        return Specimen({_SCHEMA_FILE: self.schema.build(value)}, {}, {}, draw.quantities, draw.spent)

    def target(self, specimen: Specimen) -> Target:
        reader = Reader(_source_of(specimen.files))
        reader.parse(self.schema)
        return _target_of(specimen.files, reader, guess=True)

    def read(self, source: Source) -> None:
        Reader(source).parse(self.schema)


def _target_of(files: Files, reader: Reader, tensors: Sequence[Tensor] = (), guess: bool = False) -> Target:
    source, seals = reader.source, dict[str, list[fields.Seal]]()
    places = list(tensor_places(tensors, source))
    for reading in reader.readings:
        places += field_places(reading, source, guess)
        for own, covered, digest in checksums.seals_in(reading.schema, reading.data(source), **reading.params):
            own, covered = (range(reading.start + part.start, reading.start + part.stop) for part in (own, covered))
            seals.setdefault(reading.names[0], []).append(fields.Seal(own, covered, digest))
    return Target(files, places, seals)


def subject_of(
    what: fields.Schema | SourceLike, subset: Subset = EVERYTHING, format: str | None = None, allow_gaps: bool = False
) -> FuzzSubject:
    """`what` is a schema, a format's name, `module:name` for either, or any source of a model of `format`."""
    if isinstance(what, str) and format is None and not names_a_path(what):
        named = registry.load(what) if ":" in what else registry.get(what)
        if not isinstance(named, Construct):
            return FormatSubject(named.name, subset)
        what = named
    if isinstance(what, Construct):
        return SchemaSubject(what, subset, allow_gaps)
    if subset != EVERYTHING:
        raise Error("a real model is used as it is; of the subsets, only `faults=` applies to it")
    return ModelSubject(what, format)


def names_a_path(text: str) -> bool:
    """A format's name goes before a file or folder of that name. What is neither is reported as it looks."""
    if text in registry.names():
        return False
    return os.path.exists(text) or "/" in text or "\\" in text or ("." in text and ":" not in text)


def _source_of(files: Files) -> Source:
    return Source(
        {name: ranges.Composed(name, it) if isinstance(it, fields.Rope) else it for name, it in files.items()}
    )
