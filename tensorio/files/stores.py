"""Folders behind URLs, through fsspec: finding the files beside an entry, and asking for ranges of them.

Each request is a task on fsspec's event loop, so several run side by side, and any can be cancelled.
"""

from __future__ import annotations

import asyncio
import os
import re
import string
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from email.utils import parsedate_to_datetime
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from tensorio.errors import Error, FormatError, MissingFileError
from tensorio.files import local, paths
from tensorio.files.ranges import File, Snapshot
from tensorio.files.remote import AT_ONCE, Remote
from tensorio.host import threads

T = TypeVar("T")

_SILENCE = 60.0
"""The seconds that a web server may send nothing. While bytes arrive, a request has no limit."""
_ATTEMPTS, _FIRST_PAUSE, _LONGEST_PAUSE = 5, 0.5, 300
_MOST_IN_MEMORY = 1 << 24
"""From a server that ignores ranges, a larger file goes to a temporary one."""
_LOG_IN = "it needs credentials, such as a token in `storage_options`, or they have expired"
_BUSY = (429, 500, 502, 503, 504)
_DROPPED = ("ClientPayloadError", "ServerDisconnectedError", "ConnectionResetError", "ClientOSError")
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "mtime", "modify", "LastModified", "last_modified")
_ALIVE: dict[int, object] = {}
"""A forked child that collected one of these file systems would close its parent's connections."""


class _Connection(NamedTuple):
    """What one process has of a store. A forked child makes its own."""

    system: Any
    slots: asyncio.Semaphore
    lock: threading.Lock | None
    """For a file system with one connection or position, such as FTP's, which serves one thread at a time."""


class FsspecStore:
    """The place of one file or folder, and the folder around it. Names in that folder must stay inside it."""

    def __init__(self, url: str, options: Mapping[str, Any] | None) -> None:
        self.url, self._options = url, dict(options or {})
        self._scheme = url[: url.index("://") + 3]
        self._is_web = self._scheme.lower().endswith(("http://", "https://"))
        self._uses_http = self._is_web or self._scheme == "hf://"
        # Of a chain such as `zip://model.onnx::s3://bucket/a.zip`, the first link with a path names the file.
        # Over HTTP, companions get the entry's query, as in TensorFlow.js: it may be what grants access to the folder.
        rest = url.removeprefix(self._scheme)
        path, mark, tail = rest.partition("#")[0].partition("?") if self._is_web else rest.partition("::")
        self._tail, self.ends_in_slash = mark + tail, path.endswith("/")
        folder, slash, self._spelling = path.rstrip("/").rpartition("/")
        if self._is_web and not slash:  # a bare host
            folder, slash, self._spelling, self.ends_in_slash = self._spelling, "/", "", True
        self._folder = self._scheme + folder + slash
        self.name: str = unquote(self._spelling) if self._is_web else self._spelling
        self._connections: dict[int, _Connection] = {}

    def url_of(self, name: str) -> str:
        if self._is_web:
            name = self._spelling if name == self.name else quote(name.lstrip("/"), errors="surrogateescape")
        return self._folder + name + self._tail

    def label(self, name: str) -> str:
        # In a bucket a question mark may be part of a name, but with a key and a value it was meant as a query.
        return paths.shown(self._folder) + re.sub(r"\?[\w-]+=.*", "", name)

    def _path_of(self, name: str) -> str:
        """A file's path within its file system."""
        link = self._scheme.rfind(":", 0, -3) + 1  # after any `simplecache::`
        if self._is_web:
            return _as_sent(self.url_of(name)[link:])
        return str(self._system._strip_protocol(self._folder[link:] + name))

    @property
    def _connection(self) -> _Connection:
        return self._connections.get(os.getpid()) or self._connections.setdefault(os.getpid(), self._connect())

    @property
    def _system(self) -> Any:
        return self._connection.system

    @property
    def _uncached(self) -> Any:
        """The file system to ask about a file. A block cache would list its folder."""
        return self._system.fs if "cache::" in self._scheme else self._system

    def _connect(self) -> _Connection:
        if not all(map(find_spec, ["fsspec", "aiohttp", "tenacity"] if self._uses_http else ["fsspec"])):
            raise Error("a URL needs the `remote` extra: pip install 'tensorio-formats[remote]'")
        import fsspec  # type: ignore[import-untyped]

        url = self._scheme.lower() if self._is_web else self.url  # fsspec takes any `::` for a chain
        links = re.findall(r"(?:^|::)(\w+)(?=:)", url)
        options = dict(self._options)
        try:
            for link in links:
                given = options.pop(link, {})
                if len(links) == 1:
                    given, options = given | options, {}
                if link in ("http", "https"):
                    given = _web_options(fsspec.config.apply_config(fsspec.get_filesystem_class(link), given))
                    given.setdefault("encoded", url.isascii() and " " not in url)
                # fsspec would hand out a connection that another store is using, or that the server has closed.
                options[link] = {"skip_instance_cache": True, **given} if link in ("ftp", "sftp") else given
            system = fsspec.url_to_fs(url, **options)[0]
        except Exception as error:  # fsspec names the package that a scheme needs
            raise Error(f"cannot reach {paths.shown(self.url)}: {_without_secrets(error)}") from None
        if len(links) > 1 or not system.async_impl:
            return _Connection(system, asyncio.Semaphore(1), threading.Lock())
        return _Connection(_ALIVE.setdefault(id(system), system), asyncio.Semaphore(AT_ONCE), None)

    def _submit(self, name: str, request: Callable[..., Awaitable[T]], *arguments: Any) -> Future[T]:
        """Start a request about a file. A failure gets a message of ours, which holds no secret."""
        slots = self._connection.slots

        async def run() -> T:
            try:
                async with slots:
                    return await (_retrying(request) if self._uses_http else request)(*arguments)
            except Error:
                raise
            except Exception as error:  # each file system has errors of its own
                failure = _failure(error, self.label(name))
            raise failure  # out here, so that it does not carry the first error, and the URL in that

        from fsspec.asyn import get_loop  # type: ignore[import-untyped]

        return asyncio.run_coroutine_threadsafe(run(), get_loop())

    async def _on_thread(self, call: Callable[..., T], *arguments: Any) -> T:
        def locked() -> T:
            with self._connection.lock or nullcontext():
                return call(*arguments)

        return await asyncio.wrap_future(threads.started(locked))

    def _ask(self, name: str, call: Callable[[], T]) -> T:
        future: Future[T] = self._submit(name, self._on_thread, call)
        return threads.results([future])[0]

    def is_folder(self) -> bool:
        return self.ends_in_slash or bool(self._ask(self.name, lambda: self._uncached.isdir(self._path_of(self.name))))

    def listing(self) -> tuple[list[str], list[str]]:
        """The URLs of the files and of the subfolders, if this is a folder."""
        path = self._path_of(self.name)
        if self._is_web:
            path = path.partition("?")[0].rstrip("/") + "/"
        found: dict[bool, set[str]] = {False: set(), True: set()}
        for entry in self._ask(self.name, lambda: self._system.ls(path, detail=True)):
            name = entry["name"].removeprefix(path.rstrip("/")).strip("/")
            if self._is_web:
                name = "" if "?" in name or "#" in name else unquote(name)
            if name not in ("", ".", "..") and "/" not in name:
                is_folder = entry["type"] == "directory"
                found[is_folder].add(self.url_of(f"{self.name}/{name}{'/' if is_folder else ''}"))
        return sorted(found[False]), sorted(found[True])

    def open(self, name: str, first: int) -> File:
        """A file of the folder, of which about the `first` bytes are wanted at once."""
        path, label = self._path_of(name), self.label(name)
        is_shared = self._connection.lock is None
        file_of = cache(lambda process: self._system.open(path, "rb", **({"cache_type": "none"} if is_shared else {})))

        def state() -> dict[str, Any]:
            if "cache::" in self._scheme and getattr(self._system, "local_file", False):
                return {}  # the cache has a copy of the whole file
            self._uncached.invalidate_cache()
            details = self._uncached.info(path)
            if details["type"] == "directory":
                raise FormatError("is a folder", label, kind="unreadable")
            return {key: details[key] for key in _VERSION_KEYS if key in details}

        def fill(start: int, memory: memoryview) -> None:
            file = file_of(os.getpid())
            if is_shared:  # by threads, so it has no position
                data = file._fetch_range(start, start + len(memory))
            else:
                file.seek(start)
                data = file.read(len(memory))
            # S3 is told which version is meant, and refuses another. The others must be asked afterwards.
            is_pinned = getattr(file, "req_kw", {}).get("IfMatch", "") == version.get("ETag")
            if len(data) != len(memory) or not (is_pinned or state() == version):
                raise File(label, 0).changed()
            memory[:] = data

        version = self._ask(name, state)
        size = self._ask(name, lambda: file_of(os.getpid()).seek(0, os.SEEK_END))
        remote = Remote(label, size, partial(self._submit, name, self._on_thread, fill), first, version)
        if remote.size:
            remote.window(0, 1)
        return remote


class WebStore(FsspecStore):
    """HTTP, where one request gives both bytes and size, and each response tells which version it is from."""

    async def _get(self, name: str, start: int = 0, stop: int = 0) -> Any:
        """The response for a range, or for all of a file. Its body has not been read."""
        system = self._system
        headers = {"Accept-Encoding": "identity", **system.kwargs.get("headers", {})}  # a range of gzip is useless
        headers |= {"Range": f"bytes={start}-{stop - 1}"} if stop else {}
        options = system.kwargs | {"headers": headers, "raise_for_status": True}
        return await (await system.set_session()).get(system.encode_url(self._path_of(name)), **options)

    async def _leads_to_a_slash(self) -> bool:
        async with await self._get(self.name, 0, 1) as response:
            return bool(response.url.path.endswith("/"))

    def is_folder(self) -> bool:
        if self.ends_in_slash or "." in self.name:
            return self.ends_in_slash
        try:  # servers send the visitor of a folder on to its name with a slash
            return threads.results([self._submit(self.name, self._leads_to_a_slash)])[0]
        except FormatError:
            return False

    def open(self, name: str, first: int) -> File:
        try:
            return threads.results([self._submit(name, self._open, name, first)])[0]
        except FormatError as error:
            if error.kind != "changed":
                raise
            return Snapshot(self.label(name), b"")  # no range of an empty file can be satisfied

    async def _open(self, name: str, first: int) -> File:
        label = self.label(name)
        async with await self._get(name, 0, first) as response:
            if response.status != 206:
                return await _downloaded(response, label)
            extent, version = _part_of(response, label, 0)
            if version[0] is None:
                async with await self._get(name) as response:
                    return await _downloaded(response, label)
            await _receive(response, head := memoryview(bytearray(len(extent))))
        if len(head) == version[0]:
            return Snapshot(label, head)
        remote = Remote(label, version[0], partial(self._submit, name, self._fill, name, version), first, version)
        remote.keep(0, head.toreadonly())
        return remote

    async def _fill(self, name: str, version: object, start: int, memory: memoryview) -> None:
        while memory:  # a server may send less than it is asked for, or all of the file
            async with await self._get(name, start, start + len(memory)) as response:
                extent, found = _part_of(response, self.label(name), start)
                if found != version:
                    raise File(self.label(name), 0).changed()
                count = min(extent.stop - start, len(memory))
                await _receive(response, memory[:count], start - extent.start)
            start, memory = start + count, memory[count:]


class HubStore(FsspecStore):
    """The Hugging Face Hub, whose API allows few calls. Files come over plain HTTP, all from one commit."""

    _web: WebStore | None = None

    def _pinned_url(self) -> str:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        system, path = self._system, self._path_of(self.name)
        place = system.resolve_path(path)
        if not hasattr(place, "revision"):  # a bucket
            return str(system.url(path))
        url_at = partial(
            hf_hub_url, place.repo_id, place.path_in_repo, repo_type=place.repo_type, endpoint=system.endpoint
        )
        commit = get_hf_file_metadata(url_at(revision=place.revision), token=system.token).commit_hash
        if not commit:
            raise FormatError(
                "the server does not say which commit it is from", self.label(self.name), kind="unreadable"
            )
        return url_at(revision=commit)

    def open(self, name: str, first: int) -> File:
        if self._web is None:
            url = self._ask(self.name, self._pinned_url)
            from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

            headers = build_hf_headers(token=self._system.token)
            self._web = WebStore(url, {"headers": headers, "client_kwargs": {"trust_env": True}})  # for proxies
            self._web.label = self.label  # type: ignore[method-assign]
        return self._web.open(name, first)


def _as_sent(url: str) -> str:
    """Only what no request can hold is quoted, since a signature covers the URL as it is spelled."""
    from yarl import URL

    origin, rest = re.split(r"(^.*?://[^/?]*)", url)[1:]
    return str(URL(origin)) + quote(rest, string.punctuation, errors="surrogateescape")


def _web_options(given: dict[str, Any]) -> dict[str, Any]:
    client = {**_client_defaults(_SILENCE), **given.get("client_kwargs", {})}
    if auth := client.pop("auth", None):  # aiohttp would send it to every host
        client["headers"] = {**client.get("headers", {}), "Authorization": auth.encode()}
    return given | {"client_kwargs": client}


@cache  # so that fsspec finds its session again
def _client_defaults(silence: float) -> dict[str, Any]:
    import aiohttp

    async def on_redirect(session: object, context: object, redirect: Any) -> None:
        """aiohttp keeps `Authorization` from another host, but any header of the user's may hold a key."""
        url = redirect.response.url
        if url.join(type(url)(redirect.response.headers.get("Location", ""))).origin() != url.origin():
            for header in {name.lower() for name in redirect.headers} - {"range", "accept-encoding"}:
                del redirect.headers[header]

    trace = aiohttp.TraceConfig()
    trace.on_request_redirect.append(on_redirect)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=silence, sock_read=silence)
    # With aiohttp's small buffer, a transfer is paused and resumed all the time.
    return {"timeout": timeout, "requote_redirect_url": False, "trace_configs": [trace], "read_bufsize": 1 << 23}


def _retrying(request: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    import tenacity

    def may_pass(error: BaseException) -> bool:
        is_busy = _status(error) in _BUSY and _retry_after(error) <= _LONGEST_PAUSE
        return is_busy or type(error).__name__ in _DROPPED

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=lambda state: max(
            _retry_after(state.outcome and state.outcome.exception()), tenacity.wait_exponential(_FIRST_PAUSE)(state)
        ),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        reraise=True,
    ).wraps(request)


def _status(error: object) -> int | None:
    """The HTTP status in an error of aiohttp or of the Hub's client."""
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _retry_after(error: object) -> float:
    """The seconds that a server asks us to wait. It states them, or a date."""
    text = (getattr(getattr(error, "response", error), "headers", None) or {}).get("Retry-After", "")
    with suppress(ValueError):
        return int(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def _part_of(response: Any, label: str, start: int) -> tuple[range, tuple[int | None, str | None]]:
    """The range that a response holds, and the file's size and version. With no size, ranges of it are no use."""
    headers, extent, size = response.headers, range(response.content_length or 0), response.content_length
    if response.status == 206:
        stated = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", headers.get("Content-Range", ""))
        extent = range(int(stated[1]), int(stated[2]) + 1) if stated else range(0)
        if not stated or not extent or extent.start != start or size not in (None, len(extent)):
            raise FormatError("the server sends other bytes than were asked for", label, start, kind="unreadable")
        is_plain = headers.get("Content-Encoding", "identity") == "identity"
        size = int(stated[3]) if is_plain and stated[3] != "*" else None
    elif "html" in headers.get("Content-Type", ""):
        cause = "the server now sends an HTML page, such as a login, instead of the file"
        raise FormatError(cause, label, kind="html-page")
    return extent, (size, headers.get("ETag") or headers.get("Last-Modified"))


async def _receive(response: Any, memory: memoryview, skipped: int = 0) -> None:
    """Fill memory from a response's body, after its first `skipped` bytes."""
    while memory:
        if not (block := memoryview((await response.content.readchunk())[0])) and response.content.at_eof():
            raise ConnectionResetError
        part, skipped = block[skipped : skipped + len(memory)], max(skipped - len(block), 0)
        memory[: len(part)], memory = part, memory[len(part) :]


async def _downloaded(response: Any, label: str) -> File:
    if response.status != 200:
        raise FormatError(f"the server answers with HTTP {response.status}", label, kind="unreadable")
    if (response.content_length or _MOST_IN_MEMORY) < _MOST_IN_MEMORY:
        return Snapshot(label, await response.read())
    with tempfile.TemporaryFile() as file:
        async for block in response.content.iter_any():
            file.write(block)
        return local.unnamed(label, file)


def _without_secrets(error: Exception) -> str:
    """Another library's error. Its words are left out if they may quote a URL, and so a secret."""
    text = str(error)
    return type(error).__name__ if re.search(r"://|[?@%]", text) else f"{type(error).__name__}: {text[:200]}"


def _failure(error: Exception, label: str) -> FormatError:
    origin: Any = error.__cause__
    if isinstance(error, FileNotFoundError) and (isinstance(origin, OSError) or hasattr(origin, "status")):
        error = origin  # fsspec calls a file missing when its server cannot be reached, or refuses
    name, status = type(error).__name__, _status(error)
    stated = f" (HTTP {status})" if status else ""
    if name == "FileExpired" or status == 416:
        return File(label, 0).changed()
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return MissingFileError(f"no such file{stated}", label)
    if isinstance(error, PermissionError) or name == "NoCredentialsError" or status in (401, 403):
        cause = f"access is refused{stated}; {_LOG_IN}"
    elif isinstance(error, TimeoutError):
        cause = "timed out: the server has stopped sending"
    elif name in _DROPPED:
        cause = "the connection dropped before the bytes had arrived"
    else:
        cause = f"the server answers with HTTP {status}" if status else f"cannot be fetched: {_without_secrets(error)}"
    return FormatError(cause, label, kind="unreadable")
