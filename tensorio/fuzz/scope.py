"""Which valid models to make: all that a format has, or the part that one loader supports."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Self, TypeAlias

Labels: TypeAlias = str | int | Iterable[object] | None
"""One label of a variant, several, or None for all."""


class OutOfScope(BaseException):
    """An example needs a variant that is ruled out. Not an `Exception`, so that no attempt on the way swallows it."""


class Scope(NamedTuple):
    """The first three are as in `fields.Draw`."""

    unusual: bool = False
    runnable: bool = False
    ascii: bool = False
    only: Mapping[str, Collection[str]] = {}
    """The labels that are allowed, for each axis of variants that is narrowed."""

    @classmethod
    def of(cls, unusual: bool, runnable: bool, ascii: bool, axes: Mapping[str, Labels]) -> Self:
        only = {axis: labels_of(labels) for axis, labels in axes.items() if labels is not None}
        if "entry" in only:  # a suffix, with or without its dot
            only["entry"] = ["." + label.removeprefix(".") for label in only["entry"]]
        return cls(unusual, runnable, ascii, only)

    def allows(self, axis: str, label: str) -> bool:
        return axis not in self.only or label in self.only[axis]

    def spelled(self) -> str:
        return "; ".join(f"{axis} {' or '.join(labels) or 'none'}" for axis, labels in self.only.items())


def labels_of(labels: object) -> list[str]:
    """Labels as text. A numpy dtype or scalar type stands for its name."""
    several = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    return [label.__name__ if isinstance(label, type) else str(label) for label in several]


EVERYTHING = Scope()
