"""Finding the tensors in what a pickle describes, naming them by the way there, and replacing one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from itertools import accumulate, count, repeat
from typing import NamedTuple, TypeAlias

from tensorio.formats.torch import calls
from tensorio.formats.torch.pickles import DICT, ORDERED_DICT, Blob, Global, Record, Value, dictionary
from tensorio.schemas import fields, pickle, torch

BARE_NAME = "tensor"
"""The name of a tensor that was saved alone."""
MODULE_PARTS = ("_parameters", "_buffers", "_modules")
"""Attributes that are left out of names, so that a module's tensors have the names of its `state_dict()`."""
_CONTAINERS = (Record, tuple, list)
_COST_OF_A_NAME = 16

Slot: TypeAlias = tuple[str, int]
"""A place in a container: a part of a `Record`, or `""` for a list or a tuple, and an index."""
Trail: TypeAlias = tuple[Slot, ...]
ROOT: Trail = (("", 0),)
_Child: TypeAlias = tuple[str | None, Slot, Value]
"""A step of the name, if the way adds one, a slot, and what is in it."""


class Leaf(NamedTuple):
    name: str
    record: Record
    trail: Trail


class TreeWalk(NamedTuple):
    found: list[Leaf]
    """In the pickle's order. A tensor that can be reached in several ways is listed under each name."""
    shared: set[int]
    """The identities of the containers that hold a tensor and are reached in more than one way."""
    keys: set[int]
    """The identities of the records that are keys of a dict, as parameters are in an optimizer's `state`."""


def walk(
    root: Value, program: pickle.Program, more_room: int = 0, wanted: Callable[[Record], bool] = calls.is_tensor
) -> TreeWalk:
    """Each container is entered once. Meeting it again repeats its names, and meeting it within itself adds none."""
    found: list[Leaf] = []
    shared: set[int] = set()
    keys: set[int] = set()
    # For each container: where its tensors lie in `found`, and the lengths of the name and of the trail that led to it.
    seen: dict[int, tuple[int, int, int, int]] = {}
    room = torch.NAME_ALLOWANCE + torch.NAME_RATIO * len(program) + program.skipped * torch.NAME_RATIO + more_room
    stack: list[tuple[Iterator[_Child], str, Trail, int, int]] = [(iter([(None, ROOT[0], root)]), "", (), 0, 0)]
    while stack:
        children, prefix, trail, identity, first = stack[-1]
        for key, slot, value in children:
            if type(value) not in _CONTAINERS:
                continue
            inner, way = prefix if key is None else f"{prefix}{key}.", (*trail, slot)
            if (room := room - len(inner) - len(way)) < 0:
                raise _too_many_names()
            if type(value) is Record and wanted(value):
                found.append(Leaf(inner[:-1] if inner else BARE_NAME, value, way))
                if value.path not in calls.WITH_ATTRIBUTES:
                    continue
            if (known := seen.get(id(value))) is None:
                if len(stack) > torch.MAX_DEPTH:
                    raise fields.Malformed(f"is nested deeper than the limit of {torch.MAX_DEPTH:,} levels")
                seen[id(value)] = 0, 0, 0, 0
                if type(value) is Record:
                    room -= len(value.arguments)  # many calls can share one tuple
                    keys.update(id(key) for key in value.pairs[::2] if type(key) is Record)
                stack.append((_children(value, way, program), inner, way, id(value), len(found)))
                break
            start, stop, name_length, depth = known
            for old in found[start:stop]:
                shared.add(id(value))
                name = f"{old.name}."[name_length:]
                found.append(Leaf(f"{inner}{name}"[:-1], old.record, way + old.trail[depth:]))
                if (room := room - len(found[-1].name) - len(found[-1].trail) - _COST_OF_A_NAME) < 0:
                    raise _too_many_names()
        else:
            seen[identity] = first, len(found), len(prefix), len(trail)
            stack.pop()
    return TreeWalk(found, shared, keys)


def branches(root: Value, program: pickle.Program) -> list[str]:
    """The keys of a nested checkpoint under which there are tensors. The likeliest to be the model is first."""
    slots = dict.fromkeys(trail[1] for _, _, trail in walk(root, program).found if len(trail) > 2)
    keys = [root.pairs[index - 1] for part, index in slots if part == "pairs"]
    names = [key for key in keys if type(key) is str]
    return sorted(names, key=lambda key: ("optim" in key, not ("model" in key or key == "state_dict")))


def _too_many_names() -> fields.Malformed:
    limit = f"{torch.NAME_ALLOWANCE:,} characters and {torch.NAME_RATIO} for each opcode"
    return fields.Malformed(f"uses its containers so often that the names in it pass the limit of {limit}")


def _children(value: Value, trail: Trail, program: pickle.Program) -> Iterator[_Child]:
    # Attributes are the keys of an object's state, which is a dict or, with `__slots__`, a pair of dicts.
    is_state = trail[-1][0] == "states"
    if type(value) is not Record:
        is_pair = is_state and len(value) == 2 and type(value[1]) is Record and value[1].how == DICT
        yield from zip(repeat(None) if is_pair else map(str, count()), zip(repeat(""), count()), value, strict=False)
        return
    if calls.is_wrapper(value):
        yield None, ("arguments", len(value.arguments) - 1), value.arguments[-1]
        return
    # A call on one container, as in `set([...])` and TorchScript's tagged lists, stands for that container.
    only = value.path.endswith(".restore_type_tag") or (len(value.arguments) == 1 and value.how == "REDUCE")
    for index, argument in enumerate(value.arguments):
        yield None if only else str(index), ("arguments", index), argument
    yield from zip(map(str, count()), zip(repeat("items"), count()), value.items, strict=False)
    for index in range(1, len(value.pairs), 2):
        if type(value.pairs[index]) not in _CONTAINERS:
            continue
        key = value.pairs[index - 1]
        step = key if type(key) is str else key_text(key, index // 2, program)
        yield None if is_state and step in MODULE_PARTS else step, ("pairs", index), value.pairs[index]
    if value.path != ORDERED_DICT:  # whose state is a `state_dict()`'s note of the modules' versions
        yield from zip(repeat(None), zip(repeat("states"), count()), value.states, strict=False)


def key_text(key: Value, position: int, program: pickle.Program) -> str:
    """A key as a step of a name. One that has no plain spelling is known by its position."""
    if type(key) is Blob:
        key = key.read(program)
        return key if isinstance(key, str) else key.decode("utf-8", "surrogateescape")
    parts = key if type(key) is tuple and len(key) <= 8 else (key,)
    if all(part is None or isinstance(part, str | int | float | Global) for part in parts):
        return ".".join(map(str, parts))
    return str(position)


class TreeEditor:
    """Changes a tree in place, but copies what is shared first, so that a change is seen under one name alone."""

    def __init__(self, root: Value, shared: set[int]) -> None:
        self._top = [root]
        self._shared = shared
        self._own: dict[int, Value] = {}
        """The copies that were made, by identity. Each lies at one place."""

    @property
    def root(self) -> Value:
        return self._top[0]

    def way(self, trail: Trail) -> list[Value]:
        """What holds each slot of a trail, and then the value at its end."""
        return list(accumulate(trail, _at, initial=self._top))

    def get(self, trail: Trail) -> Value:
        return self.way(trail)[-1]

    def put(self, trail: Trail, new: Value) -> None:
        holders = self.way(trail)[:-1]
        # All that lies within a shared container is shared too, also once that container has been copied.
        is_marked = [id(holder) in self._shared or id(holder) in self._own for holder in holders]
        first_shared = is_marked.index(True) if any(is_marked) else len(holders)
        for depth in reversed(range(len(trail))):
            holder, (part, index) = holders[depth], trail[depth]
            if type(holder) is tuple:
                new = (*holder[:index], new, *holder[index + 1 :])
                if depth >= first_shared:
                    self._own[id(new)] = new
                continue
            is_own = depth < first_shared or id(holder) in self._own
            if not is_own:
                holder = copied(holder)
                self._own[id(holder)] = holder
            if part and type(getattr(holder, part)) is tuple:
                setattr(holder, part, list(getattr(holder, part)))
            (getattr(holder, part) if part else holder)[index] = new
            if is_own:
                return
            new = holder

    def remove(self, trails: list[Trail]) -> None:
        """In a list, None keeps the positions of the others. Dicts close up last, since trails count their pairs."""
        gone, holders = object(), set[Record]()
        for trail in sorted(trails, key=len, reverse=True):
            self.put(trail, gone if trail[-1][0] == "pairs" else None)
            if trail[-1][0] == "pairs":
                holders.add(self.get(trail[:-1]))
        for holder in holders:
            dictionary([entry for entry in holder.entries() if entry[1] is not gone], holder)

    def own(self, trail: Trail) -> Record:
        """The dict at `trail`, made safe to change."""
        holder = self.get(trail)
        if holder.pairs:
            self.put((*trail, ("pairs", 0)), holder.pairs[0])
        record: Record = self.get(trail)
        return record


def _at(holder: Value, slot: Slot) -> Value:
    part, index = slot
    return (getattr(holder, part) if part else holder)[index]


def copied(holder: Value) -> Value:
    """A container with the same contents."""
    new = copy.copy(holder)
    for part in ("arguments", "pairs", "items", "states") if type(holder) is Record else ():
        setattr(new, part, list(getattr(holder, part)))
    return new
