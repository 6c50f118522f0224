"""GGUF."""

import io
from contextlib import redirect_stderr

import gguf
import numpy as np
import ztensor
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

import tensorio
from benchmarks.harness import FLOOR, Case, bare_mmap, touch, weights
from tensorio.codecs.ggml_kernels import KERNELS

TEMPLATE = "tokenizer.chat_template"


def write(path, tensors, raw_dtype=None, tokens=()):
    writer = gguf.GGUFWriter(path, "llama")
    if tokens:
        writer.add_token_list(tokens)
        writer.add_token_scores([-float(rank) for rank in range(len(tokens))])
        writer.add_token_types([1] * len(tokens))
    for name, array in tensors.items():
        writer.add_tensor(name, array, raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary(folder):
    path = write(folder / "vocabulary.gguf", {}, tokens=[f"Ġ{n * n:x}"[: 2 + n % 11] for n in range(100_000)])
    key = "tokenizer.ggml.tokens"
    yield Case(
        "open, 100,000 tokens", lambda: tensorio.open(path).metadata, {"gguf-py": lambda: gguf.GGUFReader(path)}, "100x"
    )
    yield Case(
        "read 100,000 tokens",
        lambda: list(tensorio.open(path).metadata[key]),
        {"gguf-py": lambda: gguf.GGUFReader(path).fields[key].contents()},
    )


def dequantizing(folder, name):
    type = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[type]
    # Bytes in this range make every scale an ordinary number, as in a real model.
    blocks = np.random.default_rng(0).integers(0x18, 0x48, (4096, 4096 // values * size), np.uint8)
    path = write(folder / "quantized.gguf", {"w": blocks}, type)
    model, stored = tensorio.open(path), gguf.GGUFReader(path).tensors[0].data
    goal = "3x" if name in ("Q8_0", "Q4_0", "Q4_K", "Q6_K") else "1x"
    peers = {"gguf-py": lambda: gguf.dequantize(stored, type)}
    return Case(f"dequantize {name}, 16M values", lambda: model["w"], peers, goal)


def everyday(folder, label, tensors):
    path, out = write(folder / "plain.gguf", tensors), folder / "out.gguf"

    def theirs():
        return [tensor.data for tensor in gguf.GGUFReader(path).tensors]

    def views():
        source = ztensor.open(str(path))
        return [np.from_dlpack(source[name]) for name in source]

    def edit():
        with tensorio.open(path) as model:
            model.metadata[TEMPLATE] = "{{ messages }}"
            model.save(out)

    def their_edit():
        changes = {TEMPLATE: MetadataDetails(gguf.GGUFValueType.STRING, "{{ messages }}")}
        with redirect_stderr(io.StringIO()):  # a progress bar
            copy_with_new_metadata(gguf.GGUFReader(path), gguf.GGUFWriter(out, "llama"), changes, [])

    def reset():
        out.unlink(missing_ok=True)

    yield Case(
        f"open, {label}", lambda: tensorio.open(path), {"gguf-py": theirs, "ztensor": lambda: ztensor.open(str(path))}
    )
    yield Case(
        f"read all, {label}",
        lambda: touch(tensorio.open(path).values()),
        {"gguf-py": lambda: touch(theirs()), "ztensor": lambda: touch(views()), FLOOR: lambda: bare_mmap(path)},
    )
    yield Case(
        f"load, {label}",
        lambda: tensorio.load(path),
        {"gguf-py": lambda: [np.array(a) for a in theirs()], "ztensor": lambda: [a.copy() for a in views()]},
    )
    yield Case(
        f"save, {label}", lambda: tensorio.save(out, tensors), {"gguf-py": lambda: write(out, tensors)}, reset=reset
    )
    yield Case(f"edit the chat template, {label}", edit, {"gguf-py": their_edit}, reset=reset)
    yield Case(
        f"convert to float16, {label}",
        lambda: tensorio.convert(path, out, "float16"),
        {"gguf-py": lambda: write(out, {f"w{n}": a.astype(np.float16) for n, a in enumerate(theirs())})},
        reset=reset,
    )


def cases(folder):
    yield from vocabulary(folder)
    for name in KERNELS:
        if name not in ("Q1_0", "Q2_0", "Q8_1", "Q8_K"):  # gguf-py cannot dequantize these
            yield dequantizing(folder, name)
    for label, count, shape in (("tiny", 4, (8, 8)), ("10,000 tensors", 10_000, (8, 8)), ("500 MB", 30, (2048, 2048))):
        yield from everyday(folder, label, dict.fromkeys((f"blk.{n}.weight" for n in range(count)), weights(shape)))
