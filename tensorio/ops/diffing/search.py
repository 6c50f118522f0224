"""The order in which recipes are sought: the surest and cheapest first, each among what the others left."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from tensorio.ops.diffing import aside, bulk, copies, gates
from tensorio.ops.diffing.ledger import Ledger
from tensorio.ops.diffing.pieces import Pieces
from tensorio.ops.diffing.recipes import Cut, FoldedBias, Take
from tensorio.ops.diffing.scaling import Scaling
from tensorio.ops.diffing.sides import Weight

_MOST_SCALED_PIECES = 256
"""Each is compared with every piece that is left over."""


def namesakes(ledger: Ledger, targets: Iterable[Weight]) -> None:
    pairs = [(source, target) for target in targets if (source := ledger.namesake(target))]
    with ExitStack() as stack:
        for side, weights in zip((ledger.first, ledger.second), zip(*pairs, strict=True), strict=False):
            stack.enter_context(side.reading(weights))
        for _, target in pairs:
            copies.by_name(ledger, target)


def the_rest(ledger: Ledger) -> None:
    second = ledger.second
    bulk.match(ledger, ledger.targets)
    pending = [target for target in ledger.targets if target not in ledger.proofs]
    derived = []
    with second.reading(pending):
        for target in pending:
            is_constant = target.name in second.constants or second.fill(target) is not None
            if is_constant or copies.by_value(ledger, target):
                ledger.waiting[target] = None
            elif target.kind == "float" and target.size and target not in ledger.proofs:
                derived.append(target)
    _derive(ledger, derived)
    _look_again(ledger)
    _silenced(ledger)
    _place(ledger)


def _derive(ledger: Ledger, targets: list[Weight]) -> None:
    """Seek recipes of several steps for the targets that are no plain copies."""
    if not targets:
        return
    pieces, scaling = Pieces(ledger), Scaling(ledger)
    searches: list[Callable[[Weight], bool]]
    # Weights come before vectors, since a folded weight brings its bias with it.
    for target in sorted(targets, key=lambda target: target.is_vector):
        if target.gates:
            searches = [partial(gates.find, ledger), pieces.split]
        elif target.is_vector:
            searches = [pieces.split, partial(gates.find, ledger), pieces.join, scaling.find_alone, scaling.find]
        else:
            searches = [scaling.find, pieces.split, partial(gates.find, ledger), pieces.repeat, pieces.join]
        for find in searches:
            if target not in ledger.proofs:
                find(target)
    # The scale of an untrained batch norm is one value throughout.
    for target in ledger.waiting:
        if target.is_vector and target.size > 1 and ledger.second.fill(target) not in (None, 0, 1):
            scaling.find_alone(target)
    if any(isinstance(proofs[0].recipe.of, Cut) for proofs in ledger.proofs.values()):
        for target in [target for target in targets if target not in ledger.proofs][:_MOST_SCALED_PIECES]:
            any(scaling.find_in_piece(target, piece) for piece in pieces.left_over(target))
    scaling.share_epsilon()
    scaling.finish()
    for target in targets:
        if target.gates and target not in ledger.proofs:  # what the others have left shows best what it lacks
            gates.find(ledger, target, unused_only=True)


def _look_again(ledger: Ledger) -> None:
    """Before training, batch norm and weight norm scale so little that a weight looks like a plain copy."""
    lengths = {source.shape for source in ledger.unused() if source.is_vector and len(source.shape) > 1}
    scaling = None
    for target, proofs in list(ledger.proofs.items()):
        step = proofs[0].recipe.of
        if not isinstance(step, Take) or target.is_vector or target.kind != "float":
            continue
        source = ledger.first.weights[step.name]
        biases = [bias for bias in ledger.second.biases.get(target, ()) if bias not in ledger.proofs]
        has_length = any(
            kin.size == 1 and kin.kind == "float" and kin.name not in ledger.used for kin in ledger.first.kin(source)
        )
        if (
            has_length
            or any(bias.kind == "float" and ledger.second.fill(bias) is None for bias in biases)
            or any(
                len(shape) == len(source.shape) and all(n in (1, m) for n, m in zip(shape, source.shape, strict=True))
                for shape in lengths
            )
        ):
            scaling = scaling or Scaling(ledger)
            if scaling.find(target, source):
                del proofs[0]


def _silenced(ledger: Ledger) -> None:
    """Zeros show nothing of their source, so they are taken last, when few sources are left."""
    layers = [target for target in ledger.targets if target.role and not target.is_vector and not target.gates]
    targets = [target for target in layers if target not in ledger.proofs and ledger.second.fill(target) == 0]
    if not targets:
        return
    scaling = Scaling(ledger)
    for target in targets:
        for _ in ledger.second.users.get(target.name, [None]):  # an exporter stores equal zeros once
            scaling.find_silenced(target)
        # Such a layer's bias is the norm's shift, and has passed for a plain copy of it.
        for bias in ledger.second.biases.get(target, ()):
            if folded := [proof for proof in ledger.proofs.get(bias, ()) if isinstance(proof.recipe.of, FoldedBias)]:
                ledger.proofs[bias] = folded


def _place(ledger: Ledger) -> None:
    """Match the targets that several sources fit, or that may be no weights at all."""
    second = ledger.second
    for target in ledger.waiting:
        if target not in ledger.proofs and (target.size > 1 or target.role or not second.has_graph):
            copies.by_layer(ledger, target)
    waiting = [target for target in ledger.waiting if target not in ledger.proofs]
    optional = {target for target in waiting if aside.reason(second, target, ledger.first)}
    waiting.sort(key=lambda target: (target in optional, target.role is None))
    for target in waiting:
        # Zeros in a known layer that has no such tensor are the exporter's own, whatever other layers have.
        if not (target in optional and second.partners(target) and ledger.relatives(target)):
            copies.among_lookalikes(ledger, target, reuse=False)
    for target in waiting:
        if target in ledger.proofs:
            continue
        if target not in optional:
            copies.among_lookalikes(ledger, target, reuse=True)
        if target.gates and target not in ledger.proofs:
            gates.find(ledger, target, unused_only=target in optional)
        if target not in ledger.proofs and target.kind == "float" and (target.role or target.size > 1):
            # Zeros where the layer has a bias are that bias lost, and no constant.
            for move in copies.moves_in_layer(ledger, target):
                source = ledger.first.weights[move.sources[0]]
                if source.name not in ledger.used and not aside.reason(ledger.first, source, second):
                    ledger.consider(target, move, math.inf)
