"""Whole GGUF models for the fuzzer."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tensorio import codecs
from tensorio.adapter.format import Example
from tensorio.codecs import Array
from tensorio.codecs.ggml_kernels import KERNELS
from tensorio.formats.gguf import storage, writing
from tensorio.schemas import fields, gguf
from tensorio.tensor import Tensor

_NOT_IN_GGUF_PY = ("Q1_0", "Q2_0", "Q8_1", "Q8_K")


def example(draw: fields.Draw) -> Example:
    """Only unusual models have what ggml or gguf-py refuses, such as version 1, big-endian and arrays of arrays."""
    version = draw.choice([3, 2, 1, 1, 3 << 24, 2 << 24] if draw.unusual else [3, 3, 2])
    order = gguf.BYTE_ORDERS[version]
    orders = storage.Orders(order, order if order == "<" else None)
    drawn = [_tensor(draw, name, orders) for name in draw.names(draw.count())]
    entries = [_entry(draw, key) for key in draw.names(draw.count(8))]
    if draw.boolean():
        entries.append({"key": gguf.ALIGNMENT, "type": "uint32", "value": draw.choice([8, 16, 64, 256])})
    names = writing.part_names(draw.choice(["model.gguf"] * 3 + [f"model-00001-of-0000{n}.gguf" for n in (2, 3)]))
    files = writing.laid_out(writing.cut([tensor for tensor, _ in drawn], len(names)), entries, version, orders)
    if draw.unusual and draw.boolean():
        files[-1]["final_padding"] = b""
    built = {name: bytes(data) for name, data in writing.built(names, files).items()}
    return Example(built, {tensor.name: values for tensor, values in drawn})


def _entry(draw: fields.Draw, key: str) -> Any:
    overrides: dict[str, Any] = {"key": key}
    if draw.boolean():
        overrides["type"] = "array"
    if not draw.unusual:
        overrides["value.type"] = draw.choice(["string", "bool", *gguf.NUMBERS])
    return draw.value(gguf.Entry, overrides)


def _tensor(draw: fields.Draw, name: str, orders: storage.Orders) -> tuple[Tensor, Array]:
    quantized = [label for label in KERNELS if draw.unusual or label not in _NOT_IN_GGUF_PY]
    names = list(storage.PLAIN.values()) if draw.boolean() else quantized
    label = draw.choice([label for label in names if storage.codec_of(label, orders).decodable])
    type, codec = gguf.TYPES[label], storage.codec_of(label, orders)
    if type.dtype:
        values = draw.array(type.dtype, draw.shape(0, 5) if draw.unusual else draw.shape(1, 4, least=1))
        return Tensor.of(name, values), values
    *rows, width = draw.shape(1, 2, least=1)
    shape, count = (*rows, width * type.values), math.prod(rows) * width
    blocks = np.empty(count, storage.block_dtype(type))
    for field in blocks.dtype.names or ():
        blocks[field] = draw.array(blocks[field].dtype, blocks[field].shape, finite=True)
    raw = codecs.bytes_of(blocks)
    return Tensor(name, shape, codec, raw), codec.decode(raw, shape)
