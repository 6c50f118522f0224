"""Each reason for which a TensorFlow.js model does not open."""

import json

import pytest

import tensorio
from tests.formats.tfjs.support import RAMP, entry, files_of, refusal
from tests.support import exactly, write_files


@pytest.mark.parametrize(
    ("bad", "field", "words"),
    [
        (entry(dtype="float64"), "dtype", "float64"),
        (entry(dtype="bfloat16"), "dtype", "bfloat16"),
        (entry(shape=[-1]), "shape[0]", "non-negative"),
        (entry(shape=[0.5, 4]), "shape[0]", "integer"),
        (entry(shape=[1] * 65), "shape", "at most 64"),
        (entry(quantization=None), "quantization", "null"),
        (entry(quantization={"dtype": "uint8", "min": 0}), "quantization", "`scale`"),
        (entry(dtype="int32", quantization={"dtype": "float16"}), "quantization", "cannot be quantized"),
        (entry(dtype="string", quantization={"dtype": "uint8"}), "quantization", "cannot be quantized"),
    ],
)
def test_entries_that_tensorflowjs_refuses(bad, field, words):
    error = refusal(files_of([bad], {"w.bin": bytes(8)}))
    assert (error.file, error.field) == ("model.json", f"document.weightsManifest[0].weights[0].{field}")
    assert words in error.cause
    assert error.offset > 50


@pytest.mark.parametrize(
    ("sizes", "kind", "file", "words"),
    [
        ([16, 16, 5], "truncated", "2.bin", ["3 bytes too short", "'b'"]),
        ([16, 3, 8], "truncated", "1.bin", ["13 bytes too short", "differs in size"]),
        ([10], "truncated", "0.bin", ["30 bytes too short", "'a'", "another quantization"]),
        ([16, 16, 9], "surplus-bytes", "2.bin", ["1 bytes too long"]),
        ([18, 16, 8], "surplus-bytes", "0.bin", ["2 bytes too long", "differs in size"]),
        ([160], "surplus-bytes", "0.bin", ["120 bytes too long", "another quantization"]),
        ([], "truncated", "m.json", ["40 bytes too short", "lists 0"]),
    ],
)
def test_a_group_of_the_wrong_size(sizes, kind, file, words):
    shards = {f"{number}.bin": bytes(size) for number, size in enumerate(sizes)}
    second = {"paths": list(shards), "weights": [entry("a", [5]), entry("b", [5])]}
    error = refusal({"m.json": json.dumps([{"paths": [], "weights": []}, second]).encode(), **shards})
    assert (error.kind, error.file, error.missing) == (kind, file, max(40 - sum(sizes), 0))
    assert all(word in str(error) for word in ["group 2", *words])


def test_a_shard_left_out_of_the_manifest():
    shards = {"group1-shard1of3.bin": bytes(4), "group1-shard3of3.bin": bytes(4)}
    assert "lists 2 of its 3 shards" in str(refusal(files_of([entry(shape=[3])], shards)))


@pytest.mark.parametrize("data", [b"\2\0", b"\2\0\0\0a", b"\xff\xff\xff\xffab"])
def test_strings_that_are_cut_short(data):
    assert refusal(files_of([entry(shape=[], dtype="string")], {"a": data[:1], "b": data[1:]})).kind == "truncated"


def test_huge_shapes_allocate_nothing():
    for dtype in ("float32", "string"):
        assert refusal(files_of([entry(shape=[2**62] * 64, dtype=dtype)], {"w.bin": b"1234"})).kind == "truncated"
    assert "overflows" in str(refusal(files_of([entry(shape=[0, 2**62, 2**62])], {})))


def test_surplus_is_kept_on_request():
    files = files_of([entry()], {"w.bin": RAMP[:3].tobytes()})
    model = tensorio.open(files, strict=False)
    assert (exactly(model["w"]), model.to_bytes()) == (exactly(RAMP[:2]), files)


@pytest.mark.parametrize("pattern", ["group1-shard{}of12.bin", "net-shard{}"])
def test_shards_in_lexical_order(pattern):
    shards = {pattern.format(number): bytes(4) for number in range(1, 13)}
    assert len(tensorio.open(files_of([entry(shape=[12])], shards)).files) == 13
    files = files_of([entry(shape=[12])], dict(sorted(shards.items())))
    error = refusal(files)
    assert (error.kind, "lexical" in error.cause) == ("shard-order", True)
    assert list(tensorio.open(files, strict=False)) == ["w"]


def test_swapped_shard_files(saved):
    first, last = (saved.with_name(f"group1-shard{number}of3.bin") for number in (1, 3))
    whole, short = first.read_bytes(), last.read_bytes()
    first.write_bytes(short)
    last.write_bytes(whole)
    error = refusal(saved)
    assert (error.kind, error.file) == ("shard-order", str(first))


def test_shard_names_are_not_trusted(tmp_path):
    (tmp_path / "w.bin").write_bytes(bytes(8))
    path = write_files(tmp_path / "inner", {"model.json": files_of([entry()], {"../w.bin": b""})["model.json"]})
    assert "outside its folder" in str(refusal(path))
    assert list(tensorio.open(path, root=tmp_path).to_bytes()) == ["model.json", "group1-shard1of1.bin"]
    assert "used twice" in str(refusal(files_of([entry()], {"w.bin": bytes(4), "./w.bin": bytes(4)})))


def test_json_that_is_no_model():
    assert refusal({"config.json": b'{"layers": 3}'}).kind == "unknown-format"


def test_repeats_of_the_weights_are_surplus_before_another_group():
    manifest = [{"paths": [name], "weights": [entry(name, [3])]} for name in "ab"]
    data = RAMP[:3].tobytes()
    assert refusal({"model.json": json.dumps(manifest).encode(), "a": data * 2, "b": data}).kind == "surplus-bytes"
