"""`explain` on large and remote files, and on long lists."""

import gc
import io
import os
import re
import struct
import threading
import tracemalloc
import zipfile
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import construct as c
import numpy as np
import pytest

from tensorio import docs
from tensorio.docs.explaining import explanation
from tensorio.schemas import fields
from tests.docs.spans import assert_tiles, gguf_with_lists, page_model, safetensors, vectors
from tests.support import small_models, write_files


def sparse(path, head, size):
    with open(path, "wb") as file:
        file.write(head)
        file.truncate(len(head) + size)
    return path


def peak_of(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("missing", [0, 1000])
def test_a_huge_tensor_is_not_read(tmp_path, missing):
    size = 5 << 30
    head = safetensors({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}, b"")
    path = sparse(tmp_path / "big.safetensors", head, size - missing)
    with open(path, "r+b") as file:  # or the search for a cause would follow the zeros back to the header
        file.seek(-8, os.SEEK_END)
        file.write(b"\1")

    def job():
        spans = docs.explain(path)
        assert spans[-1].size == size - missing and spans.at(size // 2).kind == ("fault" if missing else "tensor")
        assert len(spans.text()) < 3000 and len(spans.html()) < 50_000
        data = spans.files[path.name]
        assert (data[: len(head)], data[-1]) == (head, 0)

    assert peak_of(job) < (100 if missing else 20) << 20


def test_a_payload_after_its_length_is_not_read(tmp_path):
    path = sparse(tmp_path / "big.bin", struct.pack("<Q", 4 << 30), 4 << 30)
    schema = c.Struct("body" / c.Prefixed(c.Int64ul, c.Struct("values" / fields.View())))
    found = []
    assert peak_of(lambda: found.extend(docs.explain(path, schema=schema))) < 20 << 20
    assert [(span.path, span.size) for span in found] == [("body.length", 8), ("body.values", 4 << 30)]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors as Linux lists them")
@pytest.mark.parametrize("missing", [0, 1000])
def test_the_file_goes_with_the_explanation(tmp_path, missing):
    data = small_models.files_of("gguf", small_models.weights(300))["model.gguf"]
    path = write_files(tmp_path, {"model.gguf": data[: len(data) - missing]})
    gc.collect()
    gc.disable()
    try:
        before = len(os.listdir("/proc/self/fd"))
        assert docs.explain(path).html()
        assert len(os.listdir("/proc/self/fd")) == before
    finally:
        gc.enable()


def test_output_is_small_for_a_large_vocabulary():
    data = gguf_with_lists(100_000)
    spans = docs.explain(data)
    assert_tiles(spans, {"<memory>": data})
    assert "[0, 1, 2, 3, 4, 5, 6, 7, ... 100,000 in all]" in spans.text()
    assert len(spans.text()) < 5000 and len(spans.html()) < 1_000_000


def test_long_lists_are_folded_but_not_their_fault():
    data = vectors(*(f"t{n}" for n in range(1100)))
    text = (spans := docs.explain(data)).text()
    assert text.count("\n") < 800 and "tensor t0 " in text and "tensor t1099 " not in text
    hidden = 1100 - text.count("tensor t")
    assert f"data.(more): {4 * hidden:,} bytes not shown, with {hidden:,} tensors" in text
    assert "tensor t1099 " in spans.text(everything=True)
    wrong = docs.explain(data.replace(b'"t1050": {"dtype": "U8"', b'"t1050": {"dtype": "Q8"')).text()
    assert wrong.count("\n") < 800 and "header.t1050.dtype <-- FAULT" in wrong


@pytest.mark.parametrize("form", ["gguf", "onnx", "safetensors", "tfjs"])
def test_a_page_has_every_tensor_but_only_all_has_every_field(form, monkeypatch):
    monkeypatch.setattr(explanation, "_MOST_ITEMS", 20)
    names = [f"tensor{n}x" for n in range(50)]
    files = small_models.files_of(form, dict.fromkeys(names, np.ones(2, "f4")))
    entry = next(iter(files.values()))
    spans = docs.explain(files)
    pages = [spans.html(everything) for everything in (True, False)]
    whole, short = map(page_model, pages)
    assert {row[0] for row in short["tensors"]} == set(names)
    assert "folded" in short["texts"] and "folded" not in whole["texts"]
    for model in (short, whole):
        assert sum(row[0] for row in model["files"][0]["spans"]) == len(entry)
    # A byte in the part that the page passes over.
    offset = entry.index(max(names, key=lambda name: entry.index(name.encode())).encode())
    assert docs.explain(files).at(offset)[:4] == next(span for span in docs.explain(files) if span.stop > offset)[:4]


def test_items_that_are_passed_over_still_give_their_values():
    schema = c.Struct("sizes" / c.Byte[3000], "data" / c.Bytes(c.sum_(c.this.sizes)), "end" / c.Byte)
    text = docs.explain(b"\2" * 3000 + bytes(6000) + b"\7", schema=schema).text()
    assert "sizes.(more)" in text and "end = 7" in text


@pytest.fixture
def served():
    """Serves one file, by ranges, to whoever has the token. Gives its address, and the sizes that were sent."""
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    state, sent = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if "token-123" not in f"{self.headers['Authorization']}{self.path}" and "Basic" not in str(self.headers):
                return self.send_error(403)
            data = state["data"]
            first, last = re.findall(r"\d+", self.headers["Range"] or f"0-{len(data) - 1}")
            part = data[int(first) : int(last) + 1]
            self.send_response(206 if self.headers["Range"] else 200)
            self.send_header("Content-Length", str(len(part)))
            self.send_header("Content-Range", f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}")
            self.send_header("Accept-Ranges", "bytes")
            self.end_headers()
            if self.command == "GET":
                sent.append(len(part))
                self.wfile.write(part)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    def serve(data):
        state["data"] = data
        return f"127.0.0.1:{server.server_port}/model.safetensors", sent

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield serve
        server.shutdown()


@pytest.mark.parametrize("missing", [0, 1000])
def test_a_url_is_read_in_small_parts_and_its_credentials_stay_out(served, missing):
    data = small_models.files_of("safetensors", small_models.weights(1000))["model.safetensors"]
    address, sent = served(data[: len(data) - missing])
    for url, options in [
        (f"http://{address}", {"headers": {"Authorization": "Bearer token-123"}}),
        (f"http://{address}?signature=token-123", None),
        (f"http://user:token-123@{address}", None),
    ]:
        spans = docs.explain(url, storage_options=options)
        shown = spans.text() + spans.html() + repr(spans) + repr(list(spans)) + str(spans.error)
        assert "tensor a = float32 [1000, 1000]: " in shown and ("FAULT" in shown) == bool(missing)
        assert "token-123" not in shown and b64encode(b"user:token-123").decode() not in shown
    assert missing or sum(sent) < 3 * 0.02 * len(data)


def test_a_long_directory_is_folded_but_each_byte_can_be_asked_for(monkeypatch):
    files = small_models.files_of("torch", dict.fromkeys(map(str, range(510)), np.ones(2, np.float32)))
    monkeypatch.setattr(explanation, "_MOST_ITEMS", 5)
    spans, data = docs.explain(files), files["model.pt"]
    assert "directory[1].name = 'archive/byteorder'" in spans.text() and "end.entries = 513" in spans.text()
    last = zipfile.ZipFile(io.BytesIO(data)).namelist()[-1].encode()
    assert docs.explain(files).at(data.rindex(last)).path == "directory[512].name"
