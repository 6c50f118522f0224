"""Whole GGUF models for the fuzzer."""

from __future__ import annotations

import math

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Example
from tensorio.codecs import Array
from tensorio.codecs.ggml_kernels import KERNELS
from tensorio.formats.gguf import ggml_types, parts, write
from tensorio.formats.gguf.ggml_types import MAX_DIMENSIONS, MAX_NAME_BYTES, Orders
from tensorio.formats.gguf.metadata import Entry
from tensorio.schemas import fields, gguf
from tensorio.tensor import Storage, Tensor

_NOT_IN_GGUF_PY = ("Q1_0", "Q2_0", "Q8_1", "Q8_K")
_MOST_BLOCKS = 256
"""A long dimension counts blocks, and this many hold as many values as a long dimension of a plain tensor."""


def example(draw: fields.Draw) -> Example:
    """Only unusual models have what ggml or gguf-py refuses, such as version 1, big-endian and arrays of arrays."""
    version = draw.variant("version", [3, 2, 1] if draw.unusual else [3, 3, 2])
    byte_orders = ["little", "little", "big"] if draw.unusual and version > 1 else ["little"]
    orders = Orders()
    if draw.variant("byte_order", byte_orders) == "big":
        version, orders = version << 24, Orders(">", None)
    names = draw.names(draw.count(least=min(draw.integer(0, 7), 1)), most=None if draw.unusual else MAX_NAME_BYTES)
    drawn = [_tensor(draw, name, orders) for name in names]
    entries = [_entry(draw, key) for key in draw.names(draw.count())]
    if draw.feature("alignment"):
        entries.append({"key": gguf.ALIGNMENT, "type": "uint32", "value": draw.choice([8, 16, 64, 256])})
    entry = "model" + draw.variant("entry", [".gguf"] * 3 + ["-00001-of-00002.gguf", "-00001-of-00003.gguf"])
    files = parts.names_of_all(entry)
    values = write.laid_out(write.cut([tensor for tensor, _ in drawn], len(files)), entries, version, orders)
    if draw.unusual and draw.feature("unpadded"):
        values[-1]["final_padding"] = b""
    built = {name: bytes(data) for name, data in write.built(files, values).items()}
    return Example(built, {tensor.name: array for tensor, array in drawn})


def _entry(draw: fields.Draw, key: str) -> Entry:
    overrides = {"key": key}
    if draw.boolean():
        overrides["type"] = "array"
    if not draw.unusual:
        overrides["value.type"] = draw.choice(["string", "bool", *gguf.NUMBERS])
    entry: Entry = draw.value(gguf.Entry, overrides)
    return entry


def _tensor(draw: fields.Draw, name: str, orders: Orders) -> tuple[Tensor, Array]:
    quantized = [label for label in KERNELS if draw.unusual or label not in _NOT_IN_GGUF_PY]
    labels = [*ggml_types.PLAIN.values()] * 2 + quantized
    readable = [label for label in labels if ggml_types.codec_of(label, orders).decodable]
    label = draw.variant("dtype", readable, lambda label: gguf.TYPES[label].dtype or label)
    type, codec = gguf.TYPES[label], ggml_types.codec_of(label, orders)
    if type.dtype:
        least_rank = int(label == "BF16")  # which is written as F32 in a scalar
        shape = draw.shape(least_rank) if draw.unusual else draw.shape(1, MAX_DIMENSIONS, least=1)
        values = draw.array(type.dtype, shape)
        return Tensor.of(name, values), values
    rows = [draw.integer(1, 3)] if draw.boolean() else []
    width = draw.size(_MOST_BLOCKS)
    blocks = np.empty(math.prod(rows) * width, ggml_types.block_dtype(type))
    for field in blocks.dtype.names or ():
        blocks[field] = draw.array(blocks[field].dtype, blocks[field].shape, finite=True)
    raw, shape = codecs.bytes_of(blocks), (*rows, width * type.values)
    return Tensor(name, shape, codec, Storage(raw)), codec.decode(raw, shape)
