"""URLs as servers behave: slow, silent, busy, redirecting, or speaking another protocol. All run on loopback."""

import asyncio
import gc
import logging
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import numpy as np
import pytest

import tensorio
from tensorio.files import stores
from tensorio.host import threads
from tests.support import contents, write_files
from tests.support.small_models import files_of, weights
from tests.support.web_server import Hub, WebServer

pytest.importorskip("fsspec")
pytest.importorskip("tenacity")
aiohttp = pytest.importorskip("aiohttp")

ARRAYS = weights(400)
EXPECTED = contents(ARRAYS)
SIGNED = "key=a%2Fb%3D%7e&sig=SECRET%2B"
INDEX = "m.safetensors.index.json"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "_FIRST_PAUSE", 0.001)
    tensorio.save(tmp_path / "m.safetensors", ARRAYS)
    with WebServer(tmp_path) as server:
        server.model = f"{server.url}/m.safetensors"
        yield server


def test_silence_times_out_and_a_slow_download_does_not(server, monkeypatch):
    monkeypatch.setattr(stores, "_SILENCE", 0.5)
    model = tensorio.open(server.model)
    server.pause = 0.08
    assert np.array_equal(model["b"], ARRAYS["b"])
    server.fault = "stall"
    with pytest.raises(tensorio.FormatError, match=r"m\.safetensors: timed out: the server has stopped sending"):
        model["c"]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
@pytest.mark.parametrize(("name", "number"), [(INDEX, signal.SIGINT), ("m.safetensors", signal.SIGTERM)])
def test_a_stalled_command_can_be_stopped(name, number, server, tmp_path):
    tensorio.save(tmp_path / INDEX, ARRAYS, shard_size=1)
    tensorio.save(tmp_path / "m.safetensors", dict.fromkeys("abcd", np.ones(3_000_000, np.float32)))
    server.redirect = lambda _: setattr(server, "fault", "stall" if len(server.requests) > 1 else None)
    # A job in the background inherits an ignored SIGINT.
    code = "import signal, tensorio.cli; signal.signal(2, signal.default_int_handler); exit(tensorio.cli.main())"
    with subprocess.Popen([sys.executable, "-c", code, "check", f"{server.url}/{name}"]) as process:
        try:
            assert server.stalled.wait(30)
            time.sleep(0.2)
            process.send_signal(number)
            assert process.wait(10) == 128 + number
        finally:
            process.kill()


@pytest.mark.parametrize("answered", [0, 1])
def test_cancelling_a_stalled_load_leaves_the_event_loop_running(answered, server):
    server.redirect = lambda _: setattr(server, "fault", "stall" if len(server.requests) > answered else None)

    async def main():
        task = asyncio.create_task(tensorio.load_async(server.model))
        assert await asyncio.to_thread(server.stalled.wait, 10)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    start, before = time.monotonic(), set(threading.enumerate())
    asyncio.run(main())
    for thread in set(threading.enumerate()) - before:
        if thread.name.endswith("(run)"):  # the thread that was waiting for the server
            thread.join(20)
    assert time.monotonic() - start < 20  # the server would have been silent for a minute


def test_the_answer_to_a_cancelled_request_goes_to_no_other(server, tmp_path):
    tensorio.save(tmp_path / "other.safetensors", other := {"x": np.arange(5.0)})
    model, asked = tensorio.open(server.model), threading.Event()  # on this thread, whose connections come next

    def answer_late(path):
        if path == "/m.safetensors":
            asked.set()
            time.sleep(1)

    server.redirect = answer_late
    reading = threads.started(lambda: model["b"])
    assert asked.wait(30)
    reading.cancel()
    time.sleep(0.3)  # for the connection to be given up
    assert contents(tensorio.load(f"{server.url}/other.safetensors")) == contents(other)


@pytest.mark.parametrize("name", ["a b.safetensors", "é.safetensors", "a::b.safetensors"])
def test_a_signed_query_keeps_its_spelling(name, server, tmp_path):
    shutil.copy(tmp_path / "m.safetensors", tmp_path / name.replace(":", "_"))
    server.token = SIGNED
    server.redirect = lambda path: "::" in path and path.replace(":", "_")
    assert contents(tensorio.load(f"{server.url}/{name}?{SIGNED}")) == EXPECTED


@pytest.mark.filterwarnings("ignore:BasicAuth")
@pytest.mark.parametrize("how", ["url", "header", "auth"])
def test_a_redirect_keeps_its_signature_and_takes_no_secret_to_another_host(how, server, tmp_path):
    url, options = f"{server.model}?mine=PRIVATE", {"headers": {"X-Key": "PRIVATE", "Cookie": "id=PRIVATE"}}
    if how == "url":
        url = url.replace("//", "//me:PRIVATE@")
    elif how == "header":
        options["headers"]["Authorization"] = "PRIVATE"
    else:
        options["client_kwargs"] = {"auth": aiohttp.BasicAuth("me", "PRIVATE"), "headers": {"X-Other": "PRIVATE"}}
    with WebServer(tmp_path) as other:
        other.token = SIGNED
        server.redirect = lambda path: f"{other.url}/m.safetensors?{SIGNED}" if path == "/moved" else "/moved"
        assert contents(tensorio.load(url, storage_options=options)) == EXPECTED
    assert all(headers["X-Key"] and headers["Authorization"] for headers in server.headers)
    assert all(headers["Range"] and not headers["Authorization"] for headers in other.headers)
    assert "PRIVATE" not in "".join(map(str, other.headers + other.requests))


def test_a_busy_server_is_asked_again(server, tmp_path):
    model = tensorio.open(server.model)
    server.answers = [(429, {}), (503, {"Retry-After": "soon"}), (502, {})]
    assert contents(model) == EXPECTED
    server.answers = [(503, {})]
    assert tensorio.check(f"{server.url}/").tensors == 3


def test_a_dropped_download_is_asked_for_again(server):
    server.redirect = lambda _: setattr(server, "fault", "drop" if len(server.requests) in (1, 3) else None)
    assert contents(tensorio.load(server.model)) == EXPECTED


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(as_date, server):
    until = int(time.time()) + 2 if as_date else time.time() + 1
    server.answers = [(429, {"Retry-After": formatdate(until, usegmt=True) if as_date else "1"})]
    tensorio.open(server.model)
    assert time.time() > until - 0.05


@pytest.mark.parametrize(("status", "headers", "count"), [(503, {}, 5), (429, {"Retry-After": 3600}, 1), (400, {}, 1)])
def test_retries_end(status, headers, count, server):
    server.answers = [(status, headers)] * 9
    with pytest.raises(tensorio.FormatError, match=f"HTTP {status}"):
        tensorio.open(server.model)
    assert len(server.requests) == count


def test_ipv6(tmp_path):
    tensorio.save(tmp_path / "m" / INDEX, ARRAYS, shard_size=1)
    try:
        server = WebServer(tmp_path, "::1")
    except OSError:
        pytest.skip("no IPv6")
    with server:
        assert contents(tensorio.load(f"{server.url}/m/")) == EXPECTED


@pytest.mark.parametrize("cache", ["blockcache", "simplecache", "filecache"])
def test_caches(cache, server, tmp_path):
    tensorio.save(tmp_path / "a b" / INDEX, ARRAYS, shard_size=1)
    server.token, options = SIGNED, {cache: {"cache_storage": str(tmp_path / "cache")}}
    url = f"{cache}::{server.url}/a b/{INDEX}?{SIGNED}"
    assert contents(tensorio.load(url, storage_options=options)) == EXPECTED
    gc.collect()  # a block cache notes what it has when its file is closed
    server.reset()
    assert contents(tensorio.load(url, storage_options=options)) == EXPECTED
    assert not server.sizes


def test_local(tmp_path):
    tensorio.save(tmp_path / INDEX, ARRAYS, shard_size=1)
    for name in (INDEX, ""):
        assert contents(tensorio.load(f"local://{tmp_path.as_posix()}/{name}")) == EXPECTED


@pytest.fixture
def ftp(tmp_path):
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, handlers, ioloop, servers

    class Handler(handlers.FTPHandler):
        authorizer, auth_failed_timeout = authorizers.DummyAuthorizer(), 0

    Handler.authorizer.add_user("me", "SECRET", str(tmp_path))
    logging.getLogger("pyftpdlib").addHandler(logging.NullHandler())
    server, done = servers.FTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop()), threading.Event()

    def serve():
        while not done.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    yield f"ftp://me:SECRET@127.0.0.1:{server.address[1]}"
    done.set()
    thread.join()


def test_ftp(ftp, tmp_path):
    tensorio.save(tmp_path / "m" / INDEX, ARRAYS, shard_size=1)
    tensorio.save(tmp_path / "m.npz", ARRAYS)
    models = [tensorio.open(f"{ftp}/{name}") for name in ("m", f"m/{INDEX}", "m.npz")]
    with ThreadPoolExecutor(6) as pool:
        assert [contents(arrays) for arrays in pool.map(tensorio.load, models * 2)] == [EXPECTED] * 6
    model = tensorio.open(f"{ftp}/m.npz")
    tensorio.save(tmp_path / "m.npz", weights(401))
    for use, cause in [
        (lambda: model["b"], "has changed"),
        (lambda: tensorio.open(f"{ftp}/none.npz"), "no such file"),
        (lambda: tensorio.open(f"{ftp}/m.npz".replace("SECRET", "SECRET2")), "530"),
    ]:
        with pytest.raises(tensorio.Error, match=cause) as caught:
            use()
        assert "SECRET" not in str(caught.value)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("scheme", ["http", "ftp", "zip"])
def test_a_model_in_forked_workers(scheme, server, tmp_path, request, monkeypatch):
    monkeypatch.setattr(stores, "_SILENCE", 5.0)
    url = server.model
    if scheme == "ftp":
        url = f"{request.getfixturevalue('ftp')}/m.safetensors"
    elif scheme == "zip":
        url = f"zip://m.safetensors::{shutil.make_archive(tmp_path / 'm', 'zip', tmp_path, 'm.safetensors')}"
    model = tensorio.open(url)
    workers = [
        multiprocessing.get_context("fork").Process(target=lambda: sys.exit(contents(model) != EXPECTED), daemon=True)
        for _ in range(3)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(30)
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert contents(model) == EXPECTED


@pytest.fixture
def hub(tmp_path):
    pytest.importorskip("huggingface_hub")
    for commit, seed in (("a" * 40, 0), ("b" * 40, 1)):
        write_files(tmp_path / commit / "sub", files_of("safetensors-sharded", weights(400, seed=seed)))
    with WebServer(tmp_path) as storage, Hub(tmp_path, storage, "a" * 40) as hub:
        storage.token, hub.options = SIGNED, {"storage_options": {"endpoint": hub.url, "token": "PRIVATE"}}
        yield hub


def test_the_hub_is_read_at_one_commit_with_few_calls_of_its_api(hub):
    url = f"hf://org/model/sub/{next(iter(files_of('safetensors-sharded')))}"
    model = tensorio.open(url, **hub.options)
    hub.head = "b" * 40
    assert contents(model) == EXPECTED
    assert sum(path.startswith("/api/") for path in hub.requests) == 1
    assert all(headers["Authorization"] == "Bearer PRIVATE" for headers in hub.headers)
    assert "PRIVATE" not in "".join(map(str, hub.storage.headers))
    assert contents(tensorio.load(url, **hub.options)) == contents(weights(400, seed=1))
    assert contents(tensorio.load(f"hf://org/model@{'a' * 40}/sub", **hub.options)) == EXPECTED
    assert tensorio.check("hf://org/model", **hub.options).tensors == 3


def test_a_busy_hub_is_asked_again(hub):
    hub.answers, start = [(429, {"Retry-After": 1})], time.monotonic()
    assert contents(tensorio.load("hf://org/model/sub/", **hub.options)) == EXPECTED
    assert time.monotonic() - start > 0.95


def test_a_missing_package_names_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "tenacity", None)
    with pytest.raises(tensorio.Error, match=r"tensorio-formats\[remote\]"):
        tensorio.open(server.model)


@pytest.mark.parametrize("place", ["org/model/none.gguf", "org/model@none/m.gguf", "org/none/m.gguf"])
def test_what_the_hub_lacks_is_named_as_the_user_did(place, hub):
    with pytest.raises(FileNotFoundError, match=f"hf://{place}: no such file"):
        tensorio.open(f"hf://{place}", **hub.options)
