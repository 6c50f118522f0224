"""A new checkpoint of the objects in an old one: one branch, or all in the types that `torch.load` takes."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import PurePosixPath, PureWindowsPath

from tensorio.errors import Error
from tensorio.formats.torch import calls, describe, pickles, tree, write
from tensorio.formats.torch.building import CallWriter
from tensorio.formats.torch.layouts import CheckpointFile
from tensorio.formats.torch.pickles import ORDERED_DICT, PERSISTENT, Blob, Global, Record, Value, call, dictionary
from tensorio.formats.torch.read import TensorLister, followers
from tensorio.schemas import fields, torch

_DICTS = ("collections.defaultdict", ".AttributeDict")


class Copier:
    """Copies the objects of a file's main pickle. Tensors move to the CPU, and numpy arrays become tensors.

    With `simplify`, other objects become plain values too where that loses nothing but their class.
    """

    def __init__(self, layout: CheckpointFile, simplify: bool) -> None:
        self.changes: dict[str, None] = {}
        """A sentence for each kind of change."""
        self.untrusted: dict[str, None] = {}
        """The classes and functions that remain, and that `torch.load` refuses by default."""
        self._pickled, self._lister, self._builder = layout.pickles[0], TensorLister(layout), CallWriter()
        self._simplify = simplify
        self._copies: dict[object, Value] = {}
        """By the identity of a container, or by the window that a storage is."""

    def archive(self, root: Value) -> fields.Rope:
        """The file of a value that `copy` gave."""
        protocol = self._pickled.loaded.protocol if self.untrusted else 2
        return write.new_archive(pickles.emit(root, protocol), self._builder.storages)

    def copy(self, value: Value, depth: int = 0) -> Value:
        if type(value) is Blob:
            data = value.read(self._pickled.program)
            return call("builtins.bytearray", data) if value.opcode == "BYTEARRAY8" else data
        if type(value) is Global and not calls.is_trusted(value):
            self.untrusted[str(value)] = None
        if type(value) not in (tuple, list, Record):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if depth > torch.MAX_COPIED_DEPTH:
            raise Error(f"objects that are nested deeper than {torch.MAX_COPIED_DEPTH} levels cannot be copied")
        if type(value) is Record:
            return self._record(value, depth + 1)
        if type(value) is tuple:
            return self._copies.setdefault(id(value), tuple(self.copy(item, depth + 1) for item in value))
        items = self._copies[id(value)] = []  # before its items are copied, since one may refer to it
        items += [self.copy(item, depth + 1) for item in value]
        return items

    def _record(self, record: Record, depth: int) -> Value:
        if (leaf := self._leaf(record)) is not None:
            return self._copies.setdefault(id(record), leaf)
        source = (self._simplify and self._container(record)) or record
        if source.how == "EMPTY_SET":  # as protocol 2 has it
            source = call("builtins.set", list(source.items))
        elif source.path in (torch.FROM_NUMPY, torch.FROM_CPU) and source.arguments:
            self.changes["moved tensors to the CPU"] = None
            return self.copy(source.arguments[0], depth)
        new = self._copies[id(record)] = Record(source.how)
        self._copies[source] = source  # which keeps its identity from being used again
        new.callee, new.path = self.copy(source.callee, depth), source.path
        for part in "arguments", "pairs", "items", "states":
            setattr(new, part, [self.copy(item, depth) for item in getattr(source, part)])
        texts = [key for key in new.pairs[::2] if type(key) is str]
        if self._simplify and len(set(texts)) < len(texts):
            raise Error("cannot be repaired, since two keys of a dict would become the same text")
        return new

    def _leaf(self, record: Record) -> Value:
        """What takes the place of a record that has no parts to copy. None for any other."""
        if calls.is_storage(record):
            if (device := describe.device_of(record)) != "cpu":
                self.changes[f"moved the storages on {device!r} to the CPU"] = None
            if (window := calls.window(record)) not in self._copies:
                payload = self._builder.payload(self._lister.tensor(self._pickled, window))
                self._copies[window] = self._builder.storage(payload, window.dtype)
            return self._copies[window]
        if record.how == PERSISTENT and (kind := describe.class_with_source(record)):
            return self.copy(kind)
        if record.path in calls.ARRAYS and calls.is_tensor(record):
            tensor = self._lister.tensor(self._pickled, calls.described(record))
            if tensor.codec.dtype_name in self._builder.dtypes:
                self.changes["turned numpy arrays into tensors"] = None
                return self._builder.tensor(tensor)
        if record.path == "builtins.bytes" and not record.arguments:
            return b""
        return self._plain_value(record) if self._simplify else None

    def _plain_value(self, record: Record) -> Value:
        if (number := describe.numpy_scalar(record, self._pickled.program)) is not None:
            self.changes["turned numpy scalars into Python's own"] = None
            return call("builtins.complex", number.real, number.imag) if type(number) is complex else number
        if record.path.startswith("pathlib.") and all(isinstance(part, str) for part in record.arguments):
            self.changes[f"turned each {record.path} into text"] = None
            return str((PureWindowsPath if "Windows" in record.path else PurePosixPath)(*record.arguments))
        return None

    def _container(self, record: Record) -> Record | None:
        """The dict that an object stands for, if it is no more than one."""
        is_namespace = record.path in pickles.NAMESPACES and all(map(pickles.is_dict, record.states))
        if not (is_namespace or (record.path.endswith(_DICTS) and not record.states)):
            return None
        self.changes[f"turned each {record.path} into a dict"] = None
        return dictionary([entry for holder in (record, *record.states) for entry in holder.entries()])


def extracted(layout: CheckpointFile, prefix: str, left_out: Collection[str]) -> fields.Rope:
    """A checkpoint of what lies under a prefix, without the tensors that are `left_out`."""
    program = layout.pickles[0].program
    walk = tree.walk(root := pickles.run(program).root, program)
    removed = [number for number, entry in enumerate(walk.found) if entry.name in left_out]
    editor = tree.TreeEditor(root, walk.shared)
    write.require_understood(editor, walk, dict.fromkeys(removed), "")
    editor.remove([walk.found[number].trail for number in removed])
    wanted = [entry for entry in walk.found if entry.name.startswith(prefix) and entry.name not in left_out]
    branch = _branch(editor.root, prefix, layout) if prefix else editor.root
    if prefix and not (pickles.is_dict(branch) and len(tree.walk(branch, program).found) == len(wanted)):
        # A module gives what its `state_dict()` would.
        repeats = followers(wanted, [calls.described(entry.record) for entry in wanted])
        listed = [entry for number, entry in enumerate(wanted) if number not in repeats]
        listed += [it for it in tree.walk(root, program, wanted=calls.is_meta).found if it.name.startswith(prefix)]
        branch = dictionary([(entry.name.removeprefix(prefix), calls.unwrapped(entry.record)) for entry in listed])
    copier = Copier(layout, simplify=False)
    return copier.archive(copier.copy(branch))


def _branch(holder: Value, prefix: str, layout: CheckpointFile) -> Value:
    """What a dict has under a prefix, which may span several keys and end within one."""
    if type(holder) in (list, tuple):  # its positions become keys, as in the names. None is where a tensor was
        holder = dictionary([(str(position), item) for position, item in enumerate(holder) if item is not None])
    if not (prefix and pickles.is_dict(holder)):
        return None if prefix else holder
    program = layout.pickles[0].program
    steps = [(f"{tree.key_text(key, n, program)}.", value) for n, (key, value) in enumerate(holder.entries())]
    inside = [(step[len(prefix) : -1], value) for step, value in steps if step.startswith(prefix) and step != prefix]
    if not inside:
        return next((_branch(value, prefix[len(s) :], layout) for s, value in steps if prefix.startswith(s)), None)
    branch = dictionary(inside, call(ORDERED_DICT))
    # `load_state_dict` looks up the version of each module here, by its path.
    if holder.states and pickles.is_dict(versions := pickles.attribute(holder.states[0], "_metadata")):
        entries = [(key, value) for key, value in versions.entries() if type(key) is str]
        kept = [(key[len(prefix) :], value) for key, value in entries if f"{key}.".startswith(prefix)]
        branch.states = [dictionary([("_metadata", dictionary(kept))])]
    return branch
