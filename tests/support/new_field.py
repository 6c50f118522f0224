"""Adding a field to a copy of a schema, to see that everything derived from the schema knows of it."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT, contents

NAME = "probe_field"


def assert_found_everywhere(tmp_path, format, schema_file, before, declaration, check=""):
    """Put `declaration`, of a field called `probe_field`, in front of the text `before` in `schemas/<schema_file>`.

    The field must need no value from a writer that does not know it: give it a default, or make it optional.
    `check` is more code for the changed copy to run, in a folder of its own, with `tensorio` and `np` imported.
    """
    for package in ("tensorio", "schemas", "tests/support", "samples"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.md"))
    path = tmp_path / "schemas" / schema_file
    source = path.read_text("utf-8")
    assert source.count(before) == 1, f"{before!r} must occur once in {schema_file}"
    imports = "from construct import Const, Default, Int8ul, Int16ul, Int32ul\n"
    source = source.replace(before, declaration + before).replace("\nfrom .", f"\n{imports}from .", 1)
    path.write_text(source, "utf-8")
    script = f"import numpy as np, tensorio\nfrom tests.support.new_field import probe\nprobe({format!r})\n{check}"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]


def probe(format):
    """Runs in the changed copy."""
    import tensorio
    from tensorio.adapter import registry

    assert tensorio.__file__.startswith(os.getcwd())
    assert NAME in tensorio.docs.render(format), "the reference page lacks it"
    explained = False
    for seed in range(40):
        example = tensorio.fuzz.example(format, seed)
        with tensorio.open(example.files, format=format) as model:
            assert contents(model) == contents(example.tensors)
            assert model.to_bytes() == example.files, "it is not built as it was parsed"
            _edit_and_reopen(model, example)
        # A span has the field's name only if the generated file holds it, and the parser found it there.
        explained = explained or any(NAME in span.path for span in tensorio.docs.explain(example.files, format=format))
    assert explained, "no generated model has it, or explain does not show it"
    if registry.get(format).weights_only:
        _write_anew(format)


def _edit_and_reopen(model, example):
    import tensorio

    names = [name for name, tensor in model.tensors.items() if tensor.is_view and tensor.size]
    for name in names[:1]:
        model[name] = model[name].copy()
        assert contents(tensorio.open(model.to_bytes(), format=model.format)) == contents(example.tensors)


def _write_anew(format):
    import numpy as np

    import tensorio
    from tensorio.adapter import registry

    path, values = "new" + registry.suffixes(format)[0], np.arange(12, dtype=np.float32).reshape(3, 4)
    tensorio.save(path, {"array": values}, format=format)
    (loaded,) = tensorio.load(path, format=format).values()
    assert loaded.tolist() == values.tolist()
    assert tensorio.check(path, format=format).ok
