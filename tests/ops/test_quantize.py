"""`quantize=`: the runtimes compute with what we write, and `dequantize=True` undoes it."""

import numpy as np
import pytest

import tensorio
from tensorio import fuzz
from tests.support import write_files
from tests.support.onnx_models import (
    from_array,
    helper,
    model_of,
    network,
    onnx,
    output,
    saved,
    session,
    value,
    weights,
)

node = helper.make_node


def stored_as(path):
    return {name: tensor.codec.dtype_name for name, tensor in tensorio.open(path).tensors.items()}


def run(path, x):
    onnx.checker.check_model(path, full_check=True)
    return session(path).run(None, {"x": x})[0]


def error(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


def dense(path, *nodes, opset=18, shape=(2, 3, 64), result=None, **arrays):
    """`h = x @ w`, and then nodes that make `y` of it."""
    stored = [from_array(array, name) for name, array in {"w": weights(shape[-1], 64) / 8, **arrays}.items()]
    nodes = [node("MatMul", ["x", "w"], ["h"]), *(nodes or [node("Tanh", ["h"], ["y"])])]
    model = model_of(nodes, stored, [value("x", *shape)], [value("y", *result or [None] * len(shape))])
    model.opset_import[0].version, model.ir_version = opset, 7
    return saved(model, path)


# ONNX


@pytest.mark.parametrize(("type", "most_error"), [("int8", 0.03), ("int4", 0.4)])
@pytest.mark.parametrize("is_external", [False, True])
def test_onnx_weights_in_every_place_are_quantized_and_restored(tmp_path, type, most_error, is_external):
    source = saved(network(), tmp_path / "m.onnx", save_as_external_data=is_external, convert_attribute=is_external)
    tensorio.convert(source, small := tmp_path / "small.onnx", quantize=type)
    assert {name for name, dtype in stored_as(small).items() if dtype == type} == {"raw", "typed", "constant", "inner"}
    assert 0 < error(output(small), output(source)) < most_error
    assert not tensorio.check(small).findings
    assert tensorio.diff(source, small).same

    tensorio.convert(small, back := tmp_path / "back.onnx", dequantize=True)
    assert stored_as(back) == stored_as(source)
    assert error(output(back), output(small)) < 0.03  # onnxruntime may round the inputs of a quantized product


@pytest.mark.parametrize("type", ["int8", "int4"])
@pytest.mark.parametrize("shape", [(33, 41), (64, 64), (9001, 35), (35, 9001)])
@pytest.mark.parametrize("transposed", [0, 1])
def test_the_reference_decodes_each_value_to_within_half_a_step(tmp_path, type, shape, transposed):
    from onnx.reference import ReferenceEvaluator

    matrix = weights(*shape) * np.logspace(-3, 0, shape[1], dtype=np.float32)
    matrix[0] = matrix[:, 0] = 0
    nodes = [node("Gemm", ["x", "w"], ["y"], transB=transposed)]
    model = model_of(nodes, [from_array(matrix, "w")], [value("x", 1, shape[transposed])], [value("y", 1, None)])
    model.opset_import[0].version = 19  # the first for which the reference has this decoder
    source, small, outcomes = saved(model, tmp_path / "m.onnx"), tmp_path / "small.onnx", []
    tensorio.convert(source, small, quantize=type, outcome=outcomes.append)

    feed = {"x": np.zeros((1, shape[transposed]), np.float32)}
    (decoded,) = ReferenceEvaluator(onnx.load(small)).run(["w_float32"], feed)
    largest = np.abs(matrix).max(transposed, keepdims=True)
    assert (np.abs(decoded - matrix) <= 1.0001 * largest / {"int8": 254, "int4": 14}[type]).all()
    np.testing.assert_array_equal(tensorio.load(small, dequantize=True)["w"], decoded)
    assert (outcomes[0].changed, outcomes[0].worst_error) == (1, pytest.approx(error(decoded, matrix)))


def test_only_large_weights_are_quantized(tmp_path):
    nodes = [
        node("Add", ["h", "bias"], ["a"]),
        node("Add", ["a", "positions"], ["b"]),
        node("Gather", ["table", "ids"], ["rows"]),
        node("Gather", ["mask", "ids"], ["masked"]),
        node("Gather", ["frequencies", "ids"], ["angles"]),
        node("Sin", ["angles"], ["waves"]),
        node("Sum", ["b", "rows", "masked", "waves"], ["c"]),
        node("MatMul", ["c", "small"], ["y"]),
    ]
    large = dict.fromkeys(["positions", "table", "frequencies"], weights(32, 64))
    mask = np.triu(np.full((32, 64), -1e9, np.float32))
    arrays = {**large, "mask": mask, "bias": weights(64), "small": weights(64, 4), "ids": np.arange(32)}
    tensorio.convert(dense(tmp_path / "m.onnx", *nodes, shape=(32, 64), **arrays), tmp_path / "q.onnx", quantize="int8")
    assert {name for name, dtype in stored_as(tmp_path / "q.onnx").items() if dtype == "int8"} == {"w", "table"}


USES = {
    "tied embedding": (
        [
            node("Gather", ["v", "ids"], ["rows"]),
            node("Add", ["h", "rows"], ["a"]),
            node("Transpose", ["v"], ["t"]),
            node("MatMul", ["a", "t"], ["y"]),
        ],
        {"v": weights(99, 64), "ids": np.arange(3)},
    ),
    "transposed": ([node("Transpose", ["v"], ["t"]), node("MatMul", ["h", "t"], ["y"])], {"v": weights(40, 64)}),
    "batched": ([node("MatMul", ["h", "v"], ["y"])], {"v": weights(2, 64, 40)}),
    "on the left": (
        [node("Transpose", ["h"], ["t"], perm=[0, 2, 1]), node("MatMul", ["v", "t"], ["y"])],
        {"v": weights(40, 64)},
    ),
    "recurrent": (
        [node("LSTM", ["h", "v", "r"], ["", "y"], hidden_size=32)],
        {"v": weights(1, 128, 64) / 8, "r": weights(1, 128, 32) / 8},
    ),
}


@pytest.mark.parametrize("type", ["int8", "int4"])
@pytest.mark.parametrize("case", USES)
def test_onnxruntime_computes_with_the_values_that_we_read(tmp_path, case, type):
    nodes, arrays = USES[case]
    tensorio.convert(dense(tmp_path / "m.onnx", *nodes, **arrays), small := tmp_path / "q.onnx", quantize=type)
    assert stored_as(small)["v"] == type
    values = tensorio.load(small, dequantize=True)
    floats = dense(tmp_path / "floats.onnx", *nodes, **{name: values[name] for name in ("w", *arrays)})
    assert error(run(small, x := weights(2, 3, 64)), run(floats, x)) < 0.03


def test_a_kernel_with_few_inputs_gets_int8_for_int4(tmp_path):
    kernels = {"depthwise": weights(128, 1, 5, 5), "pointwise": weights(16, 128, 1, 1), "up": weights(16, 8, 3, 3)}
    nodes = [
        node("Conv", ["x", "depthwise"], ["a"], group=128, pads=[1] * 4),
        node("Conv", ["a", "pointwise"], ["b"]),
        node("ConvTranspose", ["b", "up"], ["y"]),
    ]
    stored = [from_array(array, name) for name, array in kernels.items()]
    source = saved(model_of(nodes, stored, [value("x", 1, 128, 4, 4)], [value("y", 1, 8, 4, 4)]), tmp_path / "m.onnx")
    tensorio.convert(source, small := tmp_path / "q.onnx", quantize="int4")
    assert [stored_as(small)[name] for name in kernels] == ["int8", "int4", "int8"]
    assert error(run(small, x := weights(1, 128, 4, 4)), run(source, x)) < 0.2


def test_patterns_keep_and_dtype_combine(tmp_path):
    source, small = saved(network(), tmp_path / "m.onnx"), tmp_path / "q.onnx"
    tensorio.convert(source, small, "float16", quantize={"*": "int4", "r*": "int8", "typed": "none"}, keep="inner")
    dtypes = [stored_as(small)[name] for name in ("constant", "raw", "typed", "inner")]
    assert dtypes == ["int4", "int8", "float16", "float32"]
    assert error(output(small), output(source)) < 0.3


def test_float16_weights_are_quantized_behind_a_cast_or_without(tmp_path):
    x = weights(2, 3, 64)
    tensorio.convert(source := dense(tmp_path / "m.onnx"), stored := tmp_path / "stored.onnx", "float16")
    nodes = [node("Cast", ["x"], ["a"], to=10), node("MatMul", ["a", "w"], ["b"]), node("Cast", ["b"], ["h"], to=1)]
    matrix = from_array(tensorio.load(stored)["w"], "w")
    model = model_of([*nodes, node("Tanh", ["h"], ["y"])], [matrix], [value("x", 2, 3, 64)], [value("y", 2, 3, 64)])
    for half, restored in (stored, "float32"), (saved(model, tmp_path / "computed.onnx"), "float16"):
        tensorio.convert(half, small := tmp_path / "q.onnx", quantize="int8")
        tensorio.convert(small, back := tmp_path / "back.onnx", dequantize=True)
        assert (stored_as(small)["w"], stored_as(back)) == ("int8", {"w": restored})
        assert max(error(run(path, x), run(source, x)) for path in (small, back)) < 0.05


@pytest.mark.parametrize("type", ["int8", "int4"])
def test_update_gives_what_quantizing_the_new_weights_would(tmp_path, type):
    old, new = weights(64, 64) / 8, weights(64, 64, seed=1) / 4
    for name, matrix in {"old": old, "new": new}.items():
        tensorio.convert(dense(tmp_path / "m.onnx", w=matrix), tmp_path / f"{name}.onnx", quantize=type)
    tensorio.update(tmp_path / "old.onnx", {"fc": new.T}, updated := tmp_path / "up.onnx", like={"fc": old.T})
    step = np.abs(new).max(0) / {"int8": 127, "int4": 7}[type]
    assert (np.abs(tensorio.load(updated, dequantize=True)["w"] - new) <= 0.51 * step).all()
    x = weights(2, 3, 64) / 8
    assert error(run(updated, x), run(tmp_path / "new.onnx", x)) < {"int8": 0.03, "int4": 0.25}[type]


def exported(path):
    """Two layers as torch's TorchScript exporter names them."""
    nodes = [
        node("MatMul", ["x", "onnx::MatMul_7"], ["a"], "/body/body.0/MatMul"),
        node("MatMul", ["a", "onnx::MatMul_8"], ["b"], "/head/MatMul"),
        node("Add", ["head.bias", "b"], ["y"], "/head/Add"),
    ]
    shapes = {"onnx::MatMul_7": (64, 64), "onnx::MatMul_8": (64, 256), "head.bias": (256,)}
    stored = [from_array(weights(*shape), name) for name, shape in shapes.items()]
    return saved(model_of(nodes, stored, [value("x", 1, 64)], [value("y", 1, 256)]), path)


@pytest.mark.parametrize(
    ("name", "options", "dtypes"),
    [
        ("q.onnx", {"dtype": "float16", "keep": "head.*"}, ["float16", "float32", "float32"]),
        ("q.onnx", {"dtype": "float16", "keep": "body.0.weight"}, ["float32", "float16", "float16"]),
        ("q.onnx", {"quantize": "int8", "keep": ["head.*"]}, ["int8", "float32", "float32"]),
        ("q.npz", {"dtype": "float16", "keep": "head.*"}, ["float16", "float32", "float32"]),
        ("q.onnx", {"quantize": {"head.*": "int8"}}, ["float32", "int8", "float32"]),
    ],
)
def test_a_pattern_matches_a_weight_by_its_module(tmp_path, name, options, dtypes):
    tensorio.convert(exported(tmp_path / "m.onnx"), tmp_path / name, **options)
    assert list(stored_as(tmp_path / name).values())[:3] == dtypes


NO_SIZES = np.zeros(0, np.float32)
OLD_SPELLINGS = {
    "softmax over several axes": (11, [node("Softmax", ["h"], ["y"])], {}),
    "softmax over the last axis": (11, [node("LogSoftmax", ["h"], ["y"], axis=2)], {}),
    "reduction": (11, [node("ReduceMean", ["h"], ["m"], axes=[1]), node("Sub", ["h", "m"], ["y"])], {}),
    "sum": (9, [node("ReduceSum", ["h"], ["s"], axes=[0], keepdims=0), node("Unsqueeze", ["s"], ["y"], axes=[1])], {}),
    "even split": (13, [node("Split", ["h"], ["a", "b"], axis=2), node("Mul", ["a", "b"], ["y"])], {}),
    "uneven split": (11, [node("Split", ["h"], ["y", "b"], axis=1, split=[1, 2])], {}),
    "slice": (9, [node("Slice", ["h"], ["y"], starts=[1], ends=[9], axes=[2])], {}),
    "pad": (9, [node("Pad", ["h"], ["y"], pads=[0, 0, 1, 0, 0, 2], mode="edge")], {}),
    "dropout": (7, [node("Dropout", ["h"], ["y"], ratio=0.5)], {}),
    "resize": (11, [node("Resize", ["h", "no", "no", "to"], ["y"])], {"no": NO_SIZES, "to": np.array([2, 3, 128])}),
}


@pytest.mark.parametrize("type", ["int8", "int4"])
@pytest.mark.parametrize("case", OLD_SPELLINGS)
def test_raising_the_operator_set_keeps_what_nodes_compute(tmp_path, case, type):
    opset, nodes, arrays = OLD_SPELLINGS[case]
    exact = np.random.default_rng(0).choice([-1, 0, 1], (64, 64)).astype(np.float32) / 8
    source = dense(tmp_path / "m.onnx", *nodes, opset=opset, w=exact, **arrays)
    tensorio.convert(source, small := tmp_path / "q.onnx", quantize=type)
    tensorio.convert(small, back := tmp_path / "back.onnx", dequantize=True)
    x = weights(2, 3, 64)
    assert error(run(small, x), expected := run(source, x)) < 0.2
    assert type == "int4" or error(run(back, x), expected) < 1e-5
    assert not tensorio.check(small).findings


def test_an_old_softmax_still_takes_an_empty_input(tmp_path):
    nothing = node("Slice", ["h"], ["none"], starts=[0], ends=[0], axes=[1])
    source = dense(tmp_path / "m.onnx", nothing, node("Softmax", ["none"], ["y"], axis=2), opset=9)
    tensorio.convert(source, small := tmp_path / "q.onnx", quantize="int8")
    assert run(small, weights(2, 3, 64)).shape == (2, 0, 64)


@pytest.mark.parametrize("opset", [7, 10])
def test_an_old_dropout_is_raised_only_if_nothing_reads_its_mask(tmp_path, opset):
    dropout, small = node("Dropout", ["h"], ["kept", "mask"]), tmp_path / "q.onnx"
    unread, read = (
        dense(tmp_path / f"{name}.onnx", dropout, node("Cast", [name], ["y"], to=1), opset=opset)
        for name in dropout.output
    )
    tensorio.convert(unread, small, quantize="int8")
    assert error(run(small, x := weights(2, 3, 64)), run(unread, x)) < 0.05
    with pytest.raises(tensorio.Error, match="Dropout"):
        tensorio.convert(read, small, quantize="int8")


def test_an_ir_3_model_does_not_gain_inputs(tmp_path):
    model = onnx.load(dense(tmp_path / "m.onnx", opset=8))
    model.ir_version = 3
    model.graph.input.append(value("w", 64, 64))
    tensorio.convert(source := saved(model, tmp_path / "m.onnx"), small := tmp_path / "q.onnx", quantize="int8")
    assert [info.name for info in onnx.load(small).graph.input] == ["x"]
    assert error(run(small, x := weights(2, 3, 64)), run(source, x)) < 0.05


def test_the_operator_set_rises_in_functions_too(tmp_path):
    body = [
        node("Constant", [], ["v"], value=from_array(weights(64, 64, seed=1))),
        node("MatMul", ["a", "v"], ["b"]),
        node("ReduceMax", ["b"], ["c"], axes=[1]),
    ]
    model = onnx.load(dense(tmp_path / "m.onnx", node("F", ["h"], ["y"], domain="own"), opset=14))
    model.functions.append(helper.make_function("own", "F", ["a"], ["c"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("own", 1))
    model.ir_version = 8
    tensorio.convert(source := saved(model, tmp_path / "m.onnx"), small := tmp_path / "q.onnx", quantize="int4")
    assert stored_as(small)["v"] == "int4"
    assert error(run(small, x := weights(2, 3, 64)), run(source, x)) < 0.3


@pytest.mark.parametrize(
    ("options", "nodes", "arrays", "words"),
    [
        ({}, [node("Resize", ["h", "s"], ["y"])], {"s": np.float32([1, 1, 2]), "opset": 10}, "would not mean"),
        ({}, [node("Upsample", ["h", "s"], ["y"])], {"s": np.float32([1, 1, 2]), "opset": 9}, "would not mean"),
        ({}, [node("Clip", ["h"], ["y"], max=6.0)], {"opset": 9}, "would not mean"),
        ({}, [], {"opset": 6}, "other rules for broadcasting"),
        ({}, [], {"w": np.full((64, 64), np.nan, np.float32)}, "'w' holds NaN"),
        ({}, [], {"w": weights(64, 4)}, "no tensor can be quantized"),
        ({"dequantize": True}, [], {}, "one after the other"),
        ({"quantize": "Q8_0"}, [], {}, "choose from int8, int4, none"),
        ({"quantize": {"v*": "int8"}}, [], {}, "matches no tensor"),
        ({"quantize": {"b": "int8"}}, [node("Add", ["h", "b"], ["y"])], {"b": weights(64)}, "that 'b' matches"),
    ],
)
def test_what_cannot_be_quantized_is_refused(tmp_path, options, nodes, arrays, words):
    source = dense(tmp_path / "m.onnx", *nodes, **arrays)
    with pytest.raises(tensorio.Error, match=words):
        tensorio.convert(source, tmp_path / "q.onnx", **{"quantize": "int8", **options})
    assert not (tmp_path / "q.onnx").exists()


# TensorFlow Lite


def tflite_network(folder):
    from tests.formats.tflite.reference import Net, normal

    net = Net(1, 4, 4, 8)
    steps = {"strideW": 1, "strideH": 1}
    kernel, bias = net.constant("kernel", normal(128, 3, 3, 8) / 8), net.constant("bias", normal(128, seed=1))
    edge = net.add("CONV_2D", [net.input, kernel, bias], (1, 4, 4, 128), "Conv2DOptions", **steps)
    inputs = [edge, net.constant("depthwise", normal(1, 5, 5, 128, seed=2) / 5), bias]
    edge = net.add("DEPTHWISE_CONV_2D", inputs, (1, 4, 4, 128), "DepthwiseConv2DOptions", depthMultiplier=1, **steps)
    net.dense(edge, net.constant("matrix", normal(4, 2048, seed=3) * np.float32([[0], [1e-3], [1], [1]])))
    return write_files(folder, {"m.tflite": net.packed()})


@pytest.mark.parametrize("before", [None, "float16"])
def test_tflite_is_quantized_and_restored(tmp_path, before):
    from tests.formats.tflite.reference import interpreter, run

    tensorio.convert(tflite_network(tmp_path), source := tmp_path / "source.tflite", before)
    tensorio.convert(source, small := tmp_path / "q.tflite", quantize="int8")
    assert {name for name, it in stored_as(small).items() if it == "int8"} == {"kernel", "depthwise", "matrix"}
    assert not tensorio.check(small).findings
    assert tensorio.diff(source, small).same
    (expected,), (found,) = run(source.read_bytes()), run(small.read_bytes())
    assert 0 < error(found, expected) < 0.06
    assert error(run(small.read_bytes(), resolver=interpreter.OpResolverType.BUILTIN_REF)[0], found) < 1e-4

    doubled = {"matrix": 2 * tensorio.load(source)["matrix"].astype(np.float32)}
    tensorio.update(small, doubled, updated := tmp_path / "up.tflite")
    assert error(run(updated.read_bytes())[0], 2 * expected) < 0.06

    tensorio.convert(small, back := tmp_path / "back.tflite", dequantize=True)
    assert stored_as(back)["kernel"] == "float32"
    assert error(run(back.read_bytes())[0], found) < 1e-4


def test_tflite_with_dynamic_range_quantization_is_dequantized():
    from tests.formats.tflite.reference import Net, run, scales

    net, codes = Net(1, 16), np.random.default_rng(0).integers(-127, 128, (4, 16), np.int8)
    net.dense(net.input, net.constant("matrix", codes, quantization=scales([0.01])))
    (floats,) = tensorio.open(net.packed()).to_bytes(dequantize=True).values()
    x = weights(1, 16)
    np.testing.assert_allclose(run(floats, x)[0], x @ codes.T * 0.01, rtol=1e-4)


# GGUF


@pytest.mark.parametrize("type", ["Q8_0", "q4_0", "Q5_1"])
def test_gguf_is_quantized_as_llama_cpp_does_it(tmp_path, type):
    from tests.formats.gguf.support import METADATA, llama, llama_weights, runs

    source, ours, theirs = (tmp_path / f"{name}.gguf" for name in ("m", "ours", "theirs"))
    tensorio.save(source, llama_weights(), METADATA | {"general.file_type": np.uint32(1)}, dtype="float16")
    tensorio.convert(source, ours, quantize=type)
    llama("quantize", "--pure", source, theirs, type.upper()).check_returncode()
    found, expected = tensorio.open(ours), tensorio.open(theirs)
    assert {name: (it.encoding, bytes(it.raw)) for name, it in found.tensors.items()} == {
        name: (it.encoding, bytes(it.raw)) for name, it in expected.tensors.items()
    }
    assert found.metadata == expected.metadata
    assert runs(ours)
    assert tensorio.diff(source, ours).same


def test_gguf_keeps_floats_where_llama_cpp_needs_them(tmp_path):
    pytest.importorskip("gguf")
    floats = ["blk.0.ffn_gate_inp", "blk.0.attn_norm", "position_embd", "blk.0.time_mix_a1", "enc.blk.0.attn_rel_b"]
    arrays = {f"{name}.weight": weights(4, 64) for name in [*floats, "output"]}
    arrays |= {"odd.weight": weights(4, 48), "row.weight": weights(1, 64), "up.bias": weights(4, 64)}
    tensorio.save(path := tmp_path / "m.gguf", arrays, quantize="Q8_0")
    assert [name for name, it in tensorio.open(path).tensors.items() if it.encoding == "Q8_0"] == ["output.weight"]
    with pytest.raises(tensorio.Error, match="no tensor can be quantized"):
        tensorio.convert(path, tmp_path / "again.gguf", quantize="Q4_0")
    tensorio.convert(path, tmp_path / "again.gguf", quantize="Q4_0", dequantize=True)
    assert tensorio.open(tmp_path / "again.gguf").tensors["output.weight"].encoding == "Q4_0"
    with pytest.raises(tensorio.CastError, match=r"'a\.weight': Q8_0 cannot hold"):
        tensorio.save(path, {"a.weight": np.full((4, 64), np.inf, np.float32)}, quantize="Q8_0")


@pytest.mark.parametrize(
    ("format", "tool"), [("ncnn", "ncnn2int8"), ("sentis", "ModelQuantizer"), ("torch", "torchao")]
)
def test_other_formats_name_the_tool_that_can(format, tool):
    with pytest.raises(tensorio.Error, match=tool):
        tensorio.open(fuzz.example(format, 0).files).to_bytes(quantize="int8")
