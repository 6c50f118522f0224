"""`check` agrees with ggml and llama.cpp, and they load what `repair` writes."""

import struct
from functools import partial

import pytest

import tensorio
from tensorio import fuzz
from tests.formats.gguf.support import (
    FLOATS,
    MIXED,
    Value,
    ggml_accepts,
    handmade,
    llama_weights,
    runs,
    their_keys,
    their_values,
    written,
    written_for_llama,
)
from tests.support import contents, corpus_cases, write_files

DATA = FLOATS.tobytes()
ONE = [("w", [8], 0, 0)]
VERSION_1 = b"GGUF" + struct.pack("<III", 1, 1, 0) + struct.pack("<I1sIIIQ", 1, b"w", 1, 8, 0, 0).ljust(48, b"\0")


def faults(source):
    return [finding for finding in tensorio.check(source).findings if finding.kind != "non-finite"]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (handmade(tensors=[("é" * 32, [8], 0, 0)], data=DATA[:32]), "64 bytes, and ggml allows 63"),
        (handmade(tensors=[("w", [8, 1, 1, 1, 1], 0, 0)], data=DATA[:32]), "5 dimensions, and ggml allows 4"),
        (handmade(tensors=[("w", [32], 31, 0)], data=DATA[:32]), "Q4_0_4_4), which llama.cpp has removed"),
        (handmade(tensors=[("w", [32], 99, 0)], data=DATA[:32]), "type 99"),
        (handmade(tensors=[*ONE, ("w", [8], 0, 32)], data=DATA[:64]), "repeated"),
        (handmade([("", 0, b"a")]), "empty key"),
        (handmade([("k", 9, struct.pack("<IQIQ", 9, 1, 0, 0))]), "arrays of arrays"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_ggml_refuses_and_nothing_repairs(tmp_path, file, words):
    path = write_files(tmp_path, {"m.gguf": file})
    (finding,) = faults(path)
    assert (words in finding.message, "repair" in finding.message, ggml_accepts(path)) == (True, False, [False])
    with pytest.raises(tensorio.Error, match="cannot be repaired"):
        tensorio.repair(path, tmp_path / "out.gguf")


def test_ggml_s_limits_themselves_are_sound(tmp_path):
    path = write_files(tmp_path, {"m.gguf": handmade(tensors=[("w" * 63, [8, 1, 1, 1], 0, 0)], data=DATA[:32])})
    assert (faults(path), ggml_accepts(path)) == ([], [True])


@pytest.mark.parametrize(
    "file",
    [
        handmade([("k", 0, b"a"), ("other", 0, b"b"), ("k", 0, b"a")], ONE, DATA[:32]),
        handmade([("general.alignment", 10, struct.pack("<Q", 32))], ONE, DATA[:32]),
        handmade(tensors=[("v", [8], 0, 32), *ONE], data=DATA[:64]),
        handmade(tensors=[*ONE, ("v", [8], 0, 64)], data=DATA[:32] + bytes(32) + DATA[64:96]),
        VERSION_1 + DATA[:32],
    ],
    ids=["repeated key", "alignment", "order", "gap", "version 1"],
)
def test_repair_keeps_the_weights(tmp_path, file):
    path, out = write_files(tmp_path, {"m.gguf": file}), tmp_path / "out.gguf"
    assert "`tensorio repair` can fix this" in faults(path)[0].message
    assert tensorio.repair(path, out)
    assert their_values(out)["w"] == contents({"w": FLOATS[0, :8]})["w"]
    assert ggml_accepts(path, out) == [False, True]


def test_surplus_that_comes_of_a_wrong_count_is_not_dropped(tmp_path):
    data = bytearray(written(tmp_path / "m.gguf", MIXED).read_bytes())
    data[8] -= 1
    with pytest.raises(tensorio.Error, match="may have been shifted"):
        tensorio.repair(bytes(data), tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("key", "value", "type"),
    [
        ("llama.block_count", 1, Value.INT32),
        ("llama.context_length", 256, Value.UINT64),
        ("llama.attention.head_count", "4", Value.STRING),
        ("llama.attention.layer_norm_rms_epsilon", 2.0**-16, Value.FLOAT64),
        ("llama.rope.freq_base", 10000, Value.UINT32),
    ],
)
def test_a_key_of_the_wrong_type(tmp_path, key, value, type):
    path = written_for_llama(tmp_path / "m.gguf", llama_weights(), {key: (value, type)})
    (finding,) = faults(path)
    tensorio.repair(path, out := tmp_path / "out.gguf")
    assert (key in finding.message, their_keys(out)[key][0]) == (True, float(value))
    assert (runs(path), runs(out)) == (False, True)


def test_a_key_whose_value_the_right_type_cannot_hold_is_not_repaired(tmp_path):
    path = written_for_llama(tmp_path / "m.gguf", {}, {"llama.context_length": (-1, Value.INT32)})
    with pytest.raises(tensorio.Error, match="cannot be repaired"):
        tensorio.repair(path, tmp_path / "out.gguf")


def test_a_count_for_each_block_is_sound(tmp_path):
    path = written_for_llama(tmp_path / "m.gguf", llama_weights(), {"llama.attention.head_count": ([4], Value.ARRAY)})
    assert (faults(path), runs(path)) == ([], True)


@pytest.mark.parametrize(("name", "dtype"), [("output_norm.weight", "float16"), ("blk.0.attn_q.weight", "float64")])
def test_tensors_on_which_llama_cpp_aborts(tmp_path, name, dtype):
    weights = llama_weights()
    path = written_for_llama(tmp_path / "m.gguf", weights | {name: weights[name].astype(dtype)})
    assert [finding.tensor for finding in faults(path)] == [name]
    fix = tensorio.repair if dtype == "float16" else partial(tensorio.convert, dtype="float32")  # which rounds
    fix(path, out := tmp_path / "out.gguf")
    assert (runs(path), runs(out)) == (False, True)


def test_generated_models_have_a_finding_exactly_if_ggml_refuses_them(tmp_path):
    examples = [fuzz.example("gguf", seed, unusual=seed % 2 == 1, large=seed < 6) for seed in range(80)]
    entries = [write_files(tmp_path / str(seed), example.files) for seed, example in enumerate(examples)]
    files = [
        [entry.with_name(name) for name in example.files] for entry, example in zip(entries, examples, strict=True)
    ]
    verdicts = iter(ggml_accepts(*(path for paths in files for path in paths)))
    loads = [all([next(verdicts) for _ in paths]) for paths in files]  # noqa: C419 - each must be taken
    assert all(loads[::2])
    for entry, loaded in zip(entries, loads, strict=True):
        # What ggml makes of these two depends on its version.
        if not any(t.encoding == "Q2_0" or not t.size for t in tensorio.open(entry).tensors.values()):
            assert (not faults(entry)) == loaded


@pytest.mark.parametrize("case", corpus_cases("gguf"))
def test_real_files_have_a_finding_exactly_if_ggml_refuses_them(case):
    assert [not faults(case["path"])] == ggml_accepts(case["path"])
