"""TensorFlow Lite."""

import flatbuffers
import numpy as np
import tflite
from ai_edge_litert import schema_py_generated as litert

import tensorio
from benchmarks.harness import Case, touch, weights

PEER = "tflite"
DTYPES = {0: "f4", 1: "f2", 2: "i4", 3: "u1", 4: "i8", 6: "?", 7: "i2", 9: "i1"}


def write(path, shapes):
    """A chain of FULLY_CONNECTED layers with biases, from LiteRT's own classes."""
    model, graph = litert.ModelT(), litert.SubGraphT()
    model.version, model.buffers, model.subgraphs = 3, [litert.BufferT()], [graph]
    model.operatorCodes = [litert.OperatorCodeT()]
    model.operatorCodes[0].builtinCode = litert.BuiltinOperator.FULLY_CONNECTED
    graph.tensors, graph.operators = [], []

    def add(name, shape, is_constant):
        tensor, buffer = litert.TensorT(), litert.BufferT()
        tensor.name, tensor.shape, tensor.buffer = name, list(shape), len(model.buffers)
        buffer.data = weights(shape).ravel().view(np.uint8) if is_constant else None
        model.buffers.append(buffer)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    graph.inputs = graph.outputs = [add("input", (1, shapes[0][1]), False)]
    for number, shape in enumerate(shapes):
        operator, name = litert.OperatorT(), f"model/dense_{number}"
        operator.inputs = [*graph.outputs, add(f"{name}/MatMul", shape, True), add(f"{name}/BiasAdd", shape[:1], True)]
        graph.outputs = operator.outputs = [add(name, (1, shape[0]), False)]
        graph.operators.append(operator)
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def collect(path):
    """Every constant by name, as the `tflite` package gives them."""
    model, arrays = tflite.Model.GetRootAs(path.read_bytes(), 0), {}
    for subgraph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(subgraph.Tensors, range(subgraph.TensorsLength())):
            buffer = model.Buffers(tensor.Buffer())
            if buffer.DataLength():
                shape = tensor.ShapeAsNumpy() if tensor.ShapeLength() else ()
                arrays[tensor.Name()] = buffer.DataAsNumpy().view(DTYPES[tensor.Type()]).reshape(shape)
    return arrays


def reading(name, path, target):
    peers = {PEER: lambda: touch(collect(path).values())}
    return Case(f"{name}: open, read all", lambda: touch(tensorio.open(path).values()), peers, target)


def cases(folder):
    yield reading("28 MB", large := write(folder / "large.tflite", [(384, 384)] * 48), "2x")
    peers = {PEER: lambda: touch(collect(large).values())}
    yield Case("28 MB: the same with mmap=True", lambda: touch(tensorio.open(large, mmap=True).values()), peers)
