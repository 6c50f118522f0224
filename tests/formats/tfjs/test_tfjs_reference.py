"""TensorFlow.js itself, under node, reads what we write and writes what we read."""

import json
from base64 import b64decode

import numpy as np
import pytest

import tensorio
from tensorio import fuzz
from tensorio.formats import tfjs
from tests.formats.tfjs.support import arrays, sent
from tests.support import contents, corpus_cases, write_files

EVERY_DTYPE = {
    "mask": np.array([True, False, True]),
    "层/kernel:0": np.random.default_rng(0).standard_normal((9, 7), np.float32),
    "words": np.array([[b"", "héllo".encode()], [b"\xff\0", b"x"]], object),
    "steps": np.int32([-(2**31), 2**31 - 1, 7]),
    "z": np.complex64([[1 + 2j], [-3.5j]]),
    "scalar": np.array(-2.5, np.float32),
    "positive": np.float32([3, 4.1, 9]),
    "empty": np.zeros((0, 4), np.float32),
    "no words": np.empty(0, object),
}
TOPOLOGY = {
    'é\ud800\n\x7f"1.0': [1.0, -0.0, 4.3e-5, 1e-6, 1e-7, 1.5e-9, 1e16, 1e21, 1.25e22, 2**53 + 1, 10**400, 1e20 / 3]
}


def undated(info):
    return {key: value for key, value in info.items() if key != "dateSaved"}


def test_it_decodes_each_dtype_and_quantization(node, tmp_path):
    kinds = ["none", "uint8", "uint16", "float16"]
    for kind in kinds:
        tensorio.save(tmp_path / f"{kind}.json", EVERY_DTYPE, quantize=kind, shard_size=13)
    for kind, result in zip(kinds, node(*[("decode", tmp_path / f"{kind}.json") for kind in kinds]), strict=True):
        theirs = arrays(result)
        with tensorio.open(tmp_path / f"{kind}.json") as model:
            assert contents(theirs) == contents(model)
            for name, array in EVERY_DTYPE.items():
                if array.dtype != np.float32 or kind == "none":
                    assert contents(theirs)[name] == contents(EVERY_DTYPE)[name]
                elif kind == "float16":
                    assert np.array_equal(theirs[name], array.astype(np.float16))
                elif array.size:
                    assert np.abs(theirs[name] - array).max() <= 0.51 * np.ptp(array) / np.iinfo(kind).max


def test_it_reads_generated_models(node, tmp_path):
    examples = [fuzz.example("tfjs", seed, large=seed < 8) for seed in range(200)]
    entries = [write_files(tmp_path / str(seed), example.files) for seed, example in enumerate(examples)]
    for example, result in zip(examples, node(*[("decode", entry) for entry in entries]), strict=True):
        theirs = arrays(result)
        assert theirs.keys() == example.tensors.keys()
        for name, array in example.tensors.items():  # JavaScript may change a NaN's payload
            assert (theirs[name].dtype, theirs[name].shape) == (array.dtype, array.shape)
            np.testing.assert_array_equal(theirs[name], array)
        assert undated(tfjs.artifacts_info(tensorio.open(example.files))) == undated(result["info"])


@pytest.mark.parametrize("group", [None, "optimizer"])
def test_encode_weights_gives_its_bytes_and_specs(node, group):
    (theirs,) = node(("encode", [(name, sent(array)) for name, array in EVERY_DTYPE.items()], group))
    data, specs = tfjs.encode_weights(EVERY_DTYPE, group)
    assert (data, json.dumps(specs)) == (b64decode(theirs["data"]), json.dumps(theirs["specs"]))
    assert contents(tfjs.decode_weights(data, specs)) == contents(EVERY_DTYPE)


def test_local_storage_both_ways(node, tmp_path):
    path = tmp_path / "model.json"
    keys = {"format": "layers-model", "convertedBy": None, "modelTopology": TOPOLOGY}
    tensorio.save(path, EVERY_DTYPE, keys, quantize="uint16", shard_size=50)
    model = tensorio.open(path)
    ours = tfjs.to_local_storage(model, "demo/m1")
    theirs, restored = node(("store", path, "demo/m1"), ("restore", ours, "demo/m1"))
    assert contents(arrays(restored)) == contents(model) == contents(tfjs.from_local_storage(theirs))
    infos = [json.loads(store.pop("tensorflowjs_models/demo/m1/info")) for store in (ours, theirs)]
    assert undated(infos[0]) == undated(infos[1]) == undated(tfjs.artifacts_info(model))
    assert len(infos[0]["dateSaved"]) == len(infos[1]["dateSaved"])
    assert ours == theirs


@pytest.mark.parametrize("case", corpus_cases("tfjs"))
def test_artifacts_info_of_real_models(case):
    info = tfjs.artifacts_info(tensorio.open(case["path"]))
    counts = ["modelTopologyBytes", "weightSpecsBytes", "weightDataBytes"]
    assert [info[key] for key in counts] == [case["facts"][key] for key in counts]
