"""The checksums that a schema declares, as `fields.Checksum` or as construct's own: finding, verifying, renewing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

import construct

from tensorio.adapter.reader import Reader, Reading
from tensorio.compiler import walk
from tensorio.errors import FormatError
from tensorio.files.source import Source
from tensorio.schemas import fields


class _Noted(fields.Wrapper):
    """Stands in for construct's `Checksum`, and notes it rather than verifying it."""

    subcon: Any

    def __init__(self, original: Any) -> None:
        super().__init__(original.checksumfield)
        self._original = original

    def _parse(self, stream: Any, context: Any, path: str) -> Any:
        start, value = stream.tell(), self.subcon._parsereport(stream, context, path)
        covered, whole = bytes(self._original.bytesfunc(context)), context["_params"]["file_bytes"]()
        # construct gives the bytes and not their place. The nearest that are equal to them will do.
        if (at := whole.rfind(covered, 0, start)) < 0:
            at = whole.find(covered, start)

        def digest(data: fields.Payload) -> bytes:
            return bytes(self.subcon.build(self._original.hashfunc(covered if at < 0 else bytes(data))))

        fields.note_seal(fields.Seal(range(start, stream.tell()), range(at, at + len(covered) * (at >= 0)), digest))
        return value


def _noting(field: fields.Schema) -> fields.Schema:
    if isinstance(field, construct.Checksum):
        return _Noted(field)
    if not declared(field, construct.Checksum):
        return field
    clone = walk.rewritten(field, lambda attribute, child: _noting(child))
    return fields.Linked(clone.subcon) if isinstance(clone, fields.Linked) else clone


@lru_cache(maxsize=256)
def declared(schema: fields.Schema, *kinds: type) -> bool:
    """Whether a schema has a field of these classes."""
    return any(isinstance(field, kinds) for field in walk.descendants(schema))


def seals_in(schema: fields.Schema, data: fields.Data, /, **params: Any) -> list[fields.Seal]:
    if not declared(schema, fields.Checksum, construct.Checksum):
        return []
    return fields.seals_in(_noting(schema), data, file_bytes=cache(lambda: bytes(data)), **params)


def without_copies(value: Any, data: fields.Data) -> Any:
    """A container without the bytes that `RawCopy` took from `data`. It would build those, whatever had been edited."""
    if isinstance(value, list):
        return [without_copies(item, data) for item in value]
    if not isinstance(value, construct.Container):
        return value
    members = {key: without_copies(item, data) for key, item in dict.items(value)}
    if {"data", "offset1", "offset2"} <= members.keys() and value.data == bytes(data[value.offset1 : value.offset2]):
        del members["data"]
    return construct.Container(members)


def renewed(reading: Reading, files: Mapping[str, fields.Payload]) -> dict[str, fields.Payload]:
    """The file of a reading with its checksums made right after edits in place. Nothing if it has none."""
    if not declared(reading.schema, fields.Checksum, construct.Checksum):
        return {}
    (name,) = reading.names
    data = fields.Rope([files[name]])[reading.start : reading.stop]
    patches = fields.renewed(data, seals_in(reading.schema, data, **reading.params))
    return {name: fields.patched(files[name], [(reading.start + start, raw) for start, raw in patches])}


def first_wrong(readings: Iterable[Reading], source: Source) -> FormatError | None:
    """The error for a wrong `fields.Checksum` in what has been parsed. construct's own were verified then."""
    for reading in readings:
        if not declared(reading.schema, fields.Checksum):
            continue
        data = reading.data(source)
        for start, right in fields.renewed(data, seals_in(reading.schema, data, **reading.params)):
            if (stored := bytes(data[start : start + len(right)])) != right:
                cause = f"is damaged: its checksum is stored as {stored.hex()}, but its bytes give {right.hex()}"
                return source.error(cause, reading.names[0], reading.start + start, kind="checksum")
    return None


def verify(reader: Reader) -> None:
    if not reader.header_only and (error := first_wrong(reader.readings, reader.source)):
        raise error
