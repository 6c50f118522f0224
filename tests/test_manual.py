"""Every example in the README and the manual runs, page by page, in a folder that holds only the samples."""

import re
import shlex
import shutil
from doctest import ELLIPSIS, OutputChecker

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OWN_PROCESS = "adding-a-format.md"  # it registers a format, so test_plugins.py runs it
NEEDS = {"onnx.md": ["onnx"], "unreal.md": ["onnx"], "remote.md": ["distributed", "fsspec"]}
NEEDS |= {"verify.md": ["ncnn"], "README.md": ["onnxruntime"], "precision.md": ["gguf"]}


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != OWN_PROCESS], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch, cli):
    for module in NEEDS.get(page.name, []):
        pytest.importorskip(module)
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    blocks = re.findall(r"^```(python|console)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for number, (language, block) in enumerate(blocks):
        if language == "python":
            (script := tmp_path / f"example_{number}.py").write_text(block, "utf-8")  # where `inspect` finds it
            exec(compile(block, script, "exec"), namespace)
            if named := re.match(r"# (\w+\.py)\n", block):
                (tmp_path / named[1]).write_text(block, "utf-8")
        for command, shown in re.findall(r"^\$ tensorio (.*)\n((?:[^$\n].*\n)*)", block, re.M):
            result = cli(*shlex.split(command, comments=True))
            assert result.code in (0, 1), f"{command}: {result.err}"
            if page.name == "README.md" and shown:
                assert OutputChecker().check_output(shown, result.out, ELLIPSIS), result.out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
