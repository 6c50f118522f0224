"""What an exporter may have computed of the old weights without leaving a recipe, and so would keep its old values."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorio.ops.diffing import aside, results
from tensorio.ops.diffing.pair import Found, Pair
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.subset import spare_constants
from tensorio.ops.updating.refusals import EXPORT_ONCE_MORE, listed, worked_out
from tensorio.ops.updating.tuned import Tuned

_MAY_KEEP_VALUES = re.compile(
    r"(abs|asinh?|atanh?|clamp|clamp_m(?:in|ax)|clip|elu|expm1|gelu|hardtanh|(?:leaky_)?relu6?|log1p|m(?:ax|in)imum"
    r"|silu|sinh?|softplus|tanh?|where)(?:_\d+)?(?:_quantized)?"
)
"""Functions that are the identity, or nearly so, on a part of their range."""


def faults(pair: Pair, founds: Sequence[Found], tuned: Tuned, excluded: set[str]) -> list[str]:
    return _stale_scalars(pair, founds, tuned) + _untraced(pair, founds, tuned, excluded)


def _stale_scalars(pair: Pair, founds: Sequence[Found], tuned: Tuned) -> list[str]:
    """The scalars of the graph that the exporter may have computed of weights, as in `x * w.norm()`."""
    changed = [found for found in founds if found.proofs and tuned.changes(found.proofs[0].recipe)]
    if not changed:
        return []
    export, stale = pair.second, results.computed_scalars(pair, founds)
    # What is computed of a round scalar is round too, or a 1 that the exporter left out, as `2 * a` for 0.5.
    for found in (found for found in changed if aside.is_operand(export, found.target)):
        source = pair.first.weights[found.proofs[0].recipe.sources[0]]
        if source.size == 1 and (aside.is_round(pair.first, source) or _became_round(export, found.target)):
            doubt = f"{source.name!r} was a round number, so nothing shows what else the exporter worked out from it"
            return [doubt, "Export once more from trained weights, and give those as `like=`"]
    if not stale:
        return []
    return [
        f"the graph computes with {listed(dict.fromkeys(it.name for it in stale))}, which no recipe gives, and which "
        f"the exporter may have worked out from weights (the first is {export.fill(stale[0]):.7g}). "
        "Only if the model's code has these as constants, name them in `exclude=`"
    ]


def _became_round(export: Side, scalar: Weight) -> bool:
    """Whether rounding may have hidden what was computed of a scalar, or merged it with a constant of the graph."""
    size, error = abs(export.fill(scalar) or 0), export.share([scalar])
    is_shared = export.graph is not None and len(export.graph.consumers(scalar.name)) > 1
    return any(abs(size - number) <= error for number in (0, 0.5, 1, 2)) or (
        is_shared and aside.looks_round(export, scalar)
    )


def _unseen_functions(pair: Pair, founds: Sequence[Found], tuned: Tuned) -> list[str]:
    """PyTorch's default exporter names a result after its last function, which may have left the old values alone."""
    for found in founds if pair.second.is_named_by_torch else ():
        function = _MAY_KEEP_VALUES.fullmatch(found.target.name)
        if function and found.proofs and not pair.names.source(found.target):
            for name in filter(tuned.has_changed, found.proofs[0].recipe.sources):
                return [
                    f"{name!r} changed, and the exporter computed {found.target.name!r} of it with {function[1]}",
                    "Export again",
                ]
    return []


def _untraced(pair: Pair, founds: Sequence[Found], tuned: Tuned, excluded: set[str]) -> list[str]:
    """What else an exporter may have computed of a changed tensor, and left no recipe for."""
    bare = [found for found in founds if pair.second.graph and found.proofs and not found.target.role]
    changed = [pair.first.weights[name] for name in sorted(results.sources_read(bare)) if tuned.has_changed(name)]
    renamed = [found for found in bare if not pair.names.source(found.target)]
    return (
        _unseen_terms(pair, changed, renamed, results.sources_read(founds) | excluded)
        or _results_like_constants(pair, changed, founds)
        or _results_of_zeros(pair, founds, tuned)
        or _unseen_functions(pair, founds, tuned)
    )


def _unseen_terms(pair: Pair, changed: list[Weight], renamed: list[Found], accounted: set[str]) -> list[str]:
    """Zeros and ones leave no trace in what an exporter computes of them: `high - low` looks like a copy of `high`."""
    for term in (source.name for source in changed if pair.first.fill(source) in (0, 1)):
        for found in renamed:
            if term not in found.sources:
                return [f"{term!r} was all zeros or ones, and may be a term of {found.target.name!r}", EXPORT_ONCE_MORE]
    # Nor does a term that cancels: `(high - low) / 2` looks like one too, if `low` is `-high`.
    copied = results.sources_read(renamed)
    unread = {(it.family, it.shape): it for it in pair.sources if it.name not in accounted and it.size > 1}
    for source in (source for source in changed if source.name in copied):
        if (other := unread.get((source.family, source.shape))) and not pair.are_equal(source, other):
            return [
                f"{source.name!r} changed, and the exporter may have combined it with {other.name!r}, which no recipe "
                "reads. Only if the model does not depend on that, name it in `exclude=`"
            ]
    return []


def _results_like_constants(pair: Pair, changed: list[Weight], founds: Sequence[Found]) -> list[str]:
    """A result may pass for a constant: `1 - gate` is zeros, `std > 0` a mask, and `argsort(order)` indices."""
    by_size = {source.size: source for source in changed if source.size > 1}
    for found in (found for found in founds if found.may_be_constant and found.target.size in by_size):
        name = by_size[found.target.size].name
        if name not in found.sources and aside.may_be_result(pair.second, found.target):
            return [worked_out(name, found.target.name)]
    return []


def _results_of_zeros(pair: Pair, founds: Sequence[Found], tuned: Tuned) -> list[str]:
    """A layer of zeros turns any constant into zeros, as in `f(x) - f(0)`."""
    export = pair.second
    floats = (it for it in spare_constants(pair, founds) if it.size > 1 and it.kind == "float")
    result = next((it for it in floats if export.fill(it) == 0 and aside.is_loose(export, it)), None)
    if result is None:
        return []
    source = next((it for it in pair.sources if pair.first.fill(it) == 0 and tuned.has_changed(it.name)), None)
    return [worked_out(source.name, result.name)] if source else []
