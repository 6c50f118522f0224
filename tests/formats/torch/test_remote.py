import pytest

import tensorio
from tests.formats.torch.reference import both_layouts, flattened, torch
from tests.support import contents
from tests.support.web_server import WebServer

pytest.importorskip("fsspec")


@both_layouts
def test_hundreds_of_tensors_are_listed_in_a_few_requests(layout, tmp_path):
    value = {f"layer.{n}.w": torch.rand(20_000 * (n % 3)) for n in range(600)}
    torch.save(value, path := tmp_path / "a.pt", **layout)
    with WebServer(tmp_path) as server, tensorio.open(f"{server.url}/a.pt") as model:
        assert len(server.requests) <= 6 and sum(server.sizes) < 0.02 * path.stat().st_size
        server.reset()
        assert model["layer.299.w"].tobytes() == value["layer.299.w"].numpy().tobytes()
        assert server.sizes == [160_000]
        assert contents(tensorio.load(model)) == flattened(value)
        assert tensorio.check(model).ok
