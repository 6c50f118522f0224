"""The stack machine that turns a pickle's opcodes into inert data. Nothing is imported or called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tensorio.formats.torch.objects import DICT, ORDERED_DICT, PERSISTENT, Blob, Global, OldText, Record, Value
from tensorio.schemas import fields, pickle


class Loaded(NamedTuple):
    root: Value
    protocol: int
    names: list[Global]
    """Every class and function that the program names, whether or not `root` holds it."""
    persistent: list[Record]
    """Likewise every persistent id."""


def run(program: pickle.Program) -> Loaded:
    """Raises `Malformed`, with an offset from the start of the pickle."""
    return _Machine().run(program)


def _codes(*names: str) -> frozenset[int]:
    return frozenset(pickle.CODES[name] for name in names)


_PUTS, _GETS = _codes("BINPUT", "LONG_BINPUT"), _codes("BINGET", "LONG_BINGET")
_NUMBERS = _codes("BININT1", "BININT2", "BININT", "BINFLOAT")
_TEXTS = _codes("SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8")
_MARK, _TUPLE, _TUPLE2, _REDUCE = (pickle.CODES[name] for name in ("MARK", "TUPLE", "TUPLE2", "REDUCE"))
_MEMOIZE, _BINPERSID = pickle.CODES["MEMOIZE"], pickle.CODES["BINPERSID"]
_CONSTANTS = {
    pickle.CODES[name]: value
    for name, value in [("NONE", None), ("NEWTRUE", True), ("NEWFALSE", False), ("EMPTY_TUPLE", ())]
}


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Value] = []
        """The values since the latest mark. Those before each mark are in `below`."""
        self.below: list[list[Value]] = []
        self.memo: dict[int, Value] = {}
        self.names: list[Global] = []
        self.persistent: list[Record] = []
        self.protocol = 0

    def run(self, program: pickle.Program) -> Loaded:
        stack, below, memo, index = self.stack, self.below, self.memo, 0
        try:
            # The opcodes that each tensor takes are handled here, the commonest first, since a call costs more.
            for index, (code, argument) in enumerate(zip(program.codes, program.arguments, strict=True)):
                if code in _PUTS:
                    memo[argument] = stack[-1]
                elif code in _NUMBERS:
                    stack.append(argument)
                elif code in _GETS:
                    stack.append(memo[argument])
                elif code == _MARK:
                    below.append(stack)
                    stack = []
                elif code == _TUPLE:
                    run, stack = stack, below.pop()
                    stack.append(tuple(run))
                elif code == _REDUCE:
                    arguments = stack.pop()
                    stack[-1] = _called("REDUCE", stack[-1], arguments)
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                elif code in _TEXTS and type(argument) is bytes:
                    stack.append(argument.decode("utf-8", "surrogatepass"))
                elif code == _TUPLE2:
                    last = stack.pop()
                    stack[-1] = stack[-1], last
                elif code == _BINPERSID:
                    stack[-1] = Record(PERSISTENT, None, (stack[-1],))
                    self.persistent.append(stack[-1])
                elif code == _MEMOIZE:
                    memo[len(memo)] = stack[-1]
                else:
                    self.stack = stack
                    self._step(pickle.BY_CODE[code].name, argument, index)
                    stack = self.stack
            return Loaded(stack[-1], self.protocol, self.names, self.persistent)
        except (IndexError, KeyError, ValueError) as error:
            cause = f"{pickle.BY_CODE[program.codes[index]].name} {_in_words(error)}"
            raise fields.Malformed(cause, program.offsets[index], field=f"[{index}]") from None

    def _step(self, name: str, argument: Any, index: int) -> None:
        stack = self.stack
        if name in _DECODERS and type(argument) is bytes:
            stack.append(_DECODERS[name](argument))
            return
        match name:
            case "STOP" | "FRAME" | "READONLY_BUFFER":
                pass
            case "PROTO":
                if argument > pickle.HIGHEST_PROTOCOL:
                    raise ValueError(f"there is no protocol {argument}")
                self.protocol = argument
            case "LONG4":
                raise ValueError(f"the integer is longer than the limit of {pickle.LONG_ARGUMENT:,} bytes")
            case "NEXT_BUFFER":
                raise ValueError("the buffer was not saved with the pickle")
            case "POP" if stack:
                stack.pop()
            case "POP" | "POP_MARK":
                self._marked()
            case "DUP":
                stack.append(stack[-1])
            case "PUT":
                self.memo[int(argument) & 0xFFFFFFFF] = stack[-1]
            case "GET":
                stack.append(self.memo[int(argument)])
            case "TUPLE1":
                stack[-1] = (stack[-1],)
            case "TUPLE3":
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT" | "EMPTY_SET":
                stack.append(Record(name))
            case "LIST":
                self._push(self._marked())
            case "DICT":
                self._push(_filled(Record(DICT), "pairs", self._marked()))
            case "FROZENSET":
                self._push(Record(name, None, tuple(self._marked())))
            case "APPEND":
                self._fill("items", [stack.pop()])
            case "APPENDS" | "ADDITEMS":
                self._fill("items", self._marked())
            case "SETITEM":
                self._fill("pairs", [stack.pop(-2), stack.pop()])
            case "SETITEMS":
                self._fill("pairs", self._marked())
            case "BUILD":
                self._fill("states", [stack.pop()])
            case "GLOBAL":
                stack.append(self._global(*argument.decode().split("\n")))
            case "STACK_GLOBAL":
                stack.append(self._global(stack.pop(-2), stack.pop()))
            case "EXT1" | "EXT2" | "EXT4":
                self.names.append(Global("copyreg", f"extension {argument}"))
                stack.append(Record("EXT4", argument))
            case "NEWOBJ":
                stack.append(_called(name, stack.pop(-2), stack.pop()))
            case "NEWOBJ_EX":
                stack.append(Record(name, stack.pop(-3), (stack.pop(-2), stack.pop())))
            case "OBJ":
                callee, *arguments = self._marked()
                self._push(Record(name, callee, tuple(arguments)))
            case "INST":
                self._push(Record("OBJ", self._global(*argument.decode().split("\n")), tuple(self._marked())))
            case _:  # bytes, or a long text
                stack.append(Blob(name, index))

    def _marked(self) -> list[Value]:
        run, self.stack = self.stack, self.below.pop()
        return run

    def _push(self, value: Value) -> None:
        self.stack.append(value)

    def _fill(self, part: str, values: list[Value]) -> None:
        holder = self.stack[-1]
        if type(holder) is list and part == "items":
            holder += values
        elif type(holder) is Record:
            _filled(holder, part, values)
        else:
            raise ValueError(f"a value of the type {type(holder).__name__} cannot take {part}")

    def _global(self, module: Value, name: Value) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("a module and a name must be short texts")
        self.names.append(Global(module, name))
        return self.names[-1]


def _in_words(error: Exception) -> str:
    if isinstance(error, IndexError):
        return "finds too few values or no mark on the stack"
    return "asks for what is not in the memo" if isinstance(error, KeyError) else f"is wrong: {error!s:.120}"


def _called(how: str, callee: Value, arguments: Value) -> Record:
    if type(arguments) is not tuple:
        raise ValueError("its arguments are no tuple")
    record = Record(how, callee, arguments)
    if arguments and record.path == ORDERED_DICT and type(pairs := arguments[0]) is list:
        # Python 2 wrote it as one call on a list of pairs.
        if not all(type(pair) in (list, tuple) and len(pair) == 2 for pair in pairs):
            raise ValueError("an OrderedDict is made from what are no pairs")
        record.arguments, record.pairs = (), [part for pair in pairs for part in pair]
        pairs.clear()  # or else the memo could have one long list copied again and again
    return record


def _filled(record: Record, part: str, values: list[Value]) -> Record:
    if part == "pairs" and len(values) % 2:
        raise ValueError("a key has no value")
    if held := getattr(record, part):
        held += values
    else:
        setattr(record, part, values)
    return record


def _old_text(raw: bytes) -> OldText:
    return OldText(raw.decode("utf-8", "surrogateescape"))


def _quoted(raw: bytes) -> OldText:
    return _old_text(raw[1:-1].decode("unicode_escape").encode("latin-1"))


def _signed(raw: bytes) -> int:
    return int.from_bytes(raw, "little", signed=True)


_DECODERS: dict[str, Callable[[bytes], Value]] = {
    "LONG1": _signed,
    "LONG4": _signed,
    "INT": lambda raw: raw == b"01" if raw in (b"00", b"01") else int(raw),
    "LONG": lambda raw: int(raw.removesuffix(b"L")),
    "FLOAT": float,
    "UNICODE": lambda raw: raw.decode("raw_unicode_escape"),
    "SHORT_BINSTRING": _old_text,
    "BINSTRING": _old_text,
    "STRING": _quoted,
    "PERSID": lambda raw: Record(PERSISTENT, None, (raw.decode("ascii"),)),
}
"""The opcodes that push what their bytes spell."""
