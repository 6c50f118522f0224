"""What a pickle describes, as inert data.

`None`, booleans, numbers, `str`, `tuple` and `list` stand for themselves. No value from a file is ever hashed or
compared before its type is known, since a small pickle can make a tuple whose hash takes for ever.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias, TypeGuard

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


class OldText(str):
    """A short string of Python 2. Bytes that are not UTF-8 survive as lone surrogates."""

    __slots__ = ()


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


def attribute(holder: Value, key: str) -> Value:
    """What a dict has under a key, or None."""
    entries = holder.entries() if type(holder) is Record else ()
    return next((value for name, value in entries if isinstance(name, str) and name == key), None)


def wrong(what: str) -> fields.Malformed:
    return fields.Malformed(f"has {what}")
