"""A model's layers as plain values, from and to the containers of a graph's two forms."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from tensorio.errors import BuildError
from tensorio.schemas import fields, ncnn

Record: TypeAlias = dict[str, Any]
"""A struct of a schema: a graph, a layer, a param, the weights or a blob."""
Number: TypeAlias = ncnn.notation.Number
Value: TypeAlias = ncnn.notation.Value

_COLUMN = 24
"""pnnx pads types and names to this width."""


class Layer(NamedTuple):
    """One layer. In a binary graph its position stands for its name, and an edge's index for the edge's name."""

    type: str
    name: str
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    params: Mapping[int, Any] = MappingProxyType({})
    """By id: an int, a float, a str, or a sequence of numbers."""
    tensors: Sequence[str] = ()
    """The names of its tensors in the model. Building ignores this."""

    def floats(self) -> list[float]:
        """The floats among the params, those of a fused activation included."""
        values = [value if isinstance(value, Sequence) else [value] for value in self.params.values()]
        return [number for value in values for number in value if isinstance(number, float)]


def is_binary(file: Record) -> bool:
    return isinstance(file["magic"], int)


def layers_of(file: Record) -> list[Layer]:
    """The layers of either form. Raises `Malformed`."""
    if is_binary(file):
        return [_from_binary(number, stored) for number, stored in enumerate(file["layers"])]
    reader = ncnn.params.PairParser()
    return [
        _layer(
            it, it["type"], it["name"], list(map(fields.text_of, it["edges"].split())), dict(reader.pairs(it["params"]))
        )
        for it in file["layers"]
    ]


def _layer(stored: Record, type: str, name: str, edges: list[str], params: dict[int, Value]) -> Layer:
    inputs = stored["input_count"]
    return Layer(type, name, tuple(edges[:inputs]), tuple(edges[inputs:]), params)


def edges_written(file: Record) -> int:
    """The least `edge_count` with which ncnn can number the outputs of all layers."""
    if is_binary(file):
        return 1 + int(max((edge for layer in file["layers"] for edge in layer["edges"]), default=0))
    return sum(map(itemgetter("output_count"), file["layers"]))


def _from_binary(number: int, stored: Record) -> Layer:
    type = ncnn.types.name_of(stored["type"])
    return _layer(stored, type, str(number), list(map(str, stored["edges"])), binary_params(type, stored["params"]))


def binary_params(type: str, entries: Iterable[Record]) -> dict[int, Value]:
    number = _as_is if type in ncnn.types.INDEXES else _guessed
    params: dict[int, Value] = {}
    for entry in entries:
        id, value = ncnn.binary.id_of(entry["key"]), entry["value"]
        if isinstance(value, list):
            params[id] = tuple(map(number, value))
        else:
            params[id] = fields.text_of(value["text"]) if isinstance(value, dict) else number(value)
    return params


def _as_is(value: Number) -> Number:
    return value


def _guessed(word: Number) -> Number:
    """Only a custom layer knows its types. Integers of everyday size are tiny or NaN as floats, and the reverse."""
    real = ncnn.binary.as_float(int(word))
    return real if 1e-12 <= abs(real) <= 1e12 else word


def numbered_edges(layers: Sequence[Layer]) -> tuple[list[list[int]], int]:
    """Each layer's inputs and outputs as ncnn numbers them, and how many edges that makes."""
    known: dict[str, int] = {}
    fresh, numbered = count(), []
    for layer in layers:
        numbered.append([known[n] if n in known else known.setdefault(n, next(fresh)) for n in layer.inputs])
        for name in layer.outputs:
            numbered[-1].append(next(fresh))
            known.setdefault(name, numbered[-1][-1])
    return numbered, next(fresh)


def text_file(layers: Sequence[Layer]) -> Record:
    """The container of a text graph as pnnx writes it."""
    stored = []
    for layer in layers:
        if not isinstance(layer, Layer) or not isinstance(layer.params, Mapping):
            raise BuildError(f"{layer!r:.80} is not a `Layer` with a mapping of params")
        if not all(map(_are_names, [(layer.type, layer.name), layer.inputs, layer.outputs])):
            raise BuildError(f"layer {layer.name!r} needs a type, a name and lists of edge names, without white space")
        edges = [*layer.inputs, *layer.outputs]
        try:
            params = ncnn.params.spelled({id: _typed(layer.type, id, _plain(it)) for id, it in layer.params.items()})
        except fields.Malformed as error:
            raise BuildError(f"layer {layer.name!r}: {error}") from None
        named = {"type": layer.type, "after_type": _gap(layer.type), "name": layer.name, "after_name": _gap(layer.name)}
        stored.append(named | _counts(layer) | {"edges": fields.utf8(" ".join(["", *edges])), "params": params})
    return _file(stored, numbered_edges(layers)[1]) | {"magic": None}


def _are_names(names: object) -> bool:
    if isinstance(names, str) or not isinstance(names, Sequence):
        return False
    try:
        return all(fields.utf8(name).split() == [fields.utf8(name)] for name in names)
    except (TypeError, UnicodeEncodeError):
        return False


def _gap(name: str) -> bytes:
    return b" " * max(_COLUMN + 1 - len(fields.utf8(name)), 1)


def _plain(value: object) -> object:
    """numpy's numbers and any sequence as Python's own numbers and a tuple."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _typed(type: str, id: int, value: object) -> Any:
    """A param as the kind of number that a built-in layer reads.

    ncnn ignores `2.0` where it wants an integer, and older releases take `6` for the bits of a float.
    """
    wants_float = ncnn.types.reads_floats(type, id)
    if wants_float and isinstance(value, tuple):
        return tuple(_typed(type, id, item) for item in value)
    if type in ncnn.types.INDEXES and isinstance(value, int | float) and abs(value) < 1 << 31 and value % 1 == 0:
        return float(value) if wants_float else int(value)
    return value


def _counts(layer: Layer) -> Record:
    return {"input_count": len(layer.inputs), "output_count": len(layer.outputs)}


def _file(stored: list[Record], edges: int) -> Record:
    return {"magic": ncnn.text.MAGIC, "layer_count": len(stored), "edge_count": max(edges, 1), "layers": stored}


def binary_file(layers: Sequence[Layer]) -> Record:
    """The container of a binary graph as ncnn2mem writes it."""
    custom = dict.fromkeys(layer.type for layer in layers if layer.type not in ncnn.types.INDEXES)
    indexes = {name: int(match[1]) for name in custom if (match := re.fullmatch(r"type([1-4]\d\d|50\d|51[01])", name))}
    taken = set(indexes.values())
    free = (index for index in count(ncnn.types.FIRST_CUSTOM) if index not in taken)
    indexes |= ncnn.types.INDEXES | {name: next(free) for name in custom if name not in indexes}
    numbered, total = numbered_edges(layers)
    stored = [
        {"type": indexes[layer.type], "edges": edges, "params": _binary_entries(layer), **_counts(layer)}
        for layer, edges in zip(layers, numbered, strict=True)
    ]
    return _file(stored, total)


def _binary_entries(layer: Layer) -> list[Record]:
    def number(id: int, value: Number) -> Number:
        # The text loader converts an integer where a float is wanted. The binary loader takes the bits as they are.
        if ncnn.types.reads_floats(layer.type, id):
            return float(value)
        return ncnn.binary.as_word(value) if isinstance(value, float) else value

    def entry(id: int, value: Value) -> Record:
        if isinstance(value, str):
            return {
                "key": ncnn.binary.STRING_KEY - id,
                "value": {"length": len(fields.utf8(value)), "text": fields.utf8(value)},
            }
        if isinstance(value, tuple):
            return {"key": ncnn.params.ARRAY_KEY - id, "value": [number(id, item) for item in value]}
        return {"key": id, "value": number(id, value)}

    return [entry(id, value) for id, value in layer.params.items() if not _is_ignored(layer.type, id, value)]


def _is_ignored(type: str, id: int, value: Value) -> bool:
    """The text loader gives a layer its default for a float where it wants an integer."""
    param = ncnn.types.params_of(type).get(id)
    return param is not None and param.kind == "int" and isinstance(value, float)
