"""llama.cpp runs the GGUF models that we write."""

import shutil
import subprocess

import numpy as np
import pytest

import tensorio
from tests.support import missing

WIDTH, TOKENS = 256, 32
METADATA = {
    "general.architecture": "llama",
    "llama.block_count": 1,
    "llama.context_length": 256,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "llama.vocab_size": TOKENS,
    "tokenizer.ggml.model": "none",
}
SHAPES = {
    "token_embd": (TOKENS, WIDTH),
    **dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (WIDTH,)),
    **{f"blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{part}": (WIDTH, WIDTH) for part in ("gate", "up", "down")},
}


def llama(tool, *words):
    program = shutil.which(f"llama-{tool}") or missing("llama.cpp's programs on PATH")
    return subprocess.run([program, *map(str, words)], capture_output=True, text=True, timeout=60)


def runs(path):
    return llama("bench", "-m", path, "-p", 2, "-n", 0, "-r", 1, "-t", 1).returncode == 0


@pytest.fixture
def weights():
    random = np.random.default_rng(0)
    return {f"{name}.weight": random.standard_normal(shape, np.float32) / 16 for name, shape in SHAPES.items()}


@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
def test_a_new_model_runs(tmp_path, weights, dtype):
    tensorio.save(tmp_path / "m.gguf", weights, METADATA, dtype=dtype)
    assert runs(tmp_path / "m.gguf")


def test_a_model_that_lacks_a_tensor_does_not_run(tmp_path, weights):
    del weights["output_norm.weight"]
    tensorio.save(tmp_path / "m.gguf", weights, METADATA)
    assert not runs(tmp_path / "m.gguf")


def test_a_cast_widens_float16_norms(tmp_path, weights):
    tensorio.save(tmp_path / "m.gguf", {name: array.astype("f2") for name, array in weights.items()}, METADATA)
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
