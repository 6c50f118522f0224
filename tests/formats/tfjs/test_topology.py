"""What a topology says of its weights."""

import numpy as np

import tensorio
from tensorio.tensor import Role
from tests.formats.tfjs.support import entry, files_of, layer


def roles_in(topology, shapes):
    entries = [entry(name, [0] * rank) for name, rank in shapes.items()]
    model = tensorio.open(files_of(entries, {}, modelTopology=topology))
    return {name: tensor.role for name, tensor in model.tensors.items() if tensor.role}


def test_roles_from_layers():
    inner = layer("Sequential", "base", layers=[layer("Conv2D", "c/conv", groups=2), layer("Dense", "twice")])
    layers = [inner, layer("Conv2DTranspose", "up"), layer("SeparableConv2D", "s"), layer("Mine", "twice"), 5]
    shapes = {"base/c/conv/kernel": 4, "up/kernel:0": 4, "s/depthwise_kernel": 4, "twice/kernel": 2, "xup/kernel": 4}
    assert roles_in({"model_config": layer("Functional", "m", layers=layers)}, shapes) == {
        "base/c/conv/kernel": Role("conv", ("kh", "kw", "in", "out"), 2),
        "up/kernel:0": Role("transposed", ("kh", "kw", "out", "in")),
        "s/depthwise_kernel": Role("depthwise", ("kh", "kw", "in", "multiplier")),
    }


def test_roles_from_operations():
    nodes = [
        {"op": "Identity", "name": "k/read", "input": ["k"]},
        {"op": "Identity", "name": "loop", "input": ["loop"]},
        {"op": "_FusedConv2D", "input": ["x", "k/read:0", "b", "^t"]},
        {"op": "MatMul", "input": ["x", "t"], "attr": {"transpose_b": {"b": True}}},
        {"op": "MatMul", "input": ["left", "tied"]},
        {"op": "GatherV2", "input": ["tied", None]},
    ]
    assert roles_in({"node": nodes}, {"k": 4, "b": 1, "t": 2, "tied": 2, "left": 2, "loop": 1}) == {
        "k": Role("conv", ("kh", "kw", "in", "out")),
        "b": Role("other", ("out",)),
        "t": Role("dense", ("out", "in")),
    }


def test_roles_of_recurrent_layers():
    both = layer("Bidirectional", "b", layer=layer("SimpleRNN", "r"))
    layers = [layer("LSTM", "l"), layer("GRU", "g"), layer("GRU", "after", reset_after=True), both]
    shapes = {"l/lstm_cell/kernel": 2, "g/bias": 1, "after/bias": 2, "b/backward_r/recurrent_kernel": 2}
    assert roles_in(layer("Sequential", "m", layers=layers), shapes) == {
        "l/lstm_cell/kernel": Role("recurrent", ("in", "gates"), gates="ifgo"),
        "g/bias": Role("recurrent", ("gates",), gates="zrn"),
        "after/bias": Role("recurrent", ("gates", "out"), gates="zrnzrn"),
        "b/backward_r/recurrent_kernel": Role("recurrent", ("in", "gates"), gates="h"),
    }


def operators_of(model):
    return [operator[:5] for operator in model.binding.format.operators(model.binding.parsed)]


def test_operators_of_layers():
    inner = layer("Sequential", "base", layers=[layer("BatchNormalization", "n", center=False)])
    layers = [
        layer("InputLayer", "x"),
        inner | {"inbound_nodes": [[["x", 0, 0, {}]]]},
        layer("Mine", "sum") | {"inbound_nodes": [[["x", 0, 0, {}], ["base", 1, 0, {}]]]},
    ]
    names = ["n/moving_variance", "n/gamma", "n/moving_mean", "sum/scale"]
    model = tensorio.open(
        files_of([entry(name, [0]) for name in names], {}, modelTopology=layer("Model", "m", layers=layers))
    )
    assert operators_of(model) == [
        ("x", "InputLayer", [], ["x"], []),
        ("n", "BatchNormalization", ["x"], ["n"], ["n/gamma", "n/moving_mean", "n/moving_variance"]),
        ("base", "Sequential", ["n"], ["base"], []),
        ("sum", "Mine", ["x", "base"], ["sum"], ["sum/scale"]),
    ]


def test_operators_constants_and_bounds_of_a_graph():
    nodes = [
        {"op": "Placeholder", "name": "x"},
        *({"op": "Const", "name": name} for name in ("w", "top", "shape")),
        {"op": "Identity", "name": "w/read", "input": ["w"]},
        {"op": "Mul", "name": "m", "input": ["x:0", "w/read", "^top"]},
        {"op": "Minimum", "name": "low", "input": ["m", "top"]},
        {"op": "Reshape", "name": "y", "input": ["low", "shape"]},
    ]
    data = np.float32([1, np.inf] * 2).tobytes() + np.int32([1, 2]).tobytes()
    entries = [entry("w"), entry("top"), entry("shape", dtype="int32")]
    model = tensorio.open(files_of(entries, {"w.bin": data}, modelTopology={"node": nodes, "versions": {}}))
    assert operators_of(model) == [
        ("x", "Placeholder", [], ["x"], []),
        ("m", "Mul", ["x"], ["m"], ["w"]),
        ("low", "Minimum", ["m"], ["low"], ["top"]),
        ("y", "Reshape", ["low"], ["y"], ["shape"]),
    ]
    assert set(model.binding.format.constants(model.binding.parsed)) == {"shape"}
    assert [finding.tensor for finding in tensorio.check(model).findings] == ["w"]
