"""A real HTTP server on loopback that counts what it serves, and misbehaves on request."""

import json
import re
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote


class WebServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder, host="127.0.0.1", handler=None):
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), partial(handler or Handler, directory=folder))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_port}"
        self.requests, self.sizes, self.headers = [], [], []
        self.answers = []
        """A status and headers for each of the next requests."""
        self.redirect = None
        """Gives the location to which a request's path is sent on, if any."""
        self.pause = 0
        """The seconds before each tenth of a body."""
        self.stalled, self.closing = threading.Event(), threading.Event()
        self.delay, self.ranges, self.token = 0, True, None
        self.fault = None
        """None, an HTTP status, "login", "stall", "drop" or "drop with no length"."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client may hang up at any time."""

    def reset(self):
        del self.requests[:], self.sizes[:], self.headers[:]


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.requests.append(self.path)
        server.headers.append(self.headers)
        time.sleep(server.delay)
        if server.answers:
            status, headers = server.answers.pop(0)
            self._send_head(status, 0, headers)
        elif server.redirect and (location := server.redirect(self.path)):
            self._send_head(302, 0, {"Location": location})
        elif server.fault == "stall":
            server.stalled.set()
            server.closing.wait()
        elif server.token and server.token not in (self.headers["Authorization"], self.path.partition("?")[2]):
            self.send_error(401)
        elif isinstance(server.fault, int):
            self.send_error(server.fault)
        elif server.fault == "login":
            self._send_head(200, len(page := b"<!DOCTYPE html><html>Sign in</html>"), {"Content-Type": "text/html"})
            self.wfile.write(page)
        elif path.is_file():
            self._send_file(path)
        else:
            super().do_GET()

    def _send_head(self, status, size, headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, **headers}.items():
            if name != "Content-Length" or self.server.fault != "drop with no length":
                self.send_header(name, str(value))
        self.end_headers()

    def _send_file(self, path):
        status, asked = path.stat(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, stop, headers = 0, status.st_size, {"ETag": f'"{status.st_mtime_ns}"'}
        if asked and self.server.ranges:
            start, stop = int(asked[1]), min(int(asked[2]) + 1, stop)
            if start >= stop:
                return self.send_error(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        self.server.sizes.append(stop - start)
        self._send_head(206 if "Content-Range" in headers else 200, stop - start, headers)
        if str(self.server.fault).startswith("drop"):
            stop, self.close_connection = (start + stop) // 2, True
        with open(path, "rb") as file, suppress(ConnectionError):
            step = (stop - start) // (10 if self.server.pause else 1) + 1
            for first in range(start, stop, step):
                time.sleep(self.server.pause)
                self.connection.sendfile(file, first, min(step, stop - first))


class Hub(WebServer):
    """The parts of the Hugging Face Hub's API that reading uses, for the repository `org/model`.

    Each subfolder is a commit, and `head` names that of the branch `main`. Files are sent on to the server `storage`.
    """

    def __init__(self, folder, storage, head):
        super().__init__(folder, handler=_HubHandler)
        self.storage, self.head = storage, head


class _HubHandler(Handler):
    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        server.requests.append(path)
        server.headers.append(self.headers)
        if server.answers:
            status, headers = server.answers.pop(0)
            return self._send_head(status, 0, headers)
        found = re.fullmatch(r"(?:/api/models)?/org/model(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        kind, revision, name = found.groups("") if found else ("", "none", "")
        commit = server.head if revision in ("", "main") else revision
        root = Path(self.directory, commit)
        if not (root / name).exists() or (kind == "resolve" and (root / name).is_dir()):
            code = "EntryNotFound" if root.exists() else "RevisionNotFound" if found else "RepoNotFound"
            return self._send_head(404, 0, {"X-Error-Code": code})
        if kind == "resolve":
            location = f"{server.storage.url}/{commit}/{quote(name)}?{server.storage.token}"
            stated = {"X-Repo-Commit": commit} if self.command == "HEAD" else {}  # as some mirrors do
            return self._send_head(302, 0, {"Location": location, **stated})
        answer = {"id": "org/model", "sha": commit}
        if kind == "tree":
            answer = [
                {
                    "type": "directory" if each.is_dir() else "file",
                    "path": each.relative_to(root).as_posix(),
                    "size": each.stat().st_size,
                    "oid": commit,
                }
                for each in (root / name).iterdir()
            ]
        self._send_head(200, len(body := json.dumps(answer).encode()), {"Content-Type": "application/json"})
        self.wfile.write(body)

    do_HEAD = do_GET
