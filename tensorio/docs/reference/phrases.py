"""What each kind of construct is called in a reference page: one rule per class."""

from __future__ import annotations

import inspect
import re
import struct
from collections.abc import Callable
from types import FunctionType
from typing import Any, Protocol, TypeAlias, TypeVar, cast

import construct as c

from tensorio.compiler import walk
from tensorio.docs.reference.expressions import TIMES, code, condition, filled, operand, words
from tensorio.schemas import fields

F = TypeVar("F", bound=fields.Schema)
Wrapper: TypeAlias = "c.Subconstruct[Any, Any, Any, Any]"

MEMBERS = ("Offset", "Size", "Field", "Type", "Present", "Meaning")
"""The columns of a structure's table."""
CODES = ("Value", "Name")
"""The columns of an enum's table."""


class Writer(Protocol):
    """What the rules need of the page that is being written."""

    unit: str
    """What sizes count just now: byte or bit."""

    def __call__(self, field: fields.Schema, name: str | None = None) -> str:
        """The phrase for a construct inside the current one. `name` is what it is called there."""

    def bound(self, bind: Callable[[], fields.Schema]) -> str:
        """The phrase for the construct that the function of a recursive field gives."""

    def table(self, field: F, fill: Callable[[Writer, F], fields.Table]) -> str:
        """A link to the construct's own table, which `fill` makes the first time."""


def phrase(say: Writer, field: fields.Schema) -> str:
    """The type of a field in a few words of Markdown. A class with `describe` says it itself."""
    if describe := getattr(type(field), "describe", None):
        return filled(describe(field), vars(field).get("args", ()))
    rule = next(_RULES[cls] for cls in type(field).__mro__ if cls in _RULES)
    return rule(say, field)


def fixed_size(field: fields.Schema) -> int | None:
    try:
        size = field.sizeof()
    except Exception:  # a schema's own function may fail in any way without its context
        return None
    return size if isinstance(size, int) else None


def _size(say: Writer, field: fields.Schema) -> str:
    field = walk.unnamed(field)
    if (size := fixed_size(field)) is not None:
        return f"{size:,}"
    if isinstance(field, c.Array) and (item := fixed_size(field.subcon)):
        return (
            f"{operand(field.count)} {TIMES} {item} {say.unit}s" if item > 1 else f"{operand(field.count)} {say.unit}s"
        )
    return "varies"


def _members(say: Writer, field: c.Struct | c.Sequence | c.Union | c.FocusedSeq) -> fields.Table:
    rows, offset = [], 0
    placed = True
    for member in field.subcons:
        inner, present = walk.unnamed(member), ""
        if type(inner) is c.IfThenElse and inner.elsesubcon is c.Pass:
            present, inner = f"if {condition(inner.condfunc)}", inner.thensubcon
        elif isinstance(inner, fields.Trailing):
            inner, present = inner.subcon, "if any bytes remain"
        docs = " ".join((member.docs or inner.docs).split())
        if isinstance(inner, fields.Require | c.Check):
            kind, docs = "check", f"Invalid unless {words(inner.func)}. {docs}".strip()
        else:
            kind = say(inner, member.name)
        size = fixed_size(member)
        place = (str(offset) if placed and size != 0 else "", "" if size == 0 else _size(say, inner))
        rows.append((*place, code(member.name) if member.name else "", kind, present, docs))
        if not isinstance(field, c.Union):
            placed, offset = placed and size is not None, offset + (size or 0)
    if all(row[1] in ("", "varies") for row in rows):
        rows = [("", "", *row[2:]) for row in rows]
    text = "Each field is another view of the same bytes." if isinstance(field, c.Union) else ""
    text = "Offsets and sizes are in bits." if say.unit == "bit" else text
    return fields.Table("", text, MEMBERS, rows)


def _codes(say: Writer, field: c.Enum | c.FlagsEnum) -> fields.Table:
    if isinstance(field, c.FlagsEnum):
        rows = [(f"{mask:#x}", code(name)) for name, mask in field.flags.items()]
        return fields.Table("", "Any combination of these bits.", CODES, rows)
    named = [(code(name) if isinstance(name, str) else words(name), raw) for name, raw in field.encmapping.items()]
    return fields.Table("", "", CODES, [(words(raw), name) for name, raw in named])


def _cases(say: Writer, field: c.Switch[object, object]) -> fields.Table:
    keys: dict[tuple[str, str], list[str]] = {}
    for key, case in field.cases.items():
        hint = key if isinstance(key, str) else None
        keys.setdefault((say(case, hint), case.docs), []).append(words(key))
    rows = [(", ".join(values), *case) for case, values in keys.items()]
    rows.append(("any other", say(field.default), field.default.docs))
    return fields.Table("", f"Chosen by {words(field.keyfunc)}.", ("Value", "Type", "Meaning"), rows)


def _number(kind: str, bits: int, order: str) -> str:
    return f"{kind}{bits}{order if bits > 8 else ''}"


def _format_field(say: Writer, field: c.FormatField[object, object]) -> str:
    order, letter = field.fmtstr[0], field.fmtstr[1]
    kind = "float" if letter in "efd" else "bool" if letter == "?" else "int" if letter.islower() else "uint"
    return _number(kind, 8 * struct.calcsize(field.fmtstr), {"<": "le", ">": "be", "=": " (native order)"}[order])


def _integer(say: Writer, field: c.BytesInteger | c.BitsInteger) -> str:
    kind, in_bits = "int" if field.signed else "uint", isinstance(field, c.BitsInteger)
    if not (in_bits or callable(field.length) or callable(field.swapped)):
        return _number(kind, 8 * field.length, "le" if field.swapped else "be")
    order = f", little-endian if {words(field.swapped)}" if callable(field.swapped) else ", little-endian"
    if field.swapped is False:
        order = "" if in_bits else ", big-endian"
    return f"{kind} of {_amount(field.length, 'bit' if in_bits else 'byte')}{order}"


def _amount(count: object, noun: str) -> str:
    return f"{operand(count)} {noun}{'s' if callable(count) or count != 1 else ''}"


def _item(say: Writer, field: Wrapper) -> str:
    text = say(field.subcon)
    return f"({text})" if ", " in text or ": " in text else text


def _counted(say: Writer, count: fields.Schema, items: Wrapper, limit: int = fields.MAX_COUNT) -> str:
    most = "" if limit == fields.MAX_COUNT else f" (at most {limit:,})"
    return f"{say(count)} count{most}, then that many {_item(say, items)}"


def _each(say: Writer, field: fields.Each) -> str:
    item = say(field.subcon)
    return f"for each {field.text}, {item}" if " " in item else f"{item}, one for each {field.text}"


def _focused(say: Writer, field: c.FocusedSeq) -> str:
    if [member.name for member in field.subcons] == ["count", "items"]:
        count, items = map(walk.unnamed, field.subcons)
        if isinstance(count, c.Rebuild) and isinstance(items, c.Array):  # as `PrefixedArray` makes them
            return _counted(say, count.subcon, items)
    return say.table(field, _members)


def _prefixed(say: Writer, field: c.Prefixed[object, object]) -> str:
    itself = ", itself included" if field.includelength else ""
    return f"{say(field.lengthfield)} size in bytes{itself}, then {_within(say, field.subcon)}"


def _within(say: Writer, field: fields.Schema) -> str:
    """A field that is given its length."""
    fills = field is c.GreedyBytes or (type(field) is fields.View and not field.args)
    return "bytes" if fills else say(field)


def _string(say: Writer, field: c.StringEncoded) -> str:
    name = re.sub(r"UTF[_-]?", "UTF-", field.encoding.upper()).replace("_", "-") + " text"
    text, count = re.subn(r"(^|then |hold )bytes", rf"\1{name}", say(vars(field)["subcon"]), count=1)
    return text if count else f"{text} of {name}"


def _transformed(say: Writer, field: Wrapper) -> str:
    decode = vars(field).get("decodefunc") or vars(field)["decoder"]
    known: dict[object, str] = {
        c.lib.bytes2bits: "in bits, the most significant first",
        c.lib.bits2bytes: "in whole bytes",
        c.lib.swapbytes: "with its bytes reversed",
        c.lib.swapbitsinbytes: "with the bits of each byte reversed",
    }
    outer = say.unit
    say.unit = "bit" if decode is c.lib.bytes2bits else "byte" if decode is c.lib.bits2bytes else outer
    inner = say(field.subcon)
    say.unit = outer
    return f"{inner}, {known.get(decode) or f'decoded by {words(decode)}'}"


def _select(say: Writer, field: c.Select) -> str:
    if len(field.subcons) == 2 and field.subcons[1] is c.Pass:
        return f"{say(field.subcons[0])}, if that parses"
    return "the first that parses of: " + "; ".join(map(say, field.subcons))


def _either(say: Writer, field: c.IfThenElse[object, object]) -> str:
    return f"if {condition(field.condfunc)}: {say(field.thensubcon)}; otherwise {say(field.elsesubcon)}"


def _constant(say: Writer, field: c.Const[object, object]) -> str:
    value = words(field.value)
    return f"the bytes {value}" if isinstance(field.subcon, c.Bytes) else f"{say(field.subcon)}, always {value}"


def _padded(say: Writer, field: c.Padded[object, object]) -> str:
    if field.subcon is c.Pass:
        return f"{_amount(field.length, say.unit)} of padding"
    return f"{say(field.subcon)}, padded to {_amount(field.length, say.unit)}"


def _validated(say: Writer, field: c.ExprValidator[object, object]) -> str:
    return f"{say(field.subcon)}, where {words(_given(field._validate))}"


def _given(wrapper: object) -> object:
    """The user's function, inside the lambda that `ExprAdapter` and `ExprValidator` put around it."""
    return next(iter(inspect.getclosurevars(cast(FunctionType, wrapper)).nonlocals.values()))


def _mapped(say: Writer, field: fields.Mapped) -> str:
    if "`" in field.text and isinstance(field.subcon, c.Struct):
        say(field.subcon)  # the text names the structure, which therefore needs its table
    return re.sub(r"(?<=\d), (l|b)(?:ittle|ig)-endian", r"\1e", field.text)


def _wrapped(say: Writer, field: fields.Schema) -> str:
    """A class that has no rule is called by its name."""
    inner = "; ".join(map(say, walk.children(field)))
    return f"{inner}, through {code(type(field).__name__)}" if inner else code(type(field).__name__)


def _inner(say: Writer, field: Wrapper) -> str:
    return say(field.subcon)


def _fixed(text: str) -> Callable[[Writer, fields.Schema], str]:
    return lambda say, field: text


def _checksum(say: Writer, field: fields.Checksum) -> str:
    text = f"{say(field.subcon)}: {words(field.function)} over"
    if field.size is not None:
        return f"{text} {_amount(field.size, say.unit)} from offset {operand(field.start)}"
    if not callable(field.start) and field.start == 0:
        return f"{text} all the bytes before it"
    return f"{text} the bytes from offset {operand(field.start)} up to it or, if they follow it, to the end"


_BLOCK_NUMBERS = {"offset": "an offset into", "length": "the length of", "start": "the position of"}
_RULES: dict[type, Callable[[Writer, Any], str]] = {
    c.Construct: _wrapped,
    **dict.fromkeys([c.Renamed, c.Default, c.Hex, c.HexDump, c.RawCopy, c.Lazy, c.Rebuffered], _inner),
    **dict.fromkeys([c.NamedTuple, fields.Marked], _inner),
    **dict.fromkeys([c.Struct, c.Sequence, c.Union, c.LazyStruct], lambda say, f: say.table(f, _members)),
    **dict.fromkeys([c.Enum, c.FlagsEnum, c.Mapping], lambda say, f: f"{say(f.subcon)}: {say.table(f, _codes)}"),
    **dict.fromkeys([c.Array, c.LazyArray], lambda say, f: f"{operand(f.count)} {TIMES} {_item(say, f)}"),
    **dict.fromkeys([c.BytesInteger, c.BitsInteger], _integer),
    **dict.fromkeys([c.Transformed, c.Restreamed], _transformed),
    **dict.fromkeys([c.Check, fields.Require], lambda say, f: f"invalid unless {words(f.func)}"),
    c.FormatField: _format_field,
    c.Bytes: lambda say, f: _amount(f.length, say.unit),
    type(c.GreedyBytes): _fixed("bytes to the end"),
    type(c.VarInt): _fixed("varint: 7 bits a byte, lowest first, while the top bit is set"),
    type(c.ZigZag): _fixed("zigzag varint"),
    type(c.Flag): _fixed("flag: true unless 0"),
    type(c.Pass): _fixed("nothing"),
    type(c.Error): _fixed("invalid"),
    type(c.Terminated): _fixed("end of the data"),
    type(c.Tell): _fixed("not stored: the current offset"),
    type(c.Index): _fixed("not stored: the item's index"),
    c.Computed: lambda say, f: f"not stored: {words(f.func)}",
    c.Const: _constant,
    c.Rebuild: lambda say, f: f"{say(f.subcon)}, written as {words(f.func)}",
    c.StringEncoded: _string,
    c.Prefixed: _prefixed,
    c.FixedSized: lambda say, f: f"{_amount(f.length, say.unit)} that hold {_within(say, f.subcon)}",
    c.NullTerminated: lambda say, f: f"{_within(say, f.subcon)} ended by {words(f.term)}",
    c.NullStripped: lambda say, f: f"{_within(say, f.subcon)} padded with {words(f.pad)}",
    c.Padded: _padded,
    c.Aligned: lambda say, f: f"{say(f.subcon)}, padded to a multiple of {_amount(f.modulus, say.unit)}",
    c.FocusedSeq: _focused,
    c.GreedyRange: lambda say, f: f"{_item(say, f)}, repeated while it parses",
    c.RepeatUntil: lambda say, f: f"{_item(say, f)}, repeated up to the first item for which {words(f.predicate)}",
    c.IfThenElse: _either,
    c.Switch: lambda say, f: f"by {words(f.keyfunc)}: {say.table(f, _cases)}",
    c.Select: _select,
    c.StopIf: lambda say, f: f"the end of the structure if {condition(f.condfunc)}",
    c.Pointer: lambda say, f: f"not here but at offset {operand(f.offset)}: {say(f.subcon)}",
    c.Peek: lambda say, f: f"a look ahead at {say(f.subcon)}",
    c.Seek: lambda say, f: f"a jump to {operand(f.at)}" + {1: " from here", 2: " from the end"}.get(f.whence, ""),
    c.OffsettedEnd: lambda say, f: f"{say(f.subcon)}, up to {operand(f.endoffset)} from the end",
    c.Checksum: lambda say, f: f"{say(f.checksumfield)}: {words(f.hashfunc)} over {words(f.bytesfunc)}",
    c.Compressed: lambda say, f: f"{_within(say, f.subcon)}, compressed with {f.encoding}",
    c.ProcessXor: lambda say, f: f"{say(f.subcon)}, xor {operand(f.padfunc)}",
    c.RestreamData: lambda say, f: f"not stored: {words(f.datafunc)} read as {say(f.subcon)}",
    c.ExprValidator: _validated,
    c.ExprAdapter: lambda say, f: f"{say(f.subcon)}, decoded as {words(_given(f._decode))}",
    c.LazyBound: lambda say, f: say.bound(f.subconfunc),
    c.Compiled: lambda say, f: say(f.defersubcon),
    fields.Recursive: lambda say, f: f"{say.bound(f.subconfunc)}, inside at most {f.limit} structures",
    fields.Counted: lambda say, f: _counted(say, f.countfield, f, f.limit),
    fields.Repeat: lambda say, f: f"{_item(say, f)}, repeated {f.text}",
    fields.Each: _each,
    fields.Trailing: lambda say, f: f"{say(f.subcon)}, if any bytes remain",
    fields.Bounded: lambda say, f: f"{say(f.subcon)} ({f.low:,} to {f.high:,})",
    fields.Mapped: _mapped,
    fields.Linked: _inner,
    fields.Block: lambda say, f: (
        f"{f.title}: bytes that offsets point into, counted from " + ("the start of the file" if f.absolute else "here")
    ),
    fields.BlockNumber: lambda say, f: f"{say(f.subcon)}: {_BLOCK_NUMBERS[f.role]} {f.title}",
    fields.BlockItem: lambda say, f: f"not here but at that offset into {f.title}: {say(f.subcon)}",
    fields.Checksum: _checksum,
}
