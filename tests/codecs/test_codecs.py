"""The numeric kernels, casts and their refusals, and packed bits."""

import hashlib
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tensorio
from tensorio import codecs
from tensorio.codecs import denormals, half
from tensorio.codecs.affine import Affine
from tensorio.codecs.blocks import BLOCK, in_blocks
from tensorio.codecs.lookup import look_up
from tests.support import exactly

PATTERNS = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
FINITE = PATTERNS[np.isfinite(PATTERNS)]
WIDENED_BY_TFJS = "f4fdd084f85448d28c84f20fabf4022ba938e40b7f382d2727dec6f41ac6267a"


@pytest.fixture(params=["ordinary", "flushing"])
def in_mode(request):
    """Calls a function with the CPU keeping denormals, or flushing them."""
    if request.param == "ordinary":
        return lambda function, *args: function(*args)
    torch = pytest.importorskip("torch")

    def call(function, *args):
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush denormals")
        try:
            assert denormals.flushed()
            return function(*args)
        finally:
            torch.set_flush_denormal(False)

    return call


def cast(values, dtype):
    return codecs.cast(np.asarray(values), codecs.dtype_of(dtype), "w")


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 7 * 32, 7 * 100 + 3])
def test_blocks_cover_everything_once(count):
    seen = np.zeros(count, int)
    in_blocks(count, lambda cut: np.add(seen[cut], 1, out=seen[cut]), 7)
    assert (seen == 1).all()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_look_up(dtype):
    random = np.random.default_rng(0)
    table, indexes = random.random(256, np.float32), random.integers(0, 256, 2 * BLOCK + 5).astype(dtype)
    assert exactly(look_up(table, indexes)) == exactly(table[indexes])


@pytest.mark.parametrize("pieces", [1, 64])
def test_widening_every_pattern(in_mode, pieces):
    widened = b"".join(in_mode(half.widen, piece).tobytes() for piece in np.split(PATTERNS, pieces))
    assert hashlib.sha256(widened).hexdigest() == WIDENED_BY_TFJS


@pytest.mark.parametrize("last", [0, np.inf, -np.inf])
def test_widening_on_threads(in_mode, last):
    values = np.append(np.tile(FINITE, 70), np.float16(last))
    assert exactly(in_mode(half.widen, values)) == exactly(values.astype(np.float32))


def test_narrowing_at_and_around_every_value_and_tie(in_mode):
    ladder = np.sort(FINITE.astype(np.float32))
    points = np.concatenate([ladder, (ladder[1:] + ladder[:-1]) / 2, np.float32([65519.99, 1e-45, -1e-39, 1e-20])])
    values = np.concatenate([points, np.nextafter(points, np.float32(0)), np.nextafter(points, points * 2)])
    assert exactly(in_mode(half.narrow, values)) == exactly(values.astype(np.float16))


@pytest.mark.parametrize("size", [1, 3 * BLOCK])
@pytest.mark.parametrize("value", [65520, -65520, np.inf, np.nan])
def test_narrowing_declines_what_is_not_finite(size, value):
    values = np.zeros(size, np.float32)
    values[-1] = value
    assert half.narrow(values) is None


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (300, 200)])
@pytest.mark.parametrize(("source", "target"), [("f2", "f4"), ("f4", "f2"), ("f8", "f4"), ("f4", "f8"), (">f4", "f2")])
def test_casts_take_any_layout(in_mode, shape, source, target):
    values = np.random.default_rng(0).standard_normal(shape).astype(source)
    misaligned = np.ndarray(shape, source, b"\0" + values.tobytes(), 1)
    for array in (values.T, misaligned):
        assert exactly(in_mode(cast, array, target)) == exactly(array.astype(target))


def test_casts_keep_denormals(in_mode):
    doubles = np.array([1e-40, -3e-45, 7e-46, -0.0, 2.0**-126 - 2.0**-151, 1.0])
    singles = doubles.astype(np.float32)
    assert exactly(in_mode(cast, doubles, "f4")) == exactly(singles)
    assert exactly(in_mode(cast, singles, "f8")) == exactly(singles.astype(np.float64))


def test_a_double_is_rounded_once():
    above_a_tie, below_a_tie = 1 + 2.0**-8 + 2.0**-40, 1 + 3 * 2.0**-8 - 2.0**-40
    result = cast([above_a_tie, -below_a_tie, 1 + 2.0**-8, np.inf], "bfloat16")
    assert result.astype(float).tolist() == [1 + 2.0**-7, -1 - 2.0**-7, 1, np.inf]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.float32([1, 65520]), "float16"),
        (np.float64([1e39]), "float32"),
        (np.float64([1e39]), "bfloat16"),
        (np.float32([500]), "float8_e4m3fn"),
        (np.float32([np.inf]), "float8_e4m3fn"),
        (np.float32([7]), "float4_e2m1fn"),
        (np.float32([np.nan]), "float4_e2m1fn"),
        (np.float32([0.5]), "int32"),
        (np.float32([np.nan]), "int32"),
        (np.float32([2**31]), "int32"),
        (np.int64([2**31]), "int32"),
        (np.int8([-1]), "uint8"),
        (np.uint64([2**63]), "int64"),
        (np.int32([70000]), "float16"),
        (np.int8([8]), "int4"),
        (np.int8([2]), "bool"),
        (np.complex64([1j]), "float32"),
        (np.array(["1"]), "float32"),
        (np.float32([1]), "object"),
        (np.array(["\ud800"]), "object"),
    ],
)
def test_a_cast_that_destroys_values_is_refused(values, dtype):
    with pytest.raises(tensorio.CastError, match="'w'"):
        cast(values, dtype)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (np.float32([65519, np.inf, -np.inf]), "float16", [65504, np.inf, -np.inf]),
        (np.int64([2**31 - 1, -(2**31)]), "int32", [2**31 - 1, -(2**31)]),
        (np.float64([3, -0.0]), "uint8", [3, 0]),
        (np.int8([0, 1]), "bool", [False, True]),
        (np.complex64([2]), "float32", [2]),
        (np.array([1.5], ml_dtypes.bfloat16), "float16", [1.5]),
        (np.array(["é", ""]), "object", [b"\xc3\xa9", b""]),
    ],
)
def test_casts_that_fit(values, dtype, expected):
    result = cast(values, dtype)
    assert (result.dtype.name, result.tolist()) == (dtype, expected)


@pytest.mark.parametrize("stored", ["uint8", "uint16"])
@pytest.mark.parametrize(("minimum", "scale"), [(-0.1019607, 0.005098), (-1, 1), (-3e-40, 1e-42), (0, 1e37), (5, 0)])
def test_affine_is_float64_arithmetic(in_mode, stored, minimum, scale):
    codes = np.arange(2 * BLOCK + 1).astype(stored)
    with np.errstate(over="ignore"):
        expected = (codes.astype(np.float64) * scale + minimum).astype(np.float32)
    codec = Affine(stored, "float32", minimum, scale)
    assert exactly(in_mode(codec.decode, codecs.bytes_of(codes), codes.shape)) == exactly(expected)
    assert exactly(in_mode(codec.decode, codecs.bytes_of(codes[3:4]), ())) == exactly(expected[3])


@pytest.mark.parametrize(("minimum", "scale"), [(-2.5, 0.5), (0.49999999999999994, 1), (-1e10, 1e8), (1e300, 1e290)])
def test_affine_integers_round_half_up_and_wrap(minimum, scale):
    rounded = [math.floor(Fraction(code * scale + minimum) + Fraction(1, 2)) for code in range(256)]
    decoded = Affine("uint8", "int32", minimum, scale).decode(memoryview(bytes(range(256))), (256,))
    assert decoded.tolist() == [(value + 2**31) % 2**32 - 2**31 for value in rounded]


def test_affine_fit_is_that_of_the_tensorflowjs_converter():
    values = np.float32([0, -0.1, 1.2])
    codec = Affine.fitted("uint8", float(values.min()), float(values.max()))
    assert (codec.minimum, codec.scale) == (-0.10196078817049663, 0.0050980394085248315)
    assert (list(codec.encode(values)), codec.step) == ([20, 0, 255], codec.scale)


@pytest.mark.parametrize(
    ("dtype", "bits", "raw"),
    [
        ("uint4", [1, 2, 15], "210f"),
        ("int4", [8, 7], "78"),
        ("uint2", [0, 1, 2, 3, 1], "e401"),
        ("float6_e2m3fn", [1, 2, 3, 63], "8130fc"),
    ],
)
def test_packed_values_fill_the_low_bits_first(dtype, bits, raw):
    codec, values = codecs.storage(dtype), np.uint8(bits).view(codecs.dtype_of(dtype))
    assert bytes(codec.encode(values)).hex() == raw
    assert exactly(codec.decode(memoryview(bytes.fromhex(raw)), values.shape)) == exactly(values)


@pytest.mark.parametrize("name", [name for name in codecs.BITS if name.startswith("float8") and "e8m0" not in name])
def test_float8_rounds_as_ml_dtypes_does_at_and_beside_every_tie(name):
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    values, dtype = (upper | np.uint32([0, 1, 0x8000, 0xFFFF])).view(np.float32), codecs.dtype_of(name)
    values = values[np.abs(values) < float(ml_dtypes.finfo(dtype).max)]
    assert codecs.cast(values, dtype, "w").tobytes() == values.astype(dtype).tobytes()
