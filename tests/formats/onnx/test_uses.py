"""What the graph says of its tensors: roles, operators, constants, scales and masks."""

import numpy as np
import pytest

import tensorio
from tests.support.onnx_models import from_array, helper, model_of, onnx, saved, session, value, weights

node = helper.make_node


def opened(nodes, **arrays):
    return tensorio.open(
        model_of(nodes, [from_array(np.asarray(a), name) for name, a in arrays.items()]).SerializeToString()
    )


def hook(model, name):
    return getattr(model.binding.format, name)(model.binding.parsed)


def test_roles():
    shapes = {"conv": (4, 1, 3, 3), "bias": (4,), "up": (4, 2, 3), "gemm": (2, 3), "flipped": (2, 3), "tied": (2, 2)}
    nodes = [
        helper.make_node("Conv", ["x", "conv", "bias"], ["a"], group=4),
        helper.make_node("ConvTranspose", ["x", "up"], ["b"]),
        helper.make_node("Gemm", ["x", "gemm"], ["c"]),
        helper.make_node("Gemm", ["x", "flipped"], ["d"], transB=1),
        helper.make_node("MatMul", ["x", "tied"], ["e"]),
        helper.make_node("Gather", ["tied", "x"], ["f"]),
    ]
    proto = model_of(nodes, [from_array(weights(*shape), name) for name, shape in shapes.items()])
    tensors = tensorio.open(proto.SerializeToString()).tensors
    assert {name: tensor.axes for name, tensor in tensors.items()} == {
        "conv": ("out", "in", "kh", "kw"),
        "bias": ("out",),
        "up": ("in", "out", "kw"),
        "gemm": ("in", "out"),
        "flipped": ("out", "in"),
        "tied": None,
    }
    assert tensors["conv"].role.groups == 4


def test_roles_and_operators_see_through_other_encodings():
    nodes = [
        node("Cast", ["half"], ["wide"], to=1),
        node("Identity", ["wide"], ["same"]),
        node("Transpose", ["same"], ["turned"], perm=[1, 0]),
        node("MatMul", ["x", "turned"], ["a"]),
        node("DequantizeLinear", ["bytes", "scale"], ["kernel"]),
        node("Conv", ["a", "kernel"], ["b"], "conv"),
        node("LSTM", ["b", "W", "R", "B"], ["c"], hidden_size=1),
    ]
    recurrent = {"W": weights(1, 4, 3), "R": weights(1, 4, 1), "B": weights(1, 8)}
    model = opened(nodes, half=np.ones((2, 3), "e"), bytes=np.ones((2, 2, 1), "b"), scale=np.float32(1), **recurrent)
    assert (model.tensors["half"].axes, model.tensors["bytes"].axes) == (("out", "in"), ("out", "in", "kw"))
    assert [model.tensors[name].role.gates for name in recurrent] == ["iofg", "iofg", "iofgiofg"]
    assert [operator[:5] for operator in hook(model, "operators")][-2:] == [
        ("conv", "Conv", ["a"], ["b"], ["bytes"]),
        ("c", "LSTM", ["b"], ["c"], ["W", "R", "B"]),
    ]


def test_a_name_means_the_tensor_of_its_own_scope():
    def branch(**attributes):
        product = node("Gemm", ["x", "w"], ["y"], **attributes)
        return helper.make_graph([product], "b", [], [value("y")], [from_array(weights(2, 2), "w")])

    model = opened([node("If", ["c"], ["z"], else_branch=branch(), then_branch=branch(transB=1))])
    assert {name: tensor.axes for name, tensor in model.tensors.items()} == {"w": ("in", "out"), "w#2": ("out", "in")}


def test_constants_are_told_from_weights():
    nodes = [
        node("Reshape", ["x", "shape"], ["a"]),
        node("Resize", ["a", "", "factors"], ["b"]),
        node("Mul", ["b", "scalar"], ["c"]),
        node("Add", ["c", "fill"], ["d"]),
        node("Conv", ["d", "dead", "no_bias"], ["e"]),
        node("MatMul", ["e", "dense"], ["f"]),
        node("Add", ["f", "one_bias"], ["g"]),
        node("Mul", ["g", "gain"], ["h"]),
        node("Cast", ["whole"], ["cast"], to=1),
        node("MatMul", ["h", "cast"], ["y"]),
    ]
    constants = {"shape": [2, -1], "factors": np.float32([1, 2]), "scalar": np.float32(3), "fill": np.full(5, 2, "f")}
    constants["no_bias"] = np.zeros(2, "f")
    learned = {"dead": np.zeros((2, 2, 1), "f"), "dense": weights(2, 1), "one_bias": weights(1), "gain": weights(4)}
    assert hook(opened(nodes, **constants, **learned, whole=[[1, 2]]), "constants") == constants.keys()


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes"),
    [
        ("uint8", (), {}),
        ("int8", (1,), {}),
        ("int8", (6,), {}),
        ("uint8", (4,), {"axis": 0}),
        ("int8", (6,), {"axis": -1}),
        ("int4", (4, 2), {"axis": 1, "block_size": 4}),
        ("uint4", (2, 6), {"axis": 0, "block_size": 2}),
    ],
)
@pytest.mark.parametrize("has_zero", [False, True])
def test_dequantized_values_are_those_of_onnxruntime(tmp_path, dtype, shape, attributes, has_zero):
    random, dtype = (
        np.random.default_rng(0),
        onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype.upper())),
    )
    arrays = {"q": random.integers(0, 8, (4, 6)).astype(dtype), "scale": np.asarray(random.random(shape), "f")}
    if has_zero:
        arrays["zero"] = np.asarray(random.integers(0, 8, shape)).astype(dtype)
    tensors = [from_array(array, name) for name, array in arrays.items()]
    proto = model_of([node("DequantizeLinear", list(arrays), ["y"], **attributes)], tensors, [], [value("y", 4, 6)])
    proto.opset_import[0].version = 21
    path = saved(proto, tmp_path / "m.onnx")
    np.testing.assert_array_equal(tensorio.load(path, dequantize=True)["q"], session(path).run(None, {})[0])


def product_with_identity(tmp_path, op, arrays, rows, **attributes):
    """The weights by which one of onnxruntime's own operators multiplies, and those that tensorio gives."""
    nodes = [node(op, ["x", *arrays], ["y"], domain="com.microsoft", **attributes)]
    tensors = [from_array(array, name) for name, array in arrays.items()]
    proto = model_of(nodes, tensors, [value("x", rows, rows)], [value("y", rows, None)])
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    path = saved(proto, tmp_path / "m.onnx")
    return session(path).run(None, {"x": np.eye(rows, dtype="f")})[0], tensorio.load(path, dequantize=True)["q"]


@pytest.mark.parametrize(("bits", "zero"), [(2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None)])
def test_packed_blocks_are_those_of_onnxruntime(tmp_path, bits, zero):
    random = np.random.default_rng(0)
    arrays = {"q": random.integers(0, 256, (5, 3, 2 * bits), np.uint8), "scale": weights(15)}
    if zero:
        arrays["zero"] = weights(15, seed=1) if zero == "float" else random.integers(0, 256, 5 * bits // 2, np.uint8)
    theirs, ours = product_with_identity(tmp_path, "MatMulNBits", arrays, 40, K=40, N=5, bits=bits, block_size=16)
    np.testing.assert_allclose(ours, theirs.T, atol=1e-5)


def test_a_fused_dynamic_product_is_that_of_onnxruntime(tmp_path):
    arrays = {"q": np.arange(24, dtype="u1").reshape(4, 6), "scale": weights(6), "zero": np.arange(6, dtype="u1")}
    np.testing.assert_allclose(*product_with_identity(tmp_path, "DynamicQuantizeMatMul", arrays, 4), atol=1e-5)


def test_the_scales_of_dynamic_quantization_are_not_halved(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    nodes, dense = [node("MatMul", ["x", "w"], ["y"])], from_array(weights(2, 300), "w")
    path = saved(model_of(nodes, [dense], [value("x", 1, 2)], [value("y", 1, 300)]), tmp_path / "m.onnx")
    quantization.quantize_dynamic(path, tmp_path / "q.onnx", per_channel=True)
    with pytest.raises(tensorio.Error, match="expects its integers"):
        tensorio.convert(tmp_path / "q.onnx", tmp_path / "floats.onnx", dequantize=True)
    tensorio.convert(tmp_path / "q.onnx", tmp_path / "half.onnx", "float16", outcome=(said := []).append)
    assert "dequantize" not in str(said[0])
    assert tensorio.load(tmp_path / "half.onnx")["w_scale"].dtype == np.float32


def test_dynamic_quantization_is_undone_to_within_half_a_step(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    arrays = {"table": weights(9, 8), "dense": weights(8, 8, seed=1)}
    nodes = [
        node("Gather", ["table", "ids"], ["rows"]),
        node("Sin", ["rows"], ["a"]),
        node("MatMul", ["a", "dense"], ["y"]),
    ]
    tensors, ids = [from_array(a, name) for name, a in arrays.items()], helper.make_tensor_value_info("ids", 7, [2])
    path = saved(model_of(nodes, tensors, [ids], [value("y", 2, 8)]), tmp_path / "m.onnx")
    quantization.quantize_dynamic(path, tmp_path / "q.onnx", per_channel=True)
    with tensorio.open(tmp_path / "q.onnx") as model:
        for name, array in arrays.items():
            scaled = hook(model, "scales")[f"{name}_quantized"]
            assert (abs(scaled.values.array() - array) <= scaled.step() * 0.501).all()


MASK = np.triu(np.full((4, 4), -np.inf, "f"), 1)


@pytest.mark.parametrize(
    ("nodes", "array", "is_sound"),
    [
        ([node("Add", ["x", "t"], ["y"])], MASK, True),
        ([node("Slice", ["t", "x", "x"], ["part"]), node("Add", ["x", "part"], ["y"])], MASK, True),
        ([node("Add", ["x", "t"], ["a"]), node("Softmax", ["a"], ["y"])], MASK + weights(4, 4), True),
        ([node("Max", ["x", "t"], ["y"])], np.float32([1, -np.inf, np.inf]), True),
        ([node("Add", ["x", "t"], ["y"])], MASK + weights(4, 4), False),
        ([node("Add", ["x", "t"], ["a"]), node("Softmax", ["a"], ["y"])], np.float32([0, np.nan]), False),
        ([node("MatMul", ["x", "t"], ["y"])], np.minimum(MASK, -1e5), False),
    ],
)
def test_infinity_is_a_fault_only_where_it_has_no_meaning(nodes, array, is_sound):
    kinds = {finding.kind for finding in tensorio.check(opened(nodes, t=array)).findings}
    assert ("non-finite" not in kinds) == is_sound


def test_a_tree_may_split_on_nan():
    tree = node(
        "TreeEnsemble", ["x"], ["y"], domain="ai.onnx.ml", membership_values=from_array(np.float32([1, np.nan]))
    )
    assert "non-finite" not in {finding.kind for finding in tensorio.check(opened([tree])).findings}


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_dequantized_model_computes_the_same(tmp_path, dtype):
    arrays = {"q": np.arange(-12, 12, dtype="i1").reshape(4, 6), "scale": np.float32(2) ** np.arange(6, dtype="f")}
    nodes = [node("DequantizeLinear", ["q", "scale"], ["w"]), node("MatMul", ["x", "w"], ["y"])]
    tensors = [from_array(array, name) for name, array in arrays.items()]
    path = saved(model_of(nodes, tensors, [value("x", 4, 4)], [value("y", 4, 6)]), tmp_path / "m.onnx")
    tensorio.convert(path, out := tmp_path / "floats.onnx", dtype, dequantize=True)
    onnx.checker.check_model(out, full_check=True)
    assert tensorio.load(out)["q"].dtype == (dtype or "float32")
    (product,) = session(out).run(None, {"x": np.eye(4, dtype="f")})
    np.testing.assert_array_equal(product, arrays["q"] * arrays["scale"])
