"""Which valid models to make: all that a format has, or the part that one loader supports."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple


class OutOfScope(BaseException):
    """An example needs a variant that is ruled out. Not an `Exception`, so that no attempt on the way swallows it."""


class Scope(NamedTuple):
    """The first three are as in `fields.Draw`."""

    unusual: bool = False
    runnable: bool = False
    ascii: bool = False
    only: Mapping[str, Collection[str]] = MappingProxyType({})
    """The labels that are allowed, for each axis of variants that is narrowed."""

    def allows(self, axis: str, label: str) -> bool:
        return axis not in self.only or label in self.only[axis]


EVERYTHING = Scope()
