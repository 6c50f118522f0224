"""`Model`: the mapping that users hold. It keeps their edits, and knows no format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from itertools import islice
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from tensorio.codecs import Array
from tensorio.errors import Error, UnknownTensorError, printable
from tensorio.schemas import fields
from tensorio.tensor import Tensor

if TYPE_CHECKING:
    from tensorio.adapter.binding import Binding
    from tensorio.files.saving import Progress, Target

COLUMNS = ("name", "dtype", "shape", "size", "encoding")
_NOTEBOOK_ROWS = 200


class _Named(dict[str, Tensor]):
    """Tensors by name. An unknown name is an error that suggests the nearest."""

    def __missing__(self, name: str) -> Tensor:
        raise UnknownTensorError(name, self)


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
        self._named = _Named(binding.parsed.named)
        self._has_roles = False

    @property
    def binding(self) -> Binding:
        """What ties the model to its format and its files. For tensorio's own jobs, and for a format's subclass."""
        if self._binding is None:
            raise Error("the model is closed")
        return self._binding

    def current(self) -> dict[str, Tensor]:
        """`tensors` without the work of finding their roles."""
        if self._binding is None:
            raise Error("the model is closed")
        return self._named

    def unedited_rows(self) -> bool:
        return not self.is_edited

    # Reading

    @property
    def container(self) -> Any:
        """What `schema` parsed. Changes to it are saved."""
        return self._binding and self._binding.parsed.container

    @container.setter
    def container(self, value: Any) -> None:
        self.binding.parsed.container = value

    @property
    def metadata(self) -> dict[str, Any]:
        """What the header says about the model. Changes are saved where the format allows; elsewhere saving refuses."""
        if "metadata" not in vars(self):
            vars(self)["metadata"] = self.binding.metadata_to_edit()
        metadata: dict[str, Any] = vars(self)["metadata"]
        return metadata

    @metadata.setter
    def metadata(self, value: dict[str, Any]) -> None:
        vars(self)["metadata"] = value

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The description of each tensor."""
        named = self.current()
        if not self._has_roles:
            self.binding.give_roles(named)
            self._has_roles = True
        return MappingProxyType(named)

    def __getitem__(self, name: str) -> Array:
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
        self.put(self.binding.assigned(self.current(), name, values))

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
        with self.binding.laid_out(self, name, options) as files:
            return files

    def to_bytes(self, name: str | None = None, **options: Any) -> dict[str, bytes]:
        """Save to memory. The result is a source that `tensorio.open` takes."""
        with self.binding.laid_out(self, name, options) as files:
            return {file: bytes(payload) for file, payload in files.items()}

    def save(
        self, path: Target, *, overwrite: bool | None = None, progress: Progress | None = None, **options: Any
    ) -> None:
        """Write the model in its own format, to a path or a binary file. Bytes that no edit touched stay identical.

        By default a model at `path` is replaced but no other file; `overwrite` True or False allows or forbids all.
        `progress` is called with the bytes done and the bytes in all. The other options depend on the format.
        """
        self.binding.save(self, path, options, overwrite, progress)

    # Lifetime

    def close(self) -> None:
        """Let go of the files. Arrays that were taken stay valid."""
        if self._binding is not None:
            self._binding.close()
        self._binding, self._named = None, _Named()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """A model whose tensors can be edited apart from this one's. The rest is shared."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _named=_Named(self.current()), _binding=self.binding.shared())
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that is on disk as it stands pickles as its path; any other as its bytes."""
        return self.binding.pickled(self)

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
