"""Finding every message of one type in a large tree, without making a record for each message on the way.

This is to records what the compiler is to construct's interpreter: a plan made from the schema, which knows no field
by name. It frames only the commonest spellings itself and leaves the rest, and every error, to `wire`. Tests hold what
it finds equal to what the records say.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ...fields.base import Malformed
from .messages import Member, Message
from .records import Record, copied, position
from .wire import DELIMITED, MAX_DEPTH, VARINT, check_depth, frame, frames, read_varint

Outline = dict[str, Any]
"""The wanted fields of a message, undecoded: a varint is an unsigned int, and any other scalar is its `Extent`.

A repeated field is a list. For a `packed` one that is a list of extents which together make one run.
"""
Trail = tuple[str, Outline, Any]
"""The way to a message: the name of the field that holds it, the outline of its parent, and the parent's trail."""
Hit = tuple[Outline, Trail, int, int]
"""A message that was found, the way to it, and where it starts and stops."""
_Opened = tuple[Record, Record, tuple[str, ...]]
"""A message, its parent, and the names of the fields that lead to it."""

# What to do with a field. `find` relies on this order.
_EXTENT, _EXTENTS = 0, 1  # note where its value is; for a repeated field, in a list
_NUMBER, _NUMBERS = 2, 3  # note its varint
_RUN = 4  # note the varints of a packed run
_STRAY = 5  # note that the message has no such field
_ONE = 6  # enter a single message, whose parts are merged
_PASS = 7  # enter one of many messages
_MANY = 8  # enter it, and note its outline in a list
# For each first byte of a field: 2 if it is a whole key before a length, 1 if before a varint, else 0.
_FORMS = [{DELIMITED: 2, VARINT: 1}.get(byte & 7, 0) if 8 <= byte < 128 else 0 for byte in range(256)]
_SHORT_KEYS = frozenset(range(8, 128))


class _Plan:
    """What to do with each key of a message."""

    def __init__(self, is_target: bool) -> None:
        self.is_target = is_target
        self.steps: dict[int, tuple[int, str, Any]] = {}
        self.ways: dict[str, Member] = {}
        self.forms: list[int] | None = None
        """`_FORMS` without the keys of `steps`, for a message that matters only if it holds a target."""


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
    def _plans(self) -> dict[Message, _Plan]:
        messages = self.root.reachable()
        plans = {message: _Plan(message is self.target) for message in messages}
        inner = [(message, m) for message in messages for m in message.members.values() if not m.scalar]
        leading = [self.target]
        for goal in leading:
            for message, member in inner:
                if member.type == goal.title:
                    plans[message].ways[member.name] = member
                    if message not in leading:
                        leading.append(message)
        for message, member in inner:
            noted = member.name in self.wanted.get(message, ())
            needed = noted or member.name in plans[message].ways
            if (member.message is not self.target) if self.around else needed:
                action = _ONE if not member.repeated else _MANY if noted else _PASS
                plans[message].steps[member.key] = action, member.name, plans[member.message]
        for message in leading:
            plans[message].steps |= dict.fromkeys(_SHORT_KEYS.difference(message.by_key), (_STRAY, "", None))
        for message in leading[1:]:
            plans[message].forms = forms = list(_FORMS)
            for key in filter(lambda key: key < 128, plans[message].steps):
                forms[key] = 0
        for message, names in self.wanted.items():
            for member in map(message.members.__getitem__, names):
                if scalar := member.scalar:
                    numbers = scalar.form == VARINT and member.rule != "packed"
                    action = (_NUMBER if numbers else _EXTENT) + member.repeated
                    plans[message].steps[member.run_key] = _RUN if numbers else action, member.name, scalar
                    plans[message].steps[member.key] = action, member.name, None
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
        origin, hits, strays = record._origin, list[Hit](), list[int]()
        data, size, partial, forms = origin.data, len(origin.data), origin.partial, _FORMS

        def scan(steps: Any, start: int, stop: int, outline: Outline, trail: Any, depth: int) -> None:
            at = start
            try:
                while at < stop:
                    key = data[at]
                    number = data[at + 1]
                    form = forms[key] if number < 128 else 0
                    if form == 2:  # a length of one byte
                        first = at + 2
                        at = first + number
                    elif form == 1:  # a varint of one byte
                        first = at + 1
                        at += 2
                    elif forms[key] == 2 and (high := data[at + 2]) < 128:  # a length of two bytes
                        first = at + 3
                        at = first + number - 128 + (high << 7)
                    elif (
                        key & 0x87 == 0x80 and 0 < number < 128 and data[at + 2] < 128
                    ):  # a key of two, a varint of one
                        key += (number << 7) - 128
                        number = data[first := at + 2]
                        at += 3
                    else:
                        key, _, first, at = frame(data, at, min(stop, size))
                        if key & 7 == VARINT and key in steps:
                            number = read_varint(data, first, at)[0]
                    if key not in steps:
                        continue
                    action, name, inner = steps[key]
                    if action == _EXTENT:
                        outline[name] = first, at
                    elif action == _NUMBER:
                        outline[name] = number
                    elif action <= _NUMBERS:
                        if name in outline:
                            outline[name].append(number if action == _NUMBERS else (first, at))
                        else:
                            outline[name] = [number if action == _NUMBERS else (first, at)]
                    elif action >= _ONE:
                        if at > stop and stop <= size:
                            break
                        if action == _PASS and (idle := inner.forms) and at < size:
                            ahead = first  # most nodes of a graph end here: nothing but short strings
                            while ahead < at and idle[data[ahead]] == 2 and (number := data[ahead + 1]) < 128:
                                ahead += number + 2
                            if ahead == at:
                                continue
                        child: Outline = {}
                        way = name, outline, trail
                        if action == _ONE and name in outline:
                            child = outline[name]
                        else:
                            if action == _ONE:
                                outline[name] = child
                            elif action == _MANY:
                                outline.setdefault(name, []).append(child)
                            if inner.is_target:
                                hits.append((child, way, first, at))
                        if depth == MAX_DEPTH:
                            check_depth(depth + 1, first)
                        scan(inner.steps, first, at, child, way, depth + 1)
                    elif action == _STRAY:
                        strays.append(key)
                    else:
                        run = inner.items(data, first, min(at, size))
                        outline.setdefault(name, []).extend([read_varint(data, *item)[0] for item in run])
                else:
                    if at == stop:
                        return
            except IndexError:
                pass
            except Malformed as error:
                if not (stop > size and error.missing):
                    raise
            for _ in frames(data, start, stop, partial):  # which names the fault, unless it is the cut
                pass

        try:
            outline: Outline = {}
            for start, stop in record._extents:
                scan(self._plans[record._message].steps, start, stop, outline, None, 0)
        except Malformed as error:
            raise origin.fault(error) from None
        finally:
            scan = None  # type: ignore[assignment]  # it refers to itself, which would keep the file mapped
        if wary and strays:
            self.verify(record)
        return [(outline, ("", {}, None), *record._extents[0])] if record._message is self.target else hits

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
            for name, member in self._plans[parent._message].ways.items():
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
