"""Finding every recipe that gives each target. Each step takes what was found so far, and returns more.

A layer is searched as a whole. Candidates come from the tensor of the same name if there is one, else from the
module that the layer is known to come from, and only else from all sources, by value.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain

import numpy as np

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing import aside, axes, gates
from tensorio.ops.diffing.formulas import Formula, Formulas
from tensorio.ops.diffing.index import Index
from tensorio.ops.diffing.layers import Layer
from tensorio.ops.diffing.norms import Norms, nearest
from tensorio.ops.diffing.pair import NEAR, Found, Miss, Pair, Proof, keeps_gates
from tensorio.ops.diffing.pieces import Pieces
from tensorio.ops.diffing.recipes import (
    Broadcast,
    Channels,
    Cut,
    Fold,
    FoldedBias,
    Join,
    Move,
    Norm,
    Product,
    Recipe,
    Take,
    Times,
    WeightNorm,
    along,
    reshaped,
)
from tensorio.ops.diffing.scaling import ChannelFactors
from tensorio.ops.diffing.sides import Weight

_MOST_NORMS = 64
"""How many batch norms are tried on a bias whose weight shows none."""


def search(pair: Pair) -> list[Found]:
    with ExitStack() as stack:
        targets = list(dict.fromkeys(weight for layer in pair.layers for weight in layer.weights))
        stack.enter_context(pair.first.reading(filter(None, map(pair.names.source, targets))))
        stack.enter_context(pair.second.reading(targets))
        layers = [_copies(pair, layer) for layer in pair.layers]
    deriving = _Deriving(pair, [found for layer in layers for found in layer])
    layers = [_of_one_module(pair, deriving.derived(layer)) for layer in layers]
    founds = _merged([found for layer in layers for found in layer])
    return axes.oriented(pair, _with_shared_epsilon(founds))


# Copies


def _copies(pair: Pair, layer: Layer) -> list[Found]:
    """The sources that a layer's tensors are, but for their order and their precision."""
    names = pair.names
    # The name of a tensor that several layers share tells nothing about most of them.
    stated = {names.module(layer), *(names.family(weight) for weight in layer.weights if pair.uses[weight] == 1)}
    families = frozenset(stated & pair.first.families.keys())
    founds = [_copy(pair, layer, target, families) for target in layer.weights]
    if len(founds) == 1:
        return founds
    # A weight that only one source fits shows the module of its bias, which may be zeros like many others.
    shown = {pair.first.weights[name].family for found in founds if _is_sole(pair, found) for name in found.sources}
    if (shown := shown & pair.first.families.keys()) <= families:
        return founds
    families |= shown
    return [
        found._replace(families=families) if _is_sole(pair, found) else _copy(pair, layer, found.target, families)
        for found in founds
    ]


def _is_sole(pair: Pair, found: Found) -> bool:
    if len(found.sources) != 1 or found.may_be_constant:
        return False
    source = pair.first.weights[found.proofs[0].recipe.sources[0]]
    return pair.is_kept(found.target, source) or source.family in found.families or len(pair.index.equals(source)) == 1


def _copy(pair: Pair, layer: Layer, target: Weight, families: frozenset[str]) -> Found:
    named = pair.names.source(target)
    found = Found(layer, target, families=families)
    if named and pair.uses[target] == 1:
        found = found.or_else(pair.tried(layer, target, pair.copies(named, target), math.inf))
        return _released(pair, found)
    own = _own_sources(pair, found)
    is_constant = aside.of_target(pair.second, target) is not None
    if target.role or not is_constant or named:
        recipes = (recipe for source in own for recipe in pair.copies(source, target))
        found = found.or_else(pair.tried(layer, target, recipes, math.inf))
    if found.proofs:
        # Exporters store equal tensors once, so any other use of it may be a constant of the graph.
        return _released(pair, found._replace(may_be_constant=is_constant and pair.uses[target] > 1))
    found = found._replace(may_be_constant=is_constant)
    if named:
        return found.or_else(pair.tried(layer, target, pair.copies(named, target), math.inf))
    # Zeros in a known module that has no such tensor are the exporter's own, whatever other modules have.
    if (is_constant and (families or not target.role)) or not pair.index.has_size(target.size):
        return found
    anywhere = pair.index.copies(pair.second.values(target), target.size)
    recipes = (it for it in anywhere if keeps_gates(pair.first.weights[it.sources[0]], target))
    return _released(pair, found.or_else(pair.tried(layer, target, recipes)))


def _own_sources(pair: Pair, found: Found) -> list[Weight]:
    sources = (source for family in sorted(found.families) for source in pair.first.families[family])
    return [source for source in sources if source.name not in pair.first.scale_parameters]


def _released(pair: Pair, found: Found) -> Found:
    if found.proofs:
        pair.second.release(found.target)
        for name in found.sources:
            pair.first.release(pair.first.weights[name])
    return found


# Recipes of several steps


class _Deriving:
    """Seeks what an exporter computed, given the `copies`. A source that none of those reads is spare."""

    def __init__(self, pair: Pair, copies: Sequence[Found]) -> None:
        self._pair = pair
        copied = {name for found in copies if not found.may_be_constant for name in found.sources}
        spare = [source for source in pair.sources if source.name not in copied and not source.is_counter]
        self._spare = dict.fromkeys(spare)
        self._norms, self._pieces, self._formulas = Norms(pair, spare), Pieces(pair, spare), Formulas(pair, spare)
        self._scaling = ChannelFactors(pair, spare, self._norms)
        self._gates = gates.Search(pair, spare)
        self._loose: dict[int, list[Found]] = defaultdict(list)
        """By size, the unexplained vectors that neither a graph nor a name gives to a layer."""
        for found in copies:
            target = found.target
            is_loose = len(found.layer.weights) == 1 and target.is_vector and target.kind == "float" and target.size > 1
            if is_loose and not found.proofs and not found.may_be_constant:
                self._loose[target.size].append(found)

    def derived(self, copies: list[Found]) -> list[Found]:
        """What was found for a layer. The first tensor leads, since a folded or split weight brings its bias along."""
        lead, *others = copies
        best = self._better(lead, others)
        recipes = [proof.recipe for proof in best.proofs] or ([best.miss.recipe] if best.miss else [])
        if not others:
            return [best, *self._loose_biases(best)]
        biases = [self._bias(best, recipes, found) for found in others]
        if len(biases) == 1 and biases[0].proofs:
            # Of the recipes that fit the weight, those stay that its bias bears out.
            paired = {proof.recipe for proof in biases[0].proofs}
            kept = tuple(it for it in best.proofs if paired.intersection(self._bias_moves(it.recipe, biases[0].target)))
            best = best._replace(proofs=kept or best.proofs)
        return [best, *biases]

    def _better(self, found: Found, others: list[Found]) -> Found:
        """A weight may pass for a copy although it was scaled: an untrained norm scales it too little to see."""
        pair, target = self._pair, found.target
        if not found.proofs or found.may_be_constant:
            derived = self._alone(found)
            derived = derived._replace(proofs=found.proofs + derived.proofs)
            if derived.proofs and not aside.is_round(pair.second, target):
                return derived._replace(may_be_constant=False)
            return derived
        has_own_name = pair.names.source(target) and pair.uses[target] == 1
        if pair.second.graph and target.kind == "float" and not (target.role or has_own_name):
            found = self._with_pieces(found)
        sources = [pair.first.weights[name] for name in sorted(found.sources)]
        lacks_bias = len(others) == 1 and not (others[0].proofs or others[0].may_be_constant)
        if (
            target.kind != "float"
            or not target.size
            or not (lacks_bias or any(map(self._scaling.reparametrized, sources)))
        ):
            return found
        likenesses = self._scaling.likenesses(target, sources)
        recipes = self._scaling.recipes(found, likenesses, [other.target for other in others])
        proofs = pair.tried(found.layer, target, recipes, 0).proofs
        if lacks_bias:
            bias = others[0].target
            if folds := [
                it for it in proofs if any(pair.gap(bias, move) for move in self._bias_moves(it.recipe, bias))
            ]:
                return found._replace(proofs=tuple(folds))
        own = [recipe for source in sources for recipe in self._scaling.reparametrized(source)]
        return found._replace(proofs=tuple(proof for proof in proofs if proof.recipe.of in own) or found.proofs)

    def _with_pieces(self, found: Found) -> Found:
        """A row of a table may equal another tensor, as DINOv2's first position does its class token."""
        pair = self._pair
        pieces = pair.tried(found.layer, found.target, self._pieces.split(pair.second.values(found.target)), 0).proofs

        def is_held_by_name(recipe: Move) -> bool:
            """The graph would read such a tensor itself, and not a copy of it."""
            source = pair.first.weights[recipe.sources[0]]
            is_elsewhere = source in pair.names.named and source is not pair.names.source(found.target)
            return is_elsewhere and recipe.transform == Transform()

        copies = [proof for proof in found.proofs if not (pieces and is_held_by_name(proof.recipe))]
        return found._replace(proofs=(*copies, *pieces))

    def _alone(self, found: Found) -> Found:
        """Try one kind of recipe after another on a target that is no copy."""
        found, second = found._replace(proofs=()), self._pair.second
        # A bound of 0 or 6 would match any tensor that has such an element.
        is_setting = (
            second.graph and second.graph.is_setting(found.target.name) and aside.is_round(second, found.target)
        )
        if found.target.kind == "float" and found.target.size and not (is_setting and found.target.size == 1):
            for recipes, within in self._proposals(found):
                found = found.or_else(self._pair.tried(found.layer, found.target, recipes, within))
                if found.proofs:
                    break
        return found

    def _proposals(self, found: Found) -> Iterator[tuple[Iterable[Move], float]]:
        """Recipes of each kind, and the remoteness within which one that fails is worth showing."""
        pair, layer, target = self._pair, found.layer, found.target
        values, named = pair.second.values(target), pair.names.source(target)
        own = [named] if named else _own_sources(pair, found)
        biases = [layer.bias] if layer.bias else [it.target for it in self._loose_near(target)]
        if target.gates:
            yield self._gates.recipes(found, own), math.inf
            yield [] if named else self._pieces.split(values, first_axis=1), NEAR
            return
        is_fill = pair.second.fill(target) is not None
        if not is_fill or target.outputs:
            yield self._scaling.recipes(found, self._scaling.likenesses(target, own), biases), math.inf
            if not (named or target.is_vector):
                yield self._scaling.recipes(found, self._scaling.likenesses_anywhere(target, True), biases), math.inf
            yield [] if named else self._pieces.split(values), NEAR
            yield self._gates.recipes(found, own), NEAR
            yield self._pieces.join(values), NEAR
        if target is not layer.bias and not target.outputs:
            yield chain(self._norm_scales(found, biases), self._computed(found)), NEAR
            yield self._repeated(found), 0 if is_fill else NEAR
        if not (named or is_fill):
            for are_spare in (True, False) if target.is_vector else (False,):
                likenesses = self._scaling.likenesses_anywhere(target, are_spare)
                yield self._scaling.recipes(found, likenesses, biases), NEAR
            for piece in self._pieces.equal_parts(target.shape):
                factors = self._scaling.constant_factors(target, piece)
                yield [Move(recipe, piece.shape, piece.transform) for recipe in factors], 0

    def _computed(self, found: Found) -> Iterator[Move]:
        """Formulas for a tensor of several values. An exporter gives what it computes a new name."""
        pair, target = self._pair, found.target
        is_likely = pair.second.graph or (target.is_vector and pair.second.fill(target) is None)
        if target.size > 1 and is_likely and not pair.names.source(target):
            for recipe in self._formulas.of(pair.second.values(target), found.families):
                if self._could_show(target, recipe) and pair.gap(target, recipe):
                    yield recipe

    def _could_show(self, target: Weight, recipe: Move) -> bool:
        """A round number throughout is no sign of a source that the export holds elsewhere."""
        source, second = self._pair.first.weights[recipe.sources[0]], self._pair.second
        is_round = second.fill(target) is not None and aside.is_round(second, target)
        if is_round and (formula := recipe.find(Formula)):
            if target.size == 1 and second.fill(target) not in (0, 1):
                return False  # among so many formulas, one turns 0.5 into 1.5 by chance
            if second.fill(target) == 0 and formula.text != "1 - x":
                return False  # no gain or divisor is zero, but the complement of a gate may be
        return source.kind == "float" and (source in self._spare or not is_round)

    def _repeated(self, found: Found) -> Iterator[Move]:
        """For a tensor of a graph that is one row, or one value, over and over."""
        pair, target = self._pair, found.target
        once = pair.second.values(target)
        for axis in range(len(target.shape)):
            if (once.array == along(axis, 0, 1)(once.array)).all():
                once = once.viewed(along(axis, 0, 1))
        if not pair.second.graph or pair.names.source(target) or (once.array.size == target.size > 1):
            return
        recipes = [*pair.index.copies(once, once.array.size), *self._pieces.split(once)]
        for recipe in chain(recipes, self._formulas.of(once, found.families)):
            if self._could_show(target, recipe):
                yield recipe if target.size == 1 else Move(Broadcast(recipe, target.shape), target.shape, Transform())

    def _norm_scales(self, found: Found, biases: Sequence[Weight]) -> Iterator[Move]:
        """For a batch norm that became a scale and a bias."""
        target = found.target
        if not target.is_vector or target.size == 1 or self._pair.second.fill(target) in (0, 1):
            return
        scale, fitting = self._pair.second.values(target).vector(), [it for it in biases if it.size == target.size]
        for norm in self._norms.near(scale, fitting, found.families):
            for recipe in self._norms.with_epsilons(norm, scale, None, fitting):
                yield reshaped(recipe, (target.size,), target.shape)

    # Biases

    def _bias(self, lead: Found, recipes: list[Move], found: Found) -> Found:
        """A vector after the first tensor of its layer, for which `recipes` were found."""
        pair, target = self._pair, found.target
        derived = [recipe for recipe in recipes if not recipe.is_copy]
        if derived and target.kind == "float":
            moves = dict.fromkeys(move for recipe in derived for move in self._bias_moves(recipe, target))
            paired = pair.tried(found.layer, target, moves, math.inf)
            # What was done to the weight must have been done to its bias, unless the user says otherwise.
            is_bound = all(
                recipe.find(Norm) or (recipe.find(Times) and not pair.is_scaled(lead.target, recipe))
                for recipe in derived
            )
            if paired.proofs or (paired.miss and lead.proofs and is_bound):
                return paired._replace(
                    families=found.families, may_be_constant=found.may_be_constant and not paired.proofs
                )
            found = found.or_else(paired)
        if found.proofs and not found.may_be_constant:
            return found
        if not lead.proofs and not found.proofs and target.kind == "float" and not lead.target.is_vector:
            found = found.or_else(pair.tried(found.layer, target, self._folded_biases(lead, target), 0))
        return found if found.proofs else self._alone(found)

    def _folded_biases(self, lead: Found, target: Weight) -> Iterator[Move]:
        """For the bias of a weight that is unexplained, so that the norm is not reported as missing too."""
        weights = [self._pair.first.weights[lead.miss.recipe.sources[0]]] if lead.miss else []
        for norm in self._norms.named(target.size)[0][:_MOST_NORMS]:
            scale = norm.make(self._pair.first.named).array
            for bias in self._norms.biases_giving(norm, scale, weights[0] if weights else None, target):
                yield reshaped(bias, (target.size,), target.shape)

    def _bias_moves(self, recipe: Move, target: Weight) -> list[Move]:
        """What a layer's bias could be, if its weight has a recipe."""
        recipes = self._bias_recipes(recipe.of, target.size)
        return [reshaped(it, (target.size,), target.shape) for it in recipes]

    def _bias_recipes(self, weight: Recipe, size: int) -> list[Recipe]:
        first = self._pair.first
        source = first.weights[weight.sources[0]]
        match weight:
            case Norm() | Fold():
                norm, before = (weight, None) if isinstance(weight, Norm) else (weight.norm, source)
                fits = first.weights[norm.variance].size == size
                return [FoldedBias(bias, norm) for bias in self._norms.layer_biases(before, norm) if fits]
            case Cut() if weight.stop - weight.start == size:
                wholes = self._bias_recipes(weight.of, source.shape[weight.axis])
                return [Cut(whole, 0, weight.start, weight.stop) for whole in wholes]
            case Join():
                each = size / sum(first.weights[name].size for name in weight.sources)
                parts = [
                    self._bias_recipes(Take(name), round(first.weights[name].size * each)) for name in weight.sources
                ]
                return [Join(tuple(part[0] for part in parts), 0)] if all(parts) else []
            case Times():
                plain = self._bias_recipes(weight.of, size)
                scaled = [Times(it, weight.factor) for it in plain]
                return [*scaled, *plain] if self._pair.is_scaled(source, weight) else [*scaled]
            case Product():
                plain = self._bias_recipes(weight.of, size)
                if isinstance(weight, WeightNorm) or weight.channels.total not in (1, size):
                    return plain
                channels = Channels(1, 1, weight.channels.total, size // weight.channels.total)
                return [Product(it, channels, weight.by) for it in plain] + plain
            case Take():
                return [Take(it.name) for it in first.siblings(source) if it.shape == (size,) and it.is_bias]
        return []

    def _loose_near(self, target: Weight) -> list[Found]:
        """The loose vectors that could be a target's bias, if they are few enough to try."""
        sizes = {*target.shape, *(math.prod(target.shape[start:]) for start in range(len(target.shape)))}
        loose = [self._loose[size] for size in sizes if 0 < len(self._loose.get(size, ())) <= _MOST_NORMS]
        return [found for founds in loose for found in founds if found.target is not target]

    def _loose_biases(self, lead: Found) -> Iterator[Found]:
        norms = [proof.recipe for proof in lead.proofs if proof.recipe.find(Norm)]
        if not lead.proofs and lead.miss and lead.miss.recipe.find(Norm):
            norms = [lead.miss.recipe]
        size = self._pair.first.weights[norm.variance].size if norms and (norm := norms[0].find(Norm)) else 0
        loose = [found for found in self._loose.get(size, ()) if found.target is not lead.target]
        if not loose:
            return
        table = np.array([self._pair.second.values(found.target).vector()[:16] for found in loose])
        made = [recipe.make(self._pair.first.named).array for it in norms for recipe in self._bias_recipes(it.of, size)]
        for row in dict.fromkeys(row for values in made for row in nearest(table, values)):
            layer, target = loose[row][:2]
            moves = (move for recipe in norms for move in self._bias_moves(recipe, target))
            yield self._pair.tried(layer, target, moves)


# Holding recipes against each other


def _of_one_module(pair: Pair, founds: list[Found]) -> list[Found]:
    """An operator's weight and bias must not come from two modules that each have both, or from two pieces."""
    lead, *others = founds
    if len(lead.layer.weights) == 1:
        return founds
    for other in others:
        objections = [_mismatch(pair, lead, a.recipe, other, b.recipe) for a in lead.proofs for b in other.proofs]
        if objections and all(objections) and not other.may_be_constant:
            return [
                found._replace(proofs=(), miss=Miss(0.0, found.proofs[0].recipe, objections[0]))
                if found is lead or found is other
                else found
                for found in founds
            ]
    return founds


def _mismatch(pair: Pair, lead: Found, one: Move, other: Found, two: Move) -> str:
    sources = pair.first.weights
    weight, bias = sources[one.sources[0]], sources[two.sources[0]]
    a, b = one.find(Cut), two.find(Cut)
    if a and b and a.start != b.start and a.stop - a.start == b.stop - b.start:
        return "the weight and its bias are different pieces"
    if weight.family == bias.family or not (weight.family and bias.family) or two.find(Norm):
        return ""
    if pair.names.source(lead.target) and pair.names.source(other.target):
        return ""
    # Each module's counterpart of the tensor that came from the other.
    for own, stranger in ((weight, bias), (bias, weight)):
        rival = sources.get(own.name[: len(own.family)] + stranger.name[len(stranger.family) :])
        if rival is None or rival.shape != stranger.shape or pair.are_equal(rival, stranger):
            return ""
    return f"{weight.name} is used with {bias.name}, of another layer"


def _merged(founds: list[Found]) -> list[Found]:
    """A loose vector was sought on its own, and as the bias of each weight that it might belong to."""
    merged: dict[tuple[int, Weight], Found] = {}
    for found in founds:
        earlier = merged.setdefault((id(found.layer), found.target), found)
        if earlier is not found:
            merged[id(found.layer), found.target] = earlier.or_else(found)._replace(
                proofs=earlier.proofs + found.proofs
            )
    return list(merged.values())


def _with_shared_epsilon(founds: list[Found]) -> list[Found]:
    """Large variances hide the epsilon. If all the norms that show theirs have the same, the others get that."""

    def epsilon(proof: Proof) -> float | None:
        norm = proof.recipe.find(Norm)
        return norm.epsilon if norm else None

    fitting = [set(map(epsilon, found.proofs)) - {None} for found in founds]
    shown = {epsilon for epsilons in fitting if len(epsilons) == 1 for epsilon in epsilons}
    return [
        found._replace(proofs=tuple(proof for proof in found.proofs if epsilon(proof) in (*shown, None)))
        if len(shown) == 1 and shown < epsilons
        else found
        for found, epsilons in zip(founds, fitting, strict=True)
    ]


def with_duplicates(pair: Pair, founds: list[Found], unread: Iterable[Weight]) -> list[Found]:
    """Add the `unread` sources that a target fits as well as its own, since exporters store equal tensors once."""
    usable = {found.target: found for found in founds if found.proofs or found.may_be_constant}
    usable = {target: found for target, found in usable.items() if target not in pair.second.numbers}
    targets, more = Index(pair.second, usable, pair.atol), defaultdict(list)
    for source in unread:
        if source in pair.names.named or not targets.has_size(source.size):
            continue
        for back in targets.copies(pair.first.values(source), source.size):
            target = pair.second.weights[back.sources[0]]
            recipe = Move(Take(source.name), source.shape, back.transform.inverse(target.shape))
            if keeps_gates(source, target) and (gap := pair.gap(target, recipe)):
                more[target].append(Proof(recipe, gap, is_duplicate=True))
                break
        pair.first.release(source)
    return [
        found._replace(proofs=(*found.proofs, *more[found.target])) if usable.get(found.target) is found else found
        for found in founds
    ]
