"""`Model`: the mapping that users hold, and the ways to make one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import islice
from types import MappingProxyType
from typing import Any, Self, TypeAlias

from tensorio.adapter import checksums, read_back, registry
from tensorio.adapter.binding import Binding, entry_name
from tensorio.adapter.format import Files, parse
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.registry import AnyFormat
from tensorio.codecs import Array
from tensorio.errors import Error, FormatError, MissingFileError, UnknownTensorError, printable
from tensorio.files.local import Access
from tensorio.files.ranges import Composed
from tensorio.files.saving import Progress, Target
from tensorio.files.source import Source
from tensorio.schemas import fields
from tensorio.tensor import Tensor

COLUMNS = ("name", "dtype", "shape", "size", "encoding")
_NOTEBOOK_ROWS = 200


class Model(MutableMapping[str, Array]):
    """A model's tensors by name, in file order. Get one from `tensorio.open`."""

    def __init__(self, binding: Binding) -> None:
        self.format: str = binding.format.name
        self.files: list[str] = binding.parsed.files
        """The relative names of the model's files, the entry first."""
        self.schema: fields.Schema = binding.parsed.schema or binding.format.schema
        """The schema of the entry file."""
        self.strict: bool = binding.parsed.reader.strict
        self.header_only: bool = binding.parsed.reader.header_only
        self._binding: Binding | None = binding
        self.is_edited = False
        """Whether a tensor has been assigned or removed."""
        self._has_roles = self._is_verified = False
        self._metadata: dict[str, Any] | None = None
        """Kept here too, so that it outlasts `close`."""

    @property
    def binding(self) -> Binding:
        """What ties the model to its format and its files. For tensorio's own jobs, and for a format's subclass."""
        if self._binding is None:
            raise Error("the model is closed")
        return self._binding

    def current(self) -> dict[str, Tensor]:
        """`tensors` without the work of finding their roles."""
        return self.binding.tensors

    # Reading

    @property
    def container(self) -> Any:
        """What `schema` parsed. Changes to it are saved."""
        if self._binding is None:
            return None
        self._binding.parsed.is_lent = True
        return self._binding.parsed.container

    @container.setter
    def container(self, value: Any) -> None:
        self.binding.parsed.container, self.binding.parsed.is_lent = value, True

    @property
    def metadata(self) -> dict[str, Any]:
        """What the header says about the model. Changes are saved where the format allows; elsewhere saving refuses."""
        if self._metadata is None:
            self._metadata = self.binding.metadata = self.binding.metadata_to_edit()
        return self._metadata

    @metadata.setter
    def metadata(self, value: dict[str, Any]) -> None:
        self._metadata = self.binding.metadata = value

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The description of each tensor."""
        named = self.current()
        if not self._has_roles:
            self.binding.give_roles(named)
            self._has_roles = True
        return MappingProxyType(named)

    def __getitem__(self, name: str) -> Array:
        if not self._is_verified:
            checksums.verify(self.binding.parsed.reader)
            self._is_verified = True
        return self.current()[name].view()

    def __iter__(self) -> Iterator[str]:
        return iter(self.current())

    def __len__(self) -> int:
        return len(self.current())

    def __contains__(self, name: object) -> bool:
        return name in self.current()

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    # Editing and saving

    def __setitem__(self, name: str, values: Any) -> None:
        """Replace a tensor with a copy of `values`. In a graph format they must fit its shape and take its dtype."""
        self.put(self.binding.assigned(name, values))

    def put(self, tensor: Tensor) -> None:
        """Have `tensor`, which is encoded as the format needs it, take the place of its name."""
        self.current()[tensor.name] = tensor
        self.is_edited = True

    def __delitem__(self, name: str) -> None:
        named = self.current()
        if name not in named:
            raise UnknownTensorError(name, named)
        if not self.binding.parsed.weights_only:
            raise Error(f"tensor {name!r} cannot be removed: the {self.format} graph needs it")
        del named[name]
        self.is_edited = True

    def render(self, name: str | None = None, **options: Any) -> Mapping[str, fields.Payload]:
        """The files that `save` would write for an entry called `name`, with no payload read or copied."""
        with self.binding.laid_out(name, options) as files:
            return files

    def to_bytes(self, name: str | None = None, **options: Any) -> dict[str, bytes]:
        """Save to memory. The result is a source that `tensorio.open` takes."""
        with self.binding.laid_out(name, options) as files:
            return {file: bytes(payload) for file, payload in files.items()}

    def save(
        self, path: Target, *, overwrite: bool | None = None, progress: Progress | None = None, **options: Any
    ) -> None:
        """Write the model in its own format, to a path or a binary file. Bytes that no edit touched stay identical.

        By default a model at `path` is replaced but no other file; `overwrite` True or False allows or forbids all.
        `progress` is called with the bytes done and the bytes in all. The other options depend on the format.
        """
        self.binding.require_fitting_name(path)
        write_model(self, path, options, overwrite, progress)

    # Lifetime

    def close(self) -> None:
        """Let go of the files. Arrays that were taken stay valid."""
        if self._binding is not None:
            self._binding.close()
        self._binding = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """A model whose tensors can be edited apart from this one's. The rest is shared."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _binding=self.binding.shared())
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is on disk as it stands pickles as its path; any other as its bytes."""
        binding, source = self.binding, self.binding.source
        files: dict[str, bytes] | None = None
        address = source.address()
        if not (address and (self.header_only or binding.is_as_read())):
            headers = source.files.items() if self.header_only else ()
            files = {name: bytes(file.data) for name, file in headers} or self.to_bytes()
        options = binding.parsed.reopening(dict(binding.parsed.options), files)
        place = (address, source.root, source.access) if files is None else (files, None, Access())
        versions = source.versions() if files is None else {}
        return _reopened, (binding.format, place, self.strict, self.header_only, options, versions)

    def __repr__(self) -> str:
        state = "closed" if self._binding is None else totals(self.current())
        return f"<{self.format} model {self.files[0]!r}: {state}>"

    def _repr_html_(self) -> str:
        from html import escape

        def row(tag: str, texts: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag} style={left}>{escape(text)}</{tag}>' for text in texts)}</tr>"

        left = '"text-align:left"'
        rows = [row("td", cells(tensor)) for tensor in islice(self.current().values(), _NOTEBOOK_ROWS)]
        if len(self) > len(rows):
            rows.append(row("td", [f"and {len(self) - len(rows):,} more"]))
        return f"<table><caption>{escape(repr(self)[1:-1])}</caption>{row('th', [*COLUMNS])}{''.join(rows)}</table>"


Opener: TypeAlias = Callable[[Source, bool, bool], Model]
"""Makes a model of a source, given `strict` and `header_only`, with no diagnosis."""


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
    model: Model = (format.model or Model)(Binding(parsed))
    return model


def model_in_memory(format: str, files: Files, **options: Any) -> Model:
    """The model of files that were just built."""
    source = Source({name: fields.joined(payload) for name, payload in files.items()})
    return model_of(registry.get(format), source, options=options)


def reread(origin: Binding | AnyFormat, files: Files) -> Model:
    """The model of files that have been laid out but not written. `origin` is the model that they are of, if any."""
    if not isinstance(origin, Binding):
        return model_of(origin, Source({name: Composed(name, payload) for name, payload in files.items()}))
    model: Model = (origin.format.model or Model)(Binding(read_back.reparsed(origin.parsed, files)))
    return model


def write_model(
    model: Model,
    target: Target,
    options: Mapping[str, Any],
    overwrite: bool | None,
    progress: Progress | None,
    *others: Parsed,
) -> Files:
    """`Binding.write`, once the option `verify` has accepted the new model."""
    binding = model.binding
    verify, options = options.get("verify"), {key: value for key, value in options.items() if key != "verify"}
    if verify:
        if not callable(verify):
            raise Error("`verify` takes a function of the new model and the old, which may call `tensorio.verify`")
        with type(model)(binding.shared(with_edits=False)) as old, binding.laid_out(entry_name(target), options) as new:
            if not (verdict := verify(reread(binding, new), old)):
                raise Error(f"nothing was written: {verdict}")
    return binding.write(target, options, overwrite, progress, *others)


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


def byte_size(count: float) -> str:
    unit = "B"
    for larger in ("kB", "MB", "GB", "TB"):
        if count >= 999.95:
            count, unit = count / 1000, larger
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def totals(tensors: Mapping[str, Tensor]) -> str:
    values = sum(tensor.size for tensor in tensors.values())
    size = sum(tensor.nbytes for tensor in tensors.values())
    return f"{counted(len(tensors), 'tensor')}, {counted(values, 'value')}, {byte_size(size)}"


def cells(tensor: Tensor) -> list[str]:
    """A tensor's cells under `COLUMNS`."""
    shape = "x".join(map(str, tensor.shape)) or "scalar"
    return [printable(tensor.name), tensor.codec.dtype_name, shape, byte_size(tensor.nbytes), tensor.encoding]
