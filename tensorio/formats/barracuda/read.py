"""From a Barracuda file's datasets to tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from tensorio import codecs
from tensorio.adapter.parsed import Parsed
from tensorio.adapter.reader import Reader
from tensorio.errors import FormatError
from tensorio.schemas import barracuda
from tensorio.tensor import Storage, Tensor

Record: TypeAlias = dict[str, Any]
"""A struct of the schema: the file, a layer or a dataset."""
Site: TypeAlias = tuple[list[Record], Record]
"""Where a tensor is described: the file's layers, and its own dataset among them."""

SINGLE, HALF = codecs.plain("float32"), codecs.plain("float16")


class Barracuda(Parsed):
    def by_layer(self) -> Iterator[tuple[Record, list[Tensor]]]:
        """Each layer of the container, which may have been edited, with its tensors as they were read."""
        file = self.container
        by_identity = {id(dataset_of(tensor)): tensor for tensor in self.tensors}
        by_place = {_place(dataset_of(tensor)): tensor for tensor in self.tensors}

        def tensor_of(dataset: Record) -> Tensor:
            # A dataset that the user put into the container is a copy of another, or names weights added there.
            known = by_identity.get(id(dataset)) or by_place.get(_place(dataset))
            return known or _tensor(self.reader, file, dataset, Storage(file["weights"]))

        for layer in file["layers"]:
            yield layer, [tensor_of(dataset) for dataset in layer["datasets"]]

    def fault(self, tensor: Tensor, cause: str) -> FormatError:
        return _fault(self.reader, self.container, dataset_of(tensor), "shape", cause)


def read(reader: Reader, options: object) -> Barracuda:
    try:
        file = reader.parse(barracuda.File)
    except FormatError as error:
        if (error.field or "").startswith("trailer."):
            error.cause += "; no tensor is lost"
        raise
    storage = reader.storage(None, file["weights_start"], barracuda.total_length(file["layers"]) * file["unit"])
    return Barracuda(file, [_tensor(reader, file, dataset, storage) for dataset in datasets(file)])


def datasets(file: Record) -> Iterator[Record]:
    return (dataset for layer in file["layers"] for dataset in layer["datasets"])


def dataset_of(tensor: Tensor) -> Record:
    site: Site = tensor.site
    return site[1]


def _place(dataset: Record) -> tuple[str, int]:
    return dataset["name"], dataset["offset"]


def _tensor(reader: Reader, file: Record, dataset: Record, weights: Storage) -> Tensor:
    unit, offset, length = file["unit"], dataset["offset"], dataset["length"]
    codec, width = (HALF, 2) if unit == 2 or dataset["item_size"] == 2 else (SINGLE, 4)
    least = 1 if length else 0  # Unity takes an entry below 1 as 1
    shape = tuple(max(size, least) for size in dataset["shape"])
    size = math.prod(shape) * width
    if -(-size // unit) != length:
        raise _fault(reader, file, dataset, "length", f"has {length:,} units, but the shape {list(dataset['shape'])}")
    if offset < 0 or (offset + length) * unit > weights.size:
        cause = f"lies at unit {offset:,}, outside the weights ({weights.size // unit:,} units)"
        raise _fault(reader, file, dataset, "offset", cause)
    return Tensor(dataset["name"], shape, codec, weights, offset * unit, size, (file["layers"], dataset))


def _fault(reader: Reader, file: Record, dataset: Record, field: str, cause: str) -> FormatError:
    path = next(
        ("layers", number, "datasets", index, field)
        for number, layer in enumerate(file["layers"])
        for index, other in enumerate(layer["datasets"])
        if other is dataset
    )
    return reader.fault(path, f"tensor {dataset['name']!r} {cause}")


def described(file: Record) -> dict[str, Any]:
    facts = {
        "version": file["version"],
        "inputs": [{"name": item["name"], "shape": list(item["shape"])} for item in file["inputs"]],
        "outputs": list(file["outputs"]),
        "memories": [{**memory, "shape": list(memory["shape"])} for memory in file["memories"]],
        "layers": len(file["layers"]),
    }
    if trailer := file["trailer"]:
        facts |= trailer
        facts["warnings"] = [dict(warning) for warning in trailer["warnings"]]
        facts["metadata"] = {item["key"]: item["value"] for item in trailer["metadata"] or ()}
    return facts
