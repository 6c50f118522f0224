"""Tensors' names: making them unique, and choosing among them by pattern."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from tensorio.adapter.options import Patterns
from tensorio.errors import Error, UnknownTensorError
from tensorio.tensor import Tensor


def unique_names(names: list[str]) -> list[str]:
    """A repeated name becomes `name#2`, `name#3`, skipping any that is in use."""
    taken, uses, unique = set(names), dict.fromkeys(names, 0), []
    for name in names:
        uses[name] += 1
        while uses[name] > 1 and f"{name}#{uses[name]}" in taken:
            uses[name] += 1
        unique.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return unique


def matches(names: Collection[str], pattern: str, paths: Mapping[str, Sequence[str]] | None = None) -> list[str]:
    """The names that match a pattern, themselves or by one of their `paths`."""
    if pattern in names:
        return [pattern]
    match, others = re.compile(fnmatch.translate(pattern)).match, paths or {}
    return [name for name in names if match(name) or any(map(match, others.get(name, ())))]


def matching(names: Collection[str], patterns: Patterns, paths: Mapping[str, Sequence[str]] | None = None) -> set[str]:
    """The names that match any pattern. Each pattern must match something."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matched := matches(names, pattern, paths)):
            raise UnknownTensorError(pattern, names)
        found.update(matched)
    return found


def chosen_and_excluded(
    names: Collection[str], others: Iterable[str], include: Patterns | None, exclude: Patterns | None
) -> tuple[set[str], set[str]]:
    """The `names` that match any of `include`, if given, and none of `exclude`. That may also match the `others`."""
    included = matching(names, include) if include else set(names)
    excluded = matching(dict.fromkeys([*names, *others]), exclude or ())
    return included - excluded, excluded


def selected(tensors: list[Tensor], include: Patterns | None, exclude: Patterns | None) -> list[Tensor]:
    """The tensors that match any of `include`, if given, and none of `exclude`."""
    if not (include or exclude):
        return tensors
    kept, _ = chosen_and_excluded(dict.fromkeys(tensor.name for tensor in tensors), (), include, exclude)
    return [tensor for tensor in tensors if tensor.name in kept]


def prefix_of(select: str | None) -> str:
    """What the names in a branch start with."""
    return "" if select is None else select.removesuffix(".") + "."


def branch(tensors: list[Tensor], select: str | None) -> list[Tensor]:
    """The tensors under one key of a nested checkpoint, such as `state_dict`, without that prefix."""
    if select is None:
        return tensors
    prefix = prefix_of(select)
    found = [tensor for tensor in tensors if tensor.name.startswith(prefix)]
    if not found:
        branches = dict.fromkeys(tensor.name.partition(".")[0] for tensor in tensors if "." in tensor.name)
        known = f"; there are {', '.join(map(repr, list(branches)[:12]))}" if branches else ""
        raise Error(f"no tensor lies under {select!r}{known}")
    renamed = [tensor.renamed(tensor.name.removeprefix(prefix)) for tensor in found]
    for new, old in zip(renamed, found, strict=True):
        new.role = old.role
    return renamed
