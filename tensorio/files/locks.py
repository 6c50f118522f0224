"""The lock that lets one save at a time change a folder. The system releases it when its process dies."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from tensorio.files import local, paths

_held: set[object] = set()
"""Pairs of a thread and a folder that it has locked."""


@contextmanager
def locked(folder: str, wait: bool = True) -> Iterator[None]:
    """Hold a folder's lock, which a thread may take again. Without `wait`, raise `BlockingIOError` if it is taken."""
    key = os.getpid(), threading.get_ident(), paths.identity(folder)
    if key in _held:
        yield
        return
    with _system_lock(folder, wait):
        _held.add(key)
        try:
            yield
        finally:
            _held.remove(key)


if sys.platform == "win32":
    _ACCESS_DENIED, _SHARING_VIOLATION = 5, 32

    @contextmanager
    def _system_lock(folder: str, wait: bool) -> Iterator[None]:
        """A file that nobody else can open, and that Windows deletes when it is closed."""
        denials = 0
        while True:
            try:
                descriptor = local.open_exclusive(os.path.join(folder, paths.TEMPORARY + "lock"))
                break
            except PermissionError as error:
                # Access is denied in a read-only folder, but also for a moment while the file is being deleted.
                denials = denials + 1 if error.winerror == _ACCESS_DENIED else 0
                if denials > 20:
                    raise
                if error.winerror == _SHARING_VIOLATION and not wait:
                    raise BlockingIOError from None
                time.sleep(0.01)
        try:
            yield
        finally:
            os.close(descriptor)

else:
    import fcntl

    @contextmanager
    def _system_lock(folder: str, wait: bool) -> Iterator[None]:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if the host has forked meanwhile
            os.close(descriptor)
