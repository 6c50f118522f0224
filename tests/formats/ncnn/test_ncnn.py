"""Reading, editing and converting ncnn files. `test_runtime.py` has the tests that need ncnn itself."""

import io
import pickle
import struct

import numpy as np
import pytest

import tensorio
from tensorio import fuzz
from tensorio.adapter import registry
from tensorio.files.ranges import File
from tensorio.files.source import Source
from tensorio.formats.ncnn import Blob, Layer, Layout, build
from tensorio.schemas import ncnn
from tests.formats.ncnn.support import GRAPH, HALF, VALUES, WEIGHTS, lists, one_layer, opened, refusal
from tests.support import contents, corpus_cases, corpus_path, digest, write_files


@pytest.mark.parametrize("case", corpus_cases("ncnn"))
def test_corpus_values_offsets_and_both_forms(case):
    model = tensorio.open(case["path"])
    found = [(name, t.dtype.name, list(t.shape), digest(model[name]), t.offset) for name, t in model.tensors.items()]
    assert found == [(t["name"], t["dtype"], t["shape"], t["sha256"], t["offset"]) for t in case["tensors"]]
    assert model.to_bytes() == {name: (case["path"].parent / name).read_bytes() for name in model.files}
    binary = model.to_bytes("x.param.bin")
    text = tensorio.open(binary).to_bytes("x.param")
    assert list(contents(tensorio.open(text)).values()) == list(contents(model).values())
    assert tensorio.open(text).to_bytes("x.param.bin")["x.bin"] == binary["x.bin"]
    assert tensorio.open(tensorio.open(text).to_bytes("x.param.bin")).layers == tensorio.open(binary).layers


@pytest.mark.parametrize("name", ["conv", "seq"])
def test_pnnx_files_are_reproduced(name):
    single, half = (tensorio.open(corpus_path(f"ncnn/pnnx-{name}-fp{bits}/model.ncnn.param")) for bits in (32, 16))
    assert single.to_bytes(dtype="float16", rounding="pnnx") == half.to_bytes()
    assert list(build(half.layers, half).to_bytes().values()) == list(half.to_bytes().values())


def test_binary_form_is_that_of_ncnn2mem():
    text = tensorio.open(corpus_path("ncnn/synthetic-grammar/model.param"))
    theirs = corpus_path("ncnn/ncnn2mem-grammar/model.param.bin").read_bytes()
    overridden = struct.pack("<4i", 0, 9, 0, 3)  # we write only the use of an id that counts
    assert text.to_bytes("m.param.bin")["m.param.bin"] == theirs.replace(overridden, overridden[8:])


def test_the_graph():
    model = opened()
    assert lists(model) == VALUES
    assert model.layers[1] == ("InnerProduct", "fc", ("x",), ("y",), {0: 1, 1: 1, 2: 3}, tuple(VALUES)[:2])
    assert (model.metadata["inputs"], model.metadata["outputs"]) == (["x"], ["z"])
    assert model.tensors["fc.weight_data"].role == ("dense", ("out", "in"), 1, "")


def test_grouped_roles():
    graph = one_layer(b"DeconvolutionDepthWise up 0 1 x 0=4 1=1 6=4 7=2")
    assert opened(graph, bytes(20)).tensors["up.weight_data"].role == ("transposed", ("out", "in", "kh", "kw"), 2, "")


@pytest.mark.parametrize(
    "graph",
    [
        GRAPH.replace(b"\n", b"\r\n"),
        GRAPH.replace(b"\n", b"\r"),
        b"\xef\xbb\xbf" + GRAPH,
        GRAPH.replace(b" ", b" \t").replace(b"\n", b"  \n\n  "),
        GRAPH.rstrip(),
        GRAPH + b"anything",
        GRAPH.replace(b"0=2", b"0=9 0=+02"),
    ],
)
def test_spellings_give_the_same_values_and_are_kept(graph):
    assert lists(opened(graph)) == VALUES
    assert opened(graph).to_bytes()["m.param"] == graph


def test_param_values():
    line = b'X x 0 1 x 0=-2147483648 1=.5 2=6. 3=1e2 4=a,b 5="a b=" 6="" 7=1, 8=1.5,2 -23309=2,1.5,2 -23331=0 10=inf'
    expected = [-(2**31), 0.5, 6.0, 100.0, "a,b", "a b=", "", (1,), (1.5, 2.0), (1.5, 2), (), "inf"]
    assert repr(list(opened(one_layer(line), b"").layers[0].params.values())) == repr(expected)


def test_a_custom_layer_with_weights():
    graph, weights = GRAPH.replace(b"Input in 0 1 x", b"my.Gate in 0 1 x 0=300"), b"\0\0\x80\x3f" * 600 + WEIGHTS
    message = str(refusal(graph, weights))
    assert "looks wrong is layer 'fc'" in message
    assert "'my.Gate'" in message
    custom = {"my.Gate": Layout(Blob("gain", "raw", "p1, p0"), Blob("shift", "tagged", "p0", "p2"), terms="p1 = 2")}
    model = opened(graph, weights, custom=custom)
    assert lists(model) == {"in.gain": [[1] * 300] * 2} | VALUES
    assert build(model.layers, model, custom=custom).to_bytes()["model.bin"] == weights
    binary = tensorio.open(model.to_bytes("m.param.bin"), custom={"type256": custom["my.Gate"]})
    assert binary["0.gain"].shape == (2, 300)
    assert lists(pickle.loads(pickle.dumps(model))) == lists(model)


@pytest.mark.parametrize("shape", ["p0.real", "q", "p0 +", "p0 / 1", "p0 << -1", "p0 > 0, p0", "(p0, 1)", ""])
def test_bad_notation_is_an_error(shape):
    with pytest.raises(tensorio.Error, match="layer 'act'"):
        opened(custom={"PReLU": Layout(Blob("slope", "raw", shape))})


@pytest.mark.parametrize("shape", ["1, p0", "[1, p0]", (1, "p0")])
def test_a_custom_shape_can_be_spelled_as_in_the_table(shape):
    assert opened(custom={"PReLU": Layout(Blob("slope", "raw", shape))})["act.slope"].tolist() == [[5, 6]]


def test_a_layout_gives_a_member_once():
    with pytest.raises(tensorio.Error, match="slope twice"):
        opened(custom={"PReLU": Layout(Blob("slope", "raw", "1"), Blob("slope", "raw", "1"))})


def test_layers_of_one_name_keep_their_own_tensors():
    model = opened(b"7767517\n2 2\nBias b 0 1 x 0=1\nBias b 1 1 x y 0=1\n", struct.pack("<2f", 1, 2))
    assert [model.dequantized(layer.tensors[0]).tolist() for layer in model.layers] == [[1], [2]]


@pytest.mark.parametrize(("graph", "weights"), [("a.ncnn.param", "a.ncnn.bin"), ("É.PARAM", "É.BIN")])
def test_either_file_finds_the_other(tmp_path, graph, weights):
    write_files(tmp_path, {graph: GRAPH, weights: WEIGHTS})
    for source in tmp_path / graph, tmp_path / weights, tmp_path, {weights: WEIGHTS, graph: GRAPH}:
        model = tensorio.open(source)
        assert (model.files, lists(model)) == ([graph, weights], VALUES)


@pytest.mark.parametrize("name", ["a/other.bin", "elsewhere/other.bin"])
def test_differently_named_weights(tmp_path, name):
    path = write_files(tmp_path, {"a/m.param": GRAPH, name: WEIGHTS})
    with pytest.raises(tensorio.FormatError, match="weights="):
        tensorio.open(path)
    model = tensorio.open(path, weights=tmp_path / name)
    assert lists(pickle.loads(pickle.dumps(model))) == VALUES
    model["fc.bias_data"] = [9]
    model.save(tmp_path / "new.param")
    for copy in tensorio.open(tmp_path / "new.bin"), pickle.loads(pickle.dumps(model)):
        assert lists(copy) == VALUES | {"fc.bias_data": [9]}
    assert (tmp_path / name).read_bytes() == WEIGHTS


def test_a_copy_finds_its_weights_and_a_save_in_place_keeps_their_name(tmp_path):
    stale = bytes(len(WEIGHTS))
    path = write_files(tmp_path, {"m.param": GRAPH, "tuned.bin": WEIGHTS, "out/m.param": GRAPH, "out/m.bin": stale})
    model = tensorio.open(path, weights=tmp_path / "tuned.bin")
    model["fc.bias_data"] = [9]
    model.save(tmp_path / "out/m.param")
    model.save(path)
    for source, weights in (tmp_path / "out/m.param", None), (model.to_bytes(), None), (path, tmp_path / "tuned.bin"):
        assert lists(tensorio.open(source, weights=weights)) == VALUES | {"fc.bias_data": [9]}
    assert not (tmp_path / "m.bin").exists()


@pytest.mark.parametrize("wrap", [bytes, bytearray, io.BytesIO])
def test_weights_from_memory(tmp_path, wrap):
    for graph in GRAPH, write_files(tmp_path, {"m.param": GRAPH, "m.bin": bytes(len(WEIGHTS))}):
        model = tensorio.open(graph, weights=wrap(WEIGHTS))
        for copy in model, pickle.loads(pickle.dumps(model)), tensorio.open(model.to_bytes()):
            assert lists(copy) == VALUES


def test_convert_changes_tagged_floats_only(cli, tmp_path):
    path = write_files(tmp_path, {"a.param": GRAPH, "a.bin": WEIGHTS})
    assert cli("convert", path, tmp_path / "b.param", "--dtype", "float16").code == 0
    assert (tmp_path / "b.bin").read_bytes() == HALF + struct.pack("<3e", 1, 2, 3) + b"\x83\x22" + WEIGHTS[16:]
    assert cli("convert", tmp_path / "b.param", tmp_path / "c.param", "--dtype", "float32").code == 0
    assert [(tmp_path / name).read_bytes() for name in ("c.param", "c.bin", "a.bin")] == [GRAPH, WEIGHTS, WEIGHTS]
    assert cli("convert", path, tmp_path / "a.param.bin").code == 0
    assert cli("convert", path, tmp_path / "d.bin").code == 2
    assert cli("convert", path, tmp_path / "e.param", "--dtype", "int8").code == 2
    assert cli("convert", path, tmp_path / "f.param", "--rounding", "pnnx").code == 2


@pytest.mark.parametrize(
    ("value", "nearest", "pnnx", "truncate"),
    [
        (1 + 2**-11, 0x3C00, 0x3C01, 0x3C00),
        (-(2 - 2**-12), 0xC000, 0xC000, 0xBFFF),
        (-(2**-14 - 2**-30), 0x8400, 0x8000, 0x8000),
        (2**-20, 0x0010, 0, 0),
        (65520, None, 0x7C00, 0x7BFF),
        (-1e30, None, 0xFC00, 0xFC00),
        (np.inf, 0x7C00, 0x7C00, 0x7C00),
        (np.nan, 0x7E00, 0x7E00, 0x7E00),
    ],
)
def test_roundings(value, nearest, pnnx, truncate):
    model = opened(weights=struct.pack("<I6f", 0, value, 0, 0, 0, 0, 0))
    for rounding, bits in (None, nearest), ("pnnx", pnnx), ("truncate", truncate):
        if bits is None:
            with pytest.raises(tensorio.CastError, match=r"fc\.weight_data"):
                model.to_bytes(dtype="float16", rounding=rounding)
        else:
            assert model.to_bytes(dtype="float16", rounding=rounding)["m.bin"][4:6] == struct.pack("<H", bits)


def test_an_edited_codebook_becomes_float32():
    model = opened(weights=struct.pack("<I256f4B", 1, *range(0, 512, 2), 1, 255, 0, 0) + WEIGHTS[16:])
    assert model["fc.weight_data"].tolist() == [[2, 510, 0]]
    model["fc.weight_data"] = [[1, 2, 3]]
    assert model.to_bytes()["m.bin"] == WEIGHTS


def test_edits_to_the_container_must_keep_the_blobs():
    model = opened()
    model.container.layers[1].params += b" 9=1"
    assert tensorio.open(model.to_bytes()).layers[1].params[9] == 1
    model.container.layers[1].params += b" 1=0"
    with pytest.raises(tensorio.BuildError, match="other weights"):
        model.to_bytes()


def test_building_spells_params_as_pnnx_does():
    params = {2: 1e-5, 11: np.float32(0.1), 1: 2.0, 3: [1, -233], 4: np.array([0.0, 1e6]), 5: "abc", 6: "a b", 7: 1 / 3}
    line = b"X" + b" " * 24 + b"x" + b" " * 24 + b"0 1 out0 1=2.0 11=0.1 2=1.000000e-5 -23303=2,1,-233"
    line += b' -23304=2,0.0,1.000000e6 5=abc 6="a b" 7=0.333333343'
    assert build([Layer("X", "x", [], ["out0"], params)], {}).to_bytes()["model.param"] == one_layer(line)


@pytest.mark.parametrize(
    ("type", "params", "spelled"),
    [
        ("Clip", {0: 0, 1: 6}, b"0=0.0 1=6.0"),
        ("Eltwise", {0: 1, 1: [1, -0.5]}, b"0=1 -23301=2,1.0,-0.5"),
        ("Pooling", {1: 4 / 2}, b"1=2"),
        ("my.Custom", {0: 6, 1: 2.0}, b"0=6 1=2.0"),
    ],
)
def test_building_writes_the_kind_of_number_that_the_layer_reads(type, params, spelled):
    assert build([Layer(type, "l", [], ["x"], params)], {}).to_bytes()["model.param"].endswith(b" x %s\n" % spelled)


@pytest.mark.parametrize(
    ("layer", "tensors", "words"),
    [
        (Layer("Bias", "b", [], ["x"], {0: 2}), {}, "'b.bias_data' is missing"),
        (Layer("Bias", "b", [], ["x"], {0: 2}), {"b.bias_data": [1]}, r"make it \(2,\)"),
        (Layer("ReLU", "r", [], ["x"]), {"r.w": [1]}, "read by no layer"),
        (Layer("ReLU", "r", [], ["x y"]), {}, "white space"),
        (Layer("ReLU", "r", "in0", ["x"]), {}, "lists of edge names"),
        (Layer("ReLU", "r", None, ["x"]), {}, "lists of edge names"),
        (Layer("ReLU", "\ud800", [], ["x"]), {}, "a name"),
        (Layer("ReLU", "r", [], ["x"], [0.1]), {}, "mapping of params"),
        (("ReLU", "r", [], ["x"]), {}, "not a `Layer`"),
        (Layer("Clip", "c", [], ["x"], {1: np.inf}), {}, "open bound"),
        (Layer("X", "x", [], ["x"], {1: "a\nb"}), {}, "line end"),
        (Layer("X", "x", [], ["x"], {32: 1}), {}, "0 to 31"),
        (Layer("X", "x", [], ["x"], {1: [[1]]}), {}, "flat sequence"),
    ],
)
def test_building_refuses(layer, tensors, words):
    with pytest.raises(tensorio.Error, match=words):
        build([layer], tensors)


def test_examples_reach_every_row_of_the_table_and_every_tag():
    rows, tags = set(), set()
    for seed in range(600):
        model = tensorio.open(fuzz.example("ncnn", seed).files)
        rows.update((step.type, slot.blob) for _, step in model.parsed.plan.steps for slot in step.slots)
        tags.update(tensor.site["tag"] for tensor in model.parsed.tensors)
    assert len(ncnn.LAYOUTS) == 34
    assert {(type, blob) for type, layout in ncnn.LAYOUTS.items() for blob in layout.blobs} - rows == set()
    assert tags == {None, 0, 1, 0x01306B47, 0x01348B83, 0x000D4B38, 0x0002C056}


@pytest.mark.parametrize("graph", ["m.param.bytes", "m.param.bin.bytes"])
def test_unitys_names(tmp_path, graph):
    opened().save(tmp_path / graph)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.bin.bytes", graph]
    assert (tmp_path / "m.bin.bytes").read_bytes() == WEIGHTS
    for name in graph, "m.bin.bytes":
        model = tensorio.open(tmp_path / name)
        assert model.metadata["form"] == ("binary" if ".bin" in graph else "text")
        assert list(lists(model).values()) == list(VALUES.values())


def test_weights_on_another_drive(tmp_path, monkeypatch):
    def no_relative_path(path, start):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    path = write_files(tmp_path, {"c/m.param": GRAPH, "d/w.bin": WEIGHTS})
    monkeypatch.setattr("os.path.relpath", no_relative_path)
    model = tensorio.open(path, weights=tmp_path / "d/w.bin")
    assert lists(pickle.loads(pickle.dumps(model))) == lists(model) == VALUES
    monkeypatch.undo()
    model.save(tmp_path / "c/copy.param")
    assert (tmp_path / "c/copy.bin").read_bytes() == WEIGHTS


def test_converting_to_the_other_form_never_changes_the_shared_weights(tmp_path):
    graph, weights = (
        one_layer(b"InnerProduct fc 1 1 x y 0=1 2=50000"),
        bytes(4) + np.arange(50000, dtype="f4").tobytes(),
    )
    path = write_files(tmp_path, {"net.param": graph.replace(b"1 1\n", b"1 2\n"), "net.bin": weights})
    for _ in range(2):
        tensorio.convert(path, tmp_path / "net.param.bin", overwrite=True)
    with pytest.raises(tensorio.Error, match="belongs to the model being read"):
        tensorio.convert(path, tmp_path / "net.param.bin", dtype="float16", overwrite=True)
    assert (tmp_path / "net.bin").read_bytes() == weights
    assert tensorio.load(tmp_path / "net.param.bin")["0.weight_data"][0, -1] == 49999


def test_a_bin_is_ncnn_only_beside_an_ncnn_graph():
    def is_claimed(weights, graph):
        return registry.get("ncnn").recognises(weights, Source({"m.bin": weights, "m.param": graph}))

    assert is_claimed(WEIGHTS, GRAPH)
    assert not is_claimed(WEIGHTS, b"threshold = 3\n")
    assert not is_claimed(b"PK\x03\x04" + WEIGHTS, GRAPH)  # as PyTorch's starts


@pytest.mark.parametrize("rounding", [None, "pnnx"])
def test_keep(rounding):
    graph = GRAPH.replace(b"PReLU act 1 1 y z 0=2", b"InnerProduct head 1 1 y z 0=2 2=2")
    model = opened(graph, WEIGHTS[:20] + struct.pack("<I2f", 0, 1e6, 1))
    halved = model.to_bytes(dtype="float16", keep=["head.*"], rounding=rounding)["m.bin"]
    assert halved == HALF + struct.pack("<3e", 1, 2, 3) + b"\x83\x22" + struct.pack("<fI2f", 4, 0, 1e6, 1)


def test_only_what_would_be_cast_is_checked_for_float16():
    def kinds(*values):
        files = {"m.param": GRAPH, "m.bin": struct.pack("<I6f", 0, *values)}
        return [finding.kind for finding in tensorio.check(files, float16=True).findings]

    assert kinds(1, 2, 3, 1e9, 1e9, 1) == []
    assert kinds(1, 2, 1e9, 1, 1, 1) == ["float16-overflow"]


def test_what_the_graph_says_of_its_tensors():
    layers = [
        Layer("MemoryData", "positions", [], ["p"], {0: 2}),
        Layer("Embed", "embed", ["p"], ["e"], {0: 3, 1: 2, 3: 6}),
        Layer("MemoryData", "shift", [], ["s"], {0: 3}),
        Layer("BinaryOp", "add", ["e", "s"], ["a"]),
        Layer("GRU", "gru", ["a"], ["g"], {0: 1, 1: 9}),
    ]
    shapes = {"positions.data": 2, "embed.weight_data": (2, 3), "shift.data": 3, "gru.weight_xc_data": (1, 3, 3)}
    shapes |= {"gru.bias_c_data": (1, 4, 1), "gru.weight_hc_data": (1, 3, 1)}
    model = build(layers, {name: np.arange(np.prod(shape)).reshape(shape) for name, shape in shapes.items()})
    format = model.binding.format
    assert format.constants(model.parsed) == {"positions.data"}
    assert list(format.operators(model.parsed))[-1][:5] == ("gru", "GRU", ["a"], ["g"], list(shapes)[3:])
    assert [model.tensors[name].role.gates for name in list(shapes)[3:]] == ["rzn", "rznn", "rzn"]


def test_a_custom_layout_can_name_its_params():
    layout = Layout(Blob("slope", "raw", shape="rows, columns"), params="0:columns 1:rows=columns-1")
    assert opened(custom={"PReLU": layout})["act.slope"].tolist() == [[5, 6]]


@pytest.mark.parametrize("name", ["m.param", "m.param.bin"])
def test_explain_names_params_and_shows_floats(name):
    files = opened(one_layer(b"BatchNorm bn 0 1 x 1=0.25 0=1"), bytes(16)).to_bytes(name)
    spans = [span for span in tensorio.docs.explain(files) if span.path.endswith((".id", ".key", ".value"))]
    assert [str(span.value) for span in spans if span.value is not None] == ["1 eps", "0.25", "0 channels", "1"]


def test_the_tags_of_a_large_file_are_asked_for_together(tmp_path, monkeypatch):
    graph = b"7767517\n2 3\nInnerProduct a 1 1 x y 0=1 2=50001\nInnerProduct b 1 1 y z 0=2 2=50000\n"
    path, asked = write_files(tmp_path, {"m.param": graph, "m.bin": HALF + bytes(100004) + HALF + bytes(100000)}), []
    monkeypatch.setattr(File, "prefetch", lambda self, ranges: asked.extend(ranges))
    tensorio.open(path).close()
    assert asked == [(0, 4), (100008, 100012)]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_examples_can_be_narrowed(dtype):
    for seed in range(5):
        example = fuzz.example("ncnn", seed, dtype=dtype, entry=".param.bin")
        assert next(iter(example.files)) == "model.param.bin"
        assert {array.dtype.name for array in example.tensors.values()} == {dtype}
