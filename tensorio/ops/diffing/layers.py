"""What the two sides say of their tensors before any value is compared: which form a layer, and where each belongs."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorio.adapter.graph import Graph, Operator, Use, decoding, moving
from tensorio.ops.diffing.sides import Side, Weight

_QUANTIZED = re.compile(r"_(quantized|Q\d)$")
"""What onnxruntime's quantizers append to the name of a weight."""
_FARTHEST = 8
"""How many operators back a tensor is sought."""
_MOST_BRANCHES = 4
"""The end of a name that more modules share, such as `dense`, does not tell which is meant."""


class Layer(NamedTuple):
    """Tensors that one operator reads together: a weight and its bias, the vectors of a norm, or any one tensor."""

    weights: tuple[Weight, ...]
    operator: Operator | None = None

    @property
    def module(self) -> str:
        return self.operator.module if self.operator else ""

    @property
    def bias(self) -> Weight | None:
        return self.weights[1] if len(self.weights) == 2 else None


def layers_of(side: Side, targets: Sequence[Weight]) -> list[Layer]:
    """By the graph if there is one, and otherwise by name. A tensor is in a layer for each operator that reads it."""
    wanted = set(targets)
    layers = list(_of_graph(side, side.graph, wanted) if side.graph else _of_names(side, wanted))
    placed = {weight for layer in layers for weight in layer.weights}
    return layers + [Layer((target,)) for target in targets if target not in placed]


def _of_names(side: Side, targets: set[Weight]) -> Iterator[Layer]:
    for family in side.families.values():
        members = sorted((weight for weight in family if weight in targets), key=lambda weight: weight.is_vector)
        if len(members) > 1 and members[1].is_vector:
            yield Layer(tuple(members))


def _of_graph(side: Side, graph: Graph, targets: set[Weight]) -> Iterator[Layer]:
    read: dict[int, list[tuple[int, Weight]]] = defaultdict(list)
    for target in targets:
        for operator, slot in graph.consumers(target.name, _prepares):
            read[id(operator)].append((slot, target))
    biases: set[tuple[int, Weight]] = set()
    for operator in graph.operators:
        groups: list[list[Weight]] = []
        for _, weight in sorted(read.get(id(operator), ()), key=lambda use: (use[0], use[1].name)):
            if (id(operator), weight) in biases:
                continue
            if weight.name in side.constants and not weight.role:
                yield Layer((weight,), operator)
            elif groups and weight.is_vector:
                groups[-1].append(weight)
            else:
                groups.append([weight])
        if len(groups) == 1 and len(groups[0]) == 1 and operator.kind.action != "add":
            for adder in _adders(graph, operator)[:1]:
                for bias in [it for _, it in read.get(id(adder), ()) if it.is_vector and it.size > 1][:1]:
                    groups[0].append(bias)
                    biases.add((id(adder), bias))
        yield from (Layer(tuple(group), operator) for group in groups)


def _prepares(use: Use) -> bool:
    """Whether an operator only decodes or rearranges a stored tensor for the one that computes with it."""
    return decoding(use) or (moving(use) and not use.kind.parameters and not use.operator.inputs)


def _adders(graph: Graph, operator: Operator) -> list[Operator]:
    """The operators that add to the result of one. Dynamic quantization first casts that, and multiplies it."""

    def rescales(use: Use) -> bool:
        return decoding(use) or (use.kind.action == "multiply" and not use.operator.weights)

    uses = [use for result in operator.outputs for use in graph.consumers(result, rescales)]
    return [use.operator for use in uses if use.kind.action == "add"]


def head_size(side: Side, layer: Layer, size: int, outputs: int) -> bool:
    """Whether a layer's `outputs` become queries in heads of a `size`, whose scores reach a softmax unscaled."""
    graph = side.graph
    if graph is None or layer.operator is None or size < 2 or outputs % size:
        return False
    numbers: set[float] = set()

    def keeps_scale(use: Use) -> bool:
        if moving(use):
            for slot, edge in enumerate(use.operator.operands):
                if slot in use.kind.settings and use.kind.action != "transpose":
                    numbers.update(_stored_numbers(graph, edge, _FARTHEST))
            if use.kind.action != "transpose":
                numbers.update(value for value in use.operator.attributes.values() if isinstance(value, int))
            return True
        if use.kind.action == "multiply":  # only dynamic quantization may, right after it has cast the product
            producer = graph.producer(use.operator.operand(use.slot))
            return bool(layer.weights[0].scaled and producer and producer.kind.decodes and not use.operator.weights)
        # The scores are scaled once, so only the queries may be, which come first.
        is_query = use.kind.action == "product" and use.slot == 0 and len(use.operator.inputs) == 2
        return is_query or use.kind.action == "add"

    ends = [use for result in layer.operator.outputs for use in graph.consumers(result, keeps_scale)]
    if not any(use.kind.action == "softmax" for use in ends):
        return False
    # A reshape states the size of a head or the number of heads. A single head needs none.
    return size in numbers or (outputs // size in numbers if size < outputs else not numbers)


def _stored_numbers(graph: Graph, edge: str | None, depth: int) -> Iterator[float]:
    """The numbers that a shape is put together from."""
    if (tensor := graph.source(edge)) and tensor.size <= _FARTHEST:
        yield from tensor.array().ravel().tolist()
    elif depth and (producer := graph.producer(edge)):
        for slot, operand in enumerate(producer.operands[:_FARTHEST]):
            if slot in producer.kind.rearranges:
                yield from _stored_numbers(graph, operand, depth // 2)


class Names:
    """The names of the second side as the first spells them. Either may have outer modules that the other lacks."""

    def __init__(self, first: Side, second: Side, layers: Sequence[Layer]) -> None:
        self._first = first
        weights = [(layer, weight) for layer in layers for weight in layer.weights]
        trained = [(layer, weight) for layer, weight in weights if weight.name not in second.constants]
        paths = {path for layer, weight in trained for path in (layer.module, weight.family) if path}
        # An operator's path lacks the modules that were passed over, as in `self.policy.net(x)`. A weight's does not.
        families = {weight.family for _, weight in trained if weight.family}
        self._prefixes = _prefixes(paths, set(first.families))
        if self._prefixes is None and families:
            self._prefixes = _prefixes(families, set(first.families))
        self._sources: dict[Weight, Weight] = {}
        for _, weight in weights:
            if weight.name in second.constants and first.differs_in_graph(second):  # exporters number their constants
                continue
            plain = _QUANTIZED.sub("", weight.name) if weight.scaled else weight.name
            plain = plain.removesuffix(".data") if second.graph else plain  # pnnx's `MemoryData` of a bare parameter
            names = weight.name, plain, self._translated(plain) if weight.family else ""
            if found := next((first.weights[name] for name in names if name in first.weights), None):
                self._sources[weight] = found
        self.named = set(self._sources.values())
        """The sources that have a target of their name."""

    def source(self, target: Weight) -> Weight | None:
        """The source of the same name. No recipe without it gives the target."""
        return self._sources.get(target)

    def module(self, layer: Layer) -> str:
        """The module that the graph says an operator came from, or "" if it does not."""
        return self._translated(layer.module)

    def family(self, target: Weight) -> str:
        return self._translated(target.family)

    def _translated(self, name: str) -> str:
        if self._prefixes is None or not name:
            return ""
        theirs, ours = self._prefixes
        return ours + name.removeprefix(theirs) if name.startswith(theirs) else ""

    def displaced(self, layer: Layer, source: Weight) -> Weight | None:
        """The tensor that a layer's own module has in the place of a source from another module."""
        module = self.module(layer)
        if not module or source.family == module:
            return None
        for _, end in list(_splits(source.name))[1:]:
            own = self._first.weights.get(f"{module}.{end}")
            if own and own.shape == source.shape and not source.name.startswith(f"{module}."):
                return own
        return None


def _prefixes(paths: set[str], families: set[str]) -> tuple[str, str] | None:
    """What the `paths` of the second side, or else the `families` of the first, have in front. None if unclear."""
    if paths <= families:
        return "", ""
    votes = Counter((start, "") for path in paths for start, end in _splits(path) if end in families)
    votes.update(("", start) for family in families for start, end in _splits(family) if start and end in paths)
    least = min(len(paths), len(families)) / 2
    return _winner(votes, least) or _winner(_exchanged_prefixes(paths, families), least)


def _exchanged_prefixes(paths: set[str], families: set[str]) -> Counter[tuple[str, str]]:
    """Votes for a wrapper that holds a model under another name than the checkpoint does, as `net.` for `bert.`."""
    starts = defaultdict(list)
    for family in families:
        for start, end in _splits(family):
            starts[end].append(start)
    return Counter(
        (theirs, ours)
        for path in paths
        for theirs, end in _splits(path)
        if len(starts[end]) <= _MOST_BRANCHES
        for ours in starts[end]
        if theirs.split(".")[-2:] != ours.split(".")[-2:]  # or else the longer end has voted
    )


def _winner(votes: Counter[tuple[str, str]], least: float) -> tuple[str, str] | None:
    ranked = [*votes.most_common(2), (None, 0), (None, 0)]
    (best, count), (_, runner_up) = ranked[:2]
    return best if count > runner_up and count >= least else None


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """For `a.b`: ("", "a.b") and ("a.", "b")."""
    starts = [0, *(match.end() for match in re.finditer(r"\.", name))]
    return ((name[:start], name[start:]) for start in starts)
