"""The inner loop of a `Search`. It frames the commonest spellings itself, and leaves every error to `Origin`."""

from __future__ import annotations

from typing import Any, NamedTuple

from ...fields.base import Malformed
from .origin import Origin
from .wire import DELIMITED, MAX_DEPTH, MAX_VARINT_BYTES, VARINT, check_depth, frame, read_varint

Outline = dict[str, Any]
"""The wanted fields of a message, undecoded: a varint is unsigned, a string is bytes, another scalar is its `Extent`.

A repeated field is a list. For a `packed` one that is a list of extents which together make one run.
"""
Trail = tuple[str, Outline, Any]
"""The way to a message: the name of the field that holds it, the outline of its parent, and the parent's trail."""
Hit = tuple[Outline, Trail, int, int, bytes | None]
"""A message that was found, the way to it, where it starts and stops, and its one string if it is a twin.

A twin has the same bytes as an earlier item of its list, but for that string and the value of its last field. It is
given the very outline of that item. Lists of tensors are mostly twins, and each takes a third of the time.
"""

# What to do with a field. `scan` relies on this order. The odd one of each pair is for a list.
TEXT, TEXTS = 0, 1  # note its bytes
NUMBER, NUMBERS = 2, 3  # note its varint
EXTENT, EXTENTS = 4, 5  # note where its value is
RUN = 6  # note the varints of a packed run
STRAY = 7  # note that the message has no such field
ONE = 8  # enter a single message, whose parts are merged
PASS = 9  # enter one of many messages
MANY = 10  # enter it, and note its outline in a list
FORMS = [{DELIMITED: 2, VARINT: 1}.get(byte & 7, 0) if 8 <= byte < 128 else 0 for byte in range(256)]
"""For each first byte of a field: 2 if it is a whole key before a length, 1 if before a varint, else 0."""

_CHUNK = 1 << 16
"""The most that is at hand at a time. It is copied, as `bytes` are quicker to index and slice than a view."""
_HEAD = 2 * MAX_VARINT_BYTES
"""The longest that a key and a number can be. A chunk is left while it has that much, so no look ahead can fail."""
_SHORT = 32
_SHALLOW = MAX_DEPTH - _SHORT
"""Above this depth, nothing within a short message can pass the limit."""


class Plan:
    """What to do with each key of a message."""

    def __init__(self, is_target: bool) -> None:
        self.is_target = is_target
        self.steps: dict[int, tuple[int, str, Any]] = {}
        """For each key: what to do, the field's name, and the plan of its message or the scalar type of its run."""
        self.recurs = False
        """Whether equal bytes give equal outlines, with no position in them, unless they hold a target."""
        self.idle: list[int] | None = None
        """`FORMS` without the keys of `steps`, for a message that matters only if it holds a target."""


class _Pattern(NamedTuple):
    """What a message's twins have: these bytes before their string, and those from `resume` to their last value."""

    before: bytes
    resume: int
    after: bytes
    outline: Outline
    trail: Trail


class Scanner:
    """One pass over an origin. Values that are skipped or only located are not read."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.hits: list[Hit] = []
        self.met_stray = False
        self._chunk = b"", 0
        self._seen: dict[tuple[Plan, bytes], Outline] = {}
        """The short messages that hold no target. A graph has the same few attributes again and again."""

    def _chunk_at(self, position: int) -> tuple[bytes, int]:
        """Bytes that go on for more than `_HEAD` after a position, and where they start."""
        data, base = self._chunk
        if not base <= position < base + len(data) - _HEAD:
            buffer, first = self.origin.window(position, _HEAD + 1)
            data = bytes(buffer[position - first : position - first + _CHUNK])
            self._chunk = data + bytes(_HEAD) if position + len(data) == self.origin.size else data, position
        return self._chunk

    def scan(
        self, plan: Plan, data: bytes, base: int, at: int, stop: int, outline: Outline, trail: Any, depth: int
    ) -> None:
        """Scan the message from `at` to `stop`. Both count from `base`, where `data`, the bytes at hand, lie."""
        steps, forms, origin = plan.steps, FORMS, self.origin
        end = stop if base + stop <= origin.size else origin.size - base
        edge = len(data) - _HEAD
        patterns: dict[int, _Pattern | tuple[()] | None] | None = None  # by size; None until one is looked for
        while at < end:
            if at >= edge:
                data, first = self._chunk_at(base + at)
                shift, base, edge = first - base, first, len(data) - _HEAD
                at, end, stop = at - shift, end - shift, stop - shift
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
                    key, _, first, last = frame(data, at, at + _HEAD)
                except Malformed:  # or a group, which can be of any length
                    if (field := next(origin.frames(base + at, base + stop), None)) is None:
                        return
                    key, first, last = field[0], field[2] - base, field[3] - base
                if key & 7 == VARINT and key in steps:
                    number = read_varint(data, first, last)[0]
            if last > end:
                # This raises, unless the data was cut off here. Then a value can still be located, or entered.
                is_framed = next(origin.frames(base + at, base + stop), None)
                if not (is_framed and key in steps) or steps[key][0] < EXTENT or steps[key][0] == RUN:
                    return
            at = last
            if key not in steps:
                continue
            action, name, inner = steps[key]
            if action < RUN:
                if action < NUMBER:
                    value: object = data[first:at] if at <= edge else bytes(origin.read(base + first, base + at))
                else:
                    value = number if action < EXTENT else (base + first, base + at)
                if not action & 1:
                    outline[name] = value
                elif name in outline:
                    outline[name].append(value)
                else:
                    outline[name] = [value]
            elif action >= ONE:
                if depth == MAX_DEPTH:
                    check_depth(depth + 1, base + first)
                short = None
                if at - first <= _SHORT and inner.recurs and action != ONE and at <= edge and depth < _SHALLOW:
                    short, found = (inner, data[first:at]), len(self.hits)
                    if short in self._seen:
                        if action == MANY:
                            outline.setdefault(name, []).append(self._seen[short])
                        continue
                if action == PASS and (idle := inner.idle) and at <= edge:
                    ahead = first  # most nodes of a graph end here: nothing but short strings
                    while ahead < at and idle[data[ahead]] == 2 and (number := data[ahead + 1]) < 128:
                        ahead += number + 2
                    if ahead == at:
                        continue
                elif patterns and (pattern := patterns.get(at - first)) and at <= end:
                    before, resume, after, like, way = pattern
                    if data.startswith(before, first) and data.startswith(after, first + resume) and way[0] is name:
                        self.hits.append(
                            (like, way, base + first, base + at, data[first + len(before) : first + resume])
                        )
                        continue
                child: Outline = {}
                way = name, outline, trail
                if action == ONE and name in outline:
                    child = outline[name]
                else:
                    if action == ONE:
                        outline[name] = child
                    elif action == MANY:
                        outline.setdefault(name, []).append(child)
                    if inner.is_target:
                        self.hits.append((child, way, base + first, base + at, None))
                self.scan(inner, data, base, first, at, child, way, depth + 1)
                if short and found == len(self.hits):
                    self._seen[short] = child
                elif action == PASS and inner.is_target and at <= edge:
                    if patterns is None:
                        patterns = {}
                    if at - first not in patterns:  # learning takes time, so it waits until a size comes again
                        patterns[at - first] = None
                    elif patterns[at - first] is None:
                        patterns[at - first] = _pattern(inner, data[first:at], child, way)
            elif action == STRAY:
                self.met_stray = True
            else:
                run = inner.items(origin.read(base + first, base + at), base + first)
                outline.setdefault(name, []).extend([read_varint(item, 0, len(item))[0] for _, item in run])


def _pattern(plan: Plan, message: bytes, outline: Outline, trail: Trail) -> _Pattern | tuple[()]:
    """The pattern of a message of numbers, one string and a last value. Any other has none."""
    at, texts = 0, []
    while at < len(message):
        key, _, first, at = frame(message, at, len(message))
        action = plan.steps[key][0] if key in plan.steps else STRAY
        if action == TEXT:
            texts.append((first, at))
        elif action in (EXTENT, EXTENTS) and at == len(message) and len(texts) == 1:
            ((start, stop),) = texts
            return _Pattern(message[:start], stop, message[stop:first], outline, trail)
        elif action not in (NUMBER, NUMBERS, RUN):
            break
    return ()
