"""The layers of a text graph in one pass of a regular expression, which is made of the schema's own tokens.

Finding the weights needs only each layer's type, name and params, and a struct for each line takes three times as long.
A graph that is wrong or unusual in any way is left to the schema, which alone says what is valid.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from itertools import repeat
from operator import add
from typing import Any

from ..fields import Token
from . import text

_EDGES = rb"(?: (?!-?[0-9]+=)%s)*+" % text.NAME
"""The schema takes as many names as the counts say. This takes those before the params, which are counted later."""


def _expression(members: Iterable[Any], captured: tuple[str, ...]) -> bytes:
    """The tokens of a struct's members, one after another. A member of any other kind makes it match nothing."""
    parts = []
    for member in members:
        leaf = member
        while hasattr(leaf, "subcon"):
            leaf = leaf.subcon
        pattern = leaf.pattern if isinstance(leaf, Token) else _EDGES if isinstance(leaf, text.Names) else rb"(?!)"
        parts.append((b"((?>%s))" if member.name in captured else b"(?>%s)") % pattern)
    return b"".join(parts)


@cache
def _expressions() -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
    *header, layers, _ = text.File.subcons
    line = _expression(text.Layer.subcons, ("type", "name", "input_count", "output_count", "edges", "params"))
    # Whatever is no layer matches to the end with empty groups, so that no text is passed over.
    return (
        re.compile(_expression(header, ("layer_count", "edge_count")) if layers.name == "layers" else b"(?!)"),
        re.compile(line + b"|.+", re.DOTALL),
    )


def layers(data: bytes) -> Iterable[tuple[str, str, bytes]] | None:
    """Each layer's type, name and params, if `File` would parse all of `data` and its counts are right."""
    header, line = _expressions()
    start = header.match(data)
    lines = line.findall(data, start.end()) if start else []
    if not (start and lines and lines[-1][0]):
        return None
    types, names, inputs, outputs, edges, params = zip(*lines, strict=True)
    made, named = list(map(int, outputs)), list(map(bytes.count, edges, repeat(b" ")))
    layer_count, edge_count = map(int, start.groups())
    if layer_count != len(lines) or named != list(map(add, map(int, inputs), made)):
        return None
    if not max(sum(made), 1) <= edge_count <= text.MAX_ITEMS or max(layer_count, *named) > text.MAX_ITEMS:
        return None
    return zip(_decoded(types), _decoded(names), params, strict=True)


def _decoded(words: Iterable[bytes]) -> list[str]:
    return b" ".join(words).decode("utf-8", "surrogateescape").split(" ")
