"""What a search of a project's tree passes over: other people's code, what Git ignores, and what the user excludes."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from tensorio.errors import Error

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_INSTALLED = ("node_modules", "__pycache__", "site-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Rules(NamedTuple):
    """Patterns as in a `.gitignore`, and the folder that they are relative to."""

    folder: str
    spec: GitIgnoreSpec


class Tracked:
    """The paths that Git tracks. A `.gitignore` does not apply to them, so a clone has them whatever it says."""

    def __init__(self) -> None:
        self._by_repository: dict[str, set[str]] = {}

    def __contains__(self, path: str) -> bool:
        whole = os.path.abspath(path)
        if (repository := _repository_of(os.path.dirname(whole))) is None:
            return False
        if repository not in self._by_repository:
            self._by_repository[repository] = _tracked_in(repository)
        return os.path.relpath(whole, repository).replace(os.sep, "/") in self._by_repository[repository]


def _tracked_in(repository: str) -> set[str]:
    """The tracked files and the folders above them. Empty without Git, or if it distrusts the repository."""
    import shutil
    import subprocess

    # A tree that someone sent may hold a `git` of its own, or settings that name a monitor for Git to run.
    git = shutil.which("git")
    if git is None or not os.path.isabs(git):
        return set()
    command = [git, "-c", "core.fsmonitor=", "ls-files", "-z"]
    listed = subprocess.run(command, cwd=repository, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    found: set[str] = set()
    for path in os.fsdecode(listed.stdout).split("\0"):
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return found


def _repository_of(folder: str) -> str | None:
    while not os.path.lexists(os.path.join(folder, ".git")):
        if (parent := os.path.dirname(folder)) == folder:
            return None
        folder = parent
    return folder


def is_installed(folder: str) -> bool:
    """Whether a folder is hidden, holds installed packages or is a virtual environment."""
    name = os.path.basename(folder.rstrip("/"))
    marked = any(os.path.lexists(os.path.join(folder, mark)) for mark in _ENVIRONMENT_MARKS)
    return name.startswith(".") or name in _INSTALLED or marked


def excluding(patterns: Iterable[str], top: str) -> list[Rules]:
    """The user's patterns, which may be absolute, or relative to the folder being searched or to the current one."""
    spelled = [pattern.replace(os.sep, "/").removeprefix("./") for pattern in patterns]
    if not spelled:
        return []
    from pathspec import GitIgnoreSpec

    def within(folder: str) -> Rules:
        whole = folder.replace(os.sep, "/")  # an absolute path becomes a pattern that is anchored here
        lines = [line.removeprefix(whole) if line.startswith(f"{whole}/") else line for line in spelled]
        return Rules(folder, GitIgnoreSpec.from_lines(lines))

    try:
        return [within(os.path.abspath(folder)) for folder in (top, os.curdir)]
    except ValueError as error:
        raise Error(f"cannot exclude by this pattern: {error}") from None


def of_folder(folder: str) -> list[Rules]:
    """The rules of a folder's own `.gitignore`, if it has one."""
    try:
        with open(os.path.join(folder, ".gitignore"), encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = file.read().splitlines()
    except OSError:
        return []
    from pathspec import GitIgnoreSpec

    def is_valid(line: str) -> bool:  # Git passes over a bad line, and pathspec raises
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            return False
        return True

    return [Rules(os.path.abspath(folder), GitIgnoreSpec.from_lines(filter(is_valid, lines)))]


def inherited(top: str) -> list[Rules]:
    """The rules of the folders above `top` in its repository. If they ignore it, then naming it overrules them."""
    rules: list[Rules] = []
    folder = os.path.abspath(top)
    repository = _repository_of(folder) or folder
    while folder != repository:
        folder = os.path.dirname(folder)
        rules = of_folder(folder) + rules
    return [] if ignores(rules, top, is_folder=True) else rules


def ignores(rules: list[Rules], path: str, is_folder: bool) -> bool:
    """The verdict of the last of `rules` that has one."""
    for folder, spec in reversed(rules):
        whole, prefix = os.path.abspath(path), os.path.join(folder, "")
        if whole.startswith(prefix):
            relative = whole.removeprefix(prefix).replace(os.sep, "/") + ("/" if is_folder else "")
            verdict = spec.check_file(relative).include
            if verdict is not None:
                return verdict
    return False
