"""Targets that are one source, only moved or rounded."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing.candidates import Candidate, Index
from tensorio.ops.diffing.ledger import Ledger, Proof
from tensorio.ops.diffing.proof import agreement
from tensorio.ops.diffing.recipes import Cut, Move, Take
from tensorio.ops.diffing.sides import Weight


def by_name(ledger: Ledger, target: Weight) -> None:
    source = ledger.namesake(target)
    if source is None or source.size != target.size or not keeps_gates(source, target):
        return
    moves = ledger.moves(Take(source.name), source.shape, target)
    if not (source.tensor.codec.decodable and target.tensor.codec.decodable):
        moves = [Move(Take(source.name), Transform())]
    if not any(ledger.prove(target, move) for move in moves):
        # The error is told for the transform that the shapes suggest.
        likely = [move for move in moves if move.transform.before is move.transform.after is None] or moves
        for move in likely[: 1 if source.shape == target.shape else 4]:
            ledger.consider(target, move, math.inf)


def by_value(ledger: Ledger, target: Weight) -> bool:
    """Match a renamed target if just one source could be it. True if several could, so that it must wait."""
    if ledger.namesake(target) or not ledger.index.has_size(target.size):
        return False
    found = candidates(ledger, target)
    if len({id(candidate.twins) for candidate in found}) > 1 or any(len(twins) > 1 for twins, _ in found):
        return any(ledger.gap(target, Move(Take(twins[0].name), change)) for twins, change in found)
    any(ledger.prove(target, Move(Take(twins[0].name), change)) for twins, change in found)
    return False


def by_layer(ledger: Ledger, target: Weight) -> bool:
    """Match a target that values cannot place, such as a bias of zeros, within the layer to which it belongs."""
    return any(ledger.prove(target, move) for move in moves_in_layer(ledger, target))


def moves_in_layer(ledger: Ledger, target: Weight) -> Iterator[Move]:
    # What follows the last dot of the name decides among relatives, and then what is still unused.
    last = target.name.rpartition(".")[2]
    relatives = [source for source in ledger.relatives(target) if source.kind and keeps_gates(source, target)]
    relatives.sort(key=lambda source: (not source.name.endswith("." + last), source.name in ledger.used))
    for partner in ledger.second.partners(target):
        for proof in ledger.proofs.get(partner, ()):
            cut = proof.recipe.of
            if isinstance(cut, Cut) and cut.stop - cut.start == target.size:  # a bias is split as its weight was
                whole = (ledger.first.weights[cut.sources[0]].shape[cut.axis],)
                for source in (source for source in relatives if source.shape == whole):
                    yield from ledger.moves(Cut(Take(source.name), 0, cut.start, cut.stop), (target.size,), target)
    for source in relatives:
        if source.size == target.size:
            yield from ledger.moves(Take(source.name), source.shape, target)


def among_lookalikes(ledger: Ledger, target: Weight, reuse: bool) -> bool:
    """Match a target with a source that fits it and is unused, or with `reuse`, any that fits it."""
    if ledger.namesake(target) or not ledger.index.has_size(target.size):
        return False
    found = candidates(ledger, target)
    for twins, _ in found:
        if twins[0].name in ledger.used:  # twins are taken in turn, so each look costs the same however many there are
            for _ in range(len(twins)):
                twins.rotate(-1)
                if twins[0].name not in ledger.used or reuse:
                    break
    found.sort(key=lambda candidate: candidate.twins[0].name in ledger.used)
    moves = (Move(Take(twins[0].name), change) for twins, change in found if reuse or twins[0].name not in ledger.used)
    return any(ledger.prove(target, move) for move in moves)


def candidates(ledger: Ledger, target: Weight) -> list[Candidate]:
    found = ledger.index.candidates(ledger.second.values(target), target.size)
    return [candidate for candidate in found if keeps_gates(candidate.twins[0], target)]


def keeps_gates(source: Weight, target: Weight) -> bool:
    """Whether a plain copy could be right. For a recurrent weight, the source must be held as the target is."""
    if source.gates and target.gates:
        return source.gates == target.gates
    return len(set(target.gates)) < 2 or source.shape == target.shape


def stored_once(ledger: Ledger) -> dict[Weight, Weight]:
    """Explain unused sources that a target fits as well as its own. Returns those that equal a source which is used."""
    unused = [source for source in ledger.unused() if source.name not in ledger.second.weights and source.size]
    if not unused:
        return {}
    copies = [target for target, proofs in ledger.proofs.items() if isinstance(proofs[0].recipe.of, Take)]
    targets, equals = Index(ledger.second, copies, ledger.atol), {}
    used = Index(ledger.first, [source for source in ledger.sources if source.name in ledger.used], 0.0)
    for source in unused:
        if not used.has_size(source.size):
            continue
        values = ledger.first.values(source)
        for twins, change in targets.candidates(values, source.size):
            target = twins[0]
            move = Move(Take(source.name), change.inverse(target.shape))
            gap = agreement(move.make(ledger.first.named), ledger.second.values(target), ledger.atol)
            if gap is not None and keeps_gates(source, target):
                ledger.record(target, Proof(move, gap))
                break
        else:
            for twins, change in used.candidates(values, source.size):
                if change == Transform() and agreement(ledger.first.values(twins[0]), values):
                    equals[source] = twins[0]
                    break
    return equals
