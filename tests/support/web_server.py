"""A real HTTP server on loopback that counts what it serves, and misbehaves on request."""

import re
import threading
import time
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class WebServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sizes = [], []
        self.delay, self.ranges, self.token = 0, True, None
        self.fault = None
        """None, an HTTP status, "login", "drop" or "drop with no length"."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        """A client may hang up at any time."""

    def reset(self):
        del self.requests[:], self.sizes[:]


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        server.requests.append(self.path)
        time.sleep(server.delay)
        if server.token and server.token not in (self.headers["Authorization"], self.path.partition("?")[2]):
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
            self.connection.sendfile(file, start, stop - start) if stop > start else None
