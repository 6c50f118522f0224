import json
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from tensorio.schemas.safetensors import DTYPES

import tensorio
from tensorio import fuzz
from tests.support import contents, corpus_cases, write_files

ARRAYS = {
    "b": np.arange(6, dtype="f2").reshape(2, 3),
    "é": np.array(7, "i8"),
    "a": np.ones((0, 2), "u1"),
    "c": np.ones(3, "f4"),
}


@pytest.fixture(scope="module")
def reference():
    pytest.importorskip("safetensors.numpy")
    return pytest.importorskip("safetensors")


def file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return {"m.safetensors": struct.pack("<Q", len(text)) + text + data}


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [stop - start] if shape is None else shape, "data_offsets": [start, stop]}


def test_a_new_file_has_the_bytes_of_the_reference_writer(reference, tmp_path):
    arrays = ARRAYS | {"bf": np.ones(3, ml_dtypes.bfloat16), "mask": np.array([True, False])}
    tensorio.save(tmp_path / "m.safetensors", arrays, {"k": "層"})
    assert (tmp_path / "m.safetensors").read_bytes() == reference.numpy.save(arrays, {"k": "層"})


@given(example=fuzz.models("safetensors"))
def test_the_reference_reads_every_generated_model(reference, example):
    shards = [data for name, data in example.files.items() if name.endswith(".safetensors")]
    found = dict(item for data in shards for item in reference.deserialize(data))
    assert found.keys() == example.tensors.keys()
    for name, array in example.tensors.items():
        assert (DTYPES[found[name]["dtype"]], tuple(found[name]["shape"])) == (array.dtype.name, array.shape)
        assert found[name]["dtype"][:2] in ("F4", "F6") or found[name]["data"] == array.tobytes()


@given(case=fuzz.damaged("safetensors"))
def test_fault_labels_agree_with_the_reference(reference, case):
    if len(case.original.files) == 1:
        try:
            reference.deserialize(case.files[case.file])
        except reference.SafetensorError:
            assert case.must_refuse
        else:
            assert not case.must_refuse or case.kind in ("huge", "overflowing-shape")  # an empty tensor's other sizes


@pytest.mark.parametrize("case", corpus_cases("safetensors"))
def test_metadata_is_the_references(case):
    if "metadata" in case["facts"]:
        assert tensorio.open(case["path"]).metadata == (case["facts"]["metadata"] or {})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (file({"a": entry(0, 1), "b": entry(2, 3)}, b"abc"), "gap"),
        (file({"a": entry(0, 2), "b": entry(1, 3)}, b"abc"), "overlaps"),
        (file({"a": entry(0, 2)}, b"abc"), "1 bytes follow"),
        (file({"a": entry(0, 4)}, b"abc"), "1 short"),
        (file({"a": entry(0, 3, [4])}, b"abc"), "not uint8"),
        (file({"a": entry(0, 1, [1.0])}, b"a"), r"a.shape\[0\]: must be a non-negative integer"),
        (file({"a": entry(0, 1, [1] * 65)}, b"a"), "at most 64"),
        (file({"a": entry(0, 0, [0, 2**62, 2**62])}), "overflows"),
        (file({"a": entry(0, 1, dtype="F3")}, b"a"), "a.dtype"),
        (file({"a": entry(0, 1, [1], "F4")}, b"a"), "fill no whole bytes"),
        (file({"__metadata__": {"k": 1}}), "must be a string"),
        (file(b"\xef\xbb\xbf{}"), "BOM"),
        (file(b'{"\xff":1}'), "not utf-8"),
        (file(b"{" + b'"a":[' * 5000), "not valid JSON"),
        ({"m.safetensors": struct.pack("<Q", 100_000_001) + b"{"}, "100,000,000"),
    ],
)
def test_what_the_format_forbids_is_refused(files, message):
    with pytest.raises(tensorio.FormatError, match=message) as caught:
        tensorio.open(files)
    assert caught.value.file == "m.safetensors"
    assert caught.value.offset is not None


def test_what_the_reference_accepts_is_read():
    files = file({"": ["U8", [1], [2, 3]], "__metadata__": None, "b": entry(0, 2) | {"more": 1}}, b"abc")
    model = tensorio.open(files)
    assert {name: model[name].tobytes() for name in model} == {"b": b"ab", "": b"c"}
    assert (model.metadata, model.to_bytes()) == ({}, files)


def test_tensors_and_metadata_can_be_added_changed_and_removed(reference, tmp_path):
    tensorio.save(path := tmp_path / "m.safetensors", ARRAYS, {"keep": "1"})
    with tensorio.open(path) as model:
        model.metadata["new"] = "2"
        model.save(path)
    with tensorio.open(path) as model:
        model["b"], model["new"] = np.arange(3.0), np.arange(4, dtype=">i4").reshape(2, 2).T
        del model["c"]
        model.save(path)
    expected = {"a": ARRAYS["a"], "é": ARRAYS["é"], "b": np.arange(3.0), "new": np.array([[0, 2], [1, 3]], "i4")}
    assert contents(reference.numpy.load_file(path)) == contents(expected)
    assert reference.safe_open(path, "np").metadata() == {"keep": "1", "new": "2"}


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"a": np.array(["text"])}, None, "cannot hold str"),
        ({"__metadata__": np.ones(1)}, None, "reserves"),
        ({"\udcff": np.ones(1)}, None, "UTF-8"),
        ({}, {"k": 1}, "str to str"),
        ({1: np.ones(1)}, None, "must be a str"),
    ],
)
def test_what_the_format_cannot_hold_is_not_written(tmp_path, tensors, metadata, message):
    with pytest.raises(tensorio.Error, match=message):
        tensorio.save(tmp_path / "m.safetensors", tensors, metadata)
    assert not list(tmp_path.iterdir())


def test_sharding_renaming_and_merging(reference, tmp_path):
    tensorio.save(index := tmp_path / "a.safetensors.index.json", ARRAYS, {"format": "pt"}, shard_size=12)
    listed = json.loads(index.read_text("utf-8"))
    assert listed["metadata"]["total_size"] == 32
    for name, shard in listed["weight_map"].items():
        assert contents(reference.numpy.load_file(tmp_path / shard))[name] == contents(ARRAYS)[name]
    with tensorio.open(tmp_path) as model:
        model["c"] = np.zeros(3, "f4")
        model.save(tmp_path / "b.safetensors.index.json")
    assert contents(tensorio.open(index)) == contents(ARRAYS)
    tensorio.convert(tmp_path / "b.safetensors.index.json", merged := tmp_path / "one.safetensors")
    assert contents(reference.numpy.load_file(merged)) == contents(ARRAYS | {"c": np.zeros(3, "f4")})
    assert reference.safe_open(merged, "np").metadata() == {"format": "pt"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_an_editor_saves_it(tmp_path, encoding):
    text = json.dumps({"weight_map": {"a": "./m.safetensors"}}, indent=3).replace("\n", "\r\n")
    files = {"M.SAFETENSORS.INDEX.JSON": text.encode(encoding), **file({"a": entry(0, 1)}, b"\7")}
    model = tensorio.open(write_files(tmp_path / "модель", files))
    assert (model["a"].tolist(), model.to_bytes()) == ([7], files)


def test_an_index_that_disagrees_with_its_shard():
    with pytest.raises(tensorio.FormatError, match="has no tensor 'b'"):
        tensorio.open({"m.index.json": b'{"weight_map": {"b": "m.safetensors"}}', **file({"a": entry(0, 1)}, b"a")})


def test_a_new_layout_keeps_unknown_keys_and_surplus():
    model = tensorio.open(file({"a": entry(0, 2) | {"note": "kept"}}, b"ab and more"), strict=False)
    model["b"] = np.frombuffer(b"cd", np.uint8)
    (data,) = model.to_bytes().values()
    (size,) = struct.unpack_from("<Q", data)
    assert json.loads(data[8 : 8 + size]) == {"a": entry(0, 2) | {"note": "kept"}, "b": entry(2, 4)}
    assert data[8 + size :] == b"abcd and more"


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_new_layout_keeps_the_shards_and_their_metadata(tmp_path, dtype):
    for name in "abc":
        tensorio.save(tmp_path / f"{name}.safetensors", {name: np.ones(2)}, {"shard": name})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"other": 1, "weight_map": {name: f"{name}.safetensors" for name in "abc"}}))
    model = tensorio.open(index)
    model["d"] = np.zeros(4)
    del model["b"]
    model.save(index, dtype=dtype)
    assert json.loads(index.read_text()) == {
        "other": 1,
        "weight_map": {"a": "a.safetensors", "c": "c.safetensors", "d": "c.safetensors"},
        "metadata": {"total_size": 16 if dtype else 64},
    }
    assert [tensorio.open(tmp_path / f"{name}.safetensors").metadata["shard"] for name in "ac"] == ["a", "c"]
    assert [array.sum() for array in tensorio.load(index).values()] == [2, 2, 0]


def test_an_open_model_is_saved_in_place_again_and_again(tmp_path):
    tensorio.save(index := tmp_path / "m.safetensors.index.json", {"a": np.ones(2), "b": np.ones(2)})
    model = tensorio.open(index)
    for value in (2, 3):
        model["a"] = np.full(2, value, float)
        model.save(index, shard_size=16)
        assert tensorio.load(index)["a"][0] == value


def test_a_model_is_not_merged_over_one_of_its_own_shards(tmp_path):
    tensorio.save(index := tmp_path / "m.safetensors.index.json", {"a": np.ones(2), "b": np.ones(2)}, shard_size=16)
    with pytest.raises(tensorio.Error, match="belongs to the model being read"):
        tensorio.convert(index, tmp_path / "m-00002-of-00002.safetensors", overwrite=True)
    assert list(tensorio.load(index)) == ["a", "b"]


def test_the_limit_on_the_shape_of_an_empty_tensor():
    assert tensorio.open(file({"a": entry(0, 0, [0, 2**56 - 1])}))["a"].shape == (0, 2**56 - 1)
    with pytest.raises(tensorio.FormatError, match="overflows"):
        tensorio.open(file({"a": entry(0, 0, [0, 2**56])}))


def test_the_limit_on_the_nesting_of_metadata():
    def nested(levels):
        lists = "[" * (levels - 1) + "]" * (levels - 1)
        return {"m.index.json": b'{"weight_map": {}, "metadata": {"a": %s}}' % lists.encode()}

    assert tensorio.open(nested(200)).metadata
    with pytest.raises(tensorio.FormatError, match="200 levels"):
        assert tensorio.open(nested(201)).metadata


def test_an_index_of_no_shards_is_kept_as_it_is_and_can_gain_one():
    files = {"m.index.json": b'{ "weight_map": {} }'}
    model = tensorio.open(files)
    assert model.to_bytes() == files
    model["a"] = np.ones(2)
    assert tensorio.load(model.to_bytes())["a"].tolist() == [1, 1]
