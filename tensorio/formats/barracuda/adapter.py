"""Barracuda's datasets as tensors, and back."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from tensorio import codecs
from tensorio.adapter.names import unique_names
from tensorio.adapter.registry import register
from tensorio.compiler import compile
from tensorio.errors import Error, FormatError
from tensorio.formats.barracuda import graph
from tensorio.formats.barracuda.graph import Layer
from tensorio.formats.barracuda.roles import roles
from tensorio.model import Example, Files, Model
from tensorio.model import build as build_bytes
from tensorio.schemas import barracuda, fields
from tensorio.tensor import Role, Tensor

_SINGLE, _HALF = codecs.plain("float32"), codecs.plain("float16")
_TRAILER_START = rb"[\x01-\x40](\0{0,3}\Z|\0{3}[A-Za-z])"
"""The length and the first letter of `ir_source`."""
_UNUSED = dict.fromkeys(["unused_1", "unused_2", "unused_3"], ())
_NO_TRAILER = {"ir_source": "Script", "ir_version": "NA", "producer_name": "Script", "warnings": [], "metadata": []}


@register
class BarracudaModel(Model):
    """Each dataset is a tensor, with its stored shape."""

    format = "barracuda"
    schema = barracuda.File
    signature = rb"[\x10-\x14]\0{7}"

    @property
    def layers(self) -> list[Layer]:
        """The graph as it is stored."""
        return [_layer(stored, tuple(tensor.name for tensor in tensors)) for stored, tensors in self._by_layer()]

    @property
    def loaded_layers(self) -> list[Layer]:
        """The graph as Unity's loader presents it: axes in 8D, and loads, activations and dropouts patched."""
        loaded: list[Layer] = []
        for layer, stored in zip(self.layers, self.container["layers"], strict=True):
            if self.container["version"] <= graph.LAST_4D_VERSION:
                layer = layer._replace(axis=graph.axis_in_8d(layer.type, layer.axis))
            loaded += graph.patched(layer, [dataset["name"] for dataset in stored["datasets"]])
        return loaded

    def _by_layer(self) -> Iterator[tuple[Any, list[Tensor]]]:
        """Each layer of the container, which may have been edited, with the tensors of its datasets."""
        by_identity = {id(tensor.site): tensor for tensor in self._tensors.values()}
        by_place = {(tensor.site["name"], tensor.site["offset"]): tensor for tensor in by_identity.values()}

        def tensor_of(dataset: Any) -> Tensor:
            known = by_identity.get(id(dataset)) or by_place.get((dataset["name"], dataset["offset"]))
            return (
                known or self._located([dataset], len(self.container.get("weights", b"")) // self.container["unit"])[0]
            )

        for layer in self.container["layers"]:
            yield layer, list(map(tensor_of, layer["datasets"]))

    def _read(self) -> list[Tensor]:
        schema = barracuda.Header if self.header_only else barracuda.File
        try:
            self.container = file = self.source.parse(schema, strict=self.strict)
        except FormatError as error:
            raise self._cut_trailer(error) or error from error.__cause__
        return self._located(_datasets(file), barracuda.total_length(file["layers"]))

    def _located(self, datasets: Iterable[Any], total: int) -> list[Tensor]:
        """The tensors of datasets, in weights of `total` units."""
        file, entry = self.container, self.source.entry
        unit, first, weights = file["unit"], file["weights_start"], file.get("weights", b"")
        tensors: list[Tensor] = []
        for dataset in datasets:
            codec, width = (_HALF, 2) if unit == 2 or dataset["item_size"] == 2 else (_SINGLE, 4)
            offset, length, shape = dataset["offset"], dataset["length"], tuple(dataset["shape"])
            if shape and min(shape) < (1 if length else 0):
                shape = tuple(max(size, 1 if length else 0) for size in shape)
            start, size = offset * unit, math.prod(shape) * width
            if -(-size // unit) != length:
                raise self._fault(dataset, "length", f"has {length:,} units, but the shape {list(dataset['shape'])}")
            if not 0 <= offset <= total - length:
                raise self._fault(dataset, "offset", f"lies at unit {offset:,}, outside the weights ({total:,} units)")
            payload = weights[start : start + size]
            tensors.append(Tensor(dataset["name"], shape, codec, payload, entry, first + start, dataset, size))
        return tensors

    def _cut_trailer(self, error: FormatError) -> FormatError | None:
        """The truncation, if the bytes after the weights are not just any surplus but the start of a trailer."""
        rest = self.source.data[error.offset :]
        if error.kind == "surplus-bytes" and error.field == "trailer" and re.match(_TRAILER_START, rest):
            version = self.source.parse(barracuda.Header)["version"]
            try:
                compile(barracuda.Trailer).parse(rest, version=version)
            except FormatError as inner:
                if inner.kind == "truncated":
                    cause = f"{inner.cause}; no tensor is lost"
                    return self.source.error(
                        cause, None, error.offset, "trailer", kind=inner.kind, missing=inner.missing
                    )
        return None

    def _fault(self, dataset: Any, field: str, cause: str) -> FormatError:
        path = next(
            f"layers[{number}].datasets[{index}].{field}"
            for number, layer in enumerate(self.container["layers"])
            for index, other in enumerate(layer["datasets"])
            if other is dataset
        )
        return self.source.field_error(f"tensor {dataset['name']!r} {cause}", path)

    def _describe(self) -> dict[str, Any]:
        file = self.container
        described = {
            "version": file["version"],
            "inputs": [{"name": item["name"], "shape": list(item["shape"])} for item in file["inputs"]],
            "outputs": list(file["outputs"]),
            "memories": [{**memory, "shape": list(memory["shape"])} for memory in file["memories"]],
            "layers": len(file["layers"]),
        }
        if trailer := file.get("trailer"):
            described |= trailer
            described["warnings"] = [dict(warning) for warning in trailer["warnings"]]
            described["metadata"] = {item["key"]: item["value"] for item in trailer["metadata"] or ()}
        return described

    def _roles(self) -> dict[str, Role]:
        return {name: role for layer, tensors in self._by_layer() for name, role in roles(layer["type"], tensors)}

    def _write(self, name: str, *, dtype: Any = None) -> Files:
        file, tensors = self.container, [tensor for _, tensors in self._by_layer() for tensor in tensors]
        edits = [(old.site["offset"] * file["unit"], new.payload) for old, new in self._edits()]
        if dtype is not None and (codec := _codec(dtype)) and _needs_recoding(file, tensors, codec):
            file = _laid_out(_with_weight_type(file, codec), [tensor.encoded(codec) for tensor in tensors])
        elif (edits and _overlap(file)) or barracuda.total_length(file["layers"]) * file["unit"] != len(
            file["weights"]
        ):
            file = _laid_out(file, tensors)
        else:
            file = {**file, "weights": fields.patched(file["weights"], edits)}
        return {name: self._built(file)}

    @classmethod
    def _example(cls, draw: fields.Draw) -> Example:
        version = draw.choice([20, 16, 18, 17, 19])
        ranks = [4, 8, *([0, 1, 2, 3, 5] if draw.unusual else [])]

        def shape(context: Any) -> list[int]:
            return list(draw.shape(rank := draw.choice(ranks), rank, least=1))

        rules = {"magic": version, "layers.datasets.shape": shape, "memories.shape": shape, "weights": b""}
        file = draw.value(barracuda.File, rules | {"layers.datasets.length": 0, "layers.datasets.offset": 0})
        if file["trailer"] and file["trailer"]["metadata"]:
            file["trailer"]["metadata"] = list({item["key"]: item for item in file["trailer"]["metadata"]}.values())
        datasets = list(_datasets(file))
        arrays = {}
        for key, dataset in zip(unique_names([dataset["name"] for dataset in datasets]), datasets, strict=True):
            may_mix = draw.unusual and version == 16 and math.prod(dataset["shape"]) % 2 == 0
            half = file["weight_type"] == barracuda.FLOAT16 or (may_mix and draw.boolean())
            arrays[key] = draw.array("float16" if half else "float32", dataset["shape"])
        laid_out = _laid_out(file, [Tensor.of(*item) for item in arrays.items()])
        return Example({"model.nn": bytes(build_bytes(barracuda.File, laid_out))}, arrays)


def build(
    layers: Sequence[Layer],
    tensors: Mapping[str, Any],
    *,
    inputs: Mapping[str, Sequence[int]],
    outputs: Sequence[str],
    memories: Sequence[Mapping[str, Any]] = (),
    dtype: Any = "float32",
    version: int = 20,
    producer_name: str = "Script",
    metadata: Mapping[str, str] | None = None,
) -> BarracudaModel:
    """A new model in memory, as Unity's writer would store it.

    Each layer's `tensors` are keys of `tensors`. Their shapes are widened to 4 entries in version 16 and 8 later.
    `inputs` maps names to shapes, and each memory has a `shape`, an `input` and an `output`.
    """
    codec = _codec(dtype)
    if version not in barracuda.VERSIONS or (codec is _HALF and version < 20) or (metadata and version < 18):
        raise Error("the version must be 16 to 20: at least 18 for metadata, and 20 for float16")
    keys = [key for layer in layers for key in layer.tensors]
    for key in tensors.keys() ^ keys:
        raise Error(f"tensor {key!r} " + ("belongs to no layer" if key in tensors else "was not given"))
    given = {key: Tensor.of(key, values).encoded(codec) for key, values in tensors.items()}
    datasets = {key: {"name": key, "shape": graph.stored_shape(given[key].shape, version, key)} for key in given}
    properties = [{"key": key, "value": value} for key, value in (metadata or {}).items()]
    file = {
        "magic": version,
        "inputs": [{"name": name, "shape": shape} for name, shape in inputs.items()],
        "outputs": outputs,
        "memories": [{**m, "shape": graph.stored_shape(m["shape"], version, m["input"])} for m in memories],
        "layers": [
            {**layer._asdict(), **_UNUSED, "datasets": [datasets[key] for key in layer.tensors]} for layer in layers
        ],
        "weight_type": barracuda.FLOAT16 if codec is _HALF else barracuda.FLOAT32,
        "trailer": _NO_TRAILER | {"producer_name": producer_name, "metadata": properties},
    }
    laid_out = _laid_out(file, [given[key] for key in keys])
    return BarracudaModel.from_files({"model.nn": build_bytes(barracuda.File, laid_out)})


def _datasets(file: Any) -> Iterator[Any]:
    return (dataset for layer in file["layers"] for dataset in layer["datasets"])


def _layer(stored: Any, keys: Sequence[str]) -> Layer:
    values = {name: stored[name] for name in Layer._fields if name in stored}
    values |= {name: tuple(stored[name]) for name in ("inputs", "pad", "stride", "pool")}
    values |= {name: code[:] if isinstance(code := stored[name], str) else int(code) for name in ("type", "activation")}
    return Layer(**values, tensors=keys)


def _codec(dtype: Any) -> codecs.Codec:
    codec = codecs.plain(codecs.name_of(codecs.dtype_of(dtype)))
    if codec not in (_SINGLE, _HALF):
        raise Error(f"Barracuda stores float32 or float16, not {codec.dtype_name}")
    return codec


def _needs_recoding(file: Any, tensors: list[Tensor], codec: codecs.Codec) -> bool:
    return file["unit"] != codec.size(1) or any(tensor.codec is not codec for tensor in tensors)


def _overlap(file: Any) -> bool:
    ranges = sorted((dataset["offset"], dataset["length"]) for dataset in _datasets(file) if dataset["length"])
    return any(start + length > after for (start, length), (after, _) in pairwise(ranges))


def _with_weight_type(file: Any, codec: codecs.Codec) -> dict[str, Any]:
    """The file for a block of one type. Only version 20 can say float16, so an older graph is brought up to it."""
    if codec is _SINGLE:
        return {**file, "weight_type": barracuda.FLOAT32}
    layers, trailer = file["layers"], file["trailer"]
    if file["version"] <= graph.LAST_4D_VERSION:
        layers = [{**layer, "axis": graph.axis_in_8d(layer["type"], layer["axis"])} for layer in layers]
    trailer = trailer and {**trailer, "metadata": trailer["metadata"] or []}
    return {**file, "magic": 20, "weight_type": barracuda.FLOAT16, "layers": layers, "trailer": trailer}


def _laid_out(file: Any, tensors: list[Tensor]) -> dict[str, Any]:
    """The file with these tensors as its datasets' values, end to end, and the offsets and lengths to match."""
    unit, remaining, offset = barracuda.unit_of(file["weight_type"]), iter(tensors), 0
    layers: list[dict[str, Any]] = []
    parts: list[fields.Payload] = []
    for layer in file["layers"]:
        layers.append({**layer, "datasets": []})
        for dataset, tensor in zip(layer["datasets"], remaining, strict=False):
            length, item_size = -(-tensor.nbytes // unit), 2 if tensor.codec is _HALF and unit == 4 else 4
            layers[-1]["datasets"].append({**dataset, "offset": offset, "item_size": item_size, "length": length})
            parts += tensor.payload, bytes(-tensor.nbytes % unit)
            offset += length
    return {**file, "layers": layers, "weights": fields.Rope(parts)}
