"""A Barracuda model for the fuzzer: a drawn graph, with offsets and lengths that agree with it."""

from __future__ import annotations

import math

from tensorio.adapter.format import Example, build
from tensorio.adapter.names import unique_names
from tensorio.formats.barracuda import write
from tensorio.formats.barracuda.read import Record, datasets
from tensorio.schemas import barracuda, fields
from tensorio.tensor import Tensor


def example(draw: fields.Draw) -> Example:
    version = draw.variant("version", [20, 16, 18, 17, 19])
    dtype = draw.variant("dtype", ["float32", "float16"] if version >= 20 else ["float32"])
    entry = "model" + draw.variant("entry", [".nn", ".bc"])
    ranks = [4, 8, *([0, 1, 2, 3, 5] if draw.unusual else [])]

    def shape(context: object) -> list[int]:
        rank = draw.choice(ranks)
        return list(draw.shape(rank, rank, least=1))

    def layer(least_datasets: int) -> Record:
        unplaced = {"shape": shape, "offset": 0, "length": 0}
        own = [draw.value(barracuda.Dataset, unplaced) for _ in range(draw.count(least=least_datasets))]
        drawn: Record = draw.value(barracuda.Layer, {"datasets": own})
        return drawn

    least = 0 if draw.integer(0, 7) == 7 else 1  # few models are without weights
    layers = [layer(0 if index else least) for index in range(draw.count(least=least))]
    weight_type = barracuda.FLOAT16 if dtype == "float16" else barracuda.FLOAT32
    given = {"magic": version, "layers": layers, "memories.shape": shape, "weight_type": weight_type, "weights": b""}
    file = draw.value(barracuda.File, given)
    if file["trailer"] and file["trailer"]["metadata"]:
        file["trailer"]["metadata"] = list({item["key"]: item for item in file["trailer"]["metadata"]}.values())
    drawn, arrays = list(datasets(file)), {}
    for key, dataset in zip(unique_names([dataset["name"] for dataset in drawn]), drawn, strict=True):
        # The Python converters could put float16 among float32, in whole words.
        may_mix = draw.unusual and version == 16 and math.prod(dataset["shape"]) % 2 == 0
        own_dtype = draw.variant("dtype", ["float32", "float16"]) if may_mix else dtype
        arrays[key] = draw.array(own_dtype, dataset["shape"])
    file = write.laid_out(file, [Tensor.of(*item) for item in arrays.items()])
    return Example({entry: bytes(build(barracuda.File, file))}, arrays)
