"""Every opcode of pickle, with the layout of its argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from construct import Float64b, Int8ul, Int16ul, Int32sl, Int32ul, Int64ul


class Argument(NamedTuple):
    """What follows an opcode: a number, a number and that many bytes, lines of text, or nothing."""

    text: str
    number: Any = None
    counts_bytes: bool = False
    lines: int = 0


NOTHING = Argument("none")
UINT8, UINT16, UINT32 = Argument("uint8", Int8ul), Argument("uint16", Int16ul), Argument("uint32", Int32ul)
INT32, UINT64 = Argument("int32", Int32sl), Argument("uint64", Int64ul)
FLOAT64 = Argument("float64, big-endian", Float64b)
BYTES1 = Argument("uint8 count, then the bytes", Int8ul, counts_bytes=True)
BYTES4 = Argument("uint32 count, then the bytes", Int32ul, counts_bytes=True)
BYTES8 = Argument("uint64 count, then the bytes", Int64ul, counts_bytes=True)
LINE, TWO_LINES = Argument("text up to LF", lines=1), Argument("two texts, each up to LF", lines=2)


class Opcode(NamedTuple):
    name: str
    code: int
    protocol: int
    """The first that has it."""
    argument: Argument
    docs: str
    mark: str = ""
    """What a number that is its argument means to a loader, as `Span.mark`."""


OPCODES = [
    Opcode("PROTO", 0x80, 2, UINT8, "States the protocol.", "tag"),
    Opcode("FRAME", 0x95, 4, UINT64, "Says that so many bytes of whole opcodes follow.", "length"),
    Opcode("STOP", 0x2E, 0, NOTHING, "Ends the pickle. The top of the stack is its value."),
    # Plain values
    Opcode("NONE", 0x4E, 0, NOTHING, "Pushes `None`."),
    Opcode("NEWTRUE", 0x88, 2, NOTHING, "Pushes `True`."),
    Opcode("NEWFALSE", 0x89, 2, NOTHING, "Pushes `False`."),
    Opcode("BININT1", 0x4B, 1, UINT8, "Pushes an integer.", "dimension"),
    Opcode("BININT2", 0x4D, 1, UINT16, "Pushes an integer.", "dimension"),
    Opcode("BININT", 0x4A, 1, INT32, "Pushes an integer.", "dimension"),
    Opcode("LONG1", 0x8A, 2, BYTES1, "Pushes an integer in little-endian two's complement."),
    Opcode("LONG4", 0x8B, 2, BYTES4, "As `LONG1`."),
    Opcode("INT", 0x49, 0, LINE, "Pushes a decimal integer. `00` is `False` and `01` is `True`."),
    Opcode("LONG", 0x4C, 0, LINE, "Pushes a decimal integer, which may end in `L`."),
    Opcode("BINFLOAT", 0x47, 1, FLOAT64, "Pushes a float."),
    Opcode("FLOAT", 0x46, 0, LINE, "Pushes a decimal float."),
    Opcode("SHORT_BINUNICODE", 0x8C, 4, BYTES1, "Pushes UTF-8 text."),
    Opcode("BINUNICODE", 0x58, 1, BYTES4, "Pushes UTF-8 text."),
    Opcode("BINUNICODE8", 0x8D, 4, BYTES8, "Pushes UTF-8 text."),
    Opcode("UNICODE", 0x56, 0, LINE, "Pushes text in Latin-1 with `\\u` escapes."),
    Opcode("SHORT_BINSTRING", 0x55, 1, BYTES1, "Pushes a string of Python 2, which may be text or bytes."),
    Opcode("BINSTRING", 0x54, 1, BYTES4, "As `SHORT_BINSTRING`."),
    Opcode("STRING", 0x53, 0, LINE, "As `SHORT_BINSTRING`, in quotes and with escapes."),
    Opcode("SHORT_BINBYTES", 0x43, 3, BYTES1, "Pushes bytes."),
    Opcode("BINBYTES", 0x42, 3, BYTES4, "Pushes bytes."),
    Opcode("BINBYTES8", 0x8E, 4, BYTES8, "Pushes bytes."),
    Opcode("BYTEARRAY8", 0x96, 5, BYTES8, "Pushes a bytearray."),
    Opcode("NEXT_BUFFER", 0x97, 5, NOTHING, "Pushes a buffer that is not in the file, and so is refused."),
    Opcode("READONLY_BUFFER", 0x98, 5, NOTHING, "Makes the buffer on top read-only."),
    # The stack and the memo
    Opcode("MARK", 0x28, 0, NOTHING, "Marks where a run of values starts."),
    Opcode("POP", 0x30, 0, NOTHING, "Drops the top value."),
    Opcode("POP_MARK", 0x31, 1, NOTHING, "Drops the marked run."),
    Opcode("DUP", 0x32, 0, NOTHING, "Pushes the top value again."),
    Opcode("BINPUT", 0x71, 1, UINT8, "Keeps the top value in the memo under this number."),
    Opcode("LONG_BINPUT", 0x72, 1, UINT32, "As `BINPUT`.", "offset"),
    Opcode("PUT", 0x70, 0, LINE, "As `BINPUT`, in decimal."),
    Opcode("MEMOIZE", 0x94, 4, NOTHING, "Keeps the top value in the memo under the next number."),
    Opcode("BINGET", 0x68, 1, UINT8, "Pushes the value that the memo has under this number.", "offset"),
    Opcode("LONG_BINGET", 0x6A, 1, UINT32, "As `BINGET`.", "offset"),
    Opcode("GET", 0x67, 0, LINE, "As `BINGET`, in decimal."),
    # Containers
    Opcode("EMPTY_TUPLE", 0x29, 1, NOTHING, "Pushes an empty tuple."),
    Opcode("TUPLE1", 0x85, 2, NOTHING, "Makes a tuple of the top value."),
    Opcode("TUPLE2", 0x86, 2, NOTHING, "Makes a tuple of the top two values."),
    Opcode("TUPLE3", 0x87, 2, NOTHING, "Makes a tuple of the top three values."),
    Opcode("TUPLE", 0x74, 0, NOTHING, "Makes a tuple of the marked run."),
    Opcode("EMPTY_LIST", 0x5D, 1, NOTHING, "Pushes an empty list."),
    Opcode("LIST", 0x6C, 0, NOTHING, "Makes a list of the marked run."),
    Opcode("APPEND", 0x61, 0, NOTHING, "Appends the top value to the list below it."),
    Opcode("APPENDS", 0x65, 1, NOTHING, "Appends the marked run to the list below it."),
    Opcode("EMPTY_DICT", 0x7D, 1, NOTHING, "Pushes an empty dict."),
    Opcode("DICT", 0x64, 0, NOTHING, "Makes a dict of the marked run: keys and values in turn."),
    Opcode("SETITEM", 0x73, 0, NOTHING, "Puts a key and a value into the dict below them."),
    Opcode("SETITEMS", 0x75, 1, NOTHING, "Puts the marked run of keys and values into the dict below it."),
    Opcode("EMPTY_SET", 0x8F, 4, NOTHING, "Pushes an empty set."),
    Opcode("ADDITEMS", 0x90, 4, NOTHING, "Adds the marked run to the set below it."),
    Opcode("FROZENSET", 0x91, 4, NOTHING, "Makes a frozen set of the marked run."),
    # Objects
    Opcode("GLOBAL", 0x63, 0, TWO_LINES, "Pushes a class or a function, by its module and its name."),
    Opcode("STACK_GLOBAL", 0x93, 4, NOTHING, "As `GLOBAL`, with the module and the name from the stack."),
    Opcode("EXT1", 0x82, 2, UINT8, "As `GLOBAL`, by a number that the writing program registered."),
    Opcode("EXT2", 0x83, 2, UINT16, "As `EXT1`."),
    Opcode("EXT4", 0x84, 2, INT32, "As `EXT1`."),
    Opcode("REDUCE", 0x52, 0, NOTHING, "Stands for calling a function with the tuple above it."),
    Opcode("NEWOBJ", 0x81, 2, NOTHING, "Stands for a new instance of a class, from the tuple above it."),
    Opcode("NEWOBJ_EX", 0x92, 4, NOTHING, "As `NEWOBJ`, with a dict of keywords on top."),
    Opcode("OBJ", 0x6F, 1, NOTHING, "Stands for an instance of Python 2's old classes: the class, then its arguments."),
    Opcode("INST", 0x69, 0, TWO_LINES, "As `OBJ`, with the class named here."),
    Opcode("BUILD", 0x62, 0, NOTHING, "Gives the top value, as its state, to the object below it."),
    Opcode("BINPERSID", 0x51, 1, NOTHING, "Stands for something outside the pickle, which the top value identifies."),
    Opcode("PERSID", 0x50, 0, LINE, "As `BINPERSID`, identified by this text."),
]

BY_CODE = {opcode.code: opcode for opcode in OPCODES}
CODES = {opcode.name: opcode.code for opcode in OPCODES}

HIGHEST_PROTOCOL = 5
START = rb"\x80[\2-\5]"
"""A pattern for the start of a pickle of protocol 2 or later."""


def integer(value: int) -> tuple[str, Any]:
    """The instruction that pushes an integer."""
    if 0 <= value < 1 << 16:
        return "BININT1" if value < 1 << 8 else "BININT2", value
    if -(1 << 31) <= value < 1 << 31:
        return "BININT", value
    size = 8 if -(1 << 63) <= value < 1 << 63 else value.bit_length() // 8 + 1  # TorchScript takes only 8
    return "LONG1" if size < 1 << 8 else "LONG4", value.to_bytes(size, "little", signed=True)


class OldText(str):
    """A short string of Python 2. Bytes that are not UTF-8 survive as lone surrogates."""

    __slots__ = ()


def _old_text(raw: bytes) -> OldText:
    return OldText(raw.decode("utf-8", "surrogateescape"))


LITERALS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(["LONG1", "LONG4"], lambda raw: int.from_bytes(raw, "little", signed=True)),
    "INT": lambda raw: raw == b"01" if raw in (b"00", b"01") else int(raw),
    "LONG": lambda raw: int(raw.removesuffix(b"L")),
    "FLOAT": float,
    **dict.fromkeys(
        ["SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"], lambda raw: raw.decode("utf-8", "surrogatepass")
    ),
    "UNICODE": lambda raw: raw.decode("raw_unicode_escape"),
    **dict.fromkeys(["SHORT_BINSTRING", "BINSTRING"], _old_text),
    "STRING": lambda raw: _old_text(raw[1:-1].decode("unicode_escape").encode("latin-1")),
}
"""The opcodes whose argument is bytes that spell a number or a text, and how each is spelled."""
