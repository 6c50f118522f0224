"""ONNX models made and run by the reference implementations."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
helper, from_array, to_array = onnx.helper, onnx.numpy_helper.from_array, onnx.numpy_helper.to_array
X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 32)


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def value(name, *shape):
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def model_of(nodes=(), initializers=(), inputs=(), outputs=(), **more):
    graph = helper.make_graph(nodes, "g", inputs, outputs, initializers, **more)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)], producer_name="tests")


def network():
    """Weights as a raw and a typed initializer, in a `Constant` and in a subgraph; and a small shape."""
    product = helper.make_node("MatMul", ["c", "inner"], ["d"])
    branch = helper.make_graph([product], "b", [], [value("d", 1, 32)], [from_array(weights(32, 32, seed=4), "inner")])
    other = helper.make_graph([helper.make_node("Neg", ["c"], ["e"])], "o", [], [value("e", 1, 32)])
    nodes = [
        helper.make_node("Constant", [], ["constant"], value=from_array(weights(32, 32, seed=1))),
        helper.make_node("MatMul", ["x", "raw"], ["a"]),
        helper.make_node("MatMul", ["a", "typed"], ["b"]),
        helper.make_node("MatMul", ["b", "constant"], ["c"]),
        helper.make_node("If", ["yes"], ["f"], then_branch=branch, else_branch=other),
        helper.make_node("Reshape", ["f", "shape"], ["y"]),
    ]
    initializers = [
        from_array(weights(32, 32, seed=2), "raw"),
        helper.make_tensor("typed", onnx.TensorProto.FLOAT, [32, 32], weights(32, 32, seed=3).ravel()),
        helper.make_tensor("shape", onnx.TensorProto.INT64, [2], [-1, 8]),
        from_array(np.array(True), "yes"),
    ]
    return model_of(nodes, initializers, [value("x", "batch", 32)], [value("y", 4, 8)])


def external(name, shape, **pairs):
    """A float32 tensor with these external-data pairs."""
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=1, data_location=1)
    for key, text in pairs.items():
        tensor.external_data.add(key=key, value=str(text))
    return tensor


def saved(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **options)
    return path


def saved_apart(path, **options):
    """`network`, with its raw weights in external data."""
    return saved(network(), path, save_as_external_data=True, convert_attribute=True, **options)


def session(path):
    """The model as onnxruntime loads it."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def output(path):
    """What onnxruntime computes, once the checker has accepted the model."""
    onnx.checker.check_model(path, full_check=True)
    return session(path).run(None, {"x": X})[0]
