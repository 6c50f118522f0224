"""No built-in schema needs the interpreter, which is over ten times slower."""

import pytest

import tensorio
from tensorio import fuzz, schemas
from tensorio.adapter import registry
from tensorio.compiler import Compiled, trace
from tests.support import corpus_cases

FILES = {
    f"{name}: {title}": schema
    for name in dir(schemas)
    for title, schema in getattr(getattr(schemas, name), "FILES", {}).items()
}


@pytest.mark.parametrize("title", FILES)
def test_every_field_has_generated_code(title):
    assert tensorio.compile(FILES[title]).interpreted == []


@pytest.mark.parametrize("format", registry.built_in())
def test_constructs_own_compiler_gives_the_same(format):
    for seed in range(5):
        reader = tensorio.open(fuzz.example(format, seed).files).binding.parsed.reader
        for reading in reader.readings:
            data, theirs = bytes(reading.data(reader.source)), reading.schema.compile()
            value = theirs.parse(data, **reading.params)
            assert value == reading.schema.parse(data, **reading.params)
            assert theirs.build(value, **reading.params) == data


@pytest.fixture
def no_interpreter(monkeypatch):
    def fail(*arguments, **keywords):
        pytest.fail("generated code handed over to the interpreter")

    def only_for_errors(*arguments, traced=trace.trace, **keywords):
        root = traced(*arguments, **keywords)
        return root if root.error else fail()

    monkeypatch.setattr(trace, "trace", only_for_errors)
    monkeypatch.setattr(Compiled, "_interpret", fail)


def read_and_rebuild(source, format):
    with tensorio.open(source, format=format) as model:
        return model.to_bytes()


@pytest.mark.parametrize("format", registry.names())
def test_generated_models_are_never_handed_over(format, no_interpreter):
    for seed in range(12):
        files = fuzz.example(format, seed, large=seed == 0).files
        assert read_and_rebuild(files, format)


@pytest.mark.parametrize("case", corpus_cases())
def test_real_models_are_never_handed_over(case, no_interpreter):
    if "object-pickle" in case["case"]:
        pytest.skip("it is refused")
    assert read_and_rebuild(case["path"], None)
