"""Models over HTTP.

The server is another process on loopback, and adds 20 ms to each request.
"""

import subprocess
import sys
from urllib.request import urlopen

import fsspec

import tensorio
from benchmarks.harness import Case, weights

SERVER = """if True:
    import sys
    from tests.support.web_server import WebServer
    with WebServer(sys.argv[1]) as server:
        server.delay = 0.02
        print(server.url, flush=True)
        sys.stdin.read()
"""


def cases(folder):
    layers = {f"{n}.{rows}": weights((rows, 768), n) for n in range(12) for rows in (1, 768, 2304, 3072)}
    tensorio.save(folder / "model.safetensors", layers)
    shards = {f"t{n}": weights((1000, 1000), n) for n in range(50)}
    tensorio.save(folder / "shards.safetensors.index.json", shards, shard_size=1)
    command = [sys.executable, "-c", SERVER, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        base = server.stdout.readline().strip()
        model, index = f"{base}/model.safetensors", f"{base}/shards.safetensors.index.json"
        yield Case("50 shards: list", lambda: tensorio.open(index), {}, "under 1 s")
        web = fsspec.filesystem("http")
        peers = {"plain download": lambda: urlopen(model).read(), "fsspec": lambda: web.cat_file(model)}
        yield Case("226 MB: load", lambda: tensorio.load(model), peers, "0.8x")
