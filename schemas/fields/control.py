"""Repeats, conditions and limits that fail loudly and early, where construct's own swallow errors or hang."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from construct import ConstructError, Container, ListContainer, SizeofError, StreamError, this

from .base import Context, Draw, Malformed, PastLimit, Schema, Stream, Wrapper
from .expressions import PARTIAL, STRICT
from .rope import Data, window_of
from .streams import remaining, window

MAX_COUNT = 1 << 24
"""The most items in one counted list, unless its field says otherwise."""
MAX_REPEATS = 1 << 19
"""The most records in a list that states no count. It is lower, since they are all read before the limit is met."""
MAX_RANK = 64
"""The most dimensions of a tensor, which is numpy's limit."""
_AHEAD = 256
"""How many bytes the pattern of a `Repeat` is sure to see."""


def enter(parent: Any, stream: Stream, subcons: Any = None) -> Any:
    """The context that a `Struct` makes for its members."""
    context: Any = Container(
        _=parent,
        _params=parent["_params"],
        _parsing=parent["_parsing"],
        _building=parent["_building"],
        _sizing=parent["_sizing"],
        _subcons=subcons,
        _io=stream,
        _index=dict.get(parent, "_index"),
    )
    context["_root"] = dict.get(parent, "_root", context)
    return context


class _Unsized(Wrapper):
    subcon: Any

    def __init__(self, subcon: Schema) -> None:
        super().__init__(subcon)
        self.flagbuildnone = False

    def _sizeof(self, context: Context, path: str) -> int:
        raise SizeofError(path=path)


def _holds_payload(field: Any) -> bool:
    inner = [*getattr(field, "subcons", ()), *getattr(field, "cases", {}).values()]
    inner += [vars(field)[name] for name in ("subcon", "thensubcon", "elsesubcon") if name in vars(field)]
    return getattr(type(field), "mark", "") == "payload" or any(map(_holds_payload, inner))


class _List(_Unsized):
    def _may_be_cut(self, context: Context) -> bool:
        """With `partial=True`, a list of records with payloads holds those whose start lies before the cut."""
        return bool(PARTIAL(context)) and _holds_payload(self.subcon)

    def _parse_item(self, items: list[object], stream: Stream, context: Context, path: str) -> bool:
        """Add an item to `items`. False if the data was cut before it."""
        context["_index"] = len(items)
        try:
            items.append(self.subcon._parsereport(stream, context, path))
        except (Malformed, StreamError) as error:
            if not (getattr(error, "missing", True) and self._may_be_cut(context)):
                raise
            stream.seek(0, 2)
            return False
        return True

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        built: ListContainer[object] = ListContainer()
        for context["_index"], item in enumerate(obj):
            built.append(self.subcon._build(item, stream, context, path))
        return built


class Counted(_List):
    """A count, then that many items of a byte or more. The count is checked before any item is read."""

    def __init__(self, countfield: Schema, subcon: Schema, limit: int = MAX_COUNT) -> None:
        super().__init__(subcon)
        self.countfield: Any = countfield
        self.limit = limit

    def _parse(self, stream: Stream, context: Context, path: str) -> object:
        count = self.countfield._parsereport(stream, context, path)
        self._check(count)
        if count > (left := remaining(stream)) and not self._may_be_cut(context):
            cause = f"has {count:,} items but only {left:,} bytes remain"
            raise Malformed(cause, kind="truncated", missing=count - left)
        items: ListContainer[object] = ListContainer()
        for _ in range(count):
            if not self._parse_item(items, stream, context, path):
                break
        return items

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        self._check(len(obj))
        self.countfield._build(len(obj), stream, context, path)
        return super()._build(obj, stream, context, path)

    def _check(self, count: int) -> None:
        if not 0 <= count <= self.limit:
            raise Malformed(f"has the count {count:,}, outside the limits 0 to {self.limit:,}")


class Repeat(_List):
    """Items to the end of the data or, with `ahead`, while that pattern matches. A bad item is an error.

    `text` says in words when the list goes on.
    """

    def __init__(
        self, subcon: Schema, ahead: bytes = b".", text: str = "to the end of the data", limit: int = MAX_REPEATS
    ) -> None:
        super().__init__(subcon)
        self.limit = limit
        self.ahead = re.compile(ahead, re.DOTALL)
        self.text = text

    def goes_on(self, data: Data, position: int) -> bool:
        buffer, first = window_of(data, max(position - 1, 0), _AHEAD)  # so that `\A` means the start
        return self.ahead.match(buffer, position - first) is not None

    def _parse(self, stream: Stream, context: Context, path: str) -> object:
        data, base = window(stream)
        items: ListContainer[object] = ListContainer()
        while self.goes_on(data, (start := stream.tell()) - base):
            if not self._parse_item(items, stream, context, path):
                break
            if stream.tell() <= start:
                raise Malformed("repeats without advancing")
            if len(items) > self.limit:
                raise PastLimit(self.limit)
        return items


class Each(_List):
    """One `subcon` for each element of a list that is known already, such as a manifest's.

    The element is `this.item`, or `this._.item` inside a `Struct`. `text` says in words what the list is.
    """

    def __init__(self, elements: Any, subcon: Schema, text: str) -> None:
        super().__init__(subcon)
        self.elements = elements
        self.text = text

    def _parse(self, stream: Stream, context: Context, path: str) -> object:
        elements, inner = self.elements(context), enter(context, stream)
        items: ListContainer[object] = ListContainer()
        for inner["item"] in elements:
            if not self._parse_item(items, stream, inner, path):
                break
        return items

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        elements, inner = self.elements(context), enter(context, stream)
        built: ListContainer[object] = ListContainer()
        if len(elements) != len(obj):
            raise Malformed(f"must have {len(elements):,} items, not {len(obj):,}")
        for inner["_index"], (inner["item"], item) in enumerate(zip(elements, obj, strict=True)):
            built.append(self.subcon._build(item, stream, inner, path))
        return built


class Trailing(_Unsized):
    """`subcon` if any bytes remain, else None. With `strict=False`, also None if those bytes are something else.

    Bytes that start like the pattern `ahead` are taken to be meant as `subcon`, so a fault in them is named as such.
    """

    def __init__(self, subcon: Schema, ahead: bytes | None = None) -> None:
        super().__init__(subcon)
        self.ahead = ahead
        self.flagbuildnone = True

    def _parse(self, stream: Stream, context: Context, path: str) -> object:
        start, left = stream.tell(), remaining(stream)
        try:
            return self.subcon._parsereport(stream, context, path) if left > 0 else None
        except ConstructError as error:
            if STRICT(context):
                data, base = window(stream)
                if self.ahead and re.match(self.ahead, bytes(data[start - base : start - base + _AHEAD]), re.DOTALL):
                    raise
                cause = f"the last {left:,} bytes are neither absent nor complete and valid"
                raise Malformed(cause, start, kind="surplus-bytes") from error
            stream.seek(start)
            return None

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        return None if obj is None else self.subcon._build(obj, stream, context, path)


class Require(Schema):
    """A check that takes no bytes. `cause` is the error message; `{0}`, `{1}` stand for `args`."""

    def __init__(self, condition: Any, cause: str, *args: Any, kind: str = "malformed") -> None:
        super().__init__()
        self.func = condition
        self.cause = cause
        self.kind = kind
        self.args = args
        self.flagbuildnone = True

    def _parse(self, stream: Stream, context: Context, path: str) -> None:
        if not (self.func(context) if callable(self.func) else self.func):
            raise Malformed(self.cause.format(*[arg(context) for arg in self.args]), kind=self.kind)

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        self._parse(stream, context, path)

    def _sizeof(self, context: Context, path: str) -> int:
        return 0


class Recursive(Schema):
    """The schema that `subconfunc` returns, which may contain this field, inside at most `limit` structs."""

    def __init__(self, subconfunc: Callable[[], Any], limit: int) -> None:
        super().__init__()
        self.subconfunc = subconfunc
        self.limit = limit

    def check_depth(self, context: Context) -> None:
        for _ in range(self.limit + 1):
            if "_" not in context:
                return
            context = context["_"]
        raise Malformed(f"is nested deeper than the limit of {self.limit} structures")

    def _parse(self, stream: Stream, context: Context, path: str) -> object:
        self.check_depth(context)
        return self.subconfunc()._parsereport(stream, context, path)

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        self.check_depth(context)
        return self.subconfunc()._build(obj, stream, context, path)


class Mapped(Wrapper):
    """An adapter that needs no context, which makes it cheap when compiled. `text` is its type in the docs.

    `draw` makes a decoded example; without it the fuzzer decodes an example of `subcon`.
    """

    subcon: Any

    def __init__(
        self,
        subcon: Schema,
        decode: Callable[[Any], Any],
        encode: Callable[[Any], Any],
        text: str,
        draw: Callable[[Draw], Any] | None = None,
    ) -> None:
        super().__init__(subcon)
        self.decode = decode
        self.encode = encode
        self.text = text
        self.draw = draw

    def _parse(self, stream: Stream, context: Context, path: str) -> object:
        return self.decode(self.subcon._parsereport(stream, context, path))

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        self.subcon._build(self.encode(obj), stream, context, path)
        return obj


class Bounded(Wrapper):
    """A number from `low` to `high` inclusive."""

    subcon: Any

    def __init__(self, subcon: Schema, low: int, high: int) -> None:
        super().__init__(subcon)
        self.low = low
        self.high = high

    def _parse(self, stream: Stream, context: Context, path: str) -> object:
        return self._check(self.subcon._parsereport(stream, context, path))

    def _build(self, obj: Any, stream: Stream, context: Context, path: str) -> Any:
        return self._check(self.subcon._build(obj, stream, context, path))

    def _check(self, value: int) -> int:
        if not self.low <= value <= self.high:
            raise Malformed(f"is {value:,}, outside the limits {self.low:,} to {self.high:,}")
        return value


class Marked(Wrapper):
    """`subcon`, with what it means to a loader (see `Span.mark`): the fuzzer keeps it small, or damages it."""

    def __init__(self, mark: str, subcon: Schema) -> None:
        super().__init__(subcon)
        self.mark = mark


ITEM: Any = this._.item
"""The current element of an `Each`, seen from the `Struct` that it repeats."""
