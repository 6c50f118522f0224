"""Targets that an exporter computed value by value from one tensor, such as `sqrt(variance + 1e-8)`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from tensorio.codecs import Array
from tensorio.ops.diffing.index import Marks
from tensorio.ops.diffing.pair import Pair
from tensorio.ops.diffing.recipes import Move, Read, Recipe, reshaped
from tensorio.ops.diffing.sides import Weight
from tensorio.ops.diffing.values import ARITHMETIC, Precision, Values

_PLAIN: dict[str, Callable[[Array, float], Array]] = {
    "exp(x)": lambda x, _: np.exp(x),
    "exp(2x)": lambda x, _: np.exp(2 * x),
    "-exp(x)": lambda x, _: -np.exp(x),
    "1 + x": lambda x, _: 1 + x,
    "1 - x": lambda x, _: 1 - x,
}
_DIVISORS: dict[str, Callable[[Array, float], Array]] = {
    "sqrt(x + e)": lambda x, e: np.sqrt(x + e),
    "1 / sqrt(x + e)": lambda x, e: 1 / np.sqrt(x + e),
    "sqrt(x) + e": lambda x, e: np.sqrt(x) + e,
    "1 / (sqrt(x) + e)": lambda x, e: 1 / (np.sqrt(x) + e),
    "x + e": lambda x, e: x + e,
    "1 / (x + e)": lambda x, e: 1 / (x + e),
}
"""What a normalizer makes of a variance or a deviation `x`. That may first be divided by a count of steps."""
_FUNCTIONS = _PLAIN | _DIVISORS
_EPSILONS = (0.0, 1e-8, 1e-5, 1e-6, 1e-7, 1e-4, 1e-3, 1e-2)
_SAMPLE = 3
_MOST_COUNTS = 32
_MOST_SOURCES = 512
"""Among how many tensors of one size a source is sought, unless the graph names its module."""


@dataclass(frozen=True)
class Formula(Recipe):
    text: str
    name: str
    epsilon: float = 0.0
    count: str | None = None
    """A scalar that the tensor is divided by first."""

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.name,) if self.count is None else (self.name, self.count)

    def make(self, read: Read) -> Values:
        return self.applied(read(self.name), read)

    def applied(self, values: Values, read: Read) -> Values:
        function, count = _FUNCTIONS[self.text], read(self.count).vector()[0] if self.count else 1.0
        x = values.numbers().astype(np.float64)
        result = function(x / count, self.epsilon)
        # The source's own rounding is carried through the function.
        slack = np.abs(function((x + values.reach()) / count, self.epsilon) - result)
        return Values(np.asarray(result), Precision(relative=ARITHMETIC), np.nan_to_num(slack))

    def steps(self) -> list[str]:
        text = self.text.replace(" + e", f" + {self.epsilon:g}" if self.epsilon else "")
        return [f"compute {text}" + (f", of x divided by {self.count}" if self.count else "")]


class Formulas:
    """`spare` are the sources that no target is a copy of."""

    def __init__(self, pair: Pair, spare: Iterable[Weight]) -> None:
        self._pair, self._spare = pair, set(spare)
        self._by_size: dict[int, list[Weight]] = defaultdict(list)
        self._tables: dict[tuple[Weight, ...], tuple[list[Formula], Marks]] = {}
        # The export may also hold a source as it is, as a policy does both `log_std` and its exponential.
        for source in sorted(pair.sources, key=lambda source: source not in self._spare):
            if source.kind == "float" and source.name not in pair.first.constants:
                self._by_size[source.size].append(source)
        self._counts = [source for source in pair.sources if source in self._spare and _is_count(source)]

    def of(self, values: Values, families: Iterable[str]) -> Iterator[Move]:
        """The formulas that fit the first few of some values."""
        first, size = self._pair.first, values.array.size
        own = [source for family in families for source in first.families.get(family, ())]
        everywhere = self._by_size.get(size, [])
        found = Marks.of(values.viewed(lambda array: array.flat[:_SAMPLE]))
        sources = everywhere if len(everywhere) <= _MOST_SOURCES else [it for it in own if it.size == size]
        if not sources:
            return
        formulas, table = self._table(tuple(sources))
        fitting = [formulas[row] for row in np.flatnonzero(table.fit(found, self._pair.atol).all(axis=1))]
        # Near 1, a root is much like a copy. A tensor that starts as its source does is a copy, right or spoiled.
        heads = {it.name: Marks.of(first.head(first.weights[it.name], _SAMPLE)) for it in fitting}
        fitting = [it for it in fitting if not heads[it.name].fit(found, self._pair.atol).all()]
        for formula in [it for it in fitting if first.weights[it.name] in own] or fitting:
            yield reshaped(formula, first.weights[formula.name].shape, values.array.shape)

    def _table(self, sources: tuple[Weight, ...]) -> tuple[list[Formula], Marks]:
        """Every formula of some sources, and the first values that each gives."""
        if sources not in self._tables:
            first = self._pair.first
            first.fetch_heads(sources, _SAMPLE)
            heads = Marks.stacked(Marks.of(first.head(source, _SAMPLE)) for source in sources)
            table = Values(heads.values, Precision(), heads.reach)
            is_divisor = (heads.values >= 0).all(axis=1)
            is_held = np.array([source not in self._spare for source in sources])
            families = [source.family for source in sources]
            counts = [None, *(count.name for count in self._counts if count.family in families)][:_MOST_COUNTS]
            # Zeros stay zeros whatever divides them, and a scalar divided by itself is 1.
            shows_count = (heads.values > 0).any(axis=1) & (sources[0].size > 1)
            kinds: list[tuple[str, float, str | None]] = [(text, 0.0, None) for text in _PLAIN]
            kinds += [(text, epsilon, count) for count in counts for text in _DIVISORS for epsilon in _EPSILONS]
            formulas, parts = [], []
            for text, epsilon, count in kinds:
                if not epsilon and (text in ("sqrt(x) + e", "1 / (sqrt(x) + e)") or (text == "x + e" and not count)):
                    continue  # the same as another formula, or as a copy
                has_count = count is None or shows_count & np.equal(families, first.weights[count].family)
                if text == "x + e" and not self._pair.second.graph:
                    continue  # between bare arrays, that is a difference
                # A blend holds `x` too. On its own, `1 - x` may as well be `1 + x` of a tensor with the wrong sign.
                is_usable = is_held if text == "1 - x" else is_divisor | (text in _PLAIN)
                rows = np.flatnonzero(is_usable & has_count)
                parts.append(Marks.of(Formula(text, "", epsilon, count).applied(table, first.named)).at(rows))
                formulas += [Formula(text, sources[row].name, epsilon, count) for row in rows]
            self._tables[sources] = formulas, Marks(*map(np.concatenate, zip(*parts, strict=True)))
        return self._tables[sources]


def _is_count(source: Weight) -> bool:
    return source.size == 1 and source.kind in ("int", "float") and not source.is_counter
