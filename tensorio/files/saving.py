"""Writing files so that a crash or a full disk loses nothing.

Every file is complete under a temporary name before any is renamed, and the entry is renamed last. While several files
are being renamed a journal lists them: an error rolls the renames back, and after a kill `recover` finishes them.
"""

from __future__ import annotations

import io
import json
import os
import stat
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import IO, Any, TypeAlias

from tensorio import threads
from tensorio.errors import Error
from tensorio.files import mapping, paths
from tensorio.files.source import PathLike
from tensorio.schemas import fields

Target: TypeAlias = PathLike | IO[bytes]
Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all."""

_BATCH = 1 << 20
_STEP = 1 << 24


def write(
    target: Target,
    files: Mapping[str, fields.Payload],
    *,
    overwrite: bool | None = None,
    progress: Progress | None = None,
    owned: Callable[[str], Collection[str]] = lambda path: (),
    protected: Collection[str] = (),
) -> None:
    """Write `files`: the first to `target`, the others by their names beside it.

    With `overwrite` False no file is replaced. With None the model at `target` is, whose files `owned(target)` names.
    With True any file is, except the `protected` paths. A companion that already holds the right bytes is left alone.
    """
    entry, *companions = files
    advance = _counter(sum(map(len, files.values())), progress)
    try:
        if not isinstance(target, str | os.PathLike) or _is_device(target):
            if companions:
                raise Error(f"this model has {len(files)} files, which cannot go into one stream")
            return _stream(target, files[entry], advance)
        path = os.fspath(target)
        if os.path.isdir(path) or not os.path.basename(path):
            raise Error(f"{path!r} is a folder; name the file to write")
        if overwrite is False and os.path.lexists(path):
            raise Error(f"{path!r} exists; pass --force (overwrite=True) to replace it")
        recover(path)
        folder = os.path.dirname(path) or os.curdir
        plan = {paths.writable_path(folder, name): files[name] for name in companions}
        if taken := [other for other in plan if os.path.lexists(other)]:
            own = {os.path.join(folder, name) for name in owned(path)} if os.path.lexists(path) else set()
            for other in taken:
                if other not in own and _holds(other, plan[other]):
                    advance(len(plan.pop(other)))
                elif other not in own and os.path.realpath(other) in protected:
                    raise Error(f"{other!r} belongs to the model being read; choose another name or folder")
                elif other not in own and not overwrite:
                    raise Error(f"{other!r} exists and is no part of {path!r}; pass --force (overwrite=True)")
        _replace(plan | {path: files[entry]}, advance)
    except OSError as error:
        raise Error(f"cannot write {getattr(target, 'name', target)!s}: {error.strerror or error}") from error


def recover(path: PathLike) -> bool:
    """Finish a save to `path` that was killed while moving its files into place. False if there was none."""
    journal, folder = paths.journal_of(os.fspath(path)), os.path.dirname(path) or os.curdir
    if not os.path.lexists(journal):
        return False
    try:
        listed = json.loads(bytes(mapping.map_path(journal)[0]))
        token, targets = listed["token"], [paths.writable_path(folder, name) for name in listed["files"]]
        bytes.fromhex(token)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise Error(f"{journal!r} is not the journal of a save: {error}") from None
    for number, target in enumerate(targets):
        if os.path.lexists(staged := _staged(target, token, number)):
            os.replace(staged, target)
    _remove([journal, *(_staged(target, token, number) + ".old" for number, target in enumerate(targets))])
    return True


def _counter(total: int, progress: Progress | None) -> Callable[[int], None]:
    done = 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    return advance


def _is_device(path: PathLike) -> bool:
    """A pipe, a terminal or `/dev/stdout`, which must be written to and never replaced."""
    special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    return special or os.fspath(path).startswith(("/dev/stdout", "/dev/fd/", "/proc/self/fd/"))


def _holds(path: str, payload: fields.Payload) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) != len(payload):
        return False
    stored, rope = mapping.map_path(path)[0], fields.Rope([payload])
    return all(bytes(stored[n : n + _STEP]) == bytes(rope[n : n + _STEP]) for n in range(0, len(rope), _STEP))


def _stream(target: Any, payload: fields.Payload, advance: Callable[[int], None]) -> None:
    if isinstance(target, str | os.PathLike):
        with open(target, "wb") as file:
            return _stream(file, payload, advance)
    if isinstance(target, io.TextIOBase) or not hasattr(target, "write"):
        raise Error(f"the output must be a path or a file open with mode 'wb', not {target!r:.60}")
    for part in fields.Rope([payload]):
        rest = memoryview(part)
        while rest:  # an unbuffered file may take less than it is given
            rest = rest[target.write(rest) :]
        advance(len(part))


def _staged(target: str, token: str, number: int) -> str:
    return os.path.join(os.path.dirname(target), f".tensorio-{token}-{number}.tmp")


def _remove(names: Sequence[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(name)


def _replace(plan: Mapping[str, fields.Payload], advance: Callable[[int], None]) -> None:
    token = os.urandom(6).hex()
    moves = [(_staged(target, token, number), target) for number, target in enumerate(plan)]
    *companions, (staged_entry, entry) = moves
    journal, staged_journal = paths.journal_of(entry), _staged(entry, token, len(plan))
    renamed: list[tuple[str, str]] = []

    def rename(old: str, new: str) -> None:
        os.replace(old, new)
        renamed.append((old, new))

    try:
        for staged, target in moves:
            _stage(staged, target, plan[target], advance)
        if companions:
            names = [os.path.relpath(target, os.path.dirname(entry) or os.curdir) for target in plan]
            _stage(staged_journal, journal, json.dumps({"token": token, "files": names}).encode(), lambda size: None)
            rename(staged_journal, journal)
        for staged, target in companions:
            if os.path.lexists(target):
                rename(target, staged + ".old")
            rename(staged, target)
        os.replace(staged_entry, entry)
    except BaseException:
        if not renamed or os.path.lexists(staged_entry):  # else the last rename went through, and the save stands
            for old, new in reversed(renamed):
                os.replace(new, old)
            _remove([staged_journal, *(staged for staged, _ in moves)])
        raise
    if companions:
        _remove([journal, *(staged + ".old" for staged, _ in companions)])


def _stage(staged: str, target: str, payload: fields.Payload, advance: Callable[[int], None]) -> None:
    """Write the file that will become `target`. If that replaces one, it gets the same permissions, and is synced."""
    if os.path.isdir(target):
        raise Error(f"cannot write {target!r}: it is a folder")
    os.makedirs(os.path.dirname(staged) or os.curdir, exist_ok=True)
    replaces = os.path.exists(target)
    with open(staged, "xb", buffering=1 << 16) as file:
        if replaces:
            os.chmod(staged, stat.S_IMODE(os.stat(target).st_mode))
        if len(payload) >= _STEP and hasattr(os, "posix_fallocate"):
            with suppress(OSError):  # only a hint, which saves a third of the time on ext4
                os.posix_fallocate(file.fileno(), 0, len(payload))
        _fill(file, fields.Rope([payload]), advance)
        if replaces:
            file.flush()
            os.fsync(file.fileno())


def _fill(file: IO[bytes], rope: fields.Rope, advance: Callable[[int], None]) -> None:
    """Parts that have to be computed, such as casts, are made on all cores while others are being written."""
    if not any(isinstance(part, fields.Deferred) for part in rope.parts):
        for start in range(0, len(rope), _STEP):
            file.writelines(step := fields.Rope([rope[start : start + _STEP]]) if len(rope) > _STEP else rope)
            advance(len(step))
        return
    jobs = [fields.Rope(batch) for batch in threads.batches(rope.parts, len, _BATCH)]
    lock = threading.Lock()

    def write_batch(job: tuple[int, fields.Rope]) -> None:
        start, batch = job
        buffers = list(iter(batch))  # given a rope, `list` would reserve an item per byte
        with lock:
            file.seek(start)
            file.writelines(buffers)
            advance(len(batch))

    threads.spread(write_batch, list(zip(accumulate(map(len, jobs), initial=0), jobs, strict=False)))
