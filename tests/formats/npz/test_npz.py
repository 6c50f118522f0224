import contextlib
import io
import shutil
import struct
import subprocess
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given

import tensorio
from tensorio import codecs, fuzz
from tensorio.codecs.zipped import Packed
from tensorio.formats.archive.write import Item, laid_out
from tensorio.schemas import fields, npz
from tensorio.schemas import zip as pkzip
from tests.formats.npy.test_npy import by_numpy
from tests.support import contents, missing

ARRAYS = {
    "w": np.arange(12, dtype="f4").reshape(3, 4),
    "layer.0/größe": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
    "scalar": np.array(True),
    "empty": np.zeros((0, 2)),
}
LARGE = np.arange(1_300_000, dtype="f4")
both_methods = pytest.mark.parametrize("compress", [False, True])


class Pipe(io.BytesIO):
    def seek(self, *where):
        raise OSError("a pipe cannot seek")


def saved_by_numpy(arrays, compress=False, stream=io.BytesIO):
    (np.savez_compressed if compress else np.savez)(out := stream(), **arrays)
    return out.getvalue()


def saved_by_us(arrays, **options):
    tensorio.save(stream := io.BytesIO(), arrays, format="npz", **options)
    return stream.getvalue()


def zipped(members, method=zipfile.ZIP_STORED, stream=io.BytesIO):
    with zipfile.ZipFile(out := stream(), "w", method) as file:
        file.comment = b"kept"
        for name, data in members:
            file.writestr(name, data)
    return out.getvalue()


def read_by_numpy(data):
    assert zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    return contents(np.load(io.BytesIO(data)))


def resaved(model, **options):
    return model.to_bytes("a.npz", **options)["a.npz"]


def with_sizes(data, size):
    """A one-member archive that states another uncompressed size."""
    data = bytearray(data)
    for offset in 22, data.rindex(b"PK\1\2") + 24:
        struct.pack_into("<I", data, offset, size)
    return data


@both_methods
@pytest.mark.parametrize("stream", [io.BytesIO, Pipe])
@pytest.mark.parametrize("arrays", [ARRAYS, {}])
def test_numpys_archives_are_read_and_rebuilt(arrays, compress, stream):
    model = tensorio.open(data := saved_by_numpy(arrays, compress, stream))
    assert list(contents(model).items()) == list(contents(arrays).items())
    assert all(tensor.is_view != compress for tensor in model.tensors.values())
    assert resaved(model) == npz.File.build(npz.File.parse(data)) == data


@both_methods
def test_numpy_reads_ours(compress):
    arrays = ARRAYS | {"large": LARGE, "strided": LARGE[::2]}
    data = saved_by_us(arrays, compress=compress)
    assert read_by_numpy(data) == contents(tensorio.load(data)) == contents(arrays)
    assert read_by_numpy(saved_by_us({"x": LARGE}, dtype="f8", compress=compress)) == contents(
        {"x": LARGE.astype("f8")}
    )


@given(fuzz.models("npz"))
def test_numpy_reads_generated_archives(example):
    assert read_by_numpy(example.files["model.npz"]) == contents(example.tensors)


def test_stored_members_are_aligned_views():
    data = saved_by_us({"n" * length: np.ones(length, "u1") for length in range(1, 70)})
    model = tensorio.open(data)
    assert {tensor.offset % 64 for tensor in model.tensors.values()} == {0}
    assert all(np.shares_memory(array, np.frombuffer(data, "u1")) for array in model.values())


@pytest.mark.parametrize("flags", [["-0"], ["-9"], ["-fz"], ["-fd"]])
def test_info_zip_both_ways(flags, tmp_path):
    if not (shutil.which("zip") and shutil.which("unzip")):
        missing("zip and unzip")
    (tmp_path / "sub").mkdir()
    np.save(tmp_path / "sub/w.npy", ARRAYS["w"])
    subprocess.run(["zip", "-qr", *flags, "a.npz", "sub"], cwd=tmp_path, check=True)
    model = tensorio.open(tmp_path / "a.npz")
    assert contents(model) == contents({"sub/w": ARRAYS["w"]})
    model["sub/w"], model["new"] = np.ones(3), np.ones(2)
    model.save(tmp_path / "b.npz")
    subprocess.run(["unzip", "-tq", "b.npz"], cwd=tmp_path, check=True)


READS = {
    "item": lambda data: tensorio.open(data)["x"],
    "load": tensorio.load,
    "steps": lambda data: list(tensorio.load_steps(data)),
    "parts": lambda data: [part() for _, part in tensorio.open(data).tensors["x"].parts(100)],
    "encoded": lambda data: bytes(tensorio.open(data).tensors["x"].encoded(codecs.plain("float32")).payload),
    "convert": lambda data: tensorio.convert(data, io.BytesIO(), format="safetensors"),
    "to npy": lambda data: tensorio.convert(data, io.BytesIO(), format="npy"),
    "cast": lambda data: resaved(tensorio.open(data), dtype="float64"),
    "repack": lambda data: resaved(model := tensorio.open(data), compress=model.tensors["x"].is_view),
}


@pytest.fixture(scope="module", params=[(200, False), (LARGE.size, False), (20_000, True)], ids=str)
def damaged(request):
    data = bytearray(saved_by_numpy({"x": LARGE[: request.param[0]]}, request.param[1]))
    data[data.rindex(b"PK\1\2") - 20] ^= 1
    return bytes(data)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_no_way_of_reading_skips_the_crc(read, damaged):
    with pytest.raises(tensorio.FormatError) as error:
        read(damaged)
    assert error.value.kind == "checksum"


def test_the_crc_is_computed_on_first_read_only_and_a_failure_is_not_forgotten(damaged, monkeypatch):
    model = tensorio.open(damaged)
    for _ in range(2):
        with pytest.raises(tensorio.FormatError, match="damaged"):
            model["x"]
    model, sizes, crc32 = tensorio.open(saved_by_numpy(ARRAYS)), [], zlib.crc32
    monkeypatch.setattr(codecs.zipped, "crc32", lambda data, crc: sizes.append(len(data)) or crc32(data, crc))
    assert np.array_equal(model["w"], model["w"])
    assert sizes == [48]


def test_a_damaged_magic_does_not_hide_a_tensor():
    with pytest.raises(tensorio.FormatError) as error:
        tensorio.open(saved_by_numpy(ARRAYS).replace(b"NUMPY", b"NUMPX", 1))
    assert (error.value.kind, error.value.field) == ("checksum", "w.npy")


def test_inflation_stops_at_the_stated_size():
    small = by_numpy(np.zeros(4, "u1"))
    bomb = with_sizes(zipped([("x.npy", small + bytes(30_000_000))], zipfile.ZIP_DEFLATED), len(small))
    tracemalloc.start()
    with pytest.raises(tensorio.FormatError, match="more than the 132 bytes"):
        tensorio.open(bomb)["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


def test_a_size_that_deflate_cannot_reach_is_refused_at_once():
    data = zipped([("x.npy", by_numpy(np.zeros(4, "u1")))], zipfile.ZIP_DEFLATED)
    stored = zipfile.ZipFile(io.BytesIO(data)).infolist()[0].compress_size
    with pytest.raises(tensorio.FormatError, match="cannot give"):
        tensorio.open(with_sizes(data, 1032 * stored + 1))


@pytest.mark.parametrize("stream", [io.BytesIO, Pipe])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_other_members_survive_every_edit(method, stream):
    others = {"notes.txt": b"hello", "__MACOSX/._a.npy": b"\0\5\x16\7", "o.npy": by_numpy(np.array([{}]))}
    model = tensorio.open(zipped([("a.npy", by_numpy(np.ones(3))), *others.items()], method, stream))
    assert model.metadata == {"comment": "kept", "other_members": ["notes.txt", "__MACOSX/._a.npy"]}
    with pytest.raises(tensorio.FormatError, match="pickle"):
        model["o"]
    assert [finding.kind for finding in tensorio.check(model).findings] == ["unsupported-format"]
    del model["a"]
    model["b"] = np.arange(100.0)
    for options in {}, {"compress": True}, {"compress": False}, {"dtype": "float16"}:
        file = zipfile.ZipFile(io.BytesIO(resaved(model, **options)))
        assert {name: file.read(name) for name in others} == others
        assert (file.comment, np.load(file.open("b.npy"))[99]) == (b"kept", 99)


def test_another_compression_method_is_kept_in_other_members_and_refused_in_arrays():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        file.writestr("a.npy", by_numpy(np.ones(1)))
        file.writestr("notes", b"hello")
    model = tensorio.open(with_last_method(stream.getvalue(), 98))
    model["a"] = np.ones(50)
    assert zipfile.ZipFile(io.BytesIO(data := resaved(model))).getinfo("notes").compress_type == 98
    assert zipfile.ZipFile(io.BytesIO(with_last_method(data, 0))).read("notes") == b"hello"
    with pytest.raises(tensorio.FormatError, match="another method"):
        tensorio.open(with_last_method(zipped([("a.npy", by_numpy(np.ones(1)))]), 98))


def with_last_method(data, method):
    data = bytearray(data)
    data[data.rindex(b"PK\3\4") + 8] = data[data.rindex(b"PK\1\2") + 10] = method
    return bytes(data)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_the_other_methods_that_numpy_reads(method):
    arrays = ARRAYS | {"zeros": np.zeros(3_000_000, "u1"), "noise": np.random.default_rng(0).random(40_000)}
    data = zipped([(f"{name}.npy", by_numpy(array)) for name, array in arrays.items()], method)
    model = tensorio.open(data)
    assert contents(model) == read_by_numpy(data)
    assert resaved(model) == data
    model["w"] = arrays["w"] = np.ones(99)
    for options in {}, {"compress": False}:
        assert read_by_numpy(resaved(model, **options)) == contents(arrays)
    for offset in *range(35, 50), len(data) // 2:
        with contextlib.suppress(tensorio.FormatError):
            changed = data[:offset] + bytes([data[offset] ^ 0xFF]) + data[offset + 1 :]
            assert contents(tensorio.open(changed)) == contents(tensorio.open(data))


def test_the_limit_on_what_those_methods_inflate_to():
    data = zipped([("x", b"text")], zipfile.ZIP_BZIP2)
    limit = 2**30 + 1032 * zipfile.ZipFile(io.BytesIO(data)).infolist()[0].compress_size
    assert tensorio.open({"a.npz": with_sizes(data, limit)}).metadata["other_members"] == ["x"]
    with pytest.raises(tensorio.FormatError, match="limit"):
        tensorio.open({"a.npz": with_sizes(data, limit + 1)})


def test_zeros_may_follow_the_archive_but_nothing_else():
    data = saved_by_numpy(ARRAYS).ljust(10240, b"\0")
    assert contents(model := tensorio.open(data)) == read_by_numpy(data)
    assert resaved(model) == data
    with pytest.raises(tensorio.FormatError, match="1 bytes follow"):
        tensorio.open(data + b"x")


def test_a_member_that_was_deleted_from_the_directory_is_skipped_and_reported():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as file:
        for name in "ab":
            file.writestr(f"{name}.npy", by_numpy(np.ones(2)))
        del file.filelist[0]
    data = stream.getvalue()
    assert contents(model := tensorio.open(data)) == read_by_numpy(data)
    assert resaved(model) == data
    assert ["'a.npy' is not in the directory" in found.message for found in tensorio.check(data).findings] == [True]


def test_members_whose_long_headers_start_alike():
    arrays = {last: np.zeros(2, [("n" * 200, "u1"), (last, "u1")]) for last in "ab"}
    assert [array.dtype.names[1] for array in tensorio.load(saved_by_numpy(arrays)).values()] == ["a", "b"]


@pytest.mark.parametrize("stream", [io.BytesIO, Pipe])
def test_an_edit_changes_only_the_values_and_their_crc(stream):
    model = tensorio.open(saved_by_numpy(ARRAYS, stream=stream))
    model["w"] = -ARRAYS["w"]
    assert resaved(model) == saved_by_numpy(ARRAYS | {"w": -ARRAYS["w"]}, stream=stream)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_the_last_of_a_repeated_name_counts():
    model = tensorio.open(data := zipped([("a.npy", by_numpy(np.array(n))) for n in (1, 2)]))
    assert contents(model) == read_by_numpy(data) and resaved(model) == data
    assert [note.kind for note in tensorio.check(data).notes] == ["stale-copy"]
    del model["a"]
    assert tensorio.load(resaved(model)) == {}


@pytest.mark.parametrize("name", ["a\0b", "\ud800", "n" * 65532], ids=["NUL", "surrogate", "long"])
def test_names_that_zip_cannot_hold(name):
    with pytest.raises(tensorio.Error, match="cannot name a ZIP member"):
        saved_by_us({name: [1]})


@both_methods
def test_a_cut_archive_is_refused_but_lists_its_headers(compress):
    data = saved_by_numpy({"a": LARGE[:4], "b": LARGE[:5000]}, compress)
    for cut in data[:-1], data[: len(data) // 2]:
        with pytest.raises(tensorio.FormatError) as error:
            tensorio.open(cut)
        assert error.value.kind == "truncated"
        assert [t.shape for t in tensorio.open(cut, header_only=True).tensors.values()] == [(4,), (5000,)]


def test_two_entries_cannot_share_a_member():
    file = npz.File.parse(saved_by_numpy({"a": [1], "b": [2]}))
    file.directory[1] = file.directory[0]
    with pytest.raises(tensorio.FormatError, match="claimed"):
        tensorio.open(npz.File.build(file))


def test_more_members_than_the_end_record_can_count():
    items = [Item(str(n), Packed(b"", pkzip.STORED, 0, 0)) for n in range(65536)]
    data = bytes(laid_out(items))
    assert len(zipfile.ZipFile(io.BytesIO(data)).namelist()) == 65536
    assert len(tensorio.open({"a.npz": data}).metadata["other_members"]) == 65536


def test_a_member_and_an_offset_beyond_4_gb(tmp_path):
    count, last = (1 << 32) + 64, by_numpy(ARRAYS["w"])
    np.lib.format.write_array_header_1_0(
        head := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (count,)}
    )
    huge = fields.Rope([head.getvalue(), fields.Deferred(count, bytes)])
    items = [
        Item("huge.npy", Packed(huge, pkzip.STORED, 0, len(huge))),
        Item("w.npy", Packed(last, pkzip.STORED, zlib.crc32(last), len(last))),
    ]
    with open(tmp_path / "a.npz", "wb") as file:
        for part in laid_out(items).parts:  # the huge one is left as a hole
            file.seek(len(part), io.SEEK_CUR) if isinstance(part, fields.Deferred) else file.write(part)
    model = tensorio.open(tmp_path / "a.npz")
    assert model.tensors["huge"].shape == (count,)
    with np.load(tmp_path / "a.npz") as reference:
        assert model["w"].tolist() == reference["w"].tolist() == ARRAYS["w"].tolist()
