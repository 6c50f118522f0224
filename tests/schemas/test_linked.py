"""Offsets into blocks, and checksums. The expected bytes are put together here with `struct` and `zlib`."""

import struct
import zlib
from itertools import islice

import pytest
from construct import Array, Bytes, Checksum, CString, Int8ul, Int16ul, Int32ul, RawCopy, Struct, Tell, VarInt, this

import tensorio
from tensorio import fuzz
from tensorio.fuzz.cases import cases
from tensorio.fuzz.subjects import subject_of
from tensorio.schemas import fields


def crc(data):
    return struct.pack("<I", zlib.crc32(data))


def table_first(number=Int8ul, **options):
    block = fields.Block("the data", **options)
    entry = Struct("at" / block.offset(number), "size" / Int8ul, "data" / block.item(fields.View(this.size)))
    members = "length" / block.length(Int16ul), "entries" / fields.Counted(Int8ul, entry), "block" / block
    return fields.Linked(Struct(*members, "crc" / fields.Checksum(Int32ul), fields.Surplus()))


def table_last():
    names = fields.Block("the names")
    head = "crc" / fields.Checksum(Int32ul, 4), "start" / names.start(Int8ul), "length" / names.length(Int16ul)
    table = "offsets" / Array(2, names.offset(Int16ul)), "names" / Array(2, names.item(CString("utf8")))
    return fields.Linked(Struct(*head, "block" / names, *table))


def entries(*payloads):
    return {"entries": [{"size": len(data), "data": data} for data in payloads]}


def sealed(data):
    return data + crc(data)


@pytest.mark.parametrize("build", [lambda schema: schema.build, lambda schema: tensorio.compile(schema).stream])
def test_building_works_out_offsets_lengths_and_checksums(build):
    value = entries(b"abc", b"de")
    assert build(table_first(alignment=4))(value) == sealed(b"\6\0\2\0\3\4\2abc\0de")
    assert build(table_first(absolute=True))(value) == sealed(b"\5\0\2\7\3\x0a\2abcde")
    # The second offset takes two bytes only because the table, with it, has grown.
    wide = build(table_first(VarInt, absolute=True))(entries(bytes(121), b"z"))
    assert wide == sealed(b"\x7a\0\2\x08\x79\x81\1\1" + bytes(121) + b"z")
    body = b"\7\5\0ab\0c\0\0\0\3\0"
    assert build(table_last())({"offsets": [None, None], "names": ["ab", "c"]}) == crc(body) + body


def test_gaps_and_shared_items_are_kept_until_an_item_changes():
    schema, data = table_first(), sealed(b"\6\0\3\3\2\1\1\3\2?x?de?")
    value = tensorio.compile(schema).parse(data)
    assert [bytes(entry.data) for entry in value.entries] == [b"de", b"x", b"de"]
    assert schema.build(value) == data
    value.entries[0].data = b"DE"
    assert schema.build(value) == sealed(b"\5\0\3\0\2\2\1\3\2DExde")


@pytest.mark.parametrize("entry", [b"\4\0", b"\2\2"])
def test_an_item_must_lie_within_its_block(entry):
    with pytest.raises(tensorio.FormatError, match="does not lie within the 3 bytes of the data") as caught:
        tensorio.compile(table_first()).parse(sealed(b"\3\0\1" + entry + b"abc"))
    assert (caught.value.field, caught.value.kind) == ("entries[0].data", "malformed")


def test_a_checksum_inside_another_is_worked_out_first():
    chunk = Struct("start" / Tell, "data" / Bytes(2), "crc" / fields.Checksum(Int32ul, this.start))
    schema = fields.Linked(Struct("all" / fields.Checksum(Int32ul, 0, 16, zlib.adler32), "chunks" / Array(2, chunk)))
    body = sealed(b"ab") + sealed(b"cd")
    built = schema.build({"chunks": [{"data": b"ab"}, {"data": b"cd"}]})
    assert built == struct.pack("<I", zlib.adler32(bytes(4) + body)) + body


def test_the_fields_are_refused_outside_linked():
    with pytest.raises(tensorio.BuildError, match="Linked"):
        tensorio.compile(table_first().subcon).build(entries(b"a"))


RAW = Struct(
    "body" / RawCopy(fields.Counted(Int8ul, Struct("size" / Int16ul, "data" / fields.View(this.size)))),
    "crc" / Checksum(Int32ul, zlib.crc32, this.body.data),
)


def test_constructs_checksum_is_built_over_a_large_payload_and_named_when_wrong():
    data = bytes(tensorio.compile(RAW).stream({"body": {"value": [{"size": 5000, "data": bytes(5000)}]}}))
    assert data == sealed(b"\1\x88\x13" + bytes(5000))
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.compile(RAW).parse(data[:-1] + b"?")
    assert caught.value.kind == "checksum"


@pytest.mark.parametrize("schema", [table_first(VarInt), RAW])
def test_each_fault_has_a_right_checksum_unless_that_is_the_fault(schema):
    kinds = set()
    for case in islice(cases(subject_of(schema)), 120):
        data, fault = bytes(case.files["case.bin"]), case.fault
        kinds.add(fault and fault.kind)
        assert (sealed(data[:-4]) == data) == (not fault or fault.field != "crc"), fault
    assert {None, "bad-checksum", "truncated", "huge"} <= kinds and (schema is RAW or "offset-out-of-range" in kinds)


@pytest.mark.parametrize("schema", [table_first(), table_first(VarInt, absolute=True, alignment=8), table_last()])
def test_drawn_values_round_trip(schema):
    for seed in range(20):
        data = schema.build(value := fuzz.sample(schema, seed))
        assert schema.parse(data) == value and tensorio.compile(schema).build(schema.parse(data)) == data
