"""A model's tensors by name. None is dropped or shadowed."""

from __future__ import annotations

from tensorio.errors import Error, UnknownTensorError
from tensorio.tensor import Tensor


class Named(dict[str, Tensor]):
    """Tensors by name. An unknown name is an error that suggests the nearest."""

    def __missing__(self, name: str) -> Tensor:
        raise UnknownTensorError(name, self)


class Closed(Named):
    """What a closed model has in their place."""

    def __missing__(self, name: str) -> Tensor:
        raise Error("the model is closed")


def by_unique_name(tensors: list[Tensor]) -> Named:
    """The tensors by name, after renaming those that repeat one."""
    named = Named({tensor.name: tensor for tensor in tensors})
    if len(named) < len(tensors):
        for tensor, name in zip(tensors, unique_names([tensor.name for tensor in tensors]), strict=True):
            tensor.name = name
        named = Named({tensor.name: tensor for tensor in tensors})
    return named


def unique_names(names: list[str]) -> list[str]:
    """A repeated name becomes `name#2`, `name#3`, skipping any that is in use."""
    taken, uses, unique = set(names), dict.fromkeys(names, 0), []
    for name in names:
        uses[name] += 1
        while uses[name] > 1 and f"{name}#{uses[name]}" in taken:
            uses[name] += 1
        unique.append(name if uses[name] == 1 else f"{name}#{uses[name]}")
    return unique
