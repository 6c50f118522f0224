"""An update by name is right only if the model holds each changed tensor once, and for one purpose.

Exporters store equal tensors once, and store what they computed of a tensor beside it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Set

from tensorio.adapter.graph import Graph, moving
from tensorio.ops.diffing import aside
from tensorio.ops.diffing.pair import Found, Pair
from tensorio.ops.diffing.recipes import Move
from tensorio.ops.diffing.search import search
from tensorio.ops.diffing.sides import Side, Weight, modules_around
from tensorio.ops.updating.refusals import worked_out
from tensorio.ops.updating.storing import Store

MADE_UP = re.compile(r"/.*|onnx::.*|(\w+_)?\d+")
"""The names that PyTorch's exporters give what they computed, but for a first `exp` or `sub`, which has no number."""


def faults(store: Store, new: Side, excluded: Set[str]) -> list[str]:
    """Why the tensors that have changed in `store` are not all that should have, or are more."""
    model = store.side
    changed = [model.weights[name] for name in store.changed if name not in model.scale_parameters]
    stale = _stale_copies(store, new)
    if not stale and model.graph and model.is_named_by_torch:
        known = {*new.weights, *excluded, *store.changed, *model.scale_parameters}
        if results := list(_results(model, model.graph, changed, known)):
            names = dict.fromkeys(result.name for _, result in results)
            stale = [worked_out(results[0][0].name, *names), "If it does, give the exported weights as `like=`"]
    return stale + [fault for weight in changed if (fault := _merged(store, weight))]


def _merged(store: Store, weight: Weight) -> str | None:
    model = store.side
    if store.uses[weight] < 2 or weight.kind != "float" or model.graph is None:
        return None
    if model.fill(weight) is not None:  # an untrained norm's gain may serve other layers and the graph too
        return (
            f"{weight.name!r} is one value throughout and several operators read it, so the exporter may have merged "
            "it with equal tensors that must not change with it. Export once more, from trained weights"
        )
    # An embedding and a head that share a matrix are tied. Two layers of one type may have begun as copies.
    modules: dict[str, str] = {}
    for operator, _ in model.graph.consumers(weight.name):
        if operator.module and (first := modules.setdefault(operator.type, operator.module)) != operator.module:
            return (
                f"{first!r} and {operator.module!r} both read {weight.name!r}, so the exporter may have merged equal "
                "tensors. Give the weights that the model was exported from as `like=`"
            )
    return None


def _stale_copies(store: Store, new: Side) -> list[str]:
    """An exporter may keep a weight under its name for one use, and a transposed or scaled copy for another."""
    model = store.side
    changed = [weight for weight in map(model.weights.__getitem__, store.changed) if not weight.is_vector]
    sizes, given = {weight.size for weight in changed}, {*new.weights, *store.changed}
    others = [weight for weight in model.weights.values() if weight.size in sizes and weight.name not in given]
    if not (model.graph and others):
        return []
    pair = Pair(Side([it.tensor for it in changed]), Side([it.tensor for it in others]), scaled=store.changed)
    return [
        f"the model also has {recipe.sources[0]!r} as {found.target.name!r}, which would keep its "
        "old values. Give the weights that the model was exported from as `like=`"
        for found in search(pair)
        # Layers that start out equal are no copies.
        if (recipe := _fitting(found)) and recipe.steps() and pair.second.fill(found.target) is None
    ]


def _fitting(found: Found) -> Move | None:
    """A recipe whose values fit, even if the two layers state other axes: a tied decoder reads the transpose."""
    if found.proofs:
        return found.proofs[0].recipe
    return found.miss.recipe if found.miss and found.miss.objection else None


def _results(model: Side, graph: Graph, changed: list[Weight], known: Set[str]) -> Iterator[tuple[Weight, Weight]]:
    """Each tensor that is not `known` and that the exporter may have computed, with a changed one as its source."""
    # A result may have a value for each of a loose tensor's, or for each row, as the norms of a codebook do.
    loose = [it for it in changed if aside.is_loose(model, it) and graph.parameters(it.name) != {"bias"}]
    by_size = {size: it for it in loose for size in (it.size, *it.shape) if size > 1 or it.size == 1}
    # Or it may be anything that a module computes with its own layers, of constants alone.
    biases_first = sorted(changed, key=lambda it: not it.is_bias)
    by_module = {module: it for it in biases_first for module in ("", *modules_around(it.family), it.family)}
    others = [it for it in model.weights.values() if it.name not in known]
    unnamed = [it for it in others if "." not in it.name or MADE_UP.fullmatch(it.name)]
    # If all the layers' tensors are given, so would be one of the model's own, such as `cls_token`.
    is_complete = len(unnamed) == len(others) and not any(it.outputs and MADE_UP.fullmatch(it.name) for it in others)
    for other in unnamed:
        if (source := by_size.get(other.size)) and aside.may_be_result(model, other):
            # What is computed of a trained scalar is no round number.
            is_telling = aside.is_round(model, source) or not aside.is_round(model, other)
            if other.size > 1 or (aside.is_operand(model, other) and is_telling):
                yield source, other
        # A scalar may come from a tensor of any size, as a sum does.
        is_odd = aside.is_operand(model, other) and not (aside.is_literal(other) or aside.is_round(model, other))
        if is_odd and loose:
            yield loose[0], other
        if (is_complete or MADE_UP.fullmatch(other.name)) and (is_odd or not aside.of_target(model, other)):
            for operator, slot in graph.consumers(other.name, moving):
                source = by_module.get(operator.module)
                # A layer's renamed weight does not depend on its bias.
                is_beside = source and source.is_bias and source.family == operator.module
                if source and not (is_beside and slot in operator.kind.parameters):
                    yield source, other
