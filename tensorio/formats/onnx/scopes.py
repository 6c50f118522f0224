"""The graphs and functions of a model, with each name that their nodes read led to what defines it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from tensorio.adapter.graph import edge_names
from tensorio.schemas import fields, protobuf
from tensorio.tensor import Tensor


def qualified(domain: str, operator: str) -> str:
    """An operator, after its domain and a colon unless that is the standard one."""
    return f"{domain}:{operator}" if domain else operator


class Value:
    """What one name of a scope stands for: an input, a stored tensor, or the result of a node."""

    __slots__ = ("edge", "is_input", "is_output", "name", "producer", "scope", "tensor")

    def __init__(self, name: str, scope: int) -> None:
        self.name = name
        self.scope = scope
        self.edge = name
        """Its name in the `Graph`, which no value of another scope has."""
        self.tensor: Tensor | None = None
        self.producer: int | None = None
        self.is_input = self.is_output = False


class Node:
    """`inputs` and `outputs` have None for one that is left out, or that nothing defines."""

    __slots__ = ("domain", "held", "index", "inputs", "number", "op", "outputs", "record", "scope")

    def __init__(self, record: protobuf.Record, scope: int, index: int, number: int) -> None:
        self.record = record
        self.scope = scope
        self.index = index
        """Its place among the nodes of its scope."""
        self.number = number
        """Its place among all nodes."""
        self.domain: str = "" if record.domain == "ai.onnx" else record.domain
        self.op = qualified(self.domain, record.op_type)
        self.inputs: list[Value | None] = []
        self.outputs: list[Value | None] = []
        self.held: list[Tensor] = []
        """The tensors among its attributes."""

    @property
    def name(self) -> str:
        """Its own name, or else that of its first result."""
        return str(self.record.name or next(iter(self.record.output), ""))

    @property
    def origin(self) -> tuple[str, str]:
        """The path of the PyTorch module that it came from, and the call there, if the exporter records them."""
        for entry in self.record.metadata_props:
            # As in "['', 'layers', 'layers.0', 'linear_1']": each module around it, and then the call.
            if entry.key == "pkg.torch.onnx.name_scopes" and (scopes := re.findall(r"'([^']*)'", entry.value)):
                return scopes[-2] if len(scopes) > 1 else "", scopes[-1]
        # As in "/layers/layers.0/query/MatMul", where an item of a list repeats the name of the list.
        name = self.name
        steps = name.split("/")[1:-1] if name.startswith("/") else []
        return ".".join(step for step, inner in pairwise([*steps, ""]) if not inner.startswith(f"{step}.")), ""

    def input(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def attribute(self, name: str) -> protobuf.Record | None:
        return next((found for found in self.record.attribute if found.name == name), None)

    def integer(self, name: str, default: int = 0) -> int:
        """The value of an attribute that must be an integer, whatever type the file gives it."""
        attribute = self.attribute(name)
        return default if attribute is None else int(attribute.i)


class Scope:
    """A graph or a function. Its nodes see its own names, and those of the scopes around it."""

    def __init__(self, path: fields.Path, parent: Scope | None, owner: Node | None) -> None:
        self.path = path
        """The way to its message from the `ModelProto`."""
        self.parent = parent
        self.owner = owner
        """For a subgraph, the node that has it as an attribute."""
        self.values: dict[str, Value] = {}
        self.nodes: list[Node] = []
        self.outputs: list[str] = []
        self.redefined: list[str] = []
        """The names that a node's result takes, although they were in use."""

    def find(self, name: str) -> Value | None:
        scope: Scope | None = self
        while scope is not None and name not in scope.values:
            scope = scope.parent
        return None if scope is None else scope.values[name]

    def record(self, model: protobuf.Record) -> protobuf.Record:
        """Its message under a `ModelProto`."""
        found: Any = model
        for step in self.path:
            found = found[step]
        record: protobuf.Record = found
        return record


class Scopes:
    """All scopes and nodes of a model, in file order. `sites` are its tensors by where their messages start."""

    def __init__(self, model: protobuf.Record, sites: Mapping[int | None, Tensor]) -> None:
        self._model, self._sites = model, sites
        self.scopes: list[Scope] = []
        self.nodes: list[Node] = []
        self.stored: list[Value] = []
        """The values that are tensors: initializers, and the results of `Constant` nodes."""
        main = self._add(model.graph, ("graph",), None)
        for index, step in enumerate(model.training_info):
            for name in ("initialization", "algorithm"):
                self._add(step[name], ("training_info", index, name), main)
        for index, function in enumerate(model.functions):
            self._add(function, ("functions", index), None)
        self._name_edges()

    def enclosing(self, node: Node, scope: int) -> Node:
        """The node of `scope` that has `node` in a subgraph, at any depth, or else that node itself."""
        while node.scope != scope and (owner := self.scopes[node.scope].owner) is not None:
            node = owner
        return node

    def _add(
        self, record: protobuf.Record | None, path: fields.Path, parent: Scope | None, owner: Node | None = None
    ) -> Scope | None:
        if record is None:
            return None
        scope, number = Scope(path, parent, owner), len(self.scopes)
        self.scopes.append(scope)
        values = scope.values
        for name in _names(record.input):
            if name in values:
                scope.redefined.append(name)
            values.setdefault(name, Value(name, number)).is_input = True
        if path[-2:-1] != ("functions",):
            sparse = [found["values"] for found in record.sparse_initializer if "values" in found]
            for found in *record.initializer, *sparse:
                values.setdefault(found.name, Value(found.name, number)).tensor = self._tensor(found)
        # Every name is defined before any is looked up, since runtimes sort the nodes themselves.
        scope.nodes = [Node(found, number, index, len(self.nodes) + index) for index, found in enumerate(record.node)]
        self.nodes += scope.nodes
        for node in scope.nodes:
            node.held = [tensor for tensor in map(self._tensor, _held(node)) if tensor]
            node.outputs = [_result(scope, name, node) for name in node.record.output]
        self.stored += [value for value in values.values() if value.tensor]
        for node in scope.nodes:
            node.inputs = [scope.find(name) if name else None for name in node.record.input]
            for steps, inner in _subgraphs(node):
                self._add(inner, (*path, "node", node.index, "attribute", *steps), scope, node)
        scope.outputs = _names(record.output)
        for value in filter(None, map(scope.find, scope.outputs)):
            value.is_output = True
        return scope

    def _tensor(self, record: protobuf.Record | None) -> Tensor | None:
        return self._sites.get(protobuf.position(record, self._model))

    def _name_edges(self) -> None:
        named = [value for scope in self.scopes for value in scope.values.values()]
        values = dict.fromkeys([*named, *(value for node in self.nodes for value in node.outputs if value)])
        tensors = [tensor.name for tensor in self._sites.values()]
        edges = edge_names({value: value.name for value in values if not value.tensor}, tensors)
        for value in values:
            value.edge = value.tensor.name if value.tensor else edges[value]


def _result(scope: Scope, name: str, node: Node) -> Value | None:
    if not name:
        return None
    # To onnxruntime a `Constant` is an initializer, and of those it takes the last with each name.
    if name in scope.values and not (node.op == "Constant" and scope.values[name].tensor):
        scope.redefined.append(name)
    scope.values[name] = value = Value(name, node.scope)
    value.producer = node.number
    if node.op == "Constant" and node.held:
        value.tensor = node.held[0]
    return value


def _held(node: Node) -> Iterator[protobuf.Record | None]:
    for attribute in node.record.attribute:
        if "t" in attribute:
            yield attribute.t
        elif "sparse_tensor" in attribute:
            yield attribute.sparse_tensor["values"]
        elif "tensors" in attribute:
            yield from attribute.tensors


def _subgraphs(node: Node) -> Iterator[tuple[fields.Path, protobuf.Record]]:
    for index, attribute in enumerate(node.record.attribute):
        if "g" in attribute:
            yield (index, "g"), attribute.g
        if "graphs" in attribute:
            yield from (((index, "graphs", number), graph) for number, graph in enumerate(attribute.graphs))


def _names(items: list[protobuf.Record] | list[str]) -> list[str]:
    """A graph describes its inputs and outputs, and a function only names them."""
    return [item if isinstance(item, str) else item.name for item in items]
