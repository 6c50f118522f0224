"""`explain` on damaged models: the mark is on the bytes that are wrong, and nothing else is misnamed."""

import json
import os
import random
import re

import pytest

from tensorio import docs, fuzz
from tensorio.adapter import registry
from tensorio.docs.explaining import explanation
from tests.docs.spans import TINY, assert_tiles, gguf_with_lists, page_model, vectors
from tests.support import small_models, write_files

SEEDS = range(max(int(os.environ.get("TENSORIO_EXAMPLES", 0)) // 50, 2))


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


def damaged_models(format, seed):
    """A sound model, the name of one of its files, and that file cut or with one byte changed."""
    files, choose = fuzz.example(format, seed).files, random.Random(seed)
    for name, data in files.items():
        for at in choose.sample(range(len(data)), min(len(data), 3)):
            yield files, name, data[:at]
            yield files, name, data[:at] + bytes([data[at] ^ 0x90]) + data[at + 1 :]


@pytest.mark.parametrize("format", registry.built_in())
def test_every_view_states_a_fault_alike_and_each_offset_has_its_own_message(format, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(explanation, "_MOST_ITEMS", 2)
    marked = 0
    for seed in SEEDS:
        for number, (files, name, damaged) in enumerate(damaged_models(format, seed)):
            (folder := tmp_path / f"{seed}-{number}").mkdir()
            path = write_files(folder, files | {name: damaged})
            result = cli("explain", path, "--format", format, "--html", *["--all"] * (number % 4 > 1))
            if result.code != 1:
                continue
            stated = page_model(result.out)["error"]
            assert result.err == f"tensorio: {stated}\n"
            assert json.loads(cli("explain", path, "--format", format, "--json").out)["error"] == stated
            spans = docs.explain(path, format=format)
            for fault in (span for span in spans if span.kind == "fault"):
                marked += 1
                offsets = re.findall(r"(?:, |at )offset (\d+)[,:]", spans.complaint().partition(spans.error.cause)[0])
                assert re.search(r"offset (\d+)", stated)[1] == offsets[0] == str(fault.start), (stated, fault)
                assert spans.error.offset in (None, int(offsets[-1]))
    assert marked >= len(SEEDS)


@pytest.mark.parametrize("format", registry.built_in())
def test_a_cut_makes_no_whole_texts_a_fault_and_no_weights_padding(format):
    for seed in SEEDS:
        for files, name, damaged in damaged_models(format, seed):
            if len(damaged) == len(files[name]):
                continue
            cut = docs.explain(files | {name: damaged}, format=format)
            if not cut.error or cut.error.kind != "truncated":
                continue
            sound = [span for span in docs.explain(files, format=format) if span.file == name]
            now = [(span, cut.at(span.start, name)) for span in sound if span.start < span.stop < len(damaged)]
            weights = [span.path for was, span in now if was.kind == "tensor"]
            assert not [path for path in weights if path.endswith(("(unused)", "(padding)", "(syntax)"))], seed
            # One may start the field that is cut, as an opcode does. An archive's member is cut as a whole.
            texts = [was.path for was, span in now if was.kind == "text" and span.kind == "fault"]
            assert len(texts) <= 1 or texts[0].startswith("members["), (seed, cut.complaint())


def test_a_cut_vocabulary_keeps_its_whole_strings():
    data = gguf_with_lists(5000)
    start = data.index(b"token4000") - 8
    spans = docs.explain(data[: start + 11])
    fault = fault_of(spans)
    assert (fault.start, fault.path) == (start, "contents.entries[0].value.elements[4000]")
    assert spans.at(start - 1).value == "token3999"


def test_bare_weights_are_explained_with_the_model_that_names_them(cli, tmp_path):
    files = small_models.files_of("tfjs")
    entry, shard = write_files(tmp_path, files), tmp_path / list(files)[1]
    assert (result := cli("explain", shard)).code == 0 and result.out == cli("explain", entry).out
    assert "tensor a = " in cli("explain", shard, "--at", 0).out
    entry.unlink()
    result = cli("explain", shard)
    assert result.code == 2 and "weights=" not in result.err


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
