"""Whole ONNX models for the fuzzer: every dtype, stored in every way, in every place where a tensor can lie.

Each message is drawn from the schema, but for the members that must agree with the rest. The main graph is a chain of
layers that onnxruntime runs. What it would refuse goes where it does not look: into training steps.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.format import Example
from tensorio.codecs import Array, sparse
from tensorio.codecs.varints import Varints
from tensorio.formats.onnx.external import checksum
from tensorio.schemas import fields, onnx, protobuf

Proto = dict[str, Any]

_VERSIONS = {10: (21, 22), 8: (17, 16), 14: (28, 28)}
"""For each IR version: an operator set of its time, and its last data type."""
_COMPUTED = (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16, 17, 18, 19, 20)
"""The data types that onnxruntime casts to float32."""
_FLOAT, _INT64, _STRING = 1, 7, 8
_SPARSE = (_FLOAT, _INT64, 10)
_LOCATIONS = ("model.onnx.data", "weights/part 2.bin", "权重")
_DOMAIN = "example"
_DEEPEST = 2
_NO_VALUES = dict.fromkeys([*onnx.TYPED_FIELDS, "raw_data", "external_data", "data_location", "segment"])


def example(draw: fields.Draw) -> Example:
    return _ExampleModel(draw).example()


class _ExampleModel:
    """Tensors are made in the order in which they are written."""

    def __init__(self, draw: fields.Draw) -> None:
        self.draw = draw
        self.tensors: dict[str, Array] = {}
        self.files: dict[str, bytes] = {}
        self.links: list[tuple[Proto, dict[str, str]]] = []
        self.names = 0
        self.ir_version = draw.variant("version", list(_VERSIONS))
        opset, self.last_type = _VERSIONS[self.ir_version]
        self.opsets = [{"domain": "", "version": opset}, {"domain": _DOMAIN, "version": 1}]

    def drawn(self, message: protobuf.Message, **given: Any) -> Proto:
        return protobuf.drawn(self.draw, message, given)

    def name(self) -> str:
        self.names += 1
        return f"v{self.names}/{self.draw.text()}"

    def example(self) -> Example:
        draw = self.draw
        entry = "model" + draw.variant("entry", [".onnx"])
        model = self.drawn(
            onnx.ModelProto,
            ir_version=self.ir_version,
            opset_import=self.opsets,
            graph=self.main_graph(),
            metadata_props=[{"key": key, "value": draw.text()} for key in draw.names(draw.count(2))],
            training_info=[self.training() for _ in range(draw.feature("training", 3))],
            functions=[self.function() for _ in range(draw.feature("functions", 3))],
        )
        for tensor, pairs in self.links:
            if draw.feature("checksum", 4):
                pairs["checksum"] = checksum(self.files[pairs["location"]])
            tensor["external_data"] = [{"key": key, "value": value} for key, value in pairs.items()]
        return Example({entry: protobuf.spelled(draw, onnx.ModelProto, model), **self.files}, self.tensors)

    # Graphs

    def main_graph(self) -> Proto:
        draw, width = self.draw, self.draw.size()
        kind = {"tensor_type": {"elem_type": _FLOAT, "shape": {"dim": [{"dim_param": "batch"}, {"dim_value": width}]}}}
        graph = self.chain("x", width, draw.count(least=int(draw.integer(0, 7) < 7)), 0)
        graph["input"] = [self.drawn(onnx.ValueInfoProto, name="x", type=kind)]
        graph["output"][0]["type"] = kind
        return graph

    def chain(self, current: str, width: int, count: int, depth: int) -> Proto:
        """A graph that takes the rows `current` through `count` layers, each with a tensor."""
        draw, nodes = self.draw, list[Proto]()
        later: list[tuple[str, int, tuple[int, ...]]] = []

        def step(op: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(self.node(op, list(inputs), result := self.name(), attributes))
            return result

        for _ in range(count):
            places = ["initializer", "initializer", "constant", *["subgraph"] * (depth < _DEEPEST)]
            place, name, code = draw.variant("place", places), self.name(), self.data_type()
            if place == "subgraph":
                nodes.append(self.node("Size", [current], size := self.name(), {}))
                branches = {name: ("g", self.chain(current, width, 1, depth + 1)) for name in ("then", "else")}
                attributes = {f"{name}_branch": branch for name, branch in branches.items()}
                current = step("If", step("Cast", size, to=("i", 9)), **attributes)
                continue
            layer = draw.choice(["ReduceSum", "ReduceSum", "Add", *["MatMul"] * (width <= 64)])
            shape = {"Add": (width,), "MatMul": (width, width)}.get(layer) or draw.shape()
            if place == "constant" and code in _COMPUTED:
                field, held = self.tensor(name, code, shape)
                nodes.append(
                    self.node("Constant", [], name, {"value" if field == "t" else "sparse_value": (field, held)})
                )
            else:
                later.append((name, code, shape))
            if code in _COMPUTED:
                weight = name if code == _FLOAT else step("Cast", name, to=("i", _FLOAT))
                if layer == "ReduceSum":
                    layer, weight = "Add", step(layer, weight, keepdims=("i", 0))
                current = step(layer, current, weight)
        output = {"name": step("Identity", current), "type": {"tensor_type": {"elem_type": _FLOAT}}}
        thin = {name for name, code, shape in later if self.is_sparse(code, shape)}
        return self.drawn(
            onnx.GraphProto,
            name=self.name(),
            node=nodes,
            initializer=[self.dense(name, code, shape) for name, code, shape in later if name not in thin],
            sparse_initializer=[self.sparse(name, code, shape) for name, code, shape in later if name in thin],
            input=None,
            output=[output],
            value_info=None,
        )

    def node(self, op: str, inputs: list[str], output: str, attributes: dict[str, tuple[str, Any]]) -> Proto:
        """`attributes` has, for each name, the field that holds the value, and the value."""
        listed = [self.attribute(name, *held) for name, held in attributes.items()]
        given = {"op_type": op, "input": inputs, "output": [output], "attribute": listed}
        return given | {"name": self.name()} if self.draw.boolean() else given

    def attribute(self, name: str, field: str, value: Any) -> Proto:
        return {"name": name, "type": onnx.ATTRIBUTE_TYPES[field], field: value}

    def training(self) -> Proto:
        return self.drawn(onnx.TrainingInfoProto, initialization=self.any_graph(1), algorithm=self.any_graph(1))

    def any_graph(self, depth: int) -> Proto:
        """A graph that holds what the schema allows, and computes nothing."""
        return self.drawn(
            onnx.GraphProto,
            node=[self.any_node(depth) for _ in range(self.draw.integer(0, 2))],
            initializer=[
                self.dense(self.name(), self.data_type(), self.draw.shape()) for _ in range(self.draw.count(1))
            ],
            sparse_initializer=None,
        )

    def any_node(self, depth: int) -> Proto:
        output = self.name()
        attributes = [self.any_attribute(f"held{number}", output, depth) for number in range(self.draw.integer(0, 3))]
        return self.drawn(onnx.NodeProto, op_type="Holder", output=[output], attribute=attributes)

    def any_attribute(self, name: str, owner: str, depth: int) -> Proto:
        draw, value = self.draw, None
        member = onnx.AttributeProto.members[draw.choice(list(onnx.ATTRIBUTE_TYPES))]
        if member.type == "GraphProto":
            value = self.any_graph(depth + 1) if depth < _DEEPEST else {}
        elif member.type == "TensorProto":
            value = self.dense(f"{owner}.{name}", self.data_type(), draw.shape())
        elif member.type == "SparseTensorProto":
            value = self.sparse(f"{owner}.{name}", self.data_type((*_SPARSE, _STRING)), draw.shape(1, least=1))
        held = protobuf.drawn_value(draw, member) if value is None else [value] if member.repeated else value
        return self.drawn(
            onnx.AttributeProto, **dict.fromkeys(onnx.ATTRIBUTE_TYPES) | self.attribute(name, member.name, held)
        )

    def function(self) -> Proto:
        """One that nothing calls, with a tensor in its body and another as a default."""
        name, constant, output = self.name(), self.name(), self.name()
        value = self.dense(constant, self.data_type(_COMPUTED), self.draw.shape())
        default = self.dense(f"{name}.default", self.data_type(), self.draw.shape())
        return self.drawn(
            onnx.FunctionProto,
            name=name,
            domain=_DOMAIN,
            opset_import=self.opsets,
            input=["x"],
            output=[output],
            attribute=["other"],
            node=[
                self.node("Constant", [], constant, {"value": ("t", value)}),
                self.node("Add", ["x", constant], output, {}),
            ],
            attribute_proto=[self.attribute("default", "t", default)],
            value_info=[{"name": output}],
        )

    # Tensors

    def data_type(self, codes: tuple[int, ...] = tuple(onnx.DATA_TYPES)) -> int:
        possible = [code for code in codes if code <= self.last_type and (code in _COMPUTED or not self.draw.runnable)]
        return self.draw.variant("dtype", possible, lambda code: onnx.DATA_TYPES[code][1])

    def is_sparse(self, code: int, shape: tuple[int, ...]) -> bool:
        may_be = code in _SPARSE and bool(shape) and 0 not in shape
        return self.draw.variant("sparse", ["no", "yes"] if may_be else ["no"]) == "yes"

    def tensor(self, name: str, code: int, shape: tuple[int, ...]) -> tuple[str, Proto]:
        """The field of an attribute that holds a tensor, and that tensor."""
        if self.is_sparse(code, shape):
            return "sparse_tensor", self.sparse(name, code, shape)
        return "t", self.dense(name, code, shape)

    def array(self, code: int, shape: tuple[int, ...]) -> Array:
        if (dtype := onnx.DATA_TYPES[code][1]) != "object" or self.draw.unusual:
            return np.asarray(self.draw.array(dtype, shape, finite=self.draw.runnable))
        # The reference takes only UTF-8, and drops final zeros. A few texts fill a shape of any size.
        texts = [self.draw.text().strip("\0").encode() for _ in range(3)]
        return np.resize(np.array(texts, object), shape)

    def dense(self, name: str, code: int, shape: tuple[int, ...]) -> Proto:
        self.tensors[name] = array = self.array(code, shape)
        return self.stored(name, code, array, may_leave=True)

    def sparse(self, name: str, code: int, shape: tuple[int, ...]) -> Proto:
        draw = self.draw
        self.tensors[name] = dense = self.array(code, shape).copy()
        dense.reshape(-1)[:: draw.integer(1, 3)] = b"" if dense.dtype.hasobject else 0
        values, places = sparse.split(dense, coordinates=draw.boolean())
        stored = self.stored(name, code, values, may_leave=True)
        has_indices = values.size or draw.runnable or not draw.unusual or draw.boolean()
        indices = self.stored("", _INT64, places, may_leave=draw.unusual) if has_indices else None
        return self.drawn(onnx.SparseTensorProto, dims=list(shape), values=stored, indices=indices)

    def stored(self, name: str, code: int, array: Array, may_leave: bool) -> Proto:
        """A `TensorProto` with typed, raw or external values."""
        draw, (_, dtype, field) = self.draw, onnx.DATA_TYPES[code]
        proto = self.drawn(onnx.TensorProto, name=name, data_type=code, dims=list(array.shape), **_NO_VALUES)
        if draw.unusual and draw.feature("segment", 4):
            proto["segment"] = self.drawn(onnx.Segment, begin=0, end=array.size)
        if dtype == "object":
            draw.variant("storage", ["typed"])
            return proto | {field: array.ravel().tolist()}
        raw = bytes(codecs.storage(dtype).encode(array))
        numbers = _typed(array, raw, dtype, field)
        # A NaN would not keep its bits as a Python float.
        ways = ["raw", "raw", *["typed"] * 2 * (not np.isnan(numbers).any())]
        way = draw.variant("storage", [*ways, "external"] if may_leave and (raw or draw.unusual) else ways)
        if way == "external":
            proto["data_location"] = onnx.EXTERNAL
            self.links.append((proto, self.appended(raw)))
            return proto
        return proto | ({"raw_data": raw} if way == "raw" else {field: numbers.tolist()})

    def appended(self, raw: bytes) -> dict[str, str]:
        """Add bytes to an external file. Returns the entries that lead to them."""
        draw = self.draw
        location = draw.choice([name for name in _LOCATIONS if name.isascii() or not draw.ascii])
        before = self.files.get(location, b"")
        (offset,), added = placing.end_to_end([raw], draw.choice([1, 16]), start=len(before))
        self.files[location] = before + bytes(added)
        pairs = {"location": location, "offset": str(offset)}
        return pairs if draw.unusual and draw.boolean() else pairs | {"length": str(len(raw))}


def _typed(array: Array, raw: bytes, dtype: str, field: str) -> Array:
    """The entries of a tensor's typed field."""
    if field in ("float_data", "double_data"):
        return np.frombuffer(raw, "<f4" if field == "float_data" else "<f8")
    return Varints(dtype).numbers(array)
