"""Trying a model with other contents for some of its files, to learn what was done to it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

from tensorio.adapter.shards import numbered_like
from tensorio.errors import Error, FormatError
from tensorio.files.ranges import File
from tensorio.files.source import Source
from tensorio.model import Model, Opener
from tensorio.schemas import fields
from tensorio.tensor import end_of

Changed: TypeAlias = Mapping[str, bytes | File]

_CHUNK = 1 << 20
_MOST_TRIED = 64
"""How many files are tried in the place of one."""
_ADDED_TO_NAMES = re.compile(r"( ?\(\d+\)| - copy| copy( \d+)?)(?=\.|$)|\.(txt|bytes|download|dms)$|%20| ")
"""What browsers, file managers and Unity's users add to a file's name."""


class Trials:
    def __init__(self, source: Source, opener: Opener) -> None:
        self.source = source.variant({})
        """The files as they were when the trouble was met. Trials do not add to them."""
        self.opener = opener

    def name_of(self, error: FormatError) -> str | None:
        """The name by which the model knows the file that an error is in."""
        names = [
            *self.source.files,
            *(self.outline.files if error.kind == "missing-file" and self.outline is not None else ()),
        ]
        return next((name for name in names if self.source.label(name) == error.file), None)

    @cached_property
    def outline(self) -> Model | None:
        """The model as far as its headers tell."""
        try:
            return self.opener(self.source.variant({}), False, True)
        except Error:
            return None

    def failure(self, changed: Changed, strict: bool = True) -> FormatError | None:
        try:
            self.opener(self.source.variant(changed), strict, False)
        except FormatError as error:
            return error
        return None

    def opens(self, changed: Changed) -> bool:
        """Whether the model opens with these files changed, or at least gets on to a file that it had not reached."""
        error = self.failure(changed)
        return not error or all(self.source.label(name) != error.file for name in [*self.source.files, *changed])

    def renamed(self, missing: str) -> str | None:
        """The one file that has a missing companion's name but for what a browser adds, and fits in its place."""
        alike = [name for name in self._beside(missing) if _plain_name(name) == _plain_name(missing)]
        return _only([name for name in alike[:_MOST_TRIED] if self._fits(missing, name, exactly=False)])

    def same_sized(self, missing: str) -> str | None:
        """The one file with the suffix and the size of a missing companion. It may well be another model's."""
        suffix = posixpath.splitext(missing)[1].lower()
        alike = [name for name in self._beside(missing) if posixpath.splitext(name)[1].lower() == suffix]
        is_shard = self.outline is not None and len(self.outline.files) > 2  # its siblings have that size too
        if is_shard or len(alike) > _MOST_TRIED:
            return None
        return _only([name for name in alike if self._fits(missing, name, exactly=True)])

    def _beside(self, missing: str) -> list[str]:
        own = set(() if self.outline is None else self.outline.files)
        return [name for name in self.source.beside(missing) if name not in own]

    def _fits(self, missing: str, name: str, exactly: bool) -> bool:
        try:
            file = self.source.variant({}).file(name)
            if not exactly:
                return self.opens({missing: file})
            tensors = self.opener(self.source.variant({missing: file}), True, False).binding.parsed.tensors
        except Error:
            return False
        ends = [end_of(tensor) for tensor in tensors if tensor.file == missing]
        return not ends or max(ends) + 4 > file.size  # some formats pad their last tensor, and some allow any surplus

    def swap_for(self, failed: str) -> tuple[str, str] | None:
        """The two shards whose exchange gives the only order in which the model opens."""
        shards = [] if self.outline is None else self.outline.files[1:]
        shards = shards or numbered_like(self.source.entry)  # reading parts that are out of order stops early
        shards = shards or [name for name in self.source.files if name != self.source.entry]
        source = self.source.variant({})
        if not 1 < len(shards) <= _MOST_TRIED or not all(name in source for name in shards):
            return None
        files, first = {name: source.file(name) for name in shards}, failed if failed in shards else shards[-1]
        other = _only([name for name in shards if name != first and not self.failure(_swapped(files, first, name))])
        if other is None:
            return None
        # Shards with no header open in any order if they have one size, and then nothing tells the right one.
        files = _swapped(files, first, other)
        by_size = sorted(files, key=lambda name: files[name].size)
        alike = [(a, b) for a, b in pairwise(by_size) if files[a].size == files[b].size]
        return (first, other) if all(self.failure(_swapped(files, a, b)) for a, b in alike) else None


def starts_over(data: fields.Data, start: int) -> bool:
    """Whether all that precedes `start` comes again from there, as when a server ignores the range of a resumption."""
    if not 0 < start < len(data) - start or len(set(bytes(data[: min(start, 256)]))) <= 8:  # constants repeat anyway
        return False
    first, again = data[:start], data[start : 2 * start]
    return all(bytes(first[at : at + _CHUNK]) == bytes(again[at : at + _CHUNK]) for at in range(0, start, _CHUNK))


def _swapped(files: dict[str, File], first: str, second: str) -> dict[str, File]:
    return files | {first: files[second], second: files[first]}


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _plain_name(name: str) -> str:
    return _ADDED_TO_NAMES.sub("", os.path.basename(name).casefold())
