"""A copy of a model's metadata for the user to edit, and telling later whether it was edited."""

from __future__ import annotations

from typing import Any

from tensorio.schemas import fields

_DEPTH = 200


def copied(value: Any, depth: int = _DEPTH) -> Any:
    """Dicts and lists anew. Other values are immutable and may be large, so they are shared."""
    if not isinstance(value, dict | list):
        return value
    if depth == 1:
        raise fields.Malformed(f"is nested deeper than the limit of {_DEPTH} levels")
    if isinstance(value, dict):
        return {key: copied(item, depth - 1) for key, item in value.items()}
    return [copied(item, depth - 1) for item in value]


def unchanged(now: Any, read: Any) -> bool:
    """Stricter than `==` about types and the order of keys, and NaN equals NaN."""
    if isinstance(now, dict) and isinstance(read, dict):
        return list(now) == list(read) and all(map(unchanged, now.values(), read.values()))
    if isinstance(now, list) and isinstance(read, list):
        return len(now) == len(read) and all(map(unchanged, now, read))
    return now is read or (type(now) is type(read) and type(now) in (str, int, float) and repr(now) == repr(read))
