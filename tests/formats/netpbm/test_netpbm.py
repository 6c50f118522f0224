import io
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings

import tensorio
from tensorio import fuzz
from tests.support import contents, exactly, missing

RGB = np.random.default_rng(0).integers(0, 256, (5, 31, 3), np.uint8)
GREY, BITS = RGB[..., 0], RGB[..., 1] & 1


def image(data, **options):
    return tensorio.load(data, format="netpbm", **options)["image"].tolist()


def refusal(data):
    with pytest.raises(tensorio.FormatError) as error:
        image(data)
    return error.value


def tool(*words, data):
    if not shutil.which(words[0]):
        missing("Netpbm's tools")
    return subprocess.run(words, input=data, capture_output=True, check=True).stdout


def read_by_netpbm(data):
    """The samples of every image, flat. pamtopam writes one fixed form of header, and turns PBM's bits over."""
    stream, images = io.BytesIO(tool("pamtopam", data=data)), []
    while stream.readline():
        header = {line.split()[0]: line.split()[-1] for line in iter(stream.readline, b"ENDHDR\n")}
        dtype = np.dtype("u1" if int(header[b"MAXVAL"]) < 256 else ">u2")
        count = int(header[b"WIDTH"]) * int(header[b"HEIGHT"]) * int(header[b"DEPTH"])
        images.append(np.frombuffer(stream.read(count * dtype.itemsize), dtype))
    return images


def saved(name, array, folder, metadata=None, **options):
    tensorio.save(folder / name, {"any name": array}, metadata, **options)
    return (folder / name).read_bytes()


@settings(max_examples=settings().max_examples * 2)
@given(fuzz.models("netpbm"))
def test_netpbm_reads_generated_files(example):
    data, arrays = example.files["model.pnm"], list(example.tensors.values())
    if arrays[0].dtype.kind == "f":
        opened = pytest.importorskip("cv2").imdecode(np.frombuffer(data, "u1"), -1) if b"\t" not in data[:20] else None
        assert b"PAM" in tool("pamfile", data=tool("pfmtopam", data=data))
        assert opened is None or np.array_equal(np.atleast_3d(opened)[..., ::-1], np.atleast_3d(arrays[0]), True)
        return
    headers = tensorio.open(data).metadata["images"]
    for found, array, header in zip(read_by_netpbm(data), arrays, headers, strict=True):
        assert found.tolist() == (1 - array if header["magic"] in ("P1", "P4") else array).ravel().tolist()


@pytest.mark.parametrize(
    ("name", "array", "plain", "magic"),
    [
        *[("a.PPM", RGB, False, b"P6"), ("a.ppm", RGB, True, b"P3"), ("a.pnm", GREY, False, b"P5")],
        *[("a.pgm", GREY, True, b"P2"), ("a.pgm", GREY * np.uint16(257), False, b"P5")],
        *[("a.pgm", GREY * np.uint16(257), True, b"P2"), ("a.pnm", BITS > 0, False, b"P4")],
        *[("a.pbm", BITS, True, b"P1"), ("a.pfm", GREY / np.float32(3), False, b"Pf")],
    ],
)
def test_pillow_reads_ours_and_we_read_pillows(name, array, plain, magic, tmp_path):
    pillow = pytest.importorskip("PIL.Image")
    data = saved(name, array, tmp_path, plain=plain)
    assert data[:2] == magic
    assert not plain or max(map(len, data.splitlines())) <= 70
    opened = pillow.open(io.BytesIO(data))
    assert np.array_equal(np.asarray(opened), array == 0 if magic in b"P1 P4" else array)
    opened.save(stream := io.BytesIO(), "PPM")
    assert image(data) == image(stream.getvalue()) == array.tolist()
    assert plain or data == stream.getvalue()


def test_pam_takes_any_depth_and_its_settings(tmp_path):
    array = np.arange(24).reshape(2, 3, 4)
    data = saved("a.pnm", array, tmp_path, {"maxval": 1000, "comments": ["two\nlines"]})
    assert b"3 by 2 by 4 maxval 1000" in (said := tool("pamfile", data=data)) and b"RGB_ALPHA" in said
    assert read_by_netpbm(data)[0].tolist() == list(range(24))
    model = tensorio.open(data)
    assert model.metadata["images"][0]["comments"] == ["two", "lines"]
    assert saved("b.pam", model["image"], tmp_path, model.metadata) == data


def test_binary_rasters_are_views():
    for data in b"P5 1 2 65535\n\1\2\3\4", b"P6 1 1 9 \1\2\3", b"Pf\n1 2\n1.0\n" + bytes(8):
        assert np.shares_memory(tensorio.open(data)["image"], np.frombuffer(data, "u1"))


@pytest.mark.parametrize(
    ("data", "samples"),
    [
        (b"P5 2 1 255\n\n#", [10, 35]),
        (b"P5 2 1 255 #c", [35, 99]),
        (b"P5#c\n2#c\r001\v255#c\nAB", [65, 66]),
        (b"P5 2 1 255#c\n\nAB", [65, 66]),
        (b"P5 2 1 255#c\n\nA", [10, 65]),
        (b"P5 2 1 255\n\nA\n", [10, 65]),
        (b"P5\r2 1\r255\r\nA", [10, 65]),
        (b"P5\r\n2 1\r\n255\r\nAB", [65, 66]),
        (b"P5\r\n2 1\r\n255\r\nA\n", [65, 10]),
        (b"P5\r\n2 1\r\n255\r\n\r\n", [13, 10]),
        (b"P5 2 1 255\r\nAB", [65, 66]),
        (b"Pf\r\n1 1\r\n-1.0\r\n\0\0\x80\x3f", [1.0]),
        (b"P7\r\nWIDTH 2\r\nHEIGHT 1\r\nDEPTH 1\r\nMAXVAL 255\r\nENDHDR\r\nAB", [65, 66]),
        (b"P2\r\n2 1\r\n255\r\n007 # P2 9\r\n8#c\n", [7, 8]),
        (b"P2 2 1 255 1 200", [1, 200]),
        (b"P1 2 1 10 Pretty text 1", [1, 0]),
    ],
)
def test_header_and_raster_edges(data, samples):
    assert image(data) == [samples]
    assert tensorio.open({"a.pnm": data}).to_bytes() == {"a.pnm": data}


def test_numbers_of_every_width_across_the_blocks_of_a_long_text():
    rng = np.random.default_rng(2)
    samples = (rng.integers(0, 65536, 200_000) >> rng.integers(0, 17, 200_000)).tolist()
    widths, gaps = rng.integers(1, 17, len(samples)), rng.choice([b" ", b"\r\n", b"\t\v\f"], len(samples))
    text = b"".join(b"%0*d%s" % cell for cell in zip(widths.tolist(), samples, gaps, strict=True))
    assert image(b"P2 200000 1 65535 " + text) == [samples]


def test_crlf_headers_in_a_file_of_several_images():
    assert {name: a.item() for name, a in tensorio.load(b"P5\r\n1 1\r\n255\r\nA" * 2).items()} == {
        "image.0": 65,
        "image.1": 65,
    }


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"P5 2 1 255\r\nA\n", "line-endings"),
        (b"P5\n3 1\n255\nA\n ".replace(b"\n", b"\r\n"), "line-endings"),
        (b"P5\r\n2 1\r\n255\r\nA", "truncated"),
        (b"P5 2 1 255\nA", "truncated"),
        (b"P5 2 1 255\nABC", "surplus-bytes"),
        (b"P6 2147483647 2147483647 255\n", "truncated"),
        (b"P3 2147483647 2147483647 255\n1", "truncated"),
        (b"P2 2 1 255\n1    \n", "truncated"),
        (b"P2 2 1 255\n    \n", "truncated"),
        (b"P2 2 1 255\n1 25", "truncated"),
        (b"P2 2 1 255\n1 2 3\n", "surplus-bytes"),
        (b"P1 2 1\n101\n", "surplus-bytes"),
    ],
)
def test_sizes_that_do_not_add_up(data, kind):
    assert refusal(data).kind == kind


@pytest.mark.parametrize(
    ("data", "offset", "cause"),
    [
        (b"P5 2 1 9\n\1\x0a", 10, "above its maxval"),
        (b"P2 2 1 9\n1 10\n", 11, "above its maxval"),
        (b"P2 1 1 9\n%d\n" % (2**32 + 1), 9, "above its maxval"),
        (b"P2 1 1 9\n%017d\n" % 1, 9, "over 16 digits"),
        (b"P2 2 1 9\n1 -1\n", 11, "expected a sample"),
        (b"P1 2 1\n1 2\n", 9, "expected a sample"),
        (b"P5 0 1 255\n", 3, "outside the limits"),
        (b"P5 2147483648 1 255\n", 3, "outside the limits"),
        (b"P5 1 1 65536\n\0\0", 7, "outside the limits"),
        (b"Pf 1 1 -0.0\n\0\0\0\0", 7, "other than zero"),
        (b"\xef\xbb\xbfP2 1 1 9 1\n", 0, "byte-order mark"),
        (b"P7 332\n", 2, "xv thumbnail"),
        (b"P7\nWIDTH 1\nWIDTH 1\nENDHDR\n", 11, "repeated"),
        (b"P7\nWIDTH 1\nENDHDR\n", 2, "no HEIGHT"),
        (b"P7" + b"\n" * 10_002 + b"ENDHDR\n", 3, "limit of 10,000"),
    ],
    ids=range(15),
)
def test_bad_files(data, offset, cause):
    error = refusal(data)
    assert cause in str(error) and error.offset == offset


def test_lenient_and_header_only_reading():
    assert image(b"P5 1 1 9\nAjunk", strict=False) == [[65]]
    assert image(b"P2 1 1 255\n2", strict=False) == [[2]]
    tensor = tensorio.open(b"P6\r\n40 30\r\n65535\r\n", header_only=True).tensors["image"]
    assert (tensor.shape, tensor.offset, tensor.nbytes) == ((30, 40, 3), 18, 7200)


def test_an_edit_keeps_the_header_text_and_the_other_images():
    head, other = b"P5 # mine\n002\t1\n100\n", b"P1 1 1 # too\n 1 "
    model = tensorio.open({"a.pnm": head + b"AB\n" + other})
    model["image.0"] = [[1, 2]]
    assert model.to_bytes()["a.pnm"] == head + b"\1\2\n" + other
    model["image.0"] = np.array([[1], [200]], "u1")
    with pytest.raises(tensorio.CastError, match="maxval above 100"):
        model.to_bytes()
    del model["image.1"]
    assert model.to_bytes(maxval=255)["a.pnm"] == b"P5\n# mine\n1 2\n255\n\1\xc8"


@pytest.mark.parametrize("head", [b"P5\r2 1\r255\r", b"P5\r\n2 1\r\n255\r", b"P5 2 1 255\r\n", b"P5 2 1 255#c\n"])
def test_an_edit_cannot_make_the_headers_end_doubtful(head):
    model = tensorio.open(head + b"AB" + b"\n" * (not head.endswith(b"\r\n")))
    model["image"] = [[10, 10]]
    assert image(model.to_bytes()) == [[10, 10]]


def test_conversions_between_kinds(cli, tmp_path):
    saved("a.ppm", RGB, tmp_path, {"comments": ["kept"]})
    for source, target, *options in ("a.ppm", "b.ppm", "--plain"), ("b.ppm", "c.pam"), ("c.pam", "d.npy"):
        assert cli("convert", tmp_path / source, tmp_path / target, *options).code == 0
    assert (tmp_path / "b.ppm").read_bytes().startswith(b"P3\n# kept\n")
    assert (tmp_path / "c.pam").read_bytes().startswith(b"P7\n# kept\n")
    assert np.array_equal(np.load(tmp_path / "d.npy"), RGB)
    tensorio.convert(tmp_path / "d.npy", tmp_path / "e.pfm")
    assert exactly(tensorio.load(tmp_path / "e.pfm")["image"]) == exactly(RGB.astype("f4"))
    with pytest.raises(tensorio.Error, match="holds integers"):
        tensorio.convert(tmp_path / "a.ppm", tmp_path / "f.ppm", "float32")
    with pytest.raises(tensorio.Error, match="at least one image"):
        tensorio.save(tmp_path / "f.ppm", {})
    with pytest.raises(tensorio.Error, match="1 is black"):
        tensorio.convert(b"P1 1 1 1", tmp_path / "f.pgm")


def test_a_large_raster_is_written_and_loaded_in_parts(tmp_path):
    array = np.random.default_rng(1).integers(0, 1001, (1100, 1000), np.uint16)
    assert saved("a.pgm", array, tmp_path, maxval=1000) == b"P5\n1000 1100\n1000\n" + array.astype(">u2").tobytes()
    assert contents(tensorio.load(tmp_path / "a.pgm")) == contents({"image": array})


@pytest.mark.parametrize(
    ("name", "array", "options", "cause"),
    [
        ("a.pgm", RGB, {}, "depth 3"),
        ("a.ppm", RGB[0, 0], {}, "shape"),
        ("a.ppm", RGB[:0], {}, "shape"),
        ("a.ppm", RGB / 2, {}, "integers"),
        ("a.pfm", RGB / 2, {}, "dtype='float32'"),
        ("a.pgm", [[1]], {}, "or a maxval"),
        ("a.pgm", [[-1]], {"maxval": 255}, "cannot hold"),
        ("a.pgm", GREY, {"maxval": 65536}, "1 to 65535"),
        ("a.pbm", GREY, {}, "has the sample .* only 0 and 1"),
        ("a.pam", GREY, {"plain": True}, "no text form"),
        ("a.pgm", GREY, {"metadata": {"author": "me"}}, "no 'author'"),
        ("a.pgm", GREY, {"metadata": {"tupltype": "X"}}, "cannot have the tupltype"),
        ("a.pam", GREY, {"metadata": {"tupltype": "X\nENDHDR"}}, "one line"),
    ],
)
def test_what_an_image_cannot_hold_is_refused(name, array, options, cause, tmp_path):
    with pytest.raises(tensorio.Error, match=cause):
        saved(name, array, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("metadata", [{"comments": ["lost"]}, {"images": 3}, {"images": [3]}])
def test_metadata_that_cannot_be_written_is_refused(metadata, tmp_path):
    with pytest.raises(tensorio.Error, match=r"comments|images"):
        tensorio.save(tmp_path / "a.pfm", {"image": np.ones((1, 1), "f4")}, metadata)
