"""Files that `open` refuses, each made by hand."""

import struct

import pytest

import tensorio
from tests.formats.ncnn.support import GRAPH, VALUES, WEIGHTS, by_ncnn, lists, one_layer, opened, refusal
from tests.support import write_files


@pytest.mark.parametrize(
    ("fits", "past"),
    [
        (b"31=1", b"32=1"),
        (b"-23331=0", b"-23332=0"),
        (b"0=2147483647", b"0=2147483648"),
        (b"0=3.4028235e38", b"0=3.4028236e38"),
        (b"0=" + b"0" * 127, b"0=" + b"0" * 128),
        (b"0=" + b"a" * 255, b"0=" + b"a" * 256),
        (b'0="' + b" " * 255 + b'"', b'0="' + b" " * 256 + b'"'),
        (b'0="a"', b'0="a'),
        (b"-23300=2,1,2", b"-23300=2,1"),
        (b"0=1.5,2", b"0=1,2.5"),
        (b"0=1", b"0 = 1"),
        (b"0=10", b"0=1_0"),
        (b"0=1,", b"0=1,,"),
    ],
)
def test_param_limits(fits, past):
    opened(one_layer(b"X x 0 1 x " + fits), b"")
    error = refusal(one_layer(b"X x 0 1 x " + past), b"")
    assert (error.file, error.field) == ("m.param", "layers[0].params")
    assert "layer 'x'" in str(error)


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (one_layer(b"X " + b"n" * 255 + b" 0 1 " + b"e" * 256), "1 names of 1 to 255 bytes"),
        (one_layer(b"X " + b"n" * 256 + b" 0 1 x"), "1 to 255 bytes"),
        (b"7767517\n1000001 1\n", "1,000,000"),
        (b"7767517\n1 1000001\n", "1,000,000"),
        (one_layer(b"X x 1000001 0"), "1,000,000"),
        (one_layer(b"X x 0 1000001"), "1,000,000"),
        (GRAPH.replace(b"3 3", b"4 3"), "is 4, but the graph has 3 layers"),
        (GRAPH.replace(b"3 3", b"2 3"), "is 2, but the graph has 3 layers"),
        (GRAPH.replace(b"3 3", b"3 2"), "the layers use 3 edges"),
        (GRAPH.replace(b"0=1 1=1", b"0=2 1=1"), "3 values in weight_data"),
        (GRAPH.replace(b"0=2", b"0=2.0"), "slope_data the shape [0]"),
        (one_layer(b"MemoryData m 0 1 x 0=65536 1=32768"), "2**31 - 1"),
        (one_layer(b"Convolution c 0 1 x 6=4"), "size of 0"),
        (one_layer(b"Gemm g 0 1 x 18=500"), "break the rule"),
        (one_layer(b"pnnx.Input in 0 1 0 #0=(1,3)f32"), "is a pnnx graph"),
        (GRAPH.decode().encode("utf-16"), "UTF-16"),
        (b"3 3\nInput in 0 1 x\n", "magic number"),
    ],
)
def test_bad_graphs(graph, words):
    assert words in str(refusal(graph))


@pytest.mark.parametrize(
    ("fits", "past"),
    [((31, 5), (32, 5)), ((-23331, 0), (-23332, 0)), ((-23400, 255, *[0] * 64), (-23400, 256, *[0] * 64))],
)
def test_binary_param_limits(fits, past):
    def files(entry):
        return {"m.param.bin": struct.pack(f"<{8 + len(entry)}i", 7767517, 1, 1, 256, 0, 1, 0, *entry, -233)}

    assert tensorio.open(files(fits)).metadata["custom_layers"] == ["type256"]
    with pytest.raises(tensorio.FormatError, match=r"layers\[0\]\.params\[0\]"):
        tensorio.open(files(past))


def test_short_weights_name_the_first_tensor_lost():
    error = refusal(weights=WEIGHTS[:18])
    assert (error.kind, error.file, error.field, error.missing) == ("truncated", "m.bin", "fc.bias_data", 10)
    listed = opened(weights=WEIGHTS[:18], header_only=True).tensors
    assert [(t.shape, t.offset) for t in listed.values()] == [((1, 3), 4), ((1,), 16), ((2,), None)]
    assert tensorio.open({"m.param": GRAPH}, header_only=True).files == ["m.param", "m.bin"]


def test_surplus_is_refused_or_kept():
    assert refusal(weights=WEIGHTS + b"more").kind == "surplus-bytes"
    assert "no known storage tag" in str(refusal(weights=b"\x01\x02\x03\x04" * 1000))
    model = opened(weights=WEIGHTS + b"more", strict=False)
    assert model.to_bytes(dtype="float16")["m.bin"].endswith(WEIGHTS[-12:] + b"more")


@pytest.mark.parametrize(
    ("old", "new", "kind", "field"),
    [
        (b"3 3", b"4 3", "wrong-count", "layer_count"),
        (b"3 3", b"4 4", "wrong-count", "layer_count"),
        (b"3 3", b"0 3", "wrong-count", "layer_count"),
        (b"3 3", b"3 2", "wrong-count", "edge_count"),
        (b"2=3", b"2=3 9=2 -23310=1,.5f", "runtime-rule", "layers[1].params"),
    ],
)
def test_what_ncnn_refuses_but_leaves_the_weights_intact(tmp_path, old, new, kind, field):
    graph = GRAPH.replace(old, new)
    error = refusal(graph)
    assert (error.kind, error.field) == (kind, field)
    assert "ownload" not in str(error)
    lenient = opened(graph, strict=False)
    assert (lists(lenient), lenient.to_bytes()["m.param"]) == (VALUES, graph)
    assert by_ncnn(write_files(tmp_path, {"m.param": graph, "m.bin": WEIGHTS})) is None


@pytest.mark.parametrize("graph", [GRAPH[: GRAPH.index(b"PReLU")], GRAPH[: GRAPH.index(b" y z")]])
@pytest.mark.parametrize("strict", [True, False])
def test_a_cut_graph_is_no_wrong_count(graph, strict):
    assert refusal(graph, strict=strict).kind == "truncated"


def test_a_graph_cut_within_a_line_without_weights_is_no_wrong_count():
    assert refusal(GRAPH.replace(b"3 3", b"5 5") + b"Softmax s 1 1 z ou").kind == "truncated"


@pytest.mark.parametrize("value", [b"2f", b"2.ff", b"2.x", b"f2."])
def test_only_a_float_may_have_a_suffix(value):
    graph = one_layer(b"ReLU r 0 1 x 0=-" + value)
    assert refusal(graph, b"", strict=False).kind == "malformed"


def test_a_binary_graph_with_too_few_edges_or_surplus():
    def graph(edges):
        return struct.pack("<8i", 7767517, 1, edges, 16, 0, 1, 1, -233)

    tensorio.open({"m.param.bin": graph(2)})
    for data, kind in (graph(1), "wrong-count"), (graph(2) + b"\0", "surplus-bytes"):
        with pytest.raises(tensorio.FormatError) as caught:
            tensorio.open({"m.param.bin": data})
        assert caught.value.kind == kind


def test_weights_without_their_graph():
    with pytest.raises(tensorio.FormatError, match="name them with"):
        tensorio.open({"m.bin": WEIGHTS}, format="ncnn")
    with pytest.raises(tensorio.FormatError, match="named like its own weights"):
        tensorio.open({"m.bin": GRAPH})
