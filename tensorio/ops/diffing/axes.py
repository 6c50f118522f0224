"""Holding the order in which a recipe puts a weight's axes against the order that the two sides state."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum

import numpy as np

from tensorio.adapter import roles
from tensorio.adapter.roles import Transform
from tensorio.ops.diffing.pair import Found, Miss, Pair
from tensorio.ops.diffing.recipes import Broadcast, Join, Move, Take
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.transforms import Shape, moved, spaced

_OBJECTION = "the axes are not in the order that both models state"


class _Order(Enum):
    UNKNOWN = "a side states none"
    STATED = "as stated"
    OTHER = "otherwise, where the shape would allow the stated order too"
    OPPOSITE = "otherwise, and the shape allows nothing else"


def oriented(pair: Pair, founds: Sequence[Found]) -> list[Found]:
    """Keep the recipes that order the axes as stated, wherever that statement can be relied on.

    A checkpoint states nothing but by custom: a `weight` is `(out, in)`, except in modules such as GPT-2's. So the
    custom counts if weights that are not square show that the checkpoint keeps it.
    """
    orders = [[_order(pair, found.target, proof.recipe) for proof in found.proofs] for found in founds]
    shown: dict[str, set[_Order]] = {}
    upright = set()
    for found, each in zip(founds, orders, strict=True):
        for proof, order in zip(found.proofs, each, strict=True):
            if order is _Order.STATED:
                upright.add(proof.recipe.of)
            whole = pair.first.weights[proof.recipe.sources[0]].shape
            if order is _Order.OTHER and len(whole) == 2 and not _is_square(whole):  # a square piece of it
                order = _Order.OPPOSITE
            if order is _Order.OPPOSITE or (order is _Order.STATED and not _is_square(whole[:2])):
                shown.setdefault(_kind(pair, found, proof.recipe), set()).add(order)
    results = []
    for found, each in zip(founds, orders, strict=True):
        kept, rejected = [], []
        for proof, order in zip(found.proofs, each, strict=True):
            recipe = proof.recipe
            named = pair.names.source(found.target)
            is_untouched = named is not None and recipe.transform == Transform()
            # A quantizer keeps the name of a weight that it transposes, which an exporter does not.
            is_plain = not _is_square(recipe.shape) or (is_untouched and not found.target.scaled)
            is_sure = order is not _Order.UNKNOWN and _is_stated(pair, found, recipe, shown)
            if named and recipe.shape == found.target.shape and is_untouched != (order is _Order.STATED):
                # A weight that kept its name is expected to lie as it did, which here contradicts the custom.
                is_sure = is_sure and _both_state(pair, found, recipe)
            if named and recipe.shape == found.target.shape and not (is_untouched or found.target.scaled):
                # PyTorch's exporters rename what they rearrange, whatever kind of tensor it is.
                is_sure |= pair.second.has_modules and not pair.first.graph and order is not _Order.STATED
            is_tied = recipe.of in upright and _Order.STATED not in each  # another layer reads its transpose
            if is_sure and order is not _Order.STATED and not is_tied:
                rejected.append(recipe)
            else:
                kept.append(proof._replace(is_oriented=is_plain or (is_sure and order is _Order.STATED)))
        miss = Miss(0.0, rejected[0], _OBJECTION) if rejected and not kept else found.miss
        results.append(found._replace(proofs=tuple(kept), miss=miss))
    return results


def _is_stated(pair: Pair, found: Found, recipe: Move, kinds: dict[str, set[_Order]]) -> bool:
    """`kinds` has how the weights of each kind lie whose shapes leave no doubt."""
    if _both_state(pair, found, recipe):
        return True
    # The exporters that record modules keep the name of a matrix unless they transpose it.
    if found.layer.module and recipe.is_copy and not pair.names.source(found.target) and len(recipe.shape) == 2:
        return _order(pair, found.target, recipe) is not _Order.OPPOSITE
    shown = kinds.get(_kind(pair, found, recipe), set())
    is_torch_kernel = len(recipe.shape) > 2 and "modules" in (pair.first.layout, pair.second.layout)
    return _Order.OPPOSITE not in shown and (is_torch_kernel or _Order.STATED in shown)


def _both_state(pair: Pair, found: Found, recipe: Move) -> bool:
    source, sides = pair.first.weights[recipe.sources[0]], (pair.first, pair.second)
    if all(side.model is not None and side.model.binding.format.layout for side in sides):
        return _order(pair, found.target, recipe) is not _Order.OPPOSITE
    return all(
        weight.role or side.layout == "torch" for weight, side in zip((source, found.target), sides, strict=True)
    )


def _order(pair: Pair, target: Weight, recipe: Move) -> _Order:
    source, shape = pair.first.weights[recipe.sources[0]], recipe.shape
    keeps_axes = recipe.find(Take) and not (recipe.find(Broadcast) or recipe.find(Join))
    if target.is_vector or not keeps_axes or (shape != source.shape and source.role):
        return _Order.UNKNOWN
    if source.role and target.role and (source.role.kind == "transposed") != (target.role.kind == "transposed"):
        return _Order.UNKNOWN
    one, other = _to_torch(pair.first, source, target), _to_torch(pair.second, target, source)
    if one is None or other is None:
        return _Order.UNKNOWN
    if _long(one.after or shape) != _long(other.after or target.shape):
        return _Order.OPPOSITE if len(_long(shape)) == len(_long(target.shape)) else _Order.UNKNOWN
    sample = spaced(target.size, 64)
    arrived = moved(moved(sample, shape, recipe.transform), target.shape, other)
    return _Order.STATED if np.array_equal(arrived, moved(sample, shape, one)) else _Order.OTHER


def _to_torch(side: Side, weight: Weight, other: Weight) -> Transform | None:
    if weight.role:
        return None if weight.role.kind in ("other", "recurrent") else roles.transform(weight.tensor, "torch")
    if side.layout == "torch":
        return Transform()
    if not other.role:  # whoever rearranges a file of weights tends to leave its metadata as it is
        return Transform() if side.model is not None and side.model.binding.format.layout else None
    # A bare parameter, unlike a layer's `weight`, may be multiplied from either side.
    is_layer = weight.name.endswith("weight") or (len(weight.shape) > 2 and side.layout)
    return Transform() if is_layer and side.graph is None else None


def _kind(pair: Pair, found: Found, recipe: Move) -> str:
    role = found.target.role or pair.first.weights[recipe.sources[0]].role
    return role.kind if role else ""


def _is_square(shape: Shape) -> bool:
    return len(set(_long(shape))) < len(_long(shape))


def _long(shape: Shape) -> list[int]:
    return [size for size in shape if size > 1]
