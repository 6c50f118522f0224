"""Unreal's NNE bundle."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from tensorio.schemas.unreal import Descriptor

import tensorio
from tensorio import fuzz, unreal
from tensorio.unreal import BYTES, DESCRIPTOR, Bundle
from tests.support import contents, exactly
from tests.support.onnx_models import external, model_of, network, output, saved, saved_apart


def descriptor(*entries):
    return Descriptor.build({"entries": [{"path": path, "size": size} for path, size in entries]})


def naming(*locations):
    return model_of(initializers=[external(f"t{n}", [], location=name) for n, name in enumerate(locations)])


@pytest.mark.parametrize(
    ("entries", "data"),
    [  # as the archive writer of palworld-save-tools gives them
        ([("model.data", 1024)], "01000000 0b000000 6d6f64656c2e6461746100 0004000000000000"),
        (
            [("w/b.bin", 5_000_000_000), ("a.bin", 0)],
            "02000000 08000000 772f622e62696e00 00f2052a01000000 06000000 612e62696e00 0000000000000000",
        ),
        (
            [("é.bin", 12), ("😀", 3)],
            "02000000 faffffff e9002e00620069006e000000 0c00000000000000 fdffffff 3dd800de0000 0300000000000000",
        ),
    ],
)
def test_descriptors(entries, data):
    assert descriptor(*entries) == bytes.fromhex(data)
    assert [(entry.path, entry.size) for entry in Descriptor.parse(bytes.fromhex(data)).entries] == entries


@pytest.mark.parametrize(("string", "text"), [("00000000", ""), ("01000000 00", ""), ("feffffff 61000000", "a")])
def test_other_spellings_are_rebuilt(string, text):
    data = bytes.fromhex(f"01000000 {string} 0000000000000000")
    assert Descriptor.parse(data).entries[0].path == text
    assert Descriptor.build(Descriptor.parse(data)) == data


@given(fuzz.from_schema(Descriptor))
def test_any_descriptor_is_parsed_back(value):
    data = Descriptor.build(value)
    assert tensorio.compile(Descriptor).parse(data) == Descriptor.parse(data) == value


@pytest.mark.parametrize(
    "data",
    [
        "ffffffff",
        "01000000 01000000 61 0000000000000000",
        "01000000 00000080",
        "01000000 00000000" + "ff" * 8,
        "00" * 5,
    ],
)
def test_bad_descriptors_are_refused(data):
    with pytest.raises(tensorio.FormatError, match=DESCRIPTOR):
        Bundle("onnx", b"", {DESCRIPTOR: bytes.fromhex(data), BYTES: b""}).files()


def test_a_bundle_has_whole_files_under_the_names_that_the_model_uses():
    files = {"m.ort.onnx": naming("b", "./a", "b", "a").SerializeToString(), "a": b"1234spare", "b": b"5678"}
    bundle = unreal.bundle(files)
    assert (bundle.file_type, bytes(bundle.file_data)) == ("onnx", files["m.ort.onnx"])
    assert bundle.buffers == {DESCRIPTOR: descriptor(("b", 4), ("./a", 9), ("a", 9)), BYTES: b"56781234spare1234spare"}
    assert bundle.size == len(files["m.ort.onnx"]) + 22
    assert bundle.files() == files


def test_a_model_without_external_data_has_no_buffers():
    data = network().SerializeToString()
    bundle = unreal.bundle(data)
    assert (bundle.file_type, bundle.buffers, bundle.size) == ("onnx", {}, len(data))
    assert np.shares_memory(bundle.open()["raw"], np.frombuffer(data, np.uint8))
    assert contents(bundle.open()) == contents(tensorio.open(data))


def test_opening_copies_nothing():
    data = np.float32([1, 2]).tobytes()
    buffers = {DESCRIPTOR: descriptor(("b", 4), ("a", 4)), BYTES: data}
    model = Bundle("onnx", naming("a", "b").SerializeToString(), buffers).open()
    assert (model["t0"], model["t1"]) == (2, 1)
    assert np.shares_memory(model["t0"], np.frombuffer(data, np.uint8))


def test_gigabytes_are_not_joined(tmp_path):
    for name in "ab":
        with open(tmp_path / name, "wb") as file:
            file.truncate(3 << 30)
    last = [external(f"t{n}", [], location=name, offset=(3 << 30) - 4) for n, name in enumerate("ab")]
    path = saved(model_of(initializers=last), tmp_path / "m.onnx")
    unreal.bundle(path).open()
    tracemalloc.start()
    bundle = unreal.bundle(path)
    assert (len(bundle.buffers[BYTES]), bundle.open()["t1"]) == (6 << 30, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


def test_the_commands_give_back_a_model_that_computes_the_same(cli, tmp_path):
    path = saved_apart(tmp_path / "in/net.onnx", all_tensors_to_one_file=False)
    result = cli("bundle", path, tmp_path / "bundle", "--json")
    assert json.loads(result.out)["size"] == sum(file.stat().st_size for file in path.parent.iterdir())
    assert {file.name for file in (tmp_path / "bundle").iterdir()} == {"net.onnx", DESCRIPTOR, BYTES}
    assert cli("unbundle", tmp_path / "bundle", tmp_path / "out").code == 0
    assert tensorio.open(tmp_path / "out").to_bytes() == tensorio.open(path).to_bytes()
    assert exactly(output(tmp_path / "out/net.onnx")) == exactly(output(path))
    for words in ("bundle", path, tmp_path / "bundle"), ("unbundle", tmp_path / "bundle", tmp_path / "out"):
        assert (cli(*words).code, cli(*words, "--force").code) == (2, 0)
    plain = saved(network(), tmp_path / "net.onnx")
    assert "another bundle" in cli("bundle", plain, tmp_path / "bundle", "--force").err


def test_bundling_into_the_folder_of_the_model_leaves_it_whole(tmp_path):
    path = saved_apart(tmp_path / "net.onnx", location="w")
    before = output(path)
    unreal.bundle(path).save(tmp_path)
    assert exactly(output(path)) == exactly(output(unreal.read(path).unpack(tmp_path))) == exactly(before)


def test_edits_are_bundled(tmp_path):
    path = saved_apart(tmp_path / "in/net.onnx", location="w")
    model = tensorio.open(path)
    model["raw"] = -model["raw"]
    assert exactly(output(unreal.bundle(model).unpack(tmp_path / "out"))) == exactly(-output(path))


@pytest.mark.parametrize(
    ("locations", "cause"), [(["w", "none"], "no such file"), (["w", "W"], "ignores case"), (["../w"], "leaves")]
)
def test_a_bad_model_is_not_bundled(cli, tmp_path, locations, cause):
    path = saved(naming(*locations), tmp_path / "in/m.onnx")
    for name in "in/w", "in/W", "w":
        (tmp_path / name).write_bytes(bytes(4))
    result = cli("bundle", path, tmp_path / "out", "--root", tmp_path)
    assert (result.code, cause in result.err, (tmp_path / "out").exists()) == (2, True, False)


def test_a_model_needs_an_extension():
    with pytest.raises(tensorio.Error, match="no extension"):
        unreal.bundle({"model": network().SerializeToString()})


@pytest.mark.parametrize(
    ("entries", "size", "cause"),
    [
        ([("w", 4)], 3, "add up to 4"),
        ([("w", 4)], 5, "add up to 4"),
        ([("w", 3)], 3, "need 4"),
        ([("v", 4)], 4, "no such file"),
        ([("w", 4), ("W", 0)], 4, "ignores case"),
        ([("w", 4), ("w", 0)], 4, "ignores case"),
        ([("w", 4), ("Model.onnx", 0)], 4, "ignores case"),
        ([("w", 4), ("./w", 4)], 8, "different bytes"),
        ([("w", 4), ("w/x", 0)], 4, "as a folder"),
        *[([("w", 4), (name, 0)], 4, "leaves") for name in ("../x", "a/../../x", "..\\x", "/x", "C:x", "")],
    ],
)
def test_a_bad_bundle_is_not_unpacked(tmp_path, entries, size, cause):
    bundle = Bundle(
        "onnx", naming("w").SerializeToString(), {DESCRIPTOR: descriptor(*entries), BYTES: bytes(range(size))}
    )
    with pytest.raises(tensorio.FormatError, match=cause):
        bundle.unpack(tmp_path / "out")
    assert not list(tmp_path.iterdir())
