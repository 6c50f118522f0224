"""Finding every message of one type in a tree of records, wherever the declarations let it lie."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import Any

from .declarations import MessageField, MessageType
from .records import UNKNOWN, Record, copied, position, record_class
from .wire import MAX_DEPTH, check_depth, too_deep

_Opened = tuple[Record, Record, tuple[str, ...]]
"""A message, its parent, and the names of the fields that lead to it."""
_Ways = dict[MessageType, dict[str, MessageField]]
"""For each type of message, the fields to enter."""
_PLACE = attrgetter("record._extents")


@dataclass(slots=True)
class Occurrence:
    """A message, and the way to it."""

    record: Record
    field: str
    """The name of the field that holds it. The outermost message has none."""
    parent: Any
    """The `Occurrence` of the message that has this field."""
    depth: int

    @property
    def start(self) -> int:
        return self.record._extents[0][0]

    @property
    def is_whole(self) -> bool:
        """False if the data was cut off within it."""
        return self.record._extents[-1][1] <= self.record._origin.size


class MessageFinder:
    """Finds the `target` messages under a `root` message. Messages that cannot hold one are skipped."""

    def __init__(self, root: MessageType, target: MessageType) -> None:
        self.root = root
        self.target = target

    @cached_property
    def _inner(self) -> list[tuple[MessageType, MessageField]]:
        return [(message, m) for message in self.root.reachable() for m in message.members.values() if not m.scalar]

    @cached_property
    def _ways(self) -> _Ways:
        """Each message that can hold a target, with the fields through which it can; and the target, with its own."""
        ways: _Ways = {self.target: {}}
        goals = [self.target]
        for goal in goals:
            for message, member in self._inner:
                if member.message is goal:
                    goals += [] if message in ways else [message]
                    ways.setdefault(message, {})[member.name] = member
        for member in self.target.members.values():
            if not member.scalar:
                ways[self.target][member.name] = member
                ways.setdefault(member.message, {})
        return ways

    def find(self, record: Record, strict: bool = False) -> Iterator[Occurrence]:
        """The targets in a record's bytes as they were parsed, in file order.

        A wrong length can hide a target inside a message that is skipped. Reading out of step then usually meets an
        unknown field, so a `strict` search that meets one goes on to `verify`.
        """
        walk = _Walk(self._ways, self.target)
        yield from walk.targets(record)
        if strict and walk.met_unknown_field:
            self.verify(record)

    def verify(self, record: Record) -> None:
        """Raise for damage in the messages that `find` skips."""
        ways: _Ways = {message: {} for message in self.root.reachable()}
        for message, member in self._inner:
            if member.message is not self.target:
                ways[message][member.name] = member
        for _ in _Walk(ways, self.target).targets(record):
            pass

    def opened(self, copy: Record, parsed: Record, starts: Sequence[int]) -> Iterator[_Opened]:
        """Targets that can be changed without changing what `copy` was `copied` from.

        They are those that began at the sorted `starts` in the bytes of `parsed`, and all that may have been edited
        or added.
        """

        def matters(value: Any) -> bool:
            if position(value, parsed) is None or value._values:
                return True
            return bisect_left(starts, value._extents[0][0]) < bisect_left(starts, value._extents[-1][1])

        def enter(parent: Record, path: tuple[str, ...]) -> Iterator[_Opened]:
            check_depth(len(path), None)
            for name, member in self._ways[parent._message].items():
                if name not in parent:
                    continue
                items = list(parent[name]) if member.repeated else [parent[name]]
                chosen = [index for index, item in enumerate(items) if matters(item)]
                for index in chosen:
                    items[index] = copied(member.message, items[index])
                parent[name] = items if member.repeated else items[0]
                for index in chosen:
                    if member.message is self.target:
                        yield items[index], parent, (*path, name)
                    else:
                        yield from enter(items[index], (*path, name))

        return enter(copy, ())


class _Walk:
    """Goes through the fields that `ways` names, depth first. It keeps no record that it has passed."""

    def __init__(self, ways: _Ways, target: MessageType) -> None:
        self._ways = ways
        self._target = target
        self.met_unknown_field = False

    def targets(self, root: Record) -> Iterator[Occurrence]:
        origin, pending = root._origin, [Occurrence(root, "", None, 0)]
        while pending:
            found = pending.pop()
            record, depth = found.record, found.depth
            if depth > MAX_DEPTH:
                raise origin.fault(too_deep(found.start))
            if record._message is self._target:
                yield found
            ways, index = self._ways[record._message], record._index()
            if UNKNOWN in index:
                self.met_unknown_field = True
            inner = []
            for name in index:
                if name not in ways:
                    continue
                member, occurrences = ways[name], index[name]
                new = record_class(member.message)
                if member.repeated or len(occurrences) == 1:
                    for field in occurrences:
                        inner.append(Occurrence(new(origin, [field[2:]]), name, found, depth + 1))
                else:  # the parts of a single message make one
                    inner.append(Occurrence(new(origin, [field[2:] for field in occurrences]), name, found, depth + 1))
            if len(inner) > 1:
                inner.sort(key=_PLACE, reverse=True)
            pending += inner
