"""Faults of the ZIP container and of its members, each made in what numpy or zipfile wrote."""

import io
import struct
import zipfile

import ml_dtypes
import numpy as np
import pytest

import tensorio
from tests.formats.npy.test_npy import by_numpy, header
from tests.formats.npz.test_npz import read_by_numpy, resaved, saved_by_numpy, zipped
from tests.support import contents

ARRAYS = {"a": np.arange(3.0), "b": np.ones((2, 2), "i2")}
SOUND = saved_by_numpy(ARRAYS)
MEMBER, ENTRY, END = b"PK\3\4", b"PK\1\2", b"PK\5\6"


def changed(signature, distance, code, value, data=SOUND):
    """With a field of the last record of a kind set to another value."""
    data = bytearray(data)
    struct.pack_into(code, data, data.rindex(signature) + distance, value)
    return bytes(data)


def is_refused_by_numpy(data):
    try:
        dict(np.load(io.BytesIO(data)))
    except Exception:
        return True
    return False


FAULTS = {
    "offset of no member": (changed(ENTRY, 42, "<I", 300), "no member starts"),
    "offset past the directory": (changed(ENTRY, 42, "<I", 9000), "no member can start"),
    "signature of a member": (changed(MEMBER, 3, "B", 5), "no member starts"),
    "signature of the end": (changed(END, 3, "B", 7), "end.signature"),
    "another name": (changed(MEMBER, 30, "c", b"c"), "but the member says b'c.npy'"),
    "size of a member": (changed(ENTRY, 20, "<I", 5), "cannot give"),
    "size of the directory": (changed(END, 12, "<I", 9000), "longer than there is room for"),
    "extra that pushes the contents on": (changed(MEMBER, 28, "<H", 22), "run into what follows"),
    "zip64 record": (changed(ENTRY, 42, "<I", 0xFFFFFFFF), "does not hold it"),
    "encrypted": (changed(ENTRY, 8, "<H", 1), "encrypted"),
    "short array": (zipped([("a.npy", by_numpy(np.ones(3))[:-1])]), "needs 24 bytes but 23 remain"),
    "header": (zipped([("a.npy", by_numpy(np.ones(3)).replace(b"shape", b"shapo"))]), "keys"),
}
SLIPS = {
    "size of a name": (changed(ENTRY, 28, "<H", 999), "needs 999 bytes"),
    "count": (changed(END, 10, "<H", 3), "is 3, but the directory makes it 2"),
    "method": (changed(MEMBER, 8, "<H", 8), "but the member says 8"),
    "long array": (zipped([("a.npy", by_numpy(np.ones(3)) + b"x")]), "1 bytes follow"),
}
"""numpy overlooks these."""


@pytest.mark.parametrize("fault", [*FAULTS, *SLIPS])
def test_refusals(fault):
    data, cause = (FAULTS | SLIPS)[fault]
    assert is_refused_by_numpy(data) == (fault in FAULTS)
    with pytest.raises(tensorio.FormatError, match=cause) as error:
        tensorio.open({"a.npz": data})
    assert error.value.kind != "truncated"


def with_gaps(lead, gap, counted=True):
    """Bytes before and between the members. Unless `counted`, the offsets leave out those before."""
    stream = io.BytesIO()
    stream.write(lead if counted else b"")
    with zipfile.ZipFile(stream, "w") as file:
        for name, array in ARRAYS.items():
            file.writestr(f"{name}.npy", by_numpy(array))
            file.start_dir += stream.write(gap)
    return (b"" if counted else lead) + stream.getvalue()


def test_gaps_are_read_and_kept():
    model = tensorio.open(data := with_gaps(b"", b"a gap"))
    assert contents(model) == read_by_numpy(data) and tensorio.check(data).ok
    model["a"] = -ARRAYS["a"]
    assert read_by_numpy(resaved(model)) == contents(model) and resaved(model).count(b"a gap") == 2
    model["a"] = np.ones(9)
    assert read_by_numpy(resaved(model)) == contents(model)


@pytest.mark.parametrize("counted", [True, False])
def test_leading_bytes_are_read_reported_and_dropped(counted, tmp_path):
    files = {"a.npz": with_gaps(b"#!stub\n", b"", counted)}
    assert contents(model := tensorio.open(files)) == contents(ARRAYS)
    assert model.to_bytes() == files and is_refused_by_numpy(files["a.npz"])
    assert "7 bytes precede" in tensorio.check(files).findings[0].message
    tensorio.repair(files, tmp_path / "b.npz")
    assert read_by_numpy((tmp_path / "b.npz").read_bytes()) == contents(ARRAYS)


def test_surplus_bytes_are_dropped_from_the_archive_and_its_members(tmp_path):
    data = zipped([("a.npy", by_numpy(np.ones(3)) + b"x")], zipfile.ZIP_DEFLATED) + b"junk"
    tensorio.repair({"a.npz": data}, tmp_path / "b.npz")
    with zipfile.ZipFile(tmp_path / "b.npz") as file:
        assert (file.read("a.npy"), file.comment) == (by_numpy(np.ones(3)), b"kept")


def test_what_numpy_refuses_in_an_archive_that_can_be_read(tmp_path):
    text = header(shape="(1L,)").encode()
    old_numbers = zipped([("a.npy", b"\x93NUMPY\3\0" + struct.pack("<I", len(text)) + text + b"\7")])
    for cause, data in {"ZIP version 9.9": changed(ENTRY, 6, "<H", 99), "2L": old_numbers}.items():
        assert is_refused_by_numpy(data) and cause in tensorio.check(data).findings[0].message
    tensorio.repair(old_numbers, tmp_path / "b.npz")
    assert read_by_numpy((tmp_path / "b.npz").read_bytes()) == contents({"a": np.array([7], "u1")})


def test_a_header_that_numpy_finds_too_long_is_noted():
    data = saved_by_numpy({"a": np.ones(1, [(f"field{n}", "u1") for n in range(600)])})
    report = tensorio.check(data)
    assert is_refused_by_numpy(data) and report.ok and "max_header_size" in report.notes[0].message


def test_untyped_pairs_of_bytes_are_called_bfloat16(tmp_path):
    data = saved_by_numpy({"w": np.ones(2, ml_dtypes.bfloat16)})
    assert "likely bfloat16" in tensorio.check(data).notes[0].message
    for name in "a.safetensors", "a.pt":
        with pytest.raises(tensorio.Error, match="likely bfloat16"):
            tensorio.convert(data, tmp_path / name)


@pytest.mark.parametrize("compress", [False, True])
def test_many_members_are_found_from_the_directory_and_still_checked(compress, tmp_path):
    arrays = {f"w{n}": np.full(50, n, "f4") for n in range(600)}
    (path := tmp_path / "a.npz").write_bytes(data := saved_by_numpy(arrays, compress))
    with tensorio.open(path) as model:
        assert contents(model) == contents(tensorio.load(path)) == contents(arrays)
        model["w7"] = np.ones(3)
        assert read_by_numpy(resaved(model)) == contents(model)
    (finding,) = tensorio.check(changed(MEMBER, 30, "c", b"x", data)).findings
    assert "but the member says" in finding.message
    with pytest.raises(tensorio.FormatError, match="damaged"):
        tensorio.load(changed(ENTRY, 16, "<I", 1, data))
