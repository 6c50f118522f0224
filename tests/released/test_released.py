"""What release 0.1.0 wrote still opens. The folder beside this file is its output, unchanged.

Each model holds `a`, 0 to 5, and unless it has room for one tensor only, `b`, -2 to 1. The save in `interrupted` was
of those values over zeros, and was killed between two renames.
"""

import shutil
from pathlib import Path

import pytest

import tensorio
from tensorio.ops.checking import planned
from tests.support import snapshot

WRITTEN = Path(__file__).parent / "0.1.0"
VALUES = [[0, 1, 2, 3, 4, 5], [-2, -1, 0, 1]]


def values_of(source):
    return [array.ravel().tolist() for array in tensorio.load(source).values()]


def test_its_models_open_and_are_saved_unchanged():
    entries, stored = planned([WRITTEN / "saved"]).models, {}
    for entry in entries:
        assert values_of(entry) == VALUES[: 1 if entry.endswith((".npy", ".pfm")) else 2]
        stored |= tensorio.open(entry).to_bytes()
    assert len(entries) == 12 and stored == snapshot(WRITTEN / "saved")


def test_its_interrupted_save_is_finished(tmp_path):
    path = shutil.copytree(WRITTEN / "interrupted", tmp_path / "model") / "m.safetensors.index.json"
    with pytest.raises(tensorio.FormatError, match="tensorio recover"):
        tensorio.open(path)
    assert tensorio.recover(path)
    assert values_of(path) == VALUES and sorted(tensorio.open(path).files) == list(snapshot(path.parent))
