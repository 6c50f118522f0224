"""The protobuf fields, against the encoding's specification and Google's parser."""

import copy

import construct
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorio.schemas.dialects.protobuf import MessageFinder, Package, Record, optional, packed, repeated
from tensorio.schemas.dialects.protobuf.wire import varint

import tensorio
from tensorio import fuzz
from tensorio.codecs import varints
from tensorio.schemas import fields, onnx

Tree = Package().message(
    "Tree",
    "A message for these tests.",
    "number" / optional("int32", 1) * "A number.",
    "text" / optional("string", 2) * "A text.",
    "child" / optional("Tree", 3) * "A message.",
    "loose" / repeated("int64", 4) * "Numbers, one to a field.",
    "run" / packed("float", 5) * "Numbers in one run.",
    "children" / repeated("Tree", 6) * "Messages.",
)
unhex = bytes.fromhex


def test_the_examples_of_the_specification():
    assert Tree.build({"number": 150}) == unhex("08 96 01")
    assert Tree.build({"number": -2}) == unhex("08 fe ff ff ff ff ff ff ff ff 01")
    assert Tree.build({"text": "testing"}) == unhex("12 07 74 65 73 74 69 6e 67")
    assert Tree.build({"child": {"number": 150}}) == unhex("1a 03 08 96 01")
    assert Tree.parse(unhex("22 06 03 8e 02 9e a7 05")).loose == [3, 270, 86942]


ODD = unhex(
    "12 81 00 ff"  # an overlong length, and text that is not UTF-8
    "88 00 01  08 fe ff ff ff 0f"  # an overlong key; the last of two wins; a negative int32 in five bytes
    "1a 02 08 07  4b 08 01 4c  1a 03 12 01 61"  # a message in two parts around an unknown group
    "20 01  22 02 02 03"  # loose and packed
    "0d 00 00 80 3f"  # a known number with the wrong wire type
)


def test_odd_spellings_are_read_and_kept():
    tree = Tree.parse(ODD)
    assert (tree.number, tree.text, tree.loose) == (-2, "\udcff", [1, 2, 3])
    assert (tree.child.number, tree.child.text, tree.child.child) == (7, "a", None)
    assert list(tree) == ["number", "text", "child", "loose"]
    assert Tree.build(tree) == ODD


def test_an_edit_leaves_all_other_bytes_alone():
    tree = Tree.parse(ODD)
    tree.child.text = "bc"
    assert Tree.build(tree) == ODD.replace(unhex("1a 03 12 01 61"), unhex("1a 04 12 02 62 63"))


def test_fields_can_be_added_changed_and_removed():
    tree = Tree.parse(unhex("08 01  20 05  32 02 08 01  32 02 08 02"))
    before = copy.deepcopy(tree)
    tree.text = ""
    del tree.number
    tree.loose.append(6)
    tree.children.reverse()
    tree.children.append({"run": [1.0]})
    assert Tree.build(tree) == unhex("12 00  20 05 20 06  32 02 08 02  32 02 08 01  32 06 2a 04 00 00 80 3f")
    assert ("text" in tree, "number" in tree, tree.number) == (True, False, 0)
    assert before == {"number": 1, "loose": [5], "children": [{"number": 1}, {"number": 2}]} != tree


@pytest.mark.parametrize("value", [{"number": 2**31}, {"text": 1}, {"loose": "12"}, {"child": 3}, {"nothing": 1}])
def test_a_value_that_does_not_fit_is_refused(value):
    with pytest.raises(tensorio.BuildError):
        tensorio.compile(Tree).build(value)


@pytest.mark.parametrize(
    "data",
    ["00 01", "0e", "0c", "0b 08 01", "0b 14", "12 02 61", "08", "08" + "ff" * 10 + "01", "0d 00 00", "0b" * 101],
)
def test_bad_framing_is_refused_as_by_the_reference(data):
    with pytest.raises(tensorio.FormatError):
        tensorio.compile(Tree).parse(unhex(data))
    reference, protobuf = pytest.importorskip("onnx"), pytest.importorskip("google.protobuf.message")
    with pytest.raises(protobuf.DecodeError):
        reference.ModelProto.FromString(unhex(data))


def test_spans_of_damaged_bytes_reach_the_fault():
    spans = []
    with pytest.raises(fields.Malformed):
        spans.extend(Tree.outline(memoryview(unhex("08 01  32 09 08 02 12 05 61")), 0, 9, fields.Detail()))
    assert [(span.start, span.path) for span in spans][2:] == [
        (2, ".children[0].tag"),
        (3, ".children[0].length"),
        (4, ".children[0].number.tag"),
        (5, ".children[0].number"),
        (6, ".children[0].text.tag"),
        (7, ".children[0].text.length"),
    ]
    assert (spans[3].covers, spans[3].encode(300)) == ((4, 13), unhex("ac 02"))


def test_spans_fold_unwanted_items_and_show_a_cut_payload():
    data = memoryview(unhex("32 02 08 01  32 02 08 02  32 02 08 03  2a 08 00 00 80"))
    spans = []
    with pytest.raises(fields.Malformed):
        spans.extend(Tree.outline(data, 0, len(data), fields.Detail(most=1, offset=9)))
    assert [span[:3] for span in spans if span.mark in (fields.FOLDED, "payload")] == [
        (4, 8, ".children"),
        (14, 17, ".run"),
    ]
    assert [span.path for span in spans if span.path.endswith("number")] == [
        ".children[0].number",
        ".children[2].number",
    ]


def test_the_messages_are_those_of_the_reference():
    reference = pytest.importorskip("onnx")
    codes = {"double": 1, "float": 2, "int64": 3, "uint64": 4, "int32": 5, "string": 9, "bytes": 12}
    for message in onnx.ModelProto.reachable():
        theirs = reference.ModelProto.DESCRIPTOR.file.pool.FindMessageTypeByName(f"onnx.{message.title}")
        assert {f.name: (f.number, f.is_repeated, f.is_packed) for f in theirs.fields} == {
            name: (m.number, m.repeated, m.rule == "packed") for name, m in message.members.items()
        }
        for name, member in message.members.items():
            code = theirs.fields_by_name[name].type
            assert (5 if code == 14 else code) == codes.get(member.type, 11)
    assert {code: names[0] for code, names in onnx.DATA_TYPES.items()} == {
        code: name for name, code in reference.TensorProto.DataType.items() if code
    }


_forest = Package()
Leaf = _forest.message("Leaf", "What is sought.", "number" / optional("int32", 1) * "A number.")
Branch = _forest.message(
    "Branch",
    "What holds leaves.",
    "text" / optional("string", 1) * "A text.",
    "leaf" / optional("Leaf", 2) * "A message.",
    "child" / optional("Branch", 3) * "A message.",
    "children" / repeated("Branch", 4) * "Messages.",
)


def by_records(branch):
    own = [branch.leaf.number] if "leaf" in branch else []
    return own + [number for inner in (branch.child, *branch.children) if inner for number in by_records(inner)]


def by_search(branch):
    return [found.record.number for found in MessageFinder(Branch, Leaf).find(branch)]


@given(fuzz.from_schema(Branch), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=2))
def test_a_search_finds_what_the_records_say_and_refuses_what_they_refuse(branch, damage):
    def outcome(read):
        try:
            return sorted(read(Branch.parse(bytes(data))))
        except construct.ConstructError:
            return None

    data = bytearray(Branch.build(branch))
    for place, byte in damage if data else ():
        data[place % len(data)] = byte
    assert outcome(by_search) == outcome(by_records)


@given(fuzz.from_schema(onnx.ValueInfoProto) | fuzz.from_schema(onnx.OperatorSetIdProto))
def test_plain_values_build_what_the_reference_writes(record):
    def plain(value):
        if isinstance(value, list):
            return list(map(plain, value))
        return {name: plain(value[name]) for name in value} if isinstance(value, Record) else value

    message = record._message
    theirs = getattr(pytest.importorskip("onnx"), message.title)
    one, other = theirs.FromString(message.build(record)), theirs.FromString(message.build(plain(record)))
    one.DiscardUnknownFields()
    assert one == other
    if "type" not in message.members:  # of a type's alternatives, the reference keeps one only
        assert message.build(plain(record)) == one.SerializeToString()


@given(
    st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 300), max_size=60), st.sampled_from(["u1", "u2", "u4", "u8"])
)
def test_varints_decode_to_their_low_bits(numbers, dtype):
    decoded = varints.decode(memoryview(b"".join(map(varint, numbers))), np.dtype(dtype))
    assert decoded.tolist() == [number % 256 ** int(dtype[1]) for number in numbers]


def test_varints_across_blocks_and_bad_ones():
    numbers = np.arange(200_000, dtype=np.uint64) ** 2
    data = b"".join(map(varint, numbers.tolist()))
    assert np.array_equal(varints.decode(memoryview(data), numbers.dtype), numbers)
    for tail in b"\x80", b"\x80" * 10 + b"\1":
        with pytest.raises(fields.Malformed) as caught:
            varints.decode(memoryview(data + tail), numbers.dtype)
        assert caught.value.offset == len(data)
