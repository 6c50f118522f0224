"""Trying a model with other contents for some of its files, to learn what was done to it."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from functools import cached_property
from typing import TypeAlias

from tensorio.adapter.binding import Opener
from tensorio.adapter.shards import numbered_like
from tensorio.errors import Error, FormatError
from tensorio.files.ranges import File
from tensorio.files.source import Source
from tensorio.model import Model
from tensorio.tensor import end_of

Changed: TypeAlias = Mapping[str, bytes | File]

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

    def mends(self, changed: Changed) -> bool:
        """Whether the model opens with these files changed, or at least gets on to a file that it had not reached."""
        error = self.failure(changed)
        return not error or all(self.source.label(name) != error.file for name in [*self.source.files, *changed])

    def stand_in_for(self, missing: str) -> str | None:
        """The one file beside a missing companion that fits in its place, if there is just one."""
        own = set(() if self.outline is None else self.outline.files)
        others = [name for name in self.source.beside(missing) if name not in own]
        alike = [name for name in others if _plain_name(name) == _plain_name(missing)]
        if alike:
            fitting = [name for name in alike[:_MOST_TRIED] if self._fits(missing, name, exactly=False)]
        elif len(own) > 2:  # shards have equal sizes, so that says nothing of which one a file is
            fitting = []
        else:  # with only its size to go by, it must be of the same kind
            suffix = posixpath.splitext(missing)[1].lower()
            same_kind = [name for name in others if posixpath.splitext(name)[1].lower() == suffix]
            tried = same_kind if len(same_kind) <= _MOST_TRIED else []
            fitting = [name for name in tried if self._fits(missing, name, exactly=True)]
        return fitting[0] if len(fitting) == 1 else None

    def _fits(self, missing: str, name: str, exactly: bool) -> bool:
        try:
            file = self.source.variant({}).file(name)
            if not exactly:
                return self.mends({missing: file})
            tensors = self.opener(self.source.variant({missing: file}), True, False).binding.parsed.tensors
        except Error:
            return False
        ends = [end_of(tensor) for tensor in tensors if tensor.file == missing]
        return not ends or max(ends) + 4 > file.size  # some formats pad their last tensor, and some allow any surplus

    def swap_for(self, failed: str) -> tuple[str, str] | None:
        """The two shards whose exchange mends the model, if there is just one such pair."""
        shards = [] if self.outline is None else self.outline.files[1:]
        shards = shards or numbered_like(self.source.entry)  # reading parts that are out of order stops early
        shards = shards or [name for name in self.source.files if name != self.source.entry]
        if not 1 < len(shards) <= _MOST_TRIED:
            return None
        source, first = self.source.variant({}), failed if failed in shards else shards[-1]
        pairs = [(first, other) for other in shards if other != first and other in source]
        mending = [(a, b) for a, b in pairs if not self.failure({a: source.file(b), b: source.file(a)})]
        return mending[0] if len(mending) == 1 else None


def _plain_name(name: str) -> str:
    return _ADDED_TO_NAMES.sub("", os.path.basename(name).casefold())
