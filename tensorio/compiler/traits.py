"""What the compiler needs to know of a field to choose a quicker way for it."""

from __future__ import annotations

from typing import Any

import construct

from tensorio.compiler import walk
from tensorio.schemas import fields

_MAX_FIXED = 4096
"""The longest run of bytes that is merged into a `struct` format."""


def stops_early(field: Any) -> bool:
    """Whether a `StopIf` inside this field would end it."""
    return any(
        isinstance(child, construct.StopIf)
        or (not isinstance(child, construct.Struct | construct.Sequence) and stops_early(child))
        for child in walk.children(field)
    )


def numeric(field: Any) -> Any:
    """The `FormatField` that a field is, apart from names and marks; else None."""
    while type(field) in (construct.Renamed, fields.Marked) and field.parsed is None:
        field = field.subcon
    return field if type(field) is construct.FormatField and field.parsed is None else None


def fixed_size(value: Any) -> bool:
    return type(value) is int and 0 < value <= _MAX_FIXED


def bit_width(field: Any) -> int | None:
    """The width of a field inside `Bitwise`, if it is made of fixed integers, flags and padding alone."""
    kind = type(field)
    if field.parsed is not None:
        return None
    if kind is construct.BitsInteger:
        return field.length if fixed_size(field.length) and field.swapped is False else None
    if kind is construct.Padded:
        plain = field.subcon is construct.Pass and field.pattern == b"\0" and fixed_size(field.length)
        return field.length if plain else None
    if kind is construct.Struct:
        widths = [bit_width(subcon) for subcon in field.subcons]
        return None if None in widths else sum(filter(None, widths))
    if kind in (construct.Renamed, construct.Enum, construct.FlagsEnum, construct.Const) or (
        kind is construct.Default and not callable(field.value)
    ):
        return bit_width(field.subcon)
    return 1 if field is construct.Flag else None


def is_plain_bitwise(field: Any) -> bool:
    size = field.decodeamount
    return (
        field.decodefunc is construct.lib.bytes2bits
        and field.encodefunc is construct.lib.bits2bytes
        and fixed_size(size)
        and field.encodeamount == size
        and bit_width(field.subcon) == 8 * size
    )


def strips_bytes(field: Any) -> bool:
    return type(field) is construct.NullStripped and field.subcon is construct.GreedyBytes and len(field.pad) == 1
