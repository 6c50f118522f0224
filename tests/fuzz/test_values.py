"""Values of any construct schema."""

import hashlib
import random
import zlib

import construct as c
import pytest
from construct import len_, obj_, this
from hypothesis import find, given, settings
from hypothesis import strategies as st

import tensorio
from tensorio import fuzz
from tensorio.fuzz.choices import Tape
from tensorio.fuzz.values import SchemaDrawing
from tensorio.schemas import safetensors

Tree = c.Struct("n" / c.Byte, "children" / c.Array(this.n, c.LazyBound(lambda: Tree)))
Chunk = c.Struct(
    "size" / c.Int32ub,
    "body"
    / c.RawCopy(
        c.Struct(
            "type" / c.Bytes(4),
            "data"
            / c.FixedSized(
                this._.size,
                c.Switch(this.type, {b"HEAD": c.Int32ub[2], b"TEXT": c.CString("utf8"), b"STOP": c.Pass}, c.Error),
            ),
        )
    ),
    "crc" / c.Checksum(c.Int32ub, zlib.crc32, this.body.data),
)
Packet = c.Struct(
    "head" / c.BitStruct("version" / c.Const(4, c.Nibble), "words" / c.Nibble, "urgent" / c.Flag, c.Padding(7)),
    "total" / c.Int16ub,
    "protocol" / c.Enum(c.Byte, tcp=6, udp=17),
    "address"
    / c.ExprAdapter(c.Byte[4], lambda o, _: ".".join(map(str, o)), lambda o, _: [int(n) for n in o.split(".")]),
    "options" / c.Bytes(lambda context: context.head.words * 4 - 20),
    "pointer" / c.If(this.head.urgent, c.Int16ub),
    "ports" / c.Switch(this.protocol, {"tcp": c.Int16ub[2], "udp": c.Int16ub}),
    "payload" / c.Bytes(lambda context: context.total - context.head.words * 4),
    c.Terminated,
)
SCHEMAS = {
    "recursive": Tree,
    "chunks": c.Struct(
        c.Const(b"\x89IMG"), "chunks" / c.RepeatUntil(lambda chunk, *_: chunk.body.value.type == b"STOP", Chunk)
    ),
    "packet": Packet,
    "image": c.Struct(
        "w" / c.Int32ul,
        "h" / c.Int32ul,
        "bits" / c.OneOf(c.Int16ul, [8, 24]),
        "pixels" / c.Bytes(this.w * this.h * this.bits // 8),
    ),
    "table": c.Struct(
        "n" / c.Rebuild(c.Int16ul, len_(this.sizes)),
        "sizes" / c.Array(this.n, c.Int64ul),
        "blobs" / c.Array(this.n, c.Bytes(lambda context: context.sizes[context._index])),
    ),
    "flags": c.Struct(
        "flags" / c.Int32ul,
        "a" / c.If(this.flags & 1, c.Byte),
        "b" / c.If(lambda context: context.flags & 0x8000, c.Byte),
    ),
    "offsets": c.Struct("at" / c.Int32ul, "size" / c.Byte, "name" / c.Pointer(this.at, c.Bytes(this.size))),
    "aligned": c.Struct(
        "name" / c.CString("ascii"),
        "here" / c.Tell,
        "pad" / c.Bytes(-this.here % 8),
        "zip" / c.Prefixed(c.VarInt, c.Compressed(c.GreedyRange(c.Int16ub), "zlib")),
    ),
    "texts": c.Struct(
        "size" / c.Int32ub,
        "kind" / c.Enum(c.Byte, **{f"kind{n}": n for n in range(30)}),
        *(name / c.CString("utf8") for name in "abc"),
        "rest" / c.Bytes(this.size - len_(this.a) - len_(this.b) - len_(this.c) - 5),
    ),
    "checked": c.Struct(
        "a" / c.Int32ub,
        "b" / c.Int32ub,
        c.Check(this.a + this.b == 10),
        "end" / c.RepeatUntil(obj_ == 0xFFFF, c.Int16ub),
    ),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_values_of_other_schemas_are_parsed_back(name):
    schema = SCHEMAS[name]

    @settings(max_examples=settings().max_examples // 3)
    @given(fuzz.from_schema(schema))
    def law(value):
        assert schema.parse(schema.build(value)) == value

    law()


@pytest.mark.parametrize("name", SCHEMAS)
def test_values_are_valid_by_construction(name):
    """With no second attempt to fall back on."""
    for seed in range(30):
        SCHEMAS[name].parse(SCHEMAS[name].build(SchemaDrawing(Tape(seed)).value(SCHEMAS[name])))


def test_examples_reach_branches_and_edges():
    packets = [fuzz.sample(Packet, seed) for seed in range(100)]
    assert {(p.protocol, p.pointer is None, bool(p.payload)) for p in packets} >= {
        ("tcp", True, True),
        ("udp", False, True),
    }
    flags = [fuzz.sample(SCHEMAS["flags"], seed) for seed in range(60)]
    assert len({(value.a is None, value.b is None) for value in flags}) == 4
    assert {fuzz.sample(c.Int32sl, seed) for seed in range(300)} >= {0, -1, 2**31 - 1, -(2**31)}


def test_values_shrink():
    smallest = find(fuzz.from_schema(SCHEMAS["table"]), lambda value: sum(value.sizes) >= 2)
    assert smallest == {"n": 1, "sizes": [2], "blobs": [b"\0\0"]}


@pytest.mark.parametrize("seed", range(3))
def test_models_shrink(seed):
    smallest = find(fuzz.models("safetensors"), lambda example: len(example.tensors) > 1, random=random.Random(seed))
    assert [array.size <= 1 for array in smallest.tensors.values()] == [True, True]


@given(fuzz.from_schema(Packet, {"head.words": 6, "address": st.just("10.0.0.1"), "total": lambda context: 30}))
def test_a_field_can_be_overridden_by_its_path(value):
    assert (value.address, len(value.options), len(value.payload)) == ("10.0.0.1", 4, 6)


def test_what_cannot_be_generated_is_named(monkeypatch):
    monkeypatch.setattr("tensorio.fuzz.values._ATTEMPTS", 5)
    signed = c.ExprValidator(c.Bytes(8), lambda raw, _: hashlib.sha256(raw).digest()[:4] == b"good")
    for field in (signed, c.Construct(), c.Error):
        with pytest.raises(tensorio.Error, match=r"'outer\.secret'"):
            fuzz.from_schema(c.Struct("outer" / c.Struct("secret" / field)))
    with pytest.raises(tensorio.Error, match="no field 'totl'"):
        fuzz.from_schema(Packet, {"totl": 1})


Nested = c.Struct(
    "head" / c.Struct("n" / c.Byte),
    "rows" / c.PrefixedArray(c.Byte, c.Struct("x" / c.Byte)),
    "either" / c.Union(0, "whole" / c.Int16ub, "half" / c.Byte),
)


@pytest.mark.parametrize("path", ["n", "head.x", "rows.n", "head.n.n", "head[]"])
def test_an_override_of_a_field_in_the_wrong_place_is_refused(path):
    with pytest.raises(tensorio.Error, match="cannot override"):
        fuzz.from_schema(Nested, {path: 7})


@pytest.mark.parametrize("path", ["rows.x", "rows[].x"])
def test_overrides_reach_into_lists_and_unions(path):
    value = find(fuzz.from_schema(Nested, {path: 7, "either.whole": 258}), lambda value: value.rows)
    assert (value.rows[0].x, value.either.whole) == (7, 258)


def test_overrides_reach_into_a_dialect():
    overrides = {"header.*.shape": st.just([7, 1]), "header.*.dtype": "I8", "header.*.data_offsets": [0, 7]}
    file = find(fuzz.from_schema(safetensors.File, overrides), lambda file: file.data)
    assert list(safetensors.entries_of(file.header).values()) == [
        {"dtype": "I8", "shape": [7, 1], "data_offsets": [0, 7]}
    ]
    with pytest.raises(tensorio.Error, match="no field 'shap'; it has dtype, shape"):
        fuzz.from_schema(safetensors.File, {"header.*.shap": [1]})


def is_signed(context):
    return hashlib.sha256(context.key).digest()[:4] == b"good"


Signed = c.Struct("key" / c.Bytes(8), "signature" / c.Check(is_signed))
OneWay = c.Struct("x" / c.ExprAdapter(c.Byte, obj_ + 1, lambda value, _: 1 // 0))
GAPS = {
    "case": (c.Struct("k" / c.Byte, "body" / c.Switch(this.k, {1: c.Byte, 2: Signed})), "body.signature"),
    "condition": (c.Struct("k" / c.Flag, "body" / c.If(this.k, OneWay)), "body.x"),
    "item": (c.Struct("blocks" / c.PrefixedArray(c.Byte, Signed)), "blocks.signature"),
    "greedy item": (c.Struct(c.Const(b"KDBX"), "blocks" / c.GreedyRange(Signed)), "blocks.signature"),
    "alternative": (c.Struct("body" / c.Optional(Signed)), "body.signature"),
    "selector": (c.Struct("key" / c.Bytes(8), "body" / c.If(is_signed, c.Byte)), "body"),
    "one case of many": (
        c.Struct("k" / c.Short, "body" / c.Switch(this.k, {n: c.Bytes(n) for n in range(60)} | {700: Signed})),
        "body.signature",
    ),
}


@pytest.mark.parametrize("name", GAPS)
def test_a_part_that_would_never_come_up_is_named_unless_the_gap_is_allowed(name):
    schema, field = GAPS[name]
    with pytest.raises(tensorio.Error, match=f"'{field}'.*allow_gaps=True"):
        fuzz.from_schema(schema)
    value = find(fuzz.from_schema(schema, allow_gaps=True), lambda _: True)
    assert schema.parse(schema.build(value)) == value


def test_a_gap_is_found_beside_a_strategy_and_closed_by_an_override():
    schema = GAPS["condition"][0] + c.Struct("last" / c.Byte)
    with pytest.raises(tensorio.Error, match=r"'body\.x'"):
        find(fuzz.from_schema(schema, {"last": st.just(1)}), lambda _: True)
    assert find(fuzz.from_schema(GAPS["case"][0], {"k": 1}), lambda _: True).k == 1


def test_a_branch_that_no_file_can_take_is_no_gap():
    schema = c.Struct(
        "version" / c.OneOf(c.Int32ul, [1, 2]),
        "later" / c.If(this.version > 2, Signed),
        "asked" / c.If(this._params.extra, Signed),
        "on" / c.Flag,
        "body" / c.Switch(this.on, {False: c.Byte, True: c.Short}, default=Signed),
    )
    assert find(fuzz.from_schema(schema, extra=False), lambda value: value.on).later is None


def test_an_enum_with_a_default_of_pass():
    schema = c.Enum(c.Byte, a=1, b=2, default=c.Pass)
    assert {schema.build(fuzz.sample(schema, seed)) for seed in range(12)} == {b"\1", b"\2"}


def test_a_pointer_that_overwrites_the_magic_gets_the_blame():
    links = "a" / c.Rebuild(c.Byte, 0), "b" / c.Pointer(this.a, c.Int32ul), "c" / c.Pointer(this.b, c.Byte)
    with pytest.raises(tensorio.Error, match="field 'b': its offset leads to the bytes of other fields"):
        fuzz.from_schema(c.Struct("magic" / c.Const(b"MZ"), *links))
