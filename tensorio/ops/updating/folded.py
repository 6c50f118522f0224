"""Telling which weights of a model have had a batch norm folded into them, without the weights of the time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing.sides import Side, Weight


def suspects(new: Side, model: Side, pairs: Sequence[tuple[Weight, Weight, Transform]]) -> list[str]:
    """Of the tensors that are about to be written, those that a batch norm of `new` was folded into, or may have been.

    `pairs` has each source, its target, and the transform between them.
    """
    norms: dict[int, int] = defaultdict(int)
    for variance in new.weights.values():
        if variance.statistic == "var" and variance.name not in model.weights:
            norms[variance.size] += any(kin.statistic == "mean" for kin in new.kin(variance))
    # `named_parameters()` has no statistics. There a norm is a layer of just two vectors.
    for layer in new.families.values():
        is_pair = len(layer) == 2 and len(layer[0].shape) == 1 and layer[0].shape == layer[1].shape
        if is_pair and not any(part.name in model.weights or part.statistic for part in layer):
            norms[layer[0].size] += 1
    # A norm that the graph still has, under other names, is not folded.
    normed: set[str] = set()
    for operator in model.operators:
        if "norm" in operator.type.lower() and operator.weights and operator.weights[0] in model.weights:
            normed.update(operator.inputs)
            if not set(operator.weights) & new.weights.keys():
                norms[model.weights[operator.weights[0]].size] -= 1
    if not any(count > 0 for count in norms.values()):
        return []
    written = {target.name: (source, undo) for source, target, undo in pairs}
    layers: dict[int, list[tuple[Weight, bool | None]]] = defaultdict(list)
    for target in model.weights.values():
        size = _outputs(target, model)
        if norms.get(size, 0) > 0 and not any(
            normed.intersection(user.outputs) for user in model.users.get(target.name, ())
        ):
            layers[size].append((target, _is_folded(new, model, target, written.get(target.name))))
    found = []
    for size, members in layers.items():
        # If every such norm is known to lie in some layer, the doubtful layers have none.
        are_placed = sum(verdict is True for _, verdict in members) >= norms[size]
        for target, verdict in members:
            if verdict or (verdict is None and not are_placed):
                layer = [target, *model.biases.get(target, ()), *model.kin(target)]
                found += [weight.name for weight in layer if weight.name in written]
    return list(dict.fromkeys(found))


def _outputs(target: Weight, model: Side) -> int:
    """The number of channels that a layer's weight gives, or 0 for any other tensor."""
    role = target.role
    if role is None:
        return target.shape[0] if not model.has_graph and len(target.shape) > 1 else 0
    sizes = dict(zip(role.axes, target.shape, strict=True))
    if "multiplier" in sizes:
        return sizes["multiplier"] * sizes.get("in", 1)
    return (
        sizes.get("out", 0)
        * (role.groups if role.kind == "transposed" and role.axes[0] == "in" else 1)
        * (role.kind != "other")
    )


def _is_folded(new: Side, model: Side, target: Weight, written: tuple[Weight, Transform] | None) -> bool | None:
    """None if nothing tells."""
    source, undo = written or (new.weights.get(target.name), Transform())
    if source is None:  # exporters rename a convolution's weight only when they compute a new one
        return True if target.role and target.role.kind != "dense" else None
    biases = model.biases.get(target, ()) if model.has_graph else [kin for kin in model.kin(target) if kin.is_vector]
    if any(model.fill(bias) != 0 for bias in biases) and not any(kin.is_vector for kin in new.kin(source)):
        return True  # a layer that has no bias of its own got one from somewhere
    if not (source.kind == target.kind == "float" and (written or source.shape == target.shape)):
        return None
    # Training moves values every way, while folding scales whole channels.
    axes = target.role.axes if target.role else ("out",)
    axis = axes.index("out" if "out" in axes else "in")
    x, y = (
        np.moveaxis(values.numbers(), axis, 0).reshape(target.shape[axis], -1)[:, :4096].astype(np.float64)
        for values in (source.read().viewed(undo), target.read())
    )
    lengths = (x * x).sum(axis=1, keepdims=True)
    factors = np.nan_to_num((x * y).sum(axis=1, keepdims=True) / lengths)
    plain, scaled, whole = (float(np.square(rest).sum()) for rest in (y - x, y - factors * x, y))
    if not plain:
        return False
    if scaled > whole / 2:  # the new values say nothing of the old
        return None
    return True if scaled < plain / 4 and np.ptp(factors) > 1e-3 else None
