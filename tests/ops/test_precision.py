"""What holds for a change of precision in any format. Each format's own rules are tested with it."""

import json
import shlex

import numpy as np
import pytest

import tensorio
from tests.support import ROOT, contents, write_files
from tests.support.small_models import files_of, weights

INT8_NCNN = {
    "m.param": b"7767517\n2 2\nInput in 0 1 x\nInnerProduct fc 1 1 x y 0=2 2=4 8=1\n",
    "m.bin": b"\x38\x4b\x0d\0" + np.int8([10, -20, 5, 127]).tobytes() + np.float32([10, 2, 1]).tobytes(),
}


@pytest.mark.parametrize(
    ("values", "dtype"),
    [(np.int64([257, 50257]), "bfloat16"), (np.int32([2049]), "float16"), (np.int64([2**53 + 1]), "float64")],
)
def test_an_integer_that_a_float_cannot_hold_is_refused(values, dtype, tmp_path):
    with pytest.raises(tensorio.CastError, match="'ids'"):
        tensorio.save(tmp_path / "m.safetensors", {"ids": values}, dtype=dtype)
    tensorio.save(tmp_path / "m.safetensors", {"ids": np.int64([-256, 0, 3])}, dtype=dtype)
    assert tensorio.load(tmp_path / "m.safetensors")["ids"].tolist() == [-256, 0, 3]


@pytest.mark.parametrize("side", [24, 1200])
@pytest.mark.parametrize("form", ["safetensors", "npz", "gguf", "ncnn", "tfjs"])
def test_a_refused_cast_lists_every_tensor_and_the_flags_that_pass(form, side, cli, tmp_path):
    arrays = weights(side)
    arrays["a"][-1, -1] = arrays["c"][0, 0] = 1e9
    source = write_files(tmp_path / "in", files_of(form, arrays))
    names, command = list(tensorio.load(source)), ["convert", source, tmp_path / source.name, "--dtype", "float16"]
    refusal = cli(*command)
    assert refusal.code == 2 and [repr(name) in refusal.err for name in names] == [True, False, True]
    assert cli(*command, *shlex.split(refusal.err.split("`")[-2])).code == 0
    with tensorio.open(tmp_path / source.name) as model:
        assert [tensor.nbytes // tensor.size for tensor in model.tensors.values()].count(2) == 1
        assert model[names[0]].max() == np.float32(1e9)


def test_tensors_that_the_target_cannot_hold_are_all_named(cli, tmp_path):
    tensorio.save(
        source := tmp_path / "model.json", {"w": np.ones(2, "f4"), "s1": np.array([b"a"], object), "s2": ["b"]}
    )
    refusal = cli("convert", source, out := tmp_path / "m.safetensors")
    assert "strings" in refusal.err and "`--exclude s1 --exclude s2`" in refusal.err
    assert cli("convert", source, out, "--exclude", "s1", "--exclude", "s2").code == 0
    np.savez(tmp_path / "m.npz", w=np.zeros(3, "V2"))
    refusal = cli("convert", tmp_path / "m.npz", tmp_path / "n.safetensors")
    assert "bfloat16" in refusal.err and "void16" not in refusal.err


def test_dequantize_applies_the_scales(cli, tmp_path):
    expected = np.float32([[10, -20], [5, 127]]) / np.float32([[10], [2]])
    source = write_files(tmp_path, INT8_NCNN)
    with tensorio.open(source) as model:
        (name,) = [name for name in model if model[name].dtype == np.int8]
        assert np.allclose(tensorio.load(model, dequantize=True)[name], expected)
        model[name] = -model[name]
        assert np.allclose(tensorio.load(model, dequantize=True, layout="torch")[name], -expected)
    result = cli("convert", source, out := tmp_path / "m.safetensors", "--dtype", "float32")
    assert "`--dequantize`" in result.out and tensorio.load(out)[name].dtype == np.int8
    assert "3 of 3 tensors changed" in cli("convert", source, out, "-f", "--dequantize", "--dtype", "float16").out
    assert contents(tensorio.load(out))[name] == contents({name: expected.astype(np.float16)})[name]


@pytest.mark.parametrize("form", ["safetensors", "gguf", "tfjs", "onnx", "ncnn"])
def test_convert_ends_with_sizes_changes_and_the_worst_error(form, cli, tmp_path):
    arrays = weights(600)
    errors = [np.abs(a.astype(np.float16).astype(np.float32) - a).max() / np.abs(a).max() for a in arrays.values()]
    source = write_files(tmp_path / "in", files_of(form, arrays))
    worst = list(tensorio.load(source))[np.argmax(errors)]
    line = cli("convert", source, tmp_path / source.name, "--dtype", "float16").out
    assert line == f"4.3 MB -> 2.2 MB; 3 of 3 tensors changed; worst relative error {max(errors):.2g} in {worst!r}\n"
    again = cli("convert", tmp_path / source.name, tmp_path / "again" / source.name, "--dtype", "float16")
    assert again.out.startswith("2.2 MB -> 2.2 MB; no tensor changed: ")


def test_inspect_sorts_and_selects(cli, tmp_path):
    sizes = {"layer10.w": 1, "layer2.w": 6, "layer02.b": 3, "head": 10}
    tensorio.save(path := tmp_path / "m.npz", {name: np.ones(size) for name, size in sizes.items()})

    def column(number, *words):
        return [line.split()[number] for line in cli("inspect", path, *words).out.partition("\n\n")[2].splitlines()[1:]]

    assert column(0, "--sort", "name") == ["head", "layer02.b", "layer2.w", "layer10.w"]
    assert column(-1, "--sort", "size", "--include", "layer*") == ["30.0%", "15.0%", "5.0%"]


def test_inspect_lists_the_layers(cli):
    tiny = ROOT / "samples/tiny.nn"
    assert cli("inspect", tiny, "--layers").out.splitlines()[-1].split()[:4] == [
        "action",
        "Dense",
        "hidden",
        "action/kernel",
    ]
    (layer,) = json.loads(cli("inspect", tiny, "--layers", "--json", "--include", "hidden/*").out)["layers"]
    assert (layer["inputs"], layer["weights"]) == (["observation"], ["hidden/kernel", "hidden/bias"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dtype": "float32"}, "each has that dtype already"),
        ({"dtype": "float16", "keep": "*"}, "each that has another dtype is kept"),
        ({"dequantize": True}, "none is quantized"),
        ({"compress": True}, "no other precision was asked for"),
    ],
)
def test_convert_gives_the_one_reason_why_nothing_changed(options, reason, tmp_path):
    tensorio.save(source := tmp_path / "m.safetensors", weights(4))
    tensorio.convert(source, tmp_path / "m.npz", outcome=(said := []).append, **options)
    assert str(said[0]).endswith(f"no tensor changed: {reason}")
