"""Holding the recipes that were found by value against what the two sides say of their axes and their layers."""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import numpy as np

from tensorio.adapter import roles
from tensorio.adapter.roles import Transform
from tensorio.ops.diffing.ledger import Ledger, Miss, Proof
from tensorio.ops.diffing.proof import agreement
from tensorio.ops.diffing.recipes import Cut, Move, Recipe, Repeat, Step, Take, Times
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.transforms import Shape, moved, spaced, transforms

_REASON = "the axes are not in the order that both models state"


def enforce(ledger: Ledger) -> None:
    """Withdraw the proofs that contradict what is stated."""
    _enforce_axes(ledger)
    _enforce_layers(ledger)
    _enforce_modules(ledger)
    ledger.used = {name for found in ledger.proofs.values() for proof in found for name in proof.recipe.sources}


def _enforce_layers(ledger: Ledger) -> None:
    """An operator's weight and bias must not come from two layers that each have both."""
    sources = ledger.first.weights
    for target, biases in ledger.second.biases.items():
        pair = (target, biases[0])
        if len(biases) > 1 or any(part not in ledger.proofs or part in ledger.waiting for part in pair):
            continue
        weight, bias = (sources[ledger.proofs[part][0].recipe.sources[0]] for part in pair)
        if (weight.name, bias.name) == (target.name, biases[0].name):  # names have placed both
            continue
        if reason := _mismatch(*(ledger.proofs[part][0].recipe.of for part in pair)):
            for part in pair:
                ledger.misses[part] = Miss(0.0, ledger.proofs.pop(part)[0].recipe, reason)
            continue
        if weight.family == bias.family or not {weight.family, bias.family} <= ledger.first.families.keys():
            continue
        # Each layer's counterpart of the tensor that came from the other.
        rivals = [
            sources.get(b.name[: len(b.family)] + a.name[len(a.family) :]) for a, b in ((weight, bias), (bias, weight))
        ]
        if all(rival and rival.shape == own.shape for rival, own in zip(rivals, (weight, bias), strict=True)):
            for part in pair:
                reason = f"{weight.name} is used with {bias.name}, of another layer"
                ledger.misses[part] = Miss(0.0, ledger.proofs.pop(part)[0].recipe, reason)


def _enforce_modules(ledger: Ledger) -> None:
    """If the graph says which module an operator came from, that module's weight must not give way to another's."""
    sources, second = ledger.first.weights, ledger.second
    by_module: dict[str, dict[Weight, Weight]] = defaultdict(dict)
    for target, proofs in ledger.proofs.items():
        users = second.users.get(target.name, ())
        if len(users) == len(proofs) == 1 and users[0].module and not target.is_vector:
            by_module[users[0].module][target] = sources[proofs[0].recipe.sources[0]]
    # Either side may have names of outer modules that the other lacks. Most weights show which.
    seen = (_prefixes(module, source.family) for module, made in by_module.items() for source in made.values())
    votes = Counter(filter(None, seen))
    in_graph, in_first = max(votes, key=votes.__getitem__, default=("", ""))
    for module, made in by_module.items():
        if not module.startswith(in_graph):
            continue
        family = in_first + module.removeprefix(in_graph)
        for target, source in made.items():
            own = sources.get(family + source.name[len(source.family) :])
            if own is None or own.shape != source.shape or own in made.values():
                continue
            if agreement(ledger.first.values(own), ledger.first.values(source)) is None:  # so they are not tied
                reason = f"the graph uses {source.name} where {own.name} belongs"
                ledger.misses[target] = Miss(0.0, ledger.proofs.pop(target)[0].recipe, reason)


def _prefixes(module: str, family: str) -> tuple[str, str] | None:
    """What each of two names has before the other, if one ends with the other."""
    if f".{module}".endswith(f".{family}"):
        return module.removesuffix(family), ""
    return ("", family.removesuffix(module)) if family.endswith(f".{module}") else None


def _mismatch(weight: Recipe, bias: Recipe) -> str | None:
    """What no exporter does to a layer's bias without doing it to the weight."""
    if isinstance(weight, Cut) and isinstance(bias, Cut) and weight.start != bias.start:
        return (
            "the weight and its bias are different pieces"
            if weight.stop - weight.start == bias.stop - bias.start
            else None
        )
    return (
        "the bias has a factor that its weight lacks" if isinstance(bias, Times) and isinstance(weight, Take) else None
    )


def _enforce_axes(ledger: Ledger) -> None:
    """Withdraw each proof whose transform contradicts the stated axes, unless it holds with the right one too."""
    proofs = [(target, found[0]) for target, found in ledger.proofs.items() if not target.is_vector]
    # A module may hold its matrix as (in, out). If shapes show that one does, the square ones cannot be judged.
    unsure = "modules" in (ledger.first.layout, ledger.second.layout)
    doubted = {
        _kind(ledger, target, proof)
        for target, proof in proofs
        if unsure and transforms_for(ledger, target, proof.recipe) == []
    }
    # A matrix that one layer reads as it should may be tied to another that reads its transpose.
    fitting = [
        p.recipe for t, p in proofs if unsure and p.recipe.transform in (transforms_for(ledger, t, p.recipe) or ())
    ]
    tied = {recipe.of for recipe in fitting}
    for target, proof in proofs:
        if proof.recipe.of in tied:
            continue
        allowed = transforms_for(ledger, target, proof.recipe)
        if allowed is None or proof.recipe.transform in allowed or _kind(ledger, target, proof) in doubted:
            continue
        moves = [Move(proof.recipe.of, change) for change in allowed[:1]]
        if moves and (gap := ledger.gap(target, moves[0])) is not None:
            ledger.proofs[target][0] = Proof(moves[0], gap)
        else:
            del ledger.proofs[target]
            ledger.misses[target] = Miss(0.0, moves[0] if moves else proof.recipe, _REASON)


def transforms_for(ledger: Ledger, target: Weight, move: Move) -> list[Transform] | None:
    """The transforms that agree with the stated axes, which are all one in effect. None if a side states none."""
    source = ledger.first.weights[move.sources[0]]
    shape = shape_before(source, move)
    if shape is None or (shape != source.shape and source.role):
        return None
    if ledger.first.layout == ledger.second.layout == "modules" and not _by_format(ledger.first, ledger.second):
        return None  # whoever rearranges such a file tends to leave its metadata as it is
    if source.role and target.role and (source.role.kind == "transposed") != (target.role.kind == "transposed"):
        return None
    one, other = _to_torch(ledger.first, source, target), _to_torch(ledger.second, target, source)
    if one is None or other is None:
        return None
    if _long(one.after or shape) != _long(other.after or target.shape):
        return [] if len(_long(shape)) == len(_long(target.shape)) else None
    sample = spaced(math.prod(shape), 64)
    wanted = moved(sample, shape, one)
    changes = transforms(shape, target.shape)
    return [c for c in changes if np.array_equal(moved(moved(sample, shape, c), target.shape, other), wanted)]


def shape_before(source: Weight, move: Move) -> Shape | None:
    """The shape that a transform starts from, for the recipes that keep their chief source's axes."""
    recipe, shape = move.of, source.shape
    while isinstance(recipe, Step) and not isinstance(recipe, Repeat):
        if isinstance(recipe, Cut):
            shape = (*shape[: recipe.axis], recipe.stop - recipe.start, *shape[recipe.axis + 1 :])
        recipe = recipe.of
    return shape if isinstance(recipe, Take) else None


def _to_torch(side: Side, weight: Weight, other: Weight) -> Transform | None:
    if weight.role:
        return None if weight.role.kind in ("other", "recurrent") else roles.transform(weight.tensor, "torch")
    # A bare parameter, unlike a layer's `weight`, may be multiplied from either side.
    is_layer = weight.name.endswith("weight") or len(weight.shape) > 2 or not other.role
    return Transform() if side.layout == "torch" or (side.layout and is_layer) else None


def _by_format(*sides: Side) -> bool:
    return all(side.model is not None and side.model.binding.format.layout for side in sides)


def _kind(ledger: Ledger, target: Weight, proof: Proof) -> str:
    role = target.role or ledger.first.weights[proof.recipe.sources[0]].role
    return role.kind if role else ""


def _long(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]
