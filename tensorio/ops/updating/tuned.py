"""The weights that recipes are run on, and which of them have changed."""

from __future__ import annotations

from tensorio.ops.diffing.proof import agreement, is_rounding_of
from tensorio.ops.diffing.recipes import Move
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.values import Values


class Tuned:
    """The old weights with the `chosen` new ones in their place."""

    def __init__(self, old: Side, new: Side, chosen: set[str]) -> None:
        self._old, self._new, self._chosen = old, new, chosen
        self._changed: dict[str, bool] = {}

    def read(self, name: str) -> Values:
        return (self._new if name in self._chosen else self._old).named(name)

    def has_changed(self, name: str) -> bool:
        if name not in self._changed:
            self._changed[name] = name in self._chosen and not is_rounding_of(self.read(name), self._old.named(name))
        return self._changed[name]

    def changes(self, *recipes: Move) -> bool:
        return any(self.has_changed(name) for recipe in recipes for name in recipe.sources)

    def are_equal(self, one: Weight, other: Weight) -> bool:
        """For two tensors that were equal, whether they still are."""
        if not (self.has_changed(one.name) or self.has_changed(other.name)):
            return True
        return agreement(self.read(one.name), self.read(other.name)) is not None
