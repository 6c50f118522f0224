import numpy as np
import pytest

import tensorio
from tests.support import contents, corpus_cases, write_files
from tests.support.small_models import MAKERS, NAMED_TENSORS, files_of, weights


def snapshot(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("form", MAKERS)
def test_only_the_named_tensor_changes(form, tmp_path):
    files = files_of(form)
    before = tensorio.load(files)
    name = list(before)[-1]
    new = before[name].reshape(-1)[::-1].reshape(before[name].shape)
    path = tmp_path / next(iter(files))
    assert tensorio.update(files, before | {name: new.astype(np.float64)}, path) == [name]
    assert contents(tensorio.load(path)) == contents(before | {name: new})


@pytest.mark.parametrize("form", NAMED_TENSORS)
def test_all_or_nothing(form, tmp_path):
    path = write_files(tmp_path, files_of(form))
    model, before = tensorio.open(path), snapshot(tmp_path)
    first, _, last = model
    good = {first: model[first] + 1}
    faults = {"did you mean": {last + "x": model[last]}, "shape": {last: model[last].ravel()}}
    faults["cannot hold"] = {last: np.full(model[last].shape, 1e300)}
    for message, fault in faults.items():
        for source in (path, model):
            with pytest.raises(tensorio.Error, match=message):
                tensorio.update(source, good | fault, path)
    assert snapshot(tmp_path) == before and contents(model) == contents(tensorio.load(path))


@pytest.mark.parametrize("case", corpus_cases("barracuda", "ncnn", "tfjs", "onnx"))
def test_to_torch_and_back_changes_no_byte(case, tmp_path):
    arrays = tensorio.load(case["path"], layout="torch")
    assert tensorio.update(case["path"], arrays, tmp_path / case["entry"], layout="torch") == []
    assert all(
        data == (case["path"].parent / name).read_bytes()
        for name, data in snapshot(tmp_path / case["entry"].rpartition("/")[0]).items()
    )


def test_an_open_model_is_used_as_it_stands_and_left_alone(tmp_path):
    model = tensorio.open(write_files(tmp_path, files_of("onnx")))
    model.container.producer_name = "edited"
    tensorio.update(model, {"a": weights()["b"]}, tmp_path / "new.onnx")
    assert tensorio.open(tmp_path / "new.onnx").container.producer_name == "edited"
    assert contents(model) == contents(weights())


def test_the_encoding_is_kept(tmp_path):
    tensorio.convert(files_of("tfjs"), path := tmp_path / "model.json", quantize={"*": "uint8"})
    before = tensorio.open(path).tensors["a"].encoding
    tensorio.update(path, new := weights(seed=1), path)
    assert tensorio.open(path).tensors["a"].encoding == before != "raw" and tensorio.diff(path, new).same


def test_the_command(cli, tmp_path):
    model, out = write_files(tmp_path, files_of("tfjs")), tmp_path / "out" / "model.json"
    np.savez(new := tmp_path / "new.npz", b=np.ones((24, 24)), steps=3)
    assert cli("update", model, new, "-o", out).code == 2 and not out.parent.exists()
    assert cli("update", model, new, "-o", out, "--exclude", "steps").out == "1 tensor changed\n"
    assert contents(tensorio.load(out)) == contents(weights() | {"b": np.ones((24, 24), "f4")})
    assert [cli("update", model, new, "-o", out, "--include", "b", *force).code for force in ([], ["-f"])] == [2, 0]


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".gguf", ".npy"])
@pytest.mark.parametrize("form", NAMED_TENSORS)
def test_convert_with_a_name_filter(form, suffix, tmp_path):
    model = tensorio.open(files_of(form))
    tensorio.convert(model, tmp_path / f"out{suffix}", include=["a*", "b*"], exclude="a*")
    (array,) = tensorio.load(tmp_path / f"out{suffix}").values()
    assert np.array_equal(array.squeeze(), weights()["b"]) and len(model) == 3


def test_a_filter_keeps_metadata_and_takes_names_literally(tmp_path):
    tensorio.save(tmp_path / "a.safetensors", {"w[0]": np.ones(1), "w0": np.ones(1)}, {"key": "value"})
    tensorio.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", include="w[0]")
    model = tensorio.open(tmp_path / "b.safetensors")
    assert (list(model), model.metadata) == (["w[0]"], {"key": "value"})


def test_what_convert_refuses(cli, tmp_path):
    model = write_files(tmp_path, files_of("ncnn"))
    before = snapshot(tmp_path)
    for words, message in [
        (["out.onnx"], "tensorio update"),
        (["out.nn"], "tensorio update"),
        (["out.param", "--include", "a*"], "needs all its tensors"),
        (["out.param", "--layout", "torch"], "its own layout"),
        (["out.npz", "--include", "a.weights"], "did you mean 'a.weight_data'"),
    ]:
        result = cli("convert", model, tmp_path / words[0], *words[1:])
        assert result.code == 2 and message in result.err
    assert snapshot(tmp_path) == before
