"""Quantizing weights.

The error is the largest change of an output value, over 16 sequences of 32 drawn tokens.
Memory is the peak resident size of `tensorio convert`, with the pass that finds the worst error.
"""

import logging
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.quantization import quantize_dynamic

import tensorio
from benchmarks.harness import Case, duration, measure, print_row, weights
from benchmarks.topics.onnx import downloaded

GOALS = {"int8": "27% of the size; 3x as fast, with a quarter of the error", "int4": "23% of the size"}


def computed(path):
    tokens = np.random.default_rng(0).integers(1000, 20000, (16, 32))
    feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
    return onnxruntime.InferenceSession(path).run(None, feed)[0]


def minilm(source, folder):
    logging.disable(logging.WARNING)
    paths = {name: folder / f"{name}.onnx" for name in (*GOALS, "quantize_dynamic")}
    jobs = {type: partial(tensorio.convert, source, paths[type], quantize=type, overwrite=True) for type in GOALS}
    jobs["quantize_dynamic"] = partial(quantize_dynamic, source, paths["quantize_dynamic"])
    times, _ = measure(Case("", lambda: None, jobs), memory=False)
    print_row(["all-MiniLM-L6-v2", "Time", "Size", "Error", "Goal"], heading=True)
    for name, path in paths.items():
        size, error = path.stat().st_size / os.path.getsize(source), np.abs(computed(path) - computed(source)).max()
        print_row([name, duration(times[name]), f"{size:.1%}", f"{error:.2f}", GOALS.get(name, "")])


def large_onnx(folder, shapes):
    """An embedding and a chain of products, with their weights in external data."""
    stored, nodes = [], []
    with open(folder / "large.data", "wb") as file:
        for number, shape in enumerate(shapes):
            tensor = onnx.TensorProto(name=f"w{number}", dims=shape, data_type=1, data_location=1)
            for key, value in {"location": "large.data", "offset": file.tell(), "length": 4 * np.prod(shape)}.items():
                tensor.external_data.add(key=key, value=str(value))
            stored.append(tensor)
            for _ in range(shape[0] // 256):
                file.write(weights((256, shape[1]), number))
            type, inputs = ("MatMul", [f"y{number}", f"w{number}"]) if number else ("Gather", ["w0", "y0"])
            nodes.append(helper.make_node(type, inputs, [f"y{number + 1}"]))
    ports = [helper.make_tensor_value_info(f"y{n}", 1 if n else 7, None) for n in (0, len(shapes))]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", ports[:1], ports[1:], stored)), folder / "large.onnx")
    return folder / "large.onnx"


def peak_of(*words):
    """The seconds and bytes that a command takes. Linux counts a parent's memory in, so a small one starts it."""
    parent = "import os, subprocess, sys; print(os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss)"
    start = time.perf_counter()
    command = [sys.executable, "-c", parent, sys.executable, "-m", "tensorio", *map(str, words)]
    *said, kilobytes = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "tensors changed" in said[0], said
    return time.perf_counter() - start, 1024 * int(kilobytes)


def streaming(folder):
    shapes = [(32768, 4096), *[(4096, 4096)] * 37]
    source = large_onnx(folder, shapes)
    arrays = {f"blk.{n}.ffn_up.weight": np.broadcast_to(weights(shape[1]), shape) for n, shape in enumerate(shapes)}
    jobs = {
        "ONNX to int8": (source, folder / "int8.onnx", "--quantize", "int8"),
        "ONNX to int4": (source, folder / "int4.onnx", "--quantize", "int4"),
        "ONNX from int4": (folder / "int4.onnx", source, "--dequantize"),
        "GGUF to Q8_0": (folder / "large.gguf", folder / "q8.gguf", "--quantize", "Q8_0"),
    }
    tensorio.save(folder / "large.gguf", arrays)
    print_row(["3 GB, with a tensor of 537 MB", "Time", "Memory", "Goal"], heading=True)
    for name, words in jobs.items():
        seconds, peak = peak_of("convert", *words, "--force")
        print_row([name, duration(seconds), f"{peak / 1e6:.0f} MB", "300 MB"])


def ggml_blocks(folder):
    sizes = {"block_count": 12, "context_length": 8, "embedding_length": 4096, "feed_forward_length": 4096}
    sizes |= {"attention.head_count": 32, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in sizes.items()}
    source, out = folder / "llama.gguf", folder / "blocks.gguf"
    arrays = {f"blk.{n}.ffn_up.weight": weights((4096, 4096), n) for n in range(12)}
    tensorio.save(source, arrays, metadata=metadata)
    run, reset = partial(subprocess.run, check=True, capture_output=True), partial(out.unlink, missing_ok=True)
    print_row(["805 MB of GGUF", "The library", "The command", "llama-quantize --pure"], heading=True)
    for type in "Q8_0", "Q4_0":
        others = {
            "command": partial(run, [sys.executable, "-m", "tensorio", "convert", source, out, "--quantize", type]),
            "peer": partial(run, ["llama-quantize", "--pure", source, out, type]),
        }
        times, _ = measure(Case("", partial(tensorio.convert, source, out, quantize=type), others, reset=reset))
        print_row([type, *map(duration, times.values())])


def report(folder, only):
    if only in "all-MiniLM-L6-v2" and (source := downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")):
        minilm(source, folder)
        print()
    if only in "GGUF" and shutil.which("llama-quantize"):
        ggml_blocks(folder)
        print()
    if only in "3 GB":
        streaming(folder)
