"""Recipes: how a tensor of one model is made of tensors of another. Each can be run, and told in words."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.codecs import Array
from tensorio.ops.diffing.values import ARITHMETIC, Precision, Values

Read: TypeAlias = Callable[[str], Values]
"""Gives the values of a source tensor by its name."""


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


@dataclass(frozen=True)
class Move(Step):
    """The last step of every recipe that is tried: into the shape of the tensor that it is to give."""

    transform: Transform

    def make(self, read: Read) -> Values:
        values = self.of.make(read)
        return values if self.transform == Transform() else values.viewed(self.transform)

    def steps(self) -> list[str]:
        return self.of.steps() + ([] if self.transform == Transform() else [str(self.transform)])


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
class Repeat(Step):
    """What an exporter makes of a row that is looked up for every position."""

    shape: tuple[int, ...]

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


class Channels(NamedTuple):
    """A shape that sets a weight's channels apart: channel `(g, c)` has the values `[g, :, c, :]`."""

    groups: int
    outer: int
    each: int
    inner: int

    @classmethod
    def of_axis(cls, shape: tuple[int, ...], axis: int) -> Channels:
        return cls(1, math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    @property
    def total(self) -> int:
        return self.groups * self.each


@dataclass(frozen=True)
class Times(Step):
    factor: float

    def make(self, read: Read) -> Values:
        values = self.of.make(read)
        return _scaled(values, Channels(1, 1, 1, values.array.size), np.array([self.factor]), ARITHMETIC)

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"multiply by the constant factor {self.factor:.7g}"]


@dataclass(frozen=True)
class WeightNorm(Step):
    """Each channel is scaled to the length that `lengths` has for it."""

    channels: Channels
    lengths: str

    @property
    def sources(self) -> tuple[str, ...]:
        return (*self.of.sources, self.lengths)

    def make(self, read: Read) -> Values:
        values, lengths = self.of.make(read), read(self.lengths)
        share = self.share(self.channels) + lengths.precision.share + values.precision.share
        return _scaled(values, self.channels, _vector(lengths) / self.norms(values, self.channels), share)

    @staticmethod
    def norms(values: Values, channels: Channels) -> Array:
        split = values.numbers().reshape(channels)
        norms: Array = np.sqrt(np.einsum("gaci,gaci->gc", split, split, dtype=np.float64)).ravel()
        return norms

    @staticmethod
    def share(channels: Channels) -> float:
        """The error of a sum in float32 grows with its length."""
        return ARITHMETIC * (1 + math.sqrt(channels.outer * channels.inner) / 2)

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"apply weight norm with {self.lengths}"]


@dataclass(frozen=True)
class Norm(Recipe):
    """What a batch norm multiplies by. `gain` is None if it has no parameters."""

    gain: str | None
    variance: str
    epsilon: float
    epsilons: tuple[float, float]
    """The least and the greatest epsilon that would fit as well."""

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.variance,) if self.gain is None else (self.gain, self.variance)

    def make(self, read: Read) -> Values:
        scale = 1 / np.sqrt(_vector(read(self.variance)) + self.epsilon)
        share = ARITHMETIC + sum(read(name).precision.share for name in self.sources)
        return Values(scale if self.gain is None else scale * _vector(read(self.gain)), Precision(relative=share))

    def steps(self) -> list[str]:
        return [f"scale of {self}"]

    @property
    def is_settled(self) -> bool:
        """Whether no other epsilon that people use would fit."""
        least, most = self.epsilons
        is_round = self.epsilon == float(f"{self.epsilon:.0e}")
        return least == most or (is_round and self.epsilon / 2 <= least and most <= self.epsilon * 2)

    def __str__(self) -> str:
        return f"batch norm ({', '.join(self.sources)}, epsilon {self.epsilon:.6g})"


@dataclass(frozen=True)
class Fold(Step):
    channels: Channels
    norm: Norm

    @property
    def sources(self) -> tuple[str, ...]:
        return (*self.of.sources, *self.norm.sources)

    def make(self, read: Read) -> Values:
        scale = self.norm.make(read)
        return _scaled(self.of.make(read), self.channels, scale.array, scale.precision.share)

    def steps(self) -> list[str]:
        return [*self.of.steps(), f"fold {self.norm}"]


@dataclass(frozen=True)
class FoldedBias(Recipe):
    """What a batch norm adds, with the `bias` of the layer before it, if that has one."""

    bias: str | None
    mean: str
    shift: str | None
    norm: Norm

    @property
    def sources(self) -> tuple[str, ...]:
        return (*filter(None, (self.bias, self.shift)), self.mean, *self.norm.sources)

    def make(self, read: Read) -> Values:
        scale = self.norm.make(read)
        bias, mean, shift = (_vector(read(name)) if name else 0.0 for name in (self.bias, self.mean, self.shift))
        share = scale.precision.share + max(read(name).precision.share for name in self.sources)
        # The terms may cancel, so the error goes with their size and not with the result's.
        terms = (np.abs(bias) + np.abs(mean)) * np.abs(scale.array) + np.abs(shift)
        return Values((bias - mean) * scale.array + shift, Precision(), terms * share)

    def steps(self) -> list[str]:
        named = ", ".join(filter(None, (self.shift, self.mean)))
        return [f"fold {self.norm} into a bias, with {named}"]


def norm_of(move: Move) -> Norm | None:
    step = move.of.norm if isinstance(move.of, Fold | FoldedBias) else move.of
    return step if isinstance(step, Norm) else None


def with_epsilon(move: Move, epsilon: float) -> Move:
    """A recipe that has a batch norm, with just this epsilon."""
    old = norm_of(move)
    assert old
    norm = Norm(old.gain, old.variance, epsilon, (epsilon, epsilon))
    return Move(replace(move.of, norm=norm) if isinstance(move.of, Fold | FoldedBias) else norm, move.transform)


def along(axis: int, start: int, stop: int) -> Callable[[Array], Array]:
    return lambda array: array[(slice(None),) * axis + (slice(start, stop),)]


def joined(parts: Sequence[Values], axis: int = 0) -> Values:
    first = parts[0]
    forms = {(part.storage, part.array.dtype) if part.slack is None else None for part in parts}
    if first.storage is not None and forms == {(first.storage, first.array.dtype)}:
        return Values(np.concatenate([part.array for part in parts], axis), first.precision, None, first.storage)
    numbers = np.concatenate([part.numbers() for part in parts], axis)
    return Values(numbers, Precision(), np.concatenate([part.reach() for part in parts], axis))


def added(a: Values, b: Values) -> Values:
    total = a.numbers().astype(np.float64) + b.numbers()
    return Values(total, Precision(), a.reach() + b.reach() + np.abs(total) * 2.0**-23)


def _vector(values: Values) -> Array:
    return values.numbers().astype(np.float64).ravel()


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
