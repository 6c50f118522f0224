"""What the compiler needs to know of a field to choose a quicker way for it."""

from __future__ import annotations

from typing import TypeGuard

import construct

from tensorio.compiler import walk
from tensorio.schemas import fields

_MAX_FIXED = 4096
"""The longest run of bytes that is merged into a `struct` format."""


def stops_early(field: fields.Schema) -> bool:
    """Whether a `StopIf` inside this field would end it."""
    return any(
        isinstance(child, construct.StopIf)
        or (not isinstance(child, construct.Struct | construct.Sequence) and stops_early(child))
        for child in walk.children(field)
    )


def numeric(field: fields.Schema) -> construct.FormatField[object, object] | None:
    """The `FormatField` that a field is, apart from names and marks; else None."""
    while (type(field) is construct.Renamed or type(field) is fields.Marked) and field.parsed is None:
        field = field.subcon
    return field if type(field) is construct.FormatField and field.parsed is None else None


def fixed_size(value: object) -> TypeGuard[int]:
    return type(value) is int and 0 < value <= _MAX_FIXED


def bit_width(field: fields.Schema) -> int | None:
    """The width of a field inside `Bitwise`, if it is made of fixed integers, flags and padding alone."""
    if field.parsed is not None:
        return None
    if type(field) is construct.BitsInteger:
        return field.length if fixed_size(field.length) and field.swapped is False else None
    if type(field) is construct.Padded:
        plain = field.subcon is construct.Pass and field.pattern == b"\0"
        return field.length if plain and fixed_size(field.length) else None
    if type(field) is construct.Struct:
        widths = [bit_width(subcon) for subcon in field.subcons]
        return None if None in widths else sum(filter(None, widths))
    if type(field) in (construct.Renamed, construct.Enum, construct.FlagsEnum, construct.Const) or (
        type(field) is construct.Default and not callable(field.value)
    ):
        return bit_width(*walk.children(field))
    return 1 if field is construct.Flag else None


def plain_bitwise_size(field: construct.Transformed[object, object]) -> int | None:
    """The size in bytes of a `Bitwise` whose fields all have a `bit_width`."""
    size = field.decodeamount
    bitwise = field.decodefunc is construct.lib.bytes2bits and field.encodefunc is construct.lib.bits2bytes
    if bitwise and fixed_size(size) and field.encodeamount == size and bit_width(field.subcon) == 8 * size:
        return size
    return None


def encoding_of(field: fields.Schema) -> str | None:
    return field.encoding if type(field) is construct.StringEncoded else None


def strips_bytes(field: fields.Schema) -> TypeGuard[construct.NullStripped[object, object]]:
    return type(field) is construct.NullStripped and field.subcon is construct.GreedyBytes and len(field.pad) == 1


_ECHOING_GROUPS = construct.Struct, construct.Array, construct.Renamed, fields.Counted, fields.Marked, fields.Bounded
_ECHOING_LEAVES = (
    construct.FormatField,
    type(construct.Flag),
    construct.Adapter,
    fields.Mapped,
    fields.Field,
    fields.View,
)


def echoes(field: fields.Schema) -> bool:
    """Whether building returns the value that it was given, so that no copy is needed for later fields to read."""
    if type(field) in _ECHOING_GROUPS:
        return all(map(echoes, walk.children(field))) and not vars(field).get("discard")
    return walk.nearest(field, _ECHOING_LEAVES) is not None
