"""Where a model's bytes come from: a path, a buffer, a binary file, or a mapping of names to buffers."""

from __future__ import annotations

import io
import os
import posixpath
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import IO, Any, NamedTuple, TypeAlias

from tensorio.compiler import compile
from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.files import mapping, paths
from tensorio.schemas import fields

PathLike: TypeAlias = str | os.PathLike[str]
SourceLike: TypeAlias = PathLike | bytes | bytearray | memoryview | IO[bytes] | Mapping[str, Any]

UNNAMED = "<memory>"
"""The entry's name when the source is a bare buffer or stream."""


class Reading(NamedTuple):
    """One use of a schema on a model's bytes. `explain` repeats these under the tracer."""

    schema: fields.Schema
    names: Sequence[str]
    """The files whose bytes, end to end, were parsed."""
    params: dict[str, Any]


class Source:
    """The entry file of a model, and the files beside it."""

    def __init__(self, source: SourceLike, root: PathLike | None = None, in_memory: bool = False) -> None:
        self.root = None if root is None else os.path.abspath(root)
        self.in_memory = in_memory
        self.entry = UNNAMED
        self.folder: str | None = None
        """The entry's folder as the user named it, links unresolved, if it is on disk."""
        self.files: dict[str, memoryview] = {}
        """What has been read so far, by normalised name. The entry is first."""
        self.readings: list[Reading] = []
        self._given: dict[str, Any] = {}
        self._shown = ""
        self._statuses: dict[str, os.stat_result] = {}
        if isinstance(source, str | os.PathLike):
            self._locate(os.fspath(source))
            self.files[self.entry] = self.trusted(os.fspath(source))
        elif isinstance(source, Mapping):
            if not source:
                raise Error("a mapping as a source needs at least the entry file")
            named = {paths.normal(os.fspath(name)): data for name, data in source.items()}
            self._shown, self.entry = posixpath.split(next(iter(named)))
            prefix = posixpath.join(self._shown, "")
            self._given = {name.removeprefix(prefix): data for name, data in named.items() if name.startswith(prefix)}
            self.read(self.entry)
        else:
            data = self._from_object(source)  # which may find the entry's name
            self.files[self.entry] = data

    def _locate(self, path: str) -> None:
        self._shown, self.entry = os.path.split(path)
        self.folder = self._shown if os.path.isabs(path) else os.path.join(os.getcwd(), self._shown)

    def _from_object(self, source: Any) -> memoryview:
        raw = getattr(source, "raw", source)
        if isinstance(raw, io.FileIO) and source.seekable() and source.tell() == 0:
            source.flush()
            status = os.fstat(raw.fileno())
            if isinstance(raw.name, str):
                self._locate(raw.name)
                self._statuses[os.path.abspath(raw.name)] = status
            return mapping.map_descriptor(raw.fileno(), status, self.in_memory)
        if isinstance(source, io.TextIOBase):
            raise Error("the file is open as text; open it with mode 'rb'")
        try:
            return mapping.pinned(source)
        except TypeError:
            if not hasattr(source, "read"):
                raise TypeError(
                    f"a source is a path, a buffer, a binary file or a mapping, not {source!r:.60}"
                ) from None
            return mapping.pinned(source.read())

    @property
    def data(self) -> memoryview:
        """The entry's bytes."""
        return self.files[self.entry]

    @property
    def path(self) -> str | None:
        """The entry's absolute path, if it is on disk."""
        return None if self.folder is None else os.path.join(self.folder, self.entry)

    def is_on_disk(self) -> bool:
        """Whether opening `path` again would give the files that were read, none replaced or changed since."""
        try:
            same = all(_stamp(os.stat(path)) == _stamp(status) for path, status in self._statuses.items())
            return same and self.path is not None and os.path.isfile(self.path)
        except OSError:
            return False

    def label(self, name: str) -> str:
        """A file's name as messages show it."""
        return os.path.join(self._shown, name)

    def exists(self, name: str) -> bool:
        if self.folder is None:
            return paths.normal(name) in self._given
        return os.path.isfile(os.path.join(self.folder, name))

    def read(self, name: str) -> memoryview:
        """A file that the model names. The name is not trusted: see `paths.is_readable`."""
        name = paths.normal(name)
        if name in self.files:
            return self.files[name]
        if not (paths.stays_inside(name) if self.folder is None else paths.is_readable(self.folder, name, self.root)):
            cause = f"names the file {name!r}, which lies outside its folder; to allow that, pass a wider root"
            raise self.error(cause)
        if len(self.files) == 1 and self.path:
            self._refuse_half_saved(self.path)
        if not self.exists(name):
            hint = "; open the model by its path, or as a mapping of its files" if self.entry == UNNAMED else ""
            raise MissingFileError(f"no such file, but {self.entry!r} needs it{hint}", self.label(name))
        if self.folder is not None:
            return self.files.setdefault(name, self._map(self.folder, name))
        given = self._given[name]
        return self.files.setdefault(name, mapping.pinned(given.encode() if isinstance(given, str) else given))

    def trusted(self, path: PathLike) -> memoryview:
        """A file that the user named, wherever it lies."""
        try:
            return self._map("", os.fspath(path))
        except MissingFileError:
            self._refuse_half_saved(os.fspath(path))
            raise

    def _map(self, folder: str, name: str) -> memoryview:
        shown = self.label(name) if folder else name
        path = os.path.join(folder, name) if folder or os.path.isabs(name) else os.path.join(os.getcwd(), name)
        try:
            data, self._statuses[path] = mapping.map_path(path, self.in_memory)
            return data
        except FileNotFoundError:
            raise MissingFileError("no such file", shown) from None
        except OSError as error:
            raise FormatError(f"cannot be read: {error.strerror}", shown, kind="unreadable") from error

    def _refuse_half_saved(self, path: str) -> None:
        if os.path.lexists(paths.journal_of(path)):
            cause = "a save of this model is under way or was interrupted. The new files are complete: "
            raise FormatError(cause + "`tensorio recover` puts them in place", path, kind="interrupted-save")

    def reenter(self, name: str) -> None:
        """Make another file the entry, for a model that was opened by one of its companions."""
        self.files = {name: self.read(name)} | self.files
        self.entry = name

    def joined(self, names: Sequence[str]) -> memoryview | fields.Rope:
        """Several files end to end, without copying."""
        return self.read(names[0]) if len(names) == 1 else fields.Rope(map(self.read, names))

    def parse(self, schema: fields.Schema, names: str | Sequence[str] | None = None, /, **params: Any) -> Any:
        """Parse the entry, another file, or several files end to end. An error names the file that it is in."""
        data: memoryview | fields.Rope
        if names is None:
            names, data = [self.entry], self.files[self.entry]
        else:
            given = [names] if isinstance(names, str) else names
            names, data = [paths.normal(name) for name in given], self.joined(given)
        self.readings.append(Reading(schema, names, params))
        try:
            return compile(schema).parse(data, **params)
        except FormatError as error:
            starts = [0, *accumulate(len(self.read(name)) for name in names[:-1])]
            index = bisect_right(starts, error.offset or 0) - 1
            error.file = self.label(paths.normal(names[index]) if names else self.entry)
            error.offset = (error.offset or 0) - starts[index]
            raise

    def error(
        self, cause: str, name: str | None = None, offset: int | None = None, field: str | None = None, **more: Any
    ) -> FormatError:
        """An error in the entry or the file `name`. `more` is `kind` and `missing`."""
        return FormatError(cause, self.label(self.entry if name is None else name), offset, field, **more)

    def offset_of(self, field: str, reading: int = 0) -> int | None:
        """Where a field such as `layers[2].name` starts, for an error found after parsing. Slow."""
        from tensorio.trace import trace

        schema, names, params = self.readings[reading]
        data = self.joined(names)
        inside, root = (f"{field}.", f"{field}["), trace(schema, data, **params)
        # A field of no bytes has no span, and a JSON value has no node.
        places: Iterable[Any] = chain(root.walk(), root.spans(data))
        return next((place.start for place in places if place.path == field or place.path.startswith(inside)), None)

    def field_error(self, cause: str, field: str, reading: int = 0, **more: Any) -> FormatError:
        """An error at a field that parsed but does not agree with the rest. `reading` counts the calls of `parse`."""
        return self.error(cause, self.readings[reading].names[0], self.offset_of(field, reading), field, **more)


def _stamp(status: os.stat_result) -> object:
    return status.st_ino, status.st_size, status.st_mtime_ns
