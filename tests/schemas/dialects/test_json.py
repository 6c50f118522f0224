"""JSON that keeps its text: exact rebuilds, minimal edits, and errors that say where."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorio.schemas.dialects.json import text as json_text
from tensorio.schemas.dialects.json.shapes import ANYTHING, Items, Natural, Number, Object
from tensorio.schemas.dialects.json.text import Document, Json
from tensorio.schemas.fields import Detail, Malformed

import tensorio

ANY = tensorio.compile(Json(ANYTHING))
SIZES = tensorio.compile(Json(Object("Sizes", "sizes" / Items(Natural()), "scale" / Number().optional())))
TEXT = '{\r\n\t"é" : [1.0, 1E3,  -0],\r\n\t"big": 1e999,\r\n\t"\\u0061": {"b": true}\r\n}\r\n'

values = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.0, 0.0, -0.0, "", "é\ud800", '],"']),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "é", "}"]), inner),
)


def failure(schema, data):
    with pytest.raises(tensorio.FormatError) as caught:
        schema.parse(data)
    return caught.value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_rebuild_is_exact(encoding):
    document = ANY.parse(TEXT.encode(encoding))
    assert document.value == json.loads(TEXT)
    assert ANY.build(document) == TEXT.encode(encoding)


@pytest.mark.parametrize(
    ("edit", "old", "new"),
    [
        (lambda value: value["a"].update(b=1), "true", "1"),
        (lambda value: value["é"].__setitem__(0, 1), "1.0", "1"),
        (lambda value: value["é"].append("ü"), "-0]", '-0,  "ü"]'),
        (lambda value: value["é"].pop(), ",  -0", ""),
        (lambda value: value.pop("big"), '"big": 1e999,\r\n\t', ""),
        (lambda value: value.update(z=[1, 2]), "true}", 'true},\r\n\t"z":[1,2]'),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_edit_rewrites_only_what_changed(edit, old, new, encoding):
    document = ANY.parse(TEXT.encode(encoding))
    edit(document.value)
    assert ANY.build(document) == TEXT.replace(old, new).encode(encoding)


@given(values, values, st.sampled_from([None, 2]))
def test_any_edit_is_read_back(old, new, indent):
    text = json.dumps(old, indent=indent).encode()
    assert repr(json.loads(ANY.build(Document(new, text)))) == repr(new)


def test_an_edit_of_a_repeated_key_wins():
    assert json.loads(ANY.build(ANY.parse(b'{"a":1,"b":2,"a":3}').updated({"a": 4}))) == {"a": 4, "b": 2}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_syntax_error_has_its_byte_offset(encoding):
    error = failure(ANY, '["éé", ?]'.encode(encoding))
    assert (error.kind, error.offset) == ("malformed", len('["éé", '.encode(encoding)))


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize(
    ("text", "bad", "field"),
    [
        ('{"é": 0, "sizes": [1, -2]}', b"-2", "sizes[1]"),
        ('{"sizes": [true]}', b"true", "sizes[0]"),
        ('{"sizes": [], "scale": 1e999}', b"1e999", "scale"),
    ],
)
def test_a_value_of_the_wrong_shape_is_located(mark, text, bad, field):
    error = failure(SIZES, data := mark + text.encode())
    assert (error.field, error.offset) == (field, data.index(bad))


@pytest.mark.parametrize("constant", [b"NaN", b"Infinity", b"-Infinity"])
def test_a_number_that_json_lacks_is_located(constant):
    before = b'{"\\"NaN Infinity": '
    assert failure(ANY, before + constant + b"}").offset == len(before)


def test_every_cut_is_called_truncated():
    data = '{"é\\u00e9\\n": [true, false, null, -1.5e+3], "b": {}}'.encode()
    assert {failure(ANY, data[:size]).kind for size in range(len(data))} == {"truncated"}


@pytest.mark.parametrize("data", [b"<html>", b"[NaN]", b"[1,]", b"{} t", b'"\xff"', b"[" * 10**5, b"1" * 10**5])
def test_what_is_not_json(data):
    assert failure(ANY, data).kind == "malformed"


@pytest.mark.parametrize("value", [{"sizes": [-1]}, {"sizes": [], "x": float("nan")}, {"sizes": [], "x": object()}])
def test_what_cannot_be_built(value):
    with pytest.raises(tensorio.BuildError):
        SIZES.build(value)


def test_the_size_limit(monkeypatch):
    monkeypatch.setattr(json_text, "MAX_JSON_BYTES", 4)
    assert ANY.parse(b"1234") == 1234
    assert "limit is 4" in failure(ANY, b"12345").cause


def spans_before_the_fault(data):
    found = []
    with pytest.raises(Malformed):
        for span in Json(Object("Sizes", "sizes" / Items(Natural()))).outline(memoryview(data), 0, len(data), Detail()):
            found.append((span.path, data[span.start : span.stop]))
    return [pair for pair in found if not pair[0].endswith("(key)")]


def test_the_members_before_a_fault_have_spans():
    data = '{"é": {"a": "ü"}, "sizes": [1, 2], "last": null}'.encode()
    whole = [(".é.a", '"ü"'.encode()), (".sizes[0]", b"1"), (".sizes[1]", b"2"), (".last", b"null")]
    for size in range(1, len(data)):
        assert spans_before_the_fault(data[:size]) == [pair for pair in whole if pair[1] in data[:size]]
    assert spans_before_the_fault(data.replace(b"1,", b"1")) == whole[:2]
