"""Testing readers that are Python functions."""

import json
import os
import shutil
import sys

import numpy as np
import pytest

import tensorio
from tensorio import fuzz
from tests.support import ROOT

COUNT = int(os.environ.get("TENSORIO_EXAMPLES", 20))


def with_numpy(path):
    return np.load(path)


def with_gguf(path):
    from gguf import GGUFReader

    return {tensor.name: tensor.data for tensor in GGUFReader(path).tensors}


def with_onnx(path):
    import onnx

    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def with_litert(path):
    from ai_edge_litert.interpreter import Interpreter

    model = Interpreter(path, experimental_preserve_all_tensors=True)
    model.allocate_tensors()
    return {tensor["name"]: model.get_tensor(tensor["index"]) for tensor in model.get_tensor_details()}


def with_safetensors(path):
    from safetensors.numpy import load_file

    return load_file(path)


def with_torch(path):
    import torch

    return torch.load(path)


@pytest.mark.parametrize(
    ("format", "module", "reader"),
    [
        ("npy", "numpy", with_numpy),
        ("npz", "numpy", with_numpy),
        ("gguf", "gguf", with_gguf),
        ("onnx", "onnx", with_onnx),
        ("tflite", "ai_edge_litert", with_litert),
        ("safetensors", "safetensors", with_safetensors),
        ("torch", "torch", with_torch),
    ],
)
def test_the_reference_reads_ordinary_models(tmp_path, format, module, reader):
    pytest.importorskip(module)
    results = fuzz.run(format, reader, count=COUNT, ordinary=True, out=tmp_path)
    assert (results.cases, results.findings) == (COUNT, [])


@pytest.mark.parametrize(("spoil", "outcomes"), [(lambda text: text, []), (lambda text: None, ["wrong-values"])])
def test_a_reader_may_give_strings_as_text(tmp_path, spoil, outcomes):
    onnx = pytest.importorskip("onnx")
    strings = onnx.numpy_helper.from_array(np.array(["José", "b"], object), "words")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [strings])), tmp_path / "m.onnx")

    def reader(path):
        return {name: np.frompyfunc(spoil, 1, 1)(array) for name, array in with_onnx(path).items()}

    results = fuzz.run(tmp_path / "m.onnx", reader, count=1, out=tmp_path / "out")
    assert [finding.outcome for finding in results.findings] == outcomes


def test_a_reader_may_give_torch_tensors_that_numpy_refuses(tmp_path):
    pytest.importorskip("torch")
    subset = {"storage": ["parameter", "sparse"], "dtype": ["float32", "bfloat16"]}
    assert fuzz.run("torch", with_torch, count=10, ordinary=True, out=tmp_path, **subset).findings == []


def in_c_order_only(path):
    array = np.load(path)
    return {"weight": array.ravel("K").reshape(array.shape)}


def test_a_finding_names_its_cause_and_is_shrunk_and_replayed(tmp_path):
    results = fuzz.run("npy", in_c_order_only, count=60, faults="none", out=tmp_path / "old")
    (finding,) = results.findings
    assert not results.ok and (finding.outcome, finding.labels[0]) == ("wrong-values", "order=Fortran")
    assert finding.flag == "--without order=Fortran" and finding.flag in repr(finding)
    assert finding.seen > 1 and finding.case.size < 200
    assert json.loads((tmp_path / "old/index.json").read_text()) == results.records
    assert fuzz.run("npy", in_c_order_only, count=60, faults="none", without=finding.labels[0]).findings == []
    assert fuzz.run("npy", in_c_order_only, count=60, faults="none", seed=1, known=results.folder).ok
    assert not fuzz.run(results.folder, in_c_order_only).ok and fuzz.run(tmp_path / "old", with_numpy).ok


def test_a_cause_with_several_labels_is_named_by_all_of_them(tmp_path):
    pytest.importorskip("gguf")  # which reads only the part that it is given
    options = {"count": 30, "faults": "none", "dtype": "float32", "seed": 5}
    (finding,) = fuzz.run("gguf", with_gguf, out=tmp_path, **options).findings
    assert finding.flag == "--without entry=-00001-of-00002.gguf,-00001-of-00003.gguf"
    assert fuzz.run("gguf", with_gguf, without=finding.labels[0], **options).findings == []


def test_an_exception_is_a_refusal():
    def single_quotes_only(path):
        with open(path, "rb") as file:
            if b"'descr'" not in file.read():
                raise KeyError("descr")
        return np.load(path)

    results = fuzz.run("npy", single_quotes_only, count=30, faults="none")
    (finding,) = results.findings
    assert (finding.outcome, finding.labels[0]) == ("valid-refused", "spelling=double-quotes")
    with open(os.path.join(results.folder, finding.case.name, "stderr.txt")) as file:
        assert "in single_quotes_only" in file.read()
    shutil.rmtree(results.folder)


def test_a_reader_that_loses_a_name_is_caught(tmp_path):
    def ascii_names(path):
        return {name.encode("ascii", "replace").decode(): array for name, array in np.load(path).items()}

    (finding,) = fuzz.run("npz", ascii_names, count=20, ordinary=True, out=tmp_path).findings
    assert "text=unicode" in finding.labels and finding.detail.endswith("is missing")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
@pytest.mark.parametrize(("outcome", "mishap"), [("crash", os.abort), ("hang", lambda: all(iter(lambda: 1, 0)))])
def test_a_reader_that_dies_on_damage_spares_the_caller(tmp_path, outcome, mishap):
    def reader(path):
        try:
            return tensorio.load(path)
        except tensorio.Error:
            mishap()

    results = fuzz.run(ROOT / "samples/tiny.nn", reader, count=2, faults="truncated", timeout=0.3, out=tmp_path)
    assert [finding.outcome for finding in results.findings] == [outcome]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_a_reader_that_dies_on_a_valid_file_spares_the_caller(tmp_path):
    results = fuzz.run(ROOT / "samples/tiny.nn", lambda path: os.abort(), count=1, out=tmp_path)
    assert [finding.outcome for finding in results.findings] == ["crash"]


def test_examples_carry_their_labels_and_an_axis_can_be_added_to_the_ordinary():
    def labels(axis, **subset):
        return {label for seed in range(12) for label in fuzz.example("onnx", seed, **subset).variant.get(axis, ())}

    assert labels("storage", ordinary=True) == {"raw"} and labels("place", ordinary=True) == {"initializer"}
    assert labels("storage", ordinary=True, storage=["raw", "typed"]) == {"raw", "typed"}
    assert labels("shape", without="shape=scalar,empty") == {"regular"}
    assert labels("text") == {"unicode"} and labels("text", without="text=unicode") == set()
    with pytest.raises(tensorio.Error, match="no onnx model has the storage 'type'"):
        labels("storage", without="storage=type")
