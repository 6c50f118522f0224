"""JSON that keeps its text: a rebuild is exact, and an edit rewrites only the values that changed."""

from __future__ import annotations

import json
import marshal
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from ...fields.base import FOLDED, Detail, Draw, Limit, Malformed, Span, key_step
from ...fields.expressions import STRICT
from ...fields.rope import Data, Payload
from .. import Dialect, RecordType
from .shapes import ANYTHING, Key, Shape

MAX_JSON_BYTES = 1 << 30
"""The longest JSON text."""

_LONGEST_PATH = 200
_BETWEEN = re.compile(r"(?:\xef\xbb\xbf)?[ \t\r\n,:]*")
_UNFINISHED = re.compile(r"(-|[.eE][+-]?|t(ru?)?|f(a(ls?)?)?|n(ul?)?|\\?u[0-9a-fA-F]{0,4})?\s*")
_scan = json.JSONDecoder().raw_decode


class Document:
    """A JSON `value`, free to edit, and the `text` that it was read from."""

    def __init__(self, value: Any, text: bytes = b"") -> None:
        self.value = value
        self.text = text

    def updated(self, members: dict[str, Any]) -> Document:
        """A copy of an object with some of its members set."""
        return Document(self.value | members, self.text)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == (other.value if isinstance(other, Document) else other))

    def __repr__(self) -> str:
        return f"Document({self.value!r:.200})"


class Json(Dialect):
    """A JSON text of the given shape that fills the rest of the data. Builds from a `Document` or a plain value.

    New text is compact, or indented by `indent`, and is padded with spaces to a multiple of `multiple` bytes.
    An `embedded` text must be plain UTF-8; a file of its own may also be as editors save it (BOM, UTF-16).
    When parsing with `strict=False`, a text may have the `lenient` shape instead, and be padded with zeros.
    """

    takes_rope = True

    def __init__(
        self,
        shape: Shape,
        *,
        indent: int | None = None,
        multiple: int = 1,
        embedded: bool = False,
        lenient: Shape | None = None,
    ) -> None:
        super().__init__(*([STRICT] if lenient else []))
        self.lenient = lenient
        self.shape = shape
        self.indent = indent
        self.multiple = multiple
        self.embedded = embedded

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        if len(data) - start > MAX_JSON_BYTES:
            raise Malformed(f"is {len(data) - start:,} bytes of JSON; the limit is {MAX_JSON_BYTES:,}")
        raw = bytes(data[start:])
        if self.lenient and not args[0]:
            try:
                return self._read(raw, start, self.shape), len(data)
            except Malformed:
                return Document(self._read(raw.rstrip(b"\0"), start, self.lenient).value, raw), len(data)
        return self._read(raw, start, self.shape), len(data)

    def _read(self, raw: bytes, start: int, shape: Shape) -> Document:
        try:
            value = json.loads(
                raw.decode() if self.embedded else raw, parse_constant=partial(_refuse_constant, raw, start)
            )
        except json.JSONDecodeError as error:
            encoding = "utf-8" if self.embedded else json.detect_encoding(raw)
            offset = start + len(error.doc[: error.pos].encode(encoding, "surrogatepass"))
            cut = error.msg.startswith("Unterminated") or _UNFINISHED.fullmatch(error.doc, error.pos) is not None
            raise self._unreadable(f"is not valid JSON: {error}", offset, cut and error.msg != "Extra data") from None
        except UnicodeDecodeError as error:
            cause, offset = (
                f"is not {error.encoding} text: {error.reason}",
                start + len(raw) - len(error.object) + error.start,
            )
            raise self._unreadable(cause, offset, error.reason.endswith("data")) from None
        except (ValueError, RecursionError) as error:
            raise Malformed(f"is not valid JSON: {error}") from None
        _check(shape, value, raw, start)
        return Document(value, raw)

    def _unreadable(self, cause: str, offset: int, cut: bool) -> Malformed:
        if cut and not self.embedded:
            return Malformed(cause, offset, kind="truncated", missing=1)
        return Malformed(cause, offset)

    def write(self, value: Any, /, *args: Any) -> Payload:
        document = value if isinstance(value, Document) else Document(value)
        old = json.loads(document.text.rstrip(b"\0") if self.lenient else document.text) if document.text else None
        if document.text and _same(old, document.value):
            return document.text
        _check(self.shape, document.value)
        if _is_utf8(document.text):
            text = document.text.decode("latin-1")
            start = _skip(text, 0)
            stop = len(text.rstrip(" \t\r\n\0"))
            raw = (text[:start] + _revised(text, start, stop, old, document.value) + text[stop:]).encode("latin-1")
        else:
            raw = _dump(document.value, self.indent) + b"\n" * (self.indent is not None)
        if self.multiple > 1:
            raw = raw.rstrip(b" ")
        return raw + b" " * (-len(raw) % self.multiple)

    def draw(self, draw: Draw, /, *args: Any) -> object:
        return self.spelled(draw, self.shape.draw(draw))

    def spelled(self, draw: Draw, value: Any) -> Document:
        """`value` with a drawn spacing and escaping."""
        if not draw.feature("json_spacing"):
            return Document(value, json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())
        indent = draw.choice([None, 1, "\t"])
        separators = draw.choice([(",", ":"), (", ", ": ")])
        text = json.dumps(value, indent=indent, separators=separators, ensure_ascii=draw.boolean())
        return Document(value, (text + draw.choice(["", " ", "\n", "\r\n"])).encode())

    def describe(self) -> str:
        return f"UTF-8 JSON: {self.shape.text}"

    def record_types(self) -> Iterable[RecordType]:
        found: dict[str, RecordType] = {}

        def visit(shape: Shape) -> None:
            for inner in shape.objects():
                if inner.title not in found:
                    found[inner.title] = inner.record_type()
                    for member in (*inner.members.values(), inner.others):
                        visit(member)

        visit(self.shape)
        return found.values()

    def limits(self) -> Iterable[Limit]:
        return [Limit(MAX_JSON_BYTES, "The longest JSON text.")]

    def outline(self, data: Data, start: int, stop: int, detail: Detail, /, *args: Any) -> Iterable[Span]:
        raw, detail = bytes(data[start:]), detail._replace(offset=detail.offset - start)
        if not _is_utf8(raw):
            return
        text = raw.decode("latin-1")
        first = _skip(text, 0)
        try:
            stop, fault = _extent(text, first)
            for span in _spans(text[:stop], first, stop, self.shape, "", detail):
                yield Span(start + span.start, start + span.stop, *span[2:])
        except (ValueError, RecursionError) as error:
            fault = error
        if fault:
            raise Malformed(f"is not valid JSON: {fault}")


def _check(shape: Shape, value: Any, raw: bytes = b"", start: int = 0) -> None:
    if not shape.accepts([value]):
        keys, cause = shape.fault(value)
        offset = start + _locate(raw.decode("latin-1"), keys) if _is_utf8(raw) else None
        raise Malformed(cause, offset, field="".join(map(key_step, keys)))


def _refuse_constant(raw: bytes, start: int, name: str) -> None:
    before = re.match(rb'(?:[^"NI]|"(?:[^"\\]|\\.)*+")*+', raw)
    offset = start + before.end() - name.startswith("-") if before and _is_utf8(raw) else None
    raise Malformed(f"is not valid JSON: {name} is not a JSON number", offset)


def _is_utf8(raw: bytes) -> bool:
    return bool(raw) and json.detect_encoding(raw).startswith("utf-8")


def _dump(value: Any, indent: int | None = None) -> bytes:
    separators = (",", ":" if indent is None else ": ")
    text = json.dumps(
        value, indent=indent, separators=separators, ensure_ascii=False, allow_nan=False, check_circular=False
    )
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def _same(old: Any, new: Any) -> bool:
    """Equality that, unlike `==`, tells 1 from true and 0.0 from -0.0, and minds the order of keys."""
    try:
        return bool(old == new) and marshal.dumps(old, 2) == marshal.dumps(new, 2)  # later versions record identity
    except ValueError:  # not made of the plain types that JSON gives
        return False


# The functions below see UTF-8 as Latin-1, which has the same JSON structure and one character per byte.


def _load(text: str) -> Any:
    return json.loads(text.encode("latin-1").decode(errors="surrogateescape"))


def _extent(text: str, start: int) -> tuple[int, Exception | None]:
    """Where the value at `start` ends, or else where it goes wrong and why."""
    try:
        return _scan(text, start)[1], None
    except json.JSONDecodeError as error:
        return error.pos, error


def _skip(text: str, position: int) -> int:
    return _BETWEEN.match(text, position).end()  # type: ignore[union-attr]


def _members(text: str, start: int) -> Iterator[tuple[Key, int, int, int]]:
    """For the object or array at `start`: each key, where the member starts, and its value's range.

    The text may stop short. So then does the last value.
    """
    position, index = _skip(text, start + 1), 0
    while position < len(text) and text[position] not in "]}":
        key: Key = index
        member = position
        if text[start] == "{":
            name, stop = _scan(text, position)
            key, position = name if name.isascii() else _load(text[position:stop]), _skip(text, stop)
        stop = _extent(text, position)[0]
        yield key, member, position, stop
        position, index = _skip(text, stop), index + 1


def _locate(text: str, keys: list[Key]) -> int:
    position = _skip(text, 0)
    for wanted in keys:
        position = [start for key, _, start, _ in _members(text, position) if key == wanted][-1]
    return position


def _revised(text: str, start: int, stop: int, old: Any, new: Any) -> str:
    """The text for `new`, keeping whatever of `text[start:stop]`, the text of `old`, still holds."""
    if _same(old, new):
        return text[start:stop]
    if not (type(old) is type(new) and type(new) in (dict, list) and old and new):
        return _dump(new).decode("latin-1")
    members = list(_members(text, start))
    places = {key: place for key, *place in members}
    opening, closing = text[start : members[0][1]], text[members[-1][3] : stop]
    commas = [text[before[3] : after[1]] for before, after in pairwise(members)] or ["," + opening[1:]]
    parts = []
    for index, (key, value) in enumerate(new.items() if type(new) is dict else enumerate(new)):
        parts.append(commas[min(index, len(commas)) - 1] if index else opening)
        if key in places:
            member, first, last = places[key]
            parts += text[member:first], _revised(text, first, last, old[key], value)
        else:
            parts.append(_dump({key: value} if type(new) is dict else [value])[1:-1].decode("latin-1"))
    return "".join(parts) + closing


def _spans(text: str, start: int, stop: int, shape: Shape, path: str, detail: Detail) -> Iterator[Span]:
    is_nested = text.startswith(("{", "["), start)
    if is_nested and shape.types is ANYTHING.types:
        # Each level scans its text again, so a value of no declared shape is divided only so deep.
        is_nested = len(path) < _LONGEST_PATH and not text.startswith(("}", "]"), _skip(text, start + 1))
    if not is_nested:
        value = _load(text[start:stop])
        yield Span(start, stop, path, value, shape.mark, b"%d".__mod__ if type(value) is int else None)
        return
    empty: Any = {} if text[start] == "{" else []
    for index, (key, member, first, last) in enumerate(_members(text, start)):
        if not detail.wants(index, member, stop):  # nor is any later one wanted
            yield Span(member, stop, path, None, FOLDED)
            return
        if not detail.wants(index, member, last):
            yield Span(member, _skip(text, last), path, None, FOLDED)
            continue
        if member < first:
            yield Span(member, first, f"{path}{key_step(key)}.(key)", key)
        yield from _spans(text, first, last, shape.child(empty, key), path + key_step(key), detail)
