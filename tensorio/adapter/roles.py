"""Weights in the order that PyTorch holds them, and back. A tensor's `Role` decides; without one it stays as stored."""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorio.codecs import Array
from tensorio.errors import Error
from tensorio.tensor import Role, Tensor

_KERNEL = ("kd", "kh", "kw")


class Transform(NamedTuple):
    """A reshape, a permutation of the axes and another reshape. A step that is not needed is None."""

    before: tuple[int, ...] | None = None
    axes: tuple[int, ...] | None = None
    after: tuple[int, ...] | None = None

    def __call__(self, array: Array) -> Array:
        array = array if self.before is None else array.reshape(self.before)
        array = array if self.axes is None else array.transpose(self.axes)
        return array if self.after is None else array.reshape(self.after)

    def __str__(self) -> str:
        steps = zip(("reshape", "transpose", "reshape"), self, strict=True)
        return ".".join(f"{step}({', '.join(map(str, to))})" for step, to in steps if to is not None) or "none"

    def inverse(self, shape: tuple[int, ...]) -> Transform:
        """What undoes this transform of an array of `shape`."""
        if self.axes is None:
            return Transform(after=None if self.after is None else shape)
        split = self.before or shape
        return Transform(
            None if self.after is None else tuple(split[axis] for axis in self.axes),
            tuple(map(self.axes.index, range(len(split)))),
            None if self.before is None else shape,
        )


def require_known(layout: str | None) -> None:
    if layout not in (None, "torch"):
        raise Error(f"unknown layout {layout!r}; the only one is 'torch'")


def transform(tensor: Tensor, layout: str | None) -> Transform | None:
    """From a tensor as stored to `layout`, or None if its role is unknown. Its `after` is the new shape."""
    if not (layout and tensor.role and (plan := _plan(tensor.role, tensor.shape))):
        return None
    factors, wanted = plan
    order = [factor for axis in wanted for factor in axis]
    if sorted(order) != sorted(factors):
        return None
    shape = tuple(math.prod(factors[factor] for factor in axis) for axis in wanted)
    if [name for name in order if factors[name] > 1] == [name for name in factors if factors[name] > 1]:
        return Transform(after=shape)
    return Transform(tuple(factors.values()), tuple(map(list(factors).index, order)), shape)


def _plan(role: Role, shape: tuple[int, ...]) -> tuple[dict[str, int], list[tuple[str, ...]]] | None:
    """The named factors of the stored shape, outermost first, and the factors of each of PyTorch's axes."""
    named = [(axis, size) for axis, size in zip(role.axes, shape, strict=True) if (axis, size) != ("1", 1)]
    if role.kind == "other":
        return {str(n): size for n, (_, size) in enumerate(named)}, [(str(n),) for n in range(len(named))]
    factors, kernel = dict(named), [(axis,) for axis in _KERNEL if axis in role.axes]
    if len(factors) < len(named):
        return None
    if role.kind == "depthwise" and "multiplier" in factors:
        return factors, [("in", "multiplier"), (), *kernel]
    if role.kind in ("dense", "conv", "depthwise"):
        return factors, [("out",), ("in",) if "in" in factors else (), *kernel]
    if role.kind == "transposed" and (role.groups == 1 or role.axes[0] == "in"):
        return factors, [("in",), ("out",), *kernel]
    if role.kind == "transposed" and role.axes[0] == "out" and role.groups > 0 and shape[0] % role.groups == 0:
        # The first axis spans all groups and the second just one, here and in PyTorch, so they swap within each group.
        split = {"group": role.groups, **factors, "out": shape[0] // role.groups}
        return split, [("group", "in"), ("out",), *kernel]
    return None


def transformed(tensor: Tensor, change: Transform | None) -> Tensor:
    if change is None or change.after is None or change == Transform(after=tensor.shape):
        return tensor
    if change.axes is None and tensor.codec.unit:
        return tensor.renamed(tensor.name, change.after)
    return Tensor.lazy(tensor.name, change.after, tensor.dtype, lambda: change(tensor.array()))
