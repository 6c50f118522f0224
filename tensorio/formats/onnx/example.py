"""Whole ONNX models for the fuzzer: every dtype, stored in every way, in every place where a tensor can lie."""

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

_LOCATIONS = ("model.onnx.data", "weights/part 2.bin", "权重")
_DOMAIN = "example"
_OPSETS = [{"domain": "", "version": 21}, {"domain": _DOMAIN, "version": 1}]
_DEEPEST = 2
_LAST_TYPE_OF_IR_10 = 22


def example(draw: fields.Draw) -> Example:
    return _Maker(draw).example()


class _Maker:
    """Tensors are made in the order in which they are written."""

    def __init__(self, draw: fields.Draw) -> None:
        self.draw = draw
        self.tensors: dict[str, Array] = {}
        self.files: dict[str, bytes] = {}
        self.links: list[tuple[Proto, dict[str, str]]] = []
        self.names = 0
        self.ir_version = 10
        self.has_external = draw.integer(0, 2) == 2

    def example(self) -> Example:
        draw, graph = self.draw, self.graph(0)
        kind = {"tensor_type": {"elem_type": 1, "shape": {"dim": [{"dim_param": "batch"}, {"dim_value": 3}]}}}
        graph["node"].append({"op_type": "Identity", "input": ["x"], "output": ["y"]})
        graph |= {"input": [{"name": "x", "type": kind}], "output": [{"name": "y", "type": kind}]}
        model: Proto = {
            "producer_name": draw.text(),
            "graph": graph,
            "opset_import": _OPSETS,
            "metadata_props": [{"key": key, "value": draw.text()} for key in draw.names(draw.count(2))],
            "training_info": [
                {"initialization": self.graph(1), "algorithm": self.graph(1)} for _ in range(draw.count(1))
            ],
            "functions": [self.function() for _ in range(draw.count(1))],
        }
        model["ir_version"] = self.ir_version
        companions = self.files
        for tensor, pairs in self.links:
            if draw.integer(0, 3) == 3:
                pairs["checksum"] = checksum(companions[pairs["location"]])
            tensor["external_data"] = [{"key": key, "value": value} for key, value in pairs.items()]
        return Example({"model.onnx": protobuf.spelled(draw, onnx.ModelProto, model), **companions}, self.tensors)

    def name(self) -> str:
        self.names += 1
        return f"v{self.names}/{self.draw.text(most=4)}"

    def graph(self, depth: int) -> Proto:
        draw = self.draw
        return {
            "name": self.name(),
            "node": [self.node(depth) for _ in range(draw.count(2))],
            "initializer": [self.dense(self.name()) for _ in range(draw.count(3 if depth == 0 else 1))],
            "value_info": [protobuf.drawn(draw, onnx.ValueInfoProto) for _ in range(draw.count(1) * draw.unusual)],
            "quantization_annotation": [protobuf.drawn(draw, onnx.TensorAnnotation) for _ in range(draw.count(1))],
            "sparse_initializer": [self.sparse(self.name()) for _ in range(draw.count(1))],
        }

    def function(self) -> Proto:
        name = self.name()
        return {
            "name": name,
            "domain": _DOMAIN,
            "opset_import": _OPSETS,
            "node": [self.node(1) for _ in range(self.draw.count(2))],
            "attribute_proto": [self.attribute("default", "t", f"{name}.default", 1)],
        }

    def node(self, depth: int) -> Proto:
        output = self.name()
        fields = ["t", "sparse_tensor", "tensors", "sparse_tensors", "ints", *["g", "graphs"] * (depth < _DEEPEST)]
        if self.draw.boolean():
            field = self.draw.choice(fields)
            attribute = self.attribute("held", field, f"{output}.held", depth)
            return {"op_type": "Holder", "domain": _DOMAIN, "output": [output], "attribute": [attribute]}
        name, field = self.draw.choice([("value", "t"), ("sparse_value", "sparse_tensor")])
        return {"op_type": "Constant", "output": [output], "attribute": [self.attribute(name, field, output, depth)]}

    def attribute(self, name: str, field: str, tensor_name: str, depth: int) -> Proto:
        value: Any
        if field == "ints":
            value = self.draw.integer(-9, 9)
        elif field.startswith("g"):
            value = self.graph(depth + 1)
        else:
            value = self.sparse(tensor_name) if field.startswith("sparse") else self.dense(tensor_name)
        listed = onnx.AttributeProto.members[field].repeated
        return {"name": name, "type": onnx.ATTRIBUTE_TYPES[field], field: [value] if listed else value}

    def array(self, code: int, shape: tuple[int, ...]) -> Array:
        if (dtype := onnx.DATA_TYPES[code][1]) != "object" or self.draw.unusual:
            return np.asarray(self.draw.array(dtype, shape))
        texts = [self.draw.text().strip("\0").encode() for _ in np.ndindex(shape)]
        return np.array(texts, object).reshape(shape)

    def dense(self, name: str) -> Proto:
        code = self.draw.choice(list(onnx.DATA_TYPES))
        self.tensors[name] = array = self.array(code, self.draw.shape())
        return self.stored(name, code, array, may_leave=True)

    def sparse(self, name: str) -> Proto:
        draw = self.draw
        code, shape = draw.choice([1, 7, 10, 8]), draw.shape(1, 3, least=1)
        self.tensors[name] = dense = self.array(code, shape).copy()
        dense.reshape(-1)[:: draw.integer(1, 3)] = b"" if dense.dtype.hasobject else 0
        values, indices = sparse.split(dense, coordinates=draw.boolean())
        proto = {"dims": list(shape), "values": self.stored(name, code, values, may_leave=True)}
        if values.size or draw.boolean():
            proto["indices"] = self.stored("", 7, indices, may_leave=draw.unusual)
        return proto

    def stored(self, name: str, code: int, array: Array, may_leave: bool) -> Proto:
        """A `TensorProto` with typed, raw or external values."""
        draw, (_, dtype, field) = self.draw, onnx.DATA_TYPES[code]
        proto: Proto = {"name": name, "data_type": code, "dims": list(array.shape)}
        if code > _LAST_TYPE_OF_IR_10:
            self.ir_version = 14
        if dtype == "object":
            return proto | {field: array.ravel().tolist()}
        raw = bytes(codecs.storage(dtype).encode(array))
        if self.has_external and may_leave and (raw or draw.unusual) and draw.boolean():
            location = draw.choice(_LOCATIONS)
            before = self.files.get(location, b"")
            (offset,), added = placing.end_to_end([raw], draw.choice([1, 16]), start=len(before))
            self.files[location] = before + bytes(added)
            pairs = {"location": location, "offset": str(offset), "length": str(len(raw))}
            if draw.unusual and draw.boolean():
                del pairs["length"]
            proto["data_location"] = onnx.EXTERNAL
            self.links.append((proto, pairs))
            return proto
        numbers = _typed(array, raw, dtype, field)
        # A NaN would not keep its bits as a Python float.
        if draw.boolean() and not np.isnan(numbers).any():
            return proto | {field: numbers.tolist()}
        return proto | {"raw_data": raw}


def _typed(array: Array, raw: bytes, dtype: str, field: str) -> Array:
    """The entries of a tensor's typed field."""
    if field in ("float_data", "double_data"):
        return np.frombuffer(raw, "<f4" if field == "float_data" else "<f8")
    return Varints(dtype).numbers(array)
