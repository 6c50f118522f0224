"""Folders behind URLs, through fsspec: finding the files beside an entry, and asking for ranges of them."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.files import local, paths
from tensorio.files.ranges import File, Snapshot, Stream
from tensorio.files.remote import Remote

T = TypeVar("T")

_MOST_IN_MEMORY = 1 << 24
"""From a server that ignores ranges, a larger file goes to a temporary one."""
_BUFFER = 1 << 23
"""With aiohttp's small default, a transfer is paused and resumed all the time."""
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified")
_DROPPED = "the connection dropped before the bytes had arrived"
_OTHER_BYTES = "the server sends other bytes than were asked for"
_LOG_IN = "access is refused{}; it needs credentials, such as a token in `storage_options`, or they have expired"


class Store:
    """The place of one file or folder, and the folder around it. Names in that folder must stay inside it."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self.options = dict(options or {})
        # Of a chain such as `zip://model.onnx::s3://bucket/a.zip`, the first link with a path names the file.
        found = re.fullmatch(r"(.*?://)(.*?)(::.*)?", url, re.DOTALL)
        assert found
        scheme, path, self._tail = found[1], found[2], found[3] or ""
        self.url = url
        self.ends_in_slash = path.endswith("/")
        folder, slash, name = path.rstrip("/").rpartition("/")
        self.name: str = name
        self._folder = scheme + folder + slash

    def url_of(self, name: str) -> str:
        return self._folder + name + self._tail

    @cached_property
    def _system(self) -> Any:
        try:
            from fsspec.core import url_to_fs  # type: ignore[import-untyped]
        except ImportError:
            raise Error("a URL needs the `remote` extra: pip install 'tensorio-formats[remote]'") from None
        try:
            return url_to_fs(self.url, **self.options)[0]
        except (ImportError, ValueError, TypeError, OSError) as error:  # fsspec names the package that a scheme needs
            raise Error(f"cannot reach {paths.shown(self.url)}: {_without_secrets(error)}") from None

    def _path_of(self, name: str) -> str:
        """A file's path within its file system."""
        return str(self._system._strip_protocol(self._folder.rpartition("::")[2] + name))

    def label(self, name: str) -> str:
        # In a bucket a question mark may be part of a name, but with a key and a value it was meant as a query.
        return paths.shown(self._folder) + re.sub(r"\?[\w-]+=.*", "", name)

    def asking(self, name: str, request: Callable[[], T]) -> T:
        """The result of a request about a file. A failure gets a message of ours, which holds no secret."""
        try:
            return request()
        except Error:
            raise
        except Exception as error:  # each file system has errors of its own
            failure = _failure(error, self.label(name))
        raise failure  # out here, so that it does not carry the first error, and the URL in that

    def is_folder(self) -> bool:
        return self.ends_in_slash or bool(self.asking(self.name, lambda: self._system.isdir(self._path_of(self.name))))

    def listing(self) -> tuple[list[str], list[str]]:
        """The URLs of the files and of the subfolders, if this is a folder."""
        path = self._listed_path()
        found: dict[bool, set[str]] = {False: set(), True: set()}
        for entry in self.asking(self.name, lambda: self._system.ls(path, detail=True)):
            name = self._child(entry["name"].removeprefix(path.rstrip("/")).strip("/"))
            if name not in ("", ".", "..") and "/" not in name:
                is_folder = entry["type"] == "directory"
                found[is_folder].add(self.url_of(f"{self.name}/{name}{'/' if is_folder else ''}"))
        return sorted(found[False]), sorted(found[True])

    def _listed_path(self) -> str:
        return self._path_of(self.name)

    def _child(self, name: str) -> str:
        return name

    def open(self, name: str, first: int) -> File:
        """A file of the folder, of which about the `first` bytes are wanted at once."""
        system, path, label = self._system, self._path_of(name), self.label(name)
        system.invalidate_cache(path)
        file = self.asking(name, lambda: system.open(path, "rb", cache_type="none"))
        if not hasattr(file, "_fetch_range"):  # a member of an archive, or a file in memory
            return Stream(label, file)
        details = self.asking(name, lambda: file.details)
        if details.get("type") == "directory":
            raise FormatError("is a folder", label, kind="unreadable")
        version = _version(details)

        def fetch(start: int, stop: int) -> bytes:
            data: bytes = file._fetch_range(start, stop)
            # S3 is told which version is meant, and refuses another. The others must be asked afterwards.
            if "IfMatch" not in getattr(file, "req_kw", ()):
                system.invalidate_cache(path)
                if _version(system.info(path)) != version:
                    raise remote.changed()
            return data

        remote = Remote(label, file.size, lambda a, b: self.asking(name, lambda: fetch(a, b)), first, version)
        if remote.size:
            remote.window(0, 1)
        return remote


class _WholeFile(Exception):
    """The server has begun to send a large file whole, or will not tell its size."""


class WebStore(Store):
    """HTTP, where one request gives both bytes and size, and each response tells which version it is from."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        address, mark, query = url.partition("#")[0].partition("?")
        super().__init__(address, options)
        # Companions get the entry's query, as in TensorFlow.js: it may be what grants access to the folder.
        self.url, self._tail, self._spelling = url, mark + query, self.name
        self.name = unquote(self.name)
        if not urlsplit(address).path.strip("/"):  # a bare host
            self._folder, self.name, self.ends_in_slash = address.rstrip("/") + "/", "", True
        # A signature covers the URL as it is spelled, so it must not be quoted anew.
        self.options.setdefault("encoded", url.isascii() and " " not in url)

    def url_of(self, name: str) -> str:
        spelled = self._spelling if name == self.name and name else quote(name.lstrip("/"), errors="surrogateescape")
        return self._folder + spelled + self._tail

    def is_folder(self) -> bool:
        if self.ends_in_slash or "." in self.name:
            return self.ends_in_slash
        try:  # servers send the visitor of a folder on to its name with a slash
            return bool(
                self.asking(self.name, lambda: self._system.info(self.url))["url"].partition("?")[0].endswith("/")
            )
        except FormatError:
            return False

    def _listed_path(self) -> str:
        return self.url_of(self.name).removesuffix(self._tail).rstrip("/") + "/"

    def _child(self, name: str) -> str:
        return "" if "?" in name or "#" in name else unquote(name)

    def open(self, name: str, first: int) -> File:
        url, label, first_seen = self.url_of(name), self.label(name), dict[str, Any]()

        def get(start: int, stop: int) -> bytes | memoryview:
            extent: range | None = None

            async def validate(response: Any) -> None:
                nonlocal extent
                extent, state = _state_of(response, label, start)
                if first_seen and state != first_seen:
                    raise File(label, 0).changed()
                if extent or first_seen:  # a cache may send all of a file once, though it has sent ranges before
                    extent = extent or range(state["size"])
                    first_seen.update(state)
                elif (response.content_length or _MOST_IN_MEMORY) >= _MOST_IN_MEMORY:
                    response.close()
                    raise _WholeFile

            # fsspec shows the response to none but this hook of aiohttp.
            body: bytes = self._system.cat_file(
                url, start, stop, headers=self._headers, raise_for_status=validate, read_bufsize=_BUFFER
            )
            if extent is None:
                return body
            if len(body) != len(extent):
                raise FormatError(_DROPPED if len(body) < len(extent) else _OTHER_BYTES, label, kind="unreadable")
            return memoryview(body)[start - extent.start : stop - extent.start]

        def begin() -> File:
            try:
                data = get(0, first)
            except _WholeFile:
                return self._downloaded(url, label)
            except MissingFileError:
                raise
            except FormatError as error:
                if error.kind != "changed":
                    raise
                return Snapshot(label, b"")  # no range of an empty file can be satisfied
            if not first_seen or len(data) == first_seen["size"]:
                return Snapshot(label, data)
            size, version = first_seen["size"], first_seen["version"]
            remote = Remote(label, size, lambda a, b: self.asking(name, lambda: get(a, b)), first, version)
            remote.keep(0, memoryview(data))
            return remote

        return self.asking(name, begin)

    @cached_property
    def _headers(self) -> dict[str, str]:
        return {"Accept-Encoding": "identity", **self._system.kwargs.get("headers", {})}  # a range of gzip is useless

    def _downloaded(self, url: str, label: str) -> File:
        with tempfile.TemporaryFile() as file:
            self._system.get_file(url, file, headers=self._headers)
            return local.unnamed(label, file)


def _state_of(response: Any, label: str, start: int) -> tuple[range | None, dict[str, Any]]:
    """The range that a response holds, if it says, and what must be the same in every response about one file.

    Raises for one that does not hold the bytes asked for.
    """
    status, headers = response.status, response.headers
    if status in (404, 410):
        raise MissingFileError(f"no such file (HTTP {status})", label)
    if status in (401, 403):
        raise FormatError(_LOG_IN.format(f" (HTTP {status})"), label, kind="unreadable")
    if status == 416:
        raise File(label, 0).changed()
    if status not in (200, 206):
        raise FormatError(f"the server answers with HTTP {status}", label, kind="unreadable")
    if start and status == 200 and "html" in headers.get("Content-Type", ""):
        raise FormatError(
            "the server now sends an HTML page, such as a login, instead of the file", label, kind="html-page"
        )
    extent, size = None, response.content_length
    if status == 206:
        stated = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", headers.get("Content-Range", ""))
        if not stated or not int(stated[1]) == start <= int(stated[2]):
            raise FormatError(_OTHER_BYTES, label, start, kind="unreadable")
        # A range of a compressed response cannot be inflated by itself.
        if stated[3] == "*" or headers.get("Content-Encoding", "identity") != "identity":
            raise _WholeFile
        extent, size = range(start, int(stated[2]) + 1), int(stated[3])
    return extent, {"size": size, "version": headers.get("ETag") or headers.get("Last-Modified")}


def _version(details: Mapping[str, Any]) -> list[Any]:
    return [details.get(key) for key in _VERSION_KEYS]


def _without_secrets(error: Exception) -> str:
    """Another library's error. Its words are left out if they may quote a URL, and so a secret."""
    text = str(error)
    return type(error).__name__ if re.search(r"://|[?@%]", text) else f"{type(error).__name__}: {text[:200]}"


def _failure(error: Exception, label: str) -> FormatError:
    name = type(error).__name__
    if name == "FileExpired":
        return File(label, 0).changed()
    # For a server that cannot be reached, fsspec may raise this from the true cause.
    if isinstance(error, FileNotFoundError) and not isinstance(error.__cause__, OSError):
        return MissingFileError("no such file", label)
    if isinstance(error, PermissionError) or name == "NoCredentialsError":
        return FormatError(_LOG_IN.format(""), label, kind="unreadable")
    if name in ("ClientPayloadError", "ServerDisconnectedError", "ConnectionResetError", "ClientOSError"):
        return FormatError(_DROPPED, label, kind="unreadable")
    return FormatError(f"cannot be fetched: {_without_secrets(error)}", label, kind="unreadable")
