"""`open` reads every format through its schema, and no other way. The calls are counted."""

import json
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import tensorio
from tensorio import fuzz
from tensorio.adapter import registry
from tensorio.compiler import Compiled

SEEDS = range(12)


class Call(NamedTuple):
    schema: object
    data: bytes
    value: object


@pytest.fixture
def calls(monkeypatch):
    """Every parse by a schema that succeeds from here on."""
    seen, parse = [], Compiled.parse

    def counted(compiled, data, /, **params):
        value = parse(compiled, data, **params)
        seen.append(Call(compiled.schema, bytes(data), value))
        return value

    monkeypatch.setattr(Compiled, "parse", counted)
    return seen


@pytest.mark.parametrize("format", registry.built_in())
def test_each_recorded_reading_took_place(format, calls):
    for seed in SEEDS:
        files = fuzz.example(format, seed, large=seed == 0).files
        calls.clear()
        parsed = tensorio.open(files).binding.parsed
        assert parsed.reader.readings
        for reading in parsed.reader.readings:
            data = bytes(reading.data(parsed.reader.source))
            # An archive's member is parsed from its first bytes, which may go on past the header.
            assert any(call.schema is reading.schema and call.data.startswith(data) for call in calls)


@pytest.mark.parametrize("format", registry.built_in())
def test_the_container_is_what_one_parse_of_the_entry_gave(format, calls):
    for seed in SEEDS:
        files = fuzz.example(format, seed, large=seed == 0).files
        calls.clear()
        model = tensorio.open(files)
        of_entry = [call for call in calls if call.data == files[model.files[0]]]
        assert len([call for call in of_entry if call.value is model.container]) == 1
        assert len({id(call.schema) for call in of_entry}) == len(of_entry)


@pytest.mark.parametrize("count", [1, 5000])
@pytest.mark.parametrize("entry", ["m.safetensors", "model.json"])
def test_a_json_text_of_any_size_is_decoded_once(tmp_path, entry, count):
    tensorio.save(tmp_path / entry, {f"layer.{number}": np.zeros(1, "float32") for number in range(count)})
    with mock.patch("json.loads", wraps=json.loads) as loads:
        tensorio.load(tmp_path / entry)
    assert loads.call_count == 1
