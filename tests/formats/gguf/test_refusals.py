"""Each reason for which a GGUF file does not open."""

import struct

import pytest

import tensorio
from tensorio.schemas import gguf as schema
from tests.formats.gguf.support import (
    FLOATS,
    KEYS,
    MIXED,
    ggml_accepts,
    gguf,
    handmade,
    written,
)
from tests.support import write_files


def test_only_the_whole_final_padding_may_be_missing(tmp_path):
    data = written(tmp_path / "m.gguf", {"i": MIXED["i"]}, {"tokens": KEYS["tokens"]}).read_bytes()
    accepted = []
    for size in range(4, len(data) + 1):
        try:
            assert tensorio.open(data[:size]).to_bytes("m") == {"m": data[:size]}
            accepted.append(size)
        except tensorio.FormatError as error:
            assert error.kind == "truncated"
    assert accepted == [len(data) - 20, len(data)]


@pytest.mark.parametrize("padding", [0, 20])
def test_surplus_bytes_are_refused_or_kept(path, padding):
    data = path.read_bytes()[:-20] + bytes(padding) + b"more"
    with pytest.raises(tensorio.FormatError) as error:
        tensorio.open(data)
    assert error.value.kind == "surplus-bytes"
    assert tensorio.open(data, strict=False).to_bytes("m") == {"m": data}


def test_a_gap_needs_strict_false_and_another_order_does_not():
    data = FLOATS.tobytes()[:96]
    gap = handmade(tensors=[("a", [8], 0, 0), ("b", [8], 0, 64)], data=data)
    with pytest.raises(tensorio.FormatError, match="'b' is at 64"):
        tensorio.open(gap)
    assert tensorio.open(gap, strict=False)["b"].tobytes() == data[64:]
    model = tensorio.open(handmade(tensors=[("a", [8], 0, 64), ("a", [16], 0, 0)], data=data))
    assert {name: model[name].tobytes() for name in model} == {"a": data[64:], "a#2": data[:64]}


def test_a_cut_in_a_last_tensor_of_an_unknown_type_shows_against_its_sibling():
    whole = handmade(tensors=[("a", [64], 99, 0), ("b", [64], 99, 96)], data=bytes(192))
    assert tensorio.open(whole[:-31]).tensors["b"].nbytes == 65
    with pytest.raises(tensorio.FormatError, match="'b' has only 64 bytes") as caught:
        tensorio.open(whole[:-32])
    assert caught.value.kind == "truncated"


def nested(depth):
    return handmade([("k", 9, struct.pack("<IQ", 9, 1) * (depth - 1) + struct.pack("<IQ", 0, 0))])


def aligned(value, type=4):
    return handmade([("general.alignment", type, struct.pack("<I", value))])


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (b"GGUF\4\0\0\0" + bytes(16), "version 4"),
        (handmade([("k", 13, b"")]), "unknown type 13"),
        (handmade([("k", 9, struct.pack("<IQ", 13, 0))]), "unknown type 13"),
        (handmade([("general.alignment", 4, struct.pack("<I", size)) for size in (8, 16)]), "repeated"),
        (handmade([("k", 9, struct.pack("<IQ", 8, 1 << 30))]), "should follow is missing"),
        (handmade([("k", 9, struct.pack("<IQ", 0, (1 << 30) + 1))]), "outside the limits"),
        (handmade(counts=(0, schema.MAX_KEYS + 1)), "outside the limits"),
        (handmade(counts=(schema.MAX_TENSORS + 1, 0)), "outside the limits"),
        (nested(schema.MAX_NESTING + 1), "nested deeper"),
        (aligned(0), "power of two"),
        (aligned(24), "power of two"),
        (aligned(32, type=6), "an integer"),
        (aligned(2 * schema.MAX_ALIGNMENT), "power of two"),
        (handmade(tensors=[("w", [1] * 65, 0, 0)], data=bytes(4)), "outside the limits"),
        (handmade(tensors=[("w", [16, 2], 8, 0)], data=bytes(34)), "32-value blocks"),
        (handmade(tensors=[("w", [1 << 32, 1 << 32], 0, 0)]), "should follow is missing"),
        (handmade(tensors=[("w", [1 << 63, 0], 0, 0)]), "overflows"),
        (handmade(tensors=[("w", [1 << 63] * 3, 99, 0)], data=bytes(4)), "only 4 bytes"),
        (handmade(tensors=[("a", [16], 0, 0), ("b", [8], 0, 32)], data=bytes(64)), "'b' is at 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("strict", [True, False])
def test_refusals_name_the_cause(file, message, strict):
    with pytest.raises(tensorio.FormatError, match=message):
        tensorio.open(file, strict=strict)


def test_files_at_the_limits_open_and_save():
    assert tensorio.open(aligned(schema.MAX_ALIGNMENT)).metadata["general.alignment"] == 1 << 24
    assert tensorio.open(handmade(tensors=[("w", [1] * 64, 0, 0)], data=bytes(4)))["w"].ndim == 64
    assert len(tensorio.open(handmade([(str(n), 0, b"a") for n in range(schema.MAX_KEYS)])).metadata) == 1 << 16
    model = tensorio.open(file := nested(schema.MAX_NESTING))
    model.metadata["k"] = deepest = model.metadata["k"].tolist()
    assert list(model.to_bytes().values()) == [file]
    model.metadata["k"] = [deepest]
    with pytest.raises(tensorio.Error, match="nested deeper"):
        model.to_bytes()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (handmade([("k", 0, b"a"), ("k", 0, b"b")]), r"offset 38, contents.entries\[1\].*repeated with another"),
        (handmade([("k", 0, b"a"), ("k", 0, b"a")]), "repeated with the same"),
        (aligned(32, type=5), "int32; ggml needs uint32"),
    ],
    ids=["another value", "the same value", "alignment"],
)
def test_keys_that_ggml_refuses_need_strict_false(tmp_path, file, message):
    with pytest.raises(tensorio.FormatError, match=message):
        tensorio.open(file)
    assert tensorio.open(file, strict=False).to_bytes("m") == {"m": file}
    assert not tensorio.check(file, strict=False).ok
    assert ggml_accepts(write_files(tmp_path, {"m.gguf": file})) == [False]


def test_parts_of_two_byte_orders(parts, tmp_path):
    (tmp_path / "big").mkdir()
    options = {"split_max_tensors": 2, "small_first_shard": True, "endianess": gguf.GGUFEndian.BIG}
    written(tmp_path / "big/m.gguf", MIXED, **options)
    (tmp_path / "big" / parts[2].name).replace(parts[2])
    with pytest.raises(tensorio.FormatError, match="another byte order"):
        tensorio.open(parts[0])


def test_missing_swapped_foreign_and_renamed_parts(parts):
    files = {part.name: part.read_bytes() for part in parts}
    first, second, third = files
    other = tensorio.open(files)
    del other["i"]
    for source, kind in [
        ({first: files[first], second: files[second]}, "missing-file"),
        ({"renamed.gguf": files[first]}, "missing-file"),
        (files | {second: files[third], third: files[second]}, "shard-order"),
        (files | {third: other.to_bytes()[third]}, "malformed"),
    ]:
        with pytest.raises(tensorio.FormatError) as error:
            tensorio.open(source)
        assert error.value.kind == kind
    listed = tensorio.open({first: files[first], third: files[third]}, header_only=True)
    assert (listed.files, list(listed)) == (list(files), ["i"])


def test_a_first_part_whose_count_of_parts_is_damaged_is_not_taken_for_the_whole(tmp_path):
    tensorio.save(first := tmp_path / "m-00001-of-00002.gguf", {"a": FLOATS, "b": FLOATS})
    first.write_bytes(first.read_bytes().replace(b"split.count", b"split_count"))
    with pytest.raises(tensorio.FormatError, match="but the parts hold 1"):
        tensorio.open(first)
