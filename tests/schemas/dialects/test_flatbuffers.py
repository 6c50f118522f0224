"""The FlatBuffers dialect, against the reference library."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorio import fuzz
from tensorio.compiler import compile
from tensorio.schemas import fields
from tensorio.schemas import flatbuffers as dialect

reference = pytest.importorskip("flatbuffers")
ReferenceTable = pytest.importorskip("flatbuffers.table").Table
field, Table, Vector = dialect.field, dialect.Table, dialect.Vector

Leaf = Table(
    "Leaf",
    "A leaf.",
    "number" / field(0, dialect.INT32, default=7) * "A number.",
    "name" / field(1, dialect.STRING) * "A name.",
    "data" / field(2, dialect.Bytes(16)) * "A payload.",
    "sizes" / field(3, Vector(dialect.INT64)) * "Numbers.",
)
Branch = Table("Branch", "A branch.", "leaves" / field(0, Vector(Leaf)) * "Leaves.")
Tree = Table(
    "Tree",
    "The root.",
    "branches" / field(0, Vector(Branch)) * "Branches.",
    "either" / field(2, dialect.Union({1: Leaf, 2: Branch})) * "A union.",
    "words" / field(3, Vector(dialect.STRING)) * "Strings.",
)
File, Prefixed = dialect.Root(Tree, b"TREE"), dialect.Root(Tree, prefixed=True)


def references(builder, items):
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()


def table(builder, offsets, number=7):
    builder.StartObject(10)
    builder.PrependInt32Slot(0, number, 7)
    for id, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(id, offset, 0)
    return builder.EndObject()


def written(leaves=2, branches=1, name="leaf", unknown=False):
    """From the reference: one leaf and one branch, each referred to many times. `unknown` adds strings as field 9."""
    builder = reference.Builder(0)
    extra = {9: builder.CreateString("unknown")} if unknown else {}
    leaf = table(builder, {1: builder.CreateString(name), 2: builder.CreateByteVector(b"data")} | extra, 5)
    branch = table(builder, {0: references(builder, [leaf] * leaves)})
    builder.Finish(table(builder, {0: references(builder, [branch] * branches)} | extra), b"TREE")
    return bytes(builder.Output())


def reference_leaves(data):
    """The root and the leaves of its first branch, as the reference finds them."""
    root = ReferenceTable(data, struct.unpack_from("<I", data)[0])
    branch = ReferenceTable(data, root.Indirect(root.Vector(root.Offset(4))))
    start, count = branch.Vector(branch.Offset(4)), branch.VectorLen(branch.Offset(4))
    return root, [ReferenceTable(data, branch.Indirect(start + 4 * index)) for index in range(count)]


def text(table, id):
    return table.String(table.Pos + table.Offset(4 + 2 * id))


@pytest.mark.parametrize("as_rope", [False, True])
def test_what_the_reference_wrote_is_read(as_rope):
    data = written()
    tree = compile(File).parse(fields.Rope([data[:21], data[21:]]) if as_rope else data)
    assert tree.plain() == {"branches": [{"leaves": [{"number": 5, "name": "leaf", "data": b"data"}] * 2}]}
    assert (tree["either"], tree["words"], "words" in tree) == (None, (), False)
    assert [leaf["name"] for leaf in tree["branches"][0]["leaves"]] == ["leaf"] * 2
    assert File.build(tree) == data


def test_a_value_that_fits_is_overwritten():
    tree = File.parse(data := written(leaves=1))
    tree["branches"][0]["leaves"][0].update(data=b"DATA", number=6)
    assert File.build(tree) == data.replace(b"data", b"DATA").replace(b"\5\0\0\0", b"\6\0\0\0")


def test_an_edit_of_a_shared_table_changes_one_use_and_keeps_unknown_fields():
    tree = File.parse(written(unknown=True))
    tree["branches"][0]["leaves"][1].update(name="other", data=bytes(100_000))
    root, (first, second) = reference_leaves(File.build(tree))
    assert [text(first, 1), text(first, 2), text(second, 1), text(second, 2)] == [
        b"leaf",
        b"data",
        b"other",
        bytes(100_000),
    ]
    assert [text(table, 9) for table in (root, first, second)] == [b"unknown"] * 3
    assert second.Vector(second.Offset(8)) % 16 == 0


def test_an_unknown_field_is_never_moved():
    tree = File.parse(written(unknown=True))
    with pytest.raises(fields.Malformed, match="field 9"):
        tree.plain()
    tree["branches"].extend({} for _ in range(20_000))
    with pytest.raises(fields.Malformed, match="does not know"):
        File.build(tree)


def mappings(value):
    if isinstance(value, list):
        return [found for item in value for found in mappings(item)]
    return [value, *mappings([value[name] for name in sorted(value)])] if hasattr(value, "keys") else []


@pytest.mark.parametrize("schema", [File, Prefixed])
@given(seed=st.integers(0, 1000), choose=st.data())
def test_edits_give_what_the_same_edits_of_plain_values_give(schema, seed, choose):
    shared = schema is File and seed % 2
    tree = schema.parse(written(3, 2)) if shared else fuzz.sample(schema, seed)
    plain = tree.plain()
    for record, values in list(zip(mappings(tree), mappings(plain), strict=True)):
        if not choose.draw(st.booleans()):
            continue
        if record.table is Leaf:
            name, new = choose.draw(
                st.sampled_from(
                    [("number", 7), ("number", 0), ("name", "é"), ("data", b"abcd"), ("data", None), ("sizes", (1, 2))]
                )
            )
            record[name] = values[name] = new
        elif (name := "leaves" if record.table is Branch else "branches") in record:
            change = choose.draw(
                st.sampled_from(
                    [list.reverse, list.clear, lambda items: items.insert(0, {}), lambda items: items.extend(items[:1])]
                )
            )
            change(record[name]), change(values[name])
    after = schema.parse(schema.build(tree))
    assert schema.build(after.plain()) == schema.build(plain)
    assert not (survey := dialect.Survey(after)).faults and not survey.flaws


@pytest.mark.parametrize("crafted", [{"leaves": 3000, "branches": 3000}, {"leaves": 3000, "name": "x" * 10_000}])
def test_sharing_cannot_make_a_file_larger_than_the_limit(crafted):
    tree = File.parse(written(**crafted))
    with pytest.raises(fields.Malformed, match="limit of 16 times"):
        tree.plain()
    assert len(dialect.Survey(tree).uses) < 10


def test_damage_in_any_byte_is_read_or_refused():
    data = written()
    for position in range(len(data)):
        for byte in (0, 1, 0x7F, 0xFF):
            try:
                tree = File.parse(data[:position] + bytes([byte]) + data[position + 1 :])
            except fields.Malformed as error:
                assert 0 <= error.offset <= len(data)
                continue
            if not dialect.Survey(tree).faults:
                assert len(mappings(tree)) >= 1


def test_an_outline_folds_long_vectors():
    data = memoryview(File.build({"branches": [{"leaves": [{"name": f"leaf {n}"} for n in range(50)]}]}))
    wanted = bytes(data).index(b"leaf 30")
    spans = list(File.outline(data, 0, len(data), fields.Detail(2, wanted)))
    assert {span.value for span in spans if span.mark == "text"} == {"leaf 0", "leaf 1", "leaf 30"}
    assert sum(span.stop - span.start for span in spans if span.mark == fields.FOLDED) == 47 * 4
