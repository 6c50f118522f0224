"""Tables for the fuzzer."""

from __future__ import annotations

from functools import partial
from typing import Any

from ...fields.draw import Draw
from .declarations import Bytes, Scalar, String, Table, Type, Union, Values, Vector


def drawn(draw: Draw, table: Table, /, **given: object) -> Values:
    """Plain values for a table: those `given`, and some of its other members, with the right types and nothing more.

    A member that is given as None is left out.
    """
    values: Values = dict(given)
    for name, member in reversed(table.members.items()):  # a union comes before the member that selects its table
        if name in values:
            continue
        if not isinstance(member.type, Union):
            values[name] = draw.member(name, partial(_optional, draw, member.type))
            continue
        declared = [number for number, inner in member.type.tables.items() if inner.doc]
        number = values.get(member.selector)
        if number is None:
            number = values[member.selector] = draw.member(member.selector, partial(draw.choice, [0, *declared]))
        values[name] = draw.member(name, partial(drawn, draw, member.type[number])) if number else None
    for name, member in table.members.items():
        if isinstance(member.type, Union) and values[name] is None:
            values[member.selector] = None
    return {name: value for name, value in values.items() if value is not None}


def _optional(draw: Draw, type: Type) -> Any:
    return _value(draw, type) if draw.boolean() else None


def _value(draw: Draw, type: Type) -> Any:
    if isinstance(type, Table):
        return drawn(draw, type)
    if isinstance(type, String):
        return draw.text()
    if isinstance(type, Bytes):
        return draw.binary(draw.count(8))
    if isinstance(type, Vector):
        return [_value(draw, type.item) for _ in range(draw.count(3))]
    assert isinstance(type, Scalar)
    if type.code in "?f":
        return draw.boolean() if type.code == "?" else draw.real()
    values = 1 << 8 * type.size
    return draw.integer(0, values - 1) if type.code.isupper() else draw.integer(-values // 2, values // 2 - 1)
