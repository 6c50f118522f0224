"""`explain` on damaged models: the mark is on the bytes that are wrong, and nothing else is misnamed."""

import re

import pytest

from tensorio import docs, fuzz
from tensorio.adapter import registry
from tests.docs.spans import TINY, assert_tiles, vectors
from tests.support import small_models


def fault_of(spans):
    """The one mark. The last line of the text gives its place."""
    (fault,) = [span for span in spans if span.kind == "fault"]
    assert fault.value is spans.error
    assert spans.text().splitlines()[-1].startswith(f"error: {fault.file}, offset {fault.start}, ")
    return fault


@pytest.mark.parametrize("format", registry.built_in())
def test_damaged_models_are_tiled_and_marked(format):
    refused = 0
    for seed in range(3):
        files = fuzz.example(format, seed).files
        for name, data in files.items():
            at = (seed * 7 + 3) % (len(data) or 1)
            for damaged in (data[:at], data[:-1], data + b"xyz", data[:at] + b"\xff" + data[at + 1 :]):
                spans = docs.explain(files | {name: damaged}, format=format)
                assert_tiles(spans, {file: (files | {name: damaged})[file] for file in spans.files})
                error = spans.error
                is_placed = (
                    error and error.file in spans.files and (error.offset is not None or error.kind == "truncated")
                )
                assert [span.value for span in spans if span.kind == "fault"] == [spans.error] * bool(is_placed)
                assert ("error: " in spans.text()) == bool(spans.error) and spans.html()
                refused += bool(is_placed)
    assert refused >= 3


@pytest.mark.parametrize("form", ["barracuda", "gguf", "ncnn", "npz", "onnx", "onnx-external", "safetensors", "tfjs"])
def test_a_cut_is_marked_in_the_tensor_that_it_hits(form):
    weights = small_models.weights()
    files = small_models.files_of(form, weights)
    name, data = list(files.items())[-1]
    start = data.index(weights["b"].tobytes())
    spans = docs.explain(files | {name: data[: start + 100]})
    fault = fault_of(spans)
    assert (fault.file, fault.start, fault.stop) == (name, start, start + 100)
    assert re.search(r"\bb\b", fault.path) and "ends after 100 of this tensor's 2,304 bytes" in spans.text()
    (before,) = [span for span in spans if span.kind == "tensor"]
    assert before.value.array().tobytes() == data[before.start : before.stop] == weights["a"].tobytes()


def test_a_cut_between_two_tensors_has_an_empty_mark():
    data = vectors("a", "b")[:-4]
    fault = fault_of(docs.explain(data))
    assert (fault.start, fault.stop, fault.path) == (len(data), len(data), "data.b")


def test_a_cut_in_a_header_is_marked_on_the_field_that_it_hits():
    data = TINY.read_bytes()
    start = data.index(b"observation") - 4
    fault = fault_of(docs.explain(data[: start + 9]))
    assert (fault.start, fault.stop, fault.path) == (start, start + 9, "inputs[0].name")


def test_a_cut_shard_is_marked_in_a_tensor_from_the_shard_before_and_the_next_is_not_trusted():
    files = small_models.files_of("tfjs-sharded")
    _, _, _, third, fourth = files
    spans = docs.explain(files | {third: files[third][:100]})
    fault = fault_of(spans)
    assert (fault.file, fault.start, fault.stop) == (third, 0, 100) and fault.path.endswith(".b")
    assert [span.path for span in spans if span.file == fourth] == ["(not read)"]
    assert sum(span.size for span in spans if span.path == "a") == 2304


def test_a_field_that_parses_but_is_wrong_is_the_fault():
    data = vectors("a").replace(b'"U8"', b'"Q8"')
    fault = fault_of(docs.explain(data))
    assert (fault.path, data[fault.start : fault.stop]) == ("header.a.dtype", b'"Q8"')


@pytest.mark.parametrize("length", [b"\xff\xff\xff\xff", b"\x50\0\0\0"])
def test_a_fault_in_a_trailer_is_on_the_broken_field(length):
    data = TINY.read_bytes()
    start = data.rindex(b"tensorio") - 4
    spans = docs.explain(data[:start] + length + data[start + 4 :])
    fault = fault_of(spans)
    assert (fault.start, fault.path) == (start, "trailer.producer_name")
    assert spans.at(start - 1).path == "trailer.ir_version"


def test_a_missing_companion_is_reported():
    spans = docs.explain({"a.param": b"7767517\n1 1\nBias b 0 1 x 0=2\n"})
    assert spans.error.kind == "missing-file" and "a.bin" in spans.text()
    assert "Bias" in [span.value for span in spans]
