"""Edited and converted models compute in LiteRT what they should."""

import io
import struct
import zipfile

import numpy as np
import pytest

import tensorio
from tests.formats.tflite.reference import (
    Net,
    dense_net,
    litert,
    make,
    normal,
    run,
    saved,
    scales,
    sparse_net,
    unpack,
    unzipped,
    zipped,
)
from tests.support import contents, corpus_cases

X = normal(1, 4, seed=5)
NEW = normal(4, 4, seed=6)


def assert_computes(data, expected, x=X):
    np.testing.assert_allclose(run(data, x)[0], expected, rtol=1e-5, atol=1e-5)
    assert tensorio.check(data).ok


@pytest.mark.parametrize("outside", [False, True])
def test_an_edit_changes_only_the_tensor_s_bytes(outside):
    data = dense_net(4, 4).packed(outside)
    model = tensorio.open(data)
    model["weight"] = NEW
    assert saved(model) == data.replace(normal(4, 4).tobytes(), NEW.tobytes())
    assert_computes(saved(model), X @ NEW.T + normal(4, seed=1))


def sharing_net():
    net = Net(1, 4)
    first = net.constant("first", normal(4, 4))
    net.dense(net.dense(net.input, first), net.tensor("second", (4, 4), buffer=net.graph.tensors[first].buffer))
    return net


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("labels", [False, True])
def test_a_tensor_that_shares_its_buffer_gets_its_own(outside, labels):
    data = sharing_net().packed(outside)
    model = tensorio.open(zipped({"labels.txt": b"cat"}, data) if labels else data)
    model["second"] = NEW
    assert_computes(data := saved(model), X @ normal(4, 4).T @ NEW.T)
    if labels:
        assert unzipped(data) == {"labels.txt": b"cat"}
        # Python would correct offsets that are all off by one amount. Other readers take them as they are.
        (directory,) = struct.unpack("<I", data[-6:-2])
        assert data[directory : directory + 4] == b"PK\1\2"


def test_tensors_that_get_the_same_values_go_on_sharing():
    model = tensorio.open(data := sharing_net().packed())
    model["first"] = model["second"] = NEW
    assert saved(model) == data.replace(normal(4, 4).tobytes(), NEW.tobytes())


def test_a_buffer_that_is_also_metadata_keeps_its_bytes():
    net = dense_net(4, 4)
    net.model.metadata = [make("Metadata", name="key", buffer=1)]
    model = tensorio.open(net.packed())
    model["weight"] = NEW
    assert unpack(saved(model)).buffers[1].data.tobytes() == normal(4, 4).tobytes()


def quantized_net():
    net = Net(1, 4)
    codes = net.constant("weight", np.ones((2, 4), np.int8), quantization=scales([0.5, 0.25]))
    net.dense(net.input, net.add("DEQUANTIZE", [codes], (2, 4), version=5))
    return net


def test_floats_are_quantized_with_the_tensor_s_scales():
    model = tensorio.open(quantized_net().packed())
    model["weight"] = [[1.1, -63.5, 0.25, 0.75], [1.1, 31.75, 0, -2]]
    assert model["weight"].tolist() == [[2, -127, 0, 2], [4, 127, 0, -8]]
    assert_computes(saved(model), X @ np.float32([[1, -63.5, 0, 1], [1, 31.75, 0, -2]]).T)
    model["weight"] = np.full((2, 4), 3)
    assert model["weight"].tolist() == [[3] * 4] * 2


@pytest.mark.parametrize("value", [32.0, -32.0, np.nan, np.inf])
def test_floats_that_do_not_fit_the_scales_are_refused(value):
    model = tensorio.open(quantized_net().packed())
    with pytest.raises(tensorio.Error, match=r"'weight'.* do not fit its scales. At \[1, 2\]"):
        model["weight"] = [[0.0] * 4, [0, 0, value, 0]]


def test_floats_and_new_block_scales_are_not_saved_together():
    net = Net(1)
    details = make("BlockwiseQuantization", scales=net.constant("s", np.float16([[1, 2]])), zeroPoints=-1, blockSize=2)
    net.constant(
        "q", np.int8([[1, 1, 1, 1]]), quantization=make("QuantizationParameters", detailsType=2, details=details)
    )
    model = tensorio.open(net.packed())
    model["q"] = [[4.0, 4.0, 4.0, 4.0]]
    assert tensorio.open(saved(model))["q"].tolist() == [[4, 4, 2, 2]]
    model["s"] = [[3, 3]]
    with pytest.raises(tensorio.Error, match="old scales"):
        saved(model)


@pytest.mark.parametrize("change", [lambda old: old * 2, lambda old: old.T, lambda old: NEW, lambda old: old * 0])
def test_a_sparse_tensor_takes_any_values(change):
    model = tensorio.open(data := sparse_net().packed())
    assert model.tensors["weight"].axes == ("out", "in")
    assert_computes(data, X @ model["weight"].T)
    model["weight"] = new = change(model["weight"])
    assert_computes(saved(model), X @ new.T)
    assert tensorio.open(saved(model))["weight"].tolist() == new.tolist()


@pytest.mark.parametrize("outside", [False, True])
def test_strings_may_change_their_length(outside):
    net = Net(1)
    net.graph.tensors[0].type = litert.TensorType.INT32
    words = np.frombuffer(struct.pack("<4i", 2, 16, 17, 19) + b"abc", np.uint8)
    net.add("GATHER", [net.constant("words", words, (2,), "string"), net.input], (1,), "GatherOptions")
    net.graph.tensors[-1].type = litert.TensorType.STRING
    model = tensorio.open(net.packed(outside))
    assert model["words"].tolist() == [b"a", b"bc"]
    model["words"] = [b"", b"a longer word"]
    assert run(saved(model), np.int32([1]))[0].tolist() == [b"a longer word"]


def test_edits_of_the_container_move_outside_buffers_along():
    model = tensorio.open(dense_net(4, 4).packed(outside=True))
    model.container["description"] = "edited"
    model.container["subgraphs"][0]["operators"][0]["builtin_options"]["fused_activation_function"] = 1
    model["weight"] = NEW
    assert unpack(saved(model)).description == b"edited"
    assert_computes(saved(model), np.maximum(X @ NEW.T + normal(4, seed=1), 0))


def test_moving_tensors_in_the_container_is_refused_along_with_edits():
    model = tensorio.open(dense_net(4, 4).packed())
    model.container["subgraphs"][0]["tensors"].reverse()
    model["weight"] = NEW
    with pytest.raises(tensorio.Error, match="move tensors"):
        saved(model)


def test_code_that_a_custom_operator_finds_by_its_offset_is_never_moved():
    net = sharing_net()
    net.model.operatorCodes.append(make("OperatorCode", builtinCode=32, customCode="DISPATCH_OP"))
    model = tensorio.open(net.packed() + b"code" * 100)
    model["first"] = NEW
    for options in ({}, {"dtype": "float16"}):
        with pytest.raises(tensorio.Error, match=r"would move the 40\d bytes"):
            saved(model, **options)


def test_an_edit_in_a_bundle_leaves_a_sound_archive():
    members = {"a.tflite": dense_net().packed(), "in.task": zipped({"b.tflite": sharing_net().packed()}), "z": b"!"}
    model = tensorio.open(b"\0\0" + zipped(members))
    model["in.task/b.tflite/first"] = NEW
    after = unzipped(data := saved(model))
    assert after | {"in.task": members["in.task"]} == members
    assert_computes(unzipped(after["in.task"])["b.tflite"], X @ NEW.T @ normal(4, 4).T)
    assert {info.compress_type for info in zipfile.ZipFile(io.BytesIO(data)).infolist()} == {zipfile.ZIP_STORED}
    assert data.index(members["a.tflite"]) % 4 == 0


@pytest.mark.parametrize("outside", [False, True])
def test_float16_halves_a_model_and_float32_undoes_it(outside):
    data, x = zipped({"labels.txt": b"cat"}, dense_net(64, 256).packed(outside)), normal(1, 64)
    weight, bias = (array.astype(np.float16).astype(np.float32) for array in tensorio.load(data).values())
    half = saved(tensorio.open(data), dtype="float16")
    assert len(half) < 0.52 * len(data) and unzipped(half) == {"labels.txt": b"cat"}
    assert_computes(half, x @ weight.T + bias, x)
    single = saved(tensorio.open(half), dtype="float32")
    assert contents(tensorio.load(single)) == contents({"weight": weight, "bias": bias})
    assert tensorio.open(single).metadata["operators"] == {"FULLY_CONNECTED": 1}
    assert_computes(single, x @ weight.T + bias, x)


def test_a_cast_leaves_what_is_kept_or_needed_exactly():
    net = dense_net()
    net.add("ADD", [net.graph.outputs[0], net.constant("epsilon", np.float32([1e-12]))], (1, 3))
    half = tensorio.load(saved(tensorio.open(net.packed()), dtype="float16", keep=["bias"]))
    assert [array.dtype.name for array in half.values()] == ["float16", "float32", "float32"]


def test_a_cast_that_the_graph_cannot_take_or_that_destroys_values_is_refused():
    model = tensorio.open(dense_net().packed())
    for dtype in ("int8", "bfloat16"):
        with pytest.raises(tensorio.Error, match=f"cannot take {dtype}"):
            saved(model, dtype=dtype)
    model["bias"] = [1e6, 0, 0]
    with pytest.raises(tensorio.Error, match="'bias'"):
        saved(model, dtype="float16")


@pytest.mark.parametrize("case", corpus_cases("tflite"))
def test_every_tensor_of_a_real_model_can_be_given_a_buffer_of_its_own(case):
    model = tensorio.open(case["path"])
    before = contents(model)
    for name in list(model)[::2]:
        model[name] = model[name]
    assert contents(tensorio.open(saved(model))) == before
    if case["case"] in ("basic-pitch", "kv-cache-two-signatures", "offset-buffers", "block-sparse"):
        np.testing.assert_equal(run(saved(model)), run(case["path"].read_bytes()))


@pytest.mark.parametrize("job", [tensorio.convert, tensorio.repair])
def test_a_bundle_does_not_pass_for_one_model(job, tmp_path):
    bundle = zipped({"a.tflite": dense_net().packed()})
    with pytest.raises(tensorio.Error, match="bundle of models"):
        job({"m.task": bundle}, tmp_path / "m.tflite")
    assert ["is a bundle" in note.message for note in tensorio.check({"m.tflite": bundle}).notes] == [True]
