"""Saving loses nothing, and names from a model stay in its folder."""

import errno
import io
import itertools
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import tensorio
from tensorio.files import saving
from tests.support import ROOT, contents, posix_only, snapshot, write_files

OLD = {"a": np.zeros(40_000, np.float32), "b": np.zeros(3, np.float32)}
NEW = {name: array + 1 for name, array in OLD.items()}
ENTRIES = {"one.safetensors": {}, "m.safetensors.index.json": {"shard_size": 16}}
STEPS = [(saving, "_fill"), (os, "fsync"), (os, "replace"), (os, "unlink")]


def fail_at(monkeypatch, number, steps, action):
    """Run `action` just before the `number`th step of a save."""
    counter = itertools.count()

    def wrapped(function):
        return lambda *args: (next(counter) == number and action()) or function(*args)

    for owner, name in steps:
        monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_full_disk_at_any_step_leaves_the_original_and_nothing_else(tmp_path, monkeypatch, entry):
    tensorio.save(tmp_path / entry, OLD, **ENTRIES[entry])
    before = snapshot(tmp_path)
    for step in itertools.count():
        with monkeypatch.context() as patch:
            fail_at(patch, step, STEPS[:3], disk_full)
            try:
                tensorio.save(tmp_path / entry, NEW, **ENTRIES[entry])
                break
            except tensorio.Error as error:
                assert "No space left" in str(error)
        assert snapshot(tmp_path) == before
    assert step >= 3
    assert (contents(tensorio.open(tmp_path / entry)), snapshot(tmp_path).keys()) == (contents(NEW), before.keys())


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_kill_at_any_step_loses_nothing(tmp_path, monkeypatch, cli, entry):
    outcomes = []
    for step in itertools.count():
        tensorio.save(path := tmp_path / str(step) / entry, OLD, **ENTRIES[entry])
        if (child := os.fork()) == 0:
            try:
                fail_at(monkeypatch, step, STEPS, lambda: os._exit(9))
                tensorio.save(path, NEW, **ENTRIES[entry])
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        try:
            outcomes.append([contents(OLD), contents(NEW)].index(contents(tensorio.open(path))))
        except tensorio.FormatError as error:
            assert "tensorio recover" in str(error)
            assert cli("recover", path).code == 0
            assert contents(tensorio.open(path)) == contents(NEW)
            assert not [name for name in os.listdir(path.parent) if name.startswith(".")]
            outcomes.append("recovered")
    assert outcomes[0] == 0
    assert ("recovered" in outcomes) == bool(ENTRIES[entry])


@posix_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("entry", ENTRIES)
def test_what_a_killed_first_save_leaves_is_not_taken_for_a_model(tmp_path, monkeypatch, cli, entry):
    for step in itertools.count():
        (folder := tmp_path / str(step)).mkdir()
        if (child := os.fork()) == 0:
            try:
                fail_at(monkeypatch, step, STEPS, lambda: os._exit(9))
                tensorio.save(folder / entry, NEW, **ENTRIES[entry])
            finally:
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            break
        is_journaled = (folder / f".{entry}.saving").exists()
        if is_journaled or not (folder / entry).exists():
            assert tensorio.check(folder).findings[0].kind == ("interrupted-save" if is_journaled else "missing-file")
            assert cli("inspect", folder).code == 2
        assert tensorio.recover(folder) == is_journaled
        assert cli("recover", folder / entry).code == (0 if (folder / entry).exists() else 2)
        if is_journaled:
            assert contents(tensorio.open(folder)) == contents(NEW)


@pytest.mark.slow
def test_a_second_save_waits_for_the_first_until_that_is_killed(tmp_path):
    tensorio.save(path := tmp_path / "m.index.json", OLD, shard_size=16)
    script = """if True:
        import os, sys, tensorio
        def replace(old, new, replace=os.replace):
            replace(old, new)
            if new.endswith(".old"):
                print("halfway", flush=True)
                sys.stdin.read()
        os.replace = replace
        tensorio.save(sys.argv[1], {"a": [1.0] * 9, "b": [2.0] * 9}, shard_size=16)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    second = threading.Thread(target=tensorio.save, args=(path, NEW), kwargs={"shard_size": 16})
    with subprocess.Popen([sys.executable, "-c", script, path], cwd=ROOT, **pipes) as first:
        try:
            assert first.stdout.readline().strip() == b"halfway"
            with pytest.raises(tensorio.FormatError) as caught:
                tensorio.open(path)
            assert caught.value.kind == "changed"
            halfway = sorted(os.listdir(tmp_path))
            second.start()
            second.join(0.3)
            assert second.is_alive() and sorted(os.listdir(tmp_path)) == halfway
        finally:
            first.kill()
    second.join()
    assert contents(tensorio.open(path)) == contents(NEW)
    assert len(os.listdir(tmp_path)) == 3


def test_a_planted_journal_moves_nothing_outside_the_folder(tmp_path):
    journal = json.dumps({"token": "00", "files": ["../victim"]}).encode()
    write_files(tmp_path, {"m/.m.json.saving": journal, "victim": b"mine", ".tensorio-00-0.tmp": b"theirs"})
    with pytest.raises(tensorio.Error, match="leaves the folder"):
        tensorio.recover(tmp_path / "m/m.json")
    assert (tmp_path / "victim").read_bytes() == b"mine"


@pytest.mark.parametrize("entry", ENTRIES)
def test_saving_over_the_open_model_keeps_its_views_and_permissions(tmp_path, entry):
    tensorio.save(path := tmp_path / entry, OLD, **ENTRIES[entry])
    path.chmod(0o600)
    mode, model = path.stat().st_mode, tensorio.open(path)
    view = model["a"]
    model["b"] = NEW["b"]
    model.save(path)
    model["a"] = NEW["a"]
    model.save(path)
    assert (contents(tensorio.open(path)), view.any(), path.stat().st_mode) == (contents(NEW), False, mode)


def test_a_file_of_someone_else_is_replaced_only_on_request(tmp_path):
    (other := tmp_path / "m-00001-of-00001.safetensors").write_bytes(b"mine")
    with pytest.raises(tensorio.Error, match="is no part of"):
        tensorio.save(tmp_path / "m.index.json", OLD)
    assert snapshot(tmp_path) == {other.name: b"mine"}
    tensorio.save(tmp_path / "m.index.json", OLD, overwrite=True)
    with pytest.raises(tensorio.Error, match="exists"):
        tensorio.save(tmp_path / "m.index.json", NEW, overwrite=False)
    with pytest.raises(tensorio.Error, match="belongs to the model being read"):
        tensorio.convert(tmp_path / "m.index.json", tmp_path / "m.safetensors.index.json", "float16", overwrite=True)
    assert contents(tensorio.open(tmp_path / "m.index.json")) == contents(OLD)


def test_save_keeps_the_format(tmp_path):
    with pytest.raises(tensorio.Error, match=r"tensorio\.convert"):
        tensorio.open(ROOT / "samples/tiny.nn").save(tmp_path / "m.safetensors")


def test_streams_as_output(tmp_path):
    tensorio.save(buffer := io.BytesIO(), OLD, format="safetensors")
    assert contents(tensorio.open(buffer.getvalue())) == contents(OLD)
    tensorio.save(tmp_path / "m.index.json", OLD)
    with pytest.raises(tensorio.Error, match="one stream"):
        tensorio.open(tmp_path / "m.index.json").save(io.BytesIO())


@posix_only
def test_a_named_pipe_as_source_and_output(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.safetensors")
    writer = threading.Thread(target=tensorio.save, args=(pipe, NEW), kwargs={"dtype": "float64"})
    writer.start()
    assert np.array_equal(tensorio.open(pipe)["a"], NEW["a"])
    writer.join()
    assert pipe.is_fifo()


@posix_only
def test_a_read_only_folder(tmp_path):
    tensorio.save(tmp_path / "m.index.json", OLD)
    before = snapshot(tmp_path)
    script = """if True:
        import os, tensorio, tensorio.adapter.replacing
        tensorio.open("m.index.json").to_bytes()
        if os.geteuid() == 0:
            os.seteuid(65534)
        model = tensorio.open({name: open(name, "rb").read() for name in sorted(os.listdir(), reverse=True)})
        try:
            model.save("m.index.json")
        except tensorio.Error as error:
            print(len(model), error)
    """
    tmp_path.chmod(0o555)
    try:
        result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
        assert contents(tensorio.open(tmp_path)) == contents(OLD)
    finally:
        tmp_path.chmod(0o755)
    assert result.stdout.startswith("2 ") and "m.index.json" in result.stdout, result.stderr
    assert snapshot(tmp_path) == before


def index_naming(folder, shard):
    return write_files(folder, {"m.index.json": json.dumps({"weight_map": {"b": shard}}).encode()})


@posix_only
@pytest.mark.parametrize(
    "name", ["../secret.safetensors", "{absolute}", "link", "linked/secret.safetensors", "a\0b", ""]
)
def test_a_name_in_a_model_cannot_leave_its_folder(tmp_path, name):
    tensorio.save(secret := tmp_path / "secret.safetensors", OLD)
    index = index_naming(tmp_path / "model", name.format(absolute=secret))
    (tmp_path / "model/link").symlink_to(secret)
    (tmp_path / "model/linked").symlink_to(tmp_path)
    with pytest.raises(tensorio.FormatError, match="outside its folder"):
        tensorio.open(index)
    if name not in ("a\0b", ""):
        tensorio.open(index, root=tmp_path).save(tmp_path / "out/m.index.json")
        assert contents(tensorio.open(tmp_path / "out/m.index.json")) == contents(OLD)


@posix_only
def test_a_companion_must_be_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(tensorio.FormatError, match="no such file"):
        tensorio.open(index_naming(tmp_path, "pipe"))
