"""`check` and `repair` against onnxruntime: each model here is loaded by it, or refused."""

import os

import numpy as np
import pytest

import tensorio
from tests.support import exactly
from tests.support.onnx_models import (
    external,
    from_array,
    helper,
    model_of,
    network,
    onnx,
    output,
    saved,
    saved_apart,
    session,
    value,
    weights,
)

node = helper.make_node
W = from_array(weights(2, 2), "w")


def model(*nodes, tensors=(W,), inputs=None, ir=10, opsets=(("", 18),), functions=(), **more):
    proto = model_of(nodes, tensors, inputs or [value("x", 2, 2)], [value("y", 2, 2)], **more)
    proto.ClearField("opset_import")
    proto.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets)
    proto.functions.extend(functions)
    proto.ClearField("ir_version") if ir is None else setattr(proto, "ir_version", ir)
    return proto


def branching(*nodes, result="z"):
    branch = helper.make_graph(nodes, "b", [], [value(result, 2, 2)])
    yes = node("Constant", [], ["yes"], value=from_array(np.array(True)))
    return model(yes, node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch))


def calling(*nodes, called=True):
    function = helper.make_function("local", "F", ["a"], ["b"], nodes, [helper.make_opsetid(*entry) for entry in LOCAL])
    return model(node("F", ["x"], ["y"], domain="local") if called else RELU, opsets=LOCAL, functions=[function])


def twice(attribute_node):
    attribute_node.attribute.append(attribute_node.attribute[0])
    return attribute_node


LOCAL = ("", 18), ("local", 1)
RELU, ADD = node("Relu", ["x"], ["y"]), node("Add", ["x", "w"], ["y"])
EMPTY = onnx.SparseTensorProto(dims=[2, 2], values={"name": "w", "data_type": 1, "dims": [0]})
REFUSED = {
    "'gone', which nothing produces": model(node("Add", ["x", "gone"], ["y"])),
    "'lost', which nothing produces": branching(node("Relu", ["lost"], ["z"])),
    "'c', which nothing produces": calling(node("Relu", ["c"], ["b"])),
    "'y' is produced by nothing": model(node("Relu", ["x"], ["z"])),
    "straight from an outer graph": branching(result="x"),
    "'y' is defined twice": model(RELU, ADD),
    "'w' is defined twice": model(node("Relu", ["x"], ["w"]), ADD),
    "also defined in an outer graph": branching(node("Relu", ["x"], ["w"]), node("Relu", ["w"], ["z"])),
    "2 nodes are named 'n'": model(node("Relu", ["x"], ["a"], "n"), node("Relu", ["a"], ["y"], "n")),
    "its own result": model(node("Add", ["x", "y"], ["a"]), node("Relu", ["a"], ["y"])),
    "calls itself": calling(node("F", ["a"], ["b"], domain="local")),
    "is no ONNX operator": model(node("Rellu", ["x"], ["y"])),
    "needs operator set 20": model(node("Gelu", ["x"], ["y"])),
    "was removed": model(node("Upsample", ["x", "w"], ["y"])),
    "untranslated": model(node("ATen", ["x"], ["y"], domain="aten"), opsets=[("", 18), ("aten", 1)]),
    "does not import": model(node("Mine", ["x"], ["y"], domain="mine")),
    "takes at most 1": model(node("Relu", ["x", "w"], ["y"])),
    "lacks its input 1": model(node("Add", ["x", ""], ["y"])),
    "lacks the attribute 'axis'": model(node("Concat", ["x"], ["y"])),
    "does not take": model(node("Relu", ["x"], ["y"], alpha=1.0)),
    "wrong type": model(node("Softmax", ["x"], ["y"], axis=1.0)),
    "'axis' twice": model(twice(node("Softmax", ["x"], ["y"], axis=1))),
    "must have one type": model(ADD, tensors=[from_array(np.ones((2, 2), "e"), "w")]),
    "must be int64": model(node("Reshape", ["x", "w"], ["y"]), tensors=[from_array(np.int32([2, 2]), "w")]),
    "an integer type": model(node("Gather", ["x", "w"], ["y"])),
    "declared as float32, but is float16": model(node("Cast", ["x"], ["y"], to=10)),
    "its initializer is": model(ADD, inputs=[value("x", 2, 2), helper.make_tensor_value_info("w", 10, [2, 2])]),
    "'x' has no type": model(RELU, inputs=[onnx.ValueInfoProto(name="x")]),
    "unknown data type 99": model(RELU, inputs=[helper.make_tensor_value_info("x", 99, [])]),
    "casts to the unknown": model(node("Cast", ["x"], ["y"], to=99)),
    "another shape": model(ADD, inputs=[value("x", 2, 2), value("w", 3, 2)]),
    "has no value": model(node("Constant", [], ["y"])),
    "has no indices": model(ADD, tensors=[], sparse_initializer=[EMPTY]),
    "IR version 3 does not allow": model(RELU, ir=3),
    "no IR version": model(RELU, ir=None),
    "IR version 99": model(RELU, ir=99),
    "no version 99": model(RELU, opsets=[("", 99)]),
    "no operator set": model(RELU, tensors=[], ir=2, opsets=[]),
}
NORM = node("GroupNormalization", ["x", "s", "s"], ["y"], num_groups=2)
LOADED = {
    "withdrawn by the standard alone": model(NORM, tensors=[from_array(weights(2), "s")]),
    "constant twice": model(node("Constant", [], ["w"], "n", value=W), node("Add", ["x", "w"], ["y"], "n")),
    "unsorted": model(node("Relu", ["a"], ["y"]), node("Relu", ["x"], ["a"])),
    "outer value": branching(node("Add", ["x", "w"], ["z"])),
    "function": calling(node("Relu", ["a"], ["b"])),
    "unused function": calling(node("Add", ["a", "gone"], ["b"]), called=False),
    "contributed": model(node("Gelu", ["x"], ["y"], domain="com.microsoft")),
    "extra operator": model(node("LayerNormalization", ["x", "w"], ["y"], axis=0), opsets=[("", 12)]),
    "long domain": model(node("Relu", ["x"], ["y"], domain="ai.onnx"), opsets=[("ai.onnx", 18)]),
    "left out": model(node("Clip", ["x", "", ""], ["y"])),
    "private attribute": model(node("Relu", ["x"], ["y"], __note=1)),
    "initializer twice": model(ADD, tensors=[W, W]),
    "initializer is no input": model(ADD, ir=3),
    "set not named": model(node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml")),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_onnxruntime_refuses_is_a_finding(cause):
    data = REFUSED[cause].SerializeToString()
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session(data)
    assert any(cause in finding.message for finding in tensorio.check({"m.onnx": data}).findings)


@pytest.mark.parametrize("name", LOADED)
def test_what_onnxruntime_loads_is_none(name):
    session(data := LOADED[name].SerializeToString())
    assert tensorio.check(data).findings == []


def test_an_operator_that_the_application_must_register_is_a_note():
    proto = model(node("Mine", ["x"], ["y"], domain="mine"), opsets=[("", 18), ("mine", 1)])
    report = tensorio.check(proto.SerializeToString())
    assert (report.ok, [note.kind for note in report.notes]) == (True, ["custom-operator"])


def test_agreement_on_a_model_with_one_wrong_bit():
    """Every byte but those of the weights, in turn. What is missed are shapes that do not fit."""
    data = network().SerializeToString()
    spared = {t.offset + n for t in tensorio.open(data).tensors.values() if t.size > 8 for n in range(t.nbytes)}
    refused, found, blamed = set(), set(), set()
    for place in sorted(set(range(len(data))) - spared):
        damaged = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        try:
            session(damaged)
        except Exception:
            refused.add(place)
        kinds = {finding.kind for finding in tensorio.check({"m.onnx": damaged}).findings}
        found.update([place] if kinds else [])
        blamed.update([place] if "runtime-rule" in kinds else [])
    assert len(found & refused) >= 0.95 * len(refused) > 300
    assert blamed <= refused


def repairs(path, cause, expected):
    """onnxruntime refuses the model, `check` names the cause, and the repaired copy computes what it should."""
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session(path)
    finding = tensorio.check(path).findings[0]
    assert cause in finding.message
    assert "tensorio repair" in finding.message
    assert tensorio.repair(path, repaired := path.parent.with_name("repaired") / "m.onnx")
    assert exactly(output(repaired)) == exactly(expected)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (("location", "{folder}/sub/w"), "absolute"),
        (("location", "C:\\Users\\me\\sub\\w"), "absolute"),
        pytest.param(("location", "sub\\w"), "backslash", marks=pytest.mark.skipif(os.name == "nt", reason="it loads")),
        (("basepath", "/home/me"), "unknown or repeated key"),
    ],
)
def test_external_entries_are_repaired(tmp_path, entry, cause):
    (tmp_path / "in/sub").mkdir(parents=True)
    path = saved_apart(tmp_path / "in/m.onnx", location="sub/w")
    expected, proto = output(path), onnx.load(path, load_external_data=False)
    entries = proto.graph.initializer[0].external_data
    changed = entries[0] if entry[0] == "location" else entries.add(key=entry[0])
    changed.value = entry[1].format(folder=path.parent)
    path.write_bytes(proto.SerializeToString())
    repairs(path, cause, expected)


def test_a_shape_in_external_data_is_repaired_and_never_written(tmp_path):
    proto = network()
    proto.graph.initializer[2].CopyFrom(from_array(np.int64([-1, 8]), "shape"))
    expected = output(whole := saved(proto, tmp_path / "whole.onnx"))
    repairs(
        saved(proto, tmp_path / "in/m.onnx", save_as_external_data=True, size_threshold=0), "gives a shape", expected
    )
    tensorio.convert(whole, tmp_path / "apart.onnx", threshold=0)
    assert exactly(output(tmp_path / "apart.onnx")) == exactly(expected)


def test_constants_that_a_shape_is_computed_of_stay_in_the_model(tmp_path):
    proto = network()
    del proto.graph.initializer[2]
    proto.graph.initializer.extend([from_array(np.int64([-1]), "rows"), from_array(np.int64([8]), "columns")])
    proto.graph.node.insert(0, helper.make_node("Concat", ["rows", "columns"], ["shape"], axis=0))
    tensorio.convert(whole := saved(proto, tmp_path / "whole.onnx"), apart := tmp_path / "apart.onnx", threshold=0)
    with tensorio.open(apart) as model:
        assert model.tensors["rows"].file == "apart.onnx" and len(model.files) == 2
    assert exactly(output(apart)) == exactly(output(whole))


def test_surplus_bytes_are_dropped(tmp_path):
    expected = output(path := saved(network(), tmp_path / "in/m.onnx"))
    path.write_bytes(path.read_bytes() + bytes(9))
    repairs(path, "9 bytes", expected)


def test_bytes_that_may_be_a_lost_function_are_not_dropped(tmp_path):
    proto = calling(node("Relu", ["a"], ["b"]))
    whole = proto.SerializeToString()
    proto.ClearField("functions")
    damaged = proto.SerializeToString() + b"\0" + whole[proto.ByteSize() + 1 :]
    with pytest.raises(tensorio.Error, match="nothing was written"):
        tensorio.repair({"m.onnx": damaged}, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    "tensor",
    [
        external("w", [2, 2], location="w", ofset=16),
        onnx.TensorProto(name="w", data_type=1, dims=[2], raw_data=bytes(16)),
    ],
)
def test_what_would_need_a_guess_is_not_repaired(tmp_path, tensor):
    files = {"m.onnx": model(ADD, tensors=[tensor]).SerializeToString(), "w": bytes(32)}
    with pytest.raises(tensorio.FormatError, match="without guessing"):
        tensorio.repair(files, tmp_path / "m.onnx")


@pytest.mark.parametrize(("second", "bias", "transposed"), [(6, 3, 0), (5, 3, 0), (6, 4, 0), (6, 1, 1), (5, 3, 1)])
def test_weights_of_the_wrong_size_are_a_finding_exactly_if_it_refuses_them(second, bias, transposed):
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Relu", ["h"], ["r"])]
    nodes += [node("Gemm", ["r", "b"], ["g"], transB=transposed), node("Add", ["g", "c"], ["y"])]
    shapes = {"a": (4, 6), "b": (3, second) if transposed else (second, 3), "c": (bias,)}
    tensors = [from_array(np.ones(shape, "f"), name) for name, shape in shapes.items()]
    data = model_of(nodes, tensors, [value("x", 2, 4)], [value("y", 2, None)]).SerializeToString()
    if tensorio.check(data).ok:
        session(data).run(None, {"x": np.ones((2, 4), "f")})
    else:
        with pytest.raises(Exception, match="ShapeInferenceError"):
            session(data)
