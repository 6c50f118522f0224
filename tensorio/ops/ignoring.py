"""What a search of a project's tree passes over: other people's code, what Git ignores, and what the user excludes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

_INSTALLED = ("node_modules", "__pycache__", "site-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


_PIECE = re.compile(r"(?<![^/])\*\*+/|\*+|\[[!^]?+(?:\\.|\[:\w+:\]|[^\\])(?:\\.|\[:\w+:\]|[^\\\]])*+\]|\\.|.")
"""The parts of a pattern: `**/` as a whole step of a path, stars, a set, an escaped character, any other."""
_CLASSES = {"alnum": "0-9A-Za-z", "alpha": "A-Za-z", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "space": r"\s"}


class Pattern(NamedTuple):
    """One line of a `.gitignore`."""

    regex: re.Pattern[str]
    is_negated: bool
    only_folders: bool


class IgnoreRules(NamedTuple):
    """Patterns, and the folder that they are relative to."""

    folder: str
    patterns: list[Pattern]

    @classmethod
    def of(cls, folder: str, lines: Iterable[str]) -> IgnoreRules:
        return cls(os.path.abspath(folder), [pattern for line in lines if (pattern := _pattern_of(line))])


def _pattern_of(line: str) -> Pattern | None:
    """None for a comment, and for a line that is not well-formed, which Git passes over."""
    pieces = _PIECE.findall(line.removeprefix("!").rstrip(" "))
    if pieces[-1:] == ["\\"] and line.endswith(" "):  # an escaped space at the end counts
        pieces[-1] = " "
    only_folders = "".join(pieces).endswith("/")
    text = "".join(pieces).removesuffix("/")
    pieces = _PIECE.findall(text.removeprefix("/"))
    if line.startswith("#") or not pieces or "[" in pieces or "\\" in pieces:
        return None
    anywhere = "" if "/" in text else "(?:.*/)?"
    below = ".*" if re.search(r"/\*\*+\Z", text) else ""
    regex = re.compile(anywhere + "".join(map(_regex_of, pieces)) + below, re.DOTALL)
    return Pattern(regex, line.startswith("!"), only_folders)


def _regex_of(piece: str) -> str:
    if piece.startswith("*"):
        return "(?:.*/)?" if piece.endswith("/") else "[^/]*"
    if not piece.startswith("["):
        return "[^/]" if piece == "?" else re.escape(piece[-1])
    negation = "^" if piece[1] in "!^" else ""
    members = ""
    for name, first, last in re.findall(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", piece[1 + len(negation) : -1]):
        members += _CLASSES.get(name, r"\0") if name else re.escape(first)
        members += f"-{re.escape(last)}" if last > first else ""
    return f"(?!/)[{negation}{members}]"


class Tracked:
    """The paths that Git tracks. A `.gitignore` does not apply to them, so a clone has them whatever it says."""

    def __init__(self) -> None:
        self._by_repository: dict[str, set[str]] = {}

    def __contains__(self, path: str) -> bool:
        whole = os.path.abspath(path)
        if (repository := repository_of(os.path.dirname(whole))) is None:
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


def repository_of(folder: str) -> str | None:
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


def excluding(patterns: Iterable[str], top: str) -> list[IgnoreRules]:
    """The user's patterns, which may be absolute, or relative to the folder being searched or to the current one."""
    spelled = [pattern.replace(os.sep, "/").removeprefix("./") for pattern in patterns]

    def within(folder: str) -> IgnoreRules:
        whole = os.path.abspath(folder).replace(os.sep, "/")  # an absolute path becomes a pattern that is anchored here
        return IgnoreRules.of(
            folder, (line.removeprefix(whole) if line.startswith(f"{whole}/") else line for line in spelled)
        )

    return [within(folder) for folder in (top, os.curdir) if spelled]


def of_folder(folder: str) -> list[IgnoreRules]:
    """The rules of a folder's own `.gitignore`, if it has one."""
    try:
        with open(os.path.join(folder, ".gitignore"), encoding="utf-8-sig", errors="surrogateescape") as file:
            return [IgnoreRules.of(folder, file.read().split("\n"))]
    except OSError:
        return []


def inherited(top: str) -> list[IgnoreRules]:
    """The rules of the folders above `top` in its repository. If they ignore it, then naming it overrules them."""
    rules: list[IgnoreRules] = []
    folder = os.path.abspath(top)
    repository = repository_of(folder) or folder
    while folder != repository:
        folder = os.path.dirname(folder)
        rules = of_folder(folder) + rules
    return [] if ignores(rules, top, is_folder=True) else rules


def ignores(rules: list[IgnoreRules], path: str, is_folder: bool) -> bool:
    """The verdict of the last pattern that matches. As in Git, all in an ignored folder is ignored."""
    whole = os.path.abspath(path)
    rules = [each for each in rules if whole != each.folder and whole.startswith(os.path.join(each.folder, ""))]
    if rules and ignores(rules, os.path.dirname(whole), is_folder=True):
        return True
    for folder, patterns in reversed(rules):
        relative = whole.removeprefix(os.path.join(folder, "")).replace(os.sep, "/")
        for pattern in reversed(patterns):
            if (is_folder or not pattern.only_folders) and pattern.regex.fullmatch(relative):
                return not pattern.is_negated
    return False
