"""Generated models, their faults, and the folders that they are written to."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import zipfile
from itertools import islice

import construct as c
import numpy as np
import pytest
from hypothesis import Phase, find, given, settings

import tensorio
from tensorio import fuzz
from tensorio.adapter import registry
from tensorio.fuzz import corpus
from tensorio.fuzz.cases import cases, shrink
from tensorio.fuzz.choices import Tape
from tensorio.fuzz.damage import pattern_of
from tensorio.fuzz.subjects import FormatSubject, subject_of
from tests.fuzz.test_values import Packet
from tests.support import ROOT, contents

every_format = pytest.mark.parametrize("format", registry.built_in())
TINY = ROOT / "samples/tiny.nn"


def written(cli, folder, *words):
    result = cli("fuzz", *words, "--out", folder)
    assert result.code == 0, result.err
    return json.loads((folder / "index.json").read_text())


def files_of(case):
    return {name: bytes(data) for name, data in case.files.items()}


def test_a_corpus_is_reproducible_and_indexed(cli, tmp_path):
    for folder in "ab":
        assert cli("fuzz", "safetensors", "--out", tmp_path / folder, "--count", 120, "--seed", 3).code == 0
    first, second = (
        {p.relative_to(tmp_path / f): p.read_bytes() for p in (tmp_path / f).rglob("*") if p.is_file()} for f in "ab"
    )
    assert first == second
    index = json.loads((tmp_path / "a/index.json").read_text())
    assert {record["fault"]["kind"] for record in index if "fault" in record} == set(fuzz.KINDS) - {"bad-checksum"}
    for record in index:
        if record["expect"] == "accept":
            loaded = tensorio.load(tmp_path / "a" / record["entry"])
            assert [t["sha256"] for t in record["tensors"]] == [
                hashlib.sha256(a.tobytes()).hexdigest() for a in loaded.values()
            ]
    assert "not empty" in cli("fuzz", "safetensors", "--out", tmp_path / "a").err


def test_the_command_takes_a_schema_of_ones_own(cli, tmp_path):
    assert cli("fuzz", "tests.fuzz.test_values:Packet", "--out", tmp_path, "--count", 12).code == 0
    for record in json.loads((tmp_path / "index.json").read_text()):
        data = (tmp_path / record["entry"]).read_bytes()
        if record["expect"] == "refuse":
            with pytest.raises(c.ConstructError):
                Packet.parse(data)
        else:
            assert Packet.parse(data).head.version == 4
    assert cli("fuzz", "tests.fuzz.test_values:Absent", "--out", tmp_path).code == 2


def test_a_missing_file_is_missing_in_a_folder_that_is_written_again(tmp_path):
    case = next(case for case in cases(FormatSubject("ncnn"), kinds=["missing-file"]) if case.fault)
    corpus.write_case(tmp_path, case._replace(fault=None))
    corpus.write_case(tmp_path, case)
    assert {path.name for path in (tmp_path / case.name).iterdir()} == set(case.files)


@pytest.mark.parametrize("format", ["safetensors", "onnx"])
def test_most_models_under_hypothesis_differ_and_hold_a_value(format):
    distinct = set()

    @settings(max_examples=100, derandomize=True)
    @given(fuzz.models(format, large=False))
    def collect(example):
        if any(array.size for array in example.tensors.values()):
            distinct.add(tuple(example.files.values()))

    collect()
    assert len(distinct) >= 70


def test_one_case_in_ten_is_large_in_every_way():
    valid = [case for case in islice(cases(FormatSubject("safetensors")), 600) if not case.fault]
    large = [case for case in valid if "large" in case.labels]
    assert len(valid) == 150 and len(large) == 60
    assert max(len(case.tensors) for case in large) > 256
    assert max(len(name) for case in large for name in case.tensors) > 1 << 15
    assert max(array.ndim for case in large for array in case.tensors.values()) >= 32
    assert max(array.size for case in large for array in case.tensors.values()) > 1 << 16
    for case in large:
        assert contents(tensorio.load(case.files)) == contents(case.tensors)


def test_the_first_cases_overflow_every_name_and_list_and_have_every_kind_of_fault():
    first = list(islice(cases(FormatSubject("barracuda")), 60))
    valid = [tensorio.open(files_of(case)).container for case in first if not case.fault]
    layers = [layer for file in valid for layer in file["layers"]]
    assert max(len(layer["name"]) for layer in layers) > 1 << 15
    assert max(len(layer["datasets"]) for layer in layers) > 64 and max(len(file["layers"]) for file in valid) > 64
    assert {case.fault.kind for case in first if case.fault} == set(fuzz.KINDS) - {"missing-file", "bad-checksum"}


def test_shrinking_leaves_large_only_what_matters():
    subject = FormatSubject("barracuda")

    def overflows(case):
        return any(len(layer["name"]) > 256 for layer in tensorio.open(files_of(case)).container["layers"])

    case = next(case for case in cases(subject, kinds=()) if overflows(case))
    assert case.size > 200_000 and shrink(case, subject, overflows, 12, lambda: True).size < 10_000


def test_a_long_npy_header_is_one_that_numpy_reads():
    longest = max(
        islice(cases(FormatSubject("npy"), kinds=()), 40), key=lambda case: files_of(case)["model.npy"].count(b" ")
    )
    data = files_of(longest)["model.npy"]
    assert data.index(b"\n", 12) > 4096 and np.load(io.BytesIO(data)).shape == longest.tensors["array"].shape


@pytest.mark.parametrize("format", ["npy", "safetensors"])
def test_a_fault_leaves_a_member_of_a_text_header_out(format):
    series = islice(cases(FormatSubject(format), kinds=["bad-tag"]), 40)
    case = next(case for case in series if case.fault and case.fault.pattern.endswith("shape.(key)"))
    assert case.fault.rule and re.search(rb"sh\?pe|sha\?e", files_of(case)[case.fault.file])


def test_hypothesis_makes_large_models_too():
    assert find(
        fuzz.models("safetensors"),
        lambda example: len(example.tensors) > 32,
        settings=settings(max_examples=2000, phases=[Phase.generate]),
    )


@settings(max_examples=30)
@given(fuzz.models("safetensors", dtype=[np.float32, "int8"], entry="safetensors", ascii=True))
def test_a_subset_holds_nothing_else(example):
    assert list(example.files) == ["model.safetensors"]
    assert {array.dtype.name for array in example.tensors.values()} <= {"float32", "int8"}
    assert all(name.isascii() for name in example.tensors)


def test_the_command_narrows_and_tags_cases(cli, tmp_path):
    subset = "--version", "2", "--dtype", "Q4_0,float16", "--faults", "huge,negative", "--only", "entry=.gguf"
    index = written(cli, tmp_path, "gguf", "--count", 40, *subset)
    assert {record["fault"]["kind"] for record in index if "fault" in record} == {"huge", "negative"}
    assert {dtype for record in index for dtype in record["variant"].get("dtype", ())} == {"Q4_0", "float16"}
    for record in index:
        assert record["variant"]["version"] == ["2"]
        assert (tmp_path / record["entry"]).read_bytes()[4:8] == b"\2\0\0\0"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nope"], "unknown format"),
        (["absent.nn"], "no such file"),
        (["npy", "--dtype", "float32,flaot16"], "no npy model has the dtype 'flaot16'; there are"),
        (["safetensors", "--version", "1"], "safetensors models have no version"),
        (["safetensors", "--runnable"], "cannot be made runnable"),
        (["npy", "--faults", "cut"], "no fault of the kind 'cut'"),
        ([TINY, "--dtype", "float16"], "used as it is"),
    ],
)
def test_what_cannot_be_made_is_refused(cli, tmp_path, words, message):
    result = cli("fuzz", *words, "--out", tmp_path)
    assert result.code == 2 and message in result.err
    assert not list(tmp_path.iterdir())


@every_format
def test_our_reader_refuses_what_a_fault_alone_condemns(format):
    """These faults get their rule with no help from the format, so this tests the format's checks."""
    subject, condemned = FormatSubject(format), 0
    for seed in range(8):
        target = subject.target(subject.specimen(Tape(seed)))
        for number in range(25):
            fault = target.fault(Tape(f"{seed}/{number}"), lambda sort: 0)
            if fault.rule:
                condemned += 1
                with pytest.raises(tensorio.Error):
                    tensorio.load(
                        {name: bytes(data) for name, data in fault.applied(target.files).items()}, format=format
                    )
    assert condemned >= 8


def test_a_reader_that_checks_nothing_does_not_excuse_a_fault(monkeypatch):
    monkeypatch.setattr(FormatSubject, "read", lambda self, source: None)
    faults = [case.fault for case in islice(cases(subject_of(TINY)), 300) if case.fault]
    cuts = [fault for fault in faults if fault.pattern == "tensors"]
    counts = [fault for fault in faults if fault.kind in ("huge", "negative") and fault.field.endswith(".count")]
    assert cuts and counts and all(fault.rule for fault in cuts + counts)


def test_faults_reach_inside_an_archive_and_leave_it_whole():
    np.savez(buffer := io.BytesIO(), first=np.arange(6).reshape(2, 3), second=np.ones(4))
    valid, inside = zipfile.ZipFile(buffer), 0
    starts = [buffer.getvalue().index(valid.read(name)) for name in valid.namelist()]
    for case in islice(cases(subject_of(buffer.getvalue()), kinds=set(fuzz.KINDS) - {"truncated"}), 300):
        if case.fault and any(start <= case.fault.offset < start + 128 for start in starts):
            inside += 1
            archive = zipfile.ZipFile(io.BytesIO(files_of(case)["model.npz"]))
            changed = [name for name in valid.namelist() if archive.read(name) != valid.read(name)]  # checks the CRC
            assert len(changed) == 1
    assert inside >= 6


def test_faults_reach_inside_a_deflated_member_and_leave_the_archive_whole():
    np.savez_compressed(buffer := io.BytesIO(), first=np.ones(4), second=np.arange(6).reshape(2, 3))
    valid = zipfile.ZipFile(buffer)
    inside = [
        case
        for case in islice(cases(subject_of(buffer.getvalue())), 120)
        if case.fault and ".header." in case.fault.field
    ]
    for case in inside:
        archive = zipfile.ZipFile(io.BytesIO(files_of(case)["model.npz"]))
        assert [name for name in valid.namelist() if archive.read(name) != valid.read(name)] == ["second.npy"]
        assert archive.getinfo("second.npy").compress_type == zipfile.ZIP_DEFLATED and case.fault.rule
    assert {case.fault.kind for case in inside} >= {"huge", "negative", "overflowing-shape", "bad-tag"}


@settings(max_examples=30)
@given(fuzz.damaged(TINY, faults=["negative", "truncated"]))
def test_a_real_model_gets_one_labelled_fault(case):
    valid, damaged = TINY.read_bytes(), case.files["tiny.nn"]
    assert damaged != valid and damaged[: case.offset] == valid[: case.offset]
    if case.kind == "truncated":
        assert len(damaged) == case.offset
    else:
        assert case.kind == "negative" and damaged[case.offset + 8 :] == valid[case.offset + 8 :]
    assert contents(case.tensors) == contents(tensorio.load(TINY))


def test_a_pattern_has_no_index_and_no_free_key():
    declared = {"header", "shape"}
    for path in "header.bias.shape[0]", "header['a.b]\\''].shape[1]", 'header["it\'s"].shape':
        assert pattern_of(path, declared) == "header.*.shape"


def test_the_command_takes_a_plugin(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "import tensorio.formats.npy as npy\n\nclass Mine(npy.NpyFormat):\n"
        "    name, suffixes, signature = 'mine', ('.mine',), None\n"
    )
    command = [sys.executable, "-m", "tensorio", "fuzz", "plugin:Mine", "--count", "8", "--out", "cases", "--json"]
    ended = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert [record["format"] for record in json.loads(ended.stdout)] == ["mine"] * 8, ended.stderr


@pytest.mark.parametrize(
    ("format", "ending"), [("tfjs", "weights_manifest.json"), ("gguf", "-00001-of-00002.gguf"), ("ncnn", "param.bin")]
)
def test_any_entry_can_be_asked_for_or_left_out(format, ending):
    for seed in range(5):
        assert next(iter(fuzz.example(format, seed, entry=ending).files)).endswith(ending)
        assert not next(iter(fuzz.example(format, seed, without=f"entry={ending}").files)).endswith(ending)
