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
                rows = [(t.name, t.shape, t.codec, t.storage, t.start, t.nbytes, t.site) for t in parsed.tensors]
                return tensorio.Parsed(parsed.container, rows[options.skip_first :])
    """
    (tmp_path / "toyw.py").write_text(
        "\n".join(blocks("python")[:2]).replace("@tensorio.register\n", "") + textwrap.dedent(options)
    )
    (tmp_path / "m.dat").write_bytes(b"TOYW\1\0\0\0\1a\1\1\0" + bytes(4))
    command = ["-m", "tensorio", "inspect", "m.dat", "--format", "toyw:Skipping"]
    assert "toyw, 1 tensor" in python(tmp_path, *command)
    assert "toyw, 0 tensors" in python(tmp_path, *command, "--skip-first", "1")
    assert "toyw: leave out so many" in " ".join(python(tmp_path, *command, "--help").split())


PAKW = next(block for block in blocks("python") if "class Pak" in block)


def run_with_pakw(folder, code, change=lambda source: source):
    prelude = "import zlib, pathlib, pytest, numpy as np\nis_sealed = lambda data: zlib.crc32(data) == 0x2144DF1C\n"
    (folder / "page.py").write_text(change(PAKW) + prelude + textwrap.dedent(code))
    python(folder, "page.py")


def test_the_second_example_is_short_and_its_schema_does_the_rest(tmp_path):
    assert len(PAKW.splitlines()) < 60
    code = """
        for seed in range(20):
            example = tensorio.fuzz.example("pakw", seed)
            loaded = tensorio.load(example.files)
            assert is_sealed(example.files["model.pakw"])
            assert [a.tobytes() for a in loaded.values()] == [a.tobytes() for a in example.tensors.values()]
        tensorio.save("m.pakw", {"b": np.array([[1, 2], [3, 4]], ">f4").T})
        assert tensorio.load("m.pakw")["b"].tolist() == [[1, 3], [2, 4]]
        assert {"entries[0].name", "b", "crc"} <= {span.path for span in tensorio.docs.explain("m.pakw")}
        assert "an offset into the names" in tensorio.docs.render("pakw")
        with pytest.raises(tensorio.Error, match="float64"):
            tensorio.save("n.pakw", {"b": np.ones(2)})
    """
    run_with_pakw(tmp_path, code)


@pytest.mark.parametrize("has_write", [True, False])
def test_a_checksum_is_renewed_by_a_save_but_never_over_damage(tmp_path, has_write):
    code = """
        import tracemalloc
        data = {"values": bytes(1 << 24)}
        entry = {"name": "a", "dtype": "float32", "shape": [2048, 2048], "data": data}
        pathlib.Path("m.pakw").write_bytes(Pak.schema.build({"entries": [entry]}))
        tensorio.convert("m.pakw", "same.pakw")
        assert pathlib.Path("same.pakw").read_bytes() == pathlib.Path("m.pakw").read_bytes()
        tracemalloc.start()
        with tensorio.open("m.pakw") as model:
            assert tracemalloc.get_traced_memory()[1] < 1 << 21
            model["a"] = model["a"] + 1
            model.save("n.pakw")
        saved = pathlib.Path("n.pakw").read_bytes()
        assert is_sealed(saved) and tensorio.load("n.pakw")["a"].all()
        pathlib.Path("n.pakw").write_bytes(saved[:999] + b"!" + saved[1000:])
        assert [finding.kind for finding in tensorio.check("n.pakw").findings] == ["checksum"]
        jobs = [lambda path, to=to: tensorio.convert(path, to) for to in ("o.pakw", "o.npz")]
        for job in tensorio.load, *jobs, lambda path: tensorio.repair(path, "o.pakw"):
            with pytest.raises(tensorio.Error, match="checksum"):
                job("n.pakw")
        assert list(tensorio.open(saved[:999], header_only=True).tensors) == ["a"]
    """
    without_write = PAKW.partition("    def write")[0].replace("True, tuple(SIZES)", "False, ()")
    run_with_pakw(tmp_path, code, lambda source: source if has_write else without_write)


def test_an_edit_renews_constructs_own_checksum(tmp_path):
    code = """
        import zlib
        from construct import Checksum, RawCopy

        body = RawCopy(Struct(*File.subcons[:2]))
        File = Toy.schema = Struct("body" / body, "crc" / Checksum(Int32ul, zlib.crc32, this.body.data))
        records = [{"name": "a", "shape": [2], "data": bytes(8)}]
        model = tensorio.open(File.build({"body": {"value": {"records": records}}}))
        model["a"] = [1, 2]
        model.container.body.value.records[0].name = "b"
        (data,) = model.to_bytes().values()
        assert zlib.crc32(data) == 0x2144DF1C and tensorio.load(data)["b"].tolist() == [1, 2]
    """
    run_with_the_pages_format(
        tmp_path, code, lambda source: source.replace('file["records"]', "file.body.value.records")
    )


def test_the_default_example_has_whole_blocks(tmp_path):
    def in_blocks(source):
        source = source.replace("(this.shape) * 4)", "(this.shape) // 32 * 34)")
        source = source.replace(
            '    "start" /', '    fields.Require(fields.product(this.shape) % 32 == 0, "odd"),\n"start" /'
        )
        return source.replace('codecs.plain("float32")', 'tensorio.formats.gguf.ggml_types.codec_of("Q8_0")')

    code = """
        import tensorio.formats.gguf.ggml_types
        examples = [tensorio.fuzz.example("toyw", seed) for seed in range(20)]
        assert sum(any(array.size for array in example.tensors.values()) for example in examples) >= 5
    """
    run_with_the_pages_format(tmp_path, code, in_blocks)


def test_every_command_takes_a_plugin_by_its_class(tmp_path):
    """Its files start as whisper.cpp's do, which tensorio alone refuses with a hint."""
    source = "\n".join(blocks("python")[:2]).replace("@tensorio.register\n", "").replace('b"TOYW"', 'b"lmgg"')
    (tmp_path / "toyw.py").write_text(source.replace('    signature = rb"lmgg"\n', ""))
    (tmp_path / "m.dat").write_bytes(b"lmgg\1\0\0\0\1a\1\1\0" + b"\0\0\x80\x3f")
    (tmp_path / "cut.dat").write_bytes((tmp_path / "m.dat").read_bytes()[:-1])
    for command in "convert m.dat m.npz", "diff m.npz m.dat", "update m.dat m.npz -o n.dat":
        python(tmp_path, "-m", "tensorio", *command.split(), "--format", "toyw:Toy")
    assert (tmp_path / "m.npz").read_bytes()[:2] == b"PK"
    assert python(tmp_path, "-m", "tensorio", "docs", "toyw:Toy").startswith("# TOYW")
    with pytest.raises(AssertionError, match=r"records\[0\].data: needs 4 bytes"):
        python(tmp_path, "-m", "tensorio", "inspect", "cut.dat", "--format", "toyw:Toy")


def test_update_keeps_to_the_step_that_a_plugin_declares(tmp_path):
    code = """
        def scales(self, parsed):
            real = tensorio.Tensor.of("w", parsed.named["w"].array() * np.float32(0.25))
            return {"w": tensorio.Scaled(real, lambda: np.float32(0.25))}

        Pak.scales = scales
        tensorio.save("m.pakw", {"w": np.array([1, -2], np.int8)})
        tensorio.update("m.pakw", {"w": np.array([4.25, -1.0], np.float32)}, "n.pakw")
        assert tensorio.load("n.pakw")["w"].tolist() == [17, -4]
        with pytest.raises(tensorio.CastError, match="do not fit its scales"):
            tensorio.update("m.pakw", {"w": np.array([40.5, 0.0], np.float32)}, "o.pakw")
    """
    run_with_pakw(tmp_path, code)
