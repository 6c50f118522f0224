"""Recurrent weights: PyTorch's directions joined, its gates in another order, and its two biases summed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.ops.diffing.pair import Found, Pair
from tensorio.ops.diffing.recipes import Move, Read, Recipe, along, joined
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.transforms import Shape, spaced
from tensorio.ops.diffing.values import Precision, Values

_TORCH_ORDERS = ("ifgo", "rzn", "h")
_MOST_SOURCES = 256
"""Among how many tensors of one shape a weight, or a pair of biases, is sought."""
_FEW_SOURCES = 64
"""The same, for a bare array that may have no gates at all."""


@dataclass(frozen=True)
class Gates(Recipe):
    """Blocks of rows in the `order` that `Role.gates` spells, for one direction after the other."""

    directions: tuple[tuple[str, ...], ...]
    """For each: a weight, or the input's bias and the recurrent one."""
    order: str

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for names in self.directions for name in names)

    def make(self, read: Read) -> Values:
        count, blocks = len(_torch_order(self.order)), []
        for names in self.directions:
            tensors = [read(name) for name in names]
            rows = len(tensors[0].array) // count
            for gate, shares in _blocks(self.order, len(names)):
                terms = [tensors[share].viewed(along(0, gate * rows, (gate + 1) * rows)) for share in shares]
                blocks.append(terms[0] if len(terms) == 1 else _added(*terms))
        return joined(blocks)

    def steps(self) -> list[str]:
        first, *others = self.directions
        is_summed = any(len(shares) == 2 for _, shares in _blocks(self.order, len(first)))
        steps = [f"{'sum' if is_summed else 'join'} with {name}" for name in first[1:]]
        steps += [f"join the other direction ({', '.join(names)})" for names in others]
        return [*steps, f"order the gates {', '.join(self.order)}"]


@dataclass(frozen=True)
class Regate(Recipe):
    """The gates of a tensor that a runtime holds in one form, as another holds them."""

    name: str
    held: _Form
    order: str

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,)

    def make(self, read: Read) -> Values:
        held = self.held
        values = read(self.name).viewed(lambda array: held.blocks(array).reshape(-1, held.columns or 1))
        rows, blocks = len(values.array) // held.directions // len(held.order), []
        for direction in range(held.directions):
            for position, letter in enumerate(self.order):
                places = [direction * len(held.order) + n for n, other in enumerate(held.order) if other == letter]
                if self.order.count(letter) == len(places):
                    places = [places[self.order[:position].count(letter)]]
                terms = [values.viewed(along(0, place * rows, (place + 1) * rows)) for place in places]
                blocks.append(terms[0] if len(terms) == 1 else _added(*terms))
        return joined(blocks)

    def steps(self) -> list[str]:
        return [f"turn the gates {', '.join(self.held.order)} into {', '.join(self.order)}"]


class _Form(NamedTuple):
    """How a target holds its gates."""

    order: str
    directions: int
    columns: int
    """The inputs of a weight, or 0 for a bias."""
    transposed: bool = False

    @classmethod
    def of(cls, weight: Weight) -> _Form:
        assert weight.role
        axes = weight.role.axes
        sizes = dict(zip(axes, weight.shape, strict=True))
        transposed = "in" in axes and "gates" in axes and axes.index("in") < axes.index("gates")
        return cls(weight.gates, sizes.get("direction", 1), sizes.get("in", 0), transposed)

    def blocks(self, array: Array) -> Array:
        """The values by direction and gate."""
        rows = array.reshape(self.directions, self.columns, -1).swapaxes(1, 2) if self.transposed else array
        return rows.reshape(self.directions, len(self.order), -1)

    def transform(self, shape: Shape) -> Transform:
        """From the gates' rows one below the other to the stored shape."""
        if self.transposed and self.directions > 1:
            return Transform((self.directions, shape[-1], self.columns), (0, 2, 1))
        if self.transposed:
            return Transform(axes=(1, 0), after=None if len(shape) == 2 else shape)
        return Transform(after=shape)


class Search:
    """`spare` are the sources that no target is a copy of."""

    def __init__(self, pair: Pair, spare: Iterable[Weight]) -> None:
        self._pair = pair
        self._spare = [source for source in spare if source.kind == "float" and source.size]
        self._by_shape: dict[Shape, list[Weight]] = defaultdict(list)
        self._shapes = {source.shape for source in pair.sources}
        for source in self._spare:
            self._by_shape[source.shape].append(source)

    def recipes(self, found: Found, own: list[Weight]) -> Iterator[Move]:
        """For each form that a target may have, the nearest sources: of its `own` module, and then of any."""
        target = found.target
        if target.gates and self._pair.first.graph:
            yield from self._from_other_forms(target)
        for form in self._forms(target):
            count = len(_torch_order(form.order))
            rows, rest = divmod(target.size, form.directions * len(form.order) * (form.columns or 1))
            shape = (count * rows, form.columns) if form.columns else (count * rows,)
            sources = self._by_shape.get(shape, [])
            # For a bare array, it takes a recurrent weight of the right shape to suggest that there are gates at all.
            if rest or not (target.gates or ((count * rows, rows) in self._shapes and len(sources) <= _FEW_SOURCES)):
                continue
            if sources := [source for source in sources if source in own] or sources[:_MOST_SOURCES]:
                yield from self._in_form(target, form, sources, rows)

    def _from_other_forms(self, target: Weight) -> Iterator[Move]:
        form = _Form.of(target)
        for source in (source for source in self._spare if source.gates):
            held = _Form.of(source)
            has_gates = all(held.order.count(letter) >= form.order.count(letter) for letter in form.order)
            fits = held[1:3] == form[1:3] and source.size * len(form.order) == target.size * len(held.order)
            if has_gates and fits and source.size % (held.directions * len(held.order) * (held.columns or 1)) == 0:
                yield Move(Regate(source.name, held, form.order), (target.size,), form.transform(target.shape))

    def _forms(self, target: Weight) -> Iterator[_Form]:
        shape = target.shape
        if target.gates:
            yield _Form.of(target)
        elif not self._pair.second.graph and not self._pair.names.source(target):
            # Bare arrays state nothing, so each order is accepted in the shape that runtimes which use it have.
            if len(shape) == 3 and shape[0] <= 2:
                yield from (_Form(order, shape[0], shape[2]) for order in ("iofg", "ifog", "zrn", "rzn"))
                yield from (_Form(order, shape[0], 0) for order in ("ifog", "rznn") if shape[1] == 4)
            if len(shape) == 2 and shape[0] <= 2:
                yield from (_Form(order, shape[0], 0) for order in ("iofgiofg", "zrnzrn"))
                yield _Form("zrnzrn", 1, 0)
            if len(shape) == 2 and shape[0] != shape[1]:
                yield _Form("zrn", 1, shape[0], transposed=True)
            if len(shape) == 1:
                yield _Form("ifgo", 1, 0)

    def _in_form(self, target: Weight, form: _Form, sources: list[Weight], rows: int) -> Iterator[Move]:
        first, count = self._pair.first, len(_torch_order(form.order))
        sample = spaced(rows * (form.columns or 1), 16)
        wanted = form.blocks(self._pair.second.values(target).numbers())[..., sample]
        table = np.array([first.values(source).numbers().reshape(count, -1)[:, sample] for source in sources])
        for takes_pairs in (True, False) if len(set(form.order)) == len(form.order) and not form.columns else (False,):
            names, left, directions = [source.name for source in sources], table, []
            for blocks in wanted:
                numbers = _nearest(left, blocks, form, takes_pairs or len(set(form.order)) < len(form.order))
                directions.append(tuple(names[number] for number in numbers))
                if len(names) >= 2 * len(numbers):  # of equal sources, the other direction takes another
                    left, names = np.delete(left, numbers, 0), [name for name in names if name not in directions[-1]]
            directions = _as_named(directions, {source.name for source in sources}) or directions
            yield Move(Gates(tuple(directions), form.order), (target.size,), form.transform(target.shape))


def _as_named(found: list[tuple[str, ...]], known: Container[str]) -> list[tuple[str, ...]] | None:
    """Where PyTorch's names tell the two biases and the two directions apart, values may not say otherwise."""
    name = found[0][0]
    if not ("_ih" in name or "_hh" in name):
        return None
    forward: tuple[str, ...] = (
        (name.replace("_hh", "_ih"), name.replace("_ih", "_hh")) if len(found[0]) == 2 else (name,)
    )
    if len(found) == 2:
        forward = tuple(it.removesuffix("_reverse") for it in forward)
    named = [forward, tuple(f"{it}_reverse" for it in forward)][: len(found)]
    return named if all(it in known for names in named for it in names) else None


def _nearest(table: Array, wanted: Array, form: _Form, takes_pairs: bool) -> tuple[int, ...]:
    """The source, or pair of biases, whose gates are nearest. Order is ignored, to find swapped ones too."""
    count = 2 if takes_pairs and len(table) > 1 else 1
    terms = (table,) if count == 1 else (table[:, None], table[None, :])
    shape = (len(table),) * count
    blocks = [sum(terms[share][..., gate, :] for share in shares) for gate, shares in _blocks(form.order, count)]
    gaps = np.array([[np.broadcast_to(np.abs(one - other).mean(-1), shape) for one in blocks] for other in wanted])
    in_order = np.trace(gaps) / len(wanted)
    distances = np.nan_to_num(gaps.min(axis=1).mean(axis=0) + in_order / 16, nan=np.inf)
    if count == 2:
        np.fill_diagonal(distances, np.inf)
    return tuple(map(int, np.unravel_index(distances.argmin(), shape)))


def _added(a: Values, b: Values) -> Values:
    total = a.numbers().astype(np.float64) + b.numbers()
    return Values(total, Precision(), a.reach() + b.reach() + np.abs(total) * 2.0**-23)


def _torch_order(order: str) -> str:
    return next(known for known in _TORCH_ORDERS if order[0] in known)


def _blocks(order: str, count: int) -> list[tuple[int, range]]:
    """For each block of a target: which of PyTorch's gates it is, and which of `count` sources are summed in it."""
    blocks = []
    for position, letter in enumerate(order):
        share = min(order[:position].count(letter), count - 1)
        shares = range(count) if order.count(letter) == 1 else range(share, share + 1)
        blocks.append((_torch_order(order).index(letter), shares))
    return blocks
