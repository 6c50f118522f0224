"""Field paths as spans spell them, such as `layers[2].name` or `header['conv/kernel'].shape`."""

from __future__ import annotations

import re

# Steps for bytes that no schema names.
SYNTAX = "(syntax)"
PADDING = "(padding)"
UNUSED = "(unused)"
NOT_READ = "(not read)"
MORE = "(more)"
REST = "(rest)"

_STEP = re.compile(r"""\[(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^\]]*)\]|\.?[^.\[]+""")


def split(path: str) -> list[str]:
    """`layers`, `[2]`, `.name`."""
    return _STEP.findall(path)


def parent(path: str) -> str:
    """The path without its last step."""
    if path.endswith(("']", '"]')):  # a key, which may hold any character
        return path.removesuffix(split(path)[-1])
    return path[: max(path.rfind("["), path.rfind("."), 0)]


def below(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def joined(path: str, rest: str) -> str:
    """`rest`, which is a path of its own, as it goes on from `path`."""
    return path + rest if not rest or rest[0] == "[" else below(path, rest)


def holds(outer: str, path: str) -> bool:
    """Whether `path` is `outer` or lies in it."""
    return not outer or (path.startswith(outer) and path[len(outer) : len(outer) + 1] in ".[")


def common(first: str, second: str) -> str:
    """The innermost field that holds both."""
    while not holds(first, second):
        first = parent(first)
    return first


def index_of(step: str) -> int | None:
    """2 for `[2]`, and None for a step to a name."""
    return int(step[1:-1]) if step[:1] == "[" and step[1:-1].isdecimal() else None
