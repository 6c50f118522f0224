"""Each refusal and each rule, against a fault made with LiteRT's own classes and put to its interpreter."""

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
    refuses,
    run,
    scales,
    sparse_net,
    zipped,
)

WEIGHT, BIAS, RESULT = 1, 2, 3


def changed(place, **members):
    """`dense_net` with other members in one of its objects."""
    net = dense_net()
    places = {"model": net.model, "graph": net.graph, "code": net.model.operatorCodes[0], "op": net.graph.operators[0]}
    target = places[place] if place in places else net.graph.tensors[place]
    assert members.keys() <= vars(target).keys()
    vars(target).update(members)
    return net.packed()


def at(table, id):
    """Where one of LiteRT's tables has the field `id`."""
    return table._tab.Pos + table._tab.Offset(4 + 2 * id)


def with_number(data, position, number):
    return data[:position] + struct.pack("<I", number) + data[position + 4 :]


def length_of_weights(data):
    return data.index(normal(3, 4).tobytes()) - 4


def convolution(channels=2, **options):
    net = Net(1, 2, 2, channels)
    operands = [net.input, net.constant("weight", normal(1, 1, 1, 2)), net.constant("bias", normal(1))]
    net.add("CONV_2D", operands, (1, 2, 2, 1), "Conv2DOptions", **options)
    return net.packed()


def one_operator(type, constant, options=None, **members):
    net = Net(1)
    net.add(type, [net.input, net.constant("constant", constant)], (1,), options, **members)
    return net.packed()


SOUND = dense_net().packed()
ROOT = litert.Model.GetRootAs(SOUND, 0)

NOT_OPENED = {
    "identifier": (SOUND[:4] + b"TFL2" + SOUND[8:], "malformed", "identifier"),
    "version": (changed("model", version=2), "unsupported-version", "version"),
    "no subgraph": (changed("model", subgraphs=[]), "malformed", "subgraphs"),
    "buffer index": (changed(WEIGHT, buffer=9), "malformed", "subgraphs[0].tensors[1].buffer"),
    "short data": (changed(WEIGHT, shape=[3, 5]), "malformed", "subgraphs[0].tensors[1].buffer"),
    "negative size": (changed(WEIGHT, shape=[-3, 4]), "malformed", "subgraphs[0].tensors[1].shape"),
    "unknown type": (changed(WEIGHT, type=99), "malformed", "subgraphs[0].tensors[1].type"),
    "null reference": (with_number(SOUND, at(ROOT, 4), 0), "malformed", "buffers"),
    "wrong count": (with_number(SOUND, length_of_weights(SOUND), 10**6), "malformed", "buffers[1].data"),
    "wrong reference": (with_number(SOUND, at(ROOT, 4), 10**6), "malformed", "buffers"),
    "vtable before the start": (with_number(SOUND, ROOT._tab.Pos, 10**6), "malformed", "vtable"),
    "cut outside": (dense_net().packed(outside=True)[:-1], "truncated", "buffers[2].offset"),
}


@pytest.mark.parametrize("name", NOT_OPENED)
def test_what_litert_cannot_load_is_not_opened(name):
    data, kind, field = NOT_OPENED[name]
    assert refuses(data)
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.open(data, format="tflite")
    assert (caught.value.kind, caught.value.field) == (kind, field)
    assert 0 <= caught.value.offset <= len(data)


def test_every_cut_is_found_and_called_a_cut():
    for size in range(8, len(SOUND)):
        assert refuses(SOUND[:size])
        (finding,) = tensorio.check(SOUND[:size], format="tflite").findings
        assert finding.kind == "truncated" and 0 < finding.amount <= len(SOUND) - size, size


MISALIGNED = with_number(SOUND[:8] + b"\0\0" + SOUND[8:], 0, ROOT._tab.Pos + 2)
QUANTIZED = {"type": litert.TensorType.INT8, "shape": [3, 16]}
FOUND = {
    "misaligned": (MISALIGNED, "not aligned"),
    "string without its end": (SOUND.replace(b"bias\0", b"bias!"), "NUL"),
    "no tensors": (changed("graph", tensors=None, operators=None, inputs=None, outputs=None), "tensors: is missing"),
    "unknown operator": (changed("code", builtinCode=900), "UNKNOWN_900"),
    "no kernel": (changed("code", builtinCode=litert.BuiltinOperator.STABLEHLO_SORT), "STABLEHLO_SORT"),
    "too new": (changed("code", version=99), "version: is 99"),
    "nameless custom operator": (changed("code", builtinCode=32), "custom_code: is missing"),
    "operator index": (changed("op", opcodeIndex=1), "opcode_index: is 1"),
    "tensor index": (changed("op", inputs=[0, 1, 9]), "has the index 9"),
    "output index": (changed("graph", outputs=[9]), "has the index 9"),
    "own input": (changed("op", outputs=[0]), "an input too"),
    "nothing writes": (changed("graph", inputs=[]), "'input', which holds no data"),
    "too few inputs": (changed("op", inputs=[0]), "takes 2 or 3"),
    "rank of weights": (changed(WEIGHT, shape=[12]), "weights of 2 axes"),
    "size of bias": (changed(WEIGHT, shape=[6, 2]), "a bias of 3"),
    "variable with data": (changed(BIAS, isVariable=True), "is_variable"),
    "type of a result": (changed(RESULT, type=99), "type: is 99"),
    "shape of a result": (changed(RESULT, shape=[-1, 3]), "overflows"),
    "variable of strings": (changed(RESULT, type=litert.TensorType.STRING, isVariable=True), "on strings"),
    "zero points": (changed(WEIGHT, **QUANTIZED, quantization=scales([1, 1, 1], [0])), "zero_point: has 1"),
    "axis": (changed(WEIGHT, **QUANTIZED, quantization=scales([1, 1, 1], axis=2)), "no axis"),
    "scales": (changed(WEIGHT, **QUANTIZED, quantization=scales([1, 1])), "scale: has 2"),
    "no details": (changed(RESULT, quantization=make("QuantizationParameters", detailsType=2)), "details: is missing"),
    "signature's text": (changed("model", signatureDefs=[make("SignatureDef", signatureKey=b"\xff")]), "UTF-8"),
    "strides": (convolution(strideW=1), "strides of 1 or more"),
    "channels": (convolution(channels=3, strideW=1, strideH=1), "weights for 2 channels"),
    "operand types": (one_operator("ADD", np.int32([1])), "different types"),
    "loop's body": (one_operator("WHILE", np.int32([1]), "WhileOptions", bodySubgraphIndex=4), "of 1 subgraphs"),
    "nameless signature": (changed("model", signatureDefs=[make("SignatureDef")]), "signature_key"),
}


@pytest.mark.parametrize("name", FOUND)
def test_what_litert_refuses_is_a_finding(name):
    data, words = FOUND[name]
    assert refuses(data)
    assert any(words in finding.message for finding in tensorio.check(data).findings)


def test_an_empty_vector_of_data_is_a_finding():
    net = dense_net()
    net.model.buffers[BIAS].data = np.zeros(0, np.uint8)
    assert refuses(net.packed())
    assert "empty vector" in tensorio.check(net.packed()).findings[0].message


def test_a_signature_that_leads_nowhere_is_a_finding():
    ports = [make("TensorMap", name="x", tensorIndex=9)]
    for members, field in (({"subgraphIndex": 1}, "subgraph_index"), ({"inputs": ports}, "tensor_index")):
        data = changed("model", signatureDefs=[make("SignatureDef", signatureKey="key", **members)])
        assert field in tensorio.check(data).findings[0].message


def test_a_custom_operator_is_only_a_note():
    report = tensorio.check(changed("code", builtinCode=32, customCode="Mine"))
    assert report.ok and [note.kind for note in report.notes] == ["custom-operator"]


@pytest.mark.parametrize(
    ("values", "is_sound"), [([0, -np.inf, 0], True), ([1, np.inf, 2], False), ([0, np.nan, 0], False)]
)
def test_a_mask_may_be_infinite_but_a_bias_may_not(values, is_sound):
    net = Net(1, 3)
    net.add("ADD", [net.input, net.constant("added", np.float32(values))], (1, 3))
    assert tensorio.check(net.packed()).ok == is_sound


def test_an_infinite_scale_is_a_finding():
    data = changed(WEIGHT, **QUANTIZED, quantization=scales([1, np.inf, 1]))
    assert [(finding.kind, finding.tensor) for finding in tensorio.check(data).findings] == [("non-finite", "weight")]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"segments": (0, 1, 3)}, "3 items"),
        ({"segments": (0, 2, 1, 3, 3)}, "do not divide"),
        ({"indices": (1, 0, 2)}, "outside the shape"),
        ({"indices": (1, 1, 1)}, "twice"),
        ({"indices": (1, 0, 1, 1), "segments": (0, 1, 1, 3, 4)}, "would take 32"),
        ({"rows": 3}, "needs 4"),
    ],
)
def test_sparse_indexes_that_do_not_fit_are_refused(members, words):
    with pytest.raises(tensorio.FormatError, match=words):
        tensorio.load(sparse_net(**members).packed())


@pytest.mark.parametrize(
    ("numbers", "words"), [((3, 16, 17, 19), "3 strings"), ((2, 16, 19, 17), "ascend"), ((2,), "too few")]
)
def test_strings_that_do_not_fit_are_refused(numbers, words):
    net = Net(1)
    net.constant("words", np.frombuffer(np.int32(numbers).tobytes() + b"abc", np.uint8), (2,), "string")
    with pytest.raises(tensorio.FormatError, match=words):
        tensorio.load(net.packed())


def test_a_small_file_cannot_describe_gigabytes():
    net = Net(1)
    net.constant("w", np.zeros(1 << 20, np.uint8))
    net.graph.tensors += [net.graph.tensors[-1]] * 2000
    with pytest.raises(tensorio.FormatError, match="1,024 times its size"):
        tensorio.open(net.packed())


def test_bundles_that_mediapipe_cannot_use_are_refused():
    deep = zipped({"m.tflite": SOUND})
    for _ in range(5):
        deep = zipped({"in.task": deep})
    cases = {"compressed": zipped({"m.tflite": SOUND}, method=zipfile.ZIP_DEFLATED), "limit of 4": deep}
    for words, data in (cases | {"holds no": zipped({"notes.txt": b"x"})}).items():
        with pytest.raises(tensorio.FormatError, match=words):
            tensorio.open({"m.task": data})


def test_damaged_labels_are_a_finding_though_the_model_opens():
    data = zipped({"labels.txt": b"cat"}, SOUND)
    for damaged, kind in ((data[:-30], "truncated"), (data.replace(b"cat", b"dog"), "checksum")):
        assert list(tensorio.open(damaged)) == ["weight", "bias"]
        assert [finding.kind for finding in tensorio.check(damaged).findings] == [kind]


def surplus():
    net = dense_net()
    net.model.buffers[BIAS].data = np.append(net.model.buffers[BIAS].data, np.ones(12, np.uint8))
    return net.packed()


def test_surplus_data_opens_only_if_asked():
    assert not refuses(surplus())
    with pytest.raises(tensorio.FormatError, match="24 bytes"):
        tensorio.open(surplus())
    assert tensorio.open(surplus(), strict=False)["bias"].tolist() == normal(3, seed=1).tolist()


@pytest.mark.parametrize("data", [MISALIGNED, changed(BIAS, quantization=scales([1, 1, 1], axis=3))], ids=range(2))
def test_litert_computes_as_before_with_a_repaired_model(data, tmp_path):
    assert "repair" in tensorio.check(data).findings[0].message
    tensorio.repair(data, tmp_path / "out.tflite")
    np.testing.assert_array_equal(run((tmp_path / "out.tflite").read_bytes()), run(SOUND))
