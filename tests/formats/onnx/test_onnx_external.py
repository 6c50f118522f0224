"""ONNX's external data: which files may be read, and what they must hold."""

import hashlib
import os

import numpy as np
import pytest

import tensorio
from tests.support import contents
from tests.support.onnx_models import external, model_of, saved, saved_apart

DATA = np.arange(4, dtype="<f4").tobytes()


def files_of(*tensors, data=DATA):
    return {"m.onnx": model_of(initializers=tensors).SerializeToString(), "w": data}


@pytest.fixture
def naming(tmp_path):
    """Writes a model with one location into a folder that has links to the inside and the outside."""
    folder = tmp_path / "m"
    (folder / "sub").mkdir(parents=True)
    for path in folder / "w", folder / "sub/w", folder / "a..b", tmp_path / "outside":
        path.write_bytes(DATA)
    for name, target in {"in": "w", "in-folder": "sub", "out": "../outside", "out-folder": ".."}.items():
        (folder / name).symlink_to(target)
    os.link(folder / "w", folder / "hard")
    (tmp_path / "alias").symlink_to("m")
    return lambda name: saved(model_of(initializers=[external("t", [4], location=name)]), folder / "m.onnx")


@pytest.mark.parametrize("location", ["sub/w", "./w", "sub/../w", "a..b", "in", "in-folder/w", "hard"])
def test_files_inside_the_folder_are_read(naming, tmp_path, location):
    assert tensorio.load(naming(location))["t"].tobytes() == DATA
    assert tensorio.load(tmp_path / "alias/m.onnx")["t"].tobytes() == DATA


@pytest.mark.parametrize(
    "location", ["../outside", "out", "out-folder/outside", "", "sub", ".", "none", "sub\\w", "../m/w", "w\0", "{}/m/w"]
)
def test_other_locations_are_refused(naming, tmp_path, location):
    with pytest.raises(tensorio.FormatError):
        tensorio.open(naming(location.format(tmp_path)))


def test_a_wider_root_allows_more_and_saving_brings_the_file_inside(naming, tmp_path):
    model = tensorio.open(naming("../outside"), root=tmp_path)
    model.save(tmp_path / "new/m.onnx")
    assert tensorio.open(tmp_path / "new/m.onnx").files == ["m.onnx", "m.onnx.data"]
    assert tensorio.load(tmp_path / "new/m.onnx")["t"].tobytes() == DATA


@pytest.mark.parametrize("shared_store", [False, True])
def test_a_hugging_face_cache(tmp_path, shared_store):
    original = saved_apart(tmp_path / "plain/model.onnx", location="model.onnx_data")
    repository = tmp_path / "hub/models--a--b"
    snapshot = repository / "snapshots/0123/onnx"
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir()
    for number, path in enumerate(sorted(original.parent.iterdir())):
        blob = repository / f"blobs/{number}"
        if shared_store:
            (tmp_path / f"hub/blobs/0{number}").mkdir(parents=True)
            blob.symlink_to(f"../../blobs/0{number}/hash")
        blob.write_bytes(path.read_bytes())
        (snapshot / path.name).symlink_to(f"../../../blobs/{number}")
    assert contents(tensorio.open(snapshot / "model.onnx")) == contents(tensorio.open(original))


@pytest.mark.parametrize("pairs", [{}, {"length": 0}, {"length": 8, "basepath": "/elsewhere", "other": "x"}])
def test_the_shape_gives_the_length(pairs):
    assert tensorio.load(files_of(external("t", [2], location="w", offset=4, **pairs)))["t"].tolist() == [1, 2]


@pytest.mark.parametrize("pairs", [{"offset": -4}, {"offset": "x"}, {"offset": "9" * 5000}, {"length": 12}])
def test_bad_numbers_are_refused(pairs):
    with pytest.raises(tensorio.FormatError, match="external"):
        tensorio.open(files_of(external("t", [2], location="w", **pairs)))


def test_a_short_or_missing_file_is_refused_but_can_be_listed():
    files = files_of(*(external(f"t{n}", [1], location="w", offset=4 * n) for n in range(4)), data=DATA[:9])
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.open(files)
    assert (caught.value.file, caught.value.field, caught.value.kind, caught.value.missing) == (
        "w",
        "t2",
        "truncated",
        7,
    )
    del files["w"]
    with pytest.raises(FileNotFoundError):
        tensorio.open(files)
    model = tensorio.open(files, header_only=True)
    assert (model.files, model.tensors["t3"].file, model.tensors["t3"].offset) == (["m.onnx", "w"], "w", 12)


def test_unused_bytes_are_reported():
    model = tensorio.open(
        files_of(external("t", [2], location="./w", offset=4), external("u", [], location="w", offset=8))
    )
    assert model.external_files == {"w": (16, [range(4), range(12, 16)])}
    assert model.metadata["external_data"] == [{"file": "w", "bytes": 16, "unused_bytes": 8}]


@pytest.mark.parametrize("options", [{}, {"external": "one", "threshold": 0}])
def test_a_checksum_is_verified_and_follows_an_edit(options):
    stated = hashlib.sha1(DATA).hexdigest().upper()
    files = files_of(*(external(f"t{n}", [2], location="w", offset=8 * n, checksum=stated) for n in range(2)))
    model = tensorio.open(files)
    assert tensorio.check(files).ok
    model["t0"] = [7, 8]
    entry, data = model.to_bytes(**options).values()
    assert entry.count(hashlib.sha1(data).hexdigest().encode()) == 2

    files["w"] = DATA[::-1]
    assert [finding.kind for finding in tensorio.check(files).findings] == ["checksum"]
    model = tensorio.open(files)
    model["t0"] = [7, 8]
    with pytest.raises(tensorio.FormatError, match="SHA-1"):
        model.to_bytes(**options)


def test_a_tensor_past_four_gigabytes(tmp_path):
    with open(tmp_path / "w", "wb") as file:
        file.seek(2**32 + 4)
        file.write(DATA)
    path = saved(model_of(initializers=[external("t", [4], location="w", offset=2**32 + 4)]), tmp_path / "m.onnx")
    assert tensorio.load(path)["t"].tobytes() == DATA


@pytest.mark.parametrize(("size", "most"), [(2**20, 256), (2**24, 32)])
def test_the_limit_on_shared_bytes(size, most):
    tensors = [external(f"t{n}", [size // 4], location="w") for n in range(most)]
    assert len(tensorio.open(files_of(*tensors, data=bytes(size)))) == most
    files = files_of(*tensors, external("more", [], location="w"), data=bytes(size))
    with pytest.raises(tensorio.FormatError, match="shared_limit"):
        tensorio.load(files)
    assert "more" in tensorio.open(files, shared_limit=2**30)
