"""Whole models for the fuzzer."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from tensorio.adapter.format import Example, build
from tensorio.adapter.names import unique_names
from tensorio.codecs import Array
from tensorio.formats.tfjs import shards
from tensorio.formats.tfjs.entries import STRINGS, Entry, codec_of
from tensorio.formats.tfjs.groups import ShardSet
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Storage, Tensor

_MOST_SHARDS = 8


def example(draw: fields.Draw) -> Example:
    name = draw.variant("entry", ["model.json", "model.json", "weights_manifest.json"])
    keys = tfjs.ModelJson.draw(draw) if name == "model.json" else None
    drawn = tfjs.Manifest.draw(draw) if keys is None else keys.get(tfjs.MANIFEST)
    manifest = drawn if isinstance(drawn, list) else []
    if not any(group["weights"] for group in manifest):
        count = draw.count(least=min(draw.integer(0, 7), 1))
        manifest = [*manifest, {"paths": [], "weights": [tfjs.Entry.draw(draw) for _ in range(count)]}]
    entries = [entry for group in manifest for entry in group["weights"]]
    tensors: list[Tensor] = []
    arrays: list[Array] = []
    for entry, label in zip(entries, draw.names(len(entries)), strict=True):
        entry["name"] = entries[0]["name"] if draw.unusual and arrays and draw.feature("repeated_names") else label
        payload, values = _values(draw, entry)
        tensors.append(Tensor(entry["name"], values.shape, codec_of(entry), Storage(payload), site=entry))
        arrays.append(values)
    total = sum(tensor.nbytes for tensor in tensors)
    is_sharded = draw.variant("storage", ["whole", "sharded"]) == "sharded"
    shard_size = draw.integer(total // _MOST_SHARDS + 1, total + 8) if is_sharded else None
    listed, files = shards.sharded(name, [ShardSet(group | {"paths": []}) for group in manifest], tensors, shard_size)
    document = tfjs.FileText.spelled(draw, listed if keys is None else keys | {tfjs.MANIFEST: listed})
    files = {name: build(tfjs.File, {"document": document}), **files}
    names = unique_names([tensor.name for tensor in tensors])
    return Example({file: bytes(data) for file, data in files.items()}, dict(zip(names, arrays, strict=True)))


def _values(draw: fields.Draw, entry: Entry) -> tuple[fields.Payload, Array]:
    """Make a drawn entry consistent. Returns its bytes, and its values worked out one by one, without the codecs."""
    dtype = entry["dtype"] = draw.variant("dtype", ["float32", *tfjs.DTYPES])
    shape = draw.shape()
    entry["shape"] = list(shape)
    possible = [kind for kind, dtypes in tfjs.DECODES_TO.items() if dtype in dtypes and entry.get("quantization")]
    kind = draw.variant("quantization", ["none", *possible])
    if kind == "none":
        entry.pop("quantization", None)
        values = draw.array(object if dtype == "string" else dtype, shape)
        return STRINGS.encode(values) if dtype == "string" else values.tobytes(), values
    quantization = entry["quantization"]
    quantization["dtype"] = kind
    codes = draw.array(kind, shape)
    with np.errstate(all="ignore"):
        if kind == "float16":
            return codes.tobytes(), codes.astype(np.float32)
        minimum, scale = (quantization.setdefault(key, draw.integer(-3, 3)) for key in ("min", "scale"))
        exact: list[float] = [float(code) * scale + minimum for code in codes.ravel().tolist()]
        if dtype == "int32":
            exact = [(math.floor(Fraction(value) + Fraction(1, 2)) + 2**31) % 2**32 - 2**31 for value in exact]
        return codes.tobytes(), np.array(exact).astype(dtype).reshape(shape)
