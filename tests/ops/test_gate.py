"""`check` on a project's tree: every model is found, and nothing else is judged."""

import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorio
from tensorio.adapter import registry
from tensorio.adapter.reader import Reader
from tensorio.ops.checking import KINDS, planned
from tests.support import ROOT, posix_only, write_files
from tests.support.small_models import FACTORIES, SEVERAL_FILES, files_of, weights

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 12345\n"
HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(64)
STRANGERS = {
    "lib.bc": b"BC\xc0\xde" + bytes(range(200)),
    "robot.param": b"speed: 3\nname: rover\n",
    "live2d/model.json": b'{"version": "Sample 1.0.0", "model": "a.moc", "textures": ["t.png"]}',
    "config.json": b'{"hidden_size": 3}',
    "data.json": POINTER,
    "firmware.bin": bytes(range(256)) * 9,
    "distutils-precedence.pth": b"import os\n",
    "page.pt": b"<div tal:content='x'></div>",
    "report.docx": b"PK\x05\x06" + bytes(18),
    "notes.txt": b"P1 is the first player\n",
    "Level.bytes": bytes(range(99)),
    "._model.safetensors": b"\0\5\x16\7" + bytes(200),
    "empty.txt": b"",
    "search.index.json": b'{"words": []}',
    "asset-manifest.json": b"",
    "cubism/model.json": b'{"model": "a.moc",}',
    "index.pt": b'<html xmlns:tal="http://xml.zope.org/namespaces/tal"></html>',
    "font.pfm": b"\0\1" + bytes(range(200)),
}


def cut(form):
    *whole, last = files = files_of(form)
    return {name: files[name] for name in whole} | {last: files[last][:-9]}


def found(folder, **options):
    report = tensorio.check(folder, **options)
    return sorted((f.kind, os.path.relpath(f.file, folder).replace(os.sep, "/")) for f in report.findings)


@pytest.fixture
def project(tmp_path):
    write_files(tmp_path, files_of("safetensors"))
    return tmp_path


def test_strangers_are_left_alone(project, cli):
    write_files(project, STRANGERS | {"old.h5": HDF5})
    result = cli("check", project)
    assert result.code == 0 and "HDF5" in result.out
    assert result.out.splitlines()[-1] == (
        "1 model checked, 0 with findings; "
        "skipped 0 ignored or excluded paths, 1 model of other formats, 18 other files"
    )
    assert tensorio.open(project).files == ["model.safetensors"]


@pytest.mark.parametrize("form", FACTORIES)
def test_a_broken_model_of_each_form_is_found(form, project):
    write_files(project / "deep" / "er", files := cut(form))
    assert [file for _, file in found(project)] == [f"deep/er/{list(files)[-1]}"]


@pytest.mark.parametrize("form", ["onnx", "ncnn", "barracuda", "safetensors", "gguf"])
def test_unitys_bytes_files_are_found(form, project):
    write_files(project / "sound", {f"{name}.bytes": data for name, data in files_of(form).items()})
    assert found(project) == [] and tensorio.check(project).tensors == 6
    write_files(project / "cut", files := {f"{name}.bytes": data for name, data in cut(form).items()})
    assert found(project) == [("truncated", f"cut/{list(files)[-1]}")]


def test_models_are_found_by_content(project):
    tfjs = cut("tfjs")
    write_files(project, {"blobs/sha256-0a1b": cut("gguf")["model.gguf"], "web/net.manifest": tfjs.pop("model.json")})
    write_files(project / "web", tfjs)
    assert found(project) == [("truncated", "blobs/sha256-0a1b"), ("truncated", "web/group1-shard1of1.bin")]


@pytest.mark.parametrize(
    "name",
    ["a.onnx", "a.tflite", "a.pt", "a.h5", "a.mlmodel", "a.mnn", "a.onnx.bytes", "pytorch_model.bin", "a.onnx.data"],
)
def test_a_pointer_or_an_empty_file_with_any_model_suffix(name, project):
    for contents, kind in ((POINTER, "git-lfs-pointer"), (b"", "truncated")):
        write_files(project, {name: contents})
        assert found(project) == [(kind, name)]


def test_pointers_in_place_of_a_manifest_and_its_weights(project):
    write_files(project, {"web/face.json": POINTER, "web/face.bin": POINTER, "net.bytes": POINTER})
    assert found(project) == [
        ("git-lfs-pointer", "net.bytes"),
        ("git-lfs-pointer", "web/face.bin"),
        ("git-lfs-pointer", "web/face.json"),
    ]


@posix_only
def test_links(project, tmp_path_factory):
    write_files(outside := tmp_path_factory.mktemp("outside"), cut("gguf"))
    for name, target in {"linked": outside, "loop": project, "a.h5": "gone", "b.onnx": "gone", "c.txt": "gone"}.items():
        (project / name).symlink_to(target)
    assert found(project) == [("missing-file", "a.h5"), ("missing-file", "b.onnx"), ("truncated", "linked/model.gguf")]


@posix_only
def test_the_blobs_of_a_cache_are_checked_through_their_links(tmp_path):
    repository = tmp_path / "models--a--b"
    (snapshot := repository / "snapshots" / "rev").mkdir(parents=True)
    for number, (name, data) in enumerate(files_of("safetensors-sharded").items()):
        (snapshot / name).symlink_to(write_files(repository, {f"blobs/{number}": data}))
    report = tensorio.check(tmp_path)
    assert (report.findings, report.tensors) == ([], 3)


def test_what_is_skipped_unless_it_is_named(project):
    skipped = ["node_modules/x", "env/lib", ".hidden", "Library/cache", "Assets/tmp", "Assets/build/out"]
    for folder in [*skipped, "Assets/Library", "Assets/build/keep"]:
        write_files(project / folder, cut("gguf"))
    rules = {
        ".gitignore": b"\xef\xbb\xbf/[Ll]ibrary/\r\nbuild/*\r\n**/build/*\r\n",
        "Assets/.gitignore": b"tmp\n!build/keep\n",
    }
    write_files(project, rules | {"env/pyvenv.cfg": b"", ".git/HEAD": b""})
    assert found(project) == [("truncated", "Assets/Library/model.gguf"), ("truncated", "Assets/build/keep/model.gguf")]
    assert found(project / "Assets") == [("truncated", "Library/model.gguf"), ("truncated", "build/keep/model.gguf")]
    for folder in skipped:
        assert found(project / folder) == [("truncated", "model.gguf")]


@pytest.mark.skipif(not shutil.which("git"), reason="needs Git")
def test_what_git_tracks_is_checked_although_it_is_ignored(project):
    for folder in ("", "out/kept", "out/other"):
        write_files(project / folder, cut("gguf"))
    write_files(project, {".gitignore": b"*.gguf\n/out/\n", "out/kept/untracked.onnx": POINTER})
    for words in (["init"], ["add", "--force", "model.gguf", "out/kept/model.gguf"]):
        subprocess.run(["git", *words], cwd=project, capture_output=True, check=True)
    assert found(project) == [("truncated", "model.gguf"), ("truncated", "out/kept/model.gguf")]


@pytest.mark.parametrize("graph, data", [("x.param.txt", "x.bin.bytes"), ("x_param.bytes", "x_bin.bytes")])
def test_other_names_for_ncnn_in_unity(graph, data, tmp_path):
    write_files(tmp_path, dict(zip((graph, data), files_of("ncnn").values(), strict=True)))
    assert found(tmp_path) == [] and tensorio.check(tmp_path).tensors == 3


def test_allow_takes_the_kinds_that_there_are(project, cli, monkeypatch):
    monkeypatch.setattr(registry, "names", registry.built_in)  # other tests register formats
    result = cli("check", project, "--allow", "nonfinite")
    assert result.code == 2 and "non-finite" in result.err
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tensorio" / "formats").rglob("*.py"))
    assert set(re.findall(r'(?:kind=|Finding\(|Note\()"([a-z-]+)"', source)) <= KINDS


def test_exclude_and_allow(project, cli):
    write_files(project / "old" / "v1", cut("gguf"))
    assert found(project, exclude=["old/*"]) == found(project, exclude="*.gguf") == []
    assert found(project, exclude=str(project / "old")) == []
    report = tensorio.check(project, allow=["truncated"])
    assert report.ok and [note.kind for note in report.notes] == ["truncated"]
    assert [cli("check", project, *words).code for words in ([], ["--exclude", "old"], ["--allow", "truncated"])] == [
        1,
        0,
        0,
    ]


def test_a_folder_with_nothing_to_check_does_not_pass(tmp_path):
    assert found(tmp_path) == [("missing-file", ".")]
    write_files(tmp_path, {"m.h5": HDF5})
    assert found(tmp_path) == [("unsupported-format", "m.h5")]


def test_reports_cross_processes(project, cli):
    write_files(project / "bad", cut("ncnn"))
    report = tensorio.check(project)
    assert report == tensorio.check(project, jobs=2) == pickle.loads(pickle.dumps(report))
    assert [each["ok"] for each in json.loads(cli("check", project, "--json").out)] == [True, False]
    assert cli("check", project / "nothing").code == 2


@pytest.mark.parametrize("form", SEVERAL_FILES)
def test_naming_every_file_checks_the_model_once(form, cli, tmp_path):
    entry = write_files(tmp_path, files_of(form))
    for words in (sorted(tmp_path.iterdir()), [tmp_path / "*"]):  # cmd leaves the pattern to the program
        result = cli("check", *words, "--json")
        assert result.code == 0 and [report["source"] for report in json.loads(result.out)] == [str(entry)]


def test_naming_every_part_takes_linear_work(cli, tmp_path, monkeypatch):
    tensorio.save(tmp_path / "m-00001-of-00060.gguf", {f"t{n}": weights(4)["a"] for n in range(60)})
    parse, calls = Reader.parse, []
    monkeypatch.setattr(Reader, "parse", lambda *args, **named: calls.append(1) or parse(*args, **named))
    assert cli("check", *tmp_path.iterdir()).code == 0
    assert 60 <= len(calls) <= 4 * 60


def test_the_hook_checks_the_models_that_a_commit_touches(project, cli, monkeypatch):
    write_files(project, STRANGERS)
    write_files(project / "net", cut("ncnn"))
    monkeypatch.chdir(project)
    (entry,) = [line for line in (ROOT / ".pre-commit-hooks.yaml").read_text().splitlines() if "entry: " in line]
    hook = entry.split()[2:]
    assert cli(*hook, "model.safetensors", *STRANGERS).code == 0
    result = cli(*hook, "net/model.bin", "config.json")
    assert result.code == 1 and "model.param: 1 finding" in result.out


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("output", ["| head -1", ">&-"])
def test_the_exit_code_outlasts_the_reader(project, output):
    for number in range(400):
        write_files(project, {f"{number:0200}.npy": files_of("npy")["model.npy"]})
    write_files(project / "last", cut("gguf"))
    script = f'set -o pipefail; "$0" -m tensorio check "$1" {output}'
    result = subprocess.run(["bash", "-c", script, sys.executable, project], capture_output=True, cwd=ROOT, check=False)
    assert (result.returncode, result.stderr) == (1, b"")


@pytest.mark.parametrize("form", ["onnx-external", "safetensors-sharded"])
def test_the_hook_follows_a_companion_in_a_subfolder_to_its_model(form, cli, tmp_path, monkeypatch):
    *_, last = files = cut(form)
    entry, moved = next(iter(files)), f"w/{last[2:]}"  # a name of the same length
    files[entry] = files[entry].replace(last.encode(), moved.encode())
    files[moved] = files.pop(last)
    write_files(tmp_path / "net", files)
    monkeypatch.chdir(tmp_path)
    result = cli("check", "--changed", f"net/{moved}", "--json")
    assert result.code == 1 and [report["source"] for report in json.loads(result.out)] == [os.path.join("net", entry)]


def test_a_folder_lists_what_has_something_to_say_and_counts_like_findings(project, cli):
    tensorio.save(project / "bad.npz", {f"w{n}": np.full(n + 2, np.nan) for n in range(14)})
    heading, entry, summary = cli("check", project).out.splitlines()
    assert "bad.npz: 14 findings" in heading and "14 like this" in entry and summary.startswith("2 models checked")
    everything = cli("check", project, "--all").out
    assert everything.count("non-finite") == 14 and "model.safetensors: ok" in everything


STEPS = [
    "a",
    "b",
    "ab",
    "a.npy",
    "b.npy",
    "*",
    "*",
    "**",
    "*.npy",
    "?",
    "a*",
    "[ab]",
    "[!a]*",
    "[a-b].npy",
    r"\a",
    "c d",
]
STEPS += ["[[:alpha:]]", "[", "**b", "[]a]"]
WHITELISTS = [["*", "!*/", "!*.npy"], ["*", "!*/", "!a.npy"], ["/*", "!/a", "/a/*", "!/a/b"], ["a/", "!a/b.npy"]]


def drawn_pattern(chance):
    path = "/".join(chance.choices(STEPS, k=chance.choice([1, 1, 2, 3])))
    return chance.choice(["", "", "!", "!", "/", "!/", "#"]) + path + chance.choice(["", "", "", "/", " ", "\\ ", "\r"])


@pytest.mark.skipif(not shutil.which("git"), reason="needs Git")
def test_a_search_finds_what_git_lists(tmp_path):
    folders = ["", "a/", "b/", "a/b/", "a/ab/", "a/b/a/", "c d/"]
    (data,) = files_of("npy", weights(2)).values()
    write_files(tmp_path, {folder + name: data for folder in folders for name in ("a.npy", "b.npy")})
    git = ["git", "-c", "core.excludesFile=", "-c", "core.ignoreCase=false"]
    for words in (["init"], ["add", "a/b/b.npy"]):
        subprocess.run([*git, *words], cwd=tmp_path, capture_output=True, check=True)
    for seed in range(int(os.environ.get("TENSORIO_EXAMPLES", 50))):
        chance = random.Random(seed)
        rules = {folder: [drawn_pattern(chance) for _ in range(chance.randrange(5))] for folder in ("", "a/")}
        rules[""] = chance.choice([[], [], *WHITELISTS]) + rules[""]
        write_files(tmp_path, {f"{folder}.gitignore": "\n".join(lines).encode() for folder, lines in rules.items()})
        words = [*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.npy"]
        listed = subprocess.run(words, cwd=tmp_path, capture_output=True, check=True, text=True).stdout.split("\0")[:-1]
        models = [os.path.relpath(path, tmp_path).replace(os.sep, "/") for path in planned([tmp_path]).models]
        assert sorted(models) == sorted(listed), rules


@pytest.mark.parametrize("kept", [1, 2, 3])
def test_shards_with_no_index_must_all_be_there(kept, tmp_path):
    _, *shards = files_of("safetensors-sharded").items()
    first = write_files(tmp_path, dict(shards[:kept]))
    assert [finding.kind for finding in tensorio.check(tmp_path).findings] == ["missing-file"] * (kept < 3)
    assert tensorio.check(first).ok
    with pytest.raises(tensorio.Error, match="one of 3 shards" if kept == 1 else f"holds {kept} models"):
        tensorio.load(tmp_path)
