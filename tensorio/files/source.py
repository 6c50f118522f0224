"""Where a model's files come from: a path, a URL, a buffer, a binary file, or a mapping of names to buffers."""

from __future__ import annotations

import copy
import io
import os
import posixpath
import stat
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.files import local, locks, paths, places, ranges
from tensorio.files.local import Access, Stamp
from tensorio.files.ranges import Buffer, File, Snapshot, Stream
from tensorio.host import threads
from tensorio.schemas import fields

if TYPE_CHECKING:
    from tensorio.files.stores import FsspecStore

PathLike: TypeAlias = str | os.PathLike[str]
SourceLike: TypeAlias = PathLike | bytes | bytearray | memoryview | IO[bytes] | Mapping[str, Any]

UNNAMED = "<memory>"
"""The entry's name when the source is a bare buffer or stream."""
HEAD = 4096
"""How many bytes of a file are looked at to tell what it is."""
_FIRST_OF_ENTRY, _FIRST_OF_COMPANION = 1 << 16, 1 << 14
"""The bytes that the first request for a file asks for."""
_DECOMPRESSORS = ("gzip", "bz2", "lzma", "zipfile", "compression.zstd._zstdfile")
"""Modules whose file objects seek backwards by unpacking from the start again."""


class Source:
    """The entry file of a model, and the files beside it. `name in source` tells whether one exists."""

    def __init__(self, source: SourceLike, root: PathLike | None = None, access: Access | None = None) -> None:
        self.root = None if root is None else os.path.abspath(root)
        self.access = access or Access()
        self.entry = UNNAMED
        self.folder: str | None = None
        """The entry's folder as the user named it, links unresolved, if it is on disk."""
        self.files: dict[str, File] = {}
        """What has been opened so far, by normalised name. The entry is first."""
        self.stamps: dict[str, Stamp] = {}
        """The state in which each file on disk was opened, by its absolute path."""
        self.original: Source | None = None
        """For a model that was laid out in memory: the source that it was read from, beside which its settings lie."""
        self._given: dict[str, Any] = {}
        self._shown = ""
        self.store: FsspecStore | None = None
        """The entry's folder, if it lies behind a URL."""
        self._failures: dict[str, FormatError] = {}
        """Why remote files could not be opened, so that they are asked for once."""
        if isinstance(source, str) and source.startswith("file://"):
            from urllib.request import url2pathname

            source = url2pathname(source.removeprefix("file://"))
        if places.is_url(source):
            self.store = places.store_of(source, self.access.storage_options)
            self.entry = self.store.name
            if self.store.ends_in_slash:
                raise FormatError("is a folder", paths.shown(source), kind="unreadable")
            self.files[self.entry] = self._fetch(self.store, self.entry, _FIRST_OF_ENTRY)
        elif isinstance(source, str | os.PathLike):
            self._locate(os.fspath(source))
            self.files[self.entry] = self.trusted(source)
        elif isinstance(source, Mapping):
            if not source:
                raise Error("a mapping as a source needs at least the entry file")
            named = {paths.normal(os.fspath(name)): data for name, data in source.items()}
            self._shown, self.entry = posixpath.split(next(iter(named)))
            prefix = posixpath.join(self._shown, "")
            self._given = {name.removeprefix(prefix): data for name, data in named.items() if name.startswith(prefix)}
            self.file(self.entry)
        else:
            file = self._from_object(source)  # which may find the entry's name
            self.files[self.entry] = file

    def _locate(self, path: str) -> None:
        self._shown, self.entry = os.path.split(path)
        self.folder = self._shown if os.path.isabs(path) else os.path.join(os.getcwd(), self._shown)

    def _from_object(self, source: Any) -> File:
        raw = getattr(source, "raw", source)
        if isinstance(raw, io.FileIO) and source.seekable() and source.tell() == 0:
            return self._from_real_file(source, raw)
        if isinstance(source, io.TextIOBase):
            raise Error("the file is open as text; open it with mode 'rb'")
        try:
            return Buffer(UNNAMED, source)
        except TypeError:
            if not hasattr(source, "read"):
                kinds = "a path, a buffer, a binary file or a mapping"
                raise TypeError(f"a source is {kinds}, not {source!r:.60}") from None
        seeks_cheaply = getattr(source, "seekable", bool)() and type(source).__module__ not in _DECOMPRESSORS
        if not seeks_cheaply or type(source) is io.BytesIO or self.access.in_memory:
            return Snapshot(UNNAMED, source.read())
        position, stream = source.tell(), Stream(UNNAMED, source)
        if stream.size >= ranges.SMALL_FILE:
            return stream
        source.seek(position)
        return Snapshot(UNNAMED, source.read())

    def _from_real_file(self, source: IO[bytes], raw: io.FileIO) -> File:
        """A descriptor of our own, so that the caller may close theirs."""
        source.flush()
        path = os.path.abspath(raw.name) if isinstance(raw.name, str) else None
        if isinstance(raw.name, str):
            self._locate(raw.name)
        os.lseek(raw.fileno(), 0, os.SEEK_SET)  # a buffered file may have read ahead
        if sys.platform == "win32" and path and os.path.isfile(path):  # a duplicate would forbid renaming the file
            descriptor = local.open_for_reading(path)
        else:
            descriptor = local.Descriptor(os.dup(raw.fileno()))
        file, stamp = local.opened(self.label(self.entry), path, descriptor, self.access)
        source.seek(0, os.SEEK_END)  # which makes its buffer agree with the descriptor again
        source.seek(0)
        if path:
            self.stamps[path] = stamp
        return file

    @property
    def data(self) -> fields.Data:
        """The entry's bytes, which for a large file are read as they are used."""
        return self.files[self.entry].data

    @property
    def path(self) -> str | None:
        """The entry's absolute path, if it is on disk."""
        return None if self.folder is None else os.path.join(self.folder, self.entry)

    def head(self, name: str | None = None) -> bytes:
        """The first `HEAD` bytes of the entry, or of another file."""
        return bytes(self.read(self.entry if name is None else name)[:HEAD])

    def address(self) -> str | None:
        """The URL or path at which the model can be opened again. None if it has none, or its files have changed."""
        if self.store is not None:
            return self.store.url_of(self.entry)
        return self.path if self.path and os.path.isfile(self.path) and not self._replaced() else None

    def _replaced(self) -> str | None:
        """The path of a file on disk that is no longer what was opened there."""
        for path, stamp in self.stamps.items():
            try:
                status = os.stat(path)
            except OSError:
                return path
            if stat.S_ISREG(status.st_mode) and Stamp.of(status) != stamp:
                return path
        return None

    def require_one_version(self) -> None:
        """Refuse files that were opened while a save replaced them, since some may be old and others new."""
        if self.path is not None:
            _refuse_half_saved(self.path)
        # In this order: no save was halfway at a moment when each of the files was in its place.
        if path := self._replaced():
            raise _being_saved(path)

    def versions(self) -> dict[str, object]:
        return {name: file.version for name, file in self.files.items()}

    def label(self, name: str) -> str:
        """A file's name as messages show it."""
        return os.path.join(self._shown, name) if self.store is None else self.store.label(name)

    def __contains__(self, name: str) -> bool:
        if name in self.files:
            return True
        if self.store is not None:
            try:
                return paths.stays_inside(name) and bool(self._companion(self.store, paths.normal(name)))
            except FormatError:
                return False
        if self.folder is None:
            return paths.normal(name) in self._given
        return os.path.isfile(os.path.join(self.folder, name))

    def beside(self, name: str) -> list[str]:
        """The names of the files in the folder where the file `name` is, or should be."""
        folder = posixpath.dirname(paths.normal(name))
        if self.folder is None or not paths.stays_inside(name):  # a remote folder is not searched
            return [other for other in self._given if posixpath.dirname(other) == folder and self.store is None]
        try:
            listed = places.listing(os.path.join(self.folder, folder))[0]
        except OSError:
            return []
        return [posixpath.join(folder, os.path.basename(path)) for path in listed]

    def read(self, name: str) -> fields.Data:
        """The bytes of a file that the model names, as `data` gives the entry's."""
        return self.file(name).data

    def file(self, name: str) -> File:
        """A file that the model names. The name is not trusted: see `paths.is_readable`."""
        if name in self.files or (name := paths.normal(name)) in self.files:
            return self.files[name]
        if not (paths.stays_inside(name) if self.folder is None else paths.is_readable(self.folder, name, self.root)):
            way_out = "" if self.folder is None else "; to allow that, pass a wider `root=`"
            raise self.error(f"names the file {name!r}, which lies outside its folder{way_out}")
        if self.store is not None:
            return self.files.setdefault(name, self._companion(self.store, name))
        if len(self.files) == 1 and self.path:
            _refuse_half_saved(self.path)
        if name not in self:
            hint = "; open the model by its path, or as a mapping of its files" if self.entry == UNNAMED else ""
            raise MissingFileError(f"no such file, but {self.entry!r} needs it{hint}", self.label(name))
        if self.folder is not None:
            return self.files.setdefault(name, self._open(os.path.join(self.folder, name), self.label(name)))
        given = self._given[name]
        if isinstance(given, File):
            return self.files.setdefault(name, given)
        return self.files.setdefault(
            name, Buffer(self.label(name), given.encode() if isinstance(given, str) else given)
        )

    def expect(self, names: Sequence[str]) -> None:
        """Say which files are about to be read, so that a remote source can fetch their headers side by side."""
        if self.store is not None:
            from tensorio.files import remote

            threads.spread(self.__contains__, list(dict.fromkeys(names)), remote.AT_ONCE)

    def _companion(self, store: FsspecStore, name: str) -> File:
        if name not in self._given and name not in self._failures:
            try:
                self._given[name] = self._fetch(store, name, _FIRST_OF_COMPANION)
            except FormatError as error:
                self._failures[name] = error.with_traceback(None)
        if name in self._failures:
            raise copy.copy(self._failures[name])
        file: File = self._given[name]
        return file

    def _fetch(self, store: FsspecStore, name: str, first: int) -> File:
        file = store.open(name, first)
        return Buffer(file.label, ranges.whole(file)) if self.access.in_memory else file

    def scheduled(
        self,
        payloads: Iterable[fields.Payload],
        progress: Callable[[int, int], object] | None = None,
        small_first: bool = True,
    ) -> AbstractContextManager[None]:
        """For a job that is about to read these payloads: if they are remote, fetch them ahead, neighbours together.

        With `small_first`, the job takes the small ones before all others. `progress` gets the bytes done and in all.
        """
        if self.store is None:
            return nullcontext()
        from tensorio.files import remote

        return remote.scheduled(payloads, progress, small_first)

    def trusted(self, path: PathLike) -> File:
        """A file that the user named, wherever it lies."""
        shown = os.fspath(path)
        if places.is_url(shown):
            store = places.store_of(shown, self.access.storage_options)
            return self._fetch(store, store.name, _FIRST_OF_COMPANION)
        try:
            return self._open(shown if os.path.isabs(shown) else os.path.join(os.getcwd(), shown), shown)
        except MissingFileError:
            _refuse_half_saved(shown)
            if os.path.exists(shown):  # on Windows, a save moves the old entry aside for a moment
                raise _being_saved(shown) from None
            raise

    def _open(self, path: str, shown: str) -> File:
        try:
            file, self.stamps[path] = local.opened(shown, path, local.open_for_reading(path), self.access)
            return file
        except FileNotFoundError:
            raise MissingFileError("no such file", shown) from None
        except OSError as error:
            raise FormatError(f"cannot be read: {error.strerror}", shown, kind="unreadable") from error

    def reenter(self, name: str) -> None:
        """Make another file the entry, for a model that was opened by one of its companions."""
        self.files = {name: self.file(name)} | self.files
        self.entry = name

    def variant(self, changed: Mapping[str, bytes | File]) -> Source:
        """The same source with other contents for some files, for trying whether that repairs the model."""
        other = copy.copy(self)
        other.files = self.files | {
            name: data if isinstance(data, File) else Snapshot(self.label(name), data) for name, data in changed.items()
        }
        return other

    def joined(self, names: Sequence[str]) -> fields.Data:
        """Several files end to end, without copying."""
        return self.read(names[0]) if len(names) == 1 else fields.Rope(map(self.read, names))

    def error(
        self,
        cause: str,
        name: str | None = None,
        offset: int | None = None,
        field: str | None = None,
        *,
        kind: str = "malformed",
        missing: int = 0,
    ) -> FormatError:
        """An error in the entry or the file `name`."""
        return FormatError(cause, self.label(self.entry if name is None else name), offset, field, kind, missing)

    def close(self) -> None:
        for file in self.files.values():
            file.close()


def _being_saved(path: str) -> FormatError:
    return FormatError("has changed while the model was being opened; open it again", path, kind="changed")


def _refuse_half_saved(path: str) -> None:
    """A journal is that of a save under way if the folder is locked, and otherwise that of one that was killed."""
    if not os.path.lexists(journal := paths.journal_of(path)):
        return
    try:
        with locks.locked(os.path.dirname(path) or os.curdir, wait=False):
            was_killed = os.path.lexists(journal)
    except OSError as error:
        was_killed = not isinstance(error, BlockingIOError)
    if not was_killed:
        raise _being_saved(path)
    cause = "a save of this model was interrupted. The new files are complete: `tensorio recover` puts them in place"
    raise FormatError(cause, path, kind="interrupted-save")
