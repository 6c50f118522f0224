"""Files that `open` refuses, each made by hand."""

import struct

import pytest

import tensorio
from tests.formats.barracuda.support import file, text, trailer


@pytest.mark.parametrize("version", range(16, 21))
def test_the_sound_file_opens(version):
    assert tensorio.load(file(version) + trailer(version))["w"].ravel().tolist() == [1.5, 2.5]


@pytest.mark.parametrize(
    ("data", "kind", "field"),
    [
        (file(15), "malformed", None),
        (file(21), "malformed", None),
        (file(weight_type=2), "malformed", "weight_type"),
        (file(offset=1), "malformed", "layers[0].datasets[0].offset"),
        (file(offset=-1), "malformed", "layers[0].datasets[0].offset"),
        (file(shape=(1, 1, 1, 1)), "malformed", "layers[0].datasets[0].length"),
        (file(length=-2), "malformed", "layers[0].datasets[0].length"),
        (file(shape=(2, *[1] * 64)), "malformed", "layers[0].datasets[0].shape"),
        (file(shape=(0, *[2**31 - 1] * 3), length=0, weights=b""), "malformed", "layers[0].datasets[0].shape"),
        (file()[:-1], "truncated", "weights"),
        (file() + b"junk", "surplus-bytes", "trailer"),
        (file() + trailer() + b"junk", "surplus-bytes", "surplus"),
    ],
)
def test_refusals(data, kind, field):
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.open(data, format="barracuda")
    assert caught.value.kind == kind
    assert field is None or caught.value.field == field


@pytest.mark.parametrize(("broken", "kind"), [(text("test")[:-1], "truncated"), (struct.pack("<i", -4), "malformed")])
def test_a_fault_in_the_trailer_is_put_on_its_field(broken, kind):
    sound = file() + text("Script") + text("NA")
    with pytest.raises(tensorio.FormatError, match="no tensor is lost") as caught:
        tensorio.open(sound + broken)
    assert (caught.value.kind, caught.value.field, caught.value.offset) == (kind, "trailer.producer_name", len(sound))
