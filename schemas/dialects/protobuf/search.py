"""Finding every message of one type in a large tree, without making a record for each message on the way.

This is to records what the compiler is to construct's interpreter: a plan made from the schema, which knows no field
by name. It frames only the commonest spellings itself and leaves the rest, and every error, to `Origin`. Tests hold
what it finds equal to what the records say.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from ...fields.base import Malformed
from .messages import Message, MessageField
from .origin import Origin
from .records import Record, copied, position
from .wire import DELIMITED, MAX_DEPTH, VARINT, check_depth, frame, read_varint

Outline = dict[str, Any]
"""The wanted fields of a message, undecoded: a varint is unsigned, a string is bytes, another scalar is its `Extent`.

A repeated field is a list. For a `packed` one that is a list of extents which together make one run.
"""
Trail = tuple[str, Outline, Any]
"""The way to a message: the name of the field that holds it, the outline of its parent, and the parent's trail."""
Hit = tuple[Outline, Trail, int, int]
"""A message that was found, the way to it, and where it starts and stops."""
_Opened = tuple[Record, Record, tuple[str, ...]]
"""A message, its parent, and the names of the fields that lead to it."""

# What to do with a field. `_Scanner` relies on this order. For a repeated field the odd ones note it in a list.
_TEXT, _TEXTS = 0, 1  # note its bytes
_NUMBER, _NUMBERS = 2, 3  # note its varint
_EXTENT, _EXTENTS = 4, 5  # note where its value is
_RUN = 6  # note the varints of a packed run
_STRAY = 7  # note that the message has no such field
_ONE = 8  # enter a single message, whose parts are merged
_PASS = 9  # enter one of many messages
_MANY = 10  # enter it, and note its outline in a list
# For each first byte of a field: 2 if it is a whole key before a length, 1 if before a varint, else 0.
_FORMS = [{DELIMITED: 2, VARINT: 1}.get(byte & 7, 0) if 8 <= byte < 128 else 0 for byte in range(256)]
_SHORT_KEYS = frozenset(range(8, 128))
_CHUNK = 1 << 16
"""The most that is scanned at a time. It is copied, as `bytes` are quicker to index and slice than a view."""
_PADDING = bytes(2)
"""Follows each chunk, so that looking ahead needs no test for its end."""
_Steps = dict[int, tuple[int, str, Any]]
"""For each key: what to do, the field's name, and the plan of its message or the scalar type of its run."""


class _Plan:
    """What to do with each key of a message."""

    def __init__(self, is_target: bool) -> None:
        self.is_target = is_target
        self.steps: _Steps = {}
        self.ways: dict[str, MessageField] = {}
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
                    action = (_NUMBER if numbers else _TEXT if member.type == "string" else _EXTENT) + member.repeated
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
        return self.outlined(record, wary)[1]

    def outlined(self, record: Record, wary: bool = False) -> tuple[Outline, list[Hit]]:
        """The outline of the record itself, and what `find` gives."""
        scanner, outline = _Scanner(record._origin), Outline()
        try:
            for start, stop in record._extents:
                scanner.walk(self._plans[record._message].steps, start, stop, outline, None, 0)
        except Malformed as error:
            raise record._origin.fault(error) from None
        if wary and scanner.met_stray:
            self.verify(record)
        if record._message is self.target:
            return outline, [(outline, ("", {}, None), *record._extents[0])]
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


class _Scanner:
    """One pass over an origin. `walk` fetches the bytes, and `scan` is the inner loop over those at hand."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.hits: list[Hit] = []
        self.met_stray = False

    def walk(self, steps: _Steps, at: int, stop: int, outline: Outline, trail: Trail | None, depth: int) -> None:
        """Scan a message of any size, without reading the values that are skipped or only located."""
        origin = self.origin
        end = min(stop, origin.size)
        while at < end:
            buffer, base = origin.window(at, 1)
            chunk = buffer[at - base : min(end, at + _CHUNK) - base]
            at += self.scan(steps, bytes(chunk) + _PADDING, at, 0, len(chunk), outline, trail, depth)
            # The next field goes on past the chunk, or is damaged, which raises here.
            if (field := next(origin.frames(at, stop), None)) is None:
                return
            key, start, first, at = field
            if key not in steps:
                continue
            needs_value = steps[key][0] < _EXTENT or steps[key][0] == _RUN or key & 7 != DELIMITED
            if at <= end or not needs_value:
                held = origin.read(start, at if needs_value else first)
                self.scan(steps, bytes(held) + _PADDING, start, 0, at - start, outline, trail, depth)

    def scan(
        self, steps: _Steps, data: bytes, base: int, at: int, stop: int, outline: Outline, trail: Any, depth: int
    ) -> int:
        """Scan the fields from `at` in `data`, which lies at `base`. Returns where the last that fits `stop` ends."""
        forms = _FORMS
        while at < stop:
            key = data[at]
            number = data[at + 1]
            form = forms[key] if number < 128 else 0
            if form == 2:  # a length of one byte
                first = at + 2
                last = first + number
            elif form == 1:  # a varint of one byte
                first = at + 1
                last = at + 2
            elif forms[key] == 2 and (high := data[at + 2]) < 128:  # a length of two bytes
                first = at + 3
                last = first + number - 128 + (high << 7)
            elif key & 0x87 == 0x80 and 0 < number < 128 and data[at + 2] < 128:  # a key of two, a varint of one
                key += (number << 7) - 128
                number = data[first := at + 2]
                last = at + 3
            else:
                try:
                    key, _, first, last = frame(data, at, stop)
                except Malformed:
                    return at
                if key & 7 == VARINT and key in steps:
                    number = read_varint(data, first, last)[0]
            if last > stop:
                return at
            at = last
            if key not in steps:
                continue
            action, name, inner = steps[key]
            if action < _RUN:
                value = (
                    data[first:at] if action < _NUMBER else number if action < _EXTENT else (base + first, base + at)
                )
                if not action & 1:
                    outline[name] = value
                elif name in outline:
                    outline[name].append(value)
                else:
                    outline[name] = [value]
            elif action >= _ONE:
                if depth == MAX_DEPTH:
                    check_depth(depth + 1, base + first)
                at_hand = at + 2 <= len(data)  # with the padding
                if action == _PASS and (idle := inner.forms) and at_hand:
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
                        self.hits.append((child, way, base + first, base + at))
                if not at_hand:
                    self.walk(inner.steps, base + first, base + at, child, way, depth + 1)
                elif (reached := self.scan(inner.steps, data, base, first, at, child, way, depth + 1)) < at:
                    next(self.origin.frames(base + reached, base + at))  # raises
            elif action == _STRAY:
                self.met_stray = True
            else:
                run = inner.items(memoryview(data[first:at]), base + first)
                outline.setdefault(name, []).extend([read_varint(item, 0, len(item))[0] for _, item in run])
        return at
