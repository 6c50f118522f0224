"""One side of a comparison: its tensors as weights, and what its names and its graph say about them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, ItemsView, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Scaled
from tensorio.adapter.graph import Graph, Operator
from tensorio.adapter.names import branch
from tensorio.files.ranges import File
from tensorio.files.source import SourceLike
from tensorio.model import Model
from tensorio.ops.arranging import (
    Adjustments,
    adjusted,
    as_named,
    comes_from_torch,
    placeholders,
    quantized_in,
    recorded_layout,
)
from tensorio.ops.diffing.values import ARITHMETIC, Precision, Values, precision_of
from tensorio.ops.opening import as_mapping, is_arrays, using
from tensorio.ops.renaming import Rules, new_names
from tensorio.schemas import fields
from tensorio.tensor import Tensor

Weights: TypeAlias = SourceLike | Model | Iterable[tuple[str, Any]]
"""A source, an open model, or names with arrays: as a mapping, or as pairs."""

SMALL = 1 << 12
"""A tensor of no more values is read once and kept."""
_MOST_KEPT = 1 << 28
"""The bytes of larger tensors that one side keeps while a search may need them again."""
_LARGEST_FAMILY = 64
"""More tensors than this under one prefix are a list, not the parameters of one layer."""
_BOUNDLESS = 1e30
"""A larger value is a mask or an open bound, and no result of arithmetic."""
_STATISTIC = re.compile(r"(?:running|moving)_(mean|var)|(mean|var)(?:iance|_data)?$")


class Weight:
    """A tensor, with integers that have a scale standing for their real values."""

    def __init__(self, stored: Tensor, scaled: Scaled | None = None) -> None:
        self.stored = stored
        self.scaled = scaled
        self.tensor = scaled.values.renamed(stored.name) if scaled else stored
        self.tensor.role = stored.role if len(self.tensor.shape) == len(stored.shape) else None
        self.name, self.shape, self.size, self.role = stored.name, self.tensor.shape, self.tensor.size, self.tensor.role
        self.kind = codecs.kind_of(self.tensor.codec.dtype_name) if self.tensor.codec.decodable else ""
        self.is_vector = max(self.shape, default=1) == self.size
        self.family, self._leaf = _split(self.name)
        """What its name shares with the other tensors of its module, and the rest."""
        self.is_recomputed = False
        """Whether it is as far off as a few operations in float32 make it: folded by another exporter, or printed."""

    @property
    def gates(self) -> str:
        return self.role.gates if self.role else ""

    @property
    def outputs(self) -> int:
        """How many channels the layer gives whose weight it is, or 0 if it is no layer's weight."""
        if self.role is None or self.role.kind == "other":
            return 0
        sizes = dict(zip(self.role.axes, self.shape, strict=True))
        if "multiplier" in sizes:
            return sizes["multiplier"] * sizes.get("in", 1)
        is_per_group = self.role.kind == "transposed" and self.role.axes[0] == "in"
        return sizes.get("out", 0) * (self.role.groups if is_per_group else 1)

    # What frameworks' names say

    @property
    def statistic(self) -> str:
        """For a statistic of a batch norm, "mean" or "var"."""
        named = _STATISTIC.match(self._leaf)
        return named[1] or named[2] if named else ""

    @property
    def is_bias(self) -> bool:
        return self._leaf == "b" or "bias" in self._leaf or "beta" in self._leaf

    @property
    def is_kernel(self) -> bool:
        """Whether it is the main parameter of a layer or a norm."""
        return self._leaf.startswith(("weight", "kernel", "gamma", "original"))

    @property
    def parameter(self) -> str:
        """For a vector of a layer or a norm: bias, scale, mean or variance."""
        if not self.is_vector:
            return ""
        if self.statistic:
            return "mean" if self.statistic == "mean" else "variance"
        return "bias" if self.is_bias else "scale" if self.is_kernel and len(self.shape) == 1 else ""

    @property
    def is_counter(self) -> bool:
        return self.size == 1 and self.name.endswith("num_batches_tracked")

    # Values

    def read(self) -> Values:
        tensor = self.tensor
        if not tensor.codec.decodable:  # its bytes are all that can be compared, and only with their like
            record = np.empty((), object)
            record[()] = tensor.encoding, tensor.shape, bytes(tensor.payload)
            return Values(np.broadcast_to(record, ()), Precision())
        array, step = tensor.array(), self.scaled.step() if self.scaled else None
        if step is not None and np.any(step == 1):  # the scale that quantizers give zeros, which are exact
            step = np.where((step == 1) & (array == 0), np.float32(0), step)
        values = Values.stored(array, tensor.codec, step)
        if self.is_recomputed and values.slack is None:
            # A folded bias is a difference, so its error goes with the size of the terms and not with its own.
            sizes = np.abs(values.numbers())
            slack = sizes.max(initial=0, where=sizes < _BOUNDLESS) * (2 * ARITHMETIC) if self.is_vector else None
            return Values(values.array, values.precision._replace(relative=2 * ARITHMETIC), slack)
        return values

    @property
    def reads_parts(self) -> bool:
        return bool(self.kind and self.tensor.codec.unit and not (self.scaled or self.is_recomputed))

    def read_part(self, start: int, count: int) -> Values:
        """At least `count` values from `start`, or as many as there are. `start` is a multiple of any block."""
        codec = self.tensor.codec
        assert codec.unit
        count = min(count + -count % codec.unit[0], self.size - start)
        return Values.stored(self.tensor.part(start, count), codec)


class Side:
    """`model` is where the tensors come from, unless they are plain arrays.

    There, they lie in the branch `select`, and `rename` has not been applied.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        model: Model | None = None,
        select: str | None = None,
        rename: Rules | None = None,
    ) -> None:
        self.model = model
        quantized = as_named(quantized_in(model), select, rename) if model is not None else {}
        scales = {name: item for name, item in quantized.items() if not item.refusal}
        self.undecodable = {name: item.refusal for name, item in quantized.items() if item.refusal}
        """The codes whose values cannot be known, and why. As weights they are the bare codes."""
        self.weights = {tensor.name: Weight(tensor, scales.get(tensor.name)) for tensor in tensors}
        self.scale_parameters = {name for item in scales.values() for name in item.parameters}
        self.graph: Graph | None = None
        self.constants: set[str] = set()
        if model is not None and not model.binding.parsed.weights_only and select is None:
            format, parsed = model.binding.format, model.binding.parsed
            self.graph = parsed.graph if parsed.graph.operators else None
            self.constants = set(format.constants(parsed))
        self.is_remote = model is not None and model.binding.source.store is not None
        self._small: dict[Weight, Values] = {}
        self._large: dict[Weight, Values] = {}
        self._kept = 0
        self._fills: dict[Weight, float | None] = {}

    def keep_integers(self, other: Side) -> None:
        """Take quantized tensors as the other side has them: as bare integers, or under their unquantized names."""
        if not any(weight.scaled for weight in self.weights.values()):
            return
        set_apart = other.scale_parameters | other.constants
        bare = [weight for weight in other.weights.values() if not (weight.scaled or weight.name in set_apart)]
        forms = {_form(weight.stored) for weight in bare if weight.name not in self.weights}
        named = {weight.name: _form(weight.stored) for weight in bare}
        for weight in list(self.weights.values()):
            form = _form(weight.stored)
            if weight.scaled and (named.get(weight.name) == form if weight.name in other.weights else form in forms):
                self.weights[weight.name] = Weight(weight.stored)
                self.scale_parameters -= set(weight.scaled.parameters)
            elif weight.scaled and weight.name not in other.weights and weight.scaled.values.name in other.weights:
                name = weight.scaled.values.name  # such as `fc.weight` for `fc.qweight`
                self.weights[name] = Weight(self.weights.pop(weight.name).stored.renamed(name), weight.scaled)

    def compared_with(self, other: Side) -> list[Weight]:
        """The weights. A scale is part of its quantized tensor, and counts on its own only beside one just like it."""

        def has_counterpart(scale: Weight) -> bool:
            same_name = other.weights.get(scale.name)
            return same_name is not None and same_name.shape == scale.shape and not self.differs_in_graph(other)

        return [it for it in self.weights.values() if it.name not in self.scale_parameters or has_counterpart(it)]

    # Values

    def values(self, weight: Weight) -> Values:
        values = self._small.get(weight) or self._large.get(weight)
        if values is None:
            values = weight.read()
            if weight.size <= SMALL:
                self._small[weight] = values
            else:
                while self._large and self._kept + values.array.nbytes > _MOST_KEPT:
                    self.release(next(iter(self._large)))
                self._large[weight] = values
                self._kept += values.array.nbytes
        return values

    def named(self, name: str) -> Values:
        return self.values(self.weights[name])

    def release(self, weight: Weight) -> None:
        """Let go of values that are unlikely to be needed again."""
        if values := self._large.pop(weight, None):
            self._kept -= values.array.nbytes

    def reading(self, weights: Iterable[Weight]) -> AbstractContextManager[None]:
        """For a pass that reads these weights in turn: have remote ones fetched ahead."""
        if self.model is None:
            return nullcontext()
        unread = (weight for weight in weights if weight not in self._small and weight not in self._large)
        return self.model.binding.source.scheduled((weight.stored.payload for weight in unread), small_first=False)

    def fetch_heads(self, weights: Iterable[Weight], count: int) -> None:
        """Have what `head` reads of remote weights fetched together."""
        if not self.is_remote:
            return
        ranges: dict[File, list[tuple[int, int]]] = defaultdict(list)
        for weight in weights:
            payload, codec = weight.stored.payload, weight.stored.codec
            if isinstance(payload, fields.Region) and isinstance(payload.file, File) and codec.unit:
                size = len(payload) if weight.size <= SMALL else codec.size(count + -count % codec.unit[0])
                ranges[payload.file].append((payload.start, payload.start + size))
        for file, wanted in ranges.items():
            file.prefetch(wanted)

    def head(self, weight: Weight, count: int) -> Values:
        """The first values, for which a large tensor need not be read."""
        is_unread = weight.size > SMALL and weight not in self._large
        values = weight.read_part(0, count) if is_unread and weight.reads_parts else self.values(weight)
        return values.viewed(lambda array: array.flat[:count])

    def fill(self, weight: Weight) -> float | None:
        """The one value of a tensor that is a scalar, or the same throughout."""
        if weight not in self._fills:
            self._fills[weight] = None
            if weight.size and weight.kind not in ("", "complex"):
                head = self.head(weight, 8).array
                if (head == head[0]).all() and (self.values(weight).array == head[0]).all():
                    self._fills[weight] = float(head[0])
        return self._fills[weight]

    def share(self, weights: Collection[Weight]) -> float:
        """The relative precision of the coarsest of some weights."""
        return max((precision_of(weight.tensor.codec).share for weight in weights), default=0.0)

    @cached_property
    def extents(self) -> set[int]:
        """The lengths of all axes."""
        return {extent for weight in self.weights.values() for extent in weight.shape}

    # Names and graph

    @cached_property
    def families(self) -> dict[str, list[Weight]]:
        members = defaultdict(list)
        for weight in self.weights.values():
            members[weight.family].append(weight)
        return {family: weights for family, weights in members.items() if family and len(weights) <= _LARGEST_FAMILY}

    def siblings(self, weight: Weight) -> list[Weight]:
        """The other tensors of the same module, going by their names."""
        return [other for other in self.families.get(weight.family, ()) if other is not weight]

    @cached_property
    def numbers(self) -> dict[Weight, Operator]:
        """The floats among the operators' settings, where an exporter may have put a weight of one value."""
        found = {}
        for operator in self.graph.operators if self.graph else ():
            for place, number in enumerate(operator.numbers):
                scalar = Weight(Tensor.of(f"{operator.name}[{place}]", np.float32(number)))
                scalar.is_recomputed = True
                found[scalar] = operator
        return found

    @cached_property
    def has_modules(self) -> bool:
        """Whether the graph says which of PyTorch's modules its operators come from."""
        return self.graph is not None and any(operator.module for operator in self.graph.operators)

    @cached_property
    def is_named_by_torch(self) -> bool:
        """onnxruntime's optimizer drops the modules that PyTorch's default exporter records, but keeps its names."""
        operators = self.graph.operators if self.graph else ()
        has_names = any(operator.name.startswith("node_") for operator in operators)
        return self.has_modules or has_names or (bool(operators) and any("onnx::" in name for name in self.weights))

    def differs_in_graph(self, other: Side) -> bool:
        """Whether both have graphs and those differ, as two exporters' do. A change of precision only adds casts."""
        return bool(self.graph and other.graph) and self._outline != other._outline

    @cached_property
    def _outline(self) -> int:
        operators = self.graph.operators if self.graph else ()
        return hash(tuple((operator.name, operator.type) for operator in operators if not operator.kind.decodes))

    @cached_property
    def layout(self) -> str | None:
        """ "torch" if the file records that it was put in that layout, or "modules" if PyTorch wrote it."""
        if self.model is None:
            return None
        return recorded_layout(self.model) or ("modules" if comes_from_torch(self.model) else None)


class Listing(NamedTuple):
    """What a `Side` is made of."""

    tensors: list[Tensor]
    model: Model | None
    select: str | None
    rename: Rules | None = None


def listings_of(
    stack: ExitStack,
    sources: Sequence[Weights],
    select: str | None,
    options: Mapping[str, Any],
    adjustments: Adjustments,
    renames_all: bool = False,
) -> list[Listing]:
    """Open sources until `stack` closes. `select` is taken from each that has such a branch, and one must.

    The first is adjusted. With `renames_all`, each rule to rename applies to whichever sources it matches.
    """
    opened = [_opened(stack, source, options) for source in sources]
    prefix = "" if select is None else select.removesuffix(".") + "."
    nested = [bool(prefix) and any(tensor.name.startswith(prefix) for tensor in tensors) for tensors, _ in opened]
    if not any(nested):
        branch(opened[0][0], select)  # which says what branches there are
    listings = [
        Listing(branch(tensors, select), model, select) if is_nested else Listing(tensors, model, None)
        for (tensors, model), is_nested in zip(opened, nested, strict=True)
    ]
    if renames_all:  # for the error, if a rule matches nowhere
        new_names((tensor.name for listing in listings for tensor in listing.tensors), adjustments.rename)
    for number, listing in enumerate(listings if renames_all else listings[:1]):
        own = Adjustments(adjustments.rename) if number else adjustments
        tensors = adjusted(listing.tensors, listing.model, own, every_rule=not renames_all)
        listings[number] = listing._replace(tensors=tensors, rename=own.rename)
    return listings


def _opened(stack: ExitStack, source: Any, options: Mapping[str, Any]) -> tuple[list[Tensor], Model | None]:
    if isinstance(source, list | tuple | ItemsView | Iterator) and not hasattr(source, "read"):  # a file iterates too
        source = as_mapping(source)
    if is_arrays(source):
        return [Tensor.of(*item) for item in source.items()], None
    model = stack.enter_context(using(source, **options))
    return [*model.tensors.values(), *placeholders(model.binding.parsed.valueless())], model


def _form(tensor: Tensor) -> tuple[int, str]:
    return tensor.size, tensor.codec.dtype_name


def modules_around(name: str) -> list[str]:
    """For `a.b.weight`: `a` and `a.b`."""
    steps = name.replace("/", ".").split(".")
    return [".".join(steps[:count]) for count in range(1, len(steps))]


def _split(name: str) -> tuple[str, str]:
    # PyTorch keeps the parts of a weight under weight norm two levels below its layer.
    family, _, last = name.replace(".parametrizations.weight.", ".").replace("/", ".").rpartition(".")
    return family, last
