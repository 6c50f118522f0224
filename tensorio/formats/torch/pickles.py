"""What a pickle describes, as inert data: `run` makes that of opcodes, and `emit` opcodes of that.

Nothing is imported or called. `None`, booleans, numbers, `str`, `tuple` and `list` stand for themselves. No value from
a file is hashed or compared before its type is known, since a small pickle can make a tuple whose hash takes for ever.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from tensorio.errors import Error
from tensorio.schemas import fields, pickle

Value: TypeAlias = Any
"""One of the types above, or of the classes below."""

_RENAMED = {"__builtin__": "builtins", "copy_reg": "copyreg", "torch.tensor": "torch._tensor", "torch.cuda": "torch"}


class Global:
    """A class or a function, by name. `path` is the same for the older and newer homes of one thing."""

    __slots__ = ("module", "name", "path")

    def __init__(self, module: str, name: str) -> None:
        self.module = module
        self.name = name
        if module != "torch.cuda" or name.endswith("Storage"):
            module = _RENAMED.get(module, module)
        self.path = f"{module.replace('numpy._core', 'numpy.core')}.{name}"

    @classmethod
    def named(cls, path: str) -> Global:
        module, _, name = path.rpartition(".")
        return cls(module, name)

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


class Blob:
    """Bytes, or a long text, which stay in the program: the argument of its instruction `index`."""

    __slots__ = ("index", "opcode")

    def __init__(self, opcode: str, index: int) -> None:
        self.opcode = opcode
        self.index = index

    def read(self, program: pickle.Program) -> str | bytes:
        raw = bytes(program.arguments[self.index])
        return raw.decode("utf-8", "surrogateescape") if self.is_text else raw

    @property
    def is_text(self) -> bool:
        return "UNICODE" in self.opcode


class Record:
    """What Python would have made by the opcode `how`: a call's result, an instance, a dict, a set or a persistent id.

    `pairs` are the keys and values, in turn, that were put into it, `items` what was appended, and `states` what BUILD
    gave it.
    """

    __slots__ = ("arguments", "callee", "how", "items", "pairs", "path", "states")

    def __init__(self, how: str, callee: Value = None, arguments: Sequence[Value] = ()) -> None:
        self.how = how
        self.callee = callee
        self.path: str = callee.path if type(callee) is Global else ""
        self.arguments = arguments
        self.pairs: Sequence[Value] = ()
        self.items: Sequence[Value] = ()
        self.states: Sequence[Value] = ()

    def entries(self) -> Iterator[tuple[Value, Value]]:
        return zip(self.pairs[::2], self.pairs[1::2], strict=True)


DICT, PERSISTENT = "EMPTY_DICT", "BINPERSID"
ORDERED_DICT = "collections.OrderedDict"
NAMESPACES = "argparse.Namespace", "types.SimpleNamespace"


def call(function: str | Global, *arguments: Value) -> Record:
    return Record("REDUCE", Global.named(function) if isinstance(function, str) else function, arguments)


def dictionary(entries: Sequence[tuple[Value, Value]], record: Record | None = None) -> Record:
    """A dict of these entries, or `record` with them put into it."""
    record = record or Record(DICT)
    record.pairs = [part for entry in entries for part in entry]
    return record


def is_dict(value: Value) -> bool:
    return type(value) is Record and (value.how == DICT or value.path == ORDERED_DICT)


def is_call(value: Value, path: str) -> TypeGuard[Record]:
    return type(value) is Record and value.path == path


def is_module(value: Value) -> bool:
    """Whether it is an `nn.Module`, pickled or scripted, whose state is its attributes."""
    if type(value) is not Record or not (value.states and is_dict(value.states[0])):
        return False
    return value.path.startswith("__torch__.") or attribute(value.states[0], "_modules") is not None


def attribute(holder: Value, key: str) -> Value:
    """What a dict has under a key, or None."""
    entries = holder.entries() if type(holder) is Record else ()
    return next((value for name, value in entries if isinstance(name, str) and name == key), None)


def wrong(what: str) -> fields.Malformed:
    return fields.Malformed(f"has {what}")


class Loaded(NamedTuple):
    root: Value
    protocol: int
    names: list[Global]
    """Every class and function that the program names, whether or not `root` holds it."""
    persistent: list[Record]
    """Likewise every persistent id."""


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_NOTHING = object()
_FILLS = {"APPENDS": "items", "ADDITEMS": "items", "SETITEMS": "pairs"}


def run(program: pickle.Program) -> Loaded:
    """Pickle's stack machine. Raises `Malformed`, with an offset from the start of the pickle."""
    stack: list[Value] = []  # the values since the latest mark
    below: list[list[Value]] = []  # those before each mark
    memo: dict[int, Value] = {}
    names: list[Global] = []
    persistent: list[Record] = []
    protocol = index = 0

    def marked() -> list[Value]:
        nonlocal stack
        values, stack = stack, below.pop()
        return values

    def named(module: Value, name: Value) -> Global:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("a module and a name must be short texts")
        names.append(Global(module, name))
        return names[-1]

    try:
        for index, (name, argument) in enumerate(program):
            value: Value = _NOTHING
            match name:  # the commonest first
                case "LONG_BINPUT" | "BINPUT":
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    value = memo[argument]
                case "BININT1" | "BININT2" | "BININT" | "BINFLOAT":
                    value = argument
                case "MARK":
                    below.append(stack)
                    stack = []
                case "TUPLE":
                    value = tuple(marked())
                case "REDUCE" | "NEWOBJ":
                    value = _called(name, stack.pop(-2), stack.pop())
                case _ if name in _CONSTANTS:
                    value = _CONSTANTS[name]
                case _ if name in pickle.LITERALS and type(argument) is bytes:
                    value = pickle.LITERALS[name](argument)
                case "TUPLE1":
                    value = (stack.pop(),)
                case "TUPLE2":
                    value = stack.pop(-2), stack.pop()
                case "TUPLE3":
                    value = stack.pop(-3), stack.pop(-2), stack.pop()
                case "MEMOIZE":
                    memo[len(memo)] = stack[-1]
                case "BINPERSID" | "PERSID":
                    value = Record(PERSISTENT, None, (stack.pop() if argument is None else argument.decode("ascii"),))
                    persistent.append(value)
                case "EMPTY_LIST":
                    value = []
                case "EMPTY_DICT" | "EMPTY_SET":
                    value = Record(name)
                case "APPENDS" | "ADDITEMS" | "SETITEMS":
                    _fill(marked(), _FILLS[name], stack[-1])
                case "APPEND" | "BUILD":
                    _fill([stack.pop()], "items" if name == "APPEND" else "states", stack[-1])
                case "SETITEM":
                    _fill([stack.pop(-2), stack.pop()], "pairs", stack[-1])
                case "STOP" | "FRAME" | "READONLY_BUFFER":
                    pass
                case "PROTO":
                    if (protocol := argument) > pickle.HIGHEST_PROTOCOL:
                        raise ValueError(f"there is no protocol {argument}")
                case "LONG4":
                    raise ValueError(f"the integer is longer than the limit of {pickle.LONG_ARGUMENT:,} bytes")
                case "NEXT_BUFFER":
                    raise ValueError("the buffer was not saved with the pickle")
                case "POP" if stack:
                    stack.pop()
                case "POP" | "POP_MARK":
                    marked()
                case "DUP":
                    value = stack[-1]
                case "PUT":
                    memo[int(argument) & 0xFFFFFFFF] = stack[-1]
                case "GET":
                    value = memo[int(argument)]
                case "LIST":
                    value = marked()
                case "DICT":
                    _fill(marked(), "pairs", value := Record(DICT))
                case "FROZENSET":
                    value = Record(name, None, tuple(marked()))
                case "GLOBAL":
                    value = named(*argument.decode().split("\n"))
                case "STACK_GLOBAL":
                    value = named(stack.pop(-2), stack.pop())
                case "EXT1" | "EXT2" | "EXT4":
                    named("copyreg", f"extension {argument}")
                    value = Record("EXT4", argument)
                case "NEWOBJ_EX":
                    value = Record(name, stack.pop(-3), (stack.pop(-2), stack.pop()))
                case "OBJ":
                    callee, *arguments = marked()
                    value = Record(name, callee, tuple(arguments))
                case "INST":
                    value = Record("OBJ", named(*argument.decode().split("\n")), tuple(marked()))
                case _:  # bytes, or a long text
                    value = Blob(name, index)
            if value is not _NOTHING:
                stack.append(value)
        return Loaded(stack[-1], protocol, names, persistent)
    except IndexError:
        cause = "finds too few values or no mark on the stack"
    except KeyError:
        cause = "asks for what is not in the memo"
    except ValueError as error:
        cause = f"is wrong: {error!s:.120}"
    raise fields.Malformed(f"{name} {cause}", program.offsets[index], field=f"[{index}]")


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


def _fill(values: list[Value], part: str, holder: Value) -> None:
    if part == "pairs" and len(values) % 2:
        raise ValueError("a key has no value")
    if type(holder) is list and part == "items":
        holder += values
    elif type(holder) is not Record:
        raise ValueError(f"a value of the type {type(holder).__name__} cannot take {part}")
    elif held := getattr(holder, part):
        held += values
    else:
        setattr(holder, part, values)


class Emitted(NamedTuple):
    program: pickle.Program
    persistent: list[Record]


def emit(root: Value, protocol: int = 2, source: pickle.Program | None = None) -> Emitted:
    """`source` is the program that the `Blob`s came from. New bytes are given as `bytes`.

    Under protocol 2 it keeps to the opcodes that `weights_only=True` and TorchScript's own unpickler take.
    """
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
            value = next(open_values[-1], _NOTHING)
            if value is _NOTHING:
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
            self._add(*pickle.integer(value))
        elif value is None or kind is bool:
            self._add({None: "NONE", True: "NEWTRUE", False: "NEWFALSE"}[value])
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

    def _leaf(self, value: Value) -> None:
        if type(value) is pickle.OldText:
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
