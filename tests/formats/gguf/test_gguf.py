"""GGUF files: reading, editing, writing and splitting, against gguf-py."""

import copy
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given

import tensorio
from tensorio import fuzz
from tests.formats.gguf.support import (
    BLOCKS,
    FLOATS,
    KEYS,
    MIXED,
    Q8_0,
    Value,
    gguf,
    handmade,
    string,
    their_keys,
    their_types,
    their_values,
    written,
)
from tests.support import contents, corpus_cases, exactly, write_files
from tests.support.web_server import WebServer


def plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


# Reading


@pytest.mark.parametrize("case", corpus_cases("gguf"))
def test_metadata_of_real_files(case):
    metadata, stated = tensorio.open(case["path"]).metadata, case["facts"]["metadata"]
    assert list(metadata) == list(stated)
    for key, fact in stated.items():
        assert len(metadata[key]) == fact["count"] if "count" in fact else plain(metadata[key]) == fact["value"]


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_values_and_metadata_in_both_byte_orders(tmp_path, order):
    tensors = {dtype: np.arange(6, dtype=dtype).reshape(2, 3) for dtype in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    model = tensorio.open(written(tmp_path / "m.gguf", tensors, KEYS, 64, endianess=order))
    assert contents(model) == contents(tensors)
    assert all(tensor.is_view and tensor.offset % 64 == 0 for tensor in model.tensors.values())
    assert {key: plain(model.metadata[key]) for key in KEYS} == {key: KEYS[key][0] for key in KEYS}
    assert (model.metadata["tokens"][-1], model.metadata["tokens"][:2]) == ("é", ["a", ""])
    model.metadata["shorts"], model["f4"], model["new"] = [3, 4], tensors["f4"] + 1, tensors["i2"]
    model.save(tmp_path / "out.gguf")
    assert their_values(tmp_path / "out.gguf") == contents(tensors | {"f4": tensors["f4"] + 1, "new": tensors["i2"]})
    assert their_keys(tmp_path / "out.gguf")["shorts"] == ([3, 4], "ARRAY", "INT16")


VOCABULARY = {
    "tokens": ([f"token {number}" for number in range(100_000)], Value.ARRAY),
    "scores": ([0.5] * 100_000, Value.ARRAY),
    "nested": ([[1] * 5000, [2]], Value.ARRAY),
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return written(tmp_path_factory.mktemp("large") / "m.gguf", {"w": np.ones(1 << 22, np.float32)}, VOCABULARY)


def test_looking_at_metadata_and_saving_copy_neither_vocabulary_nor_weights(large, tmp_path):
    data = large.read_bytes()
    tensorio.open(data).save(tmp_path / "warm.gguf")
    tracemalloc.start()
    model = tensorio.open(data)
    assert "<100,000 strings>" in repr(model.metadata)
    model.metadata["name"] = "new"
    model.save(tmp_path / "out.gguf")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    assert tensorio.open(tmp_path / "out.gguf").metadata["tokens"] == VOCABULARY["tokens"][0]


def test_metadata_outlives_the_model_and_its_file(large, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(large.read_bytes())
    with tensorio.open(path) as model:
        metadata = model.metadata
    path.write_bytes(b"")
    assert model.metadata is metadata
    assert {key: metadata[key].tolist() for key in VOCABULARY} == {key: VOCABULARY[key][0] for key in VOCABULARY}


def test_a_vocabulary_is_fetched_in_few_requests(large):
    pytest.importorskip("fsspec")
    with WebServer(large.parent) as server, tensorio.open(f"{server.url}/m.gguf") as model:
        assert len(model.metadata["scores"]) == 100_000
        assert len(server.requests) <= 6


def test_comfyui_s_true_shapes_are_restored_on_the_way_out(tmp_path):
    keys = {f"comfy.gguf.orig_shape.{name}": (shape, Value.ARRAY) for name, shape in [("q", [2, 4, 4, 4]), ("f", [7])]}
    path = written(tmp_path / "m.gguf", MIXED, keys)
    tensorio.convert(path, tmp_path / "out.safetensors")
    tensorio.convert(path, tmp_path / "out.gguf")
    values = tensorio.load(tmp_path / "out.safetensors")
    assert exactly(values["q"]) == exactly(gguf.dequantize(BLOCKS, Q8_0).reshape(2, 4, 4, 4))
    assert (values["f"].shape, (tmp_path / "out.gguf").read_bytes()) == ((5,), path.read_bytes())


def test_bytes_that_are_not_utf_8_survive():
    entries = [("k\udcff", 8, string("\udc80")), ("list", 9, struct.pack("<IQ", 8, 1) + string("\udcfe"))]
    model = tensorio.open(file := handmade(entries))
    model.metadata = {"k\udcff": b"\x80", "list": list(model.metadata["list"])}
    assert list(model.to_bytes().values()) == [file]


def test_gguf_py_reads_generated_models(tmp_path_factory):
    @given(fuzz.models("gguf"))
    def law(example):
        folder = tmp_path_factory.mktemp("model")
        first = write_files(folder, example.files)
        assert their_values(*(folder / name for name in example.files)) == contents(example.tensors)
        ours = {key: plain(value) for key, value in tensorio.open(first).metadata.items()}
        assert repr(ours) == repr({key: value for key, (value, *_) in their_keys(first).items()})

    law()


def test_the_header_alone_places_every_tensor(path):
    theirs = gguf.GGUFReader(path)
    model = tensorio.open(path.read_bytes()[: theirs.data_offset - 1], header_only=True)
    places = [(tensor.offset, tensor.nbytes) for tensor in model.tensors.values()]
    assert places == [(tensor.data_offset, tensor.n_bytes) for tensor in theirs.tensors]


def test_tensors_beyond_4_gb(tmp_path):
    head = handmade(tensors=[("large", [1 << 15, 1 << 15], 0, 0), ("last", [8], 0, 1 << 32)])
    with open(tmp_path / "m.gguf", "wb") as file:
        file.write(head)
        file.seek(len(head) + (1 << 32))
        file.write(FLOATS[0, :8].tobytes())
    assert exactly(tensorio.open(tmp_path / "m.gguf")["last"]) == exactly(FLOATS[0, :8])


# Editing and writing


def test_a_metadata_edit_gives_the_file_that_gguf_py_would_write(path, tmp_path):
    with tensorio.open(path) as model:
        model.metadata["text"] = "{{ a longer template }}"
        model.metadata["added"] = "x"
        del model.metadata["flag"]
        model.save(path)
    keys = {key: KEYS[key] for key in KEYS if key != "flag"}
    keys |= {"text": ("{{ a longer template }}", Value.STRING), "added": ("x", Value.STRING)}
    assert path.read_bytes() == written(tmp_path / "theirs.gguf", MIXED, keys).read_bytes()


@pytest.mark.parametrize(
    ("key", "value", "types"),
    [
        ("small", 255, "UINT8"),
        ("small", 256, "UINT32"),
        ("small", 3.0, "UINT8"),
        ("small", 0.5, "FLOAT32"),
        ("small", np.int64(1), "INT64"),
        ("signed", 8, "INT32"),
        ("wide", 0.2, "FLOAT64"),
        ("real", 10000, "FLOAT32"),
        ("flag", False, "BOOL"),
        ("flag", 0, "BOOL"),
        ("flag", 2, "UINT32"),
        ("new", [np.uint64(2**62 + 1), np.int8(-1)], "ARRAY INT64"),
        ("shorts", [5], "ARRAY INT16"),
        ("shorts", [1 << 20], "ARRAY INT32"),
        ("shorts", np.array([1, 2], ">u8"), "ARRAY UINT64"),
        ("tokens", ["b"], "ARRAY STRING"),
        ("new", -1, "INT32"),
        ("new", 1 << 40, "INT64"),
        ("new", 1 << 63, "UINT64"),
        ("new", 1e300, "FLOAT64"),
        ("new", np.True_, "BOOL"),
        ("new", [True, False], "ARRAY BOOL"),
        ("new", [1, 0.5], "ARRAY FLOAT32"),
        ("new", [np.uint8(1)], "ARRAY UINT8"),
        ("new", np.array(["a", "bc"]), "ARRAY STRING"),
    ],
)
def test_an_assigned_value_keeps_states_or_infers_its_type(path, key, value, types):
    before, model = their_keys(path), tensorio.open(path)
    model.metadata[key] = value
    model.save(path)
    assert their_keys(path) == before | {key: (plain(value), *types.split())}


@pytest.mark.parametrize("value", [None, {"a": 1}, [1, "a"], [[1], 2], 1 << 64, 1j, np.float16(1), "\ud800", [None]])
def test_a_value_that_gguf_cannot_hold_is_refused(tmp_path, value):
    with pytest.raises(tensorio.Error, match="metadata 'key'"):
        tensorio.save(tmp_path / "m.gguf", {}, {"key": value})


def test_an_edit_in_the_middle_of_a_long_array_is_saved(tmp_path):
    tensorio.save(path := tmp_path / "m.gguf", {}, {"scores": np.zeros(2000, np.float32)})
    model = tensorio.open(path)
    with pytest.raises(ValueError, match="read-only"):
        model.metadata["scores"][1000] = 1
    model.metadata["scores"] = model.metadata["scores"].copy()
    model.metadata["scores"][1000] = 1
    assert pickle.loads(pickle.dumps(model)).metadata["scores"][1000] == 1


def test_a_new_file_is_the_one_that_gguf_py_writes(path, tmp_path):
    model = tensorio.open(path)
    for metadata in model.metadata, copy.deepcopy(model.metadata), pickle.loads(pickle.dumps(model.metadata)):
        tensorio.save(tmp_path / "new.gguf", model, metadata)
        assert (tmp_path / "new.gguf").read_bytes() == path.read_bytes()
    arrays = {"transposed": FLOATS.T, "scalar": np.float32(2), "empty": np.zeros((0, 3), "i2"), "b": np.ones(2, ">f2")}
    tensorio.save(tmp_path / "new.gguf", arrays)
    assert their_values(tmp_path / "new.gguf") == contents(arrays)
    with pytest.raises(tensorio.Error, match="'mask': GGUF cannot hold bool"):
        tensorio.save(tmp_path / "new.gguf", {"mask": np.ones(2, bool)})


def test_gguf_py_opens_a_file_with_a_bfloat16_scalar(tmp_path):
    tensorio.save(tmp_path / "m.gguf", {"s": np.float32(1.5), "v": FLOATS}, dtype="bfloat16")
    assert their_types(tmp_path / "m.gguf") == {"s": "F32", "v": "BF16"}
    assert their_values(tmp_path / "m.gguf")["s"] == exactly(np.float32(1.5))


def test_a_new_alignment_moves_the_tensors(tmp_path):
    model = tensorio.open(written(tmp_path / "m.gguf", MIXED, alignment=8))
    model.metadata["general.alignment"] = 256
    assert model.to_bytes("m") == {"m": written(tmp_path / "theirs.gguf", MIXED, alignment=256).read_bytes()}
    model.metadata["general.alignment"] = 100
    with pytest.raises(tensorio.Error, match="power of two"):
        model.to_bytes()


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({"dtype": "float16"}, {"q": "Q8_0", "f": "F16", "i": "I32"}),
        ({"dtype": "float32"}, {"q": "Q8_0", "f": "F32", "i": "I32"}),
        ({"dtype": "int8"}, {"q": "Q8_0", "f": "F32", "i": "I8"}),
        ({"dequantize": True}, {"q": "F32", "f": "F32", "i": "I32"}),
        ({"dequantize": True, "dtype": "bfloat16"}, {"q": "BF16", "f": "BF16", "i": "I32"}),
        ({"dtype": "float16", "keep": "f"}, {"q": "Q8_0", "f": "F32", "i": "I32"}),
        ({"dequantize": True, "dtype": "float16", "keep": ["q"]}, {"q": "Q8_0", "f": "F16", "i": "I32"}),
        ({"exclude": "f", "dtype": "float16"}, {"q": "Q8_0", "i": "I32"}),
    ],
)
def test_gguf_to_gguf_keeps_metadata_and_blocks_unless_asked(path, tmp_path, options, types):
    tensorio.convert(path, out := tmp_path / "out.gguf", **options)
    assert (their_types(out), their_keys(out)) == (types, their_keys(path))
    values = tensorio.load(out)["q"]
    assert exactly(values) == exactly(gguf.dequantize(BLOCKS, Q8_0).astype(values.dtype))


@pytest.mark.parametrize(
    ("options", "stated", "expected"),
    [
        ({"dtype": "float16"}, "MOSTLY_Q8_0", "MOSTLY_Q8_0"),
        ({"dequantize": True}, "MOSTLY_Q8_0", "ALL_F32"),
        ({"dequantize": True, "dtype": "float16"}, "MOSTLY_Q8_0", "MOSTLY_F16"),
        ({"dequantize": True, "dtype": "bfloat16"}, "MOSTLY_Q8_0", "MOSTLY_BF16"),
        ({"dequantize": True, "dtype": "float64"}, "MOSTLY_Q8_0", None),
        ({"dequantize": True}, "GUESSED", "GUESSED"),
    ],
)
def test_the_file_type_follows_a_cast_unless_it_was_set(tmp_path, options, stated, expected):
    key, types = "general.file_type", gguf.LlamaFileType
    model = tensorio.open(path := written(tmp_path / "m.gguf", MIXED, {key: (types.MOSTLY_Q8_0, Value.UINT32)}))
    model.metadata[key] = types[stated]
    model.save(path, **options)
    assert their_keys(path).get(key) == (expected and (types[expected], "UINT32"))


def test_a_cast_leaves_float32_where_llama_cpp_needs_it(tmp_path):
    kinds = gguf.MODEL_TENSOR
    single = [kinds.FFN_GATE_INP, kinds.POS_EMBD, kinds.SSM_CONV1D, kinds.ATTN_Q_NORM, kinds.TIME_MIX_DECAY_W1]
    types = {gguf.TENSOR_NAMES[kind].format(bid=0) + ".weight": "F32" for kind in single}
    types |= {"blk.0.ssm_a": "F32", "blk.0.ffn_gate.weight": "F16", "token_embd.weight": "F16"}
    tensors = dict.fromkeys(types, FLOATS) | {"rope_freqs.weight": FLOATS[0] * 1e9, "ids": np.arange(3, dtype="i4")}
    path = written(tmp_path / "m.gguf", tensors, {"test.block_count": (1, Value.UINT32)})
    tensorio.convert(path, tmp_path / "converted.gguf", "float16")
    tensorio.save(tmp_path / "saved.gguf", tensors, {"test.block_count": 1}, dtype="float16")
    for name in "converted.gguf", "saved.gguf":
        assert their_types(tmp_path / name) == types | {"rope_freqs.weight": "F32", "ids": "I32"}


def test_a_tensor_renamed_in_the_container_is_never_silently_lost(path):
    model = tensorio.open(path)
    model.container["contents"]["tensors"][0]["name"] = "r"
    assert list(tensorio.open(model.to_bytes())) == ["r", "f", "i"]
    model["new"] = FLOATS
    with pytest.raises(tensorio.Error, match="`container`"):
        model.to_bytes()


def test_a_vocabulary_can_be_added_to(path):
    model = tensorio.open(path)
    model.metadata["tokens"] = ["first"] + model.metadata["tokens"]
    model.metadata["more"] = tensorio.open(path).metadata["tokens"] + ["last"]
    model.save(path)
    assert [their_keys(path)[key][0] for key in ("tokens", "more")] == [["first", "a", "", "é"], ["a", "", "é", "last"]]


def test_other_formats_get_dequantized_values(path, tmp_path):
    tensorio.convert(path, tmp_path / "out.safetensors")
    assert contents(tensorio.load(tmp_path / "out.safetensors")) == their_values(path)


def test_assigning_to_a_quantized_tensor_stores_the_values_exactly(path, tmp_path):
    model = tensorio.open(path)
    model["q"] = FLOATS
    assert model.to_bytes("m") == {"m": written(tmp_path / "theirs.gguf", MIXED | {"q": FLOATS}, KEYS).read_bytes()}


# Split models


def test_any_part_or_the_folder_opens_the_whole_model(parts):
    for source in *parts, parts[0].parent:
        model = tensorio.open(source)
        assert model.files == [part.name for part in parts]
        assert contents(model) == their_values(*parts)
        assert model.metadata["text"] == "权重"


def test_the_name_sets_the_parts(parts, tmp_path):
    model = tensorio.open(parts[0])
    renamed = model.to_bytes("x-00001-of-00003.gguf")
    assert renamed == {f"x{part.name[1:]}": part.read_bytes() for part in parts}
    assert model.to_bytes("x.gguf") == {"x.gguf": written(tmp_path / "one.gguf", MIXED, KEYS).read_bytes()}
    tensorio.convert(tmp_path / "one.gguf", tmp_path / "y-00001-of-00002.gguf")
    two = sorted(tmp_path.glob("y-*"))
    assert their_values(*two) == their_values(*parts)
    split = {"split.no": (1, "UINT16"), "split.count": (2, "UINT16"), "split.tensors.count": (3, "INT32")}
    assert their_keys(two[1]) == split
    with pytest.raises(tensorio.Error, match="first part"):
        model.to_bytes("x-00002-of-00003.gguf")


def test_edits_of_a_split_model(parts):
    rest = [part.read_bytes() for part in parts[1:]]
    model = tensorio.open(parts[0])
    model.metadata["text"] = "new"
    model.save(parts[0])
    assert (their_keys(parts[0])["text"][0], [part.read_bytes() for part in parts[1:]]) == ("new", rest)
    model["more"] = FLOATS
    model.save(parts[0])
    assert [list(their_types(part)) for part in parts] == [[], ["q", "f"], ["i", "more"]]
    assert [their_keys(part)["split.tensors.count"][0] for part in parts] == [4, 4, 4]
    model.metadata["split.count"] = 2
    with pytest.raises(tensorio.Error, match="cannot be edited"):
        model.to_bytes()
