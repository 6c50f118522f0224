"""The inverse of the machine: inert data as opcodes.

Under protocol 2 it keeps to the opcodes that `weights_only=True` and TorchScript's own unpickler take.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensorio.errors import Error
from tensorio.formats.torch.objects import DICT, PERSISTENT, Blob, Global, OldText, Record, Value, call
from tensorio.schemas import pickle

_CONSTANTS = {None: "NONE", True: "NEWTRUE", False: "NEWFALSE"}
_DONE = object()


class Emitted(NamedTuple):
    program: pickle.Program
    persistent: list[Record]


def emit(root: Value, protocol: int = 2, source: pickle.Program | None = None) -> Emitted:
    """`source` is the program that the `Blob`s came from. New bytes are given as `bytes`."""
    emitter = _Emitter(max(protocol, 2), source or pickle.Program())
    emitter.run(root)
    return Emitted(emitter.program, emitter.persistent)


class _Emitter:
    def __init__(self, protocol: int, source: pickle.Program) -> None:
        self.program = pickle.Program([("PROTO", protocol)])
        self.persistent: list[Record] = []
        self._protocol = protocol
        self._source = source
        self._memo: dict[int, tuple[int, Value]] = {}
        """The number of each value by its identity. The value is held, so that no other takes that identity."""

    def run(self, root: Value) -> None:
        # A stack of generators in place of recursion, since a file may nest deeper than Python does.
        open_values: list[Iterator[Value]] = [iter([root])]
        while open_values:
            value = next(open_values[-1], _DONE)
            if value is _DONE:
                open_values.pop()
            elif (parts := self._begin(value)) is not None:
                open_values.append(parts)
        self._add("STOP")

    def _add(self, name: str, argument: Any = None) -> None:
        self.program.codes.append(pickle.CODES[name])
        self.program.arguments.append(argument)

    def _begin(self, value: Value) -> Iterator[Value] | None:
        """Emit a simple value. For any other, return a generator that yields each part when it is to be emitted."""
        kind = type(value)
        if kind is int:
            self._integer(value)
        elif value is None or kind is bool:
            self._add(_CONSTANTS[value])
        elif kind is float:
            self._add("BINFLOAT", value)
        elif kind is tuple and not value:
            self._add("EMPTY_TUPLE")
        elif id(value) in self._memo:
            self._get(value)
        elif kind is tuple:
            return self._tuple(value)
        elif kind is list:
            return self._list(value)
        elif kind is Record:
            return self._record(value)
        elif kind is bytes and self._protocol < 3:
            return iter([call("_codecs.encode", value.decode("latin-1"), "latin1")])
        else:
            self._leaf(value)
            self._put(value)
        return None

    def _integer(self, value: int) -> None:
        if 0 <= value < 1 << 16:
            self._add("BININT1" if value < 1 << 8 else "BININT2", value)
        elif -(1 << 31) <= value < 1 << 31:
            self._add("BININT", value)
        else:
            size = 8 if -(1 << 63) <= value < 1 << 63 else value.bit_length() // 8 + 1  # TorchScript takes only 8
            self._add("LONG1" if size < 1 << 8 else "LONG4", value.to_bytes(size, "little", signed=True))

    def _leaf(self, value: Value) -> None:
        if type(value) is OldText:
            raw = value.encode("utf-8", "surrogateescape")
            self._add("SHORT_BINSTRING" if len(raw) < 1 << 8 else "BINSTRING", raw)
        elif isinstance(value, str):
            raw = value.encode("utf-8", "surrogatepass")
            self._add("SHORT_BINUNICODE" if self._protocol >= 4 and len(raw) < 1 << 8 else "BINUNICODE", raw)
        elif type(value) is bytes:
            self._add("BINBYTES8" if len(value) >> 32 else "BINBYTES", value)
        elif type(value) is Blob:
            self._add(value.opcode, self._source.arguments[value.index])
        elif type(value) is not Global:
            raise Error(f"a checkpoint cannot hold {value!r:.60}")
        elif self._protocol < 4:
            self._add("GLOBAL", f"{value.module}\n{value.name}".encode())
        else:
            self._leaf(value.module)
            self._leaf(value.name)
            self._add("STACK_GLOBAL")

    def _put(self, value: Value) -> bool:
        """Memoize the value just made. If making its parts has made it too, that one replaces it, and is complete."""
        if id(value) in self._memo:
            self._add("POP")
            self._get(value)
            return False
        number = len(self._memo)
        self._memo[id(value)] = number, value
        if self._protocol >= 4:
            self._add("MEMOIZE")
        else:
            self._add("BINPUT" if number < 1 << 8 else "LONG_BINPUT", number)
        return True

    def _get(self, value: Value) -> None:
        number = self._memo[id(value)][0]
        self._add("BINGET" if number < 1 << 8 else "LONG_BINGET", number)

    def _marked(self, values: Sequence[Value], closing: str) -> Iterator[Value]:
        self._add("MARK")
        yield from values
        self._add(closing)

    def _tuple(self, value: tuple[Value, ...]) -> Iterator[Value]:
        if len(value) > 3:
            yield from self._marked(value, "TUPLE")
        else:
            yield from value
            self._add(f"TUPLE{len(value)}")
        self._put(value)

    def _list(self, value: list[Value]) -> Iterator[Value]:
        self._add("EMPTY_LIST")
        self._put(value)
        if value:
            yield from self._marked(value, "APPENDS")

    def _record(self, record: Record) -> Iterator[Value]:
        how = record.how
        if how in ("REDUCE", "NEWOBJ"):
            yield from (record.callee, tuple(record.arguments))
            self._add(how)
        elif how in (PERSISTENT, "NEWOBJ_EX", DICT, "EMPTY_SET"):
            if how == PERSISTENT:
                self.persistent.append(record)
            yield from (record.callee, *record.arguments) if how == "NEWOBJ_EX" else record.arguments
            self._add(how)
        elif how == "EXT4":
            self._add(how, record.callee)
        else:
            yield from self._marked([record.callee, *record.arguments] if how == "OBJ" else record.arguments, how)
        if not self._put(record):
            return
        if record.items:
            yield from self._marked(record.items, "ADDITEMS" if how == "EMPTY_SET" else "APPENDS")
        if record.pairs:
            yield from self._marked(record.pairs, "SETITEMS")
        for state in record.states:
            yield state
            self._add("BUILD")
