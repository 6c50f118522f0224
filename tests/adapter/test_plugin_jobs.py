"""Every job on a plugin that has a string table, grouped scales, a checksum and a `write` that ignores its base."""

import copy
import dataclasses
import struct
import zlib

import numpy as np
import pytest
from construct import Const, CString, Default, Enum, Int8ul, Int16ul, Int32ul, Struct, Tell, this

import tensorio
from tensorio import cli, codecs, fuzz
from tensorio.adapter import registry
from tensorio.schemas import fields

SIZES = {"float32": 4, "int8": 1}
Names = fields.Block("the names")
Entry = Struct(
    "name_offset" / Names.offset(Int16ul),
    "name" / Names.item(CString("utf8")),
    "dtype" / Enum(Int8ul, float32=0, int8=1),
    fields.Require(lambda entry: entry.dtype in SIZES, "has an unknown dtype"),
    "shape" / fields.Counted(Int8ul, fields.Marked("dimension", Int16ul), limit=4),
    "start" / Tell,
    "data" / fields.View(fields.product(this.shape) * fields.Call("the size of {0}", SIZES.get, this.dtype)),
    "stop" / Tell,
)
File = fields.Linked(
    Struct(
        "magic" / Const(b"ENGW"),
        "crc" / fields.Checksum(Int32ul, start=8),
        "build" / Default(Int32ul, 0),
        "entries" / fields.Counted(Int8ul, Entry),
        "names" / Names,
    )
)


class Engine(tensorio.Format):
    name, suffixes, signature, schema = "engw", (".engw",), rb"ENGW", File
    weights_only, dtypes = True, tuple(SIZES)

    def read(self, reader, options):
        file, tensors = reader.parse(File), []
        for entry in file.entries:
            storage = reader.storage(None, entry.start, entry.stop - entry.start)
            tensors.append(tensorio.Tensor(entry.name, tuple(entry.shape), codecs.plain(str(entry.dtype)), storage))
        return tensorio.Parsed(file, tensors)

    def scales(self, parsed):
        named = parsed.named
        return {"w": tensorio.Scaled.linear(named["w"], named["scale"], group=2)} if "scale" in named else {}

    def write(self, name, changes, base, options):
        entries = [
            {"name": t.name, "dtype": t.codec.dtype_name, "shape": t.shape, "data": t.payload} for t in changes.tensors
        ]
        return {name: tensorio.compile(File).stream({"entries": entries})}


ARRAYS = {"w": np.int8([[100, -50, 20, 127], [3, 127, -127, 8]]), "scale": np.float32([[1, 2], [4, 8]]) / 64}
REAL = np.float32([[100, -50, 40, 254], [12, 508, -1016, 64]]) / 64


@pytest.fixture(autouse=True)
def model(monkeypatch, tmp_path):
    registry.names()  # which loads any installed plugins, before the tables are copied
    monkeypatch.setitem(registry._formats, "engw", Engine())
    for table in "_suffixes", "_owners":
        monkeypatch.setattr(registry, table, copy.deepcopy(getattr(registry, table)))
    tensorio.register(Engine)
    monkeypatch.chdir(tmp_path)
    tensorio.save("good.engw", ARRAYS)
    data = (tmp_path / "good.engw").read_bytes()
    assert data[4:8] == struct.pack("<I", zlib.crc32(data[8:]))
    (tmp_path / "bad.engw").write_bytes(data[:8] + b"\1" + data[9:])


@pytest.mark.parametrize(
    "command",
    [
        "diff bad.engw good.engw",
        "diff good.engw bad.engw",
        "inspect bad.engw --stats",
        "convert bad.engw out.npz",
        "update bad.engw good.engw -o out.engw",
        "update good.engw bad.engw -o out.engw",
        "update good.engw good.engw --like bad.engw -o out.engw",
        "fuzz bad.engw --out cases --count 1",
    ],
)
def test_no_job_takes_values_from_under_a_wrong_checksum(command, capsys):
    assert cli.main(command.split()) == 2
    assert "its checksum is stored as" in capsys.readouterr().err


def test_values_and_explain_show_a_wrong_checksum():
    with tensorio.open("bad.engw") as model, pytest.raises(tensorio.FormatError, match="checksum"):
        tensorio.save("out.engw", dict(model))
    for how in {}, {"schema": File}:
        assert tensorio.docs.explain("good.engw", **how).error is None
        spans = tensorio.docs.explain("bad.engw", **how)
        assert spans.error.kind == "checksum" and spans.at(4).kind == "fault"


@dataclasses.dataclass
class Prefix:
    prefix: str = ""


@pytest.mark.parametrize("options", [Engine.ReadOptions, Prefix])
def test_a_save_is_refused_if_the_plugin_would_lose_something(options, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "ReadOptions", options)
    with pytest.raises(tensorio.Error, match=r"would lose tensor 'a\\x00b'"):
        tensorio.save("out.engw", {"a\0b": REAL})
    with pytest.raises(tensorio.Error, match="would lose the metadata 'author'"):
        tensorio.save("out.engw", ARRAYS, {"author": "me"})
    with tensorio.open("good.engw") as model:
        model.container.build = 5
        with pytest.raises(tensorio.Error, match=r"would lose the change to `container\.build`"):
            model.save("out.engw")
    assert not (tmp_path / "out.engw").exists()


def test_scales_for_groups_of_values():
    assert np.array_equal(tensorio.load("good.engw", dequantize=True)["w"], REAL)
    assert tensorio.diff({"w": REAL}, "good.engw").same
    tensorio.update("good.engw", {"w": REAL * 3}, "out.engw")
    stored = tensorio.load("out.engw")
    steps = stored["scale"].repeat(2, 1)
    assert (np.abs(stored["w"] * steps - REAL * 3) <= steps * 0.501).all()


def test_codes_are_not_copied_without_their_scales():
    tensorio.save("new.engw", {"w": -ARRAYS["w"], "scale": ARRAYS["scale"] * 2})
    tensorio.update("good.engw", "new.engw", "out.engw", include="w")
    assert np.allclose(tensorio.load("out.engw", dequantize=True)["w"], REAL * -2, atol=0.02)


@pytest.mark.parametrize("output", ["out.engw", "out.npz"])
@pytest.mark.parametrize("choice", [{"exclude": "scale"}, {"include": "w"}, {"rename": {"scale": "s"}}])
def test_codes_are_not_converted_without_their_scales(output, choice):
    with pytest.raises(tensorio.Error, match=r"'w' .*'scale'"):
        tensorio.convert("good.engw", output, **choice)


def test_codes_of_a_wider_type_are_stored_as_the_models():
    tensorio.update("good.engw", {"w": np.ones((2, 4), np.int64)}, "out.engw")
    assert tensorio.load("out.engw")["w"].tobytes() == b"\1" * 8


def test_a_large_case_that_outgrows_an_offset_is_made_smaller():
    assert fuzz.run("engw", tensorio.load, count=40).findings == []


@pytest.mark.parametrize(
    "number",
    [fields.Bounded(fields.Marked("count", Int8ul), 8, 20), fields.Marked("count", fields.Bounded(Int8ul, 8, 20))],
)
def test_a_marked_number_is_drawn_within_its_bounds(number):
    assert all(8 <= fuzz.sample(Struct("n" / number), seed).n <= 20 for seed in range(10))
