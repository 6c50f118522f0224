import json
import os
import subprocess
import sys

import numpy as np
import pytest

import tensorio
from tensorio import fuzz
from tensorio.cli import COMMANDS
from tests.support import ROOT, contents, write_files

TINY = ROOT / "samples/tiny.nn"
COMMAND = [sys.executable, "-m", "tensorio"]


def test_inspect_prints_a_summary_and_a_table(cli):
    result = cli("inspect", TINY)
    lines = [line.split() for line in result.out.splitlines()]
    assert (result.code, result.out.splitlines()[0]) == (0, "tiny.nn: barracuda, 4 tensors, 178 values, 712 B")
    assert ["hidden/kernel", "float32", "8x1x1x16", "512", "B", "raw"] in lines
    assert ["outputs", "action"] in lines


@pytest.mark.parametrize("form", ["barracuda", "onnx", "tflite", "sentis", "ncnn"])
def test_layers_as_json_leave_out_the_facts_about_operators(form, cli, tmp_path):
    files = fuzz.example(form, 1).files
    write_files(tmp_path, files)
    layers = json.loads(cli("inspect", tmp_path / next(iter(files)), "--layers", "--json").out)["layers"]
    assert {tuple(layer) for layer in layers} == {("name", "type", "inputs", "outputs", "weights", "numbers", "module")}


def test_inspect_as_json(cli):
    report = json.loads(cli("inspect", TINY, "--json").out)
    first = report["tensors"][0]
    assert (report["format"], report["metadata"]["version"], first["shape"]) == ("barracuda", 16, [8, 1, 1, 16])
    assert TINY.read_bytes()[first["offset"] :][:4] == np.float32(-0.5).tobytes()


def test_text_from_a_file_cannot_steer_the_terminal(cli, tmp_path):
    nasty = "\x1b]0;title\x07\x9b2J\u202e\n"
    tensorio.save(path := tmp_path / "m.safetensors", {nasty: np.full(1, 1e9)}, {nasty: nasty})
    for result in (
        cli("inspect", path),
        cli("inspect", path, "--json"),
        cli("convert", path, path, "-f", "--dtype", "float16"),
    ):
        text = result.out + result.err
        assert "title" in text
        assert text.replace("\n", "").isprintable()


def test_convert_replaces_only_with_force(cli, tmp_path):
    (out := tmp_path / "out.safetensors").write_bytes(b"mine")
    refused = cli("convert", TINY, out)
    assert (refused.code, out.read_bytes(), "--force" in refused.err) == (2, b"mine", True)
    assert cli("convert", TINY, out, "--force").code == 0
    assert contents(tensorio.load(out)) == contents(tensorio.load(TINY))


def test_bad_input_is_one_line_and_exit_code_2(cli, tmp_path):
    (cut := tmp_path / "cut.nn").write_bytes(TINY.read_bytes()[:600])
    result = cli("inspect", cut)
    assert (result.code, result.err.count("\n")) == (2, 1)
    assert "cut.nn, offset" in result.err
    assert "hidden/kernel" in cli("inspect", cut, "--header-only").out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, command):
    result = cli(command, "--help")
    assert result.code == 0
    assert f"  tensorio {command} " in result.out.partition("example")[2]


def test_pipes_in_and_out():
    words = [*COMMAND, "convert", "-", "-", "--format", "safetensors"]
    result = subprocess.run(words, input=TINY.read_bytes(), capture_output=True, check=True, cwd=ROOT)
    assert contents(tensorio.load(result.stdout)) == contents(tensorio.load(TINY))


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_convert_shows_progress_on_a_terminal(tmp_path):
    ours, theirs = os.openpty()
    words = [*COMMAND, "convert", TINY, tmp_path / "out.safetensors"]
    subprocess.run(words, stderr=theirs, check=True, cwd=ROOT, env=os.environ | {"TERM": "xterm"})
    assert b"Writing" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)


def test_loading_imports_nothing_heavy():
    script = f"import sys, tensorio; tensorio.load({str(TINY)!r}); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True, cwd=ROOT
    ).stdout.split()
    assert not {"ml_dtypes", "rich", "hypothesis", "tensorio.formats.onnx", "tensorio.compiler.builder"} & set(modules)


def test_a_page_never_replaces_a_model(cli, tmp_path):
    (model := tmp_path / "m.nn").write_bytes(TINY.read_bytes())
    assert cli("explain", model, "--html", model, "--force").code == 2
    assert model.read_bytes() == TINY.read_bytes()


def test_a_job_that_would_prove_nothing_is_refused(cli, tmp_path):
    assert "no tensor to compare" in cli("diff", TINY, TINY, "--exclude", "*").err
    assert "only weights" in cli("convert", TINY, tmp_path / "m.safetensors", "--verify").err
