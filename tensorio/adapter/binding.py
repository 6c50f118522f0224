"""`Binding`: a model's format, its files and its edits. `Model` is what users see of it."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from tensorio.adapter import metadata, read_back, registry
from tensorio.adapter.format import Files
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.errors import Error, UnknownTensorError
from tensorio.files.saving import Progress, Target
from tensorio.schemas import fields
from tensorio.tensor import Tensor, as_array


class _Named(dict[str, Tensor]):
    """Tensors by name. An unknown name is an error that suggests the nearest."""

    def __missing__(self, name: str) -> Tensor:
        raise UnknownTensorError(name, self)


class Binding:
    def __init__(self, parsed: Parsed) -> None:
        self.format: registry.AnyFormat = parsed.format
        self.parsed = parsed
        self.source = parsed.reader.source
        self.tensors = _Named(parsed.named)
        """The tensors with the edits."""
        self.metadata: dict[str, Any] | None = None
        """The user's copy of the metadata, once they have asked for it."""
        self._users = [None]
        """One item for each open model that reads these files. Copies of a model share the list."""

    def shared(self, with_edits: bool = True) -> Binding:
        self._users.append(None)
        other = copy.copy(self)
        other.tensors = _Named(self.tensors if with_edits else self.parsed.named)
        other.metadata = self.metadata if with_edits else None
        return other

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

    def assigned(self, name: str, values: Any) -> Tensor:
        """The tensor that holds a copy of `values`, as the format stores it."""
        if self.parsed.reader.header_only:
            raise Error("a model opened for its header only cannot be edited")
        is_fixed = not self.parsed.weights_only
        old = self.tensors[name] if is_fixed else self.tensors.get(name)
        strings = old is not None and old.codec.dtype_name == "object" and (is_fixed or not hasattr(values, "dtype"))
        array = as_array(name, values, object if strings else None).copy()  # as `bytes_`, they would lose final NULs
        array.flags.writeable = False
        new = Tensor.of(name, array)
        if old is not None:
            if is_fixed and array.shape != old.shape:
                raise Error(f"tensor {name!r} has the shape {old.shape}, which the graph needs; got {array.shape}")
            new.site = old.site
        return self.format.store(new, old, old.dtype if is_fixed and old is not None else None)

    def changes(self, in_place: bool = False) -> Changes:
        edited, tensors = self.metadata, list(self.tensors.values())
        if edited is None or metadata.unchanged(edited, self._metadata_as_read):
            return Changes(tensors, lambda: self._metadata_as_read, self.parsed, in_place=in_place)
        return Changes(tensors, lambda: edited, self.parsed, metadata_as_read=self._metadata_as_read, in_place=in_place)

    def _changes_to_save(self, in_place: bool = False) -> Changes:
        if self.parsed.reader.header_only:
            raise Error("a model opened for its header only cannot be saved")
        changes, format = self.changes(in_place), self.format
        if changes.metadata_changed and not format.metadata_editable:
            raise Error(f"changes to the metadata of {format.name} models cannot be saved; edit `container` instead")
        return changes

    def laid_out(self, name: str | None, options: Mapping[str, Any]) -> AbstractContextManager[Files]:
        """The files of the model with its edits. Use them within the block, which explains a refused cast."""
        from tensorio.adapter import writing

        changes = self._changes_to_save()
        return writing.laid_out(self.format, name or self.source.entry, changes, self.parsed, options)

    def write(
        self,
        target: Target,
        options: Mapping[str, Any],
        overwrite: bool | None,
        progress: Progress | None,
        *others: Parsed,
    ) -> Files:
        """Save the model, whatever the target's name suggests. The files of `others` must stay as they are."""
        from tensorio.adapter import replacing, writing

        in_place = replacing.is_entry_of(target, self.parsed)
        name = entry_name(target) or self.source.entry
        if in_place and name.casefold() == self.parsed.files[0].casefold():
            name = self.parsed.files[0]  # where case is ignored, the companions must not be named anew
        changes, output = self._changes_to_save(in_place), writing.Output(target, overwrite, progress)
        with self.source.scheduled(tensor.payload for tensor in changes.tensors):
            return writing.save(self.format, name, changes, self.parsed, options, output, [self.parsed, *others])

    def require_fitting_name(self, target: Target) -> None:
        """Refuse to write the model, as it is, under a suffix of another format."""
        name, format = entry_name(target), self.format.name
        if not name or name == self.parsed.files[0] or registry.suffix_of(name) in ("", *registry.VAGUE_SUFFIXES):
            return
        if format not in (suggested := registry.by_suffix(name)):
            raise Error(f"the name {name!r} says {suggested[0]} but this model is {format}; use `tensorio.convert`")

    def is_as_read(self) -> bool:
        changes = self.changes()
        is_edited = changes.edits or changes.restructured or changes.metadata_changed
        return not (is_edited or read_back.is_container_edited(self.parsed))


def entry_name(target: object) -> str | None:
    """The file name of a path to write, or None for a stream."""
    return os.path.basename(target) if isinstance(target, str | os.PathLike) else None
