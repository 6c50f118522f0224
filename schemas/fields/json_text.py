"""JSON that keeps its text: a rebuild is exact, and an edit rewrites only the values that changed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from .base import Draw, Field, Malformed, Span, Table, key_step
from .json_shapes import ANYTHING, Key, Shape
from .rope import Payload

MAX_JSON_BYTES = 1 << 30

_BETWEEN = re.compile(r"(?:\xef\xbb\xbf)?[ \t\r\n,:]*")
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


class Json(Field):
    """A JSON text of the given shape that fills the rest of the data. Builds from a `Document` or a plain value.

    New text is compact, or indented by `indent`, and is padded with spaces to a multiple of `multiple` bytes.
    An `embedded` text must be plain UTF-8; a file of its own may also be as editors save it (BOM, UTF-16).
    """

    def __init__(self, shape: Shape, *, indent: int | None = None, multiple: int = 1, embedded: bool = False) -> None:
        super().__init__()
        self.shape = shape
        self.indent = indent
        self.multiple = multiple
        self.embedded = embedded

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        if len(data) - start > MAX_JSON_BYTES:
            raise Malformed(f"is {len(data) - start:,} bytes of JSON; the limit is {MAX_JSON_BYTES:,}")
        raw = bytes(data[start:])
        try:
            value = json.loads(raw.decode() if self.embedded else raw, parse_constant=_refuse_constant)
        except json.JSONDecodeError as error:
            offset = start + len(error.doc[: error.pos].encode(errors="replace"))
            cut = not self.embedded and (error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"))
            kind = "truncated" if cut else "malformed"
            raise Malformed(f"is not valid JSON: {error}", offset, kind=kind, missing=int(cut)) from None
        except UnicodeDecodeError as error:
            raise Malformed(f"is not {error.encoding} text: {error.reason}", start + error.start) from None
        except (ValueError, RecursionError) as error:
            raise Malformed(f"is not valid JSON: {error}") from None
        self._check(value, raw, start)
        return Document(value, raw), len(data)

    def _check(self, value: Any, raw: bytes = b"", start: int = 0) -> None:
        if not self.shape.accepts([value]):
            keys, cause = self.shape.fault(value)
            offset = start + _locate(raw.decode("latin-1"), keys) if _is_utf8(raw) else None
            raise Malformed(cause, offset, field="".join(map(key_step, keys)))

    def write(self, value: Any, /, *args: Any) -> Payload:
        document = value if isinstance(value, Document) else Document(value)
        if document.text and _same(json.loads(document.text), document.value):
            return document.text
        self._check(document.value)
        if _is_utf8(document.text):
            text = document.text.decode("latin-1")
            start = _skip(text, 0)
            stop = _scan(text, start)[1]
            raw = (text[:start] + _revised(text, start, stop, document.value) + text[stop:]).encode("latin-1")
        else:
            raw = _dump(document.value, self.indent) + b"\n" * (self.indent is not None)
        return raw if self.multiple == 1 else (raw := raw.rstrip(b" ")) + b" " * (-len(raw) % self.multiple)

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        return self.spelled(draw, self.shape.draw(draw))

    def spelled(self, draw: Draw, value: Any) -> Document:
        """`value` with a drawn spacing and escaping."""
        indent = draw.choice([None, 1, "\t"])
        separators = draw.choice([(",", ":"), (", ", ": ")])
        text = json.dumps(value, indent=indent, separators=separators, ensure_ascii=draw.boolean())
        return Document(value, (text + draw.choice(["", " ", "\n", "\r\n"])).encode())

    def describe(self) -> str:
        return f"UTF-8 JSON: {self.shape.text}"

    def tables(self) -> Iterable[Table]:
        return self.shape.tables()

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterable[Span]:
        raw = bytes(data[start:])
        if _is_utf8(raw):
            text = raw.decode("latin-1")
            first = _skip(text, 0)
            try:
                stop = _scan(text, first)[1]
            except (ValueError, RecursionError) as error:
                raise Malformed(str(error)) from None
            for span in _spans(text, first, stop, self.shape, ""):
                yield span._replace(start=start + span.start, stop=start + span.stop)


# The functions below see UTF-8 as Latin-1, which has the same JSON structure and one character per byte.


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _is_utf8(raw: bytes) -> bool:
    return bool(raw) and json.detect_encoding(raw).startswith("utf-8")


def _dump(value: Any, indent: int | None = None) -> bytes:
    separators = (",", ":" if indent is None else ": ")
    text = json.dumps(value, indent=indent, separators=separators, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape


def _load(text: str) -> Any:
    return json.loads(text.encode("latin-1").decode(errors="surrogateescape"))


def _same(old: Any, new: Any) -> bool:
    """Equality that, unlike `==`, tells 1 from true and 0.0 from -0.0, and minds the order of keys."""
    return bool(old == new) and repr(old) == repr(new)


def _skip(text: str, position: int) -> int:
    return _BETWEEN.match(text, position).end()  # type: ignore[union-attr]


def _members(text: str, start: int) -> Iterator[tuple[Key, int, int, int]]:
    """For the object or array at `start`: each key, where the member starts, and its value's range."""
    position, index = _skip(text, start + 1), 0
    while text[position] not in "]}":
        key: Key = index
        member = position
        if text[start] == "{":
            stop = _scan(text, position)[1]
            key, position = _load(text[position:stop]), _skip(text, stop)
        stop = _scan(text, position)[1]
        yield key, member, position, stop
        position, index = _skip(text, stop), index + 1


def _locate(text: str, keys: list[Key]) -> int:
    position = _skip(text, 0)
    for wanted in keys:
        position = [start for key, _, start, _ in _members(text, position) if key == wanted][-1]
    return position


def _revised(text: str, start: int, stop: int, new: Any) -> str:
    """The text for `new`, keeping whatever of `text[start:stop]` still holds."""
    old = _load(text[start:stop])
    if _same(old, new):
        return text[start:stop]
    if type(old) is type(new) and isinstance(new, dict | list):
        members = list(_members(text, start))
        if [member[0] for member in members] == list(new if isinstance(new, dict) else range(len(new))):
            parts: list[str] = []
            position = start
            for key, _, first, last in members:
                parts += text[position:first], _revised(text, first, last, new[key])  # type: ignore[index]
                position = last
            return "".join(parts) + text[position:stop]
    return _dump(new).decode("latin-1")


def _spans(text: str, start: int, stop: int, shape: Shape, path: str) -> Iterator[Span]:
    value = _load(text[start:stop])
    if shape.types is ANYTHING.types or not isinstance(value, dict | list):
        yield Span(start, stop, path, value, shape.mark, b"%d".__mod__ if type(value) is int else None)
        return
    for key, member, first, last in _members(text, start):
        if member < first:
            yield Span(member, first, f"{path}{key_step(key)}.(key)", key)
        yield from _spans(text, first, last, shape.child(value, key), path + key_step(key))
