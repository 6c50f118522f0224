"""Sources, views, edits and loading, whatever the format."""

import asyncio
import gc
import gzip
import io
import mmap
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorio
from tensorio.adapter.names import unique_names
from tests.support import ROOT, contents

TINY = ROOT / "samples/tiny.nn"
ARRAYS = {"big": np.arange(3_000_001, dtype=np.float32), "ids": np.arange(5), "none": np.ones((0, 3), np.float32)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    tensorio.save(path := tmp_path_factory.mktemp("model") / "m.safetensors", ARRAYS)
    return path


@pytest.mark.parametrize(
    "source",
    [
        str,
        lambda path: path.parent,
        lambda path: path.read_bytes(),
        lambda path: bytearray(path.read_bytes()),
        lambda path: np.fromfile(path, np.uint8),
        lambda path: io.BytesIO(path.read_bytes()),
        lambda path: gzip.GzipFile(fileobj=io.BytesIO(gzip.compress(path.read_bytes(), 0))),
        lambda path: {"folder/misnamed.onnx": memoryview(path.read_bytes())},
    ],
)
def test_every_kind_of_source(path, source):
    assert contents(tensorio.open(source(path))) == contents(ARRAYS)


def test_an_open_file_is_read_from_where_it_stands(path, tmp_path):
    with open(path, "rb") as file:
        model = tensorio.open(file)
    assert (model.files, contents(model)) == (["m.safetensors"], contents(ARRAYS))
    (tmp_path / "archive").write_bytes(b"head" + path.read_bytes())
    with open(tmp_path / "archive", "rb") as file:
        file.read(4)
        assert contents(tensorio.open(file)) == contents(ARRAYS)


def test_sources_that_are_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        tensorio.open(tmp_path / "absent.nn")
    assert isinstance(caught.value, tensorio.FormatError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    for source, message in [(tmp_path, "no model"), (b"", "empty"), (b"what is this?", "none of the"), ({}, "entry")]:
        with pytest.raises(tensorio.Error, match=message):
            tensorio.open(source)
    with pytest.raises(tensorio.Error, match="no option 'colour'"):
        tensorio.open(TINY, colour=1)
    with pytest.raises(tensorio.Error, match="unknown format"):
        tensorio.open(TINY, format="caffe")
    with open(TINY, encoding="latin-1") as text, pytest.raises(tensorio.Error, match="'rb'"):
        tensorio.open(text)


def test_views_are_read_only_and_outlive_the_model(path):
    with tensorio.open(path) as model:
        view = model["big"]
    assert "closed" in repr(model)
    with pytest.raises(tensorio.Error, match="closed"):
        model["big"]
    del model
    gc.collect()
    with pytest.raises(ValueError, match="WRITEABLE"):
        view.flags.writeable = True
    assert np.array_equal(view, ARRAYS["big"])


def test_a_view_pins_the_callers_buffer(path):
    with open(path, "rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    view = tensorio.open(mapped)["big"]
    gc.collect()
    with pytest.raises(BufferError):
        mapped.close()
    assert view[-1] == 3_000_000


def test_in_memory_survives_the_file_being_overwritten(path, tmp_path):
    (copy := tmp_path / "m.safetensors").write_bytes(path.read_bytes())
    model, loaded = tensorio.open(copy, in_memory=True), tensorio.load(copy)
    copy.write_bytes(b"")
    assert contents(model) == contents(loaded) == contents(ARRAYS)


def test_the_header_alone_opens_a_file_that_is_cut_short(path):
    cut = path.read_bytes()[:1000]
    with pytest.raises(tensorio.FormatError):
        tensorio.open(cut)
    model = tensorio.open(cut, header_only=True)
    assert (model.tensors["big"].shape, model.tensors["big"].nbytes) == ((3_000_001,), 12_000_004)
    for use in (lambda: model["ids"], model.to_bytes, lambda: model.tensors["ids"].raw, lambda: model.update(ARRAYS)):
        with pytest.raises(tensorio.Error, match="header only"):
            use()


def test_a_missing_name_suggests_the_nearest():
    model = tensorio.open(TINY)
    with pytest.raises(KeyError, match="did you mean 'hidden/kernel'") as caught:
        model["hidden/kernal"]
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), tensorio.Error)
    assert model.get("absent") is None


def test_repeated_names_never_shadow_one_another():
    assert unique_names(["a", "a", "a#2", "a", "a#2"]) == ["a", "a#3", "a#2", "a#4", "a#2#2"]


def test_an_edit_is_a_copy_and_must_suit_the_graph():
    model, values = tensorio.open(TINY), np.ones((1, 1, 1, 2))
    model["action/bias"] = values
    values[...] = 5
    assert (model["action/bias"].dtype, model["action/bias"].sum()) == (np.float32, 2)
    with pytest.raises(tensorio.Error, match="shape"):
        model["action/bias"] = np.ones(2)
    with pytest.raises(tensorio.CastError, match="action/bias"):
        model["action/bias"] = values * 1e300
    with pytest.raises(tensorio.Error, match="cannot be removed"):
        del model["action/bias"]
    with pytest.raises(KeyError):
        model["new"] = values
    assert sum(a != b for a, b in zip(model.to_bytes()["tiny.nn"], TINY.read_bytes(), strict=True)) <= 8


def test_container_edits_are_saved_and_metadata_edits_are_not_lost_silently():
    model = tensorio.open(TINY)
    model.container.trailer.producer_name = "me"
    assert tensorio.open(model.to_bytes()).metadata["producer_name"] == "me"
    assert pickle.loads(pickle.dumps(model)).metadata["producer_name"] == "me"
    model.metadata["outputs"].append("hidden")
    with pytest.raises(tensorio.Error, match="edit `container`"):
        model.to_bytes()


def test_a_model_pickles_as_a_reference_unless_it_was_edited(path):
    model = tensorio.open(path)
    assert len(pickle.dumps(model)) < 1000
    assert contents(pickle.loads(pickle.dumps(model))) == contents(ARRAYS)
    model["ids"] = np.ones(2)
    assert pickle.loads(pickle.dumps(model))["ids"].tolist() == [1, 1]


def test_repr_and_the_notebook_table_keep_text_as_text(tmp_path):
    tensorio.save(tmp_path / "m.safetensors", {"<script>\x1b[2J": np.ones(3, np.float32)})
    model = tensorio.open(tmp_path)
    assert repr(model) == "<safetensors model 'm.safetensors': 1 tensor, 3 values, 12 B>"
    assert "&lt;script&gt;\\x1b[2J" in model._repr_html_()


def test_many_threads_share_one_model(path):
    model, barrier = tensorio.open(path), threading.Barrier(8)

    def use(_):
        barrier.wait()
        return dict(model.metadata), list(model.tensors), contents(model), model.to_bytes()

    with ThreadPoolExecutor(8) as pool:
        assert all(
            result == ({}, list(model), contents(ARRAYS), {path.name: path.read_bytes()})
            for result in pool.map(use, range(8))
        )


def test_loading_in_steps_reports_progress(path):
    steps = list(tensorio.load_steps(path, budget=0))
    fractions = [step.fraction for step in steps]
    assert len(steps) > 40
    assert (fractions, fractions[-1]) == (sorted(fractions), 1)
    assert [step.tensors for step in steps[:-1]] == [None] * (len(steps) - 1)
    assert contents(steps[-1].tensors) == contents(ARRAYS)
    assert len(list(tensorio.load_steps(path, budget=60))) == 2
    with pytest.raises(tensorio.FormatError):
        list(tensorio.load_steps(b"no model"))


def test_loading_can_be_awaited_and_cancelled(path):
    async def cancelled():
        seen = []
        task = asyncio.create_task(tensorio.load_async(path, 0, seen.append))
        while len(seen) < 3:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return seen[-1]

    assert asyncio.run(cancelled()).fraction < 1
    assert contents(asyncio.run(tensorio.load_async(path))) == contents(ARRAYS)


def test_a_dtype_applies_to_tensors_of_its_kind(tmp_path):
    arrays = {"w": np.array([1, 2049.0]), "ids": np.array([300]), "mask": np.array([True])}
    tensorio.save(path := tmp_path / "m.safetensors", arrays, dtype="float16")
    assert contents(tensorio.load(path)) == contents(arrays | {"w": np.array([1, 2048], np.float16)})
    with pytest.raises(tensorio.CastError, match="'ids'"):
        tensorio.convert(path, tmp_path / "out.safetensors", "int8")
    assert os.listdir(tmp_path) == ["m.safetensors"]


def test_an_open_model_loads_with_its_edits():
    model = tensorio.open(TINY)
    model["action/bias"] = np.full((1, 1, 1, 2), 7)
    *_, last = tensorio.load_steps(model, budget=float("inf"))
    for arrays in tensorio.load(model), last.tensors:
        assert list(arrays) == list(model) and (arrays["action/bias"] == 7).all()
        assert all(array.flags.writeable for array in arrays.values())
    with pytest.raises(tensorio.Error, match="open already"):
        tensorio.load(model, strict=False)


@pytest.mark.parametrize("size", [3, 3_000_000])
@pytest.mark.parametrize(("old", "new"), [("<f8", ">f4"), ("<f4", ">f4"), (">f4", "<f4"), ("<f4", ">f2")])
def test_a_dtype_keeps_its_byte_order_where_the_format_has_a_choice(tmp_path, old, new, size):
    values = (np.arange(size) % 100).astype(old)
    tensorio.save(tmp_path / "a.npy", {"a": values}, dtype=new)
    tensorio.save(tmp_path / "a.safetensors", {"a": values}, dtype=new)
    for array, order in (np.load(tmp_path / "a.npy"), new[0]), (tensorio.load(tmp_path / "a.safetensors")["a"], "<"):
        assert array.dtype.str == order + new[1:] and np.array_equal(array, values)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("a.safetensors", {"tensors": {"a": [[1], [1, 2]]}}, "'a' is not an array"),
        ("a.safetensors", {"metadata": ["note"]}, "maps names to values"),
        ("a.safetensors.index.json", {"shard_size": "1MB"}, "positive number"),
        ("a.safetensors.index.json", {"shard_size": 0}, "positive number"),
        ("new/", {}, "is a folder"),
        (io.StringIO(), {}, "mode 'wb'"),
        (b"a.safetensors", {}, "must be a path"),
    ],
)
def test_wrong_arguments_of_save_are_named_and_leave_nothing(tmp_path, monkeypatch, target, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tensorio.Error, match=message):
        tensorio.save(target, **{"tensors": {"a": [1]}, "format": "safetensors"} | options)
    assert not os.listdir()


@pytest.mark.parametrize("as_file", [False, True])
def test_a_model_whose_file_was_replaced_pickles_its_own_values(tmp_path, as_file):
    tensorio.save(path := tmp_path / "a.safetensors", {"a": np.ones(2)})
    with path.open("rb") as file:
        model = tensorio.open(file if as_file else path)
    tensorio.save(path, {"a": np.zeros(2)})
    assert pickle.loads(pickle.dumps(model))["a"].tolist() == [1, 1]


def test_mistaken_arguments_are_refused_by_name(tmp_path):
    with pytest.raises(tensorio.Error, match="must map names"):
        tensorio.save(tmp_path / "a.npy", np.ones(2))
    with pytest.raises(tensorio.Error, match="open already"):
        tensorio.open(tensorio.open(TINY))


def test_assigned_strings_keep_their_last_bytes_and_a_source_may_hold_text():
    manifest = '{"modelTopology": {}, "weightsManifest": [{"paths": ["w"], "weights": [ENTRY]}]}'
    manifest = manifest.replace("ENTRY", '{"name": "s", "shape": [2], "dtype": "string"}')
    model = tensorio.open({"model.json": manifest, "w": bytes(8)})
    model["s"] = [b"x\0", "é"]
    assert model.to_bytes()["w"] == b"\2\0\0\0x\0\2\0\0\0\xc3\xa9"


@pytest.mark.parametrize("suffix", ["safetensors", "npy"])
def test_no_job_uses_values_that_were_replaced_through_the_container(suffix, tmp_path):
    tensorio.save(path := tmp_path / f"m.{suffix}", {"array": np.float32([1, 2])})
    with tensorio.open(path) as model:
        model.container["data"] = np.float32([3, 4]).tobytes()
        assert tensorio.load(model.to_bytes())["array"].tolist() == [3, 4]
        for job in (
            tensorio.load,
            tensorio.check,
            lambda model: tensorio.diff(model, path),
            lambda model: model.to_bytes(dtype="float16"),
            lambda model: tensorio.convert(model, tmp_path / "out.npz"),
        ):
            with pytest.raises(tensorio.Error, match="changed through `container`"):
                job(model)


def test_descriptions_of_tensors_are_not_taken_for_values(tmp_path):
    with tensorio.open(ROOT / "samples/tiny.nn") as model, pytest.raises(tensorio.Error, match="give the model itself"):
        tensorio.save(tmp_path / "m.npz", model.tensors)
