"""Reading back what a plugin's `write` has made, so that a save loses nothing without saying so."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorio.adapter import registry
from tensorio.adapter.format import Files, Format, parse
from tensorio.adapter.options import NoOptions
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.adapter.registry import AnyFormat
from tensorio.errors import Error, FormatError
from tensorio.files.ranges import Composed
from tensorio.files.source import Source
from tensorio.schemas import fields

_ABSENT = object()


def require_kept(format: AnyFormat, files: Files, changes: Changes, base: Parsed | None) -> None:
    """Refuse files that lack a tensor, given metadata, or an edit of the container. Only headers are read."""
    has_own_write = type(format).write is not Format.write and format.name not in registry.built_in()
    if not has_own_write or format.ReadOptions is not NoOptions:  # the options for reading the result are unknown
        return
    strict = base is None or base.reader.strict
    try:
        result = parse(format, Source({name: Composed(name, data) for name, data in files.items()}), strict)
    except FormatError as error:
        raise Error(f"{format.name} cannot hold this model, since the result would not open: {error}") from None
    lost = []
    if format.weights_only:
        sizes = {name: tensor.size for name, tensor in result.named.items()}
        lost += [f"tensor {tensor.name!r}" for tensor in changes.tensors if sizes.get(tensor.name) != tensor.size]
    if base is None or changes.metadata_changed:
        lost += [f"the metadata {key!r}" for key in changes.metadata if key not in format.describe(result)]
    if base is not None:
        as_read = parse(format, base.reader.source, strict).container
        lost += [f"the change to `{path}`" for path in _lost("container", as_read, base.container, result.container)]
    if lost:
        raise Error(f"saving as {format.name} would lose {lost[0]}")


def _lost(path: str, as_read: Any, edited: Any, saved: Any) -> Iterator[str]:
    """The paths at which `edited` differs both from what was read and from what was saved."""
    if isinstance(edited, dict | list | tuple):
        old, new, kept = map(_members, (as_read, edited, saved))
        for key in old | new:
            yield from _lost(path + key, *(members.get(key, _ABSENT) for members in (old, new, kept)))
    # An object with no equality of its own is new in each reading, so an edit of it cannot be seen.
    elif not (_same(edited, as_read) or _same(edited, saved)) and not _is_opaque(as_read):
        yield path


def _is_opaque(value: object) -> bool:
    return value is not _ABSENT and value is not None and type(value).__eq__ is object.__eq__


def _members(value: object) -> dict[str, object]:
    if isinstance(value, dict):
        return {f".{key}": item for key, item in dict.items(value) if key != "_io"}
    return {f"[{index}]": item for index, item in enumerate(value)} if isinstance(value, list | tuple) else {}


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, fields.Region) and isinstance(b, fields.Region) and a.file is b.file:  # so that neither is read
        return (a.start, a.size) == (b.start, b.size)
    if isinstance(a, float) and isinstance(b, float):  # a field may round what it is given, and NaN equals nothing
        return a.hex() == b.hex() or abs(a - b) <= abs(a) * 2**-24
    if hasattr(a, "tobytes") and isinstance(b, bytes | memoryview | fields.Rope):
        return bool(b == a.tobytes())
    return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)
