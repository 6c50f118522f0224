"""`explain`: every byte exactly once, under the right name."""

import json
import re
import struct

import construct as c
import numpy as np
import pytest

import tensorio
from tensorio import docs, fuzz
from tensorio.adapter import registry
from tensorio.docs.explaining.folding import shortened
from tests.support import ROOT, corpus_cases, write_files

TINY = ROOT / "samples" / "tiny.nn"


def assert_tiles(spans, files):
    assert set(spans.files) == set(files)
    for name, data in files.items():
        own = [span for span in spans if span.file == name]
        assert [0, *(span.stop for span in own)] == [*(span.start for span in own), len(data)]
        assert all(span.path and (span.size or span.kind == "fault") for span in own if span.kind != "tensor")


def assert_names_the_tensors(spans, model):
    stored = {}
    for span in spans:
        if span.kind == "tensor":
            stored[span.path] = stored.get(span.path, b"") + spans.files[span.file][span.start : span.stop]
    first_users = {(tensor.file, tensor.offset): tensor for tensor in reversed(model.tensors.values()) if tensor.nbytes}
    assert set(stored) == {tensor.name for tensor in first_users.values()}
    for tensor in first_users.values():
        if stored[tensor.name] != tensor.raw:  # ONNX puts tags between the runs of a repeated field
            runs = b".{0,16}".join(re.escape(bytes(run)) for run in tensor.payload.parts)
            assert model.format == "onnx" and re.fullmatch(runs, stored[tensor.name], re.DOTALL)


def safetensors(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def vectors(*names):
    header = {name: {"dtype": "U8", "shape": [4], "data_offsets": [4 * n, 4 * n + 4]} for n, name in enumerate(names)}
    return safetensors(header, bytes(4 * len(names)))


@pytest.mark.parametrize("case", corpus_cases())
def test_the_corpus_is_tiled(case):
    spans = docs.explain(case["path"])
    if case["case"] == "object-pickle":
        assert spans.error and spans[-1].kind == "fault"
        return assert_tiles(spans, {case["path"].name: case["path"].read_bytes()})
    model = tensorio.open(case["path"])
    assert spans.error is None
    assert_tiles(spans, {name: (case["path"].parent / name).read_bytes() for name in model.files})
    assert_names_the_tensors(spans, model)


@pytest.mark.parametrize("format", registry.built_in())
def test_generated_models_are_tiled(format):
    for seed in range(12):
        files = fuzz.example(format, seed, unusual=True).files
        spans = docs.explain(files)
        assert spans.error is None
        assert_tiles(spans, files)
        assert_names_the_tensors(spans, tensorio.open(files))
        assert spans.text(everything=True).replace("\n", "").isprintable()


@pytest.mark.parametrize("format", registry.built_in())
def test_damaged_models_are_tiled_and_marked(format):
    refused = 0
    for seed in range(5):
        files = fuzz.example(format, seed).files
        for name, data in files.items():
            at = (seed * 7 + 3) % (len(data) or 1)
            for damaged in (data[:at], data[:-1], data + b"xyz", data[:at] + b"\xff" + data[at + 1 :]):
                spans = docs.explain(files | {name: damaged}, format=format)
                assert_tiles(spans, {file: (files | {name: damaged})[file] for file in spans.files})
                is_placed = spans.error and spans.error.offset is not None and spans.error.file in spans.files
                assert [span.value for span in spans if span.kind == "fault"] == [spans.error] * bool(is_placed)
                assert ("error: " in spans.text()) == bool(spans.error) and spans.html()
                refused += bool(is_placed)
    assert refused >= 5


def test_paths_and_values():
    data = vectors("a", "b/c")
    spans = docs.explain(data)
    found = {span.path: (data[span.start : span.stop], span.value) for span in spans}
    assert found["header.length"] == (data[:8], len(data) - 16)
    assert found["header['b/c'].data_offsets[1]"] == (b"8", 8)
    assert found["header.a.dtype"] == (b'"U8"', "U8")
    assert [(span.path, span.within, span.size) for span in spans[-2:]] == [("a", "data", 4), ("b/c", "data", 4)]
    assert spans.meaning(spans.at(data.index(b"[4]") + 1)) == "Outermost first; empty for a scalar."


def test_the_meaning_of_a_field_inside_protobuf_is_its_own_messages():
    spans = docs.explain({"a.onnx": b"\x08\x08\x3a\x08\x0a\x03\x1a\x01n\x12\x01g"})
    meanings = {span.value: spans.meaning(span) for span in spans if span.kind == "text"}
    page = (ROOT / "docs" / "formats" / "onnx.md").read_text(encoding="utf-8")
    for value, message in (("n", "NodeProto"), ("g", "GraphProto")):
        assert meanings[value] == re.search(rf"(?s)### {message}\n.*?\| `name` \|[^|]*\| (.*?) \|", page)[1]


def test_a_tensor_is_split_only_at_the_end_of_a_shard():
    weights = [{"name": name, "shape": [2], "dtype": "float32"} for name in "ab"]
    manifest = json.dumps([{"paths": ["1.bin", "2.bin"], "weights": weights}]).encode()
    spans = docs.explain({"model.json": manifest, "1.bin": bytes(11), "2.bin": bytes(5)})
    assert [span[:4] for span in spans[-3:]] == [("1.bin", 0, 8, "a"), ("1.bin", 8, 11, "b"), ("2.bin", 0, 5, "b")]


def test_a_tensor_in_runs_does_not_swallow_the_field_between_them():
    def model(*records):
        tensor = b"\x08\x03\x10\x01" + b"".join(records)
        graph = b"\x2a" + bytes([len(tensor)]) + tensor
        return {"a.onnx": b"\x08\x08\x3a" + bytes([len(graph)]) + graph}

    name, value = b"\x42\x01w", b"\x25\0\0\x80\x3f"
    for records, sizes in (([value, value, value, name], [14]), ([value, name, value, value], [4, 9])):
        spans = docs.explain(model(*records))
        assert [span.size for span in spans if span.path == "w"] == sizes
        assert "graph.initializer[0].name" in [span.path for span in spans]


def test_a_cut_file_shows_the_tensors_before_the_fault():
    spans = docs.explain(vectors("a", "b", "c")[:-2])
    assert [(span.kind, span.size) for span in spans[-3:]] == [("tensor", 4), ("tensor", 4), ("fault", 2)]
    assert spans[-1].value is spans.error and spans.error.kind == "truncated"


def test_a_field_that_parses_but_is_wrong_is_the_fault():
    data = vectors("a").replace(b'"U8"', b'"Q8"')
    (fault,) = [span for span in docs.explain(data) if span.kind == "fault"]
    assert (fault.path, data[fault.start : fault.stop]) == ("header.a.dtype", b'"Q8"')


def test_a_missing_companion_is_reported():
    spans = docs.explain({"a.param": b"7767517\n1 1\nBias b 0 1 x 0=2\n"})
    assert spans.error.kind == "missing-file" and "a.bin" in spans.text()
    assert "Bias" in [span.value for span in spans]


def test_any_schema_with_look_aheads_pointers_and_gaps():
    schema = c.Struct("peek" / c.Peek(c.Byte), "at" / c.Byte, "far" / c.Pointer(c.this.at, c.Int16ub), "near" / c.Byte)
    spans = docs.explain(b"\4\7..\1\2.", schema=schema)
    assert_tiles(spans, {"<memory>": bytes(7)})
    assert [(span.path, span.value) for span in spans] == [
        ("at", 4),
        ("near", 7),
        ("(unused)", None),
        ("far", 258),
        ("(unused)", None),
    ]


def test_output_is_small_for_a_huge_tensor(tmp_path):
    size = 5 << 30
    head = safetensors({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}, b"")
    with open(tmp_path / "big.safetensors", "wb") as file:
        file.write(head)
        file.truncate(len(head) + size)
    spans = docs.explain(tmp_path / "big.safetensors")
    assert (spans[-1].path, spans[-1].size) == ("w", size) and spans.at(size).path == "w"
    assert len(spans.text()) < 2000 and len(spans.html()) < 30_000


def test_output_is_small_for_a_large_vocabulary():
    def string(text):
        return struct.pack("<Q", len(text)) + text

    tokens = b"".join(string(b"token%d" % n) for n in range(100_000))
    data = b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + string(b"tokens") + struct.pack("<IIQ", 9, 8, 100_000) + tokens
    spans = docs.explain(data)
    assert_tiles(spans, {"<memory>": data})
    assert len(spans.text()) < 100_000 and len(spans.html()) < 1_000_000


def test_long_lists_are_folded_but_not_their_fault():
    data = vectors(*(f"t{n}" for n in range(2000)))
    text = (spans := docs.explain(data)).text()
    (kept,) = outline(spans, 800, 1).values()
    assert [0, *(span.stop for span in kept)] == [*(span.start for span in kept), len(data)]
    assert text.count("\n") < 800 and "tensor t0 " in text and "tensor t1999 " not in text
    shown = text.count("tensor t")
    assert f"data.(more): {2000 - shown:,} not shown" in text
    assert "tensor t1999 " in spans.text(everything=True)
    wrong = docs.explain(data.replace(b'"t1500": {"dtype": "U8"', b'"t1500": {"dtype": "Q8"')).text()
    assert wrong.count("\n") < 800 and "header.t1500.dtype <-- FAULT" in wrong


def test_names_cannot_steer_a_terminal(cli, tmp_path):
    data = vectors("\x1b]0;title\x07\x1b[2J\x9b\u202e\nx")
    path = write_files(tmp_path, {"a.safetensors": data})
    coloured = docs.explain(data).text(colour=True)
    assert "\x1b[35m" in coloured
    for out in (cli("explain", path).out, cli("explain", path, "--at", len(data) - 1).out, coloured):
        assert "\\x1b[2J" in out and re.sub("\x1b\\[[0-9;]+m|\n", "", out).isprintable()


def test_the_command(cli, tmp_path):
    plain = cli("explain", TINY)
    assert plain.code == 0 and "\x1b" not in plain.out
    assert re.search(r"(?m)^0000  10 00 00 00 00 00 00 00 +\.{8} +magic = 16$", plain.out)
    byte = cli("explain", TINY, "--at", "0x02").out
    assert "byte 2 of the 8 bytes from offset 0" in byte and "magic = 16" in byte and "version" in byte
    assert json.loads(cli("explain", TINY, "--at", 2, "--json").out)["value"] == 16
    records = json.loads(cli("explain", TINY, "--json").out)["spans"]
    assert sum(record["stop"] - record["start"] for record in records) == TINY.stat().st_size
    assert cli("explain", TINY, "--html").out.startswith("<!doctype html>")
    assert [cli("explain", TINY, "--html", tmp_path / "a.html", *more).code for more in ([], [], ["-f"])] == [0, 2, 0]
    cut = cli("explain", write_files(tmp_path, {"cut.nn": TINY.read_bytes()[:100]}))
    assert cut.code == 1 and "magic = 16" in cut.out and "<-- FAULT" in cut.out


def test_a_byte_of_another_file(cli, tmp_path):
    files = {"a.param": b"7767517\n1 1\nBias b 0 1 x 0=2\n", "a.bin": np.float32([1.5, 2]).tobytes()}
    out = cli("explain", write_files(tmp_path, files), "--at", 5, "--file", "a.bin").out
    assert "tensor b.bias_data = float32 [2]: 1.5, 2" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([TINY, "--at", TINY.stat().st_size], "none at offset"),
        ([TINY, "--at", -1], "none at offset"),
        ([TINY, "--at", "ten"], "not an offset"),
        ([TINY, "--at", 0, "--file", "other.bin"], "no file"),
        ([TINY, "--file", "tiny.nn"], "--at"),
        ([ROOT / "absent.nn"], "no such file"),
        ([ROOT / "pyproject.toml"], "none of the formats"),
    ],
)
def test_refusals(cli, words, message):
    result = cli("explain", *words)
    assert result.code == 2 and message in result.err
