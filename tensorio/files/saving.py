"""Writing files so that a crash or a full disk loses nothing.

Every file is complete under a temporary name before any is renamed, and the entry is renamed last. While several files
are being renamed a journal lists them: an error rolls the renames back, and after a kill `recover` finishes them.
Renaming takes the folder's lock, so a journal that is found under that lock is one of a save that was killed.
"""

from __future__ import annotations

import atexit
import io
import json
import os
import stat
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import IO, TypeAlias

from tensorio.errors import Error
from tensorio.files import locks, paths, places
from tensorio.files.source import PathLike
from tensorio.host import threads
from tensorio.schemas import fields

Target: TypeAlias = PathLike | IO[bytes]
Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all."""

_BATCH = 1 << 22
_STEP = 1 << 24


def save_file(target: Target, payload: fields.Payload, overwrite: bool) -> None:
    """Write one file that is no model, such as a page or a script."""
    try:
        if not isinstance(target, str | os.PathLike) or is_device(target):
            stream(target, payload, None)
        elif os.path.lexists(target) and not overwrite:
            raise Error(f"{os.fspath(target)!r} exists; pass --force (overwrite=True) to replace it")
        else:
            replace({os.fspath(target): payload}, None)
    except OSError as error:
        raise failure(target, error) from error


def failure(target: Target, error: OSError) -> Error:
    return Error(f"cannot write {getattr(target, 'name', target)!s}: {error.strerror or error}")


def recover(path: PathLike) -> bool:
    """Finish a save to `path`, or in that folder, that was killed while it moved its files. False if there was none."""
    if os.path.isdir(path):
        entries = paths.journaled(places.listing(os.fspath(path))[0])
        return sum(map(recover, entries)) > 0
    journal, folder = paths.journal_of(os.fspath(path)), os.path.dirname(path) or os.curdir
    if not os.path.lexists(journal):
        return False
    with locks.locked(folder):
        if was_killed := os.path.lexists(journal):
            _finish(journal, folder)
    return was_killed


def _finish(journal: str, folder: str) -> None:
    try:
        with open(journal, "rb") as file:
            listed = json.load(file)
        token, targets = listed["token"], [paths.writable_path(folder, name) for name in listed["files"]]
        bytes.fromhex(token)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Error(f"{journal!r} is not the journal of a save: {error}") from None
    for number, target in enumerate(targets):
        if os.path.lexists(staged := _staged(target, token, number)):
            if os.path.lexists(target):  # aside first, as Windows replaces no file that is open or read-only
                os.replace(target, staged + ".old")
            os.replace(staged, target)
    remove([journal, *(_staged(target, token, number) + ".old" for number, target in enumerate(targets))])


def _counter(total: int, progress: Progress | None) -> Callable[[int], None]:
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    return advance


def is_device(path: PathLike) -> bool:
    """A pipe, a terminal or `/dev/stdout`, which must be written to and never replaced."""
    special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return special or os.fspath(path).startswith(("/dev/stdout", "/dev/fd/", "/proc/self/fd/"))


def holds(path: str, payload: fields.Payload) -> bool:
    """Whether the file at `path` has exactly these bytes."""
    if not os.path.isfile(path) or os.path.getsize(path) != len(payload):
        return False
    with open(path, "rb") as file:
        return all(
            file.read(len(buffer)) == bytes(buffer) for part in _steps(payload) for buffer in fields.Rope([part])
        )


def stream(target: Target, payload: fields.Payload, progress: Progress | None) -> None:
    """Write to a device or a file object."""
    if isinstance(target, str | os.PathLike):
        with open(target, "wb") as file:
            return stream(file, payload, progress)
    if isinstance(target, io.TextIOBase) or not hasattr(target, "write"):
        raise Error(f"the output must be a path or a file open with mode 'wb', not {target!r:.60}")
    advance = _counter(len(payload), progress)
    for part in fields.Rope([payload]):
        rest = memoryview(part)
        while rest:  # an unbuffered file may take less than it is given
            taken: int | None = target.write(rest)
            # Many file-like objects take all, and say nothing.
            if taken is None and not isinstance(target, io.RawIOBase):
                break
            if not taken:
                raise Error("the output takes no more bytes; a file that does not block cannot be written to")
            rest = rest[taken:]
        advance(len(part))


def _staged(target: str, token: str, number: int) -> str:
    return os.path.join(os.path.dirname(target), f"{paths.TEMPORARY}{token}-{number}.tmp")


def remove(names: Sequence[str]) -> None:
    """Delete those of these files that exist."""
    for name in names:
        try:
            os.unlink(name)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except PermissionError:
            if sys.platform != "win32":
                raise
            # Windows deletes neither a read-only file, nor one that is mapped until its last array has gone.
            try:
                os.chmod(name, stat.S_IWRITE)
                os.unlink(name)
            except PermissionError:
                atexit.register(_remove_if_free, os.path.abspath(name))


def _remove_if_free(name: str) -> None:
    with suppress(OSError):
        os.unlink(name)


def replace(plan: Mapping[str, fields.Payload], progress: Progress | None) -> None:
    """Give each path its bytes, all or none. The last path is the model's entry."""
    token, advance = os.urandom(6).hex(), _counter(sum(map(len, plan.values())), progress)
    moves = [(_staged(target, token, number), target) for number, target in enumerate(plan)]
    entry = moves[-1][1]
    try:
        for staged, target in moves:
            _stage(staged, target, entry, plan[target], advance)
        with locks.locked(os.path.dirname(entry) or os.curdir):
            recover(entry)
            _move_into_place(moves, token)
    except BaseException:
        if not _has_journal(entry, token):  # else undoing the renames has failed too, and `recover` needs the files
            remove([_staged(entry, token, len(moves)), *(staged for staged, _ in moves)])
        raise


def _has_journal(entry: str, token: str) -> bool:
    try:
        with open(paths.journal_of(entry), "rb") as file:
            return token.encode() in file.read()
    except OSError:
        return False


def _move_into_place(moves: list[tuple[str, str]], token: str) -> None:
    *companions, (staged_entry, entry) = moves
    journal, staged_journal = paths.journal_of(entry), _staged(entry, token, len(moves))
    renamed: list[tuple[str, str]] = []

    def rename(old: str, new: str) -> None:
        os.replace(old, new)
        renamed.append((old, new))

    def start_journal() -> None:
        names = [os.path.relpath(target, os.path.dirname(entry) or os.curdir) for _, target in moves]
        _stage(staged_journal, journal, entry, json.dumps({"token": token, "files": names}).encode(), lambda size: None)
        rename(staged_journal, journal)

    try:
        if companions:
            start_journal()
        for staged, target in companions:
            if os.path.lexists(target):
                rename(target, staged + ".old")
            rename(staged, target)
        try:
            os.replace(staged_entry, entry)
        except PermissionError:
            if sys.platform != "win32":
                raise
            # Windows replaces no file that is open or read-only, but lets it be moved aside.
            if not companions:
                start_journal()
            rename(entry, staged_entry + ".old")
            os.replace(staged_entry, entry)
    except BaseException:
        if os.path.lexists(staged_entry):  # else the last rename went through, and the save stands
            for old, new in reversed(renamed):
                os.replace(new, old)
        raise
    if renamed:
        remove([journal, *(staged + ".old" for staged, _ in moves)])


def _stage(staged: str, target: str, entry: str, payload: fields.Payload, advance: Callable[[int], None]) -> None:
    """Write the file that will become `target`. If that replaces one, it gets the same permissions, and is synced.

    It gets the owner of the file that it replaces, or else that of the model's entry.
    """
    if os.path.isdir(target):
        raise Error(f"cannot write {target!r}: it is a folder")
    os.makedirs(os.path.dirname(staged) or os.curdir, exist_ok=True)
    replaces = os.path.exists(target)
    with open(staged, "xb", buffering=1 << 16) as file:
        if replaces or os.path.exists(entry):
            _inherit(file.fileno(), staged, os.stat(target if replaces else entry), replaces)
        if len(payload) >= _STEP and hasattr(os, "posix_fallocate"):
            with suppress(OSError):  # only a hint, which saves a third of the time on ext4
                os.posix_fallocate(file.fileno(), 0, len(payload))
        _fill(file, payload, advance)
        if replaces:
            file.flush()
            os.fsync(file.fileno())


def _inherit(descriptor: int, path: str, old: os.stat_result, mode_too: bool) -> None:
    if sys.platform != "win32":
        # Only root may give a file away, but anyone may keep it in a group of theirs.
        for owner in (-1, old.st_uid):
            with suppress(OSError):
                os.fchown(descriptor, owner, old.st_gid)
    if mode_too:
        os.chmod(path, stat.S_IMODE(old.st_mode))


def _steps(payload: fields.Payload) -> list[fields.Payload | fields.Deferred]:
    """The payload in parts of bounded size. One that is computed cannot be cut, and is made small to begin with."""
    steps: list[fields.Payload | fields.Deferred] = []
    for part in fields.Rope([payload]).parts:
        if len(part) <= _BATCH or isinstance(part, fields.Deferred):
            steps.append(part)
        else:
            whole = memoryview(part) if isinstance(part, bytes) else part
            steps += [whole[start : start + _BATCH] for start in range(0, len(whole), _BATCH)]
    return steps


def _fill(file: IO[bytes], payload: fields.Payload, advance: Callable[[int], None]) -> None:
    """Parts that have to be read or computed, such as casts, are made on all cores while others are being written."""
    steps = _steps(payload)
    jobs = [fields.Rope(batch) for batch in threads.batches(steps, len, _BATCH)]
    at_hand = all(isinstance(step, bytes | memoryview) for step in steps)
    lock = threading.Lock()

    def write_batch(job: tuple[int, fields.Rope]) -> None:
        start, batch = job
        buffers = list(iter(batch))  # given a rope, `list` would reserve an item per byte
        with lock:
            file.seek(start)
            file.writelines(buffers)
            advance(len(batch))

    placed = list(zip(accumulate(map(len, jobs), initial=0), jobs, strict=False))
    threads.spread(write_batch, placed, 1 if at_hand else threads.CORES)
