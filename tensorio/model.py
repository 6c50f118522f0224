"""`Model`: the mapping that users hold, and the base class of every format's adapter."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse
from operator import attrgetter
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from tensorio import codecs, registry
from tensorio.casting import with_dtype
from tensorio.codecs import Array
from tensorio.collector import Paused
from tensorio.compiler import compile
from tensorio.errors import Error, FormatError
from tensorio.files import paths
from tensorio.files.source import Source
from tensorio.names import Closed, Named, by_unique_name
from tensorio.schemas import fields
from tensorio.snapshots import copied, unchanged
from tensorio.tensor import Role, Tensor, as_array

_NBYTES = attrgetter("nbytes")
T = TypeVar("T")
Files = Mapping[str, fields.Payload]
"""The files of a model by relative name, the entry first."""


class Example(NamedTuple):
    """A generated model: its files, the entry first, and the values that a loader must get from them."""

    files: dict[str, bytes]
    tensors: dict[str, Array]


class Model(MutableMapping[str, Array]):
    """A model's tensors by name, in file order. Get one from `tensorio.open`.

    An adapter sets the class attributes and implements `_read` and `_write`. The other underscored methods that have
    a docstring are its to override too.
    """

    format: ClassVar[str]
    schema: fields.Schema
    """The schema of the entry file."""
    signature: ClassVar[bytes | None] = None
    """A regular expression that matches the start of an entry file."""
    weights_only: ClassVar[bool] = False
    """Whether a file is just named arrays: then `_create` makes one, and tensors can be added, reshaped and removed."""
    metadata_editable: ClassVar[bool] = False
    container: Any
    """What `schema` parsed. Changes to it are saved."""

    def __init__(self, source: Source, *, strict: bool = True, header_only: bool = False, **options: Any) -> None:
        self.strict = strict
        self.header_only = header_only
        self.files: list[str] = []
        """The relative names of the model's files, the entry first."""
        self._options = options
        self._source: Source | None = source
        self._metadata_as_read: dict[str, Any] = {}
        with Paused():
            self._stored = call_with(self._read, f"opening {self.format}", options) if options else self._read()
            self._named = by_unique_name(self._stored)
        self.files = list(dict.fromkeys([source.entry, *(self.files or source.files)]))
        for tensor in self._stored if header_only else ():
            tensor.payload = None
        for tensor in filterfalse(_NBYTES, self._stored):
            if math.prod(filter(None, tensor.shape)) >> 56:
                raise source.error(f"the shape {list(tensor.shape)} overflows", tensor.file, tensor.offset, tensor.name)

    # What an adapter provides

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Whether the entry's content looks like this format."""
        return cls.signature is not None and re.match(cls.signature, source.data, re.DOTALL) is not None

    def _read(self) -> list[Tensor]:
        """Parse `self.source`, set `container`, and list the tensors in file order.

        Keyword-only parameters are options of `tensorio.open`. Set `files` if they are not just those that were read.
        """
        raise NotImplementedError

    def _describe(self) -> dict[str, Any]:
        """The value of `metadata`. Whatever in it is no dict or list must be immutable."""
        return {}

    def _roles(self) -> Mapping[str, Role]:
        """What the model says that its tensors are for, by name."""
        return {}

    def _divisors(self) -> set[str]:
        """The tensors that others are divided by. Infinity is no fault in these: it makes a zero."""
        return set()

    def _verify(self) -> Iterator[FormatError]:
        """The faults that only `check` takes the time to look for, such as a wrong checksum."""
        return iter(())

    def _encode(self, old: Tensor, array: Array) -> Tensor:
        """What takes the place of `old`, unless `weights_only`. `array` is a private copy with its shape and dtype."""
        codec = old.codec.refit(array)
        return old.replaced(codec, codec.encode(array))

    def _write(self, name: str) -> Files:
        """The model with its edits, as an entry called `name` and its companions.

        Keyword-only parameters, such as `dtype`, are options of `save`. By default the edits are laid over the files.
        """
        patches: dict[str | None, list[tuple[int, fields.Payload]]] = {file: [] for file in self.files}
        for old, new in self._edits():
            patches[old.file].append((old.offset or 0, new.payload))
        files = {file: self.source.read(file) for file in self.files[1:]}
        written = {file: fields.patched(data, patches[file]) for file, data in files.items()}
        return {name: fields.patched(self._built(), patches[self.files[0]]), **written}

    @classmethod
    def _cast(cls, tensors: list[Tensor], dtype: Any, metadata: Any) -> list[Tensor]:
        """The tensors that `_create` gets when `dtype` is asked for."""
        return with_dtype(tensors, dtype)

    @classmethod
    def _create(cls, name: str, tensors: list[Tensor], metadata: Any) -> Files:
        """A new model of these tensors. Keyword-only parameters are options of `tensorio.save`."""
        raise Error(
            f"{cls.format} models need a graph, and only weights convert between formats. "
            "To put these weights into an existing model, use `tensorio update`"
        )

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        """A whole, consistent model for the fuzzer. By default: a value of the schema, given drawn arrays."""
        name = "model" + "".join(registry.suffixes(cls.format)[:1])
        model = cls.from_files({name: cls.schema.build(draw.value(cls.schema))})
        arrays = {tensor.name: draw.array(tensor.dtype, tensor.shape) for tensor in model._stored}
        model.update(arrays)
        return Example(model.to_bytes(), arrays)

    # What an adapter can use

    @property
    def source(self) -> Source:
        if self._source is None:
            raise Error("the model is closed")
        return self._source

    @property
    def _tensors(self) -> dict[str, Tensor]:
        """The tensors as they are now. `_stored` lists them as they were read."""
        if self._source is None:
            raise Error("the model is closed")
        return self._named

    def _edits(self) -> list[tuple[Tensor, Tensor]]:
        """Each stored tensor that has been replaced, and its replacement."""
        now = self._tensors
        return [(old, now[old.name]) for old in self._stored if now.get(old.name, old) is not old]

    def _restructured(self) -> bool:
        """Whether tensors were added, removed, moved, or given another shape or dtype."""
        return list(self._tensors) != [tensor.name for tensor in self._stored] or any(
            (old.shape, old.codec.dtype_name) != (new.shape, new.codec.dtype_name) for old, new in self._edits()
        )

    def _metadata_changed(self) -> bool:
        return "metadata" in vars(self) and not unchanged(self.metadata, self._metadata_as_read or self._describe())

    def _keeps_names(self, name: str) -> bool:
        """Whether companions keep their names when the entry is saved as `name`. If not, derive them from `name`."""
        return name == self.files[0] and all(map(paths.stays_inside, self.files))

    def _built(self, container: Any = None) -> fields.Rope:
        """The entry's bytes from `container`, by default the model's own."""
        return build(self.schema, self.container if container is None else container)

    @classmethod
    def from_files(cls, files: Files, **options: Any) -> Self:
        """A model in memory."""
        return cls(Source({name: fields.joined(payload) for name, payload in files.items()}), **options)

    # Reading

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """What the header says about the model. Changes are saved if `metadata_editable`, else saving refuses."""
        self.source  # noqa: B018 - refuses a closed model
        self._metadata_as_read = self._describe()
        try:
            return {key: copied(value) for key, value in self._metadata_as_read.items()}
        except fields.Malformed as error:
            raise self.source.error(str(error), offset=0, field="metadata") from None

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The description of each tensor."""
        if "_has_roles" not in vars(self) and self._tensors:
            for name, role in self._roles().items():
                if name in self._named and len(role.axes) == len(self._named[name].shape):
                    self._named[name].role = role
            self._has_roles = True
        return MappingProxyType(self._tensors)

    def __getitem__(self, name: str) -> Array:
        return self._named[name].array()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    # Editing and saving

    def __setitem__(self, name: str, values: Any) -> None:
        """Replace a tensor with a copy of `values`. In a graph format they must fit its shape and take its dtype."""
        if self.header_only:
            raise Error("a model opened for its header only cannot be edited")
        strings = not self.weights_only and self._tensors[name].codec.dtype_name == "object"
        array = as_array(name, values, object if strings else None).copy()  # as `bytes_`, they would lose final NULs
        if self.weights_only:
            array.flags.writeable = False
            new = Tensor.of(name, array)
            new.site = self._tensors[name].site if name in self else None
        else:
            old = self._tensors[name]
            if array.shape != old.shape:
                raise Error(f"tensor {name!r} has the shape {old.shape}, which the graph needs; got {array.shape}")
            new = self._encode(old, codecs.cast(array, old.dtype, name))
            if isinstance(new.payload, memoryview):
                new.payload = new.payload.toreadonly()
        self._tensors[name] = new

    def __delitem__(self, name: str) -> None:
        self._tensors[name]
        if not self.weights_only:
            raise Error(f"tensor {name!r} cannot be removed: the {self.format} graph needs it")
        del self._tensors[name]

    def render(self, name: str | None = None, **options: Any) -> Files:
        """The files that `save` would write for an entry called `name`, with no payload copied."""
        if self.header_only:
            raise Error("a model opened for its header only cannot be saved")
        if not self.metadata_editable and self._metadata_changed():
            raise Error(f"changes to the metadata of {self.format} models cannot be saved; edit `container` instead")
        with Paused():
            return call_with(self._write, f"saving {self.format}", options, name or self.source.entry)

    def to_bytes(self, name: str | None = None, **options: Any) -> dict[str, bytes]:
        """Save to memory. The result is a source that `tensorio.open` takes."""
        return {file: bytes(payload) for file, payload in self.render(name, **options).items()}

    def save(self, path: Any, *, overwrite: bool | None = None, progress: Any = None, **options: Any) -> None:
        """Write the model in its own format, to a path or a binary file. Bytes that no edit touched stay identical.

        By default a model at `path` is replaced but no other file; `overwrite` True or False allows or forbids all.
        `progress` is called with the bytes done and the bytes in all. The other options depend on the format.
        """
        name = entry_name(path)
        other, suffix = registry.by_suffix(name or "", plugins=False)
        if other not in (None, self.format) and suffix not in registry.VAGUE_SUFFIXES and name != self.files[0]:
            raise Error(f"the name {name!r} says {other} but this model is {self.format}; use `tensorio.convert`")
        self.write_files(path, self.render(name, **options), overwrite, progress, self)

    @classmethod
    def write_files(
        cls, path: Any, files: Files, overwrite: bool | None, progress: Any, origin: Model | None = None
    ) -> None:
        """Write the files of a model of this format, sparing those of the model `origin` that they were made from."""
        from tensorio.files import saving

        folder = origin.source.folder if origin is not None else None
        read = [os.path.join(folder, name) for name in origin.files] if origin is not None and folder else []
        if entry_name(path) and any(paths.same_place(path, companion) for companion in read[1:]):
            raise Error(f"{os.fspath(path)!r} belongs to the model being read; choose another name or folder")

        def owned(existing: str) -> list[str]:
            """The files of the model that is there now, and of `origin` if it was read from there."""
            names = origin.files if origin is not None and read and paths.same_place(existing, read[0]) else []
            with suppress(Error):
                return names + cls(Source(existing), header_only=True, strict=False).files
            return names

        protected = set(map(os.path.realpath, read)) if len(files) > 1 else ()
        saving.write(path, files, overwrite=overwrite, progress=progress, owned=owned, protected=protected)

    # Lifetime

    def close(self) -> None:
        """Let go of the files. Arrays that were taken stay valid."""
        self._source, self.container, self._stored, self._named = None, None, [], Closed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """A model whose tensors can be edited apart from this one's. The rest is shared."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _named=Named(self._tensors))
        return other

    def _is_as_read(self) -> bool:
        """Whether nothing was edited, the container included. Payloads that still view the file are not read."""
        if self._edits() or self._restructured() or self._metadata_changed():
            return False
        data, rebuilt = self.source.data, self._built()
        return len(rebuilt) == len(data) and all(
            (isinstance(part, memoryview) and part.obj is data.obj) or part == bytes(data[start : start + len(part)])
            for start, part in zip(rebuilt.ends, rebuilt.parts, strict=False)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is on disk as it stands pickles as its path; any other as its bytes."""
        source, options = self.source, {"strict": self.strict, "header_only": self.header_only, **self._options}
        if source.is_on_disk() and (self.header_only or self._is_as_read()):
            return _reopen, (type(self), source.path, source.root, options)
        files = {name: bytes(data) for name, data in source.files.items()} if self.header_only else self.to_bytes()
        return _reopen, (type(self), files, None, options)

    def __repr__(self) -> str:
        from tensorio import summary

        return summary.headline(self)

    def _repr_html_(self) -> str:
        from tensorio import summary

        return summary.html_table(self)


def _reopen(adapter: type[Model], source: Any, root: str | None, options: dict[str, Any]) -> Model:
    return adapter(Source(source, root), **options)


def build(schema: fields.Schema, value: Any, /, **params: Any) -> fields.Rope:
    """The bytes of a value, with its payloads left where they are."""
    return compile(schema).stream(value, **params)


def entry_name(target: Any) -> str | None:
    """The file name of a path to write, or None for a stream."""
    return os.path.basename(target) if isinstance(target, str | os.PathLike) else None


def call_with(function: Callable[..., T], job: str, options: Mapping[str, Any], *args: Any) -> T:
    """Call an adapter's method with a user's options, refusing those that it lacks. None stands for "not given"."""
    given = {name: value for name, value in options.items() if value is not None}
    known = function.__kwdefaults__ or {}
    for name in given.keys() - known.keys():
        hint = f"; its options are {', '.join(known)}" if known else ""
        raise Error(f"{job} has no option {name!r}{hint}")
    return function(*args, **given)
