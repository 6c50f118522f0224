"""Which files a save replaces, leaves alone and removes."""

import io
import os
import shutil
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

import tensorio
from tests.support import ROOT, contents, posix_only, snapshot, write_files
from tests.support.small_models import FACTORIES, NAMED_TENSORS, files_of, weights

LARGE = weights(300)


@pytest.mark.parametrize("options", [{}, {"mmap": True}])
@pytest.mark.parametrize("form", FACTORIES)
def test_saving_over_the_open_model_twice(form, tmp_path, options):
    entry = write_files(tmp_path, files := files_of(form, LARGE))
    with tensorio.open(entry, **options) as model:
        expected, name = tensorio.load(model), next(iter(model))
        view = model[name]
        for factor in (1, 0):
            expected[name] = model[name] = (view * factor).astype(view.dtype)
            model.save(entry)
            assert contents(tensorio.load(entry)) == contents(expected)
        assert view.any()
    del view
    assert [name for name in snapshot(tmp_path) if not (options and name.startswith("."))] == sorted(files)


@pytest.mark.parametrize("form", NAMED_TENSORS)
def test_converting_and_updating_in_place(form, tmp_path):
    entry = write_files(tmp_path, files := files_of(form, LARGE))
    doubled = {name: array * 2 for name, array in tensorio.load(entry).items()}
    tensorio.update(entry, doubled, entry)
    tensorio.convert(entry, entry)
    assert (contents(tensorio.load(entry)), list(snapshot(tmp_path))) == (contents(doubled), sorted(files))


def test_a_second_graph_for_the_same_weights_never_changes_them(tmp_path):
    source, binary = write_files(tmp_path, files_of("ncnn", LARGE)), tmp_path / "model.param.bin"
    tensorio.convert(source, binary)
    before = snapshot(tmp_path)
    for overwrite in (None, True):
        with pytest.raises(tensorio.Error, match="belongs to the model being read"):
            tensorio.convert(source, binary, "float16", overwrite=overwrite)
    assert snapshot(tmp_path) == before


def test_a_copy_of_an_entry_keeps_the_data_that_it_shares(tmp_path):
    tensorio.convert(
        write_files(tmp_path / "in", files_of("onnx", LARGE)), model := tmp_path / "model.onnx", external="one"
    )
    shutil.copy(model, original := tmp_path / "orig.onnx")
    for options in ({"external": "one", "alignment": 1 << 20}, {"external": "inline"}):
        try:
            tensorio.convert(original, model, **options)
        except tensorio.Error as error:
            assert "belongs to the model being read" in str(error)
        assert contents(tensorio.load(original)) == contents(tensorio.load(model)) == contents(LARGE)


@posix_only
def test_the_source_is_known_by_identity_and_not_by_spelling(tmp_path):
    source = write_files(tmp_path / "real", files_of("ncnn", LARGE))
    (tmp_path / "link").symlink_to(tmp_path / "real")
    with pytest.raises(tensorio.Error, match="belongs to the model being read"):
        tensorio.convert(source, tmp_path / "link" / "model.param.bin", "float16", overwrite=True)


def test_where_case_is_ignored_the_source_is_still_known(tmp_path):
    source = write_files(tmp_path, files_of("ncnn", LARGE))
    if not (tmp_path / "MODEL.BIN").exists():
        pytest.skip("this file system minds case")
    with pytest.raises(tensorio.Error, match="belongs to the model being read"):
        tensorio.convert(source, tmp_path / "MODEL.param.bin", "float16", overwrite=True)


def test_save_keeps_all_that_convert_does(tmp_path):
    tensorio.save(tmp_path / "m.gguf", LARGE, {"tokenizer.ggml.tokens": ["a", "b"]})
    tensorio.save(tmp_path / "m.safetensors", LARGE, {"note": "kept"})
    write_files(tmp_path, files_of("tfjs", LARGE))
    before = snapshot(tmp_path)
    for name in ("m.gguf", "m.safetensors", "model.json"):
        with tensorio.open(tmp_path / name) as model:
            tensorio.save(tmp_path / name, model)
    assert snapshot(tmp_path) == before
    with tensorio.open(tmp_path / "m.safetensors") as model:
        tensorio.save(tmp_path / "n.safetensors", model, {"other": "text"})
        assert model.metadata == {"note": "kept"}
    assert tensorio.open(tmp_path / "n.safetensors").metadata == {"other": "text"}


@pytest.mark.parametrize("name", ["config.json", "notes.txt", "search.index.json", "notes.pt"])
def test_a_file_that_is_no_model_is_not_replaced(tmp_path, name):
    (path := tmp_path / name).write_text('{"hidden_size": 3}')
    format = "tfjs" if name == "config.json" else "npz"
    with pytest.raises(tensorio.Error, match="is no model"):
        tensorio.save(path, LARGE, format=format)
    assert snapshot(tmp_path) == {name: b'{"hidden_size": 3}'}
    tensorio.save(path, LARGE, format=format, overwrite=True)
    tensorio.save(path, LARGE, format=format)
    assert contents(tensorio.load(path)) == contents(LARGE)


@pytest.mark.parametrize("entry", ["model.json", "model.safetensors.index.json"])
def test_resharding_in_place_removes_the_old_shards(tmp_path, entry):
    tensorio.save(path := tmp_path / entry, LARGE, shard_size=400_000)
    (tmp_path / "notes.bin").write_bytes(b"mine")
    for size in (800_000, 400_000, 10**9):
        tensorio.convert(path, path, shard_size=size)
        with tensorio.open(tmp_path) as model:
            assert sorted([*model.files, "notes.bin"]) == list(snapshot(tmp_path))
            assert contents(model) == contents(LARGE)


def test_shards_that_another_model_names_are_not_removed(tmp_path):
    tensorio.save(path := tmp_path / "model.json", LARGE, shard_size=400_000)
    shutil.copy(path, tmp_path / "backup.json")
    tensorio.convert(path, path, shard_size=10**9)
    assert contents(tensorio.load(tmp_path / "backup.json")) == contents(tensorio.load(path)) == contents(LARGE)


@pytest.mark.parametrize("form", ["onnx-external", "tfjs-sharded", "safetensors-sharded"])
def test_each_of_several_backups_keeps_its_values(form, tmp_path):
    entry = write_files(tmp_path, files_of(form, LARGE))
    for number in range(1, 5):
        with tensorio.open(entry) as model:
            model["a"] = np.full_like(LARGE["a"], number)
            model.save(entry)
        shutil.copy(entry, tmp_path / f"{number}.{entry.name}")
    for number in range(1, 5):
        assert (tensorio.load(tmp_path / f"{number}.{entry.name}")["a"] == number).all()


def test_a_file_object_whose_write_returns_nothing():
    class Sink:
        def __init__(self):
            self.parts = []

        def write(self, data):
            self.parts.append(bytes(data))

    class Full(io.RawIOBase):
        def write(self, data):
            return None

    tensorio.save(sink := Sink(), LARGE, format="safetensors")
    assert contents(tensorio.load(b"".join(sink.parts))) == contents(LARGE)
    with pytest.raises(tensorio.Error, match="takes no more"):
        tensorio.save(Full(), LARGE, format="safetensors")


@posix_only
@pytest.mark.slow
def test_a_terminated_command_leaves_no_temporary_file(tmp_path):
    tensorio.save(source := tmp_path / "m.safetensors", LARGE)
    script = """if True:
        import os, signal, sys
        from tensorio.cli import main
        from tensorio.files import saving
        saving._fill = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        main(["convert", *sys.argv[1:]])
    """
    result = subprocess.run([sys.executable, "-c", script, source, tmp_path / "out.npz"], cwd=ROOT, check=False)
    assert (result.returncode, os.listdir(tmp_path)) == (128 + signal.SIGTERM, [source.name])


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_the_files_with_their_owner(tmp_path):
    tensorio.save(path := tmp_path / "model.json", LARGE)
    for file in tmp_path.iterdir():
        os.chown(file, 1234, 5678)
    tensorio.convert(path, path, shard_size=400_000)
    assert {(file.stat().st_uid, file.stat().st_gid) for file in tmp_path.iterdir()} == {(1234, 5678)}


@pytest.mark.parametrize("form", ["safetensors", "tfjs"])
def test_a_read_only_target_is_replaced_and_stays_read_only(form, tmp_path):
    entry = write_files(tmp_path, files := files_of(form, LARGE))
    for name in files:
        (tmp_path / name).chmod(stat.S_IREAD)
    tensorio.update(entry, {"a": np.zeros((300, 300))}, entry)
    assert not tensorio.load(entry)["a"].any()
    assert {file.name: file.stat().st_mode & stat.S_IWRITE for file in tmp_path.iterdir()} == dict.fromkeys(files, 0)


def test_a_save_in_place_does_not_break_a_copy_of_the_entry(tmp_path):
    tensorio.save(path := tmp_path / "model.json", LARGE)
    shutil.copy(path, tmp_path / "backup.json")
    before = snapshot(tmp_path)
    del before[path.name]
    for _ in range(2):
        tensorio.convert(path, path, "float16", overwrite=True)
        assert before.items() <= snapshot(tmp_path).items()
        assert len(snapshot(tmp_path)) == len(before) + 2
    assert {tensor.nbytes for tensor in tensorio.open(path).tensors.values()} == {2 * 300 * 300}


def test_a_file_that_another_entry_names_is_not_made_either(tmp_path):
    tensorio.save(path := tmp_path / "model.json", LARGE)
    path.rename(release := tmp_path / "release.json")
    (tmp_path / "group1-shard1of1.bin").unlink()
    tensorio.save(path, weights(300, seed=1))
    with pytest.raises(tensorio.FormatError, match="no such file"):
        tensorio.open(release)


@posix_only
def test_the_model_behind_a_link_that_is_replaced_keeps_its_files(tmp_path):
    tensorio.save(real := tmp_path / "model.json", LARGE)
    (link := tmp_path / "latest.json").symlink_to(real.name)
    tensorio.save(link, weights(300, seed=1))
    assert contents(tensorio.load(real)) == contents(LARGE)


def test_a_shard_is_replaced_only_by_its_own_edit_and_on_request(tmp_path):
    tensorio.save(index := tmp_path / "m.safetensors.index.json", LARGE)
    with tensorio.open(shard := tmp_path / "m-00001-of-00001.safetensors") as model:
        model["a"] = LARGE["b"]
        with pytest.raises(tensorio.Error, match=r"also belongs to .*index\.json"):
            model.save(shard)
        model.save(shard, overwrite=True)
    assert contents(tensorio.load(index)) == contents(LARGE | {"a": LARGE["b"]})


def test_weights_that_cannot_get_another_name_are_not_taken_from_another_graph(tmp_path):
    path = write_files(tmp_path, files_of("ncnn", LARGE))
    tensorio.convert(path, tmp_path / "model.param.bin")
    before = snapshot(tmp_path)
    with pytest.raises(tensorio.Error, match=r"also belongs to .*model\.param\.bin"):
        tensorio.open(files_of("ncnn", weights(300, seed=1))).save(path, overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("options", [{}, {"mmap": True}])
@pytest.mark.parametrize("form", ["safetensors", "safetensors-sharded", "tfjs-sharded"])
def test_saving_in_place_twice_with_no_descriptor_to_spare(form, options, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorio.files.local._MOST_HELD", 0)
    expected = dict(LARGE)
    with tensorio.open(path := write_files(tmp_path, files := files_of(form, LARGE)), **options) as model:
        for name, more in ("a", {"dtype": "float16"}), ("b", {}):
            expected[name] = model[name] = -LARGE[name]
            model.save(path, **more)
        assert contents(tensorio.load(path)) == contents(model) == contents(expected)
    assert len(os.listdir(tmp_path)) == len(files)


def test_weights_that_two_graphs_share_are_not_edited_through_one(tmp_path):
    path = write_files(tmp_path, files_of("ncnn", LARGE))
    tensorio.convert(path, tmp_path / "model.param.bin")
    before = snapshot(tmp_path)
    with pytest.raises(tensorio.Error, match=r"also belongs to .*model\.param\.bin"):
        tensorio.convert(path, path, "float16", overwrite=True)
    assert snapshot(tmp_path) == before


def test_a_model_can_be_saved_again_after_a_save_in_place_has_failed(tmp_path, monkeypatch):
    model = tensorio.open(path := write_files(tmp_path, files_of("tfjs", LARGE)))
    model["a"], replace = np.zeros((300, 300)), os.replace

    def failing(old, new):
        if new == str(path):
            raise OSError(28, "No space left on device")
        replace(old, new)

    with monkeypatch.context() as patch, pytest.raises(tensorio.Error, match="No space"):
        patch.setattr(os, "replace", failing)
        model.save(path)
    model.save(path)
    assert contents(tensorio.load(path)) == contents(LARGE | {"a": np.zeros((300, 300), np.float32)})
