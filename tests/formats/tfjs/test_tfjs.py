"""TensorFlow.js models: reading, editing, writing, and what is refused."""

import json
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import tensorio
from tensorio.adapter.parsed import Changes
from tensorio.formats import tfjs
from tensorio.formats.tfjs.options import WriteOptions
from tensorio.tensor import Tensor
from tests.formats.tfjs.support import KEYS, RAMP, TENSORS, entry, files_of, manifest_of, refusal
from tests.support import contents, corpus_path, exactly, write_files

# Reading


def test_only_a_straddling_tensor_is_copied():
    data = RAMP[:6].tobytes()
    shards = {"1.bin": data[:10], "empty.bin": b"", "2.bin": data[10:]}
    model = tensorio.open(files_of([entry("a"), entry("b"), entry("c")], shards))
    places = [(tensor.file, tensor.offset, tensor.is_view) for tensor in model.tensors.values()]
    assert places == [("1.bin", 0, True), ("1.bin", 8, False), ("2.bin", 6, True)]
    assert np.shares_memory(model["c"], np.frombuffer(shards["2.bin"], np.uint8))
    assert np.concatenate(list(model.values())).tobytes() == data


def test_a_tensor_within_a_large_shard_is_a_view_of_it(tmp_path):
    values = np.arange(150_000, dtype=np.float32)
    data, entries = values.tobytes(), [entry(name, [50_000]) for name in "abc"]
    path = write_files(tmp_path, files_of(entries, {"1.bin": data[:300_000], "2.bin": data[300_000:]}))
    with tensorio.open(path) as model:
        assert [np.shares_memory(model[name], model[name]) for name in model] == [True, False, True]
        assert np.concatenate(list(model.values())).tobytes() == data
    assert np.concatenate(list(tensorio.load(path).values())).tobytes() == data


@pytest.mark.skipif(sys.platform == "win32", reason="has no limit on descriptors to lower")
def test_many_shards_need_no_descriptors(tmp_path):
    tensorio.save(tmp_path / "model.json", {"w": np.ones(100 << 15, np.float32)}, shard_size=1 << 17)
    script = (
        "import resource, sys, tensorio; resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32));"
        "model = tensorio.open(sys.argv[1]); print(len(model.files), int(model['w'].sum()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]).split() == [b"101", b"%d" % (100 << 15)]


def test_the_header_alone_places_tensors(saved):
    def places(model):
        return [(tensor.file, tensor.offset, tensor.nbytes) for tensor in model.tensors.values()], model.files

    whole = places(tensorio.open(saved))
    (saved.parent / "group1-shard2of3.bin").unlink()
    (saved.parent / "group1-shard3of3.bin").write_bytes(b"x")
    assert places(tensorio.open(saved, header_only=True)) == whole


def test_dimensions_may_be_spelled_as_floats():
    files = files_of([entry(shape=[2.0, 1]), entry("s", [1.0], "string")], {"w.bin": bytes(12)})
    model = tensorio.open(files)
    assert (model["w"].shape, model["s"].tolist(), model.to_bytes()) == ((2, 1), [b""], files)


def test_a_topology_without_weights():
    files = {"model.json": b'{"modelTopology": {}}'}
    model = tensorio.open(files)
    assert (len(model), model.to_bytes(), tfjs.artifacts_info(model)["weightSpecsBytes"]) == (0, files, 0)


def test_metadata_has_a_depth_limit():
    def nested(depth):
        return tensorio.open({"model.json": b'{"weightsManifest":[],"a":' + b"[" * depth + b"]" * depth + b"}"})

    assert list(nested(199).metadata) == ["a"]
    with pytest.raises(tensorio.FormatError, match="limit of 200"):
        nested(200).metadata  # noqa: B018


# Editing and writing


def test_an_edit_requantizes_and_rewrites_only_the_range():
    quantization = {"dtype": "uint8", "min": -1, "scale": 1}
    files = files_of([entry(shape=[3], quantization=quantization)], {"w.bin": b"\1\2\3"}, **KEYS)
    model = tensorio.open(files)
    model["w"] = model["w"]
    assert model.to_bytes() == files
    model["w"] = [0, -0.1, 1.2]
    text = files["model.json"].replace(b'"min": -1', b'"min": -0.10196078817049663')
    text = text.replace(b'"scale": 1', b'"scale": 0.0050980394085248315')
    assert model.to_bytes() == {"model.json": text, "w.bin": bytes([20, 0, 255])}
    with pytest.raises(tensorio.CastError, match="'w'"):
        model["w"] = [0, np.nan, 1]


@pytest.mark.parametrize(("values", "encoding"), [([1000, 1255], "affine uint8"), ([0, 256], "raw")])
def test_edited_integers_stay_exact(values, encoding):
    quantization = {"dtype": "uint8", "min": 0, "scale": 0.5}
    model = tensorio.open(files_of([entry(dtype="int32", quantization=quantization)], {"w.bin": b"\1\2"}))
    model["w"] = values
    again = tensorio.open(model.to_bytes())
    assert (again["w"].tolist(), again.tensors["w"].encoding) == (values, encoding)


def test_longer_strings_move_what_follows(tmp_path):
    tensorio.save(path := tmp_path / "model.json", {"s": ["a", "b"], "w": RAMP}, shard_size=64)
    with tensorio.open(path) as model:
        model["s"] = ["é" * 100, ""]
        model.save(path)
    assert contents(tensorio.load(path)) == contents({"s": np.array(["é".encode() * 100, b""], object), "w": RAMP})


def test_a_topology_fixes_the_tensors(saved):
    model = tensorio.open(saved)
    for change in (lambda: model.update(step=[1]), lambda: model.update(new=[1]), lambda: model.pop("step")):
        with pytest.raises(tensorio.Error):
            change()


def test_without_a_topology_tensors_come_and_go(tmp_path):
    tensorio.save(path := tmp_path / "weights_manifest.json", TENSORS)
    model = tensorio.open(path)
    del model["a/kernel"]
    model["new"] = np.arange(3)
    expected = {"a/bias": RAMP[:10], "step": TENSORS["step"], "new": np.int32([0, 1, 2])}
    assert contents(pickle.loads(pickle.dumps(model))) == contents(expected)
    assert isinstance(json.loads(model.to_bytes()[path.name]), list)


def test_metadata_is_saved(saved):
    model = tensorio.open(saved)
    assert (model.metadata, model.topology) == ({"format": "layers-model", "mine": [1.0]}, KEYS["modelTopology"])
    del model.metadata["mine"]
    model.metadata["signature"] = {}
    assert list(json.loads(model.to_bytes()["model.json"])) == [
        "format",
        "modelTopology",
        "weightsManifest",
        "signature",
    ]


@pytest.mark.parametrize(("first", "second"), [("model.json", "b.json"), ("a.json", "model.json")])
def test_a_copy_beside_the_original_has_its_own_shards(tmp_path, first, second):
    files = files_of([entry()], {"group1-shard1of1.bin": bytes(8)})
    model = tensorio.open(write_files(tmp_path, {first: files.pop("model.json"), **files}))
    model["w"] = [1, 2]
    model.save(tmp_path / second)
    assert [tensorio.load(tmp_path / name)["w"].tolist() for name in (first, second)] == [[0, 0], [1, 2]]


def test_convert_reshards_and_quantizes(saved, tmp_path, cli):
    out = tmp_path / "out/model.json"
    assert cli("convert", saved, out, "--shard-size=1GB", "--quantize=uint8", "--quantize=*/bias=float16").code == 0
    (group,) = manifest_of(out)
    assert group["paths"] == ["group1-shard1of1.bin"]
    assert [item.get("quantization", {}).get("dtype") for item in group["weights"]] == ["uint8", "float16", None]
    assert json.loads(out.read_bytes()) == KEYS | {"weightsManifest": [group]}
    quantized = tensorio.load(out)
    tensorio.convert(out, out, "float32")
    assert all(tensor.is_view for tensor in tensorio.open(out).tensors.values())
    assert contents(tensorio.load(out)) == contents(quantized)


@pytest.mark.parametrize(
    ("options", "encodings"),
    [
        ({"quantize": "float16"}, ["affine uint8", "float16"]),
        ({"quantize": "uint16"}, ["affine uint8", "affine uint16"]),
        ({"quantize": "uint8", "keep": "*/bias"}, ["affine uint8", "raw"]),
        ({"dtype": "float16"}, ["float16", "float16"]),
        ({"dtype": "float16", "keep": ["*/kernel"]}, ["affine uint8", "float16"]),
        ({"dequantize": True}, ["raw", "raw"]),
    ],
)
def test_quantizing_never_widens_and_keep_is_heeded(tmp_path, options, encodings):
    tensorio.save(tmp_path / "a.json", TENSORS, quantize={"*/kernel": "uint8"})
    tensorio.convert(tmp_path / "a.json", tmp_path / "b.json", **options)
    assert [tensor.encoding for tensor in tensorio.open(tmp_path / "b.json").tensors.values()] == [*encodings, "raw"]


def test_saving_a_model_as_arrays_keeps_its_topology(saved):
    before = saved.read_bytes()
    tensorio.save(saved, tensorio.open(saved))
    assert saved.read_bytes() == before


def test_a_shard_size_merges_groups():
    manifest = [{"paths": [name], "weights": [entry(name)]} for name in "ab"]
    model = tensorio.open({"model.json": json.dumps(manifest).encode(), "a": b"1" * 8, "b": b"2" * 8})
    assert list(model.to_bytes(quantize="uint8")) == ["model.json", "a", "b"]
    assert list(model.to_bytes(shard_size=10).values())[1:] == [b"1" * 8 + b"22", b"2" * 6]


def test_values_that_span_shards_are_computed_once():
    calls = []
    tensor = Tensor.lazy("w", RAMP.shape, RAMP.dtype.name, lambda: calls.append(1) or RAMP)
    _, *shards = tfjs.TfjsFormat().write("model.json", Changes([tensor]), None, WriteOptions(shard_size=7)).values()
    assert (b"".join(map(bytes, shards)), len(calls)) == (RAMP.tobytes(), 1)


@pytest.mark.parametrize(
    ("values", "dtype", "encoding"),
    [
        (np.float64([0.5, np.nan, np.inf]), "float32", "raw"),
        (np.array([1, 2], ">f4"), "float32", "raw"),
        (np.array([1.5], ml_dtypes.bfloat16), "float32", "raw"),
        (np.float16([0.1]), "float32", "float16"),
        (np.int64([[-5, 2**31 - 1], [0, 1]]).T, "int32", "raw"),
        (np.uint8([255]), "int32", "raw"),
        (np.complex128([1j]), "complex64", "raw"),
    ],
)
def test_other_dtypes_are_stored_if_no_value_changes(tmp_path, values, dtype, encoding):
    tensorio.save(tmp_path / "model.json", {"w": values})
    model = tensorio.open(tmp_path)
    assert (exactly(model["w"]), model.tensors["w"].encoding) == (exactly(values.astype(dtype)), encoding)


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        (np.float64([0.1]), {}, "'w'.*dtype='float32'"),
        (np.complex128([0.1j]), {}, "'w'.*dtype='complex64'"),
        (np.int64([2**31]), {}, "'w'.*2147483648"),
        (np.zeros(1, "M8[s]"), {}, "'w'.*cannot hold"),
        (np.float32([1, np.inf]), {"quantize": "uint8"}, "'w'.*infinity"),
        (np.float32([-3.4e38, 3.4e38]), {"quantize": "uint8"}, "'w'.*wide"),
        (np.float32([1e5]), {"quantize": "float16"}, "'w'.*100000"),
        (RAMP, {"quantize": "int8"}, "not a quantization"),
        (RAMP, {"quantize": {"x*": "uint8"}}, "matches no tensor"),
        (RAMP, {"shard_size": 0}, "positive"),
        (np.zeros(2**20 + 1, bool), {"shard_size": 1}, "limit of 1,048,576"),
    ],
)
def test_refusals_leave_no_file(tmp_path, values, options, words):
    with pytest.raises(tensorio.Error, match=words):
        tensorio.save(tmp_path / "model.json", {"w": values}, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"quantize": "uint16"}])
def test_doubles_are_rounded_on_request(tmp_path, options):
    tensorio.save(tmp_path / "model.json", {"w": np.float64([0.1])}, **options)
    assert exactly(tensorio.load(tmp_path)["w"]) == exactly(np.float32([0.1]))


def test_weights_convert_from_another_format(tmp_path):
    tensorio.save(tmp_path / "a.safetensors", TENSORS)
    tensorio.convert(tmp_path / "a.safetensors", tmp_path / "a.json", shard_size=33)
    assert contents(tensorio.load(tmp_path / "a.json")) == contents(TENSORS)


def test_decode_weights_checks_its_input():
    assert tfjs.decode_weights(bytes(9), [entry()], strict=False)["w"].tolist() == [0, 0]
    for buffer, specs in [(bytes(7), [entry()]), (bytes(9), [entry()]), (bytes(8), [{"name": "w"}]), (b"", [object()])]:
        with pytest.raises(tensorio.Error):
            tfjs.decode_weights(buffer, specs)


# Local storage


@pytest.fixture
def store(saved):
    return tfjs.to_local_storage(tensorio.open(saved), "a/b")


def test_a_mapping_of_the_items_opens(store):
    files = {key: text.encode() for key, text in store.items()}
    model = tensorio.open(files)
    assert (contents(model), model.topology) == (contents(TENSORS), KEYS["modelTopology"])
    assert model.to_bytes() == {key.rpartition("/")[2]: text for key, text in files.items()}
    assert contents(tensorio.open(model.to_bytes("model.json"))) == contents(TENSORS)


def test_a_store_in_one_file_is_edited_in_place(store, tmp_path):
    others = {"theme": "dark"} | {key.replace("a/b", "c"): text for key, text in store.items()}
    path = write_files(tmp_path, {"dump.json": json.dumps(store | others, indent=2).encode()})
    assert "'a/b', 'c'" in str(refusal(path))
    model = tensorio.open(path, name="a/b")
    assert model.to_bytes() == {"dump.json": path.read_bytes()}
    model["step"] = [5, 6]
    model.save(path, quantize="float16")
    after = json.loads(path.read_bytes())
    assert others.items() <= after.items()
    assert json.loads(after["tensorflowjs_models/a/b/info"])["weightDataBytes"] == 148
    assert tfjs.from_local_storage(after, "a/b")["step"].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("item", "change"),
    [
        ("weight_data", lambda text: text[:-4]),
        ("weight_data", lambda text: "!" + text[1:]),
        ("weight_data", lambda text: None),
        ("weight_specs", lambda text: text.replace("int32", "int64")),
        ("model_topology", lambda text: text[:-1]),
    ],
)
def test_a_damaged_store(store, item, change):
    key = f"tensorflowjs_models/a/b/{item}"
    error = refusal({"dump.json": json.dumps(store | {key: change(store[key])}).encode()})
    assert (error.file, item in str(error), error.offset is not None) == ("dump.json", True, True)


def test_a_store_that_a_browser_wrote():
    dump = corpus_path("tfjs/js-all-dtypes/localstorage.json")
    assert contents(tensorio.open(dump)) == contents(tensorio.open(dump.with_name("model.json")))


# Functions


def test_the_functions_take_javascripts_lists():
    values = np.arange(3, dtype="<f4")
    data, specs = tfjs.encode_weights([{"name": "a", "tensor": values}, ("b", values)])
    assert (data, [spec["name"] for spec in specs]) == (values.tobytes() * 2, ["a", "b"])
    assert tfjs.decode_weights([data[:14], data[14:]], specs)["b"].tolist() == [0, 1, 2]
    assert tfjs.decode_weights((data[:14], data[14:]), specs)["b"].tolist() == [0, 1, 2]
    with pytest.raises(tensorio.Error, match=r"buffer\[1\] must be bytes"):
        tfjs.decode_weights((data, None), specs)
    for item in "ab", {"name": "a", "values": values}:
        with pytest.raises(tensorio.Error, match="expected a pair"):
            tfjs.encode_weights([item])
