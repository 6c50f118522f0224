"""A pickle as a list of instructions. One loop reads them all, by the layouts that the opcodes declare."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

from ..fields import (
    FOLDED,
    Data,
    Detail,
    Draw,
    Field,
    Limit,
    Malformed,
    PastLimit,
    Payload,
    Rope,
    Span,
    Table,
    short,
    window_of,
)
from .opcodes import BY_CODE, CODES, OPCODES, Opcode

MAX_OPCODES = 1 << 23
"""A tensor takes about 35, so this is room for 200,000 of them."""
LONG_ARGUMENT = 1 << 10
"""An argument of more bytes is left where it lies, unread. It is also the longest text up to LF."""
_MARGIN = LONG_ARGUMENT + 16
"""An instruction that starts so far before the end of a chunk lies within it, or else has a long argument."""
_CHUNKS = 2 * _MARGIN, 1 << 20
_STOP = CODES["STOP"]
_PER_ITEM = 32
"""So many opcodes are shown for each item that a `Detail` asks for. A tensor takes about that many."""

# The declarations as lists by code, which is the quickest to look up.
_NUMBERS = {op.code: struct.Struct(op.argument.number.fmtstr) for op in OPCODES if op.argument.number}
_BARE, _BYTE, _NUMBER, _COUNTED, _LINES, _UNKNOWN = range(6)


def _kind(opcode: Opcode | None) -> int:
    if opcode is None:
        return _UNKNOWN
    if not opcode.argument.number:
        return _LINES if opcode.argument.lines else _BARE
    if opcode.argument.counts_bytes:
        return _COUNTED
    return _BYTE if opcode.argument.number.fmtstr[1] == "B" else _NUMBER


_KINDS = [_kind(BY_CODE.get(code)) for code in range(256)]
_UNPACK: list[Any] = [_NUMBERS[code].unpack_from if code in _NUMBERS else None for code in range(256)]
_HEADS = [1 + (_NUMBERS[code].size if code in _NUMBERS else 0) for code in range(256)]
"""The size of an instruction, less the bytes or the text that it carries."""
_SPELLED = [bytes([code]) for code in range(256)]


class Program:
    """Instructions as two lists. An argument is None, a number or bytes; text is bytes without its last LF.

    Iterating gives pairs of an opcode's name and its argument, and so does it take them.
    """

    def __init__(self, instructions: Iterable[tuple[str, Any]] = ()) -> None:
        pairs = list(instructions)
        self.codes = [CODES[name] for name, _ in pairs]
        self.arguments: list[Any] = [argument for _, argument in pairs]
        self.skipped = 0
        """How many bytes of long arguments were passed over when it was parsed."""

    def __len__(self) -> int:
        return len(self.codes)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return zip([BY_CODE[code].name for code in self.codes], self.arguments, strict=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.encoded() == other.encoded()

    def __repr__(self) -> str:
        return f"<{len(self):,} opcodes>"

    @cached_property
    def offsets(self) -> list[int]:
        """Where each instruction starts, and where the last one stops."""
        sizes = (
            _HEADS[code] + (len(argument) + (_KINDS[code] == _LINES) if _KINDS[code] >= _COUNTED else 0)
            for code, argument in zip(self.codes, self.arguments, strict=True)
        )
        return list(accumulate(sizes, initial=0))

    def encoded(self) -> Rope:
        parts: list[Payload] = []
        run: list[Any] = []
        for code, argument in zip(self.codes, self.arguments, strict=True):
            run.append(_SPELLED[code])
            kind = _KINDS[code]
            if kind == _BARE:
                continue
            if kind < _COUNTED:
                run.append(_NUMBERS[code].pack(argument))
            elif kind == _LINES:
                if argument.count(b"\n") != BY_CODE[code].argument.lines - 1 or len(argument) > LONG_ARGUMENT:
                    raise Malformed(f"{argument!r:.80} is no argument for {BY_CODE[code].name}")
                run += argument, b"\n"
            elif type(argument) is bytes:
                run += _NUMBERS[code].pack(len(argument)), argument
            else:
                parts += b"".join(run) + _NUMBERS[code].pack(len(argument)), argument
                run = []
        return Rope([*parts, b"".join(run)])


def _scan(data: Data, start: int, program: Program) -> int:
    """Add the instructions from `start` up to STOP to `program`, and return the position after them."""
    add_code, add_argument = program.codes.append, program.arguments.append
    kinds, unpack, heads = _KINDS, _UNPACK, _HEADS
    size = _CHUNKS[0]
    while len(program) < MAX_OPCODES:
        buffer, first = window_of(data, start, size)
        chunk = bytes(buffer[start - first : start - first + size])
        edge = len(chunk) - _MARGIN if start + len(chunk) < len(data) else len(chunk) + 1
        edge = min(edge, MAX_OPCODES - len(program))  # an opcode takes a byte or more
        position, size = 0, min(4 * size, _CHUNKS[1])
        try:
            while position < edge:
                code = chunk[position]
                kind = kinds[code]
                if kind == _BARE:
                    add_argument(None)
                    position += 1
                    if code == _STOP:
                        add_code(code)
                        return start + position
                elif kind == _BYTE:
                    add_argument(chunk[position + 1])
                    position += 2
                elif kind == _NUMBER:
                    add_argument(unpack[code](chunk, position + 1)[0])
                    position += heads[code]
                elif kind == _COUNTED:
                    count = unpack[code](chunk, position + 1)[0]
                    stop = position + heads[code] + count
                    if start + stop > len(data):
                        raise short(stop - position, len(data) - start - position)
                    if count <= LONG_ARGUMENT:
                        add_argument(chunk[stop - count : stop])
                    else:
                        add_argument(data[start + stop - count : start + stop])
                        program.skipped += count
                        size = _CHUNKS[0]
                    position = stop
                else:
                    stop = _end_of_lines(chunk, position)
                    add_argument(chunk[position + 1 : stop])
                    position = stop + 1
                add_code(code)
        except (IndexError, struct.error):
            cause = "the pickle ends before its STOP"
            raise Malformed(cause, start + position, field=f"[{len(program)}]", kind="truncated", missing=1) from None
        except Malformed as error:
            error.offset, error.field = start + position, f"[{len(program)}]"
            raise
        start += position
    raise PastLimit(MAX_OPCODES, "opcodes", start)


def _end_of_lines(chunk: bytes, position: int) -> int:
    opcode = BY_CODE.get(chunk[position])
    if opcode is None:
        raise Malformed(f"0x{chunk[position]:02x} is no opcode of pickle")
    stop, limit = position, position + LONG_ARGUMENT + 2
    for _ in range(opcode.argument.lines):
        if (stop := chunk.find(b"\n", stop + 1, limit)) < 0:
            if limit > len(chunk):
                raise IndexError
            raise Malformed(f"the text of {opcode.name} is longer than the limit of {LONG_ARGUMENT:,} bytes")
    return stop


class Opcodes(Field):
    """A pickle, as a `Program`. Nothing is run."""

    takes_rope = True

    def read(self, data: memoryview, start: int, /, *args: Any) -> tuple[Any, int]:
        program = Program()
        return program, _scan(data, start, program)

    def write(self, value: Any, /, *args: Any) -> Payload:
        program = value if isinstance(value, Program) else Program(value)
        if program.codes.count(_STOP) != 1 or program.codes[-1] != _STOP:
            raise Malformed("must end with its only STOP")
        return program.encoded()

    def draw(self, draw: Draw, /, *args: Any) -> Any:
        opcodes = [draw.choice([op for op in OPCODES if op.code != _STOP]) for _ in range(draw.count())]
        return Program([*((opcode.name, _drawn_argument(opcode, draw)) for opcode in opcodes), ("STOP", None)])

    def describe(self) -> str:
        return "a pickle: opcodes, each with its argument, up to `STOP`"

    def outline(self, data: Data, start: int, stop: int, detail: Detail, /, *args: Any) -> Iterator[Span]:
        program, failure = Program(), None
        # Scanning is the cost. Where no later byte is wanted, it ends about where the wanted opcodes do.
        edge = start + 8 * _PER_ITEM * detail.most
        ends_early = detail.offset < edge < stop or edge < stop <= detail.offset
        try:
            _scan(data[:edge] if ends_early else data, start, program)
        except Malformed as error:
            failure = None if ends_early else error
        offsets, folded = program.offsets, None
        for index, (code, argument) in enumerate(zip(program.codes, program.arguments, strict=False)):
            first, last = start + offsets[index], start + offsets[index + 1]
            if not detail.wants(index // _PER_ITEM, first, last):
                folded = first if folded is None else folded
                continue
            if folded is not None:
                yield Span(folded, first, "", None, FOLDED)
            folded = None
            yield from _spans(BY_CODE[code], argument, f"[{index}]", first, last)
        scanned = start + offsets[-1]
        if folded is not None or ends_early:
            yield Span(scanned if folded is None else folded, stop if ends_early else scanned, "", None, FOLDED)
        if failure:
            raise failure

    def tables(self) -> Iterator[Table]:
        rows = [(f"`{op.name}`", f"`0x{op.code:02x}`", str(op.protocol), op.argument.text, op.docs) for op in OPCODES]
        text = "Numbers are little-endian unless stated. A marked run is the values pushed since the latest `MARK`."
        yield Table("Opcodes", text, ("Name", "Byte", "From protocol", "Argument", "Meaning"), rows)

    def limits(self) -> Iterator[Limit]:
        yield Limit(MAX_OPCODES, "The most opcodes in one pickle.")
        yield Limit(LONG_ARGUMENT, "The most bytes of an argument that is text up to LF, or an integer.")


def _spans(opcode: Opcode, argument: Any, path: str, start: int, stop: int) -> Iterator[Span]:
    yield Span(start, start + 1, f"{path}.opcode", opcode.name, "tag", docs=opcode.docs)
    number, first = opcode.argument.number, start + _HEADS[opcode.code]
    if opcode.argument.counts_bytes:
        docs = "The number of bytes that follow."
        yield Span(start + 1, first, f"{path}.count", len(argument), "length", number.build, (first, stop), docs)
    elif number:
        encode = number.build if isinstance(argument, int) else None
        yield Span(start + 1, stop, f"{path}.argument", argument, opcode.mark, encode, docs=opcode.docs)
    if first < stop:
        mark = "text" if isinstance(argument, bytes) else "payload"
        yield Span(first, stop, f"{path}.argument", argument, mark, docs=opcode.docs)


def _drawn_argument(opcode: Opcode, draw: Draw) -> Any:
    layout = opcode.argument
    if layout.lines:
        return b"\n".join(draw.text("ab1.", most=32).encode() for _ in range(layout.lines))
    if layout.counts_bytes:
        return draw.binary(draw.size(255, 0))
    return draw.value(layout.number) if layout.number else None
