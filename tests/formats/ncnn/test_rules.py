"""`check` and `repair` beside ncnn's own verdict."""

import random
import struct

import numpy as np
import pytest

import tensorio
from tensorio import fuzz
from tensorio.formats.ncnn import Layer, build
from tensorio.schemas import ncnn
from tests.formats.ncnn.support import GRAPH, VALUES, WEIGHTS, by_ncnn, computed, lists, opened
from tests.support import corpus_cases, snapshot, write_files


def with_layer(line):
    """A graph in which a layer without weights follows the inputs `a` and `b`."""
    return {"m.param": f"7767517\n3 3\nInput a 0 1 a\nInput b 0 1 b\n{line}\n".encode(), "m.bin": b""}


def kinds(findings):
    return [finding.kind for finding in findings]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("pnnx.Expression e 1 1 a c", "'pnnx.Expression'"),
        ("aten::index e 1 1 a c", "'aten::index'"),
        ("Tensor.to e 1 1 a c", "left over"),
        ("Shape e 1 1 a c", "left over"),
        ("Relu e 1 1 a c", "has 'ReLU'"),
        ("ArgMax e 1 1 a c", "WITH_LAYER_argmax"),
        ("ReLU e 1 1 typo c", "'typo'"),
        ("Softmax e 1 1 a c 0=1", "too old"),
        ("Reduction e 1 1 a c -23303=1,0", "too old"),
        ("ReLU e 2 1 a b c", "one input"),
        ("BinaryOp e 2 1 a b c 1=1", "one input"),
        ("Pooling e 1 1 a c", "kernel_w > 0"),
        ("Slice e 1 1 a c 0=2", "array of integers"),
        ("Squeeze e 1 1 a c -23303=1,1.0", "array of integers"),
        ("ReLU e 1 1 a c -23330=3,1,2,3", "param 30"),
        ("ReLU e 1 1 a c 31=1.0", "featmask"),
        ("Einsum e 1 1 a c -23300=2,97,98", "'ab'"),
        ('Reshape e 1 1 a c 6="*(0w,2"', "brackets"),
    ],
)
def test_what_ncnn_refuses_is_a_finding_that_cannot_be_repaired(tmp_path, line, words):
    path = write_files(tmp_path, with_layer(line))
    (finding,) = tensorio.check(path).findings
    assert words in finding.message
    assert finding.offset > path.read_bytes().index(b"1 b\n")
    with pytest.raises(tensorio.Error, match="cannot be repaired"):
        tensorio.repair(path, tmp_path / "out.param")
    assert by_ncnn(path) is None


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        (with_layer("rife.Warp e 2 1 a b c"), "unknown-layer"),
        (with_layer("BinaryOp e 2 1 a a c"), None),
        ({"m.param": b"7767517\n1 2\nReLU r 1 1 x y\n"}, "dangling-edge"),
        ({"m.param": b"7767517\n3 3\nInput a 0 1 a\nReLU r 1 1 a b\nTanH t 1 1 a c\n"}, "runtime-rule"),
    ],
)
def test_what_an_application_can_see_to_is_a_note(files, kind):
    report = tensorio.check(files)
    assert (report.findings, kinds(report.notes)) == ([], [kind] if kind else [])


def test_an_index_that_is_neither_built_in_nor_custom():
    def report(index):
        return tensorio.check({"m.param.bin": struct.pack("<8i", 7767517, 1, 1, index, 0, 1, 0, -233)})

    assert (kinds(report(200).findings), kinds(report(256).findings)) == (["unknown-layer"], [])


def test_verdicts_on_drawn_params_are_ncnns(tmp_path):
    chance, verdicts = random.Random(0), []
    for type in [type for type in ncnn.types.TYPES if type not in ncnn.LAYOUTS] * 8:
        inputs = chance.choice(["1 1 a", "1 1 a", "2 1 a b"])
        words = [type, "l", inputs, "c"]
        for id, param in ncnn.types.params_of(type).items():
            if chance.random() > (0.03 if id >= 30 else 0.5) or param.kind == "text":
                continue
            point = "" if param.kind.startswith("int") else ".0"
            values = [f"{chance.choice([1, 1, 2, 3, 0, -1, 30])}{point}" for _ in range(chance.choice([1, 2, 4, 5]))]
            is_array = param.kind in ncnn.notation.ARRAY_KINDS
            words.append(f"{-23300 - id}={len(values)},{','.join(values)}" if is_array else f"{id}={values[0]}")
        path = write_files(tmp_path, with_layer(" ".join(words)))
        verdicts.append(by_ncnn(path) is not None)
        assert tensorio.check(path).ok == verdicts[-1], words
    assert 0.3 < np.mean(verdicts) < 0.7


def test_generated_models_break_no_rule():
    for seed in range(60):
        model = tensorio.open(fuzz.example("ncnn", seed).files)
        assert list(model.binding.format.verify(model.parsed)) == []


@pytest.mark.parametrize("case", corpus_cases("ncnn"))
def test_the_corpus_has_no_finding(case):
    planted = ["linear_16.weight_data"] if "pnnx-conv" in case["path"].parent.name else []  # NaN and infinity
    assert [finding.tensor for finding in tensorio.check(case["path"]).findings] == planted


def quantized(weight_scales, input_scale):
    layers = [Layer("Input", "in", [], ["x"]), Layer("InnerProduct", "fc", ["x"], ["y"], {0: 2, 2: 4, 8: 1})]
    arrays = {"fc.weight_data": np.array([[1, 2], [0, 0]], "i1"), "fc.weight_data_int8_scales": weight_scales}
    return build(layers, arrays | {"fc.bottom_blob_int8_scales": [input_scale]}).to_bytes()


@pytest.mark.parametrize(
    ("weight_scales", "input_scale", "at_fault"),
    [
        ([1, np.inf], 1, []),
        ([1, 1], np.inf, ["fc.bottom_blob_int8_scales"]),
        ([1, 1], np.nan, ["fc.bottom_blob_int8_scales"]),
        ([1, np.nan], 1, ["fc.weight_data_int8_scales"]),
    ],
)
def test_scales_that_are_not_finite(weight_scales, input_scale, at_fault):
    assert [finding.tensor for finding in tensorio.check(quantized(weight_scales, input_scale)).findings] == at_fault


def test_ncnn_ignores_the_input_behind_an_infinite_scale(tmp_path):
    net = by_ncnn(write_files(tmp_path, quantized([1, 1], np.inf)))
    assert computed(net, 1, np.float32([1, 1])).tolist() == computed(net, 1, np.float32([5, 9])).tolist()


def test_int8_without_scales():
    (finding,) = tensorio.check(
        {"m.param": GRAPH, "m.bin": struct.pack("<I4b", 0x000D4B38, 1, 2, 3, 0) + WEIGHTS[16:]}
    ).findings
    assert (finding.kind, finding.tensor) == ("runtime-rule", "fc.weight_data")


SOUND = GRAPH.replace(b"3 3", b"4 4") + b'Interp up 1 1 z out 0=1 1=2. 2=1e0 7="3.f"\n'


@pytest.mark.parametrize(
    ("graph", "weights"),
    [
        (b"\xef\xbb\xbf" + SOUND, WEIGHTS),
        (SOUND.replace(b"4 4", b"9 4"), WEIGHTS),
        (SOUND.replace(b"4 4", b"3 4"), WEIGHTS),
        (SOUND.replace(b"4 4", b"2 2"), WEIGHTS),
        (SOUND.replace(b"4 4", b"4 1"), WEIGHTS),
        (SOUND.replace(b"2. 2=1e0", b"2.f 2=1e0F"), WEIGHTS),
        (b"\xef\xbb\xbf" + SOUND.replace(b"4 4", b"5 3").replace(b"=2.", b"=2.f"), WEIGHTS),
    ],
)
def test_repair(tmp_path, graph, weights):
    path = write_files(tmp_path / "in", {"m.param": graph, "m.bin": weights})
    before = snapshot(path.parent)
    assert "`tensorio repair` can fix this" in tensorio.check(path).findings[0].message
    assert tensorio.repair(path, tmp_path / "out.param")
    assert [(tmp_path / name).read_bytes() for name in ("out.param", "out.bin")] == [SOUND, WEIGHTS]
    assert snapshot(path.parent) == before
    assert lists(opened(graph, weights, strict=False)) == VALUES
    assert by_ncnn(tmp_path / "out.param") is not None


@pytest.mark.parametrize(
    ("graph", "weights"),
    [
        (GRAPH.replace(b"Input in", b"my.Gate in"), bytes(8) + WEIGHTS),
        (GRAPH, struct.pack("<f", 0.3) * 400),
    ],
)
def test_repair_drops_no_surplus_that_may_be_weights(tmp_path, graph, weights):
    with pytest.raises(tensorio.Error, match="may be weights"):
        tensorio.repair({"m.param": graph, "m.bin": weights}, tmp_path / "out.param")
