import pytest


@pytest.fixture
def path(tmp_path):
    from tests.formats.gguf.support import KEYS, MIXED, written

    return written(tmp_path / "model.gguf", MIXED, KEYS)


@pytest.fixture
def parts(tmp_path):
    from tests.formats.gguf.support import KEYS, MIXED, written

    written(tmp_path / "m.gguf", MIXED, KEYS, split_max_tensors=2, small_first_shard=True)
    return sorted(tmp_path.iterdir())
