"""Run construct's interpreter and record where each field lies. Errors, `explain` and the fuzzer all read this."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import IO, TYPE_CHECKING, Any, NamedTuple, cast

import construct

from tensorio.compiler import parse_rules, walk
from tensorio.compiler.parser import Parser
from tensorio.compiler.runtime import Generated
from tensorio.compiler.windowed import WindowedParser
from tensorio.errors import FormatError
from tensorio.schemas import fields

if TYPE_CHECKING:
    from construct.core import Context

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
_READ_LESS = "stream read less"
"""How construct's message for data that ends too early starts."""
_EVERYTHING = fields.Detail()
_current: ContextVar[TraceNode] = ContextVar("the field being traced")
_outermost: ContextVar[dict[int, Context]] = ContextVar("the contexts that are their own `_root`")


class FieldRun(NamedTuple):
    """A `Field` as it ran."""

    field: fields.Field
    start: int
    end: int
    """Of the data that it could see."""
    args: list[object]


class TraceNode:
    """One field as it was parsed. If it failed, `error` is set and `stop` is how far it came."""

    def __init__(self, path: str, start: int, detail: fields.Detail, mark: str = "") -> None:
        self.path = path
        self.start = self.stop = start
        self.detail = detail
        self.mark = mark
        self.value: object = None
        self.error: Exception | None = None
        self.children: list[TraceNode] = []
        self.constructs: list[fields.Schema] = []
        """The constructs that ran for this field, outermost first."""
        self.inner: FieldRun | None = None
        self.cut = False
        """For a list: whether one of its items failed, which ends it if the data may be `partial`."""
        self.unfinished = False
        """Set by `spans`: whether the parts of a `Field` ended at a fault, which a lazy `read` may not have seen."""
        self.items = 0
        """For a list: how many items it has begun."""

    def walk(self) -> Iterator[TraceNode]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(node.children)

    def spans(self, data: fields.Data) -> Iterator[fields.Span]:
        """The leaves under this node, in the order parsed. Bytes that no leaf names, such as padding, are left out."""
        kinds = set(map(type, self.constructs))
        if construct.Peek in kinds:  # the fields after a look ahead name its bytes
            return
        is_prefixed = any(issubclass(kind, construct.Prefixed) for kind in kinds)
        # Blocks come first, since of two fields with the same bytes the later is shown.
        is_linked = fields.Linked in kinds
        for child in sorted(self.children, key=_is_no_block) if is_linked else self.children:
            if is_prefixed and child is self.children[0]:
                yield from (length._replace(covers=(length.stop, self.stop)) for length in child.spans(data))
            else:
                yield from child.spans(data)
        start = self.children[-1].stop if self.children else self.start
        if self.inner:
            field, start, end, args = self.inner
            seen, prefix = data if end == len(data) else data[:end], self.path
            try:
                for span in field.outline(seen, start, self.stop, self.detail, *args):
                    start = self.stop
                    yield fields.Span(span[0], span[1], (prefix + span[2]).removeprefix("."), *span[3:])
            except fields.Malformed:
                self.unfinished = True
        if start < self.stop and not self.error and (is_prefixed or self.inner or not self.children):
            yield fields.Span(start, self.stop, self.path, self.value, self.mark, self._encoder())

    def _encoder(self) -> Callable[[int], bytes] | None:
        leaf = self.constructs[-1] if self.constructs else None
        if isinstance(leaf, fields.Decimal):
            return leaf.encode
        if isinstance(leaf, construct.FormatField):
            return None if leaf.fmtstr[1] in "efd?" else leaf.build
        return leaf.build if isinstance(leaf, construct.BytesInteger) or leaf is construct.VarInt else None

    def broken(self) -> TraceNode:
        """Of a failed trace, the innermost field that failed, even if one around it raised another error."""
        node = self
        while node.children and node.children[-1].error:
            node = node.children[-1]
        return node

    def forget_errors(self) -> None:
        """An error's traceback holds this node and every caller's variables, until the cycle collector runs."""
        for node in self.walk():
            node.error = None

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
        if isinstance(error, construct.StreamError) and cause.startswith(_READ_LESS):
            needed, left = (int(word.rstrip(",")) for word in cause.split()[-3::2])
            error = fields.short(needed, left)
            return FormatError(str(error), None, node.start, node.path, error.kind, error.missing)
        if not isinstance(error, construct.ConstructError):
            cause = f"{type(error).__name__}: {cause}"
        kind = "checksum" if isinstance(error, construct.ChecksumError) else "malformed"
        return FormatError(cause, None, node.start, node.path, kind)


def _is_no_block(node: TraceNode) -> bool:
    return not isinstance(node.constructs[-1], fields.Block)


def trace(
    schema: fields.Schema, data: fields.Data, start: int = 0, detail: fields.Detail = _EVERYTHING, /, **params: object
) -> TraceNode:
    """Parse `data` from `start` with the interpreter. A failure is recorded in the result, not raised.

    The items of a list that `detail` does not want are one node with the mark `fields.FOLDED`.
    """
    root = TraceNode("", start, detail)
    cursor = fields.Cursor(data)
    cursor.position = start
    outer, contexts = _current.set(root), _outermost.set({})
    try:
        root.value = _instrumented(schema, None).parse_stream(cast(IO[bytes], cursor), **params)
    except Exception as error:
        root.error = error
    finally:
        # construct's cycles would keep every value, and through them the file, until the collector runs.
        for context in _outermost.get().values():
            dict.pop(context, "_root", None)
        _outermost.reset(contexts)
        _current.reset(outer)
    root.stop = cursor.position
    return root


@lru_cache(maxsize=1024)
def _instrumented(field: fields.Schema, label: str | None, mark: str = "") -> fields.Schema:
    """A copy of `field` that records itself: with a `label` as a node of its own, else in the current one."""
    clone: Any = walk.rewritten(field, partial(_instrumented_child, field))
    if bind := vars(field).get("subconfunc"):
        clone.subconfunc = cache(lambda: _instrumented(bind(), None))
    if type(field) in (construct.Prefixed, construct.FixedSized):
        clone._parse = partial(_parse_in_window, clone)
    parse: Callable[[fields.Cursor, Context, str], object] = clone._parsereport
    leaf, own_mark = field if isinstance(field, fields.Field) else None, _mark_of(field)

    def note(stream: fields.Cursor, context: Context, path: str) -> object:
        node = _current.get()
        node.constructs.append(field)
        node.mark = node.mark or own_mark
        if leaf is not None:
            start = stream.tell()
            node.inner = FieldRun(leaf, start, stream.seek(0, 2), leaf.arguments(context))
            stream.seek(start)
        return parse(stream, context, path)

    def nest(stream: fields.Cursor, context: Context, path: str) -> object:
        parent = _current.get()
        if dict.get(context, "_root") is context:
            _outermost.get()[id(context)] = context
        if parent.children and parent.children[-1].error:  # an attempt that the parent has backed out of
            parent.children.pop().forget_errors()
        step = f".{label}" if label else ""
        if label == _ITEM:
            parent.items += 1
            if parent.items > parent.detail.most and (passed := _passed_over(field, parent, stream, context)):
                return passed[0]
            step = f"[{parent.items - 1}]"
        node = TraceNode((parent.path + step).removeprefix("."), stream.tell(), parent.detail, mark)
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
        if node.children and node.children[-1].error:
            node.children.pop().forget_errors()
        return node.value

    clone._parsereport = note if label is None else nest
    return cast(fields.Schema, clone)


def _instrumented_child(field: fields.Schema, attribute: str, child: fields.Schema) -> fields.Schema:
    if attribute in _PREFIXES:
        return _instrumented(child, _PREFIXES[attribute], _PREFIXES[attribute])
    if isinstance(field, _STRUCTS):
        return _instrumented(child, walk.member_name(field, child))
    if isinstance(field, (*_REENCODED, fields.Field)):
        return child
    if isinstance(field, construct.Pointer | fields.BlockItem):
        return _instrumented(child, "")
    return _instrumented(child, _ITEM if isinstance(field, _LISTS) else None)


def _mark_of(field: fields.Schema) -> str:
    if isinstance(field, fields.Marked | fields.Field):
        return field.mark
    if isinstance(field, construct.Const):
        return "tag"
    if isinstance(field, construct.Checksum | fields.Checksum):
        return "checksum"
    return "text" if isinstance(field, construct.StringEncoded) else ""


def _parse_in_window(field: Any, stream: fields.Cursor, context: Context, path: str) -> object:
    """As `Prefixed` and `FixedSized` parse, but without reading all that they hold, which may be a payload."""
    if not isinstance(stream, fields.Cursor):
        return type(field)._parse(field, stream, context, path)
    refusal: type[construct.ConstructError]
    if type(field) is construct.FixedSized:
        size, refusal = field.length(context) if callable(field.length) else field.length, construct.PaddingError
    else:
        size, refusal = field.lengthfield._parsereport(stream, context, path), construct.StreamError
        size -= field.lengthfield._sizeof(context, path) if field.includelength else 0
    if size < 0:
        raise refusal(f"length must be non-negative, found {size}", path)
    first, stop = stream.position, stream.position + size
    if size and stop > len(stream.data):
        left = max(len(stream.data) - first, 0)
        raise construct.StreamError(f"{_READ_LESS} than specified amount, expected {size}, found {left}", path)
    stream.position = stop
    return field.subcon._parsereport(fields.Cursor(stream.data[:stop], first), context, path)


def _passed_over(
    item: fields.Schema, parent: TraceNode, stream: fields.Cursor, context: Context
) -> tuple[object] | None:
    """An item's value, from generated code, which is far quicker. None if it is to be traced after all."""
    if not isinstance(stream, fields.Cursor):
        return None
    start = stream.position
    parse = _parser(item, isinstance(stream.data, fields.Rope)).function
    is_whole_schema = not parent.path and [*map(type, parent.constructs)] == [fields.Repeat]
    try:
        if is_whole_schema and parent.detail.offset < start:  # no field follows that could need the other items
            value, stop = None, len(stream.data)
        else:
            value, stop = parse(stream.data, start, stream, context)
    except Exception:  # the interpreter says what is wrong
        stop = None
    if stop is None or parent.detail.wants(parent.items - 1, start, stop):
        stream.position = start
        return None
    if not parent.children or parent.children[-1].mark != fields.FOLDED:
        parent.children.append(TraceNode(parent.path, start, parent.detail, fields.FOLDED))
    stream.position = parent.children[-1].stop = stop
    return (value,)


@lru_cache(maxsize=64)
def _parser(item: fields.Schema, windowed: bool) -> Generated:
    return (WindowedParser if windowed else Parser).generate(parse_rules.RULES, item, nested=True)
