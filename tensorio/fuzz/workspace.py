"""The folder in which a loader finds one case after another."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tensorio.fuzz.cases import Case
from tensorio.fuzz.corpus import write_files
from tensorio.schemas import fields


class Workspace:
    """One worker's. A large file of a real model is copied here once, and a fault is patched into it and out again."""

    def __init__(self, parent: str) -> None:
        self._root = tempfile.mkdtemp(dir=parent)
        self._spare: dict[str, tuple[fields.Payload, str]] = {}
        """By a file's name, its undamaged bytes and where a copy of them waits."""

    @contextmanager
    def holding(self, case: Case) -> Iterator[str]:
        """A new folder in which `case` holds the case's files and `out` is empty."""
        folder, files = tempfile.mkdtemp(dir=self._root), case.files
        os.mkdir(os.path.join(folder, "out"))
        reused = [name for name in files if _can_be_patched(case, name)]
        write_files(os.path.join(folder, "case"), {name: files[name] for name in files if name not in reused})
        stamps = {name: self._bring(case, name, os.path.join(folder, "case")) for name in reused}
        try:
            yield folder
        finally:
            for name, stamp in stamps.items():
                with suppress(OSError):  # the loader has removed the file, or something still holds it
                    self._put_away(case, name, os.path.join(folder, "case", name), stamp)
            shutil.rmtree(folder, ignore_errors=True)

    def _bring(self, case: Case, name: str, folder: str) -> tuple[int, int]:
        path = os.path.join(folder, name)
        data, spare = self._spare.pop(name, (None, ""))
        if data is case.original[name]:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(spare, path)
        else:
            write_files(folder, {name: case.original[name]})
        if case.fault and case.fault.file == name:
            _patch(path, [(edit.start, edit.data) for edit in case.fault.edits])
        os.utime(path, (0, 0))  # so that a write by the loader shows, however coarse the clock is
        return _stamp(path)

    def _put_away(self, case: Case, name: str, path: str, stamp: tuple[int, int]) -> None:
        if _stamp(path) != stamp:
            return
        if case.fault and case.fault.file == name:
            data = case.original[name]
            _patch(path, [(edit.start, bytes(data[edit.start : edit.stop])) for edit in case.fault.edits])
        spare = os.path.join(self._root, "spare", name)
        os.makedirs(os.path.dirname(spare), exist_ok=True)
        os.replace(path, spare)
        self._spare[name] = case.original[name], spare


def _can_be_patched(case: Case, name: str) -> bool:
    """Whether the file is a large one of a real model, and the fault moves none of its bytes."""
    edits = case.fault.edits if case.fault and case.fault.file == name else ()
    in_place = all(len(edit.data) == edit.stop - edit.start for edit in edits)
    return in_place and isinstance(case.original[name], fields.Region)


def _patch(path: str, patches: Iterable[tuple[int, bytes]]) -> None:
    with open(path, "r+b") as file:
        for start, data in patches:
            file.seek(start)
            file.write(data)


def _stamp(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns
