"""A model's graph, and what it says of the tensors that it reads. A format gives the operators and facts about each.

An edge has one name in the whole model. That of a stored tensor is the tensor's name.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tensorio import codecs
from tensorio.adapter.names import unique_names
from tensorio.codecs import Array
from tensorio.tensor import FEW, Role, Tensor

K = TypeVar("K", bound=Hashable)

EVERY_SLOT = range(1 << 31)
AFTER_FIRST = EVERY_SLOT[1:]
VECTOR = Role("other", ("out",))
MATRIX = Role("dense", ("out", "in"))
TABLE = Role("other", ("rows", "columns"))

NEUTRAL = {"bias": 0, "scale": 1, "mean": 0, "variance": 1}
"""The value with which a parameter has no effect."""

_NOTHING: Mapping[Any, Any] = MappingProxyType({})
_TORCH_NAMES = {"bias": "bias", "mean": "running_mean", "variance": "running_var"}
_MASKED = -1e4
"""Added to a score, this or anything lower takes it out of a softmax."""
_FARTHEST = 64
"""How many edges a tensor is followed through. It bounds the time that a hostile graph can take."""


class Parameter(NamedTuple):
    """An operand that training sets."""

    name: str
    """weight, bias, table (an embedding), slope, recurrent (a matrix), or a norm's scale, mean or variance."""
    role: Role | Callable[[Operator, int], Role | None] | None = None
    """Or a function of the operator and the tensor's rank. A tensor that is used where this is None has no role."""


BIAS = Parameter("bias", VECTOR)
NORM = {slot: Parameter(name, VECTOR) for slot, name in enumerate(("scale", "bias", "mean", "variance"), 1)}


class OperatorKind(NamedTuple):
    """The facts about one type of operator. A slot is the index of an operand."""

    parameters: Mapping[int, Parameter] = _NOTHING
    action: str = ""
    """add, multiply, product (of matrices), transpose (by the attribute `perm`), widen (to float32), softmax,
    attention or periodic (a sine or cosine). Empty for any other."""
    decodes: bool = False
    """Whether its result is its first operand, perhaps in another encoding. The other operands are scales."""
    rearranges: Container[int] = ()
    """The slots whose values are in its result, in other places."""
    settings: Container[int] = ()
    """The slots that say how to work, as attributes would: shapes, axes, indices, bounds."""
    exact: Container[int] = ()
    """Further slots where rounding can make the result jump."""
    takes_infinity: bool = False
    """Whether infinity or NaN is a bound or a filler to it."""

    @property
    def weight_slot(self) -> int | None:
        """Where a convolution or a dense layer has its weight."""
        return next((slot for slot, found in self.parameters.items() if found.name == "weight" and found.role), None)


UNKNOWN = OperatorKind()
DECODES = OperatorKind(decodes=True)
MOVES = OperatorKind(rearranges=(0,), settings=AFTER_FIRST)
JOINS = OperatorKind(rearranges=EVERY_SLOT)
ADDS = OperatorKind(action="add")
MULTIPLIES = OperatorKind(action="multiply")
SOFTMAX = OperatorKind(action="softmax")
PERIODIC = OperatorKind(action="periodic", exact=EVERY_SLOT)
ROUNDS = OperatorKind(exact=EVERY_SLOT)
COMPARES = OperatorKind(exact=EVERY_SLOT, takes_infinity=True)
SELECTS = OperatorKind(takes_infinity=True)
BOUNDS = OperatorKind(settings=AFTER_FIRST, takes_infinity=True)
"""For an operator that clips to its other operands, or fills with them."""


def kinds(rows: Mapping[str, OperatorKind]) -> dict[str, OperatorKind]:
    """A format's table of facts. Each key of `rows` is one or more types, with spaces between."""
    return {type: kind for types, kind in rows.items() for type in types.split()}


def edge_names(results: Mapping[K, str], tensors: Collection[str]) -> dict[K, str]:
    """Names for results that differ from each other and from those of the tensors."""
    names = unique_names([*tensors, *results.values()])
    return dict(zip(results, names[len(tensors) :], strict=True))


class Operator(NamedTuple):
    """One step of a model's graph."""

    name: str
    type: str
    inputs: Sequence[str]
    """The results that it reads, weights aside."""
    outputs: Sequence[str]
    weights: Sequence[str]
    """The names of the tensors that it reads, as they are or decoded."""
    numbers: Sequence[float] = ()
    """The floats among its own settings, where an exporter may have put a weight of one value."""
    module: str = ""
    """The path of the PyTorch module that it was exported from, such as `layers.0.query`, if the model says."""
    operands: Sequence[str | None] = ()
    """The edge in each slot, or None where one is left out."""
    attributes: Mapping[str, Any] = _NOTHING
    kind: OperatorKind = UNKNOWN
    site: Any = None
    """The format's own note of where it is described."""
    call: str = ""
    """The function of PyTorch that it stands for, if the model says. That of a fused operator is the last one."""

    @classmethod
    def of(
        cls, name: str, type: str, operands: Sequence[str | None], outputs: Sequence[str], **others: Any
    ) -> Operator:
        """An operator for a `Graph`, which sorts the operands into `inputs` and `weights`."""
        return cls(name, type, [], outputs, [], operands=operands, **others)

    def operand(self, slot: int | None) -> str | None:
        return self.operands[slot] if slot is not None and slot < len(self.operands) else None


class Use(NamedTuple):
    """An operator, and the slot in which it reads an edge."""

    operator: Operator
    slot: int

    @property
    def kind(self) -> OperatorKind:
        return self.operator.kind


Through: TypeAlias = Callable[[Use], bool]
"""Whether to follow an edge on to the results of an operator that reads it."""


def decoding(use: Use) -> bool:
    return use.kind.decodes and use.slot == 0


def moving(use: Use) -> bool:
    return decoding(use) or use.slot in use.kind.rearranges


class Graph:
    """The operators of a model, in file order. `inputs` and `outputs` are the edges that a caller sets and sees."""

    def __init__(
        self,
        operators: Iterable[Operator],
        tensors: Mapping[str, Tensor],
        inputs: Collection[str] = (),
        outputs: Collection[str] = (),
    ) -> None:
        self.tensors = tensors
        self.inputs = frozenset(inputs)
        self.outputs = frozenset(outputs)
        self.operators = list(operators)
        self._producers: dict[str, int] = {}
        for index, operator in enumerate(self.operators):
            for result in operator.outputs:
                self._producers.setdefault(result, index)
        self._uses: dict[str, list[Use]] = defaultdict(list)
        self.operators = [self._completed(operator) for operator in self.operators]
        for operator in self.operators:
            for slot, edge in enumerate(operator.operands):
                if edge is not None:
                    self._uses[edge].append(Use(operator, slot))

    def _completed(self, operator: Operator) -> Operator:
        if not operator.operands:
            return operator._replace(operands=(*operator.inputs, *operator.weights))
        sources = [(edge, self.source(edge)) for edge in operator.operands if edge is not None]
        return operator._replace(
            inputs=[edge for edge, tensor in sources if tensor is None],
            weights=[tensor.name for _, tensor in sources if tensor is not None],
        )

    # Edges

    def producer(self, edge: str | None) -> Operator | None:
        return self.operators[self._producers[edge]] if edge in self._producers else None

    def uses(self, edge: str) -> Sequence[Use]:
        """The operators that read the edge itself."""
        return self._uses.get(edge, ())

    def consumers(self, edge: str, through: Through = decoding) -> list[Use]:
        """The operators that read an edge, or what the operators that it passes `through` make of it."""
        reached, found = [edge], []
        for current in reached:
            for use in self.uses(current):
                if through(use) and len(reached) < _FARTHEST:
                    reached += [result for result in use.operator.outputs[:_FARTHEST] if result not in reached]
                else:
                    found.append(use)
        return found

    def source(self, edge: str | None) -> Tensor | None:
        """The stored tensor that an edge is, in the same or another encoding."""
        for _ in range(_FARTHEST):
            if edge is not None and edge in self.tensors:
                return self.tensors[edge]
            producer = self.producer(edge)
            if producer is None or not producer.kind.decodes:
                break
            edge = producer.operand(0)
        return None

    def needs_no_input(self, operator: Operator) -> bool:
        """Whether an operator computes with stored tensors alone."""
        return self._from_stored.issuperset(operator.inputs)

    @cached_property
    def _from_stored(self) -> set[str]:
        results: set[str] = set()
        for operator in self.operators:
            if results.issuperset(operator.inputs):
                results.update(set(operator.outputs) - self.inputs)
        return results

    def dangling(self, in_order: bool = False) -> Iterator[Use]:
        """The uses of edges that nothing produces or, `in_order`, that no earlier operator does."""
        for index, operator in enumerate(self.operators):
            last = index if in_order else len(self.operators)
            for slot, edge in enumerate(operator.operands):
                if edge is None or edge in self.tensors or edge in self.inputs:
                    continue
                if self._producers.get(edge, last) >= last:
                    yield Use(operator, slot)

    # What tensors are for

    def parameter(self, use: Use) -> Parameter | None:
        """What training knows an operand as. What is added to the result of a layer is that layer's bias."""
        if use.kind.action == "add" and use.slot < 2:
            layer = self.producer(use.operator.operand(1 - use.slot))
            return BIAS if layer and self._has_weight(layer) else None
        return use.kind.parameters.get(use.slot)

    def _has_weight(self, layer: Operator) -> bool:
        edge = layer.operand(layer.kind.weight_slot)
        if (producer := self.producer(edge)) and producer.kind.action == "transpose":
            edge = producer.operand(0)
        return self.source(edge) is not None

    def roles(self) -> dict[str, Role]:
        """The role of each tensor that is used in exactly one known way."""
        found = {}
        for name, tensor in self.tensors.items():
            roles = set(self._roles(name, len(tensor.shape)))
            if MATRIX in roles:  # an embedding that is tied to a layer's matrix lies the same way for both
                roles.discard(TABLE)
            if len(roles) == 1 and (role := roles.pop()):
                found[name] = role
        return found

    def _roles(self, edge: str, rank: int, follows_transposes: bool = True) -> Iterator[Role | None]:
        for use in self.consumers(edge):
            if use.kind.action == "transpose" and follows_transposes:
                order = use.operator.attributes.get("perm") or list(range(rank)[::-1])
                for result in use.operator.outputs:
                    yield from (_before_transpose(role, order, rank) for role in self._roles(result, rank, False))
            elif parameter := self.parameter(use):
                yield parameter.role(use.operator, rank) if callable(parameter.role) else parameter.role

    def module_paths(self) -> dict[str, list[str]]:
        """What PyTorch would call each weight, such as `head.weight`. Exporters rename those that they transpose."""
        found = defaultdict(list)
        for name in self.tensors:
            for use in self.consumers(name, lambda use: moving(use) and self.parameter(use) is None):
                if use.operator.module and (parameter := self.parameter(use)):
                    found[name].append(f"{use.operator.module}.{_TORCH_NAMES.get(parameter.name, 'weight')}")
        return found

    def parameters(self, name: str) -> set[str]:
        """The names of the parameters that a tensor serves as."""
        return self._trained_as(self.consumers(name, moving))

    def _trained_as(self, uses: Iterable[Use]) -> set[str]:
        """The names of the parameters among some uses. A lookup alone does not show that its table was trained."""
        return {parameter.name for use in uses if (parameter := self.parameter(use))} - {"table"}

    def constants(self) -> set[str]:
        """Shapes, indices and axes, the settings of operators, scalars, masks, and fills that change nothing."""
        return {name for name, tensor in self.tensors.items() if self.operators and self._is_constant(tensor)}

    def _is_constant(self, tensor: Tensor) -> bool:
        uses = self.consumers(tensor.name, moving)
        if not tensor.size:
            return True
        if parameters := self.parameters(tensor.name):
            # Exporters spell out a bias or a norm's scale that the layer does not have.
            is_optional = parameters in ({"bias"}, {"scale"})
            return is_optional and has_only(tensor, lambda values: values == NEUTRAL[min(parameters)])
        if not tensor.shape:
            return True
        if not uses:
            return False
        if tensor.codec.dtype_name in ("int64", "int32", "bool") or self.is_setting(tensor.name):
            return True
        if not _is_float(tensor) or any(map(self.parameter, self.uses(tensor.name))):
            return False
        first = (tensor.part(0, 1) if tensor.codec.unit else tensor.array()).flat[0]
        return has_only(tensor, lambda values: values == first) or is_mask(tensor)

    def is_setting(self, name: str) -> bool:
        """Whether a tensor is used only to say how operators work."""
        uses = self.consumers(name, moving)
        return bool(uses) and all(map(self._is_setting, uses))

    def _is_setting(self, use: Use) -> bool:
        if use.slot in use.kind.settings:
            return True
        # The scale of a weight is a part of that weight.
        return use.kind.decodes and self.source(use.operator.operand(0)) is None

    def non_finite(self) -> set[str]:
        """The tensors in which infinity or NaN is meant: masks, bounds and fills."""
        found = set()
        for name, tensor in self.tensors.items():
            uses = self.consumers(name, moving) if _is_float(tensor) else []
            if uses and (all(use.kind.takes_infinity for use in uses) or self._masks(tensor, uses)):
                found.add(name)
        return found

    def _masks(self, tensor: Tensor, uses: list[Use]) -> bool:
        """Whether a tensor takes scores out with -inf. One that reaches a softmax may also bias those that stay."""
        if self._trained_as(use for use in uses if use.kind.action != "add"):
            return False
        sums = [result for use in uses for result in use.operator.outputs]
        later = [use for result in sums for use in self.consumers(result, _moving_or_adding)]
        is_for_scores = _any_does(later, "softmax") or _any_does(uses, "attention")
        is_bias = tensor.size in tensor.shape and bool(self._trained_as(uses))
        return has_only(tensor, lambda values: values < np.inf) if is_for_scores and not is_bias else is_mask(tensor)

    def needs_exact(self, name: str) -> bool:
        """Whether rounding a tensor could change the result by far more than the rounding."""
        for use in self.consumers(name, lambda use: moving(use) and use.slot not in use.kind.exact):
            if use.slot in use.kind.exact or use.slot in use.kind.settings:
                return True
            # A norm divides by the root of its variance, which may be too small for float16.
            if (parameter := self.parameter(use)) and parameter.name == "variance":
                return True
        # The error of a frequency is multiplied by a position.
        return _any_does(self.consumers(name, _moving_or_multiplying), "periodic")


def _before_transpose(role: Role | None, order: object, rank: int) -> Role | None:
    if role is None or len(role.axes) != rank or not isinstance(order, list):
        return None
    if len(order) != rank or not all(axis in order for axis in range(rank)):
        return None
    return role._replace(axes=tuple(role.axes[order.index(axis)] for axis in range(rank)))


def _moving_or_adding(use: Use) -> bool:
    return moving(use) or use.kind.action == "add"


def _moving_or_multiplying(use: Use) -> bool:
    return moving(use) or use.kind.action in ("multiply", "product")


def _any_does(uses: Iterable[Use], action: str) -> bool:
    return any(use.kind.action == action for use in uses)


def _is_float(tensor: Tensor) -> bool:
    return codecs.kind_of(tensor.codec.dtype_name) == "float"


def is_mask(tensor: Tensor) -> bool:
    """Whether each value is 0 or far below it, as in what attention adds to its scores."""
    return _is_float(tensor) and has_only(tensor, lambda values: (values == 0) | (values.astype(float) <= _MASKED))


def has_only(tensor: Tensor, test: Callable[[Array], Array]) -> bool:
    """Whether all values pass a test. Of a real weight only the first few are read."""
    if tensor.codec.dtype_name == "object":
        return False
    parts = tensor.parts()
    if tensor.codec.unit and tensor.size > FEW:
        parts.insert(0, (FEW, lambda: tensor.part(0, FEW)))
    with np.errstate(all="ignore"):
        return all(test(values()).all() for _, values in parts)
