"""What `diff` returns, and how a finished search turns into it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from tensorio.adapter.roles import Transform
from tensorio.ops.diffing import aside
from tensorio.ops.diffing.ledger import Ledger, Miss
from tensorio.ops.diffing.proof import worst
from tensorio.ops.diffing.recipes import Cut, Move, Times
from tensorio.ops.diffing.sides import Side, Weight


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


class Unexplained(NamedTuple):
    """A tensor on one side only, the other name being None, or two that belong together but differ."""

    a: str | None
    b: str | None
    reason: str
    error: float | None = None
    """The largest difference, if the two can be compared value by value."""
    relative: float | None = None


class SetAside(NamedTuple):
    """A tensor of one side that needs no match. The other name is None."""

    a: str | None
    b: str | None
    reason: str


class Difference(NamedTuple):
    """What `diff` found, in the order of the first model's tensors."""

    matches: list[Match]
    unexplained: list[Unexplained]
    set_aside: list[SetAside]

    @property
    def same(self) -> bool:
        """Whether each weight has its match."""
        return not self.unexplained


def words(recipe: Move) -> str:
    return "; ".join(recipe.steps()) or "none"


def collected(ledger: Ledger, equals: dict[Weight, Weight], subset: bool) -> Difference:
    """`equals` has the unused sources that equal a used one."""
    first, second = ledger.first, ledger.second
    result = Difference([], [], [])
    for target, proofs in ledger.proofs.items():
        for recipe, gap in proofs:
            sources = recipe.sources
            result.matches.append(
                Match(sources[0], target.name, recipe.transform, gap.error, gap.relative, words(recipe), sources)
            )
    by_source = {name: match for match in result.matches for name in match.sources} if equals else {}
    for source, equal in equals.items():
        told = f"equal to {equal.name}, and stored once"
        result.matches.append(by_source[equal.name]._replace(a=source.name, recipe=told, sources=(source.name,)))
    accounted = ledger.used | {source.name for source in equals}
    for target in second.weights.values():
        if target in ledger.proofs:
            continue
        miss, namesake = ledger.misses.get(target), ledger.namesake(target)
        is_disputed = namesake or (miss and not accounted.issuperset(miss.recipe.sources))
        may_go = not is_disputed or aside.is_counter(target) or target.name in second.scale_parameters
        if may_go and (reason := aside.reason(second, target, first)):
            result.set_aside.append(SetAside(None, target.name, reason))
        else:
            result.unexplained.extend(_differences(ledger, target, miss, namesake))
    accounted |= {item.a for item in result.unexplained if item.a is not None}
    for source in first.weights.values():
        if source.name in accounted:
            continue
        if reason := aside.reason(first, source, second) or ("not in the second" if subset else None):
            result.set_aside.append(SetAside(source.name, None, reason))
        else:
            result.unexplained.append(Unexplained(source.name, None, "only in the first"))
    if not subset:
        result.unexplained.extend(_left_over(ledger, accounted))
    return in_order_of(first, result)


def in_order_of(first: Side, result: Difference) -> Difference:
    places = {name: place for place, name in enumerate(first.weights)}
    result.matches.sort(key=lambda match: places[match.a])
    result.unexplained.sort(key=lambda item: math.inf if item.a is None else places[item.a])
    return result


def _differences(ledger: Ledger, target: Weight, miss: Miss | None, namesake: Weight | None) -> list[Unexplained]:
    if miss is None and namesake is None:
        return [Unexplained(None, target.name, "only in the second")]
    if miss is None:
        assert namesake
        reason = (
            "the values differ"
            if namesake.size == target.size
            else f"the shapes {namesake.shape} and {target.shape} differ"
        )
        return [Unexplained(namesake.name, target.name, reason)]
    sources = miss.recipe.sources
    suspects = [name for name in sources if name not in ledger.used] or sources[:1]
    if not (target.tensor.codec.decodable and ledger.first.weights[sources[0]].tensor.codec.decodable):
        return [Unexplained(sources[0], target.name, "the stored bytes differ, and cannot be decoded")]
    found = worst(miss.recipe.make(ledger.first.named), ledger.second.values(target))
    if found is None or (not miss.remoteness and ledger.gap(target, miss.recipe) is not None):
        return [Unexplained(name, target.name, miss.reason) for name in suspects]
    place = f" at {list(found.at)}" if found.at else ""
    tried = f" (tried: {words(miss.recipe)})" if miss.recipe.steps() else ""
    reason = f"{miss.reason}: {found.found:.7g}{place}, not {found.expected:.7g}{tried}"
    return [Unexplained(name, target.name, reason, found.gap.error, found.gap.relative) for name in suspects]


def _left_over(ledger: Ledger, accounted: set[str]) -> Iterator[Unexplained]:
    """The sources that were split, and of which some part is in no target."""
    cuts: dict[str, list[tuple[Cut, Weight]]] = defaultdict(list)
    whole: set[str] = set()
    recipes = [(proof.recipe, target) for target, proofs in ledger.proofs.items() for proof in proofs]
    recipes += [(miss.recipe, target) for target, miss in ledger.misses.items() if target not in ledger.proofs]
    for recipe, target in recipes:
        step = recipe.of.of if isinstance(recipe.of, Times) else recipe.of
        if isinstance(step, Cut):
            cuts[recipe.sources[0]].append((step, target))
        else:
            whole.update(recipe.sources)
    for name in cuts.keys() & accounted - whole:
        source, first = ledger.first.weights[name], cuts[name][0][0]
        covered = {n for cut, _ in cuts[name] if cut.axis == first.axis for n in range(cut.start, cut.stop)}
        missing = [n for n in range(source.shape[first.axis]) if n not in covered]
        # A graph that was exported for one length of input holds only part of a table of positions.
        is_table = ledger.second.has_graph and not source.is_vector and not any(target.role for _, target in cuts[name])
        if missing and not is_table and ledger.first.values(source).array.take(missing, first.axis).any():
            yield Unexplained(
                name, None, f"part of it, from {missing[0]} along axis {first.axis}, is only in the first"
            )
