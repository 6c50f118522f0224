"""Faults of a .npy file, each in a header that is spelled by hand."""

import io

import numpy as np
import pytest

import tensorio
from tensorio.schemas import npy
from tests.formats.npy.test_npy import by_numpy, header, with_header


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (header(descr="print('run')"), "not a Python literal"),
        (header(shape="(" * 5000), "not a Python literal"),
        ("{'descr': '<f4'}", "keys"),
        (header(order="0"), "True or False"),
        (header(shape="(-1,)"), "tuple of sizes"),
        (header(shape="(True,)"), "tuple of sizes"),
        (header(shape=str((1 << 40, 1 << 40, 0))), "more elements"),
        (header(descr="'|S0'", shape=f"({(1 << 24) + 1},)"), "more elements"),
        (header(shape=str((1,) * 65)), "limit is 64"),
        *[(header(descr=descr), "not a dtype") for descr in ("'<f1'", "'(2,)f4'", "5", "[1]", "[('a', 'u1', -1)]")],
        (header().ljust(npy.MAX_HEADER_BYTES + 1), "outside the limits"),
    ],
    ids=range(15),
)
def test_bad_headers(text, cause):
    if "limit" not in cause and "|S0" not in text and "-1,)" not in text:  # these are rules of our own
        with pytest.raises(Exception):  # noqa: B017 - numpy raises whatever its parser did
            np.load(io.BytesIO(with_header(text, b"\7")))
    with pytest.raises(tensorio.FormatError, match=cause):
        tensorio.load(with_header(text, b"\7"))


def test_headers_at_the_limits():
    text = header(shape=str((1,) * 64))[:-1].ljust(npy.MAX_HEADER_BYTES)
    assert tensorio.load(with_header(text, b"\7"))["array"].item() == 7


def test_short_and_surplus_data():
    data = by_numpy(np.arange(10, dtype="u1"))
    with pytest.raises(tensorio.FormatError) as short:
        tensorio.open(data[:-3])
    assert (short.value.kind, short.value.missing) == ("truncated", 3)
    tensor = tensorio.open(data[:128], header_only=True).tensors["array"]
    assert (tensor.shape, tensor.offset, tensor.nbytes) == ((10,), 128, 10)
    with pytest.raises(tensorio.FormatError) as surplus:
        tensorio.open(data + data)
    assert surplus.value.kind == "surplus-bytes"
    assert tensorio.open({"a.npy": data + data}, strict=False).to_bytes() == {"a.npy": data + data}
