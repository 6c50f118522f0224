"""A Barracuda model for the fuzzer: a drawn graph, with offsets and lengths that agree with it."""

from __future__ import annotations

import math

from tensorio.adapter.format import Example, build
from tensorio.adapter.names import unique_names
from tensorio.formats.barracuda import write
from tensorio.formats.barracuda.read import datasets
from tensorio.schemas import barracuda, fields
from tensorio.tensor import Tensor


def example(draw: fields.Draw) -> Example:
    version = draw.choice([20, 16, 18, 17, 19])
    ranks = [4, 8, *([0, 1, 2, 3, 5] if draw.unusual else [])]

    def shape(context: object) -> list[int]:
        return list(draw.shape(rank := draw.choice(ranks), rank, least=1))

    overrides = {"magic": version, "layers.datasets.shape": shape, "memories.shape": shape, "weights": b""}
    file = draw.value(barracuda.File, overrides | {"layers.datasets.length": 0, "layers.datasets.offset": 0})
    if file["trailer"] and file["trailer"]["metadata"]:
        file["trailer"]["metadata"] = list({item["key"]: item for item in file["trailer"]["metadata"]}.values())
    drawn, arrays = list(datasets(file)), {}
    for key, dataset in zip(unique_names([dataset["name"] for dataset in drawn]), drawn, strict=True):
        may_mix = draw.unusual and version == 16 and math.prod(dataset["shape"]) % 2 == 0
        half = file["weight_type"] == barracuda.FLOAT16 or (may_mix and draw.boolean())
        arrays[key] = draw.array("float16" if half else "float32", dataset["shape"])
    file = write.laid_out(file, [Tensor.of(*item) for item in arrays.items()])
    return Example({"model.nn": bytes(build(barracuda.File, file))}, arrays)
