"""Reading back what would be saved, so that no job loses an edit without saying so."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import construct
import numpy as np

from tensorio.adapter import checksums, registry
from tensorio.adapter.format import Files, Format, build, parse
from tensorio.adapter.options import names_of
from tensorio.adapter.parsed import Changes, Parsed
from tensorio.errors import BuildError, Error, FormatError
from tensorio.files.ranges import Composed
from tensorio.files.source import Source
from tensorio.schemas import fields
from tensorio.tensor import Tensor

_ABSENT = object()


def reparsed(base: Parsed, files: Files, strict: bool = True) -> Parsed:
    """The files that were laid out for a model, read as that model was."""
    composed = {name: Composed(name, data) for name, data in files.items()}
    source = Source(composed)
    source.original = base.reader.source
    result: Parsed = parse(base.format, source, strict, options=base.reopening(dict(base.options), composed))
    return result


def is_container_edited(parsed: Parsed) -> bool:
    """Payloads that still lie in the file are not read."""
    if not parsed.is_lent or parsed.reader.header_only:
        return False
    schema, data = parsed.schema or parsed.format.schema, parsed.reader.source.data
    if checksums.declared(schema, construct.RawCopy):  # it builds its old bytes, whatever has been edited
        return True
    try:
        rebuilt = build(schema, parsed.container)
    except BuildError:  # the format's `write` may yet make its fields agree
        return True
    return len(rebuilt) != len(data) or not all(
        _lies_at(part, data, start) for start, part in zip(rebuilt.ends, rebuilt.parts, strict=False)
    )


def _lies_at(part: object, data: fields.Data, start: int) -> bool:
    if isinstance(part, fields.Region) and isinstance(data, fields.Region):
        return part.file is data.file and part.start == start
    if isinstance(part, memoryview) and isinstance(data, memoryview) and part.obj is data.obj:
        return True
    return isinstance(part, bytes | memoryview) and bytes(part) == bytes(data[start : start + len(part)])


def require_container_edits(parsed: Parsed, files: Files | None = None) -> None:
    """Refuse if a tensor was changed through the container, and `files`, or else the tensors as read, lack that."""
    if not is_container_edited(parsed):
        return
    format, old = parsed.format, parsed.named
    changes = Changes(parsed.tensors, lambda: format.describe(parsed), parsed)
    new = reparsed(parsed, format.write(parsed.files[0], changes, parsed, format.WriteOptions()), strict=False).named
    changed = [name for name in old if name in new and not _same_tensor(old[name], new[name])]
    if not changed and old.keys() == new.keys():
        return
    used = old if files is None else reparsed(parsed, files, strict=False).named
    lost = [name for name in changed if name not in used or not _same_tensor(used[name], new[name])]
    lost += sorted(name for name in old.keys() ^ new.keys() if (name in used) != (name in new))
    if lost:
        raise Error(f"tensor {lost[0]!r} was changed through `container`; save that alone, and open the result")


def _same_tensor(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and fields.joined(a.payload) == fields.joined(b.payload)


def require_sound(parsed: Parsed) -> None:
    """Refuse to use the tensors that were read, if a checksum or an edit of the container contradicts them."""
    checksums.verify(parsed.reader)
    require_container_edits(parsed)


def require_kept(
    format: Format[Any], files: Files, changes: Changes, base: Parsed | None, options: Mapping[str, Any]
) -> None:
    """Refuse a plugin's files if they lack a tensor, given metadata, or an edit of the container."""
    if type(format).write is Format.write or format.name in registry.built_in():
        return
    strict = base is None or base.reader.strict
    # An option that says how a file was written, such as its byte order, also says how to read it.
    shared = {name: options[name] for name in names_of(format.ReadOptions) if options.get(name) is not None}
    composed = {name: Composed(name, data) for name, data in files.items()}
    as_before = {} if base is None else base.reopening(dict(base.options), composed)
    try:
        result = parse(format, Source(composed), strict, options=as_before | shared)
    except FormatError as error:
        raise Error(f"{format.name} cannot hold this model, since the result would not open: {error}") from None
    lost = []
    if format.weights_only:
        sizes = {name: tensor.size for name, tensor in result.named.items()}
        lost += [f"tensor {tensor.name!r}" for tensor in changes.tensors if sizes.get(tensor.name) != tensor.size]
    if base is None or changes.metadata_changed:
        lost += [f"the metadata {key!r}" for key in changes.metadata if key not in format.describe(result)]
    if base is not None and base.is_lent:
        as_read = parse(format, base.reader.source, strict, options=base.options).container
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
