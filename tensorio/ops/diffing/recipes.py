"""Recipes: how a tensor of one model is made of tensors of another. Each can be run, and told in words."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.ops.diffing.transforms import Shape, transforms
from tensorio.ops.diffing.values import ARITHMETIC, Precision, Values

Read: TypeAlias = Callable[[str], Values]
"""Gives the values of a source tensor by its name."""
R = TypeVar("R", bound="Recipe")


class Recipe:
    @property
    def sources(self) -> tuple[str, ...]:
        """The names of the tensors that it reads, the chief one first."""
        raise NotImplementedError

    def make(self, read: Read) -> Values:
        raise NotImplementedError

    def steps(self) -> list[str]:
        """What is done to the chief source, in order."""
        raise NotImplementedError

    def chain(self) -> Iterator[Recipe]:
        """The recipe, and those that it builds on."""
        yield self

    def find(self, kind: type[R]) -> R | None:
        return next((step for step in self.chain() if isinstance(step, kind)), None)

    def __str__(self) -> str:
        return "; ".join(self.steps()) or "none"


@dataclass(frozen=True)
class Take(Recipe):
    name: str

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,)

    def make(self, read: Read) -> Values:
        return read(self.name)

    def steps(self) -> list[str]:
        return []


@dataclass(frozen=True)
class Step(Recipe):
    """Something done to the result of another recipe."""

    of: Recipe

    @property
    def sources(self) -> tuple[str, ...]:
        return self.of.sources

    def chain(self) -> Iterator[Recipe]:
        yield self
        yield from self.of.chain()


@dataclass(frozen=True)
class Move(Step):
    """The last step of every recipe that is tried: from the `shape` that it has so far into that of its target."""

    shape: Shape
    transform: Transform

    @property
    def is_copy(self) -> bool:
        return isinstance(self.of, Take)

    def make(self, read: Read) -> Values:
        values = self.of.make(read)
        return values if self.transform == Transform() else values.viewed(self.transform)

    def steps(self) -> list[str]:
        return self.of.steps() + ([] if self.transform == Transform() else [str(self.transform)])


def moves(recipe: Recipe, shape: Shape, wanted: Shape) -> list[Move]:
    """A recipe that gives `shape`, followed by each transform to the `wanted` one."""
    return [Move(recipe, shape, change) for change in transforms(shape, wanted)]


def reshaped(recipe: Recipe, shape: Shape, wanted: Shape) -> Move:
    return Move(recipe, shape, Transform(after=None if shape == wanted else wanted))


# Moving values


@dataclass(frozen=True)
class Cut(Step):
    axis: int
    start: int
    stop: int

    def make(self, read: Read) -> Values:
        return self.of.make(read).viewed(along(self.axis, self.start, self.stop))

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"split: {self.start}:{self.stop} of axis {self.axis}"]


@dataclass(frozen=True)
class Broadcast(Step):
    """What an exporter makes of a row that is looked up for every position."""

    shape: Shape

    def make(self, read: Read) -> Values:
        return self.of.make(read).viewed(lambda array: np.broadcast_to(array, self.shape))

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"repeat to the shape {self.shape}"]


@dataclass(frozen=True)
class Join(Recipe):
    parts: tuple[Recipe, ...]
    axis: int

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(name for part in self.parts for name in part.sources)

    def make(self, read: Read) -> Values:
        return joined([part.make(read) for part in self.parts], self.axis)

    def steps(self) -> list[str]:
        each = dict.fromkeys(step for part in self.parts for step in part.steps())
        return [*each, f"join with {', '.join(self.sources[1:])} along axis {self.axis}"]


# Multiplying them


class Channels(NamedTuple):
    """A shape that sets a weight's channels apart: channel `(g, c)` has the values `[g, :, c, :]`."""

    groups: int
    outer: int
    each: int
    inner: int

    @classmethod
    def of_axis(cls, shape: Shape, axis: int) -> Channels:
        return cls(1, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    @classmethod
    def one(cls, size: int) -> Channels:
        return cls(1, 1, 1, size)

    @property
    def total(self) -> int:
        return self.groups * self.each

    @property
    def length(self) -> int:
        """How many values each channel has."""
        return self.outer * self.inner


@dataclass(frozen=True)
class Times(Step):
    factor: float

    def make(self, read: Read) -> Values:
        values = self.of.make(read)
        return _scaled(values, Channels.one(values.array.size), np.array([self.factor]), ARITHMETIC)

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"multiply by the constant factor {self.factor:.7g}"]


@dataclass(frozen=True)
class Product(Step):
    """Each channel is multiplied by a value of the tensor `by`: a layer scale or, with a value each, a mask."""

    channels: Channels
    by: str

    @property
    def sources(self) -> tuple[str, ...]:
        return (*self.of.sources, self.by)

    def make(self, read: Read) -> Values:
        by = read(self.by)
        return _scaled(self.of.make(read), self.channels, by.numbers(), ARITHMETIC + by.precision.share)

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"multiply by {self.by}"]


@dataclass(frozen=True)
class WeightNorm(Product):
    """Each channel is scaled to the length that `by` has for it."""

    def make(self, read: Read) -> Values:
        values, lengths = self.of.make(read), read(self.by)
        # The error of a sum in float32 grows with its length.
        share = ARITHMETIC * (1 + math.sqrt(self.channels.length) / 2)
        share += lengths.precision.share + values.precision.share
        return _scaled(values, self.channels, lengths.vector() / channel_lengths(values, self.channels), share)

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"apply weight norm with {self.by}"]


def channel_lengths(values: Values, channels: Channels) -> Array:
    split = values.numbers().reshape(channels)
    lengths: Array = np.sqrt(np.einsum("gaci,gaci->gc", split, split, dtype=np.float64)).ravel()
    return lengths


@dataclass(frozen=True)
class Norm(Recipe):
    """A batch norm. As a recipe it gives what the norm multiplies by. One without parameters has no gain or shift."""

    gain: str | None
    shift: str | None
    mean: str
    variance: str
    epsilon: float = 1e-5

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.variance,) if self.gain is None else (self.gain, self.variance)

    def make(self, read: Read) -> Values:
        scale = 1 / np.sqrt(read(self.variance).vector() + self.epsilon)
        share = ARITHMETIC + sum(read(name).precision.share for name in self.sources)
        return Values(scale if self.gain is None else scale * read(self.gain).vector(), Precision(relative=share))

    @property
    def title(self) -> str:
        return f"batch norm ({', '.join(self.sources)}, epsilon {self.epsilon:.6g})"

    def steps(self) -> list[str]:
        return [f"scale of {self.title}"]


@dataclass(frozen=True)
class Fold(Step):
    channels: Channels
    norm: Norm

    @property
    def sources(self) -> tuple[str, ...]:
        return (*self.of.sources, *self.norm.sources)

    def chain(self) -> Iterator[Recipe]:
        yield from super().chain()
        yield self.norm

    def make(self, read: Read) -> Values:
        scale = self.norm.make(read)
        return _scaled(self.of.make(read), self.channels, scale.array, scale.precision.share)

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"fold {self.norm.title}"]


@dataclass(frozen=True)
class FoldedBias(Recipe):
    """What a batch norm adds, with the `bias` of the layer before it, if that has one."""

    bias: str | None
    norm: Norm

    @property
    def sources(self) -> tuple[str, ...]:
        return (*filter(None, (self.bias, self.norm.shift)), self.norm.mean, *self.norm.sources)

    def chain(self) -> Iterator[Recipe]:
        yield from (self, self.norm)

    def make(self, read: Read) -> Values:
        scale = self.norm.make(read)
        names = self.bias, self.norm.mean, self.norm.shift
        bias, mean, shift = (read(name).vector() if name else 0.0 for name in names)
        share = scale.precision.share + max(read(name).precision.share for name in self.sources)
        # The terms may cancel, so the error goes with their size and not with the result's.
        terms = (np.abs(bias) + np.abs(mean)) * np.abs(scale.array) + np.abs(shift)
        return Values((bias - mean) * scale.array + shift, Precision(), terms * share)

    def steps(self) -> list[str]:
        return [
            f"fold {self.norm.title} into a bias, with {', '.join(filter(None, (self.norm.shift, self.norm.mean)))}"
        ]


def along(axis: int, start: int, stop: int) -> Callable[[Array], Array]:
    return lambda array: array[(slice(None),) * axis + (slice(start, stop),)]


def joined(parts: Sequence[Values], axis: int = 0) -> Values:
    first = parts[0]
    forms = {(part.storage, part.array.dtype) if part.slack is None else None for part in parts}
    if first.storage is not None and forms == {(first.storage, first.array.dtype)}:
        return Values(np.concatenate([part.array for part in parts], axis), first.precision, None, first.storage)
    numbers = np.concatenate([part.numbers() for part in parts], axis)
    return Values(numbers, Precision(), np.concatenate([part.reach() for part in parts], axis))


def _scaled(values: Values, channels: Channels, scale: Array, share: float) -> Values:
    numbers, precision = values.numbers(), values.precision
    factors = scale.astype(numbers.dtype).reshape(channels.groups, 1, channels.each, 1)

    def times(array: Array) -> Array:
        product: Array = (array.reshape(channels) * factors).reshape(numbers.shape)
        return product

    if values.slack is None and not precision.step and precision.share < ARITHMETIC:
        # A product that falls below the normal numbers is kept as coarsely as any value there.
        floor = np.array(np.finfo(np.float32).smallest_normal)
        return Values(times(numbers), Precision(relative=precision.share + share), floor)
    return Values(times(numbers), Precision(relative=share), np.abs(times(values.reach())))
