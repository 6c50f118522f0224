"""What a checkpoint holds besides tensors, as plain values, and the classes and functions that it names."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from tensorio.formats.torch import calls, pickles, tree
from tensorio.formats.torch.layouts import CheckpointFile, Pickled
from tensorio.formats.torch.pickles import DICT, PERSISTENT, Blob, Global, Record, Value, attribute, is_dict
from tensorio.formats.torch.read import Checkpoint
from tensorio.schemas import fields, pickle, torch
from tensorio.tensor import Tensor

IMPORTS = "pickle_imports"
LOCAL_SHARD = "_local_tensor"
"""The attribute in which a DTensor has the values of one rank."""
ELIDED = "..."
"""Stands for a value within itself, and for what lies past the limits below."""
_MOST_LEVELS = 32
_ALLOWANCE = 1 << 16
"""How many values, and hundreds of characters, there may be beyond one for each opcode."""
_GONE = object()
"""Stands for a tensor, or a container of nothing but tensors."""
_OF_SCRIPT = ("__torch__.", "torch.jit._pickle.")


def metadata(parsed: Checkpoint) -> dict[str, Any]:
    found: Any = {}
    if parsed.index:
        found = dict(parsed.container["index"].value.get("metadata", {}))
    else:
        (layout,) = parsed.layouts.values()
        found = _Simplifier(layout.pickles[0]).of(layout.pickles[0].loaded.root, 0)
        found = {} if found is _GONE else found if isinstance(found, dict) else {"value": found}
    names = tuple(dict.fromkeys(name for layout in parsed.layouts.values() for name in imports(layout)))
    # First, where `inspect` shows it however much follows, and no key of the file's own can take its place.
    return {IMPORTS: names, **{key: value for key, value in found.items() if key != IMPORTS}} if names else dict(found)


def weight_formats(parsed: Checkpoint) -> dict[str, Tensor]:
    """Before it used a tensor, bitsandbytes named the order of a layer's codes in a text. Only "row" needs no note."""
    if not any(name.endswith("SCB") for name in parsed.named):
        return {}
    found, roots = {}, [layout.pickles[0] for layout in parsed.layouts.values()]
    pending = [("", _Simplifier(pickled).of(pickled.loaded.root, 0)) for pickled in roots]
    while pending:
        name, value = pending.pop()
        if name.endswith("weight_format.") and value not in ("row", 0):
            found[name[:-1]] = Tensor.of(name[:-1], np.uint8(1))
        elif isinstance(value, dict | list):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            pending += [(f"{name}{key}.", item) for key, item in entries]
    return found


def imports(layout: CheckpointFile) -> list[str]:
    """The names beyond those that rebuild tensors and plain containers. Those from outside torch come first."""
    names = [name for name in layout.names if not (layout.is_script and name.path.startswith(_OF_SCRIPT))]
    others = {str(name) for name in names if not calls.is_trusted(name)}
    return sorted(others, key=lambda name: (name.startswith("torch."), name))


class _Simplifier:
    def __init__(self, pickled: Pickled) -> None:
        self._program = pickled.program
        self._room = _ALLOWANCE + len(pickled.program) + pickled.program.skipped // 50
        self._open: set[int] = set()

    def of(self, value: Value, level: int) -> Any:
        self._room -= 1
        if type(value) is Blob:
            self._room -= len(self._program.arguments[value.index]) // 100
            return value.read(self._program) if self._room >= 0 else ELIDED
        if type(value) not in (Record, list, tuple):
            return str(value) if isinstance(value, str | Global) else value
        if type(value) is Record and calls.is_tensor(value):
            return _GONE
        if id(value) in self._open or level > _MOST_LEVELS or self._room < 0:
            return ELIDED
        self._open.add(id(value))
        try:
            return self._record(value, level + 1) if type(value) is Record else self._items(value, level + 1)
        finally:
            self._open.remove(id(value))

    def _items(self, items: Any, level: int) -> Any:
        """Beside other values a tensor leaves None, so that positions stay."""
        plain = [self.of(item, level) for item in items]
        if plain and all(item is _GONE for item in plain):
            return _GONE
        return [None if item is _GONE else item for item in plain]

    def _entries(self, record: Record, level: int, hidden: bool = False) -> dict[Any, Any]:
        """With `hidden`, without a module's private attributes, but with what its submodules have."""
        entries = {}
        for position, (key, value) in enumerate(record.entries()):
            if self._room < 0:
                break
            self._room -= 1
            name = key if type(key) is int and not key >> 60 else tree.key_text(key, position, self._program)
            self._room -= len(str(name)) // 100
            if hidden and name == "_modules" and type(value) is Record:
                entries.update(self._entries(value, level))
            elif not (hidden and str(name).startswith("_")) and (plain := self.of(value, level)) is not _GONE:
                entries[name] = plain
        return entries

    def _record(self, record: Record, level: int) -> Any:
        if is_dict(record):
            return self._entries(record, level) or (_GONE if record.pairs else {})
        if record.how == "EMPTY_SET" or record.how == "FROZENSET":
            return self._items(record.items or record.arguments, level)
        if (simple := self._simple(record, level)) is not None:
            return simple
        plain: dict[Any, Any] = {"class": class_of(record)}
        for part in "arguments", "items":
            if (items := self._items(getattr(record, part), level)) and items is not _GONE:
                plain[part] = items
        plain |= self._entries(record, level)
        for state in record.states:
            if type(state) is Record and state.how == DICT:
                self._room -= len(state.pairs) // 2
                plain |= self._entries(
                    state, level, hidden=self._room >= 0 and attribute(state, "_modules") is not None
                )
            elif (described := self.of(state, level)) is not _GONE:
                plain["state"] = described
        return plain

    def _simple(self, record: Record, level: int) -> Any:
        """The value of a call that only spells a plain one, or else None."""
        path, arguments = record.path, record.arguments
        if arguments and (path in ("torch.Size", "builtins.set", "torch.device") or path.startswith(_OF_SCRIPT[1])):
            return self.of(arguments[0], level)
        if path == "_codecs.encode":
            with suppress(fields.Malformed, ValueError):
                data = _bytes(record, self._program)
                self._room -= len(data) // 100
                return data
        if path == torch.META:
            return {
                "class": "a tensor on the meta device, with no values",
                "arguments": self._items(arguments[:2], level),
            }
        return numpy_scalar(record, self._program)


def _bytes(value: Value, program: pickle.Program) -> bytes:
    found = calls.array_bytes(value)
    data = found.read(program) if isinstance(found, Blob) else found
    return data.encode("latin-1") if isinstance(data, str) else data


def numpy_scalar(record: Record, program: pickle.Program) -> Any:
    """The Python value of a record that is a numpy scalar, or else None."""
    if record.path != torch.NUMPY_SCALAR or len(record.arguments) != 2:
        return None
    dtype = calls.numpy_dtype(record.arguments[0])
    with suppress(fields.Malformed, ValueError):
        if dtype is not None and dtype.itemsize <= pickle.LONG_ARGUMENT:
            data = _bytes(record.arguments[1], program)
            is_text = dtype.kind == "U"  # numpy would not check the characters
            return (
                data.decode("utf-32-be" if dtype.str[0] == ">" else "utf-32-le")
                if is_text
                else np.frombuffer(data, dtype).item()
            )
    return None


def device_of(storage: Record) -> str:
    identity = storage.arguments[0]
    return str(identity[3]) if len(identity) > 3 and isinstance(identity[3], str) else "cpu"


def class_with_source(value: Value) -> Global | None:
    """In the stream layout, the class of a module is a persistent id that also has its source code."""
    if type(value) is Record and value.how == PERSISTENT and type(value.arguments[0]) is tuple:
        return next((part for part in value.arguments[0][:2] if type(part) is Global), None)
    return None


def class_of(record: Record) -> str:
    is_subclass = calls.is_wrapper(record) and record.path in calls.SUBCLASSES
    callee = record.arguments[1] if is_subclass else class_with_source(record.callee) or record.callee
    return str(callee) if type(callee) is Global else "a persistent id" if record.how == PERSISTENT else "unknown"


def kind(parsed: Checkpoint) -> str:
    """Which of the things that are all called `.pt` this is, and how it is loaded."""
    if parsed.index:
        return "a state dict in shards"
    (layout,) = parsed.layouts.values()
    root = layout.pickles[0].loaded.root
    if layout.is_script:
        return "TorchScript, with the model's code: for torch.jit.load"
    if pickles.is_module(root):
        what = f"a whole pickled module, which needs the class {class_of(root)}"
    elif branches := tree.branches(root, layout.pickles[0].program):
        what = f"a training checkpoint, with tensors under {', '.join(branches[:8])}"
    elif is_dict(root) and parsed.named:
        what = "a state dict, which has weights and no code"
    else:
        what = "a single tensor" if list(parsed.named) == [tree.BARE_NAME] else "a pickled object"
    if any(name.endswith(LOCAL_SHARD) for name in parsed.named):
        what += ", and only one rank's shard of each DTensor"
    return f"{what}: for torch.load, not torch.jit.load"
