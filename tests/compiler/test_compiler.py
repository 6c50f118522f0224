"""Generated code against construct's interpreter, which defines the behaviour."""

import io
import pickle
import traceback

import construct as c
import pytest
from construct import this
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import tensorio
from tensorio import fuzz
from tensorio.compiler import top_context
from tensorio.fuzz.solver import settled
from tensorio.schemas import fields
from tests.support.random_schemas import LEAVES, WRAPPERS, schemas


def outcome(job):
    try:
        return job()
    except Exception:
        return "refused"


def shown(value):
    """A form that tells types apart, and in which NaN equals NaN."""
    value = settled(bytes(value) if isinstance(value, fields.Rope) else value)
    if isinstance(value, dict):
        return {key: shown(item) for key, item in value.items()}
    return [shown(item) for item in value] if isinstance(value, list | fields.StringTable) else repr(value)


class Stingy:
    """A file whose windows hold no byte more than was asked for."""

    def __init__(self, data):
        self.data = memoryview(data)

    def read(self, start, stop):
        return self.data[start:stop]

    def window(self, start, least):
        return self.data[start : start + least], start


def assert_parses_alike(schema, data):
    def interpreted():
        return shown(schema.parse_stream(stream := io.BytesIO(data))), stream.tell()

    def generated():
        view = memoryview(data)
        value, stop = tensorio.compile(schema).parser.function(
            view, 0, fields.Cursor(view), top_context({}, parsing=True)
        )
        return shown(value), stop

    def through_windows():
        region = fields.Region(Stingy(data), 0, len(data))
        parser = tensorio.compile(schema).windowed_parser.function
        value, stop = parser(region, 0, fields.Cursor(region), top_context({}, parsing=True))
        return shown(value), stop

    expected = outcome(interpreted)
    assert outcome(generated) == expected
    assert outcome(through_windows) == expected
    if expected == "refused":
        with pytest.raises(tensorio.FormatError) as caught:
            tensorio.compile(schema).parse(data)
        assert 0 <= caught.value.offset <= len(data)


def generated_build(schema, value):
    tensorio.compile(schema).builder.function(value, stream := io.BytesIO(), top_context({}, parsing=False))
    return stream.getvalue()


def spoiled(value, random):
    """`value` with one part replaced by something of another size or type, or left out."""
    if isinstance(value, dict | list) and value and random.random() < 0.8:
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value = type(value)(value)
        if random.random() < 0.2:
            del value[key]
        else:
            value[key] = spoiled(value[key], random)
        return value
    return random.choice([None, -1, 2, 256, 1 << 70, 1.5, "a", "text that is long", b"", b"abc", [], [1], {}, True])


def assert_equivalent(schema, value, random):
    data = schema.build(value)
    assert generated_build(schema, value) == data == bytes(tensorio.compile(schema).stream(value))
    assert_parses_alike(schema, data)
    for _ in range(6):
        place = random.randint(0, len(data))
        assert_parses_alike(schema, data[:place])
        assert_parses_alike(schema, data[:place] + bytes([random.choice([0, 1, 3, 127, 128, 255])]) + data[place + 1 :])
        bad = spoiled(value, random)
        assert outcome(lambda bad=bad: tensorio.compile(schema).build(bad)) == outcome(
            lambda bad=bad: schema.build(bad)
        )


@settings(max_examples=settings().max_examples * 5)
@given(schemas, st.integers(0, 1 << 16), st.randoms(use_true_random=True))
def test_random_schemas_behave_as_under_the_interpreter(schema, seed, random):
    try:
        value = fuzz.sample(schema, seed, unusual=True)
    except tensorio.Error:
        reject()  # such as a `Tell` inside `Prefixed`, which construct itself does not rebuild
    assert_equivalent(schema, value, random)


@pytest.mark.parametrize("schema", [*LEAVES, *(wrap(c.Int16ul) for wrap in WRAPPERS)])
def test_each_idiom_behaves_as_under_the_interpreter(schema):
    from random import Random

    for seed in range(8):
        assert_equivalent(schema, fuzz.sample(schema, seed, unusual=True), Random(seed))


def test_the_usual_idioms_need_no_interpreter():
    schema = c.Struct(
        "n" / c.Rebuild(c.VarInt, c.len_(this.names)),
        "flags" / c.BitStruct("a" / c.Flag, "b" / c.BitsInteger(7)),
        "names" / c.Array(this.n, c.CString("utf8")),
        "body" / c.Switch(this.flags.b, {1: c.Prefixed(c.Byte, c.GreedyRange(c.Int16ub))}),
    )
    source = tensorio.compile(schema).source
    assert not any(word in source for word in ("_parsereport", "._build", "enter("))


def test_nesting_deeper_than_python_allows_in_one_function():
    schema, value = c.Byte, 5
    for _ in range(30):
        schema, value = c.Struct("n" / c.Byte, "x" / c.Array(this.n, schema)), {"n": 1, "x": [value]}
    assert generated_build(schema, value) == b"\1" * 30 + b"\5"
    assert_parses_alike(schema, b"\1" * 30 + b"\5")


def test_recursion_has_a_limit():
    node = c.Struct("more" / c.Flag, "next" / c.If(this.more, fields.Recursive(lambda: node, limit=5)))
    assert tensorio.compile(node).parse(b"\1" * 5 + b"\0").next.next.next.next.next.more is False
    with pytest.raises(tensorio.FormatError, match="deeper than the limit of 5"):
        tensorio.compile(node).parse(b"\1" * 6 + b"\0")


def test_an_error_names_the_field_and_offset_and_pickles():
    schema = c.Struct("rows" / c.PrefixedArray(c.Byte, c.Struct("id" / c.Byte, "size" / c.Int32ul)))
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.compile(schema).parse(b"\2" + b"\0" * 8)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.field, error.offset, error.kind, error.missing) == ("rows[1].size", 7, "truncated", 2)
    assert isinstance(error, c.ConstructError)
    with pytest.raises(tensorio.BuildError, match="size"):
        tensorio.compile(schema).build({"rows": [{"id": 1, "size": -1}]})


def test_generated_code_shows_in_tracebacks():
    parser = tensorio.compile(c.Struct("width" / c.Int32ul)).parser.function
    with pytest.raises(Exception, match="buffer") as caught:
        parser(memoryview(b""), 0, None, None)
    assert "width, = unpack_L(data, pos)" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", ["class", "data", "pos", "1 + 1", "a'\n\"b", "len", "層", "Container"])
def test_any_field_name_is_safe_in_generated_code(name):
    schema = c.Struct(name / c.Byte, "rest" / c.Bytes(this[name]))
    assert_parses_alike(schema, b"\2ab")
    assert generated_build(schema, {name: 2, "rest": b"ab"}) == b"\2ab"


def test_payloads_are_neither_copied_when_parsed_nor_joined_when_built():
    schema = c.Struct(
        "size" / c.Int32ul, "data" / fields.View(this.size), "end" / c.Tell, "pad" / fields.Filler(this.end % 3)
    )
    data = bytearray((1 << 16).to_bytes(4, "little") + bytes((1 << 16) + 2))
    value = tensorio.compile(schema).parse(data)
    rope = tensorio.compile(schema).stream(value)
    data[10] = 7
    assert value.data[6] == 7
    assert bytes(rope) == data


def test_keywords_reach_the_schema():
    schema = c.Struct("a" / c.Bytes(this._.size), "b" / c.Bytes(this._params.size), "rest" / fields.Surplus())
    assert tensorio.compile(schema).parse(b"abcd!", size=2, strict=False) == {"a": b"ab", "b": b"cd", "rest": b"!"}
    with pytest.raises(tensorio.FormatError, match="1 bytes follow"):
        tensorio.compile(schema).parse(b"abcd!", size=2)


def test_a_schema_with_its_own_public_methods_keeps_them():
    class Reversed(c.Struct):
        def parse(self, data, **params):
            if data == b"no":
                raise ValueError("not this")
            return super().parse(data[::-1], **params)

        def build(self, value, **params):
            return super().build(value, **params)[::-1]

    fast = tensorio.compile(Reversed("a" / c.Byte, "b" / c.Byte))
    assert fast.parse(b"\1\2") == {"a": 2, "b": 1}
    assert fast.build({"a": 2, "b": 1}) == bytes(fast.stream({"a": 2, "b": 1})) == b"\1\2"
    for data in (b"no", b"\1"):
        with pytest.raises(tensorio.FormatError):
            fast.parse(data)


@pytest.mark.parametrize("empty", [c.Bytes(0), c.Padding(0), c.PaddedString(0, "ascii")])
def test_no_bytes_can_be_read_beyond_the_end(empty):
    assert_parses_alike(c.Sequence(c.Seek(9), c.Select(empty, c.Computed("failed"))), b"ab")


def test_only_a_schema_compiles():
    with pytest.raises(tensorio.Error, match="not a construct schema"):
        tensorio.compile("barracuda")
