"""The shared graph, and that formats get the same answers from it."""

import numpy as np
import pytest

import tensorio
from tensorio.adapter import graph as facts
from tensorio.adapter.graph import Graph, Operator, OperatorKind, Parameter
from tensorio.tensor import Role, Tensor

DENSE = OperatorKind({1: Parameter("weight", Role("dense", ("in", "out")))})


def graph_of(*rows, inputs=("x",), **arrays):
    operators = [Operator.of(out, "Op", operands.split(), [out], kind=kind) for out, kind, operands in rows]
    return Graph(operators, {name: Tensor.of(name, array) for name, array in arrays.items()}, inputs)


def test_a_weight_is_followed_through_decoders_and_transposes():
    transpose = facts.MOVES._replace(action="transpose")
    rows = [("f", facts.DECODES, "w"), ("t", transpose, "f"), ("h", DENSE, "x t"), ("y", facts.ADDS, "b h")]
    graph = graph_of(*rows, w=np.eye(2, 3), b=np.arange(2.0))
    assert graph.roles() == {"w": Role("dense", ("out", "in")), "b": Role("other", ("out",))}
    assert [(use.operator.name, use.slot) for use in graph.consumers("w")] == [("t", 0)]
    assert [(use.operator.name, use.slot) for use in graph.consumers("w", facts.moving)] == [("h", 1)]
    assert (graph.source("f").name, graph.source("t"), graph.producer("t").weights) == ("w", None, ["w"])


def test_an_edge_dangles_if_nothing_or_only_a_later_operator_produces_it():
    graph = graph_of(("a", facts.ADDS, "x b"), ("b", facts.ADDS, "w lost"), w=np.ones(1))
    assert [use.operator.operands[use.slot] for use in graph.dangling()] == ["lost"]
    assert [use.operator.operands[use.slot] for use in graph.dangling(in_order=True)] == ["b", "lost"]


def test_a_cycle_of_decoders_ends():
    graph = graph_of(("a", facts.DECODES, "b"), ("b", facts.DECODES, "a"), ("a", facts.DECODES, "w"), w=np.ones(2))
    assert (graph.source("a"), graph.consumers("w"), graph.roles()) == (None, [], {})


def test_operators_that_list_only_inputs_and_weights_get_operands():
    graph = Graph([Operator("fc", "Dense", ["x"], ["y"], ["w"])], {"w": Tensor.of("w", np.eye(2))})
    assert [(use.operator.weights, use.slot) for use in graph.uses("w")] == [(["w"], 1)]


def added_in_onnx(array):
    from tests.support.onnx_models import from_array, helper, model_of, value

    nodes, ports = [helper.make_node("Add", ["x", "t"], ["y"])], ([value("x", 3)], [value("y", 3)])
    return {"m.onnx": model_of(nodes, [from_array(array, "t")], *ports).SerializeToString()}


def added_in_tflite(array):
    from tests.formats.tflite.reference import Net

    net = Net(3)
    net.add("ADD", [net.input, net.constant("t", array)], (3,), "AddOptions")
    return {"m.tflite": net.packed()}


def added_in_ncnn(array):
    from tensorio.formats.ncnn import Layer, build

    layers = [Layer("Input", "in", [], ["x"]), Layer("MemoryData", "t", [], ["c"], {0: 3})]
    return build([*layers, Layer("BinaryOp", "add", ["x", "c"], ["y"])], {"t.data": array}).to_bytes()


@pytest.mark.parametrize("added", [added_in_onnx, added_in_tflite, added_in_ncnn])
@pytest.mark.parametrize(("values", "is_mask"), [([0, -1e9, -np.inf], True), ([0.5, 2, -np.inf], False)])
def test_formats_agree_on_what_a_mask_is(added, values, is_mask):
    model = tensorio.open(added(np.float32(values)))
    format, parsed = model.binding.format, model.binding.parsed
    assert set(format.constants(parsed)) == set(format.expects_non_finite(parsed)) == (set(model) if is_mask else set())
    assert bool(tensorio.check(model).findings) != is_mask
