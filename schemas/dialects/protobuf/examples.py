"""Protobuf messages for the fuzzer, in every spelling that parsers must accept."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...fields.base import Draw
from .declarations import MessageField, MessageType
from .wire import DELIMITED, EIGHT_BYTES, END_GROUP, FOUR_BYTES, GROUP, VARINT, varint

_DEEPEST = 6
_UNKNOWN = 1000


def drawn(draw: Draw, message: MessageType, given: Mapping[str, Any] = {}, depth: int = 0) -> dict[str, Any]:
    """The `given` fields of a message, and some of the others with values of the right types and nothing more.

    A field that is given as None is left out.
    """

    def make(member: MessageField) -> Any:
        # Numbers and texts are cheap. Messages stop once the example is large or deep.
        is_possible = member.scalar is not None or depth < _DEEPEST
        if member.rule == "required" or (is_possible and (draw.boolean() if member.scalar else draw.count(1))):
            return drawn_value(draw, member, depth)
        return None

    free = [member for member in message.members.values() if member.name not in given]
    values = {member.name: draw.member(member.name, partial(make, member)) for member in free}
    return {name: value for name, value in {**values, **given}.items() if value is not None}


def drawn_value(draw: Draw, member: MessageField, depth: int = 0) -> Any:
    """A value for a field that is present."""
    if member.repeated:
        return [_item(draw, member, depth) for _ in range(draw.count(3, least=1))]
    return _item(draw, member, depth)


def _item(draw: Draw, member: MessageField, depth: int) -> Any:
    match member.type:
        case "int32":
            return draw.integer(-(2**31), 2**31 - 1)
        case "int64":
            return draw.integer(-(2**63), 2**63 - 1)
        case "uint64":
            return draw.integer(0, 2**64 - 1)
        case "float" | "double":
            return draw.real()
        case "string":
            return draw.text()
        case "bytes":
            return draw.binary(draw.size(least=0))
    return drawn(draw, member.message, depth=depth + 1)


def spelled(draw: Draw, message: MessageType, value: Mapping[str, Any]) -> bytes:
    """Bytes for a dict of fields. Now and then they have overlong varints, other packing, or unknown fields.

    Messages keep the order in which the reference writes them; scalars may come anywhere.
    """

    def rarely() -> bool:
        return draw.integer(0, 15) == 7

    def field(key: int, body: bytes) -> bytes:
        head = [varint(key), varint(len(body))] if key & 7 == DELIMITED else [varint(key)]
        if odd and rarely():
            head = [number[:-1] + bytes([number[-1] | 128, 0]) for number in head]
        return b"".join([*head, body])

    odd, parts = draw.feature("odd_encoding", 4), list[bytes]()
    for name, member in message.members.items():
        if value.get(name) is None:
            continue
        items, scalar = value[name] if member.repeated else [value[name]], member.scalar
        if not scalar:
            for item in items:
                halves = [item]
                if odd and not member.repeated and rarely():  # parsers merge a message that comes in parts
                    names = [name for name in member.message.members if name in item]
                    halves = [{name: item[name] for name in half} for half in (names[:1], names[1:])]
                parts += [field(member.key, spelled(draw, member.message, half)) for half in halves]
            continue
        bodies = [bytes(scalar.encode(item)) for item in items]
        loose = 0 if member.rule == "packed" else len(bodies)
        if odd and member.run_key != member.key:
            loose = draw.integer(0, len(bodies))
        written = [field(member.key, body) for body in bodies[:loose]]
        written += [field(member.run_key, b"".join(bodies[loose:]))] if bodies[loose:] else []
        if odd and not member.repeated and rarely():  # the last one wins
            written.insert(0, field(member.key, bytes(scalar.encode(scalar.default))))
        parts.insert(0 if odd and rarely() else len(parts), b"".join(written))
    if odd and draw.boolean():
        bodies_by_form = {VARINT: 1, EIGHT_BYTES: 8, DELIMITED: 3, FOUR_BYTES: 4}
        form = draw.choice([*bodies_by_form, GROUP])
        body = varint(_UNKNOWN << 3 | END_GROUP) if form == GROUP else bytes(bodies_by_form[form])
        parts.insert(draw.integer(0, len(parts)), field(_UNKNOWN << 3 | form, body))
    return b"".join(parts)
