"""What each byte of a message means, for `explain` and for placing the fuzzer's faults."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ...fields.base import FOLDED, Detail, Malformed, Span
from .origin import Origin
from .wire import DELIMITED, VARINT, check_depth, read_varint, varint

if TYPE_CHECKING:
    from .messages import Message, MessageField


class Spans:
    """One pass over an origin. On bad data it yields all that comes before the fault, and then raises."""

    def __init__(self, origin: Origin, detail: Detail) -> None:
        self._origin = origin
        self._detail = detail
        self._counts: Counter[str] = Counter()
        """The items so far of each list, by its path. A message that comes in parts goes on counting."""

    def of(self, message: Message, start: int, stop: int, prefix: str = "", depth: int = 0) -> Iterator[Span]:
        origin = self._origin
        check_depth(depth, start)
        while start < stop:
            key, _, first, last = origin.frame(start, stop)
            member = message.by_key.get(key)
            path = name = f"{prefix}.{member.name if member else f'unknown_{key >> 3}'}"
            if member and member.rule == "repeated" and key == member.key:
                path = self._next_item(name)
                if last <= stop and not self._detail.wants(self._counts[name] - 1, start, last):
                    yield Span(start, last, name, None, FOLDED)
                    start = last
                    continue
            after_key = start + read_varint(origin.read(start, first), 0, first - start)[1]
            yield Span(start, after_key, f"{path}.tag", key)
            if key & 7 == DELIMITED:
                yield Span(after_key, first, f"{path}.length", last - first, "length", varint, (first, last))
            if last <= stop:
                yield from self._value(member, key, first, last, path, depth)
            else:
                if member and (not member.scalar or member.mark == "payload"):
                    with suppress(Malformed):  # the cut is this field's fault, not an inner one's
                        yield from self._value(member, key, first, stop, path, depth)
                next(origin.frames(start, stop))  # raises
            start = last

    def _next_item(self, name: str) -> str:
        self._counts[name] += 1
        return f"{name}[{self._counts[name] - 1}]"

    def _value(
        self, member: MessageField | None, key: int, first: int, last: int, path: str, depth: int
    ) -> Iterator[Span]:
        if member and not member.scalar:
            yield from self.of(member.message, first, last, path, depth + 1)
        elif first == last:
            return
        elif not (member and member.scalar) or member.rule == "packed" or member.type == "bytes":
            yield Span(first, last, path, self._origin.piece(first, last), member.mark if member else "")
        else:
            scalar, raw, is_run = member.scalar, self._origin.read(first, last), key != member.key
            encode = varint if scalar.form == VARINT else None
            for begin, item in scalar.items(raw, first) if is_run else [(first, raw)]:
                item_path = self._next_item(path) if is_run else path
                yield Span(begin, begin + len(item), item_path, scalar.decode(item), member.mark, encode)
