"""The manual's page on adding a format, run in new processes so that its format stays out of this one."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT

PAGE = (ROOT / "docs" / "adding-a-format.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def python(folder, *words, path=""):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(path), str(ROOT)]))}
    done = subprocess.run([sys.executable, *words], cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def installed(tmp_path):
    """A folder as pip leaves it for the page's package. Only the entry point registers the format."""
    site = tmp_path / "site"
    (record := site / "toyw-1.0.dist-info").mkdir(parents=True)
    (site / "toyw.py").write_text("\n".join(blocks("python")[:2]).replace("@tensorio.register\n", ""))
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toyw\nVersion: 1.0\n")
    ((group, points),) = tomllib.loads(blocks("toml")[0])["project"]["entry-points"].items()
    (record / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in points.items()))
    return site


def test_the_page_runs_with_a_registered_format(tmp_path):
    hypothesis = """
from hypothesis import find
assert find(tensorio.fuzz.models("toyw"), lambda example: len(example.tensors) == 2).files["model.toyw"][:4] == b"TOYW"
"""
    (tmp_path / "page.py").write_text("\n".join([*blocks("python"), hypothesis]))
    python(tmp_path, "page.py")
    assert (tmp_path / "first.toyw").read_bytes()[:20] == b"TOYW\1\0\0\0\6weight\2\2\0\3\0"


def test_the_commands_find_a_format_by_its_entry_point(tmp_path, installed):
    (tmp_path / "first.toyw").write_bytes(b"TOYW\1\0\0\0\6weight\1\2\0" + b"\0\0\x80\x3f\0\0\0\x40")
    commands = [line.split() for line in blocks("text")[0].splitlines()]
    out = {words[1]: python(tmp_path, "-m", *words, path=installed) for words in commands}
    assert "toyw, 1 tensor" in out["inspect"]
    assert "tensor weight = float32 [2]: 1, 2" in out["explain"]
    assert out["docs"].startswith("# TOYW (`.toyw`)\n\nNamed float32 arrays")
    assert "### Record" in out["docs"] and "model.toyw: " in out["docs"]
    assert len(list((tmp_path / "cases").rglob("*.toyw"))) >= 10


def test_a_schema_needs_no_adapter_for_its_page_or_for_explain(tmp_path):
    (tmp_path / "mine.py").write_text(blocks("python")[0])
    (tmp_path / "empty.bin").write_bytes(b"TOYW\0\0\0\0")
    assert python(tmp_path, "-m", "tensorio", "docs", "mine:File").startswith("# TOYW")
    assert python(tmp_path, "-m", "tensorio", "docs", "mine:Record").startswith("# Record")
    assert "records.count = 0" in python(tmp_path, "-m", "tensorio", "explain", "empty.bin", "--schema", "mine:File")
