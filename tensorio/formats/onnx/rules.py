"""What makes onnxruntime 1.32 refuse a model that parses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import TypeVar

from tensorio.errors import Finding, Note
from tensorio.formats.onnx import external, signatures
from tensorio.formats.onnx.graph import needed_for_shapes
from tensorio.formats.onnx.read import Onnx, SparseSite, lacking_opsets
from tensorio.formats.onnx.scopes import Node, Scope, Value, qualified
from tensorio.schemas import fields, onnx, protobuf

T = TypeVar("T")

_LATEST_IR = 14
_LATEST_RUN_OPSET = 28
_BUILT_IN = ("com.microsoft", "com.ms.internal")
"""The start of the domains of onnxruntime's own operators."""
_LEFTOVERS = ("aten", "prim", "org.pytorch", "pkg.onnxscript", "pkg.torch")
"""The start of the domains of what PyTorch's exporters could not translate."""
_MOST = 20
"""One wrong operator set can fault every node, so only so many are listed."""
_SAME_SHAPE = {"Cast", "Clip", "Dropout", "Elu", "Gelu", "Identity", "LayerNormalization", "LeakyRelu", "Relu"}
_SAME_SHAPE |= {"Sigmoid", "Softmax", "Tanh"}
_BROADCASTING = ("Add", "Sub", "Mul", "Div")
_EXPORT = "Export the model again, or undo the edit of its graph"
_PNNX_INPUT = b"pnnx.Input"
"""The type of the first node in a `.pnnx.onnx`."""


def findings(parsed: Onnx) -> Iterator[Finding]:
    source = parsed.reader.source
    yield from map(Finding.of, external.wrong_checksums(source, parsed.links))
    onnx.TENSORS.verify(parsed.as_read)
    if _PNNX_INPUT in source.head()[:64]:
        message = "is pnnx's graph, written only to be viewed in Netron; the model to run is the .ncnn.param beside it"
        yield Note("runtime-rule", message, source.label(source.entry))
        return
    if cut := lacking_opsets(source, parsed.as_read):
        yield Finding.of(cut)
        return
    rules = _Checker(parsed)
    yield from rules.versions()
    yield from islice(rules.graph_faults(), _MOST)
    yield from islice(rules.external_faults(), _MOST)
    for operator in list(rules.foreign)[:_MOST]:
        message = f"the operator {operator!r} is not built into onnxruntime: the application must register it"
        yield Note("custom-operator", message, rules.file)
    for link in islice(_misread_by_unity(parsed), 1):
        cause = f"Unity's importer ignores offsets, so it would misread tensor {link.name!r}"
        advice = "For Unity, convert the model with `--external inline`, or with `--external one` and no alignment"
        yield Note("unity-layout", f"{cause}. {advice}", source.label(link.file), link.offset, link.name)


def _misread_by_unity(parsed: Onnx) -> Iterator[external.Link]:
    """It reads the main graph's initializers one after another, and a Constant from the start of its file."""
    links = {link.site: link for link in parsed.links if link.size}
    if not links:
        return
    graph, reached = parsed.as_read.graph, dict[str, int]()
    for record in graph.initializer:
        if link := links.get(protobuf.position(record, parsed.as_read) or 0):
            if link.offset != reached.get(link.file, 0):
                yield link
            reached[link.file] = link.offset + link.size
    for attribute in (attribute for node in graph.node if node.op_type == "Constant" for attribute in node.attribute):
        if attribute.t and (link := links.get(protobuf.position(attribute.t, parsed.as_read) or 0)) and link.offset:
            yield link


class _Checker:
    def __init__(self, parsed: Onnx) -> None:
        self._parsed = parsed
        self._model = parsed.as_read
        self._scopes = parsed.scopes
        self._types = {value: value.tensor.codec.dtype_name for value in parsed.scopes.stored if value.tensor}
        self._functions = {qualified(found.domain, found.name): n for n, found in enumerate(self._model.functions)}
        self.file = parsed.reader.source.label(parsed.files[0])
        self.foreign: dict[str, None] = {}
        """The operators that neither the runtime nor the model defines."""

    def _fault(self, cause: str, advice: str = _EXPORT) -> Finding:
        return Finding("runtime-rule", f"{cause}. {advice}", self.file)

    def versions(self) -> Iterator[Finding]:
        model, older = self._model, "Export it for an older version"
        if "ir_version" not in model:
            yield self._fault("the model states no IR version, without which onnxruntime refuses it")
        elif model.ir_version > _LATEST_IR:
            yield self._fault(f"the model has IR version {model.ir_version}; onnxruntime reads {_LATEST_IR}", older)
        if "opset_import" not in model:
            yield self._fault("the model names no operator set, without which onnxruntime refuses it")
        if len(self._parsed.reader.source.data) > onnx.MAX_FILE_BYTES:
            yield self._fault("protobuf reads no file of 2 GiB or more", "Convert it with `external='one'`")
        for domain, version in _opsets(model).items():
            if version > signatures.LATEST_OPSETS.get(domain, version):
                yield self._fault(f"onnxruntime has no version {version} of the set {domain or 'ai.onnx'!r}", older)
            elif not domain and version > _LATEST_RUN_OPSET:
                message = f"operator set {version} needs a later onnxruntime than 1.32, which has {_LATEST_RUN_OPSET}"
                yield Note("runtime-rule", message, self.file)

    def graph_faults(self) -> Iterator[Finding]:
        """Those of the main graph and of the functions that it calls. The runtime looks at nothing else."""
        # The scopes of the main graph, and those of each function.
        scopes: dict[fields.Path, list[Scope]] = defaultdict(list)
        for scope in self._scopes.scopes:
            scopes[scope.path[:2] if scope.path[0] == "functions" else scope.path[:1]].append(scope)
        calls: dict[fields.Path, set[fields.Path]] = {}
        waiting: list[fields.Path] = [("graph",)]
        while waiting:
            if (caller := waiting.pop()) in calls:
                continue
            opsets = _opsets(self._model)
            if caller[0] == "functions":
                opsets |= _opsets(scopes[caller][0].record(self._model))
            for scope in scopes[caller]:
                for cause in self._scope_faults(scope, opsets):
                    yield self._fault(f"{cause}, so onnxruntime refuses the model")
            used = {node.op for scope in scopes[caller] for node in scope.nodes}
            calls[caller] = {("functions", self._functions[op]) for op in used if op in self._functions}
            waiting += sorted(calls[caller])
        if _cycle(calls):
            yield self._fault("a function calls itself, so onnxruntime refuses the model")
        if cycle := _cycle(self._dependencies()):
            yield self._fault(f"node {self._scopes.nodes[cycle[0]].name!r} depends on its own result, so it cannot run")

    def _scope_faults(self, scope: Scope, opsets: dict[str, int]) -> Iterator[str]:
        record, nodes = scope.record(self._model), scope.nodes
        is_function = scope.path[0] == "functions" and scope.parent is None
        yield from self._name_faults(scope, is_function)
        if not is_function:
            yield from self._input_faults(scope, record)
            names = Counter(node.record.name for node in nodes if node.record.name and node.op != "Constant")
            yield from (f"{n} nodes are named {name!r}" for name, n in names.items() if n > 1)
        for node in nodes:
            yield from (f"node {node.name!r} ({node.op}) {end}" for end in self._node_faults(node, opsets))
        if scope.path[0] == "graph" and scope.parent is None:
            yield from _width_faults(scope, record.input, nodes if opsets.get("", 0) >= 7 else [])
        if not is_function:
            yield from self._declaration_faults(scope, [*record.input, *record.value_info, *record.output])

    def _name_faults(self, scope: Scope, is_function: bool) -> Iterator[str]:
        for name in scope.redefined:
            yield f"the name {name!r} is defined twice"
        for name in scope.outputs:
            if name not in scope.values and not is_function:
                cause = "comes straight from an outer graph" if scope.find(name) else "is produced by nothing"
                yield f"the output {name!r} {cause}"
        for tensor in filter(None, (value.tensor for value in scope.values.values())):
            if isinstance(tensor.site, SparseSite) and (not tensor.site.indices or tensor.dtype.hasobject):
                yield f"the sparse tensor {tensor.name!r} has no indices, or holds strings"
        for value in scope.values.values() if scope.parent else ():
            outer = scope.parent and scope.parent.find(value.name)
            is_result = value.producer is not None and not value.tensor
            if outer and is_result and self._precedes(outer, self._scopes.nodes[value.producer or 0]):
                yield f"the name {value.name!r} of a subgraph is also defined in an outer graph"

    def _precedes(self, value: Value, node: Node) -> bool:
        """Whether a value is there before a node of its scope, or of a subgraph, runs."""
        return value.producer is None or value.producer < self._scopes.enclosing(node, value.scope).number

    def _input_faults(self, scope: Scope, record: protobuf.Record) -> Iterator[str]:
        for info in record.input:
            value, dtype = scope.values[info.name], _dtype(info)
            if dtype and self._types.setdefault(value, dtype) != dtype:
                yield f"the input {info.name!r} is declared as {dtype}, but its initializer is {self._types[value]}"
            if value.tensor and not _may_have_shape(info, value.tensor.shape):
                yield f"the input {info.name!r} is declared with another shape than its initializer's"
            has_kind = info.type and any(name.endswith("_type") for name in info.type)
            is_typed = dtype or (has_kind and "tensor_type" not in info.type)
            if not (is_typed or value.tensor or scope.parent):
                yield f"the input {info.name!r} has no type"
        for value in scope.values.values() if self._model.ir_version < 4 else ():
            is_used = value.is_input or value.is_output or self._parsed.graph.uses(value.edge)
            if value.tensor and value.producer is None and not is_used:
                yield f"the initializer {value.tensor.name!r} is unused and no input, which IR version 3 does not allow"

    def _declaration_faults(self, scope: Scope, infos: Iterable[protobuf.Record]) -> Iterator[str]:
        for info in infos:
            if (value := scope.values.get(info.name)) is None:
                continue
            declared, dtype = info.type and info.type.tensor_type, _dtype(info)
            if declared and "elem_type" in declared and not dtype:
                yield f"{info.name!r} is declared with the unknown data type {declared.elem_type}"
            elif dtype and not value.is_input and self._types.get(value, dtype) != dtype:
                yield f"{info.name!r} is declared as {dtype}, but is {self._types[value]}"

    def _node_faults(self, node: Node, opsets: dict[str, int]) -> Iterator[str]:
        for name, value in zip(node.record.input, node.inputs, strict=True):
            if name and value is None:
                yield f"reads {name!r}, which nothing produces"
        if node.op in self._functions or node.domain.startswith(_BUILT_IN):
            return
        if node.op == "Constant":  # which the runtime makes an initializer before it checks any node
            yield from () if "attribute" in node.record else ["has no value"]
        elif node.domain in signatures.LATEST_OPSETS:
            # For a set that the model does not name, onnxruntime takes its latest.
            opset = opsets.get(node.domain, signatures.LATEST_OPSETS[node.domain])
            yield from signatures.faults(node, opset, self._types)
        elif node.domain.startswith(_LEFTOVERS):
            yield "is an operator of PyTorch that the exporter left untranslated"
        elif node.domain not in opsets:
            yield f"is of the domain {node.domain!r}, which the model does not import"
        else:
            self.foreign[node.op] = None

    def _dependencies(self) -> dict[int, set[int]]:
        """For each node, those that must run before it."""
        edges: dict[int, set[int]] = {}
        for node in self._scopes.nodes:
            for value in node.inputs:
                if value and value.producer is not None:
                    consumer = self._scopes.enclosing(node, value.scope).number
                    edges.setdefault(consumer, set()).add(value.producer)
        return edges

    def external_faults(self) -> Iterator[Finding]:
        links = self._parsed.links
        for link in {link.location: link for link in reversed(links)}.values():
            if cause := external.unportable(link.location):
                yield self._fault(f"tensor {link.name!r} {cause}", "It must be a path from the model's folder")
        for link in islice((link for link in links if link.has_odd_keys), 1):
            cause = f"tensor {link.name!r} has an unknown or repeated key in `external_data`, which onnxruntime refuses"
            yield self._fault(cause, "Remove that key")
        needed = {tensor.site for tensor in needed_for_shapes(self._parsed.graph)} if links else ()
        for link in islice((link for link in links if link.site in needed), 1):
            cause = f"tensor {link.name!r} gives a shape or a condition, which onnxruntime needs in the model itself"
            fault = self._fault(cause, "Keep small tensors out of external data")
            # A model with operators of its own is not for onnxruntime as it comes.
            yield Note(*fault) if self.foreign else fault


def _width_faults(scope: Scope, inputs: Iterable[protobuf.Record], nodes: list[Node]) -> Iterator[str]:
    """Weights of the wrong size. Only the last axis is followed, and only through the commonest operators."""
    shapes = {value: value.tensor.shape for value in scope.values.values() if value.tensor and not value.is_input}
    widths: dict[Value | None, int] = {value: shape[-1] for value, shape in shapes.items() if shape}
    for info in inputs:
        declared = info.type and info.type.tensor_type and info.type.tensor_type.shape
        if declared and declared.dim and declared.dim[-1].dim_value > 0:
            widths[scope.values[info.name]] = declared.dim[-1].dim_value
    for node in nodes:
        width, second = widths.get(node.input(0)), node.input(1)
        needed = result = width if node.op in _SAME_SHAPE else None
        if node.op in ("MatMul", "Gemm") and second in shapes and len(shape := shapes[second]) >= 2:
            needed, result = shape[:-3:-1] if node.integer("transB") else shape[-2:]
            width = None if node.integer("transA") else width
        elif node.op in _BROADCASTING and width and (other := widths.get(second)):
            needed, result = None if 1 in (width, other) else other, max(width, other)
        if width and needed and width != needed:
            yield f"node {node.name!r} ({node.op}) gets rows of {width:,} values, but its other input is for {needed:,}"
        if result and node.outputs and node.outputs[0]:
            widths[node.outputs[0]] = result


def _opsets(record: protobuf.Record) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in record.opset_import}


def _dtype(info: protobuf.Record) -> str | None:
    """The dtype that a `ValueInfoProto` gives a dense tensor."""
    code = info.type.tensor_type.elem_type if info.type and info.type.tensor_type else 0
    return onnx.DATA_TYPES[code][1] if code in onnx.DATA_TYPES else None


def _may_have_shape(info: protobuf.Record, shape: tuple[int, ...]) -> bool:
    declared = info.type and info.type.tensor_type and info.type.tensor_type.shape
    if not declared:
        return True
    pairs = zip(declared.dim, shape, strict=False)
    return len(declared.dim) == len(shape) and all("dim_value" not in dim or dim.dim_value == n for dim, n in pairs)


def _cycle(edges: Mapping[T, Iterable[T]]) -> list[T]:
    try:
        TopologicalSorter(edges).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
