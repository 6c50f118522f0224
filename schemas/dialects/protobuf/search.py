"""Finding every message of one type in a large tree, without making a record for each message on the way.

This is to records what the compiler is to construct's interpreter: a plan made from the schema, which knows no field
by name. Tests hold what it finds equal to what the records say.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ...fields.base import Malformed
from .messages import Message, MessageField
from .records import Record, copied, position
from .scanner import EXTENT, EXTENTS, FORMS, MANY, NUMBER, ONE, PASS, RUN, STRAY, TEXT, Hit, Outline, Plan, Scanner
from .wire import VARINT, check_depth

_Opened = tuple[Record, Record, tuple[str, ...]]
"""A message, its parent, and the names of the fields that lead to it."""

_SHORT_KEYS = frozenset(range(8, 128))


class Search:
    """Finds the `target` messages under a `root` message, wherever its schema lets them lie.

    `wanted` names, for each type of message, the fields to note. Other messages are skipped.
    A search `around` the targets finds nothing: it skips them, and raises for damage in any other message.
    """

    def __init__(
        self, root: Message, target: Message, wanted: Mapping[Message, Collection[str]], around: bool = False
    ) -> None:
        self.root = root
        self.target = target
        self.wanted = wanted
        self.around = around

    @cached_property
    def _inner(self) -> list[tuple[Message, MessageField]]:
        return [(message, m) for message in self.root.reachable() for m in message.members.values() if not m.scalar]

    @cached_property
    def _ways(self) -> dict[Message, dict[str, MessageField]]:
        """The target, then each message that can hold one, with the fields through which it can."""
        ways: dict[Message, dict[str, MessageField]] = {self.target: {}}
        goals = [self.target]
        for goal in goals:
            for message, member in self._inner:
                if member.type == goal.title:
                    goals += [] if message in ways else [message]
                    ways.setdefault(message, {})[member.name] = member
        return ways

    @cached_property
    def _plans(self) -> dict[Message, Plan]:
        plans = {message: Plan(message is self.target) for message in self.root.reachable()}
        leading = list(self._ways)
        for message, member in self._inner:
            noted = member.name in self.wanted.get(message, ())
            needed = noted or member.name in self._ways.get(message, ())
            if (member.message is not self.target) if self.around else needed:
                action = ONE if not member.repeated else MANY if noted else PASS
                plans[message].steps[member.key] = action, member.name, plans[member.message]
        for message in leading:
            plans[message].steps |= dict.fromkeys(_SHORT_KEYS.difference(message.by_key), (STRAY, "", None))
        for message in leading[1:]:
            plans[message].idle = forms = list(FORMS)
            for key in filter(lambda key: key < 128, plans[message].steps):
                forms[key] = 0
        for message, names in self.wanted.items():
            for member in map(message.members.__getitem__, names):
                if scalar := member.scalar:
                    numbers = scalar.form == VARINT and member.rule != "packed"
                    action = (NUMBER if numbers else TEXT if member.type == "string" else EXTENT) + member.repeated
                    plans[message].steps[member.run_key] = RUN if numbers else action, member.name, scalar
                    plans[message].steps[member.key] = action, member.name, None
        others = [plan for plan in plans.values() if not plan.is_target]
        if not any(action in (EXTENT, EXTENTS) for plan in others for action, _, _ in plan.steps.values()):
            for plan in others:
                plan.recurs = True
        return plans

    @cached_property
    def _around(self) -> Search:
        return Search(self.root, self.target, {}, around=True)

    def verify(self, record: Record) -> None:
        """Raise for damage in the messages that `find` skips."""
        self._around.find(record)

    def find(self, record: Record, wary: bool = False) -> list[Hit]:
        """The targets in a record's bytes as they were parsed, in file order. Cut-off ones stop past the end.

        A wrong length can hide a target inside a message that is skipped. Reading out of step then usually meets an
        unknown field, so a `wary` search that meets one goes on to `verify`.
        """
        return self.outlined(record, wary)[1]

    def outlined(self, record: Record, wary: bool = False) -> tuple[Outline, list[Hit]]:
        """The outline of the record itself, and what `find` gives."""
        scanner, outline = Scanner(record._origin), Outline()
        try:
            for start, stop in record._extents:
                scanner.scan(self._plans[record._message], b"", 0, start, stop, outline, None, 0)
        except Malformed as error:
            raise record._origin.fault(error) from None
        if wary and scanner.met_stray:
            self.verify(record)
        if record._message is self.target:
            return outline, [(outline, ("", {}, None), *record._extents[0], None)]
        return outline, scanner.hits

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
