"""Nothing that happens to a file, or to an array, can pull values away or change what is saved."""

import gc
import io
import os
import pickle
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings
from contextlib import suppress

import numpy as np
import pytest

import tensorio
from tensorio.files.local import Descriptor
from tensorio.host import threads
from tests.support import ROOT, contents, posix_only, write_files
from tests.support.small_models import FACTORIES, files_of, weights

LARGE = weights(300)


@pytest.fixture
def path(tmp_path):
    return write_files(tmp_path, files_of("safetensors", LARGE))


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_into = [], Descriptor.read_into

    def counted(self, memory, start):
        counts.append(read_into(self, memory, start))
        return counts[-1]

    monkeypatch.setattr(Descriptor, "read_into", counted)
    return counts


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(-100_000, os.SEEK_END)
        file.write(b"\x55" * 100_000)


def test_numpy_can_save_the_arrays_over_their_own_file(tmp_path):
    np.savez(path := tmp_path / "a.npz", **LARGE)
    with tensorio.open(path) as model:
        arrays = dict(model)
    np.savez(path, **arrays)
    with np.load(path) as saved:
        assert contents(saved) == contents(arrays) == contents(LARGE)


@pytest.mark.parametrize("form", FACTORIES)
def test_a_changed_file_is_an_error_and_arrays_keep_their_values(form, tmp_path):
    files = files_of(form, weights(600))
    entry, expected = write_files(tmp_path, files), contents(tensorio.open(files))
    with tensorio.open(entry) as earlier:
        taken = dict(earlier)
    with tensorio.open(entry) as model:
        overwrite(tmp_path / list(files)[-1])
        for use in (contents, tensorio.load, tensorio.Model.to_bytes):
            with pytest.raises(tensorio.FormatError, match="has changed since it was opened"):
                use(model)
    assert contents(taken) == expected


def test_load_and_check_beside_a_trainer_that_rewrites_its_checkpoint(tmp_path):
    versions = [files_of("safetensors", {"w": np.full(1 << 20, n, np.float32)})["model.safetensors"] for n in (1, 2)]
    (path := tmp_path / "m.safetensors").write_bytes(versions[0])
    done = threading.Event()

    def train():
        for step in range(60):
            path.write_bytes(versions[step % 2])
        done.set()

    threading.Thread(target=train).start()
    while not done.is_set():
        tensorio.check(path)
        try:
            assert len(np.unique(tensorio.load(path)["w"])) == 1
        except tensorio.FormatError as error:
            assert error.file == str(path)


@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_saving_into_the_models_own_open_file_is_refused(path, mode):
    before = path.read_bytes()
    with tensorio.open(path) as model, open(path, mode) as file, pytest.raises(tensorio.Error, match="give its path"):
        model.save(file)
    assert mode == "wb" or path.read_bytes() == before


@pytest.mark.parametrize("options", [{}, {"mmap": True}])
@pytest.mark.parametrize("side", [8, 300])
def test_writing_through_a_view_changes_nothing_that_is_saved(tmp_path, side, options):
    arrays = weights(side)
    with tensorio.open(path := write_files(tmp_path, files_of("safetensors", arrays)), **options) as model:
        model["b"] = arrays["b"]
        views = [model["a"], model["b"]]
        for view in views:
            with suppress(ValueError):  # numpy may come to honour the flag
                np.add.at(view, (0, 0), 1)
        assert contents(tensorio.load(model)) == contents(arrays)
        assert model.to_bytes() == {path.name: path.read_bytes()}


@pytest.mark.parametrize("options", [{}, {"mmap": True}])
def test_torch_can_write_through_a_view(path, options):
    torch = pytest.importorskip("torch")
    with tensorio.open(path, **options) as model, warnings.catch_warnings(action="ignore"):
        doubled = torch.from_numpy(model["a"]).mul_(2)
        assert contents(tensorio.open(model.to_bytes())) == contents(LARGE)
    assert np.array_equal(doubled.numpy(), LARGE["a"] * 2)


@pytest.mark.parametrize("form", FACTORIES)
def test_opening_reads_under_2_percent(form, tmp_path, bytes_read):
    files = files_of(form, weights(600))
    with tensorio.open(write_files(tmp_path, files)) as model:
        repr(model.metadata), dict(model.tensors)
    assert 0 < sum(bytes_read) < 0.02 * sum(map(len, files.values()))


class Counting(io.RawIOBase):
    def __init__(self, data):
        self.inner, self.count = io.BytesIO(data), 0
        self.seek, self.tell = self.inner.seek, self.inner.tell

    def seekable(self):
        return True

    def readinto(self, memory):
        self.count += (count := self.inner.readinto(memory))
        return count


@pytest.mark.parametrize("form", ["onnx", "npz", "gguf", "barracuda"])
def test_a_seekable_file_object_is_read_in_windows(form):
    (data,) = files_of(form, arrays := weights(600)).values()
    with Counting(data) as file:
        model = tensorio.open(file)
        assert file.count < 0.02 * len(data)
        assert model["b"].tobytes() == arrays["b"].tobytes()
        assert file.count < 0.4 * len(data) or form == "npz"
    with pytest.raises(tensorio.FormatError, match="keep it open"):
        model["c"]


@pytest.mark.parametrize("side", [8, 40, 300])
def test_asking_again_gives_the_same_memory(tmp_path, side):
    arrays = {f"t{n}": np.full((side, side), n, np.float32) for n in range(40)}
    with tensorio.open(write_files(tmp_path, files_of("safetensors", arrays))) as model:
        first = dict(model)
        for name, array in first.items():
            assert np.shares_memory(array, model[name]) and not array.flags.writeable
            assert np.shares_memory(array, np.frombuffer(model.tensors[name].raw, np.uint8))


def test_one_pass_holds_little_more_than_the_largest_tensor(tmp_path):
    tensorio.save(path := tmp_path / "m.safetensors", dict.fromkeys("abcdefgh", np.ones(1 << 20, np.float32)))
    with tensorio.open(path) as model:
        tracemalloc.start()
        assert sum(float(model[name].sum()) for name in model) == 8 << 20
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1.2 * (4 << 20)


def test_mmap_gives_the_files_own_pages(path, bytes_read):
    with tensorio.open(path, mmap=True) as model:
        view = model["c"]
    assert np.array_equal(view, LARGE["c"]) and sum(bytes_read) < 10_000


@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.rename(path, path.with_name("other"))])
def test_a_renamed_or_deleted_file_stays_readable(path, remove):
    with tensorio.open(path) as model:
        remove(path)
        assert contents(model) == contents(LARGE)


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("mmap", [False, True])
def test_more_shards_than_descriptors(tmp_path, mmap):
    shards = {str(n): np.full(1 << 17, n % 251, np.uint8) for n in range(600)}
    tensorio.save(tmp_path / "m.index.json", shards, shard_size=1)
    script = f"""if True:
        import resource, sys, tensorio
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        views = list(tensorio.open(sys.argv[1], mmap={mmap}).values())
        assert [view[-1] for view in views] == [n % 251 for n in range(600)]
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.index.json"], check=True, cwd=ROOT)


@pytest.mark.skipif(sys.platform != "linux", reason="looks at /proc")
@pytest.mark.parametrize("form", FACTORIES)
def test_nothing_holds_the_file_afterwards(form, tmp_path):
    entry = write_files(tmp_path, files_of(form, LARGE))

    def held():
        targets = [os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")]
        return [target for target in targets if target.startswith(str(tmp_path))]

    gc.disable()
    try:
        with tensorio.open(entry) as model:
            kept = dict(model), model.metadata, dict(model.tensors)
            assert held()
        assert kept and not held()
        for job in (tensorio.load, tensorio.check, lambda path: list(tensorio.load_steps(path))):
            job(entry)
            assert not held(), job
    finally:
        gc.enable()


@pytest.mark.parametrize("side", [8, 300])
@pytest.mark.parametrize("form", ["safetensors", "tfjs-sharded"])
def test_a_pickled_model_does_not_open_another_version(form, side, tmp_path):
    with tensorio.open(path := write_files(tmp_path, files_of(form, weights(side)))) as model:
        pickled = pickle.dumps(model)
    assert contents(pickle.loads(pickled)) == contents(weights(side))
    tensorio.save(path, weights(side, seed=1), overwrite=True)
    with pytest.raises(tensorio.FormatError, match="has changed since the model was pickled") as caught:
        pickle.loads(pickled)
    assert caught.value.kind == "changed"


@pytest.mark.parametrize("folder", ["José", "模型"])
def test_a_folder_whose_name_is_not_ascii(folder, tmp_path):
    tensorio.save(path := tmp_path / folder / "model.json", LARGE)
    assert contents(tensorio.load(path)) == contents(LARGE)


def test_the_host_keeps_its_collector_and_warnings_filters(path):
    filters = list(warnings.filters)
    tensorio.convert(path, path.with_name("half.safetensors"), "float8_e5m2")
    assert warnings.filters == filters
    assert all(gc.isenabled() for _ in tensorio.load_steps(path, budget=0))
    try:
        for _ in tensorio.load_steps(path, budget=0):
            gc.disable()
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_every_job_runs_once_and_the_earliest_error_is_raised():
    done = []
    assert threads.spread(lambda job: done.append(job) or job * 2, range(500), 4) == list(range(0, 1000, 2))
    assert sorted(done) == list(range(500))
    with pytest.raises(KeyError, match="3"):
        threads.spread(dict.fromkeys(range(3)).__getitem__, range(9), 4)


@posix_only
def test_a_change_that_keeps_the_date_is_seen_and_harmless_ones_are_not(path):
    with tensorio.open(path) as model:
        before = path.stat()
        for harmless in (
            lambda: path.chmod(0o600),
            lambda: path.chmod(0o600),
            lambda: os.chown(path, before.st_uid, before.st_gid),
            lambda: os.link(path, other := path.with_name("link")) or other.unlink(),
            lambda: path.rename(path.with_name("away")).rename(path),
        ):
            time.sleep(0.01)
            harmless()
            assert model["b"].tobytes() == LARGE["b"].tobytes()
        assert model["a"].tobytes() == LARGE["a"].tobytes()
        time.sleep(0.02)
        overwrite(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(tensorio.FormatError, match="has changed"):
            model["c"]


def test_loaded_arrays_that_share_a_block_are_aligned_apart_and_keep_little_alive(tmp_path):
    sizes = [70_001, 3_000_003, 5_000_000, 65_537, 4_194_303, 1_000_001] * 4
    arrays = {f"t{n}": np.full(size, n, np.uint8) for n, size in enumerate(sizes)} | {"wide": np.ones(99_999, "c8")}
    tensorio.save(tmp_path / "m.npz", arrays)
    tracemalloc.start()
    loaded = tensorio.load(tmp_path / "m.npz")
    assert all(array.flags.aligned and array.flags.writeable for array in loaded.values())
    assert all(np.array_equal(loaded[name], array) for name, array in arrays.items())
    kept = loaded["t0"]
    del loaded
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept.nbytes < held < 16e6 < sum(sizes) / 3
