import pytest

import tensorio
from tests.support import contents, write_files
from tests.support.small_models import files_of, weights

distributed = pytest.importorskip("distributed")


def test_models_reports_and_errors_cross_a_cluster(tmp_path):
    files = files_of("safetensors")
    good = write_files(tmp_path / "good", files)
    cut = write_files(tmp_path / "cut", {name: data[:-9] for name, data in files.items()})
    local = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        reports = client.gather(client.map(tensorio.check, [good, cut]))
        assert reports == [tensorio.check(good), tensorio.check(cut)] and [r.ok for r in reports] == [True, False]
        assert contents(client.submit(tensorio.open, good).result()) == contents(weights())
        assert client.submit(tensorio.diff, tensorio.open(good), weights()).result().same
        with pytest.raises(tensorio.FormatError) as caught:
            client.submit(tensorio.load, cut).result()
        assert (caught.value.kind, caught.value.missing, caught.value.tensor) == ("truncated", 9, "c")
