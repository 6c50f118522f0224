"""The graph as plain values, from and to the containers of its two forms."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from types import MappingProxyType
from typing import Any, NamedTuple

from tensorio.errors import BuildError
from tensorio.schemas import fields, ncnn

_COLUMN = 24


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


def is_binary(file: Any) -> bool:
    return isinstance(file["magic"], int)


def layers_of(file: Any) -> list[Layer]:
    """The layers of either form. Raises `Malformed`."""
    if is_binary(file):
        return [_from_binary(number, stored) for number, stored in enumerate(file["layers"])]
    reader = ncnn.params.Reader()
    return [
        _layer(stored, stored["type"], stored["name"], stored["edges"].split(), _text, reader.pairs(stored["params"]))
        for stored in file["layers"]
    ]


def _layer(stored: Any, type: str, name: str, edges: Any, spell: Callable[[Any], str], pairs: Iterable[Any]) -> Layer:
    names, inputs = tuple(map(spell, edges)), stored["input_count"]
    return Layer(type, name, names[:inputs], names[inputs:], dict(pairs))


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def _raw(text: str) -> bytes:
    return str.encode(text, "utf-8", "surrogateescape")


def _from_binary(number: int, stored: Any) -> Layer:
    index, types = stored["type"], ncnn.types.TYPES
    name = types[index] if index < len(types) else f"type{index}"
    floats = ncnn.types.FLOAT_IDS.get(name, ())

    def typed(id: int, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(typed(id, item) for item in value)
        if not isinstance(value, int):
            return _text(value["text"])
        if index < len(types) and id not in floats:
            return value
        real = ncnn.binary.as_float(value)
        # Only a custom layer knows its types. Integers of everyday size are tiny or NaN as floats, and the reverse.
        return real if id in floats or 1e-12 <= abs(real) <= 1e12 else value

    pairs = [(id := ncnn.binary.id_of(param["key"]), typed(id, param["value"])) for param in stored["params"]]
    return _layer(stored, name, str(number), stored["edges"], str, pairs)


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


def text_file(layers: Sequence[Layer]) -> dict[str, Any]:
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
        stored.append(named | _counts(layer) | {"edges": _raw(" ".join(["", *edges])), "params": params})
    return _file(stored, numbered_edges(layers)[1]) | {"magic": None}


def _are_names(names: object) -> bool:
    if isinstance(names, str) or not isinstance(names, Sequence):
        return False
    try:
        return all(_raw(name).split() == [_raw(name)] for name in names)
    except (TypeError, UnicodeEncodeError):
        return False


def _gap(name: str) -> bytes:
    return b" " * max(_COLUMN + 1 - len(_raw(name)), 1)


def _plain(value: Any) -> Any:
    """numpy's numbers and any sequence as Python's own numbers and a tuple."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def _typed(type: str, id: int, value: Any) -> Any:
    """A param as the kind of number that a built-in layer reads.

    ncnn ignores `2.0` where it wants an integer, and older releases take `6` for the bits of a float.
    """
    wants_float = id in ncnn.types.FLOAT_IDS.get(type, ())
    if wants_float and isinstance(value, tuple):
        return tuple(_typed(type, id, item) for item in value)
    if type in ncnn.types.INDEXES and isinstance(value, int | float) and abs(value) < 1 << 31 and value % 1 == 0:
        return float(value) if wants_float else int(value)
    return value


def _counts(layer: Layer) -> dict[str, Any]:
    return {"input_count": len(layer.inputs), "output_count": len(layer.outputs)}


def _file(stored: list[dict[str, Any]], edges: int) -> dict[str, Any]:
    return {"magic": ncnn.text.MAGIC, "layer_count": len(stored), "edge_count": max(edges, 1), "layers": stored}


def binary_file(layers: Sequence[Layer]) -> dict[str, Any]:
    """The container of a binary graph as ncnn2mem writes it."""
    custom = dict.fromkeys(layer.type for layer in layers if layer.type not in ncnn.types.INDEXES)
    indexes = {name: int(match[1]) for name in custom if (match := re.fullmatch(r"type([1-4]\d\d|50\d|51[01])", name))}
    taken = set(indexes.values())
    free = (index for index in count(ncnn.types.FIRST_CUSTOM) if index not in taken)
    indexes |= ncnn.types.INDEXES | {name: next(free) for name in custom if name not in indexes}
    numbered, total = numbered_edges(layers)
    stored = [
        {"type": indexes[layer.type], "edges": edges, "params": _binary_params(layer), **_counts(layer)}
        for layer, edges in zip(layers, numbered, strict=True)
    ]
    return _file(stored, total)


def _binary_params(layer: Layer) -> list[dict[str, Any]]:
    floats = ncnn.types.FLOAT_IDS.get(layer.type, ())

    def word(id: int, value: float) -> Any:
        # The text loader converts an integer where a float is wanted. The binary loader takes the bits as they are.
        return ncnn.binary.as_word(value) if id in floats or isinstance(value, float) else value

    def entry(id: int, value: Any) -> dict[str, Any]:
        if isinstance(value, str):
            return {"key": ncnn.binary.STRING_KEY - id, "value": {"length": len(_raw(value)), "text": _raw(value)}}
        if isinstance(value, tuple):
            return {"key": ncnn.params.ARRAY_KEY - id, "value": [word(id, item) for item in value]}
        return {"key": id, "value": word(id, value)}

    return [entry(*pair) for pair in layer.params.items()]
