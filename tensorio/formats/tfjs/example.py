"""Whole models for the fuzzer."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from tensorio.adapter.names import unique_names
from tensorio.codecs import Array
from tensorio.formats.tfjs import writing
from tensorio.formats.tfjs.entries import STRINGS, Entry, Site
from tensorio.formats.tfjs.groups import Group
from tensorio.model import Example, build
from tensorio.schemas import fields, tfjs
from tensorio.tensor import Tensor


def example(draw: fields.Draw) -> Example:
    root = tfjs.FileText.shape.draw(draw)
    manifest = root if isinstance(root, list) else root.get(tfjs.MANIFEST) or []
    if not any(group["weights"] for group in manifest):
        manifest = [*manifest, {"paths": [], "weights": [tfjs.Entry.draw(draw) for _ in range(draw.count(3))]}]
    entries = [(number, entry) for number, group in enumerate(manifest) for entry in group["weights"]]
    tensors: list[Tensor] = []
    arrays: list[Array] = []
    for (number, entry), name in zip(entries, draw.names(len(entries)), strict=True):
        entry["name"] = entries[0][1]["name"] if draw.unusual and arrays and draw.boolean() else name
        payload, values = _values(draw, entry)
        site = Site(number, entry)
        tensors.append(Tensor(entry["name"], values.shape, site.codec, payload, site=site))
        arrays.append(values)
    layout = [Group(group | {"paths": []}, [], []) for group in manifest]
    largest = max((tensor.nbytes for tensor in tensors), default=0)
    shard_size = draw.integer(largest // 3 + 1, largest + 8) if draw.boolean() else None
    name = "weights_manifest.json" if isinstance(root, list) else "model.json"
    manifest, shards = writing.sharded(name, layout, tensors, shard_size)
    document = tfjs.FileText.spelled(draw, manifest if isinstance(root, list) else root | {tfjs.MANIFEST: manifest})
    files = {name: build(tfjs.File, {"document": document}), **shards}
    names = unique_names([tensor.name for tensor in tensors])
    return Example({file: bytes(data) for file, data in files.items()}, dict(zip(names, arrays, strict=True)))


def _values(draw: fields.Draw, entry: Entry) -> tuple[fields.Payload, Array]:
    """Make a drawn entry consistent. Returns its bytes, and its values worked out one by one, without the codecs."""
    dtype, shape = entry["dtype"], tuple(entry["shape"])
    if "quantization" not in entry or dtype not in tfjs.DECODES_TO[entry["quantization"]["dtype"]]:
        entry.pop("quantization", None)
        values = draw.array(object if dtype == "string" else dtype, shape)
        return STRINGS.encode(values) if dtype == "string" else values.tobytes(), values
    quantization = entry["quantization"]
    codes = draw.array(quantization["dtype"], shape)
    with np.errstate(all="ignore"):
        if quantization["dtype"] == "float16":
            return codes.tobytes(), codes.astype(np.float32)
        minimum, scale = (quantization.setdefault(key, draw.integer(-3, 3)) for key in ("min", "scale"))
        exact: list[Any] = [float(code) * scale + minimum for code in codes.ravel().tolist()]
        if dtype == "int32":
            exact = [(math.floor(Fraction(value) + Fraction(1, 2)) + 2**31) % 2**32 - 2**31 for value in exact]
        return codes.tobytes(), np.array(exact).astype(dtype).reshape(shape)
