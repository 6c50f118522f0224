"""The manual's page on adding a format, run in new processes so that its format stays out of this one."""

import os
import re
import subprocess
import sys
import textwrap
import tomllib

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow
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


def run_with_the_pages_format(folder, code, change=lambda source: source):
    (folder / "page.py").write_text(change("\n".join(blocks("python")[:2])) + "import pytest\n" + textwrap.dedent(code))
    python(folder, "page.py")


def test_the_core_lists_what_lies_before_a_cut(tmp_path):
    code = """
        data = File.build({"records": [{"name": name, "shape": [50_000], "data": bytes(200_000)} for name in "abc"]})
        for size, names in ((300_000, "ab"), (200_014, "a"), (99, "a")):
            with open("cut.toyw", "wb") as file:
                file.write(data[:size])
            listed = tensorio.open("cut.toyw", header_only=True).tensors
            assert {name: tensor.shape for name, tensor in listed.items()} == dict.fromkeys(names, (50_000,))
            assert [finding.kind for finding in tensorio.check("cut.toyw").findings] == ["truncated"]
    """
    run_with_the_pages_format(tmp_path, code)


def test_the_core_refuses_a_negative_shape(tmp_path):
    code = """
        with pytest.raises(tensorio.FormatError, match=r"negative shape \\[-2, -3\\]"):
            tensorio.open(File.build({"records": [{"name": "a", "shape": [-2, -3], "data": bytes(24)}]}))
    """
    run_with_the_pages_format(tmp_path, code, lambda source: source.replace("Int16ul", "Int16sl"))


def test_an_edit_of_shared_bytes_is_refused(tmp_path):
    code = """
        records = [{"name": name, "shape": [1], "data": bytes(4)} for name in "ab"]
        model = tensorio.open(File.build({"records": records}))
        model["a"] = [1]
        with pytest.raises(tensorio.Error, match="shares its bytes"):
            model.to_bytes()
    """
    run_with_the_pages_format(
        tmp_path, code, lambda source: source.replace('record["start"]', 'file["records"][0]["start"]')
    )


@pytest.mark.parametrize("signature", ['rb"TOYW"', "None"])
def test_a_plugin_may_have_the_suffix_bin(tmp_path, signature):
    code = """
        data = File.build({"records": [{"name": "a", "shape": [1], "data": bytes(4)}]})
        with open("m.bin", "wb") as file:
            file.write(data)
        tensorio.convert("m.bin", "n.bin")
        assert tensorio.open("n.bin").format == tensorio.check(".").format == "toyw"
        with open("m.bin", "wb") as file:
            file.write(data[:-1])
        assert [finding.kind for finding in tensorio.check("m.bin").findings] == ["truncated"]
    """
    run_with_the_pages_format(
        tmp_path, code, lambda source: source.replace(".toyw", ".bin").replace('rb"TOYW"', signature)
    )


def test_the_command_loads_a_format_by_its_class_and_makes_its_flags(tmp_path):
    options = """
        import dataclasses

        @dataclasses.dataclass
        class Options:
            skip_first: int = dataclasses.field(default=0, metadata={"help": "leave out so many tensors"})

        class Skipping(Toy):
            ReadOptions = Options

            def read(self, reader, options):
                parsed = super().read(reader, options)
                return tensorio.Parsed(parsed.container, parsed.tensors[options.skip_first :])
    """
    (tmp_path / "toyw.py").write_text(
        "\n".join(blocks("python")[:2]).replace("@tensorio.register\n", "") + textwrap.dedent(options)
    )
    (tmp_path / "m.dat").write_bytes(b"TOYW\1\0\0\0\1a\1\1\0" + bytes(4))
    command = ["-m", "tensorio", "inspect", "m.dat", "--format", "toyw:Skipping"]
    assert "toyw, 1 tensor" in python(tmp_path, *command)
    assert "toyw, 0 tensors" in python(tmp_path, *command, "--skip-first", "1")
    assert "toyw: leave out so many" in " ".join(python(tmp_path, *command, "--help").split())
