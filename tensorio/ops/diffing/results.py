"""What `diff` returns, and how a finished search turns into it."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing import aside
from tensorio.ops.diffing.formulas import Formula
from tensorio.ops.diffing.pair import NEAR, Found, Pair, Proof
from tensorio.ops.diffing.proof import worst
from tensorio.ops.diffing.recipes import Broadcast, Cut, Join, Move, Norm, Times
from tensorio.ops.diffing.search import with_duplicates
from tensorio.ops.diffing.sides import Side, Weight
from tensorio.ops.diffing.subset import needed_sources, spare_constants

FEW_VALUES = 16
"""A tensor of no more values may have been worked into the scalars of a graph."""


class Match(NamedTuple):
    """A tensor `b` that a recipe gives on every value, to within `error`. `a` is the recipe's chief source."""

    a: str
    b: str
    transform: Transform
    """The recipe's last step, into the shape of `b`. If it has no other, `transform(a)` is `b`."""
    error: float
    relative: float = 0.0
    """`error` as a share of the largest magnitude."""
    recipe: str = "none"
    """Its steps in words."""
    sources: tuple[str, ...] = ()
    """Every tensor that it reads."""
    placed: bool = True
    """Whether a name or the graph shows that the sources belong where `b` is used, and that way round."""


class Unexplained(NamedTuple):
    """A tensor on one side only, the other name being None, or two that belong together but differ."""

    a: str | None
    b: str | None
    reason: str
    error: float | None = None
    """The largest difference, if the two can be compared value by value."""
    relative: float | None = None
    layer: str = ""
    """A name that the differences of one layer share."""


class SetAside(NamedTuple):
    """A tensor of one side that needs no match. The other name is None."""

    a: str | None
    b: str | None
    reason: str


class Difference(NamedTuple):
    """What `diff` found, in the order of the first model's tensors, but with differences of value last."""

    matches: list[Match]
    unexplained: list[Unexplained]
    set_aside: list[SetAside]

    @property
    def same(self) -> bool:
        """Whether each weight has its match."""
        return not self.unexplained

    @property
    def unplaced(self) -> list[Match]:
        """The matches that rest on values alone. They would match as well if they had changed places."""
        return [match for match in self.matches if not match.placed]


def collected(pair: Pair, founds: list[Found], subset: bool) -> Difference:
    first, second = pair.first, pair.second
    read = sources_read(founds)
    needed = needed_sources(pair, founds, read) if subset else set(pair.sources)
    unread = [source for source in pair.sources if source in needed and source.name not in read]
    # Of equal sources, the search reads the first.
    founds = with_duplicates(pair, founds, [it for it in unread if pair.index.equals(it)[0].name not in read])
    founds = _without_chance(pair, founds)
    read_before, read = read, sources_read(founds)
    if subset and read != read_before:  # a source that only chance had matched may be needed too
        needed |= needed_sources(pair, founds, read)
    result = Difference(list(_matches(pair, founds, read, needed)), [], [])
    read |= {match.a for match in result.matches}
    result.unexplained.extend(unexplained_targets(pair, founds, read))
    settled = {match.b for match in result.matches} | {item.b for item in result.unexplained}
    for target in (target for target in second.weights.values() if target.name not in settled):
        result.set_aside.append(SetAside(None, target.name, aside.reason(second, target, first) or "not compared"))
    accounted = read | {item.a for item in result.unexplained}
    unread = [source for source in first.weights.values() if source.name not in accounted]
    layers = _layers_by_family(pair, founds, result.unexplained, unread)
    spare = spare_constants(pair, founds)
    for source in unread:
        is_needed = source in needed or source.family in layers
        if reason := aside.reason(first, source, second, spare) or (None if is_needed else "not in the second"):
            result.set_aside.append(SetAside(source.name, None, reason))
        else:
            layer = layers.get(source.family) or source.family or source.name
            result.unexplained.append(Unexplained(source.name, None, "only in the first", layer=layer))
    surely_read = sources_read([found for found in founds if not found.may_be_constant])
    for source, (axis, missing) in unread_parts(pair, founds).items():
        # Zeros change nothing, unless the rest is only a round number that any constant of the graph would match.
        if first.values(source).array.take(missing, axis).any() or source.name not in surely_read:
            reason = f"part of it, from {missing[0]} along axis {axis}, is only in the first"
            result.unexplained.append(Unexplained(source.name, None, reason, layer=source.name))
    for scalar in computed_scalars(pair, founds) if result.same and _lacks_small_source(pair, founds) else ():
        reason = f"{second.fill(scalar):.7g} is no round number, so it may come from a weight, but no recipe gives it"
        result.unexplained.append(Unexplained(None, scalar.name, reason, layer=scalar.name))
    return in_order_of(first, result)


def in_order_of(first: Side, result: Difference) -> Difference:
    places = {name: place for place, name in enumerate(first.weights)}
    result.matches.sort(key=lambda match: places.get(match.a, math.inf))
    result.unexplained.sort(key=lambda item: places.get(item.a or "", math.inf))
    return result


# What was read


def sources_read(founds: Sequence[Found]) -> set[str]:
    return {name for found in founds for name in found.sources}


def unread_parts(pair: Pair, founds: Sequence[Found]) -> dict[Weight, tuple[int, list[int]]]:
    """The sources that were split, each with an axis and the places along it that are in no target."""
    cuts: dict[str, list[tuple[Cut, Weight]]] = defaultdict(list)
    whole: set[str] = set()
    for found in founds:
        near = [found.miss.recipe] if found.miss and not found.proofs and not found.may_be_constant else []
        for recipe in [proof.recipe for proof in found.proofs] + near:
            if cut := recipe.find(Cut):
                cuts[recipe.sources[0]].append((cut, found.target))
            else:
                whole.update(recipe.sources)
    parts = {}
    for name in (name for name in cuts if name not in whole):
        source, axis = pair.first.weights[name], cuts[name][0][0].axis
        covered = {n for cut, _ in cuts[name] if cut.axis == axis for n in range(cut.start, cut.stop)}
        missing = [n for n in range(source.shape[axis]) if n not in covered]
        if missing and not _is_table(pair, source, [target for _, target in cuts[name]], axis, missing):
            parts[source] = axis, missing
    return parts


def _is_table(pair: Pair, source: Weight, targets: list[Weight], axis: int, missing: list[int]) -> bool:
    """A graph that was exported for one length of input holds only some rows of a table of positions.

    Had it read another row, that would be a tensor of its own too, unless the row is one value throughout.
    """
    if not pair.second.graph or source.is_vector or any(target.outputs or target.size == 1 for target in targets):
        return False
    rows = pair.first.values(source).numbers().take(missing, axis).swapaxes(0, axis).reshape(len(missing), -1)
    return bool((rows != rows[:, :1]).any(axis=1).all())


# Matches


def _matches(pair: Pair, founds: Sequence[Found], read: set[str], needed: set[Weight]) -> Iterator[Match]:
    """One for each target and layer, and then one for each further source that a target stands for."""
    matches: dict[tuple[Weight, Move], Match] = {}
    listed: dict[str, Match] = {}
    turns: Counter[Weight] = Counter()

    def add(found: Found, proof: Proof) -> None:
        recipe, gap, names = proof.recipe, proof.gap, proof.recipe.sources
        source, placed = pair.first.weights[names[0]], _is_placed(pair, found, proof)
        if recipe.is_copy and not (placed or source.family in found.families or source in pair.names.named):
            equals = _stand_ins(pair, source)  # they take turns
            names = (equals[(equals.index(source) + turns[source]) % len(equals)].name,)
            turns[source] += 1
        match = Match(
            names[0], found.target.name, recipe.transform, gap.error, gap.relative, str(recipe), names, placed
        )
        matches.setdefault((found.target, recipe), match)
        listed.update({name: match for name in names if name not in listed})

    stored = [found for found in founds if found.proofs]
    for found in stored:
        add(found, next((it for it in found.proofs if it.recipe.sources[0] not in listed), found.proofs[0]))
    for found in stored:
        for proof in found.proofs:
            if not all(name in listed for name in proof.recipe.sources):
                add(found, proof)
    yield from matches.values()
    for source in pair.sources:
        is_open = source in needed and not (source.name in listed or source.name in read or source in pair.names.named)
        if is_open and (equal := next((it for it in _stand_ins(pair, source) if it.name in listed), None)):
            told = f"equal to {equal.name}, and stored once"
            yield listed[equal.name]._replace(a=source.name, recipe=told, sources=(source.name,), placed=False)


def _stand_ins(pair: Pair, source: Weight) -> list[Weight]:
    """The sources that equal one, itself included. A bias of zeros does not stand in for a gain of zeros."""
    equals = pair.index.equals(source)
    if not pair.second.graph or pair.first.fill(source) not in (0, 1):
        return equals
    return [it for it in equals if aside.is_reversed(pair.first, it) == aside.is_reversed(pair.first, source)]


def _without_chance(pair: Pair, founds: list[Found]) -> list[Found]:
    """Every graph has zeros and ones. With no name to go by, they stand only for a tensor of their size and kind."""

    def is_shown(found: Found, proof: Proof) -> bool:
        recipe, target = proof.recipe, found.target
        source, fill = pair.first.weights[recipe.sources[0]], pair.second.fill(target)
        if fill is None or recipe.find(Norm) or pair.names.source(target) is source:
            return True
        if source.parameter and aside.is_reversed(pair.first, source) != aside.is_reversed(pair.second, target):
            return False
        if fill not in (0, 1) or not found.may_be_constant or _is_placed(pair, found, proof):
            return True
        # A lone 0 or 1 will do if no constant is left over that could be the source's stale value.
        is_telling = target.size > 1 or has_every_constant
        return is_telling and source.size == target.size and (recipe.is_copy or not target.role)

    if not pair.second.graph:
        return founds
    has_every_constant = all(any(proof.recipe.is_copy for proof in it.proofs) for it in founds if it.may_be_constant)
    return [found._replace(proofs=tuple(it for it in found.proofs if is_shown(found, it))) for found in founds]


def _is_placed(pair: Pair, found: Found, proof: Proof) -> bool:
    recipe, names = proof.recipe, pair.names
    # Nothing shows which piece belongs where, or that the model's code computes such a function.
    if not proof.is_oriented or any(isinstance(it, Cut | Join | Broadcast | Formula | Times) for it in recipe.chain()):
        return False
    named = {names.source(weight) for weight in found.layer.weights if weight is found.target or pair.uses[weight] == 1}
    stated = {names.module(found.layer), *(source.family for source in named if source)} - {""}
    for source in map(pair.first.weights.__getitem__, recipe.sources):
        if source is names.source(found.target):
            continue
        alike = [it for it in pair.first.siblings(source) if it.shape == source.shape and it not in names.named]
        has_rival = not recipe.find(Norm) and any(it.name not in recipe.sources for it in alike)
        if source.family not in stated or has_rival:
            return False
    return True


# Differences


def unexplained_targets(pair: Pair, founds: Sequence[Found], read: set[str]) -> Iterator[Unexplained]:
    """The targets that no recipe gives and that may be weights, each with the sources that should have given it."""
    first, told = pair.first, set()
    for found in founds:
        target, miss = found.target, found.miss
        if found.proofs or target in told or target.is_counter:
            continue
        named, layer = pair.names.source(target), found.layer.weights[0].name
        sources = miss.recipe.sources if miss else ()
        suspects = [it for it in sources if it not in read and not aside.reason(first, first.weights[it], pair.second)]
        if miss and not (
            suspects or named or miss.objection or (miss.remoteness <= NEAR and not found.may_be_constant)
        ):
            miss = None  # those sources have their place elsewhere
        if miss is None and named is None and found.may_be_constant:
            continue
        told.add(target)
        if miss:
            item = _difference(pair, target, miss.recipe, miss.objection)
            yield from (item._replace(a=name, layer=layer) for name in suspects or sources[:1])
        elif named:
            shapes = f"the shapes {named.shape} and {target.shape} differ"
            reason = "the values differ" if named.size == target.size else shapes
            yield Unexplained(named.name, target.name, reason, layer=layer)
        else:
            yield Unexplained(None, target.name, "only in the second", layer=layer)


def computed_scalars(pair: Pair, founds: Sequence[Found]) -> list[Weight]:
    """The scalars that no recipe gives and no programmer would write. An exporter may have computed them of weights."""
    explained = {found.target for found in founds if found.proofs}
    constants = dict.fromkeys(found.target for found in founds if found.may_be_constant)
    operands = (it for it in constants if it not in explained and aside.is_operand(pair.second, it))
    return [target for target in operands if not aside.is_round(pair.second, target)]


def _lacks_small_source(pair: Pair, founds: Sequence[Found]) -> bool:
    """Whether some tensor of few values has no sure place in the second side."""

    def is_sure(found: Found) -> bool:
        """A scalar that is matched by value alone may be what the exporter computed of the true one."""
        target = found.target
        if target.size > 1 or pair.names.source(target):
            return True
        return not (found.may_be_constant or target in pair.second.numbers or aside.is_loose(pair.second, target))

    placed = sources_read(list(filter(is_sure, founds)))
    placed -= {source.name for source in unread_parts(pair, founds)}
    small = (source for source in pair.sources if source.kind == "float" and 0 < source.size <= FEW_VALUES)
    unplaced = (source for source in small if source.name not in placed | pair.first.scale_parameters)
    return any(source.size == 1 or not aside.reason(pair.first, source, pair.second) for source in unplaced)


def _difference(pair: Pair, target: Weight, recipe: Move, objection: str) -> Unexplained:
    source = pair.first.weights[recipe.sources[0]]
    if not (target.tensor.codec.decodable and source.tensor.codec.decodable):
        return Unexplained(source.name, target.name, "the stored bytes differ, and cannot be decoded")
    compared = recipe.of.of if isinstance(recipe.of, Times) and objection else recipe.of
    found = worst(Move(compared, recipe.shape, recipe.transform).make(pair.first.named), pair.second.values(target))
    if found is None or (objection and compared is recipe.of):
        return Unexplained(source.name, target.name, objection or "the values differ")
    place = f" at {list(found.at)}" if found.at else ""
    tried = f" (tried: {recipe})" if recipe.steps() else ""
    reason = objection or f"the values differ: {found.found:.7g}{place}, not {found.expected:.7g}{tried}"
    return Unexplained(source.name, target.name, reason, found.gap.error, found.gap.relative)


def _layers_by_family(
    pair: Pair, founds: Sequence[Found], items: Sequence[Unexplained], unread: list[Weight]
) -> dict[str, str]:
    """For the modules of the first side that an unexplained layer comes from, the name of that layer."""
    layers = {item.b: item.layer for item in items}
    failed = [(found, layers[found.target.name]) for found in founds if found.target.name in layers]
    # A batch norm that fits no layer probably belongs to the one of its size that fits no norm, and so does a weight.
    by_size = {found.target.outputs: layer for found, layer in failed}
    families = {it.family: by_size[it.size] for it in unread if it.statistic and it.size in by_size}
    by_size = {found.target.size: layer for found, layer in failed if not (found.target.is_vector or found.miss)}
    families |= {it.family: by_size[it.size] for it in unread if it.size in by_size and not it.is_vector}
    families |= {family: layer for found, layer in failed for family in found.families}
    families |= {pair.first.weights[item.a].family: item.layer for item in items if item.a}
    return {family: layer for family, layer in families.items() if family}
