import contextlib
import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath

import numpy as np
import pytest

import tensorio
from tensorio import assets
from tensorio.assets import AssetLibrary, MismatchError, validate_npy
from tests.support import write_files

PIXELS = [[[255, 255, 255], [255, 0, 0], [0, 255, 0]], [[0, 0, 255], [13, 13, 13], [0, 0, 0]]]
LUMINANCE = [[255, 54, 182], [18, 12, 0]]


@pytest.fixture
def library(tmp_path):
    colour = b"P6 3 2 255\n" + np.array(PIXELS, "u1").tobytes()
    images = {
        "images/a.ppm": colour,
        "images/cut.ppm": colour[:12],
        "images/grey.PGM": b"P5 2 1 255\n\x0d\xff",
        "images/deep.pgm": b"P5 1 1 65535\n\xff\xfe",
        "images/dim.ppm": b"P6 1 1 15\n\1\2\3",
        "../outside.ppm": colour,
    }
    (root := tmp_path / "root").mkdir()
    write_files(root, images)
    return AssetLibrary(root, seed=7)


def test_luminance_of_every_colour():
    """The digest is that of the same expression in C, in float32 with no fused multiply-add."""
    colours = np.arange(1 << 24, dtype=">u4").view("u1").reshape(-1, 4)[:, 1:]
    digest = hashlib.sha256(assets.luminance(colours)).hexdigest()
    assert digest == "8bf3571236ff347292200a9fcc34053a0e36070d1b3d5fba2175b3ab34bedcb8"


@pytest.mark.parametrize(("format", "dtype"), [("u8", "u1"), ("u16", "u2"), ("s16", "i2"), ("u32", "u4")])
def test_one_plane_formats(library, format, dtype):
    assert library.get("a.ppm", format).dtype == dtype
    assert library.get("a.ppm", format).tolist() == LUMINANCE
    assert library.get("grey.PGM", format).tolist() == [[13, 255]]


def test_colour_and_channels(library):
    assert library.get("a.ppm").tolist() == PIXELS
    assert library.get("grey.PGM").tolist() == [[[13] * 3, [255] * 3]]
    for index, channel in enumerate("rgb"):
        assert library.get("a.ppm", channel=channel).tolist() == np.array(PIXELS)[..., index].tolist()
        assert library.get("grey.PGM", channel=channel).tolist() == [[13, 255]]
    assert library.get("deep.pgm", "u16").tolist() == [[65534]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("a.ppm", "f32"), "unknown image format"),
        (("a.ppm", "u8", "r"), "no channel"),
        (("a.ppm", "rgb888", "a"), "no channel"),
        (("deep.pgm", "s16"), "maxval 65535"),
        (("deep.pgm",), "maxval 65535"),
        (("dim.ppm",), "maxval 15"),
        (("cut.ppm",), "short"),
        (("absent.ppm",), "no such file"),
    ],
)
def test_refusals(library, arguments, cause):
    with pytest.raises(tensorio.Error, match=cause):
        library.get(*arguments)


def test_shape_and_zeros_need_only_the_header(library):
    assert library.shape("cut.ppm") == (2, 3)
    assert library.zeros("cut.ppm", "float32").shape == (2, 3)
    new = library.zeros("grey.PGM", "int16", channels=2)
    assert (new.tolist(), new.dtype, new.flags.writeable) == ([[[0, 0], [0, 0]]], np.int16, True)


def test_fill_checks_size_and_range(library):
    padded, flat = np.zeros((2, 5), "f4"), np.zeros(18, "u1")
    library.fill(padded[:, 1:4], "a.ppm", "u8")
    library.fill(flat, "a.ppm")
    assert padded.tolist() == [[0, *row, 0] for row in LUMINANCE]
    assert flat.tolist() == np.ravel(PIXELS).tolist()
    for shape in (3, 2), (5,), (2, 3, 3):
        with pytest.raises(MismatchError, match=r"\(2, 3\)"):
            library.fill(np.zeros(shape, "u1"), "a.ppm", channel="r")
    with pytest.raises(tensorio.CastError):
        library.fill(np.zeros((2, 3), "i1"), "a.ppm", "u8")


def test_the_seed_repeats_a_run(library):
    assert library.rng().random() == library.rng().random() == np.random.default_rng(7).random()
    assert library.rng(1).random() != library.rng().random()
    unseeded = AssetLibrary(library.root)
    assert AssetLibrary(library.root, unseeded.seed).rng().random() == unseeded.rng().random()
    assert pickle.loads(pickle.dumps(unseeded)).seed == unseeded.seed


def test_nothing_that_is_handed_out_can_change_the_cache(library, tmp_path):
    first = library.get("a.ppm")
    with pytest.raises(ValueError, match="WRITEABLE"):
        first.flags.writeable = True
    with contextlib.suppress(ValueError):  # newer numpy refuses this itself
        first.resize(18)
    (tmp_path / "root/images/a.ppm").write_bytes(b"")
    assert library.get("./a.ppm").tolist() == PIXELS


def test_each_key_loads_once_and_waits_for_no_other(library, monkeypatch):
    entered, release, opened = threading.Event(), threading.Event(), []

    def slow_open(path, **options):
        opened.append(path)
        if path.endswith("a.ppm"):
            entered.set()
            assert release.wait(20)
        return tensorio.open(path, **options)

    monkeypatch.setattr(assets, "open", slow_open)
    with ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(library.get, "a.ppm") for _ in range(6)]
        assert entered.wait(20)
        library.get("grey.PGM")
        assert not any(future.done() for future in waiting)
        release.set()
    assert [future.result().tolist() for future in waiting] == [PIXELS] * 6
    assert len(opened) == 2


def test_a_failure_is_not_cached(library, tmp_path):
    with pytest.raises(FileNotFoundError):
        library.get("late.pgm", "u8")
    (tmp_path / "root/images/late.pgm").write_bytes(b"P5 1 1 255\nA")
    assert library.get("late.pgm", "u8").item() == 65


def test_names_stay_inside_the_root(library, tmp_path):
    (tmp_path / "root/images/link.ppm").symlink_to(tmp_path / "outside.ppm")
    for name in "../../outside.ppm", str(tmp_path / "outside.ppm"), "link.ppm", "a\0.ppm":
        for call in library.get, library.shape:
            with pytest.raises(tensorio.Error, match="lies outside"):
                call(name)
    with pytest.raises(tensorio.Error, match="lies outside"):
        library.npy("../outside.ppm", "u1", ())


@pytest.mark.parametrize(
    ("stored", "order", "expected", "fastest_first", "fits"),
    [
        ((2, 3, 4), "C", (2, 3, 4), False, True),
        ((2, 3, 4), "F", (2, 3, 4), False, True),
        ((2, 3, 4), "C", (4, 3, 2), False, False),
        ((2, 3, 4), "C", (4, 3, 2), True, True),
        ((4, 3, 2), "F", (4, 3, 2), True, True),
        ((2, 3, 4), "F", (4, 3, 2), True, False),
        ((3,), "C", (3, 1), True, True),
        ((1, 3), "C", (3, 1), True, True),
        ((3,), "C", (3, 1), False, False),
        ((2, 3), "C", (3,), True, False),
    ],
)
def test_validation_reads_the_header_alone(stored, order, expected, fastest_first, fits, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(stored, "<f4", order))
    head = (tmp_path / "a.npy").read_bytes()[:128]
    if fits:
        validate_npy(head, "<f4", expected, fastest_first=fastest_first)
    else:
        with pytest.raises(MismatchError) as error:
            validate_npy(head, "<f4", expected, fastest_first=fastest_first)
        assert str(expected) in str(error.value) and str(stored) in str(error.value)


def test_npy_checks_the_dtype_with_its_byte_order(library, tmp_path):
    np.save(tmp_path / "root/out.npy", np.arange(3, dtype=">f4"))
    assert library.npy("out.npy", ">f4", [3]).tolist() == [0, 1, 2]
    with pytest.raises(MismatchError, match=r"out.npy: expected float32 \(<f4\) \(3,\), .* float32 \(>f4\) \(3,\)"):
        library.npy("out.npy", "<f4", [3])


@pytest.mark.parametrize("format", ["rgb888", "u8", "u16", "s16", "u32"])
def test_zeros_takes_the_formats_of_get_and_names_can_be_paths(format, tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.ppm").write_bytes(b"P6 2 1 255 " + bytes([255] * 6))
    library, name = AssetLibrary(tmp_path), PurePath("a.ppm")
    out, image = library.zeros(name, format), library.get(name, format)
    assert (out.dtype, out.shape) == (image.dtype, image.shape)
    library.fill(out[..., None], name, format)
    assert (out == 255).all()
    with pytest.raises(tensorio.Error, match="no numpy array"):
        library.fill(out.tolist(), name, format)
