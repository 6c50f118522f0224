"""`check` and `repair`, against the rules of Unity's loader."""

import struct

import pytest

import tensorio
from tests.formats.barracuda.support import file, trailer
from tests.support import contents, corpus_cases

HALVES = file(16, item_size=2, length=1, weights=struct.pack("<2e", 1.5, 2.5))


@pytest.mark.parametrize(
    ("data", "words", "repaired"),
    [
        (file(17) + trailer(17), "version 17", file(20) + trailer(20)),
        (file(17), "version 17", file(20)),
        (file(19) + trailer(19, ["k", "v"]), "version 19", file(20) + trailer(20, ["k", "v"])),
        (HALVES, "misreads 'w'", file(16)),
        (file() + trailer(20, ["k", "v", "k", "v"]), "repeats the key 'k'", file() + trailer(20, ["k", "v"])),
    ],
)
def test_what_can_be_repaired(tmp_path, data, words, repaired):
    (finding,) = tensorio.check({"m.nn": data}).findings
    assert words in finding.message
    assert "`tensorio repair` can fix this" in finding.message
    assert tensorio.repair({"m.nn": data}, tmp_path / "out.nn")
    assert (tmp_path / "out.nn").read_bytes() == repaired


@pytest.mark.parametrize(
    "data",
    [
        file(shape=(1, 1, 1, 1, 1, 2)),
        file() + trailer(20, ["k", "v", "k", "other"]),
        file(weights=b"\xff" + struct.pack("<2f", 1.5, 2.5)) + trailer(),
    ],
)
def test_what_cannot(tmp_path, data):
    (finding,) = tensorio.check({"m.nn": data}).findings
    assert "can fix" not in finding.message
    with pytest.raises(tensorio.Error):
        tensorio.repair({"m.nn": data}, tmp_path / "out.nn")
    assert not list(tmp_path.iterdir())


def test_weights_of_2_gib(tmp_path):
    with open(path := tmp_path / "m.nn", "wb") as sparse:
        sparse.truncate(sparse.write(file(shape=(1, 1, 1, 2**29), length=2**29, weights=b"")) + 2**31)
    with tensorio.open(path) as model:
        (finding,) = model.binding.format.verify(model.binding.parsed)
    assert "2 GiB" in finding.message


def test_a_broken_link_is_a_note():
    report = tensorio.check({"m.nn": file(output="other")})
    assert (report.findings, [note.kind for note in report.notes]) == ([], ["dangling-edge"])


@pytest.mark.parametrize("case", corpus_cases("barracuda"))
def test_the_corpus_is_judged_as_unitys_loader_does(tmp_path, case):
    unusable = "refused by the 3.0.0 loader" in case["features"] or "takes them for float32" in case["oracle"]
    assert tensorio.check(case["path"]).ok != unusable
    if case["facts"]["version"] in (17, 19):
        tensorio.repair(case["path"], tmp_path / "m.nn")
        old, new = tensorio.open(case["path"]), tensorio.open(tmp_path / "m.nn")
        assert (contents(new), new.layers) == (contents(old), old.layers)
        assert new.metadata == old.metadata | {"version": 20}
