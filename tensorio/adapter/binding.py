"""`Binding`: ties a `Model` to its format and its files, and does for it all that needs either."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeAlias

from tensorio.adapter import metadata, registry
from tensorio.adapter.format import Files, build, parse
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.adapter.registry import AnyFormat
from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.files.local import Access
from tensorio.files.ranges import Composed
from tensorio.files.saving import Progress, Target
from tensorio.files.source import Source
from tensorio.model import Model
from tensorio.schemas import fields
from tensorio.tensor import Tensor, as_array

Opener: TypeAlias = Callable[[Source, bool, bool], Model]
"""Makes a model of a source, given `strict` and `header_only`, with no diagnosis."""


class Binding:
    def __init__(self, format: AnyFormat, parsed: Parsed, options: Mapping[str, Any]) -> None:
        self.format = format
        self.parsed = parsed
        self.source = parsed.reader.source
        self.options = options
        self._users = [None]
        """One item for each open model that reads these files. Copies of a model share the list."""

    def shared(self) -> Binding:
        self._users.append(None)
        return copy.copy(self)

    def close(self) -> None:
        self._users.pop()
        if not self._users:
            self.source.close()

    @cached_property
    def _metadata_as_read(self) -> dict[str, Any]:
        return self.format.describe(self.parsed)

    def metadata_to_edit(self) -> dict[str, Any]:
        try:
            return {key: metadata.copied(value) for key, value in self._metadata_as_read.items()}
        except fields.Malformed as error:
            raise self.source.error(str(error), offset=0, field="metadata") from None

    def give_roles(self, tensors: Mapping[str, Tensor]) -> None:
        for name, role in self.format.roles(self.parsed).items() if tensors else ():
            if name in tensors and len(role.axes) == len(tensors[name].shape):
                tensors[name].role = role

    def assigned(self, tensors: Mapping[str, Tensor], name: str, values: Any) -> Tensor:
        """The tensor that holds a copy of `values`, as the format stores it."""
        if self.parsed.reader.header_only:
            raise Error("a model opened for its header only cannot be edited")
        is_fixed = not self.parsed.weights_only
        old = tensors[name] if is_fixed else tensors.get(name)
        strings = old is not None and old.codec.dtype_name == "object" and (is_fixed or not hasattr(values, "dtype"))
        array = as_array(name, values, object if strings else None).copy()  # as `bytes_`, they would lose final NULs
        array.flags.writeable = False
        new = Tensor.of(name, array)
        if old is not None:
            if is_fixed and array.shape != old.shape:
                raise Error(f"tensor {name!r} has the shape {old.shape}, which the graph needs; got {array.shape}")
            new.site = old.site
        return self.format.store(new, old, old.dtype if is_fixed and old is not None else None)

    def changes(self, model: Model, in_place: bool = False) -> Changes:
        edited = vars(model).get("metadata")  # there only if the user has asked for it
        tensors = list(model.current().values())
        if edited is None or metadata.unchanged(edited, self._metadata_as_read):
            return Changes(tensors, lambda: self._metadata_as_read, self.parsed, in_place=in_place)
        return Changes(tensors, lambda: edited, self.parsed, metadata_as_read=self._metadata_as_read, in_place=in_place)

    def _changes_to_save(self, model: Model, in_place: bool = False) -> Changes:
        if model.header_only:
            raise Error("a model opened for its header only cannot be saved")
        changes, format = self.changes(model, in_place), self.format
        if changes.metadata_changed and not format.metadata_editable:
            raise Error(f"changes to the metadata of {format.name} models cannot be saved; edit `container` instead")
        return changes

    def laid_out(self, model: Model, name: str | None, options: Mapping[str, Any]) -> AbstractContextManager[Files]:
        """The files of the model with its edits. Use them within the block, which explains a refused cast."""
        from tensorio.adapter import writing

        changes = self._changes_to_save(model)
        return writing.laid_out(self.format, name or self.source.entry, changes, self.parsed, options)

    def save(
        self,
        model: Model,
        target: Target,
        options: Mapping[str, Any],
        overwrite: bool | None,
        progress: Progress | None,
        *others: Parsed,
    ) -> None:
        """`others` are further models that values are read from, whose files must stay as they are."""
        require_fitting_name(model, target)
        self.write(model, target, options, overwrite, progress, *others)

    def write(
        self,
        model: Model,
        target: Target,
        options: Mapping[str, Any],
        overwrite: bool | None,
        progress: Progress | None,
        *others: Parsed,
    ) -> Files:
        """`save`, whatever the target's name suggests."""
        from tensorio.adapter import replacing, writing

        in_place = replacing.is_entry_of(target, self.parsed)
        name = entry_name(target) or self.source.entry
        if in_place and name.casefold() == model.files[0].casefold():
            name = model.files[0]  # where case is ignored, the companions must not be named anew
        verify, options = options.get("verify"), {key: value for key, value in options.items() if key != "verify"}
        if verify:
            if not callable(verify):
                raise Error("`verify` takes a function of the new model and the old, which may call `tensorio.verify`")
            with self.laid_out(model, name, options) as files, self.format.model(self.shared()) as old:
                if not (verdict := verify(reread(self, files), old)):
                    raise Error(f"nothing was written: {verdict}")
        changes, output = self._changes_to_save(model, in_place), writing.Output(target, overwrite, progress)
        with self.source.scheduled(tensor.payload for tensor in changes.tensors):
            return writing.save(self.format, name, changes, self.parsed, options, output, [self.parsed, *others])

    def pickled(self, model: Model) -> tuple[Any, ...]:
        source = self.source
        files: dict[str, bytes] | None = None
        address = source.address()
        if not (address and (model.header_only or self._is_as_read(model))):
            headers = source.files.items() if model.header_only else ()
            files = {name: bytes(file.data) for name, file in headers} or model.to_bytes()
        options = self.parsed.reopening(dict(self.options), files)
        place = (address, source.root, source.access) if files is None else (files, None, Access())
        versions = source.versions() if files is None else {}
        return _reopened, (self.format, place, model.strict, model.header_only, options, versions)

    def _is_as_read(self, model: Model) -> bool:
        """Whether nothing was edited, the container included. Payloads that still lie in the file are not read."""
        changes = self.changes(model)
        if changes.edits or changes.restructured or changes.metadata_changed:
            return False
        data, rebuilt = self.source.data, build(model.schema, self.parsed.container)
        return len(rebuilt) == len(data) and all(
            _lies_at(part, data, start) for start, part in zip(rebuilt.ends, rebuilt.parts, strict=False)
        )


def _lies_at(part: object, data: fields.Data, start: int) -> bool:
    if isinstance(part, fields.Region) and isinstance(data, fields.Region):
        return part.file is data.file and part.start == start
    if isinstance(part, memoryview) and isinstance(data, memoryview) and part.obj is data.obj:
        return True
    return isinstance(part, bytes | memoryview) and bytes(part) == bytes(data[start : start + len(part)])


def model_of(
    format: AnyFormat,
    source: Source,
    strict: bool = True,
    header_only: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Model:
    """A source as a model of a known format. A fault is raised as it is found, with no search for its cause."""
    try:
        parsed = parse(format, source, strict, header_only, options)
    except FormatError as error:
        if len(source.stamps) > 1 or isinstance(error, MissingFileError):
            source.require_one_version()
        raise
    if len(source.stamps) > 1:
        source.require_one_version()
    return format.model(Binding(format, parsed, options or {}))


def model_in_memory(format: str, files: Files, **options: Any) -> Model:
    """The model of files that were just built."""
    source = Source({name: fields.joined(payload) for name, payload in files.items()})
    return model_of(registry.get(format), source, options=options)


def reread(origin: Binding | AnyFormat, files: Files) -> Model:
    """The model of files that have been laid out but not written. `origin` is the model that they are of, if any."""
    composed = {name: Composed(name, payload) for name, payload in files.items()}
    if not isinstance(origin, Binding):
        return model_of(origin, Source(composed))
    source = Source(composed)
    source.original = origin.source
    return model_of(origin.format, source, options=origin.parsed.reopening(dict(origin.options), composed))


def _reopened(
    format: AnyFormat,
    place: tuple[Any, str | None, Access],
    strict: bool,
    header_only: bool,
    options: dict[str, Any],
    versions: dict[str, object],
) -> Model:
    source = Source(*place)
    model = model_of(format, source, strict, header_only, options)
    for name, version in source.versions().items() if versions else ():
        if versions.get(name, version) != version:
            raise source.error("has changed since the model was pickled", name, kind="changed")
    return model


def require_fitting_name(model: Model, target: Target) -> None:
    """Refuse to write a model, as it is, under a suffix of another format."""
    name = entry_name(target)
    if not name or name == model.files[0] or registry.suffix_of(name) in ("", *registry.VAGUE_SUFFIXES):
        return
    suggested = registry.by_suffix(name)
    if model.format not in suggested:
        raise Error(f"the name {name!r} says {suggested[0]} but this model is {model.format}; use `tensorio.convert`")


def entry_name(target: object) -> str | None:
    """The file name of a path to write, or None for a stream."""
    return os.path.basename(target) if isinstance(target, str | os.PathLike) else None
