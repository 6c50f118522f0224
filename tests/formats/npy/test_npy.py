import io
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given

import tensorio
from tensorio import fuzz
from tests.support import exactly

PADDED = np.dtype([("id", "u1"), ("w", ">f8", (2,)), ("in", [("k", "<i2"), ("s", "S3")])], align=True)
ARRAYS = {
    "scalar": np.array(1.5, "f2"),
    "empty": np.zeros((0, 3), "i8"),
    "big-endian": np.arange(24, dtype=">f4").reshape(2, 3, 4),
    "bool": np.array([True, False]),
    "text": np.array(["größe", ""]),
    "dates": np.array(["2020-01-02"], "M8[D]"),
    "long double": np.arange(3, dtype=np.longdouble),
    "padded record": np.frombuffer(bytes(range(2 * PADDED.itemsize)), PADDED),
    "titled record": np.ones(2, [(("title", "a1L"), "i4")]),
    "no fields": np.zeros(2, []),
    "version 2": np.ones(1, [(f"field{n}", "u1") for n in range(4000)]),
    "version 3": np.ones(3, [("重み", "f4")]),
}
pytestmark = pytest.mark.filterwarnings("ignore:Stored array in format", "ignore:.*created on Python 2")


def by_numpy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def by_us(array, **options):
    tensorio.save(stream := io.BytesIO(), {"any name": array}, format="npy", **options)
    return stream.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text.encode("latin-1") + data


def header(descr="'|u1'", order="False", shape="()"):
    return f"{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n"


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_we_write_the_bytes_that_numpy_writes_and_view_them(array):
    data = by_numpy(array)
    if array.dtype != PADDED and array.dtype != np.longdouble:  # whose padding means nothing
        assert by_us(array) == data
    assert exactly(np.load(io.BytesIO(by_us(array)), max_header_size=1 << 20)) == exactly(array)
    found = tensorio.open(data)["array"]
    assert (found.dtype, exactly(found)) == (array.dtype, exactly(array))
    assert np.shares_memory(found, np.frombuffer(data, "u1")) or not array.nbytes


@given(fuzz.models("npy"))
def test_numpy_reads_generated_files(example):
    assert exactly(np.load(io.BytesIO(example.files["model.npy"]))) == exactly(example.tensors["array"])


def test_fortran_order_is_a_view_and_streams_in_c_order():
    array = np.asfortranarray(np.arange(1500 * 1000, dtype=">i4").reshape(1500, 1000))
    model = tensorio.open(data := by_numpy(array))
    assert model["array"].flags.f_contiguous and np.shares_memory(model["array"], np.frombuffer(data, "u1"))
    assert np.array_equal(tensorio.load(data)["array"], array)
    assert np.array_equal(np.concatenate([part() for _, part in model.tensors["array"].parts()]), array.ravel())


@pytest.mark.parametrize("order", "CF")
def test_the_padding_of_records_is_written_as_zeros(order):
    dtype = np.dtype([("a", "u1"), ("in", [("b", "u1"), ("c", "u2")], (2,))], align=True)
    array = np.frombuffer(b"\xaa" * 40, dtype).reshape((2, 2), order=order)
    model = tensorio.open({"a.npy": by_numpy(array)})
    model["array"] = array
    for data in by_us(array), model.to_bytes()["a.npy"]:
        assert data[-40:] == b"\xaa\0\xaa\0\xaa\xaa\xaa\0\xaa\xaa" * 4


def test_an_edit_keeps_the_header_and_a_new_shape_replaces_it():
    text = "{'shape': (2L, 3L), 'fortran_order': True, 'descr': '>i2'}\n"
    model = tensorio.open({"a.npy": with_header(text, bytes(12))})
    model["array"] = np.arange(6, dtype="<i2").reshape(2, 3)
    assert model.to_bytes()["a.npy"] == with_header(text, struct.pack(">6h", 0, 3, 1, 4, 2, 5))
    assert np.load(io.BytesIO(model.to_bytes(dtype="int64")["a.npy"])).tolist() == [[0, 1, 2], [3, 4, 5]]
    model["array"] = np.ones(4)
    assert model.to_bytes()["a.npy"] == by_numpy(np.ones(4))


@pytest.mark.parametrize("array", [np.array([{}, 1]), np.zeros(1, [("a", "i4"), ("b", "O")])])
def test_objects_are_refused_both_ways(array):
    with pytest.raises(tensorio.FormatError, match="pickle"):
        tensorio.open(by_numpy(array), strict=False)
    assert [finding.kind for finding in tensorio.check(by_numpy(array)).findings] == ["unsupported-format"]
    with pytest.raises(tensorio.Error, match="npy cannot hold"):
        by_us(array)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_dtype_without_a_name_is_refused_with_the_way_out(name):
    array = np.array([1.5, -2], getattr(ml_dtypes, name))
    with pytest.raises(tensorio.Error, match=f"cannot hold {name} .*dtype='float32'"):
        by_us(array)
    assert by_us(array, dtype="float32") == by_numpy(np.array([1.5, -2], "f4"))
    with pytest.raises(tensorio.Error, match="every field"):
        by_us(np.zeros(1, [("a", array.dtype)]))


@pytest.mark.parametrize("tensors", [{}, {"a": [1], "b": [2]}])
def test_a_file_holds_exactly_one_tensor(tensors, tmp_path):
    with pytest.raises(tensorio.Error, match=r"exactly one tensor.*\.npz"):
        tensorio.save(tmp_path / "a.npy", tensors)
    assert not list(tmp_path.iterdir())
