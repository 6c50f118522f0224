"""Edits of one pickle's tensors: over their old bytes where no other name sees those, and otherwise on new storages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorio import codecs
from tensorio.errors import Error
from tensorio.formats.torch import calls, machine, rows, tree
from tensorio.formats.torch.building import Builder
from tensorio.formats.torch.calls import Sparse, Window
from tensorio.formats.torch.emitter import Emitted, emit
from tensorio.formats.torch.layouts import Pickled
from tensorio.formats.torch.objects import Record, dictionary, is_dict
from tensorio.formats.torch.tree import Editor, Found
from tensorio.schemas import fields, torch
from tensorio.tensor import Tensor

_REMOVED = object()


class Edited(NamedTuple):
    patches: Mapping[str, list[tuple[int, fields.Payload]]]
    """Bytes to lay over old storages, by key."""
    emitted: Emitted | None
    """The new pickle, if it has changed."""


def edited(pickled: Pickled, changed: Mapping[int, Tensor | None], added: Sequence[Tensor], builder: Builder) -> Edited:
    """`changed` has, by `Site.number`, the new tensors, and None for those that were removed."""
    loaded = machine.run(pickled.program)  # afresh, since it is about to be changed
    found, shared = tree.walk(loaded.root, pickled.program)
    described = [calls.described(entry.record) for entry in found]
    following = rows.followers(found, described)
    changed = {**changed, **{number: changed[owner] for number, owner in following.items() if owner in changed}}
    # Names that were tied stay so if they are given the same values.
    tied: dict[object, list[int]] = defaultdict(list)
    for number, what in enumerate(described):
        tied[what[:-1] if type(what) is Window else id(found[number].record)].append(number)
    crowded = _crowded(described)
    patches: dict[str, list[tuple[int, fields.Payload]]] = defaultdict(list)
    replaced: dict[int, Tensor | None] = {}
    for numbers in tied.values():
        new = _merged({number: changed[number] for number in numbers if number in changed})
        what, values = described[numbers[0]], set(new.values())
        if len(new) == len(numbers) and len(values) == 1 and type(what) is Window:
            extent = rows.extent_of(what)
            if (what.storage.key, extent) not in crowded and (fitted := _fitted(what, *values)):
                patches[what.storage.key].append((extent[0], builder.payload(fitted)))
                continue
        replaced |= new
    if not (replaced or added):
        return Edited(patches, None)
    editor = Editor(loaded.root, shared)
    _replace(editor, found, replaced, builder)
    _restructure(editor, found, [number for number, new in replaced.items() if new is None], added, builder)
    kept = [entry.name for number, entry in enumerate(found) if replaced.get(number, entry) is not None]
    _require_names(editor, pickled, [*kept, *(tensor.name for tensor in added)])
    return Edited(patches, emit(editor.root, loaded.protocol, pickled.program))


def _windows(what: calls.Described) -> Iterator[Window]:
    """Those that are a tensor's parts without being listed themselves."""
    if type(what) is Sparse:
        yield from (*what.indices, what.values)
    elif type(what) is Window and what.quantizer:
        yield from (calls.window(part) for part in what.quantizer[:2] if type(part) is Record)


def _crowded(described: list[calls.Described]) -> set[tuple[str, tuple[int, int]]]:
    """The extents of storages that more than one tensor sees, tied names counting as one."""
    parts = [window for what in described for window in _windows(what)]
    listed = list({what[:-1]: what for what in described if type(what) is Window}.values())
    uses: dict[tuple[str, tuple[int, int]], int] = defaultdict(int)
    for window in *listed, *parts:
        uses[window.storage.key, rows.extent_of(window)] += 1
    return rows.overlapping([*listed, *parts]) | {extent for extent, count in uses.items() if count > 1}


def _merged(new: dict[int, Tensor | None]) -> dict[int, Tensor | None]:
    """The same, with the first tensor in the place of each that equals it."""
    first = next(iter(new.values()), None)
    return {
        number: first if first and tensor and _are_equal(first, tensor) else tensor for number, tensor in new.items()
    }


def _are_equal(a: Tensor, b: Tensor) -> bool:
    if a is b or (a.shape, a.dtype) != (b.shape, b.dtype):
        return a is b
    first, second = a.parts(), b.parts()
    if [size for size, _ in first] != [size for size, _ in second]:
        first, second = [(0, a.array)], [(0, b.array)]
    return all(x().tobytes() == y().tobytes() for (_, x), (_, y) in zip(first, second, strict=True))


def _fitted(window: Window, new: Tensor | None) -> Tensor | None:
    """The new values with their axes in the order of the window's bytes, if they can just take the place of those."""
    if new is None or window.conjugate or window.negative or bool(window.quantizer) != bool(new.site.linear):
        return None
    stored_as = window.dtype.removeprefix("q") if window.quantizer else window.dtype
    if (new.shape, new.codec.dtype_name) != (window.shape, stored_as):
        return None
    if type(rows.form_of(window.dtype, window.shape, window.strides, False).codec) is codecs.Plain:
        return new
    axes = sorted(range(len(window.shape)), key=lambda axis: -window.strides[axis])
    shape, strides = (tuple(sizes[axis] for axis in axes) for sizes in (window.shape, window.strides))
    if type(rows.form_of(window.dtype, shape, strides, False).codec) is not codecs.Plain:
        return None
    return Tensor.lazy(new.name, shape, new.dtype, lambda: np.transpose(new.array(), axes))


def _replace(editor: Editor, found: list[Found], replaced: Mapping[int, Tensor | None], builder: Builder) -> None:
    made: dict[tuple[Record, Tensor], Record] = {}
    # A tensor that is an attribute of another goes first, as the outer one then carries it along.
    for number in sorted(replaced, key=lambda number: -len(found[number].trail)):
        if (new := replaced[number]) is not None:
            old = editor.get(trail := found[number].trail)
            if (old, new) not in made:
                made[old, new] = builder.like(old, new)
            editor.put(trail, made[old, new])


def _restructure(
    editor: Editor, found: list[Found], removed: list[int], added: Sequence[Tensor], builder: Builder
) -> None:
    """A new name goes into the dict whose tensors have the longest start in common with it."""
    homes: dict[str, tree.Trail] = {"": tree.ROOT} if is_dict(editor.root) else {}
    for name, _, trail in found if added else ():
        part, index = trail[-1]
        if part == "pairs" and type(key := editor.get(trail[:-1]).pairs[index - 1]) is str and name.endswith(key):
            homes.setdefault(name[: len(name) - len(key)], trail[:-1])
    for tensor in added:
        starts = [tensor.name[: stop + 1] for stop, letter in enumerate(tensor.name) if letter == "."]
        prefix = next((start for start in [*reversed(starts), ""] if start in homes), None)
        if prefix is None:
            raise Error(f"tensor {tensor.name!r} cannot be added: this checkpoint has no dict to put it in")
        home = editor.own(homes[prefix])
        home.pairs = home.pairs or []
        home.pairs += tensor.name.removeprefix(prefix), builder.tensor(tensor)  # type: ignore[operator]
    # In a list, None keeps the positions of the others. Dicts close up last, since trails count their pairs.
    holders: set[Record] = set()
    for number in sorted(removed, key=lambda number: -len(found[number].trail)):
        trail = found[number].trail
        editor.put(trail, _REMOVED if trail[-1][0] == "pairs" else None)
        if trail[-1][0] == "pairs":
            holders.add(editor.get(trail[:-1]))
    for holder in holders:
        dictionary([entry for entry in holder.entries() if entry[1] is not _REMOVED], holder)


def _require_names(editor: Editor, pickled: Pickled, names: list[str]) -> None:
    """Copying a shared object that lies on a circle leaves the old one within reach, under names of its own."""
    grown = torch.NAME_RATIO * sum(map(len, names))
    now = [entry.name for entry in tree.walk(editor.root, pickled.program, grown).found]
    if sorted(now) != sorted(names):
        odd = min(set(now) ^ set(names), key=len, default="")
        raise Error(
            f"these changes cannot be saved, since the objects around tensor {odd!r} refer to each other. "
            "Convert the checkpoint to a flat one first, with `select=` or through .safetensors"
        )
