"""Finding the sources that a target could be a multiple of, channel by channel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.ops.diffing.ledger import Ledger
from tensorio.ops.diffing.recipes import Channels
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.transforms import Shape, moved, spaced, transforms

_CHANNELS, _VALUES = 12, 12
"""How many channels are sampled, and how many values of each."""
_ALIKE = 0.6
"""The least mean squared cosine between the samples of a source and of a target that was made of it."""
_MOST_LIKENESSES = 8


class Likeness(NamedTuple):
    source: Weight
    channels: Channels
    transform: Transform


class Resembling:
    """Searches among some sources, none of which is read before a target of its size is looked up."""

    def __init__(self, ledger: Ledger, sources: Iterable[Weight], has_vector: Callable[[int], bool]) -> None:
        self._ledger, self._has_vector = ledger, has_vector
        self._sources: dict[int, dict[Shape, list[Weight]]] = defaultdict(lambda: defaultdict(list))
        self._samples: dict[Shape, dict[Channels, Array]] = {}
        for source in sources:
            if source.kind == "float" and source.size > 1:
                self._sources[source.size][source.shape].append(source)

    def find(self, target: Weight, only: Weight | None = None) -> list[Likeness]:
        """The likeliest first. `only` is the one source to look at, if that is known."""
        groups = {only.shape: [only]} if only else self._sources.get(target.size, {})
        scored: list[tuple[float, Likeness]] = []
        for shape, sources in groups.items():
            if not only and shape not in self._samples:
                self._samples[shape] = self._sampled(sources)
            samples = self._sampled(sources) if only else self._samples[shape]
            values = self._ledger.second.values(target)
            for channels, table in samples.items():
                for change in transforms(shape, target.shape):
                    found = _directions(values.at(moved(_positions(channels), shape, change)).numbers())
                    scores = (
                        _scores(table, found) if channels.outer * channels.inner > 1 else np.full(len(table), _ALIKE)
                    )
                    rows = np.flatnonzero(scores >= _ALIKE)
                    rows = rows[np.argsort(-scores[rows], kind="stable")[:_MOST_LIKENESSES]]
                    scored += [(round(scores[row], 4), Likeness(sources[row], channels, change)) for row in rows]
        scored.sort(key=lambda item: (-item[0], item[1].source.name in self._ledger.used))
        return [likeness for _, likeness in scored[:_MOST_LIKENESSES]]

    def _sampled(self, sources: list[Weight]) -> dict[Channels, Array]:
        views = list(dict.fromkeys(self._views(sources[0])))
        positions = np.array([_positions(channels) for channels in views])
        table = np.array([self._ledger.first.values(source).at(positions).numbers() for source in sources])
        return {channels: _directions(table[:, number]) for number, channels in enumerate(views)}

    def _views(self, source: Weight) -> Iterator[Channels]:
        """The ways in which a source could be divided into channels that each have a factor."""
        shape, size = source.shape, source.size
        if len(shape) > 1:
            for axis, extent in enumerate(shape):
                if self._has_vector(extent):
                    yield Channels.of_axis(shape, axis)
        if len(shape) > 2:
            # A grouped transposed convolution, and a depthwise one with its channels last.
            for groups in range(2, shape[0] + 1):
                if shape[0] % groups == 0 and shape[1] > 1 and self._has_vector(groups * shape[1]):
                    yield Channels(groups, shape[0] // groups, shape[1], size // shape[0] // shape[1])
            if self._has_vector(last_two := shape[-2] * shape[-1]) and last_two > shape[0] * shape[1]:
                yield Channels(1, size // last_two, last_two, 1)
        yield Channels(1, 1, 1, size)


def _positions(channels: Channels) -> Array:
    """Some values of some channels, a row for each channel."""
    length = channels.outer * channels.inner
    within = spaced(length, _CHANNELS * _VALUES if channels.total == 1 else _VALUES).reshape(-1, _VALUES)
    group, each = np.divmod(spaced(channels.total, _CHANNELS)[:, None], channels.each)
    outer, inner = np.divmod(within, channels.inner)
    return np.asarray(np.ravel_multi_index((group, outer, each, inner), channels))


def _directions(samples: Array) -> Array:
    """Each channel's sample scaled to a length of 1, or zeros if it has none."""
    wide = samples.astype(np.float64)
    directions: Array = np.nan_to_num(wide / np.sqrt((wide * wide).sum(axis=-1, keepdims=True)), posinf=0, neginf=0)
    return directions


def _scores(table: Array, found: Array) -> Array:
    """A channel that the target has all zeros for says nothing: trained networks have many such."""
    alive = np.count_nonzero(found.any(axis=-1))
    if not alive:
        return np.full(len(table), _ALIKE)
    scores: Array = (np.einsum("scv,cv->sc", table, found) ** 2).sum(axis=1) / alive
    return scores
