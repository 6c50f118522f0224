"""A Python dict literal with declared keys. It is read as data and never evaluated."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ..dialects import Dialect, Member, RecordType
from ..fields import Draw, Malformed, Payload, Span

TEXT = "text"
"""The key under which a parsed value keeps its spelling."""
_MOST_SPLIT = 1 << 12
"""A longer text is one span, as is one of several lines."""
_STRING_OR_LONG_SUFFIX = r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|(?<=[0-9])L"""


class Key(NamedTuple):
    name: str
    type: str
    """What the value must be, in words."""
    docs: str
    accepts: Callable[[Any], bool]
    draw: Callable[[Draw], Any]
    given: Callable[[Any], Any] = lambda value: value
    """What a writer's value, such as a list of numpy integers, is spelled as."""


class Literal(Dialect):
    """All remaining bytes, as a dict of exactly these `keys`, and of the `text` that spells them.

    `text` is written if it says what the keys do. Otherwise they are spelled as `repr` does, and `pad` is given that
    text, the value and the file offset `start`, and returns what to write.
    """

    mark = "text"

    def __init__(
        self, keys: Iterable[Key], encoding: str, start: Any, pad: Callable[[bytes, Mapping[str, Any], int], bytes]
    ) -> None:
        super().__init__(start)
        self.keys = tuple(keys)
        self.encoding = encoding
        self.pad = pad

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        try:
            text = str(data[start:], self.encoding)
        except UnicodeDecodeError as error:
            raise Malformed("is not UTF-8", start + error.start) from None
        return {**_parsed(text, self), TEXT: text}, len(data)

    def write(self, value: Any, /, *args: Any) -> Payload:
        plain = {key.name: key.given(value.get(key.name)) for key in self.keys}
        if (text := value.get(TEXT)) and _parsed(text, self) == plain:
            return str.encode(text, self.encoding)
        text = "{" + "".join(f"{name!r}: {item!r}, " for name, item in plain.items()) + "}"
        return self.pad(text.encode(self.encoding), plain, args[0])

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        value = {key.name: draw.member(key.name, lambda key=key: key.draw(draw)) for key in self.keys}  # type: ignore[misc]
        text = str(bytes(self.write(value, *args)), self.encoding)
        spellings = {"numpy": text, "double-quotes": text.replace("'", '"')}
        spellings["reordered"] = repr(dict(reversed(value.items()))) + "\n"
        if draw.unusual:
            spellings["python2"] = re.sub(r"(?<=[0-9])(?=[,)])", "L", text)
        return value | {TEXT: spellings[draw.variant("spelling", list(spellings))]}

    def describe(self) -> str:
        return f"a Python dict literal in {self.encoding}, padded with spaces and ended by LF"

    def record_types(self) -> Iterator[RecordType]:
        members = [Member(key.name, key.docs, {"Key": f"`{key.name}`", "Type": key.type}) for key in self.keys]
        docs = "Exactly these keys, in any order. Python 2 may write an `L` after a number."
        yield RecordType("The header's keys", docs, members)

    def spans(self, data: memoryview, start: int, /, *args: Any) -> Iterator[Span]:
        import ast

        text = _without_long_suffixes(self.read(data, start)[0][TEXT]).rstrip()
        is_plain = text.isprintable() and text.startswith("{") and len(text) < _MOST_SPLIT
        tree = ast.parse(text, mode="eval").body if is_plain else None

        def offset(column: int | None) -> int:
            """Python counts columns in bytes of UTF-8."""
            return start + len(text.encode()[:column].decode().encode(self.encoding))

        def syntax(first: int, stop: int, path: str) -> Span:
            return Span(first, stop, path, bytes(data[first:stop]))

        position = start
        for key, item in zip(tree.keys, tree.values, strict=True) if isinstance(tree, ast.Dict) else ():
            assert key  # only `**` has none, and that is no literal
            name = ast.literal_eval(key)
            opening, closing = offset(key.col_offset) + 1, offset(key.end_col_offset) - 1  # within its quotes
            yield syntax(position, opening, f".{name}")
            yield Span(opening, closing, f".{name}.(key)", name)
            position = closing
            parts = {f".{name}[{n}]": part for n, part in enumerate(item.elts)} if isinstance(item, ast.Tuple) else {}
            for path, part in (parts or {f".{name}": item}).items():
                first, stop, found = offset(part.col_offset), offset(part.end_col_offset), ast.literal_eval(part)
                yield syntax(position, first, f".{name}")
                is_size = type(found) is int
                yield Span(
                    first, stop, path, found, "dimension" if is_size else "tag", b"%d".__mod__ if is_size else None
                )
                position = stop
        yield Span(position, len(data), "", bytes(data[position:]).rstrip())


def _without_long_suffixes(text: str) -> str:
    """A space takes the place of each, so that positions stay."""
    return re.sub(_STRING_OR_LONG_SUFFIX, lambda match: match[1] or " ", text) if "L" in text else text


@lru_cache(maxsize=256)  # the layers of a model repeat a few headers
def _parsed(text: str, field: Literal) -> dict[str, Any]:
    import ast

    try:
        value = ast.literal_eval(_without_long_suffixes(text))
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        raise Malformed(f"is not a Python literal: {text.strip()!r:.100}") from None
    names = [key.name for key in field.keys]
    if not isinstance(value, dict) or value.keys() != set(names):
        raise Malformed(f"must be a dict with the keys {', '.join(names)} and no others")
    for key in field.keys:
        if not key.accepts(value[key.name]):
            raise Malformed(f"must be {key.type}, not {text.strip()!r:.100}", field=f".{key.name}")
    return value
