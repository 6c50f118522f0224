import hashlib
import json
import shlex
import sys
import zlib

import construct as c
import pytest
from construct import len_, obj_, this
from hypothesis import find, given, settings
from hypothesis import strategies as st

import tensorio
from tensorio import fuzz
from tensorio.fuzz import corpus, examples
from tensorio.fuzz.choices import Drawing, Tape
from tensorio.fuzz.damage import Subject
from tests.support import ROOT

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
        SCHEMAS[name].parse(SCHEMAS[name].build(Drawing(Tape(seed)).value(SCHEMAS[name])))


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
    assert list(find(fuzz.models("safetensors"), lambda example: example.tensors).tensors) == ["a"]


@given(fuzz.from_schema(Packet, {"head.words": 6, "address": st.just("10.0.0.1"), "total": lambda context: 30}))
def test_a_field_can_be_overridden_by_its_path(value):
    assert (value.address, len(value.options), len(value.payload)) == ("10.0.0.1", 4, 6)


def test_what_cannot_be_generated_is_named(monkeypatch):
    monkeypatch.setattr(examples, "_ATTEMPTS", 5)
    signed = c.ExprValidator(c.Bytes(8), lambda raw, _: hashlib.sha256(raw).digest()[:4] == b"good")
    for field in (signed, c.Construct(), c.Error):
        with pytest.raises(tensorio.Error, match=r"'outer\.secret'"):
            fuzz.from_schema(c.Struct("outer" / c.Struct("secret" / field)))
    with pytest.raises(tensorio.Error, match="no field 'totl'"):
        fuzz.from_schema(Packet, {"totl": 1})


def test_a_corpus_is_reproducible_and_indexed(cli, tmp_path):
    for folder in "ab":
        assert cli("fuzz", "safetensors", "--out", tmp_path / folder, "--count", 300, "--seed", 3).code == 0
    first, second = (
        {p.relative_to(tmp_path / f): p.read_bytes() for p in (tmp_path / f).rglob("*") if p.is_file()} for f in "ab"
    )
    assert first == second
    index = json.loads((tmp_path / "a/index.json").read_text())
    assert {record["fault"]["kind"] for record in index if "fault" in record} == set(fuzz.KINDS)
    for record in index:
        if record["expect"] == "accept":
            loaded = tensorio.load(tmp_path / "a" / record["entry"])
            assert [t["sha256"] for t in record["tensors"]] == [
                hashlib.sha256(a.tobytes()).hexdigest() for a in loaded.values()
            ]
    assert "not empty" in cli("fuzz", "safetensors", "--out", tmp_path / "a").err


def test_the_command_takes_a_schema_of_ones_own(cli, tmp_path):
    assert cli("fuzz", "tests.test_fuzz:Packet", "--out", tmp_path, "--count", 12).code == 0
    for record in json.loads((tmp_path / "index.json").read_text()):
        data = (tmp_path / record["entry"]).read_bytes()
        if record["expect"] == "refuse":
            with pytest.raises(c.ConstructError):
                Packet.parse(data)
        else:
            assert Packet.parse(data).head.version == 4
    assert cli("fuzz", "tests.test_fuzz:Absent", "--out", tmp_path).code == 2


def run_toy(cli, folder, bugs, count):
    loader = shlex.join([sys.executable, "-SI", str(ROOT / "tests/support/toy_loader.py"), bugs, "{}"])
    result = cli("fuzz", "barracuda", "--run", loader, "--count", count, "--timeout", 2, "--out", folder, "--json")
    return result.code, json.loads(result.out)["findings"]


@pytest.mark.slow
def test_a_correct_loader_has_no_findings(cli, tmp_path):
    assert run_toy(cli, tmp_path, "none", 150) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "outcome", "count"),
    [
        ("trusts-counts", "crash", 12),
        ("no-offset-check", "crash", 100),
        ("ignores-eof", "fault-accepted", 12),
        ("bytes-for-units", "valid-refused", 8),
        ("counts-down", "hang", 120),
    ],
)
def test_each_planted_bug_is_found_and_shrunk(cli, tmp_path, bug, outcome, count):
    code, findings = run_toy(cli, tmp_path, bug, count)
    sizes = [(tmp_path / finding["entry"]).stat().st_size for finding in findings if finding["outcome"] == outcome]
    assert code == 1
    assert min(sizes) < 150


def test_a_loader_that_cannot_be_run(cli):
    assert "cannot run" in cli("fuzz", "barracuda", "--run", "no-such-program {}; echo", "--count", 1).err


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


def test_a_missing_file_is_missing_in_a_folder_that_is_written_again(tmp_path):
    case = next(case for case in corpus.cases(Subject("ncnn"), 200) if case.fault and case.fault.kind == "missing-file")
    case._replace(fault=None).write(tmp_path)
    case.write(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(case.files)


def test_an_unknown_format_is_refused_at_once():
    with pytest.raises(tensorio.Error, match="unknown format"):
        fuzz.damaged("nope")
