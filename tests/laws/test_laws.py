"""What holds for every registered format, on models and faults that come from its schema."""

import itertools
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import assume, given, settings

import tensorio
from tensorio import fuzz
from tensorio.adapter import registry
from tensorio.files import local, ranges
from tests.support import contents, exactly, write_files

every_format = pytest.mark.parametrize("format", registry.built_in())


def holds_for(strategy, law, share=1.0):
    settings(max_examples=int(settings().max_examples * share))(given(strategy)(lambda case: law(case)))()


def readings(model):
    """Each schema that opening the model used, with the bytes and keywords that it was given."""
    source, readings = model.binding.source, model.binding.parsed.reader.readings
    return [(reading.schema, bytes(reading.data(source)), reading.params) for reading in readings]


@every_format
def test_a_loader_gets_the_tensors_that_were_drawn(format):
    def law(example):
        with tensorio.open(example.files) as model:
            assert model.format == format
            assert list(model) == list(example.tensors)
            assert contents(model) == contents(example.tensors)
            for name, tensor in model.tensors.items():
                assert (tensor.shape, tensor.dtype) == (model[name].shape, model[name].dtype)
                assert not (tensor.is_view and model[name].flags.writeable)
            assert model.to_bytes() == example.files
        loaded = tensorio.load(example.files)
        assert contents(loaded) == contents(example.tensors)
        assert all(array.flags.writeable and array.flags.aligned for array in loaded.values())

    holds_for(fuzz.models(format, unusual=True), law)


@every_format
def test_build_and_parse_are_inverses_both_compiled_and_interpreted(format):
    def law(example):
        for schema, data, params in readings(tensorio.open(example.files)):
            value = schema.parse(data, **params)
            assert schema.build(value, **params) == data
            assert tensorio.compile(schema).parse(data, **params) == value
            assert tensorio.compile(schema).build(value, **params) == data

    holds_for(fuzz.models(format, unusual=True), law, 0.5)


@every_format
def test_any_value_of_the_entry_schema_is_parsed_back(format):
    schema = registry.get(format).schema

    def law(value):
        data = schema.build(value)
        assert schema.parse(data) == value
        assert tensorio.compile(schema).build(tensorio.compile(schema).parse(data)) == data

    holds_for(fuzz.from_schema(schema), law, 0.3)


@every_format
def test_a_file_read_through_windows_is_the_same_model(format, tmp_path, monkeypatch):
    """Every file counts as large here, and each window is as short as it may be."""
    monkeypatch.setattr(ranges, "SMALL_FILE", 0)
    monkeypatch.setattr(ranges.File, "small", 16)
    monkeypatch.setattr(ranges.File, "_read_ahead", lambda file, start: 1)
    monkeypatch.setattr(local, "_outwait", lambda modified: None)
    folders = (tmp_path / str(number) for number in itertools.count())

    def outcome(source):
        try:
            with tensorio.open(source, format=format) as model:
                return contents(model), contents(tensorio.load(model)), model.to_bytes(), repr(model.metadata)
        except tensorio.Error as error:
            return getattr(error, "kind", None)

    def law(case):
        for files in (case.original.files, case.files):
            assert outcome(write_files(next(folders), files)) == outcome(files)

    holds_for(fuzz.damaged(format), law, 0.4)


@every_format
def test_the_header_alone_lists_the_same_tensors(format):
    def law(example):
        with tensorio.open(example.files, header_only=True) as model:
            assert {name: t.shape for name, t in model.tensors.items()} == {
                name: array.shape for name, array in example.tensors.items()
            }

    holds_for(fuzz.models(format, unusual=True), law, 0.3)


@every_format
def test_an_edit_changes_that_tensor_alone(format):
    def law(example):
        model = tensorio.open(example.files)
        names = [name for name, tensor in model.tensors.items() if tensor.is_view and tensor.size > 1]
        for name in names[:1]:
            flipped = model[name].ravel()[::-1].reshape(model[name].shape)
            model[name] = flipped
            saved = model.to_bytes()
            # A last sample of 13 before a final LF may just as well be a sample of 10 after a text transfer.
            assume(format != "netpbm" or not saved[model.files[0]].endswith(b"\r\n"))
            assert contents(tensorio.open(saved)) == contents(example.tensors) | {name: exactly(flipped)}

    holds_for(fuzz.models(format, unusual=True), law, 0.5)


def may_leave_a_smaller_model(format, case):
    if format == "onnx":  # protobuf has no end mark: what comes before a field of the outermost message is a message
        return case.kind == "truncated" and re.fullmatch(r"[^.]+\.tag", case.field)
    if format == "tflite":  # a FlatBuffer cannot tell that it once had a tensor, or that its file was not packed
        return case.kind != "truncated" and case.file.endswith(".tflite")
    return case.field == "document.weightsManifest.(key)"  # a topology alone is a model too


@every_format
def test_damage_gives_a_format_error_or_a_whole_model(format):
    def law(case):
        try:
            model = tensorio.open(case.files, format=format)
            values, _ = contents(model), repr(model.metadata)
        except tensorio.FormatError as error:
            assert error.file is not None
            assert error.offset is not None or error.kind == "missing-file"
            return
        except tensorio.Error:
            return  # a tag that names a type whose values are not decoded
        assert not case.must_refuse
        assert case.kind != "missing-file"
        assert not (case.kind == "huge" and case.field.endswith(".count"))
        assert model.to_bytes() == {name: case.files[name] for name in model.files}
        if not may_leave_a_smaller_model(format, case):
            assert len(model.files) == len(case.files) or len(values) == len(case.tensors), "a file was lost unnoticed"
        for schema, data, params in readings(model):
            assert tensorio.compile(schema).parse(data, **params) == schema.parse(data, **params)
        if case.kind == "truncated" and case.field.startswith("tensors["):
            # Only spacing after the last value can go unnoticed, and with it any images that followed.
            assert list(values.values()) == list(contents(case.tensors).values())[: len(values)]
            assert len(values) > [f"tensors[{name!r}]" for name in case.tensors].index(case.field)

    holds_for(fuzz.damaged(format, unusual=True), law, 1.5)


@every_format
def test_many_threads_share_one_model(format):
    def use(model):
        return contents(model), repr(model.metadata), [t.axes for t in model.tensors.values()], model.to_bytes()

    with ThreadPoolExecutor(8) as pool:
        for seed in range(10):
            files = fuzz.example(format, seed).files
            assert list(pool.map(use, [tensorio.open(files)] * 8)) == [use(tensorio.open(files))] * 8


@every_format
def test_a_model_pickles_with_its_values(format, tmp_path):
    for seed in range(5):
        example = fuzz.example(format, seed)
        for source in (example.files, write_files(tmp_path / str(seed), example.files)):
            assert contents(pickle.loads(pickle.dumps(tensorio.open(source)))) == contents(example.tensors)
