"""llama.cpp runs the GGUF models that we write."""

import numpy as np
import pytest

import tensorio
from tests.formats.gguf.support import (
    METADATA,
    ggml_accepts,
    gguf,
    llama,
    llama_weights,
    runs,
    their_types,
    written,
    written_for_llama,
)


@pytest.fixture
def weights():
    return llama_weights()


@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
def test_a_new_model_runs(tmp_path, weights, dtype):
    tensorio.save(tmp_path / "m.gguf", weights, METADATA, dtype=dtype)
    assert runs(tmp_path / "m.gguf")


def test_a_model_that_lacks_a_tensor_does_not_run(tmp_path, weights):
    del weights["output_norm.weight"]
    tensorio.save(tmp_path / "m.gguf", weights, METADATA)
    assert not runs(tmp_path / "m.gguf")


def test_a_cast_widens_float16_norms(tmp_path, weights):
    halves = {name: array.astype("f2") for name, array in weights.items()}
    tensorio.save(tmp_path / "new.gguf", halves, METADATA)
    assert runs(tmp_path / "new.gguf")
    assert not runs(written_for_llama(tmp_path / "m.gguf", halves))
    tensorio.convert(tmp_path / "m.gguf", tmp_path / "out.gguf", "float16")
    assert runs(tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.gguf", {"dtype": "float16"}),
        ("out.gguf", {"dequantize": True}),
        ("out.gguf", {"dequantize": True, "dtype": "bfloat16"}),
        ("out-00001-of-00003.gguf", {}),
    ],
)
def test_a_quantized_model_runs_after_edits(tmp_path, weights, name, options):
    tensorio.save(tmp_path / "m.gguf", weights, METADATA)
    llama("quantize", tmp_path / "m.gguf", tmp_path / "q.gguf", "Q4_K_M").check_returncode()
    model = tensorio.open(tmp_path / "q.gguf")
    assert model.tensors["blk.0.attn_q.weight"].encoding == "Q4_K"
    model.metadata["tokenizer.chat_template"] = "{{ messages }}"
    model.save(tmp_path / name, **options)
    assert runs(tmp_path / name)


def test_an_assigned_tensor_keeps_its_dtype(tmp_path, weights):
    tensorio.save(path := tmp_path / "m.gguf", weights, METADATA, dtype="float16")
    before = their_types(path)
    with tensorio.open(path) as model:
        for name in "output_norm.weight", "blk.0.attn_q.weight":
            model[name] = model[name] + np.zeros(model[name].shape)
        model.save(path)
    assert (their_types(path), runs(path)) == (before, True)


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("w.weight", np.ones((2, 2)), "float64"),
        ("w" * 64, np.float32([1]), "64 bytes"),
        ("w", np.ones([1] * 5, "f"), "5 dim"),
    ],
)
def test_what_llama_cpp_would_not_run_is_not_written(tmp_path, name, values, words):
    with pytest.raises(tensorio.Error, match=words):
        tensorio.save(tmp_path / "m.gguf", {name: values}, METADATA)
    tensorio.save(tmp_path / "m.gguf", {name: values})  # other readers take these


def projector(path, patch="float32", audio="float16"):
    def kernel(shape, dtype):
        values = np.ones(shape, np.float32)
        type = gguf.GGMLQuantizationType.BF16
        return (gguf.quantize(values, type), type) if dtype == "bfloat16" else values.astype(dtype)

    tensors = {"v.patch_embd.weight": kernel((4, 2, 2, 2), patch), "a.conv1d.1.weight": kernel((4, 2, 3), audio)}
    return written(path, tensors | {"mm.0.weight": np.ones((4, 4), np.float32)}, architecture="clip")


def test_a_cast_leaves_a_projector_s_kernels_in_types_that_ggml_convolves(tmp_path):
    wrong = [{"patch": "bfloat16"}, {"audio": "bfloat16"}, {"audio": "float32"}]
    paths = [projector(tmp_path / f"{number}.gguf", **types) for number, types in enumerate(wrong)]
    assert ggml_accepts(*paths, job="convolve") == [False] * 3
    for dtype, type in {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}.items():
        tensorio.convert(projector(tmp_path / "m.gguf"), out := tmp_path / "out.gguf", dtype)
        assert (ggml_accepts(out, job="convolve"), their_types(out)["mm.0.weight"]) == ([True], type)


def test_update_quantizes_a_changed_tensor_as_llama_cpp_does(tmp_path, weights):
    name = "blk.0.attn_q.weight"
    for label, tensors in {"old": weights, "new": weights | {name: weights[name] * 1.3}}.items():
        tensorio.save(tmp_path / "m.gguf", tensors, METADATA)
        llama("quantize", tmp_path / "m.gguf", tmp_path / f"{label}.gguf", "Q8_0").check_returncode()
    tensorio.update(tmp_path / "old.gguf", {name: weights[name] * 1.3}, tmp_path / "out.gguf")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "new.gguf").read_bytes()
