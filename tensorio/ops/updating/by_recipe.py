"""`update(like=)`: learning how a model was exported from old weights, and doing the same to new ones."""

from __future__ import annotations

from functools import partial

from tensorio.adapter.names import matching
from tensorio.adapter.options import Patterns
from tensorio.codecs import Array
from tensorio.ops.diffing import aside, search, stated
from tensorio.ops.diffing.ledger import Ledger
from tensorio.ops.diffing.proof import agreement
from tensorio.ops.diffing.recipes import Recipe
from tensorio.ops.diffing.results import collected
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.values import Values
from tensorio.ops.updating.doubts import Doubts
from tensorio.ops.updating.refusals import listed, refuse
from tensorio.ops.updating.storing import Store


class Tuned:
    """The old weights with the chosen new ones in their place."""

    def __init__(self, old: Side, new: Side, chosen: set[str]) -> None:
        self._old, self._new, self._chosen = old, new, chosen
        self._changed: dict[str, bool] = {}

    def read(self, name: str) -> Values:
        return (self._new if name in self._chosen else self._old).named(name)

    def has_changed(self, name: str) -> bool:
        if name not in self._changed:
            self._changed[name] = name in self._chosen and agreement(self._old.named(name), self.read(name)) is None
        return self._changed[name]


def by_recipe(store: Store, new: Side, old: Side, include: Patterns | None, exclude: Patterns | None) -> None:
    export = store.side
    # `exclude` may also name tensors of the export that are to stay, such as a table that the checkpoint lacks.
    excluded = matching(new.weights | old.weights | export.weights, exclude or ())
    chosen = (matching(new.weights, include) if include else set(new.weights)) - excluded
    ledger = Ledger(old, export, 0.0)
    search.namesakes(ledger, ledger.targets)
    search.the_rest(ledger)
    stated.enforce(ledger)
    refuse(_without_recipe(ledger, excluded) + _misfits(ledger, new, chosen, None if include else excluded))
    tuned = Tuned(old, new, chosen)
    targets = [target for target in ledger.targets if target in ledger.proofs and target.name not in excluded]
    refuse(Doubts(ledger, tuned.read, tuned.has_changed).about(targets))
    for target in targets:
        recipe = ledger.proofs[target][0].recipe
        if any(map(tuned.has_changed, recipe.sources)) and not store.holds(target, recipe.make(tuned.read)):
            store.put(target, partial(_made, recipe, tuned))


def _made(recipe: Recipe, tuned: Tuned) -> Array:
    return recipe.make(tuned.read).array


def _without_recipe(ledger: Ledger, excluded: set[str]) -> list[str]:
    found = collected(ledger, {}, subset=True).unexplained
    names = dict.fromkeys(item.b for item in found if item.b is not None and item.b not in excluded)
    if not names:
        return []
    return [
        f"no recipe makes {listed(names)} of the old weights, so they may not be what the model was exported from. "
        "`tensorio.diff` shows how they differ; `exclude=` leaves a tensor as it is"
    ]


def _misfits(ledger: Ledger, new: Side, chosen: set[str], optional: set[str] | None) -> list[str]:
    """What the new weights have that the old lack, or the reverse. All may be absent if `optional` is None."""
    old, faults = ledger.first.weights, []
    given: list[Weight] = [weight for weight in new.weights.values() if weight.name in chosen]
    if unknown := [
        weight.name for weight in given if weight.name not in old and not aside.reason(new, weight, ledger.second)
    ]:
        faults.append(
            f"the old weights have no {listed(unknown)}; leave out with `exclude=` what the model does not need"
        )
    needed = [] if optional is None else [name for name in old if name in ledger.used and name not in optional]
    if absent := [
        name for name in needed if name not in new.weights and not aside.reason(ledger.first, old[name], ledger.second)
    ]:
        faults.append(f"the new weights lack {listed(absent)}; to change only some, name them with `include=`")
    for weight in given:
        if weight.name in ledger.used and weight.shape != old[weight.name].shape:
            faults.append(f"tensor {weight.name!r} needs the shape {old[weight.name].shape}; got {weight.shape}")
    return faults
