"""Telling which weights of a model have had a batch norm folded into them, without the weights of the time."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tensorio.adapter.graph import Operator
from tensorio.adapter.roles import Transform
from tensorio.ops.diffing.layers import Layer
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.updating.shared import MADE_UP
from tensorio.ops.updating.storing import Store

_REWRITTEN = re.compile(r"node_(Conv|ConvTranspose|Gemm)_\d")
"""How PyTorch's default exporter names a layer that it rewrote. onnxruntime's tools keep that, but not the `call`."""


def suspects(new: Side, store: Store, pairs: Sequence[tuple[Weight, Weight, Transform]]) -> list[str]:
    """Of the tensors that are about to be written, those that a batch norm of `new` was folded into, or may have been.

    `pairs` has each source, its target, and the transform between them.
    """
    model = store.side
    norms: dict[int, int] = defaultdict(int)
    for variance in new.weights.values():
        if variance.statistic == "var" and variance.name not in model.weights:
            norms[variance.size] += any(other.statistic == "mean" for other in new.siblings(variance))
    # `named_parameters()` has no statistics. There a norm is a layer of just two vectors.
    for parts in new.families.values():
        is_pair = len(parts) == 2 and len(parts[0].shape) == 1 and parts[0].shape == parts[1].shape
        if is_pair and not any(part.name in model.weights or part.statistic for part in parts):
            norms[parts[0].size] += 1
    # A norm that the graph still has, under other names, is not folded.
    normed: set[str] = set()
    for operator in model.graph.operators if model.graph else ():
        if "norm" in operator.type.lower() and operator.weights and operator.weights[0] in model.weights:
            normed.update(operator.inputs)
            if not set(operator.weights) & new.weights.keys():
                norms[model.weights[operator.weights[0]].size] -= 1
    if not any(count > 0 for count in norms.values()):
        return []
    written = {target.name: (source, undo) for source, target, undo in pairs}
    layers: dict[int, list[tuple[Layer, bool | None]]] = defaultdict(list)
    for layer in store.layers:
        target = layer.weights[0]
        size = target.outputs or (target.shape[0] if not model.graph and len(target.shape) > 1 else 0)
        if norms.get(size, 0) > 0 and not (layer.operator and normed.intersection(layer.operator.outputs)):
            layers[size].append((layer, _is_folded(new, model, layer, written.get(target.name))))
    found = []
    for size, members in layers.items():
        # If every such norm is known to lie in some layer, the doubtful layers have none.
        are_placed = sum(verdict is True for _, verdict in members) >= norms[size]
        for layer, verdict in members:
            if verdict or (verdict is None and not are_placed):
                weights = [*layer.weights, *model.siblings(layer.weights[0])]
                found += [weight.name for weight in weights if weight.name in written]
    return list(dict.fromkeys(found))


def recorded(new: Side, store: Store) -> list[str]:
    """Of the tensors that have changed, those that PyTorch's default exporter may have folded under their own names.

    Weights that hold only what was trained lack a frozen norm, so nothing but the model's record shows it.
    """
    model = store.side
    # Another export, or what was converted from this one, has the norms folded in too.
    common = new.weights.keys() & model.weights.keys()
    if new.graph or any(MADE_UP.fullmatch(name) or name.endswith(".weight_bias") for name in common):
        return []
    changed = set(store.changed)
    fused = (layer for layer in store.layers if layer.operator and _is_fused(layer, layer.operator))
    return list(dict.fromkeys(weight.name for layer in fused for weight in layer.weights if weight.name in changed))


def _is_fused(layer: Layer, operator: Operator) -> bool:
    if operator.call:
        return bool(layer.weights[0].outputs) and "batch_norm" in operator.call
    return bool(_REWRITTEN.search(operator.name))


def _is_folded(new: Side, model: Side, layer: Layer, written: tuple[Weight, Transform] | None) -> bool | None:
    """None if nothing tells."""
    target, *biases = layer.weights
    source, undo = written or (new.weights.get(target.name), Transform())
    if source is None:  # exporters rename a convolution's weight only when they compute a new one
        return True if target.role and target.role.kind != "dense" else None
    if any(model.fill(bias) != 0 for bias in biases) and not any(other.is_vector for other in new.siblings(source)):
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
