"""What earlier releases wrote still opens. The folders beside this file are their output, unchanged.

Each model holds `a`, 0 to 5, and unless it has room for one tensor only, `b`, -2 to 1. The save in `interrupted` was
of those values over zeros, and was killed between two renames.
"""

import json
import shutil
from pathlib import Path

import pytest

import tensorio
from tensorio.ops.checking import planned
from tests.fuzz.test_runner import toy
from tests.support import snapshot

WRITTEN = Path(__file__).parent
VALUES = [[0, 1, 2, 3, 4, 5], [-2, -1, 0, 1]]


def values_of(source):
    return [array.ravel().tolist() for array in tensorio.load(source).values()]


@pytest.mark.parametrize("release, count", [("0.1.0", 12), ("0.2.0", 7)])
def test_its_models_open_and_are_saved_unchanged(release, count):
    entries, stored = planned([WRITTEN / release / "saved"]).models, {}
    for entry in entries:
        assert values_of(entry) == VALUES[: 1 if entry.endswith((".npy", ".pfm")) else 2]
        stored |= tensorio.open(entry).to_bytes()
    assert len(entries) == count and stored == snapshot(WRITTEN / release / "saved")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_its_interrupted_save_is_finished(release, tmp_path):
    path = shutil.copytree(WRITTEN / release / "interrupted", tmp_path / "model") / "m.safetensors.index.json"
    with pytest.raises(tensorio.FormatError, match="tensorio recover"):
        tensorio.open(path)
    assert tensorio.recover(path)
    assert values_of(path) == VALUES and sorted(tensorio.open(path).files) == list(snapshot(path.parent))


@pytest.mark.parametrize(
    "bugs, outcomes", [("trusts-counts,ignores-eof", {"crash", "fault-accepted"}), ("none", set())]
)
def test_its_findings_are_replayed(bugs, outcomes, cli):
    result = cli("fuzz", WRITTEN / "0.2.0/findings", "--run", toy(bugs), "--json")
    assert {finding["outcome"] for finding in json.loads(result.out)["findings"]} == outcomes
