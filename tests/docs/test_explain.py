"""`explain`: every byte exactly once, under the right name."""

import json
import pickletools
import re
import sys
import zipfile

import construct as c
import numpy as np
import pytest

import tensorio
from tensorio import docs, fuzz
from tensorio.adapter import registry
from tests.docs.spans import TINY, assert_names_the_tensors, assert_tiles, vectors
from tests.support import ROOT, corpus_cases, write_files


@pytest.mark.parametrize("case", corpus_cases())
def test_the_corpus_is_tiled(case):
    spans = docs.explain(case["path"])
    if spans.error:
        with pytest.raises(tensorio.FormatError):
            tensorio.open(case["path"])
        assert "fault" in [span.kind for span in spans]
        return assert_tiles(spans, {case["path"].name: case["path"].read_bytes()})
    model = tensorio.open(case["path"])
    assert_tiles(spans, {name: (case["path"].parent / name).read_bytes() for name in model.files})
    assert_names_the_tensors(spans, model)


def test_each_key_of_an_npy_header_has_its_line():
    text = docs.explain(
        b"\x93NUMPY\1\0\x35\0" + b'{"shape": (), "fortran_order": True, "descr": ">f4"}\n' + bytes(4)
    ).text()
    assert re.findall(r"header\.(\w+ = .*)", text) == [
        "length = 53",
        "shape = []",
        "fortran_order = True",
        "descr = '>f4'",
    ]


@pytest.mark.parametrize("format", registry.built_in())
def test_generated_models_are_tiled(format):
    for seed in range(4):
        files = fuzz.example(format, seed, unusual=True).files
        spans = docs.explain(files)
        assert spans.error is None
        assert_tiles(spans, files)
        assert_names_the_tensors(spans, tensorio.open(files))
        assert spans.text(everything=True).replace("\n", "").isprintable()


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


def test_a_field_does_not_borrow_the_sentence_of_the_one_around_it():
    inner = c.Struct("bare" / c.Byte, "name" / c.PascalString(c.Byte, "utf8") * "A name.")
    schema = c.Struct("items" / c.Array(1, inner) * "The items.", "sizes" / c.Byte[1] * "Sizes.")
    spans = docs.explain(b"\1\1a\7", schema=schema)
    assert {span.path: spans.meaning(span) for span in spans} == {
        "items[0].bare": "",
        "items[0].name.length": "The length of what follows.",
        "items[0].name": "A name.",
        "sizes[0]": "Sizes.",
    }


def test_a_null_in_json_is_a_value_and_no_padding():
    manifest = {"convertedBy": None, "weightsManifest": []}
    spans = docs.explain({"model.json": json.dumps(manifest).encode()})
    assert [span.kind for span in spans if span.path.endswith(".convertedBy")] == ["value"]
    assert "convertedBy = null" in spans.text()


def test_the_inside_of_an_archive_is_named(tmp_path):
    np.savez(tmp_path / "a.npz", first=np.zeros(3, "f4"), second=np.ones(5, "u1"))
    spans = docs.explain(tmp_path / "a.npz")
    data = (tmp_path / "a.npz").read_bytes()
    magics = [span for span in spans if span.value == b"\x93NUMPY"]
    assert [span.start for span in magics] == [match.start() for match in re.finditer(b"\x93NUMPY", data)]
    assert len({span.path for span in magics}) == 2
    with zipfile.ZipFile(tmp_path / "a.npz") as archive:
        crcs = [member.CRC for member in archive.infolist()]
    assert [span.value for span in spans if span.path.endswith(".crc")] == crcs * 2
    assert not [span for span in spans if span.path.endswith("(unused)")]


def test_a_checkpoint_is_named_down_to_its_opcodes_and_shared_bytes_go_to_one_tensor(tmp_path):
    torch = pytest.importorskip("torch")
    base = torch.arange(10.0)
    torch.save({"late": base[4:9], "early": base[1:6], "same": base[1:6]}, tmp_path / "a.pt")
    spans = docs.explain(tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        program = archive.read("a/data.pkl")
    start = (tmp_path / "a.pt").read_bytes().index(program)
    opcodes = [(span.value, span.start - start) for span in spans if span.path.endswith(".opcode")]
    assert opcodes == [(opcode.name, position) for opcode, _, position in pickletools.genops(program)]
    tensors = [(span.path, span.before, span.size) for span in spans if span.kind == "tensor"]
    assert tensors == [("early", 0, 20), ("late", 8, 12)]
    assert "3 tensors" in spans.html() and "contents = 'little'" in spans.text()


def test_a_model_is_read_once(monkeypatch):
    format, calls = registry.get("barracuda"), []
    read = format.read
    monkeypatch.setattr(format, "read", lambda *args: calls.append(args) or read(*args))
    spans = docs.explain(TINY)
    assert list(spans) and spans.text() and spans.html() and len(calls) == 1


def test_keywords_reach_a_schema(cli, tmp_path, monkeypatch):
    source = "from construct import *\nFile = Struct('a' / Bytes(this._params.format), 'b' / Computed(this._params.s))"
    write_files(tmp_path, {"keyed_schema.py": source.encode(), "a.bin": b"xyz"})
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "keyed_schema", raising=False)
    words = ["explain", "a.bin", "--schema", "keyed_schema:File"]
    assert "a = 'xy'" in cli(*words, "--keyword", "format=2", "--keyword", "s=plain text").out
    assert cli(*words).code == 1
    assert docs.explain(b"xyz", schema=c.Struct("a" / c.Bytes(c.this._params.file)), file=3)[0].value == b"xyz"


def test_a_tensor_is_split_only_at_the_end_of_a_shard():
    weights = [{"name": name, "shape": [2], "dtype": "float32"} for name in "ab"]
    manifest = json.dumps([{"paths": ["1.bin", "2.bin"], "weights": weights}]).encode()
    spans = docs.explain({"model.json": manifest, "1.bin": bytes(11), "2.bin": bytes(5)})
    assert [span[:4] for span in spans[-3:]] == [("1.bin", 0, 8, "a"), ("1.bin", 8, 11, "b"), ("2.bin", 0, 5, "b")]
    assert [span.before for span in spans[-3:]] == [0, 0, 3]
    assert re.findall(r"tensor b = .*?(bytes .* of its \d+)", spans.text()) == [
        "bytes 0 to 2 of its 8",
        "bytes 3 to 7 of its 8",
    ]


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
        ([TINY, "--keyword", "a=1"], "--schema"),
        ([TINY, "--schema", "construct:Byte", "--keyword", "a"], "NAME=VALUE"),
        ([ROOT / "absent.nn"], "no such file"),
        ([ROOT / "pyproject.toml"], "none of the formats"),
    ],
)
def test_refusals(cli, words, message):
    result = cli("explain", *words)
    assert result.code == 2 and message in result.err
