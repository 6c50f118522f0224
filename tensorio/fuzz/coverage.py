"""The parts of a schema for which no valid value is found."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from tensorio.errors import Error
from tensorio.schemas import fields

_ENOUGH = 20
"""A part that has failed so often and never succeeded is a gap, and so many quiet attempts end the search."""


class Unsatisfied(Error):
    """No valid value was found for a field."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"cannot generate {f'the field {self.path!r}' if self.path else 'a value'}: {self.cause}"


@dataclass(frozen=True)
class SchemaPart:
    """A branch or a list's item. Wherever one construct is used, it is one part."""

    path: str = field(compare=False)
    schema: fields.Schema


class Coverage:
    """Which branches and list items of a schema have come up in a valid value.

    Drawing again until a value is valid would hide a part that never is: the values would just all lack it.
    """

    def __init__(self) -> None:
        self._reached: set[SchemaPart] = set()
        self._failures: dict[SchemaPart, Counter[tuple[str, str]]] = {}
        self._entered: set[SchemaPart] = set()
        self._attempts = self._last_news = 0

    def enter(self, part: SchemaPart) -> None:
        """The value at hand includes this part."""
        self._meet(part)
        self._entered.add(part)

    def miss(self, part: SchemaPart) -> None:
        """No way was found to select this branch, though one may exist."""
        self._meet(part)
        self._failures[part][part.path, "no values were found that select one of its branches"] += 1

    def _meet(self, part: SchemaPart) -> None:
        if part not in self._failures:
            self._failures[part], self._last_news = Counter(), self._attempts

    def urgency(self, part: SchemaPart) -> int:
        """For ordering branches. Every other attempt steers to the open ones; the rest can avoid a bad neighbour."""
        return -1 if self._attempts % 2 and self._is_open(part) else 0

    def _is_open(self, part: SchemaPart) -> bool:
        return part not in self._reached and self._failures.get(part, Counter()).total() < _ENOUGH

    def finish(self, failure: Unsatisfied | None) -> None:
        """End an attempt."""
        if failure is None:
            self._reached |= self._entered
        else:
            for part in self._entered:
                self._failures[part][failure.path or part.path, failure.cause] += 1
        self._entered, self._attempts = set(), self._attempts + 1

    @property
    def settled(self) -> bool:
        return self._attempts > self._last_news + _ENOUGH and not any(map(self._is_open, self._failures))

    def gap(self) -> Unsatisfied | None:
        """The commonest reason why some part has never come up."""
        reasons: Counter[tuple[str, str]] = Counter()
        for part, failures in self._failures.items():
            if part not in self._reached and not self._is_open(part):
                reasons += failures
        return Unsatisfied(*reasons.most_common(1)[0][0]) if reasons else None
