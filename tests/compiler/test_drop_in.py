"""A compiled schema where a program used the schema itself."""

import gc
import gzip
import hashlib
import io
import pickle

import construct as c
import pytest
from construct import this

import tensorio
from tensorio import docs, fuzz
from tensorio.compiler import Compiled
from tensorio.schemas import fields

Record = c.Struct("at" / c.Tell, "name" / c.CString("utf8"), "values" / c.PrefixedArray(c.Int16ul, c.Int32ub))
RECORDS = [{"name": "n" * (size % 7), "values": list(range(size))} for size in (0, 3, 5000, 1)]
Hashed = c.Struct(
    "body" / c.RawCopy(c.Struct("n" / c.Byte)),
    "trailer" / c.Struct("sum" / c.Checksum(c.Bytes(16), lambda data: hashlib.md5(data).digest(), this._.body.data)),
)


class Pipe(io.RawIOBase):
    """A stream that cannot seek."""

    def __init__(self, data):
        self.rest = io.BytesIO(data)

    def read(self, size=-1):
        return self.rest.read(size)


class WrongPassword(Exception):
    def __init__(self, user, attempts):
        super().__init__(f"{user} has had {attempts} attempts")
        self.attempts = attempts


@pytest.mark.parametrize("opener", [open, gzip.open, lambda path, mode: io.BytesIO(path.read_bytes())])
def test_streams_are_read_record_by_record_from_where_they_stand(tmp_path, opener):
    data = b"head" + b"".join(map(Record.build, RECORDS)) + b"tail"
    (path := tmp_path / "records").write_bytes(gzip.compress(data) if opener is gzip.open else data)
    with opener(path, "rb") as stream, opener(path, "rb") as other:
        assert stream.read(4) == other.read(4)
        for _ in RECORDS:
            assert tensorio.compile(Record).parse_stream(stream) == Record.parse_stream(other)
            assert stream.tell() == other.tell()
        with pytest.raises(c.StreamError) as caught:
            tensorio.compile(Record).parse_stream(stream)
        assert (caught.value.field, caught.value.offset) == ("name", len(data) - 4)


def test_a_stream_that_cannot_seek_loses_no_byte():
    pipe = Pipe(b"\2abc")
    assert tensorio.compile(c.Struct("n" / c.Byte, "d" / c.Bytes(this.n))).parse_stream(pipe).d == b"ab"
    assert pipe.read() == b"c"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (c.Struct("at" / c.Tell, "copy" / c.Rebuild(c.Byte, this.at), "odd" / c.Aligned(4, c.Byte)), {"odd": 1}),
        (c.Struct("back" / c.Pointer(1, c.Byte), "here" / c.Byte), {"back": 7, "here": 8}),
        (Hashed, {"body": {"value": {"n": 3}}, "trailer": {}}),
    ],
)
def test_building_goes_on_where_a_stream_stands(schema, value):
    ours, theirs = io.BytesIO(b"0123456789"), io.BytesIO(b"0123456789")
    ours.seek(3), theirs.seek(3)
    tensorio.compile(schema).build_stream(value, ours)
    schema.build_stream(value, theirs)
    assert (ours.getvalue(), ours.tell()) == (theirs.getvalue(), theirs.tell())


def test_files_and_sizes(tmp_path):
    fast, path = tensorio.compile(Record), tmp_path / "record"
    fast.build_file(RECORDS[1], path)
    assert path.read_bytes() == Record.build(RECORDS[1])
    assert fast.parse_file(path) == Record.parse_file(path)
    with pytest.raises(c.FormatFieldError):
        fast.build_file({"name": "", "values": [-1]}, path)
    assert path.read_bytes() == Record.build(RECORDS[1])
    assert tensorio.compile(c.Struct("d" / c.Bytes(this._.n), "e" / c.Short)).sizeof(n=3) == 5
    with pytest.raises(c.SizeofError):
        fast.sizeof()


def test_errors_are_still_constructs_own_with_their_path():
    with pytest.raises(c.ChecksumError) as expected:
        Hashed.parse(bytes(17))
    with pytest.raises(c.ChecksumError) as caught:
        tensorio.compile(Hashed).parse(bytes(17))
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, tensorio.FormatError) and isinstance(error, c.ChecksumError)
        assert (error.path, error.field, error.offset) == (expected.value.path, "trailer.sum", 1)
    with pytest.raises(c.FormatFieldError) as caught:
        tensorio.compile(Hashed).build({"body": {"value": {"n": 256}}})
    assert isinstance(caught.value, tensorio.BuildError) and caught.value.path == "(building) -> body -> n"


def test_a_schemas_own_exception_is_still_caught():
    def refuse(value, context):
        raise WrongPassword("ann", value)

    with pytest.raises(WrongPassword, match="ann has had 3") as caught:
        tensorio.compile(c.ExprAdapter(c.Byte, refuse, refuse)).parse(b"\3")
    assert caught.value.attempts == 3


def test_the_fields_left_to_the_interpreter_are_listed():
    node = c.Struct("more" / c.Flag, "peek" / c.Peek(c.Byte), "next" / c.If(this.more, c.LazyBound(lambda: node)))
    assert tensorio.compile(Record).interpreted == []
    assert tensorio.compile(Hashed).interpreted == ["body", "trailer.sum"]
    assert tensorio.compile(c.Struct("root" / node * "docs")).interpreted == ["root.peek", "root.next.peek"]


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (c.Bytes(2), 258),
        (c.Prefixed(c.Byte, c.GreedyBytes), bytearray(b"ab")),
        (c.Sequence(c.Byte, c.Byte), b"abc"),
        (c.GreedyRange(c.Byte), range(3)),
    ],
)
def test_lenient_values_build_as_in_the_interpreter(schema, value):
    assert tensorio.compile(schema).build(value) == schema.build(value)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("fault", ["raise Mismatch", "misspelt"])
def test_a_bug_in_generated_code_is_raised(fault, partial):
    fast = Compiled(fields.Counted(c.Byte, c.Struct("data" / fields.View(1))))
    for name in "parser", "builder":
        generated = getattr(fast, name)
        namespace = dict(generated.function.__globals__)
        exec(f"def broken(*arguments): {fault}", namespace)
        setattr(fast, name, generated._replace(function=namespace["broken"]))
    for job in lambda: fast.parse(b"\1a", partial=partial), lambda: fast.build([{"data": b"a"}]):
        with pytest.raises(Exception, match="a bug in tensorio's generated code") as caught:
            job()
        assert not isinstance(caught.value, tensorio.Error)


def test_a_token_of_any_length_is_read_through_windows():
    schema, text = c.Struct("n" / c.Byte, "text" / c.CString("ascii"), "end" / c.Byte), "x" * (3 << 20)
    assert tensorio.compile(schema).parse(fields.Rope([b"\1", text.encode(), b"\0\7"])).text == text


def test_parsing_lets_go_of_the_data_unless_the_value_is_lazy():
    data = bytearray(b"\2ab")
    schema = c.Struct("n" / c.Byte, "d" / c.Bytes(lambda context: min(context.n, len(context._.extra))))
    gc.disable()
    try:
        assert tensorio.compile(schema).parse(data, extra=memoryview(data)).d == b"ab"
        data.clear()  # which a view of it would forbid
    finally:
        gc.enable()
    assert tensorio.compile(c.Struct("x" / c.Lazy(c.Bytes(this._.n)))).parse(b"ab", n=2).x() == b"ab"


Sized = c.Struct("at" / c.Tell, "data" / c.Bytes(this._.size), "again" / c.Computed(this._root.size))
PLACES = {
    "struct": lambda inner: c.Struct("size" / c.Byte, "inner" / inner, "end" / c.Computed(this.inner.at)),
    "choice": lambda inner: c.Struct("size" / c.Byte, "inner" / c.If(this.size, inner)),
    "window": lambda inner: c.Struct("size" / c.Byte, "inner" / c.FixedSized(2, inner)),
}


@pytest.mark.parametrize("run", [lambda schema: schema, tensorio.compile], ids=["interpreted", "compiled"])
@pytest.mark.parametrize("place", PLACES)
def test_a_compiled_schema_is_a_field_of_another(place, run):
    plain, outer = PLACES[place](Sized), run(PLACES[place](tensorio.compile(Sized)))
    data = b"\2hi"
    assert outer.parse(data) == plain.parse(data)
    assert outer.build(value := {"size": 2, "inner": {"data": b"hi"}}) == plain.build(value)
    with pytest.raises(c.StreamError):
        outer.parse(data[:-1])


def test_a_compiled_field_runs_generated_code(monkeypatch):
    outer = c.Struct("records" / tensorio.compile(Record)[len(RECORDS)])
    data = c.Struct("records" / Record[len(RECORDS)]).build({"records": RECORDS})
    assert tensorio.compile(outer).interpreted == []
    monkeypatch.setattr(c.FormatField, "_parse", None)
    monkeypatch.setattr(c.FormatField, "_build", None)
    assert outer.build(outer.parse(data)) == data


def test_the_tools_look_through_a_compiled_field():
    outer = c.Struct("record" / tensorio.compile(Record))
    data = outer.build(fuzz.sample(outer, 1))
    assert "record.name" in [span.path for span in docs.explain({"file": data}, schema=outer)]
    with pytest.raises(tensorio.FormatError) as caught:
        tensorio.compile(outer).parse(b"name\0\1\0")
    assert caught.value.field == "record.values[0]"
