"""Gathering every reason against an update, so that one run shows them all."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tensorio.errors import Error, UnknownTensorError

_MOST_HINTS = 5
"""Finding the nearest name takes time, and the first few show the pattern."""


class UnknownTensorsError(UnknownTensorError):
    """Several names that a model does not have."""

    def __init__(self, names: Sequence[str], known: Collection[str]) -> None:
        super().__init__(names[0], list(known))
        self._names = list(names)

    def __str__(self) -> str:
        lines = [str(UnknownTensorError(name, self._known)) for name in self._names[:_MOST_HINTS]]
        if rest := self._names[_MOST_HINTS:]:
            lines.append(f"nor is any named {listed(rest)}")
        advice = "Leave them out with `exclude=`. If an exporter renamed them, give what it exported as `like=`"
        return "; ".join(lines) + ". " + advice

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._names, self._known)


def listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))


def refuse(faults: Sequence[str]) -> None:
    if faults:
        raise Error(". ".join(dict.fromkeys(faults)))
