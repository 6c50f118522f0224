"""GGUF files that tensorio had no hand in, and what the references make of a file."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorio
from tests.support import contents, missing

gguf = pytest.importorskip("gguf")
Q8_0, Value = gguf.GGMLQuantizationType.Q8_0, gguf.GGUFValueType
FLOATS = np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64)
BLOCKS = gguf.quantize(FLOATS, Q8_0)
MIXED = {"q": (BLOCKS, Q8_0), "f": FLOATS[0, :5], "i": np.arange(3, dtype=np.int32)}
KEYS = {
    "small": (7, Value.UINT8),
    "signed": (7, Value.INT32),
    "wide": (0.1, Value.FLOAT64),
    "real": (0.5, Value.FLOAT32),
    "flag": (True, Value.BOOL),
    "text": ("权重", Value.STRING),
    "tokens": (["a", "", "é"], Value.ARRAY),
    "shorts": ([1, 2], Value.ARRAY, Value.INT16),
    "nested": ([[1, 2], [3]], Value.ARRAY),
}


def written(path, tensors, keys=(), alignment=None, architecture="test", **options):
    """A file from gguf-py's writer. A quantized tensor is a pair of its bytes and its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key in keys:
        writer.add_key_value(key, *keys[key])
    for name, tensor in tensors.items():
        array, type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def handmade(entries=(), tensors=(), data=b"", counts=None):
    """A version 3 file, from the specification. An entry is a key, a type id and the value's bytes."""
    head = b"GGUF" + struct.pack("<IQQ", 3, *(counts or (len(tensors), len(entries))))
    head += b"".join(string(key) + struct.pack("<I", type) + value for key, type, value in entries)
    for name, dimensions, type, offset in tensors:
        head += string(name) + struct.pack(f"<I{len(dimensions)}QIQ", len(dimensions), *dimensions, type, offset)
    return head + bytes(-len(head) % 32) + data if tensors else head


def string(text):
    return struct.pack("<Q", len(raw := text.encode("utf-8", "surrogateescape"))) + raw


def their_keys(path):
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (f.contents(), *(t.name for t in f.types)) for key, f in fields if not key.startswith("GGUF.")}


def their_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def their_values(*paths):
    values = {}
    for tensor in (tensor for path in paths for tensor in gguf.GGUFReader(path).tensors):
        with np.errstate(all="ignore"):
            if tensor.tensor_type.name == "BF16":
                values[tensor.name] = tensor.data.view(tensorio.codecs.dtype_of("bfloat16"))
            elif tensor.data.dtype == np.uint8:
                values[tensor.name] = gguf.dequantize(tensor.data, tensor.tensor_type)
            else:
                values[tensor.name] = tensor.data
    return contents(values)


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


def written_for_llama(path, tensors, keys=()):
    """A model with `METADATA` in the types that llama.cpp needs, unless `keys` says otherwise."""
    types = {int: Value.UINT32, float: Value.FLOAT32, str: Value.STRING}
    typed = {key: (value, types[type(value)]) for key, value in METADATA.items() if key != "general.architecture"}
    return written(path, tensors, typed | dict(keys), architecture="llama")


def llama_weights():
    random = np.random.default_rng(0)
    return {f"{name}.weight": random.standard_normal(shape, np.float32) / 16 for name, shape in SHAPES.items()}


def ggml_accepts(*paths, job="load"):
    """For each file, whether ggml does the job of `ggml_oracle.py` with it."""
    program = shutil.which("llama-bench") or missing("llama.cpp's programs on PATH")
    libraries = Path(program).resolve().parents[1] / "lib"
    if not (hasattr(os, "fork") and list(libraries.glob("libggml-cpu.*"))):
        missing("ggml's shared libraries beside llama.cpp's programs")
    command = [sys.executable, Path(__file__).with_name("ggml_oracle.py"), libraries, job, *paths]
    done = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"})
    return [line == b"1" for line in done.stdout.split()]
