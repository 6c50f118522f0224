"""GGUF."""

import io
from contextlib import redirect_stderr

import gguf
import numpy as np
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata

import tensorio
from benchmarks.harness import Case, weights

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
    path = write(folder / "vocabulary.gguf", {}, tokens=[f"Ġ{n * n:x}"[: 2 + n % 11] for n in range(32_000)])
    key = "tokenizer.ggml.tokens"
    yield Case(
        "open, 32,000 tokens", lambda: tensorio.open(path).metadata, {"gguf-py": lambda: gguf.GGUFReader(path)}, "100x"
    )
    yield Case(
        "read 32,000 tokens",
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
    peers = {"gguf-py": lambda: gguf.dequantize(stored, type)}
    return Case(f"dequantize {name}, 16M values", lambda: model["w"], peers, "2x")


def editing(folder):
    tensors = dict.fromkeys((f"blk.{n}.weight" for n in range(30)), weights((2048, 2048)))
    path, out = write(folder / "plain.gguf", tensors), folder / "out.gguf"

    def edit():
        with tensorio.open(path) as model:
            model.metadata[TEMPLATE] = "{{ messages }}"
            model.save(out)

    def their_edit():
        changes = {TEMPLATE: MetadataDetails(gguf.GGUFValueType.STRING, "{{ messages }}")}
        with redirect_stderr(io.StringIO()):  # a progress bar
            copy_with_new_metadata(gguf.GGUFReader(path), gguf.GGUFWriter(out, "llama"), changes, [])

    return Case("edit the chat template, 500 MB", edit, {"gguf-py": their_edit}, reset=lambda: out.unlink(True))


def cases(folder):
    yield from vocabulary(folder)
    for name in ("Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4"):
        yield dequantizing(folder, name)
    yield editing(folder)
