"""A model's nodes as plain objects, with each name that they read led to what defines it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from tensorio.schemas import fields, onnx, protobuf
from tensorio.tensor import Tensor

_OUTLINE = protobuf.Search(
    onnx.ModelProto,
    onnx.TensorProto,
    {
        onnx.ModelProto: ["graph", "functions", "training_info"],
        onnx.TrainingInfoProto: ["initialization", "algorithm"],
        onnx.FunctionProto: ["input", "output", "node"],
        onnx.GraphProto: ["node", "initializer", "sparse_initializer", "input", "output"],
        onnx.NodeProto: ["input", "output", "name", "op_type", "domain", "attribute", "metadata_props"],
        onnx.StringStringEntryProto: ["key", "value"],
        onnx.AttributeProto: ["name", "type", "i", "ints", "ref_attr_name", "t", "tensors", "g", "graphs"],
        onnx.TensorProto: ["name"],
        onnx.ValueInfoProto: ["name"],
    },
)


def qualified(domain: str, operator: str) -> str:
    """An operator, after its domain and a colon unless that is the standard one."""
    return f"{domain}:{operator}" if domain else operator


class Value:
    """What one name of a scope stands for: an input, a stored tensor, or the result of a node."""

    __slots__ = ("is_input", "is_output", "maker", "name", "readers", "scope", "tensor")

    def __init__(self, name: bytes, scope: int) -> None:
        self.name = name
        self.scope = scope
        self.tensor: Tensor | None = None
        self.maker: int | None = None
        self.readers: list[tuple[int, int]] = []
        """Each node that reads it, and as which of its inputs."""
        self.is_input = self.is_output = False


class Node:
    """`inputs` and `outputs` have None for one that is left out, or that nothing defines."""

    __slots__ = ("domain", "index", "inputs", "op", "outline", "outputs", "scope")

    def __init__(self, outline: protobuf.Outline, scope: int, index: int) -> None:
        self.outline = outline
        self.scope = scope
        self.index = index
        """Its place among the nodes of its scope."""
        self.domain = "" if outline.get("domain", b"ai.onnx") == b"ai.onnx" else protobuf.text(outline["domain"])
        self.op = qualified(self.domain, protobuf.text(outline.get("op_type", b"")))
        self.inputs: list[Value | None] = []
        self.outputs: list[Value | None] = []

    @property
    def name(self) -> str:
        """Its own name, or else that of its first result."""
        return protobuf.text(self.outline.get("name") or self.outline.get("output", [b""])[0])

    @property
    def module(self) -> str:
        """The path of the PyTorch module that it came from, as either of torch's exporters records it."""
        for entry in self.outline.get("metadata_props", ()):
            if entry.get("key") == b"pkg.torch.onnx.name_scopes":
                # As in "['', 'layers', 'layers.0', 'linear_1']": each module around it, and then the node itself.
                scopes = re.findall(r"'([^']*)'", protobuf.text(entry.get("value", b"")))
                return scopes[-2] if len(scopes) > 1 else ""
        # As in "/layers/layers.0/query/MatMul", where an item of a list repeats the name of the list.
        steps = self.name.split("/")[1:-1] if self.name.startswith("/") else []
        return ".".join(step for step, inner in pairwise([*steps, ""]) if not inner.startswith(f"{step}."))

    def input(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def attribute(self, name: bytes) -> protobuf.Outline:
        return next((found for found in self.outline.get("attribute", ()) if found.get("name") == name), {})

    def number(self, name: bytes, default: int = 0) -> int:
        """The value of an integer attribute."""
        attribute = self.attribute(name)
        return protobuf.signed(attribute.get("i", 0)) if attribute else default


class Scope:
    """A graph or a function. Its nodes see its own names, and those of the scopes around it."""

    def __init__(self, path: fields.Path, parent: Scope | None, owner: int | None) -> None:
        self.path = path
        """The way to its message from the `ModelProto`."""
        self.parent = parent
        self.owner = owner
        """For a subgraph, the node that has it as an attribute."""
        self.values: dict[bytes, Value] = {}
        self.nodes = range(0)
        self.outputs: list[bytes] = []
        self.redefined: list[bytes] = []
        """The names that a node's result takes, although they were in use."""

    def find(self, name: bytes) -> Value | None:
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


class Graph:
    """All scopes and nodes of a model, in file order. They refer to each other by index, which makes no cycles.

    `sites` are the model's tensors by where their messages start.
    """

    def __init__(self, model: protobuf.Record, sites: Mapping[int, Tensor]) -> None:
        self.scopes: list[Scope] = []
        self.nodes: list[Node] = []
        self.stored: list[Value] = []
        """The values that are tensors: initializers, and the results of `Constant` nodes."""
        outline, hits = _OUTLINE.outlined(model)
        for found, _, start, _, _ in hits:
            found["tensor"] = sites.get(start)
        main = self._add(outline.get("graph", {}), ("graph",), None)
        for index, step in enumerate(outline.get("training_info", ())):
            for name, graph in step.items():
                self._add(graph, ("training_info", index, name), main)
        for index, function in enumerate(outline.get("functions", ())):
            self._add(function, ("functions", index), None)

    def readers(self, value: Value | None) -> list[tuple[Node, int]]:
        return [(self.nodes[index], slot) for index, slot in value.readers] if value else []

    def maker(self, value: Value | None) -> Node | None:
        return None if value is None or value.maker is None else self.nodes[value.maker]

    def enclosing(self, index: int, scope: int) -> int:
        """The node of `scope` that has the node `index` in a subgraph, at any depth, or else that node itself."""
        while (inner := self.nodes[index].scope) != scope and (owner := self.scopes[inner].owner) is not None:
            index = owner
        return index

    def _add(
        self, outline: protobuf.Outline, path: fields.Path, parent: Scope | None, owner: int | None = None
    ) -> Scope:
        scope, number = Scope(path, parent, owner), len(self.scopes)
        self.scopes.append(scope)
        values = scope.values
        for name in _names(outline.get("input", ())):
            if name in values:
                scope.redefined.append(name)
            values.setdefault(name, Value(name, number)).is_input = True
        sparse = [found["values"] for found in outline.get("sparse_initializer", ()) if "values" in found]
        for found in *outline.get("initializer", ()), *sparse:
            name = found.get("name", b"")
            values.setdefault(name, Value(name, number)).tensor = found["tensor"]
        # Every name is defined before any is looked up, since runtimes sort the nodes themselves.
        nodes = [Node(found, number, index) for index, found in enumerate(outline.get("node", ()))]
        first = len(self.nodes)
        self.nodes += nodes
        scope.nodes = range(first, len(self.nodes))
        for index, node in enumerate(nodes, first):
            node.outputs = [self._result(scope, name, node, index) for name in node.outline.get("output", ())]
        self.stored += [value for value in values.values() if value.tensor]
        for index, node in enumerate(nodes, first):
            for slot, name in enumerate(node.outline.get("input", ())):
                node.inputs.append(value := (values.get(name) or scope.find(name)) if name else None)
                if value:
                    value.readers.append((index, slot))
            for steps, inner in _subgraphs(node):
                self._add(inner, (*path, "node", node.index, "attribute", *steps), scope, index)
        scope.outputs = _names(outline.get("output", ()))
        for value in filter(None, map(scope.find, scope.outputs)):
            value.is_output = True
        return scope

    def _result(self, scope: Scope, name: bytes, node: Node, index: int) -> Value | None:
        if not name:
            return None
        # To onnxruntime a `Constant` is an initializer, and of those it takes the last with each name.
        if name in scope.values and not (node.op == "Constant" and scope.values[name].tensor):
            scope.redefined.append(name)
        scope.values[name] = value = Value(name, node.scope)
        value.maker = index
        if node.op == "Constant":
            value.tensor = next(held_tensors(node), None)
        return value


def held_tensors(node: Node) -> Iterator[Tensor]:
    """The tensors among a node's attributes."""
    for attribute in node.outline.get("attribute", ()):
        single = attribute.get("t") or attribute.get("sparse_tensor", {}).get("values")
        for found in [single] if single else attribute.get("tensors", ()):
            if found["tensor"]:
                yield found["tensor"]


def _subgraphs(node: Node) -> Iterator[tuple[fields.Path, protobuf.Outline]]:
    for index, attribute in enumerate(node.outline.get("attribute", ())):
        if "g" in attribute:
            yield (index, "g"), attribute["g"]
        for number, graph in enumerate(attribute.get("graphs", ())):
            yield (index, "graphs", number), graph


def _names(items: list[protobuf.Outline] | list[bytes]) -> list[bytes]:
    """A graph describes its inputs and outputs, and a function only names them."""
    return [item if isinstance(item, bytes) else item.get("name", b"") for item in items]
