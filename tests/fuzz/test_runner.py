"""Testing loaders with the command."""

import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorio
from tensorio.fuzz import corpus, crashes, outputs
from tests.support import ROOT, loaders, missing

pytestmark = pytest.mark.slow


def python(*words):
    return shlex.join([sys.executable, "-SI", *map(str, words)]).replace("\\", "/")


def run(cli, *words):
    result = cli("fuzz", *words, "--json")
    assert result.code < 2, result.err
    return result.code, json.loads(result.out)["findings"]


def toy(bugs):
    return python(ROOT / "tests/support/toy_loader.py", bugs, "{}")


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    # With leak detection off, a report used to end in exit code 1. The limit spares the machine huge allocations.
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0:abort_on_error=0:max_allocation_size_mb=64")
    compiler = shutil.which("cc") if sys.platform == "linux" else None
    if not compiler:
        (missing if sys.platform == "linux" else pytest.skip)("a C compiler with AddressSanitizer")
    return lambda format, bugs: f"{loaders.built(compiler, format, bugs, tmp_path)} {{}} {{out}}"


@pytest.mark.parametrize("format", loaders.SUBSETS)
def test_five_planted_bugs_give_five_findings_and_their_fixes_pass(cli, tmp_path, compiled, format):
    folder, buggy, fixed = tmp_path / "findings", compiled(format, loaders.ALL_BUGS), compiled(format, 0)
    code, findings = run(
        cli,
        format,
        *loaders.SUBSETS[format],
        "--run",
        buggy,
        "--out",
        folder,
        "--count",
        600 if format == "barracuda" else 320,
    )
    assert code == 1 and {finding["outcome"] for finding in findings} == {"crash"}
    assert sorted(finding["where"].split()[0] for finding in findings) == sorted(loaders.FUNCTIONS[format])
    expectations = [finding["expect"] == "accept" for finding in findings]
    assert expectations == sorted(expectations, reverse=True), "crashes on valid files come first"
    for finding in findings:
        own = (folder / finding["entry"]).parent
        assert finding["where"].split()[1] in (own / "stderr.txt").read_text()
    again = subprocess.run(["sh", own / "command.txt"], capture_output=True, text=True)
    assert finding["where"].split()[1] in again.stderr
    assert run(cli, folder, "--run", fixed) == (0, [])


def test_a_correct_loader_has_no_findings(cli, compiled):
    assert run(
        cli, "safetensors", *loaders.SUBSETS["safetensors"], "--run", compiled("safetensors", 0), "--count", 200
    ) == (0, [])


def test_runs_repeat_and_only_new_findings_fail(cli, tmp_path, compiled):
    old, new = compiled("safetensors", 0b01000), compiled("safetensors", 0b11000)
    words = "safetensors", *loaders.SUBSETS["safetensors"], "--count", 40
    for jobs in "13":
        assert run(cli, *words, "--run", old, "--out", tmp_path / jobs, "--jobs", jobs)[0] == 1
    assert (tmp_path / "1/index.json").read_bytes() == (tmp_path / "3/index.json").read_bytes()
    assert run(cli, tmp_path / "1", "--run", old)[0] == 1
    assert run(cli, *words, "--run", old, "--known", tmp_path / "1", "--seed", 5)[0] == 0
    result = cli("fuzz", *words, "--run", new, "--known", tmp_path / "1", "--out", tmp_path / "new")
    assert result.code == 1 and "1 finding besides 1 known" in result.out
    assert result.out.splitlines()[3].split()[:2] == ["crash", "use"]


@pytest.mark.parametrize(
    ("bug", "outcome", "faults"),
    [
        ("no-offset-check", "crash", "offset-out-of-range"),
        ("ignores-eof", "fault-accepted", "truncated"),
        ("bytes-for-units", "valid-refused", "none"),
        ("counts-down", "hang", "negative"),
    ],
)
def test_each_outcome_is_one_finding_without_a_sanitizer(cli, tmp_path, bug, outcome, faults):
    subject = "barracuda" if faults == "none" else ROOT / "samples/tiny.nn"
    words = "--faults", faults, "--count", 6 if faults == "none" else 24, "--timeout", 3, "--out", tmp_path
    code, findings = run(cli, subject, "--run", toy(bug), *words)
    assert code == 1 and [finding["outcome"] for finding in findings] == [outcome]
    assert faults != "none" or (tmp_path / findings[0]["entry"]).stat().st_size < 150, "it is shrunk"


def test_a_folder_of_the_first_version_is_replayed(cli):
    """The folder is as `tensorio fuzz barracuda --run ... --out` wrote it in the first release."""
    folder = ROOT / "tests/fuzz/findings-v1"
    code, findings = run(cli, folder, "--run", toy("trusts-counts,ignores-eof"))
    saved = json.loads((folder / "index.json").read_text())
    assert code == 1 and not any("version" in record for record in saved)
    assert {finding["outcome"] for finding in findings} == {"crash", "fault-accepted"}
    assert sum(finding["seen"] for finding in findings) == len(saved)
    assert run(cli, folder, "--run", toy("none")) == (0, [])


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('[{"entry": "a/x", "files": ["x"], "expect": "accept", "format": "this:s"}]', "is no name"),
        ('[{"version": 3}]', "upgrade tensorio"),
        ('{"weight_map": {}}', "no index of cases"),
        ('[{"entry": "../x", "files": ["x"], "expect": "accept"}]', "do not lie in its folder"),
        ('[{"entry": "a/x", "files": ["x"], "expect": "accept"}]', "no such file"),
    ],
)
def test_a_bad_index_is_refused(cli, tmp_path, index, message):
    (tmp_path / "index.json").write_text(index)
    result = cli("fuzz", tmp_path, "--run", toy("none"))
    assert result.code == 2 and message in result.err


def test_returning_minus_one_is_a_refusal(cli, tmp_path):
    code, findings = run(cli, "npy", "--run", python("-c", "import os; os._exit(-1)"), "--count", 4, "--out", tmp_path)
    assert (code, [finding["outcome"] for finding in findings]) == (1, ["valid-refused"])
    assert crashes.death_of(0xFFFFFFFF, windows=True) is None
    assert crashes.death_of(0xC0000005, windows=True) == "access violation"
    assert [crashes.death_of(3, said, windows=True) for said in ("bad", "Assertion failed: n")] == [None, "abort"]


def test_a_loader_that_zeroes_the_weights_is_caught(cli, tmp_path):
    script = (
        "import sys; d = open(sys.argv[1], 'rb').read(); n = 8 + int.from_bytes(d[:8], 'little');"
        "open(sys.argv[2], 'wb').write({})"
    )
    words = "safetensors", "--dtype", "float32,int16", "--entry", ".safetensors", "--faults", "none", "--count", 6
    for wrote in "d[n:]", "d":
        assert run(cli, *words, "--run", python("-c", script.format(wrote), "{}", "{out}")) == (0, [])
    for wrote in "bytes(len(d) - n)", "d[:n] + bytes(len(d) - n)":
        _, findings = run(
            cli, *words, "--run", python("-c", script.format(wrote), "{}", "{out}"), "--out", tmp_path, "-f"
        )
        assert [finding["outcome"] for finding in findings] == ["wrong-values"]


def test_values_may_be_widened_reordered_or_renamed(tmp_path):
    expected = {"a": np.array([[1.5, np.nan]], np.float16), "b": np.arange(6, dtype=np.float32).reshape(2, 3)}
    (tmp_path / "values").write_bytes(expected["b"].tobytes() + expected["a"].astype(np.float32).tobytes())
    assert outputs.difference(tmp_path, expected) is None
    (tmp_path / "values").unlink()
    assert outputs.difference(tmp_path, expected).kind == "absent"
    np.savez(tmp_path / "values", expected["a"].astype(np.float64), expected["b"].ravel())
    assert outputs.difference(tmp_path, expected) is None
    np.savez(tmp_path / "values", a=expected["a"], b=expected["b"].reshape(3, 2))
    assert outputs.difference(tmp_path, expected).kind == "shape"


def test_a_large_model_is_copied_once_and_each_case_has_one_fault(cli, tmp_path, monkeypatch):
    path, log = tmp_path / "big.gguf", tmp_path / "log"
    tensorio.save(path, {name: np.ones((256, 256), np.float32) for name in "ab"})
    valid, copies, write_files = path.read_bytes(), [], corpus.write_files
    monkeypatch.setattr(
        "tensorio.fuzz.loader.write_files", lambda to, files: copies.extend(files) or write_files(to, files)
    )
    script = (
        "import sys; a, b = (open(p, 'rb').read() for p in sys.argv[1:3]);"
        "d = [i for i in range(2048) if a[i] != b[i]]; assert a[2048:] == b[2048:];"
        "print(d[-1] - d[0] + 1 if d else 0, file=open(sys.argv[3], 'a')); sys.exit(bool(d))"
    )
    loader = python("-c", script, "{}", path, log)
    assert run(cli, path, "--run", loader, "--faults", "huge,negative", "--count", 12, "--jobs", 1) == (0, [])
    widths = list(map(int, log.read_text().split()))
    assert len(widths) == 12 and widths[0] == 0 and all(0 < width <= 8 for width in widths[1:])
    assert copies == ["big.gguf"] and path.read_bytes() == valid


def test_seconds_end_a_run_that_has_no_count(cli):
    result = cli("fuzz", "npy", "--faults", "none", "--run", python("-c", "pass"), "--seconds", 0.5, "--json")
    assert result.code == 0 and 0 < json.loads(result.out)["cases"] < 1000


def test_a_loader_that_cannot_be_run(cli):
    assert "cannot run" in cli("fuzz", "barracuda", "--run", "no-such-program {}; echo", "--count", 1).err
