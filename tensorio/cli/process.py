"""The command as a process: a reader that stops reading, and being told to end."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, TextIO


class _ClosableOutput:
    """Standard output that a reader such as `head` may close. The job then goes on, so that its exit code is right."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            return self._stream.write(text)
        except OSError as error:
            self._discard(error)
            return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._discard(error)

    def _discard(self, error: OSError) -> None:
        """From now on, write nowhere. That also spares Python an error when it flushes the stream at exit."""
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())
        closed_by_reader = isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == 22)
        if not closed_by_reader:
            raise error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _stop(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def guarded() -> Iterator[None]:
    """Run a command so that it outlives its reader, and cleans up after itself when it is terminated."""
    with ExitStack() as stack:
        stream = sys.stdout or stack.enter_context(open(os.devnull, "w"))
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # a console that lacks a character in a tensor's name
        output: Any = _ClosableOutput(stream)
        stack.enter_context(redirect_stdout(output))
        stack.callback(output.flush)
        for name in ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
            number = getattr(signal, name, None)
            if number is not None and signal.getsignal(number) == signal.SIG_DFL:  # `nohup` is heeded
                stack.callback(signal.signal, number, signal.signal(number, _stop))
        yield
