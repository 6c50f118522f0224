"""What a format's `read` returns, and what its `write` is given."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

from tensorio.adapter.graph import Graph
from tensorio.adapter.names import unique_names
from tensorio.adapter.reader import Reader
from tensorio.errors import FormatError
from tensorio.files import paths
from tensorio.host.collector import Paused
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_LEAST_BLOCK = 16
"""A codec's unit of fewer values only packs bits, and may end part of the way through a byte."""
_FORM = attrgetter("shape", "codec", "nbytes")


class Parsed:
    """A model as it was read. A format that must remember more, to describe or save it, subclasses this.

    `tensors` are in file order. `files` are the relative names of the model's files; by default, those read.
    """

    reader: Reader
    format: Any
    options: Mapping[str, Any]
    """The `Format`, and the options given for opening. The core sets these three once `read` has returned."""
    is_lent = False
    """Whether the user has had the container, and so may have edited it."""
    schema: fields.Schema | None = None
    """The entry's schema, if it is not the format's usual one."""
    weights_only: bool
    """The format's `weights_only`, unless `read` has set it for this model."""

    def __init__(self, container: Any, tensors: Iterable[Tensor | tuple[Any, ...]], files: Iterable[str] = ()) -> None:
        self.container = container
        self.files = list(files)
        self.tensors = [Tensor(*tensor) if isinstance(tensor, tuple) else tensor for tensor in tensors]
        """The tensors as they were read."""
        self.named: dict[str, Tensor] = {}
        """The same, by their unique names."""

    @cached_property
    def graph(self) -> Graph:
        """What the format's `graph` gives."""
        with Paused():
            graph: Graph = self.format.graph(self)
        return graph

    def fault(self, tensor: Tensor, cause: str) -> FormatError:
        """The error for a tensor whose description is wrong. Override it to point at that description."""
        return self.reader.source.error(f"tensor {tensor.name!r} {cause}", tensor.file, tensor.offset, tensor.name)

    def tied(self) -> Iterable[Sequence[str]]:
        """Each group of names that stand for one tensor, such as a language model's embedding and its head."""
        return ()

    def valueless(self) -> Sequence[str]:
        """The names of tensors that were saved without values, and so are not listed."""
        return ()

    def renaming_fault(self, new_name: Callable[[str], str]) -> str | None:
        """Why a model whose tensors got these names would no longer be whole in its own format, if so."""
        return None

    def reopening(self, options: dict[str, Any], files: Mapping[str, object] | None) -> dict[str, Any]:
        """The read options with which a pickled model is opened again: from its path, or else from `files`."""
        return options

    def settle(self, reader: Reader, format: Any, options: Mapping[str, Any]) -> None:
        """Name the files and the tensors, and refuse a tensor that does not fit its bytes."""
        self.reader, self.format, self.options = reader, format, options
        vars(self).setdefault("weights_only", format.weights_only)
        self.files = list(dict.fromkeys([reader.entry, *(self.files or reader.source.files)]))
        self.named = {tensor.name: tensor for tensor in self.tensors}
        if len(self.named) < len(self.tensors):
            self.named = dict(zip(unique_names([tensor.name for tensor in self.tensors]), self.tensors, strict=True))
            for name, tensor in self.named.items():
                tensor.name = name
        # A model has few different forms, however many tensors it has.
        faults = {form: cause for form in set(map(_FORM, self.tensors)) if (cause := _form_fault(*form))}
        for tensor in self.tensors:
            if faults and (cause := faults.get(_FORM(tensor))):
                raise self.fault(tensor, cause)
            if tensor.start < 0 or tensor.start + tensor.nbytes > tensor.storage.size:
                room = f"outside its {tensor.storage.size:,} bytes of data"
                raise self.fault(tensor, f"has {tensor.nbytes:,} bytes at {tensor.start:,}, {room}")


def _form_fault(shape: tuple[int, ...], codec: Any, nbytes: int) -> str | None:
    if len(shape) > fields.MAX_RANK:
        return f"has {len(shape):,} dimensions; the limit is {fields.MAX_RANK}"
    if shape and min(shape) < 0:
        return f"has the negative shape {list(shape)}"
    if codec.unit and codec.unit[0] >= _LEAST_BLOCK and math.prod(shape) % codec.unit[0]:
        return f"has the shape {list(shape)}, which is no whole number of blocks of {codec.unit[0]}"
    if codec.unit and codec.size(math.prod(shape)) != nbytes:
        return f"has {nbytes:,} bytes, which is not {codec.dtype_name} {list(shape)}"
    # numpy refuses an array whose other dimensions overflow, even if it is empty.
    if math.prod(filter(None, shape)) >> 56:
        return f"has the shape {list(shape)}, which overflows"
    return None


class Changes:
    """The model that is to be written, and how it differs from the one that was read, if there is one."""

    def __init__(
        self,
        tensors: list[Tensor],
        metadata: Callable[[], Mapping[str, Any]] = dict,
        base: Parsed | None = None,
        *,
        metadata_as_read: Mapping[str, Any] | None = None,
        in_place: bool = False,
    ) -> None:
        self.tensors = tensors
        """All of them, in order. One that was not edited is the very object in `base.tensors`."""
        self.metadata_changed = metadata_as_read is not None
        self.metadata_as_read = metadata_as_read or {}
        """If `metadata_changed`: what `describe` gave. An immutable value that was not edited is the same object."""
        self.in_place = in_place
        """Whether the output replaces the entry that was read."""
        self._metadata = metadata
        self._base = base

    @cached_property
    def metadata(self) -> Mapping[str, Any]:
        return self._metadata()

    @cached_property
    def edits(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor that was read and has been replaced, and its replacement."""
        stored = self._base.named if self._base else {}
        return [(stored[new.name], new) for new in self.tensors if stored.get(new.name, new) is not new]

    @cached_property
    def restructured(self) -> bool:
        """Whether tensors were added, removed, moved, or given another shape or dtype."""
        if self._base is None or [tensor.name for tensor in self.tensors] != list(self._base.named):
            return True
        return any((old.shape, old.codec.dtype_name) != (new.shape, new.codec.dtype_name) for old, new in self.edits)

    def with_tensors(self, tensors: list[Tensor]) -> Changes:
        as_read = self.metadata_as_read if self.metadata_changed else None
        return Changes(tensors, self._metadata, self._base, metadata_as_read=as_read, in_place=self.in_place)

    def keeps_names(self, name: str) -> bool:
        """Whether companions keep their names when the entry is saved as `name`. If not, derive them from `name`."""
        return self._base is not None and name == self._base.files[0] and all(map(paths.stays_inside, self._base.files))
