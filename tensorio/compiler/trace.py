"""Run construct's interpreter and record where each field lies. Errors, `explain` and the fuzzer all read this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import construct

from tensorio.compiler import walk
from tensorio.errors import FormatError
from tensorio.schemas import fields

_LISTS = (construct.Array, construct.GreedyRange, construct.RepeatUntil, fields.Counted, fields.Repeat, fields.Each)
_STRUCTS = (construct.Struct, construct.Sequence, construct.FocusedSeq, construct.Union)
# Positions inside these count bits or decoded bytes, so each is traced as a whole.
_REENCODED = (
    construct.Transformed,
    construct.Restreamed,
    construct.Tunnel,
    construct.RestreamData,
    construct.ProcessXor,
    construct.ProcessRotateLeft,
)
_PREFIXES = {"countfield": "count", "lengthfield": "length"}
_ITEM = "[]"
_current: ContextVar[Node] = ContextVar("the field being traced")


class Node:
    """One field as it was parsed. If it failed, `error` is set and `stop` is how far it came."""

    def __init__(self, path: str, start: int, mark: str = "") -> None:
        self.path = path
        self.start = self.stop = start
        self.mark = mark
        self.value: Any = None
        self.error: Exception | None = None
        self.children: list[Node] = []
        self.constructs: list[Any] = []
        """The constructs that ran for this field, outermost first."""
        self.inner: tuple[fields.Field, int, int, list[Any]] | None = None
        """If a `Field` ran: it, its start, the end of the data it could see, and its arguments."""
        self.cut = False
        """For a list: whether one of its items failed, which ends it if the data may be `partial`."""
        self._items = 0

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()

    def spans(self, data: Any) -> Iterator[fields.Span]:
        """The leaves under this node, in the order parsed. Bytes that no leaf names, such as padding, are left out."""
        parts = [span for child in self.children for span in child.spans(data)]
        if parts and self._prefixed:
            parts[0] = parts[0]._replace(covers=(parts[0].stop, self.stop))
        yield from parts
        start = self.children[-1].stop if self.children else self.start
        if self.inner:
            field, start, end, args = self.inner
            with suppress(fields.Malformed):
                for span in field.spans_from(data if end == len(data) else data[:end], start, self.stop, *args):
                    start = self.stop
                    yield span._replace(path=(self.path + span.path).removeprefix("."))
        if start < self.stop and not self.error and (self._prefixed or self.inner or not self.children):
            yield fields.Span(start, self.stop, self.path, self.value, self.mark, self._encoder())

    @property
    def _prefixed(self) -> bool:
        return any(isinstance(field, construct.Prefixed) for field in self.constructs)

    def _encoder(self) -> Any:
        leaf = self.constructs[-1]
        if isinstance(leaf, fields.Decimal):
            return leaf.encode
        integer = isinstance(leaf, construct.FormatField) and leaf.fmtstr[1] not in "efd?"
        return leaf.build if integer or isinstance(leaf, construct.BytesInteger) or leaf is construct.VarInt else None

    def failure(self) -> FormatError:
        """The error of a failed trace, placed at the innermost field that raised it."""
        node, error = self, self.error
        while node.children and node.children[-1].error is error:
            node = node.children[-1]
        if isinstance(error, FormatError) and error.file:  # the file could not be read, which is no field's fault
            return error
        if isinstance(error, fields.Malformed):
            offset = node.start if error.offset is None else error.offset
            field = (node.path + error.field).removeprefix(".")
            return FormatError(str(error), None, offset, field, error.kind, error.missing)
        cause = str(error).rpartition("\n")[2][:200]
        if isinstance(error, construct.StreamError) and cause.startswith("stream read less"):
            needed, left = (int(word.rstrip(",")) for word in cause.split()[-3::2])
            error = fields.short(needed, left)
            return FormatError(str(error), None, node.start, node.path, error.kind, error.missing)
        if not isinstance(error, construct.ConstructError):
            cause = f"{type(error).__name__}: {cause}"
        return FormatError(cause, None, node.start, node.path)


def trace(schema: fields.Schema, data: fields.Data, start: int = 0, /, **params: Any) -> Node:
    """Parse `data` from `start` with the interpreter. A failure is recorded in the result, not raised."""
    root = Node("", start)
    cursor: Any = fields.Cursor(data)
    cursor.position = start
    outer = _current.set(root)
    try:
        root.value = _instrumented(schema, None).parse_stream(cursor, **params)
    except Exception as error:
        root.error = error
    finally:
        _current.reset(outer)
    root.stop = cursor.position
    return root


@lru_cache(maxsize=1024)
def _instrumented(field: Any, label: str | None, mark: str = "") -> Any:
    """A copy of `field` that records itself: with a `label` as a node of its own, else in the current one."""

    def child(attribute: str, subcon: Any) -> Any:
        if attribute in _PREFIXES:
            return _instrumented(subcon, _PREFIXES[attribute], _PREFIXES[attribute])
        if isinstance(field, _STRUCTS):
            return _instrumented(subcon, walk.member_name(field, subcon))
        if isinstance(field, (*_REENCODED, fields.Field)):
            return subcon
        if isinstance(field, construct.Pointer):
            return _instrumented(subcon, "")
        return _instrumented(subcon, _ITEM if isinstance(field, _LISTS) else None)

    clone = walk.rewritten(field, child)
    if bind := vars(field).get("subconfunc"):
        clone.subconfunc = cache(lambda: _instrumented(bind(), None))
    parse = clone._parsereport

    def note(stream: Any, context: Any, path: str) -> Any:
        node = _current.get()
        node.constructs.append(field)
        if isinstance(field, fields.Marked | fields.Field):
            node.mark = node.mark or field.mark
        elif isinstance(field, construct.Const | construct.StringEncoded):
            node.mark = node.mark or ("tag" if isinstance(field, construct.Const) else "text")
        if isinstance(field, fields.Field):
            start = stream.tell()
            node.inner = field, start, stream.seek(0, 2), field.arguments(context)
            stream.seek(start)
        return parse(stream, context, path)

    def nest(stream: Any, context: Any, path: str) -> Any:
        parent = _current.get()
        step = f"[{parent._items}]" if label == _ITEM else f".{label}" if label else ""
        parent._items += label == _ITEM
        if parent.children and parent.children[-1].error:  # an attempt that the parent has backed out of
            parent.children.pop()
        node = Node((parent.path + step).removeprefix("."), stream.tell(), mark)
        parent.children.append(node)
        outer = _current.set(node)
        try:
            node.value = note(stream, context, path)
        except Exception as error:
            node.error = error
            parent.cut |= isinstance(parent.constructs[-1], fields.Counted | fields.Repeat | fields.Each)
            raise
        finally:
            node.stop = stream.tell()
            _current.reset(outer)
        node.children = [child for child in node.children if not child.error]
        return node.value

    clone._parsereport = note if label is None else nest
    return clone
