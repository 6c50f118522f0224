"""Models behind URLs, from an HTTP server and an S3 server that the tests start on loopback."""

import json
import os
import pickle
import traceback
import tracemalloc
from concurrent.futures import Future

import numpy as np
import pytest

import tensorio
from tensorio.files import paths, remote, stores
from tests.support import contents, missing, write_files
from tests.support.small_models import FACTORIES, NAMED_TENSORS, SEVERAL_FILES, files_of, weights
from tests.support.web_server import WebServer

pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")
pytest.importorskip("tenacity")

LARGE = weights(900)
MOST_REQUESTS = {"safetensors": 3, "gguf": 4, "npz": 6, "torch": 6}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_FIRST_PAUSE", 0.001)
    with WebServer(tmp_path) as server:
        yield server


def served(server, folder, files):
    write_files(folder / "models", files)
    return f"{server.url}/models/{next(iter(files))}"


def remote_of(data, sizes):
    def request(start, memory):
        sizes.append(len(memory))
        memory[:] = data[start : start + len(memory)]
        (done := Future()).set_result(None)
        return done

    return remote.Remote("", len(data), request, 1)


def layers(count, size):
    return {
        f"layer{n}.{part}": np.full(length, n, np.float32)
        for n in range(count)
        for part, length in (("w", size), ("b", 64))
    }


@pytest.mark.parametrize("form", FACTORIES)
def test_listing_fetches_headers_and_loading_each_byte_once(form, server, tmp_path):
    url = served(server, tmp_path, files := files_of(form, LARGE))
    size, expected = sum(map(len, files.values())), contents(tensorio.load(files))
    with tensorio.open(url) as model:
        assert (list(model), model.files) == (list(expected), list(files))
        assert sum(server.sizes) < 0.02 * size
        assert len(server.requests) <= MOST_REQUESTS.get(form, 12)
        assert contents(model) == expected
    for job in (tensorio.load, tensorio.check, lambda url: tensorio.convert(url, tmp_path / "out.safetensors")):
        server.reset()
        job(url)
        assert sum(server.sizes) < 1.05 * size, job
    assert contents(tensorio.load(url)) == expected and tensorio.check(url).ok
    assert tensorio.diff(url, tmp_path / "out.safetensors").same


def test_a_large_vocabulary_takes_few_requests(server, tmp_path):
    tokens = [f"token{n}" for n in range(150_000)]
    tensorio.save(tmp_path / "m.gguf", {"w": np.zeros(40_000_000, np.float32)}, {"tokenizer.ggml.tokens": tokens})
    with tensorio.open(f"{server.url}/m.gguf") as model:
        assert list(model.metadata["tokenizer.ggml.tokens"]) == tokens
    assert len(server.requests) <= 6 and sum(server.sizes) < 0.02 * 160e6


@pytest.mark.parametrize("entry", ["m.safetensors", "m.gguf", "m.npz", "m.pt"])
def test_neighbours_are_fetched_together_and_nothing_else(entry, server, tmp_path):
    tensorio.save(tmp_path / entry, arrays := layers(200, 50_000) | {"x.embed": LARGE["a"]})
    url = f"{server.url}/{entry}"
    assert contents(tensorio.load(url)) == contents(arrays)
    assert len(server.requests) < 20 or entry == "m.npz"  # whose headers lie between its arrays
    server.reset()
    tensorio.convert(url, tmp_path / "out.safetensors", include="*.embed*")
    assert contents(tensorio.load(tmp_path / "out.safetensors")) == contents({"x.embed": LARGE["a"]})
    assert sum(server.sizes) < LARGE["a"].nbytes + 0.02 * 44e6


@pytest.mark.parametrize("form", ["npz", "torch"])
def test_a_checksum_has_no_member_fetched_twice_or_for_its_first_values(form, server, tmp_path):
    url = served(server, tmp_path, files := files_of(form, LARGE))
    size = sum(map(len, files.values()))
    assert f"{LARGE['c'][0, 0]:.7g}" in tensorio.docs.explain(url).text()
    assert sum(server.sizes) < 0.02 * size
    assert tensorio.diff(url, LARGE).same and sum(server.sizes) < 1.05 * size


@pytest.mark.parametrize(("form", "most"), [("torch", 2), ("npz", 12), ("onnx", 12), ("tflite", 12)])
def test_small_tensors_between_large_ones_take_no_request(form, most, server, tmp_path):
    arrays = {f"{n}.{size}": np.ones(size, np.float32) for n in range(10) for size in (400_000, 700, 800)}
    assert list(tensorio.open(served(server, tmp_path, files_of(form, arrays)))) == list(arrays)
    assert len(server.requests) <= most and sum(server.sizes) < 0.02 * 16e6


def test_a_cut_archive_whose_members_state_no_sizes_is_fetched_once(server, tmp_path, monkeypatch):
    monkeypatch.setattr(remote.Remote, "most_kept", 1 << 20)
    torch = pytest.importorskip("torch")
    torch.save({name: torch.ones(3_000_000) for name in "abcd"}, tmp_path / "m.pt")
    os.truncate(tmp_path / "m.pt", 42_000_000)
    with pytest.raises(tensorio.FormatError, match="first tensor lost is 'd'") as caught:
        tensorio.open(f"{server.url}/m.pt")
    assert caught.value.kind == "truncated" and sum(server.sizes) < 2 * 42e6


def test_reading_backwards_takes_ever_larger_steps():
    data, asked = bytes(range(256)) * 400_000, []
    file = remote_of(data, asked)
    for start in range(5_000_000, 4_000_000, -999):
        assert file.read(start, start + 50) == data[start : start + 50]
    assert len(asked) < 10


def test_tensors_that_are_used_out_of_order_are_fetched_once(monkeypatch):
    for name in ("_CHUNK", "_BATCH", "_GAP"):
        monkeypatch.setattr(remote, name, getattr(remote, name) >> 10)
    data, sizes, rng = os.urandom(1 << 20), [], np.random.default_rng(0)
    file = remote_of(data, sizes)
    starts = rng.permutation(range(0, len(data), 4096)).tolist()
    with remote.scheduled([file.data[start : start + 4096] for start in starts], None, small_first=False):
        for start in starts:
            file.fill(start, memory := np.empty(4096, np.uint8))
            assert memory.tobytes() == data[start : start + 4096]
    assert sum(sizes) == len(data)


def test_memory_is_bounded_and_progress_is_told(server, tmp_path):
    tensorio.save(tmp_path / "m.safetensors", dict.fromkeys("abcdefgh", np.ones(10_000_000, np.float32)))
    steps = []
    tracemalloc.start()
    assert tensorio.check(f"{server.url}/m.safetensors", progress=lambda *step: steps.append(step)).ok
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 160e6 and len(steps) > 10 and max(steps)[0] == pytest.approx(320e6, rel=0.01)


@pytest.mark.parametrize("side", [24, 1300])
@pytest.mark.parametrize("form", ["safetensors", "tfjs-sharded"])
def test_a_server_that_ignores_ranges(form, side, server, tmp_path):
    server.ranges = False
    assert contents(tensorio.load(served(server, tmp_path, files_of(form, weights(side))))) == contents(weights(side))


def test_a_server_that_stops_heeding_ranges(server, tmp_path):
    model = tensorio.open(served(server, tmp_path, files_of("safetensors", LARGE)))
    server.ranges = False
    assert contents(model) == contents(LARGE)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (404, "no such file"),
        (401, "credentials"),
        (503, "503"),
        ("login", "HTML"),
        ("drop", "dropped"),
        ("drop with no length", "dropped"),
    ],
)
def test_each_failure_is_named_and_no_secret_is_shown(fault, cause, server, tmp_path, cli):
    url = served(server, tmp_path, files_of("safetensors", LARGE)).replace("//", "//me:SECRET@") + "?sig=SECRET"
    model = tensorio.open(url)
    server.fault = fault
    for use in (lambda: model["b"], lambda: tensorio.open(url), lambda: tensorio.load(model)):
        with pytest.raises(tensorio.FormatError, match=cause) as caught:
            use()
        assert "SECRET" not in "".join(traceback.format_exception(caught.value)[-1:]) + repr(caught.value.__context__)
    for command in ("check", "inspect", "explain"):
        result = cli(command, url)
        assert result.code and "SECRET" not in result.out + result.err


def test_no_report_or_page_shows_a_secret(server, tmp_path, cli):
    server.token = "sig=SECRET"
    url = served(server, tmp_path, files_of("tfjs-sharded")) + "?sig=SECRET"
    commands = [["check", url, "--json"], ["inspect", url], ["diff", url, url], ["explain", url, "--html", "-"]]
    for result in (cli(*command) for command in commands):
        assert result.code == 0 and "SECRET" not in result.out + result.err
    assert "SECRET" not in repr(tensorio.open(url)) + repr(tensorio.check(url))


def test_storage_options_are_passed_on(server, tmp_path):
    server.token, options = "Bearer abc", {"storage_options": {"headers": {"Authorization": "Bearer abc"}}}
    url = served(server, tmp_path, files_of("safetensors-sharded"))
    assert [finding.kind for finding in tensorio.check(url).findings] == ["unreadable"]
    assert tensorio.check(url, **options).ok and tensorio.diff(url, weights(), **options).same
    tensorio.convert(url, tmp_path / "m.npz", **options)
    model = pickle.loads(data := pickle.dumps(tensorio.open(url, **options)))
    assert len(data) < 1000 and contents(model) == contents(tensorio.load(tmp_path / "m.npz"))


def test_a_file_that_changes_between_requests(server, tmp_path):
    model = tensorio.open(served(server, tmp_path, files_of("safetensors", LARGE)))
    served(server, tmp_path, files_of("safetensors", weights(900, seed=1)))
    with pytest.raises(tensorio.FormatError, match="has changed"):
        model["b"]


@pytest.mark.parametrize(
    "name", ["../s.safetensors", "/s.safetensors", "%2e%2e/s.safetensors", "..\\s.safetensors", "{url}"]
)
def test_a_name_in_a_model_leads_nowhere_else(name, server, tmp_path):
    tensorio.save(tmp_path / "s.safetensors", {"b": [1]})
    index = json.dumps({"weight_map": {"b": name.format(url=f"{server.url}/s.safetensors")}}).encode()
    with pytest.raises(tensorio.FormatError):
        tensorio.open(served(server, tmp_path, {"m.index.json": index}), root=tmp_path)
    assert all(path.startswith("/models/") and "/../" not in path for path in server.requests)
    server.reset()
    with pytest.raises(tensorio.FormatError):
        tensorio.open(tmp_path / "models" / "m.index.json")
    assert not server.requests


def test_a_folder_and_odd_names(server, tmp_path):
    tensorio.save(tmp_path / "all" / "é #1" / "a b%.index.json", weights(), shard_size=1)
    write_files(tmp_path / "all", {"README.md": b"# Models", "old/m.gguf": files_of("gguf")["model.gguf"][:-9]})
    for url in (f"{server.url}/all/", f"{server.url}/all"):
        report = tensorio.check(url)
        assert ([(f.kind, f.file) for f in report.findings], report.tensors) == (
            [("truncated", f"{server.url}/all/old/m.gguf")],
            3,
        )
    assert tensorio.check(url, exclude="old/*").ok
    assert contents(tensorio.load(f"{server.url}/all/%C3%A9%20%231/")) == contents(weights())


def test_outputs_stay_local(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tensorio.Error, match="local path"):
        tensorio.save(f"{server.url}/m.npz", weights())
    assert not os.listdir()


def test_other_file_systems(tmp_path):
    import shutil

    write_files(tmp_path / "m", files_of("ncnn"))
    archive = shutil.make_archive(tmp_path / "m", "zip", tmp_path / "m")
    expected = contents(tensorio.load(tmp_path / "m"))
    for url in (f"zip://model.param::{archive}", (tmp_path / "m" / "model.param").as_uri()):
        assert contents(tensorio.load(url)) == expected


@pytest.fixture(scope="module")
def bucket():
    s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")
    server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = {
        "key": "key",
        "secret": "SECRET",
        "endpoint_url": "http://127.0.0.1:{1}".format(*server.get_host_and_port()),
    }
    store = s3fs.S3FileSystem(**options)
    store.mkdir("models")
    yield store, {"storage_options": options}
    server.stop()


@pytest.mark.parametrize("form", [*SEVERAL_FILES, *(form for form in NAMED_TENSORS if form in MOST_REQUESTS)])
def test_s3(form, bucket):
    store, options = bucket
    files = files_of(form, weights(300))
    store.pipe({f"models/{form}/{name}": data for name, data in files.items()})
    for url in (f"s3://models/{form}/{next(iter(files))}", f"s3://models/{form}"):
        assert contents(tensorio.load(url, **options)) == contents(tensorio.load(files))
        assert tensorio.check(url, **options).tensors == 3


def test_s3_failures(bucket):
    store, options = bucket
    store.pipe("models/m.safetensors", files_of("safetensors", LARGE)["model.safetensors"])
    model = tensorio.open("s3://models/m.safetensors", **options)
    store.pipe("models/m.safetensors", files_of("safetensors", weights(900, seed=1))["model.safetensors"])
    with pytest.raises(tensorio.FormatError, match="has changed"):
        model["b"]
    with pytest.raises(FileNotFoundError, match=r"s3://models/none\.gguf: "):
        tensorio.open("s3://models/none.gguf?sig=SECRET", **options)


@pytest.mark.slow
def test_a_model_on_the_hub():
    hub, reference = pytest.importorskip("huggingface_hub"), pytest.importorskip("safetensors")
    repository = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        path = hub.hf_hub_download(repository, "model.safetensors")
    except Exception:
        missing("the Hugging Face Hub")
    name = "encoder.layer.3.output.dense.weight"
    with reference.safe_open(path, "np") as file, tensorio.open(f"hf://{repository}/model.safetensors") as model:
        assert sorted(model) == sorted(file.keys()) and np.array_equal(model[name], file.get_tensor(name))


def test_what_is_shown_of_a_url():
    assert paths.shown("https://me:p/w@host/a%20b.onnx?name*=UTF-8''a&sig=2") == "https://host/a%20b.onnx"
    assert paths.shown("https://host:8080/@scope/a.onnx") == "https://host:8080/@scope/a.onnx"
    assert paths.shown("hf://org/model@main/a.gguf") == "hf://org/model@main/a.gguf"
    assert paths.shown("https://me:pw@host/a.onnx?user=a@b&sig=2") == "https://host/a.onnx"
    assert paths.shown("http://[::1]:80/a.onnx?user=a@b&sig=2") == "http://[::1]:80/a.onnx"
    assert paths.shown("zip://a::https://host:80?user=a@b&sig=2") == "zip://a::https://host:80"
