"""Reference pages: the committed ones, and those of other people's schemas."""

import hashlib
import importlib
import re
import sys

import construct as c
import pytest
from construct import len_, this

import tensorio
from tensorio import docs, schemas
from tensorio.adapter import registry
from tensorio.compiler import walk
from tensorio.docs.reference.expressions import TIMES, words
from tensorio.docs.reference.page import anchors
from tensorio.docs.reference.subject import page_names
from tensorio.schemas import barracuda, fields
from tests.support import ROOT, write_files

NAMES = page_names()
every_page = pytest.mark.parametrize("name", NAMES)


def committed(name):
    return (ROOT / "docs" / "formats" / f"{name}.md").read_text(encoding="utf-8")


def rows(page):
    """The rows of a page's tables by their field, each as a dict of its columns."""
    found = {}
    for table in re.findall(r"(?m)(?:^\|.*\n)+", page):
        columns, _, *body = (
            [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()
        )
        for row in (dict(zip(columns, cells, strict=True)) for cells in body):
            found[row.get("Field", "").strip("`")] = row
    return found


def assert_readable(page):
    assert not re.search(r"this[.\[]|<lambda>|<function|object at|\bat 0x|\x00|\{\d\}|Container|<[A-Z]\w+[ >]", page)
    assert set(re.findall(r"\]\(#([^)]*)\)", page)) <= set(anchors(re.findall("(?m)^#+ (.*)", page)))
    assert rows(page)


@every_page
def test_the_committed_page_is_current(name):
    assert docs.render(name) == committed(name), "stale; run: tensorio docs --all -o docs/formats --force"


def test_no_page_is_left_over():
    assert sorted(path.stem for path in (ROOT / "docs" / "formats").iterdir()) == NAMES
    assert {*registry.built_in(), "unreal"} <= set(NAMES)


@every_page
def test_a_page_is_complete_and_readable(name):
    page = committed(name)
    assert_readable(page)
    assert all(part in page for part in ("\n## Source\n", "https://", "\n## Layout\n"))
    assert "\n## Example\n" in page or name not in registry.built_in()


def undocumented(schema):
    for field in walk.descendants(schema):
        if isinstance(field, c.Struct):
            yield from (member.name for member in field.subcons if member.name and not member.docs)
        elif isinstance(field, fields.Field):
            tables = [table for table in field.tables() if table.columns[-1] == "Meaning"]
            yield from (f"{table.title}: {row[:2]}" for table in tables for row in table.rows if not row[-1])


@every_page
def test_every_field_has_a_doc(name):
    assert [field for schema in getattr(schemas, name).FILES.values() for field in undocumented(schema)] == []


def test_a_missing_doc_is_noticed():
    assert list(undocumented(c.Struct("a" / c.Array(2, c.Struct("b" / c.Byte)) * "Doc."))) == ["b"]


def test_a_schema_gets_the_page_of_its_format_and_a_part_its_own():
    assert docs.render(barracuda.File) == committed("barracuda")
    page = docs.render(barracuda.Layer)
    assert page.startswith("# Layer\n") and "### Dataset" in page and "### Trailer" not in page


def test_offsets_sizes_types_and_conditions():
    schema = c.Struct(
        "magic" / c.Const(b"AB") * "Either | or.",
        "version" / c.Int16ub,
        "length" / c.Int32sl,
        "values" / c.Array(this.length, c.Float32l),
        "flags" / c.If(this.version >= 19, c.Int8ul),
        "last" / c.Int24ul,
    )
    table = rows(docs.render(schema))
    assert [[row[column] for column in ("Offset", "Size", "Type", "Present")] for row in table.values()] == [
        ["0", "2", 'the bytes `"AB"`', ""],
        ["2", "2", "uint16be", ""],
        ["4", "4", "int32le", ""],
        ["8", f"`length` {TIMES} 4 bytes", f"`length` {TIMES} float32le", ""],
        ["", "1", "uint8", "if `version` >= 19"],
        ["", "3", "uint24le", ""],
    ]
    assert table["magic"]["Meaning"] == "Either \\| or."


def test_bit_fields_are_counted_in_bits():
    page = docs.render(c.BitStruct("version" / c.Nibble, "urgent" / c.Flag, "rest" / c.BitsInteger(11)))
    assert [(row["Offset"], row["Size"]) for row in rows(page).values()] == [("0", "4"), ("4", "1"), ("5", "11")]
    assert "Offsets and sizes are in bits" in page


def doubled(context):
    return context.count * 2


def summed(context):
    """The sum of the sizes."""
    return sum(context.sizes)


FIRST, SECOND = (lambda ctx: ctx.first + 1), (lambda ctx: ctx._["second"] - 1)


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ((this.a + 1) * this._.b.c, f"(`a` + 1) {TIMES} `b.c`"),
        (this.a - (this.b - 2), "`a` - (`b` - 2)"),
        (-this.a % 4, "(-`a`) mod 4"),
        (((this.a > 1) | (this.b == "x")) & (this.c != 0), '(`a` > 1 or `b` is `"x"`) and `c` is not 0'),
        ((this.a | 1) & 6, "(`a` | 1) & 6"),
        (~(this.a == 1), "not (`a` is 1)"),
        (len_(this.items) * 2, f"(the length of `items`) {TIMES} 2"),
        (fields.product(this.shape), "the product of `shape`"),
        (this.sizes[0], "`sizes[0]`"),
        (FIRST, "`first + 1`"),
        (SECOND, "`second - 1`"),
        (doubled, "`count * 2`"),
        (summed, "the result of `summed` (The sum of the sizes)"),
        (eval("lambda ctx: ctx.width * ctx['height']"), "a function of `width`, `height`"),
        (hashlib.md5, f"the result of `{hashlib.md5.__name__}`"),
    ],
    ids=lambda value: "",
)
def test_expressions_read_as_words(expression, text):
    assert words(expression) == text


class Halved(c.Adapter):
    def _decode(self, obj, context, path):
        return obj / 2


def tree():
    return c.Struct("value" / c.Byte, "children" / c.PrefixedArray(c.Byte, c.LazyBound(lambda: tree())))


NESTED = c.PrefixedArray(c.Byte, c.LazyBound(lambda: NESTED))


@pytest.mark.parametrize(
    ("field", "text"),
    [
        (c.PascalString(c.Byte, "utf8"), "uint8 size in bytes, then UTF-8 text"),
        (c.VarInt, "varint"),
        (c.Bitwise(c.Aligned(8, c.Nibble[this.n])), "a multiple of 8 bits"),
        (c.CString("utf16"), "UTF-16 text ended by `00 00`"),
        (c.PaddedString(8, "ascii"), "8 bytes that hold ASCII text"),
        (c.Enum(c.Byte, red=1), "| 1 | `red` |"),
        (c.FlagsEnum(c.Byte, bold=4), "| 0x4 | `bold` |"),
        (c.Mapping(c.Byte, {None: 0, object: 1}), "| 0 | nothing |"),
        (c.Switch(this.n, {1: c.Int16ub, 2: c.Int16ub}, default=c.Error), "| 1, 2 | uint16be |"),
        (c.IfThenElse(this.n, c.Byte, c.Double), "if `n`: uint8; otherwise float64be"),
        (c.Select(c.Int32ul, c.Byte), "uint32le; uint8"),
        (c.Optional(c.Byte), "if that parses"),
        (c.GreedyRange(c.Byte), "while it parses"),
        (c.RepeatUntil(lambda item, items, ctx: item == 0, c.Byte), "`item == 0`"),
        (c.RepeatUntil(c.obj_ == 0, c.Byte), "the value is 0"),
        (c.OneOf(c.Byte, [1, 2]), "in [1, 2]"),
        (c.ExprAdapter(c.Byte, c.obj_ + 1, c.obj_ - 1), "decoded as the value + 1"),
        (Halved(c.Byte), "uint8, through `Halved`"),
        (c.Rebuild(c.Byte, len_(this.data)), "written as the length of `data`"),
        (c.Aligned(4, c.Byte), "a multiple of 4 bytes"),
        (c.Padding(3), "3 bytes of padding"),
        (c.Pointer(this.n, c.Byte), "at offset `n`"),
        (c.Prefixed(c.Byte, c.Compressed(c.GreedyBytes, "zlib")), "compressed with zlib"),
        (c.ByteSwapped(c.Int32ub), "bytes reversed"),
        (c.BytesInteger(this.n, signed=True), "int of `n` bytes, big-endian"),
        (c.Checksum(c.Bytes(16), lambda data: hashlib.md5(data).digest(), this.n), "`hashlib.md5(data).digest()`"),
        (c.Union(0, "whole" / c.Int16ub, "half" / c.Byte), "| 0 | 1 | `half` |"),
        (c.Sequence(c.Byte, c.Int16ul), "| 1 | 2 | uint16le |"),
        (c.Check(lambda ctx: ctx.n < 3), "Invalid unless `n < 3`"),
        (c.Seek(this.n, 1), "from here"),
        (c.Struct("a" / c.Byte).compile(), "| `a` | uint8 |"),
        (tree(), "| `children` |"),
        (NESTED, "the same again"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_usual_constructs_have_words(field, text):
    page = docs.render(c.Struct("n" / c.Byte, "field" / field))
    assert text in page
    assert_readable(page)


class BigEndian(c.LazyBound):
    def describe(self):
        return "`Body`, but big-endian"


def test_a_structure_is_printed_once_if_it_is_made_twice_or_described_as_a_variant():
    def body(order):
        return c.Struct("count" / c.FormatField(order, "L") * "Of things.")

    Body = body("<")
    cases = {0: Body, 1: body("<"), 2: BigEndian(lambda: body(">"))}
    page = docs.render(c.Struct("kind" / c.Byte, "body" / c.Switch(this.kind, cases)))
    assert page.count("Of things.") == 1 and "| 2 | [Body](#body), but big-endian |" in page


OWN = '''"""Sensor log (`.slog`)

Readings, one after another.
"""
from construct import Byte, Const, PrefixedArray, Struct
from tensorio.schemas import fields

Sample = Struct("volts" / Byte * "Tenths.")
File = Struct("magic" / Const(b"SL") * "Fixed.", "samples" / PrefixedArray(Byte, Sample) * "In order.")
LIMITS = [fields.Limit(255, "The most samples.")]

def tables():
    return [fields.Table("Sensors", "", ["Id", "Kind"], [["1", "heat"]])]
'''
PLUGIN = """
import tensorio
from .layout import File

class Log(tensorio.Format):
    name, schema = "slog", File

    def read(self, reader, options):
        return tensorio.Parsed(reader.parse(File), [])
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    """A user's package with a schema and a plugin, which is forgotten afterwards."""
    files = {"slog/__init__.py": b"", "slog/layout.py": OWN.encode(), "slog/plugin.py": PLUGIN.encode()}
    write_files(tmp_path, files)
    monkeypatch.syspath_prepend(tmp_path)
    for table in ("_formats", "_suffixes"):
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    yield importlib.import_module("slog.layout")
    for name in ("slog", "slog.layout", "slog.plugin"):
        sys.modules.pop(name, None)


def test_a_module_of_ones_own_gives_head_names_tables_and_limits(own):
    page = docs.render("slog.layout:File")
    assert page.startswith("# Sensor log (`.slog`)\n\nReadings, one after another.")
    assert all(part in page for part in ("### Sample", "## Sensors", "| 255 | The most samples. |", "## Example"))
    assert page == docs.render(own) == docs.render(own.File)
    tensorio.register(importlib.import_module("slog.plugin").Log)
    assert docs.render("slog").partition("## Example")[0] == page.partition("## Example")[0]


def test_a_bare_schema_has_the_names_of_the_callers_variables():
    Point = c.Struct("x" / c.Byte)
    Line = c.Struct("ends" / Point[2])
    page = docs.render(Line)
    assert page.startswith("# Line\n") and "### Point" in page


def test_the_command(cli, tmp_path):
    assert cli("docs", "npy").out == committed("npy")
    assert cli("docs", "npy", "--html", "-o", tmp_path / "npy.html").code == 0
    assert (tmp_path / "npy.html").read_text(encoding="utf-8").startswith("<!doctype html>")
    for words_, message in [
        (["npy", "-o", tmp_path / "npy.html"], "--force"),
        (["caffe"], "unknown format"),
        (["no_such_module:File"], "cannot load"),
        (["--all"], "-o"),
    ]:
        result = cli("docs", *words_)
        assert result.code == 2 and message in result.err


def test_all_html_pages_have_an_index(cli, tmp_path):
    assert cli("docs", "--all", "--html", "-o", tmp_path).code == 0
    links = re.findall('<a href="(.*?)">[^<]', (tmp_path / "index.html").read_text(encoding="utf-8"))
    assert {*links, "index.html"} == {path.name for path in tmp_path.iterdir()} and "onnx.html" in links


def test_the_text_in_an_example_is_named_after_its_field():
    schema = c.Struct("author" / c.PascalString(c.Byte, "utf8") * "Who wrote it.")
    assert "author = 'author'" in docs.render(schema)
