"""16-bit weights behind `Cast`, judged by the checker and by onnxruntime."""

import numpy as np
import pytest

import tensorio
from tests.support import contents, exactly
from tests.support.onnx_models import (
    from_array,
    helper,
    model_of,
    network,
    onnx,
    output,
    saved,
    saved_apart,
    value,
    weights,
)

LARGE = ["constant", "inner", "raw", "typed"]
node = helper.make_node


def dtypes(path):
    with tensorio.open(path) as model:
        return {name: tensor.dtype.name for name, tensor in model.tensors.items()}


def size(path):
    return sum(file.stat().st_size for file in path.parent.iterdir())


def rounded(path, dtype, names=LARGE):
    """A float32 copy whose weights numpy has rounded."""
    with tensorio.open(path) as model:
        for name in names:
            model[name] = model[name].astype(dtype).astype(np.float32)
        model.save(copy := path.parent.with_name("rounded") / "m.onnx")
    return copy


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*[(kind, "float16") for kind in ("inline", "apart", "described", "old")], ("inline", "bfloat16")],
)
def test_weights_halve_and_come_back(tmp_path, kind, dtype):
    path, half, back = (tmp_path / folder / "m.onnx" for folder in ("in", "half", "back"))
    proto = network()
    if kind == "described":
        proto.graph.value_info.extend([value("raw", 32, 32), value("constant", 32, 32)])
    if kind == "old":
        proto.ir_version = 3
        proto.graph.input.extend(
            helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in proto.graph.initializer
        )
        branch = proto.graph.node[4].attribute[1].g
        branch.node.insert(0, node("Constant", [], ["inner"], value=branch.initializer.pop()))
    saved_apart(path) if kind == "apart" else saved(proto, path)
    tensorio.convert(path, half, dtype)
    assert dtypes(half) == dtypes(path) | dict.fromkeys(LARGE, dtype)
    assert size(half) < 0.56 * size(path)
    expected = rounded(path, dtype)
    assert exactly(output(half)) == exactly(output(expected))
    assert tensorio.check(half).ok
    tensorio.convert(half, back, "float32")
    assert contents(tensorio.load(back)) == contents(tensorio.load(expected))
    assert exactly(output(back)) == exactly(output(expected))
    assert [n.op_type for n in onnx.load(back).graph.node] == [n.op_type for n in proto.graph.node]


def test_casting_again_adds_no_node_and_keep_spares_a_weight(cli, tmp_path):
    path = saved(network(), tmp_path / "in/m.onnx")
    half = tmp_path / "half.onnx"
    assert cli("convert", path, half, "--dtype", "float16", "--keep", "ra*").code == 0
    assert dtypes(half)["raw"] == "float32"
    assert exactly(output(half)) == exactly(output(rounded(path, "float16", ["constant", "inner", "typed"])))
    tensorio.convert(half, again := tmp_path / "again.onnx", "bfloat16", external="one")
    assert [n.op_type for n in onnx.load(again).graph.node].count("Cast") == 3
    assert {dtypes(again)[name] for name in LARGE} == {"bfloat16"}
    assert output(again).shape == (4, 8)


def test_a_halved_weight_can_be_assigned_and_updated(tmp_path):
    tensorio.convert(saved(network(), tmp_path / "m.onnx"), half := tmp_path / "half.onnx", "float16")
    before, new = output(half), tmp_path / "new.onnx"
    with tensorio.open(half) as model:
        model["raw"] = -model["raw"].astype(np.float32)
        model.save(new)
    assert exactly(output(new)) == exactly(-before)
    tensorio.update(half, {"inner": -weights(32, 32, seed=4)}, new)
    assert exactly(output(new)) == exactly(-before)
    assert tensorio.diff(tmp_path / "m.onnx", half)


def test_a_weight_that_a_subgraph_reads_from_outside_is_cast_before_it(tmp_path):
    def branch(result):
        return helper.make_graph([node("MatMul", ["w_float32", "w"], [result])], result, [], [value(result, 1, 32)])

    nodes = [
        node("Neg", ["x"], ["w_float32"]),
        node("If", ["yes"], ["y"], then_branch=branch("a"), else_branch=branch("b")),
    ]
    tensors = [from_array(weights(32, 32), "w"), from_array(np.array(True), "yes")]
    path = saved(model_of(nodes, tensors, [value("x", 1, 32)], [value("y", 1, 32)]), tmp_path / "in/m.onnx")
    tensorio.convert(path, half := tmp_path / "half.onnx", "float16")
    assert dtypes(half)["w"] == "float16"
    assert exactly(output(half)) == exactly(output(rounded(path, "float16", ["w"])))


def test_what_must_be_exact_stays(tmp_path):
    nodes = [
        node("Reshape", ["indices", "x"], ["flat"]),
        node("Cast", ["flat"], ["whole"], to=7),
        node("DequantizeLinear", ["x", "scale"], ["a"]),
        node("Div", ["weight", "divisor"], ["b"]),
        node("Add", ["mask", "default"], ["c"]),
        node("BatchNormalization", ["x", "small", "small", "small", "variance"], ["d"]),
        node("Mul", ["x", "frequencies"], ["angles"]),
        node("Sin", ["angles"], ["e"]),
        node("Add", ["x", "tiny"], ["f"]),
    ]
    arrays = {
        name: weights(512)
        for name in ("indices", "scale", "divisor", "variance", "frequencies", "default", "result", "weight")
    }
    arrays["tiny"] = weights(512) * np.float32(1e-9)
    arrays |= {"small": weights(255), "mask": np.triu(np.full((32, 32), np.finfo("f").min, "f"), 1)}
    proto = model_of(nodes, [from_array(a, name) for name, a in arrays.items()], [value("default")], [value("result")])
    tensorio.convert(proto.SerializeToString(), tmp_path / "m.onnx", "float16")
    assert dtypes(tmp_path / "m.onnx") == dict.fromkeys(arrays, "float32") | {"weight": "float16"}


@pytest.mark.parametrize(
    ("dtype", "opset", "factor", "cause"),
    [("int8", 18, 1, "not as int8"), ("bfloat16", 12, 1, "needs operator set 13"), ("float16", 18, 1e6, "'w'")],
)
def test_a_cast_that_cannot_work_is_refused(tmp_path, dtype, opset, factor, cause):
    proto = model_of([node("MatMul", ["x", "w"], ["y"])], [from_array(weights(64, 64) * np.float32(factor), "w")])
    proto.opset_import[0].version = opset
    with pytest.raises(tensorio.Error, match=cause):
        tensorio.convert(proto.SerializeToString(), tmp_path / "m.onnx", dtype)
    assert not list(tmp_path.iterdir())
